"""A file or folder of ratings, read a bounded part at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import Units, standard_units
from rankfold.data.entries.sharded import ShardedMatrix, pooled
from rankfold.errors import InputError
from rankfold.io.formats import parquet
from rankfold.io.numbering import Numbering
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader
from rankfold.io.streams import Format, Source, is_pipe
from rankfold.ratings.log import LARGEST_RATING, Log, suits_float32
from rankfold.ratings.scale.sharding import LogPiece, joined
from rankfold.schema.codes import refuse_codes
from rankfold.schema.rating_times import Tally, TimeReader, first_time

Parts = Sequence[parquet.ParquetPart | None]
"""None stands for the whole of an input that cannot be cut."""


class Notes(NamedTuple):
    """On some rows that were read."""

    n_read: int = 0
    is_float32: bool = True
    """Whether that loses nothing of any value."""
    units: Units = Units(0.0, 0.0)
    ends: tuple[float, float] = (math.inf, -math.inf)
    n_blank: int = 0
    times: Tally = Tally()
    description: str = ""
    value_place: str = ""
    time_name: str | None = None

    @classmethod
    def of(cls, values: Array) -> "Notes":
        ends = float(values.min()), float(values.max())
        return cls(len(values), values.dtype == np.float32, standard_units(values), ends)

    def followed_by(self, later: "Notes") -> "Notes":
        sizes = self.n_read, later.n_read
        return (self if self.description else later)._replace(
            n_read=sum(sizes),
            is_float32=self.is_float32 and later.is_float32,
            units=pooled([self.units, later.units], sizes) if all(sizes) else (self if self.n_read else later).units,
            ends=(min(self.ends[0], later.ends[0]), max(self.ends[1], later.ends[1])),
            n_blank=self.n_blank + later.n_blank,
            times=self.times.followed_by(later.times),
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        is_narrow = self.is_float32 or suits_float32(self.n_read, self.units.scale, self.ends)
        return np.dtype(np.float32 if is_narrow else np.float64)

    def check(self, name: str) -> None:
        if not self.n_read:
            raise InputError(f"{name} has no ratings. Check that it was exported in full.")
        if abs(largest := max(self.ends, key=abs)) > LARGEST_RATING:
            place = self.value_place or name
            raise InputError(f"{place} holds {largest:g}, beyond the limit of {LARGEST_RATING:g}. Correct it.")


class Request(NamedTuple):
    """What to read, and how."""

    path: Path
    options: ReadOptions
    columns: Mapping[str, Any]
    timed: bool = False

    def reader(self, part: parquet.ParquetPart | None = None) -> RatingsReader:
        return RatingsReader(self.path, self.options, part=part, timed=self.timed, **self.columns)

    def first_time(self) -> str | None:
        return first_time(frame["time"] for frame in self.reader().raw_batches())


def read_latest(read: Callable[[Request], tuple[Log, Notes]], request: Request) -> tuple[Log, Notes]:
    """Times matter only if a pair was rated twice, so they are read only then, if the input can be read again."""
    log, notes = read(request := request._replace(timed=is_pipe(request.path)))
    _refuse_codes(log.ratings, request.options, notes)
    if request.timed or not (log.repeats and notes.time_name):
        return log, notes
    del log
    return read(request._replace(timed=True))


class PieceReader:
    """The codes in its pieces are the provisional ones of `numberings`, for users and for items.

    One that does not start at the top of the input needs the `first_time` of the whole.
    """

    def __init__(self, request: Request, first_time: str | None = None) -> None:
        self._request, self._clock = request, TimeReader(first_time)
        self.numberings, self.notes = (Numbering(), Numbering()), Notes()

    def pieces(self, parts: Parts, size: float) -> Iterator[LogPiece]:
        """Of about `size` ratings each."""
        batches, held = [], 0
        for part in parts:
            for batch in self._batches(self._request.reader(part)):
                batches.append(batch)
                if (held := held + len(batch.values)) >= size:
                    yield joined(batches)
                    batches, held = [], 0
        if held:
            yield joined(batches)

    def _batches(self, reader: RatingsReader) -> Iterator[LogPiece]:
        users, items = self.numberings
        for frame in filter(len, reader.raw_batches()):
            values = frame["value"].to_numpy()
            with np.errstate(over="ignore"):
                values = short if np.array_equal(short := values.astype(np.float32), values) else values
            self.notes = self.notes.followed_by(Notes.of(values))
            piece = LogPiece(users.provisional(frame["user"]), items.provisional(frame["item"]), values)
            if "time" in frame.columns:
                piece = piece._replace(times=self._clock.read(frame["time"], reader.time_name))
            yield piece
        found = Notes(description=reader.describe(), value_place=reader.value_place, time_name=reader.time_name)
        self.notes = self.notes.followed_by(found._replace(n_blank=reader.n_blank))._replace(times=self._clock.tally)


def parquet_parts(path: Path) -> list[parquet.ParquetPart] | None:
    """None for any other input. A pipe is not opened."""
    if not parquet.is_folder(path):
        if is_pipe(path):
            return None
        if (source := Source(path)).format != Format.PARQUET or not source.is_plain_file:
            return None
    return parquet.parquet_parts(path)


def packed(parts: Sequence[parquet.ParquetPart], size: int) -> list[list[parquet.ParquetPart]]:
    """Tasks of `size` rows, in order: small files are put together and large ones cut."""
    tasks: list[list[parquet.ParquetPart]] = []
    room = 0
    for part in parts:
        while part.length:
            if not room:
                tasks.append([])
                room = size
            taken = min(part.length, room)
            tasks[-1].append(part._replace(length=taken))
            part, room = part._replace(first=part.first + taken, length=part.length - taken), room - taken
    return tasks


def _refuse_codes(matrix: ShardedMatrix, options: ReadOptions, notes: Notes) -> None:
    refuse_codes(matrix.survey.sample[:, None], options.keep, lambda *_: notes.value_place, matrix.survey.extremes)
