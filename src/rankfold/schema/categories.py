"""Columns of words: which are categories, and their cells as the codes of their levels."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.codes import Code, are_gaps, as_codes, is_code
from rankfold.schema.containers import Container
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
    words, counts = table.cells(at).cast(pl.String).fill_null("").alias("word").value_counts().sort("word")
    is_gap = _are_told_gaps(words, missing)
    if stored not in _TYPED:
        customary = are_gaps(words) & ~is_gap & ~words.is_in([*map(str, keep), *_levels_like_gaps(words)]).to_numpy()
        missing, is_gap = (*missing, *words.filter(customary).str.to_lowercase()), is_gap | customary
    labels, sizes = words.filter(~is_gap).to_list(), counts.to_numpy()[~is_gap]
    if stored in (Kind.CATEGORY, Kind.ORDINAL):
        is_category = 2 * len(labels) <= max(sizes.sum(), 20)
    else:
        is_filled_in = np.average(words != "", weights=counts) >= _LEAST_GIVEN
        is_category = len(labels) > 1 and is_filled_in and np.sum(sizes == 1) <= _MOST_UNSEEN * sizes.sum()
        is_category &= not (ID_NAME.fullmatch(name) or _NOTE_NAME.fullmatch(name))
    if not (labels and (is_category or told)):
        return Column(name, Kind.TEXT if labels else Kind.EMPTY, missing=missing)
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
    cells = table.cells(at).cast(pl.String).fill_null("")
    words = cells.unique()
    known = {_same_truth(label): code for code, label in enumerate(column.labels)}
    known |= {label: code for code, label in enumerate(column.labels)}
    found = np.array([known.get(word, known.get(_same_truth(word), -1)) for word in words])
    is_gap = _are_told_gaps(words, column.missing)
    if table.stored.get(at) not in _TYPED:
        is_gap |= are_gaps(words) & ~words.is_in(_levels_like_gaps(words)).to_numpy()
    codes = cells.replace_strict(words, np.where(is_gap & (found < 0), np.nan, found)).to_numpy()
    return np.where(codes < 0, np.nan, codes), codes < 0


def as_words(column: Column, codes: Array) -> pl.Series:
    """Null where a code is NaN. In a column of numbers, each is its own word."""
    numbers = pl.Series(codes, nan_to_null=True)
    return pl.Series(column.labels).gather(numbers.cast(pl.Int64)) if column.labels else numbers.cast(pl.String)


def _same_truth(word: str) -> str:
    """Python, polars and Excel each have their own case for `true`."""
    return word.lower() if word.lower() in ("true", "false") else word


def _are_told_gaps(words: pl.Series, missing: Sequence[Code]) -> Array:
    is_word = words.str.strip_chars().str.to_lowercase().is_in(["", *(c for c in missing if isinstance(c, str))])
    return is_word.to_numpy() | np.isin(words.cast(pl.Float64, strict=False).to_numpy(), as_codes(missing))


def _levels_like_gaps(words: pl.Series) -> list[str]:
    """`None` is a kind of garage, `-` the opposite of `+`, and `NA` a continent among `EU` and `AS`."""
    others = words.filter(~are_gaps(words))
    return ["None", *["-", "--"] * ("+" in words), *["NA"] * others.str.contains("^[A-Z]{2}$").all()]
