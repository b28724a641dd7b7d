"""`rankfold.complete`: a low-rank matrix from some of its entries."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, on_host
from rankfold.base.atomic import PathLike
from rankfold.completion import identifiability
from rankfold.completion.checkpoint import Checkpoint, as_checkpoint
from rankfold.completion.complex_entries import complete_complex, complex_callback
from rankfold.completion.default import DefaultMethod
from rankfold.completion.learned_damping import Assumptions
from rankfold.completion.optimum import least_squares_optimum
from rankfold.completion.unfoldings import complete_array
from rankfold.completion.weighted import LOSSES, weighted
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.loop import Callback, Limits, StopReason
from rankfold.data.devices import fetched, on_gpu, using_device
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.data.problem import Counted
from rankfold.errors import InputError, check_choice, check_rank_fits, check_ranks
from rankfold.kernels.threads import using_threads
from rankfold.methods.named import NAMED_METHODS, named_solver
from rankfold.methods.scaled_sgd import scaled_sgd_solver
from rankfold.schema.containers import as_frame

MAX_ITER = 5000


def complete(
    X: Any,
    *,
    rank: int | None = None,
    max_rank: int | None = None,
    weights: Any = None,
    loss: str = "squared",
    missing: Any = None,
    keep: Any = None,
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
) -> Fit | Any:
    """Recover a low-rank matrix from some of its entries, noisy or exact, real or complex.

    An array with three or more axes gives an `ArrayFit`; the settings then apply to each unfolding that is tried.

    Args:
        X: An array with NaN in its gaps, a masked array, a pandas or polars frame of numbers, or a SciPy sparse
            matrix, in which a stored zero is observed and an absent cell is missing.
        rank: The rank, offsets included. "auto" learns it, and returns less than this if the data show less.
        max_rank: A limit on the rank that is learned.
        weights: With X's shape, or its pattern if sparse. An entry's noise variance is proportional to 1 / weight,
            and a weight of 0 leaves it out. Under the other losses, a weight is a number of trials or an exposure.
        loss: "squared"; "logistic" for entries of 0 and 1, whose chances are predicted; or "poisson" for counts.
        missing: Codes for a gap, such as -999, as `LowRankImputer` takes them. A frame with a plain code is refused
            until it is named here or in `keep`.
        keep: Values that look like such codes, and are data.
        method: "auto"; "varpro" for the least-squares optimum; or a published method: "scaled_gd", "scaled_gd_lambda",
            "prec_gd", "scaled_sgd" or "gd".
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
    check_choice("method", method, ("auto", *NAMED_METHODS, "scaled_sgd", "varpro"))
    check_choice("loss", loss, LOSSES)
    check_ranks(rank, max_rank)
    rng = np.random.default_rng(random_state)
    published: dict[str, Any] = {"step": step, "damping": damping, "init_scale": init_scale, "psd": psd}
    if method in ("auto", "varpro"):
        given = [name for name, value in published.items() if value is not None and value is not False]
        if given := given + [f"init={init!r}"] * isinstance(init, str):
            raise InputError(f"{given[0]} belongs to the published methods. Name one with method=, or leave it out.")
    if method != "auto" and (checkpoint is not None or isinstance(X, ShardedMatrix)):
        raise InputError(f"method={method!r} runs in memory, with no checkpoint. Use method='auto'.")
    if method != "auto" and (weights is not None or loss != "squared"):
        raise InputError(f"method={method!r} is plain least squares. For weights or a loss, use method='auto'.")
    resumable = as_checkpoint(checkpoint, random_state)
    request = CompletionRequest(method, rank, max_rank, loss, max_iter, tol, callback, rng, resumable, published)
    request = request._replace(as_from_shards=False)
    with using_threads(n_threads), using_device(device, X):
        if method in ("scaled_sgd", "varpro") and on_gpu():
            raise InputError(f"method={method!r} needs device='cpu'. On a GPU, use 'auto'.")
        if as_frame(X) or missing is not None:
            from rankfold.schema.table import frame_matrix  # slow to import

            X = frame_matrix(X, missing, keep)
        X = _with_a_type(X)
        is_complex = "complex" in str(getattr(X, "dtype", ""))
        if is_complex and loss != "squared":
            raise InputError(f"loss={loss!r} takes real numbers, and X is complex. Use loss='squared'.")
        if getattr(X, "ndim", 2) > 2 and not scipy.sparse.issparse(X):
            if method != "auto" or resumable:
                raise InputError(f"An array with {X.ndim} axes needs method='auto' and no checkpoint. Or reshape it.")
            array, limits = on_host(fetched(X)), None if rank or max_rank else request.limits(0.0)
            return delivered(complete_array(array, fetched(weights), loss, init, rng, request.solved, limits))
        if is_complex:
            if method != "auto":
                check_rank_fits(rank, X.shape)
            watch = callback and complex_callback(callback)
            doubled = request._replace(rank=rank and 2 * rank, max_rank=max_rank and 2 * max_rank, callback=watch)
            return delivered(complete_complex(on_host(fetched(X)), weights, init, doubled.solved))
        return delivered(request.solved(X, weights, init))


