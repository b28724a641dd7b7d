"""Choosing observed cells to hide, in gaps like the table's own, so that their errors speak for the real gaps."""

import numpy as np

from rankfold.arrays import Array

_SHARE, _MOST_SHARE, _ENOUGH_CELLS = 0.06, 0.15, 1500
_MOST_COMPARED = 512  # columns, beyond which their patterns are not compared
_ROUNDS = 6


def hold_out(missing: Array, rng: np.random.Generator) -> Array:
    """A mask of cells to hide: copies of each column's runs of missing rows, moved to other rows.

    Columns that go missing together are hidden together. Those with few or no gaps lose single cells as well.
    """
    n, p = missing.shape
    counts = n - missing.sum(0)
    share = np.clip(_ENOUGH_CELLS / max(counts.sum(), 1), _SHARE, _MOST_SHARE)
    cols, edges = np.nonzero(np.diff(missing.T, prepend=False, append=False))
    cols, starts, lengths = cols[::2], edges[::2], np.diff(edges)[::2]
    lengths = np.minimum(lengths, np.ceil(share * counts[cols] / 2).astype(int))
    gap_cells = np.bincount(cols, lengths, p)
    copies = share * n / gap_cells.clip(1)
    leader = _leaders(missing)[cols]
    steps = np.zeros((p, 2 * n), np.int8)  # twice as long, so that runs may wrap around
    for copy in range(min(_ROUNDS, int(np.ceil(copies.max(initial=0, where=gap_cells > 0))))):
        # One draw for all the runs that start together in related columns.
        events, event = np.unique(leader * n + starts, return_inverse=True)
        chosen = rng.random(len(events))[event] < copies[cols] - copy
        moved = rng.integers(n, size=len(events))[event[chosen]]
        np.add.at(steps, (cols[chosen], moved), 1)
        np.add.at(steps, (cols[chosen], moved + lengths[chosen]), -1)
    hidden = (steps.cumsum(1, dtype=np.int8) > 0).reshape(p, 2, n).any(1).T
    short = np.flatnonzero(copies > _ROUNDS)
    hidden[:, short] |= rng.random((n, len(short))) < np.where(gap_cells[short] > 0, share / 4, share)
    hidden &= ~missing
    return np.ascontiguousarray(hidden & (counts - hidden.sum(0) >= np.maximum(2, counts / 2)))


def _leaders(missing: Array) -> Array:
    """For each column, the first one whose gaps correlate with its own by more than a half."""
    p = missing.shape[1]
    if p > _MOST_COMPARED:
        return np.arange(p)
    pattern = missing[:: -(-len(missing) // 20_000)].astype(np.float32)
    shares = pattern.mean(0)
    covariance = pattern.T @ pattern / len(pattern) - np.outer(shares, shares)
    spread = np.sqrt(shares * (1 - shares))
    return ((covariance > np.outer(spread, spread) / 2) | np.eye(p, dtype=bool)).argmax(0)
