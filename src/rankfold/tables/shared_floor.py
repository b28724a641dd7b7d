"""Finding one floor under all the columns of a wide table, whose few rows could not show it in any column alone.

It shows across the columns: the lower a protein's level, the more samples lack it. Each column is taken to be Gaussian,
and a value x to be missing with the chance ρ + (1 − ρ) Φ((level − x) / softness), which all columns have in common.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.censoring import CellLimits, Floors, together
from rankfold.tables.columns import Scale
from rankfold.tables.predictor import Prediction

_LEAST_PATTERNS, _SURE = 8, 4  # of gaps; and the standard errors by which columns with more gaps must lie lower
_WIDE_RANGE = 100  # the ratio of positive values from which they are compared by their logarithms
_PRIOR_ROWS = 3  # the weight of the usual variance in a column's own
_ROUNDS, _SWEEPS, _MOST_CELLS = 3, 10, 30_000


def find_shared_floor(
    values: Array, gaps: Array, scale: Scale, allowed: Array, seed: int
) -> tuple[Floors, Array] | None:
    """The floor; and the standard scores with a draw in each gap under it, from which a model can learn the spread."""
    if allowed.sum() < len(values) or not len(cols := np.flatnonzero(allowed & (gaps == np.isnan(values)).all(0))):
        return None
    logged = 0 < _WIDE_RANGE * scale.least[cols].min() < scale.most[cols].max()
    table = np.log(values[:, cols]) if logged else values[:, cols]
    if not _gaps_follow_level(table):
        return None
    origin, unit = np.nanmin(table), np.nanmax(table) - np.nanmin(table)
    limits, (fills, doubts), is_under = _fitted((table - origin) / unit)
    draws = fills + np.sqrt(doubts) * np.random.default_rng(seed).standard_normal(table.shape)
    found = origin + unit * np.vstack([limits.high, limits.high + limits.softness / 100, draws])[:, is_under]
    found = scale.of_columns(cols := cols[is_under]).scores(np.exp(found) if logged else found)
    scores = scale.scores(values)
    scores[:, cols] = np.where(gaps[:, cols], found[2:], scores[:, cols])
    return Floors(cols, found[0], 100 * (found[1] - found[0]), limits.background[is_under]), scores


def _gaps_follow_level(table: Array) -> bool:
    """Gaps in a few patterns, or that the rows foretell better than the columns' levels do, have another cause."""
    gaps = np.isnan(table)
    shares = gaps.mean(0)
    ranks = np.nanmean(table / np.nanmax(np.abs(table)), 0).argsort().argsort()
    patterns = len(np.unique(np.sqrt(np.arange(len(gaps)) + np.pi) @ gaps))
    if patterns < _LEAST_PATTERNS or not np.ptp(shares):
        return False
    correlation, tenths = np.corrcoef(ranks, shares)[0, 1], 10 * ranks // len(ranks)
    at_levels = np.bincount(tenths, shares)[tenths] / np.bincount(tenths)[tenths]
    in_rows = gaps @ shares / shares.sum()  # among the columns that have most of the gaps
    by_level, by_row = (part.var() / part.mean() / (1 - part.mean()) for part in (at_levels, in_rows))
    return bool(correlation * np.sqrt(len(shares)) < -_SURE and by_level > by_row)


def _fitted(table: Array) -> tuple[CellLimits, Prediction, Array]:
    """By turns, the floor given the columns' moments, and those given the floor, by expectation-maximisation.

    Returns each column's limit, the moments of its gaps, and whether the floor accounts for a fair share of those.
    """
    from scipy.optimize import minimize  # slow to import, and most tables have no floor
    from scipy.special import expit, log_ndtr, ndtr

    (n, p), lost = table.shape, np.isnan(table).sum(0)
    seen_mean, seen_variance = np.nanmean(table, 0), np.nanvar(table, 0)
    usual = np.median((seen_variance * (n - lost) / (n - lost - 1))[seen_mean <= np.median(seen_mean)])
    some = slice(None, None, 1 + table.size // _MOST_CELLS)
    seen = table[:, some][~np.isnan(table[:, some])]

    def mass(level: float, softness: float) -> Array:
        return np.asarray(ndtr((level - mean) / np.sqrt(variance + softness**2)))

    def cost(terms: Array) -> float:
        level, softness, chance = terms[0], np.exp(terms[1]), expit(terms[2])
        of_values = log_ndtr((seen - level) / softness).sum() + len(seen) * np.log1p(-chance)
        return float(-of_values - lost[some] @ np.log(chance + (1 - chance) * mass(level, softness)[some])) / len(seen)

    mean, variance = seen_mean, (n * seen_variance + _PRIOR_ROWS * usual) / (n + _PRIOR_ROWS)
    terms = np.array([np.quantile(mean, lost.mean() / n), np.log(usual) / 2, -4])
    for _ in range(_ROUNDS):
        terms = minimize(cost, terms, bounds=[(0, 1), (np.log(usual) / 2 - 3, 0), (-9, 0)]).x
        level, softness, chance = terms[0], np.exp(terms[1]), expit(terms[2])
        # A column that loses more high values than chance would has fallen through the floor in those rows.
        fallen = together(lost * chance / (chance + mass(level, softness)), 2 * n * chance)
        limits = CellLimits(np.full(p, -np.inf), np.full(p, level), np.full(p, softness), chance * ~fallen)
        for _ in range(_SWEEPS):
            fills, doubts = limits.tilted(mean, variance)
            mean = seen_mean + lost / n * (fills - seen_mean)
            squares = (n - lost) * (seen_variance + (seen_mean - mean) ** 2) + lost * (doubts + (fills - mean) ** 2)
            variance = (squares + _PRIOR_ROWS * usual) / (n + _PRIOR_ROWS)
    return limits, Prediction(fills, doubts), (lost > 0) & (mass(level, softness) > limits.background / 4)
