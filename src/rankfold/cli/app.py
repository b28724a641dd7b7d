"""The entry point: gathers the commands, and turns failures into one message and an exit status."""

import atexit
import gc
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer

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
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
            app(arguments, prog_name="rankfold")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except MemoryError:
        _fail("Out of memory. Close other programs, or work on part of the data.")


def _fail(message: str) -> None:
    typer.echo(f"Error: {message}", err=True)
    sys.exit(1)
