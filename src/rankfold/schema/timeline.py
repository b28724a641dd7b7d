"""When each row of a table was measured, and which series it belongs to."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.containers import Container
from rankfold.schema.dates import DAY, read_clock, read_dates
from rankfold.schema.kinds import Kind
from rankfold.schema.labels import names_a_time
from rankfold.schema.settings import DataSettings
from rankfold.schema.table import Schema

_CALENDAR = {"year": 0.0, "month": 0.0, "day": DAY, "hour": 3600.0, "minute": 60.0, "second": 1.0}
_MOST_LABELS = 32  # columns that are searched for a time or a series
# The share of rows with a time of their own. Not all have one, since clocks are put back and rows are sent twice.
_DISTINCT, _MOSTLY_DISTINCT = 0.95, 0.6
_JUDGED_ROWS, _JUDGED_COLUMNS = 4096, 16  # by which series that take turns are told apart
_SHORTEST_SERIES, _PAIRED_LABELS = 3, 6  # in rows, on average; and the labels that are also tried two at a time


class Timeline(NamedTuple):
    """`times` and `groups` are None for one series in the table's order. The names are those of their columns."""

    times: Array | None = None
    groups: Array | None = None
    time_names: Sequence[str] = ()
    group_names: Sequence[str] = ()
    reading: int = 0
    """Which of the ways to read the dates holds."""
    is_dated: bool = False
    """Whether the times are seconds since 1970."""
    is_index: bool = False

    @property
    def moments(self) -> Array | None:
        """The times, as dates if they are such."""
        if self.times is None or not self.is_dated or abs(self.times).max() > 9e12:
            return self.times
        return np.rint(1e6 * self.times).astype(np.int64).view("M8[us]")

    def __str__(self) -> str:
        order = f"the order of {' and '.join(self.time_names)}" if self.time_names else "the file's order"
        return order + f", apart for each {' and '.join(self.group_names)}" * bool(self.group_names)

    def of(self, table: Container) -> "Timeline":
        """The same columns, read from a later table."""
        time, by = (list(map(table.position_of, names)) for names in (self.time_names, self.group_names))
        times = _own_times(table) if self.is_index else None
        if time:
            if not (found := next(_candidates(table, time, time), None)):
                raise _no_time(table, time[0], 0)
            times = _with_blanks_placed(found[1][self.reading % len(found[1])])
            if len(unknown := np.flatnonzero(~np.isfinite(times))) == len(times):
                raise _no_time(table, time[0], 0)
            times = _with_blanks_apart(times, unknown)
        return self._replace(times=times, groups=_groups(table, by))


def find_timeline(
    table: Container, schema: Schema, values: Array, settings: DataSettings, *, wanted: bool = True
) -> Timeline:
    """From the columns that the settings name, or else, if `wanted`, from those that turn out to be such."""
    time, by = (sorted(settings.positions(table, setting)) for setting in ("time_column", "group_column"))
    kinds = (Kind.TEXT, Kind.ID, Kind.COUNTER, Kind.TIME)
    labels = [at for at, kind in schema.left.items() if kind in kinds][: _MOST_LABELS * wanted]
    timely = time or [at for at in labels if schema.left[at] is Kind.TIME]
    classes = [at for at, column in enumerate(schema.columns * wanted) if column.is_class and not table.has_gaps(at)]
    series_labels = sorted(labels + classes)[: _MOST_LABELS * wanted]
    if wanted and not time and table.has_labels:  # shuffled rows may have a year and a month among their measurements
        timely += [at for at in schema.measured.tolist() if names_a_time(table.titles[at]) and _is_regular(table, at)]
    names, best, fallback = table.titles, None, None
    candidates = _candidates(table, time or sorted({*labels, *timely}), timely)
    if wanted and not time and (own := _own_times(table)) is not None:
        candidates = iter([([], [own])])
    for columns, readings in candidates:
        try:
            reading = _choose_reading(table, columns, readings, settings.day_first)
        except InputError:
            if not best:
                raise
            continue
        if len(unknown := np.flatnonzero(~np.isfinite(times := _with_blanks_placed(readings[reading])))):
            if time:
                raise _no_time(table, columns[0], int(unknown[0]))
            if 10 * len(unknown) > len(times):
                continue
            times = _with_blanks_apart(times, unknown)
        keys = by or _series_columns(table, values, times, [at for at in series_labels if at not in columns])
        series = _groups(table, keys)
        is_number = len(columns) == 1 and np.array_equal(readings[0], _numbers(table, columns[0]), equal_nan=True)
        is_dated = not is_number or 6e8 < times.min() < 4e9
        time_names, group_names = [names[at] for at in columns], [names[at] for at in keys]
        found = Timeline(times, series, time_names, group_names, reading, bool(is_dated), is_index=not columns)
        if time or not columns:
            return found
        if (share := _distinct_share(times, series)) >= _DISTINCT:
            if not best and keys == by:
                return found
            # Dates of birth, kept apart by the date of the visit, also give each row a time of its own.
            if not best or _is_far_smoother(_steps_along(values, found), _steps_along(values, best)):
                best = found
        fallback = fallback or (found if share >= _MOSTLY_DISTINCT else None)
    if time:
        raise _no_time(table, time[0], 0)
    if chosen := best or fallback:
        return chosen
    keys = by or _series_columns(table, values, np.arange(len(values), dtype=float), series_labels)
    return Timeline(None, _groups(table, keys), [], [names[at] for at in keys])


