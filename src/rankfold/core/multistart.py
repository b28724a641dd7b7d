"""Solving again from other starts, where one start may have found a local minimum or one answer of many."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

from rankfold.core.fit import Fit
from rankfold.core.loop import Limits, StopReason, continued

Answer = TypeVar("Answer")


class Multistart(Generic[Answer]):
    """The best answer so far. It is `confirmed` once two starts have led to answers that `agree(best, other)`.

    Iterating gives a turn for each further start, until then or until `most` are spent. The caller keeps the loop, so
    that a solver which yields after every sweep can use it too.
    """

    def __init__(
        self,
        first: Answer,
        is_better: Callable[[Answer, Answer], bool],
        agree: Callable[[Answer, Answer], bool],
        most: int = 3,
    ) -> None:
        self.best, self.confirmed = first, False
        self._is_better, self._agree, self._most = is_better, agree, most

    def __iter__(self) -> Iterator[int]:
        return (turn for turn in range(self._most) if not self.confirmed)

    def offer(self, other: Answer) -> Answer:
        """Keep the better of this answer and the best; return the loser."""
        if self._is_better(other, self.best):
            self.best, other = other, self.best
        self.confirmed = self._agree(self.best, other)
        return other


class _CutShort(Exception):
    pass


class SweepBudget:
    """The one history and `max_iter` that all runs of a call share. Trials are not shown to the callback.

    Its `with` block is left when a run is asked for and no sweep remains, or when one is interrupted.
    """

    def __init__(self, first: Fit, limits: Limits) -> None:
        self._history, self._limits = first.history, replace(limits, callback=None)
        self._callback = limits.callback
        self._cut: StopReason | None = None

    def __enter__(self) -> "SweepBudget":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        return kind is _CutShort

    @property
    def left(self) -> int:
        return self._limits.max_iter - len(self._history)

    def run(self, solve: Callable[[Limits], Fit], most: int | None = None) -> Fit:
        """`solve(limits)`, in the sweeps that are left, or in `most` if that is fewer."""
        if self.left <= 0:
            self._cut = StopReason.MAX_ITER
            raise _CutShort
        fit = solve(replace(self._limits, max_iter=min(most or self.left, self.left)))
        self._history = continued(self._history, fit.history)
        if fit.stop_reason is StopReason.INTERRUPTED:
            self._cut = fit.stop_reason
            raise _CutShort
        return fit

    def resume(self, solve: Callable[[Limits], Fit]) -> Fit:
        """As `run`, for a fit that goes on after a trial. The callback sees it, with all the sweeps so far counted."""
        callback, spent = self._callback, len(self._history)
        watch = callback and (lambda progress: callback(replace(progress, n_iter=spent + progress.n_iter)))
        return self.run(lambda limits: solve(replace(limits, callback=watch)))

    def result(self, best: Fit, reason: StopReason | None = None) -> Fit:
        """With every run's history. It stopped for `reason`, or for its own, unless the block was cut short."""
        return replace(best, history=self._history, stop_reason=self._cut or reason or best.stop_reason)
