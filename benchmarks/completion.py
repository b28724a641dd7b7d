"""`complete` against LIBMF on ratings, and against Pymanopt and a NumPy ScaledGD on exact matrices."""

import threading
import tracemalloc
import warnings
from functools import partial
from itertools import count

import numpy as np
import rivals
import scipy.io
import scipy.sparse
from harness import options, table, timed

import rankfold as rf
from rankfold import planted
from rankfold.data.entries.grouped import record_type
from rankfold.kernels.cpu.blocks import improve_rows
from rankfold.kernels.cpu.gather import OVERHANG, row_start, width_tag
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.cpu.lanes import aligned_zeros, load_two, total

LIBMF_RANKS, LIBMF_PENALTIES = (32, 64), (0.03, 0.05, 0.1)
LIBMF_PATIENCE = 30  # seconds


class Split:
    """Nine tenths of the ratings to fit, and the RMSE of clipped predictions on the rest."""

    def __init__(self, users, items, values):
        rows, cols = (np.unique(ids, return_inverse=True)[1].astype("i4") for ids in (users, items))
        shape, values = (rows.max() + 1, cols.max() + 1), values.astype("f4")
        once = np.sort(np.unique(np.ravel_multi_index((rows, cols), shape), return_index=True)[1])
        train, test = np.split(np.random.default_rng(1).permutation(once), [9 * len(once) // 10])
        train.sort()
        self.train = scipy.sparse.coo_array((values[train], (rows[train], cols[train])), shape=shape)
        self.cells, self.truth = (rows[test], cols[test]), values[test]

    def error(self, predict):
        predicted = np.clip(predict(*self.cells), self.train.data.min(), self.train.data.max())
        return float(np.sqrt(np.mean((predicted - self.truth) ** 2)))


def ratings_sets(folder, full):
    if folder:
        yield "filmtrust", Split(*np.loadtxt(folder / "filmtrust/ratings.txt").T)
        yield "ml-100k", Split(*np.loadtxt(folder / "ml-100k/u.data").T[:3])
        yield (
            "ml-latest-small",
            Split(*np.loadtxt(folder / "ml-latest-small/ratings.csv.gz", delimiter=",", skiprows=1).T[:3]),
        )
        parts = scipy.io.loadmat(folder / "ml-1m/moviedata.mat")
        yield "ml-1m", Split(*np.vstack([parts["train_vec"], parts["probe_vec"]]).T)
    for name, sizes in [("planted 1M", (9000, 3000, 1_200_000)), ("planted 10M", (60_000, 12_000, 11_000_000))][
        : 1 + full
    ]:
        ratings = planted.ratings(*sizes, np.random.default_rng(5))
        yield name, Split(ratings.row, ratings.col, ratings.data)


def libmf(data, rank, penalty, epochs=10, repeats=1):
    """RMSE and seconds."""
    from libmf import mf

    triplets = np.ascontiguousarray(np.c_[data.train.row, data.train.col, data.train.data], "f4")
    settings = {"lambda_p1": 0, "lambda_q1": 0, "lambda_p2": penalty, "lambda_q2": penalty, "quiet": True}
    model = mf.MF(k=rank, nr_threads=2, nr_bins=20, nr_iters=epochs, **settings)
    seconds = []
    for _ in range(repeats + 2):  # on two threads LIBMF sometimes deadlocks at its end; such a run is abandoned
        run = threading.Thread(target=lambda: seconds.append(timed(partial(model.fit, triplets), 1)[0]), daemon=True)
        run.start()
        run.join(LIBMF_PATIENCE)
        if len(seconds) == repeats:
            break
    P, Q = model.p_factors(), model.q_factors()

    def predict(rows, cols):
        products = np.einsum("ij,ij->i", P.take(rows, 0, mode="clip"), Q.take(cols, 0, mode="clip"))
        return np.nan_to_num(products, nan=model.model.b)

    return data.error(predict), min(seconds)


def bytes_per_entry(X):
    """The peak of NumPy's and Numba's allocations, less the factors that are returned."""
    tracemalloc.start()
    fit = rf.complete(X, n_threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - fit.left.nbytes - fit.right.nbytes) / X.nnz


def race_ratings(folder, full):
    """LIBMF's rank and penalty are tuned on the test set. Then rankfold gets the sweeps it needs to match its RMSE."""
    row = table("ratings", "LIBMF RMSE", "s", "s to match", "times faster", "default RMSE", "s", "bytes an entry")
    for name, data in ratings_sets(folder, full):
        grid = [(rank, penalty) for rank in LIBMF_RANKS for penalty in LIBMF_PENALTIES]
        goal, theirs = libmf(data, *min(grid, key=lambda choice: round(libmf(data, *choice)[0], 3)), repeats=3)
        ours = partial(rf.complete, data.train, n_threads=2)
        whole, fit = timed(ours)
        sweeps = next(n for n in count(1) if n >= fit.n_iter or data.error(ours(max_iter=n).predict) <= goal)
        matched = timed(partial(ours, max_iter=sweeps), 5)[0] if data.error(fit.predict) <= goal else np.inf
        row(name, goal, theirs, matched, theirs / matched, data.error(fit.predict), whole, bytes_per_entry(data.train))


def race_exact():
    """To an error of 1e-8. The rivals are told the rank and the number of steps; rankfold is told neither."""
    row = table("exact matrix", "κ", "rankfold s", "Pymanopt s", "NumPy ScaledGD s", "times faster", "bytes an entry")
    for side, rank in [(1000, 5), (2000, 10)]:
        for kappa in (1, 100):
            rng = np.random.default_rng(5)
            truth = planted.low_rank((side, side), rank, kappa, rng)
            X = planted.sample_entries(truth, rank, 6, rng)
            ours, fit = timed(partial(rf.complete, X, tol=3e-9))
            assert planted.relative_error(fit.to_dense(), truth) <= 1e-8
            problem, theirs = (*rivals.entries_pair(X), rank), []
            for rival in (rivals.pymanopt_cg, rivals.numpy_scaled_gd):
                steps = rivals.steps_to(1e-8, truth, rival, *problem, most=400)
                theirs.append(timed(partial(rival, *problem, steps), 2)[0] if steps else np.inf)
            row(f"{side}², rank {rank}", kappa, ours, *theirs, min(theirs) / ours, bytes_per_entry(X))


@kernel
def only_gather(records, factor):
    """Add up the factor rows that a pass reads, and do nothing else."""
    sums = load_two(factor, 0)
    for place in range(0, len(records) - 1, 2):
        first, second = row_start(records, place, 32), row_start(records, place + 1, 32)
        sums = sums + (load_two(factor, first) + load_two(factor, second))
    return total(sums)


def kernel_limit():
    """A half-sweep at width 32 on one thread, which reads each entry's factor row twice."""
    row = table("other factor, MB", "ns an entry", "ns to gather it twice")
    rng, n_rows, length = np.random.default_rng(0), 10_000, 200
    for n_other in (4000, 70_000, 1_000_000):
        other, own = aligned_zeros((n_other, 32), "f4"), aligned_zeros((n_rows, 32), "f4")
        other[:] = rng.random(other.shape, "f4")
        records = np.ones(n_rows * length + OVERHANG, record_type("f4"))
        records["index"] = rng.integers(n_other, size=len(records))
        starts, totals, identity = length * np.arange(n_rows + 1), np.full(n_rows, length, "f4"), np.eye(32, dtype="f4")
        plan = identity, identity, other, np.ones((3, 32), "f4"), 1.0, 1.0, width_tag(other)
        sums = np.zeros((2, 32, 32), "f4")
        step, _ = timed(partial(improve_rows, starts, records, totals, own, own[:0], *plan, sums), 7)
        gather, _ = timed(partial(only_gather, records, other), 7)
        row(other.nbytes / 1e6, 1e9 * step / len(records), 2e9 * gather / len(records))


if __name__ == "__main__":
    chosen = options(__doc__)
    warnings.simplefilter("ignore", rf.ConvergenceWarning)
    race_ratings(chosen.data, chosen.full)
    race_exact()
    kernel_limit()
