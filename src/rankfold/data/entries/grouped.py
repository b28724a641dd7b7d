"""Entries sorted by row, or by column, in the layout that the kernels read."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rankfold.base.arrays import Array
from rankfold.data.entries.triplets import Triplets
from rankfold.errors import InputError
from rankfold.kernels.cpu import grouping
from rankfold.kernels.cpu.gather import OVERHANG
from rankfold.kernels.cpu.weighting import scatter_weights
from rankfold.kernels.threads import map_blocks, slices, thread_count

ROWS, COLS = 0, 1
_CHUNK = 1 << 17  # the fewest entries that are worth a thread


class Units(NamedTuple):
    """Solvers work on (value − centre)/scale."""

    centre: float
    scale: float


RAW = Units(0.0, 1.0)


class Grouped(NamedTuple):
    """Row i's entries are `records[starts[i] : starts[i + 1]]`, and OVERHANG valid records follow the last."""

    starts: Array
    records: Array

    @property
    def counts(self) -> Array:
        return np.diff(self.starts)

    @property
    def totals(self) -> Array:
        """Each row's sum of weights, in float32. Without weights, its count."""
        totals = self.counts.astype(np.float32)
        if self.is_weighted and (seen := totals > 0).any():
            totals[seen] = np.add.reduceat(self.records["weight"][: self.starts[-1]], self.starts[:-1][seen])
        return totals

    @property
    def is_weighted(self) -> bool:
        return "weight" in (self.records.dtype.names or ())

    def blocks(self, count: int, row_cost: int, taper: float = 1.0) -> list[slice]:
        """Cut the rows into at most `count` blocks of equal work, a row costing as much as `row_cost` entries.

        With `taper` above 1 the later blocks are smaller, so that threads finish together.
        """
        work = self.starts - self.starts[0] + row_cost * np.arange(len(self.starts))
        shares = 1 - (1 - np.arange(1, count) / count) ** taper
        cuts = {0, len(work) - 1, *np.searchsorted(work, (work[-1] * shares).astype(np.int64)).tolist()}
        return [slice(*ends) for ends in pairwise(sorted(cuts))]

    def part(self, rows: slice) -> "Grouped":
        return Grouped(self.starts[rows.start : rows.stop + 1], self.records)


def record_type(dtype: DTypeLike, weighted: bool = False) -> np.dtype[np.void]:
    """Index and value lie side by side, which halves the cache misses of sorting."""
    return np.dtype([("index", np.uint32), ("value", dtype)] + [("weight", dtype)] * weighted)


def standard_units(values: Array, weights: Array | None = None) -> Units:
    """The mean and standard deviation, with no overflow at any scale. Constant data have scale 0."""
    chunks = [values[chunk] for chunk in slices(len(values), 4 * _CHUNK)]
    extremes = np.array(map_blocks(lambda chunk: (chunk.min(), chunk.max()), chunks), float)
    low, high = extremes.min(), extremes.max()
    if low == high:
        return Units(float(low), 0.0)
    middle, radius = low / 2 + high / 2, high / 2 - low / 2
    if weights is None:
        sums = map_blocks(lambda chunk: grouping.power_sums(chunk, middle, radius), chunks)
        mean, square = np.sum(sums, 0) / len(values)
        variance = square - mean**2
    else:  # in two passes, since entries of next to no weight may set the extremes
        mean = np.average(standard := (values - middle) / radius, weights=weights)
        variance = np.average((standard - mean) ** 2, weights=weights)
    return Units(float(middle + radius * mean), float(radius * np.sqrt(variance)))


def line_counts(positions: Array, length: int) -> Array:
    """As `np.bincount`, without its 64-bit copy of the positions."""
    grouping.count_rows(np.ascontiguousarray(positions), counts := np.zeros(length, np.int64))
    return counts


def group(
    triplets: Triplets, sides: tuple[int, ...], units: Units, dtype: DTypeLike, weights: Array | None = None
) -> list[Grouped]:
    """Sort the entries by each of these sides, keeping their order within a row. Repeated cells are refused."""
    n_entries = len(triplets.values)
    # Each chunk has a counter for every row, so chunks of fewer entries than rows would waste memory.
    chunks = slices(n_entries, max(_CHUNK, 4 * max(triplets.shape), -(-n_entries // thread_count())))
    tasks = [(side, number) for side in sides for number in range(len(chunks))]
    cursors = {side: np.zeros((len(chunks), triplets.shape[side]), np.int64) for side in sides}
    positions = triplets.rows, triplets.cols

    def each(work: Callable[[int, int], object]) -> None:
        shares = [tasks] if n_entries < _CHUNK else [[task] for task in tasks]
        map_blocks(lambda share: [work(*task) for task in share], shares)

    each(lambda side, number: grouping.count_rows(positions[side][chunks[number]], cursors[side][number]))
    grouped, both = {}, np.empty((len(sides), n_entries + OVERHANG), record_type(dtype, weights is not None))
    both[:, n_entries:] = 0
    for (side, counts), records in zip(cursors.items(), both, strict=True):
        starts = np.concatenate([[0], np.cumsum(counts.sum(0))])
        cursors[side] = starts[:-1] + np.cumsum(counts, 0) - counts
        grouped[side] = Grouped(starts, records)

    def scatter(side: int, number: int) -> None:
        own, other, values = (
            array[chunks[number]] for array in (positions[side], positions[1 - side], triplets.values)
        )
        places, records = cursors[side][number], grouped[side].records
        if weights is not None:
            scatter_weights(own, weights[chunks[number]].astype(dtype), places.copy(), records)
        grouping.scatter(own, other, values, units.centre, units.scale or 1.0, places, records)

    each(scatter)
    refuse_repeats(grouped[sides[0]], sides[0], triplets.shape[1 - sides[0]])
    return list(grouped.values())


def refuse_repeats(grouped: Grouped, side: int, n_other: int) -> None:
    def search(rows: slice) -> int:
        return grouping.first_repeat(*grouped.part(rows), np.full(n_other, -1, np.int32))

    n_blocks = min(thread_count(), 1 + len(grouped.records) // max(_CHUNK, n_other))
    for place in map_blocks(search, grouped.blocks(n_blocks, 0)):
        if place >= 0:
            own, other = int(np.searchsorted(grouped.starts, place, "right")) - 1, int(grouped.records["index"][place])
            raise repeat_error(*((own, other) if side == ROWS else (other, own)))


def repeat_error(row: int, col: int) -> InputError:
    return InputError(
        f"The cell ({row}, {col}) is stored more than once. Keep one value for each cell, such as their mean; "
        "SciPy's sum_duplicates() would add them."
    )
