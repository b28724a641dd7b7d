"""Leading eigenpairs from a stream of samples: `alecton`, its theorem's step and horizon, and the measure ρ."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array, check_memory
from rankfold.core.fit import Fit, delivered, solve
from rankfold.core.loop import Callback, Limits
from rankfold.data.samplers import Sampler, orthonormal_basis
from rankfold.data.samples import SampleLayout, Samples, from_batches
from rankfold.errors import InputError, check_amount, check_count, check_rank_fits
from rankfold.kernels.cpu.lanes import padded_width
from rankfold.kernels.threads import using_threads
from rankfold.methods.alecton.solver import Alecton

_SAMPLES_PER_UNKNOWN = 2000  # the default budget: an error of a few per cent when the eigenvalues are alike


def alecton(
    sampler: Sampler | Iterable[Any],
    *,
    rank: int = 1,
    n_samples: int | None = None,
    step_size: float | None = None,
    one_at_a_time: bool = False,
    shape: tuple[int, int] | None = None,
    psd: bool = False,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
) -> Fit:
    """The best approximation of a given rank to a matrix that is known only through independent, unbiased samples.

    It takes one pass from a random start, in memory proportional to the factors. Of a symmetric matrix it finds the
    largest positive eigenvalues. It does not complete a matrix: for a fixed set of entries, use `complete`.

    Args:
        sampler: One of `rankfold.samplers`, or an iterable of batches. A batch is `(rows, cols, values)`, drawn
            uniformly from the whole matrix, or `samplers.Outer(left, right, values)`.
        rank: The number of components.
        n_samples: How many to use, the last tenth in the radial phase. By default, all of an iterable's, or 2,000 for
            each number in the factor.
        step_size: A constant step, as published, in units of 1/eigenvalue. By default it follows from the samples.
        one_at_a_time: Find each component from an equal share of the samples, after deducting the earlier ones.
        shape: Of the matrix; for an iterable only.
        psd: That the matrix is symmetric, and its positive eigenvalues are sought; for an iterable only.
        callback: Called with a `Progress` after each stage; a true result stops the run.
        random_state: Seeds the start and the sampler.

    Returns:
        A `Fit`. Its history has a record per stage, whose `residual` is how far the stage turned the subspace.
    """
    check_count("rank", 0 if rank is None else rank)
    check_amount("step_size", step_size)
    check_count("n_samples", n_samples, 2 * rank if one_at_a_time else 2)
    rng = np.random.default_rng(random_state)
    if isinstance(sampler, Sampler):
        if shape is not None or psd:
            raise InputError("shape and psd describe your own batches. A sampler knows its matrix: leave them out.")
        samples = sampler.stream(rng)
        n_samples = n_samples or _SAMPLES_PER_UNKNOWN * rank * samples.layout.size
    else:
        samples = _own_samples(sampler, shape, psd)
    if one_at_a_time and not n_samples:
        raise InputError("one_at_a_time shares the samples among the components, so it needs n_samples.")
    size = samples.layout.size
    check_rank_fits(rank, samples.layout.shape)
    needed = size * (8 * padded_width(rank, np.float32) + 32 * rank)
    check_memory(needed, f"Factors of {size:,} rows", "Lower the rank, or check the shape.")
    with using_threads():
        if not samples.peek(1):
            raise InputError("The iterable gave no samples. An iterator can be used only once.")
        solver = Alecton(samples, rank, 1 if one_at_a_time else rank, n_samples, step_size, rng)
        return delivered(solve(solver, Limits(max_iter=sys.maxsize, callback=callback), "alecton"))


def _own_samples(batches: Any, shape: tuple[int, int] | None, psd: bool) -> Samples:
    if not isinstance(batches, Iterable) or hasattr(batches, "shape"):
        raise InputError(
            f"sampler must be a sampler or an iterable of batches; got {type(batches).__name__}. "
            "For a matrix, pass rankfold.samplers.Entrywise(A) or Rectangular(A)."
        )
    if shape is None or np.shape(shape) != (2,):
        raise InputError(f"Your own batches need shape=(rows, columns), the size of the matrix; got {shape!r}.")
    for length in shape:
        check_count("Each side of shape", length)
    if psd and shape[0] != shape[1]:
        raise InputError(f"psd=True needs a square matrix; got shape {shape}.")
    return from_batches(batches, SampleLayout((int(shape[0]), int(shape[1])), psd))


def rho(target: ArrayLike | Fit, estimate: ArrayLike | Fit) -> float:
    """The squared cosine of the widest angle between two column spans: 1 when one holds the other.

    The columns need not be orthonormal. An estimate with fewer directions than the target scores 0.
    """
    wanted, got = _span("target", target), _span("estimate", estimate)
    if len(wanted) != len(got) or not wanted.size:
        raise InputError(f"target must be nonzero, with as many rows as estimate; got {len(wanted)} and {len(got)}.")
    if got.shape[1] < wanted.shape[1]:
        return 0.0
    return min(float(np.linalg.svd(wanted.T @ got, compute_uv=False)[-1]) ** 2, 1.0)


def _span(name: str, given: ArrayLike | Fit) -> Array:
    columns = np.asarray(given.left if isinstance(given, Fit) else given)
    if columns.ndim not in (1, 2) or columns.dtype.kind not in "fiu" or not np.isfinite(columns).all():
        raise InputError(f"{name} must be a finite real vector, or a matrix with a vector in each column.")
    return orthonormal_basis(columns.reshape(len(columns), -1))


def alecton_step_size(*, n: int, rank: int, gap: float, variance: float, epsilon: float, chi: float) -> float:
    """The step at which the theorem holds: far smaller than what works in practice.

    `gap` is the eigengap below the first `rank` eigenvalues, and `variance` the sampler's `variance_bound`. At this
    step, ρ exceeds 1 − `epsilon` at some time up to `alecton_horizon`, except with probability `chi`.
    """
    _check_theorem(n, rank, gap, variance, epsilon, chi)
    return gap * epsilon * chi**2 / (9 * math.pi * n * variance * rank**2 * (rank + epsilon))


def alecton_horizon(*, n: int, rank: int, gap: float, variance: float, epsilon: float, chi: float) -> int:
    """The angular samples within which the theorem promises success, at `alecton_step_size` of the same arguments."""
    _check_theorem(n, rank, gap, variance, epsilon, chi)
    scale = 52 * math.pi * n * variance * rank**3 / (gap**2 * epsilon * chi**3)
    return math.ceil(scale * math.log(9 * math.pi * n * rank / (2 * chi**2 * epsilon)))


def _check_theorem(n: int, rank: int, gap: float, variance: float, epsilon: float, chi: float) -> None:
    check_count("n", n)
    check_count("rank", rank)
    check_amount("gap", gap)
    check_amount("variance", variance)
    for name, value in (("epsilon", epsilon), ("chi", chi)):
        if not 0 < value < 1:
            raise InputError(f"{name} must lie between 0 and 1; got {value!r}.")
