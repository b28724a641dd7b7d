"""Finding columns whose gaps lie under an instrument's floor, as in proteomics.

A suspect's value x is taken to be Gaussian around the other columns' prediction m, and to be missing with the chance
ρ + (1 − ρ) Φ(index). It has a floor if an index that is steep in x itself is likelier than one in the columns that are
no suspects, and if no single column foretells its gaps better than m does.
"""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.censoring import NO_FLOORS, Floors, together
from rankfold.tables.predictor import RowModel, with_fills

_LOW, _SURE = -0.25, 3  # how far below its mean a suspect's fills lie, in standard deviations and in standard errors
_HIGH, _MOST_FALLEN = -0.75, 0.15  # a fill that no floor would explain, and a share of the rows
_LEAST_VALUES, _LEAST_SEEN = 20, 0.2  # the number and share of its values that can show a column's lower edge
_EVIDENCE = 10  # a log likelihood ratio
_MOST_BACKGROUND = 0.5  # the share of a column's gaps that its floor may leave unexplained
_MOST_ROWS, _MOST_TURNS, _MOST_PATTERNS, _STEPS = 2000, 12, 64, 20
_DRIVERS = 8  # the columns from which a rival's index is made
# The parameters: x's intercept, slope and log deviation; the index's terms in 1, x and two regressors; logit ρ.
_OWN_VALUE, _REGRESSORS = np.array([1, 1, 1, 1, 1, 0, 0, 1]), np.array([1, 1, 1, 1, 0, 1, 1, 1])
_START, _PRIOR_PRECISION = np.array([0, 1, 0, -1, 0, 0, 0, -4]), np.array([0, 1, 1, 0.005, 0.01, 0.01, 0.01, 0.25])


def find_floors(scores: Array, gaps: Array, fills: Array, model: RowModel, allowed: Array) -> Floors:
    """`gaps` marks the missing cells that have no stated limit, and `fills` are `model`'s for those."""
    n, p = gaps.shape
    places, cols = np.divmod(np.flatnonzero(gaps), p)
    counts, low = np.bincount(cols, minlength=p), np.bincount(cols, fills < _HIGH, p)
    allowed = allowed & (n - counts >= max(_LEAST_VALUES, _LEAST_SEEN * n))
    if not (allowed & (low > np.maximum(_SURE, np.sqrt(counts) - _LOW * counts))).any():
        return NO_FLOORS
    if 0 < (fallen := _fallen_rows(gaps, places[fills > _HIGH], cols[fills > _HIGH])).mean() < _MOST_FALLEN:
        cols, fills, scores, gaps = cols[~fallen[places]], fills[~fallen[places]], scores[~fallen], gaps[~fallen]
    counts, sums, squares = (np.bincount(cols, part, p) for part in (None, fills, fills**2))
    run_length = counts / np.maximum((gaps[1:] > gaps[:-1]).sum(0), 1)  # the cells of one outage count once
    suspects = np.flatnonzero(allowed & (sums < _LOW * counts) & (sums < -_SURE * np.sqrt(squares * run_length)))
    return _tested(scores, gaps, model, suspects) if len(suspects) else NO_FLOORS


def _fallen_rows(gaps: Array, places: Array, cols: Array) -> Array:
    """Rows that lose several high values at once, which says nothing of chance gaps, and all that lose those columns.

    `places` and `cols` are those of the gaps whose fills are high.
    """
    high = np.zeros_like(gaps)
    high[places, cols] = True
    patterns, counts = np.unique(high[together(high.sum(1), len(places) / len(gaps))], axis=0, return_counts=True)
    patterns = patterns[np.argsort(-counts)[:_MOST_PATTERNS]].astype(np.float32)
    return np.asarray((~gaps @ patterns.T == 0).any(1))