def _own_times(table: Container) -> Array | None:
    if (times := table.times) is None:
        return None
    return (times - np.zeros((), times.dtype)).astype("m8[us]") / np.timedelta64(1, "s")


def _numbers(table: Container, at: int) -> Array:
    return table.parsed(np.array([at]))[0][:, 0].astype(float)


def _is_regular(table: Container, at: int) -> bool:
    """Whether a column's values are evenly spaced, as a count of steps or of minutes walked is not."""
    steps = np.diff(np.unique(_numbers(table, at)))
    return bool(len(steps)) and np.mean(np.isclose(steps, np.median(steps))) > 0.8


def _candidates(
    table: Container, columns: Sequence[int], timely: Sequence[int]
) -> Iterator[tuple[list[int], list[Array]]]:
    """Columns that together give a time, each with the ways to read it. Only `timely` ones may be plain numbers."""
    numbers, cells = {at: _numbers(table, at) for at in columns}, {at: table.cells(at) for at in columns}
    parts = {re.split(r"\W", table.titles[at].lower())[0]: at for at in timely if not np.isnan(numbers[at]).all()}
    worded = [at for at in columns if np.isnan(numbers[at]).mean() > 0.5]
    clocks = {at: read_clock(cells[at]) for at in worded if _is_clock(cells[at])}
    hours = clocks | ({parts["hour"]: 3600 * numbers[parts["hour"]]} if "hour" in parts else {})
    for at in columns:
        is_packed = at not in worded and (at in timely or names_a_time(table.titles[at])) and _are_packed(cells[at])
        is_date = at not in clocks and (at in worded or is_packed)
        if is_date and (readings := read_dates(cells[at])) and np.isfinite(readings).any():
            if hours and not np.nan_to_num(readings[0] % DAY).any():
                clock = next(iter(hours))
                yield [at, clock], [reading + hours[clock] for reading in readings]
            yield [at], readings
    if len(used := {name: parts[name] for name in _CALENDAR if name in parts}) > 1:
        year, month = (numbers[used[name]] if name in used else np.ones(table.n_rows) for name in ("year", "month"))
        months = 12 * (year - 1970 * ("year" in used)) + month - 1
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


def _are_packed(cells: pl.Series) -> bool:
    """Whether numbers are dates without marks. Any count may have six digits, so each of those must be valid."""
    if cells.str.contains("^[0-9]{6}$").all():
        return any(np.isfinite(reading).all() for reading in read_dates(cells))
    return cells.str.contains("^[0-9]{8}$").all()


def _is_clock(cells: pl.Series) -> bool:
    """`18.00.00` is a time of day, and `18.01.24` is one only among others that are no dates."""
    head = cells.filter(cells.cast(pl.String) != "").head(100)
    if not np.isfinite(read_clock(head)).any():
        return False
    return head.cast(pl.String).str.contains(":").any() or not any(np.isfinite(days).all() for days in read_dates(head))


