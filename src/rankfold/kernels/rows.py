"""Passes over a block of a stream's rows: taking them in, centring them, and filling their gaps."""

import numpy as np

from rankfold.arrays import Array
from rankfold.kernels.jit import helper, kernel

LARGEST = 1e30  # in a block, so that its products stay within float32
_SURPRISING = 3.0  # a row's squared misfit per cell, in units of what the model expects
_RIDGE_TRIALS = 9


@kernel
def take_rows(rows: Array, origin: Array, gain: float, out: Array, gaps: Array) -> int:
    """out = (rows − origin) · gain, with the gaps of each row counted. Returns the first row past LARGEST, or -1."""
    for i in range(len(rows)):
        unusual = 0
        for j in range(rows.shape[1]):
            value = np.float32((rows[i, j] - origin[j]) * gain)
            out[i, j] = value
            unusual += not abs(value) < np.float32(LARGEST)
        gaps[i] = unusual
        for j in range(rows.shape[1] if unusual else 0):
            unusual -= rows[i, j] != rows[i, j]
        if unusual:
            return i
    return -1


@kernel
def weighted_sum(block: Array, weights: Array, out: Array) -> None:
    """out += weights @ block, in float64."""
    for i in range(len(block)):
        weight = weights[i]
        for j in range(block.shape[1]):
            out[j] += weight * block[i, j]


@kernel
def centre_rows(block: Array, centre: Array, roots: Array, out: Array, squares: Array) -> None:
    """out = roots[:, None] · (block − centre), and squares += the sum of each column's squares."""
    for i in range(len(block)):
        root = roots[i]
        for j in range(block.shape[1]):
            value = root * (block[i, j] - centre[j])
            out[i, j] = value
            squares[j] += np.float64(value) ** 2


@kernel
def infer_rows(rows: Array, loadings: Array, draws: Array, latent: Array, misfits: Array) -> None:
    """The posterior of z for rows = loadings @ z + noise, from the cells that are not NaN. z and noise are white.

    `latent` is the posterior mean, plus `draws` given the posterior's covariance. `misfits` holds, per row, −2 log
    likelihood as its quadratic part and its determinant. A row that the model explains badly is given more noise, in
    the amount that makes it likeliest, so that its gaps do not get wild values.
    """
    n, k = loadings.shape
    seen = np.empty((k + 1, n))
    gram, root = np.empty((k + 1, k + 1)), np.empty((k + 1, k + 1))
    for i in range(len(rows)):
        count = 0
        for j in range(n):
            if rows[i, j] == rows[i, j]:
                for a in range(k):
                    seen[a, count] = loadings[j, a]
                seen[k, count] = rows[i, j]
                count += 1
        _lower_gram(seen, count, gram)
        quadratic, determinant = _factorise(gram, 1.0, root)
        misfits[i, 0], misfits[i, 1] = quadratic, determinant
        ridge = 1.0
        if quadratic > _SURPRISING * count:
            best = count * np.log(quadratic) + determinant
            for power in range(1, _RIDGE_TRIALS):
                quadratic, determinant = _factorise(gram, 10.0**power, root)
                trial = count * np.log(quadratic) + determinant
                if trial < best - 1:
                    best, ridge = trial, 10.0**power
            _factorise(gram, ridge, root)
        for a in range(k - 1, -1, -1):
            value = root[k, a] + np.sqrt(ridge) * draws[i, a]
            for b in range(a + 1, k):
                value -= root[b, a] * latent[i, b]
            latent[i, a] = value / root[a, a]


@helper
def _lower_gram(vectors: Array, count: int, gram: Array) -> None:
    """The lower triangle of the Gram matrix of the first `count` columns, two by two to halve the loads."""
    last = len(vectors) - 1
    for a in range(0, last + 1, 2):
        for b in range(0, a + 1, 2):
            next_a, next_b = min(a + 1, last), min(b + 1, last)
            s00 = s01 = s10 = s11 = 0.0
            for j in range(count):
                s00 += vectors[a, j] * vectors[b, j]
                s01 += vectors[a, j] * vectors[next_b, j]
                s10 += vectors[next_a, j] * vectors[b, j]
                s11 += vectors[next_a, j] * vectors[next_b, j]
            gram[a, b], gram[a, next_b], gram[next_a, b], gram[next_a, next_b] = s00, s01, s10, s11


@helper
def _factorise(gram: Array, ridge: float, root: Array) -> tuple[float, float]:
    """Cholesky factor of [G + ridge·I, b; bᵀ, yᵀy]. Returns yᵀy − bᵀ(G + ridge·I)⁻¹b and log det(I + G/ridge)."""
    k, determinant, quadratic = len(gram) - 1, 0.0, 0.0
    for a in range(k + 1):
        for b in range(a + 1):
            value = gram[a, b]
            for c in range(b):
                value -= root[a, c] * root[b, c]
            if b < a:
                root[a, b] = value / root[b, b]
            elif a < k:
                root[a, a] = np.sqrt(max(value, 0.0) + ridge)
                determinant += np.log(max(value, 0.0) / ridge + 1)
            else:
                quadratic = max(value, 1e-14 * gram[k, k])
    return quadratic, determinant
