"""Noise levels for columns or rows, where hidden cells show that they help (docs/solver.md).

The levels are a `Scaling`, measured again after every few sweeps until hidden cells gain no more.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.completion.learned_damping import Assumptions, LearnedDamping
from rankfold.completion.scaling import Scaling, line_levels, lines_of, shorter_first
from rankfold.core.fit import Fit, solve
from rankfold.core.holdout import Holdout, wins
from rankfold.core.loop import Estimate, Limits, Progress, StopReason
from rankfold.core.multistart import SweepBudget
from rankfold.core.posterior import Posterior
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.data.entries.triplets import Triplets, one_in
from rankfold.kernels.cpu.queries import queried_dots

_ROUND = 10  # sweeps
_GAIN = 0.998  # of the misses; a round that leaves more is the last
_SETTLING = 3  # rounds; one line's level matters to its intervals, but too little for all hidden cells to show it
_FAR_CLOSER, _FAR_SIMPLER = 2, 1.5
_QUIETEST = 0.01  # of the highest level, in standard units; lines that repeat each other would fall without end
_SAMPLE = 15_000  # entries, to show whether levels differ
_UNEQUAL = 0.5, 0.2  # the deviation of the log of a row's level, and of a column's, that is worth a trial
_NOISIER = 1.2  # the mean residual of the higher half of the fitted values, over that of the lower
_FEWEST_PER_LINE, _PER_LINE = 30, 500  # entries, which measure a level to 13% and to 3%


class ScaledFit(NamedTuple):
    fit: Fit
    """Of the scaled entries."""
    scaling: Scaling
    misses: Array
    """At the hidden cells, in the data's units."""


