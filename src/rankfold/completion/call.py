"""`rankfold.complete`: a low-rank matrix from some of its entries."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.completion import identifiability
from rankfold.completion.automatic import Automatic
from rankfold.completion.checkpoint import Checkpoint, as_checkpoint, solve_resumably
from rankfold.completion.multistart import Restarts
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.loop import Callback, Estimate, Limits, StopReason
from rankfold.core.starts import given_start
from rankfold.data.devices import on_gpu, using_device
from rankfold.data.entries.backend import Backend, LocalBackend
from rankfold.data.entries.least_squares import EntryProblem
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.data.entries.triplets import Triplets, as_triplets
from rankfold.errors import InputError, check_choice, check_ranks
from rankfold.kernels.threads import using_threads
from rankfold.methods.named import NAMED_METHODS, named_solver
from rankfold.methods.scaled_sgd import scaled_sgd_solver

MAX_ITER = 5000


def complete(
    X: Any,
    *,
    rank: int | None = None,
    max_rank: int | None = None,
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
        X: An array with NaN in its gaps, a masked array, or a SciPy sparse matrix. A stored zero is observed and an
            absent cell is missing.
        rank: The rank, offsets included. "auto" learns it, and returns less than this if the data show less.
        max_rank: A limit on the rank that is learned.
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
    check_ranks(rank, max_rank)
    rng = np.random.default_rng(random_state)
    published: dict[str, Any] = {"step": step, "damping": damping, "init_scale": init_scale, "psd": psd}
    if method == "auto":
        given = [name for name, value in published.items() if value is not None and value is not False]
        if given := given + [f"init={init!r}"] * isinstance(init, str):
            raise InputError(f"{given[0]} belongs to the published methods. Name one with method=, or leave it out.")
    elif checkpoint is not None or isinstance(X, ShardedMatrix):
        raise InputError(f"method={method!r} runs in memory, with no checkpoint. Use method='auto'.")
    with using_threads(n_threads), using_device(device, X):
        if method == "scaled_sgd" and on_gpu():
            raise InputError("method='scaled_sgd' takes one entry at a time, so it needs device='cpu'. Or use 'auto'.")
        observed = _observed(X)
        if tol is None:
            tol = 1e-7 if observed.itemsize == 4 else 1e-12
        limits = Limits(max_iter=MAX_ITER if max_iter is None else max_iter, tol=tol, callback=callback)
        if method == "auto":
            automatic = partial(_automatic, observed, rank, max_rank, rng)
            resumable = as_checkpoint(checkpoint, random_state)
            if observed.sample is None:
                fit = automatic(limits, init, checkpoint=resumable)
            else:
                restarts = Restarts(automatic, observed.entries, observed.sample, limits, rng)
                first_limits = limits if resumable else restarts.first_limits  # a checkpoint ends with its fit
                fit = restarts.checked(automatic(first_limits, init, checkpoint=resumable))
        else:
            fit = _published(method, observed, limits, rank=rank or max_rank, rng=rng, init=init, **published)
        # Lines with too few entries are what makes the default solver crawl, and more sweeps would not help.
        crawled = method == "auto" and max_iter is None and fit.stop_reason is StopReason.MAX_ITER
        if (crawled or fit.stop_reason is StopReason.CONVERGED) and identifiability.has_too_few_entries(fit, psd):
            fit = replace(fit, stop_reason=StopReason.UNDERDETERMINED)
    return delivered(fit)


class _Observed(NamedTuple):
    """All that differs by device: the entries as they were read, and how each kind of solver gets its layout."""

    entries: Callable[[], Any]
    shape: tuple[int, int]
    itemsize: int
    held: Callable[[], Backend]
    exact: Callable[..., Any] | None = None
    sample: Array | None = None
    """Of the values. Shards have neither this nor the exact layout."""


def _observed(X: Any) -> _Observed:
    if isinstance(X, ShardedMatrix):
        if on_gpu():
            raise InputError("Shards are fitted by CPUs. Use the device 'cpu', or read the entries into memory.")
        return _Observed(lambda: X, X.shape, X.dtype.itemsize, X.backend)
    passes: tuple[Any, ...] = as_triplets, LocalBackend.from_triplets, EntryProblem
    if on_gpu():
        from rankfold.data.entries.gpu.backend import GpuBackend
        from rankfold.data.entries.gpu.least_squares import GpuEntryProblem
        from rankfold.data.entries.gpu.triplets import as_gpu_triplets

        passes = as_gpu_triplets, GpuBackend, GpuEntryProblem
    read, held, exact = passes
    kept = [read(X)]
    shape, sample = kept[0].shape, identifiability.sampled_values(kept[0])

    def entries() -> Any:
        """Those of a CSR matrix are quickly read again, so their row numbers are not held through the solve."""
        if getattr(X, "format", None) != "csr" or on_gpu():
            return kept[0]
        return kept.pop() if kept else read(X)

    layouts = lambda: held(entries()), lambda *scale: exact(entries(), *scale)
    return _Observed(entries, shape, sample.itemsize, *layouts, sample)


def _published(method: str, observed: _Observed, limits: Limits, **settings: Any) -> Fit:
    assert observed.exact is not None
    if settings["psd"] and len(set(shape := observed.shape)) > 1:
        raise InputError(f"psd=True needs a square matrix; got shape {shape}.")
    problem = observed.exact()
    if method == "scaled_sgd":
        return solve(scaled_sgd_solver(problem, observed.entries(), **settings), limits, method, problem.counts)
    return solve(named_solver(method, problem, **settings), limits, method, problem.counts)


def _automatic(
    observed: _Observed,
    rank: int | None,
    max_rank: int | None,
    rng: np.random.Generator,
    limits: Limits,
    init: Any = None,
    part: Triplets | None = None,
    checkpoint: Checkpoint | None = None,
) -> Fit:
    if part is not None:
        observed = _observed(scipy.sparse.coo_array((part.values, (part.rows, part.cols)), part.shape))
    shape, start = observed.shape, None
    if init is not None:
        start = Estimate(*given_start(shape, np.dtype(float), init, copy=False), noise=getattr(init, "noise", np.inf))
    build = partial(
        Automatic,
        observed.held,
        observed.exact,
        max_rank=rank or max_rank or min(shape),
        rank_known=rank is not None,
        tol=limits.tol,
        rng=rng,
        start=start,
    )
    if checkpoint:
        return solve_resumably(
            build, limits, checkpoint, as_entries(observed.entries()), rng, {"rank": rank, "max_rank": max_rank}
        )
    with closing(build()) as solver:
        return solve(solver, limits, "auto", solver.counts)
