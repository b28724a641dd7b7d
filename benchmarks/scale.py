"""Fits beyond memory and beyond one process, from Parquet: `disk`, `workers`, `client`, `spark` and `spark-clicks`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from harness import process_cost, table

import rankfold as rf
from rankfold.ratings.model import RatingsModel

SIZES = {  # users, items, and the draws that leave this many distinct pairs
    "2M": (14_000, 5_000, 2_500_000),
    "20M": (138_000, 27_000, 21_700_000),
    "200M": (1_000_000, 50_000, 215_000_000),
}
CROWD_ITEMS, CROWD_DRAWS = 2000, 21  # for `client`, the latter for each user
RANK = 20
TEST_ROWS = 200_000
SPARK_SETTINGS = {"rank": 24, "regParam": 0.05, "maxIter": 10}  # the best of ranks 12 and 24, and 0.035 to 0.11, on 2M
SPARK_IMPLICIT = {"rank": 64, "regParam": 0.1, "alpha": 1.0, "implicitPrefs": True}  # the best of five on ml-1m


def plant(folder, users, items, draws):
    """The model of `planted.ratings`, a file at a time. Every file has all users and items, in no order."""
    rng, n_files = np.random.default_rng(0), max(draws // 10_000_000, 4)
    spectrum = 1 / np.arange(1, RANK + 1)
    left = (rng.standard_normal((users, RANK)) * np.sqrt(0.3 * spectrum / spectrum.sum())).astype(np.float32)
    right, biases = rng.standard_normal((items, RANK), np.float32), [rng.normal(0, 0.4, n) for n in (users, items)]
    activity = rng.lognormal(0, 1, users // n_files), rng.lognormal(0, 1.5, items)
    (folder / "train").mkdir(parents=True)
    tests = []
    for number in range(n_files):
        group, cols = (np.repeat(np.arange(len(w)), rng.multinomial(draws // n_files, w / w.sum())) for w in activity)
        rng.shuffle(cols)
        cells = np.sort((group * n_files + (cols + number) % n_files) * items + cols)  # no pair is in two files
        rows, cols = np.divmod(rng.permutation(cells[np.diff(cells, prepend=-1) > 0]), items)
        values = rng.normal(3.5, 0.75, len(rows)) + biases[0][rows] + biases[1][cols]
        for part in np.array_split(np.arange(len(rows)), 200):
            values[part] += np.einsum("ek,ek->e", left[rows[part]], right[cols[part]])
        frame = pl.DataFrame({"user": rows, "item": cols, "rating": values}).cast(
            {pl.Int64: pl.Int32, pl.Float64: pl.Float32}
        )
        tests.append(frame.head(TEST_ROWS // n_files))
        frame[len(tests[-1]) :].write_parquet(folder / "train" / f"part-{number:03}.parquet", compression="snappy")
    pl.concat(tests).write_parquet(folder / "test.parquet")


def error_of(model, folder):
    test = pl.read_parquet(folder / "test.parquet")
    predictions = model.predict(model.users.find(test["user"], "user"), model.items.find(test["item"], "item"))
    return float(np.sqrt(np.mean((predictions - test["rating"].to_numpy()) ** 2)))


def sweep_seconds(fit):
    return float(np.median(np.diff(fit.history["seconds"])))


def command_cost(folder, *flags):
    """Seconds and peak bytes of `rankfold fit`, and its model."""
    cost = process_cost("-m", "rankfold", "fit", folder / "train", "-o", folder / "model.npz", *flags)
    return *cost, RatingsModel.load(folder / "model.npz", ratings=False)


def disk(folder, limits):
    row = table("--memory", "ratings", "whole command, s", "peak, MB", "width", "sweep, s", "test RMSE")
    for limit in limits:
        seconds, peak, model = command_cost(folder, "--memory", limit)
        fit = model.fit
        cells = seconds, round(peak / 1e6), fit.history["width"][-1], sweep_seconds(fit)
        row(limit, f"{fit.counts[0].sum():,}", *cells, f"{error_of(model, folder):.5f}")


def workers(folder):
    """The sweep of the ratings' values, by threads and by one-thread workers."""
    from rankfold.io.options import ReadOptions
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.log import Log
    from rankfold.ratings.scale import cluster, connection

    def measure(name, log, n_threads):
        fit = rf.complete(log.ratings, n_threads=n_threads, callback=lambda progress: progress.n_iter == 6)
        row(name, f"{log.ratings.nnz:,}", fit.history["width"][-1], 1000 * sweep_seconds(fit))

    row, whole = table("held by", "ratings", "width", "sweep, ms"), Log.read(RatingsReader(folder / "train"))
    for count in (1, 2):
        measure(f"this process, {count} thread(s)", whole, count)
    for count in (1, 2):
        with using_threads(count), connection.local_cluster(count, private=False) as started:
            measure(f"{count} worker(s)", cluster.read_files(started, folder / "train", ReadOptions()), 1)


