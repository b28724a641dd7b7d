"""Alternating ScaledGD(λ) from a small random start, with the damping learned (docs/solver.md).

Rows of each factor have a Gaussian prior of unknown covariance Σ, and entries have noise of unknown variance σ².
The damping λI becomes σ²Σ⁻¹, and both are re-estimated every half-sweep by variational empirical Bayes. On noisy data
this is the penalty that others search for; on exact data σ² falls to zero and ScaledGD remains. A sweep costs O(k) an
entry and O(k²) a row. Variances here are in units of the data's variance, and that of the noise is an entry's
of average weight.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.completion.variational import (
    FIXED,
    LATENT,
    OFFSET,
    PriorRegression,
    VariationalPosterior,
    fixed_columns,
    orthogonal_regressors,
    partnered,
    total_histogram,
)
from rankfold.core.factors import matrix_root, principal_axes
from rankfold.core.likelihoods import Likelihood, Poisson
from rankfold.core.loop import Estimate, Prior, Step, StopReason
from rankfold.data.entries.backend import Backend
from rankfold.data.entries.grouped import COLS, ROWS, Units

_FIRST_WIDTH, _NARROW_WIDTH = 32, 16
_NARROW_SWEEPS = 6  # these find the strong directions; after widening, the faint ones get as many again to show
_FIRST_NOISE = 0.5
_FIRST_PRIOR = 0.09
_FIRST_SIZE = 0.13  # of the random start's elements
_RELAXATION = 1.4  # alternating steps undershoot, since the other side then follows
_COOLING = 0.85  # per half-sweep, or half-way to its estimate; if the noise falls faster, rows end in local minima
_FIRST_CHILL, _WARMING = 0.45, 0.83  # the share of a likelihood's noise that is left out, and its fall in a sweep
_LEAST_NOISE = 1e-11  # what float32 factors can resolve
_LEAST_RESIDUAL = 1e-7  # below it the sum of squares is rounding, and must not pass for having met a tolerance
_PRIOR_FLOOR = 0.65  # in units of the weakest direction that the data could show
_FLOOR_SHARE = 0.75  # of the noise, which floors add to; near 1, as with a few entries a row, it would feed on itself
_OFFSET_FLOOR = 0.1
_KICK = 0.01  # reseeds unused directions, in posterior standard deviations
_SETTLED = 2e-3  # the relative change of the noise in a sweep
_NOISY, _FAMILIAR = 0.05, 0.05  # a noise variance, and its relative change since a warm start
_CALM_SWEEPS = 3  # after a kick or a change of width, before the next decision
_MOST_SWEEPS = 400

# A direction's strength is its energy over that of the noise which a direction can absorb.
_KEPT, _IN_USE, CERTAIN = 0.003, 0.02, 10.0


class Assumptions(NamedTuple):
    """What the solver is told of the data, beyond their entries."""

    likelihood: Likelihood | None = None
    """With one, the backend must be in `RAW` units, and the estimate is of logits or logs."""
    noise: float | None = None
    """The standard deviation of an entry of weight 1, in the data's units, if it is not to be learned."""
    features: tuple[Array | None, Array | None] = None, None
    """Of every row and column, each about 1 long. The prior's mean is linear in them; they add no width."""
    dispersion: Callable[[Estimate, tuple[Array, Array]], float] | None = None
    """Of counts, as an estimate with these counts of entries shows it."""


NO_ASSUMPTIONS = Assumptions()


@dataclass
class Schedule:
    """With the posteriors and the stored factors, all that changes from sweep to sweep."""

    noise: float
    expected: float = np.inf
    """The latest estimate of the noise, which `noise` follows no faster than the cooling allows."""
    noise_at_kick: float = _FIRST_NOISE
    noise_at_start: float = 0.0
    """Of an earlier fit that this one goes on from."""
    sweeps: int = 0
    calm_sweeps: int = 0
    dispersion: float = 0.0
    """Of counts."""
    strengths: Array = field(default_factory=lambda: np.empty(0))


