"""What kind of measurement a column of numbers is: by its values alone, and by how they run from row to row."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.kinds import Column, Kind
from rankfold.schema.labels import are_whole

_MOST_LEVELS, _LEVEL_REPEATS = 12, 5  # of a scale; and the fewest values for each, on average
_DIRECTION_NAME = re.compile(r"(?i)dir|bearing|heading|azimuth|aspect|course|phase|yaw|(?<![a-z])(wd|hue)(?![a-z])")
_CIRCLES = ((0.0, 360.0), (-180.0, 360.0), (0.0, 2 * np.pi), (-np.pi, 2 * np.pi))  # each start and period
_JUDGED_ROWS, _GLANCE = 1 << 16, 256
_EVIDENCE = 10  # observations, or steps, that could have gone against a pattern and did not
_MOST_GROUPINGS = 64


class Absence(NamedTuple):
    """A column that is never observed where another has a certain level, as pregnancies are not among men."""

    column: int
    by: int | None
    """None for the table's series, each of which has a label for its level."""
    level: float | str


def number_columns(columns: Sequence[Column], values: Array, ends: Array, is_exact: Array) -> dict[int, Column]:
    """Those `columns` that are more than amounts, given their `extremes` and which are stored as whole numbers."""
    found, (least, most) = dict[int, Column](), ends
    for at in np.flatnonzero(are_whole(values) & (most > least)).tolist():
        column, levels = values[:, at], np.zeros(0)
        for rows in (column[:_GLANCE], column):
            if len(levels) <= _MOST_LEVELS:
                levels = np.unique(seen := rows[rows == rows])
        found[at] = replace(columns[at], kind=Kind.WHOLE, keeps_mean=not is_exact[at])
        if len(levels) <= min(_MOST_LEVELS, len(seen) / _LEVEL_REPEATS):
            kind = Kind.BINARY if len(levels) == 2 else Kind.ORDINAL
            found[at] = replace(found[at], kind=kind, levels=tuple(levels.tolist()))
    for start, period in _CIRCLES:
        slack = np.array([least - start, start + period - most]) / period
        for at in np.flatnonzero(((slack > -1e-3) & (slack < 0.15)).all(0)).tolist():
            is_named = _DIRECTION_NAME.search(columns[at].name) and (period == 360 or at not in found)
            if is_named or (slack[:, at].max() < 0.02 and _wraps(values[:_JUDGED_ROWS, at] / period)):
                found[at] = _as_angle(columns[at], start, period, is_exact[at])
    return found


def _as_angle(column: Column, start: float, period: float, is_exact: bool) -> Column:
    bounds = start, start + period
    return replace(column, kind=Kind.ANGLE, levels=(), period=period, bounds=bounds, keeps_mean=not is_exact)


def as_kind(column: Column, kind: Kind, values: Array, is_exact: bool) -> Column:
    """As the user says that it is."""
    if kind is Kind.ANGLE:
        least, most = np.fmin.reduce(values), np.fmax.reduce(values)
        return _as_angle(column, *_CIRCLES[2 * int(max(-least, most) < 6.3) + int(least < 0)], is_exact)
    if kind in (Kind.AMOUNT, Kind.WHOLE, Kind.TOTAL):
        return replace(column, kind=kind, keeps_mean=kind is Kind.AMOUNT or (kind is Kind.TOTAL and not is_exact))
    levels = np.unique(values[values == values]).tolist()
    if kind is Kind.BINARY and len(levels) > 2:
        raise InputError(f"{column.name!r} has {len(levels):,} values, so it is not binary. Call it a category.")
    return replace(column, kind=kind if len(levels) > 2 else Kind.BINARY, levels=tuple(levels))


def _wraps(turns: Array) -> bool:
    """Whether small steps are the rule, and most others go the whole way round, in either direction."""
    if len(steps := np.diff(turns[turns == turns])) < 4 * _MOST_LEVELS - 1:
        return False
    forwards, backwards, across = np.sum(steps < -0.8), np.sum(steps > 0.8), np.sum(abs(abs(steps) - 0.5) < 0.25)
    is_varied = len(np.unique(turns)) > 4 * _MOST_LEVELS
    return bool(is_varied and min(forwards, backwards) > max(2, across / 2) and np.median(abs(steps)) < 0.1)


