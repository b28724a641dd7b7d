"""New tables of results, in the format that the output's suffix names."""

from collections.abc import Sequence
from typing import BinaryIO

import polars as pl
import polars.selectors as cs

from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.io.appending import Appending
from rankfold.io.dialect import Dialect
from rankfold.io.formats.matrix_market import dump_matrix_market
from rankfold.io.formats.npy import dump_npy
from rankfold.io.formats.parquet import dump_parquet
from rankfold.io.formulas import with_formulas_marked
from rankfold.io.options import SPACES
from rankfold.io.streams import Format, format_named, holds_only_numbers, suffix_of, writing

_BATCH_CELLS = 1 << 20


def write_frame(frame: pl.DataFrame, path: PathLike, dialect: Dialect | None = None, *, header: bool = True) -> None:
    """Write `.xlsx`, `.parquet`, `.npy`, `.mtx`, or else text; `-` is standard output. NaN is written as a gap.

    Text follows `dialect`, usually the input's, as far as the suffix allows: `.tsv` has tabs, and `.csv` does not.
    """
    with writing(path) as file:
        dump_frame(frame, path, file, dialect, header=header)


def dump_frame(
    frame: pl.DataFrame, path: PathLike, file: BinaryIO, dialect: Dialect | None = None, *, header: bool = True
) -> None:
    """As `write_frame`, into a file that `writing(path)` has opened."""
    kind = format_named(path)
    if holds_only_numbers(path):
        if words := frame.select(~(cs.numeric() | cs.boolean())).columns:
            raise InputError(
                f"Cannot write {path}: it holds only numbers, and the column {words[0]!r} would be lost. "
                "Write a .csv, .xlsx or .parquet file."
            )
        (dump_npy if kind == Format.NUMPY else dump_matrix_market)(frame.to_numpy(), file)
        return
    frame = frame.with_columns(cs.float().fill_nan(None))
    if kind == Format.PARQUET:
        dump_parquet(frame, file)
        return
    if nested := frame.select(cs.nested() | cs.binary()).columns:
        raise InputError(f"Cannot write {path}: it has no place for the column {nested[0]!r}. Write a .parquet file.")
    if kind == Format.EXCEL:
        from rankfold.io.formats.excel import write_sheet

        write_sheet(frame, file, header=header)
        return
    frame = frame.with_columns(cs.duration().dt.to_string())
    dialect, step = dialect_for(path, dialect), max(1, _BATCH_CELLS // max(1, frame.width))
    is_new = not (isinstance(file, Appending) and file.is_started)
    for start in range(0, max(1, frame.height), step):
        file.write(frame_bytes(frame.slice(start, step), dialect, first=is_new and start == 0, header=header))


def dialect_for(path: PathLike, given: Dialect | None) -> Dialect:
    """A dialect for a new file: the given one, with a separator that any CSV reader takes and the suffix allows."""
    given, suffix = given or Dialect(), suffix_of(path)
    separator = "\t" if suffix == ".tsv" else given.separator
    if len(separator.encode()) > 1 or separator == " " or (separator == "\t" and suffix == ".csv"):
        separator = "\t" if separator in (SPACES, " ") and suffix != ".csv" else ";" if given.decimal == "," else ","
    return Dialect(separator, given.decimal, given.encoding, given.newline, given.has_bom)


def frame_bytes(frame: pl.DataFrame, dialect: Dialect, *, first: bool, header: bool = True) -> bytes:
    """A batch of rows as text, for output that is written as it goes. The dialect comes from `dialect_for`."""
    text = with_formulas_marked(frame).write_csv(
        separator=dialect.separator,
        line_terminator=dialect.newline,
        decimal_comma=dialect.decimal == ",",
        include_header=first and header,
    )
    try:
        return dialect.encode(text, first=first)
    except UnicodeEncodeError as error:
        raise InputError(
            f"The output holds {text[error.start]!r}, which the input's encoding, {dialect.encoding}, cannot express. "
            "Save the input as UTF-8, or write a .xlsx or .parquet file."
        ) from None


def distinct(names: Sequence[str]) -> list[str]:
    """Names that a frame accepts: a repeat gets its column's number."""
    seen: dict[str, None] = {}
    for at, name in enumerate(names):
        while name in seen:
            name += f" ({at + 1})"
        seen[name] = None
    return list(seen)
