"""A log on a cluster, of whose users the client sees only a random sample.

Every user takes part in the sweeps, so the items, the priors and the noise are learned from all of them. What a fit
does with single users, such as holding out pairs and judging lists, it does with the sample. Users are numbered in a
random order, which makes the sample the first few shards.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import HalfSweep, LocalRows, Moments
from rankfold.data.entries.grouped import ROWS
from rankfold.data.entries.sharded import ShardedMatrix
from rankfold.data.entries.sharded_backend import ShardedBackend
from rankfold.ratings.scale.relay import Remix, activity
from rankfold.ratings.scale.worker_pool import WorkerPool

_SAMPLED, _SAMPLED_PER_ITEM = 1 << 21, 100  # pairs: enough for the items' neighbours
_MOST_REGRESSED = 10_000
_NEGLIGIBLE = 1e-4  # of the largest singular value; beyond it, float32 would not reproduce a regression


def sample_size(shape: tuple[int, int], n_pairs: int) -> int:
    """In users. It is no shorter than the items, since a solver starts and reseeds the shorter side row by row."""
    n_users, n_items = shape
    return min(n_users, max(-(-n_users * max(_SAMPLED, _SAMPLED_PER_ITEM * n_items) // n_pairs), 2 * n_items))


class SampledBackend(ShardedBackend):
    """The users' factor is never loaded: it is made and changed on the workers. Users have no regressors."""

    _workers: WorkerPool
    _loaded = True

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        return super().improve(side, plan._replace(slopes=None) if side == ROWS else plan)

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        if side != ROWS:
            return super().mix(side, transform, jitter, seed)
        return self._remix(Remix(np.pad(transform, ((2, 0), (0, 0))), jitter, seed))

    def assign(self, side: int, factor: Array) -> Moments:
        """Every user gets the combination of their activity and their present row that best gives the sample's."""
        if side != ROWS:
            return super().assign(side, factor)
        first = slice(_MOST_REGRESSED)
        known = np.hstack([activity(self.counts[ROWS][first]), self._current(ROWS).factor[first]], dtype=float)
        transform = np.linalg.lstsq(known, factor[first], _NEGLIGIBLE)[0]
        transform[:, 0] = np.arange(len(transform)) == 0
        return self._remix(Remix(transform, np.zeros(factor.shape[1]), 0))

    def set_regressors(self, side: int, regressors: Array) -> None:
        if side != ROWS:
            super().set_regressors(side, regressors)

    def _remix(self, change: Remix) -> Moments:
        self._foreseen = None
        return self._workers.remix(change)

    def _current(self, side: int) -> LocalRows:
        if side == ROWS:
            self._sides[ROWS].factor = self._workers.fetch(self.shape[ROWS])
        return self._sides[side]


class SampledMatrix(ShardedMatrix):
    backend_type = SampledBackend
