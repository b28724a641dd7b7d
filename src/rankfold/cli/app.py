"""The entry point: gathers the commands, and turns failures into one message and an exit status."""

import atexit
import gc
import io
import pkgutil
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated

import typer

from rankfold.base.atomic import private_as_inputs
from rankfold.cli import commands
from rankfold.errors import InputError

# Plain help: importing Rich to format it would double the time that it takes.
app = typer.Typer(rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name)(import_module(f"{commands.__name__}.{_module.name}").command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"rankfold {version('rankfold')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Recover a low-rank matrix from missing entries, gross errors, linear measurements or a stream."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours: searching its imports for garbage would take a third of a short run
        gc.set_threshold(100_000)
        atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())  # Triton would report leaks
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it has a code page without κ or ≤
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), private_as_inputs(), _cleaning_up_when_stopped():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
            app(arguments, prog_name="rankfold")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except MemoryError:
        _fail("Out of memory. Close other programs, or work on part of the data.")


@contextmanager
def _cleaning_up_when_stopped() -> Iterator[None]:
    """`kill` and a closed terminal would end the process where it stands, and leave its scratch files behind."""
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    stops = [number for number in stops if is_main and signal.getsignal(number) == signal.SIG_DFL]  # not under nohup

    def stop(number: int, _: object) -> None:
        for other in stops:  # `timeout` signals twice, and the second must not cut the cleaning short
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in stops:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)


def _fail(message: str) -> None:
    typer.echo(f"Error: {message}", err=True)
    sys.exit(1)
