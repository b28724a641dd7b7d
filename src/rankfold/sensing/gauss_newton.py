"""The default for linear measurements: damped Gauss–Newton steps on a rank that is found along the way.

Directions are added while the misfit shows some that noise would not. Exact data end there. Where the residual levels
off instead, the fit goes up a few ranks and down again, and the point with the best penalised residual is kept. That
one round trip both chooses the rank and leads out of local minima.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from rankfold.core.factors import balanced, thin_svd
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.multistart import Multistart
from rankfold.core.starts import Factors, leading_triplets, no_factors
from rankfold.data.measurements.least_squares import MeasuredProblem
from rankfold.sensing.identifiability import is_determined
from rankfold.sensing.losses import SquaredLoss
from rankfold.sensing.steps import SETTLED, Point, Stepper

_LEVEL = 0.02  # a step that lowers the residual by less than this share ends the work on a rank
_QUICK = 0.2  # after a step that leaves less than this share, a direction is missing only if
_STATIONARY = 0.5  # the gradient at this rank is below this share of the residual
_BRISK = 2  # steps to a fivefold fall
_FADING = 20  # after a slower fall, directions below this many times the residual are put to the test
_EARLY_NOISE = 0.1  # until the residual levels off, most of it is signal that is yet to be fitted
_PATIENCE = 2  # ranks tried beyond the best one
_AGREEMENT = 0.05  # the distance between two fits, as a share of the matrix, within which they are the same
_ROUNDING = 1e-14

_Work = Generator[None, None, Point]
"""Yields after each sweep over the data, and returns where it got to."""


class GaussNewton:
    """`max_rank` bounds the answer; the search may pass it briefly, since extra columns lead out of local minima."""

    def __init__(
        self, loss: SquaredLoss, max_rank: int, tol: float, rng: np.random.Generator, start: Factors | None = None
    ) -> None:
        self.problem, self.max_rank, self.rng, self.norm = loss.problem, max_rank, rng, loss.norm
        self.goal = max(tol, _ROUNDING) * self.norm
        self.stepper = Stepper(loss, self.goal, _EARLY_NOISE)
        self.point = self.stepper.from_factors(start or no_factors(self.problem))
        self._sweeps = self._search()

    def step(self) -> Step:
        stop_reason = next(self._sweeps)
        return Step(self.point.residual / (self.norm or 1), len(self.point.s), stop_reason)

    def estimate(self) -> Estimate:
        u, s, v = (part[..., : self.max_rank] for part in self.point[:3])
        return Estimate(*balanced(u, s, v.conj().T))

    def _search(self) -> Iterator[StopReason | None]:
        problem, point, is_cold = self.problem, self.point, not self.point.s.size
        if guess := is_cold and problem.operator.guess(problem.y, self.max_rank, self.rng):
            point = self.stepper.from_factors(guess)
        elif is_cold and problem.operator.intensities and self.norm and point.misfit.weights is None:
            point = self.stepper.from_factors(_phaseless_start(problem, self.rng))
        point = yield from self._descend(point, _LEVEL, grow=is_cold and not guess)
        best = yield from self._round_trip(point)
        self.stepper = replace(self.stepper, noise_share=1.0)
        best, confirmed = (yield from self._descend(best, SETTLED)), True
        if guess:
            best, confirmed = yield from self._multistart(best)
        while not (determined := self._is_determined(best)):
            # Many matrices of this rank fit. If one of lower rank does too, that may be the only one.
            if best.residual > self.goal or len(best.s) == 1:
                break
            narrower = yield from self._descend(self.stepper.narrowed(best, len(best.s) - 1), _LEVEL)
            if narrower.residual > self.goal:
                break
            best = narrower
        self.point = best
        if not (determined and confirmed):
            yield StopReason.UNDERDETERMINED
        yield StopReason.CONVERGED if best.residual <= self.goal else StopReason.NOISE_FLOOR

    def _round_trip(self, point: Point) -> _Work:
        """Fit the ranks above this one. Unless the best stands clear of the noise, fit each again on the way down."""
        best = point
        while point.residual > self.goal and self._may_widen(len(point.s), len(best.s)):
            wider = yield from self._descend(self._widened(point, force=True), _LEVEL, grow=True)
            if len(wider.s) <= len(point.s) and wider.residual > (1 - _LEVEL) * point.residual:
                break
            point, best = wider, min(best, wider, key=self._score)
        if len(best.s) <= self.max_rank and not self._may_be_noise(best):
            return best
        while (rank := len(point.s)) > min(len(best.s), self.max_rank) or (
            rank == len(best.s) > 1 and self._may_be_noise(best)
        ):
            start = best if rank == len(best.s) else point
            point = yield from self._descend(self.stepper.narrowed(start, rank - 1), _LEVEL)
            best = min(point, best, key=self._score)
        return best

    def _multistart(self, first: Point) -> Generator[None, None, tuple[Point, bool]]:
        """A local minimum passes for noise. Return the best of further guesses, and whether two led to it."""
        starts = Multistart(first, lambda one, other: self._score(one) < self._score(other), _agree)
        for _ in starts:
            if starts.best.residual <= self.goal:
                break
            if guess := self.problem.operator.guess(self.problem.y, rank := len(starts.best.s), self.rng):
                other = yield from self._descend(self.stepper.from_factors(guess), SETTLED)
                while 0 < len(other.s) < rank:
                    wider = yield from self._descend(self._widened(other, force=True), SETTLED)
                    if len(wider.s) <= len(other.s):
                        break
                    other = wider
                starts.offer(other)
        return starts.best, starts.confirmed or starts.best.residual <= self.goal

    def _descend(self, point: Point, level: float, *, grow: bool = False) -> _Work:
        """Step until the goal, or until a step gains less than `level`."""
        ratio, mark, steps, residuals = 1.0, point.residual, 0, list[float]()
        while point.residual > self.stepper.goal:
            # Under the absolute loss every step is slow, and a spare direction would settle on a gross error.
            may_widen = grow and (not point.s.size or (point.s[-1] > 0 and point.misfit.errors is None))
            if may_widen and (ratio > _QUICK or np.linalg.norm(point.gradient) < _STATIONARY * point.residual):
                point = self._widened(point, force=not point.s.size)
            if not point.s.size:
                break
            before = point
            point, ratio = yield from self.stepper.step(point)
            self.point = point
            yield
            residuals.append(point.residual)
            if ratio > 1 - level and (before.s[-1] > 0 or len(point.s) < len(before.s) or ratio == 1):
                break
            if point.misfit.errors is not None and np.argmin(residuals) < len(residuals) - 1 - _PATIENCE:
                break  # the loss falls only by fitting gross errors
            steps += 1
            if point.residual < mark / 5:
                if steps > _BRISK:
                    self.point = point = yield from self._without_fading(point)
                mark, steps = point.residual, 0
        return point

    def _without_fading(self, point: Point) -> _Work:
        """Surplus directions fade only as fast as the residual, and hold the steps to a linear rate meanwhile."""
        rank = int(np.sum(point.s > _FADING * point.residual))
        if not 0 < rank < len(point.s) or point.residual <= self.goal:
            return point
        narrower = yield from self._descend(self.stepper.narrowed(point, rank), 0.3)
        return narrower if narrower.residual < point.residual else point

    def _widened(self, point: Point, *, force: bool) -> Point:
        return self.stepper.widened(point, self.max_rank, self.rng, force=force)

    def _may_widen(self, rank: int, best_rank: int) -> bool:
        """Being PSD rules out so much that a fit with more parameters than equations still leads somewhere."""
        has_room = self.problem.free_share(rank + 1) < 1 or (self.problem.psd and best_rank == 1)
        return has_room and rank < min(best_rank + _PATIENCE, self.max_rank + _PATIENCE, *self.problem.shape)

    def _score(self, point: Point) -> float:
        """Lower is better. Fitting noise lowers the first term by less than it raises the second."""
        if (rank := len(point.s)) > self.max_rank:
            return np.inf
        if point.residual <= self.goal:
            return rank - 1e9 if self.problem.free_share(rank) <= 1 else np.inf
        shares, damping = np.diff([self.problem.free_share(k) for k in range(rank + 1)]), self.stepper.damping(point)
        spare = max(1 - shares @ (1 - (damping / (1 + damping)) ** 2), _ROUNDING)
        return float(2 * np.log(point.residual) - self.problem.chance_gain * np.log(spare))

    def _may_be_noise(self, point: Point) -> bool:
        """Whether the weakest direction is small enough to be noise, or what the tolerance left over."""
        return bool(point.s.min(initial=np.inf) < _FADING * max(point.residual, self.goal))

    def _is_determined(self, point: Point) -> bool:
        return is_determined(self.problem, *point[:3], point.residual, self.rng, point.misfit.weights)


def _phaseless_start(problem: MeasuredProblem, rng: np.random.Generator) -> Factors:
    """The spectral start with the weights of Mondelli and Montanari, under which dark measurements say the most."""
    mean = np.abs(problem.y).mean()
    y, offset = problem.y.real.clip(0) / mean, max(np.sqrt(len(problem.y) / problem.shape[0]) - 1, 0.1)
    u = leading_triplets(problem.back_project((y - 1) / (y + offset)), 1, rng, psd=True, rough=True)[0]
    u = u * np.sqrt(mean / (problem.operator.measure(u, u).real.mean() or 1))
    return u, u


def _agree(one: Point, other: Point) -> bool:
    difference = np.hstack([one.u * one.s, -other.u * other.s]), np.hstack([one.v, other.v])
    return bool(np.linalg.norm(thin_svd(*difference)[1]) < _AGREEMENT * np.linalg.norm(one.s))
