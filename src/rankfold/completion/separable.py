"""An array as a Gaussian whose covariance is a Kronecker product, with one learned matrix for each axis.

This is a Tucker model with its core integrated out. In the eigenvectors of those matrices the prior is diagonal, with
variances λ. Scattered entries tell of each coefficient as if it had been seen once, under a noise τ that has a closed
form. That gives a preconditioner for the posterior mean, and MacKay's update for the covariances. The approximation
fails where whole fibres are missing, so hidden cells end the fit and the caller judges it. Each slice has a noise
level, by which it is divided. Variances here are in units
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
from rankfold.data.entries.grouped import standard_units

_LONGEST = 2000  # the sum of the axes' lengths, which is the work for each cell
_LINKED = 0.8  # of the pairs of slices
_FIRST_NOISE, _FIRST_FLOOR = 0.5, 0.1  # the second of an axis's eigenvalues, which average 1
_LEAST_NOISE = 0.03  # as a share of a left-out entry's variance; less predicts no better, and slows the solves
_ROUNDING = 1e-7  # the least noise that solves in float32 can heed
_MOST_GAIN = 4  # of an eigenvalue in a sweep; more comes of an unfinished solve
_TURN = 0.5  # of a full step on eigenvectors and levels, since all axes move at once
_PRIOR_COEFFICIENTS, _PRIOR_ENTRIES = 3, 30  # imagined ones, which confirm an eigenvalue; and an eigenvector or a level
_FEWEST_STEPS, _MOST_STEPS, _ACCURACY = 4, 40, 0.07  # of conjugate gradients; the last in left-out deviations
_SETTLED = 0.98  # of the misses on hidden cells, in two sweeps
_PRECISE = 0.02  # a miss below this may be the prior's doing, and the data exact
_MOST_SWEEPS, _LAST_SWEEPS = 30, 4  # without the hidden cells, and then with them
_FAINT = 0.01  # of the noise that a direction can absorb


def suits(seen: Array) -> bool:
    """Whether a sweep is cheap, and each axis's covariance shows in enough fibres, for most pairs of slices."""
    if max(seen.shape) ** 2 > seen.size or sum(seen.shape) > _LONGEST:
        return False
    slices = (_along(seen.astype(np.float32), axis) for axis in range(seen.ndim))
    return all(np.mean(pattern @ pattern.T > 0) > _LINKED for pattern in slices)


class _Model(NamedTuple):
    bases: list[Array]
    spectra: list[Array]
    noise: float
    levels: list[Array]
    """Of the noise in each slice, along each axis. The rest is of the array divided by their outer product."""
    mean: Array


