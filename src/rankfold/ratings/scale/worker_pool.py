"""`ShardWorkers` on Dask workers: a `Relay` on each, and what it takes to replace them.

Actors answer in a fraction of a task's time, but Dask cannot recover them. The shards are ordinary task results, which
it can; and the long side's factor is made again from a journal, on disk, of the requests that changed it.
"""

import os
import pickle
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from distributed import Client, Future

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import HalfSweep, Linearisation, Moments
from rankfold.data.entries.sharded import Grouping
from rankfold.data.entries.sharded_backend import Linearised, LongStep, NegativeGradient
from rankfold.errors import InputError
from rankfold.ratings.scale import connection
from rankfold.ratings.scale.relay import Peer, Relay, Remix

Result = TypeVar("Result")

_MOST_ATTEMPTS = 4


class Actor(NamedTuple):
    future: Future
    proxy: Any
    share: range


class _Lost(Exception):
    """An actor did not answer."""


def shares(n_shards: int, workers: dict[str, int]) -> dict[str, range]:
    """Consecutive shards for each worker, in proportion to its threads. Some may get none."""
    ends = np.round(n_shards * np.cumsum([0, *workers.values()]) / sum(workers.values())).astype(int)
    return {address: range(*span) for address, span in zip(workers, pairwise(ends), strict=True) if span[0] < span[1]}


class WorkerPool:
    """In a sweep it talks to the first worker alone."""

    def __init__(self, client: Client, shards: Sequence[Future], grouping: Grouping, cuts: Array) -> None:
        self._client, self._shards, self._grouping, self._cuts = client, shards, grouping, cuts
        self._actors: list[Actor] = []
        self._workers: dict[str, int] = {}
        self._counted_at = 0.0
        self._journal, self._n_changes = tempfile.TemporaryFile(prefix="rankfold-"), 0  # noqa: SIM115
        weakref.finalize(self, self._journal.close)

    def load(self, factor: Array, regressors: Array) -> None:
        self._journal.truncate(0)
        self._n_changes = 0
        self._change("load", factor, regressors)

    def fetch(self, n_rows: int | None = None) -> Array:
        """All of it, or as far as one of the cuts."""
        n_shards = int(np.searchsorted(self._cuts, n_rows or self._cuts[-1]))
        parts = self._surely(lambda: self._call("fetch", lambda _: [n_shards], self._actors))
        return np.concatenate([factor for part in parts for factor in part])

    def step(self, short: Array, plan: HalfSweep) -> LongStep:
        self._follow_the_cluster()
        return self._change("step", short, plan)

    def remix(self, change: Remix) -> Moments:
        return self._change("remix", change)

    def gradient(self, short: Array, likelihood: Linearisation | None) -> NegativeGradient:
        return self._surely(lambda: self._send("gradient", short, likelihood))

    def curvatures(self, directions: Array, at: Linearised | None) -> Array:
        return self._surely(lambda: self._send("curvatures", directions, at))

    def _follow_the_cluster(self) -> None:
        """Share the shards out again if that would now be done differently."""
        if self._actors and time.monotonic() > self._counted_at + connection.POLL_SECONDS:
            workers, self._counted_at = connection.workers_of(self._client), time.monotonic()
            if shares(len(self._shards), workers) != shares(len(self._shards), self._workers):
                self._actors = []

    def _change(self, method: str, *arguments: Any) -> Any:
        answer = self._surely(lambda: self._send(method, *arguments))
        self._journal.seek(0, os.SEEK_END)
        pickle.dump((method, *arguments), self._journal, pickle.HIGHEST_PROTOCOL)
        self._n_changes += 1
        return answer

    def _send(self, method: str, *arguments: Any) -> Any:
        if method != "load":
            return self._call("ask", lambda _: [method, *arguments], self._actors[:1])[0]
        parts = [[whole[first:last] for whole in arguments] for first, last in pairwise(self._cuts)]
        return self._call("load", lambda actor: [{number: parts[number] for number in actor.share}], self._actors)

    def _surely(self, request: Callable[[], Result]) -> Result:
        for _ in range(_MOST_ATTEMPTS):
            try:
                if not self._actors:
                    self._start_actors()
                return request()
            except _Lost as lost:
                self._actors, cause = [], lost
        raise InputError(
            f"Workers were lost {_MOST_ATTEMPTS} times in a row ({cause}). They may be short of memory. If they "
            "cannot be reached from here, go through the scheduler: DASK_DISTRIBUTED__CLIENT__DIRECT_TO_WORKERS=False."
        )

    def _start_actors(self) -> None:
        client = self._client
        connection.finish(client, self._shards)
        self._workers, self._counted_at = connection.workers_of(client), time.monotonic()
        futures, placed = [], shares(len(self._shards), self._workers)
        for address, share in placed.items():
            arguments = list(self._shards[share.start : share.stop]), share, self._grouping
            futures.append(
                client.submit(Relay, *arguments, actor=True, pure=False, workers=[address], allow_other_workers=True)
            )
        try:
            with client.as_current():  # an actor talks through the client that is current when it arrives
                self._actors = list(map(Actor, futures, connection.gathered(client, futures), placed.values()))
        except RuntimeError as error:  # how Dask reports an actor that was made and then lost
            raise _Lost(error) from error
        addresses = self._call("address", lambda _: [], self._actors)
        peers = list(map(Peer, addresses, (future.key for future in futures), placed.values()))
        self._call("meet", lambda _: [peers], self._actors)
        self._journal.seek(0)
        for _ in range(self._n_changes):
            self._send(*pickle.load(self._journal))

    def _call(self, method: str, arguments: Callable[[Actor], Iterable[Any]], actors: Sequence[Actor]) -> list[Any]:
        connection.check_open(self._client)
        try:
            answers = [getattr(actor.proxy, method)(*arguments(actor)) for actor in actors]
        except (RuntimeError, ValueError) as error:  # a lost actor is one or the other, by Dask's version
            raise _Lost(error) from error
        return [self._result(answer) for answer in answers]

    def _result(self, answer: Any) -> Any:
        while True:
            try:
                return answer.result(timeout=connection.POLL_SECONDS)
            except TimeoutError:
                connection.check_open(self._client)
                if any(actor.future.status != "finished" for actor in self._actors):
                    raise _Lost("a worker left") from None
            except OSError as error:
                raise _Lost(error) from error
