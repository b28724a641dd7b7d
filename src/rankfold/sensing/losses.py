"""What the default method minimises. At a point, each loss gives a weighted least-squares problem to step by."""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.starts import no_factors
from rankfold.data.linear_operator import Matrix
from rankfold.data.measurements.least_squares import MeasuredProblem

_ROUNDED = 0.3  # of the usual error, below which the absolute loss is quadratic


class Misfit(NamedTuple):
    residual: float
    """The norm of the weighted errors, on the matrix's scale."""
    z: Matrix
    """The gradient."""
    weights: Array | None = None
    """Of the measurements, unless all are 1."""
    errors: Array | None = None
    """Kept where the weights depend on them."""


class SquaredLoss:
    """Of all the measurements, or of those that are `given`."""

    def __init__(self, problem: MeasuredProblem, given: Array | None = None) -> None:
        self.problem, self.norm, self.given = problem, problem.norm, given

    def at(self, left: Array, right: Array, before: Misfit | None = None) -> Misfit:
        if self.given is None:
            return Misfit(*self.problem.evaluate(left, right))
        return self._weighted(self.problem.residual(left, right), self.given)

    def fall(self, before: Misfit, after: Misfit) -> float:
        """On the scale of the squared residual."""
        return before.residual**2 - after.residual**2

    def _weighted(self, errors: Array, weights: Array) -> Misfit:
        slopes, gain = weights * errors, self.problem.gain
        return Misfit(float(np.linalg.norm(slopes) / np.sqrt(gain)), self.problem.back_project(slopes / gain), weights)


class AbsoluteLoss(SquaredLoss):
    """Σ|error|, by reweighting. It is rounded off as Huber's loss is, at a size that vanishes if most of y is exact."""

    def __init__(self, problem: MeasuredProblem) -> None:
        super().__init__(problem)
        self.norm = self.at(*no_factors(problem)).residual or problem.norm

    def at(self, left: Array, right: Array, before: Misfit | None = None) -> Misfit:
        sizes = np.abs(errors := self.problem.residual(left, right))
        # The fit can zero as many errors as it has parameters, so the median is of the others.
        usual = np.quantile(sizes, (1 + min(self.problem.free_share(left.shape[1]), 1)) / 2)
        if before:  # or a part of the matrix that settles late would be taken for gross errors
            usual = max(usual, np.linalg.norm(errors - before.errors) / np.sqrt(len(errors)))
        weights = np.divide(_ROUNDED * usual, sizes, out=np.ones(len(sizes)), where=sizes > _ROUNDED * usual)
        return self._weighted(errors, weights)._replace(errors=errors)

    def fall(self, before: Misfit, after: Misfit) -> float:
        """Of the weighted squares that bound the loss from above; as a product, lest gross errors swamp it."""
        assert before.errors is not None
        sums, differences = before.errors + after.errors, before.errors - after.errors
        return float(np.vdot(before.weights * sums, differences).real / self.problem.gain)
