"""Each column's units: the map to and from the standard scores that the models see, and the bounds on its fills."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.limits import Fences, evident_bounds
from rankfold.tables.holdout import STRETCH

Bounds = tuple[ArrayLike | None, ArrayLike | None]

SKEWED, _VERY_SKEWED = 1.0, 1.5
_CHUNK_CELLS = 2**19
_ZERO_OFFSET = 0.25  # of its mean, added to a column with zeros before a logarithm
_MEAN_HEADROOM, _TAIL_HEADROOM = 1.0, 3.0  # how far above the largest logarithm seen a fill, or an interval, may go


@dataclass(frozen=True)
class ColumnStatistics:
    """What was observed of every column."""

    counts: Array
    least: Array
    most: Array

    @property
    def varying(self) -> Array:
        return self.most > self.least

    def limits(self, sample: Array, bounds: Bounds | None, open_ended: Array) -> tuple[Array, Array]:
        """The given bounds, and where there are none, those evident in a sample of the rows. Positives stay positive.

        The columns `open_ended` go on beyond what was seen of them, so that only their sign is evident.
        """
        p, evident = len(self.counts), []
        for side, end, extreme in zip((-1, 1), evident_bounds(sample), (self.least, self.most), strict=True):
            by_sign = np.where(side * extreme <= 0, 0.0, side * np.inf)
            end[open_ended] = by_sign[open_ended]
            evident.append(np.where(side * extreme > side * end, by_sign, end))  # rows beyond the sample may go further
        try:
            low, high = (np.broadcast_to(np.asarray(end, float), p) for end in bounds or (None, None))
        except (TypeError, ValueError):
            raise InputError(
                f"bounds must be (low, high), each None, a number, or {p}, one per column; got {bounds}."
            ) from None
        if (low > high).any():
            raise InputError(f"bounds must be (low, high); for column {np.argmax(low > high)} low is the greater.")
        low = np.where(np.isnan(low), np.fmin(evident[0], high), low)
        high = np.where(np.isnan(high), np.fmax(evident[1], low), high)
        small = np.minimum(self.least / 2, self.most / 20 - self.least / 20)
        small[open_ended] /= 1000
        return np.where((low == 0) & (small > 0), np.minimum(small, high), low), high


class TableScan(NamedTuple):
    """One pass over a table, which is never copied whole."""

    columns: ColumnStatistics
    stretches: Array
    """The values in each stretch of ordered rows, by column."""
    wild_cells: Array
    empty_rows: Array

    @classmethod
    def of(cls, table: Array, order: Array, fences: Fences) -> "TableScan":
        length, in_row = STRETCH * (1 + _CHUNK_CELLS // (STRETCH * table.shape[1])), np.empty(len(table), np.int32)
        stretches, least, most, wild = [], [], [], [np.empty((0, 2), int)]
        for rows in np.split(order, range(length, len(order), length)):
            refuse_infinity(given := table[rows], int, rows)
            seen = ~np.isnan(part := fences.tamed(given))
            if part is not given:
                places, cols = np.nonzero(fences.wild(given))
                wild.append(np.c_[rows[places], cols])
            stretches.append(
                np.array([stretch.sum(0, np.int32) for stretch in np.split(seen, range(STRETCH, len(rows), STRETCH))])
            )
            least.append(np.fmin.reduce(part))
            most.append(np.fmax.reduce(part))
            in_row[rows] = seen.sum(1, np.int32)
        counts = np.concatenate(stretches)
        columns = ColumnStatistics(
            counts.sum(0), np.fmin.reduce(least).astype(float), np.fmax.reduce(most).astype(float)
        )
        in_row -= (table[:, ~columns.varying] == columns.least[~columns.varying]).sum(1, np.int32)
        return cls(columns, counts, np.unique(np.concatenate(wild), axis=0), np.flatnonzero(in_row == 0))


@dataclass(frozen=True)
class Scale:
    """Standard scores of columns that vary, taken after log(value + offset) in the `logged` ones."""

    least: Array
    most: Array
    logged: Array
    offset: Array
    centre: Array
    spread: Array

    @classmethod
    def of(cls, values: Array, least: Array, most: Array) -> "Scale":
        """From `values`, which may be a sample of the columns that range from `least` to `most`."""
        zeros = np.zeros(len(least))
        return cls(least, most, zeros > 0, zeros, zeros, zeros).standardising(values)

    def of_columns(self, cols: Array) -> "Scale":
        return Scale(**{name: part[cols] for name, part in vars(self).items()})

    def with_logs(self, values: Array, allowed: Array) -> "Scale | None":
        """The scale worth a trial, if some column with no negative value has a right tail that a logarithm cures."""
        wide = np.flatnonzero(allowed & (self.least >= 0) & (self.least < self.most / 2))  # else it is nearly straight
        skew = np.zeros(len(self.least))
        skew[wide] = skewness(self.of_columns(wide).scores(values.take(wide, 1)))
        if not (skew > _VERY_SKEWED).any():
            return None
        offset = np.where(self.least == 0, _ZERO_OFFSET * np.maximum(self.centre, 1e-9 * self.most), 0)
        bent = replace(self, logged=np.isin(np.arange(len(skew)), wide), offset=offset).standardising(values)
        left = np.abs(skewness(bent.scores(values)))
        cured = (skew > SKEWED) & (left < skew / 2)
        if not (cured & (skew > _VERY_SKEWED)).any():
            return None
        if 2 * cured.sum() > len(wide):  # the columns are of one kind, though a few rows may not show it in each
            cured |= bent.logged & (left < skew + 3 * np.sqrt(6 / len(values)))
        centre, spread = np.where(cured, bent.centre, self.centre), np.where(cured, bent.spread, self.spread)
        return replace(bent, logged=cured, centre=centre, spread=spread)

    def scores_at(self, values: Array, cols: Array) -> Array:
        """Of cells in the columns `cols`."""
        return self.of_columns(cols).scores(values[None])[0]

    def scores(self, values: Array) -> Array:
        scores = np.subtract(self._bent(values), self.centre, order="C")
        scores /= self.spread
        return scores

    def values(self, scores: Array, cols: Array, variance: Array | None = None) -> Array:
        """Back to the units of the columns `cols`. With a variance, the mean of the distribution, not its median."""
        values = self.centre[cols] + self.spread[cols] * scores
        if self.logged.any():
            logged = np.flatnonzero(self.logged[cols])
            cols, logs = cols[logged], values[logged]
            top = np.log(self.most[cols] + self.offset[cols])
            if variance is None:
                logs = np.minimum(logs, top + _TAIL_HEADROOM)
            else:
                logs = np.minimum(logs + variance[logged] * self.spread[cols] ** 2 / 2, top + _MEAN_HEADROOM)
            values[logged] = np.exp(logs) - self.offset[cols]
        return values

    def _bent(self, values: Array) -> Array:
        if not self.logged.any():
            return values
        values, offset = values.copy(), self.offset[self.logged]
        floor = (self.least[self.logged] + offset) / 2  # new rows may hold a zero, or less
        values[:, self.logged] = np.log(np.maximum(values[:, self.logged] + offset, floor))
        return values

    def standardising(self, values: Array) -> "Scale":
        low, high = self._bent(np.stack([self.least, self.most]))
        middle, size = low / 2 + high / 2, np.maximum(high / 2 - low / 2, np.finfo(float).smallest_subnormal)
        scores = self._bent(values) - middle
        scores /= size  # so that squares neither overflow nor vanish
        gaps = np.flatnonzero(missing := np.isnan(scores))
        counts = len(scores) - missing.sum(0, np.int32)
        scores.put(gaps, 0)
        scores -= (centre := scores.sum(0) / counts)
        scores.put(gaps, 0)
        spread = np.sqrt(np.einsum("ij,ij->j", scores, scores) / counts)
        return replace(self, centre=middle + centre * size, spread=np.where(spread > 1e-9, spread, 1) * size)


def skewness(scores: Array) -> Array:
    seen = ~np.isnan(scores)
    return np.where(seen, scores * scores * scores, 0).sum(0) / seen.sum(0)


def refuse_infinity(values: Array, name: Callable[[int], Any], rows: Array | None = None) -> None:
    if (infinite := np.isinf(values)).any():
        row, col = np.unravel_index(infinite.argmax(), values.shape)
        raise InputError(
            f"Row {row if rows is None else rows[row]}, column {name(int(col))!r} holds infinity. "
            "Correct it, or make it NaN to have it filled."
        )
