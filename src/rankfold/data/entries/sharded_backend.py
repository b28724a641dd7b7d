"""`Backend` for entries that are cut into shards along the longer side, on disk or on other machines.

A shard has every entry of its long rows, so their half-sweep needs only the short side's factor. A short row's entries
are spread over the shards, each of which adds its part of the two sums that the row's step needs. What passes between
the solver and the shards in a sweep is thus three arrays of the short factor's size, whatever the number of entries.
A likelihood adds one more, and the rows' totals.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import (
    HalfSweep,
    Linearisation,
    LocalRows,
    Moments,
    linearised,
    padded_slopes,
    summed,
)
from rankfold.data.entries.grouped import Grouped, Units
from rankfold.kernels.cpu.gather import width_tag
from rankfold.kernels.cpu.lanes import LINE_BYTES, aligned_zeros
from rankfold.kernels.cpu.padding import padded
from rankfold.kernels.cpu.row_step import TINY
from rankfold.kernels.cpu.split_step import add_curvatures, add_gradients, find_directions
from rankfold.kernels.threads import map_blocks, slices, using_threads

Result = TypeVar("Result")

_ROW_COST = 8  # of visiting a short row in one shard, in entries
_BLOCK_WORK = 250_000
_BLOCK_ROWS = 2048


class NegativeGradient(NamedTuple):
    """With U the long side's stored factor, and r and W a short row's residuals and weights."""

    sums: Array
    """Uᵀ W r for each short row."""
    squares: float
    totals: Array
    """Of the short rows, under a likelihood; otherwise empty."""


class LongStep(NamedTuple):
    moments: Moments
    totals: list[Array]
    """Of each shard's long rows, under a likelihood; otherwise none."""
    gradient: NegativeGradient
    """Of the estimate after the step, which saves the short side a round trip."""


class Linearised(NamedTuple):
    """A likelihood, at the estimate U `short`ᵀ."""

    short: Array
    likelihood: Linearisation


class ShardWorkers(Protocol):
    """All the shards, with the long side's stored factor. Arrays are float32, padded to the kernels' width."""

    def load(self, factor: Array, regressors: Array) -> None: ...

    def fetch(self) -> Array: ...

    def step(self, short: Array, plan: HalfSweep) -> LongStep:
        """Step the long rows, so that the estimate is U `short`ᵀ."""

    def gradient(self, short: Array, likelihood: Linearisation | None) -> NegativeGradient:
        """Of the estimate U `short`ᵀ."""

    def curvatures(self, directions: Array, at: Linearised | None) -> Array:
        """(U d)ᵀ W (U d) over each short row's entries."""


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
        self._shards = []
        for by_long, by_short in shards:
            n_blocks = 1 + (len(by_short.records) + _ROW_COST * len(by_short.starts)) // _BLOCK_WORK
            self._shards.append((LocalRows(by_long), by_short, by_short.blocks(n_blocks, _ROW_COST)))
            release()

    def load(self, factor: Array, regressors: Array) -> None:
        self._factor, first = aligned(factor), 0
        for rows, _, _ in self._shards:
            span = slice(first, first := first + len(rows.factor))
            rows.factor, rows.regressors = self._factor[span], regressors[span]

    def fetch(self) -> Array:
        return self._factor

    def step(self, short: Array, plan: HalfSweep) -> LongStep:
        moments: list[Moments] = []
        gradient = self._gradient(short, plan.likelihood, lambda rows: moments.append(rows.improve(short, plan)))
        totals = [rows.totals for rows, _, _ in self._shards if plan.likelihood]
        return LongStep(summed(moments, len(plan.own)), totals, gradient)

    def gradient(self, short: Array, likelihood: Linearisation | None) -> NegativeGradient:
        return self._gradient(short, likelihood, lambda _: None)

    def curvatures(self, directions: Array, at: Linearised | None) -> Array:
        sums = np.zeros(len(directions), np.float32)

        def add(entries: Grouped, rows: slice, long: Array) -> None:
            add_curvatures(*entries, directions[rows], long, sums[rows], width_tag(long))

        self._visit(add, at, lambda _: None)
        return sums

    def _gradient(
        self, short: Array, likelihood: Linearisation | None, before: Callable[[LocalRows], None]
    ) -> NegativeGradient:
        sums, totals = self._zeros(short.shape), np.zeros(len(short) if likelihood else 0, np.float32)

        def add(entries: Grouped, rows: slice, long: Array) -> float:
            if likelihood:
                totals[rows] += entries.totals
            return add_gradients(*entries, short[rows], long, sums[rows], width_tag(long))

        squares = self._visit(add, Linearised(short, likelihood) if likelihood else None, before)
        return NegativeGradient(sums, sum(squares), totals)

    def _zeros(self, shape: tuple[int, ...]) -> Array:
        return aligned_zeros(shape, np.float32)

    def _visit(
        self,
        work: Callable[[Grouped, slice, Array], Result],
        at: Linearised | None,
        before: Callable[[LocalRows], None],
    ) -> list[Result]:
        """Shard by shard: `before` on its long rows, then `work` on each block of short ones."""

        def visit(by_short: Grouped, long: Array, rows: slice) -> Result:
            entries = by_short.part(rows)
            return work(linearised(entries, at.short[rows], long, at.likelihood) if at else entries, rows, long)

        results = []
        with using_threads(self._n_threads):
            for long_rows, by_short, blocks in self._shards:
                before(long_rows)
                results += map_blocks(partial(visit, by_short, long_rows.factor), blocks)
                self._release()
        return results


