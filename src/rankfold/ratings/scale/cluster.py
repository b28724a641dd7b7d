"""Reading and shuffling ratings on Dask workers. The client sees the ids and counts, and no rating.

Every shard is the result of tasks that go back to the files, so Dask rebuilds whatever a lost worker held.
"""

import hashlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import ROWS
from rankfold.data.entries.sharded import Grouping, Shard, ShardedMatrix
from rankfold.errors import InputError
from rankfold.io.options import ReadOptions
from rankfold.io.streams import is_pipe
from rankfold.kernels.cpu.digest import digest_entries
from rankfold.ratings.log import Log
from rankfold.ratings.scale import files, sharding
from rankfold.ratings.scale.budget import readable
from rankfold.ratings.scale.connection import Client, Future, check_installed, check_open, gathered, workers_of
from rankfold.ratings.scale.files import Parts, Request
from rankfold.ratings.scale.sampled import SampledMatrix, sample_size
from rankfold.ratings.scale.sharding import SHARD_ENTRIES, ShardLayout
from rankfold.ratings.scale.worker_pool import WorkerPool, shares
from rankfold.schema.ids import Ids
from rankfold.schema.log_values import ValueCounts
from rankfold.schema.logs import Intake, LogPiece, LogSource, LogSummary

Result = TypeVar("Result")
Sides = tuple[Ids, Ids]

_FEWEST_ENTRIES, _ENTRIES_PER_SHORT_ROW = 1 << 18, 64  # in a shard, which costs a sweep a sum for each short row
_SHARD_MULTIPLE, _ENOUGH_SHARDS = 8, 256
_MERGED_AT_ONCE = 8
_GATHERED_AT_ONCE = 64
_WORKER_BYTES = 40  # per rating: its shard, that shard's copy for the trial fit, and both groupings


class Reading(NamedTuple):
    """Part of the log, coded by the ids that occur in it."""

    piece: LogPiece | None
    ids: Sides
    summary: LogSummary
    digest: str
    """Of the ids and the rows, in any order."""


@dataclass(frozen=True)
class ClusterStore:
    """A `Store`."""

    is_remote: ClassVar[bool] = True
    client: Client
    shards: Sequence[Future]
    users: Sequence[Future] = ()
    """Each shard's, if the log was read as `sampled`."""

    def map(self, function: Callable[[Shard, Any], Result], arguments: Mapping[int, Any]) -> Iterator[Result]:
        futures = self._submit(function, arguments)
        while futures:
            yield from gathered(self.client, futures[:_GATHERED_AT_ONCE])
            del futures[:_GATHERED_AT_ONCE]

    def without(self, places: Sequence[Array]) -> "ClusterStore":
        return replace(
            self, shards=[*self._submit(Shard.without, dict(enumerate(places))), *self.shards[len(places) :]]
        )

    def workers(self, grouping: Grouping, cuts: Array) -> WorkerPool:
        return WorkerPool(self.client, self.shards, grouping, cuts)

    def _submit(self, function: Callable[..., Any], arguments: Mapping[int, Any]) -> list[Future]:
        check_open(self.client)
        return [self.client.submit(function, self.shards[at], value, pure=False) for at, value in arguments.items()]


def read_files(client: Client, path: Path, options: ReadOptions, *, sampled: bool = False, **columns: Any) -> Log:
    """Parquet is shared out among the workers. One of them reads any other file.

    If `sampled`, the log of many users has only a sample of them.
    """
    if is_pipe(path):
        raise InputError("Workers read the ratings themselves, and cannot read standard input or a pipe. Name a file.")
    check_installed(client)
    try:
        return files.read_latest(partial(_read, client, sampled), Request(path.absolute(), options, columns))
    except OSError as error:
        if not error.filename:
            raise
        raise InputError(
            f"A worker cannot read {error.filename}: {error.strerror}. Every worker must see the ratings at this path."
        ) from None


def _read(client: Client, sampled: bool, request: Request) -> Log:
    (parts,) = gathered(client, [client.submit(files.parquet_parts, request.path, pure=False)])
    tasks: Sequence[Parts] = [[None]]
    if parts and (n_rows := sum(part.length for part in parts)):
        _check_room(client, n_rows, _WORKER_BYTES + request.extra_bytes)
        tasks = files.packed(parts, math.ceil(n_rows / _share_count(n_rows, sum(workers_of(client).values()))))
    first_time = client.submit(request.first_time, pure=False) if len(tasks) > 1 else None
    readings = [client.submit(_read_parts, request, task, first_time, pure=False) for task in tasks]
    return _shuffled(client, readings, sampled)


