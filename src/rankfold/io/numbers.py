"""Numbers as people write them: decimal marks, thousands marks and the spellings of a gap.

Cells come as one flat series, row after row, so that a wide table costs what a tall one does.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.fields import trimmed
from rankfold.io.options import ReadOptions
from rankfold.kernels.threads import map_blocks, slices
from rankfold.schema.codes import are_gaps, as_codes

ZERO_PADDED = "^0[0-9]+$"
PERCENTAGE = r"^[+-]?[0-9.,]*[0-9]\s?%$"


def _spelling(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+"
    return rf"^[+-]?(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?$"


_NUMBER = "|".join([_spelling(".", ","), _spelling(",", "."), "^[+-]?(?i:inf)$"])
_EITHER_WAY = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_POINT, _COMMA, _EITHER, _TEXT = 1, 2, 4, 8  # what a cell shows of its decimal mark; 1,234 is _COMMA | _EITHER
_STRAY = 10  # cells that are outnumbered so many times are slips
_BLOCK_CELLS = 1 << 17


class Numbers(NamedTuple):
    """Cells read as numbers. `values` is NaN in gaps and in `is_text`, the cells that are neither number nor gap."""

    values: Array
    is_text: Array
    decimal_comma: Array  # for each column
    unsure: Array  # cells such as 1,234, where nothing in the file tells a decimal mark from a thousands mark
    decimal: str | None  # the mark that most cells show, if any does


def parse_numbers(
    fields: pl.Series,
    width: int,
    options: ReadOptions,
    *,
    quoted: bool = False,
    separator: str | None = None,
    decimal: str | None = None,
) -> Numbers:
    """Read rows of `width` fields. `decimal` is the mark that earlier rows of the same file have shown."""
    values, marks = np.empty(len(fields)), np.zeros(len(fields), np.uint8)
    blocks, decimal = slices(len(fields), _BLOCK_CELLS), options.decimal or decimal

    def read(block: slice) -> None:
        cells = fields[block]
        values[block] = cells.cast(pl.Float64, strict=False).to_numpy()
        odd = np.flatnonzero(np.isnan(values[block]))
        odd = odd[cells.gather(odd).str.len_bytes().to_numpy() > 0]
        if len(odd):
            values[block][odd], marks[block][odd] = _read_odd(cells.gather(odd), quoted, options.missing)

    def mark_points(block: slice) -> None:
        plain = np.flatnonzero((marks[block] == 0) & np.isfinite(values[block]))
        marks[block][plain] = _marks(_plain(trimmed(fields[block].gather(plain), quoted)))

    map_blocks(read, blocks)
    table, shown = values.reshape(-1, width), marks.reshape(-1, width)
    decimal_comma, unsure = np.full(width, decimal == ","), np.zeros(table.shape, bool)
    # A point is a decimal point, unless something hints at a locale in which it groups thousands.
    if decimal == "," or separator == ";" or (marks & _COMMA).any():
        map_blocks(mark_points, blocks)
        if options.decimal:
            marks[marks == (_POINT if decimal == "," else _COMMA)] = _TEXT
        else:
            _settle_by_size(table, shown)
            decimal_comma, is_open, decimal = _vote(shown, decimal)
            unsure = (shown & _EITHER > 0) & is_open
        grouped = shown == (_EITHER | np.where(decimal_comma, _POINT, _COMMA)).astype(np.uint8)
        table[grouped] = np.rint(1000 * table[grouped])
    table[is_text := shown == _TEXT] = np.nan
    if options.missing:
        values[np.isin(values, as_codes(options.missing))] = np.nan
    return Numbers(table, is_text, decimal_comma, unsure, decimal)


def classify(cells: pl.Series, options: ReadOptions) -> tuple[Array, Array]:
    """Which cells are numbers with either decimal mark, and which are gaps."""
    return _plain(cells).str.contains(_NUMBER).to_numpy(), are_gaps(cells, options.missing)


def unsure_error(place: str, text: str) -> InputError:
    return InputError(
        f"{place} holds {text!r}, and the file does not show whether that mark starts the decimals or groups "
        "thousands. Name the decimal mark: --decimal . or --decimal ,"
    )


def _plain(cells: pl.Series) -> pl.Series:
    """With full-width digits, no-break spaces and the typographic minus made ordinary."""
    if (cells.str.len_bytes() == cells.str.len_chars()).all():
        return cells
    return cells.str.normalize("NFKC").str.replace("−", "-", literal=True)


def _read_odd(fields: pl.Series, quoted: bool, gaps: tuple[str, ...]) -> tuple[Array, Array]:
    """The values and marks of fields that are no plain numbers. A lone mark is taken to start the decimals."""
    cells = _plain(trimmed(fields, quoted))
    values = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy(writable=True)
    marks = _marks(cells) if cells.str.contains(",", literal=True).any() else np.zeros(len(cells), np.uint8)
    rest = np.flatnonzero(np.isnan(values))
    marks[rest] = 0
    rest = rest[~are_gaps(cells.gather(rest), gaps)]
    marks[rest] = _TEXT
    if not len(rest := rest[cells.gather(rest).str.contains(_NUMBER).to_numpy()]):
        return values, marks
    point, comma = (_read_grouped(cells.gather(rest), *spelling) for spelling in (".,", ",."))
    values[rest] = np.fmax(point, comma)  # they agree where both exist
    marks[rest] = np.select([np.isnan(values[rest]), np.isnan(comma), np.isnan(point)], [_TEXT, _POINT, _COMMA], 0)
    return values, marks


def _marks(cells: pl.Series) -> Array:
    """For numbers with one mark at most."""
    point, comma, either = (cells.str.contains(pattern).to_numpy() for pattern in (r"\.", ",", _EITHER_WAY))
    return np.uint8(_POINT) * point | np.uint8(_COMMA) * comma | np.uint8(_EITHER) * either


def _read_grouped(cells: pl.Series, decimal: str, thousands: str) -> Array:
    values, valid = np.full(len(cells), np.nan), cells.str.contains(_spelling(decimal, thousands))
    digits = cells.filter(valid).str.replace_all(f"[{thousands} '’]", "").str.replace(",", ".", literal=True)
    values[valid.to_numpy()] = digits.cast(pl.Float64).to_numpy()
    return values


def _settle_by_size(values: Array, marks: Array) -> None:
    """A stray `21,5` of the same size as many like `20.134` shows that their mark starts the decimals."""
    for mark, other in ((_POINT, _COMMA), (_COMMA, _POINT)):
        is_open, is_stray = marks == mark | _EITHER, marks == other
        n_strays = is_stray.sum(0)
        for at in np.flatnonzero((n_strays > 0) & (_STRAY * n_strays <= is_open.sum(0))):
            sizes = abs(values[is_open[:, at], at])
            if sizes.min() / 2 < np.median(abs(values[is_stray[:, at], at])) < 2 * sizes.max():
                marks[is_open[:, at], at] = mark


def _vote(marks: Array, seen: str | None) -> tuple[Array, Array, str | None]:
    """Which columns have a decimal comma, which leave it open, and the file's usual mark.

    A cell such as 1,234 follows its column, or failing that the file, if those clearly show one mark.
    """
    commas, points = (marks == _COMMA).sum(0), (marks == _POINT).sum(0)
    usual = seen or ("," if commas.sum() > points.sum() else "." if points.any() else None)
    silent = commas + points == 0
    commas[silent], points[silent] = commas.sum() + (seen == ","), points.sum() + (seen == ".")
    is_open = _STRAY * np.minimum(commas, points) >= np.maximum(commas, points)
    # Nor does the odd cell elsewhere make a whole column a thousand times larger.
    against = (marks == (_EITHER | np.where(commas > points, _POINT, _COMMA)).astype(np.uint8)).sum(0)
    return commas > points, is_open | (silent & (seen is None) & (against > _STRAY * np.maximum(commas, points))), usual
