"""Fits beyond memory and beyond one process, on planted ratings in Parquet: `disk`, `workers` and `spark`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from harness import process_cost, table

from rankfold.ratings.model import RatingsModel

SIZES = {  # users, items, and the draws that leave this many distinct pairs
    "2M": (14_000, 5_000, 2_500_000),
    "20M": (138_000, 27_000, 21_700_000),
    "200M": (1_000_000, 50_000, 215_000_000),
}
RANK = 20
TEST_ROWS = 200_000
SPARK_SETTINGS = {"rank": 24, "regParam": 0.05, "maxIter": 10}  # the best of ranks 12 and 24, and 0.035 to 0.11, on 2M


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
    with np.load(folder / "model.npz") as saved:  # without the ratings, which are most of the file
        np.savez(folder / "factors.npz", **{name: saved[name] for name in saved if not name.startswith("ratings_")})
    (folder / "model.npz").unlink()
    return *cost, RatingsModel.load(folder / "factors.npz")


def disk(folder, limits):
    row = table("--memory", "ratings", "whole command, s", "peak, MB", "width", "sweep, s", "test RMSE")
    for limit in limits:
        seconds, peak, model = command_cost(folder, "--memory", limit)
        fit = model.fit
        cells = seconds, round(peak / 1e6), fit.history["width"][-1], sweep_seconds(fit)
        row(limit, f"{fit.counts[0].sum():,}", *cells, f"{error_of(model, folder):.5f}")


def workers(folder):
    """Traffic is what the loopback interface carried, so nothing else should be using it."""
    import psutil

    from rankfold.io.options import ReadOptions
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.log import Log
    from rankfold.ratings.scale import cluster, connection
    from rankfold.ratings.training import train

    def measure(name, read, n_threads):
        carried = []

        def note(_):
            interfaces = psutil.net_io_counters(pernic=True)
            carried.append(sum(counters.bytes_sent for label, counters in interfaces.items() if label.startswith("lo")))

        began = time.perf_counter()
        log = read()
        reading = time.perf_counter() - began
        model = train(log, callback=note, n_threads=n_threads)
        fit, traffic = model.fit, float(np.median(np.diff(carried))) / 1e6
        cells = reading, fit.n_iter, fit.history["width"][-1], 1000 * sweep_seconds(fit), traffic
        row(name, f"{log.ratings.nnz:,}", *cells, f"{error_of(model, folder):.5f}")

    def in_memory():
        return Log.read(RatingsReader(folder / "train"))

    row = table("held by", "ratings", "read, s", "sweeps", "width", "sweep, ms", "traffic a sweep, MB", "test RMSE")
    for count in (1, 2):
        measure(f"this process, {count} thread(s)", in_memory, count)
    for count in (1, 2):
        with using_threads(count), connection.local_cluster(count) as client:
            measure(
                f"{count} one-thread worker(s)",
                lambda: cluster.read_files(client, folder / "train", ReadOptions()),
                count,
            )


# ALS has no offsets, so it is given centred ratings. It reports the moment at which its factors were ready.
_SPARK = """
import json, sys, time
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession, functions as F

folder, settings = sys.argv[1], json.loads(sys.argv[2])
options = {"driver.host": "127.0.0.1", "driver.bindAddress": "127.0.0.1", "ui.enabled": "false", "driver.memory": "8g"}
spark = SparkSession.builder.master("local[*]").config(map={f"spark.{k}": v for k, v in options.items()}).getOrCreate()
started = time.time()
train, test = (spark.read.parquet(f"{folder}/{name}") for name in ("train", "test.parquet"))
mean, cores = train.agg(F.mean("rating")).first()[0], spark.sparkContext.defaultParallelism
als = ALS(numUserBlocks=cores, numItemBlocks=cores, coldStartStrategy="drop", seed=0, **settings)
model = als.fit(train.withColumn("rating", F.col("rating") - mean))
fitted = time.time()
error = model.transform(test).agg(F.mean((F.col("prediction") + mean - F.col("rating")) ** 2)).first()[0] ** 0.5
print(json.dumps([started, fitted, error]))
"""


def spark_cost(folder, settings):
    """Seconds from launch and from a ready session, and the test RMSE."""
    began, command = time.time(), [sys.executable, "-c", _SPARK, folder, json.dumps(settings)]
    run = subprocess.run(command, env=os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr)
    started, fitted, error = json.loads(run.stdout.splitlines()[-1])
    return fitted - began, fitted - started, error


def spark(folder):
    """Each side is a whole process, from Parquet to factors. rankfold's also makes a trial fit and writes its model."""
    row = table("solver", "from launch, s", "test RMSE")
    seconds, in_session, target = spark_cost(folder, SPARK_SETTINGS)
    row(f"Spark ALS {SPARK_SETTINGS} ({in_session:.1f} s once its session was up)", seconds, f"{target:.5f}")
    for sweeps in range(1, 20):
        seconds, _, model = command_cost(folder, "--max-iter", sweeps)
        if (error := error_of(model, folder)) <= target:
            break
    row(f"rankfold fit --max-iter {sweeps}", seconds, f"{error:.5f}")
    for flags in [(), ("--workers", os.cpu_count())]:
        seconds, _, model = command_cost(folder, *flags)
        row(" ".join(map(str, ("rankfold fit", *flags))), seconds, f"{error_of(model, folder):.5f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["disk", "workers"], help="of disk, workers, spark and plant")
    parser.add_argument("--size", choices=SIZES, default="2M")
    parser.add_argument("--memory", nargs="+", default=["1TB", "480MB"], help="the limits that `disk` compares")
    parser.add_argument("--keep", type=Path, help="a folder in which the planted ratings stay, for the next run")
    options = parser.parse_args()
    cases = {"disk": lambda at: disk(at, options.memory), "workers": workers, "spark": spark, "plant": lambda _: None}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / options.size
        if not (folder / "test.parquet").exists():
            plant(folder, *SIZES[options.size])
        for case in options.cases:
            cases[case](folder)


if __name__ == "__main__":
    main()
