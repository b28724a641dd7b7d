"""Robust regression of many lines (rows or columns) of a matrix, each on its own, with one visit to its cells.

Everything is measured in the line's own cutoff, so a residual r has Tukey's weight w = max(0, 1 − r²)², and a gross
error has no say at all, whatever its size. The work is done on *tiles*, runs of vectors laid out in one of two ways:

- *across*: each lane is a line and each vector a place. The basis is (places, width), and no sum crosses lanes.
- *along*: the tile is one line and each lane a place. The basis is (vectors, width, lanes).

One source serves both: Numba drops the branches on `basis.ndim` as it compiles.
"""

from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import below, lane_count, load, maximum, store, total, zeros
from rankfold.kernels.cpu.tallies import count_below, store_keys

FAR = 1e18  # stands for a gap, padding or a huge value: beyond every cutoff, yet finite when squared in float32
UNROLL = 4  # vectors taken at a time; a tile's length is a multiple of it
MOST_STEPS = 5
# A line stops once a step gains so little of what is left, which is then noise; or once so little is left of what was
# gained, which is best left to new weights.
LEAST_GAIN, LEAST_LEFT = 0.1, 1e-3
FIRST_BOUND = 2.0**-6
BISECTION = tuple(2 ** (4 / 2**halving) for halving in range(10))  # 2⁻¹⁴ to 4 cutoffs, to within 0.8%
N_SUMS = 5
TINY = 1e-30


