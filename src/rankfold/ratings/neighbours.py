"""The sparse item-to-item part of the model of who meets what."""

from typing import TypeAlias

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.kernels.cpu.neighbours import nearest_items
from rankfold.kernels.threads import map_blocks, slices
from rankfold.ratings.interactions import NeighbourTable

Pairs: TypeAlias = scipy.sparse.csr_array | ShardedMatrix

_NEIGHBOURS = 50
_LARGEST_BASKET = 200
_SAMPLED, _SAMPLED_PER_ITEM = 1 << 21, 50
_BLOCKS = 32


def rows_at(pairs: Pairs, rows: Array) -> scipy.sparse.csr_array:
    """For rising rows. Shards give up these and no others."""
    if isinstance(pairs, scipy.sparse.csr_array):
        return pairs[rows]
    starts, sizes = pairs.indptr[rows], np.diff(pairs.indptr)[rows]
    offsets = np.r_[0, sizes.cumsum()].astype(scipy.sparse.get_index_dtype(maxval=sizes.sum()))
    cols, values = pairs.entries_at(np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1]))
    return scipy.sparse.csr_array((values, cols, offsets), (len(rows), pairs.shape[1]))


def sample_of_rows(pairs: Pairs) -> tuple[Array, scipy.sparse.csr_array]:
    """Rows with pairs, evenly spread, and those pairs: all of them, unless the log is long for its number of items."""
    stride = -(-pairs.nnz // max(_SAMPLED, _SAMPLED_PER_ITEM * pairs.shape[1]))
    rows = np.flatnonzero(np.diff(pairs.indptr))[::stride]
    return rows, rows_at(pairs, rows)


def find_neighbours(pairs: Pairs, rng: np.random.Generator) -> NeighbourTable:
    """By the cosine between items' columns, in which a busy user counts for less. A long log is sampled."""
    n_items, (baskets, shares) = pairs.shape[1], _baskets(sample_of_rows(pairs)[1], rng)
    by_item, weights = baskets.tocsc(), baskets.T @ shares
    scales = np.where(weights > 0, weights, 1) ** np.float32(-0.5)
    similarity = np.zeros((n_items, min(_NEIGHBOURS, n_items)), np.float32)
    nearest = np.zeros(similarity.shape, np.int32)

    def search(block: slice) -> None:
        arrays = by_item.indptr, by_item.indices, baskets.indptr, baskets.indices
        nearest_items(*arrays, shares, scales, block.start, similarity[block], nearest[block])

    map_blocks(search, slices(n_items, -(-n_items // _BLOCKS)))
    return NeighbourTable(nearest, similarity * scales[:, None])


def _baskets(rows: scipy.sparse.csr_array, rng: np.random.Generator) -> tuple[scipy.sparse.csr_array, Array]:
    """Rows of ones and their weights. A long row is dealt into several, so that its cost is linear in its length."""
    sizes, items = np.diff(rows.indptr), rows.indices.copy()
    hands = -(-sizes // _LARGEST_BASKET)
    for row in np.flatnonzero(hands > 1):
        rng.shuffle(items[rows.indptr[row] : rows.indptr[row + 1]])
    owners = np.arange(len(sizes)).repeat(hands)
    turns = np.arange(len(owners)) - (hands.cumsum() - hands)[owners]
    ends = np.r_[rows.indptr[owners] + turns * sizes[owners] // hands[owners], len(items)].astype(items.dtype)
    baskets = scipy.sparse.csr_array((np.ones(len(items), np.float32), items, ends), (len(owners), rows.shape[1]))
    return baskets, (sizes[owners] ** -0.5).astype(np.float32)
