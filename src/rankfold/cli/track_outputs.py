"""Where `rankfold track` writes: one run at a time, and after the rows of the runs that it goes on from."""

import gzip
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, cast

from rankfold.base.atomic import open_private, replacing
from rankfold.cli.console import check_outputs
from rankfold.errors import InputError
from rankfold.io.scored_rows import ScoredRows
from rankfold.io.streams import Format, Source, format_named, is_pipe, is_standard, writing
from rankfold.streaming.table import ARCHIVE_KIND


class TrackOutputs(NamedTuple):
    rows: Path
    state: Path | None
    components: Path | None
    live: bool
    """Whether rows appear as they are written. Otherwise their file takes its name when the run ends."""

    @contextmanager
    def opened(self, writer: ScoredRows) -> Iterator[IO[bytes]]:
        """The file for the rows. A state stands for the earlier ones, so with it they stay."""
        path, is_packed = self.rows, self.rows.suffix.lower() == ".gz"
        appends = bool(
            self.state and self.state.exists() and not is_pipe(path) and path.exists() and path.stat().st_size
        )
        if appends and not writer.continues(next(Source(path).blocks)):
            raise InputError(
                f"{path} has other columns than this run writes, so its rows cannot be added to. Name another output."
            )
        with ExitStack() as stack:
            if is_standard(path) or not (self.live or appends):
                file: IO[bytes] = stack.enter_context(writing(path))
            elif self.live:
                file = stack.enter_context(open_private(path, "ab" if appends else "wb"))
            else:
                shutil.copyfile(path, scratch := stack.enter_context(replacing(path)))
                file = cast(IO[bytes], stack.enter_context((gzip.open if is_packed else open)(scratch, "ab")))
            newline = writer.dialect.encode(writer.dialect.newline, first=False)
            if appends and not is_packed and not _ends_with(path, newline[-1:]):  # a killed run may leave half a line
                file.write(newline)
            yield file


@contextmanager
def claimed(source: Path, rows: Path, state: Path | None, components: Path | None) -> Iterator[TrackOutputs]:
    """Check the outputs, and keep other runs from the rows and the state until the block ends."""
    check_outputs((rows, (state, ARCHIVE_KIND), components), source)
    if state and is_standard(state):
        raise InputError("--state is read as well as written, so it cannot be -. Name a file.")
    if format_named(rows) != Format.TEXT:
        raise InputError(f"Cannot write {rows} row by row. Name a text file: .csv, .tsv or .csv.gz.")
    with ExitStack() as locks:
        for path in (rows, state):
            if path and not is_pipe(path):
                locks.enter_context(_locked(path))
        live = is_standard(rows) or (is_pipe(source) and rows.suffix.lower() != ".gz")
        yield TrackOutputs(rows, state, components, live)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """By a file beside it, since the file itself is replaced. The system frees the lock of a run that is killed."""
    from filelock import FileLock, Timeout

    marker = path.resolve().with_name(f".{path.resolve().name}.lock")
    try:
        lock = FileLock(marker).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run of track is writing {path}. Stop it first, or name another file.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release instead
                marker.unlink()


def _ends_with(path: Path, end: bytes) -> bool:
    with path.open("rb") as file:
        file.seek(-len(end), os.SEEK_END)
        return file.read() == end
