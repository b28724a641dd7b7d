"""Recovering a low-rank matrix from linear measurements of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.loop import Callback, Limits, Solver, StopReason
from rankfold.core.multistart import SweepBudget
from rankfold.core.starts import Factors, given_start
from rankfold.data.devices import on_gpu, using_device
from rankfold.data.measurements.absolute import OUTLIER_SHARE, AbsoluteProblem
from rankfold.data.measurements.hankel import HankelProblem
from rankfold.data.measurements.least_squares import MeasuredProblem
from rankfold.data.operators.base import as_numbers, check_finite
from rankfold.data.operators.foreign import LinearMap, as_operator
from rankfold.errors import InputError, check_amount, check_choice, check_count
from rankfold.kernels.threads import using_threads
from rankfold.methods.named import (
    NAMED_MAX_ITER,
    NAMED_METHODS,
    PILOT_TOLERANCE,
    named_solver,
    named_start,
    pilot_spectrum,
)
from rankfold.methods.scaled_sm import DECAY, FIRST_STEP, ScaledSM
from rankfold.sensing.gauss_newton import GaussNewton
from rankfold.sensing.identifiability import has_enough, is_determined, predicts_hidden
from rankfold.sensing.losses import AbsoluteLoss, SquaredLoss
from rankfold.sensing.posing import pose

Start = Fit | Factors | Array | str | None
TOLERANCE = 1e-11
_AUTO_MAX_ITER = 50_000
_SETTINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "squared": {"auto": ()} | dict.fromkeys(NAMED_METHODS, ("step", "damping", "init_scale", "gain")),
    "absolute": {"auto": ()}
    | dict.fromkeys(("scaled_gd", "gd"), ("step", "decay", "optimal_loss", "outlier_share", "init_scale")),
}
"""For each loss, its methods and what may be set for them."""
_LOSSES = {"squared": SquaredLoss, "absolute": AbsoluteLoss}
_SIZES = 1e-100, 1e100


def sense(
    A: ArrayLike | LinearMap,
    y: ArrayLike,
    shape: tuple[int, int] | None = None,
    *,
    rank: int | None = None,
    psd: bool = False,
    real: bool = False,
    method: str = "auto",
    loss: str = "squared",
    tol: float | None = None,
    max_iter: int | None = None,
    init: Start = None,
    init_scale: float | None = None,
    step: float | None = None,
    damping: float | None = None,
    gain: float | None = None,
    decay: float | None = None,
    optimal_loss: float | None = None,
    outlier_share: float | None = None,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
    n_threads: int | None = None,
    device: object = None,
) -> Fit:
    """The low-rank matrix M whose measurements A(M) are y. It needs no setting; docs/sensing.md is the guide.

    A: an (m, n1, n2) array, meaning y[i] = sum(A[i] * M); one of `rankfold.operators`; or a matrix or anything with
        `matvec` and `rmatvec` over M flattened row by row, for which `shape` is needed.
    rank: for "auto" the most allowed, and for a named method the width of the factors. Found if left out.
    psd, real: M is known to be positive semidefinite; or real, although A or y is complex.
    method: "auto", or a published one: "scaled_gd", "scaled_gd_lambda", "prec_gd", "gd".
    loss: "absolute" withstands gross errors in y. "scaled_gd" is then ScaledSM, and "gd" the subgradient method.
    tol: the residual, relative to y, that counts as exact. With noise the fit stops by itself.
    init: a `Fit` or a pair of factors; for named methods also "spectral" or "random", of size `init_scale`.
    step, damping: η and λ of a named method. `gain` is the g in E[A*A] = g I that they assume; measured if left out.
    decay, optimal_loss, outlier_share: ScaledSM's q, its least loss (for Polyak's step), and what its start discards.
    callback: gets a `Progress` after each sweep, and stops the fit by returning true.
    device: "cpu", "cuda" or "cuda:1" (docs/gpu.md). By default a GPU if A is a CUDA tensor or CuPy array.
    """
    settings: dict[str, Any] = {
        "step": step,
        "damping": damping,
        "init_scale": init_scale,
        "gain": gain,
        "decay": decay,
    }
    settings |= {"optimal_loss": optimal_loss, "outlier_share": outlier_share}
    settings = _checked(loss, method, settings)
    check_count("rank", rank)
    limits = Limits(
        max_iter=(_AUTO_MAX_ITER if method == "auto" else NAMED_MAX_ITER) if max_iter is None else max_iter,
        tol=TOLERANCE if tol is None else tol,
        callback=callback,
    )
    rng = np.random.default_rng(random_state)
    with using_threads(n_threads), using_device(device, A, y):
        if on_gpu():
            from rankfold.data.measurements.gpu import as_gpu_operator, host_measurements

            A, y = as_gpu_operator(A, shape), host_measurements(y)
        operator, y = as_operator(A, shape), _as_measurements(y)
        fixed_steps = method != "auto" and loss == "squared"
        problem = pose(operator, y, rng, psd=psd, real=real, gain=settings.pop("gain", None), exact_gain=fixed_steps)
        if problem.norm and not _SIZES[0] < problem.norm < _SIZES[1]:
            raise InputError(f"These measurements imply a matrix of norm {problem.norm:.3g}. Rescale y.")
        if method == "auto" and rank is not None and rank > min(problem.shape):
            rank = None
        if loss == "absolute" and isinstance(problem, HankelProblem):
            raise InputError(
                "loss='absolute' cannot hold a matrix to Hankel form. Leave out the suspect samples instead."
            )
        pilot = partial(GaussNewton, _LOSSES[loss](problem), tol=PILOT_TOLERANCE, rng=rng)
        if method == "auto":
            solver: Solver = pilot(rank or min(problem.shape), tol=limits.tol, start=_warm_start(problem, init))
        elif loss == "absolute":
            solver = _subgradient_solver(problem, method, rank, init, rng, pilot, **settings)
        else:
            solver = named_solver(
                method, problem, rank=rank, rng=rng, psd=problem.psd, init=init, pilot=pilot, **settings
            )
        # Gauss–Newton holds the tolerance itself, since it drops surplus columns after meeting it.
        limits = replace(limits, tol=0) if method == "auto" else limits
        return delivered(_judged(solve(solver, limits, method), problem, rank, loss, limits, rng))


def _checked(loss: str, method: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, none of which may be ignored."""
    check_choice("loss", loss, _SETTINGS)
    check_choice(f"With loss={loss!r}, method", method, _SETTINGS[loss])
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if name not in _SETTINGS[loss][method]:
            raise InputError(f"method={method!r} with loss={loss!r} has no {name}. Leave it out, or name its method.")
        check_amount(name, value, zero_allowed=name in ("damping", "optimal_loss", "outlier_share"))
        if name in ("decay", "outlier_share") and value >= 1:
            raise InputError(f"{name} must be below 1; got {value!r}.")
    return given


