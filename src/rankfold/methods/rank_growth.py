"""Scaled CG with the rank grown a column at a time: for an unknown rank, scarce samples or extreme conditioning.

A spectral start cannot see singular values below the sampling noise of the largest. Here each stage fits its rank
until progress is slow, which removes that noise, and then appends the leading singular pair of the misfit. Growth
ends when a new column explains no more than it would of pure noise; that column is then dropped.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import scipy.sparse

from rankfold.core.factors import balanced
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.starts import Factors, appended, leading_triplets, no_factors
from rankfold.data.problem import LeastSquares, fitted_freedom
from rankfold.methods.scaled_cg import ScaledCG

_SLOW = 0.01  # the fall in the residual, over a window of steps, that ends a stage
_SETTLED = 1e-4  # the same, for the last stage
_AMPLE = 4  # samples per degree of freedom above which a short window is enough
_MOST_STAGE_STEPS = 1000
_CLIP_QUANTILE = 0.8
_JITTER = 0.01
_ROUNDING = 1e-14  # of the data's norm


class RankGrowth:
    """A `Solver`. A column must explain `least_gain` of the squared residual, besides beating chance.

    `patience` more columns are tried after one that does not, since among scarce samples a column may show its worth
    only with the next. There a column may also only memorise them, so `confirms(with_it, without)` has the last word.
    """

    def __init__(
        self,
        problem: LeastSquares,
        *,
        max_rank: int,
        rng: np.random.Generator,
        psd: bool = False,
        start: Factors | None = None,
        patience: int = 0,
        least_gain: float = 0.0,
        confirms: Callable[[Estimate, Estimate], bool] = lambda *_: True,
    ) -> None:
        self.problem, self.max_rank, self.rng, self.psd = problem, max_rank, rng, psd
        self.patience, self.least_gain, self._confirms = patience, least_gain, confirms
        self._freedom = cache(partial(fitted_freedom, problem, psd=psd))
        self.growing = True
        """False once the rank is chosen, and the last stage is only settling."""
        self._begin(start or no_factors(problem))
        self._last = self._best = self.stage
        if not self.rank:
            self._grow()

    @property
    def rank(self) -> int:
        return self.stage.left.shape[1]

    @property
    def noise(self) -> float:
        return self.stage.noise

    def step(self) -> Step:
        residual = self.stage.step().residual if self.rank else float(self.problem.norm > 0)
        self._residuals.append(residual)
        if residual <= _ROUNDING:
            return Step(residual, self.rank, StopReason.CONVERGED)
        if not self.growing:
            return Step(residual, self.rank, StopReason.NOISE_FLOOR if self._is_slower_than(_SETTLED) else None)
        if self._is_slower_than(_SLOW) or len(self._residuals) > _MOST_STAGE_STEPS:
            self._end_stage()
        return Step(residual, self.rank)

    def estimate(self) -> Estimate:
        return self.stage.estimate()

    def _begin(self, start: Factors) -> None:
        self.stage = ScaledCG(self.problem, start, psd=self.psd)
        self._residuals: list[float] = []

    def _is_ample(self) -> bool:
        return self.problem.n_observed > _AMPLE * self._freedom(self.rank + 1)

    def _is_slower_than(self, fall: float) -> bool:
        window = 3 if self._is_ample() else 10
        return len(self._residuals) > window and self._residuals[-1] > (1 - fall) * self._residuals[-1 - window]

    def _end_stage(self) -> None:
        before, after = self._freedom(self.rank - 1), self._freedom(self.rank)
        # Free parameters absorb their share of pure noise, and the best of all directions about twice that.
        chance = min(2.5 * (after - before) / max(self.problem.n_observed - before, 1), 0.9)
        left_over = self.stage.gradient.residual**2 / self._last.gradient.residual**2
        gained = left_over < 1 - max(chance, self.least_gain)
        if (
            gained
            and self._best.left.size
            and not (self._is_ample() or self._confirms(self.estimate(), self._best.estimate()))
        ):
            return self._settle()
        if gained or not self._best.left.size:
            self._best = self.stage
        self._last = self.stage
        if self.rank < self.max_rank and self.rank - self._best.left.shape[1] <= self.patience:
            return self._grow()
        return self._settle()

    def _settle(self) -> None:
        self.growing, self.stage, self._residuals = False, self._best, []

    def _grow(self) -> None:
        factors = self.estimate()[:2]
        misfit = self.problem.misfit(*factors)
        if scipy.sparse.issparse(misfit):  # else the leading pair is a spike on the few worst entries
            sample = misfit.data[:: 1 + misfit.nnz // 100_000]
            if (limit := np.quantile(np.abs(sample), _CLIP_QUANTILE)) > 0:
                np.clip(misfit.data, -limit, limit, out=misfit.data)
        elif hasattr(misfit, "clip_to_quantile"):  # sparse too, but held on another device
            misfit.clip_to_quantile(_CLIP_QUANTILE)
        u, s, vh = leading_triplets(misfit, 1, self.rng, psd=self.psd, rough=True)
        del misfit
        if not s[0] > 0:
            return self._settle()
        if not self.psd:  # so that two seeds part ways where the data leave a choice
            u = u + _JITTER / np.sqrt(len(u)) * self.rng.standard_normal(u.shape)
        # With the new left column as the only direction, the line search is the least-squares fit of its size.
        grown, towards = appended(factors, (0 * u, vh.conj().T)), np.hstack([0 * factors[0], u])
        _, slope, curvature, _, _ = self.problem.along(*grown, towards, 0 * grown[1])
        size = -slope / (2 * curvature) if slope < 0 else s[0]
        return self._begin(appended(factors, balanced(u, np.array([size]), vh), psd=self.psd))
