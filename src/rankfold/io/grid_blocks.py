"""A table file as one grid if it is small enough, and otherwise as many, in memory that does not grow with it."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from rankfold.io.body import Body
from rankfold.io.formats import parquet
from rankfold.io.formats.npy import map_npy
from rankfold.io.formats.text import TextReader
from rankfold.io.grids import ArrayGrid, FrameGrid, Grid, TextGrid, open_grid
from rankfold.io.options import ReadOptions
from rankfold.io.percentages import Percentages
from rankfold.io.rows import Records
from rankfold.io.streams import ENCODING_BYTES, Format, Source, damage_reported

_TEXT_BYTES = 32  # so much text takes the memory of a further cell


class GridFile:
    """`whole` is None if the file has over `most_cells`, and is of a kind that can be read in `blocks`.

    `row_cells` are the cells of a row, with long text counted as several. `reader_bytes` are held by a reader of
    blocks, however short those are.
    """

    def __init__(self, path: Path, options: ReadOptions, most_cells: int) -> None:
        self.path, self.options, self.row_cells, self.reader_bytes = path, options, 1, 0
        self._source = source = None if parquet.is_folder(path) else Source(path)
        self.name, self.n_axes = source.name if source else str(path), 2
        self._reader: TextReader | None = None
        self._percent_signs: dict[int, str] = {}  # a later pass knows them before a column's first value
        self.whole: Grid | None = None
        if source is None or (source.format == Format.PARQUET and source.is_plain_file):
            scan, self._metadata = parquet.scan_parquet(source or path)
            with damage_reported(self.name, Format.PARQUET):
                n_rows, (row_bytes, self.reader_bytes) = parquet.count_rows(scan), parquet.sizes(path)
            self.row_cells = max(scan.collect_schema().len(), row_bytes // _TEXT_BYTES)
            if n_rows * self.row_cells <= most_cells:
                self.whole = FrameGrid(self.name, scan, self._metadata, options)
        elif source.format == Format.TEXT:
            self._reader = reader = TextReader(source, options, sample=max(ENCODING_BYTES, 4 * most_cells))
            self.options, read, count = replace(options, encoding=reader.dialect.encoding), deque[Records](), 0
            lengths = (fields := reader.head[-1].fields).explode().str.len_bytes()
            self.row_cells = reader.layout.width + int((lengths // _TEXT_BYTES).sum()) // len(fields)
            while count <= most_cells and (records := next(reader.records, None)):
                read.append(records)
                count += len(records.lines) * self.row_cells
            reader.records = chain((read.popleft() for _ in range(len(read))), reader.records)
            self.whole = TextGrid.whole(reader) if count <= most_cells else None
        elif source.format == Format.NUMPY and source.is_plain_file and source.path.stat().st_size > most_cells:
            self.n_axes, self.row_cells = (array := map_npy(source)).ndim, math.prod(array.shape[1:])
            self.whole = ArrayGrid(source, array.copy(), options) if array.size <= most_cells else None
        else:
            self.whole = open_grid(source, options)

    def blocks(self, length: int) -> Iterator[Grid]:
        """Of about so many rows, from the start of the file each time."""
        if reader := self._reader:
            if reader.head:  # the first pass goes on from what has been read
                return _text_blocks(reader, length, self._percent_signs)
            again = TextReader(Source(self.path), self.options)
            again.dialect.decimal = reader.dialect.decimal
            return _text_blocks(again, length, self._percent_signs)
        if self._source and self._source.format == Format.NUMPY:
            return array_blocks(self._source, self.options, length)
        return self._frame_blocks(length)

    def _frame_blocks(self, length: int) -> Iterator[Grid]:
        before = 0
        for frame in parquet.read_batches(self.path, length):
            yield FrameGrid(self.name, frame.lazy(), self._metadata, self.options, before)
            before += len(frame)


def array_blocks(source: Source, options: ReadOptions, length: int) -> Iterator[Grid]:
    for start in range(0, len(map_npy(source)), length):  # mapped anew each time, so that old pages go
        yield ArrayGrid(source, map_npy(source)[start : start + length].copy(), options, start)


def _text_blocks(reader: TextReader, length: int, percent_signs: dict[int, str]) -> Iterator[Grid]:
    """Each has the lines since the one before, titles and notes among them, and the last has those after it too."""
    stretches, unclaimed, width = reader.records, list[Records](), reader.layout.width

    def joined() -> Iterator[Records]:
        parts = list[Records]()
        for records in chain(stretches, [None]):
            parts += [records] if records else []
            if parts and (not records or sum(len(part.lines) for part in parts) >= length):
                unclaimed.append(Records.joined(parts))
                parts = []
                yield unclaimed[-1]

    reader.records, reader.head, grid, before = joined(), [], None, 0
    body, percentages = Body(reader), Percentages(reader)
    percentages.signs = percent_signs
    for rows in body.batches(1):
        records = Records.joined(unclaimed)
        unclaimed[:] = [records.take(~(is_own := records.lines <= rows.lines[-1]))]
        is_row = np.isin((records := records.take(is_own)).lines, rows.lines)
        is_spacer = records.is_empty & (records.fields.list.len() >= width).to_numpy()
        if (is_spacer := is_spacer & (np.logical_or.accumulate(is_row) | (before > 0))).any():
            rows = reader.rows(records.take(is_row := is_row | is_spacer))
        earlier, grid = grid, TextGrid.part(percentages, reader, records, is_row, rows, before)
        before += len(rows.lines)
        if earlier:
            earlier.is_last = False
            yield earlier
    if grid:
        grid.records, grid.n_passed = Records.joined([grid.records, *unclaimed]), body.n_passed
        yield grid
