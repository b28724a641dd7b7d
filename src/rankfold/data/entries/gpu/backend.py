"""`Backend` on a GPU. A half-sweep sends its plan in one copy, and waits once, for its moments."""

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import HalfSweep, Moments
from rankfold.data.entries.gpu.grouped import group, standard_units
from rankfold.data.entries.gpu.triplets import GpuTriplets
from rankfold.kernels.gpu.products import DEPTH, grams, times
from rankfold.kernels.gpu.row_step import step_rows
from rankfold.kernels.gpu.runtime import check_gpu_memory, download, empty, gpu, upload, zeros

_WORKING_COPIES = 4  # of a factor, in a half-sweep: itself, its drift, its gradient and its direction


class GpuBackend:
    """Grouped both ways, the entries take 16 bytes each. Factors are padded with zeros to a multiple of `DEPTH`."""

    def __init__(self, triplets: GpuTriplets) -> None:
        self.shape, self.units = triplets.shape, standard_units(triplets.values)
        self._entries, self.counts = group(triplets, self.units, torch.float32)
        self._counts = [upload(counts, np.float32) for counts in self.counts]
        self._factors = [empty(length, 0, dtype=torch.float32) for length in self.shape]

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        size = self._factors[side].shape[1]
        rebase, to_other, covariance, terms = _padded([plan.own, plan.other, plan.covariance, plan.terms], size, size)
        own = self._factors[side] = times(self._factors[side], rebase)
        other, drift = times(self._factors[1 - side], to_other), times(own, covariance)
        squares = step_rows(
            self._entries[side], self._counts[side], own, drift, other, terms, plan.noise, plan.relaxation
        )
        return self._moments(side, len(plan.own), squares)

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
        return self._moments(side, width)

    def export(self, side: int, transform: Array) -> Array:
        return download(self._factors[side][:, : len(transform)].double() @ upload(transform, np.float64))

    def _moments(self, side: int, width: int, squares: Tensor | None = None) -> Moments:
        sums = grams(self._factors[side], self._counts[side])[:, :width, :width].flatten()
        flat = download(sums if squares is None else torch.cat([sums, squares[None]]))
        plain, weighted = flat[: len(sums)].reshape(2, width, width)
        return Moments(plain, (weighted + weighted.T) / 2, float(flat[len(sums) :].sum()))


def _padded_width(width: int) -> int:
    return DEPTH * -(-width // DEPTH)


def _padded(matrices: list[Array], n_rows: int, n_cols: int) -> Tensor:
    padded = np.zeros((len(matrices), n_rows, n_cols), np.float32)
    for target, matrix in zip(padded, matrices, strict=True):
        target[: matrix.shape[0], : matrix.shape[1]] = matrix
    return upload(padded)
