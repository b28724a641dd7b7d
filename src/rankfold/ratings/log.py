"""A log in coded form: two lists of ids, and one value for each (user, item) pair."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from rankfold.base.arrays import Array, check_memory
from rankfold.errors import InputError
from rankfold.schema.features import Features
from rankfold.schema.ids import UNKNOWN, Ids
from rankfold.schema.log_values import RATINGS, ValueCounts
from rankfold.schema.logs import LogPiece, LogSource, LogSummary, read_whole
from rankfold.schema.rating_times import NEVER, spanning

if TYPE_CHECKING:
    from rankfold.data.entries.sharded import ShardedMatrix

_BYTES_PER_RATING = 32  # the least that a fit in memory needs


class HiddenPairs(NamedTuple):
    """Pairs, in order of user, that a fit does not see."""

    rows: Array
    cols: Array
    values: Array


@dataclass(frozen=True, eq=False)
class Log:
    users: Ids
    items: Ids
    ratings: "scipy.sparse.csr_array | ShardedMatrix"
    """Ratings, or the sums of amounts or of clicks."""
    times: Array | None = None
    """Of each rating, if it is in memory and the times differ."""
    weights: Any = None
    """An array, or `ShardedWeights`."""
    feedback: str = RATINGS
    features: Mapping[str, Features] = field(default_factory=dict)
    """By "user" and "item". Their ids are among the log's, even if they have no pair."""
    period: tuple[float, float] = NEVER
    """The first time and the last."""
    repeats: int = 0
    """The rows that a later row for the same pair replaced, or added to."""
    summary: LogSummary | None = None
    """Of the rows that were read last."""
    values: ValueCounts | None = None
    resident: Any = None
    """The same ratings on the GPU, if they were given there."""
    widest: int | None = None
    """The width of factors that a limit on memory leaves room for."""

    @classmethod
    def read(cls, source: LogSource, earlier: ValueCounts | None = None) -> "Log":
        """Into memory. The order of the rows matters only where they repeat a pair and have no times."""
        what, way_out = f"Fitting {source.roles.source}", "Give `rankfold fit` --memory, to keep the ratings on disk."
        users, items, entries, summary = read_whole(
            source, lambda n: check_memory(_BYTES_PER_RATING * n, what, way_out)
        )
        entries = entries.as_told(summary := summary.checked(earlier))
        return cls.summarised(users, items, summary, *grouped(entries, (len(users), len(items)), summary.feedback))

    @classmethod
    def summarised(cls, users: Ids, items: Ids, summary: LogSummary, ratings: Any, *aligned: Any) -> "Log":
        summary.check_repeats(repeats := summary.values.total - ratings.size)
        log = cls(users, items, ratings, *aligned)
        told: dict[str, Any] = {"feedback": summary.feedback, "period": summary.times.period, "values": summary.values}
        return replace(log, repeats=repeats, summary=summary, **told)

    def described_by(self, features: Mapping[str, Features]) -> "Log":
        """With these features, in place of any that the same ids had. Their ids join the log's."""
        if not features:
            return self
        ids, merged = {"user": self.users, "item": self.items}, dict(self.features)
        for side, table in features.items():
            if side not in merged and (ids[side].codes_of(table.ids) == UNKNOWN).all():
                raise InputError(
                    f"The {side} features start with {table.ids.examples()}, and the log's {side}s look like "
                    f"{ids[side].examples()}. They need the {side} in their first column; ids compare as text."
                )
            ids[side] = ids[side].joined(table.ids.ordered()[0])[0]
            merged[side] = merged[side].followed_by(table) if side in merged else table
        whole, shape = self.ratings.tocsr(), (len(ids["user"]), len(ids["item"]))
        ratings = compressed(
            whole.data, whole.indices, np.pad(whole.indptr, (0, shape[0] - whole.shape[0]), "edge"), shape
        )
        weights = None if self.weights is None else np.asarray(self.weights)
        return replace(
            self, users=ids["user"], items=ids["item"], ratings=ratings, weights=weights, features=merged, resident=None
        )

    @cached_property
    def designs(self) -> dict[str, Any]:
        """The regressors of each side that has some, as `user_features` and `item_features`."""
        ids = {"user": self.users, "item": self.items}
        return {f"{side}_features": table.design(ids[side]) for side, table in self.features.items()}

    def within(self, users: Ids, items: Ids) -> "Log":
        """The part that concerns these of its ids, which keep their order."""
        whole = self.ratings.tocsr().tocoo(copy=False)
        rows, cols = users.codes_of(self.users)[whole.row], items.codes_of(self.items)[whole.col]
        kept, ids = np.flatnonzero((rows != UNKNOWN) & (cols != UNKNOWN)), {"user": users, "item": items}
        offsets = np.searchsorted(rows[kept], np.arange(len(users) + 1))
        ratings = compressed(whole.data[kept], cols[kept], offsets, (len(users), len(items)))
        times, weights = (None if column is None else column[kept] for column in (self.times, self.weights))
        features = {side: table.within(ids[side]) for side, table in self.features.items()}
        return Log(users, items, ratings, times, weights, self.feedback, features, self.period)

    def unseen_in(self, other: "Log") -> HiddenPairs:
        """The pairs of the other log that this one lacks, in this one's codes."""
        own, theirs = (log.ratings.tocsr().tocoo(copy=False) for log in (self, other))
        rows, cols = self.users.codes_of(other.users)[theirs.row], self.items.codes_of(other.items)[theirs.col]
        cells, asked = (i.astype(np.int64) * len(self.items) + j for i, j in (own.coords, (rows, cols)))
        is_new = (np.minimum(rows, cols) == UNKNOWN) | (cells.take(cells.searchsorted(asked), mode="clip") != asked)
        return HiddenPairs(rows[is_new], cols[is_new], theirs.data[is_new])

    @property
    def n_users(self) -> int:
        """Of a log on a cluster, `users` may be only a sample."""
        is_whole = self.ratings.nnz == self.ratings.size
        return len(self.users) if is_whole else int(self.ratings.all_cuts[-1])

    def value_counts(self) -> ValueCounts:
        return self.values or ValueCounts.of(self.ratings.tocsr().data)

    def followed_by(self, later: "Log") -> "Log":
        """Both logs. This one's codes stay valid. Amounts add up, and of two ratings the latest counts."""
        (users, user_codes), (items, item_codes) = self.users.joined(later.users), self.items.joined(later.items)
        is_weighted = self.weights is not None or later.weights is not None
        old, new = self._entries(is_weighted), later._entries(is_weighted)
        new = new._replace(rows=user_codes[new.rows], cols=item_codes[new.cols])
        new.times[new.times == -np.inf] = self.period[1]
        if self.feedback == RATINGS and not (self._has_times and later._has_times):
            self._check_order(later, old, new, users, items)
        ratings, times, weights = grouped(LogPiece.joined([old, new]), (len(users), len(items)), self.feedback)
        times = times if self._has_times and later._has_times else None
        repeats = later.repeats + len(old.values) + len(new.values) - ratings.nnz
        if later.summary:
            later.summary.check_repeats(repeats)
        period = spanning(self.period, later.period)
        return Log(users, items, ratings, times, weights, self.feedback, self.features, period, repeats, later.summary)

    @property
    def _has_times(self) -> bool:
        """Whether each rating's time is known, or there are none."""
        return self.times is not None or self.period[0] >= self.period[1]

    def _entries(self, is_weighted: bool) -> LogPiece:
        """With the latest time that each may have."""
        whole = self.ratings.tocsr().tocoo(copy=False)
        times = np.full(whole.nnz, self.period[1]) if self.times is None else self.times.copy()
        weights = np.ones(whole.nnz * is_weighted, np.float32) if self.weights is None else np.asarray(self.weights)
        return LogPiece(whole.row, whole.col, whole.data, times, weights)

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
            yield replace(self, ratings=(rest := whole.without(places)), weights=rest.weights)
            return
        hidden = [(array, array[places]) for array in (whole.data, whole.indices)]
        for array, _ in hidden:
            array[:size] = np.delete(array, places)
        try:
            offsets = whole.indptr - np.searchsorted(places, whole.indptr)
            rest = compressed(whole.data[:size], whole.indices[:size], offsets, whole.shape)
            weights = None if self.weights is None else np.delete(self.weights, places)
            yield replace(self, ratings=rest, times=None, weights=weights, resident=None)
        finally:
            for array, taken in hidden:
                array[:] = np.insert(array[:size], places - np.arange(len(places)), taken)


