"""The absolute loss ‖𝒜(L Rᴴ) − y‖₁, which gross errors among the measurements cannot move far."""

from statistics import NormalDist

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.linear_operator import Matrix, times_factors
from rankfold.data.measurements.least_squares import MeasuredProblem
from rankfold.data.problem import Gradient

OUTLIER_SHARE = 0.2


class AbsoluteProblem:
    """A `Problem` whose Z is a subgradient, and whose residual is a robust estimate of ‖L Rᴴ − M‖_F.

    The spectral start leaves out the largest `outlier_share` of the measurements.
    """

    def __init__(self, measured: MeasuredProblem, outlier_share: float = OUTLIER_SHARE) -> None:
        self.measured, self.outlier_share = measured, outlier_share
        self.shape, self.dtype, self.n_observed = measured.shape, measured.dtype, measured.n_observed
        self.count = len(measured.y)
        self.unit = np.sqrt(measured.gain / self.count)  # of a measurement, for a matrix of norm 1
        self.norm = self._spread(np.abs(measured.y), 0) or measured.norm
        self.loss = float(np.abs(measured.y).sum())
        """At the point of the last gradient."""

    def gradient(self, left: Array, right: Array) -> Gradient:
        residual = self.measured.residual(left, right)
        self.loss = float(np.abs(residual).sum())
        subgradient = self.measured.back_project(np.sign(residual))
        return Gradient(self._spread(np.abs(residual), left.shape[1]), *times_factors(subgradient, left, right))

    def misfit(self, left: Array, right: Array) -> Matrix:
        residual = self.measured.residual(left, right)
        kept = np.abs(residual) <= np.quantile(np.abs(residual), 1 - self.outlier_share, method="lower")
        return self.measured.back_project(residual * kept / (-self.measured.gain * kept.mean()))

    def _spread(self, sizes: Array, rank: int) -> float:
        """From the median of the residuals beyond those that this rank can zero whatever the data."""
        free = self.measured.free_share(rank)
        position = min(int(self.count * (1 + free) / 2), self.count - 1)
        return float(np.partition(sizes, position)[position] / NormalDist().inv_cdf(0.75) / self.unit)
