"""Columns of words: which are categories, and their cells as the codes of their levels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.codes import Code, as_codes, is_code, is_gap
from rankfold.schema.containers import Container, Words
from rankfold.schema.kinds import Column, Kind
from rankfold.schema.labels import ID_NAME

_NOTE_NAME = re.compile(r"(?i)(.*[ _.-])?(note|comment|remark)s?")
_TYPED = (Kind.TEXT, Kind.CATEGORY, Kind.ORDINAL)  # these have nulls for their gaps, so that `NA` is a word
# A level that occurs once tells the chance that a gap holds one not seen at all (Good and Turing).
_MOST_UNSEEN = 0.1
_MOST_NUMBERED = 30
_LEAST_GIVEN = 0.2  # in a column that is blank more often, a blank is likelier to mean "nothing"


def word_column(
    table: Container, at: int, missing: tuple[Code, ...], keep: Sequence[Code], told: Kind | list[str] | None
) -> Column:
    """A category with the words that the column holds, or else text. One that the user `told` of is never text."""
    name, stored = table.titles[at], table.stored.get(at)
    otherwise = Kind.ID if ID_NAME.fullmatch(name) else Kind.TEXT
    if told is None and stored is not Kind.CATEGORY and 2 * table.cells(at).n_unique() > max(table.n_rows, 20) + 20:
        return Column(name, otherwise, missing=missing)
    words, codes = table.words(at)
    counts, is_told = np.bincount(codes, minlength=len(words)), _told_gap(missing)
    if stored not in _TYPED:
        missing = (
            *missing,
            *sorted({word.lower() for word in _gap_words(words) if word not in keep and not is_told(word)}),
        )
        is_told = _told_gap(missing)
    labels = sorted(word for word, count in zip(words, counts, strict=True) if count and not is_told(word))
    sizes = counts[[not is_told(word) for word in words]]
    if stored in (Kind.CATEGORY, Kind.ORDINAL):
        is_category = 2 * len(labels) <= max(sizes.sum(), 20)
    else:
        is_filled_in = np.average([bool(word) for word in words], weights=counts) >= _LEAST_GIVEN
        is_category = len(labels) > 1 and is_filled_in and np.sum(sizes == 1) <= _MOST_UNSEEN * sizes.sum()
        is_named = otherwise is Kind.ID or _NOTE_NAME.fullmatch(name)
        is_category &= not is_named or {*map(_same_truth, labels)} == {"true", "false"}
    if not (labels and (is_category or told)):
        return Column(name, otherwise if labels else Kind.EMPTY, missing=missing)
    if isinstance(told, list):
        if unlisted := [label for label in labels if label not in told]:
            raise InputError(f"The levels given for {name!r} lack {unlisted[0]!r}. List them all, in order.")
        labels = told
    elif stored is Kind.ORDINAL:
        labels = [label for label in table.level_order(at) if label in labels]
    elif told is Kind.ORDINAL:
        raise InputError(f"{name!r} holds words, whose order is not known. Give its levels in order as its kind.")
    is_ordered = told is not Kind.CATEGORY and (isinstance(told, list) or stored is Kind.ORDINAL)
    kind = Kind.BINARY if len(labels) <= 2 else Kind.ORDINAL if is_ordered else Kind.CATEGORY
    return Column(name, kind, tuple(map(float, range(len(labels)))), tuple(labels), missing=missing)


def numbered_column(table: Container, at: int, column: Column) -> Column:
    """A column that was taken for an id is a category if it has a few numbers, each many times, as a batch has."""
    if table.stored.get(at) is Kind.ID or ID_NAME.fullmatch(column.name):
        return column
    numbers = table.parsed(np.array([at]))[0]
    levels = np.unique(numbers := numbers[~np.isnan(numbers) & ~is_code(numbers, as_codes(column.missing))])
    if not 1 < len(levels) <= min(_MOST_NUMBERED, len(numbers) / 10) or abs(levels).max() >= 2**53:
        return column
    return replace(column, kind=Kind.CATEGORY if len(levels) > 2 else Kind.BINARY, levels=tuple(levels.tolist()))


def level_codes(table: Container, at: int, column: Column) -> tuple[Array, Array]:
    """Each cell's code or NaN, and which cells hold a word that is none of the column's levels."""
    (words, codes), is_told = table.words(at), _told_gap(column.missing)
    known: dict[str, float] = {} if table.stored.get(at) in _TYPED else dict.fromkeys(_gap_words(words), np.nan)
    known |= {spelling: code for code, label in enumerate(column.labels) for spelling in (_same_truth(label), label)}
    found = np.array([known.get(word, np.nan if is_told(word) else known.get(_same_truth(word), -1)) for word in words])
    return np.where(found < 0, np.nan, found)[codes], (found < 0)[codes]


def as_words(column: Column, values: Array) -> Words:
    """With a negative code for NaN. In a column of numbers, each is its own word."""
    if column.labels:
        return Words(column.labels, np.nan_to_num(values, nan=-1).astype(int))
    numbers, codes = np.unique(values, return_inverse=True)
    return Words(list(map(column.spelled, numbers)), np.where(np.isnan(values), -1, codes))


def _same_truth(word: str) -> str:
    """Python, polars and Excel each have their own case for `true`."""
    return word.lower() if word.lower() in ("true", "false") else word


def _told_gap(missing: Sequence[Code]) -> Callable[[str], bool]:
    spellings = {
        "",
        *(code if isinstance(code, str) else form.format(code) for code in missing for form in ("{}", "{:.15g}")),
    }
    return lambda word: word.strip().lower() in spellings


def _gap_words(words: Sequence[str]) -> set[str]:
    """But `None` is a kind of garage, `-` the opposite of `+`, and `NA` a continent among `EU` and `AS`."""
    gaps = set(filter(is_gap, words))
    are_codes = all(re.fullmatch("[A-Z]{2}", word) for word in words if word not in gaps)
    return gaps - {"None", *["-", "--"] * ("+" in words), *["NA"] * are_codes}
