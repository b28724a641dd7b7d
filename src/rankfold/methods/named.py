"""The published gradient methods by name, with their published defaults, for any `Problem`."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.factors import thin_svd
from rankfold.core.loop import Limits, Solver, StopReason, iterate
from rankfold.core.starts import Factors, given_start, leading_triplets, no_factors, random_start, spectral_start
from rankfold.data.problem import LeastSquares, Problem
from rankfold.errors import InputError, check_amount, check_choice, check_count, check_rank_fits
from rankfold.methods.descent import Descent
from rankfold.methods.gd import GD
from rankfold.methods.prec_gd import PrecGD
from rankfold.methods.rank_growth import RankGrowth
from rankfold.methods.scaled_gd import ScaledGD


class Defaults(NamedTuple):
    step: float
    init: str
    init_scale: float
    """The norm of a column of the random start, in units of √σ₁."""


NAMED_METHODS = {
    "gd": Defaults(0.5, "spectral", 1e-15),
    "scaled_gd": Defaults(0.5, "spectral", 1.0),  # undamped, its first step from a small start is huge
    "scaled_gd_lambda": Defaults(0.3, "random", 1e-30),
    "prec_gd": Defaults(0.3, "spectral", 1e-15),
}
NAMED_MAX_ITER = 5000
"""A budget for these methods when the user sets none."""
PILOT_TOLERANCE = 1e-8


def named_solver(
    method: str,
    problem: Problem,
    *,
    rank: int | None,
    rng: np.random.Generator,
    psd: bool = False,
    step: float | None = None,
    damping: float | None = None,
    init: Any = None,
    init_scale: float | None = None,
    pilot: Callable[[int], Solver] | None = None,
) -> Descent:
    """The `Solver` of one of `NAMED_METHODS`, at its start. Every setting is checked here; None is its default.

    `step` is η, without units. `damping` is the λ of "scaled_gd_lambda", in the matrix's units. `init` is "spectral",
    "random", a pair of factors or a `Fit`. A `rank` or `damping` left open is taken from a solve by `pilot(max_rank)`;
    without one, by rank growth, for which the problem must be `LeastSquares`.
    """
    check_choice("method", method, NAMED_METHODS)
    check_count("rank", rank)
    check_amount("step", step)
    check_amount("damping", damping, zero_allowed=True)
    if damping is not None and method != "scaled_gd_lambda":
        raise InputError(f"damping belongs to method='scaled_gd_lambda'; {method!r} has none to set. Leave it out.")
    defaults = NAMED_METHODS[method]
    step = step or defaults.step
    if init is None:
        init = defaults.init if init_scale is None else "random"

    lacks_rank, lacks_damping = rank is None and isinstance(init, str), method == "scaled_gd_lambda" and damping is None
    if lacks_rank or lacks_damping:
        pilot = pilot or (lambda most: RankGrowth(cast(LeastSquares, problem), max_rank=most, rng=rng, psd=psd))
        spectrum = pilot_spectrum(pilot(min(rank or min(problem.shape), *problem.shape)))
        rank = len(spectrum) if lacks_rank else rank
        damping = float(spectrum[-1]) if lacks_damping else damping
    start = named_start(problem, init, init_scale, rank, rng, psd=psd, default_scale=defaults.init_scale)

    if method == "gd":
        return GD(problem, start, step / _largest_singular_value(problem, rng), psd=psd)
    if method == "prec_gd":
        return PrecGD(problem, start, step, psd=psd)
    return ScaledGD(problem, start, step, damping or 0.0, psd=psd)


def pilot_spectrum(pilot: Solver) -> Array:
    """The singular values that a solver finds, at least one. The spectral start hides all far below the largest."""
    if iterate(pilot, Limits(max_iter=NAMED_MAX_ITER, tol=PILOT_TOLERANCE))[0] is StopReason.INTERRUPTED:
        raise KeyboardInterrupt
    values = thin_svd(*pilot.estimate()[:2])[1]
    return values if values.size else np.ones(1)


def named_start(
    problem: Problem,
    init: Any,
    init_scale: float | None,
    rank: int | None,
    rng: np.random.Generator,
    *,
    psd: bool,
    default_scale: float = 1.0,
) -> Factors:
    """The factors that `init` names or holds."""
    check_amount("init_scale", init_scale)
    check_rank_fits(rank, problem.shape)
    if init_scale is not None and not (isinstance(init, str) and init == "random"):
        raise InputError("init_scale is the size of the random start. Leave it out, or pass init='random'.")
    if not isinstance(init, str):
        return given_start(problem.shape, problem.dtype, init, rank, psd=psd)
    check_choice("init", init, ("spectral", "random"))
    assert rank is not None
    if init == "spectral":
        return spectral_start(problem, rank, rng, psd=psd)
    size = (init_scale or default_scale) * np.sqrt(_largest_singular_value(problem, rng))
    return random_start(problem, rank, size, rng, psd=psd)


def _largest_singular_value(problem: Problem, rng: np.random.Generator) -> float:
    """As far as the back-projected data show it; 1 when they are all zero."""
    return float(leading_triplets(problem.misfit(*no_factors(problem)), 1, rng)[1][0]) or 1.0
