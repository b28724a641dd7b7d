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
    decimal_comma, unsure = np.zeros(width, bool), np.zeros(len(values), bool)
    plain = cells.gather(odd).str.normalize("NFKC").str.replace("−", "-", literal=True)
    # A point is a decimal point, unless something hints at a locale in which it groups thousands.
    hinted = "," in (options.decimal, decimal) or separator == ";" or plain.str.contains(r"^[+-]?[0-9. ]*,[0-9]").any()
    if hinted:
        cells = cells.scatter(odd, plain)
        decimal_comma, unsure, decimal = _find_marks(cells, width, options.decimal, decimal)
        odd = np.union1d(odd, np.flatnonzero(np.tile(decimal_comma, len(values) // width) & np.isfinite(values)))
        plain = cells.gather(odd)
    for comma in (False, True):
        if (chosen := decimal_comma[odd % width] == comma).any():
            values[odd[chosen]] = _read_spelled(plain.filter(chosen), comma)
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
    plain = cells.str.normalize("NFKC").str.replace("−", "-", literal=True)
    return plain.str.contains(f"{_WITH_POINT}|{_WITH_COMMA}|^[+-]?(?i:inf)$").to_numpy(), gap.to_numpy()


def unsure_error(place: str, text: str) -> InputError:
    return InputError(
        f"{place} holds {text!r}, and nothing in the file shows whether that mark starts the decimals or groups "
        "thousands. Name the decimal mark: --decimal . or --decimal ,"
    )


def _spellings(options: ReadOptions) -> list[str]:
    return [*MISSING, *(text.strip().lower() for text in options.missing)]


def _find_marks(cells: pl.Series, width: int, given: str | None, seen: str | None) -> tuple[Array, Array, str | None]:
    """A column follows its own cells where they show the mark, and otherwise the rest of the file."""
    if given:
        return np.full(width, given == ","), np.zeros(len(cells), bool), given
    point, comma, either = (
        cells.str.contains(pattern).to_numpy().reshape(-1, width) for pattern in (_WITH_POINT, _WITH_COMMA, _EITHER_WAY)
    )
    lead = (comma & ~point).sum(0) - (point & ~comma).sum(0)
    seen = seen or (None if not lead.any() else "," if lead.sum() > 0 else ".")
    return np.where(lead == 0, seen == ",", lead > 0), either.ravel() & (seen is None), seen


def _read_spelled(cells: pl.Series, comma: bool) -> Array:
    cell = pl.col("cell")
    digits = cell.str.replace_all("[. '’]" if comma else "[, '’]", "").str.replace(",", ".", literal=True)
    valid = cell.str.contains(_WITH_COMMA if comma else _WITH_POINT)
    return (
        cells.to_frame("cell").select(pl.when(valid).then(digits.cast(pl.Float64, strict=False))).to_series().to_numpy()
    )
