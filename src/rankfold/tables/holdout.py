"""Choosing cells to hide in gaps like the table's own, whose errors speak for those."""

import math
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array

SHARE, _MOST_SHARE, _ENOUGH_GAPS = 0.06, 0.12, 1000
_MOST_COMPARED = 512  # columns, beyond which their patterns are not compared
_ROUNDS = 6
_MOST_TAKEN = 0.8  # of the rows; beyond it, too few would be left to judge the complete columns by
_REPEATED, _MOST_HASHED = 0.05, 24  # the share of rows from which repeats matter, and the columns that show them
_PROBES, _AGREEING = 8, 0.7  # rows; and the share of them whose best match has their value in a joined column
STRETCH = 128  # rows that are sampled together
_ENOUGH_COLUMNS, _ENOUGH_COLUMNS_PER_ROW = 1500, 25


class HeldOut(NamedTuple):
    """A table of scores with some of its cells hidden."""

    given: Array
    truth: Array
    cells: Array
    """The places of the hidden cells among the missing cells of `given`."""
    rows: Array
    cols: Array
    gaps: Array
    """A number for each run of hidden cells down a column. Its cells err alike, so they are judged together."""

    @classmethod
    def of(cls, scores: Array, hidden: Array, twins: Array | None = None) -> "HeldOut":
        given, flat = np.where(hidden, np.nan, scores), np.flatnonzero(hidden)
        cells = np.flatnonzero(hidden.take(np.flatnonzero(np.isnan(given))))
        rows, cols = np.divmod(flat, scores.shape[1])
        downwards, gaps = np.argsort(places := cols * (len(scores) + 1) + rows), np.empty(len(flat), int)
        gaps[downwards] = np.cumsum(np.diff(places[downwards], prepend=-2) > 1) - 1
        if twins is not None:  # a cell and its repeats are one gap
            firsts, which = np.unique(twins[rows] * scores.shape[1] + cols, return_index=True, return_inverse=True)[1:]
            gaps = np.unique(gaps[firsts][which], return_inverse=True)[1]
        return cls(given, scores.take(flat), cells, rows, cols, gaps)

    def error(self, predictions: Array) -> float:
        """Of predictions for the hidden cells; that of the column means if there are none."""
        misses = predictions - self.truth
        return math.sqrt(misses @ misses / len(misses)) if len(misses) else 1.0

    def judge(self, fills: Array) -> float:
        """The error of fills for all the missing cells."""
        return self.error(fills[self.cells])


def sample_columns(missing: Array, rng: np.random.Generator) -> Array | None:
    """In a very wide table, the columns to learn the rows' factors from: each row has values enough in them."""
    n, p = missing.shape
    enough = max(_ENOUGH_COLUMNS, _ENOUGH_COLUMNS_PER_ROW * n)
    if p < 2 * enough:
        return None
    fewest = np.where(missing, np.int32(p), p - missing.sum(1, np.int32, keepdims=True)).min(0)
    chosen = np.flatnonzero(rng.random(p) * fewest < enough)
    return chosen if 2 * len(chosen) <= p else None


def find_twins(table: Array) -> Array | None:
    """Each row's first copy, if many rows repeat another in the columns with gaps, or after a join in some of them."""
    gappy = np.isnan(table).any(0)
    part = table.take(np.flatnonzero(gappy | ~gappy.any())[:_MOST_HASHED], 1)
    columns, probes = np.ascontiguousarray(part.T), np.linspace(0, len(part) - 1, _PROBES).astype(int)
    matches = (columns[:, None] == columns[:, probes, None]).sum(0, np.uint8)
    matches[np.arange(_PROBES), probes] = 0
    own, nearest = part[probes], part[matches.argmax(1)]
    joined = ((own == nearest) | (np.isnan(own) & np.isnan(nearest))).mean(0) > _AGREEING
    lacking = np.isnan([own, nearest])[..., joined].sum(0)  # a join repeats the gaps too
    is_join = 1 < joined.sum() < len(joined) and np.sum(lacking == 2) > np.sum(lacking == 1)
    twins = _repeats(part[:, joined]) if is_join else None
    return _repeats(part) if twins is None else twins


