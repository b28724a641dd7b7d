"""A table's rows as a stream: the one path from cells to scores, under `StreamingPCA` and `rankfold track`.

What each column is gets decided from the opening rows, and is saved with the tracker's state.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rankfold.base.archive import read_archive, write_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.errors import InputError
from rankfold.schema.codes import refuse_codes
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Column, Kind
from rankfold.schema.limits import WIDEST_TABLE
from rankfold.schema.settings import DataSettings
from rankfold.streaming.tracker import Rows, Tracker

if TYPE_CHECKING:  # it loads polars, which a bare array can do without
    from rankfold.schema.summaries import Summaries
    from rankfold.schema.table import Schema

ARCHIVE_KIND = "stream"
OPENING_ROWS = 48  # by which columns are judged: a fixed number, so that a pipe is read as a file is


@dataclass
class TrackedTable:
    tracker: Tracker
    decided: "Schema | None" = None
    """None for a bare matrix about which nothing was said."""
    is_named: bool = False
    """Whether the columns' names are the user's own, by which a later table is matched."""
    _summaries: "Summaries | None" = None

    @classmethod
    def begin(
        cls,
        opening: Container,
        settings: DataSettings,
        *,
        is_named: bool,
        rank: int | None,
        half_life: float | None,
        standardize: bool,
    ) -> "TrackedTable":
        schema, width = None, opening.table.shape[1]
        kept = ["all"] if width > WIDEST_TABLE and not opening.has_labels else settings.kept
        if type(opening) is Container and settings.missing is None and settings.ignore is None:
            refuse_codes(opening.table, kept, opening.place, flags=False)
        else:
            from rankfold.schema.table import find_schema

            schema = find_schema(opening, replace(settings, keep=kept), stream=True)
            if (width := len(schema.measured)) < min(2, len(schema.columns) + opening.uses_flags):
                use = opening.spelled("use", column=next(iter(schema.left), 0))
                raise InputError(
                    f"{opening.source} has {width} of the two or more columns of measurements that are needed. "
                    f"{''.join(schema.describe())} Check how it was read, or name a measurement, as with {use}."
                )
        tracker = Tracker(width, rank=rank, half_life=half_life, standardize=standardize)
        tracker.keep = tuple(map(str, settings.kept))
        return cls(tracker, schema, is_named)

    @property
    def schema(self) -> "Schema":
        return self.decided or _plain_schema(np.arange(self.tracker.n_columns))

    def name_of(self, column: int) -> str | int:
        return self.decided.columns[self.decided.measured[column]].name if self.decided else int(column)

    def positions(self, table: Container, is_named: bool) -> Array:
        """Of the tracked columns in this table: by name, or else by place, with or without the labels."""
        schema, width = self.schema, len(table.names)
        if is_named and self.is_named:
            return schema.located(table)
        if width not in (len(schema.columns), len(schema.measured)):
            raise InputError(
                f"{table.source} has {width} columns, and the stream began with {len(schema.columns)}. "
                "Give it the same columns, or begin a new stream."
            )
        return schema.measured if width == len(schema.columns) else np.arange(width)

    def add_codes(self, table: Container, positions: Array, settings: DataSettings) -> None:
        """A value may be named as a gap, or as data, once it has turned up. It joins those named before."""
        self.tracker.keep = tuple(dict.fromkeys([*self.tracker.keep, *map(str, settings.kept)]))
        columns, codes = list((schema := self.schema).columns), settings.codes(table)
        for at, position in zip(schema.measured, positions, strict=True):
            if new := tuple(code for code in codes[position] if code not in columns[at].missing):
                columns[at] = replace(columns[at], missing=columns[at].missing + new)
        self.decided = replace(schema, columns=tuple(columns))

    def follow(self, rows: Rows, table: Container) -> tuple[Array, Array]:
        """The scores and fills of these values of the table. A row that sums up others has neither."""
        if (is_data := self._observations(rows, table)) is None:
            return self._follow(rows)
        scores, filled = np.full(len(rows), np.nan), rows.astype(float)
        if is_data.any():
            scores[is_data], filled[is_data] = self._follow(rows[is_data])
        return scores, filled

    def _observations(self, rows: Rows, table: Container) -> Array | None:
        """Which rows are no totals or averages, if some are. A text file's reader has left those out already."""
        if (labels := table.row_labels) is None:
            return None
        from rankfold.schema.summaries import Summaries

        self._summaries = self._summaries or Summaries()
        return ~found if (found := self._summaries.find(labels, rows.astype(float, copy=False))).any() else None

    def _follow(self, rows: Rows) -> tuple[Array, Array]:
        """`Tracker.follow`, with the fills of a percentage within 100 for as long as its values have been."""
        if self.decided is None or not (said := self.decided.bounds[1] == 100).any():
            return self.tracker.follow(rows)
        before, (scores, filled) = self._highest, self.tracker.follow(rows)
        highest = np.fmax.accumulate(np.vstack([before, rows]))[1:]
        self._highest = highest[-1]
        return scores, _capped(rows, filled, said, highest)

    @cached_property
    def _highest(self) -> Array:
        return self.tracker.subspace().highest if self.tracker.n_rows else np.full(self.tracker.n_columns, np.nan)

    def update(self, rows: Rows, table: Container) -> None:
        self.tracker.update(rows if (is_data := self._observations(rows, table)) is None else rows[is_data])
        self.__dict__.pop("_highest", None)

    def assess(self, rows: Array) -> tuple[Array, Array]:
        """As `follow`, with nothing taken in."""
        scores, filled = self.tracker.subspace().assess(rows)
        return scores, _capped(rows, filled, self.decided.bounds[1] == 100, self._highest) if self.decided else filled

    def save(self, path: PathLike) -> None:
        arrays = self.tracker.to_arrays()
        if schema := self.decided:
            arrays["schema"] = np.array(schema.to_json().encode())
            if self.is_named:
                arrays["names"] = [schema.columns[at].name for at in schema.measured]
        write_archive(path, ARCHIVE_KIND, arrays)

    @classmethod
    def load(cls, path: PathLike) -> "TrackedTable":
        with read_archive(path, ARCHIVE_KIND) as arrays:
            self = cls(Tracker.from_arrays(arrays), _saved_schema(arrays), "names" in arrays)
            if self.decided and len(self.decided.measured) != self.tracker.n_columns:
                raise ValueError("it describes other columns than it tracks")
        return self


