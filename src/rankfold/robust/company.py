"""Whether an outlier stands alone. Errors strike at random, so company beyond chance marks a real event.

Each test compares a count with what independent errors at the table's own rate would give. A *side* is a column with
a sign: 2 × column, plus 1 for values above the fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import bdtrc, pdtrc

from rankfold.base.arrays import Array
from rankfold.kernels.threads import slices

_CHANCE = 0.01  # of a false alarm anywhere in a table
_LEAST_RATE = 0.01  # of errors, against which a row is judged
_ALIKE = 3.0  # the ratio within which two residuals are of a size
_RUNS = 2, 3, 4, 6
_GROUP_SHARE = 0.015  # of the rows
_RELATED, _PARTNERS = 0.8, 2  # the correlation of a column with those that can confirm it, and how many are asked
_MOST_PAIRS = 1 << 24


class Deviants(NamedTuple):
    """The cells beyond half of their limit, in row order."""

    shape: tuple[int, int]
    rows: Array
    cols: Array
    residuals: Array
    """In the column's unit."""
    is_outlier: Array
    is_outward: Array
    """Whether the value itself lies out that way. If not, it may be only the fit that another cell has dragged."""

    @property
    def sides(self) -> Array:
        return 2 * self.cols + (self.residuals > 0)

    @property
    def log_sizes(self) -> Array:
        return np.log(np.abs(self.residuals))

    def without(self, explained: Array) -> "Deviants":
        """In which these cells are no outliers."""
        return self._replace(is_outlier=self.is_outlier & ~explained)

    def crowded_sides(self, least_share: float) -> Array:
        """Those with far more outliers than a typical column has."""
        counts = np.bincount(self.sides, self.is_outlier, 2 * self.shape[1])
        usual = np.quantile(counts.reshape(-1, 2).sum(1), 0.5, method="lower")
        return (counts >= least_share * self.shape[0]) & _beyond_chance(counts, usual + 0.5, _CHANCE / len(counts))

    def by_side(self, chosen: Array, values: Array | float = 1.0) -> scipy.sparse.csr_array:
        places, values = (self.rows[chosen], self.sides[chosen]), np.broadcast_to(values, len(chosen))[chosen]
        return scipy.sparse.csr_array((values, places), (self.shape[0], 2 * self.shape[1]))

    def at(self, rows: Array, cols: Array) -> Array:
        """The residuals of these cells, or 0."""
        keys, wanted = self.rows * self.shape[1] + self.cols, rows * self.shape[1] + cols
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        return np.where(keys[places] == wanted, self.residuals[places], 0)


@dataclass(frozen=True)
class Groups:
    """How rows deviate alike. It is learned with the fit, so that a few later rows are recognised too."""

    pairs: scipy.sparse.csr_array
    """The sides that deviate together."""
    log_ratios: scipy.sparse.csr_array
    """For each such pair, the mean for the first one's residual over the second's."""
    sizes: Array
    """For each side, the residual that many rows share there alone, or NaN."""

    @classmethod
    def of(cls, cells: Deviants) -> "Groups":
        counts = np.bincount(cells.rows)
        stride = 1 + int(counts @ counts) // _MOST_PAIRS
        counted, logs = ~in_odd_rows(cells) & (cells.rows % stride == 0), cells.log_sizes
        first, second = counted & cells.is_outlier, counted & cells.is_outward
        outliers, outward = cells.by_side(first), cells.by_side(second)
        together = (outliers.T @ outward).tocoo()
        own, other = together.coords
        expected = outliers.sum(0)[own] * outward.sum(0)[other] * stride / cells.shape[0]
        chance = _CHANCE / together.shape[0] ** 2
        kept = (own != other) & (together.data > 2) & _beyond_chance(together.data, expected, chance)
        if kept.any():
            kept &= 2 * together.data > (outliers.T @ cells.by_side(counted)).tocsr()[own, other]
        pairs = scipy.sparse.csr_array((1 / together.data[kept], (own[kept], other[kept])), together.shape)
        sums = cells.by_side(first, logs).T @ outward - outliers.T @ cells.by_side(second, logs)
        return cls(pairs.sign(), pairs * sums, _sizes(cells))

    def members(self, cells: Deviants) -> Array:
        """The cells that have company in their row, and are not far larger than it leads one to expect."""
        everywhere = np.full(len(cells.rows), True)
        marks, logs = cells.by_side(everywhere), cells.by_side(everywhere, cells.log_sizes)
        n_others = (marks @ self.pairs.T)[cells.rows, cells.sides]
        foretold = (logs @ self.pairs.T + marks @ self.log_ratios.T)[cells.rows, cells.sides]
        in_company = foretold > n_others * (cells.log_sizes - np.log(_ALIKE))
        return in_company | _alike(cells.residuals, self.sizes[cells.sides])


