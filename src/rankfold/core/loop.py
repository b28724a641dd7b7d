"""The one iteration loop. It owns the budget, tolerance, divergence, history, callback and interruption.

A method is a `Solver`: its constructor is the start, and `step` makes one sweep over the data.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.likelihoods import Likelihood
from rankfold.errors import check_amount, check_count

DIVERGED_RESIDUAL = 1e6  # in units of the data's norm
HISTORY = np.dtype([("residual", "f8"), ("width", "i8"), ("seconds", "f8")])


class StopReason(StrEnum):
    """Why a solver ended. `converged` says whether its answer can be trusted, and `advice` what to do."""

    CONVERGED = "converged"
    NOISE_FLOOR = "noise_floor"
    SAMPLES_USED = "samples_used"
    MAX_ITER = "max_iter"
    STALLED = "stalled"
    DIVERGED = "diverged"
    UNDERDETERMINED = "underdetermined"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"

    @property
    def converged(self) -> bool:
        return self in (StopReason.CONVERGED, StopReason.NOISE_FLOOR, StopReason.SAMPLES_USED)

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    StopReason.CONVERGED: "The fit matches the data to the tolerance.",
    StopReason.NOISE_FLOOR: "The fit has settled; what it leaves unexplained is treated as noise.",
    StopReason.SAMPLES_USED: "Every sample was used; more samples would give a closer answer.",
    StopReason.MAX_ITER: "The fit was still changing when its sweeps ran out. Raise max_iter.",
    StopReason.STALLED: "Progress stopped short of the tolerance. Try a higher rank, method='auto', or more data.",
    StopReason.DIVERGED: "The iteration blew up, and its factors mean nothing. Use a smaller step, or method='auto'.",
    StopReason.UNDERDETERMINED: (
        "Other answers fit the data equally well: there is too little data for this rank, or too little of it in "
        "some rows or columns. Add data, or lower the rank."
    ),
    StopReason.CALLBACK: "The callback asked to stop.",
    StopReason.INTERRUPTED: "The fit was interrupted. Pass it as init= to go on.",
}


class Step(NamedTuple):
    """What a solver reports after a sweep."""

    residual: float
    """The misfit relative to the data's norm."""
    width: int
    """The columns that the factors have now."""
    stop_reason: StopReason | None = None
    """Set when the method's own rule ends the run."""


class Prior(NamedTuple):
    """The Gaussian that the rows of a factor are taken to come from. The covariance may be singular."""

    mean: Array
    covariance: Array


class Estimate(NamedTuple):
    """The matrix `left @ right.conj().T`, in the data's units."""

    left: Array
    right: Array
    noise: float = 0.0
    """The standard deviation of an observation around the low-rank matrix."""
    priors: tuple[Prior, Prior] | None = None
    """For the rows of `left` and of `right`, from a method that learns them."""
    totals: tuple[Array, Array] | None = None
    likelihood: Likelihood | None = None
    """These two are as in `Fit`."""


class Solver(Protocol):
    def step(self) -> Step: ...

    def estimate(self) -> Estimate: ...


@dataclass(frozen=True)
class Progress:
    """What a callback is given after each sweep. `estimate()` gives the current `left` and `right`."""

    n_iter: int
    residual: float
    width: int
    seconds: float
    estimate: Callable[[], Estimate]


Callback = Callable[[Progress], bool | None]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """When the loop stops: after `max_iter` sweeps, at a relative residual of `tol`, or when `callback` is true."""

    max_iter: int
    tol: float = 0.0
    callback: Callback | None = None

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        check_amount("tol", self.tol, zero_allowed=True)


def iterate(solver: Solver, limits: Limits) -> tuple[StopReason, Array]:
    """Step until there is a reason to stop; return it and the history."""
    history: list[tuple[float, int, float]] = []
    began = time.perf_counter()
    reason = None
    with _deferred_interrupt() as interrupted:
        while reason is None:
            residual, width, reason = solver.step()
            history.append((residual, width, time.perf_counter() - began))
            if not residual < DIVERGED_RESIDUAL:
                reason = StopReason.DIVERGED
                break
            asked = limits.callback and limits.callback(Progress(len(history), *history[-1], solver.estimate))
            if interrupted.is_set():
                reason = StopReason.INTERRUPTED
            elif reason is None and residual < limits.tol:
                reason = StopReason.CONVERGED
            elif reason is None and asked:
                reason = StopReason.CALLBACK
            elif reason is None and len(history) >= limits.max_iter:
                reason = StopReason.MAX_ITER
    return reason, np.array(history, HISTORY)


def continued(history: Array, more: Array) -> Array:
    """One history for two runs, the second's clock going on from the first's."""
    joined = np.concatenate([history, more])
    joined["seconds"][len(history) :] += history["seconds"].max(initial=0)
    return joined


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Let the first Ctrl-C wait for the end of the sweep, when the factors are whole. A second one acts at once."""
    interrupted = threading.Event()
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield interrupted
        return

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)
