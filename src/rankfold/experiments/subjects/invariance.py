"""A change of basis: ScaledGD makes the same matrices from (L Q, R Q⁻ᵀ) as from (L, R), and GD does not.

The problem of `sensing` at κ = 10, from the truth with noise added to its factors. Q has condition number 2.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Progress
from rankfold.core.starts import Factors
from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import NAMES, Trial, sensing_trial
from rankfold.planted import low_rank, relative_error

_STEPS = 50


def run(options: Options) -> Outcome:
    n, rank, count = (200, 10, 10_000) if options.full else (30, 3, 720)
    trial, rng = sensing_trial(n, rank, count, 10), np.random.default_rng(1)
    left, right = (factor + rng.normal(0, 0.1 / np.sqrt(n), factor.shape) for factor in trial.truth)
    basis = np.sqrt(2) * low_rank((rank, rank), rank, 2, rng)
    starts = (left, right), (left @ basis, right @ np.linalg.inv(basis).T)
    figure, (axes,) = panels("From (L, R) and from (L Q, R Q⁻ᵀ)", x="step", y="relative distance between the runs")
    gaps = {}
    for method in ("scaled_gd", "gd"):
        paths = (_path(trial, method, start) for start in starts)
        gaps[method] = np.array([relative_error(*pair) for pair in zip(*paths, strict=True)])
        curve(axes, gaps[method], NAMES[method])
    claims = [
        at_most("ScaledGD's runs agree to rounding: largest distance", gaps["scaled_gd"].max(), 1e-13),
        at_least("GD's part at once: distance after one step", gaps["gd"][0], 1e-2),
    ]
    rows = [(NAMES[method], gap[0], gap.max()) for method, gap in gaps.items()]
    return Outcome(figure, ("Method", "Distance after one step", f"Largest in {_STEPS} steps"), rows, claims)


def _path(trial: Trial, method: str, start: Factors) -> list[Array]:
    matrices = []

    def record(progress: Progress) -> bool:
        left, right = progress.estimate()[:2]
        matrices.append(left @ right.T)
        return progress.n_iter == _STEPS

    trial.recover(method=method, init=start, callback=record)
    return matrices
