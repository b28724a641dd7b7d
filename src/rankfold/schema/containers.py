"""Taking columns of numbers out of an array, a pandas frame or a polars frame, and putting them back filled.

Each library is called on whole blocks of columns, since a call per column would cost more than filling a row.
"""

import sys
from collections.abc import Hashable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError


class Container:
    """An array, whose columns are named by their positions."""

    def __init__(self, table: Any) -> None:
        self.table = table

    @property
    def names(self) -> list[Any]:
        return list(range(self.table.shape[1]))

    @property
    def times(self) -> Array | None:
        """Those that the table itself gives its rows."""
        return None

    def position(self, name: Hashable, setting: str) -> int:
        if name not in (names := self.names):
            raise InputError(f"{setting} names {name!r}, which is not a column. The first are {names[:10]}.")
        return names.index(name)

    def numeric(self) -> list[int]:
        return self.names

    def column(self, position: int) -> Array:
        return self.table[:, position]

    def values(self, positions: Array) -> Array:
        return self.table if len(positions) == self.table.shape[1] else self.table.take(positions, 1)

    def replaced(self, positions: Array, values: Array, gappy: Array) -> Any:
        """A copy with `values` at `positions`. Only the `gappy` ones of these differ, and they become floats."""
        if len(positions) == self.table.shape[1]:
            return values.astype(self.table.dtype, copy=False)
        result = self.table.copy()
        result[:, positions] = values
        return result


class Pandas(Container):
    @property
    def names(self) -> list[Any]:
        return list(self.table.columns)

    @property
    def times(self) -> Array | None:
        index = self.table.index
        index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
        index = index.tz_convert(None) if getattr(index, "tz", None) else index
        return index.to_numpy() if index.dtype.kind in "mM" else None

    def numeric(self) -> list[int]:
        def holds_numbers(position: int) -> bool:
            kinds = set(map(type, self.table.iloc[:, position].dropna()))
            return bool(kinds) and bool not in kinds and all(issubclass(kind, Real | Decimal) for kind in kinds)

        dtypes = enumerate(self.table.dtypes)
        return [at for at, dtype in dtypes if dtype.kind in "fiu" or (dtype == np.dtype(object) and holds_numbers(at))]

    def column(self, position: int) -> Array:
        return self.table.iloc[:, position].to_numpy()

    def values(self, positions: Array) -> Array:
        part = self.table if len(positions) == self.table.shape[1] else self.table.iloc[:, positions]
        if (values := part.to_numpy()).dtype == object:
            values = np.where(part.isna().to_numpy(), np.nan, values)
        return _as_floats(values, list(part.columns) if values.dtype == object else [])

    def replaced(self, positions: Array, values: Array, gappy: Array) -> Any:
        pandas, table = sys.modules["pandas"], self.table
        dtypes = table.dtypes.to_numpy()[positions]
        if len(positions) == table.shape[1] and set(dtypes) == {np.dtype(float)}:
            result = pandas.DataFrame(values, table.index, table.columns, copy=False)
        else:
            kinds = np.array([self._float_type(dtype) for dtype in dtypes])
            chosen = {kind: gappy & (kinds == kind) for kind in sorted(set(kinds[gappy]))}
            changed = [positions[columns] for columns in chosen.values()]
            kept = np.setdiff1d(np.arange(table.shape[1]), positions[gappy])
            parts = [pandas.DataFrame(values[:, columns], table.index, dtype=kind) for kind, columns in chosen.items()]
            result = pandas.concat([table.iloc[:, kept], *parts], axis=1)
            result = result.iloc[:, np.argsort(np.concatenate([kept, *changed]))].set_axis(table.columns, axis=1)
        result.attrs = table.attrs
        return result

    @staticmethod
    def _float_type(dtype: Any) -> str:
        bits = 32 if dtype.kind == "f" and dtype.itemsize == 4 else 64
        return f"float{bits}" if isinstance(dtype, np.dtype) else f"Float{bits}"


class Polars(Container):
    @property
    def names(self) -> list[Any]:
        return self.table.columns

    def numeric(self) -> list[int]:
        return [position for position, dtype in enumerate(self.table.dtypes) if dtype.is_numeric()]

    def column(self, position: int) -> Array:
        return self.table.to_series(position).to_numpy()

    def values(self, positions: Array) -> Array:
        part = self.table if len(positions) == self.table.width else self.table[:, positions.tolist()]
        if all(dtype.is_float() for dtype in part.dtypes):
            return part.to_numpy(order="c")
        return _as_floats(np.column_stack([column.to_numpy() for column in part]), part.columns)

    def replaced(self, positions: Array, values: Array, gappy: Array) -> Any:
        polars, columns = sys.modules["polars"], self.table.get_columns()
        for position, filled in zip(positions[gappy], values.T[gappy], strict=True):
            filled = filled.astype(np.float32) if columns[position].dtype == polars.Float32 else filled
            columns[position] = polars.Series(columns[position].name, filled, nan_to_null=True)
        return polars.DataFrame(columns)


def as_frame(table: Any) -> Container | None:
    """Neither library is imported for this: whoever has a frame has done that already."""
    for library, kind in (("pandas", Pandas), ("polars", Polars)):
        if library in sys.modules and isinstance(table, sys.modules[library].DataFrame):
            return kind(table)
    return None


def frame_values(table: Any) -> Any:
    """A frame as floats with NaN in its gaps, whatever types hold its numbers. Anything else comes back as it is."""
    return frame.values(np.arange(len(frame.names))) if (frame := as_frame(table)) else table


def _as_floats(values: Array, names: list[Any]) -> Array:
    if values.dtype != object:
        return values if values.dtype == np.float32 or values.dtype.kind == "c" else values.astype(float, copy=False)
    floats = np.empty(values.shape)
    for at, name in enumerate(names):
        try:
            floats[:, at] = values[:, at]
        except (TypeError, ValueError) as error:
            raise InputError(f"Column {name!r} must hold numbers: {error}. Convert it, or leave it out.") from None
    return floats
