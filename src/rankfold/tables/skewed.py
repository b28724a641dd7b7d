"""Drawing a positive, skewed column to which the others are linear as it stands, so that it keeps its plain scale.

Gaussian draws would go below zero and miss the tail. So, as with levels, the Gaussian's marginal is divided out, and a
log-normal one takes its place.
"""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.columns import SKEWED, Scale, skewness
from rankfold.tables.predictor import Prediction

_CANDIDATES = 24  # from the likelihood, and as many from the marginal


class LogNormal(NamedTuple):
    col: int
    zero: float
    """The standard score of 0."""
    centre: float = 0.0
    spread: float = 1.0
    """Of the logarithm of a score's distance from `zero`."""

    def refitted(self, scores: Array, rng: np.random.Generator) -> "LogNormal":
        """With parameters drawn from their posterior."""
        logs = np.log(scores[scores[:, self.col] > self.zero, self.col] - self.zero)
        spread = logs.std() * np.sqrt(len(logs) / rng.chisquare(len(logs) - 1))
        return self._replace(centre=rng.normal(logs.mean(), spread / np.sqrt(len(logs))), spread=spread)

    def draw(self, given: Prediction, mean: float, variance: float, rng: np.random.Generator) -> Array:
        """By importance resampling, from a Gaussian's predictions `given` the rows, and its own marginal."""
        precision = np.maximum(1 / given.variance - 1 / variance, 1e-4)[:, None]
        peak = (given.mean / given.variance - mean / variance)[:, None] / precision
        near, usual = rng.standard_normal((2, len(peak), _CANDIDATES))
        tried = np.hstack([peak + near / np.sqrt(precision), self.zero + np.exp(self.centre + self.spread * usual)])
        logs = np.log(np.maximum(tried - self.zero, 1e-300))
        prior = -(((logs - self.centre) / self.spread) ** 2) / 2 - logs - np.log(self.spread)
        likelihood = (np.log(precision) - precision * (tried - peak) ** 2) / 2
        weights = np.where(tried > self.zero, -np.logaddexp(-prior, -likelihood), -np.inf)
        return tried[np.arange(len(tried)), (weights + rng.gumbel(size=tried.shape)).argmax(1)]


def skewed_columns(scores: Array, scale: Scale, allowed: Array, rng: np.random.Generator) -> list[LogNormal]:
    """Those with gaps, whose values are all positive and whose skew a logarithm would cure."""
    gaps, found = np.isnan(scores).sum(0), []
    for col in np.flatnonzero(
        allowed & ~scale.logged & (scale.least > 0) & (gaps > 0) & (len(scores) - gaps > _CANDIDATES)
    ):
        zero, values = -scale.centre[col] / scale.spread[col], scores[:, col]
        values = values[values > zero]
        if len(values) > _CANDIDATES and np.ptp(values):
            pair = np.c_[values, np.log(values - zero)]
            before, after = skewness((pair - pair.mean(0)) / pair.std(0))
            if before > max(SKEWED, 2 * abs(after)):
                found.append(LogNormal(int(col), zero).refitted(scores, rng))
    return found
