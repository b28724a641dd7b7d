"""What every measurement operator is, and the checks on what one is built from."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import Matrix, densified
from rankfold.data.problem import degrees_of_freedom
from rankfold.errors import InputError, check_count, check_within


class Operator(LinearOperator):
    """A linear map 𝒜 from matrices to vectors. A subclass defines `measure` and `back_project`.

    It is also a SciPy `LinearOperator` over the matrix flattened row by row.
    """

    psd = False
    """Whether these measurements make sense for positive semidefinite matrices only."""
    real_only = False
    """Whether they make sense for real matrices only."""
    damped = True
    """Whether what they hardly see of the matrix is best taken to be small."""
    intensities = False
    """Whether they are squared amplitudes, as in phase retrieval, which calls for a start of its own."""

    def __init__(self, matrix_shape: tuple[int, int], n_measurements: int, dtype: DTypeLike = float) -> None:
        self.matrix_shape, self.n_measurements = as_shape(matrix_shape), n_measurements
        super().__init__(np.result_type(dtype, np.float64), (n_measurements, int(np.prod(self.matrix_shape))))

    def measure(self, left: Array, right: Array) -> Array:
        """𝒜(left @ right.conj().T)."""
        raise NotImplementedError(f"{type(self).__name__} must define measure(left, right).")

    def back_project(self, values: Array) -> Matrix:
        """The adjoint 𝒜*(values), a matrix: an array, or a sparse array or `LinearOperator` that stands for one."""
        raise NotImplementedError(f"{type(self).__name__} must define back_project(values).")

    def degrees_of_freedom(self, rank: int, *, psd: bool = False) -> int:
        """The numbers that the measurements must determine at this rank."""
        return degrees_of_freedom(self.matrix_shape, rank, psd=psd)

    def canonical(self, factor: Array) -> Array:
        """The conventional choice among factors that these measurements can never tell apart."""
        return factor

    def guess(self, values: Array, max_rank: int, rng: np.random.Generator) -> tuple[Array, Array] | None:
        """Factors to start the default method from, where the back-projection would mislead it. Each call differs."""
        return None

    def __call__(self, matrix: ArrayLike) -> Array:
        """The measurements of a whole matrix."""
        if np.shape(matrix) != self.matrix_shape:
            raise InputError(f"This operator measures matrices of shape {self.matrix_shape}; got {np.shape(matrix)}.")
        return self.matvec(np.ravel(matrix))

    def _matvec(self, flat: Array) -> Array:
        matrix, (n1, n2) = np.asarray(flat).reshape(self.matrix_shape), self.matrix_shape
        return self.measure(matrix, np.eye(n2)) if n2 <= n1 else self.measure(np.eye(n1), matrix.conj().T)

    def _rmatvec(self, values: Array) -> Array:
        return densified(self.back_project(np.ravel(values))).ravel()


def random_array(shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator) -> Array:
    """Gaussian entries, complex if the dtype is."""
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)


def as_shape(shape: Sequence[int]) -> tuple[int, int]:
    if np.ndim(shape) != 1 or len(shape) != 2 or None in list(shape):
        raise InputError(f"shape must be the matrix's (rows, columns); got {shape!r}.")
    for length in shape:
        check_count("Each length in shape", length)
    return int(shape[0]), int(shape[1])


def as_numbers(values: ArrayLike, name: str, ndim: int, layout: str) -> Array:
    """A non-empty, C-ordered array of single or double precision, real or complex; not copied if it is one."""
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked values. Leave those measurements out altogether.")
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must be {layout}, but its parts differ in shape.") from None
    if array.dtype.kind not in "fciub":
        raise InputError(f"{name} must be {layout}, of numbers; got {type(values).__name__} of {array.dtype}.")
    if array.ndim != ndim or not array.size:
        raise InputError(f"{name} must be {layout}; got shape {array.shape}.")
    fallback = complex if array.dtype.kind == "c" else float
    return np.ascontiguousarray(array, array.dtype.char if array.dtype.char in "fdFD" else fallback)


def check_finite(array: Array, name: str) -> None:
    if not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0]
        position = ", ".join(map(str, where))
        raise InputError(f"{name}[{position}] is {array[tuple(where)]}. Correct it, or leave that measurement out.")


def as_positions(positions: ArrayLike, name: str, length: int) -> Array:
    array = np.asarray(positions)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise InputError(f"{name} must be a list of integer positions; got {array.dtype} of shape {array.shape}.")
    check_within(name, array.min(), array.max(), length)
    return array.astype(np.int64)


def check_paired(first: Array, second: Array, names: str) -> None:
    if len(first) != len(second):
        raise InputError(f"{names} need one item for each measurement; got {len(first)} and {len(second)}.")
