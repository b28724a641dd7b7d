"""Features of users and items, as regressors for their factors."""

from typing import TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse

from rankfold.base.arrays import Array

Design: TypeAlias = Array | scipy.sparse.csr_array

_RIDGES = 10.0 ** np.arange(-5, 2.5, 0.5)  # as shares of the mean eigenvalue


def expected_factors(features: Design, factor: Array, seen: Array) -> Array:
    """For the rows that are not `seen`, by regression on the rest. Generalised cross-validation sets the ridge."""
    known, n = scipy.sparse.csr_array(features[seen], dtype=float), int(seen.sum())
    centre, level = known.mean(0), factor[seen].mean(0, float)
    targets = factor[seen] - level
    energy, axes = scipy.linalg.eigh((known.T @ known).toarray() - n * np.outer(centre, centre))
    energy, crossed = energy.clip(0), axes.T @ (known.T @ targets)
    inverses = 1 / (energy + _RIDGES[:, None] * max(energy.mean(), 1))
    unexplained = np.sum(targets**2) - (inverses * (2 - energy * inverses)) @ np.sum(crossed**2, 1)
    best = inverses[np.argmin(unexplained / np.maximum(n - 1 - inverses @ energy, 1e-9) ** 2)]
    slopes = axes @ (best[:, None] * crossed)
    return features[~seen] @ slopes + (level - centre @ slopes)
