"""Ratings and queries that are on a GPU already. Their ids are coded there, and the host reads the distinct ones."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.entries.gpu.triplets import GpuTriplets
from rankfold.errors import InputError
from rankfold.kernels.gpu.array import wrapped
from rankfold.kernels.gpu.runtime import arange, download, upload
from rankfold.ratings.log import Log, compressed
from rankfold.schema.ids import Ids, distinct
from rankfold.schema.log_frames import FrameLog
from rankfold.schema.log_values import RATINGS, ValueCounts, narrowed
from rankfold.schema.logs import LogPiece, LogSummary


def gpu_log(source: FrameLog, earlier: ValueCounts | None) -> Log:
    """As `Log.read`. The model keeps a copy of the ratings on the host, for its lists and its file."""
    if not source.is_plain:
        return Log.read(source, earlier)
    given = source.values()
    rated = np.flatnonzero(~np.isnan(given))
    given = narrowed(given[rated])
    summary = LogSummary(source.roles, source.describe(), ValueCounts.of(given)).checked(earlier)
    if summary.feedback != RATINGS:
        return Log.read(source, earlier)
    tame = LogPiece(rated, rated, given).as_told(summary)
    at, values = upload(tame.rows), upload(tame.values)
    (user_ids, rows), (item_ids, cols) = (gpu_distinct(source.column(side)[at], side) for side in ("user", "item"))
    (user_ids, user_codes), (item_ids, item_codes) = user_ids.ordered(), item_ids.ordered()
    shape = len(user_ids), len(item_ids)
    keys, order = (upload(user_codes, np.int64)[rows] * shape[1] + upload(item_codes)[cols]).sort(stable=True)
    is_last = keys.diff(append=keys[-1:] + 1) > 0
    keys, kept = keys[is_last], values[order[is_last]]
    triplets = GpuTriplets((keys // shape[1]).int(), (keys % shape[1]).int(), kept, shape)
    offsets = torch.searchsorted(keys, arange(shape[0] + 1) * shape[1])
    ratings = compressed(download(kept), download(triplets.cols), download(offsets), shape)
    return replace(Log.summarised(user_ids, item_ids, summary, ratings), resident=triplets)


def gpu_taken(codes: Array, positions: Tensor) -> Array:
    return wrapped(upload(codes)[positions])


def gpu_distinct(raw: Tensor, name: str) -> tuple[Ids, Tensor]:
    if raw.dtype == torch.bfloat16:
        raise InputError(f"The {name} ids are bfloat16, which may have lost their digits. Give them as integers.")
    labels, positions = raw.unique(return_inverse=True)
    try:
        ids, codes = distinct(download(labels), name)
    except InputError:
        distinct(download(raw), name)  # raises again, with the position that the user knows
        raise
    return ids, upload(codes)[positions]
