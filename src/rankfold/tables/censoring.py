"""Gaps that say something of their own value: cells beyond a stated limit, and gaps under an instrument's floor.

Such a gap multiplies the row's density by ρ + (1 − ρ) P(low < x + s e < high), with e standard normal. A stated limit
has s = ρ = 0. Expectation propagation replaces each of these factors by a Gaussian one, its site.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.kinds import Censored
from rankfold.tables.blocks import Block, Blocks
from rankfold.tables.columns import Scale
from rankfold.tables.gaussian import GaussianModel
from rankfold.tables.predictor import Prediction, RowModel, with_fills

_PASSES, _RELAXATION = 8, 0.7  # of expectation propagation
_MOST_SWEEPS, _SETTLED = 40, 2e-3  # the root-mean-square move of the limited cells, in standard deviations
_BY_CHANCE = 0.005
_NARROWEST = 1e-4  # the least share of its variance that a site leaves a cell


class Floors(NamedTuple):
    """The columns whose gaps lie under a floor, and its terms as `CellLimits` has them."""

    cols: Array
    level: Array
    softness: Array
    background: Array


NO_FLOORS = Floors(np.empty(0, int), *np.empty((3, 0)))


class CellLimits(NamedTuple):
    """For each missing cell in reading order, in standard scores. A cell with no limit has both ends infinite."""

    low: Array
    high: Array
    softness: Array
    background: Array

    @classmethod
    def of(
        cls, missing: Array, exempt: Array | None, censored: Censored | None, floors: Floors, scale: Scale
    ) -> "CellLimits | None":
        """None if no cell has a limit. Cells that are `exempt` are missing for another reason, and get none."""
        if censored is None and not len(floors.cols):
            return None
        cells, p = np.flatnonzero(missing), missing.shape[1]
        by_column = np.repeat([[-np.inf], [np.inf], [0], [0]], p, 1)
        by_column[1:, floors.cols] = floors[1:]
        positive = (scale.least >= 0) & ~scale.logged
        zeros = np.where(positive, -scale.centre / scale.spread, -np.inf)
        by_column[0, floors.cols] = np.where(zeros[floors.cols] < floors.level, zeros[floors.cols], -np.inf)
        limits = cls(*by_column[:, cells % p])
        if censored is not None:
            rows, cols, values, above = censored
            at, ends = cells.searchsorted(rows * p + cols), scale.scores_at(values, cols)
            limits.low[at] = np.where(above, ends, np.where(values > 0, zeros[cols], -np.inf))
            limits.high[at], limits.softness[at], limits.background[at] = np.where(above, np.inf, ends), 0, 0
        if exempt is not None:
            free = exempt.take(cells)
            limits.low[free], limits.high[free] = -np.inf, np.inf
        return limits if limits.limited.any() else None

    @property
    def limited(self) -> Array:
        return np.isfinite(self.low) | np.isfinite(self.high)

    def at(self, cells: Array | slice) -> "CellLimits":
        return CellLimits(*(part[cells] for part in self))

    def settled(self, rows: Array, prediction: Prediction, rate: float) -> "CellLimits":
        """With no background in `rows` whose surprising gaps are too many for a chance of `rate` in each row."""
        if not self.background.any():
            return self
        surprises = np.bincount(rows, 1 - self._terms(*prediction)[0])
        return self._replace(background=self.background * ~together(surprises, rate)[rows])

    def tilted(self, mean: Array, variance: Array) -> Prediction:
        """The moments of a Gaussian times each cell's factor."""
        share, slope, curvature = self._terms(mean, variance)
        shift, change = share * slope * variance, share * (curvature - share * slope**2) * variance**2
        return Prediction(mean + shift, np.maximum(variance + change, _NARROWEST * variance))

    def _terms(self, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        """The chance that the limits caused each gap; and their mass's two derivatives by the mean, over that mass."""
        from scipy.special import log_ndtr  # slow to import, and most tables have no limits

        width = np.sqrt(variance + self.softness**2)
        low, high = (((end - mean) / width).clip(-1e4, 1e4) for end in (self.low, self.high))
        side = np.where(low + high > 0, -1, 1)  # the lower tail is the one that is computed exactly
        low, high = np.minimum(side * low, side * high), np.maximum(side * low, side * high)
        low = np.minimum(low, high - 1e-3)
        log_mass = (top := log_ndtr(high)) + np.log1p(-np.exp(log_ndtr(low) - top))
        at_low, at_high = (np.exp(-(end**2) / 2 - log_mass) / np.sqrt(2 * np.pi) for end in (low, high))
        inside = (1 - self.background) * np.exp(log_mass.clip(-600))
        share = inside / (self.background + inside)
        return share, side * (at_low - at_high) / width, (low * at_low - high * at_high) / width**2


def together(counts: Array, rate: float) -> Array:
    """Which of these counts are more than independent events at this rate would bring."""
    terms = np.cumprod(np.r_[np.exp(-rate), rate / np.arange(1, 1 + counts.max(initial=0))])
    return counts > max(int(np.sum(terms.cumsum() < 1 - _BY_CHANCE)), 1) + 0.5


class _Sites:
    """Of one block, around zero."""

    def __init__(self, block: Block, limits: CellLimits) -> None:
        self._block, self._cells = block, np.flatnonzero(limits.limited)
        self._limits, (self._precision, self._shift) = limits.at(self._cells), np.zeros((2, len(block.cells)))

    def solve(self, model: GaussianModel, scatter: Array | None = None) -> Prediction:
        """The block's missing cells under the present sites, which then take a step. Limited ones are tilted."""
        centre, cells = model.mean[self._block.cols], self._cells
        sites = self._precision, self._shift - self._precision * centre
        offsets, variance = model.solve(self._block, scatter=scatter, sites=sites)
        mean = offsets + centre
        precision = np.maximum(1 / variance[cells] - self._precision[cells], 1e-9)
        cavity = (mean[cells] / variance[cells] - self._shift[cells]) / precision
        mean[cells], variance[cells] = self._limits.tilted(cavity, 1 / precision)
        wanted = np.maximum(1 / variance[cells] - precision, 0)
        self._precision[cells] += _RELAXATION * (wanted - self._precision[cells])
        self._shift[cells] += _RELAXATION * (
            mean[cells] * (wanted + precision) - cavity * precision - self._shift[cells]
        )
        return Prediction(mean, variance)


def censored_within(censored: Censored | None, rows: Array, cols: Array, shape: tuple[int, ...]) -> Censored | None:
    """The cells in these rows and columns of a table of this shape, by their places among them."""
    if censored is None:
        return None
    places = []
    for lines, kept, length in zip(censored[:2], (rows, cols), shape, strict=True):
        place = np.full(length, -1)
        place[kept] = np.arange(len(kept))
        places.append(place[lines])
    inside = (places[0] >= 0) & (places[1] >= 0)
    return Censored(*(part[inside] for part in (*places, *censored[2:]))) if inside.any() else None


def plugged(model: RowModel, scores: Array, limits: CellLimits, floors: Floors) -> tuple[Array, Prediction]:
    """`scores` with the expected value in each limited cell; and the prediction of all its missing cells."""
    if isinstance(model, GaussianModel):
        blocks, sites = _start(model, scores, limits, floors)
        for _ in range(_PASSES):
            parts = [site.solve(model) for site in sites]
        within = Prediction(*map(blocks.join, zip(*parts, strict=True)))
    else:  # a factor model has columns enough for each limit to be taken alone
        within = limits.tilted(*model.predict(scores, None))
    return with_fills(scores, np.where(limits.limited, within.mean, np.nan)), within


def _start(model: GaussianModel, scores: Array, limits: CellLimits, floors: Floors) -> tuple[Blocks, list[_Sites]]:
    limits = limits.settled(np.nonzero(np.isnan(scores))[0], model.predict(scores, None), floors.background.sum())
    blocks = Blocks(scores, None, 0)
    return blocks, [_Sites(block, limits.at(block.span)) for block in blocks.parts]


def censored_fits(
    model: GaussianModel, scores: Array, limits: CellLimits, floors: Floors, damping: float
) -> Iterator[GaussianModel]:
    """Expectation-maximisation from `model`, which took no account of the limits."""
    (blocks, sites), p = _start(model, scores, limits, floors), scores.shape[1]
    filled, gaps, before = scores.copy(), np.isnan(scores), None
    for site in sites:
        site.solve(model)
    for sweep in range(_MOST_SWEEPS):
        scatter = np.zeros((p, p))
        fills = blocks.join([site.solve(model, scatter).mean for site in sites])
        move = 0 * fills if before is None else fills - before
        filled[gaps], before = fills + sweep / (sweep + 4) * move, fills  # momentum, as in `GaussianTrial`
        offsets = filled - (mean := filled.mean(0))
        covariance = (offsets.T @ offsets + scatter + np.triu(scatter, 1).T) / len(filled)
        yield (model := GaussianModel(mean, covariance + damping * np.eye(p), model.count))
        if sweep and np.sqrt(np.mean(move[limits.limited] ** 2)) < _SETTLED:
            return
