"""What the tests of fits on disk and on a cluster share: a log with the usual blemishes, and the comparison."""

from pathlib import Path

import numpy as np
import polars as pl

from rankfold import planted
from rankfold.ratings.file_names import history_path
from rankfold.ratings.log import Log
from rankfold.schema.log_frames import FrameLog
from rankfold.schema.roles import LogSettings


def log_of(X, y=None, **settings):
    return Log.read(FrameLog(X, y, settings=LogSettings(**settings)))


def messy_log(n_users, n_items, draws=12_000):
    """Text ids for users and integers for items, ratings on a scale, some repeated pairs and some blanks."""
    rng = np.random.default_rng(0)
    ratings = planted.ratings(n_users, n_items, draws, rng, rank=3)
    values = (2 * ratings.data).round().clip(1, 10) / 2
    log = pl.DataFrame({"user": [f"u{row}" for row in ratings.row], "item": 3 * ratings.col, "rating": values})
    again = log.sample(200, seed=0).with_columns(rating=5.5 - pl.col("rating"))
    return pl.concat([log, again, log.head(7).with_columns(rating=pl.lit(None, pl.Float32))])


def timed_log(form):
    """In no order. Each pair was rated twice, and its later rating is 4 or 5."""
    pairs, rng = messy_log(400, 120).select("user", "item").unique(maintain_order=True), np.random.default_rng(1)
    old, new = rng.integers([[0], [400]], [[400], [800]], (2, len(pairs)))
    log = pl.concat(pairs.with_columns(rating=low + days % 2, days=days) for low, days in ((1, old), (4, new)))
    moment = pl.datetime(2020, 1, 1) + pl.duration(days="days")
    if form == "day first":  # which only the last rows show
        moment = pl.when(pl.int_range(pl.len()) < len(log) - 9).then(moment.dt.replace(day=3)).otherwise(moment)
        log = log.with_columns(days=pl.col("days") + 100 * (pl.col("rating") > 3))
    time = {
        "typed": moment,
        "Unix": moment.dt.epoch("s"),
        "serial": 43831 + pl.col("days"),
        "ISO with gaps": pl.when(pl.col("days") > 200).then(moment.dt.to_string()).otherwise(pl.lit("NA")),
        "day first": moment.dt.to_string("%d/%m/%Y"),
        "month first": moment.dt.to_string("%m/%d/%Y %H:%M"),
    }[form]
    log = log.with_columns(rated_at=time).drop("days")
    return pl.concat([log[:-9].sample(fraction=1, shuffle=True, seed=0), log[-9:]])


def write_ragged_folder(log, folder):
    """Each file has its columns in another order or type, and one lacks the ratings."""
    log = log.rename({"user": "who", "item": "what"})
    folder.mkdir()
    first, second, third = log[:4000], log[4000:8000].cast({"what": pl.Float64}), log[8000:]
    for number, part in enumerate([first, second, third[:, ::-1], first[:50].drop("rating")]):
        part.write_parquet(folder / f"{number}.parquet")
    return folder


def write_folder(log, folder, rows=3000):
    folder.mkdir()
    for number, part in enumerate([log.clear(), *log.iter_slices(rows)]):
        part.write_parquet(folder / f"part-{number:02}.parquet")
    return folder


def members(path):
    """Of a model and of its history."""
    found = {}
    for file in filter(Path.exists, (history_path(path), path)):
        with np.load(file) as archive:
            found |= archive
    return found


def assert_same_model(path, expected_path):
    """The same members, and all but those of the fit identical. Sums are taken in another order, so that may round."""
    model, expected = members(path), members(expected_path)
    assert set(model) == set(expected) - {"ratings_times"}  # shards keep none
    for name in model.keys() - {"settings", "history_key"}:
        assert (model[name].dtype, model[name].shape) == (
            expected[name].dtype,
            expected[name].shape,
        ), name
        if (
            not name.endswith(("left", "right", "history", "noise", "tuning", "totals", "weight"))
            and "prior" not in name
        ):
            np.testing.assert_array_equal(model[name], expected[name], name)
    for prefix in {name.removesuffix("left") for name in model if name.endswith("left")}:
        dense, expected_dense = (fit[f"{prefix}left"] @ fit[f"{prefix}right"].T for fit in (model, expected))
        np.testing.assert_allclose(dense, expected_dense, atol=1e-3 * abs(expected_dense).max())
    for name in model.keys() & {"noise", "weight", "row_totals", "col_totals"}:
        np.testing.assert_allclose(model[name], expected[name], rtol=1e-4)
