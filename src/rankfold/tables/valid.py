"""Making each fill a value that its column could hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.kinds import Censored, Column, Kind
from rankfold.tables.order import RowOrder


@dataclass(frozen=True)
class ValidValues:
    """Each array has an entry for every column of the table."""

    low: Array
    high: Array
    whole: Array
    keeps_mean: Array
    """Whether only draws must be whole numbers or levels."""
    periods: Array
    totals: Array
    per_subject: Array
    levels: list[Array]
    levelled: Array
    """The columns that `levels` belong to."""

    @classmethod
    def of(cls, columns: Sequence[Column] | None, low: Array, high: Array) -> "ValidValues":
        def marked(cols: list[int]) -> Array:
            return np.bincount(cols, minlength=len(low)) > 0

        known = list(enumerate(columns or ()))
        periods = np.array(
            [c.period if c.kind is Kind.ANGLE else 0.0 for c in columns] if columns else np.zeros(len(low))
        )
        given = np.array([column.bounds[0] for column in columns or ()] or low)
        starts = np.where(np.isnan(given), np.where(low < 0, -periods / 2, 0), given)
        return cls(
            low=np.where(periods > 0, starts, low),
            high=np.where(periods > 0, starts + periods, high),
            whole=marked([at for at, column in known if column.kind is Kind.WHOLE]),
            keeps_mean=marked([at for at, column in known if column.keeps_mean]),
            periods=periods,
            totals=marked([at for at, column in known if column.kind is Kind.TOTAL]),
            per_subject=marked([at for at, column in known if column.per_subject]),
            levels=[np.array(column.levels, float) for _, column in known if column.levels],
            levelled=np.array([at for at, column in known if column.levels], int),
        )

    def snapped(
        self, values: Array, cols: Array, *, drawn: bool = False, ends: tuple[Array, Array] | None = None
    ) -> Array:
        """For cells of the columns `cols`. `ends` are their own limits, which overrule their columns' bounds."""
        low, high = self.low[cols], self.high[cols]
        if ends:
            low, high = (end.clip(*ends) for end in (low, high))
        if self.periods.any():
            at = np.flatnonzero(self.periods[cols])
            values, start = values.copy(), self.low[cols[at]]
            values[at] = start + (values[at] - start) % self.periods[cols[at]]
        values, exact = values.clip(low, high), drawn | ~self.keeps_mean
        if (whole := self.whole & exact).any():
            rounded = np.rint(values)
            rounded += (rounded < low).astype(int) - (rounded > high)
            values = np.where(whole[cols] & (low <= rounded) & (rounded <= high), rounded + 0.0, values)  # no −0
        for col, levels in zip(self.levelled, self.levels, strict=True):
            if exact[col]:
                at = np.flatnonzero(cols == col)
                values[at] = nearest_level(levels, values[at])
        return values

    def confine(self, filled: Array, censored: Censored, modelled: Array, drawn: bool) -> None:
        """Put the censored cells within their limits. With no model, one that lies beyond gets the customary half."""
        rows, cols, limits, above = censored
        values = np.where(
            ~modelled[cols] & ~above & (filled[rows, cols] > limits) & (limits > 0), limits / 2, filled[rows, cols]
        )
        ends = np.where(above, limits, -np.inf), np.where(above, np.inf, limits)
        filled[rows, cols] = self.snapped(values, cols, drawn=drawn, ends=ends).clip(*ends)

    def carried(self, table: Array, order: RowOrder) -> Array:
        """With each subject's first value in its gaps, in the columns that are constant within subjects."""
        table = table.copy()
        for col in np.flatnonzero(self.per_subject):
            values = table[order.rows, col]
            seen, own = np.flatnonzero(~np.isnan(values))[::-1], np.full(order.series[-1] + 1, np.nan)
            own[order.series[seen]] = values[seen]
            table[order.rows, col] = np.where(np.isnan(values), own[order.series], values)
        return table

    def reconcile(self, filled: Array, table: Array, order: RowOrder, by_subject: bool) -> None:
        """Make the fills of `table` agree from row to row: one value for a subject, and no fall in a running total."""
        firsts = order.rows[order.series.searchsorted(order.series)]
        for col in np.flatnonzero(self.per_subject & by_subject):
            gaps = np.isnan(table[order.rows, col])
            filled[order.rows[gaps], col] = filled[firsts[gaps], col]
        for col in np.flatnonzero(self.totals):
            filled[order.rows, col] = _never_falling(filled[order.rows, col], table[order.rows, col], order.series)


def nearest_level(levels: Array, values: Array) -> Array:
    return levels[(levels[1:] / 2 + levels[:-1] / 2).searchsorted(values)]


def _never_falling(filled: Array, given: Array, series: Array) -> Array:
    """Each run of fills rises, between the readings on either side. Where those fall, the meter was reset."""
    n, seen = len(given), ~np.isnan(given)
    before = np.maximum.accumulate(np.where(seen, np.arange(n), 0))
    after = np.minimum.accumulate(np.where(seen, np.arange(n), n - 1)[::-1])[::-1]
    low, high = (np.where(series[side] == series, given[side], np.nan) for side in (before, after))
    filled = np.fmin(np.fmax(filled, low), np.where(high < low, np.nan, high))
    values, ranks = np.unique(filled, return_inverse=True)
    offsets = n * np.cumsum(seen | (np.diff(series, prepend=-1) != 0))  # so that each run starts afresh
    return values[np.maximum.accumulate(ranks + offsets) - offsets]
