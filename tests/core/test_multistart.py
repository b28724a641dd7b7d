"""The shared multistart, and the budget of sweeps that its runs share."""

from operator import eq, lt

import numpy as np
import pytest

from rankfold.core.fit import Fit
from rankfold.core.loop import HISTORY, Limits, StopReason
from rankfold.core.multistart import Multistart, SweepBudget


def run_of(sweeps, reason=StopReason.NOISE_FLOOR):
    history = np.array([(1.0, 1, 1.0 + sweep) for sweep in range(sweeps)], HISTORY)
    return Fit(left=np.ones((1, 1)), right=np.ones((1, 1)), method="auto", stop_reason=reason, history=history)


@pytest.mark.parametrize(
    ("losses", "best", "confirmed", "unused"),
    [([5, 1], 5, True, [1]), ([3, 3, 1], 3, True, [1]), ([4, 6, 2, 2], 2, False, [2])],
)
def test_starts_go_on_until_the_best_is_found_twice(losses, best, confirmed, unused):
    starts, answers = Multistart(5, lt, eq), iter(losses)
    for _ in starts:
        starts.offer(next(answers))
    assert (starts.best, starts.confirmed, list(answers)) == (best, confirmed, unused)


def test_runs_share_one_budget_and_one_clock():
    first = run_of(4)
    with SweepBudget(first, Limits(max_iter=11)) as budget:
        sweeps = []
        while True:
            sweeps.append(budget.run(lambda limits: run_of(limits.max_iter), most=3).n_iter)
    fit = budget.result(first, StopReason.UNDERDETERMINED)
    assert (sweeps, fit.stop_reason) == ([3, 3, 1], "max_iter")
    assert fit.history["seconds"].tolist() == list(range(1, 12))


def test_an_interrupted_run_ends_the_search():
    first = run_of(4)
    with SweepBudget(first, Limits(max_iter=100)) as budget:
        budget.run(lambda _: run_of(2, StopReason.INTERRUPTED))
        pytest.fail("went on")
    assert (budget.result(first).n_iter, budget.result(first).stop_reason) == (6, "interrupted")
