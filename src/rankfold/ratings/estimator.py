"""`Recommender`: scikit-learn's interface, and data frames, around `rankfold.ratings`."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankfold.base.arrays import Array, check_memory, is_gpu_array, on_host
from rankfold.base.atomic import PathLike
from rankfold.core.loop import Callback
from rankfold.data.devices import answer_for, fetched, using_device
from rankfold.data.entries.sharded import is_remote
from rankfold.errors import InputError, check_count
from rankfold.kernels.threads import using_threads
from rankfold.ratings import serving
from rankfold.ratings.evaluation import judge_lists
from rankfold.ratings.exclusions import excluded_pairs
from rankfold.ratings.given import read_given
from rankfold.ratings.lists import Lister, Neighbours, Recommendations, Shortlist
from rankfold.ratings.log import Log
from rankfold.ratings.model import BY_CHANCE, CAUTION, RatingsModel
from rankfold.ratings.splits import Evaluation, check_split, evaluate_log
from rankfold.ratings.training import train
from rankfold.schema.ids import UNKNOWN, Ids, distinct
from rankfold.schema.log_frames import FrameLog
from rankfold.schema.roles import Column, LogSettings, as_told

_BYTES_PER_LISTED = 82  # six columns, held twice while their blocks are joined
_READING = "user", "item", "value", "time", "weight", "feedback", "day_first"
_SOLVING = (
    "rank_by",
    "rank",
    "max_rank",
    "max_iter",
    "tol",
    "callback",
    "random_state",
    "n_threads",
    "device",
    "checkpoint",
)
_LIVE_PAIRS = 64  # up to so many, a loop is quicker than setting up arrays


class Recommender(RegressorMixin, BaseEstimator):
    """Recommend items from clicks, amounts or ratings, and predict ratings, with raw ids in and out.

    `X` has rows of user, item and any value, which may also come apart as `y`. It may be a pandas or polars frame,
    whose columns are found by their usual names or else by order, an array, a list of rows, or a sparse matrix, whose
    positions serve as ids. Ids compare as text. Of two ratings of one pair the latest counts; amounts add up.
    A Dask DataFrame is fitted on the current client's cluster (docs/scale.md), and a CUDA tensor or CuPy array on its
    GPU (docs/gpu.md).

    Parameters
    ----------
    feedback : "clicks", "amounts" or "ratings"
        What the values are. By default they show it.
    rank_by : "chance" or "rating"
        Lists go by the chance that the user meets the item and likes it, or by the predicted rating alone.
    user, item, value, time, weight : str or int
        The column of each, by name or by position from 0. By default all but the last are found.
    day_first : bool
        How to read a date such as 01/02/2024, if the others do not show it.
    missing, keep : number, str or list
        What marks a row as not rated, and numbers that look like such a code but are ratings.
    caution : float
        How many posterior standard deviations of an item to take off its predicted rating in lists.
    rank, max_rank, max_iter, tol, callback, random_state, n_threads, device, checkpoint
        As in `rankfold.complete`.

    Attributes
    ----------
    users_, items_ : array
        The ids, as integers if they were given so and otherwise as text, in the order of the fit's rows and columns.
    feedback_ : str
    fit_ : Fit
        Of the ratings or amounts, or else of the clicks.
    n_repeats_ : int
        The rows that repeated a pair, in the last call to `fit` or `partial_fit`.
    """

    def __init__(
        self,
        *,
        feedback: str | None = None,
        rank_by: str = BY_CHANCE,
        user: Column = None,
        item: Column = None,
        value: Column = None,
        time: Column = None,
        weight: Column = None,
        day_first: bool | None = None,
        missing: Any = None,
        keep: Any = None,
        caution: float = CAUTION,
        rank: int | None = None,
        max_rank: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        callback: Callback | None = None,
        random_state: int | np.random.Generator | None = 0,
        n_threads: int | None = None,
        device: Any = None,
        checkpoint: PathLike | None = None,
    ) -> None:
        self.feedback = feedback
        self.rank_by = rank_by
        self.user = user
        self.item = item
        self.value = value
        self.time = time
        self.weight = weight
        self.day_first = day_first
        self.missing = missing
        self.keep = keep
        self.caution = caution
        self.rank = rank
        self.max_rank = max_rank
        self.max_iter = max_iter
        self.tol = tol
        self.callback = callback
        self.random_state = random_state
        self.n_threads = n_threads
        self.device = device
        self.checkpoint = checkpoint

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, item_features: Any = None, user_features: Any = None
    ) -> Self:
        """Features are frames with the id in the first column, and numbers, categories and gaps in the others."""
        return self._train(None, X, y, sample_weight, user=user_features, item=item_features)

    def partial_fit(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        item_features: Any = None,
        user_features: Any = None,
    ) -> Self:
        """Add rows or features, of known or new ids, and refit from the present factors, in their basis."""
        return self._train(getattr(self, "model_", None), X, y, sample_weight, user=user_features, item=item_features)

    def fit_to_folder(self, X: Any, folder: PathLike, *, n: int = 10) -> None:
        """Fit a Dask DataFrame, and have the workers write each user's vector and best `n` items as Parquet.

        This process's memory does not grow with the users, and this estimator is left as it was (docs/scale.md).
        """
        if not hasattr(X, "npartitions"):
            raise InputError("fit_to_folder takes a Dask DataFrame. For a log in memory, use fit and recommend.")
        if self.checkpoint is not None:
            raise InputError("A checkpoint needs every user here, and fit_to_folder leaves them on the workers.")
        from rankfold.ratings.scale.folder import check_folder, new_folder, write_folder

        check_count("n", n or 0)
        check_folder(folder)
        with using_device(self.device), ExitStack() as resources:
            log = read_given(resources, self._settings(None), None, X, None, None, {}, sampled=True)
            scratch = resources.enter_context(new_folder(folder, log))
            write_folder(scratch, replace(train(log, **self._solving), caution=self.caution), n)

    def remove(self, *, users: Any = (), items: Any = ()) -> Self:
        """Take users or items out of the model and its history. With a history, the others are refitted without."""
        self._check_fitted()
        return self._adopt(serving.without(self.model_, _as_list(users), _as_list(items), **self._solving))

    def predict(self, X: Any, *, return_known: bool = False) -> Any:
        """The rating or amount of each (user, item) row; for clicks, its low-rank score.

        An unseen user or item is taken to be an average one.
        That draws a warning, unless `return_known` asks for a second array that says whether each row's user (column 0)
        and item (column 1) were seen.
        """
        self._check_fitted()
        is_live = type(X) is list and 0 < len(X) <= _LIVE_PAIRS and not return_known and self.device is None
        if is_live and not self._is_by_position and (predictions := self.model_.predict_few(X)) is not None:
            return predictions
        with using_threads(self.n_threads), using_device(self.device, X):
            rows, cols = self._locate(X, warn=not return_known)
            predictions = answer_for(X, self.model_.predict(rows, cols))
            if not return_known:
                return predictions
            return predictions, answer_for(X, np.column_stack([rows, cols]) != UNKNOWN)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The coefficient of determination of the predicted values `y`; without them, the lists' NDCG@10."""
        self._check_fitted()
        if y is None or not self.model_.has_values:
            test = Log.read(FrameLog(X, y, settings=self._settings(self.model_)))
            with using_threads(self.n_threads), using_device(self.device):
                trial = judge_lists(self._lister, self.model_.log().unseen_in(test), 10)
            return trial.model.ndcg if trial else np.nan
        return float(r2_score(fetched(y), on_host(self.predict(X)), sample_weight=fetched(sample_weight)))

    def interval(self, X: Any, *, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) for the rating of each (user, item) row; wider where less is known."""
        with using_threads(self.n_threads), using_device(self.device, X):
            rows, cols = self._locate(X, warn=True)
            low, high = self.model_.interval(on_host(rows), on_host(cols), level)
            return answer_for(X, low), answer_for(X, high)

    def recommend(
        self,
        users: Any = None,
        *,
        n: int = 10,
        include_rated: bool = False,
        exclude: Any = None,
        candidates: Any = None,
        blocked: Any = None,
    ) -> Recommendations:
        """The best `n` new items for one user, a list of users, or everyone, as the columns of a table.

        Only `candidates` are listed if they are given, and no `blocked` item. `exclude` has rows of user and item to
        leave out, such as the log of a model that was saved without it.
        """
        lister = self._lister
        is_live = self.device is None and exclude is None and candidates is None and blocked is None
        if is_live and (own := lister.recommend_one(users, n, include_rated)):
            return own
        asked, model = None, self.model_
        if users is not None:
            ids, positions = distinct(_as_list(users), "user")
            asked = Ids(ids.labels[positions])
            if len(ids) and (model.users.codes_of(ids) == UNKNOWN).all():
                message = (
                    f"No user asked for is known, so each is taken to be average. Known: {model.users.examples()}."
                )
                warnings.warn(message, stacklevel=2)
        excluded = None if exclude is None else excluded_pairs(model, self._pairs(exclude), asked)
        allowed = lister.allowed(_as_list(candidates), _as_list(blocked))
        with using_threads(self.n_threads), using_device(self.device):
            blocks = lister.recommend(asked, n, include_rated=include_rated, excluded=excluded, allowed=allowed)
            size = len(self.users_ if asked is None else asked) * min(n, len(self.items_))
            check_memory(_BYTES_PER_LISTED * size, f"{size:,} recommendations", "Ask for fewer users at a time.")
            return Recommendations(*map(np.concatenate, zip(*blocks, strict=True)))

    def recommend_new(self, ratings: Any, *, n: int = 10, candidates: Any = None, blocked: Any = None) -> Shortlist:
        """The best `n` other items for someone with these `{item: value}`, or this list of clicked items."""
        lister = self._lister
        return lister.recommend_new(ratings, n, lister.allowed(_as_list(candidates), _as_list(blocked)))

    def explain(self, X: Any, *, n: int = 3) -> serving.Reasons:
        """For (user, item) rows, or what `recommend` gave: the user's `n` own items that add most to each score."""
        model = self._lister.model
        if isinstance(X, Recommendations):
            rows, cols = model.users.find(X.user, "user"), model.items.find(X.item, "item")
        else:
            rows, cols = self._locate(fetched(X), warn=True)
        with using_threads(self.n_threads):
            found, parts = serving.reasons(self._lister, rows, cols, n)
        at = np.nonzero(found != UNKNOWN)
        return serving.Reasons(self.users_[rows[at[0]]], self.items_[cols[at[0]]], self.items_[found[at]], parts[at])

    def embeddings(self) -> serving.Embeddings:
        """Vectors for an index, whose inner products are the low-rank part of what lists go by."""
        return serving.embeddings(self._lister)

    def predict_new(self, ratings: Any, items: Any) -> Array:
        """What someone who gave these `{item: rating}` would give each of `items`. The model does not change."""
        self._check_fitted()
        cols = self.model_.items.find(fetched(items), "item")
        _warn_of_unseen(cols == UNKNOWN, "items are unseen", stacklevel=3)
        return self.model_.predict_new(ratings, cols)

    def similar_items(self, item: Any, *, n: int = 10) -> Neighbours:
        """The `n` items whose predicted ratings go most closely with this one's, or else that the same users meet."""
        return self._lister.similar_items(item, n)

    def save(self, path: PathLike, *, ratings: bool | None = None) -> None:
        """Write the model, and its `ratings` in a history file beside it. By default only a cluster's are not saved."""
        lister = self._lister
        ratings = not is_remote(self.model_.ratings) if ratings is None else ratings
        history = self.model_.history if ratings else None
        replace(self.model_, history=history, caution=lister.caution, rank_by=lister.rank_by).save(path)

    @classmethod
    def load(cls, path: PathLike, **settings: Any) -> Self:
        """Read a file written by `save` or `rankfold fit`. `settings` are the constructor's."""
        model = RatingsModel.load(path)
        settings.setdefault("caution", model.caution)
        settings.setdefault("rank_by", model.rank_by)
        return cls(**settings)._adopt(model)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.sparse = True
        tags.target_tags.required = False
        return tags

    def _train(self, start: RatingsModel | None, X: Any, y: Any, weights: Any, **features: Any) -> Self:
        with using_device(self.device, X), ExitStack() as resources:
            log = read_given(resources, self._settings(start), start, X, y, weights, features)
            self._adopt(train(log, start, **self._solving))
        self.n_repeats_ = log.repeats
        return self

    @property
    def _solving(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SOLVING}

    @property
    def _lister(self) -> Lister:
        """It is kept from one query to the next, with its tables, until a setting changes."""
        self._check_fitted()
        lister = self.__dict__.get("_last_lister")
        if not (
            lister and lister.model is self.model_ and (lister.caution, lister.rank_by) == (self.caution, self.rank_by)
        ):
            lister = self._last_lister = Lister(self.model_, self.caution, self.rank_by)
        return lister

    def _settings(self, model: RatingsModel | None) -> LogSettings:
        columns = {name: getattr(self, name) for name in _READING}
        told = LogSettings(**columns, missing=as_told(self.missing), keep=as_told(self.keep))
        return told.after(model.settings) if model else told

    @property
    def _is_by_position(self) -> bool:
        return not (isinstance(self.user, str | None) and isinstance(self.item, str | None))

    def _pairs(self, X: Any) -> FrameLog:
        """The fit's names hold where `X` has them, and otherwise its columns are found afresh."""
        settings = self._settings(self.model_) if self._is_by_position else self.model_.settings
        return FrameLog(X.compute() if hasattr(X, "npartitions") else X, settings=settings, pairs=True)

    def _check_fitted(self) -> None:
        if not hasattr(self, "model_"):  # scikit-learn's own test takes as long as a small query
            check_is_fitted(self)

    def _adopt(self, model: RatingsModel) -> Self:
        self.model_, self.fit_, self.users_, self.items_ = model, model.fit, model.users.labels, model.items.labels
        self.feedback_ = model.feedback
        self.__dict__.pop("_last_lister", None)
        return self

    def _locate(self, X: Any, warn: bool) -> tuple[Array, Array]:
        self._check_fitted()
        pairs, model = self._pairs(X), self.model_
        coding: Callable[..., Any] = distinct
        taken: Callable[..., Array] = np.take
        if is_gpu_array(X):
            from rankfold.ratings.gpu_log import gpu_distinct, gpu_taken

            coding, taken = gpu_distinct, gpu_taken
        (users, who), (items, what) = (coding(pairs.column(side), side) for side in ("user", "item"))
        rows, cols = taken(model.users.codes_of(users), who), taken(model.items.codes_of(items), what)
        if warn:
            model.check_any_known(users, items)
            _warn_of_unseen((rows == UNKNOWN) | (cols == UNKNOWN), "pairs have an unseen user or item", stacklevel=4)
        return rows, cols


