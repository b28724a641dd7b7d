"""`Backend` on a GPU. A half-sweep sends its plan in one copy, and waits once, for its moments."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import HalfSweep, Linearisation, Moments
from rankfold.data.entries.gpu.grouped import group, standard_units
from rankfold.data.entries.gpu.triplets import GpuTriplets
from rankfold.data.entries.grouped import Units
from rankfold.data.problem import occupied_shape
from rankfold.kernels.gpu.array import unwrapped, wrapped
from rankfold.kernels.gpu.gather import Chunked, residuals, row_totals
from rankfold.kernels.gpu.products import DEPTH, grams, times
from rankfold.kernels.gpu.row_step import step_rows
from rankfold.kernels.gpu.runtime import check_gpu_memory, download, empty, gpu, upload, zeros

_WORKING_COPIES = 4  # of a factor, in a half-sweep: itself, its penalties, its gradient and its direction


class GpuBackend:
    """Grouped both ways, entries take 16 bytes each, or 24 weighted. Factors are padded to a multiple of `DEPTH`."""

    def __init__(self, triplets: GpuTriplets, weights: Tensor | None = None, units: Units | None = None) -> None:
        self.shape, self.units = triplets.shape, units or standard_units(triplets.values, weights)
        self._entries, self.counts = group(triplets, self.units, torch.float32, weights)
        self.lengths = occupied_shape(self.counts)
        by_row, by_col = self.counts if weights is None else (download(row_totals(side)) for side in self._entries)
        self.totals = by_row.astype(np.float32), by_col.astype(np.float32)
        self._totals = [upload(totals) for totals in self.totals]
        self._factors = [empty(length, 0, dtype=torch.float32) for length in self.shape]
        self._regressors = list(self._factors)

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        size, width = self._factors[side].shape[1], len(plan.own)
        rebase, to_other, covariance, terms = _padded(plan[:4], size, size)
        own = self._factors[side] = times(self._factors[side], rebase)
        entries, other = self._entries[side], times(self._factors[1 - side], to_other)
        if plan.likelihood:
            entries = _linearised(entries, own, other, plan.likelihood)
            self._totals[side] = row_totals(entries)
            self.totals[side][:] = download(self._totals[side])
        totals, regressors = self._totals[side], self._regressors[side]
        penalties = times(own, covariance).mul_(totals[:, None]).add_(own, alpha=float(plan.noise))
        if plan.slopes is not None:
            penalties[:, :width] -= regressors @ upload(plan.noise * plan.slopes, np.float64)
        squares = step_rows(entries, totals, own, penalties, other, terms, plan.noise, plan.relaxation)
        crossed = None if plan.slopes is None else download(regressors.T @ own[:, :width].double())
        return self._moments(side, width, squares)._replace(crossed=crossed)

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        old, size = self._factors[side], _padded_width(len(jitter))
        if size > old.shape[1]:
            needed = _WORKING_COPIES * len(old) * size * old.itemsize - old.nbytes
            check_gpu_memory(needed, f"A factor of {len(old):,} rows and {size} columns")
        factor = self._factors[side] = times(old, _padded([transform], old.shape[1], size)[0])
        if jitter.any():
            generator = torch.Generator(gpu()).manual_seed(seed)
            noise = torch.empty_like(factor).uniform_(-0.5, 0.5, generator=generator)
            factor += noise.mul_(_padded([np.sqrt(12) * jitter[None]], 1, size)[0]).mul_(factor[:, :1])
        return self._moments(side, len(jitter))

    def assign(self, side: int, factor: Array) -> Moments:
        n_rows, width = factor.shape
        self._factors[side] = zeros(n_rows, _padded_width(width), dtype=torch.float32)
        self._factors[side][:, :width] = upload(factor, np.float32)
        self._totals[side] = upload(self.totals[side])
        return self._moments(side, width)

    def export(self, side: int, transform: Array) -> Array:
        return download(self._factors[side][:, : len(transform)].double() @ upload(transform, np.float64))

    def set_regressors(self, side: int, regressors: Array) -> None:
        self._regressors[side] = upload(regressors, np.float64)  # whose products never use TF32

    def _moments(self, side: int, width: int, squares: Tensor | None = None) -> Moments:
        sums = grams(self._factors[side], self._totals[side])[:, :width, :width].flatten()
        flat = download(sums if squares is None else torch.cat([sums, squares[None]]))
        plain, weighted = flat[: len(sums)].reshape(2, width, width)
        return Moments(plain, (weighted + weighted.T) / 2, float(flat[len(sums) :].sum()))


def _linearised(entries: Chunked, own: Tensor, other: Tensor, likelihood: Linearisation) -> Chunked:
    predictions = residuals(entries._replace(values=torch.zeros_like(entries.values)), own, other).neg_()
    values, weights = unwrapped(likelihood(*wrapped((entries.values, predictions))))
    return entries._replace(values=values, weights=weights if entries.weights is None else weights * entries.weights)


def _padded_width(width: int) -> int:
    return DEPTH * -(-width // DEPTH)


def _padded(matrices: Sequence[Array], n_rows: int, n_cols: int) -> Tensor:
    padded = np.zeros((len(matrices), n_rows, n_cols), np.float32)
    for target, matrix in zip(padded, matrices, strict=True):
        target[: matrix.shape[0], : matrix.shape[1]] = matrix
    return upload(padded)
