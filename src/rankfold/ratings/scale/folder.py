"""A fit whose users stay on the cluster: the workers write their vectors and lists into a folder (docs/scale.md)."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.data.entries.sharded import Shard, ShardedMatrix
from rankfold.errors import InputError
from rankfold.kernels.cpu.queries import queried_dots
from rankfold.kernels.threads import slices, using_threads
from rankfold.ratings.lists import Askers, Lister
from rankfold.ratings.log import Log
from rankfold.ratings.model import RatingsModel
from rankfold.ratings.scale.cluster import ClusterStore
from rankfold.ratings.scale.connection import gathered, worker_threads
from rankfold.ratings.serving import embeddings
from rankfold.schema.ids import Ids

_USERS_IN_MODEL = 5000  # enough to stand for the typical user
_USERS_PER_GROUP = 1 << 14
_KINDS = "users", "lists"


def check_folder(folder: PathLike) -> None:
    if (path := Path(folder)).exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"Cannot write the folder {path}: what is there would be lost. Remove it, or name another.")
    if path.resolve().is_mount():  # nothing can be renamed over one
        raise InputError(f"Cannot write the folder {path}: it is a mount point. Name a new folder inside it.")
    if not path.resolve().parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Create it, or name another.")


@contextmanager
def new_folder(path: PathLike, log: Log) -> Iterator[Path]:
    """Yield a scratch folder that the log's workers can write, and that takes this name if the block ends well."""
    if log.weights is not None:
        raise InputError("Workers solve for users as for new ones, whose ratings have no weights. Leave those out.")
    target = Path(path).resolve()
    (scratch := target.with_name(f".{secrets.token_hex(4)}.{target.name}")).mkdir()
    try:
        if target.exists():  # a private folder stays private
            shutil.copymode(target, scratch)
        for address, can_write in _store(log).client.run(os.access, scratch, os.W_OK, on_error="ignore").items():
            if not can_write:
                raise InputError(f"The worker {address} cannot write {path}. Name a folder that all of them share.")
        yield scratch
        scratch.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_folder(folder: Path, model: RatingsModel, n: int) -> None:
    """For the model of a log that was read as `sampled`."""
    client = (store := _store(model.log())).client
    model = model.rearranged(Ids(model.users.labels[:_USERS_IN_MODEL]), model.items)
    model.save(saved := folder / "model.npz")
    _as_private_as(saved, folder)
    pq.write_table(_vectors("item", *embeddings(Lister(model))[2:]), folder / "items.parquet")
    for name in _KINDS:
        (folder / name).mkdir()
    loaded = client.submit(RatingsModel.load, saved, pure=False)
    names = [f"part-{number:05}.parquet" for number in range(len(store.shards))]
    parts = client.map(_write_part, store.shards, store.users, names, model=loaded, n=n, folder=folder, pure=False)
    gathered(client, parts)


def _store(log: Log) -> ClusterStore:
    assert isinstance(log.ratings, ShardedMatrix)
    assert isinstance(log.ratings.store, ClusterStore)
    return log.ratings.store


def _as_private_as(file: Path, folder: Path) -> None:
    """The workers know nothing of who may read the input, so the folder guards what they write."""
    mode = file.stat().st_mode
    denied = (0 if mode & stat.S_IRGRP else stat.S_IRWXG) | (0 if mode & stat.S_IROTH else stat.S_IRWXO)
    if folder.stat().st_mode & denied:
        folder.chmod(folder.stat().st_mode & ~denied)


def _vectors(side: str, ids: Array, vectors: Array) -> pa.Table:
    """As `rankfold export` writes them."""
    return pa.table({side: ids} | {f"v{at}": column for at, column in enumerate(vectors.T.astype(np.float32), 1)})


# What follows runs on the workers.


def _write_part(shard: Shard, users: Array, name: str, model: RatingsModel, n: int, folder: Path) -> None:
    lister, writers = Lister(model), list[pq.ParquetWriter]()
    with using_threads(worker_threads()), ExitStack() as files:
        for block in slices(len(users), _USERS_PER_GROUP):
            tables = _vectors_and_lists(lister, users[block], shard.matrix[block], min(n, len(model.items)))
            writers = writers or [
                files.enter_context(pq.ParquetWriter(folder / kind / name, table.schema))
                for kind, table in zip(_KINDS, tables, strict=True)
            ]
            for writer, table in zip(writers, tables, strict=True):
                writer.write_table(table)


def _vectors_and_lists(lister: Lister, users: Array, own: Any, n: int) -> tuple[pa.Table, pa.Table]:
    """Each user is solved for as a new one is, given the items."""
    model, meeting = lister.model, lister.interactions
    given = list(zip(*(np.split(part, own.indptr[1:-1]) for part in (own.indices, own.data)), strict=True))
    habits = factors = np.array([model.fold_in(*pairs) for pairs in given])
    if meeting and model.has_values:
        habits = np.array([meeting.fold_in(*pairs) for pairs in given])
    chosen, scores = lister.best(Askers(factors, habits, np.arange(len(users), dtype=np.int32), own, own), n)
    who, place = np.nonzero(chosen >= 0)
    cols = chosen[who, place]
    lists = {
        "user": pa.array(users).take(who),
        "rank": place + 1,
        "item": pa.array(model.items.labels).take(cols),
        "prediction": queried_dots(factors, model.fit.right, who, cols).clip(*model.bounds),
        "score": scores[who, place],
    }
    return _vectors("user", users, habits), pa.table(lists)