class NoiseLevels:
    """A trial after the first fit, which is the caller's to make. `solve(entries, limits, start)` goes on with that."""

    def __init__(
        self,
        solve: Callable[..., Fit],
        entries: ResidentEntries,
        limits: Limits,
        max_rank: int | None,
        assumptions: Assumptions,
        rng: np.random.Generator,
    ) -> None:
        self._solve, self._entries, self._limits = solve, entries, limits
        self._max_rank, self._assumptions = max_rank, assumptions
        self._rng = deepcopy(rng)  # so that no other stage's draws depend on whether this one ran, nor the reverse
        self._is_full = 2 * entries.n_entries > math.prod(entries.shape)
        self._side: int | None = None
        self._last_error = np.inf

    def watching(self, limits: Limits) -> Limits:
        """These pause a first fit that would go on to spend a direction on each noisy line.

        The entries must not be likely to prove exact: so the stated error has stopped halving as the sweeps double,
        and they are either too many for that to be a lack of samples, or plainly counts or amounts.
        """

        def watch(progress: Progress) -> bool:
            if limits.callback and limits.callback(progress):
                return True
            is_due = progress.n_iter >= first_check and progress.n_iter.bit_count() == 1
            if is_due and self._may_try(progress.n_iter) and (self._is_full or _are_amounts(self._entries.sample)):
                noise, deviations = _noise_at(self._sample, progress.estimate(), self._counts)
                error = np.exp(np.mean(np.log(deviations.clip(np.finfo(float).tiny))))
                is_noisy, self._last_error = error > self._last_error / _FAR_CLOSER, error
                self._side = _unequal_side(self._sample, noise) if is_noisy else None
            return self._side is not None

        first_check = _ROUND if self._is_full else 3 * _ROUND  # by when ratings have settled
        return replace(limits, callback=watch)

    def tried(self, first: Fit) -> tuple[Fit, Scaling | None]:
        """The winner, with the history of all. If it has a scaling, it is a fit to the scaled entries."""
        side = self._side if (paused := first.stop_reason is StopReason.CALLBACK) else None
        if first.stop_reason in (StopReason.NOISE_FLOOR, StopReason.STALLED) and self._may_try(first.n_iter):
            rows, cols, values, _ = sample = self._sample
            fitted = queried_dots(first.left, first.right, rows, cols)
            # With few entries no line has a direction to itself, so residuals will do, and ratings need no posterior.
            noise = _noise_at(sample, first, first.counts)[0] if self._is_full else _dithered(values) - fitted
            side = _unequal_side(sample, noise)
            if side is None and _grows_with_size(values, fitted, noise):
                side = shorter_first(sample)[0]
        if side is None:
            return first, None
        fit, scaling = first, None
        with SweepBudget(first, self._limits) as self._budget:
            if winner := self._challenge(first, side):
                fit, scaling = winner
            elif paused:
                fit = self._budget.resume(lambda limits: self._solve(self._entries, limits, first))
        return self._budget.result(fit), scaling

    def _may_try(self, n_iter: int) -> bool:
        is_told = self._entries.weights is not None or self._assumptions.noise is not None
        return not is_told and self._limits.max_iter - n_iter >= 5 * _ROUND

    @cached_property
    def _sample(self) -> Triplets:
        return self._entries.triplets(1 + self._entries.n_entries // _SAMPLE)

    @cached_property
    def _counts(self) -> tuple[Array, Array]:
        rows, cols, _, (n_rows, n_cols) = self._entries.triplets()
        return np.bincount(rows, minlength=n_rows), np.bincount(cols, minlength=n_cols)

    def _challenge(self, first: Fit, side: int) -> tuple[Fit, Scaling] | None:
        entries, left = self._entries.triplets(), self._budget.left
        given, hidden, _, _ = self._holdout = Holdout.of(entries, self._rng)
        if len(hidden.values) < 2:
            return None
        # Centring helps a random start, but would spend a direction that a limit on the rank may not allow.
        standard = Scaling.standard(given, side)
        best = self._round(standard.uncentred() if self._max_rank else standard)
        gained, n_rounds = len(given.values) > _FEWEST_PER_LINE * given.shape[side], 0
        while gained and self._budget.left > left / 2 + 4 * _ROUND:
            trial = self._relevelled(self._relevelled(best, standard, True) if n_rounds == 0 else best, standard)
            if self._beats(best, trial, standard):
                break
            n_rounds += 1
            gained, best = n_rounds < _SETTLING or self._beats(trial, best, standard), trial
        units = standard
        if entries.values.min() >= 0 < given.values.max():
            amounts = self._round(sizes := Scaling.by_size(given))
            if self._beats(amounts, best, sizes):
                best, units = amounts, sizes
        # The first fit has seen the hidden cells, so one level gets as many sweeps on the rest. That would not do
        # justice to a far closer fit, found by a stage that these rounds lack.
        if np.sum((best.misses - _FAR_CLOSER * _noise_at(hidden, first, first.counts)[1]) / units.at(hidden)) > 0:
            return None
        plain = self._round(Scaling.identity(given.shape, side), most=left - self._budget.left)
        # A tie goes to the levels if one level needs far more directions, which it spends on the noisy lines.
        is_simpler = _FAR_SIMPLER * best.fit.left.shape[1] < plain.fit.left.shape[1]
        if self._beats(plain, best, units) if is_simpler else not self._beats(best, plain, units):
            return None
        if units is standard:  # taken afresh, since a large hidden entry would be wild on a scale that had not seen it
            whole = Scaling.standard(entries, side)
            final = whole.times(best.scaling.relative_to(standard), whole.centres).uncentred()
        else:
            final = Scaling.by_size(entries)
        fit = self._sweeps(final.applied(entries), best.scaling.carried(best.fit, final))
        if fit.stop_reason is StopReason.DIVERGED:
            return None
        return replace(fit, stop_reason=StopReason.NOISE_FLOOR), final

    def _beats(self, trial: ScaledFit, incumbent: ScaledFit, units: Scaling) -> bool:
        """A miss counts in the data's units, and as much again in its own cell's.

        Absolute misses are steady under long tails, but favour a median of zero, so the squared ones have a veto.
        """
        scales, groups = units.at(self._holdout.hidden), self._holdout.groups
        weights = 1 / scales + 1 / scales.mean()
        is_vetoed = wins((incumbent.misses / scales.max()) ** 2, (trial.misses / scales.max()) ** 2, groups)
        return not is_vetoed and wins(weights * trial.misses, _GAIN * weights * incumbent.misses, groups)

    def _relevelled(self, last: ScaledFit, standard: Scaling, from_above: bool = False) -> ScaledFit:
        """Another round, with each line's noise brought to the common level.

        A direction that serves one line is really its noise, and would take hundreds of sweeps to fade. Levels set
        `from_above`, at the error of a new entry, leave it no use, and that round starts afresh.
        """
        (fit, scaling, _), given, length = last, self._holdout.given, len(standard.centres)
        sample = scaling.applied(given.take(one_in(1 + len(given.values) // (_PER_LINE * length), len(given.values))))
        noise, deviations = _noise_at(sample, fit, fit.counts)
        logs = np.log(line_levels(lines_of(sample, scaling.side), noise * deviations if from_above else noise, length))
        # A constant line has no noise to measure, and its level would fall in every round.
        lines = lines_of(given, scaling.side)
        varies = np.bincount(lines, ~np.isclose(given.values, standard.centres[lines], 1e-12, 0), length) > 0
        gains, so_far = np.exp(varies * (logs - logs @ varies / max(varies.sum(), 1))), scaling.relative_to(standard)
        level = scaling.times(np.maximum(gains, _QUIETEST * np.max(gains * so_far) / so_far), standard.centres)
        return self._round(level, None if from_above else scaling.carried(fit, level))

    def _round(self, scaling: Scaling, start: Estimate | None = None, most: int = _ROUND) -> ScaledFit:
        fit = self._sweeps(scaling.applied(self._holdout.given), start, most)
        return ScaledFit(fit, scaling, scaling.misses(fit, self._holdout.hidden))

    def _sweeps(self, scaled: Triplets, start: Estimate | None, most: int = _ROUND) -> Fit:
        backend, max_rank = as_entries(scaled).backend(), self._max_rank or min(scaled.shape)
        seed = int(self._rng.integers(2**31))
        solver = LearnedDamping(backend, max_rank=max_rank, seed=seed, start=start, assumptions=self._assumptions)
        return self._budget.run(lambda limits: solve(solver, replace(limits, tol=0.0), "auto", backend.counts), most)


def _noise_at(entries: Triplets, fit: Fit | Estimate, counts: tuple[Array, Array] | None) -> tuple[Array, Array]:
    """The noise in fitted entries, up to a constant, and the deviation that the fit states for each.

    A residual is smaller than the noise by the factor by which a new entry's error is larger.
    """
    rows, cols, values, _ = entries
    deviations = Posterior(fit.left, fit.right, fit.noise, counts, fit.priors).deviation(rows, cols)
    return (values - queried_dots(fit.left, fit.right, rows, cols)) * (deviations / (deviations.max() or 1)), deviations


def _are_amounts(values: Array) -> bool:
    """Whether they are rounded, or skewed and never negative."""
    is_skewed = values.min() >= 0 and values.mean(dtype=float) > 3 * np.median(values)
    return bool(is_skewed or len(np.unique(values)) < len(values) / 2)


def _grows_with_size(values: Array, fitted: Array, noise: Array) -> bool:
    """Whether amounts, with a deviation above their mean, are clearly noisier where they are fitted higher."""
    if not (values.min() >= 0 < values.max() and np.std(values / values.mean(dtype=float)) > 1):
        return False
    lower, upper = np.array_split(np.abs(noise)[np.argsort(fitted)], 2)
    return bool(upper.mean() > _NOISIER * lower.mean())


def _dithered(values: Array) -> Array:
    """Spread over their rounding step, or else a line whose mean is near a whole star would seem quiet."""
    steps = np.diff(np.unique(values))
    return values + (steps.min() if steps.size else 0) * np.random.default_rng(0).uniform(-0.5, 0.5, len(values))


def _unequal_side(entries: Triplets, noise: Array) -> int | None:
    """The first, from the shorter, on which the log noise of two entries in a line covaries much, beyond chance."""
    if not (sizes := np.abs(noise)).any():
        return None
    logs = np.log(sizes.clip(1e-3 * np.median(sizes[sizes > 0])))
    logs -= logs.mean()
    for side in shorter_first(entries):
        counts = np.bincount(lines := lines_of(entries, side))
        products, pairs = np.bincount(lines, logs) ** 2 - np.bincount(lines, logs**2), counts * (counts - 1.0)
        shares = 1 / counts.clip(1)
        chance = logs.var() * math.sqrt(2 * pairs @ shares**2)
        if products @ shares - 2 * chance > _UNEQUAL[side] ** 2 * (pairs @ shares):
            return side
    return None
