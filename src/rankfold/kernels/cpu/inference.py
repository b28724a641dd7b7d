"""Filling the gaps in rows that follow mean + deviation · (loadings @ z + noise), where z and the noise are white.

Each row needs the Cholesky factor of [G + ridge·I, b; bᵀ, yᵀy], with G = WᵀW and b = Wᵀy over its usable cells. Only
the first k rows of its upper triangle are held, padded to whole vectors, with b in column k.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.jit import helper, kernel
from rankfold.kernels.cpu.lanes import lane_count, load, store, zeros

_SURPRISING = 3.0  # a row's squared misfit per cell, in units of what the model expects
_RIDGE_TRIALS = 9


@kernel
def fill_rows(
    rows: Array, columns: Array, loadings: Array, whole_gram: Array, draws: Array, out: Array, misfits: Array
) -> None:
    """out = rows, with the posterior mean in each gap, moved by `draws` given the posterior's covariance.

    `columns` holds each column's mean, 1/deviation (0 if it never varied), log deviation, reach (a cell further
    than that from the mean is a spike, and is not used), and the least and greatest fill. `loadings` has a spare
    column, and `whole_gram` is over all its rows. `misfits` gets, per row, the cells used, and −2 log likelihood as
    its quadratic part and the rest.

    A row that the model explains badly is given more noise, in the amount that makes it likeliest, so that its gaps
    do not get wild values.
    """
    (n, width), k = loadings.shape, len(whole_gram)
    mean, gains, logs, reach = columns[0], columns[1], columns[2], columns[3]
    white, used, unused = np.empty(n), np.empty(n, np.int64), np.empty(n, np.int64)
    gram, root, latent = np.empty((k, width)), np.empty((k, width)), np.zeros(width)
    for i in range(len(rows)):
        row, count, squares, spread = rows[i], 0, 0.0, 0.0
        for j in range(n):
            usable = (gains[j] > 0) & (abs(row[j] - mean[j]) <= reach[j])
            value = (row[j] - mean[j]) * gains[j] if usable else 0.0
            white[count], used[count], unused[j - count] = value, j, j
            count, squares, spread = count + usable, squares + value * value, spread + usable * logs[j]
        if 2 * count > n:
            _gram(loadings, unused[: n - count], whole_gram, 1.0, -1.0, gram)
        else:
            _gram(loadings, used[:count], whole_gram, 0.0, 1.0, gram)
        _combine(loadings, used[:count], white, latent)
        for a in range(k):
            gram[a, k] = latent[a]

        ridge, best, trials = 1.0, np.inf, 1
        for trial in range(_RIDGE_TRIALS + 1):  # the likeliest ridge comes last, to leave its factor in `root`
            tried = 10.0**trial if trial < trials else ridge
            quadratic, determinant = _factorise(gram, squares, tried, root)
            if not trial:
                misfits[i, 0], misfits[i, 1], misfits[i, 2] = count, quadratic, determinant + 2 * spread
                if quadratic <= _SURPRISING * count:
                    break
                trials = _RIDGE_TRIALS
            deviance = count * np.log(quadratic) + determinant
            if deviance < best - 1:
                best, ridge = deviance, tried

        latent[:] = 0
        for a in range(k - 1, -1, -1):
            latent[a] = (root[a, k] + np.sqrt(ridge) * draws[i, a] - _dot(root[a, a:k], latent[a:k])) / root[a, a]
        for j in range(n):
            out[i, j] = row[j]
        for j in unused[: n - count]:
            if row[j] != row[j]:
                value = mean[j] + (_dot(loadings[j], latent) / gains[j] if gains[j] else 0.0)
                out[i, j] = min(max(value, columns[4, j]), columns[5, j])


@helper
def _dot(x: Array, y: Array) -> float:
    total = 0.0
    for a in range(len(x)):
        total += x[a] * y[a]
    return total


@helper
def _combine(loadings: Array, cells: Array, weights: Array, out: Array) -> None:
    for lane in range(0, len(out), lane_count(out)):
        even, odd = zeros(out), zeros(out)
        for at in range(len(cells)):
            even, odd = odd + weights[at] * load(loadings, cells[at] * len(out) + lane), even
        store(out, lane, even + odd)


@helper
def _gram(loadings: Array, cells: Array, whole: Array, share: float, sign: float, out: Array) -> None:
    """out = share · whole + sign · the Gram matrix of these rows of `loadings`, four of its own rows at a time."""
    (k, width), lanes = out.shape, lane_count(out)
    for a in range(0, k, 4):
        for lane in range(a // lanes * lanes, width, lanes):
            s0 = s1 = s2 = s3 = zeros(out)
            for cell in cells:
                j = np.uint64(cell)
                part = load(loadings, cell * width + lane)
                s0, s1 = s0 + loadings[j, np.uint64(a)] * part, s1 + loadings[j, np.uint64(a + 1)] * part
                s2, s3 = s2 + loadings[j, np.uint64(a + 2)] * part, s3 + loadings[j, np.uint64(a + 3)] * part
            sums = s0, s1, s2, s3
            for b in range(a, min(a + 4, k)):
                store(out, b * width + lane, share * load(whole, b * width + lane) + sign * sums[b - a])


@helper
def _factorise(gram: Array, squares: float, ridge: float, root: Array) -> tuple[float, float]:
    """Returns yᵀy − bᵀ(G + ridge·I)⁻¹b and log det(I + G/ridge)."""
    (k, width), lanes = gram.shape, lane_count(gram)
    quadratic, determinant, product = squares, 0.0, 1.0
    for a in range(k):
        first = a // lanes * lanes
        for lane in range(first, width, lanes):
            even, odd = load(gram, a * width + lane), zeros(gram)
            for c in range(a):
                even, odd = odd - root[c, np.uint64(a)] * load(root, c * width + lane), even
            store(root, a * width + lane, even + odd)
        pivot = max(root[a, a], 0.0) + ridge
        gain = 1 / np.sqrt(pivot)
        for lane in range(first, width, lanes):
            store(root, a * width + lane, gain * load(root, a * width + lane))
        root[a, a] = gain * pivot
        quadratic -= root[a, k] ** 2
        product *= pivot / ridge
        if product > 1e200:
            determinant, product = determinant + np.log(product), 1.0
    return max(quadratic, 1e-14 * squares), determinant + np.log(product)
