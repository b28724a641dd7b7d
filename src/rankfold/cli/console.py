"""What commands share: messages and progress on standard error, and the guard on output paths."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from rankfold.errors import InputError

Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, or cuda for a GPU; cuda:1 chooses among several.")]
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


def check_outputs(outputs: Iterable[Path | None], *inputs: Path) -> None:
    """`check_output` for each that is given, and no two may be the same."""
    paths = [path for path in outputs if path]
    for path in paths:
        check_output(path, *inputs)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Two outputs have the same name, and one would be lost. Give them names of their own.")


def check_output(output: Path, *inputs: Path) -> None:
    """Before any work: refuse an output that cannot be written, or that would replace an input."""
    if str(output) == "-":
        return
    if output.is_dir():
        raise InputError(f"Cannot write {output}: it is a folder. Name a file.")
    if not output.resolve().parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it, or name another file.")
    if output.suffix.lower() in _OTHER_FORMATS - {source.suffix.lower() for source in inputs}:  # text may be named .xls
        raise InputError(
            f"Cannot write {output}: rankfold writes no {output.suffix} files. "
            "A table can be .csv, .tsv, .xlsx or .parquet, each also with .gz, and a model is .npz."
        )
    if output.is_file() and any(_is_read_from(source, output) for source in inputs):
        raise InputError(f"{output} is also an input, and would be lost. Name another output.")


def _is_read_from(source: Path, file: Path) -> bool:
    if source.is_dir():
        return file.suffix.lower() in (".parquet", ".pq") and file.resolve().is_relative_to(source.resolve())
    return source.exists() and file.samefile(source)
