"""The one form that observed entries take inside rankfold, and the checks on the way in."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, check_memory
from rankfold.errors import InputError

MAX_SIDE = 2**31 - 1
SAMPLE_SIZE = 4000  # values, to show what they are like
_BYTES_PER_LINE = 256  # the least that a row or column costs in factors and bookkeeping


class Triplets(NamedTuple):
    """Finite float32 or float64 values at int32 positions within `shape`, in any order. May share the user's memory."""

    rows: Array
    cols: Array
    values: Array
    shape: tuple[int, int]

    def take(self, chosen: Array | slice) -> "Triplets":
        return Triplets(self.rows[chosen], self.cols[chosen], self.values[chosen], self.shape)


def one_in(stride: int, length: int) -> Array | slice:
    """A random place in each stretch of `stride`. Evenly spaced ones would fall in step with a table's columns."""
    if stride == 1:
        return slice(None)
    starts = np.arange(0, length, stride)
    return np.minimum(starts + np.random.default_rng(0).integers(stride, size=len(starts)), length - 1)


def as_triplets(X: Any, name: str = "X") -> Triplets:
    """The observed cells of an array with NaN, a masked array or a sparse matrix, whose stored zeros count."""
    if isinstance(X, Triplets):
        return X
    if not scipy.sparse.issparse(X):
        dense = as_dense(X, name)
        seen = ~np.isnan(dense)
        grid: tuple[Array, ...] = np.indices(seen.shape, np.int32, sparse=True)
        rows, cols = (np.broadcast_to(line, seen.shape)[seen] for line in grid)
        values, shape = dense[seen], seen.shape
    else:
        check_shape(X.shape, name)
        if X.format == "dia":
            raise InputError(f"{name} is in DIA format, which cannot tell a zero from a gap. Build it as COO or CSR.")
        stored = X.tocoo(copy=False)
        rows, cols = (np.ascontiguousarray(line, np.int32) for line in (stored.row, stored.col))
        values, shape = np.ascontiguousarray(_as_float(stored.data, name)), X.shape
    if not (finite := np.isfinite(values)).all():
        if (infinite := np.flatnonzero(np.isinf(values))).size:
            raise infinity_error(name, rows[infinite[0]], cols[infinite[0]])
        rows, cols, values = rows[finite], cols[finite], values[finite]
    if not values.size:
        raise no_entries_error(name)
    return Triplets(rows, cols, values, (int(shape[0]), int(shape[1])))


def as_dense(X: Any, name: str = "X") -> Array:
    """A float32 or float64 matrix with NaN in its gaps, not copied if it is one already."""
    try:
        dense = _as_float(np.asarray(X), name)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a matrix of numbers, with NaN in its gaps: {error}.") from None
    check_shape(dense.shape, name)
    return np.where(np.ma.getmaskarray(X), np.nan, dense) if np.ma.isMaskedArray(X) else dense


def no_entries_error(name: str) -> InputError:
    return InputError(f"{name} has no observed entry. Missing cells are NaN, masked, or absent from a sparse matrix.")


def infinity_error(name: str, row: int, col: int) -> InputError:
    return InputError(f"{name}[{row}, {col}] is infinite. Correct it, or make it NaN to treat it as missing.")


def _as_float(values: Array, name: str) -> Array:
    if values.dtype.kind not in "fiubO":
        raise InputError(f"{name} must hold real numbers; got {values.dtype}. Convert it, with NaN in its gaps.")
    return values if values.dtype == np.float32 else values.astype(np.float64, copy=False)


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2 or not 0 < min(shape) <= max(shape) <= MAX_SIDE:
        raise InputError(f"{name} must be a matrix with 1 to {MAX_SIDE:,} rows and columns; got shape {shape}.")
    check_memory(
        _BYTES_PER_LINE * sum(map(int, shape)),
        f"The factors of a {shape[0]:,} × {shape[1]:,} matrix",
        "If its positions are really ids, use Recommender, which numbers them densely.",
    )
