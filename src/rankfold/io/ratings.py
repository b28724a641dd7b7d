"""Ratings and pairs: rows of user, item and value, with ids kept as text.

    ratings = read_ratings("log.csv")  # the whole file, with its ids numbered, in 12 to 16 bytes a rating

    reader = RatingsReader("log/")  # a file of any size, or a Parquet folder; opening it reads only its start
    for frame in reader.batches():  # polars frames of user, item (String) and value (Float64), in constant memory
        ...

To share the reading of Parquet, give each process a `part=` from `parquet.parquet_parts`, or a range of its rows.
Batches are checked cell by cell. Codes such as -999 show only against the other values, in a `LogSummary`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.dialect import Dialect
from rankfold.io.formats import matrix_market, npy, parquet
from rankfold.io.formats.text import Parsed, TextReader
from rankfold.io.numbers import parse_numbers, unsure_error
from rankfold.io.options import ReadOptions
from rankfold.io.rows import RowReader
from rankfold.io.streams import ENCODING_BYTES, Format, Source, damage_reported
from rankfold.schema.codes import is_code
from rankfold.schema.features import Features
from rankfold.schema.ids import Ids
from rankfold.schema.logs import read_whole
from rankfold.schema.roles import LogSettings, find_roles, names_a_role

_BATCH_ROWS = 1 << 18
_NUMERIC = "value", "weight"


class Ratings(NamedTuple):
    """Rating k is `values[k]`, by user `users[rows[k]]` of item `items[cols[k]]`, in the file's order.

    The ids are sorted as text. Repeated pairs are all there. `n_blank` rows had no value, and were left out.
    """

    users: pl.Series
    items: pl.Series
    rows: Array
    cols: Array
    values: Array
    n_blank: int
    description: str


class RatingsReader:
    """Opens text (gzipped or not, or `-`), xlsx, Parquet (a file or a folder), `.npy` or Matrix Market.

    `columns` are the fields of `LogSettings`: `user`, `item`, `value` and `time` name a column, or give its number
    from 1. With `pairs`, only user and item are read. A `part` stands in for the Parquet file or folder at `path`.
    `fitted` are the settings of a model that these rows are for.
    """

    def __init__(
        self,
        path: PathLike,
        options: ReadOptions | None = None,
        *,
        pairs: bool = False,
        timed: bool = True,
        part: parquet.ParquetPart | None = None,
        fitted: LogSettings | None = None,
        **columns: Any,
    ) -> None:
        options, self._part = options or ReadOptions(), part
        settings = LogSettings(missing=options.missing, keep=options.keep, **columns).after(fitted or LogSettings())
        self.options = replace(options, missing=settings.missing)
        self._input: RowReader | pl.LazyFrame
        source = None if part or parquet.is_folder(path) else Source(path)
        self.name, self.format = (source.name, source.format) if source else (str(path), Format.PARQUET)

        def is_name(cell: str) -> bool:
            return cell in (*columns.values(), *settings.usual.values()) or names_a_role(cell)

        if part:
            self.name, self._input = str(part.file), part.scan()
        elif source is None or source.format == Format.PARQUET:
            self._input, _ = parquet.scan_parquet(source or path)
        elif source.format == Format.TEXT:
            self._input = TextReader(source, self.options, is_name, sample=ENCODING_BYTES)
        elif source.format == Format.EXCEL:
            from rankfold.io.formats.excel import SheetReader

            self._input = SheetReader(source, self.options, is_name)
        else:
            self._input = (npy if source.format == Format.NUMPY else matrix_market).read_entries(source).lazy()
        if isinstance(self._input, RowReader):
            self.names, header = self._input.layout.names, self._input.layout.header
        else:
            self.names = header = self._input.collect_schema().names()
        self.roles = find_roles(str(part.root) if part else self.name, self.names, header, settings, pairs=pairs)
        self._columns = {role: at for role, at in self.roles.columns.items() if timed or role not in ("time", "clock")}
        if isinstance(self._input, RowReader):
            self._input.options = replace(self.options, missing=(*self.options.missing, *map(str, self.roles.missing)))

    @property
    def dialect(self) -> Dialect | None:
        """For answering in kind: pass it to `write_frame`."""
        return self._input.dialect if isinstance(self._input, TextReader) else None

    def describe(self) -> str:
        found = self._input.describe() if isinstance(self._input, RowReader) else self.format.value
        return f"{found}; {self.roles.describe()}"

    def batches(self) -> Iterator[pl.DataFrame]:
        """Frames of `user` and `item` (String) and `value` (finite Float64), in the file's order. Can be run once."""
        for frame in self.raw_batches():
            yield frame.select(pl.col("user", "item").cast(pl.String), pl.col("^value$")).drop_nans()

    def raw_batches(self) -> Iterator[Any]:
        """Frames with a column for each role. Ids may come as integers, and a value that is missing is NaN."""
        count, source = 0, self._input
        for frame, lines in (
            self._text_batches(source) if isinstance(source, RowReader) else self._typed_batches(source)
        ):
            for role in ("user", "item"):
                if (absent := _is_blank(frame[role])).any():
                    raise InputError(
                        f"{self._place(lines[absent.arg_true()[0]], role)} has no {role} id. "
                        "Supply it, or delete the row if it is a total or a note."
                    )
            if "value" in frame and (infinite := frame["value"].is_infinite()).any():
                raise InputError(f"{self._place(lines[infinite.arg_true()[0]], 'value')} is infinite. Correct it.")
            if not count:
                self.roles.check_order(frame)
            count += len(frame)
            yield frame
        if not count and not self._part:
            what = "ratings" if "value" in self._columns else "pairs"
            raise InputError(f"{self.name} has no {what} ({self.describe()}). Check that it was exported in full.")

    def _text_batches(self, reader: RowReader) -> Iterator[tuple[pl.DataFrame, Array]]:
        texts = {role: at for role, at in self._columns.items() if role not in _NUMERIC}
        numeric = {role: at for role, at in self._columns.items() if role in _NUMERIC}
        value = list(numeric.values())
        for rows in (
            reader.quick_batches(list(texts.values()), value) if isinstance(reader, TextReader) else reader.batches()
        ):
            if isinstance(rows, Parsed):
                yield rows.frame.select(**{role: str(at) for role, at in self._columns.items()}), rows.lines
                continue
            frame = pl.DataFrame({role: rows.cells([at]) for role, at in texts.items()})
            for role, at in numeric.items():
                numbers = reader.numbers(rows, [at])
                if numbers.is_text.any():
                    raise self._text_error(numbers.is_text, rows.cells([at]), rows.lines, role)
                frame = frame.with_columns(pl.Series(role, numbers.values.ravel()))
            yield frame, rows.lines

    def _typed_batches(self, scan: pl.LazyFrame) -> Iterator[tuple[pl.DataFrame, Array]]:
        chosen, first = scan.select(**{role: pl.nth(at) for role, at in self._columns.items()}), 1
        first += self._part.first if self._part else 0
        with damage_reported(self.name, self.format):
            for frame in chosen.collect_batches(chunk_size=_BATCH_ROWS):
                lines, first = np.arange(first, first + len(frame)), first + len(frame)
                ids = (frame[role] for role in ("user", "item"))
                frame = frame.with_columns(parquet.as_text(column) for column in ids if not column.dtype.is_integer())
                numbers = {role: self._typed_values(frame[role], lines) for role in _NUMERIC if role in frame}
                yield frame.with_columns(**numbers), lines

    def _typed_values(self, column: pl.Series, lines: Array) -> Array:
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            values = column.cast(pl.Float64).to_numpy()
            return np.where(is_code(values, self.roles.missing), np.nan, values)
        cells = column.cast(pl.String)
        numbers = parse_numbers(cells, 1, self.options)
        if numbers.is_text.any():
            raise self._text_error(numbers.is_text, cells, lines, column.name)
        if numbers.unsure.any():
            at = int(np.argmax(numbers.unsure))
            raise unsure_error(self._place(lines[at], column.name), cells[at])
        return np.where(is_code(numbers.values, self.roles.missing), np.nan, numbers.values).ravel()

    def _text_error(self, is_text: Array, cells: pl.Series, lines: Array, role: str) -> InputError:
        at = int(np.argmax(is_text))
        return InputError(
            f"{self._place(lines[at], role)} holds {cells[at][:40]!r}, which is not a number. Correct it, "
            f"name it with --missing if it means no rating, or name another column with --{role}. For a log with no "
            "values, add --feedback clicks."
        )

    def _place(self, line: int, role: str) -> str:
        if isinstance(self._input, RowReader):
            return self._input.place(line, self._columns[role])
        return f"{self.name}, row {line}, column {self.roles.name(role)!r}"


