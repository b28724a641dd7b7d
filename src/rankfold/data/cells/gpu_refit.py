"""One robust refit of every line, as `kernels.cpu.reweighting` defines it, from sums over cells taken on a GPU.

It departs from the CPU's in two ways, each of which saves reads of the data. The median is interpolated in a
histogram, and a line that hardly moves is not measured again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.cells.protocol import Refit, Regression
from rankfold.kernels.cpu.reweighting import LEAST_GAIN, LEAST_LEFT, MOST_STEPS, TINY
from rankfold.kernels.gpu.array import unwrapped, wrapped
from rankfold.kernels.gpu.runtime import tensor_dtype, upload
from rankfold.kernels.gpu.tukey import INSIDE, Sums, Task

STILL = 1e-2  # a line whose sum of squares falls by less than this share has hardly moved
_ROUNDINGS = 256  # the most that a thread's thousand additions lose
_FLOAT32_GAINS = 1e12  # and its inverse: between them, no product that matters leaves the range of float32


class Visit(NamedTuple):
    """A pass at each line's `factor`. It must serve the `wanted` lines, and the `direction` if there is one."""

    task: Task
    factor: Tensor
    wanted: Tensor
    direction: Tensor | None = None


def refit_lines(read: Callable[[Visit], Sums], factor: Array, regression: Regression, itemsize: int) -> Refit:
    """`itemsize` is that of the data. In here the lines are the last axis of every tensor."""
    start, line_gain, place_gain, basis, cutoffs = unwrapped((factor.T, *regression[:3], regression.cutoffs))
    (mean, ridge), rank = upload([regression.mean, regression.ridge], np.float64)[..., None], len(start)
    dtype, gains = tensor_dtype(regression.dtype), [line_gain / cutoffs, place_gain]
    if itemsize <= dtype.itemsize == 4 and torch.cat(gains).log().abs().max() < np.log(_FLOAT32_GAINS):
        gains = [gain.to(dtype) for gain in gains]
    task = Task(gains[0].contiguous(), gains[1].contiguous(), basis.T, dtype)
    visit = Visit(task, start / cutoffs, torch.ones_like(cutoffs, dtype=torch.bool))
    sums = read(visit)
    if sums.gram is not None:  # rounding can leave it indefinite, if a line's inliers do not span the basis
        sums.gram.diagonal().mul_(1 + _ROUNDINGS * torch.finfo(dtype).eps)

    def bend(direction: Tensor) -> Tensor:
        if sums.gram is None:
            return read(visit._replace(direction=direction)).gradients[:rank]
        return (sums.gram * direction).sum(1)

    moved, gained = _descend(bend, sums.gradients[:rank] - ridge * (start - mean) / cutoffs, ridge, *sums.totals[:2])
    (_, squares, energy), gradients, below, _ = sums
    # Probes would take even a small move for a new direction.
    if (wanted := gained > (0 if len(gradients) > rank else STILL) * squares).any():
        again = read(Visit(task, visit.factor + moved, wanted))
        pairs = (again.totals[2], energy), (again.gradients, gradients), (again.below, below)
        energy, gradients, below = (torch.where(wanted, new, old) for new, old in pairs)
    inside, _, near, _, far, present = below[INSIDE.value :].double()
    order = ((inside.maximum(present / 2) + rank) / 2).minimum(present)  # a fit can bring `rank` residuals to zero
    fitted = (start + moved * cutoffs).T, (gradients[rank:] * cutoffs).T, _quantile(below, order.ceil()) * cutoffs
    tallies = energy * cutoffs * cutoffs, gained * cutoffs * cutoffs, near - inside - (far - near) / 2, inside
    return Refit(*wrapped(fitted + tallies))


def _descend(
    bend: Callable[[Tensor], Tensor], gradient: Tensor, ridge: Tensor, inliers: Tensor, squares: Tensor
) -> tuple[Tensor, Tensor]:
    """Conjugate gradients with the weights fixed. Returns each line's move, and the fall of its sum of squares."""
    moved = direction = torch.zeros_like(gradient)
    gained, previous, active = torch.zeros_like(squares), torch.ones_like(squares), torch.ones_like(squares)
    for _ in range(min(len(ridge), MOST_STEPS)):
        scaled = gradient / (inliers + ridge)
        slope = (gradient * scaled).sum(0) * active
        direction = scaled.addcmul(slope / previous.clamp(min=TINY), direction)
        bent = bend(direction).addcmul(ridge, direction)
        curvature = (direction * bent).sum(0)
        step = (slope / curvature).where(curvature > TINY, 0)
        moved, gradient = moved.addcmul(step, direction), gradient.addcmul(step, bent, value=-1)
        gained, previous = gained + (gain := step * slope), slope
        left = squares - gained
        if not (active := active * (LEAST_GAIN * left < gain) * (LEAST_LEFT * gained < left)).any():
            break
    return moved, gained


def _quantile(below: Tensor, order: Tensor) -> Tensor:
    """For each line, the size of the residual at this place in the order of sizes, counted from 1."""
    bins = (below < order.int()).sum(0, keepdim=True)
    before, through = below.gather(0, (bins - 1).clamp(min=0)) * (bins > 0), below.gather(0, bins)
    within = (order - before) / (through - before + 1)
    return ((bins + within - (INSIDE.value + 1)) / 2).exp2().clamp(max=4)[0]
