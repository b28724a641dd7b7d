"""Grouping a log of entries in which a later entry replaces an earlier one at the same position."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel


@kernel
def group_latest(
    own: Array, other: Array, values: Array, offsets: Array, slots: Array, index: Array, kept: Array
) -> int:
    """Group by `own` into `offsets` (zeros), `index` and `kept`; return the entries left. `slots` starts as -1s."""
    for line in own:
        offsets[np.uint32(line) + 1] += 1
    start = 0
    for line in range(1, len(offsets)):  # shifted by one line, so that filling leaves each line's end in place
        offsets[line], start = start, start + offsets[line]
    for entry in range(len(own)):
        line = np.uint32(own[entry]) + 1
        at = np.uint64(offsets[line])
        index[at], kept[at] = other[entry], values[entry]
        offsets[line] += 1
    start = size = 0
    for line in range(1, len(offsets)):
        first = size
        for entry in range(start, offsets[line]):
            position = np.uint32(index[entry])
            if slots[position] < first:
                slots[position], index[size] = size, position
                size += 1
            kept[slots[position]] = kept[entry]
        start, offsets[line] = offsets[line], size
    return size
