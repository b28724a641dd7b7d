"""The actor that holds a worker's shards. It passes requests on to other workers, and adds up their answers.

A request spreads down a binary tree of workers. The answers are added up a binary tree of *shards*, each node by the
worker that has its first shard. That tree is the same for any number of workers, and so is every bit of the sum.
"""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker
from distributed.protocol import to_serialize

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import Moments
from rankfold.data.entries.sharded import Grouping, Shard
from rankfold.data.entries.sharded_backend import LongStep, ShardWorker, aligned
from rankfold.kernels.threads import using_threads


class Peer(NamedTuple):
    address: str
    key: Any
    share: range
    """Its shards."""


class Remix(NamedTuple):
    """As `Backend.mix`, for a factor that has its rows' `activity` in front."""

    transform: Array
    jitter: Array
    seed: int


def activity(counts: Array) -> Array:
    return np.column_stack([counts > 0, np.log1p(counts)]).astype(np.float32)


class HeldShard(ShardWorker):
    def __init__(self, shard: Shard, grouping: Grouping, n_threads: int, spare: list[Array]) -> None:
        """`spare` has sums that are done with. They are used again, since fresh pages cost more than the work."""
        super().__init__([grouping(shard)], n_threads)
        self.rows, self._first, self._spare = self._shards[0][0], sum(shard.origin), spare

    def remix(self, change: Remix) -> Moments:
        with using_threads(self._n_threads):
            self.rows.factor = np.hstack([activity(self.rows.grouped.counts), self.rows.factor])
            return self.rows.mix(change.transform, change.jitter, change.seed + (self._first << 32))

    def _zeros(self, shape: tuple[int, ...]) -> Array:
        if not self._spare or (sums := self._spare.pop()).shape != shape:
            return super()._zeros(shape)
        sums.fill(0)
        return sums


class Relay:
    """Its coroutines run on the worker's event loop, so that it can answer one peer while it waits for another."""

    def __init__(self, shards: Sequence[Shard], share: range, grouping: Grouping) -> None:
        worker, self._spare = get_worker(), list[Array]()
        with using_threads(n_threads := worker.state.nthreads):
            held = [HeldShard(shard, grouping, n_threads, self._spare) for shard in shards]
        self._held = dict(zip(share, held, strict=True))
        self._share, self._address, self._rpc = share, worker.address, worker.rpc
        self._peers: Sequence[Peer] = []
        self._sums: dict[range, Any] = {}

    def address(self) -> str:
        return self._address

    def meet(self, peers: Sequence[Peer]) -> None:
        self._peers = peers

    def load(self, parts: dict[int, tuple[Array, Array]]) -> None:
        for number, part in parts.items():
            self._held[number].load(*part)

    def fetch(self, n_shards: int) -> list[Array]:
        """Its part of the long factor, in the first so many shards."""
        return [held.rows.factor for number, held in self._held.items() if number < n_shards]

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Of the first worker: the sum of a method of `HeldShard` over all the shards."""
        await self.spread(0, method, *arguments)
        return await self.collect(range(self._peers[-1].share.stop))

    async def spread(self, place: int, method: str, *arguments: Any) -> None:
        children = [child for child in (2 * place + 1, 2 * place + 2) if child < len(self._peers)]
        await asyncio.gather(
            *(self._call(self._peers[child], "spread", child, method, *arguments) for child in children),
            asyncio.to_thread(self._work, method, arguments),
        )

    async def collect(self, node: range) -> Any:
        if node in self._sums:
            return self._sums.pop(node)
        if node.start not in self._share:
            return await self._call(next(peer for peer in self._peers if node.start in peer.share), "collect", node)
        return _added(*await asyncio.gather(*map(self.collect, _halves(node))))

    def _work(self, method: str, arguments: Sequence[Any]) -> None:
        """Sum each of the largest nodes that lie within this worker's share."""
        arguments = [aligned(given) if isinstance(given, np.ndarray) else given for given in arguments]
        nodes = [range(self._peers[-1].share.stop)]
        for node in nodes:
            if node.start in self._share and node[-1] in self._share:
                self._sums[node] = self._sum(node, method, arguments)
            elif node.start < self._share.stop and self._share.start < node.stop:
                nodes += _halves(node)

    def _sum(self, node: range, method: str, arguments: Sequence[Any]) -> Any:
        if len(node) == 1:
            return getattr(self._held[node.start], method)(*arguments)
        first, second = (self._sum(half, method, arguments) for half in _halves(node))
        if isinstance(second, LongStep):
            self._spare.append(second.gradient.sums)
        return _added(first, second)

    async def _call(self, peer: Peer, method: str, *arguments: Any) -> Any:
        """What an `Actor` sends. To use one here, every worker would need a client of its own."""
        send = self._rpc(peer.address).actor_execute
        answer = await send(actor=peer.key, function=method, args=list(map(to_serialize, arguments)))
        if answer["status"] != "OK":
            raise answer["exception"]
        return answer["result"]


def _halves(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


def _added(first: Any, second: Any) -> Any:
    """Named tuples field by field, arrays in place, and lists end to end."""
    if isinstance(first, tuple):
        return type(first)(*map(_added, first, second))
    if first is not None:
        first += second
    return first
