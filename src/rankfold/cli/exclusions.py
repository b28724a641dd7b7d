"""`rankfold recommend --exclude`: a file's pairs, counted as rated."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.errors import InputError
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader
from rankfold.ratings.ids import UNKNOWN
from rankfold.ratings.log import latest
from rankfold.ratings.model import RatingsModel
from rankfold.schema.roles import names_a_role

_WAY_OUT = "Name its columns with --user-column and --item-column."


def excluding(
    model: RatingsModel, path: Path, options: ReadOptions, user: str | None, item: str | None, asked: list[str] | None
) -> tuple[RatingsModel, list[str]]:
    """The model with the file's pairs counted as rated, and any warning. Only the pairs of `asked` users are held."""
    try:
        reader = RatingsReader(path, options, user=user, item=item, pairs=True)
    except InputError as error:  # in this command, --user names a person
        raise InputError(re.sub(r"--(user|item)\b", r"--\1-column", str(error))) from None
    by_order = not (user or item or any(names_a_role(reader.names[at]) for at in reader.columns.values()))
    listed = np.ones(len(model.users), bool)
    if asked:
        listed = np.isin(np.arange(len(listed)), model.users.find(asked, "user"))
    pairs = [] if model.ratings is None else [np.array(model.ratings.tocsr().tocoo().coords, np.int32)]
    n_known = n_swapped = 0
    for batch in reader.raw_batches():
        codes = _known(model, batch["user"], batch["item"])
        n_known += codes.shape[1]
        n_swapped += _known(model, batch["item"], batch["user"]).shape[1] if by_order else 0
        pairs.append(codes[:, listed[codes[0]]])
    if n_swapped > n_known:
        raise InputError(f"{path} seems to have the items before the users ({reader.describe()}). {_WAY_OUT}")
    if not n_known:
        raise InputError(f"The model knows no pair in {path} ({reader.describe()}). {_WAY_OUT}")
    rows, cols = np.ascontiguousarray(np.hstack(pairs))
    rated = latest(rows, cols, np.ones(len(rows), np.float32), model.fit.shape)
    n_short = int((np.diff(rated.indptr) < model.fit.counts[0])[listed].sum()) if model.fit.counts else 0
    warning = (
        f"Warning: {path} lacks some of what {counted(n_short, 'user')} rated ({reader.describe()}), "
        "and the model has no ratings of its own. So their lists may hold rated items."
    )
    return replace(model, ratings=rated), [warning] * bool(n_short)


def _known(model: RatingsModel, users: pl.Series, items: pl.Series) -> Array:
    codes = np.array([model.users.find(users, "user"), model.items.find(items, "item")])
    return codes[:, (codes != UNKNOWN).all(0)]
