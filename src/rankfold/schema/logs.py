"""The front door for a log: a file, a frame or a part of either goes in, and coded rows and a summary come out.

Memory, disk and cluster differ only in where they keep the rows. The summaries of the parts add up to that of the
whole, on which `LogSummary.checked` then decides.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted, listed
from rankfold.errors import InputError
from rankfold.kernels.threads import map_blocks, slices
from rankfold.schema.ids import Ids, Numbering
from rankfold.schema.log_values import (
    AMOUNTS,
    CLICKS,
    LARGEST_RATING,
    RATINGS,
    ValueCounts,
    check_ratings,
    feedback_of,
    narrowed,
    tame_range,
)
from rankfold.schema.rating_times import WAYS, Tally, TimeReader
from rankfold.schema.roles import LogSettings, Roles, spelled_clicks

SIDES = "user", "item"
_FAINTEST = 1e-25  # sums of amounts stay positive and finite in float32


class LogSource(Protocol):
    roles: Roles

    def raw_batches(self) -> Iterator[Any]:
        """Frames or dicts of columns by role. Any values and weights are floats, and NaN where a row has none."""

    def describe(self) -> str: ...


class LogPiece(NamedTuple):
    """Rows in the log's order: int32 codes, and float32 or float64 values."""

    rows: Array
    cols: Array
    values: Array
    times: Array = np.empty(0)
    """Empty, unless they were read: `TIMES`, and later the one way of reading them that holds."""
    weights: Array = np.empty(0, np.float32)

    @classmethod
    def joined(cls, pieces: Sequence["LogPiece"]) -> "LogPiece":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def as_told(self, summary: "LogSummary") -> "LogPiece":
        """Less the rows that the summary has set apart. A click counts 1, and a weight multiplies an amount."""
        piece, (low, high) = self, summary.values.levels[[0, -1]]
        if summary.wild.total or summary.n_void:
            is_kept = (low <= self.values) & (self.values <= high)
            piece = LogPiece(*(column[is_kept] if len(column) else column for column in self))
        if summary.feedback == RATINGS:
            return piece._replace(values=piece.values.astype(summary.dtype, copy=False))
        values = np.ones(len(piece.rows), np.float32) if summary.feedback == CLICKS else piece.values
        values = values * piece.weights if len(piece.weights) else values
        return LogPiece(*piece[:2], values.clip(_FAINTEST, 1 / _FAINTEST).astype(summary.dtype), piece.times)


class LogSummary(NamedTuple):
    roles: Roles
    description: str = ""
    values: ValueCounts = ValueCounts()
    times: Tally = Tally()
    n_blank: int = 0
    """The rows that had no value, and were left out."""
    wild: ValueCounts = ValueCounts()
    """Once `checked`: the values that are not learned from, and are no longer among `values`."""
    n_void: int = 0
    """Once `checked`: the clicks or amounts of 0 or less, which show no interest."""
    feedback: str = RATINGS

    def followed_by(self, later: "LogSummary") -> "LogSummary":
        values, times = self.values.joined(later.values), self.times.followed_by(later.times)
        return LogSummary(
            self.roles, self.description or later.description, values, times, self.n_blank + later.n_blank
        )

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return self.values.dtype() if self.feedback == RATINGS else np.dtype(np.float32)

    @property
    def is_guess(self) -> bool:
        """Whether values were taken for something other than ratings, on their own showing."""
        told = self.roles.settings.feedback or self.roles.settings.usual_feedback
        return not told and (self.feedback == AMOUNTS or (self.feedback == CLICKS and "value" in self.roles.columns))

    def remembered(self) -> LogSettings:
        return replace(self.roles.remembered(), usual_feedback=self.feedback)

    @property
    def time_name(self) -> str | None:
        """The column that chooses between two ratings of one pair. Without one, the order of the rows does."""
        return self.times.way and self.roles.name("time")

    @property
    def unused(self) -> list[str]:
        used = [at for role, at in self.roles.columns.items() if self.time_name or role not in ("time", "clock")]
        return [name for at, name in enumerate(self.roles.names) if at not in used]

    def checked(self, earlier: ValueCounts | None = None) -> "LogSummary":
        """With its feedback told and wild values set apart. `earlier` are the values of a log that it continues."""
        roles, earlier = self.roles, earlier or ValueCounts()
        if not self.values.total:
            raise InputError(f"{roles.source} has no ratings to learn from. Check that it was exported in full.")
        if roles.settings.time is not None and not (self.time_name or self.times.is_ambiguous):
            raise InputError(f"{roles.place('time')} holds no times. Name a column of dates or numbers.")
        if abs(largest := max(self.values.levels[[0, -1]].tolist(), key=abs)) > LARGEST_RATING:
            limit = f"beyond the limit of {LARGEST_RATING:g}"
            raise InputError(f"{roles.place('value')} holds {largest:g}, {limit}. Correct it.")
        feedback = roles.settings.feedback or roles.settings.usual_feedback
        if (feedback := feedback or feedback_of(self.values, roles.named_feedback)) != RATINGS:
            return self._as_interactions(feedback)
        check_ratings(self.values, earlier, roles.settings.keep, roles.place("value"), roles.is_file)
        low, high = tame_range(self.values, earlier, roles.settings.keep)
        is_tame = (low <= self.values.levels) & (self.values.levels <= high)
        checked = self._replace(values=self.values.where(is_tame), wild=self.values.where(~is_tame))
        if not is_tame.any():
            raise InputError(f"There is no rating to add. {checked.wild_note()}")
        return checked

    def _as_interactions(self, feedback: str) -> "LogSummary":
        levels, place, settings = self.values.levels, self.roles.place("value"), self.roles.settings
        if feedback == CLICKS and not settings.feedback and (levels > 0).sum() > 1:
            raise InputError(
                f"{place} has several values, and the model was fitted on clicks. Fit all of the log afresh, or count "
                f"each row as a click with {spelled_clicks(self.roles.is_file)}."
            )
        is_one_value = feedback == CLICKS and len(levels) == 1 and not settings.usual_feedback
        values = self.values if is_one_value else self.values.where(levels > 0)
        if not values.total:
            raise InputError(f"{place} has no amount above 0, so nothing shows any interest.")
        return self._replace(values=values, n_void=self.values.total - values.total, feedback=feedback)

    def check_repeats(self, n_repeats: int) -> None:
        """Dates that read in two orders matter only where they must choose between two ratings."""
        if n_repeats and self.feedback == RATINGS and self.times.is_ambiguous:
            told = "--day-first or --month-first" if self.roles.is_file else "day_first=True or False"
            raise InputError(
                f"{self.roles.place('time')} has dates that may or may not start with the day, and they decide "
                f"which of two ratings of one pair is the later. Add {told}."
            )

    def wild_note(self) -> str:
        values = [f"{level:g} ({counted(count, 'row')})" for level, count in zip(*self.wild, strict=True)]
        return (
            f"Far from all other ratings, and not learned from: {listed(values)}. Correct such rows, or name a value "
            f"that is real with {'--keep' if self.roles.is_file else 'keep='}."
        )


