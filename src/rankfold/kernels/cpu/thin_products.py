"""A real stack of matrices multiplied by two thin bases, Aᵢ V and Aᵢᵀ U for every i, in one pass.

BLAS takes five times as long at such shapes. Each matrix is scaled into a single-precision copy, padded with zeros,
which stays in the cache for its products. Meanwhile the next one is fetched, a little in each turn of every loop.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import aligned_zeros, lane_count, load, prefetch, store, total, zeros
from rankfold.kernels.cpu.padding import padded
from rankfold.kernels.cpu.stack import row_blocks
from rankfold.kernels.threads import map_blocks


def thin_products(matrices: Array, u: Array, v: Array, factor: float) -> Array:
    """Row i is `factor * np.vstack([Aᵢ V, Aᵢᵀ U]).T`, flattened, in single precision. The stack must be finite."""
    u_rows, v_rows = padded(u.T, np.float32), padded(v.T, np.float32)
    shape = u_rows.shape[1], v_rows.shape[1]
    out = np.empty((len(matrices), len(u_rows), len(u) + len(v)), np.float32)

    def fill(block: slice) -> None:
        copy, sums = aligned_zeros(shape, np.float32), aligned_zeros((max(shape),), np.float32)
        _products(matrices[block], factor, u_rows, v_rows, copy, sums, out[block])

    map_blocks(fill, row_blocks(matrices))
    return out.reshape(len(out), -1)


@kernel
def _products(matrices: Array, factor: float, u: Array, v: Array, copy: Array, sums: Array, out: Array) -> None:
    (_, n1, n2), lanes = matrices.shape, lane_count(copy)
    # Cells to fetch for each row that is copied, each four that meet V, and each vector of columns that meets U.
    share = n1 * n2 // (2 * len(u) + 2)
    copying, across, down = 2 * share // n1, 4 * share // n1, lanes * share // copy.shape[1]
    for i in range(len(out)):
        fetched = (i + 1) * n1 * n2
        for row in range(n1):
            fetched, source, target = _fetch(matrices, fetched, copying), matrices[i, row], copy[row]
            for j in range(n2):
                target[j] = factor * source[j]
        for column in range(len(u)):
            above, below = out[i, column, :n1], out[i, column, n1:]
            for row in range(0, n1, 4):
                fetched = _fetch(matrices, fetched, across)
                _four_dots(copy, row, v[column], sums)
            for j in range(n1):
                above[j] = sums[j]
            for j in range(0, n2, lanes):
                fetched = _fetch(matrices, fetched, down)
                _weighted_rows(copy, n1, j, u[column], sums)
            for j in range(n2):
                below[j] = sums[j]


@helper
def _fetch(matrices: Array, first: int, count: int) -> int:
    for at in range(first, first + count, lane_count(matrices)):
        prefetch(matrices, at)
    return first + count


@helper
def _four_dots(copy: Array, row: int, weights: Array, sums: Array) -> None:
    """sums[row : row + 4] = copy[row : row + 4] @ weights"""
    width = copy.shape[1]
    a = b = c = d = zeros(copy)
    for j in range(0, width, lane_count(copy)):
        w, at = load(weights, j), row * width + j
        a, b = a + load(copy, at) * w, b + load(copy, at + width) * w
        c, d = c + load(copy, at + 2 * width) * w, d + load(copy, at + 3 * width) * w
    for line, products in enumerate((a, b, c, d)):
        sums[np.uint64(row + line)] = total(products)


@helper
def _weighted_rows(copy: Array, n_rows: int, j: int, weights: Array, sums: Array) -> None:
    """The vector at j of sums = weights @ copy."""
    width = copy.shape[1]
    a = b = c = d = zeros(copy)
    for row in range(0, n_rows, 4):
        at, w = row * width + j, weights[row : row + 4]
        a, b = a + load(copy, at) * w[0], b + load(copy, at + width) * w[1]
        c, d = c + load(copy, at + 2 * width) * w[2], d + load(copy, at + 3 * width) * w[3]
    store(sums, j, a + b + c + d)
