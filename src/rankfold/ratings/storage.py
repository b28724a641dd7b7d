"""A model's two files, and the checks without which a damaged one could mislead a query.

Who rated what is in a history file beside the model, so that sharing the model shares none of it. The two hold the
same key, which is a hash of the model alone.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from rankfold.base.archive import Streamed, read_archive, saved_kind, write_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike, check_writable, replacing
from rankfold.core.fit import Fit
from rankfold.errors import InputError
from rankfold.ratings.file_names import HISTORY, MODEL, history_path
from rankfold.ratings.log import Log, compressed
from rankfold.schema.features import Features
from rankfold.schema.ids import Ids
from rankfold.schema.log_values import FEEDBACK, LARGEST_RATING
from rankfold.schema.rating_times import NEVER
from rankfold.schema.roles import LogSettings

_KEY = "history_key"
_CSR_PARTS = ("data", "indices", "indptr")
RATINGS_MEMBERS = tuple(f"ratings_{part}" for part in (*_CSR_PARTS, "times", "period"))
_WIDEST = 512  # of short factors, as are left when ids are removed
_MOST_USERS = 2**31  # an item's count may include users whom the model does not hold
_LARGEST_FACTOR = 1e60  # room above the root of the largest rating; a product's square is still finite


def write_model(path: PathLike, arrays: Mapping[str, ArrayLike], history: Log | None) -> None:
    """Both files are written before either replaces an old one."""
    check_writable(path)
    beside = history_path(path)
    if history is None or (Path(path).exists() and not Path(path).is_file()):  # a pipe has nothing beside it
        is_replaced = _key_in(beside, HISTORY) is not None and _key_in(beside, HISTORY) == _key_in(path, MODEL)
        write_archive(path, MODEL, arrays)
        if is_replaced:
            beside.unlink()
        return
    if beside.is_file() and beside.stat().st_size and saved_kind(beside) != HISTORY:
        raise InputError(
            f"{beside} is where the model's history goes, and would be lost. Move it, or name another file."
        )
    digest = hashlib.sha256()
    for name in ("user_ids", "item_ids", "right"):
        digest.update(np.ascontiguousarray(arrays[name]).data)
    key = {_KEY: digest.hexdigest()}
    with replacing(beside) as scratch:
        write_archive(scratch, HISTORY, {**key, **_history_to_arrays(history)})
        write_archive(path, MODEL, {**arrays, **key})


def read_history(path: PathLike, model: Mapping[str, Array], users: Ids, items: Ids) -> Log | str:
    """The history of the model with these members, or else why there is none. Version 1 kept it among them."""
    if any(name in model for name in RATINGS_MEMBERS):
        return _history_from_arrays(model, users, items)
    if _KEY not in model:
        return "This model was saved without its ratings"
    beside = history_path(path)
    try:
        with read_archive(beside, HISTORY) as arrays:
            if str(arrays[_KEY]) == str(model[_KEY]):
                return _history_from_arrays(arrays, users, items)
        cause = "belongs to another model"
    except (FileNotFoundError, PermissionError) as error:
        cause = "is not there" if isinstance(error, FileNotFoundError) else "may not be read"
    return f"This model is without its ratings: their file, {beside}, {cause}"


def _key_in(path: PathLike, kind: str) -> str | None:
    if not Path(path).is_file() or saved_kind(path) != kind:
        return None
    with np.load(path) as members:
        return str(members[_KEY]) if _KEY in members else None


def _history_to_arrays(log: Log) -> dict[str, Array | Streamed]:
    ratings = log.ratings
    others: dict[str, Array | Streamed] = {"ratings_period": np.array(log.period)}
    if log.times is not None:
        others["ratings_times"] = log.times
    if log.weights is not None:
        others["ratings_weights"] = log.weights
    for side, table in log.features.items():
        others |= table.to_arrays(f"{side}_feature_")
    if not isinstance(ratings, scipy.sparse.csr_array):
        from rankfold.data.entries.sharded import row_blocks

        index, blocks = np.dtype(scipy.sparse.get_index_dtype(maxval=ratings.nnz)), row_blocks(ratings)
        if log.weights is not None:
            places = (slice(*ratings.indptr[[rows.start, rows.stop]]) for rows in blocks)
            others["ratings_weights"] = Streamed(np.dtype(float), ratings.nnz, (log.weights[at] for at in places))
        return {
            "ratings_data": Streamed(ratings.dtype, ratings.nnz, (ratings[rows].data for rows in blocks)),
            "ratings_indices": Streamed(index, ratings.nnz, (ratings[rows].indices for rows in blocks)),
            "ratings_indptr": ratings.indptr.astype(index),
        } | others
    return {f"ratings_{part}": getattr(ratings, part) for part in _CSR_PARTS} | others


def _history_from_arrays(arrays: Mapping[str, Array], users: Ids, items: Ids) -> Log:
    """SciPy's own check passes some offsets that would send a kernel out of bounds."""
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
    if (weights := arrays.get("ratings_weights")) is not None:
        _check("ratings_weights", weights.reshape(values.shape), "f", 0, LARGEST_RATING)
    sides = [side for side in ("user", "item") if f"{side}_feature_ids" in arrays]
    features = {side: Features.from_arrays(arrays, f"{side}_feature_") for side in sides}
    return Log(users, items, ratings, times, weights, features=features, period=(first, last))


