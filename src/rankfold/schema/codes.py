"""Words and numbers that stand for "missing", such as `NA` and -9999, and must not be fitted as data."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.errors import InputError
from rankfold.schema.columns import find_columns
from rankfold.schema.limits import extremes

if TYPE_CHECKING:
    import polars as pl

Code = float | str

DASHES = "-", "--", "---", "–", "—"
_GAP_WORDS = (
    *("", "na", "n/a", "n.a.", "nan", "-nan", "null", "missing", "<na>", r"\n"),
    *("?", ".", "..", *DASHES),
    *("#n/a", "#na", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"),
)
_CUSTOMARY = re.compile(r"-9|-?99+(\.9+)?|-999\.25|-(777|888)\d?|-?3276[78]|65535|-?214748364[78]|-?[\d.]+e\+(20|3\d)")
_REPEATS, _COUNTED_ROWS = 3, 2048
_SCALE_CODES, _SCALE_TOP = (8, 9), 5  # "don't know" and "no answer", in a survey with answers up to 5
_THIN_END = 0.025  # a count's largest value is rarer than this, and a scale's is not


def are_gaps(cells: "pl.Series", more: Iterable[str] = ()) -> Array:
    """Among numbers. `None` is Python's gap, but `none` and `nil` are what people write for zero."""
    words = [*_GAP_WORDS, *(word.strip().lower() for word in more)]
    return (cells.str.to_lowercase().is_in(words) | (cells == "None")).to_numpy()


def is_gap(word: str) -> bool:
    """`are_gaps`, for one cell."""
    return word.lower() in _GAP_WORDS or word == "None"


def as_codes(given: Iterable[Code]) -> Array:
    """The numbers among the values of a setting."""
    codes = []
    for code in given:
        with suppress(ValueError):
            codes.append(float(str(code).replace(",", ".")))
    return np.array(codes)


def is_code(values: Array, codes: ArrayLike) -> Array:
    """Which values are among these codes, also as float32 stores them: there -99.9 is not -99.9."""
    with np.errstate(over="ignore"):
        narrow = np.asarray(codes, float).astype(np.float32)
    return np.isin(values, np.append(codes, narrow[np.isfinite(narrow)]))


def is_customary_code(values: Array) -> Array:
    """Which values are written as codes are: 99, -9999, 65535, 1e20 and the like."""
    large = np.unique(values[(abs(values) >= 9) & np.isfinite(values)])
    candidates = large[(large == large.round()) | (np.floor(abs(large)) % 10 == 9)]
    return np.isin(values, [value for value in candidates if _CUSTOMARY.fullmatch(_text(value))])


def split_code(text: str) -> tuple[str, str]:
    """The columns, if any, and the code of `[COLUMNS=]CODE`."""
    columns, _, code = text.rpartition("=")
    return (columns, code) if columns.strip("<>= ") else ("", text)


def column_codes(source: str, names: Sequence[str], missing: Iterable[str]) -> list[tuple[int, float]]:
    """The columns and numbers of each `--missing COLUMN=NUMBER`."""
    return [
        (at, code)
        for columns, number in map(split_code, missing)
        if columns
        for code in as_codes([number])
        for at in find_columns(source, names, [columns], "--missing")
    ]


