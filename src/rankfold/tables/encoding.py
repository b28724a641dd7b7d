"""From a table's columns to the coordinates that the models see: one for a number, two for an angle, and for a
category the axes of its levels' points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.kinds import Censored, Column, Kind
from rankfold.tables.levels import MOST_AXES, Levels, Proxies, is_sparse, level_shares

_LONGEST_CLASS_SCALE = 8  # levels; a longer scale is as good as a number


@dataclass(frozen=True)
class Encoding:
    owner: Array
    """Each coordinate's column."""
    periods: Array
    """Of each column, or 0 if it is no angle."""
    levels: list[Levels]

    @classmethod
    def plain(cls, n_cols: int) -> "Encoding":
        return cls(np.arange(n_cols), np.zeros(n_cols), [])

    @classmethod
    def of(cls, table: Array, visible: Array, columns: Sequence[Column] | None) -> tuple["Encoding", Array]:
        """Learned from the `visible` part of `table`; and the coordinates of all of it, to learn from."""
        if columns is None:
            return cls.plain(table.shape[1]), table
        widths = np.array([_width(column) for column in columns])
        starts, periods = widths.cumsum() - widths, [c.period if c.kind is Kind.ANGLE else 0.0 for c in columns]
        found = [_levels(c, col, int(starts[col]), visible[:, col]) for col, c in enumerate(columns) if c.levels]
        own_parts = []
        if categories := {at: levels for at, levels in enumerate(found) if levels.points.shape[1] > 1}:
            proxies = Proxies.of(visible, list(categories.values()))
            for at, levels in categories.items():
                codes = levels.codes(visible[:, levels.col])
                points, own = proxies.canonical_points(levels, codes)
                found[at] = replace(levels, points=points)
                if is_sparse(len(points), len(table)):  # a row would be predicted from itself, through its level's mean
                    own_parts.append((levels.axes, own * (codes >= 0)[:, None]))
        encoding = cls(np.repeat(np.arange(len(columns)), widths), np.array(periods), found)
        coordinates = encoding.coordinates(table)
        for axes, own in own_parts:
            coordinates[:, axes] -= own
        return encoding, coordinates

    @property
    def starts(self) -> Array:
        """Each column's first coordinate."""
        return np.flatnonzero(np.diff(self.owner, prepend=-1))

    @property
    def is_amount(self) -> Array:
        """Which coordinates are measured on a scale that a logarithm might suit."""
        return ((self.periods == 0) & ~self._among(self.levels))[self.owner]

    @property
    def is_number(self) -> Array:
        """Which coordinates are judged by their error, and not as part of a class."""
        return ~self._among([levels for levels in self.levels if levels.is_class])[self.owner]

    def coordinates(self, table: Array) -> Array:
        if len(self.owner) == table.shape[1]:
            return table
        coordinates = table.take(self.owner, 1)
        for levels in self.levels:
            if levels.points.shape[1] > 1:
                codes = levels.codes(table[:, levels.col])
                coordinates[:, levels.axes] = np.where(codes[:, None] < 0, np.nan, levels.points[codes])
        angles = np.flatnonzero(self.periods)
        radians, first = table[:, angles] * (2 * np.pi / self.periods[angles]), self.starts[angles]
        coordinates[:, first], coordinates[:, first + 1] = np.cos(radians), np.sin(radians)
        return coordinates

    def located(self, censored: Censored | None) -> Censored | None:
        """By coordinate, and only in columns of numbers: a limit on a class or an angle is applied to its fill."""
        if censored is None:
            return None
        cols = self.starts[censored.cols]
        kept = self.is_number[cols] & (self.periods[censored.cols] == 0)
        return Censored(*(part[kept] for part in censored._replace(cols=cols))) if kept.any() else None

    def decoded(self, values: Array, cols: Array) -> Array:
        """From cells in reading order, with these coordinates, to one number for each gap. Categories get junk."""
        if len(self.owner) == len(self.periods):
            return values
        firsts = self.firsts(cols)
        decoded, periods = values[firsts], self.periods[self.owner[cols[firsts]]]
        at = np.flatnonzero(periods)
        decoded[at] = np.arctan2(values[firsts[at] + 1], decoded[at]) * periods[at] / (2 * np.pi)
        return decoded

    def firsts(self, cols: Array) -> Array:
        """Which of the cells with these coordinates begin a column."""
        return np.flatnonzero((np.diff(self.owner, prepend=-1) > 0)[cols])

    def _among(self, some: list[Levels]) -> Array:
        chosen = np.zeros(len(self.periods), bool)
        chosen[[levels.col for levels in some]] = True
        return chosen


def _width(column: Column) -> int:
    if column.kind is Kind.CATEGORY:
        return min(len(column.levels) - 1, MOST_AXES)
    return 2 if column.kind is Kind.ANGLE else 1


def _levels(column: Column, col: int, start: int, seen: Array) -> Levels:
    values, ordered = np.array(column.levels, float), column.kind is not Kind.CATEGORY
    is_class = not ordered or (not column.keeps_mean and len(values) <= _LONGEST_CLASS_SCALE)
    levels = Levels(col, start, values, values[:, None].repeat(_width(column), 1), values, ordered, is_class)
    return replace(levels, shares=level_shares(levels.codes(seen), len(values)))
