"""Copying a matrix into the layout that the vector kernels read."""

from numpy.typing import DTypeLike

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.lanes import aligned_zeros, padded_width


def padded(matrix: Array, dtype: DTypeLike, n_rows: int | None = None) -> Array:
    """An aligned copy, with zeros up to a whole number of vectors in each row, and up to `n_rows` rows."""
    height, width = matrix.shape
    copy = aligned_zeros((n_rows or height, padded_width(width, dtype)), dtype)
    copy[:height, :width] = matrix
    return copy
