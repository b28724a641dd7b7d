"""What commands share: messages and progress on standard error, and the guard on output paths."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, TextIO

import typer

from rankfold.base.atomic import check_writable, note_input
from rankfold.errors import InputError

Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, or cuda for a GPU; cuda:1 chooses among several.")]
TABLE, PAGE = "table", "report"
Planned = Path | tuple[Path | None, str] | None
"""An output. Unless it is a table, a picture or a video, it comes with `PAGE` or the kind of archive that it is."""
_OTHER_FORMATS = {
    *(".xls", ".xlsb", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".orc", ".avro", ".h5", ".hdf5", ".mat"),
    *(".sav", ".dta", ".rds", ".pkl", ".pickle", ".zip", ".bz2", ".xz", ".zst", ".7z"),
}


def say(*lines: str) -> None:
    """Tell the user, on standard error, since standard output may be carrying the data."""
    typer.echo("\n".join(lines), err=True)


def wrote(*outputs: Path | None) -> str:
    return f"Wrote {', '.join('standard output' if str(path) == '-' else str(path) for path in outputs if path)}."


@contextmanager
def progress(description: str, total: float | None = None, *, counted: bool = True) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, and nothing when piped. Yields `advance`, which also serves as a solver's callback."""
    if not sys.stderr.isatty():
        yield lambda *_, **__: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    count = [MofNCompleteColumn()] * counted
    columns = TextColumn("{task.description}", markup=False), BarColumn(), *count, TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda *_, by=1: bar.advance(task, by)


def reading() -> AbstractContextManager[object]:
    """A bar that moves while a file is read. Its length in rows is not known beforehand."""
    return progress("Reading", counted=False)


def check_output(output: Planned, *inputs: Path) -> None:
    check_outputs([output], *inputs)


def check_outputs(outputs: Iterable[Planned], *inputs: Path) -> None:
    """Before any work: refuse an output that cannot be written, or that would destroy something.

    Whatever the command writes from here on is no more readable than these inputs.
    """
    statuses = [status for source in inputs for status in _statuses(source)]
    for status in statuses:
        note_input(status)
    pairs = (output if isinstance(output, tuple) else (output, TABLE) for output in outputs)
    planned = [(path, kind) for path, kind in pairs if path]
    for path, kind in planned:
        if str(path) == "-":
            if any(_is_among(shown, statuses) for shown in _status_of(sys.stdout) if stat.S_ISREG(shown.st_mode)):
                raise InputError("Standard output goes to an input, which would be garbled. Send it to another file.")
            continue
        check_writable(path)
        if path.suffix.lower() in _OTHER_FORMATS - {source.suffix.lower() for source in inputs}:  # text named .xls
            raise InputError(
                f"Cannot write {path}: rankfold writes no {path.suffix} files. "
                "A table can be .csv, .tsv, .xlsx or .parquet, each also with .gz, and a model is .npz."
            )
        if path.is_file():
            _check_replaceable(path, kind, statuses)
    if len({path.resolve() for path, _ in planned}) < len(planned):
        raise InputError("Two outputs have the same name, and one would be lost. Give them names of their own.")


def _statuses(source: Path) -> list[os.stat_result]:
    """Of every file that an input stands for. One that is absent is reported when it is read."""
    if source.is_dir():
        from rankfold.io.formats.parquet_folder import parquet_files

        return [path.stat() for path in (source, *parquet_files(source))]
    return _status_of(sys.stdin if str(source) == "-" else source)


def _status_of(file: Path | TextIO) -> list[os.stat_result]:
    with suppress(OSError):
        return [file.stat() if isinstance(file, Path) else os.fstat(file.fileno())]
    return []


def _is_among(status: os.stat_result, others: list[os.stat_result]) -> bool:
    return any(os.path.samestat(status, other) for other in others)


def _check_replaceable(path: Path, kind: str, inputs: list[os.stat_result]) -> None:
    """An output replaces only an earlier output: never an input, nor a file of another kind."""
    if _is_among(old := path.stat(), inputs):
        raise InputError(f"{path} is also an input, and would be lost. Name another output.")
    if old.st_size and not _is_of_kind(path, kind):
        named = f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"
        raise InputError(f"{path} was not saved by rankfold as {named}, and would be lost. Name another file.")


def _is_of_kind(path: Path, kind: str) -> bool:
    from zipfile import BadZipFile, ZipFile

    from rankfold.base.archive import saved_kind

    if saved := saved_kind(path):
        return saved == kind
    with path.open("rb") as file:
        if path.suffix.lower() in (".html", ".htm") or file.read(64).lower().lstrip().startswith(b"<!doctype html"):
            return kind == PAGE
    if kind in (TABLE, PAGE) or path.suffix.lower() != ".npz":
        return kind == TABLE
    with suppress(BadZipFile), ZipFile(path) as archive:
        return "format_version.npy" in archive.namelist()
    return True  # a damaged archive may be saved again
