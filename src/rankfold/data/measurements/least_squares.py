"""Least squares on linear measurements: ½‖𝒜(L Rᴴ) − y‖² / gain, where gain is the mean eigenvalue of 𝒜*𝒜."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import Matrix, implicit_matrix, times_factors
from rankfold.data.operators.base import Operator
from rankfold.data.problem import Gradient


class Setting(NamedTuple):
    """What `sense` has found out about an operator and the matrix that it measures."""

    operator: Operator
    dtype: np.dtype
    psd: bool
    gain: float
    n_observed: int
    """Equations, counted in numbers of `dtype`: a complex measurement of a real matrix is two."""


class Curvature(NamedTuple):
    """The loss's second derivative on the matrices P Vᴴ + U Qᴴ, for orthonormal U and V."""

    times: Callable[[Array], Array]
    """From P above Q to W V above Wᴴ U, where W = 𝒜*𝒜(P Vᴴ + U Qᴴ) / gain."""
    reads_data: bool
    """Whether each product is a sweep over the data."""
    resolution: float = 1e-10
    """The least share of a gradient that solving with these products can reach."""


class MeasuredProblem:
    """A `Problem` for any operator. A gradient costs one `measure` and one `back_project`."""

    chance_gain = 2.7
    """A fitted direction must remove this many times its parameters' share of the residual. Noise gives about 2."""

    def __init__(self, setting: Setting, y: Array) -> None:
        self.operator, self.dtype, self.psd, self.gain, self.n_observed = setting
        self.shape, self.y = self.operator.matrix_shape, y
        self.norm = float(np.linalg.norm(y) / np.sqrt(self.gain))

    def free_share(self, rank: int) -> float:
        """The degrees of freedom of this rank, over the equations."""
        return self.operator.degrees_of_freedom(min(rank, *self.shape), psd=self.psd) / self.n_observed

    def evaluate(self, left: Array, right: Array) -> tuple[float, Matrix]:
        """The residual's norm, and Z."""
        residual = self.residual(left, right)
        return float(np.linalg.norm(residual) / np.sqrt(self.gain)), self.back_project(residual / self.gain)

    def gradient(self, left: Array, right: Array) -> Gradient:
        residual, z = self.evaluate(left, right)
        return Gradient(residual, *times_factors(z, left, right))

    def misfit(self, left: Array, right: Array) -> Matrix:
        return -self.evaluate(left, right)[1]

    def curvature(self, u: Array, v: Array, weights: Array | None = None) -> Curvature:
        """Of the loss with a weight on each measurement, 1 by default."""

        def times(tangent: Array) -> Array:
            w = self.round_trip(np.hstack([tangent[: len(u)], u]), np.hstack([v, tangent[len(u) :]]), weights)
            return np.vstack(times_factors(w, u, v))

        return Curvature(times, reads_data=True)

    def round_trip(self, left: Array, right: Array, weights: Array | None) -> Matrix:
        """𝒜*𝒜(L Rᴴ) / gain: the part of Z that does not depend on the data."""
        return self.back_project(self.operator.measure(left, right) * ((1 if weights is None else weights) / self.gain))

    def residual(self, left: Array, right: Array) -> Array:
        """𝒜(L Rᴴ) − y."""
        return self.operator.measure(left, right) - self.y if left.size else -self.y

    def back_project(self, values: Array) -> Matrix:
        """𝒜*(values) among matrices of the problem's dtype."""
        matrix = self.operator.back_project(values)
        if self.dtype.kind == "c" or matrix.dtype.kind != "c":
            return matrix
        if not isinstance(matrix, LinearOperator):
            return matrix.real
        return implicit_matrix(self.shape, float, lambda x: matrix.matmat(x).real, lambda x: matrix.rmatmat(x).real)
