"""The passes that robust PCA makes over its data: the interface, and its CPU form for dense and sparse matrices.

A *line* is a row (axis 0) or a column (axis 1), and its *places* are the lines of the other axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import scipy.sparse

from rankfold.arrays import Array
from rankfold.errors import InputError
from rankfold.kernels import reweighting
from rankfold.kernels.lanes import LINE_BYTES, padded_width
from rankfold.kernels.threads import map_blocks, slices
from rankfold.problems.triplets import as_dense, as_triplets, infinity_error

Result = TypeVar("Result")

_BLOCK_CELLS = 1 << 17
_SAMPLES = 64  # per column, for its median and spread
_NATIVE = (np.uint8, np.float32, np.float64)  # other dtypes are converted a block at a time
_DENSE = np.empty(0, np.int32)


class Regression(NamedTuple):
    """The problem that every line of one axis solves, on values multiplied by their line's and their place's gain."""

    line_gain: Array
    place_gain: Array
    basis: Array
    """(places, rank + probes). The Gram matrix per observed cell of its first `rank` columns is the identity."""
    mean: Array
    ridge: Array
    """The penalty is Σ ridge (factor − mean)², over `rank` columns."""
    windows: Array
    """Per line, the residual at which a cell's weight w reaches zero."""
    dtype: type[np.floating]


class Refit(NamedTuple):
    """Per line, with the residuals r and weights w that its new factor gives."""

    factor: Array
    probed: Array
    """Σ w r × each probe"""
    median: Array
    """Of |r| inside the window, or the lower quartile of all |r| if that is more."""
    energy: Array
    """Σ (w r)²"""
    gain: Array
    """How far the line's weighted sum of squares fell."""
    shoulder: Array
    """The cells from one to two windows out, less half of those from two to four. Evenly spread errors cancel."""


class Columns(NamedTuple):
    """What a sample of each column's values shows. All are medians, and 0 for a column with no value."""

    deviation: Array
    """Of the distance from the column's median."""
    magnitude: Array
    """Of the absolute values that are not zero."""


class Cells(Protocol):
    """Observed cells held somewhere. A new device implements this, and the solver does not change."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    counts: tuple[Array, Array]
    """The observed cells of each row and of each column."""

    def columns(self) -> Columns: ...

    def refit(self, axis: int, factor: Array, regression: Regression) -> Refit:
        """One pass: residuals, weights, gradient and step of every line."""

    def outliers(self, factors: tuple[Array, Array], limits: tuple[Array, Array]) -> scipy.sparse.csr_array:
        """Data minus fit, wherever it exceeds the product of its row's and its column's limit."""


class Lines(NamedTuple):
    """A block of lines, as the kernels take it."""

    values: Array
    starts: Array
    positions: Array


class HostCells(ABC):
    """`Cells` in main memory, worked on in blocks of lines. Subclasses say how a block is read."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    counts: tuple[Array, Array]
    _blocks: list[list[slice]]

    def columns(self) -> Columns:
        def work(block: slice, lines: Lines) -> Array:
            samples = np.full((len(lines.starts) - 1, min(self.counts[1][block].max(initial=1), _SAMPLES)), np.nan)
            reweighting.sample_lines(lines.values, lines.starts, self.counts[1][block], samples)
            deviations = np.abs(samples / 2 - _medians(samples)[:, None] / 2)
            return np.array([2 * _medians(deviations), _medians(np.where(samples == 0, np.nan, np.abs(samples)))])

        return Columns(*np.hstack(self._each(1, work)))

    def refit(self, axis: int, factor: Array, regression: Regression) -> Refit:
        line_gain, place_gain, basis, mean, ridge, windows, dtype = regression
        rank, packed = len(ridge), self._pack(basis, np.dtype(dtype))
        moved, sums = np.empty((len(factor), basis.shape[1])), np.empty((len(factor), reweighting.N_SUMS))
        moved[:, :rank] = factor

        def work(block: slice, lines: Lines) -> None:
            reweighting.refit_lines(
                *lines, line_gain[block], place_gain, packed, mean, ridge, windows[block], moved[block], sums[block]
            )

        self._each(axis, work)
        return Refit(moved[:, :rank], moved[:, rank:], *sums.T)

    def outliers(self, factors: tuple[Array, Array], limits: tuple[Array, Array]) -> scipy.sparse.csr_array:
        left, right = np.ascontiguousarray(factors[0]), np.ascontiguousarray(factors[1].T)
        counts = np.zeros(len(left) + 1, np.int64)

        def work(block: slice, lines: Lines) -> tuple[Array, Array]:
            found, errors = np.empty(len(lines.values), np.int32), np.empty(len(lines.values))
            n_found = reweighting.exceeding(
                *lines, left[block], right, limits[0][block], limits[1], counts[1:][block], found, errors
            )
            return errors[:n_found].copy(), found[:n_found].copy()

        errors, found = map(np.concatenate, zip(*self._each(0, work), strict=True))
        starts = np.cumsum(counts, dtype=np.int32 if len(found) < 2**31 else np.int64)
        return scipy.sparse.csr_array((errors, found, starts), shape=self.shape)

    def _each(self, axis: int, work: Callable[[slice, Lines], Result]) -> list[Result]:
        def run(block: slice) -> Result:
            lines = self._read(axis, block)
            lines.values.flags.writeable = False  # a view; so one compiled form serves read-only data too
            return work(block, lines)

        return map_blocks(run, self._blocks[axis])

    @abstractmethod
    def _read(self, axis: int, block: slice) -> Lines: ...

    @abstractmethod
    def _pack(self, basis: Array, dtype: np.dtype[Any]) -> Array: ...


