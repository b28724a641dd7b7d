"""Robust PCA of a table of measurements, as `RobustPCA` and `rankfold separate` both do it."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from scipy.special import ndtri

from rankfold.base.arrays import Array, on_host
from rankfold.core.fit import Fit
from rankfold.core.loop import Limits
from rankfold.data.cells.protocol import Cells
from rankfold.errors import InputError
from rankfold.kernels.cpu.products import paired_dots
from rankfold.robust.call import split
from rankfold.robust.company import Deviants, Groups, confirmed, in_episodes, in_odd_rows, nearest_columns
from rankfold.robust.line_model import MEDIAN_SIZE, Folded, RobustRowModel
from rankfold.robust.marginals import Marginals, Values, observed_columns, values_at
from rankfold.robust.reweighted import RobustSettings
from rankfold.robust.tails import LogScale, has_long_tail, reaches, tail_limit
from rankfold.schema.limits import evident_bounds

_LEAST_ROWS = 5
_MOST_GROWTH = 1.6  # of the noise, on the log scale
_SKEWED = 0.25  # how much flatter the log scale is at a column's decile
_LONGEST_TAIL, _UNPREDICTED = 1.5, 0.5  # a limit and a noise, in deviations of the column's values


class Reason(StrEnum):
    """Why a cell that lies far from the fit is kept, unless it is an `ERROR`."""

    ERROR = "error"
    COMMON = "common"
    ROW = "whole row"
    EPISODE = "episode"
    GROUP = "group"
    CONFIRMED = "confirmed"
    LONG_TAIL = "long tail"


SUSPECT = np.dtype(
    [("row", int), ("column", int), ("value", float), ("expected", float), ("deviations", float), ("reason", "U9")]
)
"""`deviations` is value minus fit, in deviations of the column's noise."""


