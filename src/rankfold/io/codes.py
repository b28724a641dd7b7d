"""Numbers that stand for "missing", such as -200 or 9999, and must not be fitted as data."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.errors import InputError
from rankfold.io.numbers import as_codes, is_code
from rankfold.io.options import ReadOptions
from rankfold.schema.columns import find_columns

_CUSTOMARY = re.compile(r"-9|-?99+(\.9+)?|-999\.25|-(777|888)\d?|-?3276[78]|65535|-?214748364[78]|-?[\d.]+e\+(20|3\d)")
_REPEATS = 3
_SCALE_CODES, _SCALE_TOP = (8, 9), 5  # "don't know" and "no answer", in a survey with answers up to 5


def column_codes(source: str, names: Sequence[str], options: ReadOptions) -> list[tuple[int, float]]:
    """The columns and numbers of each `--missing COLUMN=NUMBER`."""
    parts = (text.rpartition("=") for text in options.missing)
    return [
        (at, code)
        for columns, _, number in parts
        if columns.strip("<>= ")
        for code in as_codes([number])
        for at in find_columns(source, names, [columns], "--missing")
    ]


def refuse_codes(
    values: Array,
    options: ReadOptions,
    place: Callable[[int, int], str],
    extremes: Mapping[float, int] | None = None,
    *,
    columns: Array | None = None,
) -> None:
    """Stop at a value that is plainly a code. `place(row, column)` words where a cell is.

    If `values` are a sample, `extremes` says how often the whole has its lowest and its highest value. `columns`
    are the places of a table's columns in its file.
    """
    kept, found = as_codes(options.keep), {}
    for ends in (np.fmin.reduce(values), np.fmax.reduce(values)):
        counts = (values == ends).sum(0)
        customary = np.isin(ends, [end for end in np.unique(ends[abs(ends) >= 9]) if _CUSTOMARY.fullmatch(_text(end))])
        suspect = (customary | ((counts >= _REPEATS) & (ends == ends.round()) & (ends != 0))) & ~is_code(ends, kept)
        for column in np.flatnonzero(suspect).tolist():
            if ends[column] not in found and _stands_apart(values[:, column], ends[column], customary[column]):
                found[ends[column]] = column
    if found:
        code, column = next(iter(found.items()))
        count = extremes[float(code)] if extremes else int(np.sum(values == code))
        missing = " ".join(f"--missing={shlex.quote(_scope(values, code, columns) + _text(code))}" for code in found)
        keep = " ".join(f"--keep={_text(code)}" for code in found)
        raise InputError(
            f"{place(int(np.argmax(values[:, column] == code)), column)} holds {_text(code)}, which looks like a code "
            f"for a missing value: it lies far from the column's other values, and the file has it "
            f"{counted(count, 'time')}. Add {missing} to treat it as a gap, or {keep} if it is real data."
        )


def _scope(values: Array, code: float, columns: Array | None) -> str:
    """`3,4=`, if other columns have the code in the midst of their values, where it is data."""
    holds = (values == code).any(0)
    amid = holds & (np.fmin.reduce(values) < code - 2) & (np.fmax.reduce(values) > code + 2)
    return "" if columns is None or not amid.any() else ",".join(map(str, columns[holds & ~amid] + 1)) + "="


def _text(code: float) -> str:
    was_float32 = abs(code) < 1e6 and float(np.float32(code)) == code
    return str(np.float32(code) if was_float32 else code).removesuffix(".0")


def _stands_apart(column: Array, code: float, customary: bool) -> bool:
    if column.size > 1 << 20:  # a million values show the spread as well as all of them
        column = column[:: column.size >> 19]
    rest = np.unique(column[(column != code) & ~np.isnan(column)]).astype(float)
    if code in _SCALE_CODES and len(answers := np.setdiff1d(rest, _SCALE_CODES)) > 1:
        is_scale = np.isin(answers, range(_SCALE_TOP + 1)).all() and np.sum(column == answers[-1]) >= _REPEATS
        if is_scale:
            return True
    if len(rest) < (2 if customary else 5):
        return False
    if abs(code) in (9, 99, 999):  # 98 and 99 are often used together, and would hide each other
        others = rest[abs(rest - code) > 2]
        if len(others) > 1 and (others[0] >= 1 if code == -9 else abs(others - code).min() > 10):
            rest = others
    with np.errstate(over="ignore"):
        distances = np.sort(abs(rest - code))
        gap, spread, nearby = distances[0], rest[-1] - rest[0], distances[:5][-1] - distances[0]
        lone_negative = code < 0 <= rest[0]
        if customary:
            return bool(gap > spread or (lone_negative and (code <= -99 or gap > 5 * nearby)))
        if (
            -9 < code < 0 and rest[0] >= 1 and (code == -1 or rest[-1] <= 10)
        ):  # below a scale that starts at 1, with no 0 between
            return True
        return bool((gap > 5 * nearby and len(rest) >= 10) if lone_negative else (gap > 5 * spread and abs(code) >= 9))
