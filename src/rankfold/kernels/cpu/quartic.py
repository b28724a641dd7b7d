"""The passes of methods that move both factors at once: the gradient, and the loss along a line."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.gather import RUN, gathered_dots, record_values, row_start, run_residuals, tagged_width
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.cpu.lanes import head, lane_count, load, store, total, zeros


@kernel
def add_both_gradients(
    starts: Array, records: Array, own: Array, other: Array, own_sums: Array, other_sums: Array, tag: tuple[int, ...]
) -> float:
    """With E the residual y − own otherᵀ at the entries, add E other and Eᵀ own to the sums; return ‖E‖²."""
    width = tagged_width(other, tag)
    residuals, squares = np.empty(RUN), zeros(own)
    for row in range(len(own)):
        first, high, at = starts[row], starts[row + 1], row * width
        while first < high:
            n = min(RUN, high - first)
            squares = squares + run_residuals(other, width, records, first, n, own, at, residuals)
            for lane in range(0, width, lane_count(own)):
                z, sums = load(own, at + lane), load(own_sums, at + lane)
                for p in range(n):
                    target, residual = row_start(records, first + p, width) + lane, residuals[np.uint64(p)]
                    sums = sums + residual * load(other, target)
                    store(other_sums, target, load(other_sums, target) + residual * z)
                store(own_sums, at + lane, sums)
            first += RUN
    return total(squares)


@kernel
def line_sums(
    starts: Array, records: Array, own: Array, other: Array, d_own: Array, d_other: Array, tag: tuple[int, ...]
) -> tuple[float, float, float, float, float]:
    """The coefficients of ‖y − (own + t d_own)(other + t d_other)ᵀ‖² at the entries, t⁰ first."""
    width = tagged_width(other, tag)
    ee = eb = bb = ec = bc = cc = zeros(own)
    for row in range(len(own)):
        first, high, at = starts[row], starts[row + 1], row * width
        while first < high:
            n = min(RUN, high - first)
            e = head(record_values(records, first) - gathered_dots(other, width, records, first, own, at), n)
            by_own = gathered_dots(other, width, records, first, d_own, at)
            b = head(by_own + gathered_dots(d_other, width, records, first, own, at), n)
            c = head(gathered_dots(d_other, width, records, first, d_own, at), n)
            ee, eb, bb, ec, bc, cc = ee + e * e, eb + e * b, bb + b * b, ec + e * c, bc + b * c, cc + c * c
            first += lane_count(own)
    return total(ee), -2 * total(eb), total(bb) - 2 * total(ec), 2 * total(bc), total(cc)
