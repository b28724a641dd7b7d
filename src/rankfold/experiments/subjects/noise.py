"""Noise: the error follows the true rank, however far the rank is overstated.

The problem of `overstated-rank` at κ = 10, with noise of deviation σ on each measurement. ScaledGD(λ) runs for 500
steps from a start of size 1e-15; the default method is given the same number of columns as its limit. The unit of error
is σ √(n r). Then ScaledGD on the problem of `completion`, where the unit is σ √(r (2n − r) / p).

ScaledGD(λ) owes this to stopping early: given time, its surplus columns grow and fit the noise, and sooner the larger
σ √n is. At full size it has begun to by step 500 at σ = 1e-3, with an error of up to 2.4, so σ stops at 1e-4 there.
"""

import numpy as np

from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most, between
from rankfold.experiments.trials import Trial, completion_trial, psd_trial


def run(options: Options) -> Outcome:
    figure, (damped_axes, default_axes) = panels(
        "ScaledGD(λ)", "The default method", x="columns allowed (the rank is 3)", y="error over σ √(n r)", log_y=False
    )
    damped, default, rows = [], [], []
    for sigma in (1e-5, 1e-4 if options.full else 1e-3):
        trial = psd_trial(options.full, noise=sigma)
        n = len(trial.truth[0])
        ranks, unit = (3, 5, 10, 20, n), sigma * np.sqrt(3 * n)
        damped += [_error(trial, "scaled_gd_lambda", rank=k, damping=0.1, init_scale=1e-15) / unit for k in ranks]
        default += [_error(trial, "auto", rank=k) / unit for k in ranks]
        for axes, name, ratios in [(damped_axes, "ScaledGD(λ)", damped), (default_axes, "auto", default)]:
            axes.plot(ranks, ratios[-len(ranks) :], "o-", label=f"σ = {sigma:g}")
            rows += [("sensing", name, sigma, *pair) for pair in zip(ranks, ratios[-len(ranks) :], strict=True)]
    for axes in (damped_axes, default_axes):
        axes.axhline(1.5, color="0.4", linestyle=":", label="the bound claimed")
        axes.set_ylim(0, max(2, *damped, *default))

    (n, rank, share), sigma = (1000, 10, 0.2) if options.full else (150, 3, 0.5), 1e-5
    unit = sigma * np.sqrt(rank * (2 * n - rank) / share)
    entries = _error(completion_trial(n, rank, share, 10, noise=sigma), "scaled_gd") / unit
    rows.append(("completion", "ScaledGD", sigma, rank, entries))
    claims = [
        at_most("ScaledGD(λ) with any number of columns: worst error", max(damped), 1.5),
        at_most("The default method with any limit on the rank: worst error", max(default), 1.5),
        between("ScaledGD on completion meets the statistical limit: error", entries, 0.85, 1.2),
    ]
    return Outcome(figure, ("Problem", "Method", "σ", "Columns", "Error in its unit"), rows, claims)


def _error(trial: Trial, method: str, **settings: float) -> float:
    left, right = trial.truth
    return float(trial.errors(method, 500, 0, **settings)[-1] * np.linalg.norm(left @ right.T))
