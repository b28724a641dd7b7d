"""The best few items for a block of users, without ever holding their scores.

Items come in tiles of 64, each stored as (width + 1) × 64: a row per direction, then the items' offsets. A tile stays
in the first-level cache while every user of the block passes over it, and a bit per item marks what a user has rated.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rankfold.arrays import Array
from rankfold.kernels.jit import helper, kernel
from rankfold.kernels.lanes import load, store

TILE = 64
NO_ITEM = -1


@kernel
def mark_rated(offsets: Array, items: Array, users: Array, places: Array, marks: Array) -> None:
    """Set the bit, in `marks[tile, user]`, of the place of each item that `users` rated. Negative users rated none."""
    for slot in range(len(users)):
        if users[slot] >= 0:
            for entry in range(offsets[users[slot]], offsets[users[slot] + 1]):
                place = np.uint64(places[np.uint32(items[entry])])
                marks[place // np.uint64(TILE), slot] |= np.uint64(1) << (place % np.uint64(TILE))


@kernel
def keep_best(users: Array, tiles: Array, ceilings: Array, marks: Array, scores: Array, places: Array) -> None:
    """Fill each user's row of `scores` and `places`, which start as -inf and `NO_ITEM`, with a heap of the best items.

    No score in a tile exceeds its ceiling, so a user whose list is already better than that skips it.
    """
    width = users.shape[1]
    found = np.empty(TILE, np.float32)
    for tile in range(len(tiles)):
        first = tile * (width + 1) * TILE
        for user in range(len(users)):
            least = scores[user, 0]
            if ceilings[tile] <= least:
                continue
            at = first + width * TILE
            a, b, c, d = load(tiles, at), load(tiles, at + 16), load(tiles, at + 32), load(tiles, at + 48)
            for direction in range(width):
                weight, at = users[user, direction], first + direction * TILE
                a, b = a + load(tiles, at) * weight, b + load(tiles, at + 16) * weight
                c, d = c + load(tiles, at + 32) * weight, d + load(tiles, at + 48) * weight
            store(found, 0, a)
            store(found, 16, b)
            store(found, 32, c)
            store(found, 48, d)
            better = np.uint64(0)
            for lane in range(TILE):
                better |= np.uint64(found[lane] > least) << np.uint64(lane)
            better &= ~marks[tile, user]
            while better:
                lane = trailing_zeros(better)  # type: ignore[call-arg]
                better &= better - np.uint64(1)
                if found[lane] > scores[user, 0]:
                    _replace_least(scores, places, user, found[lane], tile * TILE + np.int64(lane))


@helper
def _replace_least(scores: Array, places: Array, user: int, score: float, place: int) -> None:
    at, size = 0, scores.shape[1]
    while 2 * at + 1 < size:
        first, second = 2 * at + 1, min(2 * at + 2, size - 1)
        child = second if scores[user, second] < scores[user, first] else first
        if scores[user, child] >= score:
            break
        scores[user, at], places[user, at] = scores[user, child], places[user, child]
        at = child
    scores[user, at], places[user, at] = score, place
