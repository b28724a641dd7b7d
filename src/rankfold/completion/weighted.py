"""The `weights` and `loss` of `complete`: the checks on the way in, and the fit's noise in the user's terms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, is_gpu_array
from rankfold.core.fit import Fit
from rankfold.core.likelihoods import LIKELIHOODS, Likelihood, Poisson
from rankfold.core.loop import Estimate
from rankfold.core.posterior import Posterior
from rankfold.data.entries.backend import Backend, Recoding
from rankfold.data.entries.grouped import Units
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ObservedEntries, ResidentEntries
from rankfold.data.entries.sharded import ShardedMatrix, ShardedWeights
from rankfold.data.entries.triplets import SAMPLE_SIZE, Triplets, as_dense, as_triplets, one_in
from rankfold.errors import InputError
from rankfold.kernels.cpu.queries import queried_dots
from rankfold.schema.containers import frame_values

LOSSES = "squared", *LIKELIHOODS
_LEAST_WEIGHT = 1e-20  # as a share of the greatest, so that sums of weights fit in float32
_MOST_TRIALS = 1e12
_SAMPLE = 20_000  # entries
_FAINTEST = 0.05  # of the entries; they may have been meant to count for nothing, and do not set the typical noise


class Weighted(NamedTuple):
    entries: ObservedEntries
    likelihood: Likelihood | None = None
    typical: float = 1.0
    """The user's weight for an entry of average noise."""
    mean: float = 1.0
    dispersion: Callable[[Estimate, tuple[Array, Array]], float] | None = None

    def restated(self, fit: Fit) -> Fit:
        """The solver states the noise of an entry of average weight, and users want that of an average entry."""
        if self.typical == self.mean == 1:
            return fit
        gain = self.mean / self.typical
        totals = fit.totals and (gain * fit.totals[0], gain * fit.totals[1])
        return replace(fit, noise=fit.noise * gain**0.5, totals=totals, weight=self.typical)

    def tempered(self, fit: Fit) -> Fit:
        """Restated, with totals that count no weight past where an entry's noise is below what is not known of it."""
        fit = self.restated(fit)
        if fit.likelihood or not (isinstance(self.entries, ResidentEntries) and fit.totals and fit.noise):
            return fit
        assert self.entries.weights is not None
        entries, weights = self.entries.triplets(), self.entries.weights
        weights = weights * (self.mean / self.typical / weights.mean(dtype=float))
        sample = entries.take(one_in(1 + len(weights) // _SAMPLE, len(weights)))
        uses = 1 / (1 + weights * np.mean((fit.posterior.deviation(sample.rows, sample.cols, np.inf) / fit.noise) ** 2))
        by_row, by_col = (
            n * np.bincount(lines, uses * weights, len(n)) / np.bincount(lines, uses, len(n)).clip(1e-300)
            for lines, n in zip(entries[:2], fit.counts or (), strict=True)
        )
        return replace(fit, totals=(by_row, by_col))


class _RelativeShards:
    """`ObservedEntries`: shards, with their weights as shares of the greatest."""

    def __init__(self, shards: ShardedMatrix) -> None:
        self._shards, self.shape, self.itemsize, self.digest = shards, shards.shape, shards.itemsize, shards.digest

    def backend(self, units: Units | None = None, recode: Recoding | None = None) -> Backend:
        return self._shards.backend(units, recode or partial(_relative, self._shards.survey.heaviest))


def _relative(unit: float, values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    return values, None if weights is None else (weights.astype(float) / unit).clip(_LEAST_WEIGHT)


def _typical(weights: Array | ShardedWeights, length: int, unit: float) -> float:
    sample = (weights[one_in(1 + length // SAMPLE_SIZE, length)] / unit).clip(_LEAST_WEIGHT)
    return float(unit / np.mean(1 / sample.clip(np.quantile(sample, _FAINTEST))))


def weighted(entries: ObservedEntries, weights: Any, loss: str) -> Weighted:
    """An entry of weight zero is missing, whatever its value. Shards carry their own weights."""
    if isinstance(entries, ShardedMatrix) and entries.weights and weights is None and loss == "squared":
        typical = _typical(entries.weights, entries.nnz, entries.survey.heaviest)
        return Weighted(_RelativeShards(entries), None, typical, entries.survey.weight / entries.nnz)
    if weights is None and loss == "squared":
        return Weighted(entries)
    if not isinstance(entries, ResidentEntries):
        raise InputError("weights and loss need X in memory. Read the entries into a sparse matrix.")
    triplets, likelihood, typical, mean = entries.triplets(), None, 1.0, 1.0
    if weights is not None:
        weights = weights_at(triplets, weights)
        triplets, weights = triplets.take(weights > 0), weights[weights > 0]
        unit = float(weights.max()) if loss == "squared" else 1.0  # a likelihood's weights count trials
        if weights.max() > _MOST_TRIALS * unit:
            raise InputError(f"With loss={loss!r} weights count trials, up to {_MOST_TRIALS:g}; got {weights.max():g}.")
        relative = (weights / unit).clip(_LEAST_WEIGHT)
        entries = as_entries(triplets, relative)
        typical, mean = _typical(weights, len(weights), unit), unit * float(relative.mean())
    if kind := LIKELIHOODS.get(loss):
        low, high = kind.limits
        if (outside := np.flatnonzero((triplets.values < low) | (triplets.values > high))).size:
            cell = f"X[{triplets.rows[outside[0]]}, {triplets.cols[outside[0]]}] is {triplets.values[outside[0]]:g}"
            raise InputError(f"{cell}, but loss={loss!r} takes {kind.takes}. Recode it, or make it NaN.")
        likelihood = kind.around(triplets.values)
    dispersion = None
    if isinstance(likelihood, Poisson):
        chosen = one_in(1 + len(triplets.values) // _SAMPLE, len(triplets.values))
        dispersion = partial(_dispersion, triplets.take(chosen), np.ones(1) if weights is None else weights[chosen])
    return Weighted(entries, likelihood, typical, mean, dispersion)


def _dispersion(sample: Triplets, exposures: Array, fit: Estimate, counts: tuple[Array, Array]) -> float:
    assert isinstance(fit.likelihood, Poisson)
    rows, cols, values, _ = sample
    deviations = Posterior(fit.left, fit.right, fit.noise, counts, fit.priors, fit.totals).deviation(rows, cols, np.inf)
    return fit.likelihood.dispersion_shown(values, exposures, queried_dots(fit.left, fit.right, rows, cols), deviations)


def weights_at(triplets: Triplets, given: Any) -> Array:
    rows, cols, _, shape = triplets
    if is_gpu_array(given):
        from rankfold.data.entries.gpu.observed import GpuEntries

        given = GpuEntries(given, name="weights").triplets()
    if scipy.sparse.issparse(given):
        given = as_triplets(given, "weights")
    if not isinstance(given, Triplets):
        given = as_dense(frame_values(given), "weights")
    if given.shape != shape:
        raise InputError(f"weights must have the shape of X, {shape}; got {given.shape}.")
    weights = _stored_at(given, triplets) if isinstance(given, Triplets) else given[rows, cols].astype(float)
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))).size:
        found = "missing" if np.isnan(weights[bad[0]]) else f"{weights[bad[0]]:g}"
        raise InputError(
            f"weights[{rows[bad[0]]}, {cols[bad[0]]}] is {found}, and X has an entry there. "
            "Give it a finite weight of 0 or more; 0 leaves the entry out."
        )
    if not weights.any():
        raise InputError("weights is 0 at every entry of X, so there is nothing to fit.")
    return weights


def _stored_at(stored: Triplets, wanted: Triplets) -> Array:
    """NaN where nothing is stored."""
    keys, asked = (cells.rows.astype(np.int64) * cells.shape[1] + cells.cols for cells in (stored, wanted))
    order = np.argsort(keys, kind="stable")
    if (repeats := order[1:][np.diff(keys[order]) == 0]).size:
        raise InputError(f"weights[{stored.rows[repeats[0]]}, {stored.cols[repeats[0]]}] is stored twice. Keep one.")
    places = order.take(np.searchsorted(keys, asked, sorter=order), mode="clip")
    return np.where(keys[places] == asked, stored.values[places].astype(float), np.nan)