class Separable:
    """A `Solver`, whose estimate is the posterior mean as this wide `unfolding`. It stalls if the data may be exact."""

    def __init__(self, array: Array, weights: Array | None, hidden: Array, unfolding: Unfolding) -> None:
        self._unfolding, self._hidden, seen = unfolding, np.flatnonzero(hidden), ~np.isnan(array)
        values = array[seen].astype(float)
        self._centre, spread = standard_units(values)
        self._unit = spread or abs(self._centre) or 1.0
        self._values, self._all_weights = np.zeros((2, *array.shape), np.float32)
        self._values[seen] = (values - self._centre) / self._unit
        self._all_weights[seen] = 1 if weights is None else weights[seen] / weights[seen].mean()
        self._take(self._all_weights * ~hidden)
        spectra, bases = zip(*(self._first_axis(axis) for axis in range(array.ndim)), strict=True)
        levels = [np.ones(length) for length in array.shape]
        self._best = self._next = _Model(list(bases), list(spectra), _FIRST_NOISE, levels, np.zeros_like(self._values))
        self._misses, self._last_blur, self._judged = [np.inf] * 2, 1.0, 0.0

    def reveal(self) -> None:
        """A last few steps fit the hidden cells too, from the model that did best without them."""
        self._take(self._all_weights)
        self._next, self._misses, self._judged = self._best, [], min(self._misses) + _ROUNDING

    def residuals(self) -> Array:
        """Weighted, and 0 in the gaps."""
        return self._weights * (self._values - self._best.mean) / _outer(self._best.levels)

    def step(self) -> Step:
        model = self._next
        variances, scales = _outer(model.spectra).clip(1e-20), _outer(model.levels)
        blur, left_out = self._blur(variances, model.noise)
        mean, core = self._posterior_mean(model, scales, variances, left_out)
        errors = self._values - mean
        squares, miss = self._weights * (errors / scales) ** 2, np.abs(errors.flat[self._hidden]).mean()
        residual = math.sqrt(np.vdot(errors, self._weights * errors) / self._count) / math.hypot(
            1, self._centre / self._unit
        )
        # With no cell hidden, a step is trusted if it changes the answer by less than the answer was seen to miss.
        if np.abs(mean - self._best.mean).mean() < self._judged if self._judged else miss < min(self._misses):
            self._best = model._replace(mean=mean)
        self._misses.append(miss)
        if not (reason := self._stop_reason()):
            share = np.clip(float(squares.sum()) / self._count / model.noise, _LEAST_NOISE, 1)
            noise = max(float(share) * left_out, _ROUNDING)
            whitened, determined = core / np.sqrt(variances), variances / (variances + blur)
            axes = (
                _learned(model, axis, whitened, determined, squares, self._counts[axis]) for axis in range(mean.ndim)
            )
            bases, spectra, levels = map(list, zip(*axes, strict=True))
            self._next = _Model(bases, spectra, noise, levels, mean)
        return Step(residual, min(self._unfolding.shape), reason)

    def estimate(self) -> Estimate:
        matrix = self._unfolding.of(self._best.mean).T.astype(float)
        energies, axes = np.linalg.eigh(matrix.T @ matrix)
        axes = axes[:, energies > _FAINT * self._best.noise * sum(matrix.shape)]
        long = np.column_stack([np.full(len(matrix), self._centre), matrix @ axes * self._unit])
        short, root = np.column_stack([np.ones(len(axes)), axes]), math.sqrt(self._unit)
        return Estimate(short * root, long / root, math.sqrt(self._best.noise) * self._unit)

    def _stop_reason(self) -> StopReason | None:
        misses = self._misses
        if self._judged:
            return StopReason.NOISE_FLOOR if len(misses) == _LAST_SWEEPS else None
        if misses[-1] < _SETTLED * misses[-3] and len(misses) < _MOST_SWEEPS:
            return None
        return StopReason.NOISE_FLOOR if min(misses) > _PRECISE else StopReason.STALLED

    def _take(self, weights: Array) -> None:
        given = weights[weights > 0]
        self._weights, self._count, self._sample = weights, len(given), given[:: 1 + len(given) // 1000]
        self._counts = [_slice_sums(weights > 0, axis) for axis in range(weights.ndim)]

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

    def _posterior_mean(self, model: _Model, scales: Array, variances: Array, left_out: float) -> tuple[Array, Array]:
        """In cells and in the eigenvectors, by preconditioned conjugate gradients from the model's last mean."""
        into = [basis.astype(np.float32) for basis in model.bases]
        back, mean, damping = [basis.T for basis in into], model.mean / scales, model.noise / variances
        density, core = self._count / mean.size, _mode_products(mean, into)
        pull, scaling = _mode_products(self._weights * (self._values / scales - mean), into), 1 / (density + damping)
        direction, before = np.zeros_like(core), math.inf
        for count in range(1, _MOST_STEPS + 1):
            gradient = pull - damping * core
            if not (energy := float(np.vdot(gradient, scaled := scaling * gradient))) > 0:
                break
            direction, before = scaled + energy / before * direction, energy
            change = _mode_products(direction, back)
            product = _mode_products(self._weights * change, into)
            length = energy / float(np.vdot(direction, product + damping * direction))
            core += length * direction
            mean += length * change
            pull -= length * product
            if count >= _FEWEST_STEPS and length**2 * np.vdot(change, change) < _ACCURACY**2 * left_out * mean.size:
                break
        # One more step, in a form that leaves no remainder in coefficients that the prior all but forbids.
        return mean * scales, scaling * (density * core + pull)


def _learned(
    model: _Model, axis: int, whitened: Array, determined: Array, squares: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """An axis's next basis, spectrum and levels.

    `whitened` has the coefficients over their prior deviations, and `determined` how far the data determine each. An
    eigenvalue follows the ratio of the two, less the other axes' part of the common change. An eigenvector turns toward
    the weaker ones whose coefficients covary with its own. A level follows its slice's residuals, against those due.
    """
    basis, fibres = model.bases[axis], _along(whitened, axis)
    scatter, shares = fibres @ fibres.T, _slice_sums(determined, axis)
    energies, expected = np.diag(scatter) + _PRIOR_COEFFICIENTS, shares + _PRIOR_COEFFICIENTS
    turn = np.eye(len(basis)) + _TURN * np.triu(scatter, 1) / (np.maximum(shares, energies) + _PRIOR_ENTRIES)[:, None]
    root, gains = np.sqrt(model.spectra[axis])[:, None] * turn, (energies / expected).clip(max=_MOST_GAIN)
    gains *= np.average(gains, weights=expected) ** (1 / whitened.ndim - 1)
    found, due = _slice_sums(squares, axis), counts * (basis**2 @ (fibres.shape[1] - shares).clip(1e-3))
    due *= found.sum() / due.sum()
    prior = _PRIOR_ENTRIES * due.sum() / counts.sum() + np.finfo(float).tiny
    factors = ((found + prior) / (due + prior)) ** (_TURN / 2)
    factors /= np.exp(np.log(factors).mean())
    root = basis @ root / factors[:, None]
    spectrum, basis = np.linalg.eigh((root * gains) @ root.T)
    return basis, spectrum.clip(1e-7 * spectrum[-1]), model.levels[axis] * factors


def _outer(vectors: list[Array]) -> Array:
    return reduce(np.multiply.outer, (vector.astype(np.float32) for vector in vectors))


def _slice_sums(array: Array, axis: int) -> Array:
    return np.einsum(array, range(array.ndim), [axis], dtype=np.float32).astype(float)


def _along(array: Array, axis: int) -> Array:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _mode_products(array: Array, matrices: Sequence[Array]) -> Array:
    """Each axis times its matrix. A product takes the first axis and leaves it last, so nothing is transposed."""
    return reduce(lambda part, matrix: part.reshape(len(matrix), -1).T @ matrix, matrices, array).reshape(array.shape)
