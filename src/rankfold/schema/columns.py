"""Which columns are measurements, and which only label the rows: counters, ids and times."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import listed
from rankfold.errors import InputError

TEXT, EMPTY, COUNTER, ID, TIME, IGNORED = "text", "empty", "counter", "id", "time", "--ignore"
FORMULA = "formula"

_ID_NAME = re.compile(
    r"(?i:index|idx|row|key|unnamed: ?0|#|zip|zip.?code|post.?code|postal.?code|phone|(.*[ _.-])?(id|uuid)|id[ _.-].*"
    r"|(user|item|sample|patient|subject|serial|record|row|case)[ _.-]?(id|no\.?|nr\.?|number))|.*[a-z](ID|Id)"
)
_NUMBERED_NAME = re.compile(  # an id only if its values are whole
    r"(?i:no\.|nr\.?|.*[ _-](no\.|nr\.?|code)|code|barcode|serial|ean|sku|isbn|respondent|participant|subject|patient"
    r"|sample|site|station|device|store|batch|rep|replicate|plot)|.*[a-z][ _-]?No"
)
_DATE_NAME = re.compile(r"(?i)(.*[ _.-])?(date|datum|datetime|time.?stamp)([ _.(-].*)?")
_TIME_NAME = re.compile(r"(?i)(time|zeit|year|month|week|day|hour|minute|second|epoch|tick|step)s?( ?[(\[].*|_m?s|_h)?")
_FEWEST_TO_COUNT = 10  # in a shorter column, 1, 2, 3 may well be data
_LEAST_STAMP = 19000101


def find_column(source: str, names: Sequence[str], wanted: str, flag: str) -> int:
    """The position of the column that a flag gives by name, in any case, or by its number from 1."""
    for spelling in (str, lambda name: unicodedata.normalize("NFC", name).casefold()):
        matches = [at for at, name in enumerate(names) if spelling(name) == spelling(wanted.strip())]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{source} has {len(matches)} columns named {wanted!r}. Give {flag} a column's number.")
    if re.fullmatch("[0-9]{1,9}", wanted) and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise InputError(
        f"{source} has no column {wanted!r}. Give {flag} a number from 1 to {len(names)}, "
        f"or one of: {listed(names, 20)}."
    )


def find_columns(source: str, names: Sequence[str], wanted: Sequence[str], flag: str) -> list[int]:
    """As `find_column`, for a flag that may be repeated or hold a list with commas."""
    known = {name.casefold() for name in names} if wanted else set()
    parts = (part for text in wanted for part in ([text] if text.casefold() in known else text.split(",")))
    return [find_column(source, names, part, flag) for part in parts]


def find_labels(
    names: Sequence[str], values: Array, is_text: Array, is_padded: Array, column: Callable[[int], Any]
) -> dict[int, str]:
    """`label_kinds`, with the columns of text and those of whole numbers written like `007`. `column` gives cells."""
    n_numbers, left = (~np.isnan(values)).sum(0), {}
    for at in np.flatnonzero(is_text.sum(0) > n_numbers).tolist():
        # Varied numbers with a word or two, such as `ND`, are measurements however common the words are.
        if (
            not (n_numbers[at] and len(np.unique(values[:, at])) > 5)
            or column(at).filter(is_text[:, at]).n_unique() > 2
        ):
            left[at] = TEXT
    for at in np.flatnonzero(is_padded).tolist():
        if np.array_equal(np.rint(values[:, at]), values[:, at], equal_nan=True):
            left[at] = ID
    long_ids = [at for at in find_huge(values) if at not in left and _loses_digits(column(at))]
    return left | dict.fromkeys(long_ids, ID) | label_kinds(names, values)


def find_huge(values: Array) -> list[int]:
    """The columns that are mostly too large for a float to tell one whole number from the next."""
    head = abs(values[:64])
    return list(map(int, np.flatnonzero((head >= 2**53).sum(0) > (head < 2**53).sum(0))))


def _loses_digits(cells: Any) -> bool:
    """Whether some are whole numbers that were never floats, as 1e18 written in full was."""
    texts = (text for text in map(str, cells.head(64)) if re.fullmatch("-?[0-9]{16,40}", text))
    return any(int(text) not in (float(text), Decimal(repr(float(text)))) for text in texts)


def label_kinds(names: Sequence[str], values: Array) -> dict[int, str]:
    """The columns that their names or their numbers show to be labels, and of what kind."""
    n_gaps = np.isnan(values).sum(0)
    whole, blank, integral = n_gaps == 0, n_gaps == len(values), n_gaps == 0
    for rows in (values[:64], values):  # the first rows rule out most columns cheaply
        integral[integral] = (rows[:, integral] == np.rint(rows[:, integral])).all(0)
    kinds = {}
    for at, name in enumerate(names):
        timely = _TIME_NAME.fullmatch(name) or (name == "t" and _rises(values[:, at]))  # T is a temperature
        if _ID_NAME.fullmatch(name) or (_NUMBERED_NAME.fullmatch(name) and _may_number(values[:, at])):
            kinds[at] = ID
        elif _DATE_NAME.fullmatch(name) or (timely and (whole[at] or blank[at] or _rises(values[:, at]))):
            kinds[at] = TIME
    if len(values) >= _FEWEST_TO_COUNT:
        for at in {0, *np.flatnonzero(integral).tolist()} - kinds.keys():
            if whole[at] and (kind := _counts(values[:, at], at == 0, integral[at])):
                kinds[at] = kind
        head = values[:64] - np.arange(len(values[:64]))[:, None]  # a counter with gaps is constant in this
        level = np.fmin.reduce(head)
        steady = (level == np.fmax.reduce(head)) & (abs(level) < 1e15) & (2 * n_gaps < len(values))
        for at in np.flatnonzero(steady).tolist():
            known = np.flatnonzero(abs(values[:, at]) < 1e15)
            if len(known) >= _FEWEST_TO_COUNT and np.mean(np.diff(values[known, at]) == np.diff(known)) > 0.8:
                kinds.setdefault(at, COUNTER)
    return kinds


def is_stamp(name: str, column: Array) -> bool:
    """Of a column of the kind `TIME`: whether it says when. An hour of the day or a model year is a measurement."""
    known = column[~np.isnan(column)]
    return bool(_DATE_NAME.fullmatch(name) or (known > _LEAST_STAMP).all() or (known[1:] >= known[:-1]).all())


def _may_number(column: Array) -> bool:
    """Whole numbers, other than a yes or no."""
    return np.array_equal(np.rint(column), column, equal_nan=True) and bool((column > 1).any())


def _rises(column: Array) -> bool:
    """Mostly, since each series in a file starts again."""
    known = column[~np.isnan(column)]
    return len(known) > 2 and bool(np.mean(known[1:] >= known[:-1]) > 0.9)


def _counts(column: Array, is_first: bool, integral: bool) -> str | None:
    with np.errstate(all="ignore"):
        steps, low, high = np.diff(column), column.min(), column.max()
        if integral and np.mean(steps == 1) > 0.8:
            return COUNTER
        if is_first and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-6, atol=0):
            return COUNTER
        if integral and high - low == len(column) - 1 and len(np.unique(column)) == len(column):
            return ID  # a counter, shuffled
    is_date = 19000101 <= low < high <= 21001231 and np.all((column % 100 <= 31) & (column // 100 % 100 <= 12))
    return TIME if integral and (is_date or (are_unix_times(column) and _rises(column))) else None


def are_unix_times(column: Array) -> bool:
    """From seconds to nanoseconds, since 1989."""
    low, high = column.min(), column.max()
    return any(6e8 * unit < low < high < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))
