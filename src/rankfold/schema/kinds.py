"""What a column of a table can be."""

from dataclasses import dataclass
from enum import StrEnum
from math import nan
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
    TEXT = "text"
    EMPTY = "empty"
    FORMULA = "formula"
    IGNORED = "ignored"

    @property
    def is_measured(self) -> bool:
        """Whether a model sees such a column. The others pass through as they are."""
        return self in _MEASURED


_MEASURED = {Kind.AMOUNT, Kind.WHOLE, Kind.BINARY, Kind.ORDINAL, Kind.CATEGORY, Kind.ANGLE, Kind.TOTAL}


@dataclass(frozen=True, slots=True)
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


class Censored(NamedTuple):
    """Cells known only to lie below their limits, or where `above`, above them. They are NaN among the values."""

    rows: Array
    cols: Array
    limits: Array
    above: Array
