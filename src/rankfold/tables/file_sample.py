"""The rows to learn from, drawn in one pass over a file that is read in blocks.

Each row has a rank, which only grows as more is read, and those of lowest rank are kept. Most come in evenly spread
stretches, some long enough to show how a series runs. Sparse columns and rare levels bring rows of their own.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.io.grids import Grid
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Kind
from rankfold.schema.labels import find_labels
from rankfold.tables.sampling import LEVEL_ROWS, enough_rows, spread

_STRETCHES = (8, 256)  # the long ones and the short ones, which have half of the rows each
_SPARSE_SHARE = 1 / 32  # of the rows, for a column that the stretches would give fewer values
_MOST_NUMBERS, _MOST_WORDS = 32, 1000  # distinct ones, beyond which a column has no levels to keep
_SPARE = 4  # times the rows that are enough for a table with few gaps


class FileSample(NamedTuple):
    grid: Grid
    n_rows: int
    """Of the file, with its spacers."""
    n_spacers: int
    has_gaps: Array
    """For each column."""


def sample_file(blocks: Iterable[Grid], most_rows: int) -> FileSample:
    held, ranks, n_spacers = list[tuple[Grid, Array]](), None, 0
    for block in blocks:
        cells, width = block.cells(np.arange(len(block.places))), len(block.names)
        if not ranks:
            ranks = _Ranks(width, min(most_rows, _SPARE * enough_rows(width)))
            labels = find_labels(cells, block.numbers.values, block.numbers.is_text)
            has_gaps, counters = np.zeros(width, bool), [at for at, kind in labels.items() if kind is Kind.COUNTER]
        n_spacers, by_level = n_spacers + int(block.is_spacer.sum()), ranks.count(block, cells)
        has_gaps |= (np.isnan(block.numbers.values) & ~block.numbers.is_text).any(0)
        kept = np.flatnonzero(ranks.of(block, by_level) < 1)
        held.append((block.excerpt([(block, kept)]), by_level[kept]))
        if sum(len(grid.places) for grid, _ in held) > 1.25 * ranks.most:
            held = [ranks.lowest(held)]
    assert ranks is not None
    grid = ranks.lowest(held)[0]
    grid.counters = counters
    return FileSample(grid, ranks.n_rows, n_spacers, has_gaps)


class _Ranks:
    def __init__(self, width: int, most: int) -> None:
        self.most, self.n_rows, self._counts = most, 0, np.zeros(width)
        self._levels = dict.fromkeys(range(width), np.zeros(0, np.uint64))  # a key for each of a level's first rows

    def count(self, block: Grid, cells: Container) -> Array:
        """Take a further block into account, and give its rows their ranks as the first of some level."""
        (values, is_text, *_), ranks = block.numbers, np.ones(len(block.places))
        self.n_rows, self._counts = self.n_rows + len(values), self._counts + (values == values).sum(0)
        worded = np.asarray(is_text.any(0))
        for at, earlier in list(self._levels.items()):
            keys = cells.cells(at).hash().to_numpy() if worded[at] else np.nan_to_num(values[:, at], nan=np.pi)
            both = pl.DataFrame({"key": np.r_[earlier, keys.view(np.uint64)]})
            if both["key"].n_unique() > (_MOST_WORDS if worded[at] else _MOST_NUMBERS):
                del self._levels[at]
                continue
            turns = both.select(pl.int_range(pl.len()).over("key")).to_series().to_numpy()
            self._levels[at] = both["key"].to_numpy()[turns < LEVEL_ROWS]
            np.minimum(ranks, turns[len(earlier) :] / LEVEL_ROWS, out=ranks)
        return ranks

    def of(self, grid: Grid, by_level: Array) -> Array:
        """About `most` rows are under 1."""
        places, thinning = grid.places, self.n_rows / self.most
        stretches = np.minimum(*(spread(places // max(1, self.most // (2 * count))) for count in _STRETCHES))
        sparse = np.flatnonzero((thinnings := self._counts / (_SPARSE_SHARE * self.most)) < thinning)
        rarest = np.where(np.isnan(grid.numbers.values[:, sparse]), np.inf, thinnings[sparse]).min(1, initial=np.inf)
        return np.minimum(np.minimum(2 * stretches * thinning, spread(places + 1) * rarest), by_level)

    def lowest(self, held: list[tuple[Grid, Array]]) -> tuple[Grid, Array]:
        ranks = np.concatenate([self.of(*part) for part in held])
        kept = np.sort(np.argsort(ranks, kind="stable")[: self.most])
        starts = np.cumsum([0, *(len(grid.places) for grid, _ in held)])
        chosen = np.split(kept, kept.searchsorted(starts[1:-1]))
        parts = [(grid, rows - start) for (grid, _), rows, start in zip(held, chosen, starts, strict=False)]
        return held[-1][0].excerpt(parts), np.concatenate([by_level for _, by_level in held])[kept]
