"""Which rows follow which: the series of a table, laid one after another on a regular grid of time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rankfold.arrays import Array
from rankfold.errors import InputError

_LONGEST_SKIP = 4  # in usual steps; after a longer one the model starts afresh instead of stepping through blank rows


@dataclass(frozen=True)
class RowOrder:
    slots: Array
    """Each row's place on the grid. Skipped times leave places empty."""
    clock: Array
    """The time of each place, in usual steps."""
    series: Array
    """The series that each place belongs to, counted from 0."""
    run: Array
    """How many places lead up to each one without a break."""
    step: float
    """The usual time between rows."""

    def spread(self, table: Array, blank: object = np.nan) -> Array:
        """The table on the grid. Indexing by `slots` undoes this."""
        grid = np.full((len(self.clock), *table.shape[1:]), blank, table.dtype)
        grid[self.slots] = table
        return grid


def row_order(
    n_rows: int, times: ArrayLike | None = None, groups: ArrayLike | None = None, step: float | None = None
) -> RowOrder:
    """Sort by group, then time. Rows at the same time stay in the order given."""
    series = np.zeros(n_rows, int) if groups is None else _series(_per_row("groups", groups, n_rows))
    moments = np.arange(n_rows, dtype=float) if times is None else _moments(_per_row("times", times, n_rows))
    order = np.lexsort((moments, series))
    series = series[order]
    continues = np.diff(series, prepend=-1) == 0
    waits = np.ones(n_rows) if times is None else np.diff(moments[order], prepend=0)
    if step is None or times is None:
        usual = waits[continues & (waits > 0)]
        step = float(np.quantile(usual, 0.5, method="lower")) if len(usual) else 1.0
    waits = np.where(continues, waits / step, 1)
    joined = continues & (np.rint(waits) <= _LONGEST_SKIP)
    places = np.cumsum(np.where(joined, np.rint(waits).clip(1), 1).astype(int)) - 1
    grid = np.arange(places[-1] + 1)
    breaks = np.zeros(len(grid), int)
    breaks[places[~joined]] = places[~joined]
    slots = np.empty(n_rows, int)
    slots[order] = places
    clock = np.interp(grid, places, np.cumsum(waits))
    return RowOrder(slots, clock, series[np.searchsorted(places, grid)], grid - np.maximum.accumulate(breaks), step)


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
            moments = np.array([time.timestamp() if hasattr(time, "timestamp") else time for time in times], float)
        else:
            moments = times.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"times must be numbers or dates, and the first is {times[0]!r}. Parse them first.") from None
    if not np.isfinite(moments).all():
        row = np.flatnonzero(~np.isfinite(moments))[0]
        raise InputError(f"Row {row} has no time. Give it one, leave the row out, or leave times out.")
    return moments