def aligned(factor: Array) -> Array:
    """A factor that came over the network may start anywhere, and gathers are slower across cache lines."""
    return factor if factor.flags.writeable and not factor.ctypes.data % LINE_BYTES else padded(factor, np.float32)


class ShardedBackend:
    """A `Backend`. Changes other than steps are rare, and are made here, on the whole of a factor.

    Random starts and kicks are therefore those of a fit in memory, however the entries were cut.
    """

    _loaded = False

    def __init__(
        self,
        workers: ShardWorkers,
        long: int,
        counts: tuple[Array, Array],
        lengths: tuple[int, int],
        totals: Sequence[Array],
        units: Units,
    ) -> None:
        self.counts, self.units, self.shape = counts, units, (len(counts[0]), len(counts[1]))
        self._workers, self._long, self.lengths = workers, long, lengths
        self._sides = [LocalRows(Grouped(np.r_[0, np.cumsum(count)], np.empty(0))) for count in counts]
        self.totals = self._sides[0].totals, self._sides[1].totals
        self.totals[0][:], self.totals[1][:] = totals
        self._directions = np.empty((2, 0, 0), np.float32)
        self._foreseen: tuple[HalfSweep, NegativeGradient] | None = None

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        if not self._loaded:
            self._workers.load(self._sides[self._long].factor, self._sides[self._long].regressors)
            self._loaded = True
        if side != self._long:
            return self._improve_short(plan)
        moments, totals, gradient = self._workers.step(self._sides[1 - side].transformed(plan.other), plan)
        if totals:
            self.totals[side][:] = np.concatenate(totals)
        self._foreseen = plan, gradient
        return moments

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        return self._to_change(side).mix(transform, jitter, seed)

    def assign(self, side: int, factor: Array) -> Moments:
        return self._to_change(side).assign(factor)

    def export(self, side: int, transform: Array) -> Array:
        return self._current(side).export(transform)

    def set_regressors(self, side: int, regressors: Array) -> None:
        self._to_change(side).regressors = np.ascontiguousarray(regressors, np.float32)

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
        is_current = foreseen and np.allclose(foreseen[0].other, link, rtol=1e-7, atol=1e-7 * abs(link).max())
        if foreseen and is_current and foreseen[0].likelihood == plan.likelihood:
            return foreseen[1]
        return self._workers.gradient(self._sides[1 - self._long].transformed(link), plan.likelihood)

    def _improve_short(self, plan: HalfSweep) -> Moments:
        """`LocalRows.improve`, in place and a block at a time, around the one exchange that the line search needs."""
        short, gradient, at = self._sides[1 - self._long], self._gradient(plan), None
        if plan.likelihood:
            short.totals[:] = gradient.totals
            at = Linearised(short.transformed(plan.own @ plan.other.T), plan.likelihood)
        own, totals, terms, slopes = short.factor, short.totals, padded(plan.terms, np.float32), padded_slopes(plan)
        rebase, other, covariance = (padded(part, np.float32, own.shape[1]) for part in plan[:3])
        if self._directions.shape[1:] != own.shape:
            self._directions = np.empty((2, *own.shape), np.float32)
        (directions, stored_directions), lines = self._directions, np.empty((len(own), 3))

        def aim(rows: slice) -> None:
            own[rows] = own[rows] @ rebase
            from_mean = own[rows] if slopes is None else own[rows] - short.regressors[rows] @ slopes
            penalties = own[rows] @ covariance * totals[rows, None] + np.float32(plan.noise) * from_mean
            gradients = gradient.sums[rows] @ other
            find_directions(totals[rows], penalties, gradients, terms, plan.noise, directions[rows], lines[rows])
            np.matmul(directions[rows], other.T, out=stored_directions[rows])

        def move(rows: slice) -> Moments:
            own[rows] += directions[rows] * step[rows, None].astype(np.float32)
            crossed = None if slopes is None else short.regressors[rows].T @ own[rows]
            return short.block_moments(rows)._replace(crossed=crossed)

        map_blocks(aim, blocks := slices(len(own), _BLOCK_ROWS))
        curvature, (slope, stiffness, gain) = self._workers.curvatures(stored_directions, at), lines.T
        step = plan.relaxation * slope / (stiffness + curvature + TINY)
        squares = gradient.squares - step @ (2 * gain - step * curvature)
        return summed(map_blocks(move, blocks), len(plan.own))._replace(squares=float(squares))
