"""`complete` on arrays with three and four axes, against TensorLy's masked CP with its rank tuned on the test cells."""

from functools import partial

import numpy as np
from harness import options, table, timed

import rankfold as rf


def arrays(folder, full):
    """With the share that is hidden, and the ranks and iterations that TensorLy may choose from."""
    rng = np.random.default_rng(0)
    planted = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((length, 5)) for length in (60, 50, 40)))
    yield "planted, CP rank 5", planted + 0.2 * rng.standard_normal(planted.shape), 0.7, [(5, 50)]
    if folder:
        yield "IL-2", np.load(folder / "biology/IL2_Response_Tensor.npy"), 0.3, [(r, 500) for r in (10, 15, 20, 30)]
        pines = np.load(folder / "hyperspectral/indian_pines_80x80.npz")["cube"].astype(float)
        yield "Indian Pines", pines, 0.9, [(40, 100), (40, 300), (80, 300)][: 3 if full else 1]


def tensorly_cp(X, rank, iterations):
    from tensorly import cp_to_tensor
    from tensorly.decomposition import parafac

    seen = ~np.isnan(X)
    start = np.where(seen, X, X[seen].mean())
    return cp_to_tensor(parafac(start, rank, iterations, init="random", mask=1.0 * seen, tol=0, random_state=0))


def race(folder, full):
    """TensorLy's time is that of its best run alone, without the search for it."""
    row = table("array", "hidden", "our error", "s", "TensorLy's", "s", "times sooner")
    for name, truth, share, grid in arrays(folder, full):
        hidden = (np.random.default_rng(0).random(truth.shape) < share) & ~np.isnan(truth)
        X = np.where(hidden, np.nan, truth)

        def scored(work, repeats, truth=truth, hidden=hidden):
            seconds, filled = timed(work, repeats)
            return float(np.linalg.norm((filled - truth)[hidden]) / np.linalg.norm(truth[hidden])), seconds

        ours = scored(lambda X=X: rf.complete(X).to_dense(), 3)
        theirs = min(scored(partial(tensorly_cp, X, *choice), 1 if X.size > 1e6 else 2) for choice in grid)
        row(name, share, *ours, *theirs, theirs[1] / ours[1])


if __name__ == "__main__":
    chosen = options(__doc__)
    race(chosen.data, chosen.full)
