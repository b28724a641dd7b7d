"""When each row of a table was measured, and which series it belongs to."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.arrays import Array
from rankfold.errors import InputError
from rankfold.io.columns import EMPTY, IGNORED, TIME
from rankfold.io.dates import DAY, read_clock, read_dates
from rankfold.io.tables import Table

_CALENDAR = {"year": 0.0, "month": 0.0, "day": DAY, "hour": 3600.0, "minute": 60.0, "second": 1.0}
_MOST_LABELS = 32  # columns that are searched for a time or a series
_DISTINCT = 0.95  # not all, since clocks are put back and rows are logged twice


class Timeline(NamedTuple):
    """`times` and `groups` are None for one series in the file's order. The names are those of their columns."""

    times: Array | None
    groups: Array | None
    time_names: list[str]
    group_names: list[str]

    def __str__(self) -> str:
        order = f"the order of {' and '.join(self.time_names)}" if self.time_names else "the file's order"
        return order + f", apart for each {' and '.join(self.group_names)}" * bool(self.group_names)


def find_timeline(table: Table, *, day_first: bool | None = None, wanted: bool = True) -> Timeline:
    """From the columns set aside as `--time` and `--by`, or else, if `wanted`, from labels that turn out to be such."""
    time, by = ([at for at, why in table.left.items() if why == flag] for flag in ("--time", "--by"))
    labels = [at for at, why in table.left.items() if why not in (EMPTY, IGNORED, "--by")][: _MOST_LABELS * wanted]
    groups, names = _groups(table, by) if by else None, table.grid.names
    for columns, readings in _candidates(table, time or labels, told=bool(time)):
        times = _with_blanks_placed(_choose_reading(table, columns[0], readings, day_first))
        if unknown := np.flatnonzero(~np.isfinite(times))[:1].tolist():
            if not time:
                continue
            raise _no_time(table, columns[0], unknown[0])
        keys = list(by)
        if not by and not _is_distinct(times, None):  # the same times again and again: several series
            keys = next(([at] for at in labels if at not in columns and _separates(times, _groups(table, [at]))), [])
        series = _groups(table, keys) if keys else None
        if time or _is_distinct(times, series):
            return Timeline(times, series, [names[at] for at in columns], [names[at] for at in keys])
    if time:
        raise _no_time(table, time[0], 0)
    return Timeline(None, groups, [], [names[at] for at in by])


def _candidates(table: Table, columns: Sequence[int], told: bool) -> Iterator[tuple[list[int], list[Array]]]:
    """Columns that together give a time, each with the ways to read it."""
    numbers = {at: table.grid.numbers.values[table.rows, at] for at in columns}
    cells = {at: _as_text(table.label(at)) for at in columns}
    timely = [at for at in columns if told or table.left[at] == TIME]
    parts = {re.split(r"\W", table.grid.names[at].lower())[0]: at for at in timely if not np.isnan(numbers[at]).all()}
    worded = [at for at in columns if np.isnan(numbers[at]).mean() > 0.5]
    clocks = {at: read_clock(cells[at]) for at in worded if np.isfinite(read_clock(cells[at].head(10))).any()}
    hours = clocks | ({parts["hour"]: 3600 * numbers[parts["hour"]]} if "hour" in parts else {})
    for at in columns:
        is_date = at not in clocks and (at in worded or (at in timely and cells[at].str.contains("^[0-9]{8}$").all()))
        if is_date and (readings := read_dates(cells[at])) and np.isfinite(readings).any():
            if hours and not np.nan_to_num(readings[0] % DAY).any():
                clock = next(iter(hours))
                yield [at, clock], [reading + hours[clock] for reading in readings]
            yield [at], readings
    if {"year", "month"} <= parts.keys():
        used = {name: parts[name] for name in _CALENDAR if name in parts}
        months = 12 * (numbers[used["year"]] - 1970) + numbers[used["month"]] - 1
        seconds = months.clip(-1e6, 1e6).astype("M8[M]") - np.datetime64(0, "s")
        yield (
            list(used.values()),
            [seconds / np.timedelta64(1, "s") + sum(_CALENDAR[n] * numbers[at] for n, at in used.items())],
        )
    for at in timely:
        if at not in worded:
            yield [at], [numbers[at]]
    for at, seconds in clocks.items():
        passed = np.cumsum(np.diff(seconds, prepend=seconds[0]) < -DAY / 2)
        is_running = 5 * np.sum(np.diff(seconds) < 0) < len(seconds)  # otherwise a step back is disorder, not midnight
        yield [at], [seconds + DAY * passed * is_running]


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds()
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return pl.repeat("", len(column), eager=True)
    return column.cast(pl.String).fill_null("")


def _choose_reading(table: Table, at: int, readings: list[Array], day_first: bool | None) -> Array:
    """Day first or month first: as told, else the one that is valid, else the one that is evenly spaced or in order."""
    if len(readings) == 1 or day_first is not None:
        return readings[0 if day_first else -1]
    counts = [np.isfinite(reading).sum() for reading in readings]
    if counts[0] != counts[1] or not counts[0]:
        return readings[int(np.argmax(counts))]
    known = [reading[np.isfinite(reading)] for reading in readings]
    ranks = [np.unique(times, return_inverse=True)[1] for times in known]
    steps = [np.diff(np.unique(times)) for times in known]
    uneven = [float(step.max() / step.min()) if len(step) else 1.0 for step in steps]
    if np.array_equal(ranks[0], ranks[1]) or min(uneven) < 1.2 < max(uneven):
        return readings[int(np.argmin(uneven))]
    ordered = [_is_sorted(times) for times in known]
    if any(ordered):
        return readings[ordered.index(True)]
    row = int(np.argmax(np.nan_to_num(readings[0] - readings[1]) != 0))
    raise InputError(
        f"{table.grid.place(table.rows[row], at)} holds {table.label(at)[row]!r}, and no date in the column shows "
        "whether the day or the month comes first. Add --day-first or --month-first."
    )


def _is_sorted(times: Array) -> bool:
    steps = np.diff(times)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _with_blanks_placed(times: Array) -> Array:
    """Where the rows are in order, the odd one without a time lies between its neighbours."""
    known = np.flatnonzero(np.isfinite(times))
    if len(known) == len(times) or len(known) < 0.9 * len(times) or not _is_sorted(times[known]):
        return times
    return np.interp(np.arange(len(times)), known, times[known])


def _groups(table: Table, columns: Sequence[int]) -> Array:
    labels = pl.DataFrame({str(at): _as_text(table.label(at)) for at in columns})
    return labels.select(pl.concat_str(pl.all(), separator=", ")).to_series().to_numpy()


def _is_distinct(times: Array, groups: Array | None) -> bool:
    pairs = pl.DataFrame({"time": times} | ({} if groups is None else {"group": groups}))
    return pairs.n_unique() >= _DISTINCT * len(times)


def _separates(times: Array, groups: Array) -> bool:
    """Into series of a useful length: a row's own id also makes every pair distinct."""
    return 5 * pl.Series(groups).n_unique() <= len(times) and _is_distinct(times, groups)


def _no_time(table: Table, at: int, row: int) -> InputError:
    return InputError(
        f"{table.grid.place(table.rows[row], at)} holds {_as_text(table.label(at))[row][:40]!r}, which gives no time. "
        "Write it as a number or like 2024-01-31 14:30, or leave out --time."
    )
