"""Ratings and pairs: rows of user, item and value, with ids kept as text.

    ratings = read_ratings("log.csv")  # the whole file, with its ids numbered, in 12 to 16 bytes a rating

    reader = RatingsReader("log/")  # a file of any size, or a Parquet folder; opening it reads only its start
    for frame in reader.batches():  # polars frames of user, item (String) and value (Float64), in constant memory
        ...

To share the reading of Parquet, give each process a `part=` from `parquet.parquet_parts`, or a range of its rows.
Batches are checked cell by cell. Codes such as -999 show only against the other values, so a caller that never holds
them all should give a sample to `codes.refuse_codes`.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array, check_memory
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.dialect import Dialect
from rankfold.io.formats import matrix_market, npy, parquet
from rankfold.io.formats.text import Parsed, TextReader
from rankfold.io.numbering import Numbering
from rankfold.io.numbers import parse_numbers, unsure_error
from rankfold.io.options import ReadOptions
from rankfold.io.rows import RowReader
from rankfold.io.streams import ENCODING_BYTES, Format, Source, damage_reported
from rankfold.kernels.threads import map_blocks
from rankfold.schema.codes import as_codes, column_codes, is_code, refuse_codes
from rankfold.schema.dates import are_unix_times, with_clock
from rankfold.schema.rating_times import TimeReader, oldest_first
from rankfold.schema.roles import assign_columns, clock_column, names_a_role, time_column

_BATCH_ROWS = 1 << 18
_ROWS_TO_SHOW_ORDER = 20
_BYTES_PER_RATING = 32  # the least that a fit in memory needs


class Ratings(NamedTuple):
    """Rating k is `values[k]`, by user `users[rows[k]]` of item `items[cols[k]]`, in the file's order.

    If `in_time_order`, they are sorted by the column `time_name` instead. The ids are sorted as text. Repeated
    pairs are all there. `n_blank` rows had no value, and were left out.
    """

    users: pl.Series
    items: pl.Series
    rows: Array
    cols: Array
    values: Array
    n_blank: int
    description: str
    time_name: str | None
    in_time_order: bool


class RatingsReader:
    """Opens text (gzipped or not, or `-`), xlsx, Parquet (a file or a folder), `.npy` or Matrix Market.

    `user`, `item` and `value` name a column, or give its number from 1. Otherwise columns are found by their names,
    and without a header they come in that order. With `pairs`, only user and item are read. A `part` stands in
    for the Parquet file or folder at `path`, and may hold no rating. With `timed`, batches also have
    the column at `time_column`, if there is one, as `time`.
    """

    def __init__(
        self,
        path: PathLike,
        options: ReadOptions | None = None,
        *,
        user: str | None = None,
        item: str | None = None,
        value: str | None = None,
        pairs: bool = False,
        timed: bool = False,
        part: parquet.ParquetPart | None = None,
    ) -> None:
        self.options, self.n_blank, self._part = options or ReadOptions(), 0, part
        flags = {"user": user, "item": item} | ({} if pairs else {"value": value})
        self._input: RowReader | pl.LazyFrame
        source = None if part or parquet.is_folder(path) else Source(path)
        self.name, self.format = (source.name, source.format) if source else (str(path), Format.PARQUET)

        def is_name(cell: str) -> bool:
            return cell in flags.values() or names_a_role(cell)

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
        self.columns = assign_columns(self.name, self.names, header, flags)
        if codes := column_codes(self.name, self.names, self.options.missing):
            ours = tuple(str(code) for at, code in codes if at == self.columns.get("value"))
            self.options = replace(self.options, missing=self.options.missing + ours)
            if isinstance(self._input, RowReader):
                self._input.options = self.options
        self._by_order = header is None and not pairs and all(flag is None for flag in flags.values())
        self.time_column = time_column(len(self.names), header, self.columns.values())
        self._time = {"time": self.time_column} if timed and self.time_column is not None else {}
        clock = clock_column(header, self._time["time"]) if self._time else None
        if clock is not None and clock not in self.columns.values():
            self._time["clock"] = clock

    @property
    def dialect(self) -> Dialect | None:
        """For answering in kind: pass it to `write_frame`."""
        return self._input.dialect if isinstance(self._input, TextReader) else None

    @property
    def time_name(self) -> str | None:
        return None if self.time_column is None else self.names[self.time_column]

    @property
    def value_place(self) -> str:
        return f"{self._part.root if self._part else self.name}, column {self.names[self.columns['value']]!r}"

    def describe(self) -> str:
        found = self._input.describe() if isinstance(self._input, RowReader) else self.format.value
        return f"{found}; " + ", ".join(f"{role} = {self.names[at]}" for role, at in self.columns.items())

    def batches(self) -> Iterator[pl.DataFrame]:
        """Frames of `user` and `item` (String) and `value` (finite Float64), in the file's order. Can be run once."""
        return (frame.cast({"user": pl.String, "item": pl.String}) for frame in self.raw_batches())

    def raw_batches(self) -> Iterator[pl.DataFrame]:
        """As `batches`, except that a batch's ids may come as integers, where that loses nothing."""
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
            if "value" in frame.columns:
                if (infinite := frame["value"].is_infinite()).any():
                    raise InputError(f"{self._place(lines[infinite.arg_true()[0]], 'value')} is infinite. Correct it.")
                if blank := int(frame["value"].is_nan().sum()):
                    frame, self.n_blank = frame.filter(pl.col("value").is_not_nan()), self.n_blank + blank
            if self._by_order and not count:
                self._check_order(frame.head(_ROWS_TO_SHOW_ORDER))
            if "clock" in frame.columns:
                frame = frame.with_columns(time=with_clock(frame["time"], frame["clock"])).drop("clock")
            count += len(frame)
            yield frame
        if not count and not self._part:
            what = "ratings" if "value" in self.columns else "pairs"
            raise InputError(f"{self.name} has no {what} ({self.describe()}). Check that it was exported in full.")

    def _check_order(self, head: pl.DataFrame) -> None:
        """With no header, refuse first columns that are plainly not user, item and value."""
        if len(head) < _ROWS_TO_SHOW_ORDER:
            return
        steps = head["user"].cast(pl.Int64, strict=False).diff().slice(1)
        if len(self.names) > len(self.columns) and steps.eq_missing(1).all():
            found = "first column counts the rows"
        elif are_unix_times(head["value"].to_numpy()):
            found = "third column holds times"
        else:
            return
        raise InputError(f"{self.name} has no header, and its {found}. Name its --user, --item and --value by number.")

    def _text_batches(self, reader: RowReader) -> Iterator[tuple[pl.DataFrame, Array]]:
        user, item, *value = self.columns.values()
        texts = {"user": user, "item": item} | self._time
        for rows in (
            reader.quick_batches(list(texts.values()), value) if isinstance(reader, TextReader) else reader.batches()
        ):
            if isinstance(rows, Parsed):
                yield rows.frame.select(**{role: str(at) for role, at in (texts | self.columns).items()}), rows.lines
                continue
            frame = pl.DataFrame({role: rows.cells([at]) for role, at in texts.items()})
            if value:
                numbers = reader.numbers(rows, value)
                if numbers.is_text.any():
                    raise self._text_error(numbers.is_text, rows.cells(value), rows.lines)
                frame = frame.with_columns(value=numbers.values.ravel())
            yield frame, rows.lines

    def _typed_batches(self, scan: pl.LazyFrame) -> Iterator[tuple[pl.DataFrame, Array]]:
        chosen, first = scan.select(**{role: pl.nth(at) for role, at in (self.columns | self._time).items()}), 1
        first += self._part.first if self._part else 0
        with damage_reported(self.name, self.format):
            for frame in chosen.collect_batches(chunk_size=_BATCH_ROWS):
                lines, first = np.arange(first, first + len(frame)), first + len(frame)
                ids = (frame[role] for role in ("user", "item"))
                frame = frame.with_columns(parquet.as_text(column) for column in ids if not column.dtype.is_integer())
                if "value" in frame.columns:
                    frame = frame.with_columns(value=self._typed_values(frame["value"], lines))
                yield frame, lines

    def _typed_values(self, column: pl.Series, lines: Array) -> Array:
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            values = column.cast(pl.Float64).to_numpy()
            return np.where(is_code(values, as_codes(self.options.missing)), np.nan, values)
        cells = column.cast(pl.String)
        numbers = parse_numbers(cells, 1, self.options)
        if numbers.is_text.any():
            raise self._text_error(numbers.is_text, cells, lines)
        if numbers.unsure.any():
            at = int(np.argmax(numbers.unsure))
            raise unsure_error(self._place(lines[at], "value"), cells[at])
        return numbers.values.ravel()

    def _text_error(self, is_text: Array, cells: pl.Series, lines: Array) -> InputError:
        at = int(np.argmax(is_text))
        return InputError(
            f"{self._place(lines[at], 'value')} holds {cells[at][:40]!r}, which is not a number. Correct it, "
            "name it with --missing if it means no rating, or name another column with --value."
        )

    def _place(self, line: int, role: str) -> str:
        if isinstance(self._input, RowReader):
            return self._input.place(line, self.columns[role])
        return f"{self.name}, row {line}, column {self.names[self.columns[role]]!r}"


