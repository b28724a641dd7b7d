"""`ShardWorkers` on Dask workers: an actor on each, and what it takes to replace them.

Actors answer in a fraction of a task's time, but Dask cannot recover them. The shards are ordinary task results, which
it can; and the long side's factor is the last copy that this process saw, put through the steps that were sent since.
"""

import time
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from distributed import Client, Future, get_worker

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import HalfSweep, Linearisation
from rankfold.data.entries.sharded import Grouping, Shard
from rankfold.data.entries.sharded_backend import (
    Linearised,
    LongStep,
    NegativeGradient,
    ShardWorker,
    joined_gradients,
    joined_steps,
)
from rankfold.errors import InputError
from rankfold.kernels.threads import using_threads
from rankfold.ratings.scale import connection

Result = TypeVar("Result")

_MOST_ATTEMPTS = 4
_FEWEST_KEPT_STEPS = 16


class Actor(NamedTuple):
    future: Future
    proxy: Any
    rows: slice
    """Of the long side."""


class _Lost(Exception):
    """An actor did not answer."""


def shares(n_shards: int, workers: dict[str, int]) -> dict[str, range]:
    """Consecutive shards for each worker, in proportion to its threads. Some may get none."""
    ends = np.round(n_shards * np.cumsum([0, *workers.values()]) / sum(workers.values())).astype(int)
    return {address: range(*span) for address, span in zip(workers, pairwise(ends), strict=True) if span[0] < span[1]}


def _shard_worker(shards: Sequence[Shard], grouping: Grouping) -> ShardWorker:
    with using_threads(n_threads := get_worker().state.nthreads):
        return ShardWorker(list(map(grouping, shards)), n_threads)


class WorkerPool:
    def __init__(self, client: Client, shards: Sequence[Future], grouping: Grouping, cuts: Array) -> None:
        self._client, self._shards, self._grouping, self._cuts = client, shards, grouping, cuts
        self._actors: list[Actor] = []
        self._workers: dict[str, int] = {}
        self._counted_at = 0.0
        self._factor = self._regressors = np.empty((0, 0), np.float32)
        self._steps: list[tuple[Array, HalfSweep]] = []

    def load(self, factor: Array, regressors: Array) -> None:
        self._factor, self._regressors, self._steps = factor, regressors, []
        if self._actors:
            self._surely(self._send_factor)

    def fetch(self) -> Array:
        if self._steps:
            self._factor, self._steps = np.concatenate(self._ask("fetch")), []
        return self._factor

    def step(self, short: Array, plan: HalfSweep) -> LongStep:
        # Fetching once the steps outweigh the factor bounds this process's memory, and adds little to the traffic.
        if len(self._steps) >= max(_FEWEST_KEPT_STEPS, len(self._factor) / len(short)):
            self.fetch()
        self._follow_the_cluster()
        parts = self._ask("step", short, plan)
        self._steps.append((short, plan))
        return joined_steps(parts)

    def gradient(self, short: Array, likelihood: Linearisation | None) -> NegativeGradient:
        return joined_gradients(self._ask("gradient", short, likelihood))

    def curvatures(self, directions: Array, at: Linearised | None) -> Array:
        return reduce(np.add, self._ask("curvatures", directions, at))

    def _follow_the_cluster(self) -> None:
        """Share the shards out again if that would now be done differently."""
        if self._actors and time.monotonic() > self._counted_at + connection.POLL_SECONDS:
            workers, self._counted_at = connection.workers_of(self._client), time.monotonic()
            if shares(len(self._shards), workers) != shares(len(self._shards), self._workers):
                self.fetch()
                self._actors = []

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        return self._surely(lambda: self._call(method, lambda _: arguments))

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
        futures, spans = [], []
        for address, share in shares(len(self._shards), self._workers).items():
            arguments = list(self._shards[share.start : share.stop]), self._grouping
            futures.append(
                client.submit(
                    _shard_worker, *arguments, actor=True, pure=False, workers=[address], allow_other_workers=True
                )
            )
            spans.append(slice(self._cuts[share.start], self._cuts[share.stop]))
        try:
            with client.as_current():  # an actor talks through the client that is current when it arrives
                self._actors = list(map(Actor, futures, connection.gathered(client, futures), spans))
        except RuntimeError as error:  # how Dask reports an actor that was made and then lost
            raise _Lost(error) from error
        self._send_factor()
        for step in self._steps:
            self._call("step", lambda _, step=step: step)  # type: ignore[misc]

    def _send_factor(self) -> None:
        self._call("load", lambda actor: (self._factor[actor.rows], self._regressors[actor.rows]))

    def _call(self, method: str, arguments: Callable[[Actor], tuple[Any, ...]]) -> list[Any]:
        connection.check_open(self._client)
        try:
            answers = [getattr(actor.proxy, method)(*arguments(actor)) for actor in self._actors]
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
