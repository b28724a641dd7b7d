"""A table of any length, a piece at a time: text, Parquet and `.npy` are never held whole."""

from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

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
from rankfold.io.numbers import ZERO_PADDED, unsure_error
from rankfold.io.options import ReadOptions
from rankfold.io.percentages import Percentages
from rankfold.io.rows import Rows
from rankfold.io.streams import ENCODING_BYTES, Format, Source, damage_reported, is_pipe
from rankfold.schema.kinds import Kind
from rankfold.schema.labels import are_whole
from rankfold.schema.views import FileCells

_PIECE_CELLS = 1 << 19


class Piece(NamedTuple):
    lines: Array
    """Where each row is in the file, from 1."""
    values: Array
    is_text: Array
    unsure: Array
    column: Callable[[int], pl.Series]
    fields: pl.Series | None = None
    """From a text file: every field as typed, row after row."""

    def part(self, start: int, stop: int) -> "Piece":
        rows, width = slice(start, stop), self.values.shape[1]
        fields = None if self.fields is None else self.fields[start * width : stop * width]
        lines, values, is_text, unsure = (cells[rows] for cells in self[:4])
        return Piece(lines, values, is_text, unsure, lambda at: self.column(at)[rows], fields)


class TableStream:
    """`opening` has the first `n_opening` rows, if the table has so many."""

    def __init__(self, path: PathLike, options: ReadOptions, n_opening: int) -> None:
        self.options, self.unit, self.n_totals, self._n_opening = options, "row", 0, n_opening
        self.dialect: Dialect | None = None
        self.names, self.has_header, self._has_labels = list[str](), True, True
        self.percent_signs, self._stored = dict[int, str](), dict[int, Kind]()
        source = None if parquet.is_folder(path) else Source(path)
        self.name = source.name if source else str(path)
        if source is None or source.format == Format.PARQUET:
            pieces = self._parquet(*parquet.scan_parquet(source or path))
        elif source.format == Format.TEXT:
            pieces = self._text(TextReader(source, options, sample=0 if is_pipe(source.path) else ENCODING_BYTES))
        elif source.format == Format.NUMPY and source.is_plain_file:
            pieces = self._npy(source)
        else:
            pieces = iter([self._whole(open_grid(source, options), 0)])
        if (first := next(pieces, None)) is None:
            raise InputError(f"{self.name} has no rows of data. Check that it was saved in full.")
        self.opening, self._pieces = self.cells(first.part(0, n_opening)), chain([first], pieces)

    def measured(
        self, read: Callable[[FileCells, Array], Array], columns: Array, from_line: int = 1
    ) -> Iterator[tuple[Piece, Array]]:
        """Each piece, and what `read` makes of these columns. The rows before a bad cell come before its error does."""

        def values(piece: Piece) -> Array:
            if piece.unsure.any() and len(unsure := np.argwhere(piece.unsure[:, columns])):
                row, at = int(unsure[0, 0]), int(columns[unsure[0, 1]])
                raise unsure_error(self.place(piece.lines[row], at), piece.column(at)[row])
            return read(self.cells(piece), columns)

        def is_refused(piece: Piece, last: int) -> bool:
            with suppress(InputError):
                values(piece.part(0, last + 1))
                return False
            return True

        for whole in self._pieces:
            start, end = int(np.searchsorted(whole.lines, from_line)), len(whole.lines)
            while start < end:
                try:
                    found = values(piece := whole.part(start, end))
                except InputError:
                    count = bisect(range(end - start), False, key=partial(is_refused, piece))
                    found = values(piece := piece.part(0, count or 1))
                yield piece, found
                start += len(found)

    def place(self, line: int, column: int) -> str:
        return f"{self.name}, {self.unit} {line}, column {repr(self.names[column]) if self.has_header else column + 1}"

    def cells(self, piece: Piece) -> FileCells:
        return FileCells(
            self.name,
            self.names,
            piece.values,
            piece.is_text,
            piece.column,
            lambda row, at: self.place(piece.lines[row], at),
            stored=self._stored,
            percentages=self.percent_signs,
            has_labels=self._has_labels,
        )

    def _text(self, reader: TextReader) -> Iterator[Piece]:
        self.names, self.has_header = reader.layout.names, reader.layout.header is not None
        self.dialect, self.unit, body = reader.dialect, "line", Body(reader)
        self.percent_signs = (percentages := Percentages(reader)).signs

        def piece(rows: Rows) -> Piece:
            found = percentages.parse(rows)
            return Piece(rows.lines, *found[:2], found.unsure, lambda at: rows.cells([at]), rows.fields)

        batches, first, error = body.batches(self._n_opening), list[Rows](), None
        try:
            while sum(len(rows.lines) for rows in first) < self._n_opening and (rows := next(batches, None)):
                first.append(rows)
        except InputError as met:  # the rows before a ragged line still count
            error = met
        if first:
            fields, lines, widths, quoted = zip(*first, strict=True)
            rows, count = Rows(pl.concat(fields), np.concatenate(lines), widths[0], any(quoted)), self._n_opening
            head = rows._replace(fields=rows.fields.head(count * rows.width), lines=rows.lines[:count])
            is_padded = head.cells().str.contains(ZERO_PADDED).to_numpy().reshape(-1, rows.width).any(0)
            is_id = is_padded & are_whole(percentages.parse(head).values)
            self._stored = dict.fromkeys(np.flatnonzero(is_id).tolist(), Kind.ID)
            yield piece(rows)
        if error:
            raise error
        yield from map(piece, batches)
        self.n_totals = body.n_passed

    def _parquet(self, scan: pl.LazyFrame, metadata: dict[str, str]) -> Iterator[Piece]:
        before, step = 0, max(self._n_opening, _PIECE_CELLS // max(1, scan.collect_schema().len()))
        with damage_reported(self.name, Format.PARQUET):
            for frame in scan.collect_batches(chunk_size=step):
                yield self._whole(FrameGrid(self.name, frame.lazy(), metadata, self.options), before)
                before += len(frame)

    def _npy(self, source: Source) -> Iterator[Piece]:
        with damage_reported(self.name, Format.NUMPY):
            array = np.load(source.path, mmap_mode="r")
        if array.ndim < 2 or not array.size or array.dtype.kind not in "fiub":
            raise InputError(
                f"{self.name} holds {array.dtype} of shape {array.shape}; rows of real numbers are needed."
            )
        self.names = [f"column {at + 1}" for at in range(array[0].size)]
        self.has_header = self._has_labels = False
        step = max(self._n_opening, _PIECE_CELLS // len(self.names))

        def piece(start: int) -> Piece:
            part = np.load(source.path, mmap_mode="r")[start : start + step]  # mapped anew, so that old pages go
            values = np.array(part, float).reshape(len(part), -1)
            none, lines = np.zeros(values.shape, bool), np.arange(len(values)) + start + 1
            return Piece(lines, values, none, none, lambda at: pl.Series(values[:, at], nan_to_null=True))

        return map(piece, range(0, len(array), step))

    def _whole(self, grid: Grid, before: int) -> Piece:
        cells, found = grid.cells(rows := np.flatnonzero(~grid.is_spacer)), grid.numbers
        self.names, self.has_header = grid.names, grid.has_header
        self._stored, self._has_labels = cells.stored, cells.has_labels
        parts = found.is_text[rows], found.unsure[rows]
        return Piece(rows + before + 1, cells.table, *parts, lambda at: grid.column(at).gather(rows))