# It notes, after each sweep, all the bytes that it has sent and received so far.
_CLIENT = """
import json, sys
import dask.dataframe as dd, distributed, rankfold as rf
from distributed.comm import tcp

address, folder, columns, output = sys.argv[1:]
moved, marks, pack, unpack = [0], [], tcp.to_frames, tcp.from_frames

def counted(frames):
    moved[0] += sum(memoryview(frame).nbytes for frame in frames)
    return frames

async def packed(*given, **settings):
    return counted(await pack(*given, **settings))

tcp.to_frames, tcp.from_frames = packed, lambda frames, *given, **settings: unpack(counted(frames), *given, **settings)
with distributed.Client(address, direct_to_workers=True):
    log = dd.read_parquet(f"{folder}/train", columns=["user", "item", "rating"][: int(columns)])
    model = rf.Recommender(callback=lambda progress: marks.append((moved[0], progress.width)), n_threads=1)
    model.fit(log).save(output) if output.endswith(".npz") else model.fit_to_folder(log, output)
json.dump(marks, open(f"{folder}/marks.json", "w"))
"""


def client(root, options):
    """The client's traffic and memory, in a process of its own, by the number of workers and of users."""
    from rankfold.ratings.scale import connection

    row = table("workers", "users", "log", "output", "width", "traffic a sweep, MB", "peak, MB", "test RMSE")
    for n_workers in options.workers:
        with connection.local_cluster(n_workers, private=False) as started:
            for n_users, kind, output in product(options.users, options.logs, options.outputs):
                folder = planted(root / str(n_users), n_users, CROWD_ITEMS, CROWD_DRAWS * n_users)
                with tempfile.TemporaryDirectory() as scratch:
                    path = Path(scratch) / {"model": "model.npz", "folder": "out"}[output]
                    _, peak = process_cost(
                        "-c", _CLIENT, started.scheduler.address, folder, 2 + (kind == "ratings"), path
                    )
                    error = "" if kind == "clicks" else f"{written_error(path, folder):.4f}"
                moved, widths = np.transpose(json.loads((folder / "marks.json").read_text()))
                traffic = float(np.median(np.diff(moved)[widths[1:] == widths[0]])) / 1e6
                row(n_workers, f"{n_users:,}", kind, output, widths[0] + 1, traffic, round(peak / 1e6), error)


def written_error(path, folder):
    """The users of a folder are solved for as the workers do it. Only a few thousand are tested."""
    model = rf.Recommender.load(path if path.is_file() else path / "model.npz")
    test = pl.read_parquet(folder / "test.parquet").filter(pl.col("user") < 10_000).sort("user")
    own = pl.scan_parquet(folder / "train").filter(pl.col("user") < 10_000).collect().partition_by("user", as_dict=True)
    rows = [row for row in test.rows() if row[:1] in own]
    if path.is_file():
        found, _ = model.predict([row[:2] for row in rows], return_known=True)
    else:
        found = [model.predict_new(dict(own[user,][:, 1:].rows()), [item])[0] for user, item, _ in rows]
    return float(np.sqrt(np.mean((np.array(found) - [row[2] for row in rows]) ** 2)))


# ALS has no offsets, so it is given centred ratings. It reports the moment at which its factors were ready.
_SPARK = """
import json, sys, time
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession, functions as F

folder, settings = sys.argv[1], json.loads(sys.argv[2])
options = {"driver.host": "127.0.0.1", "driver.bindAddress": "127.0.0.1", "ui.enabled": "false", "driver.memory": "8g"}
spark = SparkSession.builder.master("local[*]").config(map={f"spark.{k}": v for k, v in options.items()}).getOrCreate()
started, cores = time.time(), spark.sparkContext.defaultParallelism
train = spark.read.parquet(f"{folder}/train")
mean = train.agg(F.mean("rating")).first()[0] if "rating" in train.columns else 0.0
train = train.withColumn("rating", F.col("rating") - mean if "rating" in train.columns else F.lit(1.0))
model = ALS(numUserBlocks=cores, numItemBlocks=cores, seed=0, **settings).fit(train)
fitted = time.time()
for side, factor in ("user", model.userFactors), ("item", model.itemFactors):
    factor.write.parquet(f"{folder}/spark-{side}", "overwrite")
print(json.dumps([started, fitted, mean]))
"""


