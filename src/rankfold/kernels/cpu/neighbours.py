"""Items that the same users meet, and lists from scores that they add to.

A table of neighbours has a row of equal length for each item. A place that is not needed holds zero.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import lane_count, load, maximum, prefetch, store, zeros
from rankfold.kernels.cpu.ranking import NO_ITEM, ROUNDING, replace_least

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
    common: Array,
    nearest: Array,
) -> None:
    """For the items from `first` on, the others with the largest sums of `shares` of common baskets, times `scales`.

    `common` gets those sums. Item i is in `baskets[starts[i] : starts[i + 1]]`, and basket b holds
    `items[ends[b] : ends[b + 1]]`.
    """
    sums, touched = np.zeros(len(scales), np.float32), np.empty(len(scales) + 1, np.uint32)
    found = np.empty(len(scales), np.float32)
    for row in range(len(nearest)):
        item, length = first + row, 0
        for basket in baskets[starts[item] : starts[item + 1]]:
            share, low, high = shares[basket], np.uint64(ends[basket]), np.uint64(ends[basket + 1])
            for at in range(low, high):
                other = np.uint32(items[at])
                touched[np.uint64(length)] = other
                length += sums[other] == 0
                sums[other] += share
        sums[item] = 0
        for at in range(length):
            found[at], sums[touched[at]] = sums[touched[at]] * scales[touched[at]], 0
        least, n_ties = _cut(found[:length], nearest.shape[1])
        place = 0
        for at in range(length):
            if found[at] > least or (found[at] == least > 0 and (n_ties := n_ties - 1) >= 0):
                common[row, place], nearest[row, place] = found[at] / scales[touched[at]], touched[at]
                place += 1


@helper
def _cut(values: Array, most: int) -> tuple[np.float32, int]:
    """A value that at most `most` exceed, and how many places that leaves for its equals. None is negative.

    Such floats rise with their bits. Counting is vectorised, so a bisection is several times quicker than a heap.
    """
    bits, low, high, room = values.view(np.int32), -1, (1 << 31) - 1 if len(values) > most else 0, most
    while high - low > 1 and room:
        middle, count = (low + high) // 2, np.int32(0)
        for at in range(len(bits)):
            count = np.int32(count + (bits[at] > np.int32(middle)))
        if count > most:
            low = middle
        else:
            high, room = middle, most - int(count)
    return np.int32(high).view(np.float32), room


@kernel
def add_gram_product(ends: Array, items: Array, shares: Array, nearest: Array, slopes: Array, out: Array) -> None:
    """out += Xᵀ diag(shares) X B at the table's places, for baskets X and the sparse B with `slopes` there."""
    fitted, length = np.zeros(len(nearest), np.float32), nearest.shape[1]
    for basket in range(len(shares)):
        own, share = items[ends[basket] : ends[basket + 1]], shares[basket]
        for entry in range(ends[basket], ends[basket + 1]):
            item, ahead = np.uint32(items[entry]), items[min(entry + 2, len(items) - 1)] * length
            for at in range(0, length, lane_count(slopes)):
                prefetch(nearest, ahead + at)
                prefetch(slopes, ahead + at)
                prefetch(out, ahead + at)
            for at in range(length):
                fitted[np.uint32(nearest[item, at])] += slopes[item, at]
        for item in own:
            for at in range(length):
                out[np.uint32(item), at] += share * fitted[np.uint32(nearest[np.uint32(item), at])]
        if 16 * len(own) * length > len(fitted):
            for other in range(len(fitted)):
                fitted[other] = 0
        else:
            for item in own:
                for at in range(length):
                    fitted[np.uint32(nearest[np.uint32(item), at])] = 0


@kernel
def add_scaled_columns(nearest: Array, scales: Array, table: Array, out: Array) -> None:
    """out += table · diag(scales), for sparse matrices with the table's places."""
    for item in range(len(nearest)):
        for at in range(nearest.shape[1]):
            out[item, at] += table[item, at] * scales[np.uint32(nearest[item, at])]


