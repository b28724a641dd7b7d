"""Whole processes, start-up included: `rankfold fill` from file to file, and reading and fitting a ratings file."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from harness import best_cost, options, table

PANDAS = """
import sys, pandas as pd
frame = pd.read_csv(sys.argv[1], index_col=0)
{}
frame.round(3).to_csv(sys.argv[2])
"""
INTERPOLATE = PANDAS.format("frame = frame.interpolate(limit_direction='both')")
ITERATIVE = PANDAS.format("""
from sklearn.experimental import enable_iterative_imputer
from sklearn.impute import IterativeImputer
frame[:] = IterativeImputer(random_state=0).fit_transform(frame)
""")
READ_AND_WRITE = """
import sys, numpy as np
from rankfold.io.tables import read_table
table = read_table(sys.argv[1])
table.write(sys.argv[2], np.broadcast_to(np.nanmean(table.values, 0), table.values.shape))
"""
# Each also numbers the ids. Read as integers, 007 and 7 become one id; rankfold keeps them apart, as text does.
BY_PANDAS = "import pandas as pd; f = pd.read_csv(path, dtype={}); f['user'].factorize(), f['item'].factorize()"
READERS = {
    "rankfold": "from rankfold.io.ratings import read_ratings; read_ratings(path)",
    "polars, integer ids": "import polars as pl; pl.read_csv(path).with_columns(pl.col('user', 'item').rank('dense'))",
    "pandas, integer ids": BY_PANDAS.format(None),
    "pandas, text ids": BY_PANDAS.format({"user": "str", "item": "str"}),
}


def fill(folder, shapes):
    row = table("Table", "Way", "Seconds", "Peak MB", "Error")
    given, out = folder / "table.csv", folder / "out.csv"
    for n, p in shapes:
        rng = np.random.default_rng(n)
        whole = (100 + 10 * rng.normal(size=(n, 4)) @ rng.normal(size=(4, p)) + rng.normal(size=(n, p))).round(3)
        gaps = rng.random((n, p)) < 0.1
        frame = pl.DataFrame(np.where(gaps, np.nan, whole), [f"s{k}" for k in range(p)], orient="row").fill_nan(None)
        frame.with_row_index("id").write_csv(given)
        ways = {
            "rankfold fill": ("-m", "rankfold", "fill", given, "-o", out),
            "its reading and writing, with means": ("-c", READ_AND_WRITE, given, out),
            "pandas, interpolate (no model)": ("-c", INTERPOLATE, given, out),
        }
        if n * p * p < 5e7:  # it takes minutes on the others
            ways["pandas, IterativeImputer"] = ("-c", ITERATIVE, given, out)
        for way, arguments in ways.items():
            seconds, peak = best_cost(*arguments, repeats=2)
            misses = (pl.read_csv(out).drop("id").to_numpy() - whole)[gaps]
            row(f"{n:,} × {p:,}", way, round(seconds, 2), peak // 10**6, float(np.sqrt(np.mean(misses**2))))


def ratings(folder, n):
    row = table("Ratings", "Way", "Seconds", "Peak bytes a rating")
    rng, path = np.random.default_rng(0), folder / "ratings.csv"
    users, items = np.divmod(rng.choice(n // 100 * 10_000, n, replace=False), 10_000)
    tastes, traits = rng.normal(size=(n // 100, 3)), rng.normal(size=(10_000, 3))
    values = np.clip(np.rint(7 + np.sum(tastes[users] * traits[items], 1) + rng.normal(size=n)), 1, 10) / 2
    pl.DataFrame({"user": users, "item": items, "rating": values, "time": np.arange(n) + 10**9}).write_csv(path)
    ways = {f"read by {name}": ("-c", f"path = {str(path)!r}; {code}") for name, code in READERS.items()}
    ways["rankfold fit"] = ("-m", "rankfold", "fit", path, "-o", folder / "model.npz")
    for way, arguments in ways.items():
        seconds, peak = best_cost(*arguments, repeats=2)
        row(f"{n:,}", way, round(seconds, 2), peak // n)


if __name__ == "__main__":
    full = options(__doc__).full
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch), [(300, 10), (20_000, 30), *([(200_000, 40), (200, 5_000)] if full else [])])
        ratings(Path(scratch), 10_000_000 if full else 1_000_000)
