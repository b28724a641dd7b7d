"""Sorting entries by row, or by column, on the GPU, and cutting the rows into chunks."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rankfold.base.arrays import Array
from rankfold.data.entries.gpu import triplets as intake
from rankfold.data.entries.gpu.triplets import GpuTriplets
from rankfold.data.entries.grouped import COLS, ROWS, Units, repeat_error
from rankfold.kernels.gpu.gather import Chunked
from rankfold.kernels.gpu.runtime import arange, check_gpu_memory, download, empty
from rankfold.kernels.threads import slices

CHUNK = 512
"""The most entries that one warp takes."""
_SORT_BYTES = 64  # per entry of a band: its place, key and order, and the sort's copies of them


def standard_units(values: Tensor, weights: Tensor | None = None) -> Units:
    """The mean and standard deviation, with no overflow at any scale. Constant data have scale 0."""
    low, high = torch.stack(values.aminmax()).tolist()
    if low == high:
        return Units(low, 0.0)
    rough = Units(low / 2 + high / 2, high / 2 - low / 2)
    if weights is not None:
        standard, shares = _standardised(values, rough), weights / weights.sum(dtype=torch.float64)
        mean = float((shares * standard).sum())
        variance = float((shares * (standard - mean).square()).sum())
        return Units(rough.centre + rough.scale * mean, rough.scale * variance**0.5)
    bands = (_standardised(band, rough) for band in values.split(intake.BAND))
    sums = torch.stack([torch.stack([band.sum(), band.square().sum()]) for band in bands]).sum(0)
    mean, square = download(sums) / len(values)
    return Units(float(rough.centre + rough.scale * mean), float(rough.scale * np.sqrt(square - mean**2)))


def grouping_bytes(n_entries: int, itemsize: int) -> int:
    """The most that `group` holds at once, beside the triplets."""
    return 2 * (4 + itemsize) * n_entries + _SORT_BYTES * min(n_entries, intake.BAND)


def group(
    triplets: GpuTriplets, units: Units, dtype: torch.dtype, weights: Tensor | None = None
) -> tuple[list[Chunked], tuple[Array, Array]]:
    """The entries by row and by column, and the counts of each. Repeated cells are refused."""
    n_entries = len(triplets.values)
    check_gpu_memory(
        grouping_bytes(n_entries, dtype.itemsize + 4 * (weights is not None)), f"Grouping {n_entries:,} entries"
    )
    (by_row, row_counts), (by_col, col_counts) = (
        _by_side(triplets, weights, side, units, dtype) for side in (ROWS, COLS)
    )
    return [by_row, by_col], (row_counts, col_counts)


def _by_side(
    triplets: GpuTriplets, weights: Tensor | None, side: int, units: Units, dtype: torch.dtype
) -> tuple[Chunked, Array]:
    positions = triplets.rows, triplets.cols
    own, other, n_other = positions[side], positions[1 - side], triplets.shape[1 - side]
    counts = torch.zeros(triplets.shape[side], dtype=torch.int64, device=own.device)
    for band in own.split(intake.BAND):
        counts += torch.bincount(band, minlength=len(counts))
    host_counts = download(counts)
    starts = np.concatenate([[0], np.cumsum(host_counts)])
    cuts = np.unique([*np.searchsorted(starts, np.arange(0, len(own), intake.BAND), "right") - 1, len(counts)])
    index, values = empty(len(own), dtype=torch.int32), empty(len(own), dtype=dtype)
    sorted_weights = None if weights is None else empty(len(own), dtype=dtype)
    for low, high in pairwise(cuts.tolist()):  # a band of whole rows at a time
        chosen = slice(None) if len(cuts) == 2 else _places_between(own, low, high)
        keys, order = (own[chosen].long() * n_other + other[chosen]).sort()
        if len(repeats := keys[1:][keys[1:] == keys[:-1]]):
            cell = divmod(int(repeats[0]), n_other)
            raise repeat_error(cell[side], cell[1 - side])
        span = slice(int(starts[low]), int(starts[high]))
        index[span] = keys % n_other
        values[span] = _standardised(triplets.values[chosen][order], units)
        if weights is not None and sorted_weights is not None:
            sorted_weights[span] = weights[chosen][order]
        del chosen, keys, order  # before the next band's are made
    return Chunked(index, values, *_cut(counts, index, n_other), sorted_weights), host_counts


def _places_between(lines: Tensor, low: int, high: int) -> Tensor:
    bands = slices(len(lines), intake.BAND)
    return torch.cat([((lines[band] >= low) & (lines[band] < high)).nonzero()[:, 0] + band.start for band in bands])


def _cut(counts: Tensor, index: Tensor, n_other: int) -> tuple[Tensor, Tensor]:
    """`Chunked.chunks` and `Chunked.slots`."""
    pieces = (counts + CHUNK - 1) // CHUNK
    slots = torch.nn.functional.pad(pieces.cumsum(0), (1, 0))
    rows = torch.repeat_interleave(pieces)
    done = (arange(len(rows)) - slots[rows]) * CHUNK
    first, length = (counts.cumsum(0) - counts)[rows] + done, (counts[rows] - done).clamp(max=CHUNK)
    # Full chunks go in the order of the rows that they gather, so that those in flight together share the cache even
    # if the other factor does not fit in it. The rest go by length, so that those in one tile end together.
    order = torch.where(length == CHUNK, index[first + length // 2].long(), n_other + CHUNK - length).argsort(
        stable=True
    )
    return torch.stack([first[order], length[order], rows[order], order], 1), slots


def _standardised(values: Tensor, units: Units) -> Tensor:
    return (values.double() - units.centre).div_(units.scale or 1.0)
