"""A mixture of Gaussians, each shrunk towards their pooled covariance, which follows curves and clusters.

A Gaussian's density at a level's point says little of how often that level occurs. So each component also counts its
levels, and those shares replace the Gaussian's marginal density: the general location model, component by component.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.lanes import aligned_empty, aligned_zeros, padded_width
from rankfold.kernels.cpu.mixture import LANES, NEGLIGIBLE, expect, invert
from rankfold.tables.levels import Levels, discriminant
from rankfold.tables.predictor import Forecast

_PRIOR_ROWS = 5  # the least weight of the pooled covariance
_FEWEST_ROWS = 3  # of a component; the mean of a smaller one would put somebody's row into a saved model
_NO_CELLS, _NO_MOMENTS = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


class MixedRows(NamedTuple):
    """Rows as mixtures read them."""

    scores: Array
    indicators: Array
    """A column for each level of each class, which is 1 where the row has that level."""
    rows: Array
    cols: Array
    """Of the missing cells."""

    @classmethod
    def of(cls, scores: Array, codes: Sequence[Array], classes: Sequence[Levels]) -> "MixedRows":
        parts = [code[:, None] == np.arange(len(levels.values)) for code, levels in zip(codes, classes, strict=True)]
        indicators = np.hstack([np.empty((len(scores), 0)), *parts], dtype=np.float32)
        near = np.ascontiguousarray(scores.clip(-1e6, 1e6), np.float32)  # so that squares stay finite
        return cls(near, indicators, *np.divmod(np.flatnonzero(np.isnan(scores)), scores.shape[1]))


@dataclass
class Mixture:
    counts: Array
    means: Array
    covariances: Array
    shares: list[Array]
    """For each class, components × levels."""
    classes: list[Levels]
    _centres: Array = field(init=False)
    _negated: Array = field(init=False)
    _log_weights: Array = field(init=False)
    _log_ratios: Array = field(init=False)

    def __post_init__(self) -> None:
        (k, p), log_determinants = self.means.shape, np.empty(padded_width(len(self.means), np.float32))
        self._centres = _banked(self.means)
        self._negated = _banked(self.covariances.reshape(k, p * p)[:, np.flatnonzero(np.tri(p))])
        invert(self._negated, p, log_determinants)
        self._log_weights = (np.log(self.counts) - log_determinants[:k] / 2).astype(np.float32)
        ratios = [self._log_ratio(*pair) for pair in zip(self.classes, self.shares, strict=True)]
        self._log_ratios = np.hstack([np.empty((k, 0)), *ratios], dtype=np.float32).T

    def views(self, rows: MixedRows) -> tuple[Array, Array, Array]:
        """The responsibilities for each row, and each component's mean and variance for each missing cell."""
        means, variances = np.empty((2, len(rows.cols), len(self._centres) * LANES), np.float32)
        responsibilities, k = self._expect(rows, means, variances, _NO_MOMENTS), len(self.counts)
        return responsibilities, means[:, :k], variances[:, :k]

    def forecast(self, rows: MixedRows) -> Forecast:
        responsibilities, means, variances = self.views(rows)
        weights, probabilities = responsibilities[rows.rows], []
        mean = np.einsum("ik,ik->i", weights, means)
        variance = np.einsum("ik,ik->i", weights, variances + (means - mean[:, None]) ** 2)
        for levels, shares in zip(self.classes, self.shares, strict=True):
            cells = levels.cells(rows.cols)
            gaps, parts = np.nonzero(weights[cells[:, 0]] > NEGLIGIBLE)
            given = means[cells[gaps], parts[:, None]].astype(float), variances[cells[gaps], parts[:, None]]
            marginal = self.means[parts, levels.axes], self.covariances.diagonal(0, 1, 2)[parts, levels.axes]
            weighted = (
                discriminant(levels.points, shares[parts], given, marginal) * weights[cells[gaps, 0], parts, None]
            )
            total = np.add.reduceat(weighted, np.flatnonzero(np.diff(gaps, prepend=-1))) if len(gaps) else weighted
            probabilities.append(total / total.sum(1, keepdims=True))
        return Forecast(rows.cols, mean.astype(float), variance.astype(float), probabilities)

    def moments(self, rows: MixedRows) -> "ComponentMoments":
        k, p = self.means.shape
        sums = aligned_zeros((k, p + 1, padded_width(p + 1, np.float32)), np.float32)
        responsibilities = self._expect(rows, _NO_CELLS, _NO_CELLS, sums)
        counts, lower = sums[:, p, p] + 1e-3, sums[:, :p, :p]
        shifts = sums[:, p, :p] / counts[:, None]
        scatters = np.where(np.tri(p, dtype=bool), lower, lower.mT) - sums[:, p, :p, None] * shifts[:, None]
        return ComponentMoments(counts, self.means + shifts, scatters, responsibilities.T @ rows.indicators)

    def _expect(self, rows: MixedRows, means: Array, variances: Array, sums: Array) -> Array:
        shares = rows.indicators @ self._log_ratios + self._log_weights
        centres = self._centres.reshape(len(self._centres), rows.scores.shape[1], LANES)
        expect(rows.scores, centres, self._negated, shares, means, variances, sums)
        return shares

    def _log_ratio(self, levels: Levels, shares: Array) -> Array:
        """Of each level's share in each component to the Gaussian's density at its point."""
        offsets, block = levels.points - self.means[:, None, levels.axes], self.covariances[:, levels.axes, levels.axes]
        distances = np.einsum("kla,kla->kl", offsets @ np.linalg.inv(block), offsets)
        return np.log(shares) + (distances + np.linalg.slogdet(block)[1][:, None]) / 2


