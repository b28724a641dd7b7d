"""`Recommender`: scikit-learn's interface, and data frames, around `rankfold.ratings`."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankfold.base.arrays import Array, check_memory, is_gpu_array, on_host
from rankfold.base.atomic import PathLike
from rankfold.core.loop import Callback
from rankfold.data.devices import answer_for, fetched, using_device
from rankfold.data.entries.sharded import is_remote
from rankfold.data.entries.triplets import as_triplets
from rankfold.errors import InputError
from rankfold.kernels.threads import using_threads
from rankfold.ratings.ids import UNKNOWN, Ids, distinct
from rankfold.ratings.log import Log
from rankfold.ratings.model import CAUTION, Neighbours, RatingsModel, Recommendations, Shortlist
from rankfold.ratings.training import train
from rankfold.schema.roles import assign_columns

_BYTES_PER_LISTED = 82  # six columns, held twice while their blocks are joined
_LIVE_PAIRS = 64  # up to so many, a loop is quicker than setting up arrays


class Recommender(RegressorMixin, BaseEstimator):
    """Predict ratings and recommend items, with raw ids in and out.

    `X` has a row per rating: user, item and, unless it is given as `y`, the value. It may be a pandas or polars frame,
    whose columns are found by their usual names or else by order, an array, a list of rows, or a sparse matrix, whose
    positions serve as ids. Ids compare as text. Of several rows for one pair the last counts, with a warning.
    A Dask DataFrame is fitted on the current client's cluster (docs/scale.md), and a CUDA tensor or CuPy array on its
    GPU (docs/gpu.md).

    Parameters
    ----------
    caution : float
        How many standard deviations of doubt about an item to take off its score in top-N lists.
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
        with using_device(self.device, X):
            self._train(_read_log(X, y), None)
        self._names = frame.columns if (frame := _as_frame(X)) is not None else []
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add ratings, of known or new ids, and refit from the present factors. A repeated pair takes the new one."""
        if not hasattr(self, "model_"):
            return self.fit(X, y)
        with using_device(self.device, X):
            return self._train(self.model_.log().followed_by(_read_log(self._in_fitted_order(X), y)), self.model_)

    def predict(self, X: Any, *, return_known: bool = False) -> Any:
        """The rating of each (user, item) row. An unseen user or item is taken to be an average one.

        That draws a warning, unless `return_known` asks for a second array that says whether each row's user (column 0)
        and item (column 1) were seen.
        """
        self._check_fitted()
        is_live = type(X) is list and 0 < len(X) <= _LIVE_PAIRS and not return_known and self.device is None
        if is_live and (predictions := self.model_.predict_few(X)) is not None:
            return predictions
        with using_threads(self.n_threads), using_device(self.device, X):
            rows, cols = self._locate(X, warn=not return_known)
            predictions = answer_for(X, self.model_.predict(rows, cols))
            if not return_known:
                return predictions
            return predictions, answer_for(X, np.column_stack([rows, cols]) != UNKNOWN)

    def interval(self, X: Any, *, level: float = 0.9) -> tuple[Array, Array]:
        """(low, high) for the rating of each (user, item) row; wider where less is known."""
        with using_threads(self.n_threads), using_device(self.device, X):
            rows, cols = self._locate(X, warn=True)
            low, high = self.model_.interval(on_host(rows), on_host(cols), level)
            return answer_for(X, low), answer_for(X, high)

    def recommend(self, users: Any = None, *, n: int = 10, include_rated: bool = False) -> Recommendations:
        """The best `n` unrated items for one user, a list of users, or everyone, as the columns of a table."""
        self._check_fitted()
        if self.device is None and (own := self.model_.recommend_one(users, n, self.caution, include_rated)):
            return own
        asked, users = None, fetched(users)
        if users is not None:
            is_one = isinstance(users, str | bytes) or not isinstance(users, Iterable)
            ids, positions = distinct([users] if is_one else users, "user")
            asked = Ids(ids.labels[positions])
        with using_threads(self.n_threads), using_device(self.device):
            blocks = self.model_.recommend(asked, n, caution=self.caution, include_rated=include_rated)
            listed = len(self.users_ if asked is None else asked) * min(n, len(self.items_))
            check_memory(_BYTES_PER_LISTED * listed, f"{listed:,} recommendations", "Ask for fewer users at a time.")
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
        """Write the model, with no pickle. Lists and refits need its ratings: by default only a cluster's stay out."""
        self._check_fitted()
        ratings = not is_remote(self.model_.ratings) if ratings is None else ratings
        (self.model_ if ratings else replace(self.model_, ratings=None)).save(path)

    @classmethod
    def load(cls, path: PathLike, **settings: Any) -> Self:
        """Read a file written by `save` or `rankfold fit`. `settings` are the constructor's."""
        return cls(**settings)._adopt(RatingsModel.load(path))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.sparse = True
        tags.target_tags.required = False
        return tags

    def _train(self, log: Log, start: RatingsModel | None) -> Self:
        if log.repeats:
            warnings.warn(f"{log.repeats:,} ratings repeat a (user, item) pair; the last of each counts.", stacklevel=3)
        settings = {name: value for name, value in self.get_params().items() if name != "caution"}
        self._adopt(train(log, start, **settings))
        self.n_repeats_ = log.repeats
        return self

    def _check_fitted(self) -> None:
        if not hasattr(self, "model_"):  # scikit-learn's own test takes as long as a small query
            check_is_fitted(self)

    def _adopt(self, model: RatingsModel) -> Self:
        self.model_, self.fit_, self.users_, self.items_ = model, model.fit, model.users.labels, model.items.labels
        return self

    def _in_fitted_order(self, X: Any) -> Any:
        """Columns whose names say nothing are read by position, which a later frame may have changed."""
        names = getattr(self, "_names", [])
        if not names or (frame := _as_frame(X)) is None or not set(frame.columns) <= set(names):
            return X
        return frame[:, [frame.columns.index(name) for name in names if name in frame.columns]].to_native()

    def _locate(self, X: Any, warn: bool) -> tuple[Array, Array]:
        self._check_fitted()
        users, items = _columns(self._in_fitted_order(X), ("user", "item"))
        if is_gpu_array(X):
            from rankfold.ratings.gpu_log import gpu_codes

            rows, cols = gpu_codes(self.model_.users, users, "user"), gpu_codes(self.model_.items, items, "item")
            self.model_.check_any_known(rows, cols)
        else:
            rows, cols = self.model_.locate(users, items)
        if warn:
            _warn_of_unseen((rows == UNKNOWN) | (cols == UNKNOWN), "pairs have an unseen user or item", stacklevel=4)
        return rows, cols