def entries_at(ratings: "scipy.sparse.csr_array | ShardedMatrix", places: Array) -> HiddenPairs:
    rows = (np.searchsorted(ratings.indptr, places, "right") - 1).astype(np.int32)
    if isinstance(ratings, scipy.sparse.csr_array):
        return HiddenPairs(rows, ratings.indices[places], ratings.data[places])
    return HiddenPairs(rows, *ratings.entries_at(places))


def grouped(
    entries: LogPiece, shape: tuple[int, int], feedback: str
) -> tuple["scipy.sparse.csr_array", Array | None, Array | None]:
    """For each pair the latest rating, or else the last, or the sum of the amounts; and its time and weight."""
    rows, cols, values, times, weights = entries
    is_timed = len(times) > 0 and times.min() < times.max()
    if is_timed or len(weights):
        ratings = latest(rows, cols, np.arange(len(rows), dtype=scipy.sparse.get_index_dtype(maxval=len(rows))), shape)
        if is_timed and ratings.nnz < len(rows):
            order = np.argsort(times, kind="stable").astype(ratings.dtype)
            ratings = latest(rows[order], cols[order], order, shape)
        chosen = ratings.data
        ratings.data = values[chosen]
    else:
        ratings = latest(rows, cols, values, shape)
    if feedback != RATINGS and ratings.nnz < len(rows):
        ratings.data = scipy.sparse.csr_array((values, (rows, cols)), shape).data
    return ratings, times[chosen] if is_timed else None, weights[chosen] if len(weights) else None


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