def _repeats(part: Array) -> Array | None:
    """Each row's first copy, if they are many, and chance cannot explain them."""
    part = np.where(np.isnan(part), np.pi, part)  # NaN has many bit patterns
    bits, mixers = part.view(np.uint64), np.random.default_rng(0).integers(2**63, size=part.shape[1], dtype="u8") | 1
    keys = (bits ^ bits >> np.uint64(32)) @ mixers
    if np.count_nonzero(np.diff(np.sort(keys))) >= (1 - _REPEATED) * len(part) - 1:
        return None
    firsts, which = np.unique(keys, return_index=True, return_inverse=True)[1:]
    chance = np.zeros(len(firsts))  # the logarithm of that of meeting each distinct row in independent columns
    for column in bits[firsts].T:
        value, counts = np.unique(column, return_inverse=True, return_counts=True)[1:]
        chance += np.log(counts[value] / len(firsts)) * (column != np.float64(np.pi).view(np.uint64))
    twins = np.where((chance + np.log(len(part)) < np.log(_REPEATED))[which], firsts[which], np.arange(len(part)))
    return twins if np.mean(twins != np.arange(len(part))) > _REPEATED else None


def hold_out(missing: Array, rng: np.random.Generator, twins: Array | None = None) -> Array:
    """A mask of cells to hide: copies of each column's runs of missing rows, moved to other rows.

    Columns that go missing together are hidden together. Those with few or no gaps lose single cells as well. A row
    loses the same cells as its `twins`, in the columns where they have the same gaps.
    """
    if twins is not None:
        firsts, which = np.unique(twins, return_inverse=True)
        joined = (missing == missing[twins]).all(0)
        return np.where(joined, hold_out(missing[firsts], rng)[which] & ~missing, hold_out(missing, rng))
    n, p = missing.shape
    counts = n - missing.sum(0)
    cols, starts, lengths = missing_runs(missing)
    usual_length = lengths.mean() if len(lengths) else 1
    share = np.clip(_ENOUGH_GAPS * usual_length / counts.sum(), SHARE, _MOST_SHARE)
    lengths = np.minimum(lengths, np.ceil(share * counts[cols] / 2).astype(int))
    gap_cells = np.bincount(cols, lengths, p)
    copies = share * n / gap_cells.clip(1)
    leader = leaders(missing)[cols]
    steps = np.zeros((p, 2 * n), np.int8)  # twice as long, so that runs may wrap around
    for copy in range(min(_ROUNDS, int(np.ceil(copies.max(initial=0, where=gap_cells > 0))))):
        # One draw for all the runs that start together in related columns.
        events, event = np.unique(leader * n + starts, return_inverse=True)
        chosen = rng.random(len(events))[event] < copies[cols] - copy
        moved = rng.integers(n, size=len(events))[event[chosen]]
        np.add.at(steps, (cols[chosen], moved), 1)
        np.add.at(steps, (cols[chosen], moved + lengths[chosen]), -1)
    hidden: Array = np.asarray((steps.cumsum(1, dtype=np.int8) > 0).reshape(p, 2, n).any(1)).T
    short = np.flatnonzero((copies > _ROUNDS) | (gap_cells == 0))
    hidden[:, short] |= rng.random((n, len(short))) < np.where(gap_cells[short] > 0, share / 4, share)
    hidden &= ~missing
    # A complete column is always there to predict the real gaps, so it loses no cell beside one that stands for them.
    if (complete := gap_cells == 0).any() and (taken := hidden[:, ~complete].any(1)).mean() < _MOST_TAKEN:
        hidden[np.ix_(taken, complete)] = False
    return np.ascontiguousarray(hidden & (counts - hidden.sum(0) >= np.maximum(2, counts / 2)))


def missing_runs(missing: Array) -> tuple[Array, Array, Array]:
    """The column, first row and length of each run of missing cells down a column."""
    padded = np.zeros((missing.shape[1], len(missing) + 2), bool)
    padded[:, 1:-1] = missing.T
    edges = np.flatnonzero(padded.ravel()[1:] != padded.ravel()[:-1])
    return *np.divmod(edges[::2], padded.shape[1]), edges[1::2] - edges[::2]


def leaders(missing: Array) -> Array:
    """For each column, the first one whose gaps correlate with its own by more than a half."""
    p = missing.shape[1]
    if p > _MOST_COMPARED:
        return np.arange(p)
    pattern = missing[:: -(-len(missing) // 20_000)].astype(np.float32)
    shares = pattern.mean(0)
    covariance = pattern.T @ pattern / len(pattern) - np.outer(shares, shares)
    spread = np.sqrt(shares * (1 - shares))
    return ((covariance > np.outer(spread, spread) / 2) | np.eye(p, dtype=bool)).argmax(0)
