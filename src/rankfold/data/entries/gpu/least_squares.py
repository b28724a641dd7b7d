"""Observed entries as a `LeastSquares` problem whose passes run on a GPU, in float64.

Gradients come back as `GpuArray`, so a method's factors are on the GPU from its first step on.
"""

from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from rankfold.base.arrays import Array, DeviceArray
from rankfold.data.entries.gpu.grouped import group
from rankfold.data.entries.gpu.triplets import GpuTriplets
from rankfold.data.entries.grouped import COLS, ROWS, Units
from rankfold.data.problem import Gradient
from rankfold.kernels.gpu.array import unwrapped, wrapped
from rankfold.kernels.gpu.gather import Chunked, chunk_gradients, line_sums, residuals, row_sums
from rankfold.kernels.gpu.runtime import compiled_width, download, upload, zeros

_SAMPLE = 100_000


class GpuEntryProblem:
    """As `EntryProblem`. Entries are stored both ways, 24 bytes each, so that every gradient row has one writer."""

    def __init__(self, triplets: GpuTriplets, scale: float = 1.0) -> None:
        self.shape, self.n_observed = triplets.shape, len(triplets.values)
        self.dtype: np.dtype[Any] = np.dtype(np.float64)
        self._entries, self.counts = group(triplets, Units(0.0, scale), torch.float64)
        self._seen = self.n_observed / (self.shape[0] * self.shape[1])
        self.norm = float(torch.linalg.vector_norm(self._entries[ROWS].values)) / self._seen**0.5

    def gradient(self, left: DeviceArray, right: DeviceArray) -> Gradient:
        factors, gradients = (padded_factor(left), padded_factor(right)), []
        for side, entries in enumerate(self._entries):
            by_slot, squares = chunk_gradients(entries, factors[side], factors[1 - side])
            gradients.append(row_sums(entries, by_slot)[:, : left.shape[1]] * (-1 / self._seen))
        return Gradient(float(np.sqrt(float(squares.sum()) / self._seen)), *map(wrapped, gradients))

    def along(self, left: DeviceArray, right: DeviceArray, d_left: DeviceArray, d_right: DeviceArray) -> Array:
        return (
            download(line_sums(self._entries[ROWS], *map(padded_factor, (left, right, d_left, d_right)))) / self._seen
        )

    def misfit(self, left: DeviceArray, right: DeviceArray) -> "GpuSparse":
        factors, sides = (padded_factor(left), padded_factor(right)), []
        for side, entries in enumerate(self._entries):
            sides.append(entries._replace(values=residuals(entries, factors[side], factors[1 - side]).div_(self._seen)))
        return GpuSparse(sides, self.shape)

    def shares(self) -> tuple[DeviceArray, DeviceArray]:
        return wrapped(tuple(upload(counts / counts.mean()) for counts in self.counts))


class GpuSparse(LinearOperator):
    """A real sparse matrix on the GPU, multiplied by arrays on the host."""

    def __init__(self, sides: list[Chunked], shape: tuple[int, int]) -> None:
        self._sides = sides
        super().__init__(np.float64, shape)

    def clip_to_quantile(self, quantile: float) -> None:
        """Limit the stored values, in place, to this quantile of their sizes, unless it is zero."""
        values = self._sides[ROWS].values
        if (limit := float(values[:: 1 + len(values) // _SAMPLE].abs().quantile(quantile))) > 0:
            for entries in self._sides:
                entries.values.clamp_(-limit, limit)

    def _matmat(self, block: Array) -> Array:
        return self._times(ROWS, block)

    def _rmatmat(self, block: Array) -> Array:
        return self._times(COLS, block)

    def _rmatvec(self, vector: Array) -> Array:
        return self._times(COLS, vector.reshape(-1, 1))

    def _times(self, side: int, block: Array) -> Array:
        """The negative gradient at a zero factor is the product."""
        entries, other = self._sides[side], padded_factor(block)
        gradients, _ = chunk_gradients(entries, zeros(self.shape[side], other.shape[1], dtype=other.dtype), other)
        return download(row_sums(entries, gradients)[:, : block.shape[1]])


def padded_factor(factor: DeviceArray | Tensor) -> Tensor:
    """On the GPU in float64, padded with zero columns."""
    n_rows, width = factor.shape
    padded = zeros(n_rows, compiled_width(width), dtype=torch.float64)
    padded[:, :width] = unwrapped(factor)
    return padded
