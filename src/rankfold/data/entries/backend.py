"""The default solver's view of entries kept somewhere, with the two factors beside them.

The solver sends and receives k × k matrices only, so the entries may be in memory, on disk, on a GPU or on a cluster.
A stored factor is float32, in whatever basis the solver last chose. Its first column is ones, which makes offsets part
of every change of basis and sums part of every Gram matrix; a row without entries is all zero. `side` is ROWS or COLS.
A row's *total* is the sum of its entries' weights, and so its count where there are none.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array, DeviceArray
from rankfold.data.entries.grouped import COLS, ROWS, Grouped, Units, group, record_type, standard_units
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import occupied_shape
from rankfold.kernels.cpu.blocks import add_moments, improve_rows
from rankfold.kernels.cpu.gather import OVERHANG, width_tag
from rankfold.kernels.cpu.lanes import aligned_empty
from rankfold.kernels.cpu.padding import padded
from rankfold.kernels.cpu.weighting import fitted_values
from rankfold.kernels.threads import map_blocks, slices

Linearisation = Callable[[DeviceArray, DeviceArray], tuple[DeviceArray, DeviceArray]]
"""A likelihood as a step sees it: from entries' values and predictions, their working values and weights."""
Recoding = Callable[[DeviceArray, DeviceArray | None], tuple[DeviceArray, DeviceArray | None]]
"""From entries' values and weights, those that a backend is to keep. Both kinds of function may go to workers."""

ROW_COST = 48  # the work on a row's factor, in entries
_BLOCK_WORK = 100_000  # in entries: enough that the Python around a block is a small part of it
_ENOUGH_BLOCKS, _MOST_BLOCKS = 48, 256  # past the first, blocks grow fourfold before there are more
_BLOCK_ROWS = 8192


class HalfSweep(NamedTuple):
    """One step of a side's rows. The matrices are k × k."""

    own: Array
    """Z = stored factor @ own is stepped, and becomes the stored factor."""
    other: Array
    """F = other side's stored factor @ other, so that the estimate is Z Fᵀ."""
    covariance: Array
    """S, the covariance of a typical row of F. Each unit of a row's total adds zᵀ S z to its objective."""
    terms: Array
    """3 × k: the vectors that `kernels.cpu.row_step` names."""
    noise: float
    """The damping that each row has whatever its entries."""
    relaxation: float
    """The step, as a multiple of the exact line search's."""
    likelihood: Linearisation | None = None
    """Applied to the estimate before the step. Its weights multiply the entries' own."""
    slopes: Array | None = None
    """p × k, for a side with p regressors: a row is damped toward its regressors @ slopes, in place of zero."""


class Moments(NamedTuple):
    """Sums over the rows z of a stored factor."""

    plain: Array
    """Σ z zᵀ"""
    weighted: Array
    """Σ total · z zᵀ"""
    squares: float = 0.0
    """After a step, the weighted squared residual over all entries."""
    crossed: Array | None = None
    """After a step with slopes, Σ regressors zᵀ."""


class Backend(Protocol):
    shape: tuple[int, int]
    counts: tuple[Array, Array]
    lengths: tuple[int, int]
    """The rows and the columns that have entries. A cluster may show only a random sample of the rows in `shape`,
    `counts`, `totals` and `export`. These, the moments and all that is said of columns still cover every row."""
    totals: tuple[Array, Array]
    """In float32. A step with a likelihood rewrites its side's in place, and `assign` heeds what is written there."""
    units: Units

    def improve(self, side: int, plan: HalfSweep) -> Moments: ...

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        """factor ← factor @ transform + jitter · noise of unit variance, in rows with entries. The width may change."""

    def assign(self, side: int, factor: Array) -> Moments: ...

    def export(self, side: int, transform: Array) -> Array:
        """factor @ transform, as a float64 NumPy array."""

    def set_regressors(self, side: int, regressors: Array) -> None:
        """For `HalfSweep.slopes`: p numbers for each row, which are zero for a row without entries."""


class LocalBackend:
    """Entries in this process, stepped by its threads. Grouped both ways they take 16 bytes each, or 24 weighted."""

    def __init__(self, by_row: Grouped, by_col: Grouped, units: Units) -> None:
        self._sides, self.units = (LocalRows(by_row), LocalRows(by_col)), units
        self.counts, self.totals = (by_row.counts, by_col.counts), (self._sides[ROWS].totals, self._sides[COLS].totals)
        self.shape = len(self.counts[ROWS]), len(self.counts[COLS])
        self.lengths = occupied_shape(self.counts)

    @classmethod
    def from_triplets(
        cls, triplets: Triplets, weights: Array | None = None, units: Units | None = None
    ) -> "LocalBackend":
        units = units or standard_units(triplets.values, weights)
        by_row, by_col = group(triplets, (ROWS, COLS), units, np.float32, weights)
        return cls(by_row, by_col, units)

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        return self._sides[side].improve(self._sides[1 - side].transformed(plan.other), plan)

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        return self._sides[side].mix(transform, jitter, seed)

    def assign(self, side: int, factor: Array) -> Moments:
        return self._sides[side].assign(factor)

    def export(self, side: int, transform: Array) -> Array:
        return self._sides[side].export(transform)

    def set_regressors(self, side: int, regressors: Array) -> None:
        self._sides[side].regressors = np.ascontiguousarray(regressors, np.float32)


