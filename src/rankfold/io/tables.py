"""A table file as a matrix of measurements, and the same file again with chosen cells changed.

table = read_table("lab.csv")
table.write("filled.csv", estimate)  # the gaps; or `where=` a mask of any cells
write_frame(table.result(scores, ["score"]), "scores.xlsx", table.dialect)  # a new table, beside the row labels
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.codes import column_codes, refuse_codes
from rankfold.io.dialect import Dialect
from rankfold.io.formats import parquet
from rankfold.io.frames import distinct, dump_frame
from rankfold.io.grids import FrameGrid, Grid, open_grid
from rankfold.io.numbers import is_code, unsure_error
from rankfold.io.options import ReadOptions
from rankfold.io.percentages import names_a_percentage
from rankfold.io.streams import Source, format_named, holds_only_numbers, is_standard, suffix_of, writing
from rankfold.schema.columns import EMPTY, IGNORED, find_columns


@dataclass(frozen=True)
class Table:
    """The measurements are at `rows` and `columns` of the grid. `left` says why each other column is not one."""

    grid: Grid
    rows: Array
    columns: Array
    left: dict[int, str]
    suffix: str

    @cached_property
    def values(self) -> Array:
        """Finite float64, with NaN in the gaps. Every column has a value."""
        values = self.grid.numbers.values.take(self.columns, 1)
        return values if len(values) == len(self.rows) else values[self.rows]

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

    def are_percentages(self) -> Array:
        """The columns that are named or written as percentages, and that stay within 0 and 100."""
        said = [self.grid.percent_sign(at) or names_a_percentage(self.grid.names[at]) for at in self.columns.tolist()]
        found = np.array([bool(sign) for sign in said])
        found[found] = ~((self.values[:, found] < 0) | (self.values[:, found] > 100)).any(0)
        return found

    def place(self, row: int, column: int) -> str:
        """Where `values[row, column]` is in the file, in words."""
        return self.grid.place(self.rows[row], self.columns[column])

    def with_spacers(self) -> "Table":
        """With the rows that hold nothing but separators, which are otherwise passed over."""
        return replace(self, rows=np.arange(len(self.grid.is_spacer)))

    def describe(self) -> list[str]:
        """A line or two on what was read."""
        lines = [f"Read a table of {len(self.rows):,} × {len(self.columns):,} measurements ({self.grid.describe()})."]
        left = [f"{self.grid.names[at]} ({why})" for at, why in self.left.items() if not self._is_padding(at)]
        more = f", and {len(left) - 8:,} more" * (len(left) > 8)
        return lines + [f"Left as they are: {', '.join(left[:8])}{more}."] * bool(left)

    def result(self, values: Array, names: Sequence[str] | None = None) -> pl.DataFrame:
        """A frame with a row for each of this table's: its labels, then `values` under `names` (default: its own)."""
        labels = [at for at, why in self.left.items() if why != EMPTY]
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
        new = values[rows, columns]
        if self.keeps_format(path):
            self.grid.write_changed(file, self.rows[rows], self.columns[columns], new)
            return
        merged = self.grid.numbers.values[self.rows]
        merged[rows, self.columns[columns]] = new
        has_text = self.grid.numbers.is_text.sum(0) > 0
        bare = holds_only_numbers(path)
        frame = pl.DataFrame(
            self.label(at).alias(name)
            if at in self.left and (has_text[at] or not bare)
            else pl.Series(name, merged[:, at])
            for at, name in enumerate(distinct(self.grid.names))
            if not self._is_padding(at)
        )
        dump_frame(frame, path, file, self.dialect, header=self.grid.has_header)

    def keeps_format(self, path: PathLike) -> bool:
        suffix, tabs = suffix_of(path), self.dialect is not None and self.dialect.separator == "\t"
        if is_standard(path) or suffix == self.suffix:
            return True
        return format_named(path) == self.grid.format and suffix != (".csv" if tabs else ".tsv")

    def rounded(self, values: Array) -> Array:
        """To the decimals that each column uses, or to about a 300th of its range if that is finer."""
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
            least, most = np.fmin.reduce(self.values), np.fmax.reduce(self.values)
            for places in range(13):
                fits = _is_rounded(np.array([least[open_], most[open_]]), places)
                fits[fits] = _is_rounded(sample[:, open_[fits]], places)
                decimals[open_[fits]], open_ = places, open_[~fits]
            decimals = np.maximum(decimals, np.where(most > least, np.ceil(2.5 - np.log10(most - least)), 0))
        return np.where(decimals < 16, decimals, np.inf)

    def _is_padding(self, at: int) -> bool:
        return self.left.get(at) == EMPTY and self.grid.has_header and self.grid.names[at] == f"column {at + 1}"


