"""Items that the same users meet, and lists from scores that they add to.

A table of neighbours has a row of equal length for each item. A place that is not needed has a similarity of zero.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.ranking import NO_ITEM, _replace_least

_STRETCH = 32  # scores that one vector comparison passes over


@kernel
def nearest_items(
    starts: Array,
    baskets: Array,
    ends: Array,
    items: Array,
    shares: Array,
    scales: Array,
    first: int,
    similarity: Array,
    nearest: Array,
) -> None:
    """For the items from `first` on, the others with the largest sums of `shares` of common baskets, times `scales`.

    Item i is in `baskets[starts[i] : starts[i + 1]]`, and basket b holds `items[ends[b] : ends[b + 1]]`.
    """
    sums, touched = np.zeros(len(scales), np.float32), np.empty(len(scales) + 1, np.uint32)
    for row in range(len(nearest)):
        item, length = first + row, 0
        for basket in baskets[starts[item] : starts[item + 1]]:
            share = shares[basket]
            for at in range(np.uint64(ends[basket]), np.uint64(ends[basket + 1])):
                other = np.uint32(items[at])
                touched[np.uint64(length)] = other
                length += sums[other] == 0
                sums[other] += share
        sums[item] = 0
        for other in touched[:length]:
            if sums[other] * scales[other] > similarity[row, 0]:
                _replace_least(similarity, nearest, row, sums[other] * scales[other], np.int64(other))
            sums[other] = 0


@kernel
def add_neighbours(starts: Array, own: Array, votes: Array, nearest: Array, similarity: Array, scores: Array) -> None:
    """Each of a user's `own` items adds its vote, times the similarity, to the scores of its neighbours."""
    for user in range(len(scores)):
        for entry in range(starts[user], starts[user + 1]):
            item, vote = own[entry], votes[entry]
            for at in range(nearest.shape[1]):
                scores[user, np.uint32(nearest[item, at])] += vote * similarity[item, at]


@kernel
def list_best(scores: Array, starts: Array, skipped: Array, best: Array, chosen: Array) -> None:
    """Each user's best items and their scores, in order, ending in `NO_ITEM`. Skipped items' `scores` become -inf."""
    for user in range(len(scores)):
        row = scores[user]
        for entry in range(starts[user], starts[user + 1]):
            row[skipped[entry]] = -np.inf
        for at in range(best.shape[1]):
            best[user, at], chosen[user, at] = -np.inf, NO_ITEM
        for first in range(0, len(row), _STRETCH):
            if first + _STRETCH > len(row) or _any_above(row, first, best[user, 0]):
                for item in range(first, min(first + _STRETCH, len(row))):
                    if row[item] > best[user, 0]:
                        _replace_least(best, chosen, user, row[item], item)
        _sort(best[user], chosen[user])


@helper
def _any_above(row: Array, first: int, least: float) -> bool:
    found = False
    for at in range(_STRETCH):
        found |= row[np.uint64(first + at)] > least
    return found


@helper
def _sort(scores: Array, items: Array) -> None:
    gap = len(items)
    while gap > 1:
        gap = (gap + 1) // 3
        for start in range(gap, len(items)):
            at, item, score = start, items[start], scores[start]
            while at >= gap and (scores[at - gap], item) < (score, items[at - gap]):
                items[at], scores[at] = items[at - gap], scores[at - gap]
                at -= gap
            items[at], scores[at] = item, score