def read_partitions(
    client: Client, source: Callable[..., LogSource], earlier: ValueCounts | None, *frames: Any, sampled: bool = False
) -> Log:
    """From Dask collections, of each partition of which `source` makes a log. Any but the first may be None."""
    from dask import delayed

    if len({getattr(frame, "npartitions", None) for frame in frames if frame is not None}) > 1:
        raise InputError("X, y and any weights must be partitioned alike. Take them from one Dask DataFrame.")
    check_installed(client)
    # Simplifying reads only the columns that are wanted. A full optimisation would fuse X's partitions unlike y's.
    absent = [None] * frames[0].npartitions
    cut = (absent if frame is None else frame.simplify().to_delayed(optimize_graph=False) for frame in frames)
    partitions = enumerate(zip(*cut, strict=True))
    readings = [delayed(_read_partition, pure=False)(number, source, *parts) for number, parts in partitions]
    return _shuffled(client, client.compute(readings), sampled, earlier)


def _shuffled(client: Client, readings: list[Future], sampled: bool, earlier: ValueCounts | None = None) -> Log:
    """Empties `readings`, so that workers can drop each once it is dealt."""
    found = gathered(client, client.map(operator.attrgetter("summary", "digest"), readings, pure=False))
    overall = reduce(LogSummary.followed_by, (summary for summary, _ in found)).checked(earlier)
    n_read = overall.values.total
    readings[:] = [
        client.submit(_unchanged, reading, digest, pure=False)
        for reading, (summary, digest) in zip(readings, found, strict=True)
        if summary.values.total
    ]
    merged = _tree(client, _merged, client.map(operator.attrgetter("ids"), readings, pure=False))
    ids = client.submit(_ordered, merged, sampled, pure=False)
    (shape,) = gathered(client, [client.submit(_shape, ids, pure=False)])
    shown = sample_size(shape, n_read) if sampled else shape[0], shape[1]
    labels = [client.submit(_labels, ids, side, 0, length, pure=False) for side, length in enumerate(shown)]
    users, items = map(Ids, gathered(client, labels))
    tables = client.map(_tables, readings, all_ids=ids, pure=False)

    long, workers = ROWS if sampled else sharding.longer_side(shape), workers_of(client)
    histograms = client.map(_histogram, readings, tables, long=long, length=shape[long], pure=False)
    (counts,) = gathered(client, [_tree(client, _added, histograms)])
    cuts = sharding.cuts_between(counts, _shard_count(n_read, shape[1 - long]), shape[long])
    layout = ShardLayout(shape, overall.dtype, long, cuts := np.union1d(cuts, shown[long]))

    dealt, shards = client.map(_deal, readings, tables, layout=layout, summary=overall, pure=False), []
    for address, share in shares(len(cuts) - 1, workers).items():
        hands = client.map(_hands, dealt, share=share, pure=False)  # one transfer for all of a worker's shards
        placement = {"workers": [address], "allow_other_workers": True, "pure": False}
        shards += [client.submit(_assemble, hands, layout, number, overall.feedback, **placement) for number in share]
    del readings[:], merged, tables, dealt, hands
    owners = [client.submit(_labels, ids, ROWS, *ends, pure=False) for ends in pairwise(cuts) if sampled]
    kind = ShardedMatrix if shown == shape else SampledMatrix
    matrix = kind(ClusterStore(client, shards, owners), *layout._replace(shape=shown))
    return Log.summarised(users, items, overall, matrix, None, matrix.weights)


def _share_count(n_ratings: int, multiple: int) -> int:
    """The least multiple that cuts the ratings into shares of a shard's size or less."""
    return multiple * math.ceil(n_ratings / (multiple * SHARD_ENTRIES))


def _shard_count(n_ratings: int, n_short: int) -> int:
    """It does not depend on the workers, so that neither does the fit."""
    worthwhile = min(n_ratings / max(_FEWEST_ENTRIES, _ENTRIES_PER_SHORT_ROW * n_short), _ENOUGH_SHARDS)
    return _SHARD_MULTIPLE * math.ceil(max(worthwhile, n_ratings / SHARD_ENTRIES) / _SHARD_MULTIPLE)


