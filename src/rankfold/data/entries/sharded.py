"""A sparse matrix that is too large for one process: CSR shards, cut along its longer side, on disk or on a cluster.

Everything here is a function of one shard, which a `Store` runs where the shard is, and a sum of small results.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, check_memory
from rankfold.data.entries.backend import Recoding
from rankfold.data.entries.grouped import COLS, ROWS, Grouped, Units, group, standard_units
from rankfold.data.entries.sharded_backend import ShardedBackend, ShardWorkers
from rankfold.data.entries.triplets import Triplets
from rankfold.data.entries.weights import digest_of
from rankfold.data.problem import occupied_shape
from rankfold.kernels.cpu.digest import DIGEST_RANGE

Result = TypeVar("Result")

_BLOCK_ENTRIES = 1 << 22


class Shard(NamedTuple):
    """The block of the whole matrix whose first cell is at `origin`."""

    matrix: scipy.sparse.csr_array
    origin: tuple[int, int]
    weights: Array | None = None
    """In the order of the matrix's data."""

    def triplets(self) -> Triplets:
        rows = np.repeat(np.arange(self.matrix.shape[0], dtype=np.int32), np.diff(self.matrix.indptr))
        return Triplets(rows, self.matrix.indices, self.matrix.data, self.matrix.shape)

    def recoded(self, recode: Recoding | None) -> tuple[Triplets, Array | None]:
        """With their weights."""
        values, weights = recode(self.matrix.data, self.weights) if recode else (self.matrix.data, self.weights)
        return self.triplets()._replace(values=values), weights

    def grouped(self, long: int, units: Units, recode: Recoding | None = None) -> list[Grouped]:
        """As a `ShardWorker` holds it."""
        triplets, weights = self.recoded(recode)
        return group(triplets, (long, 1 - long), units, np.float32, weights)

    def without(self, places: Array) -> "Shard":
        """Less the entries at these rising places."""
        kept = (np.delete(part, places) for part in (self.matrix.data, self.matrix.indices))
        offsets = self.matrix.indptr - np.searchsorted(places, self.matrix.indptr).astype(self.matrix.indptr.dtype)
        weights = None if self.weights is None else np.delete(self.weights, places)
        return Shard(scipy.sparse.csr_array((*kept, offsets), shape=self.matrix.shape), self.origin, weights)


Grouping = Callable[[Shard], list[Grouped]]


class Store(Protocol):
    """Where the shards are. They are numbered in order along the longer side."""

    is_remote: ClassVar[bool]
    """Whether other processes hold them."""

    def map(self, function: Callable[[Shard, Any], Result], arguments: Mapping[int, Any]) -> Iterator[Result]:
        """`function` of each shard that is named and of its argument, in order."""

    def without(self, places: Sequence[Array]) -> "Store":
        """`Shard.without`, for each shard."""

    def workers(self, grouping: Grouping, cuts: Array) -> ShardWorkers: ...


class Survey(NamedTuple):
    """What is worth knowing of all the entries, in a size that does not grow with their number."""

    counts: tuple[Array, Array]
    col_sums: Array
    units: Units
    digest: int
    lengths: tuple[int, int]
    """The rows and the columns that have entries."""
    heaviest: float
    weight: float
    """The greatest weight and their sum, or 0 if there are none."""


