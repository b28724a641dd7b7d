"""A fit with ids on its rows and columns: predictions, intervals, top-N lists, similar items and new users."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from rankfold.base.archive import read_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.core.fit import Fit
from rankfold.data.devices import on_gpu
from rankfold.errors import InputError, check_amount, check_count
from rankfold.kernels.cpu.queries import queried_dots
from rankfold.kernels.threads import slices, using_threads
from rankfold.ratings import storage
from rankfold.ratings.file_names import MODEL
from rankfold.ratings.log import Log
from rankfold.schema.ids import UNKNOWN, Ids
from rankfold.schema.log_values import as_ratings
from rankfold.schema.roles import LogSettings

if TYPE_CHECKING:  # these bring Numba, which a model that only predicts may never need
    from rankfold.data.entries.sharded import ShardedMatrix
    from rankfold.ratings.ranking import Ranker

CAUTION = 1.0
_USERS, _ITEMS = 0, 1
_LISTED_PER_BLOCK = 1 << 18


class Recommendations(NamedTuple):
    """A row per listed item: user by user, in the order asked, best first. A list is short if unrated items run out."""

    user: Array
    rank: Array
    """From 1."""
    item: Array
    prediction: Array
    score: Array
    """What the list is sorted by: the unclipped prediction, less `caution` times the item's posterior deviation."""
    known_user: Array
    """False for a user that the model has not seen, who gets the list of an average user."""


class Shortlist(NamedTuple):
    """The list of a new user, best first; the fields are those of `Recommendations`."""

    item: Array
    prediction: Array
    score: Array
    unknown_items: list[Any]
    """The items that the user rated and the model has not seen. They had no effect."""


