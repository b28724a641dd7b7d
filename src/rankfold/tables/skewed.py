"""Drawing a positive, skewed column, which some columns may follow as it stands and others by its logarithm.

Gaussian draws on either scale would bend one kind of relation, and so bias an analysis. So the column is log-normal,
and the rest of the row is regressed on both its value and its logarithm. A gap is drawn from the posterior, on a grid.
"""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.columns import SKEWED, Scale, skewness

_LEAST_VALUES, _MOST_WORK = 25, 10**9  # the multiply-adds of all the regressions
_MOST_LOGGED = 8  # columns; more than these follow one another by their logarithms, as the model has it
_WIDE, _NEAR = np.linspace(-4.5, 4.5, 48), np.linspace(-4, 4, 16)  # around the marginal, and the model's own guess


class LogNormal(NamedTuple):
    col: int
    is_logged: bool
    zero: float
    """On a plain scale, the standard score of 0."""
    unit: float
    """On a log scale, the standard deviation of the logarithms."""
    centre: float = 0.0
    spread: float = 1.0
    """Of the logarithms."""
    slopes: Array = np.empty(0)
    """Of each coordinate, on the three `_terms`."""
    pulls: Array = np.empty(0)
    """`slopes` times the precision of the residuals."""

    def refitted(self, filled: Array, rng: np.random.Generator) -> "LogNormal":
        """With parameters drawn by the Bayesian bootstrap."""
        rest = filled[self.is_logged | (filled[:, self.col] > self.zero)]
        logs, weights, (n, p) = self._logs(rest[:, self.col]), rng.dirichlet(np.ones(len(rest))), rest.shape
        rest[:, self.col], centre = 0, float(weights @ logs)
        fitted = self._replace(centre=centre, spread=float(weights @ (logs - centre) ** 2) ** 0.5)
        terms, roots = fitted._terms(logs), np.sqrt(weights)[:, None]
        slopes = np.linalg.lstsq(terms * roots, rest * roots)[0]
        covariance = (residuals := (rest - terms @ slopes) * roots).T @ residuals
        covariance += np.diag(covariance.diagonal() * (p / n) ** 2 + 1e-9)
        return fitted._replace(slopes=slopes, pulls=np.linalg.solve(covariance, slopes.T).T)

    def draw(self, rows: Array, guesses: Array, noise: float, rng: np.random.Generator) -> Array:
        """A score for each of these completed rows. The grid is finest within some `noise` of the `guesses`."""
        shifts = rng.random((len(rows), 1)) - 0.5
        wide = self.centre + self.spread * (_WIDE + shifts * (_WIDE[1] - _WIDE[0]))
        near = self._logs(guesses[:, None] + noise * (_NEAR + shifts * (_NEAR[1] - _NEAR[0])))
        logs = np.sort(np.hstack([wide, near.clip(wide[:, :1], wide[:, -1:] + 2 * self.spread)]), 1)
        terms = self._terms(logs)
        heights = ((rows @ self.pulls.T)[:, None] - terms @ (self.pulls @ self.slopes.T) / 2) * terms
        heights = heights.sum(2) - terms[..., 1] ** 2 / 2 + np.log(np.gradient(logs, axis=1) + 1e-300)
        drawn = logs[np.arange(len(rows)), (heights + rng.gumbel(size=logs.shape)).argmax(1)]
        return drawn / self.unit if self.is_logged else self.zero + np.exp(drawn)

    def _logs(self, scores: Array) -> Array:
        """Up to a constant."""
        return scores * self.unit if self.is_logged else np.log(np.maximum(scores - self.zero, 1e-300))

    def _terms(self, logs: Array) -> Array:
        return np.stack([np.ones_like(logs), (logs - self.centre) / self.spread, np.exp(logs - self.centre)], -1)


def skewed_columns(scores: Array, scale: Scale, allowed: Array) -> list[LogNormal]:
    """Those with gaps, whose values are all positive and whose skew a logarithm cures. They have yet to be fitted."""
    gaps, found = np.isnan(scores).sum(0), []
    allowed = allowed & (scale.least > 0) & (gaps > 0) & (len(scores) - gaps >= _LEAST_VALUES)
    for col in np.flatnonzero(allowed & ~(scale.logged & (scale.logged.sum() > _MOST_LOGGED))):
        column = LogNormal(int(col), bool(scale.logged[col]), -scale.centre[col] / scale.spread[col], scale.spread[col])
        values = scores[scores[:, col] > (-np.inf if column.is_logged else column.zero), col]
        if len(values) >= _LEAST_VALUES and np.ptp(values) and (column.is_logged or _is_cured(values - column.zero)):
            found.append(column)
    return sorted(found, key=lambda column: -gaps[column.col])[: 1 + _MOST_WORK // (scores.size * scores.shape[1])]


def _is_cured(values: Array) -> bool:
    pair = np.c_[values, np.log(values)]
    before, after = skewness((pair - pair.mean(0)) / pair.std(0))
    return bool(before > max(SKEWED / 2, abs(after)))
