"""Reading a block of the user's data, in whatever dtype: into the tiles of `reweighting`, a sample, or its outliers.

Where lines lie end to end in `values`, line i is at `starts[i]:starts[i + 1]`, and `positions` gives each value's
place along its line. It is empty for dense lines, which hold every place and NaN in their gaps.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, intrinsic, kernel
from rankfold.kernels.cpu.lanes import (
    Lanes,
    lane_count,
    load,
    pointer,
    prefetch,
    spread,
    store,
    transpose_square,
)
from rankfold.kernels.cpu.reweighting import FAR

_AHEAD = 8192  # bytes of a block, that are fetched before they are read


@intrinsic
def _trailing_zeros(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _context, builder, _, args: builder.cttz(args[0], ir.IntType(1)(0))


@helper
def _bounded(value: float) -> float:
    return value if abs(value) < FAR else FAR


@intrinsic
def _staged(_: Any, matrix: Any, at: Any, gain: Any, col_gain: Any, col: Any, out: Any) -> Any:
    """A vector for `out`, of `_bounded` matrix.flat[at:] · gain · col_gain[col:]."""
    lanes = Lanes(out.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def read(kind: Any, array: Any, position: Any) -> Any:
            vector = ir.VectorType(context.get_value_type(kind.dtype), lanes.count)
            return builder.load(pointer(context, builder, kind, array, position, to=vector), align=1)

        gains, doubles = read(col_gain, *args[3:5]), ir.VectorType(ir.DoubleType(), lanes.count)
        widened = builder.fpext if isinstance(matrix.dtype, types.Float) else builder.uitofp
        values = builder.fmul(widened(read(matrix, *args[:2]), doubles), spread(builder, args[2], doubles))
        values = builder.fptrunc(builder.fmul(values, gains), vector := context.get_value_type(lanes))
        far, far_below = vector([FAR] * lanes.count), vector([-FAR] * lanes.count)
        is_near = builder.and_(builder.fcmp_ordered("<", values, far), builder.fcmp_ordered(">", values, far_below))
        return builder.select(is_near, values, far)

    return lanes(matrix, types.int64, types.float64, col_gain, types.int64, out), emit


@helper
def _prefetch_vector(matrix: Array, at: int, out: Array) -> None:
    for line in range(0, lane_count(out), lane_count(matrix)):
        prefetch(matrix, at + line)


@kernel
def stage(matrix: Array, top: int, left: int, row_gain: Array, col_gain: Array, out: Array) -> None:
    """Fill `out` with the cells from (top, left) on, each times its two gains, and pad it with gaps."""
    lanes, n_cols, pitch = lane_count(out), len(col_gain), matrix.shape[1]
    in_vectors, span = n_cols - n_cols % lanes, _AHEAD // matrix.itemsize
    ahead = span if n_cols == pitch else -(-span // n_cols) * pitch
    for row in range(len(row_gain)):
        at, gain, target = (top + row) * pitch + left, row_gain[row], out[row]
        for col in range(0, in_vectors, lanes):
            _prefetch_vector(matrix, at + col + ahead, out)
            store(target, col, _staged(matrix, at + col, gain, col_gain, col, out))
        for col in range(in_vectors, n_cols):
            target[col] = _bounded(matrix[top + row, left + col] * gain * col_gain[col])
        for col in range(n_cols, len(target)):
            target[col] = FAR
    _pad_rows(out, len(row_gain))


@kernel
def stage_transposed(matrix: Array, top: int, left: int, row_gain: Array, col_gain: Array, out: Array) -> None:
    """As `stage`, with a row of `out` for each column. It goes by squares, of which the last in a band may overlap."""
    lanes, n_rows, n_cols, pitch = lane_count(out), len(row_gain), len(col_gain), matrix.shape[1]
    square, in_squares = np.empty((lanes, lanes), out.dtype), n_rows - n_rows % lanes if n_cols >= lanes else 0
    for row in range(0, in_squares, lanes):
        for first in range(0, n_cols, lanes):
            col = min(first, n_cols - lanes)
            for line in range(lanes):
                at, gain = (top + row + line) * pitch + left + col, row_gain[np.uint64(row + line)]
                _prefetch_vector(matrix, at + lanes * pitch, out)
                store(square, line * lanes, _staged(matrix, at, gain, col_gain, col, out))
            transpose_square(square)
            for line in range(lanes):
                store(out, (col + line) * out.shape[1] + row, load(square, line * lanes))
    for row in range(in_squares, n_rows):
        prefetch(matrix, (top + row + 32) * pitch + left)
        prefetch(matrix, (top + row + 32) * pitch + left + n_cols - 1)
        for col in range(np.uint64(n_cols)):
            value = matrix[np.uint64(top + row), np.uint64(left) + col]
            out[col, np.uint64(row)] = _bounded(value * row_gain[np.uint64(row)] * col_gain[col])
    for col in range(n_cols):
        for row in range(n_rows, out.shape[1]):
            out[col, row] = FAR
    _pad_rows(out, n_cols)


@helper
def _pad_rows(out: Array, first: int) -> None:
    for row in range(first, len(out)):
        for col in range(out.shape[1]):
            out[row, col] = FAR


@kernel
def stage_sparse(
    values: Array,
    starts: Array,
    positions: Array,
    line_gain: Array,
    place_gain: Array,
    basis: Array,
    tiles: Array,
    out: Array,
    local: Array,
) -> None:
    """Make sparse lines look dense: their scaled values in `out`, and the basis of their own places in `local`."""
    lanes = np.uint64(local.shape[2])
    for line in range(len(tiles)):
        first, count = tiles[line, 0], starts[line + 1] - starts[line]
        for cell in range(tiles[line, 1] * local.shape[2]):
            vector, lane = divmod(np.uint64(first + cell), lanes)
            if cell < count:
                place = np.uint64(positions[starts[line] + cell])
                out[first + cell] = _bounded(values[starts[line] + cell] * line_gain[line] * place_gain[place])
                for column in range(basis.shape[1]):
                    local[vector, column, lane] = basis[place, column]
            else:
                out[first + cell] = FAR
                for column in range(basis.shape[1]):
                    local[vector, column, lane] = 0


@kernel
def sample_lines(values: Array, starts: Array, counts: Array, samples: Array) -> None:
    """Copy evenly spaced ones of each line's `counts` observed values over the start of its row of `samples`."""
    for line, count in enumerate(counts):
        cells = values[starts[line] : starts[line + 1]]
        wanted, cell, passed = min(count, samples.shape[1]), -1, 0
        for taken in range(wanted):
            target = (2 * taken + 1) * count // (2 * wanted)
            if count == len(cells):
                cell = target
            else:
                while passed <= target:
                    cell += 1
                    passed += cells[cell] == cells[cell]
            samples[line, taken] = cells[cell]