class Intake:
    """Reads sources with the same roles. One that does not start at the top of the log needs its `first_time`."""

    summary: LogSummary

    def __init__(self, first_time: str | None = None) -> None:
        self._first_time = first_time

    def pieces(self, source: LogSource, *, timed: bool = True) -> Iterator[LogPiece]:
        """With provisional codes. Unless `timed`, times are only tallied."""
        if not hasattr(self, "summary"):
            self.summary, self._clock = LogSummary(source.roles), TimeReader(source.roles, self._first_time)
            self._numberings = [Numbering(side, as_text=source.roles.is_file) for side in SIDES]
        for batch in source.raw_batches():
            values = np.asarray(batch["value"]) if "value" in batch else np.ones(len(batch["user"]), np.float32)
            blank, weights = np.isnan(values), _weights(batch, source.roles)
            if weights is not None:
                blank |= weights == 0
            given = ~blank if blank.any() else slice(None)
            rows, cols = self._coded(batch, given)
            piece = LogPiece(rows, cols, narrowed(values[given]))
            if weights is not None:
                piece = piece._replace(weights=weights[given])
            if "time" in batch:
                times = self._clock.read(batch, given)
                piece = piece._replace(times=times) if timed else piece
            found = LogSummary(source.roles, values=ValueCounts.of(piece.values), n_blank=int(blank.sum()))
            self.summary = self.summary.followed_by(found)._replace(times=self._clock.tally)
            if len(rows):
                yield piece
        self.summary = self.summary._replace(description=source.describe())

    def ids(self) -> list[tuple[Ids, Array]]:
        """For users and for items: the ids, in a log's order, and the final code of each provisional one."""
        return [numbering.finish(ordered=True) for numbering in self._numberings]

    def _coded(self, batch: Mapping[str, Any], given: Array | slice) -> list[Array]:
        return map_blocks(lambda side: self._numberings[side].add(batch[SIDES[side]], given), range(2))


def _weights(batch: Any, roles: Roles) -> Array | None:
    if "weight" not in batch:
        return None
    weights = np.asarray(batch["weight"], float)
    if not (is_sound := (weights >= 0) & (weights <= LARGEST_RATING)).all():
        place = roles.place("weight") if "weight" in roles.columns else "sample_weight"
        raise InputError(f"{place} holds {weights[is_sound.argmin()]:g}. Every row needs a weight from 0 up.")
    return narrowed(weights)


class WholeLog(NamedTuple):
    users: Ids
    items: Ids
    entries: LogPiece
    """With final codes, and with times only if they can be read."""
    summary: LogSummary


def read_whole(source: LogSource, check_size: Callable[[int], object] = int) -> WholeLog:
    """Into memory. `check_size` is told the number of rows as it grows."""
    intake, columns = Intake(), {name: _Column() for name in ("rows", "cols", "values", "weights", WAYS[0])}
    for piece in intake.pieces(source):
        check_size(intake.summary.values.total)
        parts = piece._asdict() | {way: piece.times[way] if len(piece.times) else piece.times for way in WAYS}
        if WAYS[1] not in columns and not np.array_equal(parts[WAYS[0]], parts[WAYS[1]]):
            columns[WAYS[1]] = deepcopy(columns[WAYS[0]])
        for name, column in columns.items():
            column.extend(parts[name])
    rows, cols, values, weights, *times = (np.frombuffer(column.data, column.dtype) for column in columns.values())
    (users, user_table), (items, item_table) = intake.ids()
    for part in slices(len(rows), 1 << 16):
        rows[part], cols[part] = user_table.take(rows[part]), item_table.take(cols[part])
    way = intake.summary.times.way
    entries = LogPiece(rows, cols, values, times[0 if way == WAYS[0] else -1] if way else np.empty(0), weights)
    return WholeLog(users, items, entries, intake.summary)


class _Column:
    """Grows in place, where joining parts would briefly need twice the memory."""

    def __init__(self) -> None:
        self.data, self.dtype = bytearray(), np.dtype(np.int8)

    def extend(self, part: Array) -> None:
        if (dtype := np.result_type(self.dtype, part)) != self.dtype:
            self.data, self.dtype = bytearray(np.frombuffer(self.data, self.dtype).astype(dtype).data), dtype
        self.data += np.ascontiguousarray(part, dtype).data
