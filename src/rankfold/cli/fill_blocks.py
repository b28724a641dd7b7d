"""`rankfold fill --memory`: a table that does not fit is learned from a sample, and filled a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rankfold.base.arrays import Array
from rankfold.cli.console import say
from rankfold.errors import InputError
from rankfold.io.grid_blocks import GridFile
from rankfold.io.grids import Grid
from rankfold.io.limits import MAX_CELLS
from rankfold.io.options import ReadOptions
from rankfold.io.streams import Format, format_named, is_pipe
from rankfold.io.tables import Table
from rankfold.ratings.scale import budget
from rankfold.schema.codes import find_codes, refuse_codes
from rankfold.schema.settings import DataSettings
from rankfold.schema.timeline import Timeline

if TYPE_CHECKING:
    from rankfold.cli.filling import FillOutputs, FittedTable

# Peaks, in bytes a cell: of a whole table, of one that is all learned from, and of a block with those around it.
_USUAL_BYTES, _LEARNING_BYTES, _BLOCK_BYTES = 96, 184, 640
_MOST_IN_BLOCK, _FEWEST_CELLS = 2**21, 2**16
_MARGIN = 4  # a block sees this part of the rows of each neighbour
_IN_ORDER = 0.9  # the share of a series' steps that go one way


@dataclass(frozen=True, eq=False)
class LargeTable:
    file: GridFile
    memory: float
    block_rows: int
    n_rows: int
    n_spacers: int
    has_gaps: Array

    @property
    def group_bytes(self) -> float:
        return min((self.memory - budget.PROGRAM_BYTES - self.file.reader_bytes) / 8, 2**27)

    def rows_like(self, sample: Table) -> int:
        return self.n_rows - self.n_spacers * (not sample.has_spacers)

    def parts(self, fitted: "FittedTable") -> Iterator["FittedTable"]:
        """Each block. Columns whose fills must agree from block to block take a pass of their own."""
        from rankfold.tables.seams import Seams

        if (arrangement := fitted.imputation.arrangement).pivot:
            raise self._refusal("it is a long table, whose rows for one occasion may lie anywhere", "Make it wide")
        valid, table = fitted.imputation.model.valid, fitted.table
        gappy = self.has_gaps[table.columns] | np.isnan(table.values).any(0)
        tied = {fitted.place_of(col): col for col in np.flatnonzero(valid.totals | valid.per_subject).tolist()}
        seams = {at: Seams(valid, col) for at, col in tied.items() if gappy[at]}
        is_ordered = fitted.uses_row_order or any(valid.totals[tied[at]] for at in seams)
        for part in self._blocks(fitted, is_ordered) if seams else ():
            filled, timeline = part.fill(), arrangement.timeline.of(part.table.cells)
            for at, seam in seams.items():
                seam.add(part.table.places, timeline, part.table.values[:, at], filled[:, at])
        mended = {at: seam.mended() for at, seam in seams.items()}
        yield from (part._replace(mended=mended) for part in self._blocks(fitted, is_ordered))

    def _blocks(self, fitted: "FittedTable", is_ordered: bool) -> Iterator["FittedTable"]:
        """If the order of the rows matters, each comes with the rows on either side."""
        before = list[tuple[Grid, Array]]()
        blocks: Iterator[Grid | None] = chain(self.file.blocks(self.block_rows), [None])
        for block, after in pairwise(blocks):
            assert block is not None
            part = fitted.over(block)
            self._refuse_codes(part.table, fitted.table)
            if is_ordered:
                rows, margin = np.arange(len(block.places)), self.block_rows // _MARGIN + 1
                ahead = [(after, np.arange(len(after.places))[:margin])] if after else []
                wider = fitted.over(block.excerpt([*before, (block, rows), *ahead]))
                if not _is_in_order(timeline := wider.arranged.timeline):
                    reason = f"from row {block.places[0] + 1:,} on, it is not in {timeline}"
                    raise self._refusal(reason, "Sort it, or add --no-time-series")
                part, before = part.among(wider), [(block, rows[-margin:])]
            yield part

    def _refuse_codes(self, table: Table, sample: Table) -> None:
        """A code for a gap that is too rare to be in the sample."""
        if find_codes(table.values, kept := DataSettings(keep=self.file.options.keep).kept):
            beyond = (table.values < sample.ends[0]) | (table.values > sample.ends[1])
            beyond[:, [table.schema.columns[at].is_class for at in table.columns]] = False
            cols = np.flatnonzero(beyond.any(0))
            both = np.vstack([table.values[:, cols], sample.values[:, cols]])
            refuse_codes(both, kept, lambda row, at: table.place(row, cols[at]))

    def _refusal(self, reason: str, way_out: str) -> InputError:
        needed = budget.readable(1.05 * (budget.PROGRAM_BYTES + _LEARNING_BYTES * self.n_rows * self.file.row_cells))
        return _refusal(self.file, self.memory, reason, f"{way_out}; or raise --memory to {needed}")


def open_table(
    path: Path, options: ReadOptions, memory: str | None, outputs: "FillOutputs"
) -> tuple[Grid, LargeTable | None]:
    """The whole table; or a sample, and the way to the rest."""
    limit = budget.default_memory() if memory is None else budget.parse_size(memory)
    if memory:
        budget.check_floor(limit)
    room = limit - budget.PROGRAM_BYTES
    # A limit that was given must hold even for a table so empty that all its rows are learned from.
    most = min(_learned_cells(room) if memory else int(max(room, 0) / _USUAL_BYTES) + _FEWEST_CELLS, MAX_CELLS)
    if grid := (file := GridFile(path, options, most)).whole:
        if math.prod(grid.shape) > most:
            reason = "only text, and Parquet and .npy files that are not gzipped, are read in blocks"
            raise _refusal(file, limit, reason, "Save it as one of those, or raise --memory")
        return grid, None
    if is_pipe(path):
        raise _refusal(file, limit, "a pipe cannot be read twice", "Save it to a file, or raise --memory")
    if file.n_axes > 2:
        raise _refusal(file, limit, "it is filled along all its axes", "Give it two axes, or raise --memory")
    if outputs.draws:
        raise _refusal(file, limit, "all rows of a draw share one model", "Leave out --draws, or raise --memory")
    for output in filter(None, outputs[:4]):
        if (kind := format_named(output)) in (Format.EXCEL, Format.MATRIX_MARKET):
            reason = f"{output} is in the {kind.value} format, which is written whole"
            raise _refusal(file, limit, reason, "Write a .csv, .parquet or .npy file, or raise --memory")

    if (room := room - file.reader_bytes) < 0:
        reason = f"a page of each of its columns comes to {budget.readable(file.reader_bytes)}"
        way_out = f"Save it in smaller row groups, or raise --memory to {budget.readable(1.2 * (limit - room))}"
        raise _refusal(file, limit, reason, way_out)

    from rankfold.tables.file_sample import sample_file

    say(f"The table is filled in blocks, to stay within {budget.readable(limit)}.")
    block_cells = int(min(max(room / _BLOCK_BYTES, _FEWEST_CELLS / 4), _MOST_IN_BLOCK))
    block_rows, most_rows = (1 + n_cells // file.row_cells for n_cells in (block_cells, _learned_cells(room)))
    sample = sample_file(file.blocks(block_rows), most_rows)
    return sample.grid, LargeTable(file, limit, block_rows, *sample[1:])


def _learned_cells(room: float) -> int:
    return int(max(room / _LEARNING_BYTES, _FEWEST_CELLS))


def _refusal(file: GridFile, memory: float, reason: str, way_out: str) -> InputError:
    return InputError(
        f"{file.name} does not fit in {budget.readable(memory)}, and cannot be filled in blocks: {reason}. {way_out}."
    )


def _is_in_order(timeline: Timeline) -> bool:
    if timeline.times is None:
        return True
    groups = np.zeros(len(timeline.times)) if timeline.groups is None else timeline.groups.astype(str)
    rows = np.argsort(groups, kind="stable")
    steps = np.diff(timeline.times[rows])[groups[rows[1:]] == groups[rows[:-1]]]
    return bool(max(np.sum(steps >= 0), np.sum(steps <= 0)) >= _IN_ORDER * len(steps))
