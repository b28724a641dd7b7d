"""Taking in whatever a user passes as an operator, and checking that its adjoint is one."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.linalg import aslinearoperator

from rankfold.base.arrays import Array, check_memory
from rankfold.data.operators.base import Operator, as_numbers, as_shape, random_array
from rankfold.data.operators.stack import Stack
from rankfold.errors import InputError

_ADJOINT_TOLERANCE = 1e-4  # passes single precision
_NO_ADJOINT = "A has no adjoint. Give it an rmatvec, the conjugate transpose of matvec."


class LinearMap(Protocol):
    """Over the matrix flattened row by row, as SciPy's and PyLops's operators are."""

    def matvec(self, flat: Array, /) -> ArrayLike: ...

    def rmatvec(self, values: Array, /) -> ArrayLike: ...


class Flattened(Operator):
    def __init__(self, source: LinearMap, shape: tuple[int, int]) -> None:
        self.source, cells = source, shape[0] * shape[1]
        if hasattr(source, "shape") and source.shape[1] != cells:
            raise InputError(f"A takes vectors of {source.shape[1]:,} values, but shape {shape} has {cells:,} cells.")
        check_memory(64 * cells, "The flattened matrices for A", "Subclass rankfold.operators.Operator instead.")
        # PyLops marks the operators that are linear over the reals alone, such as the FFT of a real array.
        self.real_only = not getattr(source, "clinear", True)
        sample = np.asarray(source.matvec(np.zeros(cells)))
        super().__init__(shape, sample.size, np.result_type(sample, getattr(source, "dtype", None) or float))

    def measure(self, left: Array, right: Array) -> Array:
        return self._matvec(left @ right.conj().T)

    def back_project(self, values: Array) -> Array:
        try:
            flat = self._applied(self.source.rmatvec, values)
        except NotImplementedError:
            raise InputError(_NO_ADJOINT) from None
        if flat.size != self.shape[1]:
            raise InputError(f"A.rmatvec must return the matrix's {self.shape[1]:,} cells; it gave {flat.size:,}.")
        return flat.reshape(self.matrix_shape)

    def _matvec(self, flat: Array) -> Array:
        return self._applied(self.source.matvec, np.ravel(flat))

    def _applied(self, product: Callable[[Array], ArrayLike], vector: Array) -> Array:
        """Copies go in and come out, as operators may work in place; a real one might drop an imaginary part."""
        if np.iscomplexobj(vector) and self.dtype.kind != "c":
            return self._applied(product, vector.real) + 1j * self._applied(product, vector.imag)
        result = np.asarray(product(vector.astype(vector.dtype if self.real_only else self.dtype)))
        return result.astype(np.result_type(result, np.float64)).ravel()


def as_operator(A: Any, shape: tuple[int, int] | None) -> Operator:
    """An `Operator`, from a stack of matrices, its flattened form (dense or sparse), or `matvec` and `rmatvec`."""
    shape = None if shape is None else as_shape(shape)
    if scipy.sparse.issparse(A):
        A = aslinearoperator(A.reshape(A.shape[0], -1).tocsr())
    if isinstance(A, Operator):
        operator = A
    elif shape is None and (hasattr(A, "matvec") or getattr(A, "ndim", 3) == 2):
        raise InputError("A acts on a flattened matrix, so pass the matrix's shape: sense(A, y, (rows, columns)).")
    elif hasattr(A, "matvec"):
        if not hasattr(A, "rmatvec"):
            raise InputError(_NO_ADJOINT)
        assert shape is not None
        operator = Flattened(A, shape)
    elif shape is not None and getattr(A, "ndim", 3) == 2:
        if A.shape[1] != shape[0] * shape[1]:
            raise InputError(
                f"Each row of A has {A.shape[1]:,} values, but shape {shape} has {np.prod(shape):,} cells."
            )
        operator = Stack(as_numbers(A, "A", 2, "a flattened matrix to a row").reshape(-1, *shape))
    else:
        operator = Stack(A)
    if shape is not None and shape != operator.matrix_shape:
        raise InputError(f"A measures matrices of shape {operator.matrix_shape}, but shape is {shape}.")
    return operator


def check_adjoint(operator: Operator, dtype: np.dtype, rng: np.random.Generator) -> None:
    """Compare ⟨𝒜(X), v⟩ with ⟨X, 𝒜*(v)⟩ for matrices X of this dtype."""
    for _ in range(3):
        left, right = (random_array((length, 2), dtype, rng) for length in operator.matrix_shape)
        measured = operator.measure(left, right)
        if np.shape(measured) != (operator.n_measurements,):
            raise InputError(
                f"A must give {operator.n_measurements:,} measurements; it gave shape {np.shape(measured)}."
            )
        values = random_array(measured.shape, measured.dtype, rng)
        forward, backward = np.vdot(values, measured).real, np.vdot(operator.back_project(values) @ right, left).real
        if not np.isfinite(forward + backward):
            raise InputError("A returns NaN or infinity for finite input. Check what it was built from.")
        if abs(forward - backward) > _ADJOINT_TOLERANCE * np.linalg.norm(measured):
            raise InputError(
                f"The adjoint of A is wrong: for random X and v, <A X, v> is {forward:.6g} but <X, A* v> is "
                f"{backward:.6g}. rmatvec must be the conjugate transpose of matvec, with the same scale, and both "
                "must flatten the matrix in the same order."
            )
