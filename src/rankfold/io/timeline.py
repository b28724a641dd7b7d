"""When each row of a table was measured, and which series it belongs to."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.tables import Table
from rankfold.schema.columns import EMPTY, FORMULA, IGNORED, TIME
from rankfold.schema.dates import DAY, read_clock, read_dates

_CALENDAR = {"year": 0.0, "month": 0.0, "day": DAY, "hour": 3600.0, "minute": 60.0, "second": 1.0}
_MOST_LABELS = 32  # columns that are searched for a time or a series
# The share of rows with a time of their own. Not all have one, since clocks are put back and rows are sent twice.
_DISTINCT, _MOSTLY_DISTINCT = 0.95, 0.6
_JUDGED_ROWS, _JUDGED_COLUMNS = 4096, 16  # by which series that take turns are told apart
_SHORTEST_SERIES, _PAIRED_LABELS = 3, 6  # in rows, on average; and the labels that are also tried two at a time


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
    labels = [at for at, why in table.left.items() if why not in (EMPTY, FORMULA, IGNORED, "--by")][
        : _MOST_LABELS * wanted
    ]
    names, best, fallback = table.grid.names, None, None
    for columns, readings in _candidates(table, time or labels, told=bool(time)):
        try:
            times = _with_blanks_placed(_choose_reading(table, columns[0], readings, day_first))
        except InputError:
            if not best:
                raise
            continue
        if len(unknown := np.flatnonzero(~np.isfinite(times))):
            if time:
                raise _no_time(table, columns[0], int(unknown[0]))
            if 10 * len(unknown) > len(times):
                continue
            times = _with_blanks_apart(times, unknown)
        keys = by or _series_columns(table, times, [at for at in labels if at not in columns])
        series = _groups(table, keys) if keys else None
        found = Timeline(times, series, [names[at] for at in columns], [names[at] for at in keys])
        if time or (share := _distinct_share(times, series)) >= _DISTINCT:
            if time or (not best and keys == by):
                return found
            # Dates of birth, kept apart by the date of the visit, also give each row a time of its own.
            if not best or _is_far_smoother(_steps_along(table, found), _steps_along(table, best)):
                best = found
        fallback = fallback or (found if share >= _MOSTLY_DISTINCT else None)
    if time:
        raise _no_time(table, time[0], 0)
    if chosen := best or fallback:
        return chosen
    keys = by or _series_columns(table, np.arange(len(table.rows), dtype=float), labels)
    return Timeline(None, _groups(table, keys) if keys else None, [], [names[at] for at in keys])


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


def _with_blanks_apart(times: Array, unknown: Array) -> Array:
    """Rows that have no time, and no place in an order, go so far from all others that they have no neighbours."""
    known, placed = np.delete(times, unknown), times.copy()
    placed[unknown] = known.max() + 10 * np.ptp(known) * np.arange(1, len(unknown) + 1)
    return placed


def _groups(table: Table, columns: Sequence[int]) -> Array:
    labels = pl.DataFrame({str(at): _as_text(table.label(at)) for at in columns})
    return labels.select(pl.concat_str(pl.all(), separator=", ")).to_series().to_numpy()


def _distinct_share(times: Array, groups: Array | None) -> float:
    pairs = pl.DataFrame({"time": times} | ({} if groups is None else {"group": groups}))
    return pairs.n_unique() / len(times)


def _series_columns(table: Table, times: Array, labels: Sequence[int]) -> list[int]:
    """The one or two labels that tell rows of the same time apart, or one within which values run far more smoothly."""
    codes = {at: _as_text(table.label(at)).rank("dense").to_numpy().astype(np.int64) for at in labels}
    # Series must have a useful length: a row's own id also makes every pair distinct.
    codes = {at: code for at, code in codes.items() if 1 < code.max() <= len(times) / _SHORTEST_SERIES}
    if not codes:
        return []
    if (alone := _distinct_share(times, None)) < _DISTINCT:
        shares = {at: _distinct_share(times, code) for at, code in codes.items()}
        if able := [at for at, share in shares.items() if share >= _DISTINCT]:
            return [min(able, key=lambda at: codes[at].max())]
        for pair in combinations(sorted(shares, key=lambda at: codes[at].max())[:_PAIRED_LABELS], 2):
            both = codes[pair[0]] * len(times) + codes[pair[1]]
            if _SHORTEST_SERIES * len(np.unique(both)) <= len(times) and _distinct_share(times, both) >= _DISTINCT:
                return sorted(pair)
        if able := [at for at, share in shares.items() if share >= max(_MOSTLY_DISTINCT, 1.5 * alone)]:
            return able[:1]
    rows = np.argsort(times, kind="stable")[:_JUDGED_ROWS]
    values = table.values[rows, :_JUDGED_COLUMNS]
    together = _steps(values, np.zeros(len(rows)))
    return [at for at, code in codes.items() if _is_far_smoother(_steps(values, code[rows]), together)][:1]


def _steps_along(table: Table, timeline: Timeline) -> Array:
    series = np.zeros(len(table.rows)) if timeline.groups is None else pl.Series(timeline.groups).rank("dense")
    rows = pl.DataFrame({"series": series, "time": timeline.times}).select(pl.arg_sort_by("series", "time"))
    judged = rows.to_series().head(_JUDGED_ROWS).to_numpy()
    return _steps(table.values[judged, :_JUDGED_COLUMNS], np.asarray(series)[judged])


def _steps(values: Array, series: Array) -> Array:
    """Each column's mean step from one row of a series to its next, and root mean square, which shows rare jumps."""
    order = np.argsort(series, kind="stable")
    with np.errstate(all="ignore"):
        steps = abs(np.diff(values[order], axis=0))[np.diff(series[order]) == 0]
        counts = np.isfinite(steps).sum(0)
        return np.array([np.nansum(steps, 0) / counts, np.sqrt(np.nansum(steps**2, 0) / counts)])


def _is_far_smoother(steps: Array, others: Array) -> bool:
    return bool((steps < others / 2).any(0).mean() >= 0.5)


def _no_time(table: Table, at: int, row: int) -> InputError:
    return InputError(
        f"{table.grid.place(table.rows[row], at)} holds {_as_text(table.label(at))[row][:40]!r}, which gives no time. "
        "Write it as a number or like 2024-01-31 14:30, or leave out --time."
    )
