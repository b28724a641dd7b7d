"""Whether the measurements vouch for a fit: by a probe of its tangent space, by counting, and on hidden ones."""

import copy
from collections.abc import Callable

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.core.holdout import wins
from rankfold.data.measurements.least_squares import MeasuredProblem
from rankfold.data.operators.base import random_array
from rankfold.sensing.losses import SquaredLoss
from rankfold.sensing.steps import MOST_FREE_SHARE
from rankfold.sensing.tangent import TangentSpace

_MOST_ERROR = 0.3  # the expected error, relative to the matrix, beyond which an estimate is no recovery
_BESIDE_NOISE = 10  # what the measurements miss may be this many times the residual
_PROBE_STEPS = 2000
_SMALL_ROWS = 0.33  # their share


def is_determined(
    problem: MeasuredProblem,
    u: Array,
    s: Array,
    v: Array,
    residual: float,
    rng: np.random.Generator,
    weights: Array | None = None,
) -> bool:
    """Whether the measurements notice every small change of this rank: can a random one be recovered from them?

    Counting is not enough, since measurements may repeat each other or miss a row. Under noise, they may miss a part
    that is not much larger than the noise leaves open anyway. The change then has the fit's own sizes, by direction
    and by row: the faint edge of a scan's spectrum counts for little.
    """
    if not u.size:
        return True
    space, (times, _, resolution) = TangentSpace(u, v, psd=problem.psd), problem.curvature(u, v, weights)
    p, q = (random_array(basis.shape, problem.dtype, rng) for basis in (u, v))
    # A single invisible direction holds about 1 / √size of a random tangent.
    share, excused = 0.02 / np.sqrt(p.size + q.size), min(_BESIDE_NOISE * residual / np.linalg.norm(s), _MOST_ERROR)
    if excused > share:
        p, q, share = p * _sizes(u, s), q * _sizes(v, s), excused
    hidden = np.vstack([problem.operator.canonical(part) for part in (p, p if problem.psd else q)])
    small = share * space.norm(hidden)
    for count, (found, gradient_left, _) in enumerate(space.conjugate_gradients(times, times(hidden))):
        if space.norm(hidden - found) < small:
            return True
        if gradient_left < resolution or count > _PROBE_STEPS:
            break
    return False


def _sizes(basis: Array, s: Array) -> Array:
    """Of a factor's elements. A hardly measured row has been shrunk, so none is taken for less than many are."""
    rows = np.linalg.norm(basis * (s / s[0]), axis=1)
    rows = rows.clip(np.quantile(rows[rows > 0], _SMALL_ROWS))
    return np.outer(rows / np.sqrt(np.mean(rows**2)), s / s[0])


def has_enough(problem: MeasuredProblem, s: Array, unexplained: float, may_be_wider: bool) -> bool:
    """Whether there are so many measurements to spare that a fit with this residual cannot have made much of noise."""
    free = problem.free_share(len(s) + may_be_wider)
    absorbed = unexplained**2 * free * problem.chance_gain / 2
    return bool(free <= MOST_FREE_SHARE and absorbed < (1 - free) * _MOST_ERROR**2 * (s @ s))


def predicts_hidden(problem: MeasuredProblem, solve: Callable[[SquaredLoss], Fit], rng: np.random.Generator) -> bool:
    """Counting takes no note of damping, so where it cannot vouch, a fit without every tenth measurement may."""
    is_hidden, fewer = rng.permutation(len(problem.y)) % 10 == 0, copy.copy(problem)
    fewer.n_observed = max(1, round(problem.n_observed * (1 - is_hidden.mean())))
    fit = solve(SquaredLoss(fewer, 1.0 - is_hidden))
    errors, y = problem.residual(fit.left, fit.right)[is_hidden], problem.y[is_hidden]
    return wins(np.abs(errors) ** 2, np.abs(_MOST_ERROR * y) ** 2)