class ShardedMatrix:
    """Shard s has rows `cuts[s]` to `cuts[s + 1]` of the side `long`. Its `Entries` read like a CSR array.

    Shards past the end of `shape` are not shown. They count only in `size`, in the short side's survey and in sweeps.
    """

    backend_type: ClassVar[type[ShardedBackend]] = ShardedBackend

    def __init__(self, store: Store, shape: tuple[int, int], dtype: np.dtype[Any], long: int, cuts: Array) -> None:
        self.store, self.shape, self.dtype, self.long = store, shape, dtype, long
        self.all_cuts, self.cuts = cuts, cuts[cuts <= shape[long]]
        self.itemsize = np.dtype(dtype).itemsize

    @cached_property
    def survey(self) -> Survey:
        counts, sums = [np.zeros(length, np.int64) for length in self.shape], np.zeros(self.shape[COLS])
        sizes, rest = [], []
        for number, part in enumerate(self.store.map(_survey, self._unshown_sides())):
            for side in (ROWS, COLS):
                counts[side][self._span(number, side)] += part.counts[side]
            sums[self._span(number, COLS)] += part.col_sums
            if size := part.counts[1 - self.long].sum():
                sizes.append(size)
                rest.append((part.units, part.digest, part.lengths[self.long], part.heaviest, part.weight))
        units, digests, long_lengths, heaviest, weights = zip(*rest, strict=True)
        lengths = [
            sum(long_lengths) if side == self.long else int(np.count_nonzero(counts[side])) for side in (ROWS, COLS)
        ]
        pooled_units, digest = pooled(units, sizes), sum(digests) % DIGEST_RANGE
        return Survey(
            (counts[ROWS], counts[COLS]),
            sums,
            pooled_units,
            digest,
            (lengths[0], lengths[1]),
            max(heaviest),
            sum(weights),
        )

    @cached_property
    def indptr(self) -> Array:
        return np.r_[0, np.cumsum(self.survey.counts[ROWS])]

    @property
    def nnz(self) -> int:
        return int(self.indptr[-1])

    @property
    def size(self) -> int:
        """All the entries, shown or not."""
        return int(self.survey.counts[1 - self.long].sum())

    @property
    def weights(self) -> "ShardedWeights | None":
        return ShardedWeights(self) if self.survey.heaviest else None

    def backend(self, units: Units | None = None, recode: Recoding | None = None) -> ShardedBackend:
        survey = self.survey
        totals, standard = self._weighed(recode) if recode or survey.heaviest else (survey.counts, survey.units)
        grouping = partial(Shard.grouped, long=self.long, units=(units := units or standard), recode=recode)
        workers = self.store.workers(grouping, self.all_cuts)
        return self.backend_type(workers, self.long, survey.counts, survey.lengths, totals, units)

    def digest(self) -> int:
        return self.survey.digest

    def without(self, places: Array) -> "ShardedMatrix":
        """Less the entries at these rising places of the whole matrix's CSR order."""
        return type(self)(self.store.without(self._locate(places)[1]), self.shape, self.dtype, self.long, self.all_cuts)

    def entries_at(self, places: Array) -> tuple[Array, Array]:
        """The columns and values at these rising places of the whole matrix's CSR order."""
        owned, local = self._locate(places)
        cols, values = np.empty(len(places), np.int32), np.empty(len(places), self.dtype)
        for chosen, found in zip(owned, self.store.map(_entries_at, dict(enumerate(local))), strict=True):
            cols[chosen], values[chosen] = found
        return cols, values

    def weights_at(self, places: Array) -> Array:
        owned, local = self._locate(places)
        weights = np.empty(len(places))
        for chosen, found in zip(owned, self.store.map(_weights_at, dict(enumerate(local))), strict=True):
            weights[chosen] = found
        return weights

    def __getitem__(self, rows: slice) -> scipy.sparse.csr_array:
        """Bring consecutive rows to this process."""
        first, last, _ = rows.indices(self.shape[ROWS])
        spans = (self._span(number, ROWS) for number in range(len(self.cuts) - 1))
        asked = {number: (first, last) for number, span in enumerate(spans) if span.start < last and first < span.stop}
        stack = scipy.sparse.vstack if self.long == ROWS else scipy.sparse.hstack
        return stack(list(self.store.map(_rows_between, asked)), "csr")

    def tocsr(self) -> scipy.sparse.csr_array:
        """Bring all of it to this process, once."""
        return self._whole

    @cached_property
    def _whole(self) -> scipy.sparse.csr_array:
        way_out = "Work from the factors alone: pass include_rated=True, or save the model with ratings=False."
        check_memory(2 * (4 + self.dtype.itemsize) * self.nnz, f"Gathering {self.nnz:,} ratings", way_out)
        return self[:]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy cannot rely on this process's files or cluster, so it is a plain CSR array."""
        return scipy.sparse.csr_array, (self.tocsr(),)

    def _weighed(self, recode: Recoding | None) -> tuple[tuple[Array, Array], Units]:
        totals, units, sizes = (np.zeros(self.shape[ROWS]), np.zeros(self.shape[COLS])), [], []
        for number, (parts, own) in enumerate(self.store.map(partial(_weigh, recode), self._unshown_sides())):
            for side, part in enumerate(parts):
                totals[side][self._span(number, side)] += part
            if size := parts[1 - self.long].sum():
                units.append(own)
                sizes.append(size)
        return totals, pooled(units, sizes)

    def _locate(self, places: Array) -> tuple[list[Array], list[Array]]:
        """For each shard, which of the places it has, and where among its own entries."""
        if self.long == ROWS:
            firsts = self.indptr[self.cuts]
            owned = np.split(np.arange(len(places)), np.searchsorted(places, firsts[1:-1]))
            return owned, [places[chosen] - first for chosen, first in zip(owned, firsts, strict=False)]
        rows = np.searchsorted(self.indptr, places, "right") - 1
        ranks = places - self.indptr[rows]  # within the row, less what earlier shards have of it
        owned, local = [], []
        for starts, ends in self.store.map(_row_spans, dict.fromkeys(range(len(self.cuts) - 1), rows)):
            owned.append(np.flatnonzero((ranks >= 0) & (ranks < ends - starts)))
            local.append((starts + ranks)[owned[-1]])
            ranks -= ends - starts
        return owned, local

    def _unshown_sides(self) -> dict[int, int | None]:
        """For each shard, the side of which it is to say nothing."""
        return {number: None if end <= self.cuts[-1] else self.long for number, end in enumerate(self.all_cuts[1:])}

    def _span(self, number: int, side: int) -> slice:
        return slice(*self.all_cuts[number : number + 2]) if side == self.long else slice(0, self.shape[side])


