"""Pairs from a file or a frame, to be left out of lists."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.errors import InputError
from rankfold.ratings.log import latest
from rankfold.ratings.model import RatingsModel
from rankfold.schema.ids import UNKNOWN, Ids
from rankfold.schema.logs import LogSource
from rankfold.schema.roles import names_a_role


def excluded_pairs(model: RatingsModel, source: LogSource, asked: Ids | None) -> scipy.sparse.csr_array:
    """Those of the `asked` users, as ones. For a model with no history they stand in for it."""
    roles = source.roles
    is_told = roles.settings.user is not None or roles.settings.item is not None
    by_order = not (is_told or any(names_a_role(roles.name(role)) for role in roles.columns))
    listed = np.isin(np.arange(len(model.users)), model.users.codes_of(asked or model.users))
    pairs = []
    n_known = n_swapped = 0
    for batch in source.raw_batches():
        codes = _known(model, batch["user"], batch["item"])
        n_known += codes.shape[1]
        n_swapped += _known(model, batch["item"], batch["user"]).shape[1] if by_order else 0
        pairs.append(codes[:, listed[codes[0]]])
    what = f"{roles.source} ({source.describe()})"
    way_out = "Name its columns with --user-column and --item-column." if roles.is_file else "Give rows of user, item."
    if n_swapped > n_known:
        raise InputError(f"{what} seems to have the items before the users. {way_out}")
    if not n_known:
        raise InputError(f"The model knows no pair in {what}. {way_out}")
    rows, cols = np.ascontiguousarray(np.hstack(pairs))
    rated = latest(rows, cols, np.ones(len(rows), np.float32), model.fit.shape)
    counts = model.fit.counts[0] if model.fit.counts and model.ratings is None else 0
    if n_short := int((np.diff(rated.indptr) < counts)[listed].sum()):
        warnings.warn(
            f"{what} lacks some of what {counted(n_short, 'user')} rated, and the model has no ratings of its own. "
            "So their lists may hold rated items.",
            stacklevel=3,
        )
    return rated


def _known(model: RatingsModel, users: Any, items: Any) -> Array:
    codes = np.array([model.users.find(users, "user"), model.items.find(items, "item")])
    return codes[:, (codes != UNKNOWN).all(0)]
