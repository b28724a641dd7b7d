"""Containers that own no table: the cells of a file, and some rows of another container."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.columns import find_columns
from rankfold.schema.containers import Container, as_cells
from rankfold.schema.kinds import Kind

if TYPE_CHECKING:
    import polars as pl


class FileCells(Container):
    """Rows of a file, whose cells have been read as numbers where they are such."""

    uses_flags = True

    def __init__(
        self,
        source: str,
        names: list[str],
        values: Array,
        is_text: Array,
        column: Callable[[int], "pl.Series"],
        place: Callable[[int, int], str],
        *,
        stored: Mapping[int, Kind] | None = None,
        percentages: Collection[int] = (),
        has_labels: bool = True,
    ) -> None:
        super().__init__(values)
        self.source, self.names, self.stored = source, names, dict(stored or {})
        self.percentages, self.has_labels = percentages, has_labels
        self._is_text, self._column, self._place = is_text, column, place

    def positions(self, wanted: Sequence[Hashable], setting: str) -> list[int]:
        return find_columns(self.source, self.names, list(map(str, wanted)), "--" + setting.replace("_", "-"))

    def place(self, row: int, at: int) -> str:
        return self._place(row, at)

    def spelled(self, setting: str, value: object = None, *, column: int | None = None) -> str:
        return f"--{setting}={value!r}" if column is None else f"--{setting} {column + 1}"

    def _as_cells(self, at: int) -> "pl.Series":
        return as_cells(self._column(at))

    def as_written(self, at: int) -> "pl.Series | None":
        return cells if (cells := self._column(at)).dtype.to_python() is str else None

    def has_gaps(self, at: int) -> bool:
        return bool((np.isnan(self.table[:, at]) & ~self._is_text[:, at]).any())

    def parsed(self, positions: Array) -> tuple[Array, Array]:
        return self.values(positions), Container(self._is_text).values(positions)


class SomeRows(Container):
    def __init__(self, whole: Container, rows: Array) -> None:
        super().__init__(rows)
        self._whole, self._rows, self.source, self.uses_flags = whole, rows, whole.source, whole.uses_flags
        self.names, self.stored, self.has_labels = whole.names, whole.stored, whole.has_labels

    @property
    def times(self) -> Array | None:
        return None if (times := self._whole.times) is None else times[self._rows]

    def positions(self, wanted: Sequence[Hashable], setting: str) -> list[int]:
        return self._whole.positions(wanted, setting)

    def place(self, row: int, at: int) -> str:
        return self._whole.place(int(self._rows[row]), at)

    def _as_cells(self, at: int) -> "pl.Series":
        return self._whole.cells(at).gather(self._rows)

    def parsed(self, positions: Array) -> tuple[Array, Array]:
        values, is_text = self._whole.parsed(positions)
        return values[self._rows], is_text[self._rows]