class DenseCells(HostCells):
    """The user's own array, in its own dtype and layout, with NaN in its gaps. It is never copied whole."""

    def __init__(self, matrix: Array, name: str = "Y") -> None:
        self.shape, self.dtype, self._views = (len(matrix), len(matrix.T)), matrix.dtype, (matrix, matrix.T)
        self._blocks = [slices(len(view), _lines_per_block(view)) for view in self._views]
        self.counts = np.full(len(matrix), len(matrix.T)), np.full(len(matrix.T), len(matrix))
        axis = int(matrix.flags.f_contiguous)
        for block in self._blocks[axis] if matrix.dtype.kind == "f" else ():
            if (finite := np.isfinite(part := self._views[axis][block])).all():
                continue
            if np.isinf(part).any():
                position = np.argwhere(np.isinf(part))[0] + (block.start, 0)
                raise infinity_error(name, *position[:: -1 if axis else 1])
            self.counts[axis][block] -= (~finite).sum(1)
            self.counts[1 - axis][:] -= (~finite).sum(0)

    def _read(self, axis: int, block: slice) -> Lines:
        part = self._views[axis][block]
        if part.dtype not in _NATIVE:
            part = part.astype(np.float64, order="C")
        elif not part.flags.c_contiguous:
            part.flags.writeable = False
            across, part = part, np.empty(part.shape, part.dtype)
            reweighting.transpose(across, part)
        return Lines(part.reshape(-1), np.arange(len(part) + 1) * part.shape[1], _DENSE)

    def _pack(self, basis: Array, dtype: np.dtype[Any]) -> Array:
        return reweighting.interleaved(basis, padded_width(1, dtype), dtype)


class SparseCells(HostCells):
    """The stored entries of a sparse matrix, once by rows and once by columns."""

    def __init__(self, matrix: Any, name: str = "Y") -> None:
        rows, cols, values, shape = as_triplets(matrix, name)
        by_row = scipy.sparse.csr_array((values, (rows, cols)), shape=shape)
        if by_row.nnz < len(values):
            times = scipy.sparse.csr_array((np.ones(len(values)), (rows, cols)), shape=shape).tocoo()
            row, col = (line[times.data.argmax()] for line in times.coords)
            raise InputError(f"{name}[{row}, {col}] is stored more than once. Keep one value for each cell.")
        self._lines = [
            Lines(form.data, form.indptr.astype(np.int64), form.indices.astype(np.int32, copy=False))
            for form in (by_row, by_row.tocsc())
        ]
        self.shape, self.dtype = shape, values.dtype
        self._blocks = [_even_blocks(lines.starts) for lines in self._lines]
        self.counts = np.diff(self._lines[0].starts), np.diff(self._lines[1].starts)

    def _read(self, axis: int, block: slice) -> Lines:
        values, starts, positions = self._lines[axis]
        cells = slice(starts[block.start], starts[block.stop])
        return Lines(values[cells], starts[block.start : block.stop + 1] - cells.start, positions[cells])

    def _pack(self, basis: Array, dtype: np.dtype[Any]) -> Array:
        return np.ascontiguousarray(basis, dtype)[:, :, None]


def as_cells(Y: Any, name: str = "Y") -> HostCells:
    """The cells of an array with NaN, a masked array or a sparse matrix, whose stored zeros count."""
    if scipy.sparse.issparse(Y):
        return SparseCells(Y, name)
    if isinstance(Y, np.ndarray) and Y.dtype.kind in "fiub" and Y.ndim == 2 and Y.size and not np.ma.isMaskedArray(Y):
        return DenseCells(np.asarray(Y), name)
    return DenseCells(as_dense(Y, name), name)


def _medians(samples: Array) -> Array:
    """Of each row, past its NaNs. Several times quicker than `nanmedian` on short rows."""
    ordered, lines = np.sort(samples), np.arange(len(samples))
    counts = np.count_nonzero(ordered == ordered, axis=1)
    return np.nan_to_num(ordered[lines, (counts - 1) // 2] / 2 + ordered[lines, counts // 2] / 2)


def _lines_per_block(view: Array) -> int:
    """Lines that run across the layout are read a cache line at a time, unless that is much of the matrix."""
    return max(_BLOCK_CELLS // view.shape[1], min(LINE_BYTES // view.itemsize, len(view) // 8), 1)


def _even_blocks(starts: Array) -> list[slice]:
    cuts = np.unique([0, *np.searchsorted(starts, np.arange(0, starts[-1], _BLOCK_CELLS // 4)), len(starts) - 1])
    return list(map(slice, cuts[:-1], cuts[1:]))
