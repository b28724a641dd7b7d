"""Filling a table of any kind: what `LowRankImputer` and `rankfold fill` both do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.archive import read_archive, write_archive
from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.base.phrases import listed
from rankfold.errors import InputError
from rankfold.schema.arrangement import ArrangedTable, Arrangement, arrange
from rankfold.schema.cells import MeasuredCells
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Column, Kind
from rankfold.schema.settings import DataSettings
from rankfold.schema.table import Schema
from rankfold.tables.model import Seed, TableModel, fit_table
from rankfold.tables.storage import from_arrays, to_arrays

ARCHIVE_KIND = "imputer"


@dataclass(frozen=True)
class Imputation:
    """Each method takes a table's `ArrangedTable`, and answers in the shape of its measured columns.

    NaN marks a cell that is to stay as it is.
    """

    arrangement: Arrangement
    model: TableModel
    keep_absent: bool

    @classmethod
    def fit(
        cls,
        table: Container,
        schema: Schema,
        given: MeasuredCells,
        settings: DataSettings,
        *,
        time_series: bool | Literal["auto"],
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        places: Array | None = None,
        **options: Any,
    ) -> tuple["Imputation", ArrangedTable]:
        """If the rows are a sample, `places` says where each is in the whole. `options` are those of `fit_table`."""
        times, groups = (None if part is None else np.asarray(part) for part in (times, groups))
        arrangement, arranged = arrange(
            table, schema, given, settings, in_order=bool(time_series), times=times, groups=groups
        )
        arranged, marked = beside(arranged, times, groups), arrangement.marked
        if is_placed := places is not None and arranged.timeline.times is None and not arrangement.pivot:
            has_row = slice(None) if arranged.origins is None else arranged.origins[:, 0] >= 0
            arranged = beside(arranged, np.asarray(places, float)[has_row], None)
        low, high = np.full((2, len(arrangement.columns)), np.nan)
        for at, column in marked.items():
            low[at], high[at] = column.bounds
        model = fit_table(
            arranged.values,
            columns=arrangement.columns if marked else None,
            bounds=(low, high),
            time_series=time_series,
            **context(arranged),
            **options,
        )
        model = replace(model, step=None) if is_placed else model
        return cls(arrangement, model, bool(settings.keep_absent)), arranged

    def fill(self, arranged: ArrangedTable) -> Array:
        return self._finished(arranged, [self.model.fill(arranged.values, **context(arranged))])[0]

    def interval(self, arranged: ArrangedTable, level: float) -> list[Array]:
        return self._finished(arranged, self.model.interval(arranged.values, level=level, **context(arranged)))

    def sample(self, arranged: ArrangedTable, count: int, random_state: Seed) -> list[Array]:
        draws = self.model.sample(arranged.values, count, random_state=random_state, **context(arranged))
        return self._finished(arranged, draws)

    def probabilities(self, arranged: ArrangedTable) -> dict[int, Array]:
        """For each of the table's measured columns that has levels, by its place among them: a column for each."""
        found, schema = self.model.probabilities(arranged.values, **context(arranged)), self.arrangement.schema
        chances, pivot = {}, self.arrangement.pivot
        for place, at in enumerate(schema.measured):
            if not schema.columns[at].levels or (pivot and pivot.value == schema.columns[at].name):
                continue
            if arranged.origins is None:
                chances[place] = found[place]
            else:
                rows, cols = np.divmod(origins := arranged.origins[:, place], arranged.values.shape[1])
                chances[place] = np.where(origins[:, None] < 0, np.nan, found[cols[origins.argmax()]][rows])
        return chances

    def remarks(self, way_to_keep: str) -> list[str]:
        """What the user should know about gaps that are not missing at random."""
        columns, groups, lines = self.arrangement.columns, dict[tuple[int, str], list[str]](), []
        for at, by, level in self.arrangement.absences:
            name = columns[by].name if by is not None else " and ".join(self.arrangement.timeline.group_names)
            spelled = str(level) if by is None else columns[by].spelled(float(level))
            groups.setdefault((at, name or "the group"), []).append(spelled)
        absent = [
            f"{columns[at].name} where {by} is {listed(levels, 3).replace(', ', ' or ')}"
            for (at, by), levels in groups.items()
        ]
        if absent:
            outcome = (
                "Those gaps are kept."
                if self.keep_absent
                else f"Those fills are guesses; {way_to_keep} leaves the gaps."
            )
            lines.append(f"Never observed: {listed(absent, 5)}. {outcome}")
        if floors := [columns[at].name for at in self.model.validation.floor_columns]:
            lines.append(
                f"The gaps appear to lie under a floor of detection, and are filled low, in: {listed(floors)}."
            )
        return lines

    def wild_cells(self, arranged: ArrangedTable) -> Array:
        """The row and column of each value in a later table that lies beyond the fences."""
        wild = self.model.fences.wild(arranged.values)
        return np.argwhere(wild) if wild.any() else np.empty((0, 2), int)

    def save(self, path: PathLike) -> None:
        record = np.frombuffer(self.arrangement.to_json().encode(), np.uint8)
        write_archive(path, ARCHIVE_KIND, {"schema": record, "keep_absent": self.keep_absent, **to_arrays(self.model)})

    @classmethod
    def load(cls, path: PathLike) -> "Imputation":
        with read_archive(path, ARCHIVE_KIND) as arrays:
            arrangement = Arrangement.from_json(arrays["schema"].tobytes().decode())
            return cls(arrangement, from_arrays(arrays), bool(arrays["keep_absent"]))

    def _finished(self, arranged: ArrangedTable, copies: Sequence[Array]) -> list[Array]:
        values = arranged.values
        whole = [at for at, column in self.arrangement.marked.items() if _is_rounded_here(column)]
        absences = self.arrangement.absences if self.keep_absent else ()
        # By the best fill of the group, so that every copy has the same gaps.
        best = self.model.fill(values, **context(arranged)) if absences else values
        labels = np.asarray(arranged.timeline.groups if absences else None).astype(str)
        for copy in copies:
            if np.isnan(copy).any():
                raise InputError("The fit broke down, and gives no fills. Check the table's largest values.")
            copy[:, whole] = np.where(np.isnan(values[:, whole]), np.rint(copy[:, whole]), copy[:, whole])
            for at, by, level in absences:
                is_member = labels == level if by is None else abs(best[:, by] - float(level)) < 0.5
                copy[np.isnan(values[:, at]) & is_member, at] = np.nan
        return list(map(arranged.restored, copies))


def beside(arranged: ArrangedTable, times: ArrayLike | None, groups: ArrayLike | None) -> ArrangedTable:
    """With the times and groups that the user gives beside the table."""
    timeline = arranged.timeline
    timeline = timeline if times is None else timeline._replace(times=np.asarray(times), is_dated=False)
    return arranged._replace(timeline=timeline if groups is None else timeline._replace(groups=np.asarray(groups)))


def context(arranged: ArrangedTable) -> dict[str, Any]:
    """What the model is told besides the values."""
    return {"times": arranged.timeline.moments, "groups": arranged.timeline.groups, "censored": arranged.censored}


def _is_rounded_here(column: Column) -> bool:
    """The model knows these kinds, but not that they are stored as whole numbers."""
    return column.kind in (Kind.ANGLE, Kind.TOTAL) and not column.keeps_mean
