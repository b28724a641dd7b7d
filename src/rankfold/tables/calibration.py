"""From a model's variances to intervals that cover as stated, by the errors that it made on hidden cells."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.holdout import LEVELS

_PRIOR_GAPS = 20  # the weight of the table's width in a column's own
_TRUSTED_CELLS = 8  # the weight of the model's own word, which decides in a table too small to hide much
_KNOTS = np.linspace(0, 5, 51)
_SHARES = np.array([2 * NormalDist().cdf(knot) - 1 for knot in _KNOTS])
_NORMAL = np.array(
    [NormalDist().inv_cdf(0.5 + rank / (2 * _TRUSTED_CELLS + 2)) for rank in range(1, _TRUSTED_CELLS + 1)]
)


@dataclass(frozen=True)
class Calibration:
    widths: Array
    """Each column's factor on the model's standard deviation."""
    quantiles: Array
    """The error, in corrected standard deviations, that is as rare as each of `_KNOTS` is for a normal variable."""

    @classmethod
    def of(cls, errors: Array, cols: Array, gaps: Array, n_cols: int) -> "Calibration":
        """`errors` are in the model's standard deviations. Widths go by their mean size, which outliers sway less."""
        sizes, weights = np.abs(errors), np.bincount(gaps)[gaps] ** -0.75
        usual = (sizes.sum() + _NORMAL.sum()) / (len(sizes) + len(_NORMAL))
        totals = np.bincount(cols, weights * sizes, n_cols) + _PRIOR_GAPS * usual
        counts = np.bincount(cols, weights, n_cols) + _PRIOR_GAPS
        # A gap must not widen its own interval.
        others = totals[cols] - np.bincount(gaps, weights * sizes)[gaps]
        others /= counts[cols] - np.bincount(gaps, weights)[gaps]
        sizes = np.sort(np.r_[sizes / others, _NORMAL / _NORMAL.mean()])
        unit = np.sqrt(np.mean(sizes.clip(max=10) ** 2))
        ranks = _SHARES * (len(sizes) + 1)
        quantiles = np.interp(ranks, np.arange(len(sizes) + 1), np.r_[0, sizes / unit])
        beyond = ranks > len(sizes)  # rarer than any error seen: go on as a normal variable would
        quantiles[beyond] *= _KNOTS[beyond] / _KNOTS[~beyond][-1]
        return cls(totals / counts * unit, quantiles)

    def widened(self, n_cols: int) -> "Calibration":
        """For a table of which these columns were a sample."""
        return Calibration(np.full(n_cols, self.widths.mean()), self.quantiles)

    def half_width(self, level: float) -> float:
        """Half the width of an interval, in corrected standard deviations."""
        normal = -NormalDist().inv_cdf((1 - level) / 2)
        return float(np.interp(normal, _KNOTS, self.quantiles)) * max(1, normal / _KNOTS[-1])


def crossed_coverage(errors: Array, cols: Array, gaps: Array, n_cols: int) -> dict[float, float]:
    """By level, the share of cells inside intervals that were calibrated on the other half of the gaps."""
    inside = dict.fromkeys(LEVELS, 0)
    for side in (gaps % 2 == 0, gaps % 2 == 1):
        other = Calibration.of(errors[~side], cols[~side], gaps[~side], n_cols)
        sizes = np.abs(errors[side]) / other.widths[cols[side]]
        for level in inside:
            inside[level] += int(np.count_nonzero(sizes <= other.half_width(level)))
    return {level: count / len(errors) if len(errors) else np.nan for level, count in inside.items()}
