"""Delimited text, streamed: the dialect is found from the first lines, and the rest follows in batches.

reader = TextReader(Source(path), ReadOptions())
for rows in reader.batches():  # constant memory; a pipe's rows come as they arrive
    numbers = reader.numbers(rows)  # .values and .is_text, each (len(rows.lines), reader.layout.width)
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.dialect import Dialect, find_encoding, not_text_error, read_lines
from rankfold.io.fields import opens_quote, split_fields, split_records
from rankfold.io.formulas import unmarked
from rankfold.io.layout import HEAD_LINES, NameTest, find_separator, head_length
from rankfold.io.options import SPACES, ReadOptions
from rankfold.io.rows import Records, RowReader, Rows
from rankfold.io.streams import Source
from rankfold.kernels.threads import map_blocks
from rankfold.schema.codes import as_codes

MAX_QUOTED, MAX_COLUMNS = 1 << 20, 2_000_000
_STRETCHES = 4  # parsed at a time


class Parsed(NamedTuple):
    """Chosen columns, named by their positions, of rows that needed no care. Text such as `17` may come as integers."""

    frame: pl.DataFrame
    lines: Array


class TextReader(RowReader):
    def __init__(
        self, source: Source, options: ReadOptions, is_name: NameTest | None = None, *, sample: float = 0
    ) -> None:
        """The encoding is told from the first `sample` bytes, for which a pipe is waited on."""
        encoding = options.encoding or find_encoding(source.name, source.first_lines(sample))
        self.dialect = Dialect(decimal=options.decimal, encoding=encoding)
        texts, head, lines = read_lines(source, self.dialect), [], []
        for text in texts:
            head.append(text)
            lines += text.split("\n", HEAD_LINES + (options.skip or 0))[:-1]
            if len(lines) >= (wanted := head_length([len(line) // 8 for line in lines], options)):
                del lines[wanted:]
                break
        if (start := "\n".join(lines) + "\n").count("\0", 0, 4096) > len(start[:4096]) // 50 + 1:
            raise not_text_error(source.name)
        if any(line.count(mark) > MAX_COLUMNS for line in lines for mark in options.separator or ",;:|\t "):
            raise InputError(f"{source.name} has a line of over {MAX_COLUMNS:,} fields. Transpose or split the table.")
        self.dialect.separator = options.separator or find_separator(start, options)
        self._texts, self._line, self._held = chain(head, texts), 1, ""
        super().__init__(source.name, self._all_records(), options, is_name)

    def quick_batches(self, texts: Sequence[int], numbers: Sequence[int]) -> Iterator[Rows | Parsed]:
        """As `batches`, except that a stretch with nothing odd in it comes parsed by polars, five times sooner.

        The `texts` are ids, and lose the mark that `formulas` gave them.
        """
        for rows in self._quick_batches(texts, numbers):
            if isinstance(rows, Parsed):
                ids = (unmarked(column) for column in rows.frame if column.dtype == pl.String)
                yield rows._replace(frame=rows.frame.with_columns(ids))
            else:
                yield rows._replace(fields=unmarked(rows.fields))

    def _quick_batches(self, texts: Sequence[int], numbers: Sequence[int]) -> Iterator[Rows | Parsed]:
        for block in self.head:
            yield from self._data(block)
        while stretches := list(islice(self._texts, _STRETCHES)):
            decimal = self.dialect.decimal
            frames = map_blocks(lambda text: self._parse_plain(text, texts, numbers), stretches)
            for text, frame in zip(stretches, frames, strict=True):
                if frame is None or self._held or self._line < self.first_line or decimal != self.dialect.decimal:
                    for block in self._split(text):
                        yield from self._data(block)
                else:
                    self._line += len(frame)
                    yield Parsed(frame, np.arange(self._line - len(frame), self._line))
        self._check_closed()

    def _parse_plain(self, text: str, texts: Sequence[int], numbers: Sequence[int]) -> pl.DataFrame | None:
        """None unless every line is a full row, which polars reads exactly as the careful way would."""
        separator, width = " " if self.dialect.separator == SPACES else self.dialect.separator, self.layout.width
        if len(separator.encode()) > 1:
            text, separator = text.replace(separator, "\x1f"), "\x1f"
        padded = not text.isascii() or any(blank in text for blank in {" ", "\t"} - {separator})
        pointed = numbers and "." in text and (self.dialect.decimal or {";": ","}.get(separator)) == ","
        if pointed or (padded and (separator == " " or '"' in text)):
            return None
        marks = np.frombuffer(data := text.encode(), np.uint8)
        n_lines, n_separators = (np.count_nonzero(marks == ord(mark)) for mark in ("\n", separator))
        if n_separators != n_lines * (width - 1) or ('"' in text and text.count('"') % 2):
            return None
        schema = {str(at): pl.Float64 if at in numbers else pl.String for at in range(width)}
        read = partial(
            pl.read_csv,
            data,
            has_header=False,
            separator=separator,
            columns=sorted({*texts, *numbers, width - 1}),  # a short row shows as a null in the last
            decimal_comma=self.dialect.decimal == ",",
        )
        first = text[: text.index("\n")].split(separator)
        counts = {str(at): pl.UInt32 for at in texts if at < len(first) and first[at].strip().isdigit()}
        frame = None
        if counts and not padded and _spells_integers_plainly(text, marks, separator):
            with suppress(pl.exceptions.PolarsError):
                frame = read(schema=schema | counts)
        try:
            frame = read(schema=schema) if frame is None else frame
        except pl.exceptions.PolarsError:
            return None
        if len(frame) != n_lines or any(frame.null_count().row(0)):
            return None
        if padded:
            frame = frame.with_columns(pl.col(pl.String).str.strip_chars())
        if self.options.missing and len(codes := as_codes(self.options.missing)):
            frame = frame.with_columns(pl.col(pl.Float64).replace(np.unique(codes).tolist(), np.nan))
        return frame

    def _all_records(self) -> Iterator[Records]:
        for text in self._texts:
            yield from self._split(text)
        self._check_closed()

    def _split(self, text: str) -> list[Records]:
        """The records that `text` completes. One with an open quote is held, since it may close in the next stretch."""
        if len(self._held) > MAX_QUOTED:
            self._check_closed()
        separator, text, self._held = self.dialect.separator, self._held + text, ""
        records, quoted = split_records(text, separator), '"' in text
        spans = np.ones(len(records), np.int64)
        if quoted:
            spans += records.str.count_matches("\n", literal=True).to_numpy()
        lines = self._line + np.cumsum(spans) - spans
        is_empty = (records.str.strip_chars(' \t"' + separator * (separator != SPACES)) == "").to_numpy()
        block = Records(split_fields(records, separator, quoted), lines, is_empty, quoted)
        self._line += int(spans.sum())
        if quoted and (opened := opens_quote(records, separator)).any():
            at = int(np.argmax(opened))
            self._held, self._line = text.split("\n", lines[at] - lines[0])[-1], int(lines[at])
            block = block.take(np.arange(len(lines)) < at)
        return [block] if len(block.lines) else []

    def _check_closed(self) -> None:
        if self._held:
            raise InputError(f"{self.name}, line {self._line} opens a quote that is never closed. Close or delete it.")


def _spells_integers_plainly(text: str, marks: Array, separator: str) -> bool:
    """With no field like `007` or `+7`, an integer tells the text that it was read from."""
    if text[0] == "0" or any(sign in text for sign in '+-"'):
        return False
    starts = (marks[:-2] == ord(separator)) | (marks[:-2] == ord("\n"))
    return not (starts & (marks[1:-1] == ord("0")) & (marks[2:] - ord("0") < 10)).any()
