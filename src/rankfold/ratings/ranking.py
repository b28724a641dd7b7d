"""Exact top-N under the score  u·v + bonus,  in time that falls with how much users agree.

Around the average user and item, the score is (a term of the user) + offset + a·b, and a·b ≤ |a| |b|. Items are sorted
by that bound and users grouped by |a|, so most tiles of items are ruled out for a user without being scored.
"""

from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.devices import on_gpu
from rankfold.kernels.cpu.lanes import aligned_zeros
from rankfold.kernels.cpu.ranking import NO_ITEM, ROUNDING, TILE, WILDEST, keep_best, list_for_one, mark_rated
from rankfold.kernels.threads import map_blocks, slices

if TYPE_CHECKING:
    from rankfold.ratings.gpu_ranking import GpuRanker

_USERS_PER_BLOCK = 256
_MARKS_PER_BLOCK = 1 << 20
_TYPICAL_USERS = 4096


class Ranker:
    def __init__(self, users: Array, items: Array, bonus: Array) -> None:
        """`users` only sets the order of the search: any user can be ranked for, exactly."""
        typical = users[:: -(-len(users) // _TYPICAL_USERS)]
        self._centre = typical.mean(0)
        spread = items - items.mean(0)
        offsets = spread @ self._centre + bonus - bonus.mean()
        to_user, loadings = _balanced(typical - self._centre, spread)
        lengths = np.linalg.norm(loadings, axis=1)
        radius = float(np.linalg.norm((typical - self._centre) @ to_user, axis=1).mean())
        unit = float(np.abs(offsets).max() + radius * lengths.max()) or 1.0
        longest = float(lengths.max()) or 1.0
        self._to_user = to_user * (longest / unit)
        order = np.argsort(-(offsets + radius * lengths), kind="stable")
        self._items = np.append(order, NO_ITEM).astype(np.int32)
        self._places = np.argsort(order).astype(np.int32)

        table = np.zeros((-(-len(items) // TILE) * TILE, loadings.shape[1] + 1), np.float32)
        table[: len(items)] = np.column_stack([loadings / longest, offsets / unit])[order]
        table[len(items) :, -1] = -np.inf
        self._offsets, self._lengths = table[:, -1].copy(), np.linalg.norm(table[:, :-1], axis=1)
        self._tiles = aligned_zeros((len(table) // TILE, table.shape[1], TILE), np.float32)
        self._tiles[:] = table.reshape(-1, TILE, table.shape[1]).transpose(0, 2, 1)
        peaks = np.stack([self._offsets, self._lengths]).reshape(2, -1, TILE).max(2)
        exact = (np.ascontiguousarray(part, float) for part in (items, bonus, self._centre, self._to_user))
        self._catalogue = *exact, self._tiles, peaks, self._items, self._places

    def best(self, users: Array, n: int, rated: scipy.sparse.csr_array | None, rows: Array) -> Array:
        """Each user's `n` best items outside their row of `rated`, unordered, and `NO_ITEM` where these run out."""
        tastes = ((users - self._centre) @ self._to_user).clip(-WILDEST, WILDEST).astype(np.float32)
        radius = np.sqrt(np.einsum("ij,ij->i", tastes, tastes))
        order = np.argsort(radius, kind="stable")
        chosen = np.empty((len(users), n), np.int32)

        def search(block: slice) -> None:
            who = order[block]
            lists = None if rated is None else (rated.indptr, rated.indices, rows[who])
            chosen[who] = self._search(tastes[who], radius[who].max(initial=0), n, lists)

        map_blocks(search, slices(len(users), min(_USERS_PER_BLOCK, -(-_MARKS_PER_BLOCK // len(self._tiles)))))
        return chosen

    def best_for_one(self, user: Array, n: int, rated: Array) -> tuple[Array, Array, Array]:
        """For one user who rated these items: up to `n` others, best first, with their exact products and scores."""
        chosen, values = np.empty(n, np.intp), np.empty((2, n))
        length = list_for_one(user, rated, chosen, values, self._catalogue)
        return chosen[:length], values[0, :length], values[1, :length]

    def _search(self, tastes: Array, radius: float, n: int, rated: tuple[Array, Array, Array] | None) -> Array:
        marks = np.zeros((len(self._tiles), len(tastes)), np.uint64)
        if rated is not None:
            mark_rated(*rated, self._places, marks)
        ceilings = (self._offsets + radius * self._lengths).reshape(-1, TILE).max(1) + ROUNDING * (1 + radius)
        scores, places = np.full((len(tastes), n), -np.inf, np.float32), np.full((len(tastes), n), NO_ITEM, np.int32)
        keep_best(tastes, self._tiles, ceilings, marks, scores, places)
        return self._items[places]


def _balanced(users: Array, items: Array) -> tuple[Array, Array]:
    """T and B with (u T)·B_j = u·items_j for every u, and each direction's spread shared evenly: the tightest bound."""
    basis, core = np.linalg.qr(items)
    tastes = users @ core.T
    energy, axes = np.linalg.eigh(tastes.T @ tastes)
    scales = np.maximum(energy / (energy.max(initial=0) or 1), 1e-12) ** 0.25
    return core.T @ axes / scales, basis @ axes * scales


def device_ranker(users: Array, items: Array, bonus: Array) -> "Ranker | GpuRanker":
    """For blocks of users, on the device in use."""
    if not on_gpu():
        return Ranker(users, items, bonus)
    from rankfold.ratings.gpu_ranking import GpuRanker

    return GpuRanker(items, bonus)
