"""Which columns are no measurements, and only label the rows: text, counters, ids and times.

The values decide. A name settles only what they leave open: whether whole numbers are ids, and rising ones times.
"""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.schema.censoring import are_censored
from rankfold.schema.containers import Container
from rankfold.schema.dates import are_unix_times, read_clock, read_dates
from rankfold.schema.kinds import Kind

ID_NAME = re.compile(
    r"(?i:idx|row.?names?|unnamed: ?0|#|(.*[ _.-])?(id|uuid)|id[ _.-].*"
    r"|(user|item|sample|patient|subject|serial|record|row|case)[ _.-]?(id|no\.?|nr\.?|number))|.*[a-z](ID|Id)"
)
_NUMBERED_NAME = re.compile(  # also given to measurements, and to a yes or no
    r"(?i:index|row|key|zip|(zip|post|postal).?code|phone|no\.|nr\.?|.*[ _-](no\.|nr\.?|code)|code|barcode|serial|ean"
    r"|sku|isbn|respondent|participant|subject|patient|sample|site|station|device|store|batch|rep|replicate|plot)"
    r"|.*[a-z][ _-]?No"
)
_DATE_NAME = re.compile(r"(?i)(.*[ _.-])?(date|datum|datetime|time.?stamp)([ _.(-].*)?")
_TIME_NAME = re.compile(
    r"t|(?i:(time|zeit|year|month|week|day|hour|minute|second|epoch|tick|step)s?( ?[(\[].*|_m?s|_h)?)"
)
_ACCOUNTANTS_NEGATIVE = r"^(?:\([0-9]+[.,][0-9.,]+\)|[0-9]+[.,][0-9.,]+-)$"  # to be refused, not set aside as text
_FEWEST_TO_COUNT = 10  # in a shorter column, 1, 2, 3 may well be data
_EXPECTED_TIES = 10  # so many fail to happen by chance once in 20,000 times
_LEAST_SERIAL = 1e4  # of a spreadsheet's count of days
_VARIED = 5  # distinct numbers, or words
_GLANCE = 64  # rows, which rule out most columns cheaply


def names_a_time(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(name) or _DATE_NAME.fullmatch(name))


def are_whole(values: Array) -> Array:
    """For each column: whether it holds nothing but whole numbers and gaps."""
    whole = np.ones(values.shape[1], bool)
    for rows in np.split(values, range(_GLANCE, len(values), 1 << 16)):
        if not whole.any():
            break
        part = rows[:, whole]
        whole[whole] = ((part == np.rint(part)) | np.isnan(part)).all(0)
    return whole


def find_labels(table: Container, values: Array, is_text: Array) -> dict[int, Kind]:
    """`values` and `is_text` have all the table's columns."""
    stored, kinds = table.stored, dict[int, Kind]()
    if not (stored or table.has_labels):
        return kinds
    n_numbers, n_words = (values == values).sum(0), is_text.sum(0)
    for at in sorted({*stored, *np.flatnonzero(n_words).tolist()}):
        if (kind := stored.get(at, Kind.WHOLE)) not in (Kind.WHOLE, Kind.TEXT):
            kinds[at] = kind
        elif (kind is Kind.TEXT or n_words[at]) and _is_text(table.cells(at), values[:, at], is_text[:, at], kind):
            kinds[at] = Kind.TIME if _are_dates(table.cells(at)) else Kind.TEXT
    if not table.has_labels:
        return kinds
    with np.errstate(all="ignore"):
        whole, head = are_whole(values), values[:_GLANCE]
        is_huge = (abs(head) >= 2**53).sum(0) > (abs(head) < 2**53).sum(0)
        for at, name in enumerate(table.titles):
            if at not in kinds and whole[at]:
                is_named = ID_NAME.fullmatch(name) or (_NUMBERED_NAME.fullmatch(name) and (values[:, at] > 1).any())
                if is_named or (is_huge[at] and _loses_digits(table.cells(at))):
                    kinds[at] = Kind.ID
        timely = [at for at, name in enumerate(table.titles) if at not in kinds and names_a_time(name)]
        for n_labels in (0, 8):  # an hour rises within its day, and a week within its patient
            timely = [at for at in timely if at not in kinds]
            labels = [table.cells(at) for at in list(kinds)[:n_labels] if timely]
            kinds |= {at: Kind.TIME for at in timely if _is_clock(table.titles[at], values[:, at], labels)}
        for at in {0, *np.flatnonzero(whole).tolist()} - kinds.keys():
            if numbering := _numbering(values[:, at], at == 0, whole[at]):
                kinds[at] = numbering
    if all(at in kinds for at in np.flatnonzero(n_numbers)):  # formulas that follow no measurement are the data
        return {at: kind for at, kind in kinds.items() if kind is not Kind.FORMULA or not n_numbers[at]}
    return kinds