def evaluate(
    X: Any,
    y: Any = None,
    *,
    test: Any = None,
    split: str = "random",
    test_share: float = 0.2,
    n: int = 10,
    sample_weight: Any = None,
    item_features: Any = None,
    user_features: Any = None,
    **settings: Any,
) -> Evaluation:
    """NDCG, recall and catalogue coverage of lists of `n`, and RMSE, beside those of popularity and item means.

    A `Recommender` with these `settings` is fitted on `X` and judged on the log `test`. Without one, `test_share` of
    the pairs are held out: at "random", or the latest by "time".
    """
    check_split(split, test_share, n)
    model, features = Recommender(**settings), {"user": user_features, "item": item_features}
    with using_threads(model.n_threads), using_device(model.device, X), ExitStack() as resources:
        log = read_given(resources, model._settings(None), None, X, y, sample_weight, features)
        if test is not None:
            assert log.summary
            told = replace(model._settings(None), weight=None).after(log.summary.remembered())
            test = Log.read(FrameLog(test, settings=told), log.value_counts())
        return evaluate_log(log, test, split, test_share, n, model.caution, **model._solving)


def _as_list(ids: Any) -> Any:
    """One id stands for a list of it."""
    ids = fetched(ids)
    return [ids] if ids is not None and (isinstance(ids, str | bytes) or not isinstance(ids, Iterable)) else ids


def _warn_of_unseen(unseen: Array, what: str, stacklevel: int) -> None:
    if unseen.any():
        at = np.flatnonzero(unseen)
        message = f"{len(at):,} of {len(unseen):,} {what}, taken to be average; the first is at position {at[0]}."
        warnings.warn(message, stacklevel=stacklevel)
