"""`Cells` on a GPU: robust PCA's passes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from rankfold.base.arrays import Array, DeviceArray
from rankfold.data.cells.gpu_refit import Visit, refit_lines
from rankfold.data.cells.protocol import COLUMN_SAMPLES, ColumnMedians, Refit, Regression
from rankfold.data.entries.gpu.grouped import group
from rankfold.data.entries.gpu.least_squares import padded_factor
from rankfold.data.entries.gpu.triplets import GpuTriplets, as_gpu_triplets, as_real, is_sparse
from rankfold.data.entries.grouped import Units
from rankfold.data.entries.triplets import as_dense, check_shape, infinity_error
from rankfold.kernels.gpu.array import unwrapped, wrapped
from rankfold.kernels.gpu.gather import residuals
from rankfold.kernels.gpu.narrow import is_narrow, narrow_sums
from rankfold.kernels.gpu.runtime import (
    arange,
    as_tensor,
    check_gpu_memory,
    download,
    is_tensor_like,
    numpy_dtype,
    upload,
    zeros,
)
from rankfold.kernels.gpu.tukey import Sums
from rankfold.kernels.gpu.wide import dense_sums, sparse_sums
from rankfold.kernels.threads import slices

_BLOCK_CELLS = 1 << 24


def as_gpu_cells(Y: Any, name: str = "Y") -> "GpuCells":
    """As `as_cells`. A uint8, float32 or float64 array on the GPU is read in place."""
    if is_sparse(Y):
        return GpuSparseCells(as_gpu_triplets(Y, name))
    if is_tensor_like(Y):
        matrix = as_tensor(Y)
        check_shape(tuple(matrix.shape), name)
    else:
        is_plain = isinstance(Y, np.ndarray) and not np.ma.isMaskedArray(Y) and Y.dtype.isnative
        array = Y if is_plain and Y.dtype.kind in "fiub" and Y.itemsize <= 8 else as_dense(Y, name)
        check_shape(array.shape, name)
        check_gpu_memory(array.nbytes, name)
        matrix = upload(array.T).T if array.flags.f_contiguous else upload(array)
    real = matrix if matrix.dtype == torch.uint8 else as_real(matrix, name)
    given = real if matrix.dtype == torch.bfloat16 else matrix  # which NumPy lacks
    return GpuDenseCells(real, numpy_dtype(given.dtype), name)


class GpuCells(ABC):
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    counts: tuple[Array, Array]

    def columns(self) -> ColumnMedians:
        parts = []
        for block in slices(self.shape[1], max(_BLOCK_CELLS // self._column_cost(), 1)):
            counts = upload(self.counts[1][block], np.int64)[:, None]
            wanted, taken = counts.clamp(1, COLUMN_SAMPLES), arange(COLUMN_SAMPLES)
            orders = ((2 * taken + 1) * counts // (2 * wanted)).where(taken < wanted, 0)
            halves = (self._observed(block, orders).double() / 2).where(taken < counts, torch.nan)
            sizes = (halves - _medians(halves)[:, None]).abs(), halves.abs().where(halves != 0, torch.nan)
            parts.append(2 * torch.stack([_medians(size) for size in sizes]))
        return ColumnMedians(*download(torch.cat(parts, 1)))

    def on_device(self, array: Array) -> DeviceArray:
        return wrapped(unwrapped(array))

    def refit(self, axis: int, factor: Array, regression: Regression) -> Refit:
        return refit_lines(partial(self._read, axis), factor, regression, self.dtype.itemsize)

    def outliers(self, factors: tuple[Array, Array], limits: tuple[Array, Array]) -> scipy.sparse.csr_array:
        found = self._exceeding(*(part.double() for part in unwrapped((*factors, *limits))))
        counts, cols, errors = map(np.concatenate, zip(*(map(download, part) for part in found), strict=True))
        starts = np.cumsum(np.r_[0, counts], dtype=np.int32 if len(cols) < 2**31 else np.int64)
        return scipy.sparse.csr_array((errors, cols, starts), shape=self.shape)

    def _column_cost(self) -> int:
        """The cells that sampling a column holds at once."""
        return COLUMN_SAMPLES

    @abstractmethod
    def dense(self) -> DeviceArray: ...

    @abstractmethod
    def take(self, axis: int, lines: Array) -> "GpuCells": ...

    @abstractmethod
    def _observed(self, block: slice, orders: Tensor) -> Tensor:
        """For each of these columns, its observed values by their order in it; anything, if it has none."""

    @abstractmethod
    def _read(self, axis: int, visit: Visit) -> Sums: ...

    @abstractmethod
    def _exceeding(self, left: Tensor, right: Tensor, by_row: Tensor, by_col: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For consecutive blocks of rows: the outliers in each row, their columns as int32, and their residuals."""


