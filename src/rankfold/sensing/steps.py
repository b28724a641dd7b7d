"""Damped Gauss–Newton steps at one rank, and the moves to another.

A step solves a least-squares problem on the tangent space by conjugate gradients and truncates the result, so it is
blind to κ and to the operator's scale, and converges quadratically on exact data.

The damping is learned (empirical Bayes). Each direction's factors are taken to be Gaussian, with the variance that its
singular value s shows, and the noise to be what the residual shows. That adds θ² log(s² + θ²) to the squared residual,
where θ² is the noise that one direction would absorb. Parts of the matrix that few measurements see then stay small,
where least squares would blow them up. On exact data θ falls with the residual.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from rankfold.base.arrays import Array
from rankfold.core.factors import RANK_TOLERANCE, thin_svd
from rankfold.core.starts import Factors, leading_triplets
from rankfold.data.linear_operator import Matrix, implicit_matrix, times_factors
from rankfold.data.measurements.least_squares import MeasuredProblem
from rankfold.sensing.losses import Misfit, SquaredLoss
from rankfold.sensing.tangent import TangentSpace

SETTLED = 1e-5  # a step that lowers the residual by less than this share has found nothing
MOST_FREE_SHARE = 0.7  # with fewer equations to spare, a local minimum or a missing direction looks like noise
_MOST_ADDED = 8
_MOST_INNER = 300


class Point(NamedTuple):
    """U diag(s) Vᴴ. Directions that have just been added have an s of zero."""

    u: Array
    s: Array
    v: Array
    misfit: Misfit

    @property
    def residual(self) -> float:
        return self.misfit.residual

    @property
    def gradient(self) -> Array:
        """The part of Z that steps at this rank can reach: Z V above Zᴴ U."""
        return np.concatenate(times_factors(self.misfit.z, self.u, self.v))


@dataclass(frozen=True)
class Stepper:
    loss: SquaredLoss
    goal: float
    """The residual that counts as exact."""
    noise_share: float
    """How much of the squared residual is taken for noise."""

    @property
    def problem(self) -> MeasuredProblem:
        return self.loss.problem

    def at(self, u: Array, s: Array, v: Array, before: Misfit | None = None) -> Point:
        kept = s > RANK_TOLERANCE * 1e-4 * s.max(initial=0)
        u, s, v = u[:, kept].astype(self.problem.dtype), s[kept], v[:, kept].astype(self.problem.dtype)
        return Point(u, s, v, self.loss.at(u * s, v, before))

    def from_factors(self, factors: Factors) -> Point:
        u, s, vh = thin_svd(*factors)
        return self.at(u, s, u if self.problem.psd else vh.conj().T)

    def narrowed(self, point: Point, rank: int) -> Point:
        return self.at(point.u[:, :rank], point.s[:rank], point.v[:, :rank])

    def widened(self, point: Point, max_rank: int, rng: np.random.Generator, *, force: bool) -> Point:
        """With the misfit's strongest new directions: those above noise, and one if forced."""
        problem, (u, s, v, misfit), rank = self.problem, point, len(point.s)
        ranks = range(rank + 1, min(rank + _MOST_ADDED, max_rank) + 1)
        if not (room := max(sum(problem.free_share(wider) < MOST_FREE_SHARE for wider in ranks), int(force))):
            return point
        left, strengths, right = leading_triplets(_outside(misfit.z, u, v), room, rng, psd=problem.psd, rough=True)
        noise = misfit.residual * np.sqrt(
            problem.chance_gain * (problem.free_share(rank + 1) - problem.free_share(rank))
        )
        least = max(noise, 0.5 * float(np.linalg.norm(point.gradient)), 0.6 * strengths[0])
        if not (count := max(int(np.sum(strengths > least)), int(force))) or strengths[0] <= 0:
            return point
        u = np.hstack([u, _completing(u, left[:, :count])])
        v = u if problem.psd else np.hstack([v, _completing(v, right[:count].conj().T)])
        return point._replace(u=u, s=np.append(s, np.zeros(count)), v=v)

    def absorbed_noise(self, point: Point) -> float:
        """θ²."""
        spare = 1 - min(self.problem.free_share(int(np.count_nonzero(point.s))), MOST_FREE_SHARE)
        return self.problem.operator.damped * self.noise_share * point.residual**2 * self.problem.free_share(1) / spare

    def damping(self, point: Point) -> Array:
        """Of each direction, where the measurements' curvature is 1 on average. A new one is half the misfit."""
        noise = self.absorbed_noise(point)
        return noise / (np.where(point.s > 0, point.s, point.residual / 2) ** 2 + noise)

    def step(self, point: Point) -> Generator[None, None, tuple[Point, float]]:
        """Yields after each sweep but its last. Returns the next point, and the share of the residual that is left."""
        u, s, v, misfit = point
        space, curvature = TangentSpace(u, v, psd=self.problem.psd), self.problem.curvature(u, v, misfit.weights)
        residual, noise, damping = misfit.residual, self.absorbed_noise(point), self.damping(point)
        # No use solving more finely than the linear model holds, than the goal asks, or than the weights will last.
        finest = 1e-5 if misfit.errors is None else 0.03
        accuracy = max(min(0.1, 0.3 * residual / max(s[-1], residual)), 0.1 * self.goal / residual, finest)
        gradient = point.gradient + np.concatenate([u, v]) * (damping * s)
        tangent, left_over = np.zeros_like(gradient), residual**2
        inner = space.conjugate_gradients(lambda x: curvature.times(x) + x * damping, -gradient)
        for count, progress in enumerate(inner, 1):
            tangent, gradient_left, fall = progress
            if curvature.reads_data:
                yield
            left_over -= fall
            if count == _MOST_INNER or (
                gradient_left < accuracy and (fall < 0.03 * left_over or left_over < (accuracy * residual) ** 2)
            ):
                break
        old = s[s > 0]
        for length in (1, 0.5, 0.2, 0.05, 0.01):
            trial = self.at(*space.retract(s, length * tangent), misfit)
            new = np.append(trial.s, 0 * s)[: len(old)]
            fall = self.loss.fall(misfit, trial.misfit)
            fall += noise and noise * np.log((old**2 + noise) / (new**2 + noise)).sum()
            if fall > 0:
                return trial, float(np.sqrt(max(1 - fall / residual**2, 0)))
            if left_over > (1 - SETTLED) * residual**2:  # the model promised nothing either
                break
            yield
        return point._replace(u=u[:, s > 0], s=old, v=v[:, s > 0]), 1.0


def _outside(z: Matrix, u: Array, v: Array) -> Matrix:
    """The part of −Z that no step at this rank can reach."""

    def without(basis: Array, block: Array) -> Array:
        return basis @ (basis.conj().T @ block) - block

    if isinstance(z, np.ndarray):
        return -without(v, without(u, z).conj().T).conj().T
    operator = aslinearoperator(z)
    return implicit_matrix(
        z.shape,
        u.dtype,
        lambda block: -without(u, operator.matmat(without(v, block))),
        lambda block: -without(v, operator.rmatmat(without(u, block))),
    )


def _completing(basis: Array, directions: Array) -> Array:
    """The directions, made orthonormal to the basis even if the misfit has run out of them."""
    return np.linalg.qr(np.hstack([basis, directions]))[0][:, basis.shape[1] :]
