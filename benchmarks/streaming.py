"""Alecton, StreamingPCA and `rankfold track`, beside LIBMF, IncrementalPCA and GROUSE.

python benchmarks/streaming.py [--data FOLDER] [--full]      needs libmf and pandas; --data also needs av
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from harness import options, process_cost, table, timed
from sklearn.decomposition import IncrementalPCA

import rankfold as rf

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from subspace_tracking import grouse, jumping_stream

RANK = 10


def planted_rows(length, width):
    rng = np.random.default_rng(1)
    rows = rng.standard_normal((length, 30)) * 0.85 ** np.arange(30) @ rng.standard_normal((30, width))
    return rows + 0.2 * rng.standard_normal(rows.shape)


def real_rows(folder):
    import av

    yield "spectral cube", np.load(folder / "hyperspectral/indian_pines_80x80.npz")["cube"].reshape(-1, 200), 500
    yield "escalator video", np.load(folder / "video/escalator.npz")["frames"].reshape(198, -1), 50
    with av.open(str(folder / "video/highway.mpg")) as video:
        frames = [frame.to_ndarray(format="gray")[::4, ::4].ravel() for frame in video.decode(video=0)]
    yield "highway video", np.array(frames), 100


def one_pass(settings):
    """Each model is fed the same batches, in the data's own order."""
    cases = [("tiny", planted_rows(400, 30), 50), ("usual", planted_rows(20_000, 400), 400)]
    cases += [("ten times", planted_rows(200_000, 400), 400)] if settings.full else []
    row = table("Rows", "Shape", "Batch", "Ours, s", "IncrementalPCA, s", "Times", "Our variance", "Its variance")
    for name, rows, batch in [*cases, *(real_rows(settings.data) if settings.data else ())]:
        rows = rows.astype(float, copy=False)

        def fed(model, rows=rows, batch=batch):
            for start in range(0, len(rows), batch):
                model.partial_fit(rows[start : start + batch])
            return model.components_

        ours = timed(lambda: fed(rf.StreamingPCA(RANK)))
        theirs = timed(lambda: fed(IncrementalPCA(RANK)), 1 if rows.size > 1e5 else 3)
        centred = rows - rows.mean(0)
        best = np.linalg.eigvalsh(centred.T @ centred if len(rows) > rows.shape[1] else centred @ centred.T)[-RANK:]
        shares = (f"{np.square(centred @ axes.T).sum() / best.sum():.3%}" for _, axes in (ours, theirs))
        row(name, "{:,} × {:,}".format(*rows.shape), batch, ours[0], theirs[0], theirs[0] / ours[0], *shares)


def single_rows():
    rows = planted_rows(3000, 400)
    ours, theirs = rf.StreamingPCA(RANK).fit(rows), IncrementalPCA(RANK).fit(rows[:100])
    row = table("One row of 400", "Ours, µs", "IncrementalPCA, µs", "Times")

    def microseconds(call, count):
        return timed(lambda: [call(one[None]) for one in rows[:count]])[0] * 1e6 / count

    for method in ("partial_fit", "transform"):
        costs = microseconds(getattr(ours, method), 2048), microseconds(getattr(theirs, method), 100)
        row(method, *costs, costs[1] / costs[0])


def entry_rates():
    """Ours is the whole call. LIBMF's is its time for further epochs, so its set-up is not counted."""
    from libmf import mf

    row = table("n", "Samples", "Alecton, millions a second", "LIBMF on one thread", "Times")
    for n, count in [(1000, 5_000_000), (1_000_000, 50_000_000)]:
        rng = np.random.default_rng(0)
        factor = rng.choice(np.float32([-1, 1]), (n, RANK))
        rows, cols = rng.integers(0, n, (2, min(count, 10_000_000)), np.int32)
        values = np.einsum("ij,ij->i", factor[rows], factor[cols])
        batches = [(rows, cols, values)] * (count // len(values))
        with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):  # too few for the larger n
            seconds, _ = timed(lambda n=n, given=batches: rf.alecton(given, rank=RANK, shape=(n, n), psd=True), 2)
        triplets = np.c_[rows, cols, values][:5_000_000].astype(np.float32)
        short, long = (
            timed(lambda model=model, data=triplets: model.fit(data), 1)[0]
            for model in (mf.MF(k=RANK, nr_threads=1, nr_iters=epochs, quiet=True) for epochs in (1, 9))
        )
        ours, theirs = count / seconds / 1e6, 8 * len(triplets) / (long - short) / 1e6
        row(f"{n:,}", f"{count:,}", ours, theirs, ours / theirs)


