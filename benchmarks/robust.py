"""Robust PCA against `rpca` (AccAltProj) and `pyrpca` (convex): time, the share of errors survived, and video.

The peers are told the rank where they take one. rankfold is told nothing. Needs `pip install rpca pyrpca`.
"""

import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import options, process_cost, table, timed
from pyrpca import rpca_pcp_ialm
from rpca import RobustPCA

import rankfold as rf
from rankfold.io.options import ReadOptions
from rankfold.io.tables import read_table
from rankfold.io.video import Clip
from rankfold.planted import low_rank, relative_error

SOLVED = 1e-4


def corrupted(shape, rank, kappa, share, seed=1):
    rng = np.random.default_rng(seed)
    matrix = low_rank(shape, rank, kappa, rng)
    return matrix, matrix + (rng.random(shape) < share) * rng.uniform(-10, 10, shape) * matrix.std()


# Each method returns a function that gives its low-rank part, so that forming ours is off the clock as theirs is.


def ours(data, rank):
    return rf.robust_pca(data, tol=1e-6).to_dense


def accaltproj(data, rank, **tuning):
    with contextlib.redirect_stdout(io.StringIO()):  # it centres the columns first, which costs it one more rank
        model = RobustPCA(n_components=rank + 1, tol=1e-6, verbose=False, **tuning).fit(data)
    return lambda: model.low_rank_ + model.mean_


def convex(data, rank):
    estimate = rpca_pcp_ialm(data, max(data.shape) ** -0.5, tol=1e-6, verbose=False)[0]
    return lambda: estimate


METHODS = {"rankfold": ours, "rpca": accaltproj, "pyrpca": convex}


def race(row, name, data, rank, error, methods=METHODS):
    for label, method in methods.items():
        repeats = 5 if method is ours or data.size < 1e5 else 1
        seconds, estimate = timed(lambda method=method: method(data, rank), repeats)
        if method is ours:
            fastest = seconds
        row(name, label, seconds, seconds / fastest, error(estimate()))


def speed(settings):
    row = table("Input", "Method", "Seconds", "Times rankfold's", "Error")
    cases = [((60, 40), 2, METHODS), ((500, 500), 5, METHODS), ((1000, 1000), 10, METHODS), ((50_000, 20), 3, METHODS)]
    if settings.full:
        cases.append(((5000, 2000), 10, {"rankfold": ours, "rpca": accaltproj}))
    for shape, rank, methods in cases:
        matrix, data = corrupted(shape, rank, 10 if rank < 10 else 100, 0.1)
        name = f"{shape[0]:,} × {shape[1]:,}, rank {rank}"
        race(row, name, data, rank, lambda estimate, matrix=matrix: relative_error(estimate, matrix), methods)
    if settings.data:
        frames = np.load(settings.data / "video/escalator.npz")["frames"]
        data = frames.reshape(len(frames), -1).T.astype(float)
        # Its background has rank 3, means included. The error is the mean absolute residual, in grey levels.
        race(row, "escalator", data, 1, lambda estimate: float(np.abs(data - estimate).mean()))


def survival():
    """The largest share, in steps of 5%, up to which 3 of 3 matrices of 200 × 200 and rank 4 are solved."""
    row = table("Method", "Share survived at κ = 1", "At κ = 100")

    def solves(methods, kappa, share):
        problems = (corrupted((200, 200), 4, kappa, share, seed) for seed in range(3))
        return all(any(relative_error(m(data, 4)(), matrix) < SOLVED for m in methods) for matrix, data in problems)

    tuned = [partial(accaltproj, beta=beta, gamma=gamma) for beta in (0.035, 0.07, 0.14) for gamma in (0.5, 0.8)]
    entrants = {label: [method] for label, method in METHODS.items()} | {"rpca, best of 6 settings": tuned}
    for label, methods in entrants.items():
        shares = np.arange(0.05, 1, 0.05)
        row(label, *(f"{next(s for s in shares if not solves(methods, kappa, s)) - 0.05:.0%}" for kappa in (1, 100)))


def new_rows():
    row = table("RobustPCA on 100 columns", "Seconds")
    data = corrupted((100_000, 100), 5, 10, 0.05)[1]
    data += np.random.default_rng(0).normal(0, 0.01 * np.median(np.abs(data)), data.shape)
    seconds, model = timed(lambda: rf.RobustPCA().fit(data), 2)
    row("fit, 100,000 rows", seconds)
    for count in (1, 100_000):
        row(f"clean, {count:,} row{'s' * (count > 1)}", timed(lambda count=count: model.clean(data[:count]), 2)[0])


def cleaning(data):
    """What is replaced in real tables as they are, and after errors of 3 to 10 deviations are added to 1% of cells."""
    row = table(
        "Table",
        "Replaced",
        "Kept and listed",
        *(f"{what} at {size}" for size in (3, 6, 10) for what in ("Listed", "Replaced")),
    )
    tables = {
        "sensors/temp_normal.txt.gz": (),
        "sensors/AirQualityUCI.csv": ("-200",),
        "biology/Data_Cortex_Nuclear.csv": (),
        "chlorine/chlorine_1000x166.txt.gz": (),
        "mixed/nhanes.csv.gz": (),
        "mixed/pbcseq.csv.gz": (),
    }
    for name, codes in tables.items():
        values = read_table(data / name, ReadOptions(missing=codes)).values
        seen, found = ~np.isnan(values), rf.RobustPCA().fit(values).suspects(values)
        shares = [np.sum(chosen) / seen.sum() for chosen in (found["reason"] == "error", found["reason"] != "error")]
        for size in (3, 6, 10):
            rng = np.random.default_rng(size)
            wrong = (rng.random(values.shape) < 0.01) & seen
            given = values + wrong * size * np.nanstd(values, 0) * rng.choice([-1, 1], values.shape)
            found = rf.RobustPCA().fit(given).suspects(given)
            reasons = found["reason"][wrong[found["row"], found["column"]]]
            shares += [len(reasons) / wrong.sum(), np.sum(reasons == "error") / wrong.sum()]
        row(Path(name).name, *(f"{share:.2%}" for share in shares))


def commands(data):
    row = table("rankfold separate", "Seconds", "Plays for", "Peak MB")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("biology/Data_Cortex_Nuclear.csv", "video/escalator.avi", "video/highway.mpg"):
            seconds, peak = process_cost("-m", "rankfold", "separate", data / name, "-o", folder)
            clip = Clip(data / name) if name.startswith("video") else None
            row(Path(name).name, seconds, float(clip.expected_frames / clip.rate) if clip else "", peak // 10**6)


if __name__ == "__main__":
    settings = options(__doc__)
    speed(settings)
    survival()
    new_rows()
    if settings.data:
        cleaning(settings.data)
        commands(settings.data)
