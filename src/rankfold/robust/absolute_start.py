"""A second start for robust PCA of a small matrix: alternating regressions of least absolute deviations.

Where rows come in a few kinds, a fit can match the common kinds closely before it has met the rare ones, and Tukey's
loss then shuts those out for good. Under the absolute loss a rejected cell still counts, so each line's regression has
one minimum. It costs O(k²) a cell on a dense copy, and is therefore kept for fits that look locked.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.problem import degrees_of_freedom

_SWEEPS = 12
_POWER_STEPS = 10
_PATIENCE = 2  # ranks tried beyond the best one
_FAR = 30.0  # in magnitudes: beyond this a cell's pull fades, or one huge error would earn a direction
_RANGE = 3.0  # likewise: what is spent on listing an error, or a parameter
_FINEST = 3e-3  # likewise: as close as these sweeps come
_COARSEST = 0.1  # likewise: a fit that reports more noise may have taken errors for it


def description_length(errors: Array, rank: int, precision: Array) -> float:
    """What it takes to write down a fit's parameters and `errors` (in magnitudes; NaN in gaps), in nats."""
    precision = precision.clip(max=_RANGE / 10)
    return float(
        _lengths(errors, precision).sum() + degrees_of_freedom(errors.shape, rank) * np.log(_RANGE / precision).mean()
    )


def absolute_start(values: Array, noise: Array, max_rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The factors with the shortest description. `values` and each column's `noise` are in the column's magnitudes."""
    filled, seen, precision = _prepared(values, noise)
    left, right = (np.zeros((length, 0)) for length in values.shape)
    best, shortest = (left, right), np.inf
    while left.shape[1] < min(best[0].shape[1] + _PATIENCE, max_rank):
        new = _leading_pair((filled - left @ right.T) * seen, precision, rng)
        left, right = np.column_stack([left, new[0]]), np.column_stack([right, new[1]])
        for softness in np.geomspace(0.3, _FINEST, _SWEEPS):
            floor = np.maximum(softness, precision)
            left = _regress(filled, _weights(filled - left @ right.T, seen, floor), right)
            right = _regress(filled.T, _weights(filled - left @ right.T, seen, floor).T, left)
        if (length := description_length(values - left @ right.T, left.shape[1], precision)) < shortest:
            best, shortest = (left, right), length
    return best


def mended_lines(values: Array, noise: Array, left: Array, right: Array) -> tuple[Array, Array] | None:
    """The factors, with each column and then each row regressed afresh where that explains more. None if nowhere."""
    filled, seen, precision = _prepared(values, noise)
    factors, precision, changed = [left, right], np.broadcast_to(precision, values.shape), False
    for axis in (1, 0):
        parts = (part.T if axis else part for part in (filled, seen, precision))
        factors[axis], better = _mended(*parts, old=factors[axis], basis=factors[1 - axis])
        changed = changed or bool(better.any())
    return (factors[0], factors[1]) if changed else None


def mended_columns(values: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """The same for some columns of an exact fit alone: their factor, and which of them changed."""
    filled, seen, precision = _prepared(values.T, np.zeros((len(right), 1)))
    return _mended(filled, seen, precision, old=right, basis=left)


def _mended(lines: Array, seen: Array, floor: Array, *, old: Array, basis: Array) -> tuple[Array, Array]:
    new = np.zeros_like(old)
    for softness in np.geomspace(_RANGE, _FINEST, 2 * _SWEEPS):
        new = _regress(lines, _weights(lines - new @ basis.T, seen, np.maximum(softness, floor)), basis)
    before, after = (_lengths((lines - factor @ basis.T) * seen, floor).sum(1) for factor in (old, new))
    better = before - after > np.log(_RANGE / floor).mean(1)  # by a whole error
    return np.where(better[:, None], new, old), better


def _prepared(values: Array, noise: Array) -> tuple[Array, Array, Array]:
    return np.nan_to_num(values), ~np.isnan(values), noise.clip(_FINEST, _COARSEST)


def _lengths(errors: Array, precision: Array) -> Array:
    return np.log(np.hypot(1, np.abs(np.nan_to_num(errors)).clip(max=_RANGE) / precision))


def _weights(errors: Array, seen: Array, floor: Array) -> Array:
    squares = errors * errors
    return seen / (np.sqrt(squares + floor**2) * (1 + squares / _FAR**2))


def _regress(values: Array, weights: Array, basis: Array) -> Array:
    rank = basis.shape[1]
    grams = (weights @ (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)).reshape(-1, rank, rank)
    grams += 1e-4 * basis.T @ basis / len(basis)
    return np.linalg.solve(grams + (1e-10 * grams + 1e-12) * np.eye(rank), ((weights * values) @ basis)[:, :, None])[
        :, :, 0
    ]


def _leading_pair(errors: Array, precision: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The strongest pattern in the errors' signs, at their typical size there."""
    signs = errors / np.hypot(errors, 3 * precision)
    right = rng.standard_normal(errors.shape[1])
    for _ in range(_POWER_STEPS):
        left = signs @ right
        left /= np.linalg.norm(left) or 1
        right = signs.T @ left
    # The faint part of a pattern is chance, and the lines that are fitted already would hold the rest at zero.
    left, right = (vector * (np.abs(vector) > np.abs(vector).max() / 3) for vector in (left, right))
    pattern = np.outer(left, right)
    inside = (pattern != 0) & (errors != 0)
    return left * (np.median(errors[inside] / pattern[inside]) if inside.any() else 0), right
