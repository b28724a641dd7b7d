"""The passes of methods that move both factors at once: the gradient, and the loss along a line."""

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.gather import OVERHANG, RUN, run_dots, run_residuals, run_sum, tagged_width
from rankfold.kernels.jit import kernel
from rankfold.kernels.lanes import lane_count, load, store


@kernel
def pull_both(
    starts: Array, records: Array, own: Array, other: Array, own_pull: Array, other_pull: Array, tag: tuple[int, ...]
) -> float:
    """With E the residual y − own otherᵀ at the entries, add E other and Eᵀ own to the pulls; return ‖E‖²."""
    width = tagged_width(other, tag)
    residuals = np.empty(RUN + OVERHANG)
    squares = 0.0
    for row in range(len(own)):
        high, at = starts[row + 1], row * width
        for first in range(starts[row], high, RUN):
            n = min(RUN, high - first)
            run_dots(other, width, records, first, n, own, at, residuals)
            squares += run_residuals(records, first, n, residuals)
            run_sum(other, width, records, first, n, residuals, own_pull, at)
            for p in range(n):
                target, residual, lane = records[np.uint64(first + p)].index * width, residuals[np.uint64(p)], 0
                while lane < width:
                    store(other_pull, target + lane, load(other_pull, target + lane) + residual * load(own, at + lane))
                    lane += lane_count(own)
    return squares


@kernel
def line_sums(
    starts: Array, records: Array, own: Array, other: Array, d_own: Array, d_other: Array, tag: tuple[int, ...]
) -> tuple[float, float, float, float, float]:
    """The coefficients of ‖y − (own + t d_own)(other + t d_other)ᵀ‖² at the entries, t⁰ first."""
    width = tagged_width(other, tag)
    fitted, by_own = np.empty(RUN + OVERHANG), np.empty(RUN + OVERHANG)
    by_other, by_both = np.empty(RUN + OVERHANG), np.empty(RUN + OVERHANG)
    ee = eb = bb = ec = bc = cc = 0.0
    for row in range(len(own)):
        high, at = starts[row + 1], row * width
        for first in range(starts[row], high, RUN):
            n = min(RUN, high - first)
            run_dots(other, width, records, first, n, own, at, fitted)
            run_dots(other, width, records, first, n, d_own, at, by_own)
            run_dots(d_other, width, records, first, n, own, at, by_other)
            run_dots(d_other, width, records, first, n, d_own, at, by_both)
            for p in range(np.uint64(n)):
                e, b, c = records[np.uint64(first) + p].value - fitted[p], by_own[p] + by_other[p], by_both[p]
                ee, eb, bb, ec, bc, cc = ee + e * e, eb + e * b, bb + b * b, ec + e * c, bc + b * c, cc + c * c
    return ee, -2 * eb, bb - 2 * ec, 2 * bc, cc