def read_ratings(path: PathLike, options: ReadOptions | None = None, **columns: Any) -> Ratings:
    """A whole file, with its ids numbered. The values are float32 where that loses nothing."""
    users, items, (rows, cols, values, *_), summary = read_whole(RatingsReader(path, options, timed=False, **columns))
    summary.checked()  # codes are refused, while wild values are the caller's to judge
    texts = [pl.Series(ids.labels.tolist(), dtype=pl.String) for ids in (users, items)]
    for codes, ids in zip((rows, cols), texts, strict=True):
        codes[:] = ids.arg_sort().arg_sort().cast(pl.Int32).to_numpy()[codes]
    return Ratings(texts[0].sort(), texts[1].sort(), rows, cols, values, summary.n_blank, summary.description)


def read_features(path: PathLike, side: str, options: ReadOptions) -> Features:
    """Any table, with the user or the item in its first column."""
    from rankfold.io.tables import read_grid

    grid = read_grid(path, options)
    rows = np.flatnonzero(~grid.is_spacer)
    ids = grid.column(0).gather(rows)
    if (absent := _is_blank(ids := parquet.as_text(ids))).any():
        raise InputError(f"{grid.place(rows[absent.arg_true()[0]], 0)} has no {side} id. Supply it, or delete the row.")
    return Features.of(grid.cells(rows), ids, side)


def read_items(path: PathLike, options: ReadOptions, known: Ids, heading: str | None) -> list[str]:
    """The column of a table with this `heading` or "item", or else the first with a `known` id.

    A list need not have a heading, so one that it has is returned as an id.
    """
    from rankfold.io.tables import read_grid

    grid = read_grid(path, replace(options, header=options.header or False))
    columns = [
        [name] * grid.has_header + parquet.as_text(grid.column(at)).drop_nulls().to_list()
        for at, name in enumerate(grid.names)
    ]
    headings = "item", heading
    return max(columns, key=lambda ids: (any(id in headings for id in ids[:1]), (known.find(ids, "item") >= 0).any()))


def _is_blank(ids: pl.Series) -> pl.Series:
    return ids.is_null() if ids.dtype.is_integer() else (ids == "").fill_null(True)