class ShardedWeights:
    """Reads like the array of a matrix's weights, in its CSR order. Places must rise."""

    def __init__(self, matrix: ShardedMatrix) -> None:
        self._matrix = matrix

    def __getitem__(self, places: Array | slice) -> Array:
        return self._matrix.weights_at(
            np.arange(*places.indices(self._matrix.nnz)) if isinstance(places, slice) else places
        )

    def __array__(self, *_: Any, **__: Any) -> Array:
        return self[:]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)


def is_remote(matrix: object) -> bool:
    return isinstance(matrix, ShardedMatrix) and matrix.store.is_remote


def row_blocks(matrix: scipy.sparse.csr_array | ShardedMatrix) -> list[slice]:
    """Consecutive rows, with few enough entries to handle at once."""
    n_blocks = 1 + matrix.nnz // max(_BLOCK_ENTRIES, matrix.shape[COLS])
    return Grouped(matrix.indptr.astype(np.int64), np.empty(0)).blocks(n_blocks, 0)


def _survey(shard: Shard, unshown: int | None) -> Survey:
    _rows, cols, values, shape = triplets = shard.triplets()
    counts = np.diff(shard.matrix.indptr), np.bincount(cols, minlength=shape[COLS])
    units = standard_units(values) if len(values) else Units(0.0, 0.0)
    digest, sums = digest_of(triplets, shard.weights, shard.origin), np.bincount(cols, values, shape[COLS])
    weights = np.empty(0) if shard.weights is None else shard.weights
    extent = float(weights.max(initial=0)), float(weights.sum(dtype=float))
    return Survey(_less(counts, unshown), sums, units, digest, occupied_shape(counts), *extent)


def _weigh(recode: Recoding | None, shard: Shard, unshown: int | None) -> tuple[tuple[Array, Array], Units]:
    """The shard's part of each side's totals, and its weighted units."""
    (rows, cols, values, shape), weights = shard.recoded(recode)
    totals = np.bincount(rows, weights, shape[ROWS]), np.bincount(cols, weights, shape[COLS])
    return _less(totals, unshown), standard_units(values, weights) if len(values) else Units(0.0, 0.0)


def _less(pair: tuple[Array, Array], side: int | None) -> tuple[Array, Array]:
    by_row, by_col = (part[:0] if own == side else part for own, part in enumerate(pair))
    return by_row, by_col


def pooled(parts: Sequence[Units], sizes: Sequence[float]) -> Units:
    """Constant data keep a scale of exactly 0, and no square overflows."""
    (centres, scales), shares = np.transpose(parts), np.divide(sizes, sum(sizes))
    centre = centres[0] + shares @ (centres - centres[0])
    return Units(float(centre), math.hypot(*np.sqrt(shares) * np.hypot(scales, centres - centre)))


def _row_spans(shard: Shard, rows: Array) -> tuple[Array, Array]:
    """Where each of these rows of the whole matrix starts and ends among the shard's entries."""
    return shard.matrix.indptr[rows], shard.matrix.indptr[rows + 1]


def _entries_at(shard: Shard, places: Array) -> tuple[Array, Array]:
    return shard.matrix.indices[places] + shard.origin[COLS], shard.matrix.data[places]


def _weights_at(shard: Shard, places: Array) -> Array:
    return np.ones(len(places)) if shard.weights is None else shard.weights[places]


def _rows_between(shard: Shard, ends: tuple[int, int]) -> scipy.sparse.csr_array:
    return shard.matrix[slice(*(max(end - shard.origin[ROWS], 0) for end in ends))]
