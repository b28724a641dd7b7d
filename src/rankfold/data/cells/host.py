"""`Cells` in main memory: a dense array read in place, or the entries of a sparse matrix."""

import math
import threading
from abc import ABC, abstractmethod
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from rankfold.base.arrays import Array, DeviceArray
from rankfold.data.cells.protocol import COLUMN_SAMPLES, ColumnMedians, Refit, Regression
from rankfold.data.entries.grouped import repeat_error
from rankfold.data.entries.triplets import as_dense, as_triplets, infinity_error
from rankfold.kernels.cpu import staging
from rankfold.kernels.cpu.lanes import LINE_BYTES, aligned_zeros, padded_width
from rankfold.kernels.cpu.reweighting import N_SUMS, UNROLL, refit_tiles
from rankfold.kernels.threads import map_blocks, slices

_BLOCK_CELLS = 1 << 17
_GROUP = LINE_BYTES // 4  # the most lines in a tile
_SHORT, _CACHED = 256, 4096  # places: lines that are worth transposing into lanes, and whose tile fits the cache
_NATIVE = (np.uint8, np.float32, np.float64)  # other dtypes are converted a block at a time
_DENSE = np.empty(0, np.int32)


class Lines(NamedTuple):
    """A block of lines, end to end."""

    values: Array
    starts: Array
    positions: Array


class Tiles(NamedTuple):
    """A block of lines, as `refit_tiles` takes it."""

    cells: Array
    spans: Array
    pitch: int
    basis: Array
    longest: int


