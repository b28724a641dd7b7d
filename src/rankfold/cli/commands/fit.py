"""`rankfold fit`: from a file of ratings to a saved model."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rankfold.base.atomic import replacing
from rankfold.base.phrases import counted, listed
from rankfold.cli import file_flags as flags
from rankfold.cli import scale_flags
from rankfold.cli.console import PAGE, Device, check_outputs, progress, reading, say, wrote
from rankfold.cli.ratings_files import ItemColumn, Threads, UserColumn
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.io.options import ReadOptions
from rankfold.ratings.file_names import HISTORY, MODEL, history_path

if TYPE_CHECKING:
    from rankfold.ratings.log import Log
    from rankfold.ratings.training import TrialFit


@flags.with_read_options()
def command(
    options: ReadOptions,
    ratings: Annotated[
        Path, Argument(metavar="RATINGS", help="Rows of user, item, value: text, xlsx, Parquet, Matrix Market, or -.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write (.npz).")],
    report: Annotated[Path | None, Option(metavar="PAGE", help="An HTML page on how far to trust the model.")] = None,
    add_to: Annotated[
        Path | None, Option(metavar="MODEL", help="Add RATINGS to this model's, and refit from it.")
    ] = None,
    store_ratings: Annotated[
        bool | None,
        Option(help="Save the ratings beside the model, for --add-to and lists. The default, except on a cluster."),
    ] = None,
    user: UserColumn = None,
    item: ItemColumn = None,
    value: Annotated[str | None, Option(metavar="COLUMN", help="The column of ratings.")] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="The column of times.")] = None,
    day_first: Annotated[bool | None, Option("--day-first/--month-first", help="How to read 01/02/2024.")] = None,
    rank: Annotated[int | None, Option(min=1, metavar="N", help="By default it is learned.")] = None,
    max_rank: Annotated[int | None, Option(min=1, metavar="N", help="A limit on the learned rank.")] = None,
    max_iter: Annotated[int | None, Option(min=1, metavar="N", help="A limit on sweeps over the data.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Of the random start and the held-out ratings.")] = 0,
    threads: Threads = None,
    device: Device = "cpu",
    memory: scale_flags.Memory = None,
    scratch: scale_flags.Scratch = None,
    scheduler: scale_flags.Scheduler = None,
    workers: scale_flags.Workers = None,
    checkpoint: scale_flags.CheckpointFile = None,
) -> None:
    """Learn a model from ratings, for `predict` and `recommend`."""
    if "-" in (str(output), str(report)):
        raise InputError("Cannot write -: the model and the report each need a file. Name one.")
    history, inputs = history_path(output), [ratings, *([add_to, history_path(add_to)] if add_to else [])]
    check_outputs([(output, MODEL), (history, HISTORY), (report, PAGE)], *inputs)
    scale_flags.check_checkpoint(checkpoint, output, history, report, *inputs)
    in_memory_for = "--add-to" if add_to else "--device" if device != "cpu" else None
    placement = scale_flags.Placement(memory, scratch or output.resolve().parent, scheduler, workers, in_memory_for)
    stay = store_ratings is None and placement.on_cluster
    store_ratings = store_ratings is not False and not stay

    from rankfold.data.devices import using_device
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.log import Log
    from rankfold.ratings.model import RatingsModel
    from rankfold.ratings.training import train, try_on_new, try_out

    settings = {"rank": rank, "max_rank": max_rank, "max_iter": max_iter, "random_state": seed}
    # Only the final fit's stop matters, and it is told below in terms of flags.
    with (
        using_threads(threads),
        using_device(device),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        scale_flags.checkpoints(checkpoint) as (first, second),
        ExitStack() as cluster,
    ):
        start = RatingsModel.load(add_to) if add_to else None
        columns: dict[str, Any] = {"user": user, "item": item, "value": value, "time": time, "day_first": day_first}
        fitted, earlier = (start.settings, start.log().value_counts()) if start else (None, None)
        with reading():
            log = placement.read(cluster, ratings, options, **columns) or Log.read(
                RatingsReader(ratings, options, fitted=fitted, **columns), earlier
            )
        read = _read(log)
        if start:
            log = start.log().followed_by(log)
            trial = try_on_new(start, log)
        else:
            with progress("Trial fit") as advance:
                start, trial = try_out(log, callback=advance, checkpoint=first, **settings)
                first = second if trial else first
        with progress("Fitting") as advance:
            model = train(log, start, callback=advance, checkpoint=first, **settings)
        notes = _notes(log)
        with ExitStack() as files:  # both appear, or neither
            if report:
                from rankfold.report.ratings import ratings_page

                page = ratings_page(model, trial, title=ratings.name, notes=notes)
                files.enter_context(replacing(report)).write_text(page, "utf-8", "replace")
            (model if store_ratings else replace(model, history=None)).save(output)
        fit, advice = model.fit, model.fit.stop_reason.advice.replace("max_iter", "--max-iter")
        say(
            read,
            *notes,
            f"Fitted {log.ratings.nnz:,} ratings at rank {fit.rank} in {fit.n_iter} sweeps.",
            advice if fit.converged else f"Warning: {advice}",
            _judgement(trial, "new ratings, before the refit" if add_to else "held-out ratings"),
            *[scale_flags.RATINGS_STAY] * stay,
            wrote(output, history if store_ratings else None, report)
            + f" {history.name} says who rated what: share only the model." * store_ratings,
        )


def _read(log: "Log") -> str:
    assert log.summary
    values = log.summary.values
    return (
        f"Read {values.total:,} ratings, from {values.levels[0]:g} to {values.levels[-1]:g}, "
        f"by {counted(len(log.users), 'user')} of {counted(len(log.items), 'item')} ({log.summary.description})."
    )


def _notes(log: "Log") -> list[str]:
    summary = log.summary
    assert summary
    latest = f"the latest by {summary.time_name}" if summary.time_name else "the last in the file"
    notes = {
        f"Columns that are not used: {listed(summary.unused)}.": summary.unused,
        f"Rows with no rating, left out: {summary.n_blank:,}.": summary.n_blank,
        summary.wild_note(): summary.wild.total,
        f"Where a user rated an item twice, {latest} counts.": log.repeats,
        f"Ratings replaced by a later one for the same user and item: {log.repeats:,}.": log.repeats,
    }
    return [note for note, applies in notes.items() if applies]


def _judgement(trial: "TrialFit | None", what: str) -> str:
    if trial is None:
        return "There were too few ratings to measure the error on."
    errors = trial.errors()
    return (
        f"Error (RMSE) on {len(trial.truth):,} {what}: {errors['model']:.4g}, against {errors['item mean']:.4g} for "
        f"item means and {errors['mean']:.4g} for the overall mean."
    ) + " Low rank does not help here." * (not trial.helps)
