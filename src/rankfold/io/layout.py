"""From the first lines of a table: its separator, its header, and where its data starts."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.arrays import Array
from rankfold.io.fields import split_fields, split_records, trimmed
from rankfold.io.numbers import classify
from rankfold.io.options import SPACES, ReadOptions

HEAD_LINES = 64
_HEAD_CELLS = 2048  # of each row, which is plenty to tell a header by
_SEPARATORS = ("\t", "::", ";", ",", "|", SPACES, " ")  # a tie goes to the earlier
NameTest = Callable[[str], bool]


class Layout(NamedTuple):
    """The data starts at record `start`. A row has `width` fields, and may leave out unnamed ones after `least`."""

    header: list[str] | None
    start: int
    width: int
    least: int
    n_titles: int  # other lines above the data that are not empty

    @property
    def names(self) -> list[str]:
        return [name or f"column {at + 1}" for at, name in enumerate(self.header or [""] * self.width)]


def find_separator(head: str, options: ReadOptions) -> str:
    """The mark that cuts the lines most evenly, and into most numbers. A sniffer falls for decimal commas."""
    if told := re.match(r'"?sep=([^"\r\n])"?\r?\n', head):
        return told[1]
    scores: dict[str, float] = {}
    for separator in _SEPARATORS:
        is_blank = separator in (SPACES, " ")
        if (is_blank and scores.keys() & {"\t", "::", ";"}) or not (is_blank or separator in head):
            continue
        records = split_records(head, separator).slice(options.skip or 0)
        fields = split_fields(records.filter(records.str.strip_chars() != ""), separator, '"' in head)
        widths = fields.list.len().to_numpy()
        if np.sum(widths[len(widths) // 2 :] > 1) * 2 < max(1, len(widths) - len(widths) // 2):
            continue
        is_number, is_gap = classify(trimmed(fields.list.head(_HEAD_CELLS).explode()), options)
        evenness = np.bincount(widths)[2:].max() / len(widths)
        scores[separator] = evenness + is_number.sum() / max(1, np.sum(~is_gap))
    return max(scores, key=scores.__getitem__, default=",")


def find_layout(rows: Sequence[list[str]], options: ReadOptions, is_name: NameTest | None = None) -> Layout | None:
    """Tell titles, header and units from data, by where the numbers start. None if every row is empty.

    `is_name` knows a header by its words, for files such as pairs of ids that need hold no number.
    """
    used = [at for at, row in enumerate(rows) if at >= (options.skip or 0) and any(row)]
    if not used:
        return None
    later = slice(len(used) // 2, None)
    width = Counter(len(rows[at]) for at in used[later]).most_common(1)[0][0]
    is_number, is_text = _kinds([rows[at] for at in used], min(width, _HEAD_CELLS), options)
    numeric = is_number[later].sum(0) >= is_text[later].sum(0)
    numbers, words = is_number[:, numeric].sum(1), is_text[:, numeric].sum(1)
    counts = np.array([sum(map(bool, rows[at])) for at in used])
    is_wide = (counts > max(2, counts[later].max() // 2)) | (counts >= counts[later].max())
    is_comment = np.array([rows[at][0].startswith("#") for at in used]) & is_text[:, 0]
    is_data = (numbers > 0) & (numbers >= words) & ~is_comment
    first_data = int(np.argmax(is_data & is_wide)) if (is_data & is_wide).any() else len(used)

    above = range(1 if options.skip is not None else min(first_data + 1, len(used)))
    named = [k for k in above if is_name and not numbers[k] and is_wide[k] and any(map(is_name, rows[used[k]]))]
    worded = [k for k in above if words[k] > numbers[k] and 2 * counts[k] >= counts[later].max()]
    fitting = [k for k in named or worded if not is_comment[k] or len(rows[used[k]]) - width in (0, 1)]
    # Of group names, column names and units, the column names are the most varied.
    header = max(
        fitting, key=lambda k: (abs(len(rows[used[k]]) - width) < 2, len(set(rows[used[k]]) - {""})), default=None
    )
    if header is None and not is_name:
        if len(used) == 1 and not is_number.any():
            header = 0
        elif first_data in above and _numbers_as_names([rows[at] for at in used[first_data:]]):
            header = first_data
    first = 0
    if options.skip is None:  # without a header, only what cannot be a row is a title
        is_title = is_comment | (~is_data & ~is_wide & ((words > 0) | [len(rows[at]) < width for at in used]))
        is_title |= [bool(any(row := rows[at]) and len(row) < width and at + 1 not in used) for at in used]
        first = int(np.argmin(is_title))
    if options.header is not None:
        header = None if not options.header else first if header is None else header
    if header is None:
        return Layout(None, used[first], width, width, first)
    last = header
    while last + 1 < min(len(used), header + 3) and words[last + 1] and not numbers[last + 1] and numeric.sum() > 1:
        last += 1  # units, or a rule
    names = _aligned(rows[used[header]], width, bool(is_text[later, 0].all()))
    least = max((at + 1 for at, name in enumerate(names) if name), default=len(names))
    return Layout(names, used[last] + 1, len(names), least, last)


def _kinds(rows: Sequence[list[str]], width: int, options: ReadOptions) -> tuple[Array, Array]:
    cells = [cell for row in rows for cell in (row[:width] + [""] * width)[:width]]
    is_number, is_gap = classify(pl.Series(cells, dtype=pl.String), options)
    return (is_number & ~is_gap).reshape(-1, width), (~is_number & ~is_gap).reshape(-1, width)


def _aligned(names: list[str], width: int, rows_are_labelled: bool) -> list[str]:
    if names[0] == "#" and len(names) == width + 1:  # as NumPy writes it
        return names[1:]
    if len(names) == width - 1 and rows_are_labelled:  # as R writes it
        return ["", *names]
    return [names[0].removeprefix("# "), *names[1:]]


def _numbers_as_names(rows: Sequence[list[str]]) -> bool:
    """Whether the first row is years, wavelengths or column numbers: in order, as the rows below it are not."""

    def ordered(row: list[str]) -> list[float]:
        cells = pl.Series(row[:_HEAD_CELLS], dtype=pl.String).str.replace(",", ".").cast(pl.Float64, strict=False)
        values = cells.drop_nulls().drop_nans().to_list()
        return values if all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values)) else []

    names = ordered(rows[0])
    if len(names) < 2 or len(rows) < 2 or not all(rows[0][1:]):
        return False
    if all(name.is_integer() and 1800 <= name <= 2200 for name in names) or names == list(range(len(names))):
        return not any(abs(value - names[-1]) < 1 and len(names) == 2 for value in ordered(rows[1])[-1:])
    in_order = sum(len(ordered(row)) >= len(names) - 1 for row in rows[1:])
    return len(names) >= (3 if len(names) < len(rows[0]) else 6) and 10 * in_order < len(rows) - 1 >= 5
