"""The papers' planted problems, and the error of a public call on one after each of its steps."""

import statistics
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.completion.call import complete
from rankfold.core.fit import Fit
from rankfold.core.loop import Progress
from rankfold.core.starts import Factors
from rankfold.data.operators import Gaussian
from rankfold.errors import ConvergenceWarning
from rankfold.sensing.call import sense

GOAL = 1e-10
_BLOWN_UP = 1e3
NAMES = {"gd": "GD", "scaled_gd": "ScaledGD", "scaled_gd_lambda": "ScaledGD(λ)", "prec_gd": "PrecGD"}


class Trial(NamedTuple):
    truth: Factors
    recover: Callable[..., Fit]
    """A public call, with the data already bound."""

    def errors(self, method: str, steps: int, until: float = GOAL, **settings: Any) -> Array:
        """The relative error after each step, down to `until`. The rank is the true one unless it is set."""
        errors, size = [], _norm(*self.truth)

        def record(progress: Progress) -> bool:
            left, right = progress.estimate()[:2]
            errors.append(_norm(np.hstack([left, -self.truth[0]]), np.hstack([right, self.truth[1]])) / size)
            return errors[-1] <= until

        settings = {"rank": self.truth[0].shape[1]} | settings
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # failures are results here
            fit = self.recover(method=method, max_iter=steps, tol=0, callback=record, **settings)
        return np.array(errors + [np.inf] * (fit.n_iter - len(errors)))  # the step that blows up is not called back


def _norm(left: Array, right: Array) -> float:
    return float(np.linalg.norm(left @ np.asarray(np.linalg.qr(right.conj(), mode="r")).T))


def steps_to(errors: Array, goal: float = GOAL) -> float:
    """Infinite if the goal was not reached."""
    reached = np.flatnonzero(errors <= goal)
    return int(reached[0]) + 1 if reached.size else np.inf


def median_steps(runs: Iterable[Array], goal: float = GOAL) -> float:
    return statistics.median_high(steps_to(errors, goal) for errors in runs)


def diverged(errors: Array) -> bool:
    return not errors[-1] < _BLOWN_UP


def sign_factors(n: int, rank: int, kappa: float, rng: np.random.Generator, *, psd: bool = False) -> Factors:
    """Singular vectors of random ±1 matrices, and singular values falling linearly from 1 to 1/κ."""
    roots = np.sqrt(np.linspace(1, 1 / kappa, rank))
    left, right = (np.linalg.svd(rng.choice([-1.0, 1.0], (n, rank)), full_matrices=False)[0] * roots for _ in "LR")
    return left, left if psd else right


def sensing_trial(
    n: int, rank: int, count: int, kappa: float, seed: int = 0, *, psd: bool = False, noise: float = 0, scale: float = 1
) -> Trial:
    """`count` Gaussian measurements with E‖𝒜(M)‖² = ‖M‖_F², each with noise of this deviation; σ₁ is `scale`."""
    rng = np.random.default_rng(seed)
    left, right = (factor * np.sqrt(scale) for factor in sign_factors(n, rank, kappa, rng, psd=psd))
    operator = Gaussian((n, n), count, symmetric=psd, random_state=rng)
    y = operator.measure(left, right) + rng.normal(0, noise, count)
    return Trial((left, right), partial(sense, operator, y, psd=psd))


def completion_trial(n: int, rank: int, share: float, kappa: float, seed: int = 0, *, noise: float = 0) -> Trial:
    """Each entry is seen with probability `share`, with noise of this deviation."""
    rng = np.random.default_rng(seed)
    left, right = sign_factors(n, rank, kappa, rng)
    seen = np.where(rng.random((n, n)) < share, left @ right.T + rng.normal(0, noise, (n, n)), np.nan)
    return Trial((left, right), partial(complete, seen))


def psd_trial(full: bool, kappa: float = 10, **settings: Any) -> Trial:
    """The setting of the experiments on an overstated rank: rank 3 from 15 n measurements."""
    n = 100 if full else 40
    return sensing_trial(n, 3, 15 * n, kappa, psd=True, **settings)
