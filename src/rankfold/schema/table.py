"""What a table is: decided once from its cells and the user's settings, and applied to later rows.

schema = find_schema(table, DataSettings(missing=-200))
values = schema.values(later_table)
"""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.codes import Code, as_codes, is_code, refuse_codes
from rankfold.schema.containers import Container, as_frame
from rankfold.schema.kinds import Column, Kind
from rankfold.schema.labels import find_labels
from rankfold.schema.settings import Codes, DataSettings

_PERCENTAGE_NAME = re.compile(r"(?i)%|percent|(?<![a-z])pct(?![a-z])")
_MOST_LISTED = 8


@dataclass(frozen=True)
class Schema:
    """A record for each column of a table. Printed, it lists them."""

    columns: tuple[Column, ...]

    @cached_property
    def measured(self) -> Array:
        """The positions of the columns that a model sees."""
        return np.flatnonzero([column.kind.is_measured for column in self.columns])

    @cached_property
    def left(self) -> dict[int, Kind]:
        """The kind of each other column, by position."""
        return {at: column.kind for at, column in enumerate(self.columns) if not column.kind.is_measured}

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Of the measured columns. NaN leaves an end to `evident_bounds`."""
        low, high = np.array([self.columns[at].bounds for at in self.measured]).reshape(-1, 2).T
        return low, high

    def values(self, table: Container, positions: Array | None = None) -> Array:
        """The measured columns as finite floats, with NaN for gaps and codes. They may be at other `positions`."""
        positions = self.measured if positions is None else positions
        values, is_text = _without_codes(table, positions, self._codes)
        _refuse_others(table, positions, values, is_text)
        return values

    def located(self, table: Container) -> Array:
        """The position in a later table of each measured column, by its name."""
        places = defaultdict(list)
        for at, title in enumerate(table.titles):
            places[title].append(at)
        names = [self.columns[at].name for at in self.measured]
        if lacking := [name for name in names if not places[name]]:
            raise InputError(f"{table.source} has no column {lacking[0]!r}, which the model has. Add it, even empty.")
        return np.array([places[name].pop(0) if len(places[name]) > 1 else places[name][0] for name in names])

    def describe(self) -> list[str]:
        """A line on the columns that are left alone, if there are any. Unnamed empty ones are only padding."""
        left = [
            f"{self.columns[at].name} ({kind})"
            for at, kind in self.left.items()
            if (kind, self.columns[at].name) != (Kind.EMPTY, f"column {at + 1}")
        ]
        more = f", and {len(left) - _MOST_LISTED:,} more" * (len(left) > _MOST_LISTED)
        return [f"Left as they are: {', '.join(left[:_MOST_LISTED])}{more}."] * bool(left)

    def gaps_left(self, table: Container) -> list[str]:
        """The columns that have gaps but were set aside unasked, each with its kind."""
        aside = (at for at, kind in self.left.items() if kind is not Kind.IGNORED)
        return [f"{self.columns[at].name} ({self.left[at]})" for at in aside if table.has_gaps(at)]

    def __str__(self) -> str:
        return "\n".join(f"{column.name}: {column.kind}" for column in self.columns)

    def to_json(self) -> str:
        """With only what differs from the defaults."""
        defaults = {field.name: field.default for field in fields(Column)}
        records = [
            {name: value for name, default in defaults.items() if (value := getattr(column, name)) is not default}
            for column in self.columns
        ]
        return json.dumps({**{field.name: getattr(self, field.name) for field in fields(self)}, "columns": records})

    @classmethod
    def from_json(cls, text: str) -> "Schema":
        def tupled(record: dict[str, object]) -> dict[str, object]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}

        saved = json.loads(text, object_hook=tupled)
        columns = (Column(**record | {"kind": Kind(record.get("kind", Kind.AMOUNT))}) for record in saved["columns"])
        return cls(**saved | {"columns": tuple(columns)})

    @cached_property
    def _codes(self) -> dict[tuple[Code, ...], list[int]]:
        return _by_codes([self.columns[at].missing for at in self.measured])


def find_schema(table: Container, settings: DataSettings, *, stream: bool = False) -> Schema:
    """Decide what each column is, and refuse a cell that is neither a measurement nor a gap.

    In a `stream`, a column that is empty so far may yet start, and a bad cell is refused when its row is reached.
    """
    codes, everything = settings.codes(table), np.arange(len(table.names))
    values, is_text = _without_codes(table, everything, _by_codes(codes))
    least, most = np.fmin.reduce(values, initial=np.nan), np.fmax.reduce(values, initial=np.nan)
    kinds = {at: Kind.TEXT if kind.is_measured else kind for at, kind in find_labels(table, values, is_text).items()}
    for at in settings.positions(table, "use"):
        kinds.pop(at, None)
    for at in np.flatnonzero(np.isnan(least)).tolist():
        is_padding = table.has_labels and table.titles[at] == f"column {at + 1}" != table.titles[0]
        if (is_padding or not stream) and not is_text[:, at].any():
            kinds[at] = Kind.EMPTY
    for setting, kind in (("ignore", Kind.IGNORED), ("time_column", Kind.TIME), ("group_column", Kind.GROUP)):
        kinds |= dict.fromkeys(settings.positions(table, setting), kind)

    measured = np.setdiff1d(everything, np.array(list(kinds), int))
    if len(measured) < len(everything):
        values, is_text = values.take(measured, 1), is_text[:, measured]
    if not stream:
        _refuse_others(table, measured, values, is_text)
    called = (measured + 1).tolist() if table.uses_flags else [table.names[at] for at in measured]
    refuse_codes(
        values, settings.kept, lambda row, at: table.place(row, measured[at]), flags=table.uses_flags, columns=called
    )

    ends = settings.ends(table, measured)
    named = [at for at, title in enumerate(table.titles) if names_a_percentage(title)] if table.has_labels else []
    for at in {*table.percentages, *named}:
        if np.isnan(ends[1, at]) and not (ends[0, at] > 100 or least[at] < 0 or most[at] > 100):
            ends[1, at] = 100
    columns = [Column(title, kinds.get(at, Kind.AMOUNT), missing=codes[at]) for at, title in enumerate(table.titles)]
    for at in np.flatnonzero(~np.isnan(ends).all(0)).tolist():
        columns[at] = replace(columns[at], bounds=tuple(ends[:, at].tolist()))
    return Schema(tuple(columns))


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
    for codes, places in _by_codes(settings.codes(table)).items():
        values = np.where(is_code(values, as_codes(codes)) & np.isin(range(values.shape[1]), places), np.nan, values)
    if frame and values.dtype.kind == "f":
        refuse_codes(values, settings.kept, table.place, flags=False, columns=table.names)
    return values


def names_a_percentage(name: str) -> bool:
    return bool(_PERCENTAGE_NAME.search(name))


def _by_codes(codes: Sequence[tuple[Code, ...]]) -> dict[tuple[Code, ...], list[int]]:
    places = defaultdict(list)
    for place, own in enumerate(codes):
        if own:
            places[own].append(place)
    return places


def _without_codes(table: Container, positions: Array, codes: dict[tuple[Code, ...], list[int]]) -> tuple[Array, Array]:
    """`Container.parsed`, with gaps in place of the codes."""
    values, is_text = table.parsed(positions)
    if codes:
        values, is_text = values.copy(), is_text.copy()
    for own, places in codes.items():
        part = values[:, places]
        values[:, places] = np.where(is_code(part, as_codes(own)), np.nan, part)
        if words := [code for code in own if isinstance(code, str)]:
            for place in np.array(places)[is_text[:, places].any(0)]:
                cells = table.cells(int(positions[place])).cast(str).str.strip_chars().str.to_lowercase()
                is_text[:, place] &= ~cells.is_in(words).fill_null(False).to_numpy()
    return values, is_text


def _refuse_others(table: Container, positions: Array, values: Array, is_text: Array) -> None:
    """Text and infinity."""

    def first(cells: Array) -> tuple[str, str, int]:
        row, place = divmod(int(cells.argmax()), len(positions))
        return table.place(row, at := int(positions[place])), str(table.cells(at)[row])[:40], at

    if not values.size:
        return
    if any(is_text.strides) and is_text.any():
        place, text, at = first(is_text)
        missing, ignore = table.spelled("missing", text), table.spelled("ignore", column=at)
        if re.match(r"[<>≤≥]=? ?[0-9.,]", text):
            raise InputError(
                f"{place} holds {text!r}, a limit, which would not be respected. Put a number in its place, or add "
                f"{ignore} to leave the column as it is, or {missing} to treat it as a gap."
            )
        fault = ", which is not a percentage as the others are" if at in table.percentages else " among numbers"
        raise InputError(
            f"{place} holds {text!r}{fault}. Correct it; or add {missing} if it marks a gap, or {ignore} to "
            "leave the column as it is."
        )
    if np.isinf(np.fmin.reduce(values, axis=None)) or np.isinf(np.fmax.reduce(values, axis=None)):
        place, text, _ = first(np.isinf(values))
        raise InputError(
            f"{place} holds infinity. Correct it, or add {table.spelled('missing', text)} to make it a gap."
        )
