"""The default solver's view of entries kept somewhere, with the two factors beside them.

The solver sends and receives k × k matrices only, so the entries may be in memory, on disk, on a GPU or on a cluster.
A stored factor is float32, in whatever basis the solver last chose. Its first column is ones, which makes offsets part
of every change of basis and sums part of every Gram matrix; a row without entries is all zero. `side` is ROWS or COLS.
"""

from typing import NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import COLS, ROWS, Grouped, Units, group, standard_units
from rankfold.data.entries.triplets import Triplets
from rankfold.kernels.cpu.blocks import add_moments, improve_rows
from rankfold.kernels.cpu.gather import width_tag
from rankfold.kernels.cpu.lanes import aligned_empty
from rankfold.kernels.cpu.padding import padded
from rankfold.kernels.threads import map_blocks, slices

_ROW_COST = 48  # the work on a row's factor, in entries
_BLOCK_WORK = 100_000  # in entries: enough that the Python around a block is a small part of it
_MOST_BLOCKS = 256
_BLOCK_ROWS = 4096


class HalfSweep(NamedTuple):
    """One step of a side's rows. The matrices are k × k."""

    own: Array
    """Z = stored factor @ own is stepped, and becomes the stored factor."""
    other: Array
    """F = other side's stored factor @ other, so that the estimate is Z Fᵀ."""
    covariance: Array
    """S, the covariance of a typical row of F. Each of a row's entries adds zᵀ S z to its objective."""
    terms: Array
    """3 × k: the vectors that `kernels.cpu.row_step` names."""
    noise: float
    """The damping that each row has whatever its entries."""
    relaxation: float
    """The step, as a multiple of the exact line search's."""


class Moments(NamedTuple):
    """Sums over the rows z of a stored factor."""

    plain: Array
    """Σ z zᵀ"""
    weighted: Array
    """Σ count · z zᵀ"""
    squares: float = 0.0
    """After a step, the squared residual over all entries."""


class Backend(Protocol):
    shape: tuple[int, int]
    counts: tuple[Array, Array]
    units: Units

    def improve(self, side: int, plan: HalfSweep) -> Moments: ...

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        """factor ← factor @ transform + jitter · noise of unit variance, in rows with entries. The width may change."""

    def assign(self, side: int, factor: Array) -> Moments: ...

    def export(self, side: int, transform: Array) -> Array:
        """factor @ transform, as a float64 NumPy array."""


class LocalBackend:
    """Entries in this process, stepped by its threads. Grouped both ways they take 16 bytes each."""

    def __init__(self, by_row: Grouped, by_col: Grouped, units: Units) -> None:
        self.units = units
        self.counts = by_row.counts, by_col.counts
        self.shape = len(self.counts[ROWS]), len(self.counts[COLS])
        self._sides = LocalRows(by_row), LocalRows(by_col)

    @classmethod
    def from_triplets(cls, triplets: Triplets) -> "LocalBackend":
        units = standard_units(triplets.values)
        by_row, by_col = group(triplets, (ROWS, COLS), units, np.float32)
        return cls(by_row, by_col, units)

    def improve(self, side: int, plan: HalfSweep) -> Moments:
        return self._sides[side].improve(self._sides[1 - side].transformed(plan.other), plan)

    def mix(self, side: int, transform: Array, jitter: Array, seed: int) -> Moments:
        return self._sides[side].mix(transform, jitter, seed)

    def assign(self, side: int, factor: Array) -> Moments:
        return self._sides[side].assign(factor)

    def export(self, side: int, transform: Array) -> Array:
        return self._sides[side].export(transform)


class LocalRows:
    """Some rows' entries, and their factor, whose width is padded with zeros to a whole number of vectors."""

    def __init__(self, grouped: Grouped) -> None:
        self.grouped, n_rows = grouped, len(grouped.starts) - 1
        work = int(grouped.starts[-1] - grouped.starts[0]) + _ROW_COST * n_rows
        self.blocks = grouped.blocks(min(1 + work // _BLOCK_WORK, _MOST_BLOCKS), _ROW_COST, taper=1.5)
        self.factor = np.empty((n_rows, 0), np.float32)

    def improve(self, other: Array, plan: HalfSweep) -> Moments:
        size = self.factor.shape[1]
        rebase, covariance = padded(plan.own, np.float32, size), padded(plan.covariance, np.float32, size)
        constants = other, padded(plan.terms, np.float32), plan.noise, plan.relaxation, width_tag(other)

        def step(rows: slice) -> Moments:
            sums = np.zeros((2, size, size), np.float32)
            squares = improve_rows(*self.grouped.part(rows), self.factor[rows], rebase, covariance, *constants, sums)
            return Moments(sums[0], sums[1], squares)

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
        return summed(map_blocks(self.block_moments, self.blocks), transform.shape[1])

    def assign(self, factor: Array) -> Moments:
        self.factor = padded(factor, np.float32)
        return summed(map_blocks(self.block_moments, self.blocks), factor.shape[1])

    def export(self, transform: Array) -> Array:
        return self._times(transform, np.empty((len(self.factor), transform.shape[1])))

    def _times(self, transform: Array, out: Array) -> Array:
        source = self.factor[:, : len(transform)]
        map_blocks(lambda rows: np.matmul(source[rows], transform, out=out[rows]), slices(len(out), _BLOCK_ROWS))
        return out

    def block_moments(self, rows: slice) -> Moments:
        """For `summed`, which fills in their lower halves."""
        sums = np.zeros((2, size := self.factor.shape[1], size), np.float32)
        add_moments(self.grouped.part(rows).starts, self.factor[rows], sums)
        return Moments(sums[0], sums[1])


def summed(parts: list[Moments], width: int) -> Moments:
    """Add the moments of blocks, in order and in float64, without their padding. Only their upper halves are read."""
    plain, weighted, squares = (np.array(terms).sum(0, np.float64) for terms in zip(*parts, strict=True))
    upper = ~np.tri(width, k=-1, dtype=bool)
    plain, weighted = (np.where(upper, part[:width, :width], part[:width, :width].T) for part in (plain, weighted))
    return Moments(plain, weighted, float(squares))
