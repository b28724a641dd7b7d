"""Matrices that may be arrays, sparse arrays or `LinearOperator`s, and that are used through their products."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import issparse, sparray
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from rankfold.base.arrays import Array

Matrix: TypeAlias = Array | sparray | LinearOperator


def implicit_matrix(
    shape: tuple[int, int], dtype: DTypeLike, times: Callable[[Array], Array], adjoint_times: Callable[[Array], Array]
) -> LinearOperator:
    """A matrix known by its products, and its adjoint's, with blocks of columns."""
    return LinearOperator(
        shape,
        matvec=lambda column: times(column.reshape(-1, 1)),
        rmatvec=lambda column: adjoint_times(column.reshape(-1, 1)),
        matmat=times,
        rmatmat=adjoint_times,
        dtype=dtype,
    )


def as_operator(matrix: Matrix) -> LinearOperator:
    """SciPy's own wrapper copies a sparse matrix to conjugate it."""
    if issparse(matrix) and matrix.dtype.kind != "c":
        return implicit_matrix(matrix.shape, matrix.dtype, matrix.dot, matrix.T.dot)
    return aslinearoperator(matrix)


def densified(matrix: Matrix) -> Array:
    """An array, sparse array or `LinearOperator` as an array."""
    if isinstance(matrix, np.ndarray):
        return matrix
    n1, n2 = matrix.shape
    operator = as_operator(matrix)
    return operator.matmat(np.eye(n2)) if n2 <= n1 else operator.rmatmat(np.eye(n1)).conj().T


def times_factors(matrix: Matrix, left: Array, right: Array) -> tuple[Array, Array]:
    """Z R and Zᴴ L."""
    if not left.size:
        return left, right
    if isinstance(matrix, LinearOperator):
        return matrix.matmat(right), matrix.rmatmat(left)
    return matrix @ right, (matrix.T @ left.conj()).conj()
