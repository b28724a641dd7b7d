"""What the published fixed-step methods share: both factors move at once, against directions taken at the old ones.

Notation is that of `data.problem`. On a PSD problem there is one factor, and Z is replaced by its Hermitian part.
"""

from abc import ABC, abstractmethod

import numpy as np

from rankfold.base.arrays import Array, on_host
from rankfold.core.factors import thin_svd
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.starts import Factors, leading_triplets
from rankfold.data.problem import Gradient, Problem, entry_noise

_FLAT_CHANGE = 1e-8  # of the residual, in one step
_FLAT_STEPS = 10
_DORMANT = 1e-2  # a singular value below this share of the residual has not shown itself in it yet
_NOISE_MARGIN = 1.1
_MOST_NOISE_SHARE = 0.65  # of the residual, in one direction


class Descent(ABC):
    """A `Solver`, given `direction`. `left`, `right` and `gradient` belong to one point, and may be on a GPU."""

    def __init__(self, problem: Problem, start: Factors, step_size: float, *, psd: bool = False) -> None:
        self.problem, self.step_size, self.psd = problem, step_size, psd
        self.flat_steps = 0
        self._move_to(*start)

    @abstractmethod
    def direction(self, gradient: Array, own: Array, other: Array) -> Array:
        """The direction against which the factor `own` moves, given its gradient."""

    def choose_step(self, directions: Factors) -> float:
        return self.step_size

    def step(self) -> Step:
        before = self.gradient.residual
        with np.errstate(over="ignore", invalid="ignore"):  # the loop reports divergence
            d_left = self.direction(self.gradient.left, self.left, self.right)
            d_right = d_left if self.psd else self.direction(self.gradient.right, self.right, self.left)
            size = self.choose_step((d_left, d_right))
            left = self.left - size * d_left
            self._move_to(left, left if self.psd else self.right - size * d_right)
        residual = self.gradient.residual
        self.flat_steps = self.flat_steps + 1 if abs(residual - before) <= _FLAT_CHANGE * before else 0
        return Step(residual / (self.problem.norm or 1), left.shape[1], self.stop_reason())

    def stop_reason(self) -> StopReason | None:
        """A flat residual ends the run, unless a column that is still tiny has something left to find."""
        if self.flat_steps < _FLAT_STEPS:
            return None
        self.flat_steps = 0
        residual, (n1, n2) = self.gradient.residual, self.problem.shape
        values = thin_svd(*self.estimate()[:2])[1]
        if residual and len(awake := values[values > _DORMANT * residual]) < self.left.shape[1]:
            misfit = self.problem.misfit(self.left, self.right)
            strongest = leading_triplets(misfit, 1, np.random.default_rng(0), psd=self.psd)[1][0]
            noise_edge = np.sqrt(2 * n1) if self.psd else np.sqrt(n1) + np.sqrt(n2)  # of a random matrix's spectrum
            noise_share = min(_NOISE_MARGIN * noise_edge / np.sqrt(self.problem.n_observed), _MOST_NOISE_SHARE)
            if not awake.size or strongest > min(noise_share * residual, awake[-1] / 2):
                return None
        return StopReason.NOISE_FLOOR

    @property
    def noise(self) -> float:
        """Supposing that an observation is an entry; `sense` converts it for other measurements."""
        return entry_noise(self.problem, self.gradient.residual, self.left.shape[1], psd=self.psd)

    def estimate(self) -> Estimate:
        return Estimate(on_host(self.left), on_host(self.right), self.noise)

    def _move_to(self, left: Array, right: Array) -> None:
        gradient = self.problem.gradient(left, right)
        if self.psd:
            both = (gradient.left + gradient.right) / 2
            gradient = Gradient(gradient.residual, both, both)
        self.left, self.right, self.gradient = left, right, gradient
