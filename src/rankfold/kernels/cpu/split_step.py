"""`row_step.step_rows` cut at its two sums over entries, for rows whose entries lie in several shards.

Each shard adds its part of the gradients; the directions are found once; each shard adds its part of the curvatures.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.gather import RUN, tagged_width
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.cpu.lanes import lane_count, load, store
from rankfold.kernels.cpu.row_step import row_curvature, row_direction, row_gradient


@kernel
def add_gradients(starts: Array, records: Array, own: Array, other: Array, sums: Array, tag: tuple[int, ...]) -> float:
    """Add Fᵀ W (y − F z) to each row of `sums`; return the weighted squared residual."""
    width = tagged_width(other, tag)
    gradient, scratch = np.empty(width, np.float32), np.empty(RUN, np.float32)
    squares = 0.0
    for row in range(len(own)):
        low, high, at = starts[row], starts[row + 1], row * width
        if low < high:
            squares += row_gradient(other, width, records, low, high, own, at, gradient, scratch)
            for lane in range(0, width, lane_count(own)):
                store(sums, at + lane, load(sums, at + lane) + load(gradient, lane))
    return squares


@kernel
def find_directions(
    totals: Array, penalties: Array, gradients: Array, terms: Array, noise: float, directions: Array, lines: Array
) -> None:
    """Fill `directions`, and each row of `lines` with the three numbers that `row_direction` returns."""
    width = penalties.shape[1]
    for row in range(len(totals)):
        lines[row, 0], lines[row, 1], lines[row, 2] = row_direction(
            terms, noise, width, totals[row], penalties, row * width, gradients[row], directions[row]
        )


@kernel
def add_curvatures(
    starts: Array, records: Array, directions: Array, other: Array, curvatures: Array, tag: tuple[int, ...]
) -> None:
    """Add (F d)ᵀ W (F d) to each row's curvature."""
    width = tagged_width(other, tag)
    for row in range(len(directions)):
        if starts[row] < starts[row + 1]:
            curvatures[row] += row_curvature(other, width, records, starts[row], starts[row + 1], directions[row], True)
