"""A table's cells as each format holds them, and the way back into that format with some of them changed."""

import copy
import io
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.body import Body
from rankfold.io.dialect import Dialect
from rankfold.io.fields import joiner, trimmed
from rankfold.io.formats import parquet
from rankfold.io.formats.matrix_market import dump_matrix_market, read_matrix_market
from rankfold.io.formats.npy import dump_npy, read_npy
from rankfold.io.formats.text import TextReader
from rankfold.io.limits import check_cells
from rankfold.io.numbers import ZERO_PADDED, Numbers
from rankfold.io.options import SPACES, ReadOptions
from rankfold.io.percentages import Percentages
from rankfold.io.rows import Records, RowReader, Rows
from rankfold.io.streams import Format, Source, damage_reported
from rankfold.kernels.threads import map_blocks, slices
from rankfold.schema.codes import as_codes, is_code
from rankfold.schema.containers import Polars, with_words
from rankfold.schema.kinds import Kind
from rankfold.schema.labels import are_whole, names_a_time
from rankfold.schema.views import FileCells

if TYPE_CHECKING:
    from rankfold.io.formats.excel import SheetReader

_CHUNK_CELLS = 1 << 17


class Grid(ABC):
    """Every column of a file's rows of data. `is_spacer` marks rows with nothing at all between their separators."""

    name: str
    format: Format
    names: list[str]
    numbers: Numbers
    is_spacer: Array
    places: Array
    """Of each row among the file's, of which the grid may have only some."""
    has_header = True
    dialect: Dialect | None = None
    percent_signs: Mapping[int, str] = MappingProxyType({})
    """What follows each number, in the columns that are written like `12%`."""
    counters: Sequence[int] = ()
    """Columns that count the file's rows, which an excerpt does not show."""

    @abstractmethod
    def column(self, at: int) -> pl.Series:
        """As the file holds it: trimmed text, or typed values."""

    @abstractmethod
    def write_changed(self, file: BinaryIO, rows: Array, columns: Array, values: Array, words: pl.Series) -> None:
        """The file again, with these cells, given in reading order, set to these words, or where null, values."""

    @abstractmethod
    def _hold(self, parts: Sequence[tuple[Self, Array]]) -> None:
        """See `excerpt`."""

    def excerpt(self, parts: Sequence[tuple[Self, Array]]) -> Self:
        """A grid, only to be read, with a copy of some rows of each of several from this one's file."""
        new, by_row = copy.copy(self), ("values", "is_text", "unsure")
        cells = {name: np.concatenate([getattr(grid.numbers, name)[rows] for grid, rows in parts]) for name in by_row}
        new.numbers = self.numbers._replace(**cells)  # type: ignore[arg-type]
        new.is_spacer = np.concatenate([grid.is_spacer[rows] for grid, rows in parts])
        new.places = np.concatenate([grid.places[rows] for grid, rows in parts])
        new._hold(parts)
        return new

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.values.shape

    def place(self, row: int, column: int) -> str:
        name = repr(self.names[column]) if self.has_header else column + 1
        return f"{self.name}, row {self.places[row] + 1}, column {name}"

    def describe(self) -> str:
        return self.format.value

    def cells(self, rows: Array, stored: Mapping[int, Kind] | None = None) -> FileCells:
        """These rows, as the schema sees them."""
        values, is_text = (cells if len(rows) == len(cells) else cells[rows] for cells in self.numbers[:2])
        return FileCells(
            self.name,
            self.names,
            values,
            is_text,
            lambda at: self.column(at).gather(rows),
            lambda row, at: self.place(rows[row], at),
            stored=self.stored() | dict.fromkeys(self.counters, Kind.COUNTER) if stored is None else stored,
            percentages=self.percent_signs,
            has_labels=self.format not in (Format.NUMPY, Format.MATRIX_MARKET),
        )

    def stored(self) -> dict[int, Kind]:
        """See `Container.stored`."""
        return {}


def open_grid(source: Source, options: ReadOptions) -> Grid:
    if source.format == Format.TEXT:
        return TextGrid.whole(TextReader(source, options, sample=math.inf))
    if source.format == Format.EXCEL:
        from rankfold.io.formats.excel import SheetReader

        return SheetGrid.whole(SheetReader(source, options))
    if source.format == Format.PARQUET:
        return FrameGrid(source.name, *parquet.scan_parquet(source), options)
    array = read_npy(source) if source.format == Format.NUMPY else read_matrix_market(source)
    return ArrayGrid(source, array, options)


