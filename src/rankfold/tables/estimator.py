"""`LowRankImputer`: scikit-learn's interface, and data frames, around `rankfold.tables`."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankfold.base.arrays import Array
from rankfold.base.phrases import listed
from rankfold.core.loop import Callback, StopReason
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.schema.containers import Container
from rankfold.schema.estimators import checked_table
from rankfold.schema.kinds import Kind
from rankfold.schema.settings import Codes, DataSettings, Names
from rankfold.schema.table import find_schema
from rankfold.schema.timeline import find_timeline
from rankfold.tables.columns import Bounds
from rankfold.tables.model import Seed, fit_table


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill the gaps of a table from the other columns and, on request, from the rows before and after.

    Arrays, pandas and polars frames go in, and the same kind comes out. Observed cells, labels and columns that are
    not numbers are left as they are. Damping, scales and interval widths are chosen on cells hidden from a trial fit.

    Parameters
    ----------
    time_series : bool or "auto"
        Whether rows are in time order. "auto" uses their order if that validates better. The default is "auto" if
        times are given, and otherwise False.
    time_column, group_column : column name, position in an array, or a list of them
        The columns that give the rows' order and spacing, and the series that each belongs to. By default they are
        found, or a pandas index of dates serves. The methods' keywords `times` and `groups` take the same from outside.
    day_first : bool
        How to read a date such as 01/02/2024, if no other date shows it.
    missing : a number or word, a list of them, or a dict of those by column
        What stands for a gap, besides NaN and null.
    keep : a number, a list of them, or "all"
        Numbers that look like such a code, and so would be refused, but are data.
    use, ignore : lists of columns
        Measurements that were taken for counters, ids or times; and columns to neither use nor fill.
    bounds : (low, high), or a dict of such pairs by column
        Limits on the fills. Where an end is None, the data's evident bound is used.
    log_scale : bool
        Whether skewed positive columns may be modelled on a log scale, if that validates better.
    max_iter, callback, random_state, n_threads
        As in `rankfold.complete`.

    Attributes
    ----------
    schema_ : rankfold.schema.table.Schema
        What each column was taken for. Print it.
    validation_ : rankfold.tables.validation.Validation
        Held-out errors, interval coverage and fallbacks. Its column positions count within `measured_columns_`.
    measured_columns_ : array of int
        The positions of the columns that are modelled and filled.
    rank_, n_iter_ : int
    """

    def __init__(
        self,
        *,
        time_series: bool | Literal["auto"] | None = None,
        time_column: Hashable | Names = None,
        group_column: Hashable | Names = None,
        day_first: bool | None = None,
        missing: Codes | Mapping[Hashable, Codes] = None,
        keep: Codes = None,
        use: Names = None,
        ignore: Names = None,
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
        self.day_first = day_first
        self.missing = missing
        self.keep = keep
        self.use = use
        self.ignore = ignore
        self.bounds = bounds
        self.log_scale = log_scale
        self.max_iter = max_iter
        self.callback = callback
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        table, settings, time_series = self._read(X, reset=True), DataSettings.of(self), self.time_series
        if time_series is None:
            time_series = "auto" if times is not None or self.time_column is not None else False
        self.schema_ = schema = find_schema(table, settings)
        if not len(schema.measured):
            lacking = "observed value" if set(schema.left.values()) == {Kind.EMPTY} else "column of measurements"
            raise InputError(f"The table has no {lacking}. {' '.join(schema.describe())} Name a column in `use`.")
        self.measured_columns_, values = schema.measured, schema.values(table)
        timeline = find_timeline(table, schema, values, settings, wanted=bool(time_series) and times is None)
        self._timeline = timeline._replace(times=None if timeline.times is None else np.empty(0), groups=None)
        self.model_ = fit_table(
            values,
            times=timeline.times if times is None else times,
            groups=timeline.groups if groups is None else groups,
            time_series=time_series,
            bounds=schema.bounds,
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
        if wild := [table.place(row, schema.measured[at]) for row, at in found.wild_cells[:4]]:
            warnings.warn(f"Kept, but too far out to learn from: {listed(wild, 3)}.", stacklevel=2)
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
        values, order = self.schema_.values(table), {}
        if self.validation_.uses_row_order:
            timeline = self._timeline.of(table)
            order = {"times": timeline.times if times is None else times}
            order["groups"] = timeline.groups if groups is None else groups
        if left := self.schema_.gaps_left(table):
            warnings.warn(f"Gaps are left in {listed(left)}. Name such a column in `use` or `ignore`.", stacklevel=3)
        gappy = np.asarray(np.isnan(values).any(0))
        return [table.replaced(self.measured_columns_, copy, gappy) for copy in method(values, **order)]

    def _read(self, X: Any, reset: bool) -> Container:
        if scipy.sparse.issparse(X):
            raise InputError("A sparse matrix would be dense once filled. rankfold.complete takes it as it is.")
        return checked_table(self, X, reset)
