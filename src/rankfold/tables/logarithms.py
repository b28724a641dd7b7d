"""Whether a table's skewed columns are modelled on a log scale: they are if that makes the columns more nearly linear.

A few cells of a long tail would decide any error on hidden cells, and so the seed would. Here nothing is random: every
observed cell is predicted from the rest of its row, by a quick Gaussian fit on either scale.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.columns import Scale
from rankfold.tables.gaussian import GaussianModel
from rankfold.tables.predictor import with_fills
from rankfold.tables.rare import stopped_columns

_MOST_ROWS, _MOST_COLUMNS, _ROWS_PER_COLUMN = 2000, 32, 4
_SWEEPS = 4


def better_scale(plain: Scale, values: Array, allowed: Array, witnesses: Array) -> Scale:
    """`allowed` marks the columns that may take a logarithm, and `witnesses` all those that are judged."""
    logged = plain.with_logs(values, allowed)
    if logged and 2 * logged.logged.sum() < len(allowed):  # among plain columns, an extrapolated logarithm runs away
        stopped = stopped_columns(~np.isnan(values))
        logged = Scale(**{name: np.where(stopped, vars(plain)[name], part) for name, part in vars(logged).items()})
    if not logged or not logged.logged.any():
        return plain
    sides = [np.flatnonzero(witnesses & side) for side in (logged.logged, ~logged.logged)]
    shares = [max(_MOST_COLUMNS // 2, _MOST_COLUMNS - len(other)) for other in sides[::-1]]
    cols = np.concatenate([_evenly(side, share) for side, share in zip(sides, shares, strict=True)])
    rows = _evenly(np.flatnonzero(~np.isnan(values[:, sides[0]]).all(1) | (len(values) <= _MOST_ROWS)), _MOST_ROWS)
    count, gain = -(-len(cols) // max(len(rows) // _ROWS_PER_COLUMN, 2)), 0.0
    for group in (cols[first::count] for first in range(count)):  # each has rows enough for its covariance
        part, both = values[np.ix_(rows, group)], [plain.of_columns(group), logged.of_columns(group)]
        gain += np.sum(_losses(part, both[0], both) - _losses(part, both[1], both))
    return logged if gain > 0 else plain


def _evenly(items: Array, most: int) -> Array:
    return items if len(items) <= most else items[np.arange(most) * len(items) // most]


def _losses(values: Array, scale: Scale, both: list[Scale]) -> Array:
    """For each column, the logarithm of its unexplained share times its mean absolute errors on `both` scales."""
    scores, (n, p) = scale.scores(values), values.shape
    seen, filled, variances = ~np.isnan(scores), np.nan_to_num(scores), np.isnan(scores).mean(0)
    for _ in range(_SWEEPS):
        covariance = np.cov(filled.T, bias=True) + np.diag(variances + 1e-3 + 0.03 * p / n)
        prediction = (model := GaussianModel(filled.mean(0), covariance, n)).predict(scores, None)
        filled, variances = with_fills(scores, prediction.mean), with_fills(0 * scores, prediction.variance).mean(0) / 4
    residuals, cols = model.residuals(filled) * seen, np.tile(np.arange(p), n)
    squares = (residuals**2).sum(0) / seen.sum(0).clip(1)
    guesses = scale.values((filled - residuals).ravel(), cols, squares[cols]).reshape(n, p)
    unexplained = np.abs(residuals).sum(0) / (np.abs(scores).sum(0, where=seen) + 1e-300)
    errors = [np.abs(on.scores(guesses) - on.scores(values)).sum(0, where=seen) for on in both]
    return np.log(np.array([unexplained, *errors]) + 1e-300).sum(0)
