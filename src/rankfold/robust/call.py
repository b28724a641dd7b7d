"""`robust_pca`: a matrix as a low-rank part plus sparse gross errors."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import check_memory
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.loop import Callback, Estimate, Limits, StopReason
from rankfold.core.multistart import SweepBudget
from rankfold.data.cells.protocol import Cells
from rankfold.data.cells.reading import as_cells
from rankfold.data.devices import using_device
from rankfold.errors import InputError, check_amount, check_choice, check_count, check_ranks
from rankfold.kernels.threads import using_threads
from rankfold.robust.line_model import Folded, RobustRowModel
from rankfold.robust.reweighted import Reweighted, RobustSettings
from rankfold.robust.sampled_start import started
from rankfold.schema.containers import frame_values

METHODS = ("auto", "scaled_gd", "gd")
_TOL = 1e-9
_MAX_ITER = 500


def robust_pca(
    Y: Any,
    *,
    rank: int | None = None,
    max_rank: int | None = None,
    method: str = "auto",
    outlier_share: float | None = None,
    step: float | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    init: Fit | None = None,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
    n_threads: int | None = None,
    device: Any = None,
) -> Fit:
    """Split `Y` into a low-rank `Fit` and its `outliers`, a sparse array of data minus fit at the gross errors.

    Args:
        Y: An array with NaN in its gaps, a frame of numbers, a masked array, or a sparse matrix whose absent cells are
            missing. An array is read in place, in its own dtype.
        rank: The rank, offsets included. Directions that cannot be told from noise are left out. Default: chosen.
        max_rank: A limit on the chosen rank.
        method: "auto", or the published "scaled_gd" or "gd", which need every cell.
        outlier_share: For those two: α, the most that any row or column has corrupt. Default: what "auto" finds.
        step: For those two: η, without units. Default: 0.5.
        tol: Stop when the residual outside the errors falls to this share of the data. Default: 1e-9. On noisy data
            the fit stops when it has settled.
        max_iter: The most sweeps over the data.
        init: An earlier fit to go on from.
        callback: Given a `Progress` after each sweep; a true result stops the fit.
        device: "cpu", "cuda" or "cuda:1" (docs/gpu.md). By default a GPU if Y is a CUDA tensor or CuPy array.
    """
    check_choice("method", method, METHODS)
    with using_threads(n_threads), using_device(device, Y):
        cells, rng = as_cells(frame_values(Y)), np.random.default_rng(random_state)
        settings = RobustSettings(rank=rank, max_rank=max_rank)
        if method == "auto":
            for name, value in {"outlier_share": outlier_share, "step": step}.items():
                if value is not None:
                    raise InputError(f"{name} belongs to method='scaled_gd' and 'gd'; 'auto' learns it. Leave it out.")
            limits = auto_limits(max_iter, tol, callback)
            return delivered(with_outliers(split(cells, rng, limits, settings, init), cells))

        from rankfold.methods.named import NAMED_MAX_ITER, named_solver
        from rankfold.robust.trimmed import TrimmedProblem

        limits = auto_limits(NAMED_MAX_ITER if max_iter is None else max_iter, tol, callback)
        _check_published(cells, method, outlier_share)
        if outlier_share is None or (rank is None and init is None):
            pilot = with_outliers(split(cells, rng, auto_limits(), settings), cells)
            rank = rank or (max(pilot.rank, 1) if init is None else None)
            outlier_share = _worst_share(pilot) if outlier_share is None else outlier_share
        problem = TrimmedProblem(cells.dense(), outlier_share)
        fit = solve(named_solver(method, problem, rank=rank, rng=rng, step=step, init=init), limits, method)
        with np.errstate(over="ignore", invalid="ignore"):  # a diverged fit is reported by `delivered`
            errors = problem.errors(fit.left, fit.right)
            # T_2α always keeps its quota of cells, so those that the fit explains are dropped.
            errors[np.abs(errors) <= (100 if fit.stop_reason is StopReason.CONVERGED else 6) * fit.noise] = 0
        return delivered(replace(fit, outliers=scipy.sparse.csr_array(errors)))


class Split(NamedTuple):
    """A fit by "auto", with what it takes to split further rows. Its outliers may be unlisted yet."""

    fit: Fit
    model: RobustRowModel
    rows: Folded


def auto_limits(max_iter: int | None = None, tol: float | None = None, callback: Callback | None = None) -> Limits:
    return Limits(
        max_iter=_MAX_ITER if max_iter is None else max_iter, tol=_TOL if tol is None else tol, callback=callback
    )


def split(
    cells: Cells, rng: np.random.Generator, limits: Limits, settings: RobustSettings, init: Fit | None = None
) -> Split:
    """Run "auto". Call it inside `using_threads`, and pass its fit through `delivered`."""
    check_count("rank", settings.rank)
    check_ranks(settings.rank, settings.max_rank)
    if not cells.counts[0].any():
        raise InputError("The matrix has no observed cell. Missing cells are NaN, masked, or absent if it is sparse.")
    if init is None:
        solver = started(cells, rng, settings)
    else:
        solver = Reweighted(cells, rng, settings, _start(init, cells, settings.rank or settings.max_rank))
    fit = solve(solver, limits, "auto", cells.counts)
    with SweepBudget(fit, limits) as budget:
        while fit.converged and settings.scattered and solver.escape(exact=fit.stop_reason is StopReason.CONVERGED):
            fit = budget.resume(lambda rest: solve(solver, rest, "auto", cells.counts))
    fit = replace(budget.result(fit), outliers=solver.rejected)
    if solver.rejected is None or solver.rank != fit.left.shape[1]:  # the last test moved a few lines, or pruned
        fit = replace(fit, **solver.estimate()._asdict())
    model, rows = solver.row_model(exact=fit.stop_reason is StopReason.CONVERGED)
    if fit.converged and solver.underdetermined():
        fit = replace(fit, stop_reason=StopReason.UNDERDETERMINED)
    return Split(fit, model, rows)


def with_outliers(result: Split, cells: Cells) -> Fit:
    if result.fit.outliers is not None:
        return result.fit
    return replace(result.fit, outliers=result.model.outliers(cells, result.rows))


def _start(init: Fit, cells: Cells, ceiling: int | None) -> Estimate:
    if not isinstance(init, Fit) or init.shape != cells.shape or np.iscomplexobj(init.left):
        raise InputError(f"init must be a real Fit of shape {cells.shape}; got {init!r}.")
    if not (np.isfinite(init.left).all() and np.isfinite(init.right).all()):
        raise InputError("The factors in init hold NaN or infinity. Leave it out, to start afresh.")
    u, s, vt = init.svd()
    return Estimate(u[:, :ceiling], (vt.T * s)[:, :ceiling], init.noise)


def _check_published(cells: Cells, method: str, outlier_share: float | None) -> None:
    size = cells.shape[0] * cells.shape[1]
    if missing := size - int(cells.counts[0].sum()):
        raise InputError(f"method={method!r} needs every cell, and Y lacks {missing:,}. Use method='auto'.")
    check_amount("outlier_share", outlier_share, zero_allowed=True)
    if outlier_share is not None and outlier_share >= 0.5:
        raise InputError(f"outlier_share must be below 0.5, since twice as much is set aside; got {outlier_share!r}.")
    check_memory(40 * size, f"method={method!r} on {size:,} cells", "Use method='auto', which makes no copies.")


def _worst_share(fit: Fit) -> float:
    assert fit.outliers is not None
    shares = (fit.outliers.count_nonzero(axis).max() / length for axis, length in enumerate(fit.shape))
    return min(float(max(shares)), 0.45)