def _is_text(cells: pl.Series, numbers: Array, is_word: Array, stored: Kind) -> bool:
    """Varied numbers with a word or two, such as `ND`, are measurements however common the words are."""
    if not (count := int(np.count_nonzero(numbers == numbers))):
        return True
    is_word = is_word.copy()
    words = cells.filter(is_word).cast(pl.String)
    is_word[is_word] = ~(are_censored(words) | words.str.contains(_ACCOUNTANTS_NEGATIVE).to_numpy())
    n_words, is_varied = cells.filter(is_word).n_unique(), len(np.unique(numbers)) > _VARIED
    if stored is Kind.TEXT:  # numbers that were made text on purpose have no word among them
        return not (is_varied and n_words <= 2 and count < (cells != "").sum())
    # Among few numbers, a repeated word such as `3+` is one more level.
    if not is_varied and is_word.sum() > 2 * n_words > 0 and cells.filter(is_word).str.contains("^[0-9]").all():
        return True
    return n_words > _VARIED or (is_word.sum() > count and not (is_varied and n_words <= 2))


def _are_dates(cells: pl.Series) -> bool:
    head = cells.filter(cells != "").head(_GLANCE)
    return len(head) > 0 and any(np.isfinite(times).mean() > 0.5 for times in (*read_dates(head), read_clock(head)))


def _loses_digits(cells: pl.Series) -> bool:
    """Whether some are whole numbers that were never floats, as 1e18 written in full was."""
    texts = (text for text in map(str, cells.head(_GLANCE)) if re.fullmatch("-?[0-9]{16,40}", text))
    return any(int(text) not in (float(text), Decimal(repr(float(text)))) for text in texts)


def _is_clock(name: str, column: Array, labels: Sequence[pl.Series]) -> bool:
    """Of a column that is named as a time. An unordered hour of the day, or a model year, is a measurement."""
    if not len(known := np.flatnonzero(column == column)) or are_unix_times(column[known]):
        return True
    if _DATE_NAME.fullmatch(name) and column[known].min() > _LEAST_SERIAL:
        return True
    steps = np.diff(column[known])
    runs = (steps[np.diff(label.rle_id().to_numpy()[known]) == 0] for label in labels)
    return _run_one_way(steps) or any(np.count_nonzero(run) >= _FEWEST_TO_COUNT and _run_one_way(run) for run in runs)


def _run_one_way(steps: Array) -> bool:
    """Mostly, since each series in a file starts again."""
    return bool(min(np.sum(steps > 0), np.sum(steps < 0)) <= 0.1 * np.count_nonzero(steps))


def _numbering(column: Array, is_first: bool, is_whole: bool) -> Kind | None:
    known = np.flatnonzero(np.isfinite(column))
    numbers, is_full = column[known], len(known) == len(column)
    if len(steps := np.diff(numbers)) + 1 < _FEWEST_TO_COUNT:
        return None
    if is_first and is_full and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-6, atol=0):
        return Kind.COUNTER
    if not is_whole:
        return None
    if 2 * len(known) > len(column) and np.mean(steps == np.diff(known)) > 0.8:
        return Kind.COUNTER
    low, high = numbers.min(), numbers.max()
    is_date = 19000101 <= low < high <= 21001231 and np.all((numbers % 100 <= 31) & (numbers // 100 % 100 <= 12))
    if is_date or (is_full and are_unix_times(numbers) and _run_one_way(steps)):
        return Kind.TIME
    # Measurements this close together would tie, as the numbers of a filtered table's rows do not.
    room = len(numbers) * max(1, is_first * len(numbers) / (2 * _EXPECTED_TIES))
    return Kind.ID if is_full and high - low < room and len(np.unique(numbers)) == len(numbers) else None
