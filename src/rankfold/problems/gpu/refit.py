"""One robust refit of every line, as `kernels.reweighting` defines it, from sums over cells taken on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankfold.arrays import Array
from rankfold.kernels.gpu.reweighting import BEND, COUNT, PULL, Pass
from rankfold.kernels.gpu.runtime import arange, compiled_width, download, upload
from rankfold.kernels.reweighting import BISECTION, FAR, FIRST_BOUND, MOST_STEPS
from rankfold.problems.passes import Refit, Regression

_LEVELS = 3  # of the bisection, taken in one pass by counting against seven bounds
_TINY = 1e-30

Sums = Callable[[Any, Tensor, Tensor], tuple[Tensor, Any]]
"""From a mode, the lines' factor and what is given, to a pass's sums and totals; all in float64."""


def refit_lines(visit: Callable[[Any, Pass], tuple[Tensor, Any]], factor: Array, regression: Regression) -> Refit:
    line_gain, place_gain, basis, mean, ridge, windows = (upload(part, np.float64) for part in regression[:-1])
    rank, width, windows = len(ridge), basis.shape[1], windows[:, None]
    size, dtype = compiled_width(max(width, 2**_LEVELS)), getattr(torch, np.dtype(regression.dtype).name)

    def padded(matrix: Tensor) -> Tensor:
        wider = matrix.new_zeros(len(matrix), size, dtype=dtype)
        wider[:, : matrix.shape[1]] = matrix
        return wider

    fixed = line_gain / windows[:, 0], place_gain, padded(basis)

    def sums(mode: Any, own: Tensor, given: Tensor) -> tuple[Tensor, Any]:
        found, totals = visit(mode, Pass(*fixed, padded(own), padded(given)))
        return found.double(), None if totals is None else totals.double()

    start = upload(factor, np.float64)
    moved, gained = _descend(sums, start / windows, ridge * (start - mean) / windows, ridge)
    own = start / windows + moved
    pulls, totals = sums(PULL, own, own)
    inside, near, far, present = sums(COUNT, own, upload([[1, 4, 16, FAR**2 / 4]]).expand(len(own), -1))[0].T[:4]
    order = ((inside.maximum(present / 2) + rank) / 2).minimum(present)  # a fit can bring `rank` residuals to zero
    scale = windows[:, 0]
    fitted = start + moved * windows, pulls[:, rank:width] * windows, _quantile(sums, own, order) * scale
    tallies = totals[:, 2] * scale * scale, gained * scale * scale, near - inside - (far - near) / 2, inside
    return Refit(*(download(part.t().contiguous()).T for part in fitted + tallies))  # the solver works on whole columns


def _descend(sums: Sums, own: Tensor, penalty_pull: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Conjugate gradients with the weights held. Returns each line's move, and the fall of its sum of squares."""
    rank, moved, gained = len(ridge), torch.zeros_like(own), own.new_zeros(len(own))
    if not rank:
        return moved, gained
    pulls, totals = sums(PULL, own, own)
    gradient, (inliers, squares, _) = pulls[:, :rank] - penalty_pull, totals.T
    direction, previous, active = torch.zeros_like(own), torch.ones_like(gained), torch.ones_like(gained)
    for _ in range(min(rank, MOST_STEPS)):
        scaled = gradient / (inliers[:, None] + ridge)
        slope = (gradient * scaled).sum(1)
        direction = scaled + (active * slope / previous.clamp(min=_TINY))[:, None] * direction
        bent = sums(BEND, own, direction)[0][:, :rank] + ridge * direction
        step = active * slope / (direction * bent).sum(1).clamp(min=_TINY)
        moved, gradient = moved + step[:, None] * direction, gradient - step[:, None] * bent
        gained, previous = gained + step * slope, slope
        # A line stops when the rest is noise, or is best left to new weights.
        left = squares - gained
        active = active * (0.1 * left < step * slope) * (1e-3 * gained < left)
        if not active.any():
            break
    return moved, gained


def _quantile(sums: Sums, own: Tensor, order: Tensor) -> Tensor:
    """For each line, the size of residual that `order` others lie below."""
    bound, tried = torch.full_like(order, FIRST_BOUND), 2**_LEVELS - 1
    for ratio in BISECTION[_LEVELS - 1 :: _LEVELS]:
        bounds = bound[:, None] * ratio ** (2 * arange(tried).double() + 1 - tried)
        passed = (sums(COUNT, own, bounds**2)[0][:, :tried] < order[:, None]).sum(1)
        bound = bound * ratio ** (2 * passed.double() - tried)
    return bound
