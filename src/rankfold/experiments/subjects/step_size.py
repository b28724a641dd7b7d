"""The step size: ScaledGD speeds up with η as far as 2/3, and diverges at 1.

Completion of a 150 × 150 matrix of rank 3 and κ = 10 from 30% of its entries; five trials for each η.
At full size it is 1000 × 1000, of rank 10, from 20% of them.
"""

import numpy as np

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, between
from rankfold.experiments.trials import GOAL, completion_trial, diverged, median_steps, steps_to

_TRIALS = 5


def run(options: Options) -> Outcome:
    size = (1000, 10, 0.2) if options.full else (150, 3, 0.3)
    trials = [completion_trial(*size, 10, seed) for seed in range(_TRIALS)]
    figure, (axes,) = panels("ScaledGD on completion", x="step", y="relative error")
    steps, solved, rows = {}, {}, []
    for step in (0.1, 0.3, 0.5, 0.67, 0.8, 1.0):
        runs = [trial.errors("scaled_gd", 1000, step=step) for trial in trials]
        curve(axes, runs[0], f"η = {step:g}")
        steps[step], solved[step] = median_steps(runs), sum(np.isfinite(steps_to(errors)) for errors in runs)
        rows.append((step, steps[step], solved[step], sum(map(diverged, runs))))
    claims = [
        at_least("Up to η = 0.5 every trial converges", min(solved[step] for step in (0.1, 0.3, 0.5)), _TRIALS),
        between("Steps fall as 1/η: those at 0.3 over those at 0.5", steps[0.3] / steps[0.5], 1.4, 2.1),
        between("And as far as 2/3: those at 0.5 over those at 0.67", steps[0.5] / steps[0.67], 1.1, 1.7),
        at_least("At η = 1 every trial fails", _TRIALS - solved[1.0], _TRIALS),
    ]
    return Outcome(figure, ("η", f"Median steps to {GOAL:g}", "Converged", "Diverged"), rows, claims)
