"""The times that decide between two ratings of one pair, read so that no answer depends on how a file was cut up.

Each cell is read both ways, day first and month first. The sum of the batches' tallies tells which way holds.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.schema.dates import DAY, read_dates

WAYS = "day first", "month first"
TIMES = np.dtype([(way, np.float64) for way in WAYS])
"""Later is greater, and a cell with no time is minus infinity."""

_EARLIEST = 1e7  # a smaller number is no Unix time and no date like 20240131, and may be a duration
_EARLIEST_SERIAL = 1e4  # a spreadsheet's count of days, taken for one only under a name that no duration has
_MOMENT = re.compile(r"(?i)date|stamp|ed.?(at|on)$")


class Tally(NamedTuple):
    n_cells: int = 0
    n_times: tuple[int, ...] = (0, 0)
    days: frozenset[tuple[float, float]] = frozenset()
    """Of dates that can be read both ways."""

    def followed_by(self, later: "Tally") -> "Tally":
        n_times = tuple(map(sum, zip(self.n_times, later.n_times, strict=True)))
        return Tally(self.n_cells + later.n_cells, n_times, self.days | later.days)

    @property
    def way(self) -> str | None:
        """None if most cells are no times, or if both ways suit the dates and put them in different orders."""
        is_open = len(set(self.n_times)) == 1 and sorted(self.days) != sorted(self.days, key=lambda day: day[::-1])
        return None if is_open or 2 * max(self.n_times) <= self.n_cells else WAYS[int(np.argmax(self.n_times))]


class TimeReader:
    """Dates are taken to be written as `pattern` is: by default, the first that it is given."""

    def __init__(self, pattern: str | None = None) -> None:
        self.pattern, self.tally = pattern, Tally()

    def read(self, cells: pl.Series, name: str | None) -> Array:
        self.pattern = self.pattern or first_time([cells])
        times, days = np.empty(len(cells), TIMES), frozenset[tuple[float, float]]()
        numbers = _as_numbers(cells, _EARLIEST_SERIAL if _MOMENT.search(name or "") else _EARLIEST)
        dates = [numbers]
        if self.pattern and _is_text(cells) and np.isnan(numbers).any():
            written = read_dates(pl.concat([pl.Series([self.pattern]), cells.cast(pl.String).fill_null("")]))
            dates = [np.where(np.isnan(numbers), found[1:].round(6), numbers) for found in written] or dates
            if len(written) > 1:
                both = pl.DataFrame([found[1:] // DAY for found in written]).drop_nans()
                days = frozenset(both.unique().iter_rows())
        for way, found in zip(WAYS, (dates[0], dates[-1]), strict=True):
            times[way] = np.where(np.isfinite(found), found, -np.inf)
        n_times = tuple(int(np.isfinite(times[way]).sum()) for way in WAYS)
        self.tally = self.tally.followed_by(Tally(len(cells), n_times, days))
        return times


def first_time(batches: Iterable[pl.Series]) -> str | None:
    """Past the likes of `NA` and `0000-00-00`. Reads no further than it must."""
    for cells in batches:
        if not _is_text(cells):
            break
        if len(found := cells.filter(cells.cast(pl.String).str.contains("[1-9]"))):
            return str(found[0])
    return None


def _is_text(cells: pl.Series) -> bool:
    return cells.dtype in (pl.String, pl.Categorical, pl.Enum)


def _as_numbers(cells: pl.Series, earliest: float) -> Array:
    """NaN where a cell is neither a typed date nor a number that may be a time."""
    if cells.dtype in (pl.Date, pl.Datetime):
        return cells.dt.epoch("us").to_numpy() / 1e6
    if not (cells.dtype.is_numeric() or _is_text(cells)):
        return np.full(len(cells), np.nan)
    numbers = (cells.cast(pl.String) if _is_text(cells) else cells).cast(pl.Float64, strict=False).to_numpy()
    return np.where(numbers > earliest, numbers, np.nan)


def oldest_first(times: Array, *columns: Array) -> list[Array]:
    """Rows of the same time keep their order."""
    order = np.argsort(times, kind="stable")
    return [column[order] for column in columns]
