"""A complex matrix A + iB of rank r, completed as the real matrix [[A, −B], [B, A]] of rank 2r.

That map keeps sums and products, and turns the conjugate transpose into the transpose. The real matrix has as many
entries for each degree of freedom as the complex one, so every method and device serves with no loss in samples.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.completion.weighted import weights_at
from rankfold.core.factors import balanced, thin_svd
from rankfold.core.fit import Fit
from rankfold.core.loop import Callback, Estimate
from rankfold.core.starts import given_start
from rankfold.data.entries.triplets import Triplets, as_triplets


def complete_complex(X: Any, weights: Any, init: Any, solve: Callable[..., Fit]) -> Fit:
    """`solve(X, weights, init)` completes a real matrix, at twice the user's rank."""
    entries = _complex_triplets(X)
    values, dtype = entries.values, entries.values.dtype
    if weights is not None:
        weights = _tiled(entries, [weights_at(entries, weights)] * 4)
    if init is not None and not isinstance(init, str):
        factors = given_start(entries.shape, np.dtype(complex), init)
        left, right = (np.block([[part.real, -part.imag], [part.imag, part.real]]) for part in factors)
        init = Estimate(left, right, getattr(init, "noise", np.inf) / np.sqrt(2))

    fit = solve(_tiled(entries, [values.real, -values.imag, values.imag, values.real]), weights, init)
    assert fit.counts is not None
    rows, cols = (counts[: len(counts) // 2] // 2 for counts in fit.counts)
    ending: dict[str, Any] = {"method": fit.method, "stop_reason": fit.stop_reason, "history": fit.history}
    left, right, noise, *_ = _folded(fit, dtype)
    return Fit(left=left, right=right, noise=noise, counts=(rows, cols), **ending)


def complex_callback(callback: Callback) -> Callback:
    return lambda progress: callback(
        replace(progress, estimate=lambda: _folded(progress.estimate(), np.dtype(complex)))
    )


def _complex_triplets(X: Any) -> Triplets:
    """A cell is missing if either part is NaN. The moduli go through the checks that real entries do."""
    if not scipy.sparse.issparse(X):
        rows, cols, _, shape = as_triplets(np.abs(X))
        return Triplets(rows, cols, np.asarray(X)[rows, cols], shape)
    moduli = X.copy()
    moduli.data = np.abs(X.data)
    rows, cols, _, shape = as_triplets(moduli)
    values = X.tocoo().data
    return Triplets(rows, cols, values[~np.isnan(values)], shape)


def _tiled(entries: Triplets, quarters: list[Array]) -> scipy.sparse.coo_array:
    rows, cols, _, (n1, n2) = entries
    positions = np.r_[rows, rows, rows + n1, rows + n1], np.r_[cols, cols + n2, cols, cols + n2]
    return scipy.sparse.coo_array((np.concatenate(quarters), positions), (2 * n1, 2 * n2))


def _folded(real: Estimate | Fit, dtype: np.dtype[Any]) -> Estimate:
    """The two estimates of A and of B, averaged. Each pair of real directions makes one complex direction."""
    left, right = (top + 1j * bottom for top, bottom in (np.split(part, 2) for part in (real.left, real.right)))
    if np.isfinite(left).all() and np.isfinite(right).all():
        (u, s, vh), rank = thin_svd(left, right / 2), -(-left.shape[1] // 2)
        left, right = balanced(u[:, :rank], s[:rank], vh[:rank])
    return Estimate(np.ascontiguousarray(left, dtype), np.ascontiguousarray(right, dtype), np.sqrt(2) * real.noise)
