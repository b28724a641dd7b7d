"""Measurements against a stack of full matrices."""

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array, check_memory
from rankfold.data.operators.base import Operator, as_numbers, as_shape
from rankfold.errors import InputError, check_count
from rankfold.kernels.cpu.stack import stack_adjoint, stack_forward


class Stack(Operator):
    """y[i] = sum(matrices[i] * M), with no conjugation: `np.tensordot(matrices, M, 2)`. Costs O(m n1 n2)."""

    def __init__(self, matrices: ArrayLike) -> None:
        self.matrices = as_numbers(matrices, "A", 3, "a stack of matrices with shape (measurements, rows, columns)")
        self.rows = self.matrices.reshape(len(self.matrices), -1)
        super().__init__(self.matrices.shape[1:], len(self.rows), self.rows.dtype)

    def measure(self, left: Array, right: Array) -> Array:
        return self._matvec(left @ right.conj().T)

    def back_project(self, values: Array) -> Array:
        return stack_adjoint(self.rows, values).reshape(self.matrix_shape)

    def _matvec(self, flat: Array) -> Array:
        return stack_forward(self.rows, np.ravel(flat))


class Gaussian(Stack):
    """Independent N(0, 1/m) entries, so that E‖𝒜(M)‖² = ‖M‖_F². `symmetric` keeps that for symmetric M."""

    def __init__(
        self,
        shape: tuple[int, int],
        n_measurements: int,
        *,
        symmetric: bool = False,
        random_state: int | np.random.Generator | None = 0,
    ) -> None:
        n1, n2 = as_shape(shape)
        check_count("n_measurements", n_measurements)
        if symmetric and n1 != n2:
            raise InputError(f"Symmetric measurements need a square shape; got {shape}.")
        check_memory(8 * n_measurements * n1 * n2, "These Gaussian matrices", "Use Bilinear or Fourier measurements.")
        matrices = np.random.default_rng(random_state).normal(0, n_measurements**-0.5, (n_measurements, n1, n2))
        if symmetric:
            for matrix in matrices:
                matrix[:] = (matrix + matrix.T) / 2
        super().__init__(matrices)
