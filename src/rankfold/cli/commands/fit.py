"""`rankfold fit`: from a log of clicks, amounts or ratings to a saved model."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rankfold.base.atomic import replacing
from rankfold.base.phrases import counted
from rankfold.cli import file_flags as flags
from rankfold.cli import ratings_files as shared
from rankfold.cli import scale_flags
from rankfold.cli.console import PAGE, Device, check_outputs, progress, reading, say, wrote
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.io.options import ReadOptions
from rankfold.ratings.file_names import HISTORY, MODEL, history_path

if TYPE_CHECKING:
    from rankfold.ratings.evaluation import TrialFit


@flags.with_read_options()
def command(
    options: ReadOptions,
    ratings: shared.LogFile,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write (.npz).")],
    report: Annotated[Path | None, Option(metavar="PAGE", help="An HTML page on how far to trust the model.")] = None,
    add_to: Annotated[Path | None, Option(metavar="MODEL", help="Add LOG to this model's, and refit from it.")] = None,
    store_ratings: Annotated[
        bool | None,
        Option(help="Save the log beside the model, for --add-to and lists. The default, except on a cluster."),
    ] = None,
    feedback: shared.Feedback = None,
    rank_by: shared.RankBy = None,
    user: shared.UserColumn = None,
    item: shared.ItemColumn = None,
    value: shared.ValueColumn = None,
    time: shared.TimeColumn = None,
    weight: shared.WeightColumn = None,
    day_first: shared.DayFirst = None,
    item_features: shared.ItemFeatures = None,
    item_reading: shared.FeatureReading = None,
    user_features: shared.UserFeatures = None,
    user_reading: shared.FeatureReading = None,
    rank: shared.Rank = None,
    max_rank: shared.MaxRank = None,
    max_iter: Annotated[int | None, Option(min=1, metavar="N", help="A limit on sweeps over the data.")] = None,
    seed: shared.Seed = 0,
    threads: shared.Threads = None,
    device: Device = "cpu",
    memory: scale_flags.Memory = None,
    scratch: scale_flags.Scratch = None,
    scheduler: scale_flags.Scheduler = None,
    workers: scale_flags.Workers = None,
    checkpoint: scale_flags.CheckpointFile = None,
    lists: scale_flags.Lists = None,
) -> None:
    """Learn a model from clicks, amounts or ratings, for `predict` and `recommend`."""
    if "-" in (str(output), str(report)):
        raise InputError("Cannot write -: the model and the report each need a file. Name one.")
    history, inputs = history_path(output), [ratings, *([add_to, history_path(add_to)] if add_to else [])]
    inputs += filter(None, [item_features, user_features])
    check_outputs([] if lists else [(output, MODEL), (history, HISTORY), (report, PAGE)], *inputs)
    scale_flags.check_checkpoint(checkpoint, output, history, report, *inputs)
    resident = {"--add-to": add_to, "--device": device != "cpu"}
    resident |= {"--item-features": item_features, "--user-features": user_features}
    in_memory_for = next((flag for flag, given in resident.items() if given), None)
    placement = scale_flags.Placement(memory, scratch or output.resolve().parent, scheduler, workers, in_memory_for)
    if lists:
        placement.check_lists(
            output, {"--report": report, "--store-ratings": store_ratings, "--checkpoint": checkpoint}
        )
    stay = store_ratings is None and placement.on_cluster
    store_ratings = store_ratings is not False and not stay

    from rankfold.data.devices import using_device
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.log import Log
    from rankfold.ratings.model import RatingsModel
    from rankfold.ratings.training import train, try_on_new, try_out

    settings: dict[str, Any] = {
        "rank_by": rank_by,
        "rank": rank,
        "max_rank": max_rank,
        "max_iter": max_iter,
        "random_state": seed,
    }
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
        columns |= {"feedback": feedback, "weight": weight}
        fitted, earlier = (start.settings, start.log().value_counts()) if start else (None, None)
        with reading():
            features = shared.features(user=(user_features, user_reading), item=(item_features, item_reading))
            log = placement.read(cluster, ratings, options, sampled=bool(lists), **columns) or Log.read(
                RatingsReader(ratings, options, fitted=fitted, **columns), earlier
            )
        read = shared.read_line(log)
        log = (start.log().followed_by(log) if start else log).described_by(features)
        if lists:
            from rankfold.ratings.scale.folder import new_folder, write_folder

            folder = cluster.enter_context(new_folder(output, log))
        if start:
            tried, trial = None, try_on_new(start, log)
        else:
            with progress("Trial fit") as advance:
                tried, trial = try_out(log, callback=advance, checkpoint=first, **settings)
                first = second if trial else first
        with progress("Fitting") as advance:
            model = train(log, start, trial=tried, callback=advance, checkpoint=first, **settings)
        notes = shared.notes(log)
        with ExitStack() as files:  # both appear, or neither
            if report:
                from rankfold.report.ratings import ratings_page

                page = ratings_page(model, trial, title=ratings.name, notes=notes)
                files.enter_context(replacing(report)).write_text(page, "utf-8", "replace")
            if lists:
                write_folder(folder, model, lists)
            else:
                (model if store_ratings else replace(model, history=None)).save(output)
        fit, advice = model.fit, model.fit.stop_reason.advice.replace("max_iter", "--max-iter")
        noun, verb = ("ratings", "rated") if model.has_ratings else ("pairs", "met")
        say(
            read,
            *notes,
            *_judgement(trial, "new {}, before the refit" if add_to else "held-out {}", log.feedback),
            f"Fitted {log.ratings.size:,} {noun} at rank {fit.rank} in {fit.n_iter} sweeps.",
            advice if fit.converged else f"Warning: {advice}",
            *[scale_flags.IN_FOLDER if lists else scale_flags.RATINGS_STAY] * stay,
            wrote(output, history if store_ratings else None, report)
            + f" {history.name} says who {verb} what: share only the model." * store_ratings,
        )


def _judgement(trial: "TrialFit | None", what: str, feedback: str) -> list[str]:
    lines = []
    if trial and (lists := trial.lists):
        lines.append(
            f"Lists of {lists.n} for {counted(lists.n_users, 'user')}, on {what.format('pairs')}: NDCG "
            f"{lists.model.ndcg:.3f} and recall {lists.model.recall:.3f}, where the most popular items have "
            f"{lists.popular.ndcg:.3f} and {lists.popular.recall:.3f}."
            + " The lists are no better than those."
            * (not lists.helps)
        )
    if trial and trial.ratings:
        errors = trial.ratings.errors()
        lines.append(
            f"Error (RMSE) on {trial.n_held_out:,} {what.format(feedback)}: {errors['model']:.4g}, against "
            f"{errors['item mean']:.4g} for item means and {errors['mean']:.4g} for the overall mean."
            + " Low rank does not help to predict them."
            * (not trial.ratings.helps)
        )
    return lines or ["There were too few rows to measure the model on."]
