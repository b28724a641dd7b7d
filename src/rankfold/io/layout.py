"""From the first lines of a table: its separator, its header, and where its data starts."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.io.fields import split_fields, split_records, trimmed
from rankfold.io.numbers import PERCENTAGE, classify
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


def head_length(widths: Sequence[int] | Array, options: ReadOptions) -> int:
    """How many lines to judge a file by, given the cells in its first ones: fewer, if they are very long."""
    skip = options.skip or 0
    enough = np.flatnonzero(np.cumsum(widths[skip:]) > 100 * _HEAD_CELLS)
    return skip + (int(np.clip(enough[0] + 1, 8, HEAD_LINES)) if len(enough) else HEAD_LINES)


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
        cells = trimmed(fields.list.head(_HEAD_CELLS).explode())
        is_number, is_gap = classify(cells, options)
        evenness = np.bincount(widths)[2:].max() / len(widths)
        scores[separator] = evenness + is_number.sum() / max(1, np.sum(~is_gap))
        if is_blank and scores.keys() & {",", "|"}:  # `ann,Alien 3` is not `ann,Alien` and a number
            scores[separator] -= np.sum(cells.str.contains(r"\S[,|]|[,|]\S").to_numpy() & ~is_number) / len(widths)
    return max(scores, key=scores.__getitem__, default=",")


def find_layout(rows: Sequence[list[str]], options: ReadOptions, is_name: NameTest | None = None) -> Layout | None:
    """Tell titles, header and units from data, by where the numbers start. None if every row is empty.

    `is_name` knows a header by its words, for files such as pairs of ids that need hold no number.
    """
    used = [at for at, row in enumerate(rows) if at >= (options.skip or 0) and any(row)]
    if not used:
        return None
    head = _Head([rows[at] for at in used], options)
    first = 0
    if options.skip is None:
        first = int(np.argmin(head.is_title(stands_apart=np.diff(used, append=used[-1] + 1) > 1)))
    header = None if options.header is False else head.find_header(is_name, at_top=options.skip is not None)
    if header is None and options.header:
        header = first
    if header is None:
        return Layout(None, used[first], head.width, head.width, first)
    last = header
    while last + 1 < min(len(used), header + 3) and head.is_units(last + 1):
        last += 1
    names = _aligned(head.rows[header], head.width, head.rows_are_labelled)
    least = max((at + 1 for at, name in enumerate(names) if name), default=len(names))
    return Layout(names, used[last] + 1, len(names), least, last)


class _Head:
    """The first rows that are not empty, each judged against the later half of them, which is taken to be data."""

    def __init__(self, rows: list[list[str]], options: ReadOptions) -> None:
        self.rows, later = rows, slice(len(rows) // 2, None)
        self.lengths = np.array([len(row) for row in rows])
        self.width: int = Counter(self.lengths[later].tolist()).most_common(1)[0][0]
        seen = min(self.width, _HEAD_CELLS)
        cells = pl.Series([cell for row in rows for cell in (row[:seen] + [""] * seen)[:seen]], dtype=pl.String)
        is_number, is_gap = (kind.reshape(-1, seen) for kind in classify(cells, options))
        is_share = cells.str.contains(PERCENTAGE).to_numpy().reshape(-1, seen)
        is_number = is_number | (is_share & is_share[later].any(0))  # above plain numbers, `95%` is a name
        is_number, is_text = is_number & ~is_gap, ~is_number & ~is_gap
        numeric = is_number[later].sum(0) >= is_text[later].sum(0)
        self.n_numeric, self.rows_are_labelled = int(numeric.sum()), bool(is_text[later, 0].all())
        # For each row: its numbers, and its words, in the columns where numbers belong.
        self.numbers, self.words = is_number[:, numeric].sum(1), is_text[:, numeric].sum(1)
        self.has_number = is_number.sum(1) > 0
        self.counts = np.array([len(row) - row.count("") for row in rows])
        self.usual = self.counts[later].max()
        self.is_wide = (self.counts > max(2, self.usual // 2)) | (self.counts >= self.usual)
        self.is_comment = np.array([row[0].startswith("#") for row in rows]) & is_text[:, 0]
        self.is_data = (self.numbers > 0) & (self.numbers >= self.words) & ~self.is_comment

    def find_header(self, is_name: NameTest | None, *, at_top: bool) -> int | None:
        rows, full = self.rows, np.flatnonzero(self.is_data & self.is_wide)
        first_data = int(full[0]) if len(full) else len(rows)
        above = range(1 if at_top else min(first_data + 1, len(rows)))
        named = [k for k in above if is_name and not self.numbers[k] and self.is_wide[k] and any(map(is_name, rows[k]))]
        worded = [k for k in above if self.words[k] > self.numbers[k] and 2 * self.counts[k] >= self.usual]
        surplus = self.lengths - self.width
        if fitting := [k for k in named or worded if not self.is_comment[k] or surplus[k] in (0, 1)]:
            # Of group names, column names and units, the column names are the most varied.
            return max(fitting, key=lambda k: (abs(surplus[k]) < 2, not self.numbers[k], len(set(rows[k]) - {""})))
        if is_name:
            return None
        if not self.has_number.any():
            return 0
        return first_data if first_data in above and _numbers_as_names(rows[first_data:]) else None

    def is_title(self, stands_apart: Array) -> Array:
        """Without a header to go by, only what cannot be a row is a title."""
        short = self.lengths < self.width
        return self.is_comment | (short & stands_apart) | (~self.is_data & ~self.is_wide & (short | (self.words > 0)))

    def is_units(self, at: int) -> bool:
        """Units, or a rule, below the names."""
        if self.numbers[at] or self.width == 1:
            return False
        return not "".join(self.rows[at]).strip("-=: ") or bool(self.words[at] and self.n_numeric > 1)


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
