"""A stable counting sort of entries by row, in chunks that threads can take separately."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel
from rankfold.kernels.cpu.lanes import prefetch_to_write

_AHEAD = 4  # records, or half a cache line


@kernel
def count_rows(own: Array, counts: Array) -> None:
    """Goes through four parts at once, since in sorted entries each addition would wait for the last."""
    part = np.uint64(len(own) // 4)
    for entry in range(part):
        for place in (entry, entry + part, entry + part + part, entry + part + part + part):
            counts[np.uint32(own[place])] += 1
    for place in range(len(own) // 4 * 4, len(own)):
        counts[np.uint32(own[place])] += 1


@kernel
def scatter(
    own: Array, other: Array, values: Array, centre: float, scale: float, cursors: Array, records: Array
) -> None:
    """Put each entry, standardised, at its row's cursor, and advance the cursor."""
    inverse = 1 / scale
    for entry in range(len(own)):
        row = np.uint32(own[entry])
        place = cursors[row]
        cursors[row] = place + 1
        prefetch_to_write(records, place + _AHEAD)  # so that the row's next line has come before it is written
        record = records[np.uint64(place)]
        record.index = other[entry]
        record.value = (values[entry] - centre) * inverse


@kernel
def first_repeat(starts: Array, records: Array, last_row_of: Array) -> int:
    """The place of the first record whose column came earlier in its row, or -1. `last_row_of` starts at -1."""
    for row in range(len(starts) - 1):
        for place in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column = records[place].index
            if last_row_of[column] == row:
                return np.int64(place)  # type: ignore[return-value]
            last_row_of[column] = row
    return -1


@kernel
def power_sums(values: Array, centre: float, scale: float) -> tuple[float, float]:
    """The sum of (values − centre)/scale, and of its square."""
    first, second, inverse = 0.0, 0.0, 1 / scale
    for entry in range(len(values)):
        standard = (values[entry] - centre) * inverse
        first += standard
        second += standard * standard
    return first, second
