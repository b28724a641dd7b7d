"""A log of ratings in coded form: two lists of ids, and one value for each (user, item) pair."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from rankfold.base.arrays import Array, check_memory
from rankfold.errors import InputError
from rankfold.schema.ids import Ids
from rankfold.schema.log_values import ValueCounts
from rankfold.schema.logs import LogPiece, LogSource, LogSummary, read_whole
from rankfold.schema.rating_times import NEVER, spanning

if TYPE_CHECKING:
    from rankfold.data.entries.sharded import ShardedMatrix

_BYTES_PER_RATING = 32  # the least that a fit in memory needs


@dataclass(frozen=True, eq=False)
class Log:
    users: Ids
    items: Ids
    ratings: "scipy.sparse.csr_array | ShardedMatrix"
    times: Array | None = None
    """Of each rating, if it is in memory and the times differ."""
    period: tuple[float, float] = NEVER
    """The first time and the last."""
    repeats: int = 0
    """The rows that a later row for the same pair replaced."""
    summary: LogSummary | None = None
    """Of the rows that were read last."""
    values: ValueCounts | None = None
    resident: Any = None
    """The same ratings on the GPU, if they were given there."""

    @classmethod
    def read(cls, source: LogSource, earlier: ValueCounts | None = None) -> "Log":
        """Into memory. The order of the rows matters only where they repeat a pair and have no times."""
        what, way_out = f"Fitting {source.roles.source}", "Give `rankfold fit` --memory, to keep the ratings on disk."
        users, items, entries, summary = read_whole(
            source, lambda n: check_memory(_BYTES_PER_RATING * n, what, way_out)
        )
        entries = entries.within(summary := summary.checked(earlier))
        entries = entries._replace(values=entries.values.astype(summary.values.dtype(), copy=False))
        return cls.summarised(users, items, summary, *grouped(entries, (len(users), len(items))))

    @classmethod
    def summarised(cls, users: Ids, items: Ids, summary: LogSummary, ratings: Any, times: Array | None = None) -> "Log":
        summary.check_repeats(repeats := summary.values.total - ratings.nnz)
        return cls(users, items, ratings, times, summary.times.period, repeats, summary, summary.values)

    def value_counts(self) -> ValueCounts:
        return self.values or ValueCounts.of(self.ratings.tocsr().data)

    def followed_by(self, later: "Log") -> "Log":
        """Both logs. This one's codes stay valid. A pair in both takes its latest value, or else that of `later`."""
        (users, user_codes), (items, item_codes) = self.users.joined(later.users), self.items.joined(later.items)
        old, new = self._entries(), later._entries()
        new = new._replace(rows=user_codes[new.rows], cols=item_codes[new.cols])
        new.times[new.times == -np.inf] = self.period[1]
        if not (self._has_times and later._has_times):
            self._check_order(later, old, new, users, items)
        ratings, times = grouped(LogPiece.joined([old, new]), (len(users), len(items)))
        times = times if self._has_times and later._has_times else None
        repeats = later.repeats + len(old.values) + len(new.values) - ratings.nnz
        if later.summary:
            later.summary.check_repeats(repeats)
        return Log(users, items, ratings, times, spanning(self.period, later.period), repeats, later.summary)

    @property
    def _has_times(self) -> bool:
        """Whether each rating's time is known, or there are none."""
        return self.times is not None or self.period[0] >= self.period[1]

    def _entries(self) -> LogPiece:
        """With the latest time that each may have."""
        whole = self.ratings.tocsr().tocoo(copy=False)
        times = np.full(whole.nnz, self.period[1]) if self.times is None else self.times.copy()
        return LogPiece(whole.row, whole.col, whole.data, times)

    def _check_order(self, later: "Log", old: LogPiece, new: LogPiece, users: Ids, items: Ids) -> None:
        """A log from disk or a cluster keeps only its period, which must then tell which of two ratings is later."""
        before, after = (piece.rows.astype(np.int64) * len(items) + piece.cols for piece in (old, new))
        _, was, now = np.intersect1d(before, after, assume_unique=True, return_indices=True)
        old_first = old.times[was] if self._has_times else self.period[0]
        new_first = new.times[now] if later._has_times else later.period[0]
        is_open = (old.values[was] != new.values[now]) & (new_first < old.times[was]) & (old_first <= new.times[now])
        if is_open.any():
            user, item = users.labels[new.rows[at := now[is_open][0]]], items.labels[new.cols[at]]
            raise InputError(
                f"Cannot tell which rating of {str(item)!r} by {str(user)!r} is the later: a fit on disk or on a "
                "cluster keeps only its first time and its last, and the other lies between. Fit all of them afresh."
            )

    @contextmanager
    def hiding(self, places: Array) -> Iterator["Log"]:
        """The log without the ratings at these sorted places. It borrows this one's memory until the block ends."""
        whole, size = self.ratings, self.ratings.nnz - len(places)
        if not isinstance(whole, scipy.sparse.csr_array):
            yield replace(self, ratings=whole.without(places))
            return
        hidden = [(array, array[places]) for array in (whole.data, whole.indices)]
        for array, _ in hidden:
            array[:size] = np.delete(array, places)
        try:
            offsets = whole.indptr - np.searchsorted(places, whole.indptr)
            rest = compressed(whole.data[:size], whole.indices[:size], offsets, whole.shape)
            yield replace(self, ratings=rest, times=None, resident=None)
        finally:
            for array, taken in hidden:
                array[:] = np.insert(array[:size], places - np.arange(len(places)), taken)


def grouped(entries: LogPiece, shape: tuple[int, int]) -> tuple["scipy.sparse.csr_array", Array | None]:
    """The latest value at each position, or else the last; and its time, if the times differ."""
    rows, cols, values, times = entries
    if not len(times) or times.min() == times.max():
        return latest(rows, cols, values, shape), None
    ratings = latest(rows, cols, np.arange(len(rows), dtype=scipy.sparse.get_index_dtype(maxval=len(rows))), shape)
    if ratings.nnz < len(rows):
        order = np.argsort(times, kind="stable").astype(ratings.dtype)
        ratings = latest(rows[order], cols[order], order, shape)
    ratings.data, times = values[ratings.data], times[ratings.data]
    return ratings, times


def latest(rows: Array, cols: Array, values: Array, shape: tuple[int, int]) -> "scipy.sparse.csr_array":
    """The last value at each position, in canonical form."""
    from rankfold.kernels.cpu.repeats import group_latest  # reading a saved model needs no Numba

    offsets, slots = np.zeros(shape[0] + 1, np.int64), np.full(shape[1], -1, np.int64)
    index, kept = np.empty(len(values), np.int32), np.empty(len(values), values.dtype)
    size = group_latest(rows, cols, np.ascontiguousarray(values), offsets, slots, index, kept)
    ratings = compressed(kept[:size], index[:size], offsets, shape)
    ratings.sort_indices()
    return ratings


def compressed(values: Array, index: Array, offsets: Array, shape: tuple[int, ...]) -> "scipy.sparse.csr_array":
    """A CSR array. Given 64-bit offsets, SciPy would widen `index` to match even where 32 bits suffice."""
    narrow = offsets[-1] <= np.iinfo(np.int32).max
    return scipy.sparse.csr_array((values, index, offsets.astype(np.int32) if narrow else offsets), shape=shape)
