"""The default for linear measurements: Gauss–Newton steps on a rank that is found along the way.

A step solves the least-squares problem on the tangent space by conjugate gradients and truncates the result, so it
is blind to κ and to the operator's scale, and converges quadratically on exact data. Directions are added while the
misfit shows some that noise would not. Where the residual levels off instead, neighbouring ranks are fitted too and
the one with the best penalised residual is kept.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from rankfold.base.arrays import Array
from rankfold.core.factors import RANK_TOLERANCE, balanced, thin_svd
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.core.multistart import Multistart
from rankfold.core.starts import Factors, leading_triplets, no_factors
from rankfold.data.linear_operator import Matrix, implicit_matrix, times_factors
from rankfold.data.measurements.least_squares import MeasuredProblem
from rankfold.sensing.tangent import TangentSpace, is_determined

_LEVEL = 0.02  # a step that lowers the residual by less than this share ends the work on a rank
_SETTLED = 1e-5  # and on the chosen rank, this
_QUICK = 0.2  # after a step that leaves less than this share, a direction is missing only if
_STATIONARY = 0.5  # the gradient at this rank is below this share of the residual
_BRISK = 2  # steps to a fivefold fall
_FADING = 20  # after a slower fall, directions below this many times the residual are put to the test
_PATIENCE = 2  # ranks tried beyond the best one
_ESCAPE = 0.9
_AGREEMENT = 0.05  # the distance between two fits, as a share of the matrix, within which they are the same
_MOST_ADDED = 8
_MOST_INNER = 300
_ROUNDING = 1e-14


class _Point(NamedTuple):
    u: Array
    s: Array
    v: Array
    residual: float
    z: Matrix


_Work = Generator[None, None, _Point]
"""Yields after each sweep over the data, and returns where it got to."""


class GaussNewton:
    """`max_rank` bounds the answer; the search may pass it briefly, since extra columns lead out of local minima."""

    def __init__(
        self,
        problem: MeasuredProblem,
        max_rank: int,
        tol: float,
        rng: np.random.Generator,
        start: Factors | None = None,
    ) -> None:
        self.problem, self.max_rank, self.rng = problem, max_rank, rng
        self.goal = max(tol, _ROUNDING) * problem.norm
        self.point = self._from_factors(start or no_factors(problem))
        self._sweeps = self._search()

    def step(self) -> Step:
        stop_reason = next(self._sweeps)
        return Step(self.point.residual / (self.problem.norm or 1), len(self.point.s), stop_reason)

    def estimate(self) -> Estimate:
        u, s, v = (part[..., : self.max_rank] for part in self.point[:3])
        return Estimate(*balanced(u, s, v.conj().T))

    def _search(self) -> Iterator[StopReason | None]:
        guess = None if self.point.s.size else self.problem.operator.guess(self.problem.y, self.max_rank, self.rng)
        if guess:
            point = yield from self._best_part(self._from_factors(guess))
        else:
            point = yield from self._descend(self.point, _LEVEL, grow=not self.point.s.size)
        while True:
            best = yield from self._best_rank(point)
            # A better fit at the same rank means that the last was a local minimum, and so may this one be.
            escaped = len(best.s) == len(point.s) and best.residual < _ESCAPE * point.residual
            if best.residual <= self.goal or not (escaped or len(point.s) > self.max_rank):
                break
            point = best
        best = yield from self._descend(best, _SETTLED)
        confirmed = True
        if guess:
            best, confirmed = yield from self._multistart(best)
        while not (determined := is_determined(self.problem, best.u, best.v, self.rng)):
            # Many matrices of this rank fit. If one of lower rank does too, that may be the only one.
            if best.residual > self.goal or len(best.s) == 1:
                break
            narrower = yield from self._descend(self._narrowed(best, len(best.s) - 1), _LEVEL)
            if narrower.residual > self.goal:
                break
            best = narrower
        self.point = best
        if not (determined and confirmed):
            yield StopReason.UNDERDETERMINED
        yield StopReason.CONVERGED if best.residual <= self.goal else StopReason.NOISE_FLOOR

    def _multistart(self, first: _Point) -> Generator[None, None, tuple[_Point, bool]]:
        """A local minimum passes for noise. Return the best of further guesses, and whether two led to it."""
        starts = Multistart(first, lambda one, other: one.residual < other.residual, _agree)
        for _ in starts:
            if starts.best.residual <= self.goal:
                break
            if guess := self.problem.operator.guess(self.problem.y, rank := len(starts.best.s), self.rng):
                other = yield from self._descend(self._from_factors(guess), _SETTLED)
                while 0 < len(other.s) < rank:
                    wider = yield from self._descend(self._widened(other, force=True), _SETTLED)
                    if len(wider.s) <= len(other.s):
                        break
                    other = wider
                starts.offer(other)
        return starts.best, starts.confirmed or starts.best.residual <= self.goal

    def _best_part(self, guess: _Point) -> _Work:
        """Fit from the first column of a guess, then from its first two, and so on: a spurious one bends the rest."""
        best = yield from self._descend(self._narrowed(guess, 1), _LEVEL)
        for rank in range(2, min(len(guess.s), self.max_rank) + 1):
            wider = yield from self._descend(self._narrowed(guess, rank), _LEVEL)
            best = min(best, wider, key=self._score)
            if best is not wider or best.residual <= self.goal:
                break
        return best

    def _best_rank(self, point: _Point) -> _Work:
        """Fit the ranks above this one, then those below the best of them."""
        best, misses, highest = point, 0, min(self.max_rank + _PATIENCE, *self.problem.shape)
        while best.residual > self.goal and misses < _PATIENCE and self._may_reach(len(point.s) + 1, highest):
            wider = yield from self._descend(self._widened(point, force=True), _LEVEL, grow=True)
            if len(wider.s) <= len(point.s) and wider.residual > (1 - _LEVEL) * point.residual:
                break
            point = wider
            best, misses = (point, 0) if self._score(point) < self._score(best) else (best, misses + 1)

        if len(best.s) > self.max_rank:
            best = yield from self._descend(self._narrowed(best, self.max_rank), _LEVEL)
        while len(best.s) > 1 and self._may_be_noise(best):
            narrower = yield from self._descend(self._narrowed(best, len(best.s) - 1), _LEVEL)
            if self._score(narrower) > self._score(best):
                break
            best = narrower
        return best

    def _descend(self, point: _Point, level: float, *, grow: bool = False) -> _Work:
        """Step until the goal, or until a step gains less than `level`."""
        ratio, mark, steps = 1.0, point.residual, 0
        while point.residual > self.goal:
            may_widen = grow and (not point.s.size or point.s[-1] > 0)
            if may_widen and (ratio > _QUICK or _unfitted(point) < _STATIONARY * point.residual):
                point = self._widened(point, force=not point.s.size)
            if not point.s.size:
                break
            before = point
            self.point = point = yield from self._newton_step(point)
            ratio = point.residual / before.residual
            if ratio > 1 - level and (before.s[-1] > 0 or len(point.s) < len(before.s) or ratio == 1):
                break
            steps += 1
            if point.residual < mark / 5:
                if steps > _BRISK:
                    self.point = point = yield from self._without_fading(point)
                mark, steps = point.residual, 0
        return point

    def _without_fading(self, point: _Point) -> _Work:
        """Surplus directions fade only as fast as the residual, and hold the steps to a linear rate meanwhile."""
        rank = int(np.sum(point.s > _FADING * point.residual))
        if not 0 < rank < len(point.s) or point.residual <= self.goal:
            return point
        narrower = yield from self._descend(self._narrowed(point, rank), 0.3)
        return narrower if narrower.residual < point.residual else point

    def _newton_step(self, point: _Point) -> _Work:
        u, s, v, residual, z = point
        space, curvature = TangentSpace(u, v, psd=self.problem.psd), self.problem.curvature(u, v)
        # No use solving more finely than the linear model holds, or than the goal asks.
        accuracy = max(min(0.1, 0.3 * residual / max(s[-1], residual)), 0.1 * self.goal / residual, 1e-5)
        tangent, left_over = np.zeros((len(u) + len(v), len(s)), u.dtype), residual**2
        inner = space.conjugate_gradients(curvature.times, -np.vstack(times_factors(z, u, v)))
        for count, progress in enumerate(inner, 1):
            tangent, gradient_left, fall = progress
            if curvature.reads_data:
                yield
            left_over -= fall
            if count == _MOST_INNER or (
                gradient_left < accuracy and (fall < 0.03 * left_over or left_over < (accuracy * residual) ** 2)
            ):
                break
        for length in (1, 0.5, 0.2, 0.05, 0.01):
            trial = self._at(*space.retract(s, length * tangent))
            if trial.residual < residual:
                self.point = trial
                yield
                return trial
            yield
            if left_over > (1 - _SETTLED) * residual**2:  # the model promised nothing either
                break
        return point._replace(u=u[:, s > 0], s=s[s > 0], v=v[:, s > 0])

    def _widened(self, point: _Point, *, force: bool) -> _Point:
        """With the misfit's strongest new directions, at weight zero: those above noise, and one if forced."""
        problem, (u, s, v, residual, z) = self.problem, point
        rank = len(s)
        room = sum(self._may_reach(rank + extra, self.max_rank, 0.7) for extra in range(1, _MOST_ADDED + 1))
        if not (room or force):
            return point
        left, strengths, right = leading_triplets(
            _outside(z, u, v), max(room, 1), self.rng, psd=problem.psd, rough=True
        )
        one_more = problem.free_share(rank + 1) - problem.free_share(rank)
        noise = residual * np.sqrt(problem.chance_gain * one_more)
        count = max(int(np.sum(strengths > max(noise, 0.5 * _unfitted(point), 0.6 * strengths[0]))), int(force))
        if not count or strengths[0] <= 0:
            return point
        u = np.hstack([u, _completing(u, left[:, :count])])
        v = u if problem.psd else np.hstack([v, _completing(v, right[:count].conj().T)])
        return point._replace(u=u, s=np.append(s, np.zeros(count)), v=v)

    def _narrowed(self, point: _Point, rank: int) -> _Point:
        return self._at(point.u[:, :rank], point.s[:rank], point.v[:, :rank])

    def _from_factors(self, factors: Factors) -> _Point:
        u, s, vh = thin_svd(*factors)
        return self._at(u, s, u if self.problem.psd else vh.conj().T)

    def _at(self, u: Array, s: Array, v: Array) -> _Point:
        kept = s > RANK_TOLERANCE * 1e-4 * s.max(initial=0)
        u, s, v = u[:, kept].astype(self.problem.dtype), s[kept], v[:, kept].astype(self.problem.dtype)
        return _Point(u, s, v, *self.problem.evaluate(u * s, v))

    def _may_reach(self, rank: int, highest: int, free_share: float = 1.0) -> bool:
        return rank <= highest and self.problem.free_share(rank) < free_share

    def _score(self, point: _Point) -> float:
        """Lower is better. Fitting noise lowers the first term by less than it raises the second."""
        if point.residual <= self.goal:
            return len(point.s) - 1e9
        spare = max(1 - self.problem.free_share(len(point.s)), _ROUNDING)
        return float(2 * np.log(point.residual) - self.problem.chance_gain * np.log(spare))

    def _may_be_noise(self, point: _Point) -> bool:
        """Whether the weakest direction is small enough to be noise, or what the tolerance left over."""
        spare = max(1 - self.problem.free_share(len(point.s)), 0.01)
        return bool(point.s[-1] < 3 * max(point.residual, self.goal) / spare)