def _choose_reading(table: Container, columns: list[int], readings: list[Array], day_first: bool | None) -> int:
    """As told, else the order of day, month and year that is valid, else the one that is evenly spaced or in order."""
    if len(readings) == 1 or day_first is not None:
        return 0 if day_first else -1
    counts = [np.isfinite(reading).sum() for reading in readings]
    known = {at: times[np.isfinite(times)] for at, times in enumerate(readings) if counts[at] == max(counts)}
    if len(known) == 1 or not max(counts):
        return next(iter(known))
    steps = {at: np.diff(np.unique(times)) for at, times in known.items()}
    uneven = {at: step.max() / step.min() if len(step) else 1.0 for at, step in steps.items()}
    left, briefest = list(known), min(map(np.ptp, known.values()))
    for suits in (
        lambda at: uneven[at] < 1.2,
        lambda at: _is_sorted(known[at]),
        lambda at: np.ptp(known[at]) < 3 * briefest + 366 * DAY,  # days that are taken for years span decades
    ):
        left = list(filter(suits, left)) or left
    ranks = [np.unique(known[at], return_inverse=True)[1] for at in left]
    if _is_sorted(known[left[0]]) or all(np.array_equal(ranks[0], other) for other in ranks):
        return min(left, key=uneven.__getitem__)
    row = int(np.argmax(np.nan_to_num(readings[left[0]] - readings[left[1]]) != 0))
    raise InputError(
        f"{table.place(row, columns[0])} holds {table.cells(columns[0])[row]!r}, and no date in the column shows "
        "whether the day or the month comes first. "
        + ("Add --day-first or --month-first." if table.uses_flags else "Set day_first to True or False.")
        + " If the year comes first, write it in full." * (len(readings) > 2)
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


def _groups(table: Container, columns: Sequence[int]) -> Array | None:
    if not columns:
        return None
    labels = pl.DataFrame({str(at): table.cells(at) for at in columns}).cast(pl.String).fill_null("")
    return labels.select(pl.concat_str(pl.all(), separator=", ")).to_series().to_numpy()


def _distinct_share(times: Array, groups: Array | None) -> float:
    pairs = pl.DataFrame({"time": times} | ({} if groups is None else {"group": groups}))
    return pairs.n_unique() / len(times)


def _series_columns(table: Container, values: Array, times: Array, labels: Sequence[int]) -> list[int]:
    """The one or two labels that tell rows of the same time apart, or one within which values run far more smoothly."""
    codes = {at: table.cells(at).rank("dense").fill_null(0).to_numpy().astype(np.int64) for at in labels}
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
    values = values[rows, :_JUDGED_COLUMNS]
    together = _steps(values, np.zeros(len(rows)))
    return [at for at, code in codes.items() if _is_far_smoother(_steps(values, code[rows]), together)][:1]


def _steps_along(values: Array, timeline: Timeline) -> Array:
    series = np.zeros(len(values)) if timeline.groups is None else pl.Series(timeline.groups).rank("dense")
    rows = pl.DataFrame({"series": series, "time": timeline.times}).select(pl.arg_sort_by("series", "time"))
    judged = rows.to_series().head(_JUDGED_ROWS).to_numpy()
    return _steps(values[judged, :_JUDGED_COLUMNS], np.asarray(series)[judged])


def _steps(values: Array, series: Array) -> Array:
    """Each column's mean step from one row of a series to its next, and root mean square, which shows rare jumps."""
    order = np.argsort(series, kind="stable")
    with np.errstate(all="ignore"):
        steps = abs(np.diff(values[order], axis=0))[np.diff(series[order]) == 0]
        counts = np.isfinite(steps).sum(0)
        return np.array([np.nansum(steps, 0) / counts, np.sqrt(np.nansum(steps**2, 0) / counts)])


def _is_far_smoother(steps: Array, others: Array) -> bool:
    return bool((steps < others / 2).any(0).sum() >= max(1, steps.shape[1] / 2))


def _no_time(table: Container, at: int, row: int) -> InputError:
    text = str(table.cells(at)[row] or "")[:40]
    return InputError(
        f"{table.place(row, at)} {f'holds {text!r}, which gives' if text else 'has'} no time. Write it as a number "
        f"or like 2024-01-31 14:30, or leave out {'--time' if table.uses_flags else 'time_column'}."
    )