def _capped(rows: Rows, filled: Array, is_percentage: Array, highest: Array) -> Array:
    is_within = is_percentage & (highest < 100.001)  # a state knows its extremes to float32
    return np.where(is_within & np.isnan(rows), np.minimum(filled, 100), filled)


def _saved_schema(arrays: Mapping[str, Array]) -> "Schema | None":
    """Version 1 has only the tracked columns' names, and from `track`, the place among them of each of the file's."""
    if "schema" in arrays:
        from rankfold.schema.table import Schema

        return Schema.from_json(arrays["schema"].item().decode())
    if not {"names", "columns"} & arrays.keys():
        return None
    in_order = np.arange(len(arrays["origin"]))
    places = arrays.get("columns", in_order)
    return _plain_schema(places if np.array_equal(places[places >= 0], in_order) else in_order, arrays.get("names"))


def _plain_schema(places: Array, names: Array | None = None) -> "Schema":
    from rankfold.schema.table import Schema, names_a_percentage

    def column(at: int, place: int) -> Column:
        name = f"column {at + 1}" if names is None or place < 0 else str(names[place])
        kind = Kind.IGNORED if place < 0 else Kind.AMOUNT
        return Column(name, kind, bounds=(np.nan, 100 if names_a_percentage(name) else np.nan))

    return Schema(tuple(column(at, place) for at, place in enumerate(places.tolist())))
