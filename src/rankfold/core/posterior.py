"""How uncertain a fit's factors are, and the factor of a row that was not in the fit.

A row of one factor has prior N(μ, Σ) and n entries with noise σ. Taking the other factor's rows at those entries to
have their count-weighted Gram matrix G, its covariance is (Σ⁻¹ + n G/τ²)⁻¹. In the basis that makes Σ the identity and
G diagonal this is one number per direction, so a cell's variance costs O(k). τ² is σ² plus the row's own typical
variance: by the Marchenko–Pastur law, that allows for n random rows being less informative than n G. Factors are real.
With weights, σ² is divided by the row's mean weight: heavy entries are more exact, but no more in number.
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
        totals: tuple[Array, Array] | None = None,
        scales: tuple[Array, Array] | None = None,
    ) -> None:
        """With `scales`, all here but deviations and folded values is of the factors divided by them."""
        self.noise, self._scales = noise, scales
        if scales:
            left, right = left / scales[0][:, None], right / scales[1][:, None]
        counts = counts or (np.full(len(left), len(right)), np.full(len(right), len(left)))
        totals, priors = totals or counts, priors or (_sample_prior(left), _sample_prior(right))
        self.rows = SidePosterior(priors[0], counts[0], totals, right, noise, scales)
        self.cols = SidePosterior(priors[1], counts[1], totals[::-1], left, noise, scales and scales[::-1])

    def deviation(self, rows: Array, cols: Array, weights: Array | float = 1.0) -> Array:
        """The standard deviation of a new observation at each position; with infinite weight, of the estimate."""
        by_row = self.rows.unit * np.sqrt(queried_dots(self.rows.variances, self._row_weights, rows, cols))
        deviations = np.hypot(self.noise / np.sqrt(weights), np.hypot(by_row, self.cols.deviation(cols, rows)))
        return deviations * self._scales[0][rows] * self._scales[1][cols] if self._scales else deviations

    @cached_property
    def _row_weights(self) -> Array:
        """A row's variance meets the column's factor and its variance too, which counts where both have few entries."""
        link = self.cols.basis.T @ self.rows.basis / self.rows.unit
        return self.rows.exposures + self.cols.variances @ link**2


class SidePosterior:
    """The rows of one factor, given the other. Entries are counted in `unit`, so that their squares cannot overflow."""

    def __init__(
        self,
        prior: Prior,
        counts: Array,
        totals: tuple[Array, Array],
        other: Array,
        noise: float,
        scales: tuple[Array, Array] | None = None,
    ) -> None:
        """Pairs are of this side and of the other."""
        self.mean, self.counts, self._scales = prior.mean, counts, scales
        self._totals, self._shares = totals[0], totals[1] / (totals[1].sum() or 1)
        sizes = np.sqrt(np.diag(prior.covariance).clip(np.finfo(float).tiny))  # columns may differ by many orders
        variances, axes = np.linalg.eigh(prior.covariance / sizes / sizes[:, None])
        root = sizes[:, None] * axes * np.sqrt(variances.clip(0))
        loadings = other @ root
        self.unit = max(np.abs(loadings).max(initial=0), noise) or 1.0
        loadings /= self.unit
        energy, rotation = np.linalg.eigh((loadings.T * self._shares) @ loadings)
        self.basis, self.energy = root @ rotation, energy.clip(0)
        self.loadings, self.baseline = loadings @ rotation, other @ prior.mean
        self.noise_variance = max((noise / self.unit) ** 2, _EXACT * self.energy.max(initial=0), _EXACT**2)

    def deviation(self, own: Array, other: Array) -> Array:
        """The posterior standard deviation of each `own` row's entry at `other`."""
        return self.unit * np.sqrt(queried_dots(self.variances, self.exposures, own, other))

    def typical_variance(self) -> Array:
        """The square of `deviation` for every row, averaged over the other factor's rows by their counts."""
        return self.variances @ self.energy * (self.unit * _typical_scales(self._scales)) ** 2

    @cached_property
    def exposures(self) -> Array:
        """How a row's variances add up at each row of the other factor, where it has no entry.

        G has a share of that very entry. Taking it out matters for a table's column that has a direction to itself.
        """
        seen = self._totals > 0
        determined = 1 - self._totals[seen] @ self.variances[seen] / (self._totals.sum() or 1)
        squares = self.loadings**2
        spare = 1 - self._shares * (squares @ (determined / np.where(self.energy > 0, self.energy, np.inf)))
        return squares / spare.clip(_EXACT)[:, None]

    @cached_property
    def variances(self) -> Array:
        """Of each row, along each column of `basis`."""
        # Mean weights are rounded to 5 bits, so that rows fall into few kinds.
        fractions, exponents = np.frexp(np.where(self.counts > 0, self._totals / self.counts.clip(1), 1).clip(_EXACT))
        weights = np.ldexp(np.round(32 * fractions) / 32, exponents)
        kinds = self.counts if self._totals is self.counts else self.counts + 1j * weights
        _, first, which = np.unique(kinds, return_index=True, return_inverse=True)
        information, noise = self.counts[first, None] * self.energy, self.noise_variance / weights[first]
        spread = noise[:, None] + self.energy.sum()
        for _ in range(_NEWTON_STEPS):  # τ² = σ² + Σ energy · unexplained, from above
            unexplained = spread / (information + spread)
            slope = (unexplained * (1 - unexplained)) @ self.energy / spread[:, 0]
            spread = ((noise + unexplained**2 @ self.energy) / (1 - slope).clip(_EXACT))[:, None]
        return (spread / (information + spread))[which]

    def fold_in(self, positions: Array, values: Array) -> Array:
        """The expected factor of a new row with these entries; with none, the prior's mean."""
        loadings = self.loadings.take(positions, 0)
        if self._scales:
            values = values / self._scales[1].take(positions)
        precision = loadings.T @ loadings
        precision.flat[:: len(precision) + 1] += self.noise_variance
        gradient = (values - self.baseline.take(positions)) / self.unit @ loadings
        return self.mean + self.basis @ np.linalg.solve(precision, gradient)


def _typical_scales(scales: tuple[Array, Array] | None) -> Array | float:
    return scales[0] * scales[1].mean() if scales else 1.0


def _sample_prior(factor: Array) -> Prior:
    centred = factor - factor.mean(0)
    return Prior(factor.mean(0), centred.T @ centred / len(factor))
