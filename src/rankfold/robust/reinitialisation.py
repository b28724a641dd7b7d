"""Freeing lines that have locked on to a part of their cells.

Tukey's loss has local minima. A column that rests at one value half of the time, or that has not yet learned how it
differs in a small group of rows, rejects those cells for good. So lines that reject unusually many start again from
least squares and close their cutoffs by degrees. Random errors come out as they went in, and the old fit is kept.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import bdtrc

from rankfold.base.arrays import Array, on_host
from rankfold.core.factors import thin_svd
from rankfold.data.cells.protocol import Cells, Regression

_PASSES = 6
_BATCHES = 16  # the worst lines go first, and the rest only while that pays
_LEAST_BATCH = 16
_POWER_STEPS = 8
_CHANCE, _LEAST_RATE = 1e-3, 0.005  # of a false alarm in any line, and of rejections under plain noise
_LONE = 0.8  # leverage
_PEAKED = 4.5  # kurtosis
_LEAST_BLOCK, _LEAST_SHARE = 0.02, 0.15  # of all cells, and of the rejected ones


class Freed(NamedTuple):
    lines: Array
    factor: Array
    cutoffs: Array
    """At which the new fits were judged."""
    n_cells: float
    """That were rejected, and are now inside their cutoffs."""


def suspects(counts: Array, inliers: Array, rank: int) -> Array:
    """The lines that reject more cells than chance allows at the rate of the cleanest tenth, worst first."""
    seen, rejected = counts > 0, counts - inliers
    usual = counts * np.quantile(rejected[seen] / counts[seen], 0.1)
    excess = (rejected - usual - rank) / np.sqrt(usual + 1)
    lines = np.flatnonzero(excess > 4)
    return lines[np.argsort(-excess[lines], kind="stable")]


def n_crowded(counts: Array, inliers: Array) -> int:
    """The lines that reject so many cells that evenly spread errors would hardly do it in any line."""
    rejected = np.rint(counts - inliers).astype(int).clip(0, counts)
    rate = max(rejected.sum() / counts.sum(), _LEAST_RATE)
    return int(np.sum(bdtrc(rejected - 1, counts, rate) < _CHANCE / len(counts)))


def has_lone_line(left: Array, right: Array) -> bool:
    """Whether some row or column has a direction nearly to itself, that is peaked, as its own errors would be."""
    u, sizes, vt = thin_svd(left, right)
    for side, other in ((u, vt.T), (vt.T, u)) if min(len(left), len(right)) > 4 * len(sizes) else ():
        own = side[np.square(side).sum(1) > _LONE] @ other.T
        if (len(other) * np.sum(own**4, 1) > _PEAKED * np.sum(own**2, 1) ** 2).any():
            return True
    return False


def look_again(cells: Cells, axis: int, lines: Array, factor: Array, regression: Regression, widest: Array) -> Freed:
    """Try these lines, whose present fit is `factor` under `regression`, from the `widest` cutoffs."""
    size, batches = max(len(factor) // _BATCHES, _LEAST_BATCH), []
    for first in range(0, len(lines), size):
        batch = np.sort(lines[first : first + size])
        batches.append(_retry(cells.take(axis, batch), axis, batch, factor[batch], regression, widest[batch]))
        if len(batches[-1].lines) < len(batch) / 8:
            break
    *parts, n_cells = zip(*batches, strict=True)
    freed, factors, cutoffs = map(np.concatenate, parts)
    return Freed(freed, factors, cutoffs, sum(n_cells))


def rejected_block(
    errors: scipy.sparse.csr_array, n_observed: int, rng: np.random.Generator
) -> tuple[Array, Array] | None:
    """Two vectors whose product is roughly a large part of the `errors`, if their signs show such a pattern.

    When lines come in a few kinds, too low a rank can fit most cells exactly, and shut out a block of the others.
    """
    if errors.nnz < _LEAST_BLOCK * n_observed:
        return None
    signs, right = errors.sign(), rng.standard_normal(errors.shape[1])
    for _ in range(_POWER_STEPS):
        left = signs @ right
        left /= np.linalg.norm(left) or 1
        right = signs.T @ left
    # Scattered errors that all lean one way have a pattern too: their mean.
    explained = (right @ right) * np.prod(errors.shape) / n_observed - signs.sum() ** 2 / n_observed
    if explained < max(_LEAST_BLOCK * n_observed, _LEAST_SHARE * errors.nnz):
        return None
    cells = errors.tocoo()
    pattern = left[cells.row] * right[cells.col]
    inside = np.abs(pattern) > np.abs(pattern).max() / 3
    return left * np.median(cells.data[inside] / pattern[inside]), right


def _retry(cells: Cells, axis: int, lines: Array, factor: Array, regression: Regression, cutoffs: Array) -> Freed:
    narrowest, regression = regression.cutoffs[lines], regression._replace(line_gain=regression.line_gain[lines])
    new = cells.refit(axis, factor, regression._replace(cutoffs=cutoffs))
    # Not for rows: where they are pixels, the frames' factor can happen to rise and fall with a passing object.
    explained = (new.gain > 5 * new.energy) & (axis == 1)
    for _ in range(_PASSES - 1):
        cutoffs = np.maximum(np.minimum(5 * np.sqrt(new.energy / new.inliers.clip(1)), cutoffs), narrowest)
        new = cells.refit(axis, new.factor, regression._replace(cutoffs=cutoffs))
    old = cells.refit(axis, factor, regression._replace(cutoffs=cutoffs))
    won = new.inliers - old.inliers
    better = won > factor.shape[1] + 1 + (cells.counts[axis] - old.inliers) / 4
    # A loose fit covers more cells too. The new one must fit the old cutoffs, or be tight beside how far it moved.
    better &= explained | (new.median < np.maximum(narrowest / 3, np.linalg.norm(new.factor - factor, axis=1) / 15))
    return Freed(lines[on_host(better)], new.factor[better], cutoffs[better], won[better].sum())
