"""Passes over a block of a stream's rows: taking them in, surveying their columns, and mixing them."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel

LARGEST = 1e30  # in a block, so that its products stay within float32


@kernel
def take_rows(rows: Array, origin: Array, gain: float, out: Array, gaps: Array) -> int:
    """out = (rows − origin) · gain, with the gaps of each row counted. Returns the first row past LARGEST, or -1."""
    for i in range(len(rows)):
        unusual = 0
        for j in range(rows.shape[1]):
            value = np.float32((rows[i, j] - origin[j]) * gain)
            out[i, j] = value
            unusual += not abs(value) < np.float32(LARGEST)
        gaps[i] = unusual
        for j in range(rows.shape[1] if unusual else 0):
            unusual -= rows[i, j] != rows[i, j]
        if unusual:
            return i
    return -1


@kernel
def survey_columns(block: Array, weights: Array, ends: Array) -> Array:
    """Each column's weighted sum and sum of squares. `ends` are moved out to take in its values, NaN aside.

    Four rows go together, which spares loads and stores. The last row makes up their number, with no weight.
    """
    n, sums = len(block), np.zeros(ends.shape)
    lows, highs, totals, squares = ends[0], ends[1], sums[0], sums[1]
    for i in range(0, n, 4):
        i1, i2, i3 = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
        a, b, c, d = block[i], block[i1], block[i2], block[i3]
        for j in range(len(lows)):
            low, high = lows[j], highs[j]
            for value in (a[j], b[j], c[j], d[j]):
                low, high = value if value < low else low, value if value > high else high
            lows[j], highs[j] = low, high
        p, q, r, s = weights[i], weights[i1] * (i + 1 < n), weights[i2] * (i + 2 < n), weights[i3] * (i + 3 < n)
        for j in range(len(lows)):
            pa, qb, rc, sd = p * a[j], q * b[j], r * c[j], s * d[j]
            totals[j] += pa + qb + rc + sd
            squares[j] += pa * a[j] + qb * b[j] + rc * c[j] + sd * d[j]
    return sums


@kernel
def centre_and_scale(raw: Array, shares: Array, centre: Array, by_row: Array, by_column: Array, out: Array) -> None:
    """out = by_row[:, None] · (raw − shares[:, None] · centre) · by_column"""
    for i in range(len(raw)):
        share, factor = shares[i], by_row[i]
        for j in range(raw.shape[1]):
            out[i, j] = factor * (raw[i, j] - share * centre[j]) * by_column[j]


@kernel
def deal_rows(block: Array, first: int, weights: Array, out: Array) -> None:
    """Add the weighted rows, from the column `first`, to those of `out` in turn."""
    for i in range(len(block)):
        weight, row, target = weights[i], block[i][first:], out[i % len(out)]
        for j in range(len(target)):
            target[j] += weight * row[j]
