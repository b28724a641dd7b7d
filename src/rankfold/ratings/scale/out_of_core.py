"""Shards in scratch files, of which only those being worked on are in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import Grouped
from rankfold.data.entries.sharded import Grouping, Shard, ShardedMatrix
from rankfold.data.entries.sharded_backend import ShardWorker
from rankfold.io.options import ReadOptions
from rankfold.kernels.threads import map_blocks, thread_count, using_threads
from rankfold.ratings.log import Log
from rankfold.ratings.scale import budget, files, sharding
from rankfold.ratings.scale.files import Request
from rankfold.ratings.scale.sharding import SHARD_ENTRIES, ShardLayout
from rankfold.ratings.scale.spill import Extent, Spill
from rankfold.schema.logs import Intake, LogPiece, LogSummary

Result = TypeVar("Result")

_WORKING_BYTES = 48  # per rating, while a shard is built
_WORKING_SHARE = 0.4  # of what the program leaves; the factors have the rest
_FEWEST_ENTRIES = 1 << 18


@dataclass(frozen=True)
class Workshop:
    """Where scratch files go, and how much is worked on at once."""

    folder: Path
    memory: float
    shard_entries: int
    at_once: int

    @classmethod
    def within(cls, memory: float, folder: Path) -> "Workshop":
        room = int(_WORKING_SHARE * (memory - budget.PROGRAM_BYTES) / _WORKING_BYTES)
        shard_entries = min(max(room // 2, _FEWEST_ENTRIES), SHARD_ENTRIES)
        return cls(folder, memory, shard_entries, max(room // shard_entries, 1))

    def run(self, work: Callable[[int], Result], numbers: Sequence[int], source: Spill) -> list[Result]:
        """`work` for each number, on as many threads as memory allows, giving back the pages that it has read."""
        at_once = min(self.at_once, thread_count())
        each = max(thread_count() // at_once, 1)

        def one(number: int) -> Result:
            with using_threads(each):
                result = work(number)
            source.release()
            return result

        with using_threads(at_once):
            return map_blocks(one, numbers)


@dataclass(frozen=True)
class DiskStore:
    """A `Store`. Entries that were taken out stay in the file, and are left out as each shard is read."""

    is_remote: ClassVar[bool] = False
    workshop: Workshop
    spill: Spill
    shards: Sequence[Shard]
    hidden: Sequence[Array] | None = None

    def map(self, function: Callable[[Shard, Any], Result], arguments: Mapping[int, Any]) -> Iterator[Result]:
        numbers, step = list(arguments), self.workshop.at_once
        for first in range(0, len(numbers), step):
            yield from self.workshop.run(
                lambda number: function(self._shard(number), arguments[number]),
                numbers[first : first + step],
                self.spill,
            )

    def without(self, places: Sequence[Array]) -> "DiskStore":
        assert self.hidden is None
        return replace(self, hidden=places)

    def workers(self, grouping: Grouping, cuts: Array) -> ShardWorker:
        spill = Spill(self.workshop.folder)

        def write(shard: Shard, _: None) -> list[list[Extent]]:
            return [spill.write(side) for side in grouping(shard)]

        written = list(self.map(write, dict.fromkeys(range(len(self.shards)))))
        return ShardWorker([[Grouped(*spill.read(side)) for side in sides] for sides in written], release=spill.release)

    def _shard(self, number: int) -> Shard:
        return self.shards[number] if self.hidden is None else self.shards[number].without(self.hidden[number])


def read_out_of_core(path: Path, options: ReadOptions, workshop: Workshop, **columns: Any) -> Log:
    return files.read_latest(lambda request: _read(request, workshop), Request(path, options, columns))


def _read(request: Request, workshop: Workshop) -> Log:
    """Three passes, each of which frees the file before it: number the ids, deal the ratings to shards, sort each."""
    path = request.path
    budget.check_disk(workshop.folder, budget.estimate_ratings(path) or 0, request.extra_bytes)
    if request.extra_bytes:  # sorting times or weights takes as much memory again
        workshop = replace(workshop, shard_entries=workshop.shard_entries // 2)
    intake, spool, size = Intake(), Spill(workshop.folder), workshop.shard_entries
    whole = files.parquet_parts(path)  # cut up, or polars would read far ahead on a machine with many cores
    parts: files.Parts = [part for task in files.packed(whole, size) for part in task] if whole else []
    pieces = [spool.write(piece) for piece in request.pieces(intake, parts or [None], size)]
    summary = intake.summary.checked()
    (users, user_table), (items, item_table) = intake.ids()
    del intake
    budget.check_floor(workshop.memory, len(users), len(items))
    layout, dealt, hands = _deal(spool, pieces, (user_table, item_table), (len(users), len(items)), summary, workshop)
    del spool
    matrix = ShardedMatrix(_assemble(dealt, hands, layout, summary.feedback, workshop), *layout)
    del dealt
    widest = budget.widest_factors(workshop.memory, len(users), len(items))
    return replace(Log.summarised(users, items, summary, matrix, None, matrix.weights), widest=widest)


def _deal(
    spool: Spill,
    pieces: list[list[Extent]],
    tables: tuple[Array, Array],
    shape: tuple[int, int],
    summary: LogSummary,
    workshop: Workshop,
) -> tuple[ShardLayout, Spill, list[list[list[Extent]]]]:
    numbers, long, dealt = range(len(pieces)), sharding.longer_side(shape), Spill(workshop.folder)

    def histogram(number: int) -> Array:
        counts = sharding.histogram(LogPiece(*spool.read(pieces[number])), tables, long, shape[long])
        spool.release()
        return counts

    def deal(number: int) -> list[list[Extent]]:
        return list(map(dealt.write, sharding.deal(LogPiece(*spool.read(pieces[number])), tables, layout, summary)))

    n_shards = math.ceil(summary.values.total / workshop.shard_entries)
    cuts = sharding.cuts_between(reduce(np.add, map(histogram, numbers)), n_shards, shape[long])
    layout = ShardLayout(shape, summary.dtype, long, cuts)
    return layout, dealt, workshop.run(deal, numbers, spool)


def _assemble(
    dealt: Spill, hands: list[list[list[Extent]]], layout: ShardLayout, feedback: str, workshop: Workshop
) -> DiskStore:
    spill = Spill(workshop.folder)

    def write(number: int) -> tuple[list[Extent], tuple[int, int], tuple[int, int]]:
        matrix, origin, weights = sharding.assemble(
            [LogPiece(*dealt.read(hand[number])) for hand in hands], layout, number, feedback
        )
        parts = [matrix.data, matrix.indices, matrix.indptr]
        return spill.write(parts if weights is None else [*parts, weights]), matrix.shape, origin

    written = workshop.run(write, range(len(layout.cuts) - 1), dealt)
    shards = [
        Shard(scipy.sparse.csr_array(tuple(spill.read(parts[:3])), shape), origin, *spill.read(parts[3:]))
        for parts, shape, origin in written
    ]
    return DiskStore(workshop, spill, shards)