def spark_cost(folder, settings):
    """Seconds from launch and from a ready session, the mean that was taken off, and both factors by id."""
    began, command = time.time(), [sys.executable, "-c", _SPARK, folder, json.dumps(settings)]
    run = subprocess.run(command, env=os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr)
    (started, fitted, mean), factors = json.loads(run.stdout.splitlines()[-1]), []
    for side in ("user", "item"):
        ids, vectors = pl.read_parquet(folder / f"spark-{side}" / "*.parquet")
        factors.append(np.zeros((ids.max() + 1, settings["rank"]), np.float32))
        factors[-1][ids] = vectors.list.to_array(settings["rank"]).to_numpy()
    return fitted - began, fitted - started, mean, *factors


def race(row, folder, measure, is_enough, *flags):
    """`rankfold fit` as a whole process: with the fewest sweeps that are enough, and then with no limit."""
    for limit in [("--max-iter", sweeps) for sweeps in (1, 2, 3, 4, 6, 8, 12)] + [()]:
        seconds, _, model = command_cost(folder, *flags, *limit)
        if is_enough(found := measure(model)):
            break
    row(" ".join(map(str, ("rankfold fit", *flags, *limit))), seconds, f"{found:.4f}")
    seconds, _, model = command_cost(folder)
    row("rankfold fit", seconds, f"{measure(model):.4f}")


def spark(folder):
    """Each side is a whole process, from Parquet to factors. rankfold's also makes a trial fit and writes its model."""
    row, (users, items, ratings) = (
        table("solver", "from launch, s", "test RMSE"),
        pl.read_parquet(folder / "test.parquet"),
    )
    seconds, in_session, mean, left, right = spark_cost(folder, SPARK_SETTINGS)
    target = float(np.sqrt(np.mean((mean + np.sum(left[users] * right[items], 1) - ratings.to_numpy()) ** 2)))
    row(f"Spark ALS ({in_session:.1f} s once its session was up)", seconds, f"{target:.4f}")
    race(row, folder, lambda model: error_of(model, folder), lambda error: error <= target, "--rank-by", "rating")


def spark_clicks(root, data):
    """On MovieLens 1M as clicks, or else on a planted log."""
    from clicks import LISTED, quality, read

    train, test = read("ml-1m" if data else "planted", data)
    (folder := root / "clicks").joinpath("train").mkdir(parents=True, exist_ok=True)
    pl.DataFrame(train.nonzero(), ["user", "item"], orient="col").write_parquet(folder / "train" / "0.parquet")
    users = np.flatnonzero(np.diff(train.indptr) * np.diff(test.indptr))

    def ndcg(_):
        lists = rf.Recommender.load(folder / "model.npz").recommend(users, n=LISTED).item.astype(int)
        return quality(lists.reshape(-1, LISTED), test[users])[0]

    row = table("solver", "from launch, s", "NDCG@10")
    seconds, in_session, _, left, right = spark_cost(folder, SPARK_IMPLICIT)
    scores = np.where(train[users, : len(right)].toarray(), -np.inf, left[users] @ right.T)
    target = quality(np.argsort(-scores)[:, :LISTED], test[users])[0]
    row(f"Spark implicit ALS ({in_session:.1f} s once its session was up)", seconds, f"{target:.4f}")
    race(row, folder, ndcg, lambda found: found >= target)


def planted(folder, *sizes):
    if not (folder / "test.parquet").exists():
        plant(folder, *sizes)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["disk", "workers"], help="those above, or plant")
    parser.add_argument("--size", choices=SIZES, default="2M", help="for `disk`, `workers` and `spark`")
    parser.add_argument("--memory", nargs="+", default=["1TB", "480MB"], help="the limits that `disk` compares")
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8], help="for `client`, as are the next three")
    parser.add_argument("--users", nargs="+", type=int, default=[125_000, 500_000])
    parser.add_argument("--logs", nargs="+", choices=["ratings", "clicks"], default=["ratings", "clicks"])
    parser.add_argument("--outputs", nargs="+", choices=["folder", "model"], default=["folder", "model"])
    parser.add_argument("--data", type=Path, help="folder of public data sets, for `spark-clicks`")
    parser.add_argument("--keep", type=Path, help="a folder in which the planted ratings stay, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        by_size = {"disk": lambda at: disk(at, options.memory), "workers": workers, "spark": spark, "plant": id}
        others = {"client": lambda: client(root, options), "spark-clicks": lambda: spark_clicks(root, options.data)}
        for case in options.cases:
            if case in others:
                others[case]()
            else:
                by_size[case](planted(root / options.size, *SIZES[options.size]))


if __name__ == "__main__":
    main()
