"""The papers' planted problem for robust PCA."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.starts import Factors
from rankfold.experiments.trials import sign_factors
from rankfold.robust.trimmed import largest


def corrupted(n: int, rank: int, share: float, kappa: float, seed: int) -> tuple[Factors, Array]:
    """The factors of M, and Y = M + T_α(standard normal) for α = `share`."""
    rng = np.random.default_rng(seed)
    left, right = sign_factors(n, rank, kappa, rng)
    errors = rng.standard_normal((n, n))
    return (left, right), left @ right.T + errors * largest(errors, share)
