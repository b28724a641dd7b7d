"""Whether a column's own distribution explains an outlier.

A skewed column's noise grows with its level, so its residuals are measured on a scale that is logarithmic on the long
side. A column that others hardly predict keeps the tail that Student's t extends from its nearer residuals.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from rankfold.base.arrays import Array
from rankfold.robust.line_model import MEDIAN_SIZE
from rankfold.robust.marginals import Marginals

_SKEW_ERROR = 4.4  # over √n: two standard errors of the logarithm of the ratio of a normal sample's half-ranges
_NORMAL_RATIO = 1.6  # of a normal's 98% quantile to its 90% quantile
_FREEDOMS = np.geomspace(64, 1, 25)
_FALSE_SHARE, _FALSE_CELLS = 0.25, 0.02  # of a column's replaced cells, and how many in any case, that may be its tail


class LogScale(NamedTuple):
    """For each column: log(1 + bend × distance) / bend from the median on the side of `bend`, and else linear."""

    median: Array
    bend: Array

    @classmethod
    def of(cls, marginals: Marginals) -> "LogScale":
        """Under which the deciles are symmetric; but bent less if the tail beyond them would end up short."""
        halves = marginals.distances
        with np.errstate(all="ignore"):
            skew, error = np.log(halves[3] / halves[1]).clip(-5, 5), _SKEW_ERROR / np.sqrt(marginals.n_values)
            inner, outer = np.where(skew > 0, halves[3:], halves[1::-1])
            bends = np.geomspace(0.03, 1, 11)[:, None] * np.expm1((np.abs(skew) - error).clip(0)) / inner
            is_long = np.log1p(bends * outer * np.exp(error)) > _NORMAL_RATIO * np.log1p(bends * inner)
        return cls(
            np.nan_to_num(marginals.quantiles[2]), np.where(is_long, bends, 0).max(0) * np.where(skew > 0, 1, -1)
        )

    def residuals(self, values: Array, fitted: Array, cols: Array | int) -> Array:
        median, bend = self.median[cols], self.bend[cols]

        def scaled(distance: Array) -> Array:
            out = (bend * distance).clip(0)
            return distance * np.divide(np.log1p(out), out, where=out > 0, out=np.ones_like(out))

        return scaled(values - median) - scaled(fitted - median)

    def far_noise(self, values: Array, fitted: Array, at: int) -> float:
        """A column's noise on this scale, in the quarter of its rows whose fit lies farthest out on the long side."""
        far = np.argsort(-self.bend[at] * fitted)[: 1 + len(values) // 4]
        # Not the median: a robust fit matches the nearer half of a short row's cells too closely.
        return float(np.quantile(np.abs(self.residuals(values[far], fitted[far], at)), 0.85) / ndtri(0.925))


def has_long_tail(marginals: Marginals) -> Array:
    """Whether a column's outer quantiles show one, which a few errors cannot feign."""
    distances = marginals.distances
    return np.logical_or(*distances[[0, 4]] > 1.1 * _NORMAL_RATIO * distances[[1, 3]])


def tail_limit(sizes: Array, n_cells: int) -> float:
    """The residual up to which a column's tail reaches, given those beyond 3. All are in deviations of its noise."""
    scales = stdtrit(_FREEDOMS, 0.75) / MEDIAN_SIZE  # what a median takes each t's deviation to be

    def shell(beyond: Array) -> Array:
        """The cells from 3 to 6, less half of those from 6 to 12. Evenly spread errors cancel."""
        return beyond[0] - 1.5 * beyond[1] + 0.5 * beyond[2]

    edges = np.array([[3.0], [6.0], [12.0]])
    seen, expected = shell((sizes > edges).sum(1)), shell(2 * n_cells * stdtr(_FREEDOMS, -edges * scales))
    if seen <= expected[0] + 2 * np.sqrt(expected[0]):
        return 0.0
    at = int(np.argmax(expected >= min(seen + np.sqrt(seen), expected.max())))
    # The k farthest are errors if the tail would put far fewer out there: Benjamini and Hochberg's rule.
    allowed = np.r_[_FALSE_CELLS, _FALSE_SHARE * np.arange(len(sizes))].clip(_FALSE_CELLS)
    limits = -stdtrit(_FREEDOMS[at], allowed / n_cells / 2) / scales[at]
    return float(limits[np.r_[True, -np.sort(-sizes) > limits[1:]]].min())
