"""Whether a column's own distribution explains an outlier.

A skewed column's noise grows with its level, so its residuals are measured on a scale that is logarithmic on the long
side. A column that others hardly predict keeps the tail that Student's t extends from its nearer residuals,
but on each side only as far as its own values go on without a gap.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from rankfold.base.arrays import Array
from rankfold.robust.line_model import MEDIAN_SIZE
from rankfold.robust.marginals import Marginals, Values, observed_columns

_SKEW_ERROR = 4.4  # over √n: two standard errors of the logarithm of the ratio of a normal sample's half-ranges
_NORMAL_RATIO = 1.6  # of a normal's 98% quantile to its 90% quantile
_GAPS, _USUAL_INDEX = 30, 0.6  # that measure a tail's scale; and the index assumed where few values show it
_LEAST_GAP, _MOST_ERRORS = 0.25, 0.03  # of the distance within a gap; and the share of a column beyond one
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


def reaches(values: Values, marginals: Marginals, chosen: Array) -> Array:
    """As two rows: how far below and above their centres the chosen columns reach. The others have no end."""
    found, centres = np.full((2, len(chosen)), np.inf), marginals.centre
    for at, _, column in observed_columns(values, chosen):
        most_errors = int(min(_MOST_ERRORS * len(column), marginals.n_values[at] / 4))
        slack = marginals.step[at] + marginals.resolution[at]
        found[:, at] = [_reach(sign * (column - centres[at]), slack, most_errors) for sign in (-1, 1)]
    return found


def _reach(distances: Array, slack: float, most_errors: int) -> float:
    """How far one side of a column goes on without a gap, given its values' distances from the centre.

    In a generalised Pareto tail of index ξ, the gap after the k-th farthest value is exponential, with a mean
    proportional to k^−(1 + ξ). Each gap is judged by those within it. Equal values count once, since real ones heap.
    """
    ordered = np.r_[-np.sort(-distances[distances > 0]), 0][: most_errors + 10 * _GAPS + 1]
    if len(ordered) > most_errors + 1:  # on a side with values of its own, three alike are some of them
        most_errors = np.flatnonzero(ordered[:-2] == ordered[2:]).min(initial=most_errors)
    ranks, gaps = np.arange(1, len(ordered)), -np.diff(ordered)
    beyond = np.arange(min(most_errors, len(gaps)) + 1)
    ends = (beyond + np.array([[0], [_GAPS], [10 * _GAPS]])).clip(max=len(gaps))  # of a near window and an inner one
    widths = np.diff(ends, axis=0)
    scales, log_ranks = (
        np.diff(np.r_[0, np.cumsum(terms)][ends], axis=0) / widths.clip(1) for terms in (ranks * gaps, np.log(ranks))
    )
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(np.log(scales[0] / scales[1]) / (log_ranks[1] - log_ranks[0])).clip(0, 1)
    index = (widths[1] * (growth + 0.1) + _GAPS * _USUAL_INDEX) / (widths[1] + _GAPS)
    k = np.r_[0, np.cumsum(gaps > 0)][beyond].clip(1)  # the farthest allows for one more, in a later row
    scale = scales.max(0) * np.exp(index * (log_ranks[0] - np.log(k)).clip(0))
    widest = np.maximum(scale * np.expm1(index * np.log(k**3 / _FALSE_CELLS) / k) / index, _LEAST_GAP * ordered[beyond])
    allowed = ordered[beyond] + widest + slack
    return float(allowed[np.flatnonzero(ordered[beyond[:-1]] > allowed[1:]).max(initial=-1) + 1])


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
