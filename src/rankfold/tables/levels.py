"""Columns that hold one of a few levels. Each level is a point, so that the models see only coordinates.

If the rest of a row is linear and Gaussian in that point, as in discriminant analysis, then a model's Gaussian
prediction of the point, divided by the point's Gaussian marginal, is the likelihood of each level.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array

MOST_AXES = 6  # of a category's points, so that its cost grows only linearly with its levels
_MOST_LEVELS, _LEAST_ROWS = 64, 25  # more levels, or fewer rows for each, make a category sparse
_PRIOR_ROWS = 5  # the weight of the overall mean in a level's own
_MOST_PROXIES, _PROXY_LEVELS, _PROXY_RIDGE = 96, 16, 0.1


@dataclass(frozen=True)
class Levels:
    col: int
    start: int
    """The first of the column's coordinates."""
    values: Array
    points: Array
    """Levels × axes."""
    shares: Array
    ordered: bool
    is_class: bool
    """Whether it is filled and judged by its levels' probabilities. If not, it is a number until the last step."""

    @property
    def axes(self) -> slice:
        return slice(self.start, self.start + self.points.shape[1])

    def codes(self, values: Array) -> Array:
        """−1 for whatever is no level."""
        codes = self.values.searchsorted(values).clip(max=len(self.values) - 1)
        return np.where(np.isclose(self.values[codes], values, rtol=1e-6, atol=0), codes, -1)  # float32 is near enough

    def cells(self, cols: Array) -> Array:
        """Among cells in reading order with these coordinates: the column's own, a row for each of its gaps."""
        return np.flatnonzero(cols == self.start)[:, None] + np.arange(self.points.shape[1])

    def standardised(self, centre: Array, spread: Array) -> "Levels":
        return replace(self, points=(self.points - centre[self.axes]) / spread[self.axes])

    def posterior(self, mean: Array, variance: Array) -> Array:
        """Each level's probability, from predictions of the point (gaps × axes)."""
        centre = self.shares @ self.points
        marginal = self.shares @ (self.points - centre) ** 2
        return discriminant(self.points, self.shares, (mean, np.minimum(variance, marginal)), (centre, marginal))

    def quantile(self, probabilities: Array, level: float | Array) -> Array:
        """The code at which each row's cumulative probability reaches `level`."""
        return (probabilities.cumsum(1)[:, :-1] < level).sum(1)

    def best(self, probabilities: Array) -> Array:
        """The likeliest code, or on a scale the median."""
        return self.quantile(probabilities, 0.5) if self.ordered else probabilities.argmax(1)


def discriminant(points: Array, shares: Array, given: tuple[Array, Array], marginal: tuple[Array, Array]) -> Array:
    """Probabilities of `points`, from the mean and variance of a point both `given` the row and without it."""
    linear, square = given[0] / given[1] - marginal[0] / marginal[1], 1 / given[1] - 1 / marginal[1]
    logs = linear @ points.T - square @ (points.T**2 / 2) + np.log(shares)
    odds = np.exp(logs - logs.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def is_sparse(n_levels: int, n_rows: int) -> bool:
    """Whether a category has too many levels for a model to keep a count of each."""
    return n_levels > MOST_AXES + 1 and (n_levels > _MOST_LEVELS or _LEAST_ROWS * n_levels > n_rows)


def level_shares(codes: Array, n_levels: int) -> Array:
    counts = np.bincount(codes[codes >= 0], minlength=n_levels) + 1 / n_levels
    return counts / counts.sum()


class Proxies(NamedTuple):
    """A table as centred numbers with no gaps, by which a category's levels are told apart."""

    values: Array
    owner: Array

    @classmethod
    def of(cls, table: Array, categories: Sequence[Levels]) -> "Proxies":
        numbers = np.setdiff1d(np.arange(table.shape[1]), [levels.col for levels in categories])
        part = table[:, numbers] / np.fmax.reduce(np.abs(table[:, numbers]))  # so that squares cannot overflow
        parts = [np.nan_to_num((part - np.nanmean(part, 0)) / np.nanstd(part, 0).clip(1e-12)).clip(-4, 4)]
        for levels in categories:
            codes, usual = levels.codes(table[:, levels.col])[:, None], np.argsort(-levels.shares)[:_PROXY_LEVELS]
            parts.append(
                ((codes == usual) - levels.shares[usual]) * (codes >= 0) / np.sqrt(levels.shares[usual] + 0.02)
            )
        owner = np.repeat([levels.col for levels in categories], [part.shape[1] for part in parts[1:]])
        return cls(np.hstack(parts), np.r_[numbers, owner])

    def canonical_points(self, levels: Levels, codes: Array) -> tuple[Array, Array]:
        """The points on which the other columns best tell the levels apart; and each row's own part in its point."""
        rows, n_axes = np.flatnonzero(codes >= 0), levels.points.shape[1]
        weights = 1 / (np.bincount(codes[rows], minlength=len(levels.values)) + _PRIOR_ROWS)[codes]
        averaging = scipy.sparse.csr_array((weights[rows], (codes[rows], rows)), (len(levels.values), len(codes)))
        means, others = averaging @ self.values, np.flatnonzero(self.owner != levels.col)
        kept = others[np.argsort(-levels.shares @ means[:, others] ** 2, kind="stable")[:_MOST_PROXIES]]
        inputs = self.values[:, kept]
        whitener = np.linalg.inv(np.linalg.cholesky(inputs.T @ inputs / len(inputs) + _PROXY_RIDGE * np.eye(len(kept))))
        # Where the other columns leave axes over, they go to the commonest levels.
        spare = 1e-3 * (np.arange(len(levels.values))[:, None] == np.argsort(-levels.shares)[: n_axes + 1])
        means = np.hstack([means[:, kept] @ whitener.T, spare])
        means -= levels.shares @ means
        _, strengths, axes = np.linalg.svd(np.sqrt(levels.shares)[:, None] * means, full_matrices=False)
        projection = axes[:n_axes].T / strengths[:n_axes]
        return means @ projection, weights[:, None] * (inputs @ (whitener.T @ projection[: len(kept)]))