class _Workspace(threading.local):
    """Each thread's buffers. They are kept between blocks, since fresh pages cost as much as the work on them."""

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(vars(self).get(name, ())) <= size:
            vars(self)[name] = aligned_zeros((size + size // 4 + 1,), np.uint8)
        return np.ndarray(shape, dtype, vars(self)[name])


class HostCells(ABC):
    """Works on blocks of lines, on all threads. Subclasses say how a block is read."""

    dtype: np.dtype[Any]
    counts: tuple[Array, Array]
    _blocks: list[list[slice]]
    _stored_axis = 0
    """The axis whose lines are quickest to read whole."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._space = shape, _Workspace()

    def columns(self) -> ColumnMedians:
        def work(block: slice) -> Array:
            samples = self._sample_columns(block)
            deviations = np.abs(samples / 2 - _medians(samples)[:, None] / 2)
            return np.array([2 * _medians(deviations), _medians(np.where(samples == 0, np.nan, np.abs(samples)))])

        return ColumnMedians(*np.hstack(map_blocks(work, self._sampled_blocks())))

    def on_device(self, array: Array) -> DeviceArray:
        return array

    def refit(self, axis: int, factor: Array, regression: Regression) -> Refit:
        line_gain, place_gain, basis, mean, ridge, cutoffs, dtype = regression
        (n_lines, rank), width, lanes = factor.shape, basis.shape[1], padded_width(1, dtype)
        lines = np.zeros((max(2 * rank, width + N_SUMS), _rounded_up(n_lines, _GROUP)), dtype)
        lines[:rank, :n_lines] = factor.T / cutoffs
        lines[rank : 2 * rank, :n_lines] = (factor.T - mean[:, None]) * ridge[:, None] / cutoffs
        line_gain, packed, penalty = line_gain / cutoffs, self._pack(axis, basis, dtype), ridge.astype(dtype)

        def work(block: slice) -> None:
            *tiles, longest = self._stage(axis, block, line_gain[block], place_gain, packed)
            scratch = self._space.array("scratch", ((3 * longest + 5 * width) * lanes,), dtype)
            refit_tiles(*tiles, penalty, lines, block.start, scratch)

        map_blocks(work, self._blocks[axis])
        found, counted = lines[: width + 3, :n_lines] * cutoffs, lines[width + 3 : width + N_SUMS, :n_lines]
        moved, probed, (median, energy, gain) = (factor.T + found[:rank]).T, found[rank:width].T, found[width:]
        return Refit(moved, probed, median, energy * cutoffs, gain * cutoffs, *counted.astype(float))

    def outliers(self, factors: tuple[Array, Array], limits: tuple[Array, Array]) -> scipy.sparse.csr_array:
        axis = self._stored_axis
        own, other = np.ascontiguousarray(factors[axis]), np.ascontiguousarray(factors[1 - axis].T)
        counts = np.zeros(len(own) + 1, np.int64)

        def work(block: slice) -> tuple[Array, Array]:
            lines = self._read(axis, block)
            found = self._space.array("cells", lines.values.shape, np.int32)
            errors = self._space.array("scratch", lines.values.shape, float)
            n_found = staging.exceeding(
                *lines, own[block], other, limits[axis][block], limits[1 - axis], counts[1:][block], found, errors
            )
            return errors[:n_found].copy(), found[:n_found].copy()

        errors, found = map(np.concatenate, zip(*map_blocks(work, self._blocks[axis]), strict=True))
        starts = np.cumsum(counts, dtype=np.int32 if len(found) < 2**31 else np.int64)
        form = scipy.sparse.csc_array if axis else scipy.sparse.csr_array
        return form((errors, found, starts), shape=self.shape).tocsr()

    def _sampled_blocks(self) -> list[slice]:
        return self._blocks[1]

    def _sample_columns(self, block: slice) -> Array:
        counts, lines = self.counts[1][block], self._read(1, block)
        samples = np.full((len(counts), min(counts.max(initial=1), COLUMN_SAMPLES)), np.nan)
        staging.sample_lines(lines.values, lines.starts, counts, samples)
        return samples

    @abstractmethod
    def dense(self) -> DeviceArray: ...

    @abstractmethod
    def take(self, axis: int, lines: Array) -> "HostCells": ...

    @abstractmethod
    def _read(self, axis: int, block: slice) -> Lines: ...

    @abstractmethod
    def _pack(self, axis: int, basis: Array, dtype: DTypeLike) -> Array:
        """The basis as `_stage` wants it."""

    @abstractmethod
    def _stage(self, axis: int, block: slice, line_gain: Array, place_gain: Array, basis: Array) -> Tiles: ...


class DenseCells(HostCells):
    """The user's own array, in its own dtype and layout, with NaN in its gaps. It is never copied whole."""

    def __init__(self, matrix: Array, name: str = "Y") -> None:
        super().__init__((len(matrix), len(matrix.T)))
        matrix = _read_only(matrix)
        self.dtype, self._views = matrix.dtype, (matrix, matrix.T)
        self._stored_axis = stored = int(abs(matrix.strides[0]) < abs(matrix.strides[1]))
        self._across = [self.shape[1 - axis] <= (_SHORT if axis == stored else _CACHED) for axis in (0, 1)]
        self._blocks = [self._cut(axis) for axis in (0, 1)]
        self.counts = np.full(len(matrix), len(matrix.T)), np.full(len(matrix.T), len(matrix))
        blocks, view = self._blocks[stored] if matrix.dtype.kind == "f" else [], self._views[stored]
        for block in compress(blocks, map_blocks(lambda block: not np.isfinite(view[block]).all(), blocks)):
            finite = np.isfinite(part := view[block])
            if np.isinf(part).any():
                position = np.argwhere(np.isinf(part))[0] + (block.start, 0)
                raise infinity_error(name, *position[:: -1 if stored else 1])
            self.counts[stored][block] -= (~finite).sum(1)
            self.counts[1 - stored][:] -= (~finite).sum(0)

    def dense(self) -> DeviceArray:
        return as_dense(self._views[0])

    def take(self, axis: int, lines: Array) -> "DenseCells":
        stored = self._views[self._stored_axis]
        if axis == self._stored_axis:
            taken = stored[lines]
        else:  # `take` is the quicker, but would first copy the whole of a strided matrix
            taken = stored.take(lines, 1) if stored.flags.c_contiguous else np.ascontiguousarray(stored[:, lines])
        return DenseCells(taken.T if self._stored_axis else taken)

    def _cut(self, axis: int) -> list[slice]:
        n_lines, n_places = self._views[axis].shape
        if self._across[axis]:
            groups = slices(-(-n_lines // _GROUP), max(_BLOCK_CELLS // _GROUP // _rounded_up(n_places, _GROUP), 1))
            return [slice(part.start * _GROUP, min(part.stop * _GROUP, n_lines)) for part in groups]
        # Lines that cut through the layout are read a cache line at a time, unless that is much of the matrix.
        least = 0 if axis == self._stored_axis else min(LINE_BYTES // self.dtype.itemsize, n_lines // 8)
        return slices(n_lines, max(_BLOCK_CELLS // n_places, least, 1))

    def _sampled_blocks(self) -> list[slice]:
        has_gaps = self.counts[1].min() < self.shape[0]  # without any, only the samples are read
        return self._blocks[1] if has_gaps else slices(self.shape[1], _BLOCK_CELLS // COLUMN_SAMPLES)

    def _sample_columns(self, block: slice) -> Array:
        if (self.counts[1][block] < self.shape[0]).any():
            return super()._sample_columns(block)
        wanted = min(self.shape[0], COLUMN_SAMPLES)
        rows = (2 * np.arange(wanted) + 1) * self.shape[0] // (2 * wanted)
        return self._views[1][block, rows].astype(float, order="C")

    def _read(self, axis: int, block: slice) -> Lines:
        part = _native(self._views[axis][block])
        return Lines(part.reshape(-1), np.arange(len(part) + 1) * part.shape[1], _DENSE)

    def _pack(self, axis: int, basis: Array, dtype: DTypeLike) -> Array:
        lanes, width = 1 if self._across[axis] else padded_width(1, dtype), basis.shape[1]
        length = _rounded_up(len(basis), UNROLL * lanes) // lanes
        padded, packed = np.zeros((width, length * lanes), dtype), aligned_zeros((length, width, lanes), dtype)
        padded[:, : len(basis)] = basis.T
        packed[:] = padded.reshape(width, length, lanes).transpose(1, 0, 2)
        return packed.reshape(length, width) if self._across[axis] else packed

    def _stage(self, axis: int, block: slice, line_gain: Array, place_gain: Array, basis: Array) -> Tiles:
        across, lanes, length = self._across[axis], padded_width(1, basis.dtype), len(basis)
        n_tiles = -(-len(line_gain) // lanes) if across else len(line_gain)
        # An odd pitch spreads a tile's vectors over all of the cache's sets.
        shape = (length, (n_tiles | 1) * lanes) if across else (n_tiles, length * lanes)
        cells = self._space.array("cells", shape, basis.dtype)
        spans = _even_spans(n_tiles, lanes if across else shape[1], length)

        stored, whole, first = self._views[self._stored_axis], axis == self._stored_axis, block.start
        if not (stored.flags.c_contiguous and stored.dtype in _NATIVE):
            stored, first = _native(stored[block] if whole else stored[:, block]), 0
        region = (first, 0, line_gain, place_gain) if whole else (0, first, place_gain, line_gain)
        (staging.stage_transposed if whole == across else staging.stage)(stored, *region, cells)
        return Tiles(cells.reshape(-1), spans, shape[1] if across else lanes, basis, length)


class SparseCells(HostCells):
    """The stored entries of a sparse matrix, once by rows and once by columns."""

    def __init__(self, matrix: scipy.sparse.sparray, name: str = "Y") -> None:
        rows, cols, values, shape = as_triplets(matrix, name)
        super().__init__(shape)
        by_row = scipy.sparse.csr_array((values, (rows, cols)), shape=shape)
        if by_row.nnz < len(values):
            times = scipy.sparse.csr_array((np.ones(len(values)), (rows, cols)), shape=shape).tocoo()
            raise repeat_error(*(line[times.data.argmax()] for line in times.coords))
        self._lines = [
            Lines(_read_only(form.data), form.indptr.astype(np.int64), form.indices.astype(np.int32, copy=False))
            for form in (by_row, by_row.tocsc())
        ]
        self.dtype = values.dtype
        self.counts = np.diff(self._lines[0].starts), np.diff(self._lines[1].starts)
        self._blocks = [_even_blocks(_rounded_up(counts + 1, UNROLL * _GROUP)) for counts in self.counts]

    def dense(self) -> DeviceArray:
        matrix, (values, _, cols) = np.full(self.shape, np.nan), self._lines[0]
        matrix[np.arange(len(matrix)).repeat(self.counts[0]), cols] = values
        return matrix

    def take(self, axis: int, lines: Array) -> "SparseCells":
        values, starts, positions = self._lines[axis]
        taken = scipy.sparse.csr_array((values, positions, starts), (self.shape[axis], self.shape[1 - axis]))[lines]
        return SparseCells(taken.T if axis else taken)

    def _read(self, axis: int, block: slice) -> Lines:
        values, starts, positions = self._lines[axis]
        cells = slice(starts[block.start], starts[block.stop])
        return Lines(values[cells], starts[block.start : block.stop + 1] - cells.start, positions[cells])

    def _pack(self, axis: int, basis: Array, dtype: DTypeLike) -> Array:
        return np.ascontiguousarray(basis, dtype)

    def _stage(self, axis: int, block: slice, line_gain: Array, place_gain: Array, basis: Array) -> Tiles:
        lanes = padded_width(1, basis.dtype)
        lengths = _rounded_up(self.counts[axis][block], UNROLL * lanes) // lanes
        firsts, size = np.cumsum(lengths) - lengths, int(lengths.sum())
        spans = np.column_stack([firsts * lanes, lengths, firsts])
        cells = self._space.array("cells", (size * lanes,), basis.dtype)
        local = self._space.array("basis", (size, basis.shape[1], lanes), basis.dtype)
        staging.stage_sparse(*self._read(axis, block), line_gain, place_gain, basis, spans, cells, local)
        return Tiles(cells, spans, lanes, local, int(lengths.max()))


@lru_cache(32)
def _even_spans(n_tiles: int, apart: int, length: int) -> Array:
    """Kept, since NumPy lets go of the GIL to make them, and threads then wait for each other."""
    return np.column_stack(np.broadcast_arrays(np.arange(n_tiles, dtype=np.int64) * apart, length, 0))


def _medians(samples: Array) -> Array:
    """Of each row, past its NaNs. Several times quicker than `nanmedian` on short rows."""
    ordered, lines = np.sort(samples), np.arange(len(samples))
    counts = np.count_nonzero(ordered == ordered, axis=1)
    return np.nan_to_num(ordered[lines, (counts - 1) // 2] / 2 + ordered[lines, counts // 2] / 2)


def _native(part: Array) -> Array:
    return _read_only(np.ascontiguousarray(part, part.dtype if part.dtype in _NATIVE else float))


def _read_only(array: Array) -> Array:
    """A view, so that one compiled form serves the user's read-only arrays too."""
    view = array.view()
    view.flags.writeable = False
    return view


def _rounded_up(count: Any, multiple: int) -> Any:
    return -(-count // multiple) * multiple


def _even_blocks(sizes: Array) -> list[slice]:
    ends = np.cumsum(sizes)
    cuts = np.unique([*np.searchsorted(ends, np.arange(0, ends[-1], _BLOCK_CELLS // 4)), len(sizes)])
    return list(map(slice, cuts[:-1], cuts[1:]))
