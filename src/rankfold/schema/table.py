"""What a table is: decided once from its cells and the user's settings, and applied to later rows.

schema = find_schema(table, DataSettings(missing=-200))
values = schema.values(later_table)
"""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import compress
from typing import Any, Literal

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.categories import level_codes, numbered_column, word_column
from rankfold.schema.cells import (
    CodedColumns,
    MeasuredCells,
    by_codes,
    refuse_nil_dashes,
    refuse_others,
    split_limits,
    without_codes,
)
from rankfold.schema.codes import as_codes, is_code, refuse_codes
from rankfold.schema.containers import Container, as_frame
from rankfold.schema.kinds import MEASURED, Column, Kind
from rankfold.schema.labels import find_labels
from rankfold.schema.limits import extremes
from rankfold.schema.measures import as_kind, number_columns
from rankfold.schema.settings import Codes, DataSettings

_PERCENTAGE_NAME = re.compile(r"(?i)%|percent|(?<![a-z])pct(?![a-z])")
_MOST_LISTED = 8
_LEVELLED = (Kind.BINARY, Kind.ORDINAL, Kind.CATEGORY)


@dataclass(frozen=True)
class Schema:
    """A record for each column of a table. Printed, it lists them."""

    columns: tuple[Column, ...]
    limits: Literal["refused", "filled", "kept"] = "refused"
    """What becomes of cells such as `<0.6`."""

    @cached_property
    def measured(self) -> Array:
        """The positions of the columns that a model sees."""
        return np.flatnonzero([column.kind in MEASURED for column in self.columns])

    @cached_property
    def left(self) -> dict[int, Kind]:
        """The kind of each other column, by position."""
        others = np.delete(np.arange(len(self.columns)), self.measured)
        return {at: self.columns[at].kind for at in others.tolist()}

    @cached_property
    def worded(self) -> dict[int, Column]:
        """The measured columns that hold words, by their places among the measured ones."""
        return {place: column for place, at in enumerate(self.measured.tolist()) if (column := self.columns[at]).labels}

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Of the measured columns. NaN leaves an end to `evident_bounds`."""
        low, high = np.array([self.columns[at].bounds for at in self.measured]).reshape(-1, 2).T
        return low, high

    def values(self, table: Container, positions: Array | None = None) -> Array:
        """The measured columns as finite floats, with NaN for gaps and codes. They may be at other `positions`."""
        return self.read(table, positions).values

    def read(self, table: Container, positions: Array | None = None) -> MeasuredCells:
        positions, worded = self.measured if positions is None else positions, self.worded
        numeric = np.delete(np.arange(len(positions)), list(worded)) if worded else slice(None)
        values, is_text = without_codes(table, positions[numeric], self._codes)
        censored = None
        if self.limits != "refused":
            censored, is_text = split_limits(table, positions[numeric], values, is_text)
        refuse_others(table, positions[numeric], values, is_text)
        if not worded and censored is None:
            return MeasuredCells(values)
        merged, kept = np.empty((len(values), len(positions))), np.zeros((len(values), len(positions)), bool)
        merged[:, numeric] = values
        for place, column in worded.items():
            merged[:, place], kept[:, place] = level_codes(table, int(positions[place]), column)
        if censored is not None:
            censored = censored._replace(cols=np.arange(len(positions))[numeric][censored.cols])
            kept[censored.rows, censored.cols] = self.limits == "kept"
        return MeasuredCells(merged, censored, kept if kept.any() else None)

    def with_kinds(self, kinds: Mapping[int, Kind]) -> "Schema":
        """With these columns set aside."""
        columns = (Column(old.name, kinds[at]) if at in kinds else old for at, old in enumerate(self.columns))
        return replace(self, columns=tuple(columns))

    def laid_over(self, table: Container, settings: DataSettings) -> "Schema":
        """For a later table, whose columns may be in another order. New ones are ignored, and new codes added."""
        known = {self.columns[at].name: kind for at, kind in self.left.items()}
        codes, columns = (
            settings.codes(table),
            [Column(title, known.get(title, Kind.IGNORED)) for title in table.titles],
        )
        for at, position in zip(self.measured, self.located(table), strict=True):
            columns[position] = replace(self.columns[at], missing=self.columns[at].missing + codes[position])
        return replace(self, columns=tuple(columns))

    def located(self, table: Container) -> Array:
        """The position in a later table of each measured column, by its name."""
        if len(table.names) == len(self.columns) and not table.has_labels:
            return self.measured
        places = defaultdict(list)
        for at, title in enumerate(table.titles):
            places[title].append(at)
        names = [self.columns[at].name for at in self.measured]
        if lacking := [name for name in names if not places[name]]:
            raise InputError(f"{table.source} has no column {lacking[0]!r}, which the model has. Add it, even empty.")
        return np.array([places[name].pop(0) if len(places[name]) > 1 else places[name][0] for name in names])

    def describe(self) -> list[str]:
        """A line on the columns that are left alone, if there are any."""
        left = [f"{self.columns[at].name} ({kind})" for at, kind in self.left.items() if not self.is_padding(at)]
        more = f", and {len(left) - _MOST_LISTED:,} more" * (len(left) > _MOST_LISTED)
        return [f"Left as they are: {', '.join(left[:_MOST_LISTED])}{more}."] * bool(left)

    def is_padding(self, at: int) -> bool:
        """Whether a column is unnamed and empty, as after a separator that ends each line."""
        return (self.columns[at].kind, self.columns[at].name) == (Kind.EMPTY, f"column {at + 1}")

    def gaps_left(self, table: Container) -> list[str]:
        """The columns that have gaps but were set aside unasked, each with its kind."""
        aside = (at for at, kind in self.left.items() if kind is not Kind.IGNORED and not self.is_padding(at))
        return [f"{self.columns[at].name} ({self.left[at]})" for at in aside if table.has_gaps(at)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.columns))

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # without what is cached

    def to_json(self) -> str:
        """With only what differs from the defaults."""
        defaults = {field.name: field.default for field in fields(Column)}
        records = [
            {name: value for name, default in defaults.items() if (value := getattr(column, name)) is not default}
            for column in self.columns
        ]
        return json.dumps(self.__getstate__() | {"columns": records})

    @classmethod
    def from_json(cls, text: str) -> "Schema":
        def tupled(record: dict[str, object]) -> dict[str, object]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}

        saved = json.loads(text, object_hook=tupled)
        columns = (Column(**record | {"kind": Kind(record.get("kind", Kind.AMOUNT))}) for record in saved["columns"])
        return cls(**saved | {"columns": tuple(columns)})

    @cached_property
    def _codes(self) -> CodedColumns:
        return by_codes([column.missing for at in self.measured.tolist() if not (column := self.columns[at]).labels])


def find_schema(table: Container, settings: DataSettings, *, stream: bool = False, mixed: bool = False) -> Schema:
    """Decide what each column is, and refuse a cell that is neither a measurement nor a gap.

    In a `stream`, a column that is empty so far may yet start, and a bad cell is refused when its row is reached.
    Only if `mixed` are categories and limits measurements, and are numbers told apart by kind.
    """
    codes, everything = settings.codes(table), np.arange(len(table.names))
    values, is_text = without_codes(table, everything, by_codes(codes))
    least, most = spans = extremes(values)
    told = settings.told_kinds(table) if mixed else {}
    kinds = _set_aside(table, settings, told, values, is_text, np.isnan(least), stream)
    measured = np.delete(everything, list(kinds))
    if len(measured) < len(everything):
        values, is_text = values.take(measured, 1), is_text[:, measured]
    if not stream:
        refuse_others(table, measured, values, split_limits(table, measured, values, is_text)[1] if mixed else is_text)
    refuse_nil_dashes(table, measured, values, spans[:, measured], codes)
    called = (measured + 1).tolist() if table.uses_flags else [table.names[at] for at in measured.tolist()]
    classes = [at for at, kind in told.items() if kind is Kind.CATEGORY]  # whose codes may lie anywhere
    keep = [*settings.kept, *spans[:, classes].flat]
    refuse_codes(values, keep, lambda row, at: table.place(row, measured[at]), flags=table.uses_flags, columns=called)

    ends = settings.ends(table, measured)
    named = [at for at, title in enumerate(table.titles) if names_a_percentage(title)] if table.has_labels else []
    for at in {*table.percentages, *named}:
        if np.isnan(ends[1, at]) and not (ends[0, at] > 100 or least[at] < 0 or most[at] > 100):
            ends[1, at] = 100
    columns = list(map(Column, table.titles))
    for at in {*kinds, *compress(range(len(codes)), codes)}:
        columns[at] = Column(table.titles[at], kinds.get(at, Kind.AMOUNT), missing=codes[at])
    for at in np.flatnonzero(~np.isnan(ends).all(0)).tolist():
        columns[at] = replace(columns[at], bounds=tuple(ends[:, at].tolist()))
    if not mixed:
        return Schema(tuple(columns))
    is_exact = np.isin(measured, [at for at, kind in table.stored.items() if kind is Kind.WHOLE])
    amounts = [columns[at] for at in measured.tolist()] if kinds else columns.copy()
    for place, column in number_columns(amounts, values, spans[:, measured], is_exact).items():
        columns[measured[place]] = column
    for at, said in told.items():
        if at not in kinds and isinstance(said, Kind):
            place = int(measured.searchsorted(at))
            columns[at] = as_kind(amounts[place], said, values[:, place], is_exact[place])
    for at, kind in kinds.items():
        if kind is Kind.TEXT and told.get(at) is not Kind.TEXT:
            columns[at] = word_column(table, at, codes[at], settings.kept, told.get(at))
        elif kind is Kind.ID and at not in told:
            columns[at] = numbered_column(table, at, columns[at])
    return Schema(tuple(columns), "kept" if "limits" in settings.kept else "filled")


def _set_aside(
    table: Container,
    settings: DataSettings,
    told: Mapping[int, Kind | list[str]],
    values: Array,
    is_text: Array,
    has_no_number: Array,
    stream: bool,
) -> dict[int, Kind]:
    """The columns that hold no measured numbers. Those of words are text, until they prove to be categories."""
    kinds = {at: Kind.TEXT if kind.is_measured else kind for at, kind in find_labels(table, values, is_text).items()}
    numeric = table.numeric() if isinstance(settings.ignore, list) and not (settings.ignore or table.uses_flags) else []
    for at in (*settings.positions(table, "use"), *numeric):
        kinds.pop(at, None)
    for at, kind in told.items():
        kinds.pop(at, None)
        is_worded = is_text[:, at].any() or table.stored.get(at) in (Kind.TEXT, Kind.CATEGORY, Kind.ORDINAL)
        if isinstance(kind, list) or not kind.is_measured or (is_worded and kind in _LEVELLED):
            kinds[at] = Kind.TEXT if isinstance(kind, list) or kind.is_measured else kind
    for at in np.flatnonzero(has_no_number).tolist():
        is_padding = table.has_labels and table.titles[at] == f"column {at + 1}" != table.titles[0]
        if (is_padding or not stream) and not is_text[:, at].any() and kinds.get(at) is not Kind.TEXT:
            kinds[at] = Kind.EMPTY
    for setting, kind in (("ignore", Kind.IGNORED), ("time_column", Kind.TIME), ("group_column", Kind.GROUP)):
        kinds |= dict.fromkeys(settings.positions(table, setting), kind)
    return kinds


def frame_matrix(X: Any, missing: Codes | Mapping[Hashable, Codes] = None, keep: Codes = None) -> Any:
    """A frame as floats, with every column in place and its codes settled as the estimators settle them.

    Anything else is a bare matrix, which may hold any value: it comes back as it is, unless `missing` is given.
    """
    if not (frame := as_frame(X)) and missing is None:
        return X
    if not (frame or (type(X) is np.ndarray and X.ndim == 2)):
        raise InputError("missing is for a frame or a dense matrix. Make the gaps NaN, or leave them out, instead.")
    table, settings = frame or Container(X), DataSettings(missing=missing, keep=keep)
    values = table.values(np.arange(len(table.names)))
    for codes, places in by_codes(settings.codes(table)).items():
        values = np.where(is_code(values, as_codes(codes)) & np.isin(range(values.shape[1]), places), np.nan, values)
    if frame and values.dtype.kind == "f":
        refuse_codes(values, settings.kept, table.place, flags=False, columns=table.names)
    return values


def names_a_percentage(name: str) -> bool:
    return bool(_PERCENTAGE_NAME.search(name))
