"""`rankfold fit`: from a file of ratings to a saved model."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rankfold.base.atomic import replacing
from rankfold.base.phrases import counted
from rankfold.cli import file_flags as flags
from rankfold.cli import scale_flags
from rankfold.cli.console import PAGE, Device, check_outputs, progress, reading, say
from rankfold.cli.ratings_files import ItemColumn, Threads, UserColumn
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.io.options import ReadOptions

if TYPE_CHECKING:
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
        Option(help="Keep the ratings in the model file, for --add-to and lists. The default, except on a cluster."),
    ] = None,
    user: UserColumn = None,
    item: ItemColumn = None,
    value: Annotated[str | None, Option(metavar="COLUMN", help="The column of ratings.")] = None,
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
    check_outputs([(output, "recommender"), (report, PAGE)], ratings, *filter(None, [add_to]))
    scale_flags.check_checkpoint(checkpoint, ratings, output, report, add_to)
    in_memory_for = "--add-to" if add_to else "--device" if device != "cpu" else None
    placement = scale_flags.Placement(memory, scratch or output.resolve().parent, scheduler, workers, in_memory_for)
    stay = store_ratings is None and placement.on_cluster
    store_ratings = store_ratings is not False and not stay

    from rankfold.data.devices import using_device
    from rankfold.kernels.threads import using_threads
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
        with reading():
            columns = {"user": user, "item": item, "value": value}
            found = placement.read(cluster, ratings, options, **columns) or _read(ratings, options, **columns)
            log, (read, notes) = found.log, _account(found)
            del found
        if start:
            log = start.log().followed_by(log)
            trial = try_on_new(start, log)
        else:
            with progress("Trial fit") as advance:
                start, trial = try_out(log, callback=advance, checkpoint=first, **settings)
                first = second if trial else first
        with progress("Fitting") as advance:
            model = train(log, start, callback=advance, checkpoint=first, **settings)
        if log.repeats:
            notes.append(f"Ratings replaced by a later one for the same user and item: {log.repeats:,}.")
        with ExitStack() as files:  # both appear, or neither
            if report:
                from rankfold.report.ratings import ratings_page

                page = ratings_page(model, trial, title=ratings.name, notes=notes)
                files.enter_context(replacing(report)).write_text(page, "utf-8", "replace")
            (model if store_ratings else replace(model, ratings=None)).save(output)
        fit, advice = model.fit, model.fit.stop_reason.advice.replace("max_iter", "--max-iter")
        say(
            read,
            *notes,
            f"Fitted {log.ratings.nnz:,} ratings at rank {fit.rank} in {fit.n_iter} sweeps.",
            advice if fit.converged else f"Warning: {advice}",
            _judgement(trial, "new ratings, before the refit" if add_to else "held-out ratings"),
            *[scale_flags.RATINGS_STAY] * stay,
            f"Wrote {output}{', which includes the ratings' * store_ratings}{f'; and {report}' if report else ''}.",
        )


def _read(path: Path, options: ReadOptions, user: str | None, item: str | None, value: str | None) -> scale_flags.Found:
    """Into memory. The rows as they came are freed on return."""
    from rankfold.io.ratings import read_ratings
    from rankfold.io.streams import is_pipe
    from rankfold.ratings.ids import Ids
    from rankfold.ratings.log import Log

    # Times matter only if a pair was rated twice, so they are read only then, if the input can be read again.
    for by_time in (True,) if is_pipe(path) else (False, True):
        found = read_ratings(path, options, user=user, item=item, value=value, by_time=by_time)
        users, items = Ids.of_text(found.users.to_list()), Ids.of_text(found.items.to_list())
        log = Log.of_codes(users, items, found.rows, found.cols, found.values)
        if not (log.repeats and found.time_name):
            break
    ends, ordered_by = (found.values.min(), found.values.max()), found.time_name if found.in_time_order else None
    return scale_flags.Found(log, ends, found.n_blank, found.description, ordered_by)


def _account(found: scale_flags.Found) -> tuple[str, list[str]]:
    """A line on what was read, and notes."""
    log, (low, high), n_blank, description, ordered_by = found
    read = (
        f"Read {log.ratings.nnz + log.repeats:,} ratings, from {low:g} to {high:g}, "
        f"by {counted(len(log.users), 'user')} of {counted(len(log.items), 'item')} ({description})."
    )
    latest = f"the latest by {ordered_by}" if ordered_by else "the last in the file"
    notes = [f"Rows with no rating, left out: {n_blank:,}."] * bool(n_blank)
    return read, notes + [f"Where a user rated an item twice, {latest} counts."] * bool(log.repeats)


def _judgement(trial: "TrialFit | None", what: str) -> str:
    if trial is None:
        return "There were too few ratings to measure the error on."
    errors = trial.errors()
    return (
        f"Error (RMSE) on {len(trial.truth):,} {what}: {errors['model']:.4g}, against {errors['item mean']:.4g} for "
        f"item means and {errors['mean']:.4g} for the overall mean."
    ) + " Low rank does not help here." * (not trial.helps)