def _with_a_type(X: Any) -> Any:
    """Nested lists as an array, whose axes and type can be asked. Ragged ones are left to be refused by name."""
    with suppress(ValueError):
        return np.asarray(X) if type(X) in (list, tuple) else X
    return X


class CompletionRequest(NamedTuple):
    """The settings of `complete`, once checked."""

    method: str
    rank: int | None
    max_rank: int | None
    loss: str
    max_iter: int | None
    tol: float | None
    callback: Callback | None
    rng: np.random.Generator
    checkpoint: Checkpoint | None
    published: dict[str, Any]
    features: tuple[Array | None, Array | None] = None, None
    as_from_shards: bool = True
    """Whether the result must not depend on where the entries are, and so on any one entry's weight."""

    def limits(self, tol: float) -> Limits:
        return Limits(max_iter=MAX_ITER if self.max_iter is None else self.max_iter, tol=tol, callback=self.callback)

    def solved(self, X: Any, weights: Any, init: Any, sweeps: int | None = None) -> Fit:
        """A real matrix. With `sweeps`, only a first look of that length."""
        entries, method = as_entries(X), self.method
        tol = (1e-7 if entries.itemsize == 4 else 1e-12) if self.tol is None else self.tol
        limits = self.limits(tol)
        data = weighted(entries, weights, self.loss)
        default = DefaultMethod(
            self.rank, self.max_rank, self.rng, Assumptions(data.likelihood, None, self.features, data.dispersion)
        )
        if sweeps:
            return data.restated(
                default.first_look(data.entries, replace(limits, max_iter=min(sweeps, limits.max_iter)), init)
            )
        if method == "auto":
            fit = default.fit(data.entries, limits, init, self.checkpoint)
            fit = data.restated(fit) if self.as_from_shards else data.tempered(fit)
        else:
            assert isinstance(entries, ResidentEntries)
            if method == "varpro":
                return least_squares_optimum(default, entries, limits, init)
            rank = self.rank or self.max_rank
            fit = _published(method, entries, limits, rank=rank, rng=self.rng, init=init, **self.published)
        # Lines with too few entries are what makes the default solver crawl, and more sweeps would not help.
        crawled = method == "auto" and self.max_iter is None and fit.stop_reason is StopReason.MAX_ITER
        is_exact = fit.stop_reason is StopReason.CONVERGED
        if (crawled or is_exact) and identifiability.has_too_few_entries(fit, self.published["psd"]):
            return replace(fit, stop_reason=StopReason.UNDERDETERMINED)
        return fit


def _published(method: str, entries: ResidentEntries, limits: Limits, **settings: Any) -> Fit:
    if settings["psd"] and len(set(entries.shape)) > 1:
        raise InputError(f"psd=True needs a square matrix; got shape {entries.shape}.")
    problem = entries.least_squares()
    assert isinstance(problem, Counted)
    if method == "scaled_sgd":
        return solve(scaled_sgd_solver(problem, entries.triplets(), **settings), limits, method, problem.counts)
    return solve(named_solver(method, problem, **settings), limits, method, problem.counts)
