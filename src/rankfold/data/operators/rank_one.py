"""Measurements against rank-one matrices, which are kept as vectors: O(m (n1 + n2) k) for factors of width k."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import implicit_matrix
from rankfold.data.operators.base import Operator, as_numbers, check_finite, check_paired


class Bilinear(Operator):
    """y[i] = a[i]ᴴ M b[i], for the rows of a (m × n1) and b (m × n2): blind deconvolution, inductive completion."""

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self.a = _as_vectors(a, "a")
        self.b = self.a if b is a else _as_vectors(b, "b")
        check_paired(self.a, self.b, "a and b")
        super().__init__((self.a.shape[1], self.b.shape[1]), len(self.a), np.result_type(self.a, self.b))

    def measure(self, left: Array, right: Array) -> Array:
        return np.einsum("ik,ik->i", (self.a @ left.conj()).conj(), self.b @ right.conj())

    def back_project(self, values: Array) -> LinearOperator:
        def times(first: Array, weights: Array, second: Array, block: Array) -> Array:
            return first.T @ (weights[:, None] * (second @ block.conj()).conj())

        return implicit_matrix(
            self.matrix_shape,
            np.result_type(self.dtype, values),
            lambda block: times(self.a, values, self.b, block),
            lambda block: times(self.b, values.conj(), self.a, block),
        )


class Quadratic(Bilinear):
    """y[i] = a[i]ᴴ M a[i] of a PSD matrix: covariance sketching, and phase retrieval when M = x xᴴ."""

    psd = intensities = True

    def __init__(self, a: ArrayLike) -> None:
        super().__init__(a, a)


def _as_vectors(vectors: ArrayLike, name: str) -> Array:
    array = as_numbers(vectors, name, 2, "a matrix with a row for each measurement")
    check_finite(array, name)
    return array.astype(np.result_type(array, np.float64), copy=False)
