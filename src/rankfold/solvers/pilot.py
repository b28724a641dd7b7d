"""A short, rough solve that supplies what a published method must be told: the rank, and the smallest singular value.

The spectral start cannot supply them, since sampling noise hides every singular value far below the largest.
"""

import numpy as np

from rankfold.arrays import Array
from rankfold.problems.protocol import Problem
from rankfold.solvers.factors import balanced, degrees_of_freedom, thin_svd
from rankfold.solvers.scaled_gd import ScaledGD
from rankfold.solvers.starts import leading_triplets, no_factors

_STEP_SIZE = 0.3
_ROUND = 5  # steps between looks at the residual
_MOST_ROUNDS = 60
_EXACT = 1e-7  # of the data's norm


def pilot_spectrum(problem: Problem, max_rank: int, rng: np.random.Generator, *, psd: bool = False) -> Array:
    """Singular values, at least one, from ScaledGD grown by a column at a time while that explains more than noise."""
    (left, right), residual = no_factors(problem), problem.norm
    spectrum = None
    for rank in range(1, max_rank + 1):
        u, s, vh = leading_triplets(problem.misfit(left, right), 1, rng, psd=psd)
        spectrum = np.abs(s) if spectrum is None else spectrum
        if s[0] <= 0:
            break
        grown = [np.hstack(pair) for pair in zip((left, right), balanced(u, s, vh), strict=True)]
        stage = ScaledGD(problem, (grown[0], grown[0 if psd else 1]), _STEP_SIZE, psd=psd)
        _run_until_slow(stage)
        before, after = (degrees_of_freedom(problem.shape, k, psd=psd) for k in (rank - 1, rank))
        # Free parameters absorb their share of pure noise, and the best of all directions about twice that.
        chance = min(2.5 * (after - before) / max(problem.n_observed - before, 1), 0.9)
        if not stage.gradient.residual < residual * np.sqrt(1 - chance if rank > 1 else 1):
            break
        left, right, residual = stage.left, stage.right, stage.gradient.residual
        spectrum = thin_svd(left, right)[1]
        if residual < _EXACT * problem.norm:
            break
    assert spectrum is not None
    return spectrum


def _run_until_slow(stage: ScaledGD) -> None:
    for _ in range(_MOST_ROUNDS):
        before = stage.gradient.residual
        for _ in range(_ROUND):
            if not stage.step().residual < 10:
                return
        if not _EXACT * stage.problem.norm < stage.gradient.residual < 0.99 * before:
            return
