"""A Gaussian model of a row, or of a window of consecutive rows, fitted by damped expectation-maximisation.

The covariance is left free, so each column has its own noise, and directions fade out instead of ending at a rank.
Damping adds λI to it, which makes each sweep a step on log det(XᵀX/n + λI), the smooth stand-in for rank.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from rankfold.arrays import Array
from rankfold.kernels.conditional import condition
from rankfold.kernels.threads import map_blocks
from rankfold.tables.order import Grid, RowOrder
from rankfold.tables.predictor import Belief

_NO_NOISE = np.empty(0)
_BLOCK_CELLS = 40_000
_LEAST_STRETCH, _OVERLAP = 2048, 128  # rows; a long series is cut into stretches, each of which sees a little beyond

_FIRST_DAMPING, _LEAST_DAMPING = 0.15, 1e-9
_COOLING = 0.4
_RIDGE = 0.1  # the damping goes no lower than this × squared error × columns / rows, a ridge regression's optimum
_MOST_MOMENTUM = 0.9
_SETTLED = 0.004  # the relative gain in two sweeps
_LEAST_SWEEPS = 4


class Gaussian:
    """`covariance` is that of a window laid flat, oldest row first, and was estimated from `count` of them."""

    def __init__(self, mean: Array, covariance: Array, count: float) -> None:
        self.mean, self.covariance, self.count = mean, covariance, count
        p, size = len(mean), len(covariance)
        self.lags = size // p - 1
        self._forms = np.zeros((self.lags + 1, size, size))  # for each depth, of a row given that many before it
        for depth, form in enumerate(self._forms):
            kept = slice(size - (depth + 1) * p, size)
            whitener = lapack.dtrtri(np.linalg.cholesky(covariance[kept, kept]).T)[0][:, -p:]
            form[kept, kept] = whitener @ whitener.T

    def predict(self, scores: Array, order: RowOrder | None) -> Belief:
        return self._believe(scores, order, None)

    def scatter(self, scores: Array, order: RowOrder | None, rng: np.random.Generator) -> Array:
        """Drawn from a model that is itself drawn, as if fitted on another table of the same size."""
        size = len(self.covariance)
        count, root = max(self.count, 2 * size), np.linalg.cholesky(self.covariance)
        bartlett = np.tril(rng.standard_normal((size, size)), -1) + np.diag(
            rng.chisquare(count - np.arange(size)) ** 0.5
        )
        shift = (root @ rng.standard_normal(size))[-len(self.mean) :] / np.sqrt(count)
        root = root @ bartlett
        other = Gaussian(self.mean + shift, root @ root.T / count, count)
        mean, variance = self.predict(scores, order)
        return (other._believe(scores, order, rng).mean - mean) / np.sqrt(variance * (1 + size / count))

    def residuals(self, filled: Array) -> Array:
        return (filled - self.mean) @ (self._forms[0] / np.diag(self._forms[0]))

    def deviations(self) -> Array:
        return np.sqrt(np.linalg.eigvalsh(self.covariance)[::-1].clip(0))

    def solve(self, block: "Block", noise: Array = _NO_NOISE, scatter: Array | None = None) -> Belief:
        """The block's missing cells, as offsets from the mean. Adds their covariances to the upper `scatter`."""
        lags, (n, p) = self.lags, block.missing.shape
        windows = block.windows(self.mean, 0.0)
        pulls = windows @ self._forms[-1]
        for shallow in range(lags):
            rows = np.flatnonzero(block.depth == shallow)
            pulls[rows] = windows[rows] @ self._forms[shallow]
        gradient = pulls[:, lags * p :]
        for lag in range(1, min(lags + 1, n)):
            gradient[:-lag] += pulls[lag:, (lags - lag) * p : (lags - lag + 1) * p]
        pull, variance = -gradient.take(block.cells), np.empty(len(block.cells))
        scatter = np.empty((0, 0)) if scatter is None else scatter
        condition(block.missing, block.depth, self._forms, pull, noise, variance, scatter)
        return Belief(pull, variance)

    def _believe(self, scores: Array, order: RowOrder | None, rng: np.random.Generator | None) -> Belief:
        grid = order.grid if order and self.lags else None
        spread = grid.spread(scores, np.nan) if grid else scores
        blocks = cut(spread, grid, self.lags)
        noise = _NO_NOISE if rng is None else rng.standard_normal(blocks[-1].first + len(blocks[-1].cells))

        def believe(block: Block) -> Belief:
            offsets, variance = self.solve(block, noise[block.first : block.first + len(block.cells)])
            return Belief((offsets + self.mean[block.cols])[block.own], variance[block.own])

        return _joined(map_blocks(believe, blocks), _real(scores, spread, grid))


class Block(NamedTuple):
    """Consecutive rows that are solved together."""

    scores: Array
    missing: Array
    depth: Array
    """How many earlier rows are in each row's window."""
    lags: int
    cells: Array
    """The flat positions of the missing cells."""
    cols: Array
    first: int
    """How many missing cells of the table come before these."""
    own: slice
    """Those of `cells` that are not in an overlap with another block."""

    def windows(self, mean: Array, offsets: Array | float) -> Array:
        """Each row less the mean, after the `lags` rows before it, with these values in the gaps."""
        n, p = self.scores.shape
        padded = np.zeros((self.lags + n, p))
        np.subtract(self.scores, mean, out=padded[self.lags :]).reshape(-1)[self.cells] = offsets
        return np.hstack([padded[lag : lag + n] for lag in range(self.lags + 1)]) if self.lags else padded


