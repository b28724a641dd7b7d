"""Passes over a block of a stream's rows: taking them in, finding their extremes, summing and centring them."""

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.jit import kernel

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
def widen(block: Array, lows: Array, highs: Array) -> None:
    """Move each column's ends out to take in its values in the block, NaN aside."""
    for i in range(len(block)):
        for j in range(block.shape[1]):
            value = block[i, j]
            lows[j] = value if value < lows[j] else lows[j]
            highs[j] = value if value > highs[j] else highs[j]


@kernel
def weighted_sum(block: Array, weights: Array, out: Array) -> None:
    """out += weights @ block, in float64."""
    for i in range(len(block)):
        weight = weights[i]
        for j in range(block.shape[1]):
            out[j] += weight * block[i, j]


@kernel
def deal_rows(block: Array, weights: Array, out: Array) -> None:
    """Add the weighted rows to those of `out`, in turn."""
    for i in range(len(block)):
        weight, target = weights[i], out[i % len(out)]
        for j in range(block.shape[1]):
            target[j] += weight * block[i, j]


@kernel
def centre_rows(block: Array, centre: Array, roots: Array, out: Array, squares: Array) -> None:
    """out = roots[:, None] · (block − centre), and squares += the sum of each column's squares."""
    for i in range(len(block)):
        root = roots[i]
        for j in range(block.shape[1]):
            value = root * (block[i, j] - centre[j])
            out[i, j] = value
            squares[j] += np.float64(value) ** 2
