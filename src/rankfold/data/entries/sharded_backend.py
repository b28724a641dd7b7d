"""`Backend` for entries that are cut into shards along the longer side, on disk or on other machines.

A shard has every entry of its long rows, so their half-sweep needs only the short side's factor. A short row's entries
are spread over the shards, each of which adds its part of the two sums that the row's step needs. What passes between
the solver and the shards in a sweep is thus three arrays of the short factor's size, whatever the number of entries.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import HalfSweep, LocalRows, Moments, summed
from rankfold.data.entries.grouped import Grouped, Units
from rankfold.kernels.cpu.gather import width_tag
from rankfold.kernels.cpu.lanes import LINE_BYTES, aligned_empty
from rankfold.kernels.cpu.padding import padded
from rankfold.kernels.cpu.row_step import TINY
from rankfold.kernels.cpu.split_step import add_curvatures, add_pulls, find_directions
from rankfold.kernels.threads import map_blocks, slices, using_threads

_ROW_COST = 8  # of visiting a short row in one shard, in entries
_BLOCK_WORK = 250_000
_BLOCK_ROWS = 2048


class NegativeGradient(NamedTuple):
    """With U the long side's stored factor, and r a short row's residuals."""

    sums: Array
    """Uᵀ r for each short row."""
    squares: float


class ShardWorkers(Protocol):
    """All the shards, with the long side's stored factor. Arrays are float32, padded to the kernels' width."""

    def load(self, factor: Array) -> None: ...

    def fetch(self) -> Array: ...

    def step(self, short: Array, plan: HalfSweep) -> tuple[Moments, NegativeGradient]:
        """Step the long rows, so that the estimate is U `short`ᵀ. The gradient that follows saves a round trip."""

    def gradient(self, short: Array) -> NegativeGradient:
        """Of the estimate U `short`ᵀ."""

    def curvatures(self, directions: Array) -> Array:
        """‖U d‖² over each short row's entries."""


