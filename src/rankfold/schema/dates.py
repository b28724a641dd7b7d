"""Dates and times of day as people write them, read as seconds."""

from contextlib import suppress

import numpy as np
import polars as pl

from rankfold.base.arrays import Array

DAY = 86_400.0
_CLOCK = (
    r"(?P<h>[0-9]{1,2})[:.](?P<m>[0-9]{2})(?:[:.](?P<s>[0-9]{2}(?:[.,][0-9]+)?))?\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zh>[0-9]{2}):?(?P<zm>[0-9]{2})?)?"
)
_DATE = r"(?:[0-9]{1,4}|[A-Z]{3,9})(?:[-/., ]+(?:W?[0-9]{1,4}|[A-Z]{3,9})){1,2}?|[0-9]{8}|[0-9]{6}"
_ISO = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}"
# Other ways to write a date, each with its usual form: no weekday or "th", marks between the parts, and the time last.
_RESPELLINGS = {
    r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*[.,]* +": "",
    r"([0-9])(?:ST|ND|RD|TH)\b": "$1",
    r"^([A-Z]+ +[0-9]{1,2}) ([0-9]{1,2}:.*) ([0-9]{4})$": "$1 $3 $2",
    r"^([0-9]{1,2}/[A-Z]+/[0-9]{4}):": "$1 ",
    r"^([0-9]{1,2})([A-Z]{3})([0-9]{4}|[0-9]{2})\b:?": "$1-$2-$3 ",
    r"^([0-9]{8})T([0-9]{2})([0-9]{2})([0-9]{2})": "$1 $2:$3:$4",
    r"^([A-Z]+)[-/., ]+([0-9]{4})$": "1-$1-$2",
    r"^([0-9]{4})[- ]?W([0-9]{1,2})$": "$1-W$2-1",
    r"^([0-9]{4})W([0-9]{2})([1-7])": "$1-W$2-$3",
    r"^([0-9]{4})[年년] ?([0-9]{1,2})[月월] ?([0-9]{1,2})[日일]": "$1-$2-$3",
}
_N, _WORD = "[0-9]{1,2}", "[A-Z]+"
# The shape of a date, once its marks are hyphens, and its readings: day first, then year first, then month first.
_FORMATS = {
    f"[0-9]{{4}}-{_N}-{_N}": ["%Y-%m-%d"],
    f"{_N}-{_N}-[0-9]{{4}}": ["%d-%m-%Y", "%m-%d-%Y"],
    f"{_N}-{_N}-[0-9]{{2}}": ["%d-%m-%y", "%y-%m-%d", "%m-%d-%y"],
    f"{_N}-{_WORD}-[0-9]{{4}}": ["%d-%B-%Y"],
    f"{_N}-{_WORD}-[0-9]{{2}}": ["%d-%B-%y"],
    f"{_WORD}-{_N}-[0-9]{{4}}": ["%B-%d-%Y"],
    f"[0-9]{{4}}-{_N}": ["%Y-%m"],
    f"{_N}-[0-9]{{4}}": ["%m-%Y"],
    f"[0-9]{{4}}-W{_N}-[1-7]": ["%G-W%V-%u"],
    "[0-9]{8}": ["%Y%m%d"],
    "[0-9]{6}": ["%d%m%y", "%y%m%d", "%Y%m", "%m%d%y"],
}


def read_dates(cells: pl.Series) -> list[Array]:
    """Seconds since 1970, NaN where a cell is no date: an array for each order in which the first cell may be read,
    from day first to month first, and none if it is no date."""
    if cells.dtype.is_temporal():
        return [cells.dt.epoch("us").to_numpy() / 1e6]
    if cells.head(1).str.contains(_ISO)[0]:  # the usual case, which polars reads four times sooner
        with suppress(pl.exceptions.PolarsError):
            return [cells.str.to_datetime(time_unit="us", time_zone="UTC").dt.epoch("us").to_numpy() / 1e6]
    cells, pattern = cells.str.to_uppercase(), f"^(?P<date>{_DATE})(?:(?:T|,? +){_CLOCK})?$"
    for spelling, usual in _RESPELLINGS.items():
        if cells.filter(cells != "").head(1).str.contains(spelling).any():
            cells = cells.str.replace(spelling, usual).str.strip_chars()
    if not cells.filter(cells != "").head(1).str.contains(pattern).any():
        return []
    parts = cells.str.extract_groups(pattern).struct.unnest()
    dates = parts["date"].str.replace_all("[-/., ]+", "-")
    formats = next(
        (found for shape, found in _FORMATS.items() if dates.drop_nulls().head(1).str.contains(f"^{shape}$")[0]), []
    )
    clock = np.nan_to_num(_seconds(parts))
    days = (dates.str.to_date(spelling, strict=False).cast(pl.Int32).to_numpy() for spelling in formats)
    return [DAY * count.astype(float) + clock for count in days]


def are_unix_times(column: Array) -> bool:
    """From seconds to nanoseconds, since 1989."""
    low, high = column.min(), column.max()
    return any(6e8 * unit < low < high < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))


def with_clock(dates: pl.Series, clocks: pl.Series) -> pl.Series:
    """As text, with the time of day added to each date that lacks one."""
    date, clock = pl.col("date").str.replace(r" 00:00:00(\.0+)?$", ""), pl.col("clock").str.replace("^1899-12-3. ", "")
    fits = clock.str.contains(f"(?i)^{_CLOCK}$") & clock.str.contains(":") & date.str.contains(f"(?i)^(?:{_DATE})$")
    cells = pl.DataFrame({"date": dates, "clock": clocks}).cast(pl.String)
    return cells.select(pl.when(fits).then(date + " " + clock).otherwise("date")).to_series()


def read_clock(cells: pl.Series) -> Array:
    """Seconds since midnight, NaN where a cell is no time of day. A worksheet dates such cells to 1899."""
    pattern = f"^(?:1899-12-3[01] )?{_CLOCK}$"
    return _seconds(cells.cast(pl.String).str.to_uppercase().str.extract_groups(pattern).struct.unnest())


def _seconds(parts: pl.DataFrame) -> Array:
    def number(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64).fill_null(0)

    hours = pl.col("h").cast(pl.Float64)
    hours = pl.when(pl.col("half").is_null()).then(hours).otherwise(hours % 12 + 12 * (pl.col("half") == "PM"))
    ahead = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (3600 * number("zh") + 60 * number("zm"))
    return parts.select(3600 * hours + 60 * number("m") + number("s") - ahead).to_series().to_numpy()
