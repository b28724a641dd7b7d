"""The times that decide between two ratings of one pair, read so that no answer depends on how a file was cut up.

Each cell is read both ways, day first and month first. The sum of the batches' tallies tells which way holds.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.roles import Roles

WAYS = "day first", "month first"
TIMES = np.dtype([(way, np.float64) for way in WAYS])
"""Later is greater, and a cell with no time is minus infinity."""

_EARLIEST = 1e7  # a smaller number is no Unix time and no date like 20240131, and may be a duration
_EARLIEST_SERIAL = 1e4  # a spreadsheet's count of days, taken for one only under a name that no duration has
_SERIAL_OF_1970, _DAY = 25_569, 86_400
_LATEST_SECOND = 1e11  # a greater Unix time is in finer units
NEVER = np.inf, -np.inf
_MOMENT = re.compile(r"(?i)date|stamp|ed.?(at|on)$")


class Tally(NamedTuple):
    n_cells: int = 0
    n_times: tuple[int, ...] = (0, 0)
    days: frozenset[tuple[float, float]] = frozenset()
    """Of dates that can be read both ways."""
    periods: tuple[tuple[float, float], ...] = (NEVER, NEVER)
    """The first time and the last, each way."""

    def followed_by(self, later: "Tally") -> "Tally":
        n_times = tuple(map(sum, zip(self.n_times, later.n_times, strict=True)))
        periods = tuple(map(spanning, self.periods, later.periods))
        return Tally(self.n_cells + later.n_cells, n_times, self.days | later.days, periods)

    @property
    def period(self) -> tuple[float, float]:
        return self.periods[WAYS.index(way)] if (way := self.way) else NEVER

    @property
    def is_ambiguous(self) -> bool:
        """Whether both ways suit the dates, and put them in different orders."""
        return len(set(self.n_times)) == 1 and sorted(self.days) != sorted(self.days, key=lambda day: day[::-1])

    @property
    def way(self) -> str | None:
        """None also if most cells are no times."""
        return (
            None if self.is_ambiguous or 2 * max(self.n_times) <= self.n_cells else WAYS[int(np.argmax(self.n_times))]
        )


def spanning(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    return min(one[0], other[0]), max(one[1], other[1])


class TimeReader:
    """Dates are taken to be written as `pattern` is: by default, the first that it is given."""

    def __init__(self, roles: Roles, pattern: str | None = None) -> None:
        self.pattern, self.tally, self._day_first = pattern, Tally(), roles.settings.day_first
        self._is_serial = "time" in roles.columns and _MOMENT.search(roles.name("time"))
        self._earliest = -np.inf if roles.settings.time is not None else _EARLIEST

    def read(self, batch: Mapping[str, Any], used: Array | slice) -> Array:
        """As `TIMES`, in seconds since 1970."""
        days: frozenset[tuple[float, float]] = frozenset()
        if (texts := _as_texts(batch)) is None:
            dates = [self._seconds(np.asarray(batch["time"]))]
        else:
            import polars as pl

            from rankfold.schema.dates import read_dates

            self.pattern = self.pattern or first_time([batch])
            dates = [numbers := self._seconds(texts.cast(pl.Float64, strict=False).to_numpy())]
            if self.pattern and np.isnan(numbers).any():
                written = read_dates(pl.concat([pl.Series([self.pattern]), texts.fill_null("")]))
                if len(written) > 2:  # 24-01-31 cannot start with its month, so its other reading starts with the year
                    written = [written[0], written[1 if np.isnan(written[-1][0]) else -1]]
                if self._day_first is not None:
                    written = written[:1] if self._day_first else written[-1:]
                dates = [np.where(np.isnan(numbers), found[1:].round(6), numbers) for found in written] or dates
                if len(written) > 1:
                    both = pl.DataFrame([found[1:] // _DAY for found in written]).drop_nans()
                    days = frozenset(both.unique().iter_rows())
        times, n_times, periods = np.empty(len(dates[0][used]), TIMES), [], []
        for way, found in zip(WAYS, (dates[0][used], dates[-1][used]), strict=True):
            times[way] = np.where(known := np.isfinite(found), found, -np.inf)
            n_times.append(int(known.sum()))
            periods.append((float(found.min(initial=np.inf, where=known)), float(times[way].max(initial=-np.inf))))
        self.tally = self.tally.followed_by(Tally(len(times), tuple(n_times), days, tuple(periods)))
        return times

    def _seconds(self, cells: Array) -> Array:
        """NaN where a cell is neither a typed date nor a number that may be a time."""
        if cells.dtype.kind == "M":
            return (cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        numbers = cells.astype(float) if cells.dtype.kind in "fiu" else np.full(len(cells), np.nan)
        if self._is_serial and (serial := (numbers > _EARLIEST_SERIAL) & (numbers < 10 * _EARLIEST_SERIAL)).any():
            numbers[serial] = (numbers[serial] - _SERIAL_OF_1970) * _DAY
        while (fine := (numbers > _LATEST_SECOND) & (numbers < np.inf)).any():
            numbers[fine] /= 1000
        return np.where(numbers > self._earliest, numbers, np.nan)


def first_time(batches: Iterable[Mapping[str, Any]]) -> str | None:
    """Past the likes of `NA` and `0000-00-00`. Reads no further than it must."""
    for batch in batches:
        if (texts := _as_texts(batch)) is None:
            break
        if len(found := texts.filter(texts.str.contains("[1-9]"))):
            return str(found[0])
    return None


def _as_texts(batch: Mapping[str, Any]) -> Any:
    """A polars series, with any time of day added. None for numbers and typed dates, which need no polars."""
    if "clock" not in batch and np.asarray(batch["time"][:1]).dtype.kind not in "OUT":
        return None
    import polars as pl

    from rankfold.schema.dates import with_clock

    columns = (batch[role] for role in ("time", "clock") if role in batch)
    dates, *clock = (cells if isinstance(cells, pl.Series) else pl.Series(list(map(str, cells))) for cells in columns)
    return with_clock(dates, *clock) if clock else dates.cast(pl.String)
