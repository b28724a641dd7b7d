"""From a table of any kind to the matrix that is filled, and back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.schema.cells import MeasuredCells
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Censored, Column, Kind
from rankfold.schema.limits import extremes
from rankfold.schema.long_tables import Pivot, find_pivot
from rankfold.schema.measures import Absence, constant_within, find_absences, number_columns, with_totals
from rankfold.schema.settings import DataSettings
from rankfold.schema.summaries import typed_summaries
from rankfold.schema.table import Schema
from rankfold.schema.timeline import Timeline, find_timeline
from rankfold.schema.views import SomeRows

_MOST_DUMMIES = 20  # series, beyond which the column that names them is no predictor


class ArrangedTable(NamedTuple):
    """A table as the model sees it."""

    given: MeasuredCells
    """The table's own measured columns."""
    values: Array
    censored: Censored | None
    timeline: Timeline
    origins: Array | None
    """For each cell of `given`, its flat position in `values`, or -1. None if the two are the same."""

    def restored(self, matrix: Array) -> Array:
        """From the shape of `values` to that of `given`. NaN is left in each cell that is not to change."""
        if self.origins is not None:
            given = self.given.values
            matrix = np.where(np.isnan(given) & (self.origins >= 0), matrix.ravel()[self.origins], given)
        return matrix if self.given.kept is None else np.where(self.given.kept, np.nan, matrix)

    def cell(self, cell: Array) -> tuple[int, int]:
        """The cell of `given` that one of `values` came from."""
        row, col = cell.tolist()
        if self.origins is None:
            return row, col
        return divmod(int(np.argmax(self.origins == row * self.values.shape[1] + col)), self.origins.shape[1])


@dataclass(frozen=True)
class Arrangement:
    """All that was decided about a table that is to be filled. `columns` are those of the matrix."""

    schema: Schema
    columns: Sequence[Column]
    timeline: Timeline
    pivot: Pivot | None
    absences: Sequence[Absence]
    is_named: bool
    """Whether the columns have names, or only positions."""

    @cached_property
    def marked(self) -> dict[int, Column]:
        """The columns that are more than plain amounts. A wide table has few."""
        plain = Column("")
        return {
            at: column
            for at, column in enumerate(self.columns)
            if column.kind is not plain.kind or column.per_subject or column.bounds is not plain.bounds
        }

    def read(self, table: Container, given: MeasuredCells) -> ArrangedTable:
        """A later table, of which `Schema.read` has `given` the cells."""
        arranged, rows = _as_matrix(table, self.schema, given, self.pivot)
        return _with_limits(arranged, self.columns)._replace(timeline=self.timeline.of(rows))

    def to_json(self) -> str:
        columns = self.pivot and Schema(tuple(self.columns)).to_json()
        return json.dumps([self.schema.to_json(), columns, self.timeline, self.pivot, self.absences, self.is_named])

    @classmethod
    def from_json(cls, text: str) -> "Arrangement":
        schema, wide, timeline, pivot, absences, is_named = json.loads(text)
        schema = Schema.from_json(schema)
        columns = Schema.from_json(wide).columns if pivot else [schema.columns[at] for at in schema.measured.tolist()]
        return cls(
            schema, columns, Timeline(*timeline), pivot and Pivot(*pivot), [Absence(*a) for a in absences], is_named
        )


