"""The fits of a log with ids on their rows and columns: predictions, intervals, new users, saving and loading."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from rankfold.base.archive import read_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.core.fit import Fit
from rankfold.errors import InputError
from rankfold.ratings import storage
from rankfold.ratings.file_names import MODEL
from rankfold.ratings.interactions import InteractionModel
from rankfold.ratings.log import Log
from rankfold.schema.ids import UNKNOWN, Ids
from rankfold.schema.log_values import AMOUNTS, CLICKS, RATINGS, as_ratings
from rankfold.schema.roles import LogSettings

if TYPE_CHECKING:  # this brings Numba, which a model that only predicts may never need
    from rankfold.data.entries.sharded import ShardedMatrix

CAUTION = 1.0
BY_CHANCE, BY_RATING = "chance", "rating"
USERS, ITEMS = 0, 1
_MEETING = "meeting_"  # starts the members of the interactions' fit, where the model has a fit of values too


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RatingsModel:
    """Row i of `fit` is `users.labels[i]`, and column j is `items.labels[j]`."""

    fit: Fit
    """Of the ratings or amounts. For clicks, that of `interactions`."""
    users: Ids
    items: Ids
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """The ends of the rating scale, to which predictions and intervals are clipped."""
    history: Log | None = None
    """What was fitted. Without it, lists cannot leave out rated items, and there is no refit."""
    no_history: str = "This model was saved without its ratings"
    """Why, if there is none."""
    interactions: InteractionModel | None = None
    """The implicit-feedback model."""
    feedback: str = RATINGS
    liked: float = 0.0
    """A higher rating is a liking."""
    settings: LogSettings = field(default_factory=lambda: LogSettings(usual_feedback=RATINGS))
    caution: float = CAUTION
    rank_by: str = BY_RATING
    chosen_on: int = 0
    """The length of the log that chose the widths, which refits then keep. 0 if they are still free."""

    def __post_init__(self) -> None:
        if self.fit.shape != (len(self.users), len(self.items)) or np.iscomplexobj(self.fit.left):
            raise ValueError("the fit must be real, with a row for each user and a column for each item")
        if self.interactions.fit.shape != self.fit.shape if self.interactions else self.rank_by != BY_RATING:
            raise ValueError("ranking by chance needs a model of interactions, of the same shape")

    @property
    def has_values(self) -> bool:
        return self.feedback != CLICKS

    @property
    def has_ratings(self) -> bool:
        return self.feedback == RATINGS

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
        """The value, or for clicks the low-rank score. An `UNKNOWN` user or item is taken to be an average one."""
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
        if not self.has_values:
            raise InputError("Intervals are for ratings and amounts, and this model was fitted on clicks.")
        ends = self._ask(lambda fit, i, j: np.array(fit.interval(i, j, level=level)), rows, cols)
        low, high = ends.clip(*self.bounds, out=ends)
        return low, high

    def newcomer(self, given: Any) -> tuple[Array, Array, list[Any]]:
        """Of a user who is not in the fit: the rising codes of their items, the values, and the items with no code."""
        if hasattr(given, "items"):
            items, values = list(dict(given.items())), as_ratings(list(dict(given.items()).values()))
        elif self.has_ratings or isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"ratings must map items to values, as in {{'Alien': 5}}; got a {type(given).__name__}.")
        else:
            values = np.ones(len(items := list(given)))
        cols, (low, high) = self.items.find(items, "item"), self.bounds
        if low < high and (is_off := (values < low) | (values > high)).any():
            item, value = str(items[is_off.argmax()]), values[is_off.argmax()]
            raise InputError(f"The rating of {item!r} is {value:g}, off the model's scale of {low:g} to {high:g}.")
        unknown = [item for item, col in zip(items, cols.tolist(), strict=True) if col == UNKNOWN]
        if len(unknown) == len(items) > 0:
            raise InputError(f"The model knows none of these items. Its items look like {self.items.examples()}.")
        used = np.flatnonzero((cols != UNKNOWN) & (values == values if self.has_ratings else values > 0))
        if self.has_ratings:
            return cols[used := used[cols[used].argsort()]], values[used], unknown
        cols, places = np.unique(cols[used], return_inverse=True)
        return cols, np.bincount(places, values[used] if self.feedback == AMOUNTS else None).astype(float), unknown

    def fold_in(self, cols: Array, values: Array) -> Array:
        """A new user's factor in `fit`."""
        side = self.interactions if self.interactions and not self.has_values else self.fit.posterior.rows
        return side.fold_in(cols, values)

    def predict_new(self, given: Any, cols: Array) -> Array:
        """What a user who is not in the fit would give these items."""
        return (factor_rows(self.fit, ITEMS, cols) @ self.fold_in(*self.newcomer(given)[:2])).clip(*self.bounds)

    def rearranged(self, users: Ids, items: Ids) -> "RatingsModel":
        """For these ids, some of which may be new, and with no history."""
        if users is self.users and items is self.items:
            return replace(self, history=None)
        rows, cols = self.users.codes_of(users), self.items.codes_of(items)
        interactions = self.interactions.rearranged(rows, cols) if self.interactions else None
        fit = interactions.fit if interactions and not self.has_values else rearranged(self.fit, rows, cols)
        return replace(self, fit=fit, interactions=interactions, users=users, items=items, history=None)

    def save(self, path: PathLike) -> None:
        """Write the model, and beside it any history (docs/serving.md lists their members)."""
        arrays = self.fit.to_arrays() | {"user_ids": self.users.to_array(), "item_ids": self.items.to_array()}
        arrays["bounds"] = np.array(self.bounds, float)
        told = {name: getattr(self, name) for name in ("feedback", "liked", "rank_by", "chosen_on")}
        arrays["settings"] = storage.settings_to_array(self.settings, caution=float(self.caution), **told)
        if self.interactions:
            arrays |= self.interactions.to_arrays()
            if self.has_values:
                arrays |= {_MEETING + name: array for name, array in self.interactions.fit.to_arrays().items()}
        storage.write_model(path, arrays, self.history)

    @classmethod
    def load(cls, path: PathLike, *, ratings: bool = True) -> "RatingsModel":
        """Predictions do not need the `ratings`, which are the larger part."""
        with read_archive(path, MODEL, unwanted=() if ratings else storage.RATINGS_MEMBERS) as arrays:
            storage.check_fit(meeting := (fit := Fit.from_arrays(arrays)))
            users, items = Ids.from_array(arrays["user_ids"]), Ids.from_array(arrays["item_ids"])
            told = storage.settings_from_array(arrays["settings"]) if "settings" in arrays else {}
            if own := {name.removeprefix(_MEETING): arrays[name] for name in arrays if name.startswith(_MEETING)}:
                storage.check_fit(meeting := Fit.from_arrays(own))
            if own or told.get("feedback") == CLICKS:
                told["interactions"] = InteractionModel.from_arrays(arrays, meeting)
            model = cls(fit=fit, users=users, items=items, bounds=storage.bounds_from_array(arrays["bounds"]), **told)
            found = storage.read_history(path, arrays, users, items) if ratings else model.no_history
            if isinstance(found, str):
                return replace(model, no_history=found)
            liked = model.liked if told else found.value_counts().liked()
            return replace(model, history=replace(found, feedback=model.feedback), liked=liked)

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


def rearranged(fit: Fit, rows: Array, cols: Array) -> Fit:
    """These rows and columns of a fit. One that is `UNKNOWN` gets the prior's mean, and no entries."""
    counts = fit.counts or (fit.posterior.rows.counts, fit.posterior.cols.counts)

    def taken(pair: tuple[Array, Array], unseen: int) -> tuple[Array, Array]:
        return np.where(rows == UNKNOWN, unseen, pair[0][rows]), np.where(cols == UNKNOWN, unseen, pair[1][cols])

    left, right = factor_rows(fit, USERS, rows), factor_rows(fit, ITEMS, cols)
    totals, scales = fit.totals and taken(fit.totals, 0), fit.scales and taken(fit.scales, 1)
    return replace(fit, left=left, right=right, counts=taken(counts, 0), totals=totals, scales=scales)


def factor_rows(fit: Fit, side: int, at: Array) -> Array:
    factor = (fit.left, fit.right)[side]
    chosen = factor[at]
    if (unseen := at == UNKNOWN).any():
        chosen[unseen] = fit.priors[side].mean if fit.priors else factor.mean(0)
    return chosen
