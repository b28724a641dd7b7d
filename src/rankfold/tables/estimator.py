"""`LowRankImputer`: scikit-learn's interface, and data frames, around `rankfold.tables`."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from rankfold.base.arrays import Array
from rankfold.base.phrases import listed
from rankfold.core.loop import Callback, StopReason
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.schema.columns import TIME, find_huge, is_stamp, label_kinds
from rankfold.schema.containers import Container, as_frame
from rankfold.tables.columns import Bounds, refuse_infinity
from rankfold.tables.model import Seed, fit_table


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill the gaps of a table from the other columns and, on request, from the rows before and after.

    Arrays, pandas and polars frames go in, and the same kind comes out. Observed cells, labels and columns that are
    not numbers are left as they are. Damping, scales and interval widths are chosen on cells hidden from a trial fit.

    Parameters
    ----------
    time_series : bool or "auto"
        Whether rows are in time order. "auto" uses their order if that validates better.
    time_column, group_column : column name, or position in an array
        The columns that give the rows' order and spacing, and the series that each belongs to. The methods' keywords
        `times` and `groups` take the same from outside the table. A pandas index of dates serves as `times`.
    ignore : "auto" or a list of columns
        Columns of numbers that are neither used nor filled. "auto" finds a frame's counters, ids and time stamps.
    bounds : (low, high), or a dict of such pairs by column
        Limits on the fills. Where an end is None, the data's evident bound is used.
    log_scale : bool
        Whether skewed positive columns may be modelled on a log scale, if that validates better.
    max_iter, callback, random_state, n_threads
        As in `rankfold.complete`.

    Attributes
    ----------
    validation_ : rankfold.tables.validation.Validation
        Held-out errors, interval coverage and fallbacks. Its column positions count within `measured_columns_`.
    measured_columns_ : array of int
        The positions of the columns that are modelled and filled.
    rank_, n_iter_ : int
    """

    def __init__(
        self,
        *,
        time_series: bool | Literal["auto"] = False,
        time_column: Hashable = None,
        group_column: Hashable = None,
        ignore: Literal["auto"] | Sequence[Hashable] = "auto",
        bounds: Bounds | Mapping[Hashable, Bounds] | None = None,
        log_scale: bool = True,
        max_iter: int | None = None,
        callback: Callback | None = None,
        random_state: Seed = 0,
        n_threads: int | None = None,
    ) -> None:
        self.time_series = time_series
        self.time_column = time_column
        self.group_column = group_column
        self.ignore = ignore
        self.bounds = bounds
        self.log_scale = log_scale
        self.max_iter = max_iter
        self.callback = callback
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        table = self._read(X, reset=True)
        self._names = table.names if as_frame(X) else None
        self._keys = [
            None if column is None else table.position(column, setting)
            for setting, column in (("time_column", self.time_column), ("group_column", self.group_column))
        ]
        self.measured_columns_ = self._measured(table)
        self.model_ = fit_table(
            self._values(table),
            **self._order(table, times, groups),
            time_series=self.time_series,
            bounds=self._bounds(table),
            log_scale=self.log_scale,
            max_iter=self.max_iter,
            callback=self.callback,
            random_state=self.random_state,
            n_threads=self.n_threads,
        )
        self.validation_ = found = self.model_.validation
        self.rank_, self.n_iter_ = found.rank, len(found.history)
        if not found.stop_reason.converged and found.stop_reason is not StopReason.CALLBACK:
            warnings.warn(found.stop_reason.advice, ConvergenceWarning, stacklevel=2)
        if len(empty := self.measured_columns_[found.empty_columns]):
            names = listed([repr(table.names[at]) for at in empty], 10)
            warnings.warn(f"No value to learn from, so filled with 0 or the nearest bound: {names}.", stacklevel=2)
        return self

    def transform(self, X: Any, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Any:
        """`X` with its gaps filled. Each row, or with row order in use each series, is filled on its own."""
        return self._apply(X, times, groups, lambda values, **order: [self.model_.fill(values, **order)])[0]

    def fit_transform(
        self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Any:
        return self.fit(X, times=times, groups=groups).transform(X, times=times, groups=groups)

    def interval(
        self, X: Any, *, level: float = 0.9, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> tuple[Any, Any]:
        """(low, high): two copies of `X`, with the ends of each gap's interval in place of the gap."""
        low, high = self._apply(X, times, groups, lambda X, **order: self.model_.interval(X, level=level, **order))
        return low, high

    def sample(
        self,
        X: Any,
        n_imputations: int = 5,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        random_state: Seed = 0,
    ) -> list[Any]:
        """Multiple imputations: copies of `X` with the gaps drawn at random, to analyse apart and pool."""

        def draw(values: Array, **order: Any) -> list[Array]:
            return self.model_.sample(values, n_imputations, random_state=random_state, **order)

        return self._apply(X, times, groups, draw)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _apply(
        self, X: Any, times: ArrayLike | None, groups: ArrayLike | None, method: Callable[..., Sequence[Array]]
    ) -> list[Any]:
        check_is_fitted(self, "model_")
        table = self._read(X, reset=False)
        values = self._values(table)
        order = self._order(table, times, groups) if self.validation_.uses_row_order else {}
        gappy = np.asarray(np.isnan(values).any(0))
        return [table.replaced(self.measured_columns_, copy, gappy) for copy in method(values, **order)]

    def _read(self, X: Any, reset: bool) -> Container:
        if (reset or self._names is not None) and (frame := as_frame(X)):
            if reset or frame.names != self._names:
                validate_data(self, X, reset=reset, skip_check_array=True)
                if not reset:  # scikit-learn compares only names that are text
                    self._refuse_moved(frame.names)
            return frame
        if scipy.sparse.issparse(X):
            raise InputError("A sparse matrix would be dense once filled. rankfold.complete takes it as it is.")
        if np.ma.isMaskedArray(X):
            X = np.where(np.ma.getmaskarray(X), np.nan, X.data)
        return Container(validate_data(self, X, reset=reset, dtype=(np.float64, np.float32), ensure_all_finite=False))

    def _refuse_moved(self, names: list[Any]) -> None:
        fitted = self._names or []
        if moved := [name for name, was in zip(names, fitted, strict=True) if name != was and name in fitted]:
            raise InputError(f"The column {moved[0]!r} is not where it was in fit. Put the columns in that order.")

    def _measured(self, table: Container) -> Array:
        numeric = np.setdiff1d(table.numeric(), [at for at in self._keys if at is not None], True).astype(int)
        if not isinstance(self.ignore, str):
            numeric = np.setdiff1d(numeric, [table.position(name, "ignore") for name in self.ignore])
        elif self.ignore != "auto":
            raise InputError(f"ignore must be 'auto' or a list of columns; got {self.ignore!r}.")
        elif len(numeric) and all(isinstance(name, str) for name in table.names):
            # Not `feature_names_in_`, which older scikit-learn leaves unset for polars.
            values, names = table.values(numeric), np.array(table.names, object)[numeric].tolist()
            kinds = label_kinds(names, values)
            labels = [at for at, kind in kinds.items() if kind != TIME or is_stamp(names[at], values[:, at])]
            types = list(table.table.dtypes)
            labels = sorted({*labels, *(at for at in find_huge(values) if "int" in str(types[numeric[at]]).lower())})
            numeric = np.delete(numeric, labels) if len(labels) < len(numeric) else numeric
        if not len(numeric):
            raise InputError(
                "The table has no column of measurements. If they are text, convert them to numbers first."
            )
        return numeric

    def _values(self, table: Container) -> Array:
        values = table.values(self.measured_columns_)
        refuse_infinity(values, lambda at: table.names[self.measured_columns_[at]])
        return values

    def _order(self, table: Container, times: ArrayLike | None, groups: ArrayLike | None) -> dict[str, Any]:
        time_key, group_key = self._keys
        if times is None and self.time_series:
            times = table.times if time_key is None else table.column(time_key)
        if groups is None and self.time_series and group_key is not None:
            groups = table.column(group_key)
        return {"times": times, "groups": groups}

    def _bounds(self, table: Container) -> Bounds | None:
        if not isinstance(self.bounds, Mapping):
            return self.bounds
        ends = np.full((2, len(table.names)), np.nan)
        for column, pair in self.bounds.items():
            if np.array(pair, object).shape != (2,):
                raise InputError(f"The bounds of {column!r} must be (low, high), either of them None; got {pair!r}.")
            ends[:, table.position(column, "bounds")] = pair
        return ends[0, self.measured_columns_], ends[1, self.measured_columns_]