def arrange(
    table: Container,
    schema: Schema,
    given: MeasuredCells,
    settings: DataSettings,
    *,
    in_order: bool,
    times: Array | None = None,
    groups: Array | None = None,
) -> tuple[Arrangement, ArrangedTable]:
    """Decide how the rows belong together. If they may be `in_order`, their times and series are looked for.

    `times` and `groups` are those that the user gives beside the table.
    """
    pivot = None
    if times is None and groups is None and (long := find_pivot(table, schema, given.values)):
        pivot, (variable, *others) = long
        schema = schema.with_kinds({variable: Kind.VARIABLE} | dict.fromkeys(others, Kind.TEXT))
        given = schema.read(table)
    arranged, rows = _as_matrix(table, schema, given, pivot)
    columns, values = [schema.columns[at] for at in schema.measured.tolist()], arranged.values
    if pivot:
        value = columns.pop([column.name for column in columns].index(pivot.value))
        is_exact = np.full(len(pivot.variables), table.stored.get(table.position_of(pivot.value)) is Kind.WHOLE)
        variables = [Column(name, bounds=value.bounds) for name in pivot.variables]
        found = number_columns(variables, wide := values[:, len(columns) :], extremes(wide), is_exact)
        columns += [found.get(at, column) for at, column in enumerate(variables)]

    judged = values[:, [at for at, column in enumerate(columns[:64]) if not column.is_class][:16] * table.has_labels]
    timeline = find_timeline(rows, schema, judged, settings, wanted=in_order and times is None)
    if timeline.groups is None and groups is None and table.has_labels:
        timeline = _with_subjects(rows, schema, values, timeline)
    many = [table.position_of(name) for name in timeline.group_names if timeline.times is not None and not pivot]
    if many := [at for at in many if len(schema.columns[at].levels) > _MOST_DUMMIES and not table.has_gaps(at)]:
        schema = schema.with_kinds(dict.fromkeys(many, Kind.GROUP))
        arranged = _as_matrix(table, schema, schema.read(table), None)[0]
        columns, values = [schema.columns[at] for at in schema.measured.tolist()], arranged.values

    times, groups = timeline.times if times is None else times, timeline.groups if groups is None else groups
    # One of the wrong length is refused by the model.
    labels = groups.astype(str) if groups is not None and groups.shape == values.shape[:1] else None
    series = None if labels is None else np.unique(labels, return_inverse=True)[1]
    told = {table.titles[at] for at in settings.told_kinds(table)}
    if series is not None:
        for at in np.flatnonzero(constant_within(values, series)).tolist():
            columns[at] = replace(columns[at], per_subject=columns[at].name not in told)
    if in_order and (times is None or times.shape == values.shape[:1]):
        order = np.arange(len(values)) if times is None else np.argsort(times, kind="stable")
        series = np.zeros(len(values), np.int8) if series is None else series
        order = order[np.argsort(series[order], kind="stable")]
        columns = with_totals(columns, values, order, series[order], told)
    if (censored := arranged.censored) is not None:
        for at in np.unique(censored.cols[~censored.above]).tolist():
            stated = np.fmin.reduce(censored.limits[(censored.cols == at) & ~censored.above])
            columns[at] = replace(
                columns[at], limit=float(np.fmin.reduce(values[:, at]) if np.isnan(stated) else stated)
            )
    if not pivot and (in_order or series is not None or censored is not None):
        decided = dict(zip(schema.measured.tolist(), columns, strict=True))
        schema = replace(schema, columns=tuple(decided.get(at, column) for at, column in enumerate(schema.columns)))
    remembered = timeline._replace(times=None, groups=None)
    absences = find_absences(columns, values, labels)
    arrangement = Arrangement(schema, columns, remembered, pivot, absences, table.has_labels)
    return arrangement, _with_limits(arranged, columns)._replace(timeline=timeline)


def _as_matrix(
    table: Container, schema: Schema, given: MeasuredCells, pivot: Pivot | None
) -> tuple[ArrangedTable, Container]:
    """With no timeline yet; and the table's row for each of the matrix's."""
    values, censored = given.values, given.censored
    if pivot:
        rows, codes = pivot.places(table)
        value = [schema.columns[at].name for at in schema.measured.tolist()].index(pivot.value)
        shape = rows.max() + 1, values.shape[1] - 1 + len(pivot.variables)
        cols = np.arange(values.shape[1])
        origins = rows[:, None] * shape[1] + cols - (cols > value)
        origins[:, value] = np.where(codes < 0, -1, rows * shape[1] + values.shape[1] - 1 + codes)
        chosen = np.unique(rows, return_index=True)[1]
    elif (is_summary := typed_summaries(table.row_labels, values)) is not None:
        chosen = np.flatnonzero(~is_summary)
        shape, origins = (len(chosen), values.shape[1]), np.full(values.shape, -1)
        origins[chosen] = np.arange(shape[0] * shape[1]).reshape(shape)
    else:
        return ArrangedTable(given, values, censored, Timeline(), None), table
    matrix, is_given = np.full(shape, np.nan), (origins >= 0) & ~np.isnan(values)
    matrix.put(origins[is_given], values[is_given])
    if censored is not None:
        places = origins[censored.rows, censored.cols]
        kept = (places >= 0) & np.isnan(matrix.take(places))
        rows, cols = np.divmod(places[kept], shape[1])
        censored = Censored(rows, cols, censored.limits[kept], censored.above[kept])
    return ArrangedTable(given, matrix, censored, Timeline(), origins), SomeRows(table, chosen)


def _with_subjects(table: Container, schema: Schema, values: Array, timeline: Timeline) -> Timeline:
    """With the first id that several rows share, if a column with gaps is constant within it."""
    ids = [at for at, kind in schema.left.items() if kind is Kind.ID]
    ids += [at for at in schema.measured.tolist() if len(schema.columns[at].labels) > _MOST_DUMMIES]
    for at in ids[:4]:
        if (cells := table.cells(at).cast(pl.String)).n_unique() > len(values) / 2 or table.has_gaps(at):
            continue
        if (constant_within(values, cells.rank("dense").to_numpy().astype(int)) & np.isnan(values).any(0)).any():
            return timeline._replace(groups=cells.to_numpy(), group_names=[table.titles[at]])
    return timeline


def _with_limits(arranged: ArrangedTable, columns: Sequence[Column]) -> ArrangedTable:
    """With the column's limit for each cell such as `ND`. Where it has none, the cell is a plain gap."""
    if (censored := arranged.censored) is None:
        return arranged
    usual = np.array([column.limit for column in columns])[censored.cols]
    limits = np.where(np.isnan(censored.limits), usual, censored.limits)
    return arranged._replace(censored=Censored(*(part[~np.isnan(limits)] for part in censored._replace(limits=limits))))
