"""Reading what `Recommender` is given where it lies: in memory, on a cluster or on a GPU."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rankfold.base.arrays import is_gpu_array
from rankfold.base.phrases import listed
from rankfold.errors import InputError
from rankfold.ratings.log import Log
from rankfold.ratings.model import RatingsModel
from rankfold.schema.log_frames import FrameLog, frame_features
from rankfold.schema.log_values import CLICKS, RATINGS
from rankfold.schema.roles import LogSettings


def read_given(
    resources: ExitStack,
    settings: LogSettings,
    start: RatingsModel | None,
    X: Any,
    y: Any,
    weights: Any,
    features: dict[str, Any],
    sampled: bool = False,
) -> Log:
    """The whole log, with that of `start`. A cluster is kept awake until `resources` is closed."""
    tables = {side: frame_features(table, side) for side, table in features.items() if table is not None}
    if X is None and start:
        return replace(start.log(), repeats=0).described_by(tables)
    earlier, source = start.log().value_counts() if start else None, partial(FrameLog, settings=settings)
    if hasattr(X, "npartitions"):
        from rankfold.ratings.scale import cluster, connection

        if tables:
            raise InputError("Features need the log in memory. Pass X.compute(), or leave them out.")
        client = resources.enter_context(connection.kept_awake(connection.current_client()))
        log = cluster.read_partitions(client, source, earlier, X, y, weights, sampled=sampled)
    elif is_gpu_array(X):
        from rankfold.ratings.gpu_log import gpu_log

        log = gpu_log(source(X, y, weights), earlier)
    else:
        log = Log.read(source(X, y, weights), earlier)
    log = start.log().followed_by(log) if start else log
    for message in _remarks(log):
        warnings.warn(message, stacklevel=4)
    return log.described_by(tables)


def _remarks(log: Log) -> list[str]:
    summary = log.summary
    assert summary
    is_guess = summary.is_guess and (log.feedback == CLICKS or summary.roles.named_feedback == RATINGS)
    n_replaced = log.repeats * (log.feedback == RATINGS)
    which = f"latest by {summary.time_name}" if summary.time_name else "last"
    found = {
        f"The values are taken for {log.feedback}, and not for ratings. Settle it with feedback=.": is_guess,
        f"{n_replaced:,} ratings repeat a (user, item) pair; the {which} of each counts.": n_replaced,
        summary.wild_note(): summary.wild.total,
        f"These columns of X are not used: {listed(summary.unused)}.": summary.unused,
    }
    return [message for message, applies in found.items() if applies]