def _tested(scores: Array, gaps: Array, model: RowModel, suspects: Array) -> Floors:
    rows = slice(None, None, 1 + len(scores) // _MOST_ROWS)
    scores, gaps = np.ascontiguousarray(scores[rows]), gaps[rows].T[suspects]
    filled = with_fills(scores, model.predict(scores, None).mean).T
    filled -= filled.mean(1, keepdims=True)
    links = np.abs(gaps @ filled.T) / (filled.std(1) + 1e-9)
    links[np.arange(len(suspects)), suspects] = 0
    (mean, variance), nothing = _from_the_others(scores, suspects, model), np.zeros(gaps.shape)
    data = _Selection(scores.T[suspects], gaps, mean, variance, nothing, nothing)
    found, own = data.fit(_OWN_VALUE)
    slope, background = -found[:, 4].clip(max=-1e-9), 1 / (1 + np.exp(-found[:, 7]))
    steep = np.flatnonzero((slope > 1) & (background < _MOST_BACKGROUND * gaps.mean(1)))
    if not len(steep):
        return NO_FLOORS

    def likelihood(first: Array, second: Array = nothing) -> Array:
        return _Selection(*(part[steep] for part in data._replace(first=first, second=second))).fit(_REGRESSORS)[1]

    lead = likelihood(mean) - likelihood(filled[best := links.argmax(1)])
    lead += _EVIDENCE * np.isin(best[steep], suspects)  # a column with the same floor may foretell them as well
    filled[suspects] = links[:, suspects] = 0
    drivers = filled[np.argsort(-links, 1)[:, :_DRIVERS]]
    gram = drivers @ drivers.mT + np.eye(drivers.shape[1])
    index = (np.linalg.solve(gram, drivers @ gaps[..., None]).mT @ drivers)[:, 0]
    evidence = own[steep] - likelihood(drivers[:, 0], -index / (index.std(1, keepdims=True) + 1e-9))
    passed = (evidence > _EVIDENCE) & (lead > 0)
    # One instrument gives all its columns a floor, so most of them may settle what the rest leave open.
    kept = steep[passed | ((evidence > -_EVIDENCE) & (2 * passed.sum() > len(suspects)))]
    return Floors(suspects[kept], found[kept, 3] / slope[kept], 1 / slope[kept], background[kept])


def _from_the_others(scores: Array, cols: Array, model: RowModel) -> tuple[Array, Array]:
    """The mean and variance of every cell of `cols` (columns × rows), predicted without it. They take turns."""
    means, variances = np.empty((2, *scores.shape))
    for turn in range(min(len(cols), _MOST_TURNS)):
        blind, some = scores.copy(), cols[turn::_MOST_TURNS]
        blind[:, some] = np.nan
        for table, part in zip((means, variances), model.predict(blind, None), strict=True):
            table[:, some] = with_fills(blind, part)[:, some]
    return means.T[cols], variances.T[cols]


class _Selection(NamedTuple):
    """Each is suspects × rows. A cell that is neither a value nor a gap is left out."""

    values: Array
    gaps: Array
    mean: Array
    variance: Array
    first: Array
    second: Array
    """The regressors."""

    def fit(self, free: Array) -> tuple[Array, Array]:
        """The parameters and log likelihoods, by Berndt, Hall, Hall and Hausman's steps, halved where they fail."""
        best, lengths = np.tile(_START, (len(self.values), 1)) - free * np.array([0, 0, 0, 0, 1, 1, 0, 0.0]), 1.0
        height, step = self._step(best, free)
        for _ in range(_STEPS):
            trial = best + np.c_[lengths] * step / np.abs(step).max(1, keepdims=True).clip(2) * 2
            reached, onward = self._step(trial, free)
            better, gain = reached > height, np.abs(reached - height).max()
            best[better], height[better], step[better] = trial[better], reached[better], onward[better]
            lengths = np.where(better, np.minimum(2 * lengths, 1), lengths / 4)  # type: ignore[assignment]
            if gain < 0.1:
                break
        return best, height

    def _step(self, parameters: Array, free: Array) -> tuple[Array, Array]:
        from scipy.special import expit, log_ndtr  # slow to import, and most tables have no suspect

        intercept, slope, log_spread, base, own, by_first, by_second, odds = parameters.T[..., None]
        seen, rho = ~np.isnan(self.values), expit(odds)
        centre, variance = intercept + slope * self.mean, np.exp(2 * log_spread) * self.variance
        x = np.where(seen, self.values, centre)
        width = np.sqrt(1 + self.gaps * own**2 * variance)
        index = (base + own * x + by_first * self.first + by_second * self.second) / width
        log_mass = log_ndtr(np.where(seen, -index, index))
        chance = rho + (1 - rho) * np.exp(log_mass)  # of a gap
        squares = (x - centre) ** 2 / variance
        logs = np.where(seen, log_mass + np.log1p(-rho) - log_spread - squares / 2, self.gaps * np.log(chance))
        log_density = -(index**2 + np.log(2 * np.pi)) / 2
        rate = np.where(seen, -np.exp(log_density - log_mass), self.gaps * (1 - rho) * np.exp(log_density) / chance)
        rate /= width
        by_centre = np.where(seen, (x - centre) / variance, rate * own)
        by_width = self.gaps * -rate * index * own * variance / width
        by_odds = np.where(seen, -rho, self.gaps * (rho * (1 - chance) / chance))
        by_spread = np.where(seen, squares - 1, by_width * own)
        terms = by_centre, by_centre * self.mean, by_spread, rate, rate * x + by_width, rate * self.first
        scores, offsets = np.stack([*terms, rate * self.second, by_odds], 1) * free[:, None], parameters - _START
        gradient = scores.sum(2) - _PRIOR_PRECISION * offsets * free
        step = np.linalg.solve(scores @ scores.mT + np.diag(_PRIOR_PRECISION + 1e-6), gradient[..., None])[..., 0]
        return logs.sum(1) - offsets**2 @ _PRIOR_PRECISION / 2, step
