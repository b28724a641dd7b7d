"""A Gaussian model of a row, or of a window of consecutive rows, fitted by damped expectation-maximisation.

The covariance is left free, so each column has its own noise, and directions fade out instead of ending at a rank.
Damping adds λI to it, which makes each sweep a step on log det(XᵀX/n + λI), the smooth stand-in for rank.
Columns that nearly repeat one another share their damping.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
from scipy.linalg import lapack

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.conditional import condition, condition_rows
from rankfold.kernels.threads import map_blocks
from rankfold.tables.blocks import Block, Blocks
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Prediction, with_fills
from rankfold.tables.rare import rare_columns, regressed

_NONE = np.empty(0)

_FIRST_DAMPING, _LEAST_DAMPING = 0.15, 1e-9
_COOLING, _MOST_DAMPING = 0.4, 0.2  # of the damping before, and of the squared error
# The damping stays above a multiple of squared error × columns / rows, which is about a ridge regression's best. The
# multiple starts high, since fills that are let go early lock into wrong values.
_FIRST_RIDGE, _RIDGE_COOLING = 2.0, 0.85
_OWN_DAMPING, _TWIN_DAMPING = 0.3, 3.0  # the share that a column never has in common, and what a perfect twin adds
_MOST_MOMENTUM = 0.9
_OVERSHOOT, _MOST_RINGING = 1.1, 200  # a rise of the error, and the sweeps for which one puts off stopping
_SETTLED = 0.004  # the relative gain in two sweeps
_LEAST_SWEEPS = 4
_MANY_ROWS = 50  # for each column, from which the hidden cells add little
_SLOW_SWEEPS, _FEW_ROWS, _ROUGH_ERROR = 9, 12, 0.03  # together, the marks of a fit that depends on its path


@dataclass
class GaussianModel:
    """`covariance` is that of a window laid flat, oldest row first, and was estimated from `count` of them."""

    mean: Array
    covariance: Array
    count: float
    lags: int = field(init=False)
    _forms: Array = field(init=False)

    def __post_init__(self) -> None:
        covariance, p, size = self.covariance, len(self.mean), len(self.covariance)
        self.lags = size // p - 1
        self._forms = np.zeros((self.lags + 1, size, size))  # for each depth, of a row given that many before it
        for depth, form in enumerate(self._forms):
            kept = slice(size - (depth + 1) * p, size)
            whitener = lapack.dtrtri(np.linalg.cholesky(covariance[kept, kept]).T)[0][:, -p:]
            form[kept, kept] = whitener @ whitener.T

    def __reduce__(self) -> tuple[type, tuple[Array, Array, float]]:
        return GaussianModel, (self.mean, self.covariance, self.count)

    @property
    def noise(self) -> Array:
        return np.diag(self._forms[-1])[-len(self.mean) :] ** -0.5

    def predict(self, scores: Array, order: RowOrder | None) -> Prediction:
        return self._posterior(scores, order, None)

    def scatter(self, scores: Array, order: RowOrder | None, rng: np.random.Generator) -> Array:
        """Drawn from a model that is itself drawn, as if fitted on another table of the same size."""
        size = len(self.covariance)
        count, root = max(self.count, 2 * size), np.linalg.cholesky(self.covariance)
        shift = (root @ rng.standard_normal(size))[-len(self.mean) :] / np.sqrt(count)
        root = root @ bartlett(np.array(count), size, rng)
        other = GaussianModel(self.mean + shift, root @ root.T / count, count)
        mean, variance = self.predict(scores, order)
        return (other.draw(scores, order, rng) - mean) / np.sqrt(variance * (1 + size / count))

    def draw(self, scores: Array, order: RowOrder | None, rng: np.random.Generator) -> Array:
        """The missing cells, jointly at random under this very model."""
        return self._posterior(scores, order, rng).mean

    def residuals(self, filled: Array) -> Array:
        return (filled - self.mean) @ (self._forms[0] / np.diag(self._forms[0]))

    def deviations(self, units: Array) -> Array:
        return np.sqrt(np.linalg.eigvalsh(self.covariance / np.outer(units, units))[::-1].clip(0))

    def solve(
        self, block: Block, noise: Array = _NONE, scatter: Array | None = None, sites: tuple[Array, Array] | None = None
    ) -> Prediction:
        """The block's missing cells, as offsets from the mean. Adds their covariances to the upper `scatter`.

        For single rows, `sites` are a Gaussian factor on each cell: its precision, and that times its mean.
        """
        lags, (n, p) = self.lags, block.missing.shape
        windows = block.windows(self.mean, 0.0)
        terms = windows @ self._forms[-1]
        for shallow in range(lags):
            rows = np.flatnonzero(block.depth == shallow)
            terms[rows] = windows[rows] @ self._forms[shallow]
        gradient = terms[:, lags * p :]
        for lag in range(1, min(lags + 1, n)):
            gradient[:-lag] += terms[lag:, (lags - lag) * p : (lags - lag + 1) * p]
        rhs, variance = -gradient.take(block.cells), np.empty(len(block.cells))
        scatter = np.empty((0, 0)) if scatter is None else scatter
        if lags or len(noise):
            condition(block.missing, block.depth, self._forms, rhs, noise, variance, scatter)
        else:
            rhs += sites[1] if sites else 0
            condition_rows(
                block.cols, block.starts, self._forms[0], sites[0] if sites else _NONE, rhs, variance, scatter
            )
        return Prediction(rhs, variance)

    def _posterior(self, scores: Array, order: RowOrder | None, rng: np.random.Generator | None) -> Prediction:
        blocks = Blocks(scores, order, self.lags)
        noise = _NONE if rng is None else rng.standard_normal(blocks.n_missing)

        def posterior(block: Block) -> Prediction:
            offsets, variance = self.solve(block, noise[block.span])
            return Prediction(offsets + self.mean[block.cols], variance)

        return Prediction(*map(blocks.join, zip(*map_blocks(posterior, blocks.parts), strict=True)))


class GaussianTrial:
    """Lowers the damping sweep by sweep, and keeps the model under which `judge` gave the fills the least error.

    A row with directions of its own teaches the model its own fills, so plain EM creeps; the fills get momentum.
    """

    def __init__(
        self,
        scores: Array,
        order: RowOrder,
        judge: Callable[[Array], float],
        *,
        lags: int = 0,
        fills: Array | None = None,
        damping: float = _FIRST_DAMPING,
    ) -> None:
        self._order, self._judge, self._lags, self._cold = order, judge, lags, fills is None
        self._lay_out(scores)
        self.model = self._start(0.0 if fills is None else fills, damping)
        start = self._blocks.join(self._fills)
        self.prediction, self.error, self._damping = Prediction(start, np.ones(len(start))), np.inf, damping
        self._path: list[tuple[float, float]] = []  # the momentum and damping of each sweep that led to the model

    @property
    def damping(self) -> float:
        """That of `model`."""
        return self._path[-1][1] if self._path else self._damping

    def sweeps(self) -> Iterator[None]:
        model, damping, streak = self.model, self._damping, 0
        path: list[tuple[float, float]] = []
        errors: list[float] = []
        while True:
            momentum = min(streak / (streak + 2), _MOST_MOMENTUM)
            prediction, mean, covariance = self._sweep(model, momentum)
            errors.append(self._judge(prediction.mean))
            if errors[-1] <= self.error:
                self.model, self.prediction, self.error, self._path = model, prediction, errors[-1], path.copy()
            yield
            if (
                len(errors) >= _LEAST_SWEEPS
                and self.error >= (1 - _SETTLED) * min(errors[:-2])
                and not self._rings(errors)
            ):
                return
            streak = 0 if self._rings(errors[-2:]) else streak + 1
            # Deep in an outage the error says little about the noise from one row to the next.
            squared = min(self.error**2, np.mean(model.noise**2)) if self._lags else self.error**2
            ridge = _FIRST_RIDGE * _RIDGE_COOLING ** len(errors) * len(covariance) / model.count
            wanted = max(min(_COOLING * damping, _MOST_DAMPING * squared), ridge * squared)
            damping = max(min(wanted, damping), _LEAST_DAMPING)
            path.append((momentum, damping))
            model = self._damped(mean, covariance, damping)

    def refit(self, scores: Array) -> Iterator[None]:
        """Learn from the cells that were hidden: where the path matters, by taking it again."""
        few_rows = self._count < _FEW_ROWS * len(self.model.covariance)
        if not (self._cold and few_rows and len(self._path) >= _SLOW_SWEEPS and self.error > _ROUGH_ERROR):
            yield from self.touch_up(scores)
            return
        self._lay_out(scores)
        model = self._start(0.0, self._damping)
        for momentum, damping in self._path + self._path[-1:] * _SLOW_SWEEPS:
            model = self._damped(*self._sweep(model, momentum)[1:], damping)
            yield
        self.model = model

    def touch_up(self, scores: Array) -> Iterator[None]:
        """Learn from the cells that were hidden by a sweep or two."""
        self._lay_out(scores)
        for _ in range(1 if self._count > _MANY_ROWS * len(self.model.covariance) else 2):
            self.model = self._damped(*self._sweep(self.model, 0.0)[1:], self.damping)
            yield

    @staticmethod
    def _rings(errors: list[float]) -> bool:
        """Whether momentum has just overshot, which raises the error far more than a step of overfitting does."""
        return (
            any(later > _OVERSHOOT * earlier for earlier, later in pairwise(errors[-3:]))
            and len(errors) < _MOST_RINGING
        )

    def _lay_out(self, scores: Array) -> None:
        self._scores, self._blocks = scores, Blocks(scores, self._order, self._lags)
        self._rare = rare_columns(scores) & (not self._lags)
        self._count = np.count_nonzero(~np.isnan(scores)) / scores.shape[1]

    def _start(self, fills: Array | float, damping: float) -> GaussianModel:
        self._fills, zero = self._blocks.split(fills), np.zeros(self._blocks.parts[0].scores.shape[1])
        parts = [_moments(block, zero, part) for block, part in zip(self._blocks.parts, self._fills, strict=True)]
        mean, covariance = _pooled(parts, zero)
        if self._cold:  # zeros in the gaps would make a gappy column look steady
            np.fill_diagonal(covariance, np.diag(covariance).clip(1))
        return self._damped(mean, covariance, damping)

    def _sweep(self, model: GaussianModel, momentum: float) -> tuple[Prediction, Array, Array]:
        """The prediction under `model`, and the mean and covariance that it implies."""

        def expect(index: int) -> tuple[Array, Array, _Moments]:
            block, scatter = self._blocks.parts[index], np.zeros(model.covariance.shape)
            offsets, variance = model.solve(block, scatter=scatter)
            fills = offsets + model.mean[block.cols]
            if momentum:
                offsets += momentum * (fills - self._fills[index])
            gap_covariance = scatter + scatter.T
            gap_covariance.flat[:: len(gap_covariance) + 1] = scatter.diagonal()
            return fills, variance, _moments(block, model.mean, offsets, gap_covariance)

        fills, variances, parts = zip(*map_blocks(expect, range(len(self._blocks.parts))), strict=True)
        self._fills = list(fills)
        prediction, moments = (
            Prediction(self._blocks.join(fills), self._blocks.join(variances)),
            _pooled(parts, model.mean),
        )
        if self._rare.any():
            filled, gap_covariance = (
                with_fills(self._scores, prediction.mean),
                with_fills(0 * self._scores, prediction.variance),
            )
            moments = regressed(*moments, self._rare, ~np.isnan(self._scores), filled, gap_covariance)
        return prediction, *moments

    def _damped(self, mean: Array, covariance: Array, damping: float) -> GaussianModel:
        # A window's twins are its own past.
        shape = np.eye(len(covariance)) if self._lags else _damping_shape(covariance)
        return GaussianModel(mean, covariance + damping * shape, self._count)


_Moments = tuple[int, Array, Array]


def bartlett(freedom: Array, size: int, rng: np.random.Generator) -> Array:
    """For each of these degrees of freedom, the lower Cholesky factor of a standard Wishart matrix."""
    diagonal = rng.chisquare(freedom[..., None] - np.arange(size)) ** 0.5
    return np.tril(rng.standard_normal((*freedom.shape, size, size)), -1) + diagonal[..., None] * np.eye(size)


def _damping_shape(covariance: Array) -> Array:
    """The shape of the damping: the identity, except that near twins get more, and get it together.

    What a fit has yet to learn of such columns is mostly common to them. An odd power of each correlation keeps its
    sign, leaves only the near twins, and is positive semidefinite by Schur's product theorem.
    """
    inverse = np.maximum(covariance.diagonal(), 1e-12) ** -0.5
    shape = covariance * inverse * inverse[:, None]
    for _ in range(2):
        shape *= shape * shape
    np.fill_diagonal(shape, 0)
    shared = 1 - _OWN_DAMPING + _TWIN_DAMPING * np.abs(shape).max(1)
    shape *= (sizes := np.sqrt(shared)) * sizes[:, None]
    np.fill_diagonal(shape, _OWN_DAMPING + shared)
    return shape


def _moments(block: Block, mean: Array, offsets: Array, gap_covariance: Array | float = 0.0) -> _Moments:
    windows = block.windows(mean, offsets)
    whole = windows[block.depth == block.lags] if block.lags else windows
    return len(whole), np.ones(len(whole)) @ whole, whole.T @ whole + gap_covariance


def _pooled(parts: Sequence[_Moments], mean: Array) -> tuple[Array, Array]:
    count, total, scatter = (reduce(add, side) for side in zip(*parts, strict=True))
    shift = total / count
    return mean + shift[-len(mean) :], scatter / count - shift[:, None] * shift
