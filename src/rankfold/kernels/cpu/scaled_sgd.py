"""An epoch of ScaledSGD. Factors are float64, and they and their inverse Gram matrices have padded rows."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import lane_count, load, store, total, zeros


@kernel
def scaled_sgd_epoch(
    factor: Array, inverses: Array, offset: int, rows: Array, cols: Array, values: Array, step: float, most: float
) -> None:
    """Step on each entry in turn, keeping `inverses` current.

    Rows of the right factor start at `offset`, and its inverse Gram matrix is the second. With `offset` 0 there is one
    of each. A step is shortened where it would remove more than the share `most` of its entry's error.
    """
    width = factor.shape[1]
    left_inverse, right_inverse = inverses[0], inverses[-1]
    left_move, right_move, new, scaled = np.empty(width), np.empty(width), np.empty(width), np.empty(width)
    for sample in range(len(values)):
        i, j = rows[sample], cols[sample] + offset
        left, right = factor[i], factor[j]
        leverage = _apply(right_inverse, right, left_move) + _apply(left_inverse, left, right_move)
        gain = min(step, most / leverage) * (values[sample] - _dot(left, right))
        _move(left, gain, left_move, left_inverse, new, scaled)
        if i != j:
            _move(right, gain, right_move, right_inverse, new, scaled)


@helper
def _move(row: Array, gain: float, direction: Array, inverse: Array, new: Array, scaled: Array) -> None:
    """row += gain · direction. The new row joins the Gram matrix before the old one leaves, so it is never singular."""
    for lane in range(0, len(row), lane_count(row)):
        store(new, lane, load(row, lane) + gain * load(direction, lane))
    _add_outer(inverse, -1 / (1 + _apply(inverse, new, scaled)), scaled)
    _add_outer(inverse, 1 / (1 - _apply(inverse, row, scaled)), scaled)
    for lane in range(0, len(row), lane_count(row)):
        store(row, lane, load(new, lane))


@helper
def _apply(symmetric: Array, vector: Array, out: Array) -> float:
    """out = symmetric @ vector. Returns vector · out."""
    for lane in range(0, len(out), lane_count(out)):
        lanes = zeros(out)
        for a in range(len(symmetric)):
            lanes = lanes + vector[a] * load(symmetric, a * len(out) + lane)
        store(out, lane, lanes)
    return _dot(vector, out)


@helper
def _add_outer(symmetric: Array, gain: float, vector: Array) -> None:
    for lane in range(0, len(vector), lane_count(vector)):
        lanes = gain * load(vector, lane)
        for a in range(len(symmetric)):
            position = a * len(vector) + lane
            store(symmetric, position, load(symmetric, position) + vector[a] * lanes)


@helper
def _dot(x: Array, y: Array) -> float:
    lanes = zeros(x)
    for lane in range(0, len(x), lane_count(x)):
        lanes = lanes + load(x, lane) * load(y, lane)
    return total(lanes)
