"""Measurement operators resident on a GPU: those whose cost is dense products. They take and give arrays on the host.

All is in double precision, which no setting of PyTorch rounds to TF32.
"""

from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.entries.gpu.triplets import is_sparse
from rankfold.data.linear_operator import implicit_matrix
from rankfold.data.measurements.least_squares import Curvature, MeasuredProblem
from rankfold.data.operators import Bilinear, Gaussian, Operator, Quadratic, Stack
from rankfold.data.operators.base import as_shape
from rankfold.data.operators.foreign import as_operator
from rankfold.errors import InputError
from rankfold.kernels.gpu.runtime import as_tensor, check_gpu_memory, download, empty, is_tensor_like, upload
from rankfold.kernels.threads import slices

_BLOCK_CELLS = 1 << 26


def as_gpu_operator(A: Any, shape: tuple[int, int] | None) -> Operator:
    """As `as_operator`. A stack that is on the GPU already does not pass through the host."""
    if is_tensor_like(A):
        if is_sparse(A) or hasattr(A, "matvec"):
            raise _unsupported(A)
        return GpuStack(_as_stack(as_tensor(A), None if shape is None else as_shape(shape)))
    operator: Any = as_operator(A, shape)
    if type(operator) in (Stack, Gaussian):  # a subclass may measure otherwise
        return GpuStack(operator.matrices)
    if type(operator) in (Bilinear, Quadratic):
        return GpuBilinear(operator)
    raise _unsupported(A)


def host_measurements(values: Any) -> Any:
    """The solvers keep y on the host, whichever library gave it."""
    return download(as_tensor(values)) if is_tensor_like(values) else values


def _unsupported(A: object) -> InputError:
    return InputError(
        f"On a GPU, A must be a dense stack of matrices, or a Bilinear or Quadratic operator; got {type(A).__name__}. "
        "Use the device 'cpu' for it, with its data on the host."
    )


def _as_stack(A: Tensor, shape: tuple[int, int] | None) -> Tensor:
    if shape is not None and A.ndim == 2 and A.shape[1] == shape[0] * shape[1]:
        A = A.reshape(len(A), *shape)
    if A.ndim != 3 or not A.numel() or shape not in (None, tuple(A.shape[1:])):
        raise InputError(
            f"A must be a stack with shape (measurements, rows, columns), or have a flattened matrix of the given "
            f"shape in each row; got {tuple(A.shape)}, and shape={shape}."
        )
    return A


def _resident(array: Any, name: str) -> Tensor:
    """Contiguous, finite and in double precision; copied a block at a time unless it is all that already."""
    is_tensor = isinstance(array, Tensor)
    dtype = torch.complex128 if (array.is_complex() if is_tensor else np.iscomplexobj(array)) else torch.float64
    size, resident = int(np.prod(array.shape)), array
    if not (is_tensor and array.dtype == dtype and array.is_contiguous()):
        check_gpu_memory(size * dtype.itemsize, f"{name}, in double precision,")
        resident = empty(*array.shape, dtype=dtype)
    for block in slices(len(array), max(_BLOCK_CELLS * len(array) // size, 1)):
        if resident is not array:
            resident[block] = as_tensor(array[block])
        if len(strays := resident[block].isfinite().logical_not_().nonzero()):
            first, *rest = strays[0].tolist()
            where = (block.start + first, *rest)
            raise InputError(
                f"{name}{list(where)} is {resident[where].item()}. Correct it, or leave that measurement out."
            )
    return resident


def _product(matrix: Tensor, block: Tensor) -> Tensor:
    """matrix @ block, with no complex copy of a real matrix."""
    if block.is_complex() and not matrix.is_complex():
        return torch.complex(matrix @ block.real, matrix @ block.imag)
    return matrix @ block.to(matrix.dtype)


def _doubles(array: Array) -> Tensor:
    return upload(array, np.result_type(array, np.float64))


class GpuStack(Operator):
    """As `Stack`."""

    def __init__(self, matrices: Any) -> None:
        self.matrices = _resident(matrices, "A")
        self.rows = self.matrices.view(len(self.matrices), -1)
        super().__init__(tuple(self.matrices.shape[1:]), len(self.rows), complex if self.rows.is_complex() else float)

    def measure(self, left: Array, right: Array) -> Array:
        return download(_product(self.rows, _product(_doubles(left), _doubles(right.conj().T)).flatten()))

    def back_project(self, values: Array) -> Array:
        return download(_product(self.rows.T, _doubles(values.conj()))).conj().reshape(self.matrix_shape)


class GpuStackProblem(MeasuredProblem):
    """As `StackProblem`, for real measurements: a Gauss–Newton step is solved on Aᵢ V and Aᵢᵀ U."""

    operator: GpuStack

    def curvature(self, u: Array, v: Array, weights: Array | None = None) -> Curvature:
        matrices, n1 = self.operator.matrices, len(u)
        if (n1 + len(v)) * u.shape[1] > n1 * len(v):  # the products would be larger than the stack
            return super().curvature(u, v, weights)
        # Vᵀ Aᵢᵀ and Uᵀ Aᵢ as batched products, which read the stack where it lies.
        bases = [_doubles(basis.T).expand(len(matrices), -1, -1) for basis in (v, u)]
        products = torch.cat([torch.bmm(bases[0], matrices.mT), torch.bmm(bases[1], matrices)], 2).flatten(1)
        weighted = 1.0 if weights is None else _doubles(weights)

        def times(tangent: Array) -> Array:
            normal = download(products.T @ (weighted * (products @ _doubles(tangent.T).flatten())))
            return normal.reshape(tangent.shape[::-1]).T / self.gain

        return Curvature(times, reads_data=False)


class GpuBilinear(Operator):
    """As `Bilinear`."""

    def __init__(self, source: Bilinear) -> None:
        self.psd, self.intensities, self.a = source.psd, source.intensities, _resident(source.a, "a")
        self.b = self.a if source.b is source.a else _resident(source.b, "b")
        super().__init__(source.matrix_shape, source.n_measurements, source.dtype)

    def measure(self, left: Array, right: Array) -> Array:
        first, second = _product(self.a, _doubles(left.conj())), _product(self.b, _doubles(right.conj()))
        return download((first.conj() * second).sum(1))

    def back_project(self, values: Array) -> LinearOperator:
        weights = _doubles(values)[:, None]

        def times(first: Tensor, weights: Tensor, second: Tensor, block: Array) -> Array:
            return download(_product(first.T, weights * _product(second, _doubles(block.conj())).conj()))

        return implicit_matrix(
            self.matrix_shape,
            np.result_type(self.dtype, values),
            lambda block: times(self.a, weights, self.b, block),
            lambda block: times(self.b, weights.conj(), self.a, block),
        )