class Neighbours(NamedTuple):
    item: Array
    similarity: Array
    """From -1 to 1, most similar first."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RatingsModel:
    """Row i of `fit` is `users.labels[i]`, and column j is `items.labels[j]`."""

    fit: Fit
    users: Ids
    items: Ids
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """The ends of the rating scale, to which predictions and intervals are clipped."""
    history: Log | None = None
    """What was fitted. Without it, lists cannot leave out rated items, and there is no refit."""
    no_history: str = "This model was saved without its ratings"
    """Why, if there is none."""
    settings: LogSettings = field(default_factory=LogSettings)
    caution: float = CAUTION

    def __post_init__(self) -> None:
        if self.fit.shape != (len(self.users), len(self.items)) or np.iscomplexobj(self.fit.left):
            raise ValueError("the fit must be real, with a row for each user and a column for each item")

    @property
    def ratings(self) -> "scipy.sparse.csr_array | ShardedMatrix | None":
        return self.history and self.history.ratings

    def log(self) -> Log:
        """The ratings that were fitted."""
        if self.history is None:
            raise InputError(f"{self.no_history}. So none can be added: fit all of them afresh.")
        return self.history

    def check_any_known(self, users: Ids, items: Ids) -> None:
        """A newcomer or two is nothing odd, but several of each and nothing else are a mistake."""
        if (
            min(len(users), len(items)) > 1
            and (self.users.codes_of(users) == UNKNOWN).all()
            and (self.items.codes_of(items) == UNKNOWN).all()
        ):
            raise InputError(
                f"The model knows none of these users and none of these items. Its users look like "
                f"{self.users.examples()} and its items like {self.items.examples()}. Ids compare as text: "
                "check their spelling and the order of the columns."
            )

    def predict(self, rows: Array, cols: Array) -> Array:
        """An `UNKNOWN` user or item is taken to be an average one."""
        return self._ask(Fit.predict, rows, cols).clip(*self.bounds)

    def predict_few(self, pairs: list[Any]) -> Array | None:
        """As `predict` for a live query, pair by pair. None unless all are of plain ids that are known."""
        (low, high), left, right, answers = self.bounds, self.fit.left, self.fit.right, []
        for pair in pairs:
            if type(pair) not in (tuple, list) or len(pair) != 2:
                return None
            if UNKNOWN in (row := self.users.code(pair[0]), col := self.items.code(pair[1])):
                return None
            rating = left[row].dot(right[col])
            answers.append(low if rating < low else high if rating > high else rating)
        return np.array(answers, float)

    def interval(self, rows: Array, cols: Array, level: float) -> tuple[Array, Array]:
        ends = self._ask(lambda fit, i, j: np.array(fit.interval(i, j, level=level)), rows, cols)
        low, high = ends.clip(*self.bounds, out=ends)
        return low, high

    def recommend(
        self, users: Ids | None, n: int, *, caution: float = CAUTION, include_rated: bool = False
    ) -> Iterator[Recommendations]:
        """The lists of these users, or of all, a block of users at a time."""
        n = self._list_length(n, caution)
        if self.ratings is None and not include_rated:
            raise InputError(
                f"{self.no_history}. So lists cannot leave out what users have rated. Name the ratings with --exclude "
                "(exclude=), or allow rated items with --include-rated (include_rated=True)."
            )
        rows = np.arange(len(self.users), dtype=np.int32) if users is None else self.users.codes_of(users)
        labels = (self.users if users is None else users).labels
        rated = None if include_rated or self.ratings is None else self.ratings.tocsr()
        blocks = slices(len(rows), -(-_LISTED_PER_BLOCK // max(n, 10)))
        return (self._lists(labels[block], rows[block], n, caution, rated) for block in blocks)

    def recommend_one(self, user: Any, n: int, caution: float, include_rated: bool) -> Recommendations | None:
        """As `recommend`, for a live query. None unless `user` is one plain id that is known, with ratings at hand."""
        if (row := self.users.code(user)) == UNKNOWN or not isinstance(rated := self.ratings, scipy.sparse.csr_array):
            return None
        n, own = (
            self._list_length(n, caution),
            rated.indices[rated.indptr[row] : rated.indptr[row + (not include_rated)]],
        )
        chosen, predictions, scores = self._ranker(caution).best_for_one(self.fit.left[row], n, own)
        is_text = isinstance(user, str) or abs(int(user)) >= 2**63
        label = np.array([str(user)], object) if is_text else np.array([user], np.int64)
        return Recommendations(
            label.repeat(n := len(chosen)),
            np.arange(1, n + 1),
            self.items.labels[chosen],
            predictions.clip(*self.bounds),
            scores,
            np.ones(n, bool),
        )

    def recommend_new(self, ratings: Mapping[Any, float], n: int, *, caution: float = CAUTION) -> Shortlist:
        """The list of a user who is not in the fit, from their rating of each of some items."""
        n = self._list_length(n, caution)
        factor, cols, unknown = self._fold_in(ratings)
        chosen, predictions, scores = self._ranker(caution).best_for_one(factor, n, cols)
        return Shortlist(self.items.labels[chosen], predictions.clip(*self.bounds), scores, unknown)

    def predict_new(self, ratings: Mapping[Any, float], cols: Array) -> Array:
        """What a user who is not in the fit, with these ratings, would give these items."""
        return (_factor_rows(self.fit, _ITEMS, cols) @ self._fold_in(ratings)[0]).clip(*self.bounds)

    def similar_items(self, item: Any, n: int) -> Neighbours:
        """By how users' predicted ratings of two items go together, shrunk toward 0 where either is uncertain."""
        n = self._list_length(n)
        if (col := self.items.code(item)) == UNKNOWN == (col := self.items.find([item], "item")[0]):
            raise InputError(f"The model does not know the item {item!r}. Its items look like {self.items.examples()}.")
        near, similarity, _ = self._profile_ranker.best_for_one(self._profiles[col], n, np.array([col], np.int32))
        return Neighbours(self.items.labels[near], similarity)

    def save(self, path: PathLike) -> None:
        """Write the model, and beside it any history (docs/ratings.md lists their members)."""
        arrays = self.fit.to_arrays() | {"user_ids": self.users.to_array(), "item_ids": self.items.to_array()}
        arrays["bounds"] = np.array(self.bounds, float)
        arrays["settings"] = storage.settings_to_array(self.settings, self.caution)
        storage.write_model(path, arrays, self.history)

    @classmethod
    def load(cls, path: PathLike, *, ratings: bool = True) -> "RatingsModel":
        """Predictions do not need the `ratings`, which are the larger part."""
        with read_archive(path, MODEL, unwanted=() if ratings else storage.RATINGS_MEMBERS) as arrays:
            storage.check_fit(fit := Fit.from_arrays(arrays))
            users, items = Ids.from_array(arrays["user_ids"]), Ids.from_array(arrays["item_ids"])
            model = cls(fit=fit, users=users, items=items, bounds=storage.bounds_from_array(arrays["bounds"]))
            if "settings" in arrays:
                settings, caution = storage.settings_from_array(arrays["settings"])
                model = replace(model, settings=settings, caution=caution)
            found = storage.read_history(path, arrays, users, items) if ratings else model.no_history
            return replace(model, history=found) if isinstance(found, Log) else replace(model, no_history=found)

    def _ask(self, question: Callable[[Fit, Array, Array], Array], rows: Array, cols: Array) -> Array:
        """The answers for pairs, along the last axis. Only a pair with an `UNKNOWN` needs the copy of the factors."""
        if not (unseen := np.minimum(rows, cols) == UNKNOWN).any():
            return question(self.fit, rows, cols)
        answers, (n_users, n_items) = question(self.fit, rows.clip(0), cols.clip(0)), self.fit.shape
        answers[..., unseen] = question(self._open_fit, rows[unseen] % (n_users + 1), cols[unseen] % (n_items + 1))
        return answers

    @cached_property
    def _open_fit(self) -> Fit:
        """The fit with one more user and one more item, of whom nothing is known."""
        n_users, n_items = self.fit.shape
        return rearranged(self.fit, np.r_[:n_users, UNKNOWN], np.r_[:n_items, UNKNOWN])

    @cached_property
    def _deviation(self) -> Array:
        """The standard deviation of a typical user's rating of each item that comes from not knowing the item."""
        with using_threads():
            return np.sqrt(self.fit.posterior.cols.typical_variance())

    @cached_property
    def _profiles(self) -> Array:
        """Each item's departure from the average item, in units of how users vary, over its expected length."""
        loadings = self.fit.posterior.rows.loadings * self.fit.posterior.rows.unit
        profiles = loadings - loadings.mean(0)
        lengths = np.sqrt(np.einsum("jk,jk->j", profiles, profiles) + self._deviation**2)
        return profiles / np.where(lengths > 0, lengths, 1)[:, None]

    @cached_property
    def _profile_ranker(self) -> "Ranker":
        return _new_ranker(self._profiles, self._profiles, np.zeros(len(self.items)))

    @cached_property
    def _rankers(self) -> dict[float, "Ranker"]:
        return {}

    def _ranker(self, caution: float) -> "Ranker":
        if (ranker := self._rankers.get(caution)) is None:
            ranker = _new_ranker(self.fit.left, self.fit.right, -caution * self._deviation)
            self._rankers.clear()
            self._rankers[caution] = ranker
        return ranker

    def _list_length(self, n: int, caution: float = CAUTION) -> int:
        if not (type(n) is int and n > 0 and caution is CAUTION):  # the checks would be a third of a live query
            check_count("n", n or 0)
            check_amount("caution", caution, zero_allowed=True)
        return min(n, len(self.fit.right))

    def _lists(
        self, labels: Array, rows: Array, n: int, caution: float, rated: "scipy.sparse.csr_array | None"
    ) -> Recommendations:
        factors = _factor_rows(self.fit, _USERS, rows)
        if on_gpu():
            from rankfold.ratings.gpu_ranking import GpuRanker

            chosen = GpuRanker(self.fit.right, -caution * self._deviation).best(factors, n, rated, rows)
        else:
            chosen = self._ranker(caution).best(factors, n, rated, rows)
        owners = np.arange(len(rows)).repeat(n).reshape(chosen.shape)
        predictions = queried_dots(factors, self.fit.right, owners, np.maximum(chosen, 0))
        scores = np.where(chosen < 0, -np.inf, predictions - caution * self._deviation[chosen])
        order = np.argsort(-scores, axis=1, kind="stable")
        who, place = np.nonzero(np.arange(n) < (chosen >= 0).sum(1, keepdims=True))
        at = who * n + order[who, place]
        return Recommendations(
            labels[who],
            place + 1,
            self.items.labels[chosen.take(at)],
            predictions.take(at).clip(*self.bounds),
            scores.take(at),
            rows[who] != UNKNOWN,
        )

    def _fold_in(self, ratings: Mapping[Any, float]) -> tuple[Array, Array, list[Any]]:
        """A new user's factor, the codes of the items they rated, and those of their items that have none."""
        if not hasattr(ratings, "items"):
            raise InputError(f"ratings must map items to values, as in {{'Alien': 5}}; got a {type(ratings).__name__}.")
        ratings = dict(ratings.items())
        cols = self.items.find(ratings, "item")
        values, (low, high) = as_ratings(list(ratings.values())), self.bounds
        if low < high and (is_off := (values < low) | (values > high)).any():
            item, value = list(ratings.items())[is_off.argmax()]
            raise InputError(f"The rating of {str(item)!r} is {value}, off the model's scale of {low:g} to {high:g}.")
        unknown = [item for item, col in zip(ratings, cols.tolist(), strict=True) if col == UNKNOWN]
        if len(unknown) == len(ratings) > 0:
            raise InputError(f"The model knows none of these items. Its items look like {self.items.examples()}.")
        cols = cols[used := (cols != UNKNOWN) & ~np.isnan(values)]
        return self.fit.posterior.rows.fold_in(cols, values[used]), cols, unknown


