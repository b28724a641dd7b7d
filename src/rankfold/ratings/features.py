"""Features of users and items, as regressors for their factors."""

from typing import TypeAlias

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array

Design: TypeAlias = Array | scipy.sparse.csr_array

_RIDGES = 10.0 ** np.arange(-5, 2.5, 0.5)  # as shares of the mean eigenvalue


def departures(features: Design, factor: Array, weights: Array) -> Array:
    """How far its features put each row from the weighted mean, by a weighted ridge regression.

    Generalised cross-validation sets the ridge.
    """
    shares = weights / weights.sum()
    centre, energy, axes = _principal_axes(features, shares)
    targets = factor - shares @ factor
    weighted = shares[:, None] * targets
    crossed, inverses = axes.T @ (features.T @ weighted), 1 / (energy + _RIDGES[:, None] * max(energy.mean(), 1e-6))
    unexplained = np.vdot(weighted, targets) - (inverses * (2 - energy * inverses)) @ np.sum(crossed**2, 1)
    freedom = 1 - (1 + inverses @ energy) * (shares @ shares)
    slopes = axes @ (inverses[np.argmin(unexplained / freedom.clip(1e-9) ** 2), :, None] * crossed)
    return features @ slopes - centre @ slopes


def leading_components(features: Design, most: int) -> Array:
    """Dense and centred, and scaled so that a typical row is 1 long."""
    centre, energy, axes = _principal_axes(features, np.full(n := features.shape[0], 1 / n))
    axes = axes[:, -most:] / np.sqrt(max(energy[-most:].sum(), 1e-6))
    return features @ axes - centre @ axes


def _principal_axes(features: Design, shares: Array) -> tuple[Array, Array, Array]:
    """The weighted mean, and the rising eigenvalues and the eigenvectors of the covariance."""
    features = scipy.sparse.csr_array(features, dtype=float)
    centre = shares @ features
    energy, axes = np.linalg.eigh((features.T @ (features * shares[:, None])).toarray() - np.outer(centre, centre))
    return centre, energy.clip(0), axes
