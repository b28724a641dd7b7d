"""Products of sampled matrices with a tall factor, one sample after another.

Factors are float32, with rows padded to whole vectors. With `offset` 0 a sample acts as it is. Otherwise it is the
upper right block of a symmetric dilation whose second part starts at row `offset`, and both parts change from their
old values. When `target` is `source`, each sample sees what the earlier ones did.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import Lanes, lane_count, load, store, zeros


@kernel
def add_entry_products(
    target: Array, source: Array, rows: Array, cols: Array, values: Array, gain: float, offset: int
) -> None:
    """target += gain · value · e_row e_colᵀ · source, for each entry."""
    width = source.shape[1]
    for lane in range(0, width, lane_count(source)):  # the columns of a factor do not interact
        for sample in range(len(values)):
            i, j = rows[sample] * width + lane, (cols[sample] + offset) * width + lane
            weight = np.float32(gain * values[sample])
            at_i, at_j = load(source, i), load(source, j)
            store(target, i, load(target, i) + weight * at_j)
            if offset:
                store(target, j, load(target, j) + weight * at_i)


@kernel
def add_outer_products(
    target: Array, source: Array, left: Array, right: Array, values: Array, gain: float, offset: int
) -> None:
    """target += gain · value · left rightᵀ · source, for each pair of vectors."""
    width = source.shape[1]
    for lane in range(0, width, lane_count(source)):
        for sample in range(len(values)):
            weight = np.float32(gain * values[sample])
            along_right = _combine(source, offset * width + lane, right[sample])
            if offset:
                _spread(target, offset * width + lane, right[sample], weight * _combine(source, lane, left[sample]))
            _spread(target, lane, left[sample], weight * along_right)


@helper
def _combine(factor: Array, start: int, vector: Array) -> Lanes:
    width, even, odd = factor.shape[1], zeros(factor), zeros(factor)
    for i in range(len(vector)):
        even, odd = odd + vector[i] * load(factor, start + i * width), even  # two sums hide the adder's latency
    return even + odd


@helper
def _spread(factor: Array, start: int, vector: Array, lanes: Lanes) -> None:
    for i in range(len(vector)):
        position = start + i * factor.shape[1]
        store(factor, position, load(factor, position) + vector[i] * lanes)


@kernel
def sum_of_squares(values: Array) -> float:
    """In float64, whatever the values are."""
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) ** 2
    return total


@kernel
def pick_entries(matrix: Array, bits: Array, rows: Array, cols: Array, values: Array) -> None:
    """A uniform entry for each pair of random 32-bit words."""
    n1, n2 = matrix.shape
    for sample in range(len(values)):
        i, j = np.uint64((bits[2 * sample] * n1) >> 32), np.uint64((bits[2 * sample + 1] * n2) >> 32)
        rows[sample], cols[sample], values[sample] = i, j, matrix[i, j]
