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


class GridFile:
    """`whole` is None if the file has over `most_cells`, and is of a kind that can be read in `blocks`."""

    def __init__(self, path: Path, options: ReadOptions, most_cells: int) -> None:
        self.path, self.options = path, options
        self._source = source = None if parquet.is_folder(path) else Source(path)
        self.name, self.shape = source.name if source else str(path), tuple[int, ...]()
        self._reader: TextReader | None = None
        self.whole: Grid | None = None
        if source is None or (source.format == Format.PARQUET and source.is_plain_file):
            scan, self._metadata = parquet.scan_parquet(source or path)
            with damage_reported(self.name, Format.PARQUET):
                self.shape = parquet.count_rows(scan), scan.collect_schema().len()
            if math.prod(self.shape) <= most_cells:
                self.whole = FrameGrid(self.name, scan, self._metadata, options)
        elif source.format == Format.TEXT:
            self._reader = reader = TextReader(source, options, sample=max(ENCODING_BYTES, 4 * most_cells))
            self.options, read, count = replace(options, encoding=reader.dialect.encoding), deque[Records](), 0
            while count <= most_cells and (records := next(reader.records, None)):
                read.append(records)
                count += len(records.lines) * reader.layout.width
            reader.records = chain((read.popleft() for _ in range(len(read))), reader.records)
            self.whole = TextGrid.whole(reader) if count <= most_cells else None
        elif source.format == Format.NUMPY and source.is_plain_file and source.path.stat().st_size > most_cells:
            self.shape = map_npy(source).shape
            self.whole = open_grid(source, options) if math.prod(self.shape) <= most_cells else None
        else:
            self.whole = open_grid(source, options)

    @property
    def width(self) -> int:
        return self._reader.layout.width if self._reader else math.prod(self.shape[1:])

    def blocks(self, n_cells: int) -> Iterator[Grid]:
        """From the start of the file, each time."""
        if reader := self._reader:
            if reader.head:  # the first pass goes on from what has been read
                return _text_blocks(reader, n_cells)
            again = TextReader(Source(self.path), self.options)
            again.dialect.decimal = reader.dialect.decimal
            return _text_blocks(again, n_cells)
        length = max(1, n_cells // self.width)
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


def _text_blocks(reader: TextReader, n_cells: int) -> Iterator[Grid]:
    """Each has the lines since the one before, titles and notes among them, and the last has those after it too."""
    stretches, unclaimed, width = reader.records, list[Records](), reader.layout.width

    def joined() -> Iterator[Records]:
        parts = list[Records]()
        for records in chain(stretches, [None]):
            parts += [records] if records else []
            if parts and (not records or width * sum(len(part.lines) for part in parts) >= n_cells):
                unclaimed.append(Records.joined(parts))
                parts = []
                yield unclaimed[-1]

    reader.records, reader.head, grid, before = joined(), [], None, 0
    body, percentages = Body(reader), Percentages(reader)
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