class _TypedInGrid(Grid):
    """Cells that are all text until read: delimited text and worksheets."""

    is_last, n_passed = True, 0

    def __init__(
        self, reader: RowReader, records: Records, is_row: Array, rows: Rows, numbers: Numbers, before: int = 0
    ) -> None:
        self.reader, self.name, self.names = reader, reader.name, reader.layout.names
        self.has_header, self.records, self.rows, self.numbers = (
            reader.layout.header is not None,
            records,
            rows,
            numbers,
        )
        self.is_spacer, self.record_of_row = records.is_empty[is_row], np.flatnonzero(is_row)
        self.places = before + np.arange(len(rows.lines))

    @classmethod
    def whole(cls, reader: RowReader) -> Self:
        blocks, count = [], 0
        for block in reader.records:
            blocks.append(block)
            check_cells(reader.name, count := count + len(block.lines), reader.layout.width)
        is_row, rows = (body := Body(reader)).whole(records := Records.joined(blocks))
        grid = cls._parsed(reader, records, is_row, rows)
        grid.n_passed = body.n_passed
        return grid

    @classmethod
    def _parsed(cls, reader: Any, records: Records, is_row: Array, rows: Rows) -> Self:
        """A worksheet's percentages are numbers already. One that was entered as text stays text."""
        return cls(reader, records, is_row, rows, reader.parse(rows))

    def _hold(self, parts: Sequence[tuple[Self, Array]]) -> None:
        width, quoted = self.rows.width, any(grid.rows.quoted for grid, _ in parts)
        fields = pl.concat(
            grid.rows.fields.gather((at[:, None] * width + np.arange(width)).ravel()) for grid, at in parts
        )
        lines = np.concatenate([grid.rows.lines[at] for grid, at in parts])
        self.rows = Rows(fields + "", lines, width, quoted)  # gathered text would keep all its block's in memory
        vars(self).pop("records", None)

    def column(self, at: int) -> pl.Series:
        return self.rows.cells([at])

    def place(self, row: int, column: int) -> str:
        return self.reader.place(self.rows.lines[row], column)

    def describe(self) -> str:
        return self.reader.describe() + f", {self.n_passed} of totals or notes passed over" * (self.n_passed > 0)

    def stored(self) -> dict[int, Kind]:
        head = trimmed(self.rows.fields.head(max(8, min(1000, _CHUNK_CELLS // len(self.names))) * len(self.names)))
        is_padded, has_decimals = (
            head.str.contains(pattern).to_numpy().reshape(-1, len(self.names)).any(0)
            for pattern in (ZERO_PADDED, r"[.,]0+\s?%?$")
        )
        values = self.numbers.values
        whole = np.flatnonzero(are_whole(values) & ~has_decimals & ~np.isnan(values).all(0)).tolist()
        return {at: Kind.ID if np.take(is_padded, at) else Kind.WHOLE for at in whole}


class TextGrid(_TypedInGrid):
    format = Format.TEXT
    dialect: Dialect

    @classmethod
    def _parsed(cls, reader: Any, records: Records, is_row: Array, rows: Rows) -> Self:
        return cls.part(Percentages(reader), reader, records, is_row, rows)

    @classmethod
    def part(
        cls, percentages: Percentages, reader: TextReader, records: Records, is_row: Array, rows: Rows, before: int = 0
    ) -> Self:
        grid = cls(reader, records, is_row, rows, percentages.parse(rows), before)
        grid.dialect, grid.percent_signs = reader.dialect, percentages.signs
        return grid

    def write_changed(self, file: BinaryIO, rows: Array, columns: Array, values: Array, words: pl.Series) -> None:
        dialect, records, count = self.dialect, self.record_of_row[rows], len(self.records.lines)

        def encode(block: slice) -> bytes:
            chunk, chosen = self.records.fields[block], slice(*np.searchsorted(records, [block.start, block.stop]))
            lengths, fields = chunk.list.len().to_numpy().astype(int), chunk.explode()
            ends, within = np.cumsum(lengths), records[chosen] - block.start
            held = columns[chosen] < lengths[within]  # a row may leave out the unnamed columns at its end
            changed = columns[chosen][held]
            places = (ends - lengths)[within[held]] + changed
            new = self._spelled(values[chosen][held], words[chosen].filter(held), changed, fields.gather(places))
            fields = fields.scatter(places, new)
            after = pl.repeat(joiner(dialect.separator), len(fields), eager=True).scatter(ends - 1, dialect.newline)
            if block.stop == count and self.is_last and not dialect.ends_with_newline:
                after[-1] = ""
            return dialect.encode((fields + after).str.join("").item(), first=not (block.start or self.places[0]))

        file.writelines(map_blocks(encode, slices(count, max(1, _CHUNK_CELLS // len(self.names)))))

    def _spelled(self, values: Array, words: pl.Series, columns: Array, old: pl.Series) -> pl.Series:
        """New cells, with the decimal mark of their column and the padding and quotes of the cell they replace."""
        separator, new, was = self.dialect.separator, pl.col("new"), pl.col("old")
        cells = pl.DataFrame({"new": values, "old": old, "comma": self.numbers.decimal_comma[columns]})
        cells = cells.with_columns(new.cast(pl.String).str.strip_suffix(".0"))
        cells = cells.with_columns(pl.when("comma").then(new.str.replace(".", ",", literal=True)).otherwise(new))
        if self.percent_signs:
            cells = cells.with_columns(new + pl.Series(columns).replace_strict(self.percent_signs, default=""))
        cells = cells.with_columns(new=pl.coalesce(words, new))
        marks = ['"', "\n", "\r", " " if separator == SPACES else separator]
        needs_quotes = was.str.contains('"', literal=True) | new.str.contains_any(marks)
        cells = cells.with_columns(
            new=pl.when(needs_quotes).then('"' + new.str.replace_all('"', '""') + '"').otherwise(new)
        )
        padded = was.str.extract(r"^([ \t]?)") + new
        return cells.select(
            padded.str.pad_start(was.str.len_chars())
            if separator == SPACES and old.str.starts_with(" ").any()
            else padded
        ).to_series()


class SheetGrid(_TypedInGrid):
    format = Format.EXCEL
    reader: "SheetReader"

    def write_changed(self, file: BinaryIO, rows: Array, columns: Array, values: Array, words: pl.Series) -> None:
        cells = np.where(words.is_null(), values.astype(object), words.to_numpy())
        self.reader.write_changed(file, self.rows.lines[rows], columns, cells)

    def stored(self) -> dict[int, Kind]:
        # A formula's stored result takes a gap for zero, and it follows the fills once the workbook is opened.
        counts = self.reader.n_formulas
        calculated = [at for at in range(len(self.names)) if 2 * counts.get(at, 0) > len(self.rows.lines)]
        return super().stored() | dict.fromkeys(calculated, Kind.FORMULA)


class FrameGrid(Grid):
    format = Format.PARQUET

    def __init__(
        self, name: str, scan: pl.LazyFrame, metadata: dict[str, str], options: ReadOptions, before: int = 0
    ) -> None:
        self.metadata = metadata
        with damage_reported(name, Format.PARQUET):
            self.name, self.names = name, scan.collect_schema().names()
            check_cells(name, parquet.count_rows(scan), len(self.names))
            self.frame = scan.collect()
        if self.frame.is_empty():
            raise InputError(f"{name} has no rows of data. Check that it was saved in full.")
        self._typed = Polars(self.frame)
        values, is_text = self._typed.parsed(np.arange(len(self.names)))
        self.numbers = _as_numbers(np.require(values, float, "W"), options)._replace(is_text=is_text)
        self.is_spacer, self.places = np.zeros(len(values), bool), before + np.arange(len(values))

    def _hold(self, parts: Sequence[tuple[Self, Array]]) -> None:
        # Through a file, since gathered text would keep all its block's in memory.
        self.frame = pl.read_ipc(pl.concat(grid.frame[rows] for grid, rows in parts).write_ipc(None).getvalue())
        self._typed = Polars(self.frame)

    def stored(self) -> dict[int, Kind]:
        """A pandas index labels the rows, whatever it holds."""
        stored, index = dict(self._typed.stored), list[object]()
        with suppress(LookupError, TypeError, ValueError):
            index += json.loads(self.metadata["pandas"])["index_columns"]
        for at, name in enumerate(self.names):
            if name in index and stored.get(at) is not Kind.TIME:
                stored[at] = Kind.TIME if names_a_time(name) else Kind.ID
        return stored

    def column(self, at: int) -> pl.Series:
        return self.frame.to_series(at).ext.storage()  # pandas' periods and intervals are extension types

    def write_changed(self, file: BinaryIO, rows: Array, columns: Array, values: Array, words: pl.Series) -> None:
        order, changed = np.argsort(columns, kind="stable"), []
        for chosen in np.split(order, np.flatnonzero(np.diff(columns[order])) + 1) if len(order) else []:
            column, new = self.column(int(columns[chosen[0]])), pl.Series(values[chosen])
            if not words.gather(chosen).has_nulls():
                blank = pl.repeat(None, len(column), dtype=pl.String, eager=True)
                changed.append(with_words(column, blank.scatter(rows[chosen], words.gather(chosen))))
                continue
            if not column.dtype.is_float() and not new.cast(column.dtype, strict=False).cast(pl.Float64).equals(new):
                column = column.cast(pl.Float64)
            changed.append(column.scatter(rows[chosen], new.cast(column.dtype)))
        frame, metadata = self.frame.with_columns(changed), None
        if "pandas" in self.metadata and frame.schema == self.frame.schema:
            # The metadata names the index. It also states each type, and polars stores a few in other units.
            parquet.dump_parquet(head := frame.head(100), described := io.BytesIO(), self.metadata)
            with suppress(pl.exceptions.PolarsError):
                metadata = self.metadata if pl.read_parquet(described.getvalue()).equals(head) else None
        parquet.dump_parquet(frame, file, metadata)


class ArrayGrid(Grid):
    """An array's first axis gives the rows, and all its others the columns."""

    has_header = False

    def __init__(self, source: Source, array: Any, options: ReadOptions, before: int = 0) -> None:
        self.name, self.format = source.name, source.format
        if not array.ndim or 0 in array.shape or array.dtype.kind == "c":
            raise InputError(
                f"{self.name} holds {array.dtype} of shape {array.shape}; a table of real numbers is needed."
            )
        check_cells(self.name, array.shape[0], int(np.prod(array.shape[1:])))
        self.is_sparse, self.places = not isinstance(array, np.ndarray), before + np.arange(array.shape[0])
        if self.is_sparse:
            entries, array = array, np.full(array.shape, np.nan)
            array[entries.coords] = entries.data
            if (clash := (array[entries.coords] != entries.data) & ~np.isnan(entries.data)).any():
                row, column = (int(line[np.argmax(clash)]) for line in entries.coords)
                raise InputError(f"{self.place(row, column)} is given twice, with different values. Keep one.")
        self.array = array
        with np.errstate(all="ignore"):
            self.numbers = _as_numbers(array.reshape(len(array), -1).astype(np.float64), options)
        self.names = [f"column {at + 1}" for at in range(self.numbers.values.shape[1])]
        self.is_spacer = np.zeros(len(array), bool)

    def _hold(self, parts: Sequence[tuple[Self, Array]]) -> None:
        self.array = np.concatenate([grid.array[rows] for grid, rows in parts])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def stored(self) -> dict[int, Kind]:
        return dict.fromkeys(range(len(self.names)), Kind.WHOLE) if self.array.dtype.kind in "iu" else {}

    def column(self, at: int) -> pl.Series:
        return pl.Series(self.numbers.values[:, at], nan_to_null=True)

    def write_changed(self, file: BinaryIO, rows: Array, columns: Array, values: Array, words: pl.Series) -> None:
        array = self.array.astype(self.array.dtype if self.array.dtype.kind == "f" else np.float64, order="C")
        array.reshape(len(array), -1)[rows, columns] = values
        if self.format == Format.NUMPY:
            dump_npy(array, file)
        else:
            dump_matrix_market(array, file, sparse=self.is_sparse)


def _as_numbers(values: Array, options: ReadOptions) -> Numbers:
    values[is_code(values, as_codes(options.missing))] = np.nan
    return Numbers(
        values, np.zeros(values.shape, bool), np.zeros(values.shape[1], bool), np.zeros(values.shape, bool), None
    )
