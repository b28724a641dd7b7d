"""What a model must know of a table's columns and cells, beyond their numbers."""

from dataclasses import dataclass
from typing import NamedTuple

from rankfold.base.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Which values a column can hold. The default is any amount."""

    levels: int = 0
    """If positive, the cells are the codes 0 to `levels` − 1, or −1 for a level that the fit never met."""
    ordered: bool = False
    """Whether the codes are in order."""
    whole: bool = False
    period: float = 0.0
    """If positive, the column is an angle, and this is a full turn."""
    cumulative: bool = False
    """Whether it is a running total, which never falls along a series."""
    per_subject: bool = False
    """Whether it is constant within each group of rows."""


class Censored(NamedTuple):
    """Cells that are known only to lie between two limits, such as `<0.6`. They are NaN among the values."""

    rows: Array
    cols: Array
    low: Array
    high: Array
    """NaN for a limit of detection that is not stated, which is taken to be the column's least value."""
