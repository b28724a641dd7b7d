"""Two ways to keep the scatter matrix of a stream's rows, both giving its leading axes: rows F with FᵀF close to it.

Narrow rows are cheapest to sum whole, which is exact in any order. For wide rows only the axes are kept. With Z the
old axes stacked on a block of new rows, one step of subspace iteration from the old axes Ω gives Q = orth(Z Ωᵀ), and
the new axes as the SVD of QᵀZ: two thin products with the block, where an incremental SVD decomposes all of Z.

Two things keep sorted rows from misleading that sketch. Ω includes `rank` or more random mixtures of the new rows,
and the step repeats while it still gains, so directions that appear suddenly are caught in their first block. And half
the places go to the directions that are strongest lately, so that a late one can build up instead of being cut.

Where a method takes `gains`, the axes are the leading ones once the columns have been multiplied by them.
"""

from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.threads import map_blocks
from rankfold.streaming.centred import Centred, column_pieces

_MAX_STEPS = 4
_SETTLED = 1.05  # the most that one step may raise a wanted eigenvalue, for no other step to follow
_NEGLIGIBLE = 1e-14  # an eigenvalue, as a share of the largest, that is rounding error


def axis_count(rank: int) -> int:
    """The axes kept in order to get `rank` of them right."""
    return 2 * rank + 8


class WholeScatter(NamedTuple):
    matrix: Array

    def axes(self, rank: int, gains: Array) -> Array:
        energies, vectors = np.linalg.eigh(self.matrix * gains * gains[:, None])
        kept = _significant(energies)[: axis_count(rank)]
        return np.sqrt(energies[kept, None]) * vectors.T[kept] * inverse(gains)

    def faded(self, share: float) -> "WholeScatter":
        return WholeScatter(self.matrix * share)

    def added(self, rows: Centred, rank: int) -> "WholeScatter":
        with np.errstate(over="ignore", invalid="ignore"):
            total = self.matrix + rows.gram(np.float32)
        is_precise = _survives_float32(total, rows.gains, rank)
        return WholeScatter(total if is_precise else self.matrix + rows.gram(np.float64))

    def exchanged(self, old_axes: Array, new_axes: Array) -> "WholeScatter":
        return WholeScatter(self.matrix - old_axes.T @ old_axes + new_axes.T @ new_axes)


class SketchedScatter(NamedTuple):
    matrix: Array

    def axes(self, rank: int, gains: Array) -> Array:
        return self.matrix

    def faded(self, share: float) -> "SketchedScatter":
        return SketchedScatter(self.matrix * np.sqrt(share))

    def added(self, rows: Centred, rank: int) -> "SketchedScatter":
        return SketchedScatter(_updated_axes(self.matrix * rows.gains, rows, rank) * inverse(rows.gains))

    def exchanged(self, old_axes: Array, new_axes: Array) -> "SketchedScatter":
        return SketchedScatter(new_axes)


Scatter = WholeScatter | SketchedScatter


def _survives_float32(scatter: Array, gains: Array, rank: int) -> bool:
    """Whether its leading eigenvalues stand clear of the rounding in its largest column, which a column of totals
    would pass off as a component. Those of some of its columns bound them from below.
    """
    squares = scatter.diagonal()
    if not (squares.min(initial=1, where=squares > 0) > 1e-20 and squares.max() < 1e36):
        return False
    some = slice(None, None, max(1, len(scatter) // axis_count(rank)))
    least = np.linalg.eigvalsh(scatter[some, some] * gains[some] * gains[some, None])[-rank]
    return bool(least > 3e-4 * (squares * gains * gains).max())


def _updated_axes(axes: Array, rows: Centred, rank: int) -> Array:
    """Orthogonal rows, largest first, for the scatter of `axes` and `rows` together."""
    count = axis_count(rank)
    if len(axes) + len(rows.block) <= 2 * count:
        both = np.vstack([axes, rows.formed()])
        return _leading(both @ both.T, np.eye(len(axes), len(both)), rank)[0].T @ both
    width = -(-(count + rank) // 8) * 8  # BLAS is quicker at the next multiple of eight than short of it
    guess, narrow = axes, axes.astype(np.float32)
    for step in range(_MAX_STEPS):
        directions = _unit_rows(guess)
        probes = _unit_rows(rows.mixtures(_normals(step, len(rows.block)), width - len(guess)))
        directions = np.vstack([directions, probes - (probes @ directions.T) @ directions])
        old_scores, (new_scores, gram) = (narrow @ directions.T).astype(float), rows.scores(directions)
        gram += old_scores.T @ old_scores
        before = np.linalg.eigvalsh(gram[: len(guess), : len(guess)])[::-1]
        whitening = _whitening(gram)
        guess, energies = _projected(axes, rows, old_scores @ whitening, new_scores @ whitening, rank)
        wanted = energies[:rank]
        if len(before) >= len(wanted) and (wanted <= _SETTLED * before[: len(wanted)] + 1e-11 * wanted[:1]).all():
            break
    return guess


def _projected(axes: Array, rows: Centred, old: Array, new: Array, rank: int) -> tuple[Array, Array]:
    """The axes to keep of oldᵀ `axes` + newᵀ `rows`, and their energies."""
    combined, pieces = rows.combining(new), column_pieces(rows.block)

    def multiply(part: slice) -> tuple[Array, Array]:
        found = combined(part)
        found += old.T @ axes[:, part]
        return found, found @ found.T

    parts, grams = zip(*map_blocks(multiply, pieces), strict=True)
    rotation, energies = _leading(reduce(np.add, grams), old, rank)
    kept = np.empty((len(energies), axes.shape[1]))
    for part, found in zip(pieces, parts, strict=True):
        np.matmul(rotation.T, found, out=kept[:, part])
    return kept, energies


def _leading(gram: Array, old: Array, rank: int) -> tuple[Array, Array]:
    """The combinations to keep of rows with this Gram matrix, and their energies. `old` has the earlier axes'."""
    energies, rotation = np.linalg.eigh(gram)
    kept, half = _significant(energies), axis_count(rank) // 2
    if len(kept) > 2 * half:
        lately = energies[kept[half:]] * (1 - np.square(old @ rotation[:, kept[half:]]).sum(0))
        kept = np.concatenate([kept[:half], kept[half + np.sort(np.argsort(-lately)[:half])]])
    return rotation[:, kept], energies[kept]


def _significant(energies: Array) -> Array:
    """Their positions, largest first."""
    return np.flatnonzero(energies > _NEGLIGIBLE * energies.max(initial=0))[::-1]


def _whitening(gram: Array) -> Array:
    """T with TᵀGT = I, except that a column that depends on earlier ones shrinks to nearly nothing."""
    gains = inverse(np.sqrt(gram.diagonal()))
    root = np.linalg.cholesky(gram * gains * gains[:, None] + 1e-13 * len(gram) * np.eye(len(gram)))
    return np.linalg.inv(root.T) * gains[:, None]


def _unit_rows(rows: Array) -> Array:
    gains = inverse(np.sqrt(np.einsum("ij,ij->i", rows, rows)))
    return np.multiply(rows, gains[:, None], out=np.empty(rows.shape, np.float32))


@lru_cache(4 * _MAX_STEPS)
def _normals(step: int, length: int) -> Array:
    return np.random.default_rng(step).standard_normal(length)


def inverse(sizes: Array) -> Array:
    """1/sizes, and 0 for a size of 0: what has never varied says nothing about the rest."""
    return np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 1e-100)