@kernel
def refit_tiles(
    cells: Array, tiles: Array, pitch: int, basis: Array, ridge: Array, lines: Array, first_line: int, scratch: Array
) -> None:
    """Take a few conjugate-gradient steps on each line's Σ w r² + Σ ridge (factor − mean)², with the weights fixed.

    A row of `tiles` gives a tile's first element in `cells`, its length in vectors, which lie `pitch` elements apart,
    and its first row of `basis`. The basis should have a Gram matrix per cell near the identity; its columns past
    `len(ridge)` are probes. `lines` has a column per line. On the way in, its rows are the factor and then
    ridge (factor − mean). On the way out they are the change of the factor, Σ w r × each probe, and the last `N_SUMS`
    members of `data.cells.protocol.Refit`. `scratch` is (3 × longest tile + 5 × width) vectors.
    """
    lanes, rank, width = lane_count(basis), len(ridge), basis.shape[1]
    small = width * lanes
    direction, shrinkage, moved = scratch[:small], scratch[small : 2 * small], scratch[2 * small : 3 * small]
    gradient, products, rest = scratch[3 * small : 4 * small], scratch[4 * small : 5 * small], scratch[5 * small :]
    third = len(rest) // 3
    residual, weight, change = rest[:third], rest[third : 2 * third], rest[2 * third :]
    zero = zeros(basis)
    for tile in range(len(tiles)):
        origin, length, base = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        line = first_line + (tile * lanes if basis.ndim == 2 else tile)
        for column in range(width):
            store(products, column * lanes, zero)
        for column in range(rank):
            store(direction, column * lanes, _get(basis, lines, column, line))
            store(shrinkage, column * lanes, _get(basis, lines, rank + column, line))
            store(moved, column * lanes, zero)

        inliers, squares = zero, zero
        for at in range(0, length, UNROLL):
            r = _less(_load(cells, origin + at * pitch, pitch), _combine(basis, base + at, direction, rank), zero + 1)
            w = _weights(r, zero)
            scores = _times(w, r)
            _store(residual, at * lanes, r)
            _store(weight, at * lanes, w)
            inliers, squares = inliers + _sum(w), squares + _sum(_times(scores, r))
            _correlate(basis, base + at, scores, 0, rank, products)
        inliers, squares = _per_line(basis, inliers), _per_line(basis, squares)

        gained, previous, step, active = zero, zero, zero, zero + 1
        for turn in range(min(rank, MOST_STEPS)):
            for at in range(0, length if turn else 0, UNROLL):
                r = _less(_load(residual, at * lanes, lanes), _load(change, at * lanes, lanes), step)
                _store(residual, at * lanes, r)
                _correlate(basis, base + at, _times(_load(weight, at * lanes, lanes), r), 0, rank, products)
            slope = zero
            for column in range(rank):
                spot = column * lanes
                g = _per_line(basis, load(products, spot)) - load(shrinkage, spot) - load(moved, spot) * ridge[column]
                scaled = g / (inliers + ridge[column])
                store(gradient, spot, scaled)
                store(products, spot, zero)
                slope = slope + g * scaled
            curvature, bend = zero, zero
            momentum = active * slope / maximum(previous, zero + TINY) if turn else zero
            for column in range(rank):
                d = load(gradient, column * lanes) + momentum * load(direction, column * lanes)
                store(direction, column * lanes, d)
                curvature = curvature + d * d * ridge[column]
            for at in range(0, length, UNROLL):
                q = _combine(basis, base + at, direction, rank)
                _store(change, at * lanes, q)
                bend = bend + _sum(_times(_times(_load(weight, at * lanes, lanes), q), q))
            step = active * slope / maximum(curvature + _per_line(basis, bend), zero + TINY)
            for column in range(rank):
                store(moved, column * lanes, load(moved, column * lanes) + step * load(direction, column * lanes))
            gained, previous = gained + step * slope, slope
            left = squares - gained
            active = active * below(left * LEAST_GAIN, step * slope) * below(gained * LEAST_LEFT, left)
            if total(active) == 0:
                break

        energy, keys = zero, residual
        for at in range(0, length, UNROLL):
            r = _load(residual, at * lanes, lanes)
            if rank:
                r = _less(r, _load(change, at * lanes, lanes), step)
            sizes, scores = _times(r, r), _times(_weights(r, zero), r)
            store_keys(keys, at // 2 * lanes, sizes[0], sizes[1])
            store_keys(keys, (at // 2 + 1) * lanes, sizes[2], sizes[3])
            energy = energy + _sum(_times(scores, scores))
            _correlate(basis, base + at, scores, rank, width, products)
        inside, near = _n_within(basis, keys, length, zero + 1), _n_within(basis, keys, length, zero + 2)
        far, present = _n_within(basis, keys, length, zero + 4), _n_within(basis, keys, length, zero + FAR / 2)
        tail_mass = near - inside - (far - near) * 0.5
        order = (maximum(inside, present * 0.5) + rank) * 0.5  # a fit can bring `rank` residuals to zero
        median = _quantile(basis, keys, length, order - maximum(order - present, zero))

        for column in range(width):
            found = load(moved, column * lanes) if column < rank else _per_line(basis, load(products, column * lanes))
            _put(basis, lines, column, line, found)
        for row, found in enumerate((median, _per_line(basis, energy), gained, tail_mass, inside)):
            _put(basis, lines, width + row, line, found)


@helper
def _n_within(basis: Array, keys: Array, length: int, size: Any) -> Any:
    """From the `keys` of the squared residuals."""
    return _per_line(basis, count_below(keys, length // 2, size * size))


@helper
def _quantile(basis: Array, keys: Array, length: int, order: Any) -> Any:
    """The size that `order` others lie below."""
    bound = zeros(basis) + FIRST_BOUND
    for ratio in BISECTION:
        bound = bound * (below(_n_within(basis, keys, length, bound), order) * (ratio - 1 / ratio) + 1 / ratio)
    return bound


# Where the two layouts differ. A line's own numbers are vectors in both: along a line, every lane holds the same.


@helper
def _loadings(basis: Array, at: int, column: int) -> Any:
    if basis.ndim == 2:
        return zeros(basis) + basis[np.uint64(at), np.uint64(column)]
    return load(basis, (at * basis.shape[1] + column) * lane_count(basis))


@helper
def _per_line(basis: Array, sums: Any) -> Any:
    if basis.ndim == 2:
        return sums
    return zeros(basis) + total(sums)


@helper
def _get(basis: Array, lines: Array, row: int, line: int) -> Any:
    if basis.ndim == 2:
        return load(lines, row * lines.shape[1] + line)
    return zeros(basis) + lines[row, line]


@helper
def _put(basis: Array, lines: Array, row: int, line: int, values: Any) -> None:
    if basis.ndim == 2:
        store(lines, row * lines.shape[1] + line, values)
    else:
        lines[row, line] = total(values) / lane_count(basis)


# Arithmetic on tuples of four vectors, which stay in registers and hide each other's latency.


@helper
def _combine(basis: Array, at: int, coefficients: Array, rank: int) -> Any:
    a = b = c = d = zeros(basis)
    for column in range(rank):
        x = load(coefficients, column * lane_count(basis))
        a, b = a + _loadings(basis, at, column) * x, b + _loadings(basis, at + 1, column) * x
        c, d = c + _loadings(basis, at + 2, column) * x, d + _loadings(basis, at + 3, column) * x
    return a, b, c, d


@helper
def _correlate(basis: Array, at: int, scores: Any, first: int, last: int, products: Array) -> None:
    for column in range(first, last):
        low = _loadings(basis, at, column) * scores[0] + _loadings(basis, at + 1, column) * scores[1]
        high = _loadings(basis, at + 2, column) * scores[2] + _loadings(basis, at + 3, column) * scores[3]
        store(products, column * lane_count(basis), load(products, column * lane_count(basis)) + (low + high))


@helper
def _load(array: Array, at: int, pitch: int) -> Any:
    return load(array, at), load(array, at + pitch), load(array, at + 2 * pitch), load(array, at + 3 * pitch)


@helper
def _store(array: Array, at: int, x: Any) -> None:
    lanes = lane_count(array)
    store(array, at, x[0])
    store(array, at + lanes, x[1])
    store(array, at + 2 * lanes, x[2])
    store(array, at + 3 * lanes, x[3])


@helper
def _less(x: Any, y: Any, times: Any) -> Any:
    return x[0] - y[0] * times, x[1] - y[1] * times, x[2] - y[2] * times, x[3] - y[3] * times


@helper
def _times(x: Any, y: Any) -> Any:
    return x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]


@helper
def _sum(x: Any) -> Any:
    return (x[0] + x[1]) + (x[2] + x[3])


@helper
def _weights(r: Any, zero: Any) -> Any:
    s = _times(r, r)
    roots = maximum(1 - s[0], zero), maximum(1 - s[1], zero), maximum(1 - s[2], zero), maximum(1 - s[3], zero)
    return _times(roots, roots)