def _warn_of_unseen(unseen: Array, what: str, stacklevel: int) -> None:
    if unseen.any():
        at = np.flatnonzero(unseen)
        message = f"{len(at):,} of {len(unseen):,} {what}, taken to be average; the first is at position {at[0]}."
        warnings.warn(message, stacklevel=stacklevel)


def _read_log(X: Any, y: Any) -> Log:
    if hasattr(X, "npartitions"):
        from rankfold.ratings.scale import cluster, connection

        return cluster.read_partitions(connection.current_client(), _rating_columns, *([X] if y is None else [X, y]))
    if is_gpu_array(X):
        from rankfold.ratings.gpu_log import gpu_log

        return gpu_log(*_rating_columns(X, y))
    return Log.of_raw(*_rating_columns(X, fetched(y)))


def _rating_columns(X: Any, y: Any = None) -> list[Any]:
    return _columns(X, ("user", "item", "value")) if y is None else [*_columns(X, ("user", "item")), y]


def _as_frame(X: Any) -> nw.DataFrame[Any] | None:
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _columns(X: Any, roles: tuple[str, ...]) -> list[Any]:
    """Each column on its own, so that a float beside them cannot round long integer ids."""
    if isinstance(X, list) and len(X) == 1 and isinstance(X[0], tuple | list) and len(X[0]) == len(roles):
        return [[cell] for cell in X[0]]  # a live query, for which the tests below would double the time
    if scipy.sparse.issparse(X):
        return list(as_triplets(X)[: len(roles)])
    if (frame := _as_frame(X)) is not None:
        names = list(map(str, frame.columns))
        header = names if all(isinstance(name, str) for name in frame.columns) else None
        try:
            found = assign_columns("X", names, header, dict.fromkeys(roles))
        except InputError:
            raise InputError(
                f"X needs columns named {', '.join(roles)}, or only those, in order; it has {names}."
            ) from None
        return [frame.get_column(frame.columns[found[role]]).to_native() for role in roles]
    if is_gpu_array(X):
        from rankfold.ratings.gpu_log import as_table

        if isinstance(table := as_table(X), list):
            return table[: len(roles)]
    else:
        table = X if isinstance(X, np.ndarray) else np.array(X, object)
    if table.ndim != 2 or not len(roles) <= table.shape[1] <= 4:
        raise InputError(
            f"X needs a row of {', '.join(roles)} for each rating; got shape {tuple(table.shape)}. "
            "For a matrix with a column for each item, use rankfold.complete."
        )
    return list(table.T[: len(roles)])