class LocalRows:
    """Some rows' entries, and their factor, whose width is padded with zeros to a whole number of vectors."""

    def __init__(self, grouped: Grouped) -> None:
        self.grouped, n_rows = grouped, len(grouped.starts) - 1
        work = int(grouped.starts[-1] - grouped.starts[0]) + ROW_COST * n_rows
        n_blocks = min(max(work // _BLOCK_WORK, 1), max(work // (4 * _BLOCK_WORK), _ENOUGH_BLOCKS), _MOST_BLOCKS)
        self.blocks = grouped.blocks(n_blocks, ROW_COST, taper=1.5)
        self.totals = grouped.totals
        self.factor = self.regressors = np.empty((n_rows, 0), np.float32)

    def improve(self, other: Array, plan: HalfSweep) -> Moments:
        size = self.factor.shape[1]
        rebase, covariance = padded(plan.own, np.float32, size), padded(plan.covariance, np.float32, size)
        terms, slopes = padded(plan.terms, np.float32), padded_slopes(plan)
        constants = rebase, covariance, other, terms, plan.noise, plan.relaxation, width_tag(other)

        def step(rows: slice) -> Moments:
            entries, own, sums = self.grouped.part(rows), self.factor[rows], np.zeros((2, size, size), np.float32)
            if plan.likelihood:
                entries = linearised(entries, own @ rebase, other, plan.likelihood)
                self.totals[rows] = entries.totals
            means = own[:0] if slopes is None else self.regressors[rows] @ slopes
            squares = improve_rows(*entries, self.totals[rows], own, means, *constants, sums)
            return Moments(sums[0], sums[1], squares, None if slopes is None else self.regressors[rows].T @ own)

        return summed(map_blocks(step, self.blocks), len(plan.own))

    def transformed(self, transform: Array) -> Array:
        """factor @ transform, padded and aligned for the kernels."""
        transform = padded(transform, np.float32, self.factor.shape[1])
        return self._times(transform, aligned_empty((len(self.factor), transform.shape[1]), np.float32))

    def mix(self, transform: Array, jitter: Array, seed: int) -> Moments:
        self.factor = self.transformed(transform)
        if (shaken := np.flatnonzero(jitter)).size:
            span = slice(shaken[0], shaken[-1] + 1)
            noise = np.random.default_rng(seed).random(self.factor[:, span].shape, np.float32)
            noise -= 0.5
            noise *= (np.sqrt(12) * jitter[span]).astype(np.float32)
            noise *= self.factor[:, :1]
            self.factor[:, span] += noise
        return self._moments(transform.shape[1])

    def assign(self, factor: Array) -> Moments:
        self.factor = padded(factor, np.float32)
        return self._moments(factor.shape[1])

    def export(self, transform: Array) -> Array:
        return self._times(transform, np.empty((len(self.factor), transform.shape[1])))

    def _times(self, transform: Array, out: Array) -> Array:
        source = self.factor[:, : len(transform)]
        map_blocks(lambda rows: np.matmul(source[rows], transform, out=out[rows]), slices(len(out), _BLOCK_ROWS))
        return out

    def _moments(self, width: int) -> Moments:
        return summed(map_blocks(self.block_moments, slices(len(self.factor), _BLOCK_ROWS)), width)

    def block_moments(self, rows: slice) -> Moments:
        """For `summed`, which fills in their lower halves."""
        sums = np.zeros((2, size := self.factor.shape[1], size), np.float32)
        add_moments(self.totals[rows], self.factor[rows], sums)
        return Moments(sums[0], sums[1])


def padded_slopes(plan: HalfSweep) -> Array | None:
    return None if plan.slopes is None else padded(plan.slopes, np.float32)


def linearised(entries: Grouped, own: Array, other: Array, likelihood: Linearisation) -> Grouped:
    """The working values and weights of a block of rows. They are made for each pass, so that nothing stores them."""
    low, high = entries.starts[0], entries.starts[-1]
    given, predictions = entries.records[low:high], np.empty(high - low + OVERHANG, np.float32)
    fitted_values(*entries, own, other, predictions)
    values, weights = likelihood(given["value"].copy(), predictions[:-OVERHANG])
    records = np.zeros(len(predictions), record_type(np.float32, weighted=True))
    working = records[:-OVERHANG]
    working["index"], working["value"] = given["index"], values
    working["weight"] = weights * given["weight"] if entries.is_weighted else weights
    return Grouped(entries.starts - low, records)


def summed(parts: list[Moments], width: int) -> Moments:
    """Add the moments of blocks, in order and in float64, without their padding. Only their upper halves are read."""
    both = np.add.reduce([part[:2] for part in parts], dtype=np.float64)[:, :width, :width]
    plain, weighted = np.where(_upper_half(width), both, both.transpose(0, 2, 1))
    crossed = [part.crossed[:, :width] for part in parts if part.crossed is not None]
    squares = float(sum(part.squares for part in parts))
    return Moments(plain, weighted, squares, np.add.reduce(crossed, dtype=np.float64) if crossed else None)


@lru_cache(8)
def _upper_half(width: int) -> Array:
    return ~np.tri(width, k=-1, dtype=bool)