@kernel
def column_dots(nearest: Array, first: Array, second: Array, out: Array) -> None:
    """Add to `out` the inner products of the columns of two sparse matrices with the table's places."""
    for item in range(len(nearest)):
        for at in range(nearest.shape[1]):
            out[np.uint32(nearest[item, at])] += first[item, at] * second[item, at]


@kernel
def add_neighbours(starts: Array, own: Array, votes: Array, nearest: Array, slopes: Array, scores: Array) -> None:
    """Each of a user's `own` items adds its vote, times the slopes, to the scores of its neighbours."""
    for user in range(len(scores)):
        for entry in range(starts[user], starts[user + 1]):
            item, vote = own[entry], votes[entry]
            for at in range(nearest.shape[1]):
                scores[user, np.uint32(nearest[item, at])] += vote * slopes[item, at]


@kernel
def list_by_bytes(
    user: Array, items: Array, table: tuple[Array, ...], votes: Array, best: Array, chosen: Array
) -> None:
    """As `list_best` for one user, whose scores are user · item + `votes`.

    One user's list is limited by memory. The items' `lengths` rule out most of them unread, and their `rounded` rows,
    a quarter of the size, nearly all the rest.
    """
    lengths, rounded, units, errors = table
    squares, wide = np.float32(0), np.zeros(rounded.shape[1], np.float32)
    for column in range(len(user)):
        wide[column] = user[column]
        squares += user[column] * user[column]
    length = np.float32(np.sqrt(squares) * (1 + ROUNDING))
    for at in range(best.shape[1]):
        best[0, at], chosen[0, at] = -np.inf, NO_ITEM
    for first in range(0, len(votes), _STRETCH):
        if first + _STRETCH <= len(votes) and not _any_within_reach(votes, lengths, length, first, best[0, 0]):
            continue
        for item in range(np.uint64(first), np.uint64(min(first + _STRETCH, len(votes)))):
            product = np.float32(0)
            for column in range(rounded.shape[1]):
                product += wide[column] * np.float32(rounded[item, column])
            if votes[item] + product * units[item] + length * errors[item] < best[0, 0]:
                continue
            product = np.float32(0)
            for column in range(len(user)):
                product += user[column] * items[item, column]
            if votes[item] + product > best[0, 0]:
                replace_least(best, chosen, 0, votes[item] + product, np.int64(item))
    _sort(best[0], chosen[0])


@helper
def _any_within_reach(votes: Array, lengths: Array, length: float, first: int, least: float) -> bool:
    found = False
    for at in range(_STRETCH):
        found |= votes[np.uint64(first + at)] + length * lengths[np.uint64(first + at)] > least
    return found


@kernel
def list_best(scores: Array, starts: Array, skipped: Array, best: Array, chosen: Array) -> None:
    """Each user's best items and their scores, in order, ending in `NO_ITEM`. Skipped items' `scores` become -inf."""
    peaks = np.empty(scores.shape[1], np.float32)
    for user in range(len(scores)):
        row = scores[user]
        for entry in range(starts[user], starts[user + 1]):
            row[skipped[entry]] = -np.inf
        floor = _floor(row, best.shape[1], peaks)
        for at in range(best.shape[1]):
            best[user, at], chosen[user, at] = floor, NO_ITEM
        for first in range(0, len(row), _STRETCH):
            if first + _STRETCH > len(row) or _any_above(row, first, best[user, 0]):
                for item in range(first, min(first + _STRETCH, len(row))):
                    if row[item] > best[user, 0]:
                        replace_least(best, chosen, user, row[item], item)
        _sort(best[user], chosen[user])


@helper
def _floor(row: Array, n: int, peaks: Array) -> float:
    """A score that at least `n` exceed, and few more, from the peaks of groups. It spares a heap most of its work."""
    span, length = lane_count(row) * max(1, min(_STRETCH, len(row) // (4 * n))), 0
    for first in range(0, len(row) - span + 1, span):
        peak = zeros(row)
        for at in range(first, first + span, lane_count(row)):
            peak = maximum(load(row, at), peak)
        store(peaks, length, peak)
        length += lane_count(row)
    least = float(_cut(peaks[:length], n)[0])
    return least * (1 - ROUNDING) if least > 1e-30 else -np.inf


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
