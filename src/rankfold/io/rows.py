"""Rows of data from the records of a text file or worksheet: past the titles, and all of one width."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.errors import InputError
from rankfold.io.dialect import Dialect
from rankfold.io.fields import trimmed
from rankfold.io.layout import HEAD_LINES, Layout, NameTest, find_layout, head_length
from rankfold.io.limits import check_packing
from rankfold.io.numbers import Numbers, parse_numbers, unsure_error
from rankfold.io.options import ReadOptions


class Records(NamedTuple):
    """Every record of a stretch of the file, empty ones too: its fields as typed, and the line on which it starts."""

    fields: pl.Series
    lines: Array
    is_empty: Array
    quoted: bool

    def take(self, chosen: Array) -> "Records":
        at = np.flatnonzero(chosen)
        is_run = len(at) and at[-1] - at[0] == len(at) - 1  # then nothing is copied
        fields = self.fields.slice(at[0], len(at)) if is_run else self.fields.filter(chosen)
        return Records(fields, self.lines[chosen], self.is_empty[chosen], self.quoted)

    @classmethod
    def joined(cls, blocks: Sequence["Records"]) -> "Records":
        fields, lines, is_empty, quoted = zip(*blocks, strict=True)
        return cls(pl.concat(fields), np.concatenate(lines), np.concatenate(is_empty), any(quoted))

    def first_words(self, chosen: Array) -> pl.Series:
        """Each record's first cell that is not empty, if that is one of its first three."""
        words = trimmed(self.fields.list.first().gather(chosen), self.quoted)
        for at in (1, 2):
            if len(blank := (words == "").arg_true()):
                later = self.fields.gather(chosen[blank.to_numpy()]).list.get(at, null_on_oob=True).fill_null("")
                words = words.scatter(blank, trimmed(later, self.quoted))
        return words


class Rows(NamedTuple):
    """Rows of data, `width` fields each, as one flat series."""

    fields: pl.Series
    lines: Array
    width: int
    quoted: bool

    def cells(self, columns: Sequence[int] | Array | None = None) -> pl.Series:
        """The trimmed text of these columns, row after row."""
        return trimmed(self.as_typed(columns), self.quoted)

    def as_typed(self, columns: Sequence[int] | Array | None) -> pl.Series:
        if columns is None:
            return self.fields
        return self.fields.gather((np.arange(len(self.lines))[:, None] * self.width + np.asarray(columns, int)).ravel())


