"""The half-sweep of the default solver: a damped, scaled gradient step with exact line search for each row.

A row z has entries y at the rows F of the other factor, with weights W whose sum is its total n. With prior mean m, it
minimises (y − F z)ᵀ W (y − F z) + n zᵀ S z + noise ‖z − m‖². `penalties` holds n S z + noise (z − m) for each row.
`terms` holds three vectors: the diagonal of the preconditioner's Gram matrix per unit of weight (ENERGY), the diagonal
of S (SPREAD), and 1 for each column that may move (FREE).
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.gather import (
    RUN,
    gathered_dots,
    prefetch_rows,
    record_weights,
    run_residuals,
    run_sum,
    tagged_width,
)
from rankfold.kernels.cpu.jit import helper
from rankfold.kernels.cpu.lanes import head, lane_count, load, store, total, zeros

ENERGY, SPREAD, FREE = range(3)
TINY = np.float32(1e-30)


@helper
def row_gradient(
    other: Array, width: int, records: Array, low: int, high: int, own: Array, at: int, out: Array, scratch: Array
) -> float:
    """out = Fᵀ W (y − F z), the negative gradient; returns the weighted squared residual."""
    for lane in range(0, width, lane_count(other)):
        store(out, lane, zeros(other))
    squares = zeros(other)
    while low < high:
        n = min(RUN, high - low)
        squares = squares + run_residuals(other, width, records, low, n, own, at, scratch)
        run_sum(other, width, records, low, n, scratch, out, 0)
        low += RUN
    return total(squares)


@helper
def row_direction(
    terms: Array, noise: float, width: int, n: float, penalties: Array, at: int, gradient: Array, direction: Array
) -> tuple[float, float, float]:
    """Fill `direction`; return the objective's slope along it, the damping's curvature, and gradient · direction."""
    slope = stiffness = gain = zeros(terms)
    for lane in range(0, width, lane_count(terms)):
        towards = load(gradient, lane)
        descent = towards - load(penalties, at + lane)
        d = load(terms, FREE * width + lane) * descent / (load(terms, ENERGY * width + lane) * n + noise)
        store(direction, lane, d)
        damping = load(terms, SPREAD * width + lane) * n + noise
        slope, stiffness, gain = slope + descent * d, stiffness + damping * d * d, gain + towards * d
    return total(slope), total(stiffness), total(gain)


@helper
def row_curvature(other: Array, width: int, records: Array, low: int, high: int, d: Array, cold: bool) -> float:
    """(F d)ᵀ W (F d). The rows of F are `cold` unless the gradient has just read them."""
    squares = zeros(other)
    while low < high:
        if cold:
            prefetch_rows(other, width, records, low)
        change = head(gathered_dots(other, width, records, low, d, 0), min(RUN, high - low))
        squares, low = squares + change * record_weights(records, low) * change, low + lane_count(other)
    return total(squares)


@helper
def step_rows(
    starts: Array,
    records: Array,
    totals: Array,
    own: Array,
    penalties: Array,
    other: Array,
    terms: Array,
    noise: float,
    relaxation: float,
    tag: tuple[int, ...],
) -> float:
    """Step every row of `own` in place; return the weighted squared residual after the step."""
    width = tagged_width(other, tag)
    gradient, direction = np.empty(width, np.float32), np.empty(width, np.float32)
    scratch = np.empty(RUN, np.float32)
    squares = 0.0
    for row in range(len(own)):
        low, high, at = starts[row], starts[row + 1], row * width
        before = row_gradient(other, width, records, low, high, own, at, gradient, scratch)
        slope, stiffness, gain = row_direction(terms, noise, width, totals[row], penalties, at, gradient, direction)
        curvature = row_curvature(other, width, records, low, high, direction, False)
        step = relaxation * slope / (stiffness + curvature + TINY)
        for lane in range(0, width, lane_count(own)):
            store(own, at + lane, load(own, at + lane) + load(direction, lane) * step)
        squares += before - step * (2 * gain - step * curvature)
    return squares