def _is_rounded(values: Array, places: int) -> Array:
    return ((values.round(places) == values) | np.isnan(values)).all(0)


def read_table(
    path: PathLike,
    options: ReadOptions | None = None,
    *,
    use: Sequence[str] = (),
    ignore: Sequence[str] = (),
    keys: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Read text (gzipped or not, or `-`), xlsx, Parquet, `.npy` or Matrix Market.

    Text, ids, counters and times are set aside, as are the columns in `ignore`; those in `use` are measurements
    whatever they look like. Both take names, or numbers from 1. `keys` sets more aside, by the flag that names them.
    """
    options = options or ReadOptions()
    if parquet.is_folder(path):
        grid: Grid = FrameGrid(str(path), *parquet.scan_parquet(path), options)
    else:
        grid = open_grid(Source(path), options)
    return select_measurements(grid, options, suffix_of(path), use=use, ignore=ignore, keys=keys)


def select_measurements(
    grid: Grid,
    options: ReadOptions,
    suffix: str,
    *,
    use: Sequence[str] = (),
    ignore: Sequence[str] = (),
    keys: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    for at, code in column_codes(grid.name, grid.names, options):
        grid.numbers.values[is_code(grid.numbers.values[:, at], code), at] = np.nan
    rows = np.flatnonzero(~grid.is_spacer | (len(grid.names) == 1))
    left = grid.labels(rows)
    for at in find_columns(grid.name, grid.names, use, "--use"):
        left.pop(at, None)
    left |= {int(at): EMPTY for at in np.flatnonzero((np.isnan(grid.numbers.values) & ~grid.numbers.is_text).all(0))}
    for flag, wanted in {IGNORED: ignore, **(keys or {})}.items():
        left |= dict.fromkeys(find_columns(grid.name, grid.names, wanted, flag), flag)
    columns = np.setdiff1d(np.arange(len(grid.names)), np.array(list(left), int))
    table = Table(grid, rows, columns, dict(sorted(left.items())), suffix)
    _check(table, options)
    return table


def _check(table: Table, options: ReadOptions) -> None:
    grid = table.grid

    def first(cells: Array) -> tuple[str, str, int] | None:
        if not np.take(cells.any(0), table.columns).any():
            return None
        row, column = divmod(int(np.argmax(cells[:, table.columns])), len(table.columns))
        at = int(table.columns[column])
        return grid.place(row, at), str(grid.column(at)[row])[:40], at + 1

    if not len(table.columns):
        raise InputError(
            f"{grid.name} has no column of measurements ({grid.describe()}). {' '.join(table.describe()[1:])} "
            "If it was misread, name its --separator or --decimal, or a column to --use."
        )
    if (found := first(grid.numbers.is_text)) and re.match(r"[<>≤≥]=? ?[0-9.,]", found[1]):
        raise InputError(
            f"{found[0]} holds {found[1]!r}, a limit, which a fill would not respect. Put a number in its place, or "
            f"add --ignore {found[2]} to leave the column as it is, or --missing={found[1]!r} to fill it regardless."
        )
    if found:
        raise InputError(
            f"{found[0]} holds {found[1]!r} among numbers. Correct it; or add --missing={found[1]!r} if it marks a "
            f"gap, or --ignore {found[2]} to leave the column as it is."
        )
    if found := first(grid.numbers.unsure):
        raise unsure_error(*found[:2])
    if found := first(np.isinf(grid.numbers.values)):
        raise InputError(f"{found[0]} is infinite. Correct it, or add --missing={found[1]} to treat it as a gap.")
    refuse_codes(table.values, options, table.place, columns=table.columns)
