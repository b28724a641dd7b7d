"""`method="varpro"` against damped variable projection in plain NumPy, on three sets with a best known optimum."""

from functools import partial

import numpy as np
import scipy.io
from harness import options, table, timed
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from threadpoolctl import threadpool_limits

import rankfold as rf

SETS = {"dino_trimmed": (4, 1.084673), "giraffe": (6, 0.322795), "face_trimmed": (4, 0.022461)}
CLOSE_ENOUGH = 1.0005
SEEDS = range(4)


def numpy_varpro(X, rank, goal, rng):
    """Ruhe and Wedin's second algorithm with damping, batched over columns, from a random start. Returns the RMS."""
    seen, values, m = np.isfinite(X).T, np.nan_to_num(X).T, len(X)

    def project(U):
        U = np.linalg.qr(U)[0]
        Q, R = np.linalg.qr(seen[:, :, None] * U)
        V = np.linalg.solve(R, Q.mT @ values[:, :, None])[..., 0]
        residuals = values - seen * (V @ U.T)
        return U, V, Q, residuals, np.sqrt(np.sum(residuals**2) / seen.sum())

    (U, V, Q, residuals, rms), damping = project(rng.standard_normal((m, rank))), 1e-4
    for _ in range(300):
        B = (Q.mT[:, :, :, None] * V[:, None, None, :]).reshape(-1, m * rank)
        H, before = -(B.T @ B), rms
        H.reshape(m, rank, m, rank)[np.arange(m), :, np.arange(m)] += np.tensordot(
            seen.T, V[:, :, None] * V[:, None], 1
        )
        while rms == before and damping < 1e8:
            try:
                factored = cho_factor(H + damping * H.diagonal().mean() * np.eye(len(H)), check_finite=False)
                trial = project(U + cho_solve(factored, (residuals.T @ V).ravel()).reshape(m, rank))
            except LinAlgError:
                trial = (np.inf,)
            if trial[-1] < rms:
                (U, V, Q, residuals, rms), damping = trial, max(damping / 10, 1e-14)
            else:
                damping *= 10
        if rms <= goal or rms > (1 - 1e-9) * before:
            break
    return rms


def until_solved(X, rank, goal, seed):
    """The rival is told the optimum: it stops on reaching it, and starts again until it does. Returns the starts."""
    rng = np.random.default_rng(seed)
    return next((start for start in range(1, 31) if numpy_varpro(X, rank, goal, rng) <= goal), np.inf)


def mean_time(work):
    """Over the seeds; and the results."""
    seconds, results = zip(*(timed(partial(work, seed), 1) for seed in SEEDS), strict=True)
    return float(np.mean(seconds)), results


def race(name, X, rank, best, row):
    goal = CLOSE_ENOUGH * best
    ours = partial(rf.complete, X, rank=rank, method="varpro")
    whole, fits = mean_time(lambda seed: ours(random_state=seed))
    worst = max(np.sqrt(np.nanmean((fit.to_dense() - X) ** 2)) for fit in fits)
    relative_goal = goal / np.sqrt(np.nanmean(X**2))
    matched, _ = mean_time(lambda seed: ours(random_state=seed, callback=lambda now: now.residual <= relative_goal))
    with threadpool_limits(1):  # at these sizes NumPy's and SciPy's threads only hinder each other
        theirs, starts = mean_time(partial(until_solved, X, rank, goal))
    row(name, str(best), f"{worst:.6f}", whole, matched, float(np.mean(starts)), theirs, theirs / matched)


if __name__ == "__main__" and (folder := options(__doc__).data):
    rf.complete(np.eye(4) + 1, rank=2, method="varpro")
    line = table("set", "best known RMS", "our worst", "s", "s to within 0.05%", "NumPy's starts", "s", "times sooner")
    for title, (its_rank, its_best) in SETS.items():
        file = scipy.io.loadmat(folder / f"sfm/{title}.mat")
        race(title, np.where(file["W"] != 0, file["M"], np.nan), its_rank, its_best, line)