def find_codes(values: Array, keep: Sequence[Code] = ()) -> dict[float, int]:
    """Each value that is plainly a code, with the first column that shows it."""
    kept, found = as_codes(keep), dict[float, int]()
    if "all" in keep or not values.size:
        return found
    for ends in extremes(values):
        customary = is_customary_code(ends)
        is_piled = (abs(ends) >= 9) & ((values[:: 1 + len(values) // _COUNTED_ROWS] == ends).sum(0) >= _REPEATS)
        is_whole = (ends == ends.round()) & (ends != 0)
        suspect = (customary | is_piled | is_whole) & np.isfinite(ends) & ~is_code(ends, kept)
        for at in np.flatnonzero(suspect).tolist():
            column, code = values[:, at], ends[at]
            may_be_one = code not in found and (customary[at] or np.count_nonzero(column == code) >= _REPEATS)
            if may_be_one and _stands_apart(column, code, customary[at]):
                found[float(code)] = at
    return found


def refuse_codes(
    values: Array,
    keep: Sequence[Code],
    place: Callable[[int, int], str],
    counts: Mapping[float, int] | None = None,
    *,
    flags: bool = True,
    columns: Sequence[object] | None = None,
) -> None:
    """Stop at a code, naming the way out as `flags` or as keywords. `place(row, column)` words where a cell is.

    If `values` are a sample, `counts` says how often the whole has its lowest and its highest value. `columns`
    are what the user calls the columns in a setting.
    """
    if not (found := find_codes(values, keep)):
        return
    code, column = next(iter(found.items()))
    count = counts[code] if counts else int(np.sum(values == code))
    scopes = {_text(code): _scope(values, code, columns) for code in found}
    if flags:
        texts = (f"{','.join(map(str, scope))}={text}".removeprefix("=") for text, scope in scopes.items())
        missing = " ".join(f"--missing={shlex.quote(text)}" for text in texts)
        kept = " ".join(f"--keep={text}" for text in scopes)
    else:
        listing, scope = f"[{', '.join(scopes)}]", scopes[_text(code)]
        by_column = ", ".join(f"{name!r}: {_text(code)}" for name in scope)
        missing, kept = f"missing={{{by_column}}}" if scope else f"missing={listing}", f"keep={listing}"
    raise InputError(
        f"{place(int(np.argmax(values[:, column] == code)), column)} holds {_text(code)}, which looks like a code "
        f"for a missing value: it lies far from the column's other values, and occurs {counted(count, 'time')}. "
        f"Add {missing} to treat it as a gap, or {kept} if it is real data."
    )


def _scope(values: Array, code: float, columns: Sequence[object] | None) -> list[object]:
    """The columns that use the code, if others have it in the midst of their values, where it is data."""
    holds = (values == code).any(0)
    amid = holds & (np.fmin.reduce(values) < code - 2) & (np.fmax.reduce(values) > code + 2)
    return [columns[at] for at in np.flatnonzero(holds & ~amid).tolist()] if columns and amid.any() else []


def _text(code: float) -> str:
    was_float32 = (abs(code) < 1e6 or 1e19 < abs(code) < 3e38) and float(np.float32(code)) == code
    return str(np.float32(code) if was_float32 else code).removesuffix(".0")


def _stands_apart(column: Array, code: float, customary: bool) -> bool:
    if column.size > 1 << 20:  # a million values show the spread as well as all of them
        column = column[:: column.size >> 19]
    sound = column[(column != code) & np.isfinite(column)]
    rest = np.unique(sound).astype(float)
    if code in _SCALE_CODES and len(answers := np.setdiff1d(rest, _SCALE_CODES)) > 1:
        at_top = np.sum(sound == answers[-1])
        is_count = answers[0] == 0 and len(answers) > 2 and at_top < _THIN_END * len(sound)
        if np.isin(answers, range(_SCALE_TOP + 1)).all() and at_top >= _REPEATS and not is_count:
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
        if customary and not lone_negative:  # a skewed column reaches a cap of its own width, such as 99999, by itself
            mean = np.mean(abs(sound.astype(float) - code))
            skew = (mean - gap) / (distances[-1] - mean)
            return bool(gap + spread > spread * np.clip(skew / 2, 2, 10))
        if customary:
            return bool(gap > spread or code <= -99 or gap > 5 * nearby)
        # Below a scale that starts at 1, with no 0 between.
        if -9 < code < 0 and rest[0] >= 1 and (code == -1 or rest[-1] <= 10):
            return True
        return bool((gap > 5 * nearby and len(rest) >= 10) if lone_negative else (gap > 5 * spread and abs(code) >= 9))
