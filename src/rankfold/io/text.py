"""Delimited text, streamed: the dialect is found from the first lines, and the rest follows in batches.

reader = TextReader(Source(path), ReadOptions())
for rows in reader.batches():  # constant memory; a pipe's rows come as they arrive
    numbers = reader.numbers(rows)  # .values and .is_text, each (len(rows.lines), reader.layout.width)
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.arrays import Array
from rankfold.errors import InputError
from rankfold.io.fields import split_fields, split_records, trimmed
from rankfold.io.layout import HEAD_LINES, Layout, NameTest, find_layout, find_separator
from rankfold.io.numbers import Numbers, parse_numbers, unsure_error
from rankfold.io.options import SEPARATOR_NAMES, ReadOptions
from rankfold.io.streams import Source

MAX_LINE = 1 << 26
_MAX_QUOTED = 1 << 20
_BOM = "\ufeff"


@dataclass
class Dialect:
    """How a file is written. The encoding and the decimal mark stay None until some line shows them."""

    separator: str = ","
    decimal: str | None = None
    encoding: str | None = None
    newline: str = "\n"
    has_bom: bool = False
    ends_with_newline: bool = True

    def encode(self, text: str, *, first: bool = True) -> bytes:
        """`text` as the file would hold it; `first` if it opens the file."""
        return (_BOM * (self.has_bom and first) + text).encode(self.encoding or "utf-8")

    def __str__(self) -> str:
        parts = [f"{SEPARATOR_NAMES.get(self.separator, repr(self.separator))}-separated"]
        parts += ["decimal comma"] * (self.decimal == ",")
        return ", ".join(parts + ([self.encoding] if self.encoding not in (None, "utf-8") else []))


class Records(NamedTuple):
    """Every record of a stretch of the file, empty ones too: its fields as typed, and the line on which it starts."""

    fields: pl.Series
    lines: Array
    is_empty: Array
    quoted: bool

    def take(self, chosen: Array) -> "Records":
        return Records(self.fields.filter(chosen), self.lines[chosen], self.is_empty[chosen], self.quoted)


class Rows(NamedTuple):
    """Rows of data, `width` fields each, as one flat series."""

    fields: pl.Series
    lines: Array
    width: int
    quoted: bool

    def cells(self, columns: Sequence[int] | Array | None = None) -> pl.Series:
        """The trimmed text of these columns, row after row."""
        if columns is None:
            return trimmed(self.fields, self.quoted)
        places = np.arange(len(self.lines))[:, None] * self.width + np.asarray(columns, int)
        return trimmed(self.fields.gather(places.ravel()), self.quoted)


class RowReader:
    """Records in, rows of data out. A subclass supplies the records, from text or from a worksheet."""

    unit = "line"
    dialect: Dialect

    def __init__(self, name: str, records: Iterator[Records], options: ReadOptions, is_name: NameTest | None) -> None:
        self.name, self.options = name, options
        head: list[Records] = []
        rows: list[list[str]] = []
        wanted = HEAD_LINES + (options.skip or 0)
        for block in records:
            head.append(block)
            fields = block.fields.head(wanted - len(rows))
            cells = iter(trimmed(fields.explode(), block.quoted).to_list())
            rows += [[next(cells) for _ in range(length)] for length in fields.list.len()]
            if len(rows) >= wanted:
                break
        if not (layout := find_layout(rows, options, is_name)):
            raise InputError(f"{name} has nothing in its first {wanted} {self.unit}s. If data follows, use --skip.")
        self.layout: Layout = layout
        self.records: Iterator[Records] = chain(head, records)
        starts = np.concatenate([block.lines[:wanted] for block in head])
        self.first_line = starts[layout.start] if layout.start < len(starts) else starts[-1] + 1

    def batches(self) -> Iterator[Rows]:
        """The rows that are not empty. Those before a ragged line are yielded before it is reported."""
        for block in self.records:
            data = block.take(~block.is_empty & (block.lines >= self.first_line) & ~self.is_note(block))
            ragged = self._ragged(data)
            if (before := np.cumsum(ragged) == 0).any():
                yield self.rows(data.take(before) if ragged.any() else data)
            if ragged.any():
                raise self._ragged_error(data, int(np.argmax(ragged)))

    def rows(self, data: Records) -> Rows:
        """Records of data, squared to the table's width."""
        fields, width = data.fields, self.layout.width
        if (fields.list.len() != width).any():
            if (ragged := self._ragged(data)).any():
                raise self._ragged_error(data, int(np.argmax(ragged)))
            fields = fields.list.gather(list(range(width)), null_on_oob=True)
            return Rows(fields.explode().fill_null(""), data.lines, width, data.quoted)
        return Rows(fields.explode(), data.lines, width, data.quoted)

    def is_note(self, block: Records) -> Array:
        """Comments and code fences: short lines that start with `#` or a backtick."""
        notes = (block.fields.list.len() < self.layout.least).to_numpy(writable=True)
        if notes.any():
            notes[notes] = block.fields.filter(notes).list.first().str.contains(r"^\s*(?:#(?:\s|$)|```)").to_numpy()
        return notes

    def numbers(self, rows: Rows, columns: Sequence[int] | Array | None = None) -> Numbers:
        """These columns as numbers, with the decimal mark carried from batch to batch."""
        columns = range(rows.width) if columns is None else columns
        cells = rows.cells(columns)
        found = parse_numbers(
            cells, len(columns), self.options, separator=self.dialect.separator, decimal=self.dialect.decimal
        )
        self.dialect.decimal = found.decimal
        if found.unsure.any():
            row, column = divmod(at := int(np.argmax(found.unsure)), len(columns))
            raise unsure_error(self.place(rows.lines[row], columns[column]), cells[at])
        return found

    def place(self, line: int, column: int) -> str:
        name = self.layout.header[column] if self.layout.header else ""
        return f"{self.name}, {self.unit} {line}, column {repr(name) if name else column + 1}"

    def describe_format(self) -> str:
        return str(self.dialect)

    def describe(self) -> str:
        parts = [self.describe_format()] + ["no header"] * (self.layout.header is None)
        titles = self.layout.n_titles
        return ", ".join(parts + [f"{titles} {self.unit}{'s' * (titles > 1)} of titles or units"] * (titles > 0))

    def _ragged(self, data: Records) -> Array:
        lengths = data.fields.list.len().to_numpy()
        ragged = lengths < self.layout.least
        if (long := lengths > self.layout.width).any():
            extra = data.fields.filter(long).list.slice(self.layout.width).list.join("")
            ragged[long] = (extra.str.strip_chars(' \t"') != "").to_numpy()
        return ragged

    def _ragged_error(self, data: Records, at: int) -> InputError:
        found, whose = len(data.fields[at]), "the header has" if self.layout.header else "the other lines have"
        return InputError(
            f"{self.name}, {self.unit} {data.lines[at]} has {found} field{'s' * (found > 1)}, but {whose} "
            f"{self.layout.width} (read as {self.dialect}). Mend or delete that {self.unit}, or name the separator "
            "with --separator, or the lines above the header with --skip."
        )