def in_odd_rows(cells: Deviants) -> Array:
    """The cells of rows that have more outliers than chance allows."""
    (n_rows, n_columns), counts = cells.shape, np.bincount(cells.rows, cells.is_outlier, cells.shape[0]).astype(int)
    is_odd = counts > 2
    # A row is not judged by its own rate, or one on its own could never be odd.
    rates = np.maximum((counts.sum() - counts[is_odd]) / (n_rows * n_columns), _LEAST_RATE)
    is_odd[is_odd] = bdtrc(counts[is_odd] - 1, n_columns, rates) < _CHANCE / max(n_rows, 1 / _CHANCE)
    sizes = np.abs(cells.residuals).clip(max=1e100)
    dwarfs_the_rest = sizes**2 > 0.9 * np.bincount(cells.rows, sizes**2)[cells.rows]
    return is_odd[cells.rows] & ~dwarfs_the_rest


def in_episodes(cells: Deviants) -> Array:
    """The cells in runs of successive rows, on sides that have more such runs than chance allows."""
    order, n_sides = np.argsort(cells.sides, kind="stable"), 2 * cells.shape[1]
    rows, sides, residuals, is_outlier = (
        part[order] for part in (cells.rows, cells.sides, cells.residuals, cells.is_outlier)
    )
    goes_on = (np.diff(rows) == 1) & (np.diff(sides) == 0) & _alike(residuals[1:], residuals[:-1])
    runs = np.r_[0, np.cumsum(~goes_on)]
    lengths, n_outliers = np.bincount(runs)[runs], np.bincount(sides, is_outlier, n_sides)
    found = np.zeros(len(rows), bool)
    for length in _RUNS:
        seen = np.bincount(sides, is_outlier & (lengths >= length), n_sides) / length
        expected = n_outliers * (n_outliers / cells.shape[0]) ** (length - 1)
        found |= (lengths >= length) & _beyond_chance(seen.round(), expected, _CHANCE / len(_RUNS))[sides]
    return found[np.argsort(order)]


def confirmed(cells: Deviants, partners: tuple[Array, Array]) -> Array:
    """The cells that one of the columns most like theirs follows, if those columns seldom have an outlier."""
    (columns, signs), counts = partners, np.bincount(cells.cols, cells.is_outlier, cells.shape[1])
    is_telling = (counts[columns] * (signs != 0)).sum(0) <= max(_CHANCE * cells.shape[0], _PARTNERS) * 0.8
    outward = cells._replace(residuals=cells.residuals * cells.is_outward)
    theirs = outward.at(cells.rows, columns[:, cells.cols]) * signs[:, cells.cols]
    return is_telling[cells.cols] & _alike(cells.residuals, theirs, 2.0).any(0)


def nearest_columns(loadings: Array, noise: Array) -> tuple[Array, Array]:
    """Each column's partners, as rows; and the signs of their correlations, or 0 for a weak one.

    The `loadings` are on factors that are uncorrelated and of variance 1.
    """
    scaled, found = loadings / np.hypot(np.linalg.norm(loadings, axis=1), noise)[:, None], []
    for block in slices(len(scaled), max(_MOST_PAIRS // 16 // len(scaled), 1)):
        correlations = scaled @ scaled[block].T
        np.fill_diagonal(correlations[block], 0)
        best = np.argpartition(-np.abs(correlations), _PARTNERS - 1, axis=0)[:_PARTNERS]
        found.append((best, np.take_along_axis(correlations, best, 0)))
    columns, correlations = map(np.hstack, zip(*found, strict=True))
    return columns, np.sign(correlations) * (np.abs(correlations) > _RELATED)


def _sizes(cells: Deviants) -> Array:
    sides, residuals = cells.sides[cells.is_outlier], cells.residuals[cells.is_outlier]
    sizes = np.full(2 * cells.shape[1], np.nan)
    for side in np.flatnonzero(cells.crowded_sides(_GROUP_SHARE)):
        low, middle, high = np.quantile(residuals[sides == side], [0.25, 0.5, 0.75])
        sizes[side] = middle if high - low < abs(middle) / 2 else np.nan
    return sizes


def _alike(these: Array, those: Array, ratio: float = _ALIKE) -> Array:
    return (np.sign(these) == np.sign(those)) & (abs(these) < ratio * abs(those)) & (abs(those) < ratio * abs(these))


def _beyond_chance(seen: Array, expected: Array | float, chance: float) -> Array:
    """And at least thrice as many, so that most of the cells which are kept for it deserve to be."""
    return (seen >= 3 * expected) & (pdtrc(seen - 1, expected) < chance)
