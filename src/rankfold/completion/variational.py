"""The default solver's variational posterior of one side's factor, and the k × k algebra of a half-sweep.

The estimate is x·y′ for a row x of one factor and a row y of the other, each laid out as

    (1, activity, offset, latent...)        y′ = (offset, 0, 1, latent...)

The first two are fixed. Activity is the standardised log of the row's number of entries: popular items and busy users
differ from the rest, so the Gaussian prior on (offset, latent) has a mean that is linear in it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from rankfold.base.arrays import Array
from rankfold.core.factors import matrix_root
from rankfold.data.entries.backend import HalfSweep, Moments

FIXED, OFFSET, LATENT = 2, 2, 3  # the number of fixed columns; where the offset and the latent columns stand
_BINS = 64
_MOST_ACCELERATION = 4
_RIDGE = 5.0  # on real ratings, anything from 3 to 8 predicts better than the ridge of greatest evidence


def fixed_columns(counts: Array) -> Array:
    seen = counts > 0
    activity = np.log1p(counts)
    spread = activity[seen].std()
    return np.column_stack([seen, seen * (activity - activity[seen].mean()) / (spread if spread > 1e-6 else np.inf)])


def partnered(matrix: Array) -> Array:
    """y′ in place of y, down the first axis."""
    swapped = matrix.copy()
    swapped[0], swapped[1], swapped[OFFSET] = matrix[OFFSET], 0, matrix[0]
    return swapped


def total_histogram(totals: Array) -> tuple[Array, Array]:
    """Typical totals of weight and the rows that have each, so that sums of a smooth function of them are quick."""
    totals = totals[totals > 0].astype(float)
    least = min(totals.min(), 1)
    bins = (np.log(totals / least) * (_BINS / np.log(totals.max() / least + 1))).astype(np.intp)
    rows = np.bincount(bins)
    return np.bincount(bins, totals)[rows > 0] / rows[rows > 0], rows[rows > 0]


def orthogonal_regressors(features: Array, counts: Array) -> tuple[Array, Array]:
    """Every row's features, made orthogonal to the fixed columns and to one another over the rows with entries.

    Also returns their sums of squares there plus the ridge, which times the squared slopes is the scatter that they
    explain. Their relative sizes are kept, and act as a prior on their slopes.
    """
    fixed, seen = fixed_columns(counts), counts > 0
    rest = features - features[seen].mean(0)
    rest -= fixed @ (fixed.T @ rest / seen.sum())
    energies, axes = np.linalg.eigh(rest[seen].T @ rest[seen])
    return rest @ axes, energies.clip(0) + _RIDGE


@dataclass
class PriorRegression:
    """More of the prior's mean: `slopes` @ a row's regressors. Slopes have the prior's covariance over `_RIDGE`."""

    energies: Array
    slopes: Array

    def learn(self, before: Array, crossed: Array, learned: Array, axes: Array) -> Array:
        """From the slopes `before` a step, in its basis. Returns what they take from the scatter of the rows."""
        explained = before.T @ crossed + crossed.T @ before - (before.T * self.energies) @ before
        squares = self.energies[:, None] - _RIDGE
        ascent = crossed - self.energies[:, None] * before
        after = before + ascent / (squares * np.maximum(learned, 1 / _MOST_ACCELERATION) + _RIDGE)
        self.slopes = axes @ after.T
        return explained


