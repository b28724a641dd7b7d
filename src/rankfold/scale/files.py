"""A file or folder of ratings, read a bounded part at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankfold.errors import InputError
from rankfold.io import binary
from rankfold.io.codes import refuse_codes
from rankfold.io.numbering import Numbering
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader
from rankfold.io.streams import Format, Source, is_pipe
from rankfold.problems.sharded import ShardedMatrix
from rankfold.ratings.log import LARGEST_RATING
from rankfold.scale.sharding import Piece, joined

Parts = Sequence[binary.ParquetPart | None]
"""None stands for the whole of an input that cannot be cut."""


class Notes(NamedTuple):
    """On some rows that were read."""

    n_read: int = 0
    dtype: np.dtype[Any] = np.dtype(np.float32)
    """float32, if that loses nothing of any value."""
    n_blank: int = 0
    description: str = ""
    value_place: str = ""

    def followed_by(self, later: "Notes") -> "Notes":
        dtype = np.promote_types(self.dtype, later.dtype)
        wording = (self if self.description else later)[3:]
        return Notes(self.n_read + later.n_read, dtype, self.n_blank + later.n_blank, *wording)

    def check_any(self, name: str) -> None:
        if not self.n_read:
            raise InputError(f"{name} has no ratings. Check that it was exported in full.")


class PieceReader:
    """The codes in its pieces are the provisional ones of `numberings`, for users and for items."""

    def __init__(self, path: Path, options: ReadOptions, columns: Mapping[str, Any]) -> None:
        self._path, self._options, self._columns = path, options, columns
        self.numberings, self.notes = (Numbering(), Numbering()), Notes()

    def pieces(self, parts: Parts, size: float) -> Iterator[Piece]:
        """Of about `size` ratings each."""
        batches, held = [], 0
        for part in parts:
            for batch in self._batches(RatingsReader(self._path, self._options, part=part, **self._columns)):
                batches.append(batch)
                if (held := held + len(batch.values)) >= size:
                    yield joined(batches)
                    batches, held = [], 0
        if held:
            yield joined(batches)

    def _batches(self, reader: RatingsReader) -> Iterator[Piece]:
        users, items = self.numberings
        for frame in reader.raw_batches():
            values = frame["value"].to_numpy()
            with np.errstate(over="ignore"):
                values = short if np.array_equal(short := values.astype(np.float32), values) else values
            self.notes = self.notes.followed_by(Notes(len(values), values.dtype))
            yield Piece(users.provisional(frame["user"]), items.provisional(frame["item"]), values)
        found = Notes(n_blank=reader.n_blank, description=reader.describe(), value_place=reader.value_place)
        self.notes = self.notes.followed_by(found)


def parquet_parts(path: Path) -> list[binary.ParquetPart] | None:
    """None for any other input. A pipe is not opened."""
    if not binary.is_folder(path):
        if is_pipe(path):
            return None
        if (source := Source(path)).format != Format.PARQUET or not source.is_plain_file:
            return None
    return binary.parquet_parts(path)


def packed(parts: Sequence[binary.ParquetPart], size: int) -> list[list[binary.ParquetPart]]:
    """Tasks of `size` rows, in order: small files are put together and large ones cut."""
    tasks: list[list[binary.ParquetPart]] = []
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


def check_values(matrix: ShardedMatrix, options: ReadOptions, notes: Notes) -> None:
    """Refuse what a read into memory does: a vast rating, or a code for "missing" such as -999."""
    if abs(largest := max(matrix.survey.extremes, key=abs)) > LARGEST_RATING:
        raise InputError(f"{notes.value_place} holds {largest:g}, beyond the limit of {LARGEST_RATING:g}. Correct it.")
    refuse_codes(matrix.survey.sample[:, None], options, lambda *_: notes.value_place, matrix.survey.extremes)
