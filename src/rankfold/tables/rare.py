"""Columns whose covariances EM would take hundreds of sweeps to learn, since their own fills outweigh their values.

They have far fewer values than the others, or none in a long stretch of rows, which may be unlike the rest. Each is
instead regressed on the common columns, in the rows where it is known.
"""

import numpy as np

from rankfold.base.arrays import Array

_RARE = 0.25  # of the values that a well-filled column has
_PARTS, _LEAST_PART = 8, 12  # into which the rows are cut, and the rows that make one a long stretch
DRIFT_RIDGE = 3e-3  # a relation that rests on less variance than this will not outlast the rows that show it
_MOST_WORK = 2e8
_RIDGES = np.geomspace(1e-9, 1e3, 49)[:, None]


def rare_columns(scores: Array) -> Array:
    """A mask. It is empty if the regressions would cost much more than a sweep."""
    known = ~np.isnan(scores)
    counts, stopped = known.sum(0, np.int32), stopped_columns(known)
    rare = counts < _RARE * counts.max()
    if rare.any():  # a quantile takes as long as a sweep of a small table
        rare = counts < _RARE * np.quantile(counts, 0.9)
    rare |= stopped & (2 * (stopped | rare).sum() <= len(rare))
    return rare & (rare.sum() * np.sum(~rare) ** 3 <= _MOST_WORK)


def stopped_columns(known: Array) -> Array:
    """A mask of those with no value in a long stretch of rows."""
    length = len(known) // _PARTS
    parts = known[len(known) % _PARTS :].reshape(_PARTS, length, known.shape[1])
    return np.asarray(~parts.any(1).all(0) & (length >= _LEAST_PART))


def regressed(
    mean: Array, covariance: Array, rare: Array, known: Array, filled: Array, variances: Array
) -> tuple[Array, Array]:
    """The moments, with the rare columns' parts learned afresh. `variances` are those of the cells of `filled`."""
    common, p = np.flatnonzero(~rare), len(mean)
    mixing, mean, noise = np.eye(p)[:, common], mean.copy(), np.zeros(p)
    for col, stopped in zip(np.flatnonzero(rare), stopped_columns(known[:, rare]), strict=True):
        rows = np.flatnonzero(known[:, col])
        inputs, outcome = filled[rows][:, common] - mean[common], filled[rows, col]
        doubts = variances[rows].sum(0)[common] + stopped * DRIFT_RIDGE * len(rows)
        mixing[col], noise[col] = _ridge(inputs - inputs.mean(0), outcome - outcome.mean(), doubts)
        mean[col] = outcome.mean() - inputs.mean(0) @ mixing[col]
    # What the rare columns share beyond the common ones stays as EM has it.
    shared = covariance[np.ix_(common, common)]
    across = covariance[np.ix_(common, rare)]
    beyond = covariance[np.ix_(rare, rare)] - across.T @ np.linalg.solve(shared + 1e-9 * np.eye(len(common)), across)
    beyond += 1e-9 * np.eye(len(beyond))
    factors = np.sqrt(noise[rare] / np.diag(beyond))
    result = mixing @ shared @ mixing.T
    result[np.ix_(rare, rare)] += beyond * np.outer(factors, factors)
    return mean, result


def _ridge(inputs: Array, outcome: Array, variances: Array) -> tuple[Array, float]:
    """The coefficients and the noise variance, at the penalty under which the centred data are likeliest."""
    energies, axes = np.linalg.eigh(inputs.T @ inputs + np.diag(variances))
    rhs, free = outcome @ inputs @ axes, max(len(outcome) - 1, 1)
    ridges = _RIDGES * len(outcome)
    damped = energies.clip(0) + ridges
    noises = (outcome @ outcome - (rhs**2 / damped).sum(1)).clip(1e-12) / free
    costs = free * np.log(noises) + np.log(damped / ridges).sum(1)
    best = np.argmin(costs) if len(outcome) > 4 else -1
    return axes @ (rhs / damped[best]), float(noises[best])
