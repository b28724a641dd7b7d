"""`rankfold evaluate`: the quality of lists and predictions on held-out pairs, beside popularity's."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rankfold.cli import file_flags as flags
from rankfold.cli import ratings_files as shared
from rankfold.cli.console import Device, check_output, progress, reading, say
from rankfold.io.options import ReadOptions


@flags.with_read_options()
def command(
    options: ReadOptions,
    log: shared.LogFile,
    output: shared.Output = Path("-"),
    test: Annotated[Path | None, Option(metavar="LOG", help="Test on this log, and fit all of the other.")] = None,
    split: Annotated[str, Option(metavar="HOW", help="Hold out pairs at random, or the latest by time.")] = "random",
    test_share: Annotated[float, Option(metavar="SHARE", help="The share of pairs to hold out.")] = 0.2,
    top: shared.Top = 10,
    feedback: shared.Feedback = None,
    rank_by: shared.RankBy = None,
    caution: shared.Caution = None,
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
    seed: shared.Seed = 0,
    threads: shared.Threads = None,
    device: Device = "cpu",
) -> None:
    """Measure NDCG, recall, coverage and RMSE, beside the most popular items."""
    check_output(output, log, *filter(None, [test, item_features, user_features]))

    from rankfold.data.devices import using_device
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.log import Log
    from rankfold.ratings.splits import check_split, evaluate_log

    check_split(split, test_share, top)
    columns: dict[str, Any] = {"user": user, "item": item, "value": value, "time": time, "day_first": day_first}
    with using_threads(threads), using_device(device):
        with reading():
            whole = Log.read(RatingsReader(log, options, feedback=feedback, weight=weight, **columns))
            tables = shared.features(user=(user_features, user_reading), item=(item_features, item_reading))
            whole, others = whole.described_by(tables), None
            if test and whole.summary:
                reader = RatingsReader(test, options, feedback=feedback, fitted=whole.summary.remembered(), **columns)
                others = Log.read(reader, whole.value_counts())
        say(shared.read_line(whole), *shared.notes(whole))
        with progress("Fitting") as advance:
            settings = {"rank_by": rank_by, "rank": rank, "max_rank": max_rank, "random_state": seed}
            found = evaluate_log(whole, others, split, test_share, top, caution, callback=advance, **settings)
    shared.write_blocks([shared.frame_of(found._asdict()).fill_nan(None)], output)
    pairs = (
        f"the pairs of {test}"
        if test
        else f"{'the latest' if split == 'time' else 'a random'} {test_share:.0%} of the pairs"
    )
    say(
        f"Judged lists of {top} on {pairs}."
        + " Popularity's RMSE is that of item means." * (whole.feedback != "clicks")
    )