def with_totals(
    columns: Sequence[Column], values: Array, rows: Array, series: Array, told: Collection[str]
) -> list[Column]:
    """With the running totals marked. `rows` are in order of time within their `series`, which is sorted."""
    found, head = list(columns), values[rows[:_GLANCE]]
    with np.errstate(invalid="ignore"):
        falls = ((head[1:] < head[:-1]) & (np.diff(series[:_GLANCE]) == 0)[:, None]).sum(0)
    for at in np.flatnonzero(falls <= 1).tolist():
        if (column := found[at]).kind in (Kind.AMOUNT, Kind.WHOLE) and column.name not in told:
            seen = np.flatnonzero(~np.isnan(ordered := values[rows, at]))
            steps = np.diff(ordered[seen])[np.diff(series[seen]) == 0]
            if np.sum(steps > 0) >= 2 * _EVIDENCE + 100 * np.sum(steps < 0):  # a meter is reset now and then
                found[at] = replace(column, kind=Kind.TOTAL, keeps_mean=column.keeps_mean or column.kind is Kind.AMOUNT)
    return found


def constant_within(values: Array, subjects: Array) -> Array:
    """Which columns differ between subjects, numbered from 0, and never within one.

    A column that is given once for most subjects, such as a height at the first visit, counts too.
    """
    order = np.argsort(subjects, kind="stable")[:_JUDGED_ROWS]
    starts, rows = np.flatnonzero(np.diff(subjects[order], prepend=-1)), values[order]
    low, high = np.fmin.reduceat(rows, starts), np.fmax.reduceat(rows, starts)
    n_subjects, n_values = (low == low).sum(0), (rows == rows).sum(0)
    is_once = (n_values == n_subjects) & (2 * n_subjects > max(len(starts), _EVIDENCE)) & (2 * len(starts) <= len(rows))
    differ = np.fmax.reduce(high) > np.fmin.reduce(low)
    return ~(high > low).any(0) & differ & ((n_values - n_subjects >= _EVIDENCE) | is_once)


def find_absences(columns: Sequence[Column], values: Array, groups: Array | None) -> list[Absence]:
    """Where the column's rate of observation elsewhere would have given many values."""
    levelled = [at for at, column in enumerate(columns) if 1 < len(column.levels) < 127][:_MOST_GROUPINGS]
    groupings: list[tuple[int | None, Array, Array]] = [
        (at, np.array(columns[at].levels), values[:, at]) for at in levelled
    ]
    if groups is not None and 1 < len(labels := np.unique(groups)) <= _MOST_GROUPINGS:
        groupings.append((None, labels, groups))
    if not groupings or len(values) > 64 * _JUDGED_ROWS:
        return []
    seen = values == values
    gappy = np.flatnonzero((counts := seen.sum(0)) < len(values))
    bits, widest = np.packbits(seen[:, gappy], axis=1), dict[int, tuple[int, list[Absence]]]()
    for by, levels, cells in groupings if len(gappy) else ():
        codes = np.searchsorted(levels, cells).astype(np.int8)  # a gap comes last
        order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
        present = np.flatnonzero(sizes)
        ever = np.bitwise_or.reduceat(bits.take(order, 0), (sizes.cumsum() - sizes)[present])
        size = sizes[present, None]
        is_clear = (size * counts[gappy] >= _EVIDENCE * (len(values) - size)) & (size >= _EVIDENCE)
        is_absent = is_clear & (np.unpackbits(ever, axis=1, count=len(gappy)) == 0) & (present < len(levels))[:, None]
        for col in np.flatnonzero(is_absent.any(0)).tolist():
            at, absent = int(gappy[col]), present[is_absent[:, col]]
            if (n_gaps := sizes[absent].sum()) > widest.get(at, (0, []))[0]:  # the grouping that accounts for most
                widest[at] = n_gaps, [Absence(at, by, level) for level in levels[absent].tolist()]
    return [absence for at in sorted(widest) for absence in widest[at][1]]
