"""Choosing the rows of a long table to learn from."""

from collections.abc import Sequence

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.kinds import Column
from rankfold.tables.holdout import STRETCH

_ENOUGH_ROWS, _ENOUGH_ROWS_PER_COLUMN = 30_000, 300
_ENOUGH_CELLS, _FEWEST_ROWS = 2**23, 6000  # which leave 50 rows for each factor of the widest factor model
LEVEL_ROWS = 16
_GOLDEN = (5**0.5 - 1) / 2


def enough_rows(n_cols: int) -> int:
    return min(max(_ENOUGH_ROWS, _ENOUGH_ROWS_PER_COLUMN * n_cols), max(_ENOUGH_CELLS // n_cols, _FEWEST_ROWS))


def sample_rows(table: Array, order: Array, counts: Array, columns: Sequence[Column] | None) -> Array:
    """Places in the `order` of rows: evenly spread stretches in which each column has values enough.

    `counts` has the values in each stretch and column. A level that these nearly miss brings rows of its own.
    """
    n, enough = len(table), enough_rows(counts.shape[1])
    if n < 1.5 * enough:
        return np.arange(n)
    wanted = ((counts > 0) * (enough / counts.sum(0))).max(1)
    chosen = np.repeat(spread(np.arange(len(counts))) < wanted, STRETCH)[:n]
    for values in (table[order, col] for col, column in enumerate(columns or ()) if column.levels):
        levels, sizes = np.unique(values[chosen], return_counts=True)
        rare = np.flatnonzero(~np.isin(values, levels[sizes >= LEVEL_ROWS]) & ~np.isnan(values))
        _, level, sizes = np.unique(values[rare], return_inverse=True, return_counts=True)
        chosen[rare] |= spread(np.argsort(np.argsort(level, kind="stable"))) * sizes[level] < LEVEL_ROWS
    return np.flatnonzero(chosen)


def spread(numbers: Array) -> Array:
    """Between 0 and 1, such that those under any threshold lie evenly among consecutive numbers."""
    return numbers * _GOLDEN % 1