def read_ratings(
    path: PathLike,
    options: ReadOptions | None = None,
    *,
    user: str | None = None,
    item: str | None = None,
    value: str | None = None,
    by_time: bool = False,
) -> Ratings:
    """A whole file, with its ids numbered. The values are float32 where that loses nothing."""
    reader = RatingsReader(path, options, user=user, item=item, value=value, timed=by_time)
    users, items, held, clock, times = Numbering(), Numbering(), array("f"), TimeReader(), []
    for frame in reader.raw_batches():
        check_memory(_BYTES_PER_RATING * len(held), f"Fitting {reader.name}", "Give --memory, to keep them on disk.")
        map_blocks(lambda side: side[0].add(side[1]), [(users, frame["user"]), (items, frame["item"])])
        if held.typecode == "f" and not frame["value"].cast(pl.Float32).cast(pl.Float64).equals(frame["value"]):
            held = array("d", np.asarray(held, np.float64).tobytes())
        held.frombytes(frame["value"].to_numpy().astype(held.typecode).tobytes())
        if "time" in frame.columns:
            times.append(clock.read(frame["time"], reader.time_name))
    values = np.asarray(held)
    refuse_codes(values[:, None], reader.options.keep, lambda *_: reader.value_place)
    (user_ids, rows), (item_ids, cols) = users.finish(), items.finish()
    if way := clock.tally.way:
        rows, cols, values = oldest_first(np.concatenate([part[way] for part in times]), rows, cols, values)
    return Ratings(
        user_ids, item_ids, rows, cols, values, reader.n_blank, reader.describe(), reader.time_name, bool(way)
    )


def _is_blank(ids: pl.Series) -> pl.Series:
    return ids.is_null() if ids.dtype.is_integer() else (ids == "").fill_null(True)
