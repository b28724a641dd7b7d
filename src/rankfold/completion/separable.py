"""An array as a Gaussian whose covariance is a Kronecker product, with one learned matrix for each axis.

This is a Tucker model with its core integrated out. In the eigenvectors of those matrices the prior is diagonal, with
variances λ. Scattered entries tell of each coefficient as if it had been seen once, under a noise τ that has a closed
form. That gives a preconditioner for the posterior mean, and MacKay's update for the covariances. The approximation
fails where whole fibres are missing, so hidden cells end the fit and the caller judges it. Variances here are in units
of the data's.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.array_fit import Unfolding
from rankfold.core.loop import Estimate, Step, StopReason

_LONGEST = 2000  # the sum of the axes' lengths, which is the work for each cell
_FIRST_NOISE, _FIRST_FLOOR = 0.5, 0.1  # the second of an axis's eigenvalues, which average 1
_LEAST_NOISE = 0.03  # as a share of a left-out entry's variance; less predicts no better, and slows the solves
_TURN = 0.5  # of a Newton step on the eigenvectors, since all axes turn at once
_FEWEST_STEPS, _MOST_STEPS, _ACCURACY = 3, 40, 0.07  # of conjugate gradients; the last in left-out deviations
_SETTLED = 0.99  # of the misses on hidden cells, a sweep
_PRECISE = 0.02  # a miss below this may be the prior's doing, and the data exact
_MOST_SWEEPS = 30
_FAINT = 0.01  # of the noise that a direction can absorb


def suits(shape: tuple[int, ...]) -> bool:
    """Whether each axis has as many fibres as its length to learn from, and a sweep is cheap."""
    return max(shape) ** 2 <= math.prod(shape) and sum(shape) <= _LONGEST


class _Model(NamedTuple):
    bases: list[Array]
    spectra: list[Array]
    noise: float
    mean: Array


class Separable:
    """A `Solver`, whose estimate is the posterior mean as `unfolding`. It stalls if the data may be exact."""

    def __init__(self, array: Array, weights: Array | None, hidden: Array, unfolding: Unfolding) -> None:
        self.unfolding, self._hidden, seen = unfolding, np.flatnonzero(hidden), ~np.isnan(array)
        values = array[seen].astype(float)
        self._centre, size = values.mean(), np.abs(values).max() or 1.0
        self._unit = size * np.std(values / size) or size
        self._values, self._all_weights = np.zeros((2, *array.shape), np.float32)
        self._values[seen] = (values - self._centre) / self._unit
        self._all_weights[seen] = 1 if weights is None else weights[seen] / weights[seen].mean()
        self._take(self._all_weights * ~hidden)
        spectra, bases = zip(*(self._first_axis(axis) for axis in range(array.ndim)), strict=True)
        self._best = self._next = _Model(list(bases), list(spectra), _FIRST_NOISE, np.zeros_like(self._values))
        self._miss, self._last_blur, self._sweeps, self._is_revealed = np.inf, 1.0, 0, False

    def reveal(self) -> None:
        """The next step fits the hidden cells too, under the covariances that did best without them, and is the last."""
        self._take(self._all_weights)
        self._next, self._is_revealed = self._best, True

    def residuals(self) -> Array:
        """Weighted, and 0 in the gaps."""
        return self._weights * (self._values - self._best.mean)

    def step(self) -> Step:
        model, self._sweeps = self._next, self._sweeps + 1
        variances = reduce(np.multiply.outer, (spectrum.astype(np.float32) for spectrum in model.spectra)).clip(1e-20)
        blur, left_out = self._blur(variances, model.noise)
        mean, core = self._posterior_mean(model, variances, left_out)
        errors = self._values - mean
        squares, miss = np.vdot(errors, self._weights * errors) / self._count, np.abs(errors.flat[self._hidden]).mean()
        residual = math.sqrt(squares) * self._unit / math.hypot(self._unit, self._centre)
        before, reason = self._miss, None
        if self._is_revealed or miss < before:
            self._best, self._miss = model._replace(mean=mean), miss
        if self._is_revealed:
            reason = StopReason.NOISE_FLOOR
        elif not miss < _SETTLED * before or self._sweeps == _MOST_SWEEPS:
            reason = StopReason.NOISE_FLOOR if self._miss > _PRECISE else StopReason.STALLED
        else:
            noise = max(float(squares) / model.noise, _LEAST_NOISE) * left_out
            self._next = _Model(*_learned(model, core / np.sqrt(variances), variances / (variances + blur)), noise, mean)
        return Step(residual, min(self.unfolding.shape), reason)

    def estimate(self) -> Estimate:
        matrix = self.unfolding.of(self._best.mean) + self._centre / self._unit
        energies, axes = np.linalg.eigh(matrix.T @ matrix)
        kept = energies > _FAINT * self._best.noise * sum(matrix.shape)
        axes, sizes = axes[:, kept][:, ::-1], (energies[kept][::-1] / self._unit**2) ** 0.25
        return Estimate(matrix @ (axes / sizes), axes * (sizes * self._unit), math.sqrt(self._best.noise) * self._unit)

    def _take(self, weights: Array) -> None:
        given = weights[weights > 0]
        self._weights, self._count, self._sample = weights, len(given), given[:: 1 + len(given) // 1000]

    def _first_axis(self, axis: int) -> tuple[Array, Array]:
        """The covariance of two slices over the cells that they share. With few, it is that of a typical pair."""
        weights = _along(np.sqrt(self._weights), axis)
        values = weights * _along(self._values, axis)
        sums, pairs, apart = values @ values.T, weights @ weights.T, ~np.eye(len(values), dtype=bool)
        typical = np.where(apart, sums[apart].sum(dtype=float) / (pairs[apart].sum(dtype=float) or 1), 1)
        spectrum, basis = np.linalg.eigh((sums + typical) / (pairs + 1))
        return spectrum.clip(_FIRST_FLOOR), basis

    def _blur(self, variances: Array, noise: float) -> tuple[float, float]:
        """τ, and the variance of a left-out entry: the noise, and the mean of λτ/(λ + τ) that remains unknown."""
        blur, density = self._last_blur, self._count / variances.size
        for _ in range(3):
            unknown = blur * float(np.mean(variances / (variances + blur)))
            blur = 1 / (density * float(np.mean(self._sample / (noise + self._sample * unknown))))
        self._last_blur = blur
        return blur, noise + unknown

    def _posterior_mean(self, model: _Model, variances: Array, left_out: float) -> tuple[Array, Array]:
        """In cells and in the eigenvectors, by preconditioned conjugate gradients from the model's last mean."""
        into = [basis.astype(np.float32) for basis in model.bases]
        back, mean, damping = [basis.T for basis in into], model.mean.copy(), model.noise / variances
        core, scaling = _mode_products(mean, into), 1 / (self._count / mean.size + damping)
        gradient = _mode_products(self._weights * (self._values - mean), into) - damping * core
        direction = scaling * gradient
        energy = np.vdot(gradient, direction)
        for count in range(1, _MOST_STEPS + 1):
            if not energy > 0:
                break
            change = _mode_products(direction, back)
            product = _mode_products(self._weights * change, into) + damping * direction
            length = energy / np.vdot(direction, product)
            core += length * direction
            mean += length * change
            if count >= _FEWEST_STEPS and length**2 * np.vdot(change, change) < _ACCURACY**2 * left_out * mean.size:
                break
            gradient -= length * product
            before, energy = energy, np.vdot(gradient, scaled := scaling * gradient)
            direction = scaled + energy / before * direction
        return mean, core


