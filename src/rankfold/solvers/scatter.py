"""Two ways to keep the scatter matrix of a stream's rows, both giving its leading axes: rows F with FᵀF close to it.

Narrow rows are cheapest to sum whole, which is exact in any order. For wide rows only the axes are kept. With Z the
old axes stacked on a block of new rows, one step of subspace iteration from the old axes Ω gives Q = orth(Z Ωᵀ), and
the new axes as the SVD of QᵀZ: two thin products with the block, where an incremental SVD decomposes all of Z.

Two things keep sorted rows from misleading that sketch. Ω includes `rank` random mixtures of the new rows, and
the step repeats while it still gains, so directions that appear suddenly are caught in their first block. And half the
places go to the directions that are strongest lately, so that a late one can build up instead of being cut each time.

Where a method takes `gains`, the axes are the leading ones once the columns have been multiplied by them.
"""

from typing import NamedTuple

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.rows import deal_rows
from rankfold.kernels.threads import map_blocks, slices

_MAX_STEPS = 4
_SETTLED = 1.05  # the most that one step may raise a wanted eigenvalue, for no other step to follow
_NEGLIGIBLE = 1e-14  # an eigenvalue, as a share of the largest, that is rounding error
_THREAD_CELLS = 1 << 19  # of a block, for each piece of a product that a thread takes


def axis_count(rank: int) -> int:
    """The axes kept in order to get `rank` of them right."""
    return 2 * rank + 8


class WholeScatter(NamedTuple):
    matrix: Array

    def axes(self, rank: int, gains: Array | None) -> Array:
        scaled = self.matrix if gains is None else self.matrix * gains * gains[:, None]
        energies, vectors = np.linalg.eigh(scaled)
        kept = _significant(energies)[: axis_count(rank)]
        axes = np.sqrt(energies[kept, None]) * vectors.T[kept]
        return axes if gains is None else axes * inverse(gains)

    def faded(self, share: float) -> "WholeScatter":
        return WholeScatter(self.matrix * share)

    def added(self, block: Array, rank: int, gains: Array | None) -> "WholeScatter":
        with np.errstate(over="ignore", invalid="ignore"):
            total = self.matrix + block.T @ block
        if not _survives_float32(total, rank):
            block = block.astype(float)
            total = self.matrix + block.T @ block
        return WholeScatter(total)

    def exchanged(self, old_axes: Array, new_axes: Array) -> "WholeScatter":
        return WholeScatter(self.matrix - old_axes.T @ old_axes + new_axes.T @ new_axes)


class SketchedScatter(NamedTuple):
    matrix: Array

    def axes(self, rank: int, gains: Array | None) -> Array:
        return self.matrix

    def faded(self, share: float) -> "SketchedScatter":
        return SketchedScatter(self.matrix * np.sqrt(share))

    def added(self, block: Array, rank: int, gains: Array | None) -> "SketchedScatter":
        if gains is None:
            return SketchedScatter(_updated_axes(self.matrix, block, rank))
        return SketchedScatter(
            _updated_axes(self.matrix * gains, (block * gains).astype(np.float32), rank) * inverse(gains)
        )

    def exchanged(self, old_axes: Array, new_axes: Array) -> "SketchedScatter":
        return SketchedScatter(new_axes)


Scatter = WholeScatter | SketchedScatter


def _survives_float32(scatter: Array, rank: int) -> bool:
    """Whether its leading eigenvalues stand clear of rounding. Those of some of its columns bound them from below."""
    squares = scatter.diagonal()
    if not (squares.min(initial=1, where=squares > 0) > 1e-20 and squares.max() < 1e36):
        return False
    some = slice(None, None, max(1, len(scatter) // axis_count(rank)))
    gains = inverse(np.sqrt(squares[some]))
    return bool(np.linalg.eigvalsh(scatter[some, some] * gains * gains[:, None])[-rank] > 1e-5 * len(gains))


def _updated_axes(axes: Array, block: Array, rank: int) -> Array:
    """Orthogonal rows, largest first, for the scatter of `axes` and `block` together."""
    count = axis_count(rank)
    if len(axes) + len(block) <= 2 * count:
        return _leading(np.vstack([axes, block]), np.eye(len(axes), len(axes) + len(block)), rank)[0]
    guess, rng = axes, np.random.default_rng(0)
    for _ in range(_MAX_STEPS):
        directions = _unit_rows(guess)
        probes = _probes(block, count + rank - len(guess), rng)
        directions = np.vstack([directions, _unit_rows(probes - (probes @ directions.T) @ directions)])
        old_scores, new_scores = axes @ directions.T, _times(directions, block.T)
        gram = old_scores.T @ old_scores + new_scores @ new_scores.T
        whitening = _whitening(gram)
        old, new = old_scores @ whitening, whitening.T @ new_scores
        before = np.linalg.eigvalsh(gram[: len(guess), : len(guess)])[::-1]
        guess, energies = _leading(old.T @ axes + _times(new, block), old, rank)
        wanted = energies[:rank]
        if len(before) >= len(wanted) and (wanted <= _SETTLED * before[: len(wanted)] + 1e-11 * wanted[:1]).all():
            break
    return guess


def _times(thin: Array, block: Array) -> Array:
    """A product taken in float32, on all threads, and returned in float64."""
    thin, out = thin.astype(np.float32), np.empty((len(thin), block.shape[1]))

    def multiply(columns: slice) -> None:
        out[:, columns] = thin @ block[:, columns]

    map_blocks(multiply, slices(block.shape[1], max(128, _THREAD_CELLS // len(block))))
    return out


def _leading(rows: Array, old: Array, rank: int) -> tuple[Array, Array]:
    """The axes to keep of `rows`, and their energies. `old` gives the earlier axes as combinations of `rows`."""
    energies, rotation = np.linalg.eigh(rows @ rows.T)
    kept, half = _significant(energies), axis_count(rank) // 2
    if len(kept) > 2 * half:
        lately = energies[kept[half:]] * (1 - np.square(old @ rotation[:, kept[half:]]).sum(0))
        kept = np.concatenate([kept[:half], kept[half + np.sort(np.argsort(-lately)[:half])]])
    return rotation[:, kept].T @ rows, energies[kept]


def _significant(energies: Array) -> Array:
    """Their positions, largest first."""
    return np.flatnonzero(energies > _NEGLIGIBLE * energies.max(initial=0))[::-1]


def _whitening(gram: Array) -> Array:
    """T with TᵀGT = I, leaving out dependent columns."""
    gains = inverse(np.sqrt(gram.diagonal()))
    values, vectors = np.linalg.eigh(gram * gains * gains[:, None])
    kept = values > 1e-10
    return vectors[:, kept] / np.sqrt(values[kept]) * gains[:, None]


def _unit_rows(rows: Array) -> Array:
    return rows * inverse(np.sqrt(np.einsum("ij,ij->i", rows, rows)))[:, None]


def _probes(block: Array, count: int, rng: np.random.Generator) -> Array:
    """Random mixtures of the rows. Each row joins only one, so they cost a single pass."""
    probes = np.zeros((count, block.shape[1]), np.float32)
    deal_rows(block, rng.standard_normal(len(block), np.float32), probes)
    return probes.astype(float)


def inverse(sizes: Array) -> Array:
    """1/sizes, and 0 for a size of 0: what has never varied says nothing about the rest."""
    return np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 1e-100)
