"""Robust PCA as published for GD (Yi, Park, Chen and Caramanis 2016) and ScaledGD (Tong, Ma and Chi 2021)."""

import numpy as np
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array, on_host
from rankfold.data.linear_operator import implicit_matrix
from rankfold.data.problem import Gradient


def largest(matrix: Array, share: float) -> Array:
    """The mask of T_α: cells among the ⌊α n⌋ largest in magnitude of both their row and their column."""

    def along(axis: int, length: int) -> Array:
        order = length - min(int(share * length + 1e-9), length - 1) - 1  # of the largest size that is not kept
        return sizes > np.partition(sizes, order, axis).take([order], axis)

    sizes = np.abs(matrix)
    return along(0, matrix.shape[0]) & along(1, matrix.shape[1])


class TrimmedProblem:
    """A `Problem` on a whole matrix Y, of whose every row and column at most `share` = α is corrupt.

    Z = L Rᵀ + T_2α(Y − L Rᵀ) − Y, and the start is from Y − T_α(Y). Each gradient makes several arrays of Y's size,
    on its device.
    """

    def __init__(self, matrix: Array, share: float) -> None:
        self.matrix, self.share = matrix, share
        self.shape, self.n_observed, self.dtype = (len(matrix), len(matrix.T)), matrix.size, np.dtype(np.float64)
        self.norm = float(np.linalg.norm(self._trimmed(*(np.zeros((length, 0)) for length in self.shape))))

    def gradient(self, left: Array, right: Array) -> Gradient:
        misfit = self._trimmed(left, right)
        return Gradient(float(np.linalg.norm(misfit)), -(misfit @ right), -(misfit.T @ left))

    def misfit(self, left: Array, right: Array) -> Array | LinearOperator:
        if isinstance(misfit := self._trimmed(left, right), np.ndarray):
            return misfit
        return implicit_matrix(self.shape, float, lambda x: on_host(misfit @ x), lambda x: on_host(misfit.T @ x))

    def errors(self, left: Array, right: Array) -> Array:
        """T_2α(Y − L Rᵀ), the published estimate of the gross errors."""
        residual = self._residual(left, right)
        return on_host(residual * largest(residual, 2 * self.share))

    def _residual(self, left: Array, right: Array) -> Array:
        return self.matrix - np.asarray(left, like=self.matrix) @ right.T

    def _trimmed(self, left: Array, right: Array) -> Array:
        residual = self._residual(left, right)
        residual[largest(residual, 2 * self.share if left.size else self.share)] = 0
        return residual