@dataclass(frozen=True)
class Cleaner:
    """A `RobustRowModel`, with what the table shows of each column."""

    model: RobustRowModel
    marginals: Marginals
    scale: LogScale
    tail: Array
    """The residual on that scale up to which a column's own distribution explains a cell."""
    reach: Array
    """How far below and above its centre a column's values go on, if others hardly predict it. Otherwise infinite."""
    partners: tuple[Array, Array]
    groups: Groups | None = None
    bounds: tuple[Array, Array] | None = None

    @classmethod
    def learn(
        cls, values: Values, cells: Cells, rng: np.random.Generator, limits: Limits, rank: int | None, threshold: float
    ) -> tuple["Cleaner", Fit]:
        """Call it inside `using_threads`, and pass the fit through `delivered`."""
        if cells.shape[0] < _LEAST_ROWS or cells.shape[1] < 2:
            raise InputError(
                f"Telling errors from data takes at least {_LEAST_ROWS} rows and 2 columns of measurements, and the "
                f"table has {cells.shape[0]:,} sample(s) of {cells.shape[1]:,} feature(s). Was it misread?"
            )
        marginals = Marginals.of(values, cells.counts[1])
        fit, model, rows = split(cells, rng, limits, RobustSettings(rank=rank, steps=marginals.resolution))
        scale, noise = LogScale.of(marginals), model.prediction_errors() * model.unit
        for at, lines, column in observed_columns(values, ~np.isnan(marginals.mass)):
            others = column != marginals.mass[at]  # the fit's noise is that of the point mass
            residuals = scale.residuals(column[others], fit.left[lines[others]] @ fit.right[at], at)
            noise[at] = max(noise[at], np.median(np.abs(residuals)) / MEDIAN_SIZE)
        normal = model.limit / model.noise * noise
        # What moves in a video looks like a long tail too, so only a table's limits may follow one this far.
        model = replace(model, limit=np.maximum(normal / model.unit, model.tail.clip(max=_LONGEST_TAIL)))
        is_normal = ~has_long_tail(marginals) & (scale.bend == 0) & (marginals.resolution == 0)  # its limit serves
        reach = reaches(values, marginals, ~is_normal & (np.maximum(noise, marginals.step) > _UNPREDICTED * model.unit))
        cleaner = cls(model, marginals, scale, normal, reach, nearest_columns(model.whitened, model.noise))
        cleaner = cleaner._refined(values, cells, rows, fit, noise)
        model = replace(model, limit=threshold * model.limit)
        return replace(cleaner, model=model, tail=threshold * cleaner.tail, reach=threshold * cleaner.reach), fit

    def suspects(self, values: Values, cells: Cells, rows: Folded | None = None) -> Array:
        """A `SUSPECT` for each outlier, in row order."""
        rows = rows or self.model.fold_in(cells)
        deviants, given, fitted = self._deviants(values, cells, rows)
        found, cols = np.empty(len(given), SUSPECT), deviants.cols
        found["row"], found["column"], found["value"] = deviants.rows, cols, given
        found["deviations"] = deviants.residuals / self.model.noise[cols]
        found["reason"] = self._reasons(deviants, given, fitted)
        fitted = fitted.clip(*(end[cols] for end in self.bounds)) if self.bounds else fitted
        is_whole = (self.marginals.step == 1) & (self.scale.median % 1 == 0)
        found["expected"] = np.where(is_whole[cols], fitted.round(), fitted)
        return found[deviants.is_outlier]

    def _refined(self, values: Values, cells: Cells, rows: Folded, fit: Fit, noise: Array) -> "Cleaner":
        """With the groups, tails and bounds that the fitted table's own outliers show."""
        scale, unit, deviations = self.scale, self.model.unit, self.tail / noise
        deviants, given, fitted = self._deviants(values, cells, rows)
        reasons, every = self._reasons(deviants, given, fitted), np.arange(len(unit))
        decile = np.where(scale.bend > 0, self.marginals.quantiles[3], self.marginals.quantiles[1])  # on the long side
        is_skewed = scale.bend * (decile - scale.median) > _SKEWED
        # A fit that has given up on that side predicts it no better than the column's own spread does.
        crowded = deviants.without(reasons != Reason.ERROR).crowded_sides(0)[2 * every + (scale.bend > 0)]
        spread = np.abs(scale.residuals(decile, scale.median, every)) / ndtri(0.9)
        noise = np.where(is_skewed & crowded, np.maximum(noise, spread), noise)
        is_unpredicted = np.maximum(noise, self.marginals.step) > _UNPREDICTED * unit
        for at, lines, column in observed_columns(values, is_skewed & ~is_unpredicted):
            far_noise = scale.far_noise(column, fit.left[lines] @ fit.right[at], at)
            noise[at] = np.clip(far_noise, noise[at], _MOST_GROWTH * noise[at])
        tail, misfit = deviations * noise, np.abs(scale.residuals(given, fitted, deviants.cols))
        in_tail = ~np.isin(reasons, (Reason.EPISODE, Reason.ROW)) & (given != self.marginals.mass[deviants.cols])
        in_tail &= ~(is_stray := self._is_stray(given, fitted, deviants.cols))
        for at in np.intersect1d(deviants.cols, np.flatnonzero(is_unpredicted & has_long_tail(self.marginals))):
            sizes = misfit[in_tail & (deviants.cols == at)] / noise[at]
            tail[at] = max(tail[at], noise[at] * tail_limit(sizes, int(self.marginals.n_values[at])))
        tail[np.isfinite(self.reach[0]) & self.marginals.is_intermittent(cells.counts[1])] = np.inf
        wrong = (reasons == Reason.ERROR) & deviants.is_outlier & (is_stray | (misfit > tail[deviants.cols]))
        bounds = _bounds(values, self.marginals, deviants.rows[wrong], deviants.cols[wrong], given[wrong])
        return replace(self, tail=tail, groups=Groups.of(deviants.without(in_episodes(deviants))), bounds=bounds)

    def _deviants(self, values: Values, cells: Cells, rows: Folded) -> tuple[Deviants, Array, Array]:
        """With their values and their fit. Those beyond their column's reach are among them."""
        model, left, centre = self.model, on_host(rows.left), self.marginals.centre
        found = replace(model, limit=model.limit / 2).outliers(cells, rows).tocoo()
        row, col = (part.astype(int) for part in found.coords)
        given = paired_dots(left, model.loadings, row, col) + found.data
        if (ends := np.isfinite(self.reach)).any():
            middle = centre + np.diff(np.where(ends, self.reach, 0), axis=0)[0] / 2
            ones = np.full(len(left), 1.0, like=rows.left)
            far = cells.outliers((ones[:, None], middle[:, None]), (ones, self.reach.mean(0))).tocoo()
            row, col, given = np.r_[row, far.row], np.r_[col, far.col], np.r_[given, middle[far.col] + far.data]
            once = np.unique(row * len(centre) + col, return_index=True)[1]
            row, col, given = row[once], col[once], given[once]
        residuals = given - (fitted := paired_dots(left, model.loadings, row, col))
        is_outlier = np.abs(residuals) > (model.limit * model.unit)[col] * on_host(rows.excuse)[row]
        is_outlier |= self._is_stray(given, fitted, col)
        given[is_outlier] = values_at(values, row[is_outlier], col[is_outlier])  # to the last bit
        is_outward = np.sign(residuals) * (2 * (given - centre[col]) - residuals) > 0
        return Deviants(cells.shape, row, col, residuals / model.unit[col], is_outlier, is_outward), given, fitted

    def _is_stray(self, given: Array, fitted: Array, cols: Array) -> Array:
        """Beyond its column's reach, where the fit does not follow it."""
        distance = given - self.marginals.centre[cols]
        return np.minimum(np.abs(distance), 2 * np.abs(given - fitted)) > self.reach[(distance > 0).astype(int), cols]

    def _reasons(self, cells: Deviants, given: Array, fitted: Array) -> Array:
        reasons = np.full(len(given), Reason.ERROR, SUSPECT["reason"])
        if not cells.is_outlier.any():
            return reasons
        lasting = in_episodes(cells)
        brief = cells.without(lasting)
        in_groups = Groups.of(brief).members(cells) | (self.groups.members(cells) if self.groups else False)
        in_tail = np.abs(self.scale.residuals(given, fitted, cells.cols)) < self.tail[cells.cols]
        for reason, applies in (  # the last that applies is given
            (Reason.CONFIRMED, confirmed(cells, self.partners)),
            (Reason.GROUP, in_groups),
            (Reason.LONG_TAIL, in_tail & ~self._is_stray(given, fitted, cells.cols)),
            (Reason.EPISODE, lasting),
            (Reason.ROW, in_odd_rows(brief)),
            (Reason.COMMON, self.marginals.is_common(given, cells.cols)),
        ):
            reasons[applies] = reason
        return reasons


def _bounds(values: Values, marginals: Marginals, rows: Array, cols: Array, errors: Array) -> tuple[Array, Array]:
    """The evident ones, apart from the errors. Without ties a column shows none but its sign."""
    wrongly_negative = np.bincount(cols, errors < 0, values.shape[1])
    low = np.where(on_host((values < 0).sum(0)) > wrongly_negative, -np.inf, 0)
    high = np.full(len(low), np.inf)
    for at, lines, column in observed_columns(values, marginals.resolution > 0):
        column[np.isin(lines, rows[cols == at])] = np.nan
        (low[at],), (high[at],) = evident_bounds(column[:, None])
    return low, high