def _as_measurements(y: ArrayLike) -> Array:
    column = not isinstance(y, list | tuple) and np.ndim(y) == 2 and 1 in np.shape(y)
    values = as_numbers(y, "y", 2 if column else 1, "a vector with a value for each measurement").ravel()
    check_finite(values, "y")
    return values.astype(np.result_type(values, np.float64))


def _subgradient_solver(
    measured: MeasuredProblem,
    method: str,
    rank: int | None,
    init: Start,
    rng: np.random.Generator,
    pilot: Callable[[int], Solver],
    *,
    step: float = FIRST_STEP,
    decay: float = DECAY,
    optimal_loss: float | None = None,
    outlier_share: float = OUTLIER_SHARE,
    init_scale: float | None = None,
) -> Solver:
    problem, psd = AbsoluteProblem(measured, outlier_share), measured.psd
    if init is None:
        init = "spectral" if init_scale is None else "random"
    if rank is None and isinstance(init, str):
        rank = len(pilot_spectrum(pilot(min(problem.shape))))
    start = named_start(problem, init, init_scale, rank, rng, psd=psd)
    scaled = method == "scaled_gd"
    return ScaledSM(problem, start, step=step, decay=decay, optimal_loss=optimal_loss, scaled=scaled, psd=psd)


def _warm_start(problem: MeasuredProblem, init: Start) -> Factors | None:
    if isinstance(init, str):
        raise InputError(f"method='auto' chooses its own start, so init={init!r} needs a named method.")
    return None if init is None else given_start(problem.shape, problem.dtype, init, psd=problem.psd)


def _with_noise(fit: Fit, problem: MeasuredProblem, loss: str) -> Fit:
    left, right = (problem.operator.canonical(factor) for factor in (fit.left, fit.right))
    if not left.size:
        left, right = (np.zeros((length, 1), problem.dtype) for length in problem.shape)
    fit = replace(fit, left=left, right=right)
    if loss == "absolute":
        unexplained = AbsoluteProblem(problem).gradient(left, right).residual
    else:
        spare = max(1 - problem.free_share(fit.rank), 1 / problem.n_observed)
        unexplained = fit.history["residual"][-1] * problem.norm / np.sqrt(spare)
    return replace(fit, noise=float(unexplained / np.sqrt(len(problem.y))))


def _judged(
    fit: Fit, problem: MeasuredProblem, max_rank: int | None, loss: str, limits: Limits, rng: np.random.Generator
) -> Fit:
    """With its noise, and marked if the measurements cannot vouch for it."""
    if (
        fit.stop_reason is StopReason.DIVERGED
        or not (fit := _with_noise(fit, problem, loss)).converged
        or not problem.norm
    ):
        return fit
    if fit.history["residual"][-1] > 1:  # worse than the zero matrix
        return replace(fit, stop_reason=StopReason.STALLED)
    (u, s, vh), unexplained = fit.svd(), fit.noise * np.sqrt(len(problem.y))
    trusted = problem.free_share(len(s)) < 1 or problem.free_share(min(problem.shape)) <= 1
    if fit.stop_reason is StopReason.NOISE_FLOOR and unexplained > 1e-6 * np.linalg.norm(s):
        trusted = has_enough(problem, s, unexplained, len(s) != max_rank)
        can_hide = loss == "squared" and problem.operator.damped and not isinstance(problem, HankelProblem)
        if not trusted and can_hide and fit.method == "auto":
            with SweepBudget(fit, limits) as budget:

                def refit(loss: SquaredLoss) -> Fit:
                    solver = GaussNewton(loss, max_rank or min(problem.shape), 0, rng)
                    return budget.run(lambda left: solve(solver, left, "auto"))

                trusted = predicts_hidden(problem, refit, rng)
            return budget.result(fit, None if trusted else StopReason.UNDERDETERMINED)
    if trusted and (fit.method == "auto" or is_determined(problem, u, s, vh.conj().T, unexplained, rng)):
        return fit
    return replace(fit, stop_reason=StopReason.UNDERDETERMINED)
