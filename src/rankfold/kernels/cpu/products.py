"""Chosen entries of a product of two factors."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.threads import map_blocks, slices


def paired_dots(left: Array, right: Array, rows: Array, cols: Array) -> Array:
    """`(left @ right.conj().T)[rows, cols]` for positions of one shape, already checked to be in range."""
    dtype = np.result_type(left, right, np.float64)
    left, right = np.ascontiguousarray(left, dtype), np.ascontiguousarray(right, dtype)
    out = np.empty(rows.shape, dtype)
    i, j, flat = rows.reshape(-1), cols.reshape(-1), out.reshape(-1)

    def fill(block: slice) -> None:
        _paired_dots(left, right, i[block].astype(np.uint64), j[block].astype(np.uint64), flat[block])

    map_blocks(fill, slices(len(flat), 1 << 16))
    return out


@kernel
def _paired_dots(left: Array, right: Array, rows: Array, cols: Array, out: Array) -> None:
    for pair in range(len(out)):
        i, j, dot = rows[pair], cols[pair], out.dtype.type(0)
        for column in range(left.shape[1]):
            dot += left[i, column] * np.conj(right[j, column])
        out[pair] = dot
