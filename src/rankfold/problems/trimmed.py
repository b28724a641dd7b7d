"""Robust PCA as published for GD (Yi, Park, Chen and Caramanis 2016) and ScaledGD (Tong, Ma and Chi 2021)."""

import numpy as np

from rankfold.arrays import Array
from rankfold.problems.protocol import Gradient


def largest(matrix: Array, share: float) -> Array:
    """The mask of T_α: cells among the ⌊α n⌋ largest in magnitude of both their row and their column."""
    sizes, kept = np.abs(matrix), np.ones(matrix.shape, bool)
    for axis, length in enumerate(matrix.shape):
        order = length - min(int(share * length + 1e-9), length - 1) - 1  # of the largest size that is not kept
        kept &= sizes > np.partition(sizes, order, axis).take([order], axis)
    return kept


class TrimmedProblem:
    """A `Problem` on a whole matrix Y, of whose every row and column at most `share` = α is corrupt.

    Z = L Rᵀ + T_2α(Y − L Rᵀ) − Y, and the start is from Y − T_α(Y). Each gradient makes several arrays of Y's size.
    """

    def __init__(self, matrix: Array, share: float) -> None:
        self.matrix, self.share = matrix, share
        self.shape, self.n_observed, self.dtype = (len(matrix), len(matrix.T)), matrix.size, np.dtype(np.float64)
        self.norm = float(np.linalg.norm(self.misfit(*(np.zeros((length, 0)) for length in self.shape))))

    def gradient(self, left: Array, right: Array) -> Gradient:
        misfit = self.misfit(left, right)
        return Gradient(float(np.linalg.norm(misfit)), -(misfit @ right), -(misfit.T @ left))

    def misfit(self, left: Array, right: Array) -> Array:
        residual = self.matrix - left @ right.T
        residual[largest(residual, 2 * self.share if left.size else self.share)] = 0
        return residual

    def errors(self, left: Array, right: Array) -> Array:
        """T_2α(Y − L Rᵀ), the published estimate of the gross errors."""
        residual = self.matrix - left @ right.T
        return residual * largest(residual, 2 * self.share)