class TextReader(RowReader):
    def __init__(self, source: Source, options: ReadOptions, is_name: NameTest | None = None) -> None:
        self.name, self.options = source.name, options
        self.dialect = Dialect(decimal=options.decimal, encoding=options.encoding)
        texts, head = self._whole_lines(self._decoded(source.blocks)), ""
        wanted = HEAD_LINES + (options.skip or 0)
        for text in texts:
            if (head := head + text).count("\n") >= wanted:
                break
        if "\0\0" in head[:4096] or head[:4096].count("\0") > 8:
            raise self._not_text()
        self.dialect.separator = options.separator or find_separator(
            "\n".join(head.split("\n", wanted)[:-1]) + "\n", options
        )
        super().__init__(source.name, self._records(chain([head], texts)), options, is_name)

    def _decoded(self, blocks: Iterator[bytes]) -> Iterator[str]:
        decoder = None
        for block in chain(blocks, [b""]):
            if not self.dialect.encoding and block.isascii():  # the same in every encoding that has no mark
                yield block.decode()
                continue
            if decoder is None:
                name = codecs.lookup(self.dialect.encoding or self._find_encoding(block)).name
                if name == "utf-16":  # with its byte order spelled out, the mark is kept, and written back
                    name += "-be" if block.startswith(codecs.BOM_UTF16_BE) else "-le"
                self.dialect.encoding = name.removesuffix("-sig")
                decoder = codecs.getincrementaldecoder(self.dialect.encoding)()
            try:
                yield decoder.decode(block, final=not block)
            except UnicodeError:
                raise self._not_text() from None

    def _find_encoding(self, block: bytes) -> str:
        from charset_normalizer import from_bytes

        end = len(block)
        while end > 1 << 12 and (end % 2 or not block[end - 2 : end].isascii()):  # a block may end in mid-character
            end -= 1
        if not (match := from_bytes(block[:end], cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()):
            raise self._not_text()
        return match.encoding

    def _not_text(self) -> InputError:
        return InputError(
            f"{self.name} is not text in {self.options.encoding or 'UTF-8, UTF-16 or Windows-1252'}, nor an xlsx, "
            "Parquet, .npy or Matrix Market file. Save it as one of those, or name its encoding with --encoding."
        )

    def _whole_lines(self, texts: Iterator[str]) -> Iterator[str]:
        """Stretches that end with a line feed, which also stands in for an old Mac's carriage return."""
        rest, started = "", False
        for text in chain(texts, [None]):
            rest += text or ""
            if not started and (text is None or "\n" in rest or "\r" in rest[:-1]):
                started, self.dialect.has_bom, rest = True, rest.startswith(_BOM), rest.removeprefix(_BOM)
                line, feed, _ = rest.partition("\n")
                self.dialect.newline = "\r" if "\r" in line[:-1] or ("\r" in line and not feed) else "\n"
                if line.endswith("\r") and feed:
                    self.dialect.newline = "\r\n"
            if self.dialect.newline == "\r":
                rest = rest.replace("\r\n", "\n").replace("\r", "\n")
            if end := rest.rfind("\n") + 1:
                yield rest[:end]
                rest = rest[end:]
            if len(rest) > MAX_LINE:
                raise InputError(f"{self.name} has a line of over {MAX_LINE:,} characters. Is it a table?")
        if rest:
            self.dialect.ends_with_newline = False
            yield rest + "\n"

    def _records(self, texts: Iterator[str]) -> Iterator[Records]:
        separator, line, held = self.dialect.separator, 1, ""
        for text in texts:
            if not (text := held + text):
                continue
            records, quoted, held = split_records(text, separator), '"' in text, ""
            fields = split_fields(records, separator, quoted)
            spans = (
                records.str.count_matches("\n", literal=True).to_numpy() + 1 if quoted else np.ones(len(records), int)
            )
            lines = line + np.cumsum(spans, dtype=np.int64) - spans
            is_empty = (records.str.strip_chars(' \t"' + separator * (not separator.isalpha())) == "").to_numpy()
            block, line = Records(fields, lines, is_empty, quoted), int(lines[-1] + spans[-1])
            if quoted and (opened := _opens_quote(fields)).any():  # it may close in the next stretch
                at = int(np.argmax(opened))
                held, line = "\n".join(records[at:]) + "\n", int(lines[at])
                block = block.take(np.arange(len(lines)) < at)
            if len(block.lines):
                yield block
            if len(held) > _MAX_QUOTED:
                break
        if held:
            raise InputError(f"{self.name}, line {line} opens a quote that is never closed. Close or delete it.")


def _opens_quote(fields: pl.Series) -> Array:
    return fields.list.eval(pl.element().str.contains(r'^ *"(?:[^"]|"")*$')).list.any().to_numpy()
