"""A log of ratings in coded form: two lists of ids, and one value for each (user, item) pair."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.kernels.threads import slices
from rankfold.ratings.ids import Ids, distinct

if TYPE_CHECKING:
    from rankfold.data.entries.sharded import ShardedMatrix

LARGEST_RATING = 1e100  # variances must stay finite
_LONG_LOG = 2_000_000


@dataclass(frozen=True, eq=False)
class Log:
    users: Ids
    items: Ids
    ratings: "scipy.sparse.csr_array | ShardedMatrix"
    repeats: int
    """The rows that a later row for the same pair replaced."""
    resident: Any = None
    """The same ratings on the GPU, if they were given there."""

    @classmethod
    def of_raw(cls, users: Any, items: Any, values: Any) -> "Log":
        return cls.of_codes(*coded(users, items, values))

    @classmethod
    def of_codes(cls, users: Ids, items: Ids, rows: Array, cols: Array, values: Array) -> "Log":
        """From finite values at positions in the two lists. Neither their order nor the rows' affects the result.

        `rows` and `cols` are overwritten, since memory peaks here.
        """
        if max(-float(values.min()), float(values.max())) > LARGEST_RATING:
            at = np.abs(values).argmax()
            raise InputError(
                f"The rating of {str(items.labels[cols[at]])!r} by {str(users.labels[rows[at]])!r} is {values[at]:g}, "
                f"beyond the limit of {LARGEST_RATING:g}. Correct it, or use larger units."
            )
        (users, user_codes), (items, item_codes) = users.ordered(), items.ordered()
        for part in slices(len(values), 1 << 16):
            rows[part], cols[part] = user_codes.take(rows[part]), item_codes.take(cols[part])
        ratings = latest(rows, cols, _narrowed(values), (len(users), len(items)))
        return cls(users, items, ratings, len(values) - ratings.nnz)

    def followed_by(self, later: "Log") -> "Log":
        """Both logs. This one's codes stay valid, and a pair in both takes its later value."""
        (users, user_codes), (items, item_codes) = self.users.joined(later.users), self.items.joined(later.items)
        old, new = (log.ratings.tocsr().tocoo(copy=False) for log in (self, later))
        parts = (old.row, user_codes[new.row]), (old.col, item_codes[new.col]), (old.data, new.data)
        rows, cols, values = map(np.concatenate, parts)
        ratings = latest(rows, cols, values, (len(users), len(items)))
        return Log(users, items, ratings, later.repeats + len(values) - ratings.nnz)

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
            yield replace(self, ratings=rest, resident=None)
        finally:
            for array, taken in hidden:
                array[:] = np.insert(array[:size], places - np.arange(len(places)), taken)


def coded(users: Any, items: Any, values: Any) -> tuple[Ids, Ids, Array, Array, Array]:
    """Three columns, as `Log.of_codes` takes them. A row whose value is NaN is no rating, and is left out."""
    (user_ids, rows), (item_ids, cols) = distinct(users, "user"), distinct(items, "item")
    values = as_ratings(values)
    if not len(rows) == len(cols) == len(values):
        raise InputError(f"Users, items and ratings must pair up; got {len(rows)}, {len(cols)} and {len(values)}.")
    if not (given := ~np.isnan(values)).any():
        raise InputError("There is no rating to learn from: no row has a value.")
    if not given.all():
        return coded(user_ids.labels[rows[given]], item_ids.labels[cols[given]], values[given])
    return user_ids, item_ids, rows, cols, values


def as_ratings(values: Any) -> Array:
    """A flat float32 or float64 array, with NaN where there is no rating."""
    column = np.asarray(values) if hasattr(values, "dtype") else np.array(values, object)
    if column.ndim != 1 or column.dtype.kind not in "fiubOUT":
        raise InputError(
            f"The ratings must be a flat list of real numbers; got {column.dtype} of shape {column.shape}."
        )
    if np.ma.isMaskedArray(values):
        column = np.where(values.mask, np.nan, column)
    try:
        column = column if column.dtype == np.float32 else column.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        at = next(at for at, value in enumerate(column) if not _is_number(value))
        raise InputError(f"The rating at position {at} is {column[at]!r}. Make it a number, or NaN for none.") from None
    if (infinite := np.isinf(column)).any():
        raise InputError(f"The rating at position {infinite.argmax()} is infinite. Correct it, or drop its row.")
    return column


def _narrowed(values: Array) -> Array:
    from rankfold.data.entries.grouped import standard_units  # reading a saved model needs no Numba

    if len(values) < _LONG_LOG or values.dtype == np.float32:
        return values
    ends = values.min(), values.max()
    return values.astype(np.float32) if suits_float32(len(values), standard_units(values).scale, ends) else values


def suits_float32(count: int, deviation: float, ends: tuple[float, float]) -> bool:
    """Whether a log is long, and float32 moves none of its values by a millionth of their standard deviation."""
    return count >= _LONG_LOG and 1e-20 < max(map(abs, ends)) < min(16 * deviation, 1e20)


def _is_number(value: Any) -> bool:
    try:
        return np.ndim(np.float64(value)) == 0
    except (TypeError, ValueError):
        return False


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
