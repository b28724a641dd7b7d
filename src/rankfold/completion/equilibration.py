"""A start from equilibrated entries, where some rows or columns are far larger than the rest (docs/solver.md).

From a random start such a line takes a direction to itself, which fits its entries and says nothing of its gaps.
Dividing rows and columns by their sizes keeps the rank, and leaves no line that large.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from rankfold.base.arrays import Array
from rankfold.completion.identifiability import is_close, is_clustered
from rankfold.completion.left_out import LeftOut
from rankfold.completion.scaling import Scaling
from rankfold.core.factors import balanced, thin_svd
from rankfold.core.fit import Fit
from rankfold.core.loop import Callback, Estimate, Limits, Progress, StopReason
from rankfold.core.multistart import SweepBudget
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.methods.scaled_gd import precondition

_LEVERAGE, _LARGE = 0.3, 3  # a line's share of a direction, and its size over the median, that are worth a trial
_PATIENCE = 100  # sweeps, after which a first fit with such a line is paused
_ROUND, _ROOM = 16, 200  # sweeps; the room is for this trial and that of noise levels
_TIGHT = 1e-6  # a tolerance at which the fit is as good in any scaling
_TIE = 0.9  # of the misses


class Equilibration:
    """A trial after the first fit, which is the caller's to make with `first_limits`.

    `solve(entries, limits, start)` runs the default solver, and `solve_plainly` runs it with nothing assumed.
    """

    def __init__(
        self, solve: Callable[..., Fit], solve_plainly: Callable[..., Fit], entries: ResidentEntries, limits: Limits
    ) -> None:
        self._solve, self._solve_plainly, self._entries, self._limits = solve, solve_plainly, entries, limits
        self._may_go_on = self._gave_up = False
        self.first_limits = replace(limits, callback=self._watch)

    def tried(self, first: Fit) -> Fit:
        """The winner, with the history of all. A fit that a later stage paused stays paused, unless it proves exact."""
        is_paused = first.stop_reason is StopReason.CALLBACK and self._may_go_on
        has_ended = is_paused or first.converged or first.stop_reason is StopReason.STALLED
        has_room = self._limits.max_iter - first.n_iter >= _ROOM
        if not (self._gave_up or (has_ended and has_room and self._is_worth_trying(first))):
            return first
        fit = first
        with SweepBudget(first, self._limits) as self._budget:
            fit = self._challenge(first)
            if fit.stop_reason is not StopReason.CONVERGED and is_paused and not self._gave_up:
                fit = replace(fit, stop_reason=StopReason.CALLBACK)
            elif fit.stop_reason in (StopReason.CALLBACK, StopReason.MAX_ITER):
                fit = self._budget.resume(lambda limits: self._solve(self._entries, limits, fit))
        return self._budget.result(fit)

    def _challenge(self, first: Fit) -> Fit:
        entries, scaling = self._entries.triplets(), self._scaling
        scaled = as_entries(scaling.applied(entries))
        even = self._budget.run(lambda limits: self._solve_plainly(scaled, replace(limits, callback=_once_slow())))
        is_exact = even.stop_reason is StopReason.CONVERGED
        if even.stop_reason is StopReason.DIVERGED or (first.stop_reason is StopReason.CONVERGED and not is_exact):
            return first
        if is_exact and self._limits.tol <= _TIGHT and not scaling.centres.any():
            trial = replace(scaling.undone(even), scales=None)
        else:
            factors = scaling.carried(even, Scaling.identity(entries.shape, scaling.side))[:2]
            start = Estimate(*balanced(*thin_svd(*factors)), float(scaling.misses(even, entries).mean()))
            most = None if is_exact else _ROUND
            trial = self._budget.run(lambda limits: self._solve(self._entries, limits, start), most)
        if first.stop_reason is StopReason.CONVERGED:  # exact fits need no judge
            return trial if trial.stop_reason is StopReason.CONVERGED and trial.rank < first.rank else first
        assert first.counts is not None
        judge = LeftOut(entries, first.counts)
        # A direction that serves one line costs little at the entries, so a near tie goes to the fit with fewer.
        won = not judge.prefers(first, trial, _TIE) if trial.rank < first.rank else judge.prefers(trial, first)
        return trial if won else first

    def _watch(self, progress: Progress) -> bool:
        self._may_go_on = not (self._limits.callback and self._limits.callback(progress))
        if self._may_go_on and progress.n_iter == _PATIENCE <= self._limits.max_iter - _ROOM:
            self._gave_up = self._is_worth_trying(progress.estimate())
        return self._gave_up or not self._may_go_on

    def _is_worth_trying(self, fit: Fit | Estimate) -> bool:
        """Clustered entries have a start of their own."""
        entries = self._entries
        has_gaps = entries.n_entries < len(fit.left) * len(fit.right)
        if not (has_gaps and fit.left.size and is_close(fit.noise, entries.sample)):
            return False
        for side, factor in enumerate((fit.left, fit.right)):
            if (held := _leverages(factor) > _LEVERAGE).any():
                sizes = self._scaling.scales[side]
                if sizes[held].max() > _LARGE * np.median(sizes):
                    return not is_clustered(entries)
        return False

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling.equilibrating(self._entries.triplets())


def _leverages(factor: Array) -> Array:
    return np.einsum("ij,ij->i", precondition(factor, factor), factor)


def _once_slow() -> Callback:
    """Ends a fit whose residual does not halve as its sweeps double. It is noisy then, and needed only as a start."""
    residuals = []

    def watch(progress: Progress) -> bool:
        residuals.append(progress.residual)
        return len(residuals) % _ROUND == 0 and residuals[-1] > residuals[len(residuals) // 2 - 1] / 2

    return watch
