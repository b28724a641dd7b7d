"""The contract of the half-sweep in memory, on disk and on a cluster. tests/gpu/test_passes.py has the GPU's."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from support.half_sweep import BackendContract

from rankfold.data.entries.grouped import COLS
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.sharded import Shard, ShardedMatrix
from rankfold.data.entries.triplets import as_triplets
from rankfold.ratings.scale.out_of_core import DiskStore, Workshop
from rankfold.ratings.scale.spill import Spill


def sharded(store_of, table, weights):
    """Cut along the columns, with a shard that has no entries."""
    cuts, shards = np.array([0, 5, 6, 21, table.shape[1]]), []
    for first, last in pairwise(cuts):
        rows, cols, values, shape = as_triplets(np.nan_to_num(part := table[:, first:last]))
        seen = ~np.isnan(part)
        matrix = scipy.sparse.csr_array((values[seen.ravel()], (rows[seen.ravel()], cols[seen.ravel()])), shape)
        shards.append(Shard(matrix, (0, int(first)), None if weights is None else weights[:, first:last][seen]))
    return ShardedMatrix(store_of(shards), table.shape, table.dtype, COLS, cuts)


class TestInMemory(BackendContract):
    @pytest.fixture
    def entries_of(self):
        return lambda table, weights: as_entries(table, None if weights is None else weights[~np.isnan(table)])


class TestOnDisk(BackendContract):
    @pytest.fixture
    def entries_of(self, tmp_path):
        workshop = Workshop(tmp_path, memory=1 << 30, shard_entries=1000, at_once=2)
        return lambda *given: sharded(lambda shards: DiskStore(workshop, Spill(tmp_path), shards), *given)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=2, threads_per_worker=1, processes=False, dashboard_address=None) as started:
        yield started


class TestOnACluster(BackendContract):
    @pytest.fixture
    def entries_of(self, client):
        from rankfold.ratings.scale.cluster import ClusterStore

        def store_of(shards):
            return ClusterStore(client, [client.submit(Shard, *shard, pure=False) for shard in shards])

        return lambda *given: sharded(store_of, *given)
