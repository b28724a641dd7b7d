"""Numbers as people write them: decimal marks, thousands marks and the spellings of a gap.

Cells come as one flat series, row after row, so that a wide table costs what a tall one does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.arrays import Array
from rankfold.errors import InputError
from rankfold.io.options import ReadOptions

MISSING = (
    *("", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "<na>", r"\n"),
    *("?", ".", "..", "-", "--", "---", "–", "—"),
    *("#n/a", "#na", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"),
)


def _spelling(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+"
    return rf"^[+-]?(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?$"


_WITH_POINT, _WITH_COMMA = _spelling(".", ","), _spelling(",", ".")
_EITHER_WAY = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"


class Numbers(NamedTuple):
    """Cells read as numbers. `values` is NaN in gaps and in `is_text`, the cells that are neither number nor gap."""

    values: Array
    is_text: Array
    decimal_comma: Array  # for each column
    unsure: Array  # cells such as 1,234, where nothing in the file tells a decimal mark from a thousands mark
    decimal: str | None  # the mark that most cells show, if any does


def parse_numbers(
    cells: pl.Series, width: int, options: ReadOptions, *, separator: str | None = None, decimal: str | None = None
) -> Numbers:
    """Read rows of `width` trimmed cells. `decimal` is the mark that earlier rows of the same file have shown."""
    cells = cells.fill_null("")
    values = cells.cast(pl.Float64, strict=False).to_numpy(writable=True)
    odd = np.flatnonzero(np.isnan(values))
    odd = odd[~cells.gather(odd).str.to_lowercase().is_in(_spellings(options)).to_numpy()]
    plain, decimal = _plain(cells.gather(odd)), options.decimal or decimal
    comma, decimal_comma = np.full(len(values), decimal == ","), np.full(width, decimal == ",")
    unsure = np.zeros(len(values), bool)
    # A point is a decimal point, unless something hints at a locale in which it groups thousands.
    if decimal == "," or separator == ";" or plain.str.contains(r"^[+-]?[0-9. ]*,[0-9]").any():
        cells = cells.scatter(odd, plain)
        if not options.decimal:
            comma, decimal_comma, unsure, decimal = _find_marks(cells, width, decimal)
        again = comma & np.isfinite(values)
        again[odd] = True
        odd, plain = np.flatnonzero(again), cells.filter(again)
    for mark in (False, True):
        if (chosen := comma[odd] == mark).any():
            values[odd[chosen]] = _read_spelled(plain.filter(chosen), mark)
    is_text = np.zeros(len(values), bool)
    is_text[odd] = np.isnan(values[odd])
    if options.missing:
        values[np.isin(values, as_codes(options.missing))] = np.nan
    shape = (-1, width)
    return Numbers(values.reshape(shape), is_text.reshape(shape), decimal_comma, unsure.reshape(shape), decimal)


def as_codes(texts: Sequence[str]) -> Array:
    """The numbers among the values of a flag."""
    codes = pl.Series(texts, dtype=pl.String).str.replace(",", ".").cast(pl.Float64, strict=False)
    return codes.drop_nulls().to_numpy()


def classify(cells: pl.Series, options: ReadOptions) -> tuple[Array, Array]:
    """Which cells are numbers with either decimal mark, and which are gaps."""
    gap = cells.str.to_lowercase().is_in(_spellings(options))
    return _plain(cells).str.contains(f"{_WITH_POINT}|{_WITH_COMMA}|^[+-]?(?i:inf)$").to_numpy(), gap.to_numpy()


def unsure_error(place: str, text: str) -> InputError:
    return InputError(
        f"{place} holds {text!r}, and nothing in the file shows whether that mark starts the decimals or groups "
        "thousands. Name the decimal mark: --decimal . or --decimal ,"
    )


def _plain(cells: pl.Series) -> pl.Series:
    """With full-width digits, no-break spaces and the typographic minus made ordinary."""
    if (cells.str.len_bytes() == cells.str.len_chars()).all():
        return cells
    return cells.str.normalize("NFKC").str.replace("−", "-", literal=True)


def _spellings(options: ReadOptions) -> list[str]:
    return [*MISSING, *(text.strip().lower() for text in options.missing)]


def _find_marks(cells: pl.Series, width: int, seen: str | None) -> tuple[Array, Array, Array, str | None]:
    """Which cells and which columns have a decimal comma, which cells leave it open, and the file's usual mark.

    A cell such as 1,234 follows its column, or failing that the file, if those show one mark and not the other.
    """
    tests = {"point": _WITH_POINT, "comma": _WITH_COMMA, "either": _EITHER_WAY}
    patterns = cells.to_frame().select(**{name: pl.first().str.contains(pattern) for name, pattern in tests.items()})
    point, comma, either = (column.to_numpy().reshape(-1, width) for column in patterns)
    commas, points = (comma & ~point).sum(0), (point & ~comma).sum(0)
    silent = commas + points == 0
    commas[silent], points[silent] = commas.sum() + (seen == ","), points.sum() + (seen == ".")
    seen = seen or (None if silent.all() else "," if commas.sum() > points.sum() else ".")
    cell_comma = (comma & ~point) | (either & (commas > points))
    return cell_comma.ravel(), commas > points, (either & ((commas > 0) == (points > 0))).ravel(), seen


def _read_spelled(cells: pl.Series, comma: bool) -> Array:
    cell = pl.col("cell")
    digits = cell.str.replace_all("[. '’]" if comma else "[, '’]", "").str.replace(",", ".", literal=True)
    valid = cell.str.contains(_WITH_COMMA if comma else _WITH_POINT)
    return (
        cells.to_frame("cell").select(pl.when(valid).then(digits.cast(pl.Float64, strict=False))).to_series().to_numpy()
    )
