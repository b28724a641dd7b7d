"""`LowRankImputer`: scikit-learn's interface, and data frames, around `rankfold.tables`."""

import warnings
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any, Literal, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from rankfold.arrays import Array
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.solvers.loop import Callback, StopReason
from rankfold.tables.columns import Bounds
from rankfold.tables.model import fit_table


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
        `times` and `groups` take the same from outside the table.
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
        bounds: Bounds | Mapping[Hashable, Bounds] | None = None,
        log_scale: bool = True,
        max_iter: int | None = None,
        callback: Callback | None = None,
        random_state: int | np.random.Generator | None = 0,
        n_threads: int | None = None,
    ) -> None:
        self.time_series = time_series
        self.time_column = time_column
        self.group_column = group_column
        self.bounds = bounds
        self.log_scale = log_scale
        self.max_iter = max_iter
        self.callback = callback
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Self:
        table = self._read(X, reset=True)
        self._keys = [
            None if column is None else table.position(column, setting)
            for setting, column in (("time_column", self.time_column), ("group_column", self.group_column))
        ]
        self.measured_columns_ = np.array([j for j in table.numeric() if j not in self._keys], int)
        if not len(self.measured_columns_):
            raise InputError("The table has no column of numbers. Convert the measurements from text first.")
        self.model_ = fit_table(
            table.values(self.measured_columns_),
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
        if empty := [table.names[j] for j in self.measured_columns_[found.empty_columns]]:
            warnings.warn(f"Columns {empty} have no value to learn from, and are filled with 0.", stacklevel=2)
        return self

    def transform(self, X: Any, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Any:
        """`X` with its gaps filled. Each row, or with row order in use each series, is filled on its own."""
        table = self._read(X)
        filled = self.model_.fill(table.values(self.measured_columns_), **self._order(table, times, groups))
        return table.replaced(self.measured_columns_, filled)

    def fit_transform(
        self, X: Any, y: Any = None, *, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Any:
        return self.fit(X, times=times, groups=groups).transform(X, times=times, groups=groups)

    def interval(
        self, X: Any, *, level: float = 0.9, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> tuple[Any, Any]:
        """(low, high): two copies of `X`, with the ends of each gap's interval in place of the gap."""
        table = self._read(X)
        values, order = table.values(self.measured_columns_), self._order(table, times, groups)
        low, high = self.model_.interval(values, level=level, **order)
        return table.replaced(self.measured_columns_, low), table.replaced(self.measured_columns_, high)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read(self, X: Any, reset: bool = False) -> "_Table":
        if not reset:
            check_is_fitted(self, "model_")
        if isinstance(frame := nw.from_native(X, eager_only=True, pass_through=True), nw.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return _Frame(frame)
        if np.ma.isMaskedArray(X):
            X = np.where(np.ma.getmaskarray(X), np.nan, X.data)
        return _Matrix(validate_data(self, X, reset=reset, dtype=(np.float64, np.float32), ensure_all_finite=False))

    def _order(self, table: "_Table", times: ArrayLike | None, groups: ArrayLike | None) -> dict[str, Any]:
        given = zip(("times", "groups"), (times, groups), self._keys, strict=True)
        return {
            name: table.column(key) if values is None and key is not None else values for name, values, key in given
        }

    def _bounds(self, table: "_Table") -> Bounds | None:
        if not isinstance(self.bounds, Mapping):
            return self.bounds
        ends = np.full((2, len(table.names)), np.nan)
        for column, pair in self.bounds.items():
            ends[:, table.position(column, "bounds")] = pair
        return ends[0, self.measured_columns_], ends[1, self.measured_columns_]


class _Named:
    names: list[Any]

    def position(self, name: Hashable, setting: str) -> int:
        if name not in self.names:
            raise InputError(f"{setting} names {name!r}, which is not a column. The first are {self.names[:10]}.")
        return self.names.index(name)


class _Matrix(_Named):
    def __init__(self, array: Array) -> None:
        self.array, self.names = array, list(range(array.shape[1]))

    def numeric(self) -> list[int]:
        return self.names

    def column(self, position: int) -> Array:
        return self.array[:, position]

    def values(self, positions: Array) -> Array:
        return self.array if len(positions) == len(self.names) else self.array.take(positions, 1)

    def replaced(self, positions: Array, values: Array) -> Array:
        if len(positions) == len(self.names):
            return values.astype(self.array.dtype, copy=False)
        result = self.array.copy()
        result[:, positions] = values
        return result


class _Frame(_Named):
    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self.frame, self.names, self.columns = frame, frame.columns, list(frame.iter_columns())

    def numeric(self) -> list[int]:
        def holds_numbers(column: nw.Series[Any]) -> bool:
            if column.dtype != nw.Object:
                return column.dtype.is_numeric()
            kinds = set(map(type, column.drop_nulls().to_list()))
            return bool(kinds) and bool not in kinds and all(issubclass(kind, Real) for kind in kinds)

        return [position for position, column in enumerate(self.columns) if holds_numbers(column)]

    def column(self, position: int) -> Array:
        return self.columns[position].to_numpy()

    def values(self, positions: Array) -> Array:
        values = np.full((len(self.frame), len(positions)), np.nan)
        for place, position in enumerate(positions):
            column = self.columns[position]
            seen = ~column.is_null().to_numpy()
            try:
                values[seen, place] = column.to_numpy()[seen]
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"Column {column.name!r} held numbers when fitted, and now does not: {error}."
                ) from None
        return values

    def replaced(self, positions: Array, values: Array) -> Any:
        """Columns without gaps keep their type; the others become floats."""
        changed = []
        for position, filled in zip(positions, values.T, strict=True):
            column = self.columns[position]
            if column.null_count() or (column.dtype.is_float() and column.is_nan().any()):
                dtype = np.float32 if column.dtype == nw.Float32 else np.float64
                changed.append(nw.new_series(column.name, filled.astype(dtype), backend=self.frame.implementation))
        return (self.frame.with_columns(changed) if changed else self.frame.clone()).to_native()


_Table = _Matrix | _Frame