class LearnedDamping:
    """A `Solver`. The estimate has a rank of at most `max_rank`, offsets included.

    A random start that is `narrow` comes close in half the time, and takes more sweeps to settle.
    """

    def __init__(
        self,
        entries: Backend,
        *,
        max_rank: int,
        seed: int,
        start: Estimate | None = None,
        assumptions: Assumptions = NO_ASSUMPTIONS,
        narrow: bool = False,
    ) -> None:
        self.entries, self.max_rank, self.seed = entries, max_rank, seed
        self._n_entries, self._lengths = int(entries.counts[COLS].sum()), entries.lengths
        self._likelihood = likelihood = assumptions.likelihood
        self._units = Units(likelihood.centre, 1.0) if likelihood else entries.units
        self._fixed_noise = None if assumptions.noise is None else (assumptions.noise / self._unit) ** 2
        self._histograms = [total_histogram(totals) for totals in entries.totals]
        typical, shown = self._histograms[ROWS]
        self._histograms[ROWS] = typical, shown * (self._lengths[ROWS] / shown.sum())  # the rows may be a sample
        self._dispersion = assumptions.dispersion
        self._is_weighted = bool(likelihood) or not all(map(np.array_equal, entries.totals, entries.counts))
        self._regressors = [
            None if features is None else orthogonal_regressors(features, counts)
            for features, counts in zip(assumptions.features, entries.counts, strict=True)
        ]
        self._order = (COLS, ROWS) if self._lengths[ROWS] <= self._lengths[COLS] else (ROWS, COLS)
        self._widest = LATENT + min(max_rank, *self._lengths)
        # With no columns to spare, rows end in local minima. They are given up once the fit has settled.
        self._first_width = min(_FIRST_WIDTH, _roomy_width(self._widest), LATENT + min(self._lengths))
        self._narrow = narrow and self._first_width == _FIRST_WIDTH
        self.schedule = Schedule(_FIRST_NOISE, dispersion=likelihood.dispersion if likelihood else 0.0)
        if start is None:
            self._start_at_random(_NARROW_WIDTH if self._narrow else self._first_width)
        else:
            self._start_from(start)
        for side, regressors in enumerate(self._regressors):
            if regressors and (energies := regressors[1]).any():
                slopes = np.zeros((self.width - FIXED, len(energies)))
                self.posteriors[side].regression = PriorRegression(energies, slopes)
        self._send_regressors()

    def release(self) -> list[Array]:
        """Let go of the entries, to free their memory. Returns the stored factors, for `restore`."""
        factors = [self.entries.export(side, np.eye(self.width)).astype(np.float32) for side in (ROWS, COLS)]
        del self.entries
        return factors

    def restore(self, entries: Backend, factors: list[Array]) -> None:
        self.entries = entries
        for side, factor in enumerate(factors):
            entries.assign(side, factor)
        self._send_regressors()

    def _send_regressors(self) -> None:
        for side, regressors in enumerate(self._regressors):
            if regressors and self.posteriors[side].regression:
                self.entries.set_regressors(side, regressors[0] * (self.entries.counts[side] > 0)[:, None])

    @property
    def likelihood(self) -> Likelihood | None:
        """With the dispersion that has been learned."""
        given = self._likelihood
        return replace(given, dispersion=self.schedule.dispersion) if isinstance(given, Poisson) else given

    @property
    def width(self) -> int:
        return self.posteriors[ROWS].width

    @property
    def exhausted(self) -> bool:
        """The noise is as low as float32 allows."""
        return self.schedule.noise <= _LEAST_NOISE

    @property
    def crowded(self) -> bool:
        """Nearly every direction is in use, and there is room for more."""
        in_use = int(np.sum(self.schedule.strengths > _IN_USE))
        return self.width < self._widest and in_use >= min(0.9 * (self.width - 1), self.width - LATENT)

    def step(self) -> Step:
        schedule = self.schedule
        self._adapt()
        noise_before, expected_before, strengths_before = schedule.noise, schedule.expected, schedule.strengths
        squares = self._sweep(_RELAXATION if schedule.sweeps else 1.0)
        schedule.sweeps += 1
        schedule.calm_sweeps += 1
        cut = self._cut_energy() if np.isfinite(squares) else 0.0
        residual = max(
            np.sqrt(max(squares, 0) / (self._n_entries * self._mean_weight(self._order[1])) + cut), _LEAST_RESIDUAL
        )
        residual = float(residual * self._unit / (np.hypot(*self._units) or 1))
        if not np.isfinite(residual):
            return Step(residual, self.width - 1)
        if self._dispersion:
            shown = self._dispersion(self.estimate(), self.entries.counts)
            schedule.dispersion = max(shown, _COOLING**2 * schedule.dispersion)
        if schedule.sweeps >= _CALM_SWEEPS:
            schedule.strengths = self._energies(0.0) / self._absorbed_noise()
        level = abs(schedule.expected / expected_before - 1) < _SETTLED > abs(schedule.noise / noise_before - 1)
        waited = schedule.sweeps > self._narrow_sweeps * (1 + (self.width > _NARROW_WIDTH))
        calm = waited and schedule.calm_sweeps >= _CALM_SWEEPS and not self.crowded
        # A noisy fit that new entries have hardly changed has already waited for its faint directions.
        familiar = schedule.noise > _NOISY and abs(schedule.noise_at_start / schedule.noise - 1) < _FAMILIAR
        stop_reason = None
        if self.exhausted or (level and calm and (familiar or not _is_emerging(strengths_before, schedule.strengths))):
            stop_reason = StopReason.NOISE_FLOOR
        elif schedule.sweeps >= _MOST_SWEEPS:
            stop_reason = StopReason.STALLED
        if stop_reason and self.width > self._widest:
            self._resize(self._widest)
            stop_reason = None
        return Step(residual, self.width - 1, stop_reason)

    @property
    def certain_rank(self) -> int:
        """How many of the estimate's leading directions stand far out from the noise."""
        return int(np.sum(self._energies(self._units.centre / self._unit) > CERTAIN * self._absorbed_noise()))

    def estimate(self) -> Estimate:
        """The directions that stand out from the noise."""
        centre = self._units.centre / self._unit
        to_left, sizes, to_right = self._axes(centre)
        strengths = sizes**2 / self._absorbed_noise()
        rank = min(_worthwhile_rank(strengths), self.max_rank)
        rank = max(rank, bool(self._likelihood))  # the level of rare events, however little weight shows it
        sides = self._bases(centre)[ROWS].T @ to_left, self._bases(centre)[COLS].T @ to_right
        factors, priors = [], []
        for side, transform in enumerate(np.sqrt(self._unit) * transform[:, :rank] for transform in sides):
            # In the stored basis, activity and every free column have mean 0 and variance 1 under the prior.
            mean, root, unseen = transform[0], transform[1:], self.entries.counts[side] == 0
            factors.append(self.entries.export(side, transform))
            factors[side][unseen] = mean
            slopes = self.posteriors[side].stored_slopes(self.posteriors[side].basis)
            if slopes is not None and (regressors := self._regressors[side]):
                factors[side][unseen] += regressors[0][unseen] @ slopes @ transform
                root = np.vstack([root, np.sqrt(regressors[1] / self._lengths[side])[:, None] * slopes @ transform])
            priors.append(Prior(mean, root.T @ root))
        noise = float(np.sqrt(min(self.schedule.noise, self._noise_target()) + self._cut_energy()) * self._unit)
        weight = self.entries.totals[COLS].sum(dtype=float) / self._n_entries
        by_row, by_col = (totals / weight for totals in self.entries.totals)
        totals = (by_row, by_col) if self._is_weighted else None
        likelihood = self.likelihood and replace(self.likelihood, centre=0.0)
        return Estimate(factors[ROWS], factors[COLS], noise, (priors[ROWS], priors[COLS]), totals, likelihood)

    @property
    def _unit(self) -> float:
        return self._units.scale or abs(self._units.centre) or 1.0

    @property
    def _narrow_sweeps(self) -> int:
        return _NARROW_SWEEPS if self._narrow and not self.schedule.noise_at_start else 0

    def _cut_energy(self) -> float:
        """The mean square of the directions past `max_rank`, which the estimate leaves out."""
        if self.width <= self.max_rank:
            return 0.0
        return float(np.sum(self._energies(self._units.centre / self._unit)[self.max_rank :]))

    def _sweep(self, relaxation: float) -> float:
        schedule = self.schedule
        for side in self._order:
            posterior = self.posteriors[side]
            highest = np.sqrt(_FLOOR_SHARE * schedule.noise / self.width)
            floor = np.full(self.width - FIXED, min(_PRIOR_FLOOR * self._faintest(), highest))
            floor[0] = _OFFSET_FLOOR * self._faintest() ** 2
            noise = schedule.noise * self._mean_weight(1 - side)
            plan, basis = posterior.plan(self.posteriors[1 - side], noise, floor, relaxation)
            moments = self.entries.improve(side, plan._replace(likelihood=self.likelihood))
            if not np.isfinite(moments.squares):
                break
            if self._likelihood:
                self._histograms[side] = total_histogram(self.entries.totals[side])
            schedule.expected = max(posterior.learn(plan, basis, moments, self._histograms[side]), _LEAST_NOISE)
            if self._likelihood:
                schedule.expected = self._likelihood_noise(self._likelihood, side)
            target = self._noise_target(side)
            schedule.noise = float(max(target, min(_COOLING, np.sqrt(target / schedule.noise)) * schedule.noise))
        return moments.squares

    def _mean_weight(self, side: int) -> float:
        """Of an entry, as of this side's last step."""
        return float(self.posteriors[side].moments.weighted[0, 0] / self._n_entries)

    def _likelihood_noise(self, likelihood: Likelihood, side: int) -> float:
        """Its weights are inverse variances, which set the least noise. A new fit warms up to that from below.

        Under the whole noise from the start, directions that are faint but real would fade before they had turned.
        """
        schedule, moments = self.schedule, self.posteriors[side].moments
        unknown = max(schedule.expected - moments.squares / moments.weighted[0, 0], 0)
        warmth = 1 if schedule.noise_at_start else 1 - _FIRST_CHILL * _WARMING**schedule.sweeps
        return float(warmth * max(schedule.expected, 1 / self._mean_weight(side)) / likelihood.flattening(unknown))

    def _noise_target(self, side: int | None = None) -> float:
        if self._fixed_noise is None:
            return self.schedule.expected
        return max(self._fixed_noise / self._mean_weight(self._order[1] if side is None else side), _LEAST_NOISE)

    def _faintest(self) -> float:
        """The variance of a latent column, on either side, at which the data just begin to show it."""
        return math.sqrt(self.schedule.noise * math.sqrt(math.prod(self._lengths)) / self._n_entries)

    def _absorbed_noise(self) -> float:
        return self.schedule.noise * sum(self._lengths) / self._n_entries

    def _bases(self, centre: float) -> tuple[Array, Array]:
        """From stored rows to the two factors of the estimate plus `centre`."""
        left = self.posteriors[ROWS].basis.copy()
        left[OFFSET, 0] += centre
        return left, partnered(self.posteriors[COLS].basis)

    def _axes(self, centre: float) -> tuple[Array, Array, Array]:
        """The SVD of the estimate plus `centre`, with rows and columns weighted by their entries."""
        left, right = (posterior.gram_root() for posterior in self.posteriors)
        left[OFFSET] += centre * left[0]
        return principal_axes(left, partnered(right))

    def _energies(self, centre: float) -> Array:
        """The squares of that SVD's values, down to their rounding, for a third of its cost."""
        left, right = self._bases(centre)
        by_row, by_col = (posterior.moments.weighted for posterior in self.posteriors)
        link = right.T @ left @ matrix_root(by_row / by_row[0, 0])
        energies = np.linalg.eigvalsh(link.T @ by_col @ link)[::-1] / by_col[0, 0]
        return energies[energies > self.width * np.finfo(float).eps * energies[0]]

    def _adapt(self) -> None:
        """Between sweeps: widen when every direction is in use, narrow when most are not, reseed as the noise falls."""
        schedule = self.schedule
        if schedule.calm_sweeps <= _CALM_SWEEPS or schedule.sweeps < self._narrow_sweeps:
            return
        needed = _roomy_width(int(np.sum(schedule.strengths > _KEPT / 3)))  # with room for those still growing
        if schedule.sweeps == self._narrow_sweeps and self.width < min(needed, self._first_width):
            self._resize(self._first_width)
        elif self.crowded:
            self._resize(min(2 * self.width, self._widest))
        elif needed < self.width and self._noise_target() > 0.9 * schedule.noise and schedule.sweeps > 2 * _CALM_SWEEPS:
            self._resize(needed)
        elif schedule.noise < schedule.noise_at_kick / 4:
            side = self._order[1]
            posterior = self.posteriors[side]
            covariance = np.linalg.solve(posterior.basis, np.linalg.solve(posterior.basis, posterior.covariance).T)
            jitter = _KICK * np.sqrt(np.diag(covariance).clip(0)) * (np.arange(self.width) >= FIXED)
            posterior.moments = self.entries.mix(side, np.eye(self.width), jitter, self._fresh_seed())
            schedule.noise_at_kick, schedule.calm_sweeps = schedule.noise, 0

    def _resize(self, width: int) -> None:
        roots = []
        for posterior in self.posteriors:
            root = posterior.gram_root()[LATENT:]
            roots.append(matrix_root(root @ root.T + posterior.covariance[LATENT:, LATENT:]))
        to_left, _, to_right = principal_axes(*roots)
        kept = min(width - LATENT, to_left.shape[1])
        for side, axes in enumerate((to_left[:, :kept], to_right[:, :kept])):
            fresh = (np.arange(width) >= LATENT + kept) * (side == self._order[1])
            transform = self.posteriors[side].resize(axes, width, self._faintest())
            jitter = 0.3 * np.sqrt(self._faintest()) * fresh
            self.posteriors[side].moments = self.entries.mix(side, transform, jitter, self._fresh_seed())
        self.schedule.calm_sweeps = 0

    def _fresh_seed(self) -> int:
        return self.seed + self.schedule.sweeps

    def _start_at_random(self, width: int) -> None:
        self.posteriors = []
        for side, counts in enumerate(self.entries.counts):
            if side == self._order[0]:  # the longer side moves first, from zero
                self.entries.assign(side, fixed_columns(counts))
                moments = self.entries.mix(side, np.eye(FIXED, width), np.zeros(width), self.seed)
            else:
                moments = self.entries.assign(side, _random_factor(counts, width, self.seed))
            prior = np.zeros((width - FIXED, FIXED)), _FIRST_PRIOR * np.eye(width - FIXED)
            self.posteriors.append(VariationalPosterior(np.eye(width), moments, *prior, np.zeros((width, width))))

    def _start_from(self, start: Estimate) -> None:
        """Split the estimate into offsets and balanced latent columns, and take the priors from those."""
        factors, gain = (start.left, start.right), 1 / np.sqrt(self._unit)  # large: one copy at a time is made
        weights = [totals / totals.sum(dtype=float) for totals in self.entries.totals]
        means = [gain * _offset_mean(factor, weight) for factor, weight in zip(factors, weights, strict=True)]
        roots = (gain * _spread_root(factors[side], means[side] / gain, weights[side]) for side in (ROWS, COLS))
        axes = principal_axes(*roots)[::2]
        rank = min(axes[ROWS].shape[1], self._widest - LATENT)
        level = means[ROWS] @ means[COLS] - self._units.centre / self._unit
        self.schedule.noise = float(np.clip((start.noise / self._unit) ** 2, 2 * _LEAST_NOISE, 1))
        self.schedule.noise_at_kick = self.schedule.noise_at_start = self.schedule.noise
        self.posteriors = []
        for side, counts in enumerate(self.entries.counts):
            to_stored = np.column_stack([np.zeros((len(means[side]), FIXED)), means[1 - side], axes[side][:, :rank]])
            stored = factors[side] @ (gain * to_stored)
            stored -= means[side] @ to_stored - level / 2 * (np.arange(LATENT + rank) == OFFSET)
            stored[:, :FIXED] = fixed_columns(counts)
            stored[counts == 0] = 0
            moments = self.entries.assign(side, stored)
            second = moments.plain[FIXED:] / self._lengths[side]
            prior = second[:, :FIXED], second[:, FIXED:] - second[:, :FIXED] @ second[:, :FIXED].T
            self.posteriors.append(
                VariationalPosterior(np.eye(LATENT + rank), moments, *prior, np.zeros((LATENT + rank,) * 2))
            )
        self._resize(min(_roomy_width(rank), self._widest))
        self._sweep(relaxation=0.0)  # learns the posterior covariance, without which the first step would overfit


