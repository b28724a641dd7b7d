"""The passes that only weighted entries and likelihoods need."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.gather import gathered_dots, prefetch_rows
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.cpu.lanes import lane_count, store


@kernel
def fitted_values(starts: Array, records: Array, own: Array, other: Array, out: Array) -> None:
    """F z at each of these rows' entries. `out` has a vector to spare at its end."""
    width = other.shape[1]
    for row in range(len(own)):
        for first in range(starts[row], starts[row + 1], lane_count(own)):
            prefetch_rows(other, width, records, first)
            store(out, first - starts[0], gathered_dots(other, width, records, first, own, row * width))


@kernel
def scatter_weights(own: Array, weights: Array, cursors: Array, records: Array) -> None:
    """Put each weight where `grouping.scatter` puts its entry."""
    for entry in range(len(own)):
        row = np.uint32(own[entry])
        records[np.uint64(cursors[row])].weight = weights[entry]
        cursors[row] += 1