def _check_room(client: Client, n_ratings: int, bytes_each: int) -> None:
    limits = [worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()]
    if limits and all(limits) and bytes_each * n_ratings > sum(limits):
        raise InputError(
            f"{n_ratings:,} ratings need {readable(bytes_each * n_ratings)} on the workers, which have "
            f"{readable(sum(limits))} in all. Add workers, or fit out of core on one machine with --memory."
        )


def _tree(client: Client, merge: Callable[..., Any], level: list[Future]) -> Future:
    while len(level) > 1:
        groups = [level[first : first + _MERGED_AT_ONCE] for first in range(0, len(level), _MERGED_AT_ONCE)]
        level = [client.submit(merge, *group, pure=False) for group in groups]
    return level[0]


# What follows runs on the workers.


def _read_parts(request: Request, parts: Parts, first_time: str | None) -> Reading:
    return _reading(intake := Intake(first_time), list(request.pieces(intake, parts, math.inf)))


def _read_partition(number: int, source: Callable[..., LogSource], *partitions: Any) -> Reading:
    try:
        return _reading(intake := Intake(), list(intake.pieces(source(*partitions))))
    except InputError as error:
        raise InputError(f"Partition {number}: {error}") from None


def _reading(intake: Intake, pieces: list[LogPiece]) -> Reading:
    """The ids are put in order, so that a second reading has the same codes."""
    (users, user_table), (items, item_table) = intake.ids()
    digest, piece = hashlib.sha256(users.to_array().tobytes() + items.to_array().tobytes()), None
    if pieces:
        piece = pieces[0]._replace(rows=user_table[pieces[0].rows], cols=item_table[pieces[0].cols])
        for column in (
            piece.values,
            *[piece.weights][: len(piece.weights)],
            *(piece.times[way].copy() for way in piece.times.dtype.names or ()),
        ):
            digest.update(str(digest_entries(piece.rows, piece.cols, column, 0, 0)).encode())
    return Reading(piece, (Ids(users.labels), Ids(items.labels)), intake.summary, digest.hexdigest())


def _unchanged(reading: Reading, digest: str) -> Reading:
    """All else is made from this, since Dask reads the input again to replace what a lost worker held."""
    if reading.digest != digest:
        raise InputError("The ratings changed while they were being fitted. Fit a copy that nothing writes to.")
    return reading


def _merged(*parts: Sides) -> Sides:
    users, items = (Ids(ids.labels) for ids in parts[0])
    for more_users, more_items in parts[1:]:
        users, items = users.joined(more_users)[0], items.joined(more_items)[0]
    return Ids(users.labels), Ids(items.labels)  # without the look-up tables, which would travel too


def _ordered(ids: Sides, sampled: bool) -> Sides:
    users, items = (side.ordered()[0] for side in ids)
    return Ids(np.random.default_rng(0).permutation(users.labels)) if sampled else users, items


def _shape(ids: Sides) -> tuple[int, int]:
    return len(ids[0]), len(ids[1])


def _labels(ids: Sides, side: int, first: int, last: int) -> Array:
    return ids[side].labels[first:last].copy()


def _tables(reading: Reading, all_ids: Sides) -> list[Array]:
    return [whole.codes_of(own) for whole, own in zip(all_ids, reading.ids, strict=True)]


def _histogram(reading: Reading, tables: Sequence[Array], long: int, length: int) -> Array:
    assert reading.piece
    return sharding.histogram(reading.piece, tables, long, length)


def _added(*parts: Array) -> Array:
    return reduce(operator.add, parts)


def _deal(reading: Reading, tables: Sequence[Array], layout: ShardLayout, summary: LogSummary) -> list[LogPiece]:
    assert reading.piece
    return sharding.deal(reading.piece, tables, layout, summary)


def _hands(dealt: Sequence[LogPiece], share: range) -> dict[int, LogPiece]:
    return {number: dealt[number] for number in share}


def _assemble(hands: Sequence[Mapping[int, LogPiece]], layout: ShardLayout, number: int, feedback: str) -> Shard:
    return sharding.assemble([hand[number] for hand in hands], layout, number, feedback)