@dataclass
class VariationalPosterior:
    basis: Array
    """x = basis @ z, for a row z of the stored factor."""
    moments: Moments
    """Of the stored factor."""
    prior_mean: Array
    """Of (offset, latent), as coefficients of the two fixed columns."""
    prior_covariance: Array
    covariance: Array
    """The posterior covariance of x, averaged over entries."""
    regression: PriorRegression | None = None

    @property
    def width(self) -> int:
        return len(self.basis)

    def stored_slopes(self, basis: Array) -> Array | None:
        """As `HalfSweep.slopes`, for a factor stored in this basis."""
        if self.regression is None:
            return None
        return np.linalg.solve(basis, np.pad(self.regression.slopes, ((FIXED, 0), (0, 0)))).T

    def gram_root(self) -> Array:
        """A root of the mean of x xᵀ over entries."""
        weighted = self.moments.weighted
        return self.basis @ matrix_root(weighted / weighted[0, 0])

    def plan(
        self, other: "VariationalPosterior", noise: float, floor: Array, relaxation: float
    ) -> tuple[HalfSweep, Array]:
        """The next step of this side, and its basis: the one that makes the prior I and the Gram matrix diagonal.

        The prior is first raised to at least diag(`floor`), which leaves unused directions able to grow.
        """
        partner, covariance = partnered(other.basis), partnered(partnered(other.covariance).T)
        gram = partner @ (other.moments.weighted / other.moments.weighted[0, 0]) @ partner.T + covariance
        least = np.sqrt(floor)[:, None]
        root = least * matrix_root(self.prior_covariance / least / least.T, 1.0)
        energy, rotation = np.linalg.eigh(root.T @ gram[FIXED:, FIXED:] @ root)
        basis = np.eye(self.width)
        basis[FIXED:, :FIXED], basis[FIXED:, FIXED:] = self.prior_mean, root @ rotation
        covariance = basis.T @ covariance @ basis
        terms = np.zeros((3, self.width))
        terms[0, FIXED:], terms[1, FIXED:], terms[2, FIXED:] = energy, covariance.diagonal()[FIXED:], 1
        np.maximum(terms, 0, out=terms)
        rebase, slopes = np.linalg.solve(basis, self.basis).T, self.stored_slopes(basis)
        return HalfSweep(rebase, partner.T @ basis, covariance, terms, noise, relaxation, slopes=slopes), basis

    def learn(self, plan: HalfSweep, basis: Array, moments: Moments, histogram: tuple[Array, Array]) -> float:
        """Take in a step's result; return the weighted mean of the expected squared errors, which shows the noise."""
        (totals, rows), energy = histogram, plan.terms[0, FIXED:]
        weight, n_rows, axes = moments.weighted[0, 0], rows.sum(), basis[FIXED:, FIXED:]
        variances = plan.noise / (totals[:, None] * energy + plan.noise)
        typical = (totals * rows) @ variances / weight
        trend = moments.plain[FIXED:, :FIXED] / n_rows
        # EM would add `excess` to the prior, and crawl where the data say little. MacKay's update divides by that.
        learned = 1 - rows @ variances / n_rows
        excess = moments.plain[FIXED:, FIXED:] / n_rows - trend @ trend.T - np.diag(learned)
        if self.regression and plan.slopes is not None and moments.crossed is not None:
            excess -= self.regression.learn(plan.slopes[:, FIXED:], moments.crossed[:, FIXED:], learned, axes) / n_rows
        acceleration = np.maximum(learned, 1 / _MOST_ACCELERATION) ** -0.5
        scatter = np.eye(len(learned)) + acceleration * excess * acceleration[:, None]
        self.basis, self.moments = basis, moments
        self.prior_mean = self.prior_mean + axes @ trend
        self.prior_covariance = axes @ scatter @ axes.T
        self.covariance = (basis[:, FIXED:] * typical) @ basis[:, FIXED:].T
        return float((moments.squares + np.vdot(plan.covariance, moments.weighted)) / weight + typical @ energy)

    def resize(self, axes: Array, width: int, variance: float) -> Array:
        """Keep `axes`ᵀ of the latent columns and add fresh ones up to `width`. Returns the factor's transform."""
        keep = block_diag(np.eye(LATENT), axes.T, np.zeros((width - LATENT - axes.shape[1], 0)))
        free = keep[FIXED:, FIXED:]
        fresh = np.arange(FIXED, width) >= LATENT + axes.shape[1]
        transform = (keep @ self.basis).T
        self.basis, self.covariance = np.eye(width), keep @ self.covariance @ keep.T
        self.prior_mean = free @ self.prior_mean
        if self.regression:
            self.regression.slopes = free @ self.regression.slopes
        self.prior_covariance = free @ self.prior_covariance @ free.T + np.diag(variance * fresh)
        return transform
