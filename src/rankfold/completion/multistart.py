"""Fitting the same entries again, where one start may have found the wrong answer or one of many."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from rankfold.base.arrays import Array, on_host
from rankfold.completion import identifiability
from rankfold.completion.incremental_start import grown_start
from rankfold.core.fit import Fit
from rankfold.core.loop import HISTORY, Limits, Progress, StopReason, continued
from rankfold.data.entries.triplets import Triplets

_PATIENCE = 150  # sweeps, after which a random start on clustered entries is given up
_FEW_ENTRIES = 2000  # among which the pattern's spectrum can miss an island
_PART_TOL = 1e-6  # enough for a start


class _CutShort(Exception):
    """The sweeps ran out, or the user interrupted. The argument is the `StopReason`."""


class Restarts:
    """`solve(limits, start, part)` runs the default solver on some of the entries, or by default on all.

    `sample` holds some of their values, so that most fits can be passed without reading the entries again.
    """

    def __init__(
        self,
        solve: Callable[..., Fit],
        entries: Callable[[], Triplets],
        sample: Array,
        limits: Limits,
        rng: np.random.Generator,
    ) -> None:
        self._solve, self._entries, self._sample, self._limits, self._rng = solve, entries, sample, limits, rng
        self._history, self._gave_up = np.empty(0, HISTORY), False
        self.first_limits = replace(limits, callback=self._watch)
        """For the first fit, which is the caller's to make. They end it early if it is making for a dead end."""

    def checked(self, first: Fit) -> Fit:
        """The best fit, which is underdetermined if another as good differs from it where there are no entries."""
        if not self._gave_up and (first.n_iter >= self._limits.max_iter or not self._is_doubtful(first)):
            return first
        self._history, self._best = first.history, first
        try:
            reason = self._stop_reason()
        except _CutShort as cut:
            (reason,) = cut.args
        return replace(self._best, history=self._history, stop_reason=reason)

    def _stop_reason(self) -> StopReason:
        for _ in range(2):
            other = self._run(grown_start(self._host_entries, self._run, self._rng) if self._clustered else None)
            # A seam costs next to nothing in noise, so a tie goes to the start that makes none.
            wins_ties = self._clustered and not identifiability.is_better(self._best, other)
            if wins_ties or identifiability.is_better(other, self._best):
                self._best, other = other, self._best
            if other.converged and not identifiability.disagree(self._best, other, self._limits.tol):
                return (
                    StopReason.UNDERDETERMINED
                    if identifiability.is_in_pieces(self._host_entries)
                    else self._best.stop_reason
                )
            if not identifiability.is_better(self._best, other):
                break
        return StopReason.UNDERDETERMINED

    def _run(self, start: Fit | None, part: Triplets | None = None, most: int | None = None) -> Fit:
        if (left := self._limits.max_iter - len(self._history)) <= 0:
            raise _CutShort(StopReason.MAX_ITER)
        tol = self._limits.tol if part is None else max(self._limits.tol, _PART_TOL)
        fit = self._solve(Limits(max_iter=min(most or left, left), tol=tol), start, part)
        self._history = continued(self._history, fit.history)
        if fit.stop_reason is StopReason.INTERRUPTED:
            raise _CutShort(fit.stop_reason)
        return fit

    def _watch(self, progress: Progress) -> bool:
        if self._limits.callback and self._limits.callback(progress):
            return True
        if progress.n_iter == _PATIENCE <= self._limits.max_iter / 10:
            self._gave_up = identifiability.is_close(progress.estimate().noise, self._sample) and self._clustered
        return self._gave_up

    def _is_doubtful(self, fit: Fit) -> bool:
        assert fit.counts is not None
        if not fit.converged or fit.counts[0].sum() == fit.shape[0] * fit.shape[1]:
            return False
        return identifiability.is_close(fit.noise, self._sample) and (
            identifiability.says_little(fit, self._sample) or identifiability.leans_on_one_line(fit) or self._clustered
        )

    @cached_property
    def _clustered(self) -> bool:
        entries = self._entries()
        is_small = len(entries.values) < _FEW_ENTRIES
        return identifiability.is_clustered(entries) or (is_small and identifiability.is_in_pieces(self._host_entries))

    @cached_property
    def _host_entries(self) -> Triplets:
        rows, cols, values, shape = self._entries()
        return Triplets(on_host(rows), on_host(cols), on_host(values), shape)
