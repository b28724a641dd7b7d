"""The half-sweep of the default solver: a damped, scaled gradient step with exact line search for each row.

A row z with n entries y, at the rows F of the other factor, minimises ‖y − F z‖² + n zᵀ S z + noise ‖z‖².
`drift` holds S z for each row. `terms` holds three vectors: the diagonal of the preconditioner's Gram matrix per
entry (ENERGY), the diagonal of S (SPREAD), and 1 for each column that may move (FREE).
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.gather import RUN, gathered_dots, prefetch_rows, run_residuals, run_sum, tagged_width
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import head, lane_count, load, store, total, zeros

ENERGY, SPREAD, FREE = range(3)
TINY = np.float32(1e-30)


@helper
def row_pull(
    other: Array, width: int, records: Array, low: int, high: int, own: Array, at: int, pull: Array, scratch: Array
) -> float:
    """pull = Fᵀ(y − F z); returns ‖y − F z‖²."""
    for lane in range(0, width, lane_count(other)):
        store(pull, lane, zeros(other))
    squares = zeros(other)
    while low < high:
        n = min(RUN, high - low)
        squares = squares + run_residuals(other, width, records, low, n, own, at, scratch)
        run_sum(other, width, records, low, n, scratch, pull, 0)
        low += RUN
    return total(squares)


@helper
def row_direction(
    terms: Array, noise: float, width: int, count: int, own: Array, drift: Array, at: int, pull: Array, direction: Array
) -> tuple[float, float, float]:
    """Fill `direction`; return the objective's slope along it, the damping's curvature, and pull · direction."""
    slope = stiffness = gain = zeros(own)
    for lane in range(0, width, lane_count(own)):
        towards = load(pull, lane)
        descent = towards - load(drift, at + lane) * count - load(own, at + lane) * noise
        d = load(terms, FREE * width + lane) * descent / (load(terms, ENERGY * width + lane) * count + noise)
        store(direction, lane, d)
        damping = load(terms, SPREAD * width + lane) * count + noise
        slope, stiffness, gain = slope + descent * d, stiffness + damping * d * d, gain + towards * d
    return total(slope), total(stiffness), total(gain)


@helper
def row_curvature(other: Array, width: int, records: Array, low: int, high: int, d: Array, cold: bool) -> float:
    """‖F d‖². The rows of F are `cold` unless the gradient has just read them."""
    squares = zeros(other)
    while low < high:
        if cold:
            prefetch_rows(other, width, records, low)
        change = head(gathered_dots(other, width, records, low, d, 0), min(RUN, high - low))
        squares, low = squares + change * change, low + lane_count(other)
    return total(squares)


@kernel
def step_rows(
    starts: Array,
    records: Array,
    own: Array,
    drift: Array,
    other: Array,
    terms: Array,
    noise: float,
    reach: float,
    tag: tuple[int, ...],
) -> float:
    """Step every row of `own` in place; return the squared residual after the step."""
    width = tagged_width(other, tag)
    pull, direction = np.empty(width, np.float32), np.empty(width, np.float32)
    scratch = np.empty(RUN, np.float32)
    squares = 0.0
    for row in range(len(own)):
        low, high, at = starts[row], starts[row + 1], row * width
        before = row_pull(other, width, records, low, high, own, at, pull, scratch)
        slope, stiffness, gain = row_direction(terms, noise, width, high - low, own, drift, at, pull, direction)
        curvature = row_curvature(other, width, records, low, high, direction, False)
        step = reach * slope / (stiffness + curvature + TINY)
        for lane in range(0, width, lane_count(own)):
            store(own, at + lane, load(own, at + lane) + load(direction, lane) * step)
        squares += before - step * (2 * gain - step * curvature)
    return squares
