"""Text cut into records and fields, each exactly as typed, so that joining them gives the text back.

A CSV library drops quotes and padding, pads short rows in silence, and knows neither `::` nor aligned columns.
"""

import polars as pl

from rankfold.base.arrays import Array
from rankfold.io.options import SPACES

_QUOTED = r'"(?:[^"]|"")*"'


def joiner(separator: str) -> str:
    """What stands between two fields. Aligned fields carry their own padding."""
    return "" if separator == SPACES else separator


def split_records(text: str, separator: str) -> pl.Series:
    """The lines of a text that ends with a line end, except that a quoted field may span several."""
    if '"' not in text:
        return pl.read_lines(text.encode()).to_series()
    records = pl.Series([text]).str.extract_all(f"(?: *{_QUOTED})?(?:{_field_start(separator)}{_QUOTED}|[^\n])*\n")
    return records.explode().str.strip_suffix("\n").str.strip_suffix("\r")


def opens_quote(records: pl.Series, separator: str) -> Array:
    """Which records have a quoted field that does not end."""
    start, opened = _field_start(separator), records.str.count_matches('"', literal=True).to_numpy() % 2 == 1
    unescaped = records.filter(opened).str.replace_all('""', "", literal=True)
    unquoted = unescaped.str.replace_all(f"(^ *|{start}){_QUOTED}", "${1}x")
    opened[opened] = unquoted.str.contains(f'(?:^ *|{start})"').to_numpy()
    return opened


def _field_start(separator: str) -> str:
    """A quote means something only here: the one in `5" disk` is just a character."""
    return "[ \t]" if separator == SPACES else f"{pl.escape_regex(separator)} *"


def split_fields(records: pl.Series, separator: str, quoted: bool) -> pl.Series:
    """A list of fields for each record."""
    if separator == SPACES:
        return records.str.extract_all(rf"[ \t]*(?:{_QUOTED}|[^ \t]+)(?:[ \t]+$)?|^[ \t]*$")
    if not quoted:
        return records.str.split(separator)
    padding = "" if separator == " " else " *"
    fields = (records + separator).str.extract_all(
        f"(?s)(?:{padding}{_QUOTED}{padding}|.*?){pl.escape_regex(separator)}"
    )
    return fields.list.eval(pl.element().str.strip_suffix(separator))


def trimmed(fields: pl.Series, quoted: bool = True) -> pl.Series:
    """What fields say, without their padding and quotes."""
    cells = fields.str.strip_chars()
    if not quoted:
        return cells
    inside = (
        cells.str.strip_prefix('"').str.strip_suffix('"').str.replace_all('""', '"', literal=True).str.strip_chars()
    )
    return inside.zip_with(cells.str.starts_with('"') & cells.str.ends_with('"'), cells)