def _random_factor(counts: Array, width: int, seed: int) -> Array:
    """Rows are sized by their entries: what a popular line shows is shared by many, and the rest add mostly noise.

    The `width` most popular are alike, so that no few of them take up every direction.
    """
    sizes = np.minimum(counts, np.sort(counts[counts > 0])[-width:][0]).astype(float)
    sizes *= _FIRST_SIZE * np.sqrt(12 * counts.sum() / (counts @ sizes**2))
    factor = np.random.default_rng(seed).random((len(counts), width), np.float32)
    factor -= 0.5
    factor *= sizes.astype(np.float32)[:, None]
    factor[:, :FIXED], factor[:, OFFSET] = fixed_columns(counts), 0
    return factor


def _roomy_width(directions: int) -> int:
    """The least whole number of float32 vectors that holds these directions, and leaves a fifth unused."""
    return 16 * -(-(1 + int(1.25 * directions)) // 16)


def _worthwhile_rank(strengths: Array) -> int:
    """Ratings fade by degrees, and even faint directions help. Past a cliff lie only the remains of unused offsets."""
    kept = strengths[strengths > _KEPT]
    for rank in range(1, len(kept)):
        if kept[rank] < kept[rank - 1] / 100 and kept[rank:].sum() < min(0.1 * rank + 0.05, 1):
            return rank
    return len(kept)


def _offset_mean(factor: Array, weights: Array) -> Array:
    """The mean row, if a constant lies among the columns' combinations. If not, offsets would only add to the rank."""
    mean = weights @ factor
    constant_share = mean @ np.linalg.pinv((factor.T * weights) @ factor, hermitian=True) @ mean
    return mean * (constant_share > 0.99)


def _spread_root(factor: Array, mean: Array, weights: Array) -> Array:
    centred = factor - mean
    centred *= np.sqrt(weights)[:, None]
    return matrix_root(centred.T @ centred)


def _is_emerging(before: Array, after: Array) -> bool:
    """A new direction grows for many sweeps before the noise shows it."""
    shared = min(len(before), len(after))
    return not len(before) or bool(np.any((after[:shared] > 1.2 * before[:shared]) & (after[:shared] > 1e-6)))