def cut(scores: Array, grid: Grid | None, lags: int) -> list[Block]:
    """A series is cut at places counted from its own start, so that its fills do not depend on other series."""
    (n, p), missing = scores.shape, np.isnan(scores)
    length = max(_BLOCK_CELLS // p, 4 * (lags + 1) * p, _LEAST_STRETCH * bool(lags))
    run = grid.run if grid else np.zeros(n, int)
    starts = [0]
    if n > length:
        places = np.flatnonzero(run % length == 0)
        starts = places[(np.diff(places // length, prepend=-1) > 0) | (run[places] > 0)].tolist()
    blocks, passed = [], 0
    for start, end in zip(starts, [*starts[1:], n], strict=True):
        rows = slice(start - _OVERLAP * bool(run[start]), end + _OVERLAP * bool(end < n and run[end]))
        cells = np.flatnonzero(missing[rows])
        low, high = cells.searchsorted([(start - rows.start) * p, (end - rows.start) * p]).tolist()
        depth = np.minimum(run[rows], np.arange(len(run[rows]))).clip(max=lags)
        blocks.append(Block(scores[rows], missing[rows], depth, lags, cells, cells % p, passed - low, slice(low, high)))
        passed += high - low
    return blocks


def _real(scores: Array, spread: Array, grid: Grid | None) -> Array | slice:
    """Which of the grid's missing cells are the table's, and not in a row that stands for a skipped time."""
    return grid.spread(np.isnan(scores), False)[np.isnan(spread)] if grid and spread is not scores else slice(None)


def _joined(parts: list[Belief], chosen: Array | slice) -> Belief:
    return Belief(*(np.concatenate(side)[chosen] for side in zip(*parts, strict=True)))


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
        self._order, self._judge, self._lags = order, judge, lags
        self._lay_out(scores)
        p = scores.shape[1]
        start = np.zeros(self._blocks[-1].first + len(self._blocks[-1].cells))
        if fills is not None:
            start[self._real] = fills
        self._fills = [start[block.first : block.first + len(block.cells)] for block in self._blocks]
        size = (lags + 1) * p
        parts = [_moments(block, np.zeros(p), part, np.zeros((size, size))) for block, part in self._pairs()]
        mean, covariance = _pooled(parts, np.zeros(p))
        np.fill_diagonal(covariance, np.diag(covariance).clip(1))
        self.model = self._damped(mean, covariance, damping)
        self.error, self.damping = np.inf, damping
        self.belief = Belief(start[self._real], np.ones(len(start))[self._real])

    def sweeps(self) -> Iterator[None]:
        model, damping, errors = self.model, self.damping, []
        while True:
            belief, mean, covariance = self._sweep(model, min(len(errors) / (len(errors) + 3), _MOST_MOMENTUM))
            if (error := self._judge(belief.mean)) <= self.error:
                self.model, self.belief, self.error, self.damping = model, belief, error, damping
            errors.append(self.error)
            yield
            if len(errors) >= _LEAST_SWEEPS and errors[-1] >= (1 - _SETTLED) * errors[-3]:
                return
            least = _RIDGE * self.error**2 * len(covariance) / model.count
            damping = max(_COOLING * damping, min(least, damping), _LEAST_DAMPING)
            model = self._damped(mean, covariance, damping)

    def refit(self, scores: Array) -> Iterator[None]:
        """Learn from the cells that were hidden, at the damping that they chose."""
        self._lay_out(scores)
        for _ in range(2):
            self.model = self._damped(*self._sweep(self.model, 0.0)[1:], self.damping)
            yield

    def _lay_out(self, scores: Array) -> None:
        grid = self._order.grid if self._lags else None
        spread = grid.spread(scores, np.nan) if grid else scores
        self._blocks, self._real = cut(spread, grid, self._lags), _real(scores, spread, grid)
        self._count = 1 + np.count_nonzero(~np.isnan(scores)) / scores.shape[1]

    def _pairs(self) -> list[tuple[Block, Array]]:
        return list(zip(self._blocks, self._fills, strict=True))

    def _sweep(self, model: Gaussian, momentum: float) -> tuple[Belief, Array, Array]:
        def expect(index: int) -> tuple[Array, Belief, _Moments]:
            block, scatter = self._blocks[index], np.zeros_like(model.covariance)
            offsets, variance = model.solve(block, scatter=scatter)
            fills = offsets + model.mean[block.cols]
            if momentum:
                offsets += momentum * (fills - self._fills[index])
            return fills, Belief(fills[block.own], variance[block.own]), _moments(block, model.mean, offsets, scatter)

        self._fills, beliefs, parts = map(list, zip(*map_blocks(expect, range(len(self._blocks))), strict=True))
        return _joined(beliefs, self._real), *_pooled(parts, model.mean)

    def _damped(self, mean: Array, covariance: Array, damping: float) -> Gaussian:
        return Gaussian(mean, covariance + damping * np.eye(len(covariance)), self._count)


_Moments = tuple[int, Array, Array]


def _moments(block: Block, mean: Array, offsets: Array, scatter: Array) -> _Moments:
    windows = block.windows(mean, offsets)
    whole = windows[block.depth == block.lags] if block.lags else windows
    return len(whole), np.ones(len(whole)) @ whole, whole.T @ whole + scatter + np.triu(scatter, 1).T


def _pooled(parts: list[_Moments], mean: Array) -> tuple[Array, Array]:
    count, total, scatter = (sum(side[1:], side[0]) for side in zip(*parts, strict=True))
    shift = total / count
    return mean + shift[-len(mean) :], scatter / count - np.outer(shift, shift)
