"""Ratings and queries that are on a GPU already. They are coded there, and the host reads only their distinct ids."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.entries.gpu.triplets import GpuTriplets, as_gpu_triplets, as_real, is_sparse
from rankfold.errors import InputError
from rankfold.kernels.gpu.array import wrapped
from rankfold.kernels.gpu.runtime import arange, as_tensor, download, is_tensor_like, upload
from rankfold.ratings.ids import Ids, distinct
from rankfold.ratings.log import LARGEST_RATING, Log, as_ratings, compressed


def as_table(X: Any) -> Tensor | list[Tensor]:
    """A dense table, or the three columns of a sparse matrix."""
    return list(as_gpu_triplets(X)[:3]) if is_sparse(X) else as_tensor(X)


def gpu_log(users: Tensor, items: Tensor, given: Any) -> Log:
    """As `Log.of_raw`. The model keeps a copy of the ratings on the host, for its lists and its file."""
    values = as_real(as_tensor(given if is_tensor_like(given) else as_ratings(given)), "y")
    if values.shape != users.shape or values.isnan().all() or (values.double().abs() > LARGEST_RATING).any():
        Log.of_raw(*map(download, (users, items, values)))  # raises, and says what and where
    (user_ids, rows), (item_ids, cols) = _distinct(users, "user"), _distinct(items, "item")
    if not (rated := values == values).all():
        return gpu_log(users[rated], items[rated], values[rated])
    (user_ids, user_codes), (item_ids, item_codes) = user_ids.ordered(), item_ids.ordered()
    shape = len(user_ids), len(item_ids)
    keys, order = (upload(user_codes, np.int64)[rows] * shape[1] + upload(item_codes)[cols]).sort(stable=True)
    is_last = keys.diff(append=keys[-1:] + 1) > 0
    keys, kept = keys[is_last], values[order[is_last]]
    triplets = GpuTriplets((keys // shape[1]).int(), (keys % shape[1]).int(), kept, shape)
    offsets = torch.searchsorted(keys, arange(shape[0] + 1) * shape[1])
    ratings = compressed(download(kept), download(triplets.cols), download(offsets), shape)
    return Log(user_ids, item_ids, ratings, len(values) - len(kept), triplets)


def gpu_codes(ids: Ids, raw: Tensor, name: str) -> Array:
    """As `ids.find`, in an array on the GPU."""
    asked, positions = _distinct(raw, name)
    return wrapped(upload(ids.codes_of(asked))[positions])


def _distinct(raw: Tensor, name: str) -> tuple[Ids, Tensor]:
    if raw.dtype == torch.bfloat16:
        raise InputError(f"The {name} ids are bfloat16, which may have lost their digits. Give them as integers.")
    labels, positions = raw.unique(return_inverse=True)
    try:
        ids, codes = distinct(download(labels), name)
    except InputError:
        distinct(download(raw), name)  # raises again, with the position that the user knows
        raise
    return ids, upload(codes)[positions]
