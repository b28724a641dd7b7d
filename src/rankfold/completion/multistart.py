"""Fitting the same entries again, where one start may have found the wrong answer or one of many."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from rankfold.completion import identifiability
from rankfold.completion.incremental_start import incremental_start
from rankfold.completion.left_out import LeftOut
from rankfold.core.fit import Fit
from rankfold.core.loop import Limits, Progress, StopReason
from rankfold.core.multistart import Multistart, SweepBudget
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.data.entries.triplets import Triplets

_PATIENCE = 150  # sweeps, after which a random start on clustered entries is given up
_PART_TOL = 1e-6  # enough for a start


class Restarts:
    """`solve(entries, limits, start)` runs the default solver."""

    def __init__(
        self, solve: Callable[..., Fit], entries: ResidentEntries, limits: Limits, rng: np.random.Generator
    ) -> None:
        self._solve, self._entries, self._sample, self._limits, self._rng = solve, entries, entries.sample, limits, rng
        self._gave_up = False
        self.first_limits = replace(limits, callback=self._watch)
        """For the first fit, which is the caller's to make. They end it early if it is making for a dead end."""

    def checked(self, first: Fit) -> Fit:
        """The best fit, which is underdetermined if another as good differs from it where there are no entries."""
        if not self._gave_up and (first.n_iter >= self._limits.max_iter or not self._needs_check(first)):
            return first
        starts = Multistart(first, self._wins, self._agree, most=2)
        with SweepBudget(first, self._limits) as self._budget:
            for _ in starts:
                start = incremental_start(self._entries.triplets(), self._run, self._rng) if self._clustered else None
                loser = starts.offer(self._run(start))
                if not self._is_better(starts.best, loser):
                    break
        determined = starts.confirmed and not identifiability.is_loosely_linked(starts.best, self._entries.triplets())
        return self._budget.result(starts.best, None if determined else StopReason.UNDERDETERMINED)

    def _wins(self, other: Fit, best: Fit) -> bool:
        """A seam costs next to nothing in noise, so a tie goes to the start that makes none."""
        return not self._is_better(best, other) if self._clustered else self._is_better(other, best)

    def _is_better(self, fit: Fit, other: Fit) -> bool:
        if fit.converged != other.converged:
            return fit.converged
        if other.stop_reason is StopReason.CONVERGED:  # exact fits need no judge
            return fit.stop_reason is StopReason.CONVERGED and fit.rank < other.rank
        assert fit.counts is not None
        return LeftOut(self._entries.triplets(), fit.counts).prefers(fit, other)

    def _agree(self, best: Fit, other: Fit) -> bool:
        return other.converged and not identifiability.disagree(best, other, self._limits.tol)

    def _run(self, start: Fit | None, part: Triplets | None = None, most: int | None = None) -> Fit:
        tol = self._limits.tol if part is None else max(self._limits.tol, _PART_TOL)
        entries = self._entries if part is None else as_entries(part)
        return self._budget.run(lambda limits: self._solve(entries, replace(limits, tol=tol), start), most)

    def _watch(self, progress: Progress) -> bool:
        if self._limits.callback and self._limits.callback(progress):
            return True
        if progress.n_iter == _PATIENCE <= self._limits.max_iter / 10:
            self._gave_up = identifiability.is_close(progress.estimate().noise, self._sample) and self._clustered
        return self._gave_up

    def _needs_check(self, fit: Fit) -> bool:
        assert fit.counts is not None
        if not fit.converged or fit.counts[0].sum() == fit.shape[0] * fit.shape[1]:
            return False
        is_close = identifiability.is_close(fit.noise, self._sample)
        return is_close and (identifiability.is_mostly_alike(self._sample) or self._clustered)

    @cached_property
    def _clustered(self) -> bool:
        return identifiability.is_clustered(self._entries)
