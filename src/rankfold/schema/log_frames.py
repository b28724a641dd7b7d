"""A log that is given in Python, as a `LogSource`: a frame, an array, a list of rows or a sparse matrix."""

from collections.abc import Iterator, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, is_gpu_array, on_host
from rankfold.data.devices import fetched
from rankfold.data.entries.triplets import as_triplets
from rankfold.errors import InputError
from rankfold.schema.codes import is_code
from rankfold.schema.containers import as_frame
from rankfold.schema.features import Features
from rankfold.schema.log_values import as_ratings
from rankfold.schema.roles import LogSettings, find_roles

_MOST_COLUMNS = 4  # of an array; one with more is a matrix


class FrameLog:
    """Each column is taken on its own, so that a float beside them cannot round long integer ids."""

    def __init__(
        self, X: Any, y: Any = None, weights: Any = None, *, settings: LogSettings, pairs: bool = False
    ) -> None:
        self._frame, self._y, header = nw.from_native(X, eager_only=True, pass_through=True), y, None
        self._on_gpu, self._weights = is_gpu_array(X), weights
        if isinstance(self._frame, nw.DataFrame):
            labels: list[Any] = self._frame.columns
            header = labels if all(isinstance(label, str) for label in labels) else None
        else:
            self._frame, self._columns = None, _columns(X)
            labels = list(range(len(self._columns)))
        self.roles = find_roles("X", labels, header, settings, pairs=pairs, has_value=y is None, is_file=False)

    def describe(self) -> str:
        return self.roles.describe()

    @property
    def is_plain(self) -> bool:
        """Whether the rows have values, and neither times nor weights."""
        has_values = "value" in self.roles.columns or self._y is not None
        return has_values and self._weights is None and not self.roles.columns.keys() & {"time", "weight"}

    def column(self, role: str) -> Any:
        at = self.roles.columns[role]
        if self._frame is None:
            return self._columns[at]
        column = self._frame.get_column(self._frame.columns[at])
        return column.to_numpy() if role == "time" and column.dtype == nw.Datetime else column.to_native()

    def values(self) -> Array:
        given = self._on_host("value") if self._y is None else fetched(self._y)
        values = as_ratings(given, self.roles.settings.missing)
        if len(values) != (n_rows := len(self.column("user"))):
            raise InputError(f"X and y must pair up; got {n_rows} rows and {len(values)} ratings.")
        return np.where(is_code(values, self.roles.missing), np.nan, values) if len(self.roles.missing) else values

    def raw_batches(self) -> Iterator[Mapping[str, Any]]:
        batch = {role: self._on_host(role) for role in self.roles.columns if role != "value"}
        if "value" in self.roles.columns or self._y is not None:
            batch["value"] = self.values()
        if (weights := batch.get("weight") if self._weights is None else fetched(self._weights)) is not None:
            batch["weight"] = as_ratings(weights)
            if len(weights) != len(batch["user"]):
                raise InputError(
                    f"sample_weight needs one number for each of {len(batch['user'])} rows; got {len(weights)}."
                )
        self.roles.check_order(batch)
        yield batch

    def _on_host(self, role: str) -> Any:
        return on_host(self.column(role)) if self._on_gpu else self.column(role)


def frame_features(table: Any, side: str) -> Features:
    if (frame := as_frame(table)) is None:
        raise InputError(f"{side}_features must be a pandas or polars frame, with the {side} in its first column.")
    if getattr(table, "index", None) is not None and table.index.name is not None:
        return frame_features(table.reset_index(), side)
    return Features.of(frame, nw.from_native(table, eager_only=True)[:, 0].to_native(), side)


def _columns(X: Any) -> list[Any]:
    if scipy.sparse.issparse(X):
        return list(as_triplets(X)[:3])
    if is_gpu_array(X):
        from rankfold.data.entries.gpu.triplets import as_gpu_triplets, is_sparse
        from rankfold.kernels.gpu.runtime import as_tensor

        if is_sparse(X):
            return list(as_gpu_triplets(X)[:3])
        table = as_tensor(X)
    else:
        table = X if isinstance(X, np.ndarray) else np.array(X, object)
    if table.ndim != 2 or not 2 <= table.shape[1] <= _MOST_COLUMNS:
        raise InputError(
            f"X needs a row of user, item, value for each rating, or of user, item; got shape {tuple(table.shape)}. "
            "For a matrix with a column for each item, use rankfold.complete."
        )
    return list(table.T)
