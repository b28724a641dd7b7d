"""What a column of a table can be."""

from dataclasses import dataclass
from enum import StrEnum
from math import isnan, nan
from typing import NamedTuple

from rankfold.base.arrays import Array


class Kind(StrEnum):
    """Each value is the word by which the kind is shown, and by which the setting `kinds` names it."""

    AMOUNT = "amount"
    WHOLE = "whole"
    BINARY = "binary"
    ORDINAL = "ordinal"
    CATEGORY = "category"
    ANGLE = "angle"
    TOTAL = "total"  # a running total, which never falls

    ID = "id"
    COUNTER = "counter"
    TIME = "time"
    GROUP = "group"
    VARIABLE = "variable"  # in a long table, it says what each row's value measures
    TEXT = "text"
    EMPTY = "empty"
    FORMULA = "formula"
    IGNORED = "ignored"

    @property
    def is_measured(self) -> bool:
        """Whether a model sees such a column. The others pass through as they are."""
        return self in MEASURED


MEASURED = {Kind.AMOUNT, Kind.WHOLE, Kind.BINARY, Kind.ORDINAL, Kind.CATEGORY, Kind.ANGLE, Kind.TOTAL}


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes seven times as long to make
class Column:
    """What was decided about one column."""

    name: str
    kind: Kind = Kind.AMOUNT
    levels: tuple[float, ...] = ()
    """The numbers that a binary, ordinal or category column holds, in order: 0, 1, 2 and so on if it has `labels`."""
    labels: tuple[str, ...] = ()
    """The word for each level, unless the column is stored as numbers."""
    keeps_mean: bool = False
    """Whether a fill may lie between levels or whole numbers, as it may in a column that is stored as floats."""
    period: float = nan
    """Of an angle, whose range starts at its lower bound."""
    per_subject: bool = False
    """Whether all rows of a subject have the same value."""
    missing: tuple[float | str, ...] = ()
    """The numbers and words that stand for a gap."""
    bounds: tuple[float, float] = (nan, nan)
    """Those that were given, or that the unit sets. NaN leaves an end to `evident_bounds`."""
    limit: float = nan
    """The limit of detection that a word such as `ND` stands for."""

    @property
    def is_class(self) -> bool:
        """Whether its numbers are only codes."""
        return bool(self.labels) or self.kind is Kind.CATEGORY

    def spelled(self, level: float) -> str:
        return self.labels[int(level)] if self.labels else f"{level:.15g}"

    def __str__(self) -> str:
        low, high = self.bounds
        facts = [
            (self.levels, (" < " if self.kind is Kind.ORDINAL else ", ").join(map(self.spelled, self.levels[:12]))),
            (len(self.levels) > 12, f"{len(self.levels):,} levels in all"),
            (self.per_subject, "constant within subjects"),
            (not isnan(low), f"from {low:g}"),
            (not isnan(high), f"up to {high:g}"),
            (not isnan(self.limit), f"limit of detection {self.limit:g}"),
            (self.missing, f"missing if {' or '.join(map(repr, self.missing))}"),
        ]
        return "; ".join([f"{self.name}: {self.kind}", *(fact for holds, fact in facts if holds)])


class Censored(NamedTuple):
    """Cells known only to lie below their limits, or where `above`, above them. They are NaN among the values."""

    rows: Array
    cols: Array
    limits: Array
    above: Array
