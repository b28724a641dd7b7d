"""Entries that a user asks for. A short query is answered without Numba, which takes half a second to start."""

import numpy as np

from rankfold.base.arrays import Array

_FEW_TERMS = 1 << 19  # about a millisecond's work
_WORTH_NUMBA = 1 << 27  # terms, over which it repays its start


def block_length(n_pairs: int, width: int, most: int) -> int:
    """For a process that asks once: how many pairs to ask at a time, so that Numba starts only if that saves time."""
    return most if n_pairs * width > _WORTH_NUMBA else max(1, min(most, _FEW_TERMS // max(width, 1)))


def queried_dots(left: Array, right: Array, rows: Array, cols: Array) -> Array:
    """As `products.paired_dots`, to rounding."""
    if rows.size * left.shape[1] > _FEW_TERMS:
        from rankfold.kernels.cpu.products import paired_dots

        return paired_dots(left, right, rows, cols)
    i, j = (positions.astype(np.intp).ravel() for positions in (rows, cols))
    return np.einsum(
        "ik,ik->i", left.take(i, 0), right.take(j, 0).conj(), dtype=np.result_type(left, right, float)
    ).reshape(rows.shape)
