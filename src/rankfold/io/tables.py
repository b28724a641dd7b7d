"""A table file as a matrix of measurements, and the same file again with chosen cells changed.

table = read_table("lab.csv")
table.write("filled.csv", estimate)  # the gaps; or `where=` a mask of any cells
write_frame(table.result(scores, ["score"]), "scores.xlsx", table.dialect)  # a new table, beside the row labels
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.dialect import Dialect
from rankfold.io.formats import parquet
from rankfold.io.frames import distinct, dump_frame
from rankfold.io.grids import FrameGrid, Grid, open_grid
from rankfold.io.numbers import unsure_error
from rankfold.io.options import ReadOptions
from rankfold.io.streams import Source, format_named, holds_only_numbers, is_standard, suffix_of, writing
from rankfold.schema.categories import as_words
from rankfold.schema.cells import MeasuredCells
from rankfold.schema.containers import with_words
from rankfold.schema.kinds import Kind
from rankfold.schema.limits import extremes
from rankfold.schema.settings import DataSettings
from rankfold.schema.table import Schema, find_schema
from rankfold.schema.views import FileCells


@dataclass(frozen=True)
class Table:
    """The `cells` in these `rows` of the grid, and what the schema makes of them."""

    grid: Grid
    rows: Array
    cells: FileCells
    schema: Schema
    suffix: str

    @property
    def columns(self) -> Array:
        """Those of the grid that hold measurements."""
        return self.schema.measured

    @property
    def left(self) -> dict[int, Kind]:
        """Why each other column does not."""
        return self.schema.left

    @cached_property
    def given(self) -> MeasuredCells:
        return self.schema.read(self.cells)

    @property
    def values(self) -> Array:
        """Finite float64, with NaN in the gaps. Every column has a value."""
        return self.given.values

    @cached_property
    def ends(self) -> Array:
        """Each column's least value, and its greatest."""
        return extremes(self.values)

    @property
    def places(self) -> Array:
        """Of its rows among the file's."""
        return self.grid.places[self.rows]

    @cached_property
    def names(self) -> list[str]:
        names = distinct(self.grid.names)
        return [names[at] for at in self.columns]

    @property
    def dialect(self) -> Dialect | None:
        return self.grid.dialect

    def label(self, at: int) -> pl.Series:
        """A column of the grid, for this table's rows."""
        return self.grid.column(at).gather(self.rows)

    def place(self, row: int, column: int) -> str:
        """Where `values[row, column]` is in the file, in words."""
        return self.grid.place(self.rows[row], self.columns[column])

    def with_spacers(self) -> "Table":
        """With the rows that hold nothing but separators, which are otherwise passed over."""
        return replace(
            self, rows=(rows := np.arange(len(self.grid.is_spacer))), cells=self.grid.cells(rows, self.cells.stored)
        )

    def over(self, grid: Grid) -> "Table":
        """Other rows of the same file, read as these were."""
        rows = np.flatnonzero(~grid.is_spacer | self.has_spacers)
        _refuse_unsure(grid, self.schema)
        return replace(self, grid=grid, rows=rows, cells=grid.cells(rows, self.cells.stored))

    @property
    def has_spacers(self) -> bool:
        return len(self.grid.names) == 1 or bool(self.grid.is_spacer[self.rows].any())

    def describe(self, n_rows: int | None = None) -> list[str]:
        """A line or two on what was read. The file may have more rows than these."""
        shape = f"{n_rows or len(self.rows):,} × {len(self.columns):,}"
        return [f"Read a table of {shape} measurements ({self.grid.describe()}).", *self.schema.describe()]

    def result(self, values: Array, names: Sequence[str] | None = None) -> pl.DataFrame:
        """A frame with a row for each of this table's: its labels, then `values` under `names` (default: its own)."""
        labels = [at for at, why in self.left.items() if why is not Kind.EMPTY]
        given = distinct([*(names or self.names), *(self.grid.names[at] for at in labels)])
        frame = pl.DataFrame(values.reshape(len(self.rows), -1), given[: len(given) - len(labels)], orient="row")
        return pl.DataFrame(
            [*(self.label(at).alias(n) for at, n in zip(labels, given[frame.width :], strict=True)), *frame]
        )

    def write(self, path: PathLike, values: Array, where: Array | None = None) -> None:
        """Write the table with `values` in the cells `where` (default: the gaps). A NaN leaves its cell alone.

        Every other byte of text, and every other part of a workbook, is kept. If the suffix names another format, the
        header and the rows are converted to it. New numbers are rounded to what their column's precision warrants.
        """
        with writing(path) as file:
            self.dump(path, file, self.rounded(values), where)

    def dump(self, path: PathLike, file: BinaryIO, values: Array, where: Array | None = None) -> None:
        """As `write` without the rounding, into a file that `writing(path)` has opened."""
        rows, columns = np.nonzero((np.isnan(self.values) if where is None else where) & ~np.isnan(values))
        new, words = values[rows, columns], pl.repeat(None, len(rows), dtype=pl.String, eager=True)
        for place, column in self.schema.worded.items():
            chosen = np.flatnonzero(columns == place)
            words = words.scatter(chosen, as_words(column, new[chosen]).as_series())
        if self.keeps_format(path):
            self.grid.write_changed(file, self.rows[rows], self.columns[columns], new, words)
            return
        merged = self.grid.numbers.values[self.rows]
        merged[:, self.columns] = self.values
        merged[rows, self.columns[columns]] = new
        has_text, bare = self.grid.numbers.is_text.sum(0) > 0, holds_only_numbers(path)
        texts = {at: self.label(at) for at in self.left if has_text[at] or not bare}
        kept = [] if self.given.kept is None else np.flatnonzero(self.given.kept.any(0)).tolist()
        for place in {*self.schema.worded, *kept}:
            at, chosen = int(self.columns[place]), columns == place
            blank = pl.repeat(None, len(self.rows), dtype=pl.String, eager=True)
            spelled = words.filter(chosen).fill_null(pl.Series(new[chosen]).cast(pl.String))
            texts[at] = with_words(self.label(at), blank.scatter(rows[chosen], spelled))
        frame = pl.DataFrame(
            texts[at].alias(name) if at in texts else pl.Series(name, merged[:, at])
            for at, name in enumerate(distinct(self.grid.names))
            if not (self.grid.has_header and self.schema.is_padding(at))
        )
        dump_frame(frame, path, file, self.dialect, header=self.grid.has_header)

    def keeps_format(self, path: PathLike) -> bool:
        suffix, tabs = suffix_of(path), self.dialect is not None and self.dialect.separator == "\t"
        if is_standard(path) or suffix == self.suffix:
            return True
        return format_named(path) == self.grid.format and suffix != (".csv" if tabs else ".tsv")

    def rounded(self, values: Array) -> Array:
        """To the decimals that each column uses, or to about a 300th of its range if that is finer.

        A column that the file has as whole numbers stays whole.
        """
        scale = 10.0**self._decimals
        with np.errstate(all="ignore"):
            nearest = values * scale
            np.rint(nearest, out=nearest)
            nearest /= scale
        nearest += 0.0  # never -0
        np.copyto(nearest, values, where=~np.isfinite(nearest))
        return nearest

    @cached_property
    def _decimals(self) -> Array:
        """Infinite for a column written in full precision."""
        sample = self.values[:: max(1, len(self.rows) // 2000)]
        decimals, open_ = np.full(len(self.columns), np.inf), np.arange(len(self.columns))
        with np.errstate(all="ignore"):
            least, most = self.ends
            for places in range(13):
                fits = _is_rounded(np.array([least[open_], most[open_]]), places)
                fits[fits] = _is_rounded(sample[:, open_[fits]], places)
                decimals[open_[fits]], open_ = places, open_[~fits]
            decimals = np.maximum(decimals, np.where(most > least, np.ceil(2.5 - np.log10(most - least)), 0))
        stored, columns = self.cells.stored, self.schema.columns
        decimals[[stored.get(at) is Kind.WHOLE and not columns[at].keeps_mean for at in self.columns.tolist()]] = 0
        return np.where(decimals < 16, decimals, np.inf)


def _is_rounded(values: Array, places: int) -> Array:
    return ((values.round(places) == values) | np.isnan(values)).all(0)


def read_table(path: PathLike, options: ReadOptions | None = None, **settings: Any) -> Table:
    """Read text (gzipped or not, or `-`), xlsx, Parquet, `.npy` or Matrix Market.

    Text, ids, counters and times are set aside. `settings` are those of `DataSettings`, such as `use` and `ignore`.
    They name columns as flags do. `mixed` is as for `find_schema`, and a `schema` is used in place of finding one.
    """
    options = options or ReadOptions()
    return select_measurements(read_grid(path, options), options, suffix_of(path), **settings)


def read_grid(path: PathLike, options: ReadOptions) -> Grid:
    if parquet.is_folder(path):
        return FrameGrid(str(path), *parquet.scan_parquet(path), options)
    return open_grid(Source(path), options)


def select_measurements(
    grid: Grid, options: ReadOptions, suffix: str, *, mixed: bool = False, schema: Schema | None = None, **settings: Any
) -> Table:
    cells = grid.cells(rows := np.flatnonzero(~grid.is_spacer | (len(grid.names) == 1)))
    told = DataSettings(missing=options.missing, keep=options.keep, **settings)
    schema = schema.laid_over(cells, told) if schema else find_schema(cells, told, mixed=mixed)
    if not len(schema.measured):
        raise InputError(
            f"{grid.name} has no column of measurements ({grid.describe()}). {' '.join(schema.describe())} "
            "If it was misread, name its --separator or --decimal, or a column to --use."
        )
    _refuse_unsure(grid, schema)
    return Table(grid, rows, cells, schema, suffix)


def _refuse_unsure(grid: Grid, schema: Schema) -> None:
    if np.take(grid.numbers.unsure.any(0), schema.measured).any():
        row, place = np.argwhere(grid.numbers.unsure[:, schema.measured])[0].tolist()
        raise unsure_error(grid.place(row, at := int(schema.measured[place])), str(grid.column(at)[row])[:40])