def settings_to_array(settings: LogSettings, **others: object) -> Array:
    told = {"missing": settings.missing, "keep": settings.keep, "columns": settings.usual}
    return np.array(json.dumps(told | others))


def settings_from_array(stored: Array) -> dict[str, Any]:
    """Fields of the model."""
    told = json.loads(str(stored))
    caution, liked, feedback = float(told["caution"]), float(told["liked"]), FEEDBACK[FEEDBACK.index(told["feedback"])]
    _check("settings", np.array([caution, abs(liked)]), "f", 0, 2 * LARGEST_RATING)
    missing, keep = (tuple(map(str, told[name])) for name in ("missing", "keep"))
    settings = LogSettings(missing=missing, keep=keep, usual=dict(told["columns"]), usual_feedback=feedback)
    fields = {"caution": caution, "liked": liked, "feedback": feedback, "settings": settings}
    return fields | {"rank_by": str(told["rank_by"]), "chosen_on": int(told["chosen_on"])}


def bounds_from_array(bounds: Array) -> tuple[float, float]:
    low, high = map(float, bounds.astype(float, casting="equiv").reshape(2))
    if not (low <= high and low <= LARGEST_RATING and high >= -LARGEST_RATING):
        raise ValueError("its bounds are out of order")
    return low, high


def check_fit(fit: Fit) -> None:
    if not min(fit.shape) > 0 or fit.left.shape[1] > max(*fit.shape, _WIDEST):
        raise ValueError("its factors are empty, or wider than they are long")
    for factor in (fit.left, fit.right, *(prior.mean for prior in fit.priors or ())):
        _check("a factor", factor.ravel(), "f", -_LARGEST_FACTOR, _LARGEST_FACTOR)
    for _, covariance in fit.priors or ():
        _check("a prior", covariance.ravel(), "f", -(_LARGEST_FACTOR**2), _LARGEST_FACTOR**2)
        sizes = np.sqrt(np.diag(covariance).clip(0))
        if (np.abs(covariance) > 1.01 * np.outer(sizes, sizes)).any():
            raise ValueError("a prior is no covariance")
    for counts, most in zip(fit.counts or (), (fit.shape[1], _MOST_USERS), strict=False):
        _check("a count", counts, "i", 0, most)
    _check("noise", np.array([fit.noise]), "f", 0, _LARGEST_FACTOR**2)


def _check(name: str, values: Array, kind: str, low: float, high: float) -> None:
    if values.ndim != 1 or values.dtype not in (f"{kind}4", f"{kind}8"):
        raise ValueError(f"{name} has the wrong shape or type")
    if values.size and not (low <= values.min().item() and values.max().item() <= high):
        raise ValueError(f"{name} is out of range")
