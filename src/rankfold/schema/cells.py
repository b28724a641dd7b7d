"""A table's measured cells as numbers: with gaps for its codes, its limits apart, and anything else refused."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.censoring import are_censored, read_limits
from rankfold.schema.codes import DASHES, Code, as_codes, is_code
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Censored

CodedColumns = dict[tuple[Code, ...], list[int]]
_MOST_READ = 16  # columns whose gaps are searched for dashes


class MeasuredCells(NamedTuple):
    values: Array
    """Finite floats, with NaN for gaps, and with its level's code for a word."""
    censored: Censored | None = None
    kept: Array | None = None
    """The cells that are NaN and yet are not to be filled, such as a word that is none of the levels."""

    def moved_to(self, places: Array) -> "MeasuredCells":
        """With each column at its new place."""
        values, censored, kept = self
        censored, order = censored and censored._replace(cols=places[censored.cols]), np.argsort(places)
        return MeasuredCells(values[:, order], censored, None if kept is None else kept[:, order])


def by_codes(codes: Sequence[tuple[Code, ...]]) -> CodedColumns:
    places = defaultdict(list)
    for place, own in enumerate(codes):
        if own:
            places[own].append(place)
    return places


def without_codes(table: Container, positions: Array, codes: CodedColumns) -> tuple[Array, Array]:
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


def split_limits(table: Container, positions: Array, values: Array, is_text: Array) -> tuple[Censored | None, Array]:
    """The censored cells, and the text that is left."""
    parts, rest = [], is_text
    for place in np.flatnonzero(is_text.any(0)).tolist() if _may_hold_any(is_text) else ():
        cells, rows = table.cells(int(positions[place])).cast(str), np.flatnonzero(is_text[:, place])
        if len(rows := rows[are_censored(cells.gather(rows))]):
            parts.append((rows, np.full(len(rows), place), *read_limits(cells.gather(rows), values[:, place])))
    if not parts:
        return None, rest
    censored, rest = Censored(*map(np.concatenate, zip(*parts, strict=True))), is_text.copy()
    rest[censored.rows, censored.cols] = False
    return censored, rest


def refuse_others(table: Container, positions: Array, values: Array, is_text: Array) -> None:
    """Text and infinity."""

    def first(cells: Array) -> tuple[str, str, int]:
        row, place = divmod(int(cells.argmax()), len(positions))
        return table.place(row, at := int(positions[place])), str(table.cells(at)[row])[:40], at

    if not values.size:
        return
    if _may_hold_any(is_text) and is_text.any():
        place, text, at = first(is_text)
        missing, ignore = table.spelled("missing", text), table.spelled("ignore", column=at)
        if text[:1] in "<>≤≥":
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


def refuse_nil_dashes(
    table: Container, positions: Array, values: Array, ends: Array, codes: Sequence[tuple[Code, ...]]
) -> None:
    """A dash may mean nil, if gaps are written otherwise and its column, with these `ends`, nears 0 but has none."""
    for place in np.flatnonzero((ends[0] > 0) & (ends[0] < ends[1] / 2))[:_MOST_READ].tolist():
        if not np.isnan(values[:, place]).any() or (cells := table.as_written(at := int(positions[place]))) is None:
            continue
        unsettled = [dash for dash in DASHES if dash not in codes[at]]
        if len(rows := cells.str.strip_chars().is_in(unsettled).arg_true()):
            if not any(_has_other_gaps(table, int(other)) for other in positions[:_MOST_READ]):
                return
            dash = cells[rows[0]].strip()
            raise InputError(
                f"{table.place(rows[0], at)} holds {dash!r}, which may mean nil: the column has no 0, and other gaps "
                f"are written otherwise. Put 0 in its place, or add {table.spelled('missing', dash)} if it is a gap."
            )


def _has_other_gaps(table: Container, at: int) -> bool:
    values, is_text = table.parsed(np.array([at]))
    n_dashes = 0 if (cells := table.as_written(at)) is None else cells.str.strip_chars().is_in(DASHES).sum()
    return bool(np.sum(np.isnan(values) & ~is_text) > n_dashes)


def _may_hold_any(mask: Array) -> bool:
    """A table of nothing but numbers has one False, broadcast, for the mask of its text."""
    return any(mask.strides)
