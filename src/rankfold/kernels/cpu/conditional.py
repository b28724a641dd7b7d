"""The distribution of a table's missing cells, when windows of consecutive rows are jointly Gaussian.

Row t, with the `depth[t]` rows before it, adds wᵀ K w to twice the negative log-density, where w is that window laid
flat, oldest row first, and K is `precisions[depth[t]]`. The missing cells of a series, taken in reading order, then
have a banded precision matrix J. Its factorisation Uᵀ D⁻¹ U gives their mean and a joint draw, and Takahashi's
recurrence gives the same band of J⁻¹. With depth 0 everywhere each row is a series of its own.

Entry (u, v) of the band lies at `band[offset[u] + v]`, for v from `first[u]` to before `end[u]`, widened to whole
vectors. The cost is the number of missing cells times the square of the number in a window.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import load, store, zeros

_LANES = 8  # float64 in a vector


@kernel
def condition(
    missing: Array, depth: Array, precisions: Array, rhs: Array, noise: Array, variance: Array, scatter: Array
) -> None:
    """Solve J x = `rhs` in place, and fill `variance`; both list the missing cells in reading order.

    Standard normal `noise`, unless empty, turns the mean into a draw. The covariances within every window of full depth
    are added to the upper triangle of `scatter`, unless that is empty.
    """
    n, p = missing.shape
    lags = len(precisions) - 1
    start, cell = np.zeros(n + 1, np.int64), np.empty(len(rhs) + 1, np.int64)
    for t in range(n):
        count = start[t]
        for j in range(p):
            cell[count] = t * p + j
            count += missing[t, j]
        start[t + 1] = count
    first, end, offset = np.empty_like(cell), np.empty_like(cell), np.empty_like(cell)
    band, weights = np.empty(0), np.empty(len(cell))
    top = 0
    while top < n:
        bottom = top + 1
        while bottom < n and depth[bottom]:
            bottom += 1
        base, count, size = start[top], start[bottom] - start[top], 0
        for t in range(top, bottom):
            low, high = start[t - depth[t]] - base, start[min(t + lags + 1, bottom)] - base
            for u in range(start[t] - base, start[t + 1] - base):
                first[u], end[u], offset[u] = low, high, size - (low & -_LANES)
                size = offset[u] + ((high + _LANES - 1) & -_LANES)
        if size > len(band):
            band = np.empty(size + size // 4)
        for position in range(size):
            band[position] = 0.0
        for t in range(top, bottom):
            corner, low, high = (t - lags) * p, start[t - depth[t]], start[t + 1]
            for u in range(low, high):
                for v in range(u, high):
                    term = precisions[_at(depth[t]), _at(cell[u] - corner), _at(cell[v] - corner)]
                    band[_at(offset[u - base] + v - base)] += term
        _factor(band, count, first, end, offset, weights, rhs, base)
        _invert(band, count, end, offset, weights, rhs, noise, variance, base)
        for t in range(top + lags, bottom if len(scatter) else 0):
            corner, low, high = (t - lags) * p, start[t - lags], start[t + 1]
            for u in range(low, high):
                for v in range(u, high):
                    scatter[_at(cell[u] - corner), _at(cell[v] - corner)] += band[_at(offset[u - base] + v - base)]
        top = bottom


@kernel
def condition_rows(
    cols: Array, start: Array, precision: Array, extra: Array, rhs: Array, variance: Array, scatter: Array
) -> None:
    """`condition` with no lags and no noise, several times faster: each lane of a vector holds a different row.

    Row t misses the columns `cols[start[t] : start[t + 1]]`. Rows with about as many gaps are taken together, padded
    with an identity, and their lower triangles of J, with `rhs` as a last row, are inverted by the sweep operator.
    `extra`, unless empty, is added to the diagonal of J.
    """
    n, most = len(start) - 1, 0
    places = np.zeros(len(precision) + 2, np.int64)
    for t in range(n):
        places[start[t + 1] - start[t] + 1] += 1
        most = max(most, start[t + 1] - start[t])
    for count in range(most + 1):
        places[count + 1] += places[count]
    rows = np.empty(n, np.int64)
    for t in range(n):
        rows[places[start[t + 1] - start[t]]] = t
        places[start[t + 1] - start[t]] += 1
    raw = np.empty(_entry(most + 2, _LANES))
    pivots = raw[-np.int64(raw.ctypes.data) // 8 % _LANES :]  # so that no vector straddles two cache lines
    work = pivots[(most + 1) * _LANES :]
    for top in range(places[0], n, _LANES):
        used = min(_LANES, n - top)
        size = start[rows[top + used - 1] + 1] - start[rows[top + used - 1]]
        for u in range(size + 1):
            for v in range(u + 1):
                store(work, _entry(u, v), zeros(work) + (1.0 if u == v else 0.0))
        for lane in range(used):
            first = start[rows[top + lane]]
            for u in range(start[rows[top + lane] + 1] - first):
                work[_at(_entry(size, u) + lane)] = rhs[_at(first + u)]
                for v in range(u + 1):
                    work[_at(_entry(u, v) + lane)] = precision[_at(cols[_at(first + u)]), _at(cols[_at(first + v)])]
                if len(extra):
                    work[_at(_entry(u, u) + lane)] += extra[_at(first + u)]
        _sweep(work, pivots, size)
        for lane in range(used):
            first = start[rows[top + lane]]
            for u in range(start[rows[top + lane] + 1] - first):
                rhs[_at(first + u)] = work[_at(_entry(size, u) + lane)]
                variance[_at(first + u)] = -work[_at(_entry(u, u) + lane)]
                for v in range(u + 1 if len(scatter) else 0):
                    scatter[_at(cols[_at(first + v)]), _at(cols[_at(first + u)])] -= work[_at(_entry(u, v) + lane)]


@helper
def _entry(u: int, v: int) -> int:
    return ((u * (u + 1) >> 1) + v) * _LANES


@helper
def _sweep(work: Array, pivots: Array, size: int) -> None:
    """Turn J into −J⁻¹, and the last row into the solution."""
    for k in range(size):
        for u in range(size + 1):
            store(pivots, u * _LANES, load(work, _entry(max(u, k), min(u, k))))
        inverse = 1.0 / load(pivots, k * _LANES)
        for u in range(size + 1):
            factor, row = load(pivots, u * _LANES) * inverse, _entry(u, 0)
            for v in range(0, (u + 1) * _LANES, _LANES):
                store(work, row + v, load(work, row + v) - factor * load(pivots, v))
        for u in range(size + 1):
            store(work, _entry(max(u, k), min(u, k)), load(pivots, u * _LANES) * inverse)
        store(work, _entry(k, k), 0.0 - inverse)


@helper
def _at(index: int) -> np.uint64:
    """An index that Numba need not test for wrapping around."""
    return np.uint64(index)


@helper
def _factor(
    band: Array, count: int, first: Array, end: Array, offset: Array, weights: Array, rhs: Array, base: int
) -> None:
    """Eliminate forwards, leaving U above the diagonal and 1/D on it."""
    for u in range(count):
        left = rhs[_at(base + u)]
        for w in range(first[u], u):
            weight = band[_at(offset[_at(w)] + u)] * band[_at(offset[_at(w)] + w)]
            weights[_at(w)] = weight
            left -= weight * rhs[_at(base + w)]
        rhs[_at(base + u)] = left
        for v in range(u & -_LANES, end[u], _LANES):
            row = load(band, offset[u] + v)
            for w in range(first[max(u, v)], u):
                row = row - weights[_at(w)] * load(band, offset[_at(w)] + v)
            store(band, offset[u] + v, row)
        band[_at(offset[u] + u)] = 1.0 / band[_at(offset[u] + u)]


@helper
def _invert(
    band: Array, count: int, end: Array, offset: Array, weights: Array, rhs: Array, noise: Array, variance: Array,
    base: int,
) -> None:  # fmt: skip
    """Substitute backwards, and replace the factor by the band of the inverse."""
    for u in range(count - 1, -1, -1):
        own = band[_at(offset[u] + u)]
        value = own * rhs[_at(base + u)] + (np.sqrt(own) * noise[base + u] if len(noise) else 0.0)
        for w in range(u + 1, end[u]):
            weight = -own * band[_at(offset[u] + w)]
            weights[_at(w)] = weight
            value += weight * rhs[_at(base + w)]
        rhs[_at(base + u)] = value
        for v in range((u + 1) & -_LANES, end[u], _LANES):
            row = zeros(band)
            for w in range(end[u] - 1, u, -1):
                row = row + weights[_at(w)] * load(band, offset[_at(w)] + v)
            store(band, offset[u] + v, row)
        for w in range(u + 1, end[u]):
            covariance = band[_at(offset[u] + w)]
            band[_at(offset[_at(w)] + u)] = covariance
            own += weights[_at(w)] * covariance
        band[_at(offset[u] + u)] = own
        variance[_at(base + u)] = own
