"""What a gradient method may ask of a problem. A new problem implements this, and no method changes.

The estimate is L Rᴴ, with L (n1 × k) and R (n2 × k); a PSD method passes the same factor twice. Z is the gradient of
the loss with respect to that product, scaled so that on average Z = L Rᴴ − M, which is what published steps assume.
"""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from rankfold.base.arrays import Array


class Gradient(NamedTuple):
    residual: float
    """The norm of the misfit on the scale of Z, so an estimate of ‖L Rᴴ − M‖_F."""
    left: Array
    """Z R"""
    right: Array
    """Zᴴ L"""


class Problem(Protocol):
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    """Of the factors: float64 or complex128."""
    n_observed: int
    norm: float
    """The residual of the zero matrix."""

    def gradient(self, left: Array, right: Array) -> Gradient: ...

    def misfit(self, left: Array, right: Array) -> Any:
        """−Z as an array, a SciPy sparse array or a LinearOperator. At rank 0, the matrix of the spectral start."""


class LeastSquares(Problem, Protocol):
    """A problem whose loss is half the squared residual of linear measurements, so that line searches are exact."""

    def along(self, left: Array, right: Array, d_left: Array, d_right: Array) -> Array:
        """The squared residual at (left + t d_left, right + t d_right): five coefficients, t⁰ first."""

    def shares(self) -> tuple[Array, Array]:
        """How much of the data bears on each row, and on each column; 1 is the average."""


@runtime_checkable
class Counted(Protocol):
    """A problem whose observations are entries."""

    counts: tuple[Array, Array]
    """Of each row and of each column."""


def occupied_shape(counts: tuple[Array, Array], *, psd: bool = False) -> tuple[int, int]:
    """The rows and the columns that have entries. The others cost a fit nothing."""
    rows, cols = (counts[0] + counts[1],) * 2 if psd else counts
    return int(np.count_nonzero(rows)), int(np.count_nonzero(cols))


def fitted_freedom(problem: Problem, rank: int, *, psd: bool) -> int:
    """The degrees of freedom that a fit of this rank takes from the problem's observations."""
    shape = occupied_shape(problem.counts, psd=psd) if isinstance(problem, Counted) else problem.shape
    return degrees_of_freedom(shape, min(rank, *shape), psd=psd)


def degrees_of_freedom(shape: tuple[int, int], rank: int, *, psd: bool = False) -> int:
    """The numbers that it takes to specify a matrix of this rank."""
    return rank * shape[0] - rank * (rank - 1) // 2 if psd else rank * (sum(shape) - rank)


def entry_noise(problem: Problem, residual: float, rank: int, *, psd: bool) -> float:
    """The deviation of an observed entry around a fit of this rank, whose `Gradient` has this residual."""
    spare = problem.n_observed - fitted_freedom(problem, rank, psd=psd)
    return float(residual * np.sqrt(problem.n_observed / (problem.shape[0] * problem.shape[1]) / max(spare, 1)))
