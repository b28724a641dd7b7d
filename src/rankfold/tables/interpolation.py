"""Straight lines across the gaps of each column."""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.order import RowOrder


class NearestObserved(NamedTuple):
    """For each missing cell in reading order: the nearest observed rows of its column, and how long ago and ahead.

    Where its series has none on one side, the time is infinite and the row means nothing.
    """

    cols: Array
    before: Array
    after: Array
    since: Array
    until: Array

    @classmethod
    def of(cls, missing: Array, order: RowOrder, cells: tuple[Array, Array] | None = None) -> "NearestObserved":
        """Of all the missing cells, or of those at the rows and columns `cells`."""
        n, p = missing.shape
        index = np.arange(n, dtype=np.int32)[:, None]
        rows, cols = cells or np.divmod(np.flatnonzero(missing), p)
        before = np.maximum.accumulate(index * ~missing)[rows, cols]
        after = n - 1 - np.maximum.accumulate(index * ~missing[::-1])[n - 1 - rows, cols]

        def wait(other: Array) -> Array:
            found = ~missing[other, cols] & (order.series[other] == order.series[rows])
            return np.where(found, np.abs(order.clock[other] - order.clock[rows]) + 1e-9, np.inf)

        return cls(cols, before, after, wait(before), wait(after))

    @property
    def distance(self) -> Array:
        """How far a random walk could have strayed, as a variance in steps: a half for a single cell."""
        return 1 / np.maximum(1 / self.since + 1 / self.until, 1e-12)

    def combine(self, table: Array, back: Array, ahead: Array) -> Array:
        """The weighted sum of each cell's two neighbours in `table`."""
        earlier, later = (np.nan_to_num(table[rows, self.cols]) for rows in (self.before, self.after))
        return back * earlier + ahead * later

    def interpolate(self, scores: Array) -> Array:
        """Linear in time, level beyond the ends of a series, and zero in a series that never has the column."""
        return self.combine(scores, 1 / self.since, 1 / self.until) * self.distance
