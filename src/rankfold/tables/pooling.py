"""Rubin's rules, which combine the analyses of several imputed copies of a table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from rankfold.base.arrays import Array
from rankfold.errors import InputError, check_level


class Pooled(NamedTuple):
    """Each is shaped like one copy's estimate."""

    estimate: Array
    standard_error: Array
    low: Array
    high: Array
    degrees_of_freedom: Array
    missing_information: Array
    """The share of the estimate's variance that is due to the gaps."""


def pool(estimates: ArrayLike, variances: ArrayLike, *, level: float = 0.95, df: float = np.inf) -> Pooled:
    """Combine an estimate, or an array of them, from each copy that `LowRankImputer.sample` gave.

    `variances` are the squares of their standard errors. `df` is the degrees of freedom that the analysis would have
    without gaps; give it for a small table, to get Barnard and Rubin's correction.
    """
    check_level(level)
    estimates, variances = np.asarray(estimates, float), np.asarray(variances, float)
    if estimates.shape != variances.shape or not estimates.ndim or len(estimates) < 2:
        raise InputError(
            "estimates and variances must have the same shape, with an entry for each of at least two copies; "
            f"got {estimates.shape} and {variances.shape}."
        )
    if (variances < 0).any() or not df > 0:
        raise InputError("variances cannot be negative, and df must be positive. Give the squared standard errors.")
    copies, estimate = len(estimates), estimates.mean(0)
    between = (1 + 1 / copies) * estimates.var(0, ddof=1)
    total = variances.mean(0) + between
    share = between / np.where(total, total, 1)
    with np.errstate(divide="ignore"):
        observed = (df + 1) / (df + 3) * df * (1 - share) if df < np.inf else np.inf
        freedom = 1 / (share**2 / (copies - 1) + 1 / observed)
    half_width = stdtrit(freedom, (1 + level) / 2) * np.sqrt(total)
    return Pooled(estimate, np.sqrt(total), estimate - half_width, estimate + half_width, freedom, share)