class GpuDenseCells(GpuCells):
    def __init__(self, matrix: Tensor, dtype: np.dtype[Any], name: str = "Y") -> None:
        self._matrix, self.dtype, self.shape = matrix, dtype, (len(matrix), matrix.shape[1])
        self._blocks = slices(len(matrix), max(_BLOCK_CELLS // self.shape[1], 1))
        gaps = [zeros(length, dtype=torch.int64) for length in self.shape]
        for block in self._blocks if matrix.is_floating_point() else ():
            if len(infinite := matrix[block].isinf().nonzero()):
                row, col = infinite[0].tolist()
                raise infinity_error(name, block.start + row, col)
            missing = matrix[block].isnan()
            gaps[0][block], gaps[1] = missing.sum(1), gaps[1] + missing.sum(0)
        self._has_gaps = bool(gaps[1].any())
        by_row, by_col = (download(part) if self._has_gaps else np.zeros(len(part), int) for part in gaps)
        self.counts = self.shape[1] - by_row, self.shape[0] - by_col

    def dense(self) -> DeviceArray:
        return wrapped(self._matrix if self._matrix.is_floating_point() else self._matrix.float())

    def take(self, axis: int, lines: Array) -> "GpuDenseCells":
        return GpuDenseCells(self._matrix.index_select(axis, upload(lines, np.int64)), self.dtype)

    def _column_cost(self) -> int:
        return max(COLUMN_SAMPLES, self._has_gaps * self.shape[0])

    def _observed(self, block: slice, orders: Tensor) -> Tensor:
        columns = self._matrix.T[block]
        if self._has_gaps:
            passed = (columns == columns).cumsum(1).contiguous()
            orders = torch.searchsorted(passed, orders, right=True).clamp_(max=self.shape[0] - 1)
        return columns.gather(1, orders)

    def _read(self, axis: int, visit: Visit) -> Sums:
        matrix, (task, factor, wanted, direction) = self._matrix.T if axis else self._matrix, visit
        if is_narrow(task, len(factor)):
            return narrow_sums(matrix, task, factor, wanted)
        return dense_sums(matrix, task, factor, direction)

    def _exceeding(self, left: Tensor, right: Tensor, by_row: Tensor, by_col: Tensor) -> Iterator[tuple[Tensor, ...]]:
        for block in self._blocks:
            residual = torch.addmm(self._matrix[block].double(), left[block], right.T, alpha=-1)
            beyond = residual.abs() > by_row[block, None] * by_col
            rows, cols = beyond.nonzero(as_tuple=True)
            yield beyond.sum(1, dtype=torch.int32), cols.int(), residual[rows, cols]


class GpuSparseCells(GpuCells):
    def __init__(self, triplets: GpuTriplets) -> None:
        self.shape, self.dtype = triplets.shape, np.dtype(f"f{triplets.values.itemsize}")
        self._entries, self.counts = group(triplets, Units(0.0, 1.0), triplets.values.dtype)
        self._column_starts = np.cumsum(self.counts[1]) - self.counts[1]

    def dense(self) -> DeviceArray:
        entries = self._entries[0]
        matrix = entries.values.new_full(self.shape, torch.nan)
        matrix[self._rows(), entries.index] = entries.values
        return wrapped(matrix)

    def _rows(self) -> Tensor:
        return torch.repeat_interleave(upload(self.counts[0], np.int64))

    def take(self, axis: int, lines: Array) -> "GpuSparseCells":
        entries, counts = self._entries[axis], self.counts[axis][lines]
        skipped = np.cumsum(self.counts[axis])[lines] - np.cumsum(counts)
        own = torch.repeat_interleave(upload(counts, np.int64))
        places = arange(len(own)) + upload(skipped, np.int64)[own]
        rows, cols = (own.int(), entries.index[places])[:: -1 if axis else 1]
        shape = (self.shape[0], len(lines)) if axis else (len(lines), self.shape[1])
        return GpuSparseCells(GpuTriplets(rows, cols, entries.values[places], shape))

    def _observed(self, block: slice, orders: Tensor) -> Tensor:
        values = self._entries[1].values
        return values[(upload(self._column_starts[block], np.int64)[:, None] + orders).clamp_(max=len(values) - 1)]

    def _read(self, axis: int, visit: Visit) -> Sums:
        return sparse_sums(self._entries[axis], visit.task, visit.factor, visit.direction)

    def _exceeding(self, left: Tensor, right: Tensor, by_row: Tensor, by_col: Tensor) -> Iterator[tuple[Tensor, ...]]:
        entries, rows = self._entries[0], self._rows()
        residual = residuals(entries, padded_factor(left), padded_factor(right))
        beyond = (residual.abs() > by_row[rows] * by_col[entries.index]).nonzero()[:, 0]
        yield torch.bincount(rows[beyond], minlength=self.shape[0]), entries.index[beyond], residual[beyond]


def _medians(samples: Tensor) -> Tensor:
    """Of each row, past its NaNs; 0 if it has nothing else."""
    return samples.nanquantile(0.5, 1, interpolation="midpoint").nan_to_num()
