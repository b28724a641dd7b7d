"""Chosen coefficients of a matrix's two-dimensional Fourier transform."""

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import implicit_matrix
from rankfold.data.operators.base import Operator, as_positions, as_shape, check_paired
from rankfold.kernels.cpu.products import paired_dots


class Fourier(Operator):
    """y = np.fft.fft2(M, norm="ortho")[rows, cols]. Only the factors are transformed: O(k (m + n log n))."""

    def __init__(self, shape: tuple[int, int], rows: ArrayLike, cols: ArrayLike) -> None:
        n1, n2 = as_shape(shape)
        self.rows, self.cols = as_positions(rows, "rows", n1), as_positions(cols, "cols", n2)
        check_paired(self.rows, self.cols, "rows and cols")
        super().__init__(shape, len(self.rows), complex)

    def measure(self, left: Array, right: Array) -> Array:
        return paired_dots(_forward(left), _inverse(right), self.rows, self.cols)

    def back_project(self, values: Array) -> LinearOperator:
        spectrum = scipy.sparse.coo_array((values, (self.rows, self.cols)), shape=self.matrix_shape)
        return implicit_matrix(
            self.matrix_shape,
            complex,
            lambda block: _inverse(spectrum @ _inverse(block)),
            lambda block: _forward((spectrum.T @ _forward(block).conj()).conj()),
        )


def _forward(columns: Array) -> Array:
    return np.fft.fft(columns, axis=0, norm="ortho")


def _inverse(columns: Array) -> Array:
    return np.fft.ifft(columns, axis=0, norm="ortho")
