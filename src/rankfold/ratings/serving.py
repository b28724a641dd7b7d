"""What a service needs beyond lists: reasons, vectors for an index, and the removal of users and items."""

from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError, check_count
from rankfold.ratings.lists import Lister
from rankfold.ratings.model import RatingsModel
from rankfold.ratings.training import train
from rankfold.schema.ids import UNKNOWN, Ids


class Reasons(NamedTuple):
    """For each pair in turn, the user's own items that add most to its score, the greatest first."""

    user: Array
    item: Array
    because_of: Array
    contribution: Array


class Embeddings(NamedTuple):
    """`user_vectors @ item_vectors.T` is the low-rank score. Both are float32, with a row for each id."""

    users: Array
    user_vectors: Array
    items: Array
    item_vectors: Array


def reasons(lister: Lister, rows: Array, cols: Array, n: int) -> tuple[Array, Array]:
    """For each pair, `n` of the user's items and what they add. The items are `UNKNOWN` where no more add anything."""
    check_count("n", n or 0)
    if (ratings := lister.model.ratings) is None:
        raise InputError(f"{lister.model.no_history}. So it cannot tell which of a user's items gave a score.")
    own, n = ratings.tocsr(), min(n, ratings.shape[1])
    found, parts = np.full((len(rows), n), UNKNOWN), np.zeros((len(rows), n))
    known = np.flatnonzero((rows != UNKNOWN) & (cols != UNKNOWN))
    known = known[np.argsort(rows[known], kind="stable")]
    for at in np.split(known, np.flatnonzero(np.diff(rows[known])) + 1) if len(known) else []:
        span = slice(*own.indptr[rows[at[0]] : rows[at[0]] + 2])
        added = lister.contributions(own.indices[span], own.data[span], cols[at])
        order = np.argsort(-added, axis=1, kind="stable")[:, :n]
        parts[at, : order.shape[1]] = best = np.take_along_axis(added, order, 1)
        found[at, : order.shape[1]] = np.where(best > 0, own.indices[span][order], UNKNOWN)
    return found, parts


def embeddings(lister: Lister) -> Embeddings:
    model = lister.model
    fit = (lister.interactions or model).fit
    left, right = (np.array(factor, np.float32, order="C") for factor in (fit.left, fit.right))
    return Embeddings(model.users.labels, left, model.items.labels, right)


def without(model: RatingsModel, users: Any, items: Any, **settings: Any) -> RatingsModel:
    """Less these ids, their factors, their features and their part of the history. It is refitted to the rest."""
    rows, cols = _others(model.users, users, "user"), _others(model.items, items, "item")
    rest = model.rearranged(Ids(model.users.labels[rows]), Ids(model.items.labels[cols]))
    if model.history is None:
        return rest
    history = model.history.within(rest.users, rest.items)
    if not history.ratings.nnz:
        raise InputError("Nothing would be left of the log. Delete the model and its history instead.")
    return train(history, rest, **settings)


def _others(ids: Ids, removed: Any, side: str) -> Array:
    removed = list(removed)
    if UNKNOWN in (codes := ids.find(removed, side)):
        unknown = removed[codes.argmin()]
        raise InputError(
            f"The model has no {side} {unknown!r}, so nothing was removed. Its {side}s look like {ids.examples()}."
        )
    if not len(others := np.delete(np.arange(len(ids)), codes)):
        raise InputError(f"No {side} would be left. Delete the model and its history instead.")
    return others
