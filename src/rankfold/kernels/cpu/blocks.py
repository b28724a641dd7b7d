"""All of a half-sweep's work on a block of rows, in one call.

BLAS does the dense products no faster, and each return to Python between them costs as much as the product itself.
Factors and matrices are float32, and as wide as a whole number of vectors.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import lane_count, load, prefetch_to_write, store, zeros
from rankfold.kernels.cpu.row_step import step_rows

_TILE = 64  # rows


@kernel
def improve_rows(
    starts: Array,
    records: Array,
    totals: Array,
    own: Array,
    means: Array,
    rebase: Array,
    covariance: Array,
    other: Array,
    terms: Array,
    noise: float,
    relaxation: float,
    tag: tuple[int, ...],
    moments: Array,
) -> float:
    """`step_rows` on own @ rebase, in place, and then `add_moments`. Prior `means` that are all zero have no rows."""
    width = own.shape[1]
    room, squares = np.empty((_TILE, width), np.float32), 0.0
    for first in range(0, len(own), _TILE):
        last = first + _TILE
        rows, ends, weights = own[first:last], starts[first : last + 1], totals[first:last]
        _times(rows, rebase, room)
        for at in range(0, rows.size, lane_count(own)):
            store(rows, at, load(room, at))
            prefetch_to_write(rows, at + _TILE * width)
        _times(rows, covariance, room)
        for row in range(len(rows)):
            for at in range(row * width, (row + 1) * width, lane_count(own)):
                mean = load(means, first * width + at) if len(means) else zeros(own)
                store(room, at, load(room, at) * weights[np.uint64(row)] + (load(rows, at) - mean) * noise)
        squares += step_rows(ends, records, weights, rows, room, other, terms, noise, relaxation, tag)
        add_moments(weights, rows, moments)
    return squares


@kernel
def add_moments(totals: Array, own: Array, moments: Array) -> None:
    """Add Σ z zᵀ to moments[0] and Σ total · z zᵀ to moments[1], on and above their diagonals at least."""
    width, lanes = own.shape[1], lane_count(own)
    for first in range(0, len(own), _TILE):
        for lane in range(0, width, lanes):
            for column in range(0, lane + lanes, 2):
                a = b = c = d = zeros(own)
                for row in range(first, min(first + _TILE, len(own))):
                    at = np.uint64(row)
                    z = load(own, row * width + lane)
                    weighted = z * totals[at]
                    x, y = own[at, np.uint64(column)], own[at, np.uint64(column + 1)]
                    a, b, c, d = a + z * x, b + z * y, c + weighted * x, d + weighted * y
                for line, sums in ((0, a), (1, b), (width, c), (width + 1, d)):
                    spot = (column + line) * width + lane
                    store(moments, spot, load(moments, spot) + sums)


@helper
def _times(rows: Array, matrix: Array, out: Array) -> None:
    """out = rows @ matrix, four rows at a time; `out` has room for the last four."""
    width, last = len(matrix), len(rows) - 1
    for row in range(0, len(rows), 4):
        p, q, r, s = rows[row], rows[min(row + 1, last)], rows[min(row + 2, last)], rows[min(row + 3, last)]
        for lane in range(0, width, lane_count(rows)):
            a = b = c = d = zeros(rows)
            for inner in range(width):
                m = load(matrix, inner * width + lane)
                a, b, c, d = a + m * p[inner], b + m * q[inner], c + m * r[inner], d + m * s[inner]
            for line, sums in enumerate((a, b, c, d)):
                store(out, (row + line) * width + lane, sums)