def rearranged(fit: Fit, rows: Array, cols: Array) -> Fit:
    """These rows and columns of a fit. One that is `UNKNOWN` gets the prior's mean, and no entries."""
    counts = fit.counts or (fit.posterior.rows.counts, fit.posterior.cols.counts)

    def taken(pair: tuple[Array, Array], unseen: int) -> tuple[Array, Array]:
        return np.where(rows == UNKNOWN, unseen, pair[0][rows]), np.where(cols == UNKNOWN, unseen, pair[1][cols])

    left, right = _factor_rows(fit, _USERS, rows), _factor_rows(fit, _ITEMS, cols)
    totals, scales = fit.totals and taken(fit.totals, 0), fit.scales and taken(fit.scales, 1)
    return replace(fit, left=left, right=right, counts=taken(counts, 0), totals=totals, scales=scales)


def _new_ranker(users: Array, items: Array, bonus: Array) -> "Ranker":
    from rankfold.ratings.ranking import Ranker

    with using_threads():
        return Ranker(users, items, bonus)


def _factor_rows(fit: Fit, side: int, at: Array) -> Array:
    factor = (fit.left, fit.right)[side]
    chosen = factor[at]
    if (unseen := at == UNKNOWN).any():
        chosen[unseen] = fit.priors[side].mean if fit.priors else factor.mean(0)
    return chosen
