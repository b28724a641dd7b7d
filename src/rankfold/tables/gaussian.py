"""A Gaussian model of a row, or of a window of consecutive rows, fitted by damped expectation-maximisation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from rankfold.arrays import Array
from rankfold.kernels.conditional import condition
from rankfold.solvers.loop import Estimate, Step, StopReason

_NO_NOISE = np.empty(0)


@dataclass(frozen=True)
class Gaussian:
    mean: Array
    covariance: Array
    """Of a window laid flat, oldest row first."""

    @property
    def lags(self) -> int:
        return len(self.covariance) // len(self.mean) - 1

    @cached_property
    def precisions(self) -> Array:
        """For each depth, the quadratic form of a row given that many rows before it."""
        p, size = len(self.mean), len(self.covariance)
        forms = np.zeros((self.lags + 1, size, size))
        for depth, form in enumerate(forms):
            kept = slice(size - (depth + 1) * p, size)
            root = np.linalg.cholesky(self.covariance[kept, kept])
            whitener = scipy.linalg.lapack.dtrtri(root.T)[0][:, -p:]
            form[kept, kept] = whitener @ whitener.T
        return forms

    def expect(self, scores: Array, missing: Array, run: Array, noise: Array = _NO_NOISE) -> tuple:
        lags, p, forms = self.lags, len(self.mean), self.precisions
        n = len(scores)
        depth = np.minimum(np.minimum(run, lags), np.arange(n))
        padded = np.zeros((n + lags, p))
        centred = padded[lags:]
        np.subtract(scores, self.mean, out=centred)
        cells = np.flatnonzero(missing)
        centred.reshape(-1)[cells] = 0
        windows = np.hstack([padded[lag : lag + n] for lag in range(lags + 1)])
        pulls = windows @ forms[-1]
        for shallow in range(lags):
            pulls[depth == shallow] = windows[depth == shallow] @ forms[shallow]
        gradient = np.zeros((n + lags, p))
        for lag in range(lags + 1):
            gradient[lag : lag + n] += pulls[:, lag * p : (lag + 1) * p]
        pull = -gradient[lags:].reshape(-1)[cells]
        variance, scatter = np.empty(len(cells)), np.zeros_like(self.covariance)
        condition(missing, depth, forms, pull, noise, variance, scatter)
        centred.reshape(-1)[cells] = pull
        windows = np.hstack([padded[lag : lag + n] for lag in range(lags + 1)])[depth == lags]
        scatter += np.triu(scatter, 1).T + windows.T @ windows
        return pull + self.mean[cells % p], variance, len(windows), windows.sum(0), scatter

    def predict(self, scores: Array, run: Array, rng: np.random.Generator | None = None) -> tuple:
        missing = np.isnan(scores)
        return self.expect(scores, missing, run, _NO_NOISE if rng is None else rng.standard_normal(missing.sum()))[:2]


class GaussianSolver:
    def __init__(self, scores: Array, run: Array, lags: int, judge: Callable[[Array], float]) -> None:
        self.scores, self.run, self.judge, self.missing = scores, run, judge, np.isnan(scores)
        p = scores.shape[1]
        self.model = self.best = Gaussian(np.zeros(p), np.eye((lags + 1) * p))
        self.damping, self.error, self.sweeps = 0.3, np.inf, 0

    def step(self) -> Step:
        self.fills, _, count, total, scatter = self.model.expect(self.scores, self.missing, self.run)
        error, p = self.judge(self.fills), self.scores.shape[1]
        self.sweeps += 1
        done = self.sweeps > 4 and error > self.error * 0.998
        if error <= self.error:
            self.best, self.error = self.model, error
        count = max(count, 1)
        shift = total / count
        covariance = scatter / count - np.outer(shift, shift) + self.damping * np.eye(len(shift))
        self.model = Gaussian(self.model.mean + shift[-p:], covariance)
        self.damping = max(self.damping * 0.4, 1e-10)
        return Step(error, p, StopReason.NOISE_FLOOR if done else None)

    def estimate(self) -> Estimate:
        filled = self.scores.copy()
        filled[self.missing] = self.fills
        return Estimate(filled, np.eye(filled.shape[1]))
