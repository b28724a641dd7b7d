"""How good a model's lists and predictions are on pairs that it has not seen, beside the simple rules."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.core.holdout import HELPS, LEVELS, wins
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.kernels.threads import slices
from rankfold.ratings.lists import Lister
from rankfold.ratings.log import HiddenPairs
from rankfold.ratings.model import RatingsModel
from rankfold.ratings.neighbours import rows_at
from rankfold.ratings.ranking import device_ranker
from rankfold.schema.ids import UNKNOWN

_LISTED_PER_BLOCK = 1 << 16


class ListQuality(NamedTuple):
    ndcg: float
    recall: float
    """The share of a user's wanted items that are listed. This and `ndcg` are means over the users."""
    coverage: float
    """The share of the catalogue that is in someone's list."""


class ListTrial(NamedTuple):
    """Lists of `n` items for the users who have a wanted item held out: one that they met, or for ratings liked."""

    n: int
    n_users: int
    model: ListQuality
    popular: ListQuality
    """Of the items that most users have met."""
    helps: bool
    """Whether the model clearly beats these."""


@dataclass(frozen=True, kw_only=True)
class RatingTrial:
    """Held-out ratings, in order of user, and what was predicted for them."""

    rows: Array
    cols: Array
    truth: Array
    predictions: dict[str, Array]
    """By "model", "mean" (of all ratings) and "item mean"."""
    band: Array
    """The low and high ends of their 90% intervals."""
    coverage: dict[float, float]
    """For each of `LEVELS`, the share that lay inside their intervals."""

    def errors(self, chosen: Array | slice = slice(None)) -> dict[str, float]:
        """The root-mean-square error of each of `predictions`."""
        misses = {name: (values - self.truth)[chosen] for name, values in self.predictions.items()}
        return {name: float(np.sqrt(np.mean(miss**2))) for name, miss in misses.items()}

    @property
    def helps(self) -> bool:
        """Whether the model clearly beats both simple rules."""
        errors = self.errors()
        return errors.pop("model") < HELPS * min(errors.values())


class TrialFit(NamedTuple):
    n_held_out: int
    lists: ListTrial | None
    ratings: RatingTrial | None
    history: Array
    """Of the fit that was judged."""


def judge(model: RatingsModel, held_out: HiddenPairs, n: int = 10, most_users: int | None = None) -> TrialFit:
    """`held_out` is not in the model's history, and may have `UNKNOWN` users and items."""
    # The copy of the fit takes with it the large arrays that intervals leave behind.
    model = replace(model, fit=replace(model.fit))
    ratings = _judge_ratings(model, held_out) if model.has_values else None
    return TrialFit(len(held_out.rows), judge_lists(Lister(model), held_out, n, most_users), ratings, model.fit.history)


def judge_lists(lister: Lister, held_out: HiddenPairs, n: int, most_users: int | None = None) -> ListTrial | None:
    """None if no user with a history has a wanted item."""
    model = lister.model
    ratings, n_items = model.log().ratings, len(model.items)
    is_wanted = (held_out.rows != UNKNOWN) & (np.diff(ratings.indptr)[held_out.rows] > 0)
    if model.has_ratings:
        is_wanted &= held_out.values > model.liked
    users, wanted = np.unique(held_out.rows[is_wanted], return_counts=True)
    if not len(users):
        return None
    users, wanted = (part[:: -(-len(users) // (most_users or len(users)))] for part in (users, wanted))
    cells = (held_out.rows.astype(np.int64) * n_items + held_out.cols)[is_wanted & (held_out.cols != UNKNOWN)]
    popularity, n = model.fit.counts[1] if model.fit.counts else np.zeros(n_items), min(n, n_items)
    by_popularity = device_ranker(np.zeros((1, 1)), np.zeros((n_items, 1)), popularity.astype(float))
    lists: tuple[list[Array], list[Array]] = [], []
    for block in slices(len(users), -(-_LISTED_PER_BLOCK // n)):
        own, rows = rows_at(ratings, users[block]), np.arange(len(users[block]), dtype=np.int32)
        lists[0].append(lister.best(lister.askers(users[block], own, own)._replace(rows=rows), n)[0])
        found = by_popularity.best(np.zeros((len(rows), 1)), n, own, rows)
        order = np.argsort(np.where(found < 0, 1, -popularity[found]), axis=1, kind="stable")
        lists[1].append(np.take_along_axis(found, order, 1))
    gains, qualities = list[Array](), list[ListQuality]()
    discounts = 1 / np.log2(np.arange(2, n + 2))
    for listed in map(np.concatenate, lists):
        hits = (listed >= 0) & np.isin(users[:, None].astype(np.int64) * n_items + listed, cells)
        gains.append(hits @ discounts / discounts.cumsum()[wanted.clip(max=n) - 1])
        coverage = len(np.unique(listed[listed >= 0])) / n_items
        qualities.append(ListQuality(float(gains[-1].mean()), float(np.mean(hits.sum(1) / wanted)), coverage))
    return ListTrial(n, len(users), qualities[0], qualities[1], wins(-gains[0], -gains[1]))


def _judge_ratings(model: RatingsModel, held_out: HiddenPairs) -> RatingTrial:
    (rows, cols, truth), (mean, item_means) = held_out, _means(model.log().ratings)

    def covered(level: float) -> float:
        low, high = model.interval(rows, cols, level)
        return float(np.mean((low <= truth) & (truth <= high)))

    return RatingTrial(
        rows=rows,
        cols=cols,
        truth=truth,
        predictions={
            "model": model.predict(rows, cols),
            "mean": np.broadcast_to(mean, len(rows)),
            "item mean": np.where(cols == UNKNOWN, mean, item_means[cols]),
        },
        band=np.array(model.interval(rows, cols, 0.9)),
        coverage={level: covered(level) for level in LEVELS},
    )


def _means(ratings: scipy.sparse.csr_array | ShardedMatrix) -> tuple[float, Array]:
    """Of all the ratings, and of each item's; an item with none gets the first."""
    if isinstance(ratings, ShardedMatrix):
        sums, counts = ratings.survey.col_sums, ratings.survey.counts[1]
    else:
        sums, counts = np.zeros((2, n_items := ratings.shape[1]))
        for part in slices(ratings.nnz, max(1 << 18, n_items)):
            sums += np.bincount(ratings.indices[part], ratings.data[part], n_items)
            counts += np.bincount(ratings.indices[part], minlength=n_items)
    mean = sums.sum() / counts.sum()
    return mean, np.where(counts > 0, sums / counts.clip(1), mean)
