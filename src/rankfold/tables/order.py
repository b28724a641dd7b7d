"""Which rows follow which: the series of a table, sorted, and laid one after another on a regular grid of time."""

from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.errors import InputError

_LONGEST_SKIP = 4  # in usual steps; after a longer one the model starts afresh instead of stepping through blank rows


class TimeGrid(NamedTuple):
    slots: Array
    """Each sorted row's place. Skipped times leave places empty."""
    run: Array
    """How many places lead up to each one without a break."""

    def spread(self, table: Array, blank: object) -> Array:
        if len(self.run) == len(table):
            return table
        grid = np.full((len(self.run), table.shape[1]), blank, table.dtype)
        grid[self.slots] = table
        return grid


@dataclass(frozen=True)
class RowOrder:
    rows: Array
    """The table's rows, by series and then by time."""
    clock: Array
    """The time of each of these, in usual steps."""
    series: Array
    step: float | None = None
    """The usual time between rows, if they have times."""
    seconds: Array | None = None
    """Each time as seconds since 1970, if the times are dates."""

    @cached_property
    def grid(self) -> TimeGrid:
        waits = np.rint(np.diff(self.clock, prepend=0))
        joined = (np.diff(self.series, prepend=-1) == 0) & (waits <= _LONGEST_SKIP)
        slots = np.cumsum(np.where(joined, waits.clip(1), 1).astype(int)) - 1
        breaks = np.zeros(slots[-1] + 1, int)
        breaks[slots[~joined]] = slots[~joined]
        return TimeGrid(slots, np.arange(len(breaks)) - np.maximum.accumulate(breaks))

    def subset(self, kept: Array) -> "RowOrder":
        """These places in the order. Each unbroken stretch of them is a series of its own."""
        starts = (np.diff(kept, prepend=-1) != 1) | (np.diff(self.series[kept], prepend=-1) != 0)
        seconds = None if self.seconds is None else self.seconds[kept]
        return RowOrder(self.rows[kept], self.clock[kept], np.cumsum(starts), self.step, seconds)


def row_order(
    n_rows: int, times: ArrayLike | None = None, groups: ArrayLike | None = None, step: float | None = None
) -> RowOrder:
    """Sort by group, then time. Rows at the same time stay in the order given."""
    series = np.zeros(n_rows, int) if groups is None else _series(_per_row("groups", groups, n_rows))
    if times is None:
        rows = np.argsort(series, kind="stable")
        return RowOrder(rows, np.arange(n_rows, dtype=float), series[rows])
    moments = _moments(times := _per_row("times", times, n_rows))
    rows = np.lexsort((moments, series))
    moments, series = moments[rows], series[rows]
    if step is None:
        waits = np.diff(moments)[np.diff(series) == 0]
        step = float(np.quantile(waits[waits > 0], 0.5, method="lower")) if waits.any() else 1.0
    dated = times.dtype.kind == "M" or isinstance(times[0], date)
    return RowOrder(rows, (moments - moments.min()) / step, series, step, moments if dated else None)


def _per_row(name: str, given: ArrayLike, n_rows: int) -> Array:
    values = np.asarray(given)
    if values.shape != (n_rows,):
        raise InputError(f"{name} must have one value for each of the {n_rows:,} rows; got shape {values.shape}.")
    return values


def _series(labels: Array) -> Array:
    return np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)[1]


def _moments(times: Array) -> Array:
    """Numbers as they are, and dates and durations in seconds."""
    try:
        if times.dtype.kind in "mM":
            moments = (times - np.zeros((), times.dtype)).astype("m8[us]") / np.timedelta64(1, "s")
        elif times.dtype == object:
            moments = np.array([_seconds(time) for time in times], float)
        else:
            moments = times.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"times must be numbers or dates, and the first is {times[0]!r}. Parse them first.") from None
    if not np.isfinite(moments).all():
        row = np.flatnonzero(~np.isfinite(moments))[0]
        raise InputError(f"Row {row} has no time. Give it one, leave the row out, or leave times out.")
    return moments


def _seconds(time: object) -> object:
    if isinstance(time, datetime):
        return time.timestamp() if time == time else None  # pandas' NaT is a datetime
    return 86_400 * (time - date(1970, 1, 1)).days if isinstance(time, date) else time