def locking_on():
    """Half the cells are missing, and the subspace jumps at row 600. Each method has its best setting of several."""
    row = table("Columns", "Rank", "Noise", "Our rows to ρ = 0.99", "Half-life", "GROUSE's rows", "Its step")
    for width, rank, noise in [(100, 5, 0.01), (100, 5, 0.2), (500, 10, 0.05)]:
        streams = [jumping_stream(width, rank, noise, [600, 400], seed) for seed in range(3)]

        def ours(rows, half_life, rank=rank):
            model = rf.StreamingPCA(rank, half_life=half_life).fit(rows[:600])
            return (model.partial_fit(part).components_.T for part in rows[600:].reshape(-1, 4, rows.shape[1]))

        def theirs(rows, step, rank=rank):
            return [basis for basis, _ in grouse(rows, rank, step)][603::4]

        def needed(method, setting, streams=streams):
            """Rows after which ρ stays above 0.99: the median over the streams."""
            lost = ([rf.rho(bases[-1], found) < 0.99 for found in method(rows, setting)] for rows, _, bases in streams)
            return np.median([np.inf if run[-1] else 4 * (len(run) - run[::-1].index(True) + 1) for run in lost])

        best = min((needed(ours, half_life), half_life) for half_life in (4, 8, 16, 64))
        row(width, rank, noise, *best, *min((needed(theirs, step), step) for step in (0.1, 0.25, 0.5, 1.0, 1.4)))


PEER_SCRIPT = """
import sys, numpy as np, pandas as pd
from sklearn.decomposition import IncrementalPCA
model = IncrementalPCA(10)
with open(sys.argv[2], "w") as out:
    for number, chunk in enumerate(pd.read_csv(sys.argv[1], chunksize=5000)):
        rough = chunk.fillna(chunk.mean()).to_numpy()
        rebuilt = model.partial_fit(rough).inverse_transform(model.transform(rough))
        filled = pd.DataFrame(np.where(chunk.isna(), rebuilt, rough), columns=chunk.columns)
        filled.assign(score=np.linalg.norm(rough - rebuilt, axis=1)).to_csv(out, header=not number, index=False)
"""


def file_to_file(settings):
    """The peer is pandas in chunks around IncrementalPCA, which sees column means in the gaps."""
    headings = "Ours, s", "Peak MB", "Fill error", "pandas and IncrementalPCA, s", "Peak MB", "Fill error"
    row = table("Rows of 50", "Gaps", "File MB", *headings)
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.csv"), Path(folder, "out.csv")
        for length, share in [(200, 0.1), (50_000, 0), (50_000, 0.1)] + [(500_000, 0.1)] * settings.full:
            rows = planted_rows(length, 50).round(4)
            gaps = np.random.default_rng(0).random(rows.shape) < share
            pl.from_numpy(np.where(gaps, np.nan, rows)).fill_nan(None).write_csv(source)
            cells = []
            for arguments in (("-m", "rankfold", "track", source, "-o", out), ("-c", PEER_SCRIPT, source, out)):
                seconds, peak = process_cost(*arguments)
                errors = (pl.read_csv(out).to_numpy()[:, :-1] - rows)[gaps]
                cells += [seconds, round(peak / 1e6), float(np.sqrt(np.nanmean(errors**2))) if share else "-"]
            row(f"{length:,}", f"{share:.0%}", source.stat().st_size / 1e6, *cells)


if __name__ == "__main__":
    chosen = options(__doc__)
    one_pass(chosen)
    single_rows()
    entry_rates()
    locking_on()
    file_to_file(chosen)