class RowReader:
    """Records in, rows of data out. A subclass supplies the records, from text or from a worksheet."""

    unit = "line"
    dialect: Dialect

    def __init__(self, name: str, records: Iterator[Records], options: ReadOptions, is_name: NameTest | None) -> None:
        self.name, self.options = name, options
        self.head: list[Records] = []
        self._previewed: tuple[pl.Series, Numbers] | None = None
        rows: list[list[str]] = []
        lengths = np.zeros(0, int)
        for block in records:
            self.head.append(block)
            lengths = np.r_[lengths, block.fields.head(HEAD_LINES + (options.skip or 0)).list.len().to_numpy()]
            wanted = head_length(lengths, options)
            cells = trimmed(block.fields.head(wanted - len(rows)).explode(), block.quoted).to_list()
            rows += [cells[start:end] for start, end in pairwise(np.r_[0, lengths[len(rows) : wanted].cumsum()])]
            if len(rows) >= wanted:
                break
        if not (layout := find_layout(rows, options, is_name)):
            raise InputError(f"{name} has nothing in its first {self.unit}s. If data follows, pass them with --skip.")
        self.layout: Layout = layout
        self.records: Iterator[Records] = chain(self.head, records)
        starts = np.concatenate([block.lines for block in self.head])
        self.first_line = starts[layout.start] if layout.start < len(starts) else starts[-1] + 1

    def batches(self) -> Iterator[Rows]:
        """The rows that are not empty. Those before a ragged line are yielded before it is reported."""
        for block in self.records:
            yield from self._data(block)

    def _data(self, block: Records) -> Iterator[Rows]:
        data = block.take(~block.is_empty & self.is_in_table(block))
        ragged = self.ragged(data)
        if (before := np.cumsum(ragged) == 0).any():
            yield self.rows(data.take(before) if ragged.any() else data)
        if ragged.any():
            raise self.ragged_error(data, int(np.argmax(ragged)))

    def is_in_table(self, block: Records) -> Array:
        return (block.lines >= self.first_line) & ~self.is_note(block)

    def rows(self, data: Records) -> Rows:
        """Records of data, squared to the table's width."""
        fields, width = data.fields, self.layout.width
        if (fields.list.len() != width).any():
            if (ragged := self.ragged(data)).any():
                raise self.ragged_error(data, int(np.argmax(ragged)))
            check_packing(self.name, int(fields.list.len().sum()), 16 * width * len(fields))
            fields = fields.list.gather(list(range(width)), null_on_oob=True)
        flat = pl.concat(chunk.explode().fill_null("") for chunk in fields.get_chunks())  # at once, it would copy them
        return Rows(flat, data.lines, width, data.quoted)

    def is_note(self, block: Records) -> Array:
        """Short lines that start with `#` or a backtick, and the header again where files were joined."""
        notes = (block.fields.list.len() < self.layout.least).to_numpy(writable=True)
        if notes.any():
            notes[notes] = block.fields.filter(notes).list.first().str.contains(r"^\s*(?:#(?:\s|$)|```)").to_numpy()
        names = self.layout.header or []
        if (at := next((at for at, name in enumerate(names) if name[:1].isalpha()), None)) is not None:
            alike = block.fields.list.get(at, null_on_oob=True).str.contains(names[at], literal=True).arg_true()
            if len(alike):
                cells = block.fields.gather(alike).list.eval(pl.element().str.strip_chars(' \t"\ufeff')).list.join("\n")
                notes[alike.to_numpy()] |= (cells == "\n".join(names)).to_numpy()
        return notes

    def numbers(self, rows: Rows, columns: Sequence[int] | Array | None = None) -> Numbers:
        """These columns as numbers, with the decimal mark carried from batch to batch."""
        return self.sure(self.parse(rows, columns), rows, columns)

    def sure(self, found: Numbers, rows: Rows, columns: Sequence[int] | Array | None) -> Numbers:
        """Refuse a cell that reads either way."""
        if found.unsure.any():
            row, at = np.argwhere(found.unsure)[0].tolist()
            column = at if columns is None else columns[at]
            raise unsure_error(self.place(rows.lines[row], column), rows.cells([column])[row])
        return found

    def parse(self, rows: Rows, columns: Sequence[int] | Array | None = None) -> Numbers:
        """As `numbers`, but cells that read either way are left to the caller."""
        previewed, self._previewed = self._previewed, None
        if previewed and previewed[0] is rows.fields:
            found = previewed[1]
            if columns is not None:
                values, is_text, decimal_comma, unsure = (part.take(columns, -1) for part in found[:4])
                found = Numbers(values, is_text, decimal_comma, unsure, found.decimal)
        else:
            found = self._parsed(rows, columns)
        self.dialect.decimal = found.decimal
        return found

    def preview(self, rows: Rows) -> Numbers:
        """As `parse`, with no effect on the dialect. If these rows are parsed next, the work is not done again."""
        self._previewed = rows.fields, self._parsed(rows, None)
        return self._previewed[1]

    def _parsed(self, rows: Rows, columns: Sequence[int] | Array | None) -> Numbers:
        fields, width, dialect = rows.as_typed(columns), rows.width if columns is None else len(columns), self.dialect
        return parse_numbers(
            fields, width, self.options, quoted=rows.quoted, separator=dialect.separator, decimal=dialect.decimal
        )

    def place(self, line: int, column: int) -> str:
        name = self.layout.header[column] if self.layout.header else ""
        return f"{self.name}, {self.unit} {line}, column {repr(name) if name else column + 1}"

    def describe_format(self) -> str:
        return str(self.dialect)

    def describe(self) -> str:
        parts = [self.describe_format()] + ["no header"] * (self.layout.header is None)
        titles = self.layout.n_titles
        return ", ".join(parts + [f"{counted(titles, self.unit)} of titles or units"] * (titles > 0))

    def ragged(self, data: Records) -> Array:
        lengths = data.fields.list.len().to_numpy()
        ragged = lengths < self.layout.least
        if (long := lengths > self.layout.width).any():
            extra = data.fields.filter(long).list.slice(self.layout.width).list.join("")
            ragged[long] = (extra.str.strip_chars(' \t"') != "").to_numpy()
        return ragged

    def ragged_error(self, data: Records, at: int) -> InputError:
        found, whose = len(data.fields[at]), "the header has" if self.layout.header else "the other lines have"
        return InputError(
            f"{self.name}, {self.unit} {data.lines[at]} has {counted(found, 'field')}, but {whose} "
            f"{self.layout.width} (read as {self.dialect}). Mend or delete that {self.unit}, or name the separator "
            "with --separator, or the lines above the header with --skip."
        )
