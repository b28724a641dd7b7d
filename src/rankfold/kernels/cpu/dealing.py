"""A stable counting sort of entries by shard, which gives them their final codes on the way."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import kernel

Columns = tuple[Array, Array, Array]


@kernel
def deal_entries(
    source: Columns, tables: tuple[Array, Array], long: int, shard_of: Array, target: Columns, ends: Array
) -> None:
    """Positions go through `tables`. `shard_of` is by position on the side `long`, and `ends` starts as zeros."""
    rows, cols, values = source
    keys = cols if long else rows
    for key in keys:
        ends[np.uint32(shard_of[np.uint32(key)])] += 1
    start = 0
    for shard in range(len(ends)):
        ends[shard], start = start, start + ends[shard]
    for entry in range(len(values)):
        home = np.uint32(shard_of[np.uint32(keys[entry])])
        at = np.uint64(ends[home])
        ends[home] += 1
        target[0][at], target[1][at] = tables[0][np.uint32(rows[entry])], tables[1][np.uint32(cols[entry])]
        target[2][at] = values[entry]
