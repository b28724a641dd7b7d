"""Whole processes on large tables: the imputer on a memory-mapped array, and `rankfold fill` within `--memory`."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from harness import options, process_cost, table

IMPUTER = """
import sys, numpy as np, rankfold as rf
np.save(sys.argv[2], rf.LowRankImputer().fit_transform(np.load(sys.argv[1], mmap_mode="r"))[:5000])
"""
JUDGED, LIMIT = 5000, "500MB"


def blocks(n, p, rank):
    """Of whole rows with noise of 0.5, and of the same with a tenth of the cells missing."""
    rng = np.random.default_rng(0)
    right = rng.normal(size=(rank, p))
    for start in range(0, n, step := max(JUDGED, 2**22 // p)):
        whole = rng.normal(size=(min(step, n - start), rank)) @ right
        whole += 0.5 * rng.normal(size=whole.shape)
        yield whole, np.where(rng.random(whole.shape) < 0.1, np.nan, whole)


def error(out, *shape):
    scan = pl.scan_csv if out.suffix == ".csv" else pl.scan_parquet
    filled = np.load(out) if out.suffix == ".npy" else scan(out).head(JUDGED).collect().to_numpy()
    whole, given = (part[:JUDGED] for part in next(blocks(*shape)))
    return float(np.sqrt(np.mean((filled - whole)[np.isnan(given)] ** 2)))


def save(path, n, p, rank):
    frames = (pl.DataFrame(given, orient="row").fill_nan(None) for _, given in blocks(n, p, rank))
    if path.suffix == ".npy":
        np.save(path, np.concatenate([given.astype(np.float32) for _, given in blocks(n, p, rank)]))
    elif path.suffix == ".csv":
        with path.open("wb") as file:
            for at, frame in enumerate(frames):
                frame.write_csv(file, include_header=not at)
    else:
        with pq.ParquetWriter(path, (first := next(frames).to_arrow()).schema, use_dictionary=False) as writer:
            writer.write_table(first)
            for frame in frames:
                writer.write_table(frame.to_arrow())


def main(folder, full):
    row = table("Table", "File, MB", "Way", "Seconds", "Peak MB", "Error")

    def measure(way, shape, path, arguments, out):
        seconds, peak = process_cost(*arguments)
        size = path.stat().st_size // 10**6
        row(f"{shape[0]:,} × {shape[1]}", f"{path.suffix}, {size:,}", way, seconds, peak // 10**6, error(out, *shape))

    save(path := folder / "table.npy", *(shape := (78_000, 700, 20)))
    measure("LowRankImputer", shape, path, ("-c", IMPUTER, path, out := folder / "out.npy"), out)
    for suffix, longest in ((".csv", 7_200_000), (".parquet", 17_500_000)):
        path, out = folder / f"table{suffix}", folder / f"out{suffix}"
        for n in (400_000, *[longest] * full):
            save(path, *(shape := (n, 40, 4)))
            for flags in [(), ("--memory", LIMIT)][n == longest :]:
                arguments = "-m", "rankfold", "fill", path, "-o", out, *flags
                measure(" ".join(["fill", *flags]), shape, path, arguments, out)
        path.unlink()
        out.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options(__doc__).full)
