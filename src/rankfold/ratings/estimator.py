"""`Recommender`: scikit-learn's interface, and data frames, around `rankfold.ratings`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankfold.base.arrays import Array, check_memory, is_gpu_array, on_host
from rankfold.base.atomic import PathLike
from rankfold.base.phrases import listed
from rankfold.core.loop import Callback
from rankfold.data.devices import answer_for, fetched, using_device
from rankfold.data.entries.sharded import is_remote
from rankfold.kernels.threads import using_threads
from rankfold.ratings.exclusions import excluding
from rankfold.ratings.log import Log
from rankfold.ratings.model import CAUTION, Neighbours, RatingsModel, Recommendations, Shortlist
from rankfold.ratings.training import train
from rankfold.schema.ids import UNKNOWN, Ids, distinct
from rankfold.schema.log_frames import FrameLog
from rankfold.schema.roles import Column, LogSettings, as_told

_BYTES_PER_LISTED = 82  # six columns, held twice while their blocks are joined
_SOLVING = "rank", "max_rank", "max_iter", "tol", "callback", "random_state", "n_threads", "device", "checkpoint"
_LIVE_PAIRS = 64  # up to so many, a loop is quicker than setting up arrays


class Recommender(RegressorMixin, BaseEstimator):
    """Predict ratings and recommend items, with raw ids in and out.

    `X` has a row per rating: user, item and, unless it is given as `y`, the value. It may be a pandas or polars frame,
    whose columns are found by their usual names or else by order, an array, a list of rows, or a sparse matrix, whose
    positions serve as ids. Ids compare as text. Of several rows for one pair the latest counts, or else the last.
    A Dask DataFrame is fitted on the current client's cluster (docs/scale.md), and a CUDA tensor or CuPy array on its
    GPU (docs/gpu.md).

    Parameters
    ----------
    user, item, value, time : str or int
        The column of each, by name or by position from 0. By default they are found.
    day_first : bool
        How to read a date such as 01/02/2024, if the others do not show it.
    missing, keep : number, str or list
        What marks a row as not rated, and numbers that look like such a code but are ratings.
    caution : float
        How many posterior standard deviations of an item to take off its score in top-N lists.
    rank, max_rank, max_iter, tol, callback, random_state, n_threads, device, checkpoint
        As in `rankfold.complete`.

    Attributes
    ----------
    users_, items_ : array
        The ids, as integers if they were given so and otherwise as text, in the order of the fit's rows and columns.
    fit_ : Fit
    n_repeats_ : int
        The ratings that a later one for the same pair replaced, in the last call to `fit` or `partial_fit`.
    """

    def __init__(
        self,
        *,
        user: Column = None,
        item: Column = None,
        value: Column = None,
        time: Column = None,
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
        self.user = user
        self.item = item
        self.value = value
        self.time = time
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

    def fit(self, X: Any, y: Any = None) -> Self:
        return self._train(X, y, None)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add ratings, of known or new ids, and refit from the present factors. A pair's latest rating counts."""
        return self._train(X, y, getattr(self, "model_", None))

    def predict(self, X: Any, *, return_known: bool = False) -> Any:
        """The rating of each (user, item) row. An unseen user or item is taken to be an average one.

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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination of the predicted ratings."""
        return float(r2_score(fetched(y), on_host(self.predict(X)), sample_weight=fetched(sample_weight)))

    def interval(self, X: Any, *, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) for the rating of each (user, item) row; wider where less is known."""
        with using_threads(self.n_threads), using_device(self.device, X):
            rows, cols = self._locate(X, warn=True)
            low, high = self.model_.interval(on_host(rows), on_host(cols), level)
            return answer_for(X, low), answer_for(X, high)

    def recommend(
        self, users: Any = None, *, n: int = 10, include_rated: bool = False, exclude: Any = None
    ) -> Recommendations:
        """The best `n` unrated items for one user, a list of users, or everyone, as the columns of a table.

        `exclude` has further rows of user and item to leave out, such as the log of a model that was saved without it.
        """
        self._check_fitted()
        is_live = self.device is None and exclude is None
        if is_live and (own := self.model_.recommend_one(users, n, self.caution, include_rated)):
            return own
        asked, users = None, fetched(users)
        if users is not None:
            is_one = isinstance(users, str | bytes) or not isinstance(users, Iterable)
            ids, positions = distinct([users] if is_one else users, "user")
            asked = Ids(ids.labels[positions])
            if len(ids) and (self.model_.users.codes_of(ids) == UNKNOWN).all():
                examples = self.model_.users.examples()
                warnings.warn(
                    f"No user asked for is known, so each is taken to be average. Known are {examples}, ...",
                    stacklevel=2,
                )
        model = self.model_ if exclude is None else excluding(self.model_, self._pairs(exclude), asked)
        with using_threads(self.n_threads), using_device(self.device):
            blocks = model.recommend(asked, n, caution=self.caution, include_rated=include_rated)
            size = len(self.users_ if asked is None else asked) * min(n, len(self.items_))
            check_memory(_BYTES_PER_LISTED * size, f"{size:,} recommendations", "Ask for fewer users at a time.")
            return Recommendations(*map(np.concatenate, zip(*blocks, strict=True)))

    def recommend_new(self, ratings: Mapping[Any, float], *, n: int = 10) -> Shortlist:
        """The best `n` other items for someone who gave these `{item: rating}`. The model does not change."""
        self._check_fitted()
        return self.model_.recommend_new(ratings, n, caution=self.caution)

    def predict_new(self, ratings: Mapping[Any, float], items: Any) -> Array:
        """What someone who gave these `{item: rating}` would give each of `items`. The model does not change."""
        self._check_fitted()
        cols = self.model_.items.find(fetched(items), "item")
        _warn_of_unseen(cols == UNKNOWN, "items are unseen", stacklevel=3)
        return self.model_.predict_new(ratings, cols)

    def similar_items(self, item: Any, *, n: int = 10) -> Neighbours:
        """The `n` items whose predicted ratings go most closely with this one's."""
        self._check_fitted()
        return self.model_.similar_items(item, n)

    def save(self, path: PathLike, *, ratings: bool | None = None) -> None:
        """Write the model, and its `ratings` in a history file beside it. By default only a cluster's are not saved."""
        self._check_fitted()
        ratings = not is_remote(self.model_.ratings) if ratings is None else ratings
        replace(self.model_, history=self.model_.history if ratings else None, caution=self.caution).save(path)

    @classmethod
    def load(cls, path: PathLike, **settings: Any) -> Self:
        """Read a file written by `save` or `rankfold fit`. `settings` are the constructor's."""
        model = RatingsModel.load(path)
        settings.setdefault("caution", model.caution)
        return cls(**settings)._adopt(model)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.sparse = True
        tags.target_tags.required = False
        return tags

    def _train(self, X: Any, y: Any, start: RatingsModel | None) -> Self:
        earlier, source = (
            start.log().value_counts() if start else None,
            partial(FrameLog, settings=self._settings(start)),
        )
        with using_device(self.device, X), ExitStack() as resources:
            if hasattr(X, "npartitions"):
                from rankfold.ratings.scale import cluster, connection

                client = resources.enter_context(connection.kept_awake(connection.current_client()))
                log = cluster.read_partitions(client, source, earlier, *[X, y][: 1 + (y is not None)])
            elif is_gpu_array(X):
                from rankfold.ratings.gpu_log import gpu_log

                log = gpu_log(source(X, y), earlier)
            else:
                log = Log.read(source(X, y), earlier)
            _warn_of_reading(log := start.log().followed_by(log) if start else log)
            self._adopt(train(log, start, **{name: getattr(self, name) for name in _SOLVING}))
        self.n_repeats_ = log.repeats
        return self

    def _settings(self, model: RatingsModel | None) -> LogSettings:
        columns = {role: getattr(self, role) for role in ("user", "item", "value", "time", "day_first")}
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


def _warn_of_unseen(unseen: Array, what: str, stacklevel: int) -> None:
    if unseen.any():
        at = np.flatnonzero(unseen)
        message = f"{len(at):,} of {len(unseen):,} {what}, taken to be average; the first is at position {at[0]}."
        warnings.warn(message, stacklevel=stacklevel)


def _warn_of_reading(log: Log) -> None:
    assert log.summary
    if log.repeats:
        which = f"latest by {log.summary.time_name}" if log.summary.time_name else "last"
        warnings.warn(f"{log.repeats:,} ratings repeat a (user, item) pair; the {which} of each counts.", stacklevel=4)
    if log.summary.wild.total:
        warnings.warn(log.summary.wild_note(), stacklevel=4)
    if unused := log.summary.unused:
        warnings.warn(f"These columns of X are not used: {listed(unused)}.", stacklevel=4)
