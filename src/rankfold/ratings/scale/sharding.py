"""From pieces of a log, in the order read, to shards that each hold all the ratings of some users, or of some items."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import COLS, ROWS
from rankfold.data.entries.sharded import Shard
from rankfold.kernels.cpu.dealing import deal_entries
from rankfold.ratings.log import grouped
from rankfold.schema.logs import LogPiece, LogSummary

SHARD_ENTRIES = 1 << 23
_BINS = 1 << 16  # of the longer side's codes; shards are cut between two


class ShardLayout(NamedTuple):
    """How the whole matrix is cut; the fields are those of `ShardedMatrix`."""

    shape: tuple[int, int]
    dtype: np.dtype[np.floating]
    long: int
    cuts: Array


def longer_side(shape: tuple[int, int]) -> int:
    return ROWS if shape[ROWS] >= shape[COLS] else COLS


def histogram(piece: LogPiece, tables: Sequence[Array], long: int, length: int) -> Array:
    """The piece's ratings in equal ranges of the longer side's final codes. Those of a log's pieces add up."""
    counts, n_bins = np.bincount(piece[long], minlength=len(tables[long])), min(_BINS, length)
    return np.bincount(tables[long].astype(np.int64) * n_bins // length, counts, n_bins)


def cuts_between(counts: Array, n_shards: int, length: int) -> Array:
    """From a `histogram`: the ends of at most `n_shards` ranges of codes with about as many ratings each."""
    bins = 1 + np.searchsorted(counts.cumsum(), counts.sum() * np.arange(1, n_shards) / n_shards)
    return np.unique(np.r_[0, -(-bins * length // len(counts)), length])


def deal(piece: LogPiece, tables: Sequence[Array], layout: ShardLayout, summary: LogSummary) -> list[LogPiece]:
    """The ratings of a piece that belong to each shard, with their codes put through `tables`."""
    piece, way = piece.as_told(summary), summary.times.way
    shard_of = (np.searchsorted(layout.cuts, tables[layout.long], "right") - 1).astype(np.int32)
    piece = piece._replace(times=np.ascontiguousarray(piece.times[way]) if way and len(piece.times) else np.empty(0))
    dealt = LogPiece(*map(np.empty_like, piece))
    for at in (at for at in (2, 3, 4) if at == 2 or len(piece[at])):
        ends = np.zeros(len(layout.cuts) - 1, np.int64)
        deal_entries((*piece[:2], piece[at]), tuple(tables), layout.long, shard_of, (*dealt[:2], dealt[at]), ends)
    return [LogPiece(*(column[start:end] for column in dealt)) for start, end in pairwise([0, *ends])]


def assemble(hands: Sequence[LogPiece], layout: ShardLayout, number: int, feedback: str) -> Shard:
    """A shard from what each piece dealt it."""
    entries, (first, last) = LogPiece.joined(hands), layout.cuts[number : number + 2].tolist()
    entries[layout.long][:] -= first
    by_rows, (n_rows, n_cols) = layout.long == ROWS, layout.shape
    matrix, _, weights = grouped(entries, (last - first, n_cols) if by_rows else (n_rows, last - first), feedback)
    return Shard(matrix, (first, 0) if by_rows else (0, first), weights)