@kernel
def exceeding(
    values: Array,
    starts: Array,
    positions: Array,
    factor: Array,
    other: Array,
    line_limit: Array,
    place_limit: Array,
    counts: Array,
    found: Array,
    errors: Array,
) -> int:
    """List, line by line, the places and residuals beyond the product of their limits. `other` is (rank, places)."""
    residual, n_found = np.empty(np.max(starts[1:] - starts[:-1])), 0
    for line in range(len(factor)):
        cells, places = values[starts[line] : starts[line + 1]], positions[starts[line] : starts[line + 1]]
        for cell in range(len(cells)):
            residual[cell] = cells[cell]
        for column in range(len(other)):
            coefficient, loadings = factor[line, column], other[column]
            if len(places):
                for cell in range(len(cells)):
                    residual[cell] -= coefficient * loadings[places[cell]]
            else:
                for cell in range(len(cells)):
                    residual[cell] -= coefficient * loadings[cell]
        limits, scale = place_limit[places] if len(places) else place_limit, line_limit[line]
        before = n_found
        for first in range(0, len(cells), 64):  # a bit for each cell, so that the comparisons vectorise
            sizes, bounds, marks = residual[first:], limits[first:], np.uint64(0)
            for cell in range(min(64, len(cells) - first)):
                marks |= np.uint64(abs(sizes[cell]) > scale * bounds[cell]) << np.uint64(cell)
            while marks:
                cell = first + _trailing_zeros(marks)
                found[n_found], errors[n_found] = places[cell] if len(places) else cell, residual[cell]
                marks, n_found = marks & (marks - np.uint64(1)), n_found + 1
        counts[line] = n_found - before
    return n_found
