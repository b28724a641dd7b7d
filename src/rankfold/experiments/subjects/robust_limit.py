"""Robust PCA with many errors: the spectral start misses the weak directions, and growing the rank cures that.

A 100 × 100 matrix of rank 3 (at full size 300 × 300), with up to 10% of each row and column corrupt. A trial is
solved at error 1e-8 within 500 steps; there are five of each. The rank is grown by appending the misfit's leading
singular pair after every 30 steps. The default method is told neither the rank nor the share of errors.
"""

from functools import partial
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit, solve
from rankfold.core.loop import Limits
from rankfold.core.starts import no_factors, spectral_start
from rankfold.experiments.corruption import corrupted
from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import Trial
from rankfold.methods.scaled_gd import ScaledGD
from rankfold.robust.call import robust_pca
from rankfold.robust.trimmed import TrimmedProblem

_RANK, _SHARE, _GOAL, _STEPS, _STAGE_STEPS, _TRIALS = 3, 0.1, 1e-8, 500, 30, 5
_KAPPAS = (10, 20, 50, 1000)
_METHODS = {"scaled_gd": "ScaledGD", "grown": "ScaledGD, rank grown (last stage)", "auto": "The default method"}


def run(options: Options) -> Outcome:
    figure, row = panels(*_METHODS.values(), x="step", y="relative error, first trial")
    solved = np.zeros((len(_METHODS), len(_KAPPAS)), int)
    for (at, kappa), seed in ((pair, seed) for pair in enumerate(_KAPPAS) for seed in range(_TRIALS)):
        truth, data = corrupted(300 if options.full else 100, _RANK, _SHARE, kappa, seed)
        for method, counts, axes in zip(_METHODS, solved, row, strict=True):
            errors = Trial(truth, partial(_recover, data)).errors(method, _STEPS, _GOAL)
            counts[at] += errors[-1] <= _GOAL
            if seed == 0:
                curve(axes, errors, f"κ = {kappa:,}")
    plain, grown, default = solved
    claims = [
        at_least("ScaledGD solves most at κ = 10: of 5", plain[0], 4),
        at_most("It fails at κ = 1,000: solved of 5", plain[-1], 1),
        at_least("With the rank grown it solves all: of 20", grown.sum(), 19),
        at_least("The default method solves all, untold: of 20", default.sum(), 19),
    ]
    return Outcome(figure, ("κ", *_METHODS.values()), list(zip(_KAPPAS, *solved.tolist(), strict=True)), claims)


def _recover(data: Array, *, method: str, rank: int, **limits: Any) -> Fit:
    if method == "auto":
        return robust_pca(data, **limits)
    if method == "scaled_gd":
        return robust_pca(data, method=method, rank=rank, outlier_share=_SHARE, **limits)
    problem, rng = TrimmedProblem(data, _SHARE), np.random.default_rng(0)
    factors = no_factors(problem)
    for stage in [*[Limits(max_iter=_STAGE_STEPS)] * (rank - 1), Limits(**limits)]:
        fit = solve(ScaledGD(problem, spectral_start(problem, 1, rng, onto=factors), 0.5), stage, method)
        factors = fit.left, fit.right
    return fit
