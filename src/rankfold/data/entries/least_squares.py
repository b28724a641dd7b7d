"""Observed entries as a `LeastSquares` problem, in float64, for the methods that move both factors at once."""

from typing import Any

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.entries.grouped import COLS, ROWS, Units, group, line_counts
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import Gradient
from rankfold.kernels.cpu.gather import width_tag
from rankfold.kernels.cpu.lanes import aligned_zeros
from rankfold.kernels.cpu.padding import padded
from rankfold.kernels.cpu.products import paired_dots
from rankfold.kernels.cpu.quartic import add_both_gradients, line_sums
from rankfold.kernels.threads import map_blocks

_BLOCK_ENTRIES = 40_000
_MOST_BLOCKS = 32


class EntryProblem:
    """Z = P_Ω(L Rᵀ − Y)/p, with Y the values over `scale`.

    Entries are stored once, grouped by the longer side. Each block of them adds into its own copy of the shorter
    side's gradient, and the copies are added in order.
    """

    def __init__(self, triplets: Triplets, scale: float = 1.0) -> None:
        self.shape, self.n_observed = triplets.shape, len(triplets.values)
        self.dtype: np.dtype[Any] = np.dtype(np.float64)
        self._side = ROWS if self.shape[0] >= self.shape[1] else COLS
        (self._grouped,) = group(triplets, (self._side,), Units(0.0, scale), np.float64)
        self._seen = self.n_observed / (self.shape[0] * self.shape[1])
        values = self._grouped.records["value"][: self.n_observed]
        short = self._oriented(triplets.rows, triplets.cols)[1]
        self.counts = self._oriented(self._grouped.counts, line_counts(short, min(self.shape)))
        self.norm = float(np.sqrt(values @ values / self._seen))
        most = self.n_observed // max(_BLOCK_ENTRIES, 16 * min(self.shape))
        self._blocks = self._grouped.blocks(int(np.clip(most // 2 * 2, 1, _MOST_BLOCKS)), row_cost=4)

    def gradient(self, left: Array, right: Array) -> Gradient:
        own, other = (padded(factor, float) for factor in self._oriented(left, right))
        own_sums = aligned_zeros(own.shape, np.float64)

        def block(rows: slice) -> tuple[float, Array]:
            other_sums = aligned_zeros(other.shape, np.float64)
            part = self._grouped.part(rows)
            squares = add_both_gradients(*part, own[rows], other, own_sums[rows], other_sums, width_tag(other))
            return squares, other_sums

        squares, (other_sums, *more_sums) = zip(*map_blocks(block, self._blocks), strict=True)
        for more in more_sums:
            other_sums += more
        gradients = (sums[:, : left.shape[1]] * (-1 / self._seen) for sums in self._oriented(own_sums, other_sums))
        return Gradient(float(np.sqrt(sum(squares) / self._seen)), *gradients)

    def along(self, left: Array, right: Array, d_left: Array, d_right: Array) -> Array:
        factors = self._oriented(left, right) + self._oriented(d_left, d_right)
        own, other, d_own, d_other = (padded(factor, float) for factor in factors)

        def sums(rows: slice) -> tuple[float, ...]:
            return line_sums(*self._grouped.part(rows), own[rows], other, d_own[rows], d_other, width_tag(other))

        return np.sum(map_blocks(sums, self._blocks), 0) / self._seen

    def misfit(self, left: Array, right: Array) -> scipy.sparse.sparray:
        starts, records = self._grouped
        own, other = self._oriented(left, right)
        index, residuals = records["index"][: self.n_observed].astype(np.int32), np.empty(self.n_observed)
        for rows in self._blocks:
            span = slice(starts[rows.start], starts[rows.stop])
            owners = np.repeat(np.arange(rows.start, rows.stop, dtype=np.int32), self._grouped.part(rows).counts)
            residuals[span] = (records["value"][span] - paired_dots(own, other, owners, index[span])) / self._seen
        pointers = starts.astype(scipy.sparse.get_index_dtype(maxval=self.n_observed))
        layout = scipy.sparse.csr_array if self._side == ROWS else scipy.sparse.csc_array
        return layout((residuals, index, pointers), shape=self.shape)

    def shares(self) -> tuple[Array, Array]:
        return self.counts[0] / self.counts[0].mean(), self.counts[1] / self.counts[1].mean()

    def _oriented(self, first: Array, second: Array) -> tuple[Array, Array]:
        """From (rows, columns) to (longer side, shorter side), and back."""
        return (first, second) if self._side == ROWS else (second, first)
