"""A block of rows less a centre, with its rows and columns scaled, multiplied without being formed.

A block is stored in float32 about the mean so far, so subtracting the centre after a product loses about as much as
storing it did. Threads take pieces that are cut by its shape alone.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.rows import centre_and_scale, deal_rows
from rankfold.kernels.threads import map_blocks, slices

_PRODUCT_CELLS, _PASS_CELLS = 1 << 19, 1 << 21  # enough work to be worth waking a thread for


def column_pieces(block: Array, cells: int = _PRODUCT_CELLS) -> list[slice]:
    return slices(block.shape[1], max(128, cells // len(block)))


class Centred(NamedTuple):
    """Z = roots[:, None] · (block − centre) · gains."""

    block: Array
    centre: Array
    roots: Array
    gains: Array

    def formed(self) -> Array:
        return self.roots[:, None] * (self.block - self.centre) * self.gains

    def gram(self, dtype: type[np.floating]) -> Array:
        """ZᵀZ without the gains. Here the centre must go first, as its error would be squared."""

        def multiply(part: slice) -> Array:
            rows = _less(self.block[part], self.centre, self.roots[part], np.empty_like(self.block[part], dtype))
            with np.errstate(over="ignore", invalid="ignore"):
                return rows.T @ rows

        return reduce(np.add, map_blocks(multiply, column_pieces(self.block.T, _PRODUCT_CELLS // 2)))

    def mixtures(self, weights: Array, count: int) -> Array:
        """Weighted sums of the rows. Each row joins only one, so they cost a single pass."""
        weights = (weights * self.roots).astype(np.float32)
        totals = np.bincount(np.arange(len(weights)) % count, weights, count)

        def mix(part: slice) -> Array:
            deal_rows(self.block, part.start, weights, dealt := np.zeros((count, part.stop - part.start), np.float32))
            return self._of_z(dealt, totals, part)

        return np.hstack(map_blocks(mix, column_pieces(self.block, _PASS_CELLS)))

    def scores(self, directions: Array) -> tuple[Array, Array]:
        """S = Z `directions`ᵀ, and SᵀS."""
        thin = directions * self.gains.astype(np.float32)
        offsets, out = (thin @ self.centre.astype(np.float32)).astype(float), np.empty((len(self.block), len(thin)))

        def multiply(part: slice) -> Array:
            scores = _less(self.block[part] @ thin.T, offsets, self.roots[part], out[part])
            return scores.T @ scores

        return out, reduce(np.add, map_blocks(multiply, column_pieces(self.block.T)))

    def combining(self, weights: Array) -> Callable[[slice], Array]:
        """A function that gives some columns of `weights`ᵀ Z."""
        thin = _less(weights, np.zeros(weights.shape[1]), self.roots, np.empty_like(weights, np.float32))
        totals = self.roots @ weights
        return lambda part: self._of_z(thin.T @ self.block[:, part], totals, part)

    def _of_z(self, sums: Array, totals: Array, part: slice) -> Array:
        """From sums of the block's rows, whose weights add up to `totals`."""
        out = np.empty(sums.shape)
        centre_and_scale(sums, totals, self.centre[part], np.ones(len(sums)), self.gains[part], out)
        return out


def _less(rows: Array, centre: Array, roots: Array, out: Array) -> Array:
    centre_and_scale(rows, np.ones(len(rows)), centre, roots, np.ones(len(centre)), out)
    return out
