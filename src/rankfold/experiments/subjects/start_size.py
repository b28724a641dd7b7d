"""The size of the start: with surplus columns, ScaledGD(λ) ends at an error that falls with it.

The problem of `overstated-rank` at κ = 10, with five columns and λ the smallest singular value, for 600 steps.
The final error varies a hundredfold from one problem to the next, so the claims are on the median of five.
"""

import numpy as np

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, between
from rankfold.experiments.trials import psd_trial


def run(options: Options) -> Outcome:
    trials, sizes = [psd_trial(options.full, seed=seed) for seed in range(5)], np.geomspace(1e-4, 1e-12, 5)
    figure, (course, ends) = panels("ScaledGD(λ)", "After 600 steps", x="step", y="relative error")
    finals = np.empty(len(sizes))
    for at, size in enumerate(sizes):
        runs = [trial.errors("scaled_gd_lambda", 600, 0, rank=5, damping=0.1, init_scale=size) for trial in trials]
        curve(course, runs[0], f"start {size:g}")
        ends.plot([size] * len(runs), [errors[-1] for errors in runs], ".", color="0.6")
        finals[at] = np.median([errors[-1] for errors in runs])
    ends.plot(sizes, finals, "o-", color="0.2", label="median")
    ends.set(xscale="log", xlabel="size of the start")
    power = np.polyfit(np.log(sizes), np.log(finals), 1)[0]
    claims = [
        at_least("Each start 100 times smaller lowers the error: least factor", min(finals[:-1] / finals[1:]), 1),
        between("The error is a power of the size: exponent", power, 0.25, 1.5),
    ]
    return Outcome(figure, ("Start", "Median final error"), list(zip(sizes, finals, strict=True)), claims)