class ComponentMoments(NamedTuple):
    counts: Array
    means: Array
    scatters: Array
    """Sums of squares and products around the means."""
    level_counts: Array

    @classmethod
    def of(cls, filled: Array, indicators: Array, labels: Array, k: int) -> "ComponentMoments":
        """Of rows without gaps, each of which belongs to one component."""
        members = (labels == np.arange(k)[:, None]).astype(filled.dtype)
        counts = members.sum(1) + 1e-3
        means = members @ filled / counts[:, None]
        offsets = (filled - means[labels])[np.argsort(labels, kind="stable")]
        parts = np.split(offsets, np.bincount(labels, minlength=k).cumsum()[:-1])
        return cls(counts, means, np.stack([part.T @ part for part in parts]), members @ indicators)

    def mixture(self, classes: list[Levels], floor: Array, pooling: float) -> Mixture:
        """The pooled covariance counts for `pooling` rows for each coordinate, and `floor` adds to the variances."""
        prior = _PRIOR_ROWS + pooling * len(floor)
        covariances = self.scatters + self.scatters.sum(0) * (prior / self.counts.sum())
        covariances /= (self.counts + prior)[:, None, None]
        covariances += np.diag(floor + 1e-4 * covariances.diagonal(0, 1, 2).max(0))  # what float32 can invert
        kept = self.counts >= min(_FEWEST_ROWS, self.counts.max())
        shares = [part[kept] for part in self.shares(classes)]
        return Mixture(self.counts[kept], self.means[kept], covariances[kept], shares, classes)

    def shares(self, classes: list[Levels]) -> list[Array]:
        parts = np.split(self.level_counts, np.cumsum([len(levels.values) for levels in classes], dtype=int), axis=1)
        counts = [part + levels.shares for part, levels in zip(parts, classes, strict=False)]
        return [part / part.sum(1, keepdims=True) for part in counts]


def random_partition(filled: Array, owner: Array, k: int, rng: np.random.Generator) -> Array:
    """Each row's nearest of `k` random rows, with the columns weighted at random, so that no two mixtures are alike."""
    points = filled * np.sqrt(rng.exponential(size=owner[-1] + 1) / np.bincount(owner))[owner].astype(filled.dtype)
    centres = points[rng.choice(len(points), k, replace=False)]
    return (points @ centres.T - np.einsum("ij,ij->i", centres, centres) / 2).argmax(1)


def _banked(values: Array) -> Array:
    """From components × entries to banks × (entries × lanes). Spare lanes repeat components."""
    banks = -(-len(values) // LANES)
    banked = aligned_empty((banks, values.shape[1], LANES), np.float32)
    banked[:] = values[np.arange(banks * LANES) % len(values)].reshape(banks, LANES, -1).mT
    return banked.reshape(banks, -1)
