"""`rankfold remove`: take users or items out of a model and its history."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rankfold.base.phrases import counted
from rankfold.cli.console import check_outputs, progress, say, wrote
from rankfold.cli.ratings_files import Model, Threads
from rankfold.errors import InputError
from rankfold.ratings.file_names import HISTORY, MODEL, history_path


def command(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model to write; it may be MODEL.")],
    user: Annotated[list[str] | None, Option(metavar="ID", help="A user to remove. Repeatable.")] = None,
    item: Annotated[list[str] | None, Option(metavar="ID", help="An item to remove. Repeatable.")] = None,
    threads: Threads = None,
) -> None:
    """Remove users or items from a model and its history."""
    if not (user or item) or str(output) == "-":
        raise InputError("Name a file for the model with -o, and what to remove with --user or --item.")
    is_in_place = output.exists() and model.exists() and output.samefile(model)
    check_outputs([(output, MODEL), (history_path(output), HISTORY)], *[model, history_path(model)] * (not is_in_place))

    from rankfold.ratings.model import RatingsModel
    from rankfold.ratings.serving import without

    with progress("Refitting") as advance:
        rest = without(RatingsModel.load(model), user or [], item or [], n_threads=threads, callback=advance)
    rest.save(output)
    say(
        f"Removed {counted(len(set(user or ())), 'user')} and {counted(len(set(item or ())), 'item')}.",
        *[f"{rest.no_history}. So the others were not refitted."] * (rest.history is None),
        wrote(output, history_path(output) if rest.history else None) + f" {model} still has them." * (not is_in_place),
    )