def _learned(model: _Model, whitened: Array, determined: Array) -> tuple[list[Array], list[Array]]:
    """New bases and spectra, from the coefficients over their prior deviations and how far the data determine each.

    An eigenvalue follows the ratio of its coefficients' energy to their determined share. An eigenvector turns toward
    the weaker ones whose coefficients covary with its own. Each axis takes its share of the common change of scale.
    """
    bases, spectra, n_axes = [], [], whitened.ndim
    for axis, (basis, spectrum) in enumerate(zip(model.bases, model.spectra, strict=True)):
        fibres, identity = _along(whitened, axis), np.eye(len(basis))
        scatter = fibres @ fibres.T + identity
        shares = determined.sum(tuple(other for other in range(n_axes) if other != axis)).astype(float) + 1
        root = np.sqrt(spectrum)[:, None] * (identity + _TURN * np.triu(scatter, 1) / shares[:, None])
        gains = np.diag(scatter) / shares * (np.trace(scatter) / shares.sum()) ** (1 / n_axes - 1)
        spectrum, turn = np.linalg.eigh((root * gains) @ root.T)
        bases.append(basis @ turn)
        spectra.append(spectrum.clip(1e-7 * spectrum[-1]))
    return bases, spectra


def _along(array: Array, axis: int) -> Array:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _mode_products(array: Array, matrices: Sequence[Array]) -> Array:
    """Each axis times its matrix. A product takes the first axis and leaves it last, so nothing is transposed."""
    return reduce(lambda part, matrix: part.reshape(len(matrix), -1).T @ matrix, matrices, array).reshape(array.shape)
