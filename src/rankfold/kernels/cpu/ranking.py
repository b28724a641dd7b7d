"""The best few items for a block of users, without ever holding their scores.

Items come in tiles of 64, each stored as (width + 1) × 64: a row per direction, then the items' offsets. A tile stays
in the first-level cache while every user of the block passes over it, and a bit per item marks what a user has rated.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import load, store

TILE = 64
NO_ITEM = -1
ROUNDING = 1e-4  # headroom in a ceiling for float32 sums; scores are scaled to be near 1
WILDEST = 1e15  # times a typical taste; keeps float32 squares finite whatever a new user's ratings


@kernel
def mark_rated(offsets: Array, items: Array, users: Array, places: Array, marks: Array) -> None:
    """Set the bit, in `marks[tile, user]`, of the place of each item that `users` rated. Negative users rated none."""
    for slot in range(len(users)):
        if users[slot] >= 0:
            for entry in range(offsets[users[slot]], offsets[users[slot] + 1]):
                _mark(marks, slot, places[np.uint32(items[entry])])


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
                    replace_least(scores, places, user, found[lane], tile * TILE + np.int64(lane))


@kernel
def list_for_one(user: Array, rated: Array, chosen: Array, values: Array, catalogue: tuple[Array, ...]) -> int:
    """All the steps of one user's list, each of which would take NumPy longer to start than to do.

    Fills `chosen` best first, and the two rows of `values` with exact products and scores. Returns the list's length.
    """
    items, bonus, centre, to_user, tiles, peaks, item_at, places = catalogue
    taste, squares = np.empty((1, to_user.shape[1]), np.float32), 0.0
    for direction in range(to_user.shape[1]):
        weight = 0.0
        for column in range(len(user)):
            weight += (user[column] - centre[column]) * to_user[column, direction]
        weight = min(max(weight, -WILDEST), WILDEST)
        taste[0, direction], squares = weight, squares + weight * weight
    ceilings, marks = np.empty(len(tiles), np.float32), np.empty((len(tiles), 1), np.uint64)
    for tile in range(len(tiles)):
        ceilings[tile], marks[tile, 0] = peaks[0, tile] + ROUNDING + np.sqrt(squares) * (peaks[1, tile] + ROUNDING), 0
    for item in rated:
        _mark(marks, 0, places[item])
    rough, found = np.empty((1, len(chosen)), np.float32), np.empty((1, len(chosen)), np.int32)
    for at in range(len(chosen)):
        rough[0, at], found[0, at] = -np.inf, NO_ITEM
    keep_best(taste, tiles, ceilings, marks, rough, found)
    length = 0
    for at in range(len(chosen)):
        if found[0, at] != NO_ITEM:
            item, product = item_at[found[0, at]], 0.0
            for column in range(len(user)):
                product += user[column] * items[item, column]
            chosen[length], values[0, length], values[1, length] = item, product, product + bonus[item]
            length += 1
    _sort(chosen, values, length)
    return length


@helper
def _mark(marks: Array, slot: int, place: int) -> None:
    marks[np.uint64(place) // np.uint64(TILE), slot] |= np.uint64(1) << (np.uint64(place) % np.uint64(TILE))


@helper
def _sort(chosen: Array, values: Array, length: int) -> None:
    """By falling score, then by item. A Shell sort, since Numba's own take seconds to compile."""
    gap = length
    while gap > 1:
        gap = (gap + 1) // 3
        for start in range(gap, length):
            at, item, product, score = start, chosen[start], values[0, start], values[1, start]
            while at >= gap and (values[1, at - gap], item) < (score, chosen[at - gap]):
                chosen[at], values[0, at], values[1, at] = chosen[at - gap], values[0, at - gap], values[1, at - gap]
                at -= gap
            chosen[at], values[0, at], values[1, at] = item, product, score


@helper
def replace_least(scores: Array, places: Array, user: int, score: float, place: int) -> None:
    at, size = 0, scores.shape[1]
    while 2 * at + 1 < size:
        first, second = 2 * at + 1, min(2 * at + 2, size - 1)
        child = second if scores[user, second] < scores[user, first] else first
        if scores[user, child] >= score:
            break
        scores[user, at], places[user, at] = scores[user, child], places[user, child]
        at = child
    scores[user, at], places[user, at] = score, place
