"""The two things that every pass over entries does with the factor rows that the entries point to.

Entries are records of (index, value), handled in runs of at most RUN, so that the rows gathered for the dot products
are still in the first-level cache for the weighted sum. A run is read in fours: the records end with OVERHANG spare
ones, and scratch arrays have that much room to spare. `width` is a whole number of vectors.
"""

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.jit import helper
from rankfold.kernels.lanes import LINE_BYTES, lane_count, load, store, store_totals

RUN = 64
OVERHANG = 4
_MOST_UNROLLED = 4  # vectors; each width up to this is compiled by itself and runs a third faster for it


def width_tag(factor: Array) -> tuple[int, ...]:
    """Carries a factor's width into a kernel in its type, as its length, so that the width is a constant there."""
    vectors = factor.shape[1] * factor.itemsize // LINE_BYTES
    return (0,) * (vectors if vectors <= _MOST_UNROLLED else 0)


@helper
def tagged_width(factor: Array, tag: tuple[int, ...]) -> int:
    return len(tag) * lane_count(factor) if len(tag) else factor.shape[1]


@helper
def four_rows(records: Array, place: int, width: int) -> tuple[int, int, int, int]:
    """Where in the factor the rows of four consecutive records start."""
    at, one = np.uint64(place), np.uint64(1)
    a, b, c, d = records[at], records[at + one], records[at + one + one], records[at + one + one + one]
    return a.index * width, b.index * width, c.index * width, d.index * width


@helper
def run_dots(factor: Array, width: int, records: Array, first: int, n: int, source: Array, at: int, out: Array) -> None:
    """out[p] = factor[records[first + p].index] · source.flat[at : at + width]"""
    for p in range(0, n, 4):
        a, b, c, d = four_rows(records, first + p, width)
        v = load(source, at)
        sa, sb, sc, sd = v * load(factor, a), v * load(factor, b), v * load(factor, c), v * load(factor, d)
        lane = lane_count(factor)
        while lane < width:
            v = load(source, at + lane)
            sa, sb = sa + v * load(factor, a + lane), sb + v * load(factor, b + lane)
            sc, sd = sc + v * load(factor, c + lane), sd + v * load(factor, d + lane)
            lane += lane_count(factor)
        store_totals(out, p, (sa, sb, sc, sd))


@helper
def run_sum(factor: Array, width: int, records: Array, first: int, n: int, weights: Array, out: Array, at: int) -> None:
    """out.flat[at : at + width] += Σ weights[p] · factor[records[first + p].index]"""
    for spare in range(OVERHANG):
        weights[np.uint64(n + spare)] = 0
    for p in range(0, n, 4):
        a, b, c, d = four_rows(records, first + p, width)
        wa, wb = weights[np.uint64(p)], weights[np.uint64(p + 1)]
        wc, wd = weights[np.uint64(p + 2)], weights[np.uint64(p + 3)]
        lane = 0
        while lane < width:
            ab = wa * load(factor, a + lane) + wb * load(factor, b + lane)
            cd = wc * load(factor, c + lane) + wd * load(factor, d + lane)
            store(out, at + lane, load(out, at + lane) + (ab + cd))
            lane += lane_count(factor)


@helper
def run_residuals(records: Array, first: int, n: int, fitted: Array) -> float:
    """Turn fitted values into value − fitted, in place; return the sum of their squares."""
    squares = fitted.dtype.type(0)
    for p in range(n):
        residual = records[np.uint64(first + p)].value - fitted[np.uint64(p)]
        fitted[np.uint64(p)] = residual
        squares += residual * residual
    return squares
