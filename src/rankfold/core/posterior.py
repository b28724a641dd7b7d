"""How uncertain a fit's factors are, and the factor of a row that was not in the fit.

A row of one factor has prior N(μ, Σ) and n entries with noise σ. Taking the other factor's rows at those entries to
have their count-weighted Gram matrix G, its covariance is (Σ⁻¹ + n G/τ²)⁻¹. In the basis that makes Σ the identity and
G diagonal this is one number per direction, so a cell's variance costs O(k). τ² is σ² plus the row's own typical
variance: by the Marchenko–Pastur law, that allows for n random rows being less informative than n G. Factors are real.
"""

from functools import cached_property

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Prior
from rankfold.kernels.cpu.queries import queried_dots

_NEWTON_STEPS = 20
_EXACT = 1e-14  # the least noise variance, as a share of a direction's signal, that keeps small systems solvable


class Posterior:
    def __init__(
        self,
        left: Array,
        right: Array,
        noise: float,
        counts: tuple[Array, Array] | None,
        priors: tuple[Prior, Prior] | None,
    ) -> None:
        self.noise = noise
        row_counts, col_counts = counts or (np.full(len(left), len(right)), np.full(len(right), len(left)))
        row_prior, col_prior = priors or (_sample_prior(left), _sample_prior(right))
        self.rows = SidePosterior(row_prior, row_counts, right, col_counts, noise)
        self.cols = SidePosterior(col_prior, col_counts, left, row_counts, noise)

    def deviation(self, rows: Array, cols: Array) -> Array:
        """The standard deviation of a new observation at each position."""
        by_row = self.rows.unit * np.sqrt(queried_dots(self.rows.variances, self._row_weights, rows, cols))
        return np.hypot(self.noise, np.hypot(by_row, self.cols.deviation(cols, rows)))

    @cached_property
    def _row_weights(self) -> Array:
        """A row's variance meets the column's factor and its variance too, which counts where both have few entries."""
        return self.rows.loadings**2 + self.cols.variances @ (self.cols.basis.T @ self.rows.basis / self.rows.unit) ** 2


class SidePosterior:
    """The rows of one factor, given the other. Entries are counted in `unit`, so that their squares cannot overflow."""

    def __init__(self, prior: Prior, counts: Array, other: Array, other_counts: Array, noise: float) -> None:
        self.mean, self.counts = prior.mean, counts
        sizes = np.sqrt(np.diag(prior.covariance).clip(np.finfo(float).tiny))  # columns may differ by many orders
        variances, axes = np.linalg.eigh(prior.covariance / sizes / sizes[:, None])
        root = sizes[:, None] * axes * np.sqrt(variances.clip(0))
        loadings = other @ root
        self.unit = max(np.abs(loadings).max(initial=0), noise) or 1.0
        loadings /= self.unit
        energy, rotation = np.linalg.eigh((loadings.T * other_counts) @ loadings / max(other_counts.sum(), 1))
        self.basis, self.energy = root @ rotation, energy.clip(0)
        self.loadings, self.baseline = loadings @ rotation, other @ prior.mean
        self.noise_variance = max((noise / self.unit) ** 2, _EXACT * self.energy.max(initial=0), _EXACT**2)

    def deviation(self, own: Array, other: Array) -> Array:
        """The posterior standard deviation of each `own` row's entry at `other`."""
        return self.unit * np.sqrt(queried_dots(self.variances, self._squared_loadings, own, other))

    def typical_variance(self) -> Array:
        """The square of `deviation` for every row, averaged over the other factor's rows by their counts."""
        return self.variances @ self.energy * self.unit**2

    @cached_property
    def _squared_loadings(self) -> Array:
        return self.loadings**2

    @cached_property
    def variances(self) -> Array:
        """Of each row, along each column of `basis`."""
        counts, which = np.unique(self.counts, return_inverse=True)
        information = counts[:, None] * self.energy
        spread = np.full((len(counts), 1), self.noise_variance + self.energy.sum())
        for _ in range(_NEWTON_STEPS):  # τ² = σ² + Σ energy · unexplained, from above
            unexplained = spread / (information + spread)
            slope = (unexplained * (1 - unexplained)) @ self.energy / spread[:, 0]
            spread = ((self.noise_variance + unexplained**2 @ self.energy) / (1 - slope).clip(_EXACT))[:, None]
        return (spread / (information + spread))[which]

    def fold_in(self, positions: Array, values: Array) -> Array:
        """The expected factor of a new row with these entries; with none, the prior's mean."""
        loadings = self.loadings.take(positions, 0)
        precision = loadings.T @ loadings
        precision.flat[:: len(precision) + 1] += self.noise_variance
        gradient = (values - self.baseline.take(positions)) / self.unit @ loadings
        return self.mean + self.basis @ np.linalg.solve(precision, gradient)


def _sample_prior(factor: Array) -> Prior:
    centred = factor - factor.mean(0)
    return Prior(factor.mean(0), centred.T @ centred / len(factor))
