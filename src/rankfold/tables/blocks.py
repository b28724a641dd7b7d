"""Cutting a table into blocks of rows, which threads solve apart and which keep memory in proportion to the table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.order import RowOrder

_BLOCK_CELLS = 40_000
_LEAST_STRETCH, _OVERLAP = 2048, 128  # rows; a long series is cut into stretches, each of which sees a little beyond


class Block(NamedTuple):
    """Consecutive rows that are solved together."""

    scores: Array
    missing: Array
    depth: Array
    """How many earlier rows are in each row's window."""
    lags: int
    cells: Array
    """The flat positions of the missing cells."""
    cols: Array
    starts: Array
    """Where each row's cells begin among these, and where the last one's end."""
    span: slice
    """Where these are among all the blocks' missing cells."""
    own: slice
    """Those of `cells` that are not in an overlap with another block."""

    def windows(self, mean: Array, offsets: Array | float) -> Array:
        """Each row less the mean, after the `lags` rows before it, with these values in the gaps."""
        n, p = self.scores.shape
        padded = np.zeros((self.lags + n, p))
        np.subtract(self.scores, mean, out=padded[self.lags :]).reshape(-1)[self.cells] = offsets
        return np.hstack([padded[lag : lag + n] for lag in range(self.lags + 1)]) if self.lags else padded


class Blocks:
    """With lags, the rows are first laid on the grid of time, where blank rows stand for skipped times."""

    def __init__(self, scores: Array, order: RowOrder | None, lags: int) -> None:
        self._real: Array | slice = slice(None)
        if order and lags:
            spread = order.grid.spread(scores, np.nan)
            if spread is not scores:
                self._real = order.grid.spread(np.isnan(scores), False)[np.isnan(spread)]
            self.parts = _cut(spread, order.grid.run, lags)
        else:
            self.parts = _cut(scores, np.zeros(len(scores), int), 0)
        self.n_missing = self.parts[-1].span.stop

    def split(self, values: Array | float) -> list[Array]:
        """From a value for each missing cell of the table to those of each block, with 0 in blank rows."""
        spread = np.zeros(self.n_missing)
        spread[self._real] = values
        return [spread[block.span] for block in self.parts]

    def join(self, values: Sequence[Array]) -> Array:
        return np.concatenate([part[block.own] for block, part in zip(self.parts, values, strict=True)])[self._real]


def ordered_chunks(table: Array, order: RowOrder, length: int) -> Iterator[tuple[RowOrder, Array]]:
    """Parts of about `length` rows, each with a mask of its own rows. The others are what a cut series needs of the
    rest of itself: the rows beside the cut, and each column's nearest value however far away."""
    n, series = len(order.rows), order.series
    starts = _starts(np.arange(n) - series.searchsorted(series), max(length, _LEAST_STRETCH))
    for start, end in zip(starts, [*starts[1:], n], strict=True):
        first, last = series.searchsorted(series[start]), series.searchsorted(series[end - 1], "right")
        before = start - 1 - _needed(table, order.rows[first:start][::-1])[::-1]
        kept = np.r_[before, start:end, end + _needed(table, order.rows[end:last])]
        seconds = None if order.seconds is None else order.seconds[kept]
        part = RowOrder(order.rows[kept], order.clock[kept], series[kept], order.step, seconds)
        yield part, (start <= kept) & (kept < end)


def _needed(table: Array, rows: Array) -> Array:
    """Places among `rows`, which lead away from a cut."""
    found, lacking, start = [np.arange(min(_OVERLAP, len(rows)))], np.arange(table.shape[1]), 0
    while len(lacking) and start < len(rows):
        seen = ~np.isnan(table[np.ix_(rows[start : start + _LEAST_STRETCH], lacking)])
        found.append(start + seen.argmax(0)[seen.any(0)])
        lacking, start = lacking[~seen.any(0)], start + _LEAST_STRETCH
    return np.unique(np.concatenate(found))


def _starts(run: Array, length: int) -> list[int]:
    """A series is cut at places counted from its own start, so that its fills do not depend on other series."""
    if len(run) <= length:
        return [0]
    places = np.flatnonzero(run % length == 0)
    return list(places[(np.diff(places // length, prepend=-1) > 0) | (run[places] > 0)].tolist())


def _cut(scores: Array, run: Array, lags: int) -> list[Block]:
    (n, p), missing = scores.shape, np.isnan(scores)
    starts = _starts(run, max(_BLOCK_CELLS // p, 3 * (lags + 1) * p, _LEAST_STRETCH * bool(lags)))
    blocks, passed = [], 0
    for start, end in zip(starts, [*starts[1:], n], strict=True):
        rows = slice(start - _OVERLAP * bool(run[start]), end + _OVERLAP * bool(end < n and run[end]))
        cells = np.flatnonzero(missing[rows])
        firsts = cells.searchsorted(p * np.arange(len(run[rows]) + 1))
        low, high = firsts[start - rows.start], firsts[end - rows.start]
        depth = np.minimum(np.minimum(run[rows], lags), np.arange(len(run[rows])))
        span = slice(passed - low, passed - low + len(cells))
        blocks.append(Block(scores[rows], missing[rows], depth, lags, cells, cells % p, firsts, span, slice(low, high)))
        passed += high - low
    return blocks
