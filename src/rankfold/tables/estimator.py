"""`LowRankImputer`: scikit-learn's interface, and data frames, around `rankfold.tables`."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.base.phrases import listed
from rankfold.core.loop import Callback, StopReason
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.schema.arrangement import ArrangedTable
from rankfold.schema.categories import as_words
from rankfold.schema.containers import Container
from rankfold.schema.estimators import checked_table
from rankfold.schema.kinds import Kind
from rankfold.schema.settings import Codes, DataSettings, Names
from rankfold.schema.table import find_schema
from rankfold.tables.columns import Bounds
from rankfold.tables.imputation import Imputation, beside
from rankfold.tables.model import Seed


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill the gaps of a table from the other columns and, on request, from the rows before and after.

    Arrays, pandas and polars frames go in, and the same kind comes out. Numbers, categories and booleans are used and
    filled, and keep their types. Observed cells, ids, times and free text are left as they are. The model, its scales
    and its interval widths are chosen on cells hidden from a trial fit.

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
        Numbers that look like such a code, and so would be refused, but are data. "limits" keeps cells like `<0.6`.
    use, ignore : lists of columns
        Measurements that were taken for counters, ids or times; and columns to neither use nor fill.
    kinds : dict by column
        "amount", "whole", "binary", "ordinal", "category", "angle", "total", "id", "time" or "text"; or the levels of
        an ordered scale, as a list.
    keep_absent : bool
        Leave a column's gaps in the groups of rows in which it was never observed, as pregnancies among men.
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

    _frame_names: list[Any] | None  # see `checked_table`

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
        kinds: Mapping[Hashable, str | Sequence[object]] | None = None,
        keep_absent: bool = False,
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
        self.kinds = kinds
        self.keep_absent = keep_absent
        self.bounds = bounds
        self.log_scale = log_scale
        self.max_iter = max_iter
        self.callback = callback
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        self._fit(X, times, groups)
        return self

    def transform(self, X: Any, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Any:
        """`X` with its gaps filled. Each row, or with row order in use each series, is filled on its own."""
        table, arranged = self._arranged(X, times, groups)
        return self._like(table, arranged, [self._imputation.fill(arranged)])[0]

    def fit_transform(
        self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Any:
        table, arranged = self._fit(X, times, groups)
        return self._like(table, arranged, [self._imputation.fill(arranged)])[0]

    def interval(
        self, X: Any, *, level: float = 0.9, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> tuple[Any, Any]:
        """(low, high): two copies of `X`, with the ends of each gap's interval in place of the gap."""
        table, arranged = self._arranged(X, times, groups)
        low, high = self._like(table, arranged, self._imputation.interval(arranged, level))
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
        table, arranged = self._arranged(X, times, groups)
        return self._like(table, arranged, self._imputation.sample(arranged, n_imputations, random_state))

    def probabilities(
        self, X: Any, *, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> dict[Hashable, Any]:
        """For each binary, ordinal or category column: a table like `X` with each level's probability in each row."""
        table, arranged = self._arranged(X, times, groups)
        found = {}
        for place, chances in self._imputation.probabilities(arranged).items():
            column = self.schema_.columns[at := self.measured_columns_[place]]
            found[table.names[at]] = table.like(chances, list(map(column.spelled, column.levels)))
        return found

    def save(self, path: PathLike) -> None:
        """Write the fitted imputer, with no pickle, for `LowRankImputer.load` or `rankfold fill --model`."""
        check_is_fitted(self, "model_")
        self._imputation.save(path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """An imputer that fills as the saved one did. Its parameters, which only a new `fit` uses, are the defaults."""
        self = cls()
        self._adopt(Imputation.load(path))
        self.n_features_in_ = len(self.schema_.columns)
        self._frame_names = list(range(self.n_features_in_)) if self.schema_.worded else None
        if self._imputation.arrangement.is_named:
            self._frame_names = [column.name for column in self.schema_.columns]
            self.feature_names_in_ = np.array(self._frame_names, object)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _fit(self, X: Any, times: ArrayLike | None, groups: ArrayLike | None) -> tuple[Container, ArrangedTable]:
        table, settings, time_series = self._read(X, reset=True), DataSettings.of(self), self.time_series
        if time_series is None:
            time_series = "auto" if times is not None or self.time_column is not None else False
        schema = find_schema(table, settings, mixed=True)
        if not len(schema.measured):
            lacking = "observed value" if set(schema.left.values()) == {Kind.EMPTY} else "column of measurements"
            raise InputError(f"The table has no {lacking}. {' '.join(schema.describe())} Name a column in `use`.")
        imputation, arranged = Imputation.fit(
            table,
            schema,
            schema.read(table),
            settings,
            time_series=time_series,
            times=times,
            groups=groups,
            log_scale=self.log_scale,
            max_iter=self.max_iter,
            callback=self.callback,
            random_state=self.random_state,
            n_threads=self.n_threads,
        )
        self._adopt(imputation)
        if not (reason := self.validation_.stop_reason).converged and reason is not StopReason.CALLBACK:
            warnings.warn(reason.advice, ConvergenceWarning, stacklevel=3)
        self._name_wild(table, arranged, self.validation_.wild_cells)
        for remark in imputation.remarks("keep_absent=True"):
            warnings.warn(remark, stacklevel=3)
        return table, arranged

    def _adopt(self, imputation: Imputation) -> None:
        self._imputation, self.model_, self.schema_ = imputation, imputation.model, imputation.arrangement.schema
        self.measured_columns_, self.validation_ = self.schema_.measured, self.model_.validation
        self.rank_, self.n_iter_ = self.validation_.rank, len(self.validation_.history)

    def _arranged(self, X: Any, times: ArrayLike | None, groups: ArrayLike | None) -> tuple[Container, ArrangedTable]:
        check_is_fitted(self, "model_")
        table = self._read(X, reset=False)
        arranged = beside(self._imputation.arrangement.read(table, self.schema_.read(table)), times, groups)
        self._name_wild(table, arranged, self._imputation.wild_cells(arranged))
        return table, arranged

    def _name_wild(self, table: Container, arranged: ArrangedTable, cells: Array) -> None:
        places = [table.place(row, self.measured_columns_[at]) for row, at in map(arranged.cell, cells[:4])]
        if places:
            warnings.warn(f"Kept, but too far out to learn from: {listed(places, 3)}.", stacklevel=4)

    def _like(self, table: Container, arranged: ArrangedTable, copies: list[Array]) -> list[Any]:
        """Tables of the type of the given one."""
        (values, _, kept), positions, worded = arranged.given, self.measured_columns_, self.schema_.worded
        if left := self.schema_.gaps_left(table):
            warnings.warn(f"Gaps are left in {listed(left)}. Name such a column in `kinds` or `ignore`.", stacklevel=3)
        gaps = np.isnan(values)
        # A column that keeps some of its text gets its fills as text too.
        texts = {*worded, *([] if kept is None else np.flatnonzero(kept.any(0)).tolist())}
        gappy, results = np.asarray(gaps.any(0)), []
        changed, gappy[list(texts)] = [place for place in sorted(texts) if gappy[place]], False
        for copy in copies:
            fills = {place: np.where(gaps[:, place], copy[:, place], np.nan) for place in changed}
            words = {int(positions[at]): as_words(self.schema_.columns[positions[at]], fills[at]) for at in changed}
            results.append((table.with_words(words) if words else table).replaced(positions, copy, gappy))
        return results

    def _read(self, X: Any, reset: bool) -> Container:
        if scipy.sparse.issparse(X):
            raise InputError("A sparse matrix would be dense once filled. rankfold.complete takes it as it is.")
        return checked_table(self, X, reset)