def _agree(one: _Point, other: _Point) -> bool:
    difference = np.hstack([one.u * one.s, -other.u * other.s]), np.hstack([one.v, other.v])
    return bool(np.linalg.norm(thin_svd(*difference)[1]) < _AGREEMENT * np.linalg.norm(one.s))


def _unfitted(point: _Point) -> float:
    """The size of the part of Z that steps at this rank can reach."""
    return float(np.linalg.norm(np.vstack(times_factors(point.z, point.u, point.v))))


def _outside(z: Matrix, u: Array, v: Array) -> Matrix:
    """The part of −Z that no step at this rank can reach."""

    def without(basis: Array, block: Array) -> Array:
        return basis @ (basis.conj().T @ block) - block

    if isinstance(z, np.ndarray):
        return -without(v, without(u, z).conj().T).conj().T
    z = aslinearoperator(z)
    return implicit_matrix(
        z.shape,
        u.dtype,
        lambda block: -without(u, z.matmat(without(v, block))),
        lambda block: -without(v, z.rmatmat(without(u, block))),
    )


def _completing(basis: Array, directions: Array) -> Array:
    """The directions, made orthonormal to the basis even if the misfit has run out of them."""
    return np.linalg.qr(np.hstack([basis, directions]))[0][:, basis.shape[1] :]
