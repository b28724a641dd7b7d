"""The members that a model file adds to a fit's, and the checks without which a damaged file could mislead a query."""

import json
from collections.abc import Mapping

import numpy as np
import scipy

from rankfold.base.archive import Streamed
from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.errors import check_amount
from rankfold.ratings.log import Log, compressed
from rankfold.schema.ids import Ids
from rankfold.schema.log_values import LARGEST_RATING
from rankfold.schema.rating_times import NEVER
from rankfold.schema.roles import LogSettings

_CSR_PARTS = ("data", "indices", "indptr")
RATINGS_MEMBERS = tuple(f"ratings_{part}" for part in (*_CSR_PARTS, "times", "period"))
_LARGEST_FACTOR = 1e60  # room above the root of the largest rating; a product's square is still finite


def history_to_arrays(log: Log) -> dict[str, Array | Streamed]:
    ratings, times = log.ratings, {"ratings_period": np.array(log.period)}
    if log.times is not None:
        times["ratings_times"] = log.times
    if not isinstance(ratings, scipy.sparse.csr_array):
        from rankfold.data.entries.sharded import row_blocks

        index, blocks = np.dtype(scipy.sparse.get_index_dtype(maxval=ratings.nnz)), row_blocks(ratings)
        return {
            "ratings_data": Streamed(ratings.dtype, ratings.nnz, (ratings[rows].data for rows in blocks)),
            "ratings_indices": Streamed(index, ratings.nnz, (ratings[rows].indices for rows in blocks)),
            "ratings_indptr": ratings.indptr.astype(index),
        } | times
    return {f"ratings_{part}": getattr(ratings, part) for part in _CSR_PARTS} | times


def history_from_arrays(arrays: Mapping[str, Array], users: Ids, items: Ids) -> Log | None:
    """SciPy's own check passes some offsets that would send a kernel out of bounds."""
    if not any(name.startswith("ratings_") for name in arrays):
        return None
    (values, index, offsets), shape = (arrays[name] for name in RATINGS_MEMBERS[:3]), (len(users), len(items))
    _check("ratings_data", values, "f", -LARGEST_RATING, LARGEST_RATING)
    _check("ratings_indices", index, "i", 0, shape[1] - 1)
    _check("ratings_indptr", offsets, "i", 0, len(values))
    _check("ratings_indptr", np.diff(offsets), "i", 0, len(values))
    ratings = compressed(values, index, offsets, shape)
    if ratings.nnz != len(values) or not ratings.has_canonical_format:
        raise ValueError("its ratings are out of order")
    times, period = arrays.get("ratings_times"), arrays.get("ratings_period", np.array(NEVER))
    _check("ratings_period", period, "f", -np.inf, np.inf)
    if times is not None:
        _check("ratings_times", times.reshape(values.shape), "f", -np.inf, period[1])
    first, last = period.tolist()
    return Log(users, items, ratings, times, (first, last))


def settings_to_array(settings: LogSettings, caution: float) -> Array:
    told = {"caution": float(caution), "missing": settings.missing, "keep": settings.keep, "columns": settings.usual}
    return np.array(json.dumps(told))


def settings_from_array(stored: Array) -> tuple[LogSettings, float]:
    told = json.loads(str(stored))
    check_amount("caution", caution := float(told["caution"]), zero_allowed=True)
    missing, keep = (tuple(map(str, told[name])) for name in ("missing", "keep"))
    return LogSettings(missing=missing, keep=keep, usual=dict(told["columns"])), caution


def bounds_from_array(bounds: Array) -> tuple[float, float]:
    low, high = map(float, bounds.astype(float, casting="equiv").reshape(2))
    if not (low <= high and low <= LARGEST_RATING and high >= -LARGEST_RATING):
        raise ValueError("its bounds are out of order")
    return low, high


def check_fit(fit: Fit) -> None:
    if not 0 < min(fit.shape) >= fit.left.shape[1]:
        raise ValueError("its factors are empty, or wider than they are long")
    for factor in (fit.left, fit.right, *(prior.mean for prior in fit.priors or ())):
        _check("a factor", factor.ravel(), "f", -_LARGEST_FACTOR, _LARGEST_FACTOR)
    for _, covariance in fit.priors or ():
        _check("a prior", covariance.ravel(), "f", -(_LARGEST_FACTOR**2), _LARGEST_FACTOR**2)
        sizes = np.sqrt(np.diag(covariance).clip(0))
        if (np.abs(covariance) > 1.01 * np.outer(sizes, sizes)).any():
            raise ValueError("a prior is no covariance")
    for counts, most in zip(fit.counts or (), fit.shape[::-1], strict=False):
        _check("a count", counts, "i", 0, most)
    _check("noise", np.array([fit.noise]), "f", 0, _LARGEST_FACTOR**2)


def _check(name: str, values: Array, kind: str, low: float, high: float) -> None:
    if values.ndim != 1 or values.dtype not in (f"{kind}4", f"{kind}8"):
        raise ValueError(f"{name} has the wrong shape or type")
    if values.size and not (low <= values.min().item() and values.max().item() <= high):
        raise ValueError(f"{name} is out of range")
