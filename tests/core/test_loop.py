import signal

import numpy as np
import pytest

import rankfold as rf
from rankfold.core.fit import delivered, solve
from rankfold.core.loop import HISTORY, Estimate, Limits, Step, StopReason, continued


class Scripted:
    """Reports the given steps, and estimates the 1 × 1 matrix that holds their number."""

    def __init__(self, *steps, during=lambda taken: None):
        self.steps, self.taken, self.during = steps, 0, during

    def step(self):
        self.during(self.taken)
        self.taken += 1
        step = self.steps[self.taken - 1]
        return step if isinstance(step, Step) else Step(step, 1)

    def estimate(self):
        return Estimate(np.full((1, 1), float(self.taken)), np.ones((1, 1)))


@pytest.mark.parametrize(
    ("steps", "reason", "n_iter"),
    [
        ([1, 0.1, 1e-4, 0], StopReason.CONVERGED, 3),
        ([1, 0.9, 0.8, 0.7, 0.6], StopReason.MAX_ITER, 4),
        ([1, 0.9, 0.8, 1e-4], StopReason.CONVERGED, 4),
        ([1, np.nan], StopReason.DIVERGED, 2),
        ([1, Step(1e9, 1, StopReason.NOISE_FLOOR)], StopReason.DIVERGED, 2),
        ([1, Step(0.5, 1, StopReason.STALLED)], StopReason.STALLED, 2),
    ],
)
def test_why_the_loop_stops(steps, reason, n_iter):
    fit = solve(Scripted(*steps), Limits(max_iter=4, tol=1e-3), "scripted")
    assert (fit.stop_reason, fit.n_iter) == (reason, n_iter)
    assert np.all(np.diff(fit.history["seconds"]) >= 0)


@pytest.mark.parametrize("reason", [StopReason.MAX_ITER, StopReason.STALLED, StopReason.UNDERDETERMINED])
def test_a_doubtful_fit_warns_with_advice(reason):
    with pytest.warns(rf.ConvergenceWarning, match=reason.advice[:20]):
        assert not delivered(solve(Scripted(Step(1, 1, reason)), Limits(max_iter=5), "scripted")).converged


def test_the_callback_sees_each_sweep_and_can_stop():
    seen = []

    def callback(progress):
        seen.append((progress.n_iter, progress.residual, progress.estimate().left.item()))
        return progress.n_iter == 2

    fit = delivered(solve(Scripted(1, 0.5, 0.2), Limits(max_iter=9, callback=callback), "scripted"))
    assert seen == [(1, 1, 1), (2, 0.5, 2)]
    assert fit.stop_reason is StopReason.CALLBACK


def test_ctrl_c_waits_for_the_sweep_and_carries_the_fit():
    solver = Scripted(1, 0.5, 0.2, during=lambda taken: taken == 1 and signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(rf.Interrupted) as raised:
            delivered(solve(solver, Limits(max_iter=9), "scripted"))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert raised.value.fit.n_iter == raised.value.fit.to_dense().item() == 2


def test_a_second_run_goes_on_from_the_first_ones_clock():
    first, second = np.array([(1, 2, 0.5), (0.1, 2, 2)], HISTORY), np.array([(0.3, 4, 1)], HISTORY)
    assert continued(first, second).tolist() == [(1, 2, 0.5), (0.1, 2, 2), (0.3, 4, 3)]
    assert continued(first[:0], second).tolist() == [(0.3, 4, 1)]
