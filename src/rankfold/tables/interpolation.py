"""Straight lines across the gaps of each column."""

from typing import NamedTuple

import numpy as np

from rankfold.arrays import Array
from rankfold.tables.order import RowOrder


class Neighbours(NamedTuple):
    """For each missing cell in reading order: the nearest observed rows of its column, and how long ago and ahead.

    Where its series has none on one side, the time is infinite and the row means nothing.
    """

    cols: Array
    before: Array
    after: Array
    since: Array
    until: Array

    @classmethod
    def of(cls, missing: Array, order: RowOrder) -> "Neighbours":
        n = len(missing)
        index = np.arange(n, dtype=np.int32)[:, None]
        rows, cols = np.nonzero(missing)
        before = np.maximum.accumulate(np.where(missing, 0, index))[missing]
        after = np.minimum.accumulate(np.where(missing, n - 1, index)[::-1])[::-1][missing]

        def wait(other: Array) -> Array:
            found = ~missing[other, cols] & (order.series[other] == order.series[rows])
            return np.where(found, np.abs(order.clock[other] - order.clock[rows]) + 1e-9, np.inf)

        return cls(cols, before, after, wait(before), wait(after))

    def combine(self, table: Array, back: Array, ahead: Array) -> Array:
        """The weighted sum of each cell's two neighbours in `table`."""
        earlier, later = (np.nan_to_num(table[rows, self.cols]) for rows in (self.before, self.after))
        return back * earlier + ahead * later

    def interpolate(self, scores: Array) -> Array:
        """Linear in time, level beyond the ends of a series, and zero in a series that never has the column."""
        back, ahead = 1 / self.since, 1 / self.until
        return self.combine(scores, back, ahead) / np.maximum(back + ahead, np.finfo(float).tiny)
