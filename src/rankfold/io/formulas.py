"""Text that a spreadsheet would run if it stood in a CSV file. An apostrophe before it keeps it text."""

import warnings

import polars as pl
import polars.selectors as cs

from rankfold.io.fields import trimmed

_FORMULA = r"(?s)^\s*(?:=.|[-+@].*[\w(])"
_HARMLESS = r"^\s*(?:[-+][0-9.,]+(?:[eE][-+]?[0-9]+)?\s?%?|@[\w.@-]+)\s*$"  # a signed number, or a handle
_SAID = (
    "Text that a spreadsheet would run as a formula, such as =1+1, is written with ' before it. "
    "rankfold reads such an id back without the mark, and .xlsx and .parquet files need none."
)


def with_formulas_marked(frame: pl.DataFrame) -> pl.DataFrame:
    """In its cells and in its columns' names. A warning says that it was done."""
    names = pl.Series(frame.columns, dtype=pl.String)
    texts = frame.select(cs.string(include_categorical=True) | cs.enum()).cast(pl.String)
    cells = [_marked(column) for column in texts if _is_formula(column).any()]
    if not cells and not _is_formula(names).any():
        return frame
    warnings.warn(_SAID, stacklevel=1)
    return frame.with_columns(cells).rename(dict(zip(names, _marked(names), strict=True)))


def marked_fields(fields: pl.Series) -> pl.Series:
    """The same, for fields as they were typed, perhaps with quotes."""
    if not (found := _is_formula(trimmed(fields))).any():
        return fields
    warnings.warn(_SAID, stacklevel=1)
    return fields.str.replace(r'^\s*"?', "${0}'").zip_with(found, fields)


def unmarked(cells: pl.Series) -> pl.Series:
    """The reverse, for fields that may still have their quotes."""
    if not (cells.str.starts_with("'") | cells.str.starts_with("\"'")).any():
        return cells
    is_marked = _is_formula(cells.str.extract(r"""(?s)^"?'(.*?)"?$"""))
    return cells.str.replace("'", "", literal=True).zip_with(is_marked, cells)


def _is_formula(cells: pl.Series) -> pl.Series:
    found = cells.str.contains(_FORMULA).fill_null(False)
    return found & ~cells.str.contains(_HARMLESS) if found.any() else found


def _marked(cells: pl.Series) -> pl.Series:
    return ("'" + cells).zip_with(_is_formula(cells), cells).alias(cells.name)
