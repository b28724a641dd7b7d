"""A table of any length, a piece at a time: text, Parquet and `.npy` are never held whole."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.body import Body
from rankfold.io.dialect import Dialect
from rankfold.io.formats import parquet
from rankfold.io.formats.text import TextReader
from rankfold.io.grids import FrameGrid, Grid, open_grid
from rankfold.io.numbers import ZERO_PADDED
from rankfold.io.options import ReadOptions
from rankfold.io.percentages import Percentages
from rankfold.io.rows import Rows
from rankfold.io.streams import ENCODING_BYTES, Format, Source, damage_reported, is_pipe
from rankfold.schema.codes import as_codes, column_codes, is_code, refuse_codes
from rankfold.schema.columns import find_columns
from rankfold.schema.containers import FileCells
from rankfold.schema.kinds import Kind
from rankfold.schema.labels import are_whole, find_labels

OPENING_ROWS = 48  # by which columns are judged: a fixed number, so that a pipe is read as a file is
_PIECE_CELLS = 1 << 19
_ROWS_TO_SHOW_A_CODE = 48


class Piece(NamedTuple):
    lines: Array
    """Where each row is in the file, from 1."""
    numbers: Callable[[Array], tuple[Array, ...]]
    """The values of these columns, and which of their cells hold text."""
    column: Callable[[int], pl.Series]
    fields: pl.Series | None = None
    """From a text file: every field as typed, row after row."""

    def part(self, start: int, stop: int) -> "Piece":
        rows, width = slice(start, stop), 0 if self.fields is None else len(self.fields) // len(self.lines)
        return Piece(
            self.lines[rows],
            lambda columns: tuple(cells[rows] for cells in self.numbers(columns)),
            lambda at: self.column(at)[rows],
            None if self.fields is None else self.fields[start * width : stop * width],
        )


class TableStream:
    """The first piece has `OPENING_ROWS` rows or more, if the table has."""

    def __init__(self, path: PathLike, options: ReadOptions) -> None:
        self.options, self.unit, self.n_totals = options, "row", 0
        self.dialect: Dialect | None = None
        self.names, self.has_header = list[str](), True
        self.percent_signs: dict[int, str] = {}
        self._labels, self._blank = dict[int, str](), list[int]()
        source = None if parquet.is_folder(path) else Source(path)
        self.name = source.name if source else str(path)
        if source is None or source.format == Format.PARQUET:
            pieces = self._parquet(parquet.scan_parquet(source or path)[0])
        elif source.format == Format.TEXT:
            pieces = self._text(TextReader(source, options, sample=0 if is_pipe(source.path) else ENCODING_BYTES))
        elif source.format == Format.NUMPY and source.is_plain_file:
            pieces = self._npy(source)
        else:
            pieces = iter([self._whole(open_grid(source, options), 0, None)])
        if (first := next(pieces, None)) is None:
            raise InputError(f"{self.name} has no rows of data. Check that it was saved in full.")
        self._first, self._pieces = first, chain([first], pieces)

    def labels(self, use: Sequence[str], ignore: Sequence[str]) -> dict[int, str]:
        """The columns that are not measurements, and why. One that is named but empty so far may yet start."""
        left = self._labels.copy()
        for at in self._blank:
            if self.has_header and self.names[at] == f"column {at + 1}":
                left[at] = Kind.EMPTY
        for at in find_columns(self.name, self.names, use, "--use"):
            left.pop(at, None)
        return dict(
            sorted(
                (left | dict.fromkeys(find_columns(self.name, self.names, ignore, "--ignore"), Kind.IGNORED)).items()
            )
        )

    def measured(self, columns: Array, from_line: int) -> Iterator[tuple[Piece, Array]]:
        """Each piece, and its values in these columns. The rows before a bad cell come before its error does."""
        codes = column_codes(self.name, self.names, self.options.missing)
        for piece in self._pieces:
            if (start := int(np.searchsorted(piece.lines, from_line))) == len(piece.lines):
                continue
            values, is_text = (part[start:] for part in piece.numbers(columns))
            for at, code in codes:
                for place in np.flatnonzero(columns == at):
                    values[is_code(values[:, place], code), place] = np.nan
            bad = is_text | np.isinf(values)
            count, column = divmod(int(bad.argmax()), len(columns)) if bad.any() else (len(values), 0)
            if count >= _ROWS_TO_SHOW_A_CODE or piece is self._first:
                self._refuse_codes(values[:count], piece.lines[start:], columns)
            if count:
                yield piece.part(start, start + count), values[:count]
            if count < len(values):
                at = int(columns[column])
                text = str(piece.column(at)[start + count])[:40]
                kind = "percentage, as those above are" if at in self.percent_signs else "finite number"
                raise InputError(
                    f"{self.place(piece.lines[start + count], at)} holds {text!r}, which is not a {kind}. "
                    f"Correct it; or add --missing={text!r} if it marks a gap, or --ignore {at + 1} to skip the column."
                )

    def place(self, line: int, column: int) -> str:
        return f"{self.name}, {self.unit} {line}, column {repr(self.names[column]) if self.has_header else column + 1}"

    def _refuse_codes(self, values: Array, lines: Array, columns: Array) -> None:
        if len(values):
            numbers = (columns + 1).tolist()
            refuse_codes(
                values, self.options.keep, lambda row, at: self.place(lines[row], columns[at]), columns=numbers
            )

    def _note_opening(self, opening: FileCells) -> None:
        values, is_text = opening.parsed(np.arange(len(self.names)))
        self._labels = {
            at: Kind.TEXT if kind.is_measured else kind for at, kind in find_labels(opening, values, is_text).items()
        }
        self._blank = np.flatnonzero((np.isnan(values) & ~is_text).all(0)).tolist()

    def _text(self, reader: TextReader) -> Iterator[Piece]:
        self.names, self.has_header = reader.layout.names, reader.layout.header is not None
        self.dialect, self.unit, body = reader.dialect, "line", Body(reader)
        self.percent_signs = (percentages := Percentages(reader)).signs

        def piece(rows: Rows) -> Piece:
            def numbers(columns: Array) -> tuple[Array, Array]:
                chosen = None if np.array_equal(columns, np.arange(rows.width)) else columns
                return reader.sure(percentages.parse(rows, chosen), rows, chosen)[:2]

            return Piece(rows.lines, numbers, lambda at: rows.cells([at]), rows.fields)

        batches, held, error = body.batches(OPENING_ROWS), list[Rows](), None
        try:
            while sum(len(rows.lines) for rows in held) < OPENING_ROWS and (rows := next(batches, None)):
                held.append(rows)
        except InputError as met:  # the rows before a ragged line still count
            error = met
        if held:
            fields, lines, widths, quoted = zip(*held, strict=True)
            opening = Rows(pl.concat(fields), np.concatenate(lines), widths[0], any(quoted))
            head = opening._replace(
                fields=opening.fields.head(OPENING_ROWS * opening.width), lines=opening.lines[:OPENING_ROWS]
            )
            values, is_text = percentages.parse(head)[:2]
            is_padded: Any = head.cells().str.contains(ZERO_PADDED).to_numpy().reshape(values.shape).any(0)
            ids = dict.fromkeys(np.flatnonzero(is_padded & are_whole(values)).tolist(), Kind.ID)
            self._note_opening(
                FileCells(self.name, self.names, values, is_text, lambda at: head.cells([at]), self.place, stored=ids)
            )
            yield piece(opening)
        if error:
            raise error
        yield from map(piece, batches)
        self.n_totals = body.n_passed

    def _parquet(self, scan: pl.LazyFrame) -> Iterator[Piece]:
        before, step = 0, max(OPENING_ROWS, _PIECE_CELLS // max(1, scan.collect_schema().len()))
        with damage_reported(self.name, Format.PARQUET):
            for frame in scan.collect_batches(chunk_size=step):
                yield self._whole(FrameGrid(self.name, frame.lazy(), {}, self.options), before, OPENING_ROWS)
                before += len(frame)

    def _npy(self, source: Source) -> Iterator[Piece]:
        with damage_reported(self.name, Format.NUMPY):
            array = np.load(source.path, mmap_mode="r")
        if array.ndim < 2 or not array.size or array.dtype.kind not in "fiub":
            raise InputError(
                f"{self.name} holds {array.dtype} of shape {array.shape}; rows of real numbers are needed."
            )
        self.names, self.has_header = [f"column {at + 1}" for at in range(array[0].size)], False
        step = max(OPENING_ROWS, _PIECE_CELLS // len(self.names))
        codes = as_codes(self.options.missing).astype(array.dtype if array.dtype.kind == "f" else float)

        def piece(start: int) -> Piece:
            part = np.load(source.path, mmap_mode="r")[start : start + step]  # mapped anew, so that old pages go
            values = np.where(np.isin(part, codes), np.nan, np.asarray(part, float)).reshape(len(part), -1)
            return Piece(
                np.arange(len(values)) + start + 1,
                lambda columns: (values.take(columns, 1), np.zeros((len(values), len(columns)), bool)),
                lambda at: pl.Series(values[:, at], nan_to_null=True),
            )

        return map(piece, range(0, len(array), step))

    def _whole(self, grid: Grid, before: int, judged_by: int | None) -> Piece:
        self.names, self.has_header, rows = grid.names, grid.has_header, np.flatnonzero(~grid.is_spacer)
        values, is_text = (cells[rows] if grid.is_spacer.any() else cells for cells in grid.numbers[:2])
        if not before:
            self._note_opening(grid.cells(rows[:judged_by]))
        return Piece(
            rows + before + 1,
            lambda columns: (values.take(columns, 1), is_text.take(columns, 1)),
            lambda at: grid.column(at).gather(rows),
        )
