"""The sparse item-to-item part of the implicit-feedback model."""

from collections.abc import Callable
from functools import reduce
from operator import iadd
from typing import TypeAlias

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import Grouped
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.kernels.cpu.neighbours import add_gram_product, add_scaled_columns, column_dots, nearest_items
from rankfold.kernels.threads import map_blocks, slices
from rankfold.ratings.interactions import NeighbourTable

Pairs: TypeAlias = scipy.sparse.csr_array | ShardedMatrix

_NEIGHBOURS, _CATALOGUE_SHARE, _WORK = 96, 1 / 80, 1 << 25  # up to twice as many, as far as both of these allow
_SHRINKAGE = 20  # users, added to an item's in the cosine that picks neighbours
_RIDGE, _RIDGE_PER_USER = 20, 2
_STEPS = 2  # more give no better lists
_POPULARITY_DISCOUNT = 0.15  # a power of the count; the low-rank score already favours popular items
_LARGEST_BASKET = 200
_SAMPLED, _SAMPLED_PER_ITEM = 1 << 21, 100
_SEARCH_BLOCKS, _PRODUCT_BLOCKS = 32, 4  # each of the latter fills a table of its own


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


def fit_neighbours(pairs: Pairs, rng: np.random.Generator) -> NeighbourTable:
    """An item votes for those that most share its users. The votes are slopes of each item's ridge regression."""
    baskets, shares = _baskets(sample_of_rows(pairs)[1], rng)
    totals = baskets.T @ shares
    nearest, common = _nearest(baskets, shares, totals)
    ends, items = baskets.indptr, baskets.indices

    def gram_product(slopes: Array) -> Array:
        def part(block: slice) -> Array:
            product = np.zeros(slopes.shape, np.float32)
            add_gram_product(ends[block.start : block.stop + 1], items, shares[block], nearest, slopes, product)
            return product

        return reduce(iadd, map_blocks(part, Grouped(ends, items).blocks(_PRODUCT_BLOCKS, 0)))

    slopes = _regressions(gram_product, totals[:, None], nearest, common)
    slopes *= (((totals + 1) / (totals + 1).mean()) ** np.float32(-_POPULARITY_DISCOUNT)).take(nearest)
    return NeighbourTable(nearest, slopes)


def _nearest(baskets: scipy.sparse.csr_array, shares: Array, totals: Array) -> tuple[Array, Array]:
    """By the cosine of their columns; and the weight of the baskets that each shares with the item."""
    by_item, n_items, scales = baskets.tocsc(), len(totals), 1 / np.sqrt(totals + _SHRINKAGE)
    length = np.clip(min(_CATALOGUE_SHARE * n_items, _WORK / baskets.nnz), _NEIGHBOURS, 2 * _NEIGHBOURS)
    common = np.zeros((n_items, min(int(length), n_items)), np.float32)
    nearest, arrays = (
        np.zeros(common.shape, np.int32),
        (by_item.indptr, by_item.indices, baskets.indptr, baskets.indices),
    )
    blocks = slices(n_items, -(-n_items // _SEARCH_BLOCKS))
    map_blocks(lambda block: nearest_items(*arrays, shares, scales, block.start, common[block], nearest[block]), blocks)
    return nearest, common


def _regressions(gram_product: Callable[[Array], Array], totals: Array, nearest: Array, residual: Array) -> Array:
    """Every item's at once, by conjugate gradients with the diagonal as preconditioner. `residual` starts as XᵀX."""

    def dots(first: Array, second: Array) -> Array:
        column_dots(nearest, first, second, sums := np.full(len(first), 1e-30))
        return sums

    ridge, is_used = _RIDGE + _RIDGE_PER_USER * totals, residual > 0
    slopes, previous, size = np.zeros(residual.shape, np.float32), None, np.ones(len(totals))
    for _ in range(_STEPS):
        direction = residual / (totals + ridge)
        direction *= is_used
        before, size = size, dots(residual, direction)
        if previous is not None:
            add_scaled_columns(nearest, size / before, previous, direction)
        image = gram_product(previous := direction)
        image += ridge * direction
        step = size / dots(direction, image)
        add_scaled_columns(nearest, -step, image, residual)
        add_scaled_columns(nearest, step, direction, slopes)
        del image  # it is as large as the factors
    return slopes


def _baskets(rows: scipy.sparse.csr_array, rng: np.random.Generator) -> tuple[scipy.sparse.csr_array, Array]:
    """Rows of ones, and weights that average 1. A long row is dealt into several, which makes its cost linear."""
    sizes, items = np.diff(rows.indptr), rows.indices.copy()
    hands = -(-sizes // _LARGEST_BASKET)
    for row in np.flatnonzero(hands > 1):
        rng.shuffle(items[rows.indptr[row] : rows.indptr[row + 1]])
    owners = np.arange(len(sizes)).repeat(hands)
    turns = np.arange(len(owners)) - (hands.cumsum() - hands)[owners]
    ends = np.r_[rows.indptr[owners] + turns * sizes[owners] // hands[owners], len(items)].astype(items.dtype)
    baskets = scipy.sparse.csr_array((np.ones(len(items), np.float32), items, ends), (len(owners), rows.shape[1]))
    return baskets, (sizes[owners] ** -0.5 * len(items) / np.sqrt(sizes).sum()).astype(np.float32)
