"""A real stack of matrices multiplied by two thin bases, Aᵢ V and Aᵢᵀ U for every i, in one pass.

BLAS takes five times as long at such shapes. Four rows meet two columns of both bases at a time, all in registers.
"""

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.jit import helper, kernel
from rankfold.kernels.lanes import aligned_zeros, lane_count, load, prefetch, store, total, zeros
from rankfold.kernels.padding import padded
from rankfold.kernels.stack import row_blocks
from rankfold.kernels.threads import map_blocks

_AHEAD = 1024  # cells


def thin_products(matrices: Array, u: Array, v: Array, factor: float) -> Array:
    """Row i is `factor * np.vstack([Aᵢ V, Aᵢᵀ U]).T`, flattened, in single precision. The stack must be finite."""
    (count, n1, n2), dtype = matrices.shape, matrices.dtype
    u_rows, v_rows = _padded_transpose(u, dtype), _padded_transpose(v, dtype)
    flat, out = matrices.reshape(-1), np.empty((count, u.shape[1], n1 + n2), np.float32)

    def fill(source: Array, part: Array) -> None:
        sums = aligned_zeros(u_rows.shape, dtype), aligned_zeros(v_rows.shape, dtype)
        _products(source, n1, n2, u_rows, v_rows, factor, *sums, part)

    # Reads run past the end of a row and of a matrix, against zero weights. The last matrices get room for that.
    overrun = 3 * n2 + v_rows.shape[1]
    inside = max(count - -(-overrun // (n1 * n2)), 0)
    map_blocks(lambda block: fill(flat[block.start * n1 * n2 :], out[block]), row_blocks(matrices[:inside]))
    fill(np.concatenate([flat[inside * n1 * n2 :], np.zeros(overrun, dtype)]), out[inside:])
    return out.reshape(count, -1)


def _padded_transpose(basis: Array, dtype: np.dtype) -> Array:
    """With an even number of rows, since the kernel takes two at a time."""
    return padded(basis.T, dtype, basis.shape[1] + basis.shape[1] % 2)


@kernel
def _products(
    cells: Array, n1: int, n2: int, u: Array, v: Array, factor: float, across: Array, down: Array, out: Array
) -> None:
    for i in range(len(out)):
        down[:] = 0
        for row in range(0, n1, 4):
            for column in range(0, len(u), 2):
                _four_rows(cells, (i * n1 + row) * n2, n2, row, column, u, v, across, down)
        for column in range(out.shape[1]):
            above, below = out[i, column, :n1], out[i, column, n1:]
            for j in range(n1):
                above[j] = factor * across[column, j]
            for j in range(n2):
                below[j] = factor * down[column, j]


@helper
def _four_rows(
    cells: Array, start: int, n2: int, row: int, column: int, u: Array, v: Array, across: Array, down: Array
) -> None:
    """Set these rows of A V in `across`, and add their part of Aᵀ U to `down`, for `column` and the next."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zeros(cells)
    p0, p1, p2, p3 = u[column, row], u[column, row + 1], u[column, row + 2], u[column, row + 3]
    q0, q1, q2, q3 = u[column + 1, row], u[column + 1, row + 1], u[column + 1, row + 2], u[column + 1, row + 3]
    first, second = column * v.shape[1], (column + 1) * v.shape[1]
    for j in range(0, n2, lane_count(cells)):
        for line in range(2):  # each pair of columns fetches half of the rows to come
            prefetch(cells, start + _AHEAD + 4 * j + ((column + line) % 4) * lane_count(cells))
        x0, x1 = load(cells, start + j), load(cells, start + n2 + j)
        x2, x3 = load(cells, start + 2 * n2 + j), load(cells, start + 3 * n2 + j)
        weights = load(v, first + j)
        a0, a1, a2, a3 = a0 + x0 * weights, a1 + x1 * weights, a2 + x2 * weights, a3 + x3 * weights
        weights = load(v, second + j)
        b0, b1, b2, b3 = b0 + x0 * weights, b1 + x1 * weights, b2 + x2 * weights, b3 + x3 * weights
        store(down, first + j, load(down, first + j) + x0 * p0 + x1 * p1 + x2 * p2 + x3 * p3)
        store(down, second + j, load(down, second + j) + x0 * q0 + x1 * q1 + x2 * q2 + x3 * q3)
    for offset, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
        across[column, row + offset], across[column + 1, row + offset] = total(a), total(b)
