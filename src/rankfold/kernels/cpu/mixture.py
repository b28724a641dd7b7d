"""The expectation step of a mixture of Gaussians, for rows with missing cells.

Every component sees the same gaps in a row, so each lane of a vector holds a different component and none is idle.
Components come in banks of `LANES`. A bank's symmetric matrices are stored as lower triangles, row by row, with a
vector for each entry. A row with o values and m gaps costs about o²/2 + o m + m³/2 vector operations for each bank.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import load, store, zeros

LANES = 16  # float32 in a vector
NEGLIGIBLE = 0.01  # a responsibility that is not worth a row's outer product


@kernel
def invert(triangles: Array, size: int, log_determinants: Array) -> None:
    """Replace each bank's positive definite matrices by minus their inverses."""
    pivots, products = np.empty(size * LANES, np.float32), np.empty(LANES)
    for bank in range(len(triangles)):
        _sweep(triangles[bank], pivots, size, size, products, log_determinants[bank * LANES :])


@kernel
def expect(
    rows: Array, centres: Array, negated: Array, shares: Array, means: Array, variances: Array, moments: Array
) -> None:
    """`centres` is banks × columns × lanes, and `negated` has minus the precision matrices, as `invert` leaves them.

    `shares`, rows × components, comes with each component's log weight less half its log determinant, and is replaced
    by the responsibilities. Unless empty, `means` and `variances` get every component's view of each missing cell,
    and `moments` gets added the lower triangles of Σ responsibility × E[d dᵀ], for d = (row − centre, 1).
    """
    banks, p = len(centres), rows.shape[1]
    seen, gaps = np.empty(p + 1, np.int64), np.empty(p + 1, np.int64)
    work = _aligned(banks * _entry(p + 1, 0)).reshape(banks, _entry(p + 1, 0))
    offsets, pivots, whole = _aligned(p * LANES), _aligned((p + 1) * LANES), _aligned(moments.shape[2] + 1)
    products, logs = np.empty(LANES), np.empty(banks * LANES)
    cell = 0
    for t in range(len(rows)):
        row, o, m = rows[t], 0, 0
        for j in range(p):
            seen[o], gaps[m] = j, j
            m += np.isnan(row[j])
            o = j + 1 - m
        for bank in range(banks):
            for a in range(o):
                store(offsets, a * LANES, row[_at(seen[a])] - load(centres, (bank * p + seen[a]) * LANES))
            _gather(negated[bank], offsets, seen, o, gaps, m, work[bank])
            _sweep(work[bank], pivots, m, m + 1, products, logs[bank * LANES :])
        for k in range(shares.shape[1]):
            logs[k] = shares[t, k] - 0.5 * (logs[k] + work[k // LANES, _at(_entry(m, m) + k % LANES)])
        _normalise(logs, shares[t])
        for bank in range(banks if len(means) else 0):
            for u in range(m):
                place = ((cell + u) * banks + bank) * LANES
                store(means, place, load(centres, (bank * p + gaps[u]) * LANES) - load(work[bank], _entry(m, u)))
                store(variances, place, 0.0 - load(work[bank], _entry(u, u)))
        cell += m
        for k in range(len(moments)):
            if shares[t, k] > NEGLIGIBLE:
                bank, lane = k // LANES, k % LANES
                for j in range(p):
                    whole[j] = row[j] - centres[bank, j, lane]
                whole[p] = 1.0
                _add_moments(moments[k], shares[t, k], whole, p, gaps, m, work[bank], lane)


@helper
def _aligned(size: int) -> Array:
    """Zeros among which no vector straddles two cache lines."""
    raw = np.zeros(size + LANES, np.float32)
    return raw[-np.int64(raw.ctypes.data) // 4 % LANES :][:size]


@helper
def _at(index: int) -> np.uint64:
    return np.uint64(index)


@helper
def _entry(u: int, v: int) -> int:
    return ((u * (u + 1) >> 1) + v) * LANES


@helper
def _gather(negated: Array, offsets: Array, seen: Array, o: int, gaps: Array, m: int, work: Array) -> None:
    """The precision among the gaps, bordered by its products with the offsets of the values."""
    square = zeros(work)
    for a in range(o):
        corner = _entry(seen[_at(a)], 0)
        even, odd = 0.5 * load(negated, corner + seen[_at(a)] * LANES) * load(offsets, a * LANES), zeros(work)
        for b in range(0, a - 1, 2):  # two sums, so that neither waits for the last addition
            even = even + load(negated, corner + seen[_at(b)] * LANES) * load(offsets, b * LANES)
            odd = odd + load(negated, corner + seen[_at(b + 1)] * LANES) * load(offsets, (b + 1) * LANES)
        if a & 1:
            odd = odd + load(negated, corner + seen[_at(a - 1)] * LANES) * load(offsets, (a - 1) * LANES)
        square = square - (even + odd) * load(offsets, a * LANES)
    store(work, _entry(m, m), square + square)
    for u in range(m):
        gap, before, after = gaps[_at(u)], zeros(work), zeros(work)
        for a in range(gap - u):
            before = before - load(negated, _entry(gap, seen[_at(a)])) * load(offsets, a * LANES)
        for a in range(gap - u, o):
            after = after - load(negated, _entry(seen[_at(a)], gap)) * load(offsets, a * LANES)
        store(work, _entry(m, u), before + after)
        for v in range(u + 1):
            store(work, _entry(u, v), 0.0 - load(negated, _entry(gap, gaps[_at(v)])))


@helper
def _sweep(work: Array, pivots: Array, count: int, size: int, products: Array, logs: Array) -> None:
    """The sweep operator on the first `count` of `size` pivots; `logs` gets the log determinant of that part."""
    for lane in range(LANES):
        products[lane], logs[lane] = 1.0, 0.0
    for k in range(count):
        for u in range(size):
            store(pivots, u * LANES, load(work, _entry(max(u, k), min(u, k))))
        inverse = 1.0 / load(pivots, k * LANES)
        for u in range(size):
            factor, row = load(pivots, u * LANES) * inverse, _entry(u, 0)
            for v in range(0, (u + 1) * LANES, LANES):
                store(work, row + v, load(work, row + v) - factor * load(pivots, v))
        for u in range(size):
            store(work, _entry(max(u, k), min(u, k)), load(pivots, u * LANES) * inverse)
        store(work, _entry(k, k), 0.0 - inverse)
        for lane in range(LANES):
            products[lane] *= pivots[_at(k * LANES + lane)]
        if k == count - 1 or k % 32 == 31:  # before the product can overflow
            for lane in range(LANES):
                logs[lane] += np.log(products[lane])
                products[lane] = 1.0


@helper
def _normalise(logs: Array, shares: Array) -> None:
    top, total = logs[0], 0.0
    for k in range(len(shares)):
        top = max(top, logs[k])
    for k in range(len(shares)):
        logs[k] = np.exp(logs[k] - top) if logs[k] > top - 16 else 0.0
        total += logs[k]
    for k in range(len(shares)):
        shares[k] = logs[k] / total


@helper
def _add_moments(
    moments: Array, share: float, whole: Array, p: int, gaps: Array, m: int, work: Array, lane: int
) -> None:
    width = moments.shape[1]
    for u in range(m):
        whole[_at(gaps[u])] = -work[_at(_entry(m, u) + lane)]
        for v in range(u + 1):
            moments[_at(gaps[u]), _at(gaps[v])] -= share * work[_at(_entry(u, v) + lane)]
    for i in range(p + 1):
        weight = share * whole[i]
        for j in range(0, i + 1, LANES):
            store(moments, i * width + j, load(moments, i * width + j) + weight * load(whole, j))