class ShardWorker:
    """`ShardWorkers` for consecutive shards in this process, each grouped by its long rows and by the short ones.

    `release` is called after the work on each shard, so that mapped files can give back its pages.
    """

    def __init__(
        self,
        shards: Sequence[Sequence[Grouped]],
        n_threads: int | None = None,
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self._n_threads, self._release = n_threads, release
        self._factor = np.empty((0, 0), np.float32)
        self._buffers = np.empty((2, 0, 0), np.float32)  # kept, since fresh pages cost more than the work on them
        self._shards = []
        for by_long, by_short in shards:
            n_blocks = 1 + (len(by_short.records) + _ROW_COST * len(by_short.starts)) // _BLOCK_WORK
            self._shards.append((LocalRows(by_long), by_short, by_short.blocks(n_blocks, _ROW_COST)))
            release()

    def load(self, factor: Array) -> None:
        self._factor, first = _aligned(factor), 0
        for rows, _, _ in self._shards:
            rows.factor = self._factor[first : (first := first + len(rows.factor))]

    def fetch(self) -> Array:
        return self._factor

    def step(self, short: Array, plan: HalfSweep) -> tuple[Moments, NegativeGradient]:
        if self._buffers.shape[1:] != short.shape:
            self._buffers = aligned_empty((2, *short.shape), np.float32)
        self._buffers[0], self._buffers[1] = short, 0
        (short, sums), moments, squares = self._buffers, [], 0.0
        for rows, by_short, blocks in self._each():
            moments.append(rows.improve(short, plan))
            squares += _add(add_pulls, by_short, blocks, short, rows.factor, sums)
        return summed(moments, len(plan.own)), NegativeGradient(sums, squares)

    def gradient(self, short: Array) -> NegativeGradient:
        sums = np.zeros(short.shape, np.float32)
        squares = 0.0
        for rows, by_short, blocks in self._each():
            squares += _add(add_pulls, by_short, blocks, short, rows.factor, sums)
        return NegativeGradient(sums, squares)

    def curvatures(self, directions: Array) -> Array:
        sums = np.zeros(len(directions), np.float32)
        for rows, by_short, blocks in self._each():
            _add(add_curvatures, by_short, blocks, directions, rows.factor, sums)
        return sums

    def _each(self) -> Iterator[tuple[LocalRows, Grouped, list[slice]]]:
        with using_threads(self._n_threads):
            for shard in self._shards:
                yield shard
                self._release()


def _add(
    kernel: Callable[..., float | None], by_short: Grouped, blocks: list[slice], short: Array, long: Array, sums: Array
) -> float:
    """Run one of the two summing kernels over a shard; return the total of what it returns."""
    tag = width_tag(long)
    return sum(map_blocks(lambda rows: kernel(*by_short.part(rows), short[rows], long, sums[rows], tag) or 0.0, blocks))


def _aligned(factor: Array) -> Array:
    """A factor that came over the network may start anywhere, and gathers are slower across cache lines."""
    return factor if factor.flags.writeable and not factor.ctypes.data % LINE_BYTES else padded(factor, np.float32)


class ShardedBackend:
    """A `Backend`. Changes other than steps are rare, and are made here, on the whole of a factor.

    Random starts and kicks are therefore those of a fit in memory, however the entries were cut.
    """

    def __init__(self, workers: ShardWorkers, long: int, counts: tuple[Array, Array], units: Units) -> None:
        self.counts, self.units, self.shape = counts, units, (len(counts[0]), len(counts[1]))
        self._workers, self._long = workers, long
        self._sides = [LocalRows(Grouped(np.r_[0, np.cumsum(count)], np.empty(0))) for count in counts]
        self._loaded = False
        self._directions = np.empty((2, 0, 0), np.float32)
        self._foreseen: tuple[Array, NegativeGradient] | None = None

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        if not self._loaded:
            self._workers.load(self._sides[self._long].factor)
            self._loaded = True
        if side != self._long:
            return self._improve_short(plan)
        moments, gradient = self._workers.step(self._sides[1 - side].transformed(plan.other), plan)
        self._foreseen = plan.other, gradient
        return moments

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        return self._to_change(side).mix(transform, jitter, seed)

    def assign(self, side: int, factor: Array) -> Moments:
        return self._to_change(side).assign(factor)

    def export(self, side: int, transform: Array) -> Array:
        return self._current(side).export(transform)

    def _current(self, side: int) -> LocalRows:
        if side == self._long and self._loaded:
            self._sides[side].factor = self._workers.fetch()
        return self._sides[side]

    def _to_change(self, side: int) -> LocalRows:
        rows = self._current(side)
        self._foreseen, self._loaded = None, self._loaded and side != self._long
        return rows

    def _gradient(self, plan: HalfSweep) -> NegativeGradient:
        """A change of basis leaves the estimate as it was, and with it the gradient that came with the last step."""
        foreseen, self._foreseen = self._foreseen, None
        link = plan.own @ plan.other.T
        if foreseen and np.allclose(foreseen[0], link, rtol=1e-7, atol=1e-7 * abs(link).max()):
            return foreseen[1]
        return self._workers.gradient(self._sides[1 - self._long].transformed(link))

    def _improve_short(self, plan: HalfSweep) -> Moments:
        """`LocalRows.improve`, in place and a block at a time, around the one exchange that the line search needs."""
        short, counts, gradient = self._sides[1 - self._long], self.counts[1 - self._long], self._gradient(plan)
        own, terms = short.factor, padded(plan.terms, np.float32)
        rebase, other, covariance = (
            padded(part, np.float32, own.shape[1]) for part in (plan.own, plan.other, plan.covariance)
        )
        if self._directions.shape[1:] != own.shape:
            self._directions = np.empty((2, *own.shape), np.float32)
        (directions, stored_directions), lines = self._directions, np.empty((len(own), 3))

        def aim(rows: slice) -> None:
            own[rows] = own[rows] @ rebase
            drift, gradients = own[rows] @ covariance, gradient.sums[rows] @ other
            find_directions(counts[rows], own[rows], drift, gradients, terms, plan.noise, directions[rows], lines[rows])
            np.matmul(directions[rows], other.T, out=stored_directions[rows])

        def move(rows: slice) -> Moments:
            own[rows] += directions[rows] * step[rows, None].astype(np.float32)
            return short.block_moments(rows)

        map_blocks(aim, blocks := slices(len(own), _BLOCK_ROWS))
        curvature, (slope, stiffness, gain) = self._workers.curvatures(stored_directions), lines.T
        step = plan.relaxation * slope / (stiffness + curvature + TINY)
        squares = gradient.squares - step @ (2 * gain - step * curvature)
        return summed(map_blocks(move, blocks), len(plan.own))._replace(squares=float(squares))
