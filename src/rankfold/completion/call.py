"""`rankfold.complete`: a low-rank matrix from some of its entries."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankfold.base.atomic import PathLike
from rankfold.completion import identifiability
from rankfold.completion.checkpoint import Checkpoint, as_checkpoint
from rankfold.completion.default import DefaultMethod
from rankfold.completion.learned_damping import Assumptions
from rankfold.completion.weighted import LOSSES, weighted
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.loop import Callback, Limits, StopReason
from rankfold.data.devices import on_gpu, using_device
from rankfold.data.entries.observed import ResidentEntries, as_entries
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.data.problem import Counted
from rankfold.errors import InputError, check_choice, check_ranks
from rankfold.kernels.threads import using_threads
from rankfold.methods.named import NAMED_METHODS, named_solver
from rankfold.methods.scaled_sgd import scaled_sgd_solver
from rankfold.schema.containers import frame_values

MAX_ITER = 5000


def complete(
    X: Any,
    *,
    rank: int | None = None,
    max_rank: int | None = None,
    weights: Any = None,
    loss: str = "squared",
    method: str = "auto",
    max_iter: int | None = None,
    tol: float | None = None,
    init: Any = None,
    step: float | None = None,
    damping: float | None = None,
    init_scale: float | None = None,
    psd: bool = False,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
    n_threads: int | None = None,
    device: Any = None,
    checkpoint: PathLike | Checkpoint | None = None,
) -> Fit:
    """Recover a low-rank matrix from some of its entries, noisy or exact.

    Args:
        X: An array with NaN in its gaps, a masked array, a pandas or polars frame of numbers, or a SciPy sparse
            matrix, in which a stored zero is observed and an absent cell is missing.
        rank: The rank, offsets included. "auto" learns it, and returns less than this if the data show less.
        max_rank: A limit on the rank that is learned.
        weights: With X's shape, or its pattern if sparse. An entry's noise variance is proportional to 1 / weight,
            and a weight of 0 leaves it out. Under the other losses, a weight is a number of trials or an exposure.
        loss: "squared"; "logistic" for entries of 0 and 1, whose chances are predicted; or "poisson" for counts.
        method: "auto", or a published method: "scaled_gd", "scaled_gd_lambda", "prec_gd", "scaled_sgd" or "gd".
        max_iter: The most sweeps over the data, all stages included; 5000 by default.
        tol: Stop when the residual is this share of the data's norm: by default 1e-12, or 1e-7 for float32 data.
            Noisy data never reach it, and stop when the fit has settled.
        init: A `Fit` or a pair of factors to go on from. Published methods also take "spectral" and "random".
        step: The step size of a published method.
        damping: The λ of "scaled_gd_lambda", in the units of X.
        init_scale: The size of a published method's random start.
        psd: Have a published method fit a positive semidefinite matrix.
        callback: Called with a `Progress` after each sweep; a true result stops the fit.
        random_state: A seed or generator. The same seed gives the same answer, at any number of threads.
        n_threads: By default, every core.
        device: "cpu", "cuda" or "cuda:1" (docs/gpu.md). By default a GPU if X is a CUDA tensor or CuPy array.
        checkpoint: A file in which "auto" keeps its state until it ends, and from which it resumes (docs/scale.md).
    """
    check_choice("method", method, ("auto", *NAMED_METHODS, "scaled_sgd"))
    check_choice("loss", loss, LOSSES)
    check_ranks(rank, max_rank)
    rng = np.random.default_rng(random_state)
    published: dict[str, Any] = {"step": step, "damping": damping, "init_scale": init_scale, "psd": psd}
    if method == "auto":
        given = [name for name, value in published.items() if value is not None and value is not False]
        if given := given + [f"init={init!r}"] * isinstance(init, str):
            raise InputError(f"{given[0]} belongs to the published methods. Name one with method=, or leave it out.")
    elif checkpoint is not None or isinstance(X, ShardedMatrix):
        raise InputError(f"method={method!r} runs in memory, with no checkpoint. Use method='auto'.")
    elif weights is not None or loss != "squared":
        raise InputError(f"method={method!r} is plain least squares. For weights or a loss, use method='auto'.")
    with using_threads(n_threads), using_device(device, X):
        if method == "scaled_sgd" and on_gpu():
            raise InputError("method='scaled_sgd' takes one entry at a time, so it needs device='cpu'. Or use 'auto'.")
        entries = as_entries(frame_values(X))
        if tol is None:
            tol = 1e-7 if entries.itemsize == 4 else 1e-12
        limits = Limits(max_iter=MAX_ITER if max_iter is None else max_iter, tol=tol, callback=callback)
        if method == "auto":
            data = weighted(entries, weights, loss)
            default = DefaultMethod(rank, max_rank, rng, Assumptions(data.likelihood))
            fit = data.restated(default.fit(data.entries, limits, init, as_checkpoint(checkpoint, random_state)))
        else:
            assert isinstance(entries, ResidentEntries)
            fit = _published(method, entries, limits, rank=rank or max_rank, rng=rng, init=init, **published)
        # Lines with too few entries are what makes the default solver crawl, and more sweeps would not help.
        crawled = method == "auto" and max_iter is None and fit.stop_reason is StopReason.MAX_ITER
        if (crawled or fit.stop_reason is StopReason.CONVERGED) and identifiability.has_too_few_entries(fit, psd):
            fit = replace(fit, stop_reason=StopReason.UNDERDETERMINED)
    return delivered(fit)


def _published(method: str, entries: ResidentEntries, limits: Limits, **settings: Any) -> Fit:
    if settings["psd"] and len(set(entries.shape)) > 1:
        raise InputError(f"psd=True needs a square matrix; got shape {entries.shape}.")
    problem = entries.least_squares()
    assert isinstance(problem, Counted)
    if method == "scaled_sgd":
        return solve(scaled_sgd_solver(problem, entries.triplets(), **settings), limits, method, problem.counts)
    return solve(named_solver(method, problem, **settings), limits, method, problem.counts)
