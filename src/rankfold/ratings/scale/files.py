"""A file or folder of ratings, read a bounded part at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rankfold.io.formats import parquet
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader
from rankfold.io.streams import Format, Source, is_pipe
from rankfold.ratings.log import Log
from rankfold.schema.log_values import RATINGS
from rankfold.schema.logs import Intake, LogPiece
from rankfold.schema.rating_times import first_time

_BYTES_OF_TIMES = 24  # while the times are read and dealt
_BYTES_OF_WEIGHTS = 24  # in the shard, its copy for the trial fit, and both groupings

Parts = Sequence[parquet.ParquetPart | None]
"""None stands for the whole of an input that cannot be cut."""


class Request(NamedTuple):
    """What to read, and how."""

    path: Path
    options: ReadOptions
    columns: Mapping[str, Any]
    timed: bool = False
    """Whether the times are kept with the ratings, and not only tallied."""

    @property
    def extra_bytes(self) -> int:
        """For each rating, on disk or on workers."""
        return self.timed * _BYTES_OF_TIMES + (self.columns.get("weight") is not None) * _BYTES_OF_WEIGHTS

    def reader(self, part: parquet.ParquetPart | None = None) -> RatingsReader:
        return RatingsReader(self.path, self.options, part=part, **self.columns)

    def first_time(self) -> str | None:
        return first_time(reader.raw_batches()) if "time" in (reader := self.reader()).roles.columns else None

    def pieces(self, intake: Intake, parts: Parts, size: float) -> Iterator[LogPiece]:
        """Of about `size` ratings each."""
        batches, n_rows = [], 0
        for part in parts:
            for batch in intake.pieces(self.reader(part), timed=self.timed):
                batches.append(batch)
                if (n_rows := n_rows + len(batch.values)) >= size:
                    yield LogPiece.joined(batches)
                    batches, n_rows = [], 0
        if n_rows:
            yield LogPiece.joined(batches)


def read_latest(read: Callable[[Request], Log], request: Request) -> Log:
    """Times matter only if a pair was rated twice, so they are kept only then, if the input can be read again."""
    log = read(request := request._replace(timed=is_pipe(request.path)))
    if request.timed or not (log.repeats and log.feedback == RATINGS and log.summary and log.summary.time_name):
        return log
    del log
    return read(request._replace(timed=True))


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
