"""What is remembered of a stream's rows, and how a block of new rows joins it.

A summary is a Gaussian: its covariance is that of the scatter's leading axes, plus, on the diagonal, whatever of each
column's variance they leave out. Gaps in a block are filled from it and the block is added, in turns (online EM). The
fills are drawn from their posterior, since posterior means would make the stream look less varied than it is.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.inference import fill_rows
from rankfold.kernels.cpu.lanes import aligned_zeros, padded_width
from rankfold.kernels.cpu.rows import LARGEST, survey_columns
from rankfold.kernels.threads import map_blocks, slices
from rankfold.streaming.centred import Centred
from rankfold.streaming.scatter import Scatter, SketchedScatter, WholeScatter, axis_count, inverse

WHOLE_COLUMNS = 256  # up to here, summing the whole scatter costs no more than sketching it
LEAST_NOISE = 1e-6  # as a share of a column's variance: float32 blocks leave less than this unknown
_WILD = 10.0  # standard deviations from a column's mean
_OVERSHOOT = 0.5  # the most that a fill may lie outside its column's values, as a share of their range
_SHARED_NOISE = 0.1
_MAX_ROUNDS = 40
_LEAST_GAIN = 0.02  # in −2 log likelihood per observed cell, for another round of EM


class Settings(NamedTuple):
    rank: int
    half_life: float
    """In rows; infinite when nothing is forgotten."""
    standardize: bool


class BlockSums(NamedTuple):
    """Of a block: its rows' weights, and what `survey_columns` finds."""

    weights: Array
    sums: Array
    ends: Array


class Filling(NamedTuple):
    rows: Array
    misfit: float
    """The squared misfit per observed cell; about 1 for rows that follow the model."""
    deviance: float
    """−2 log likelihood per observed cell, up to a constant."""


@dataclass(frozen=True, eq=False)
class Summary:
    settings: Settings
    mean: Array
    scatter: Scatter
    """Of the weighted rows about their mean."""
    squares: Array
    """The whole diagonal of that scatter."""
    known: Array
    """The columns in which a value has been seen."""
    extremes: Array
    """The least and the greatest value ever seen in each column."""
    weight: float = 0.0
    """Of all rows together: their number, if nothing is forgotten."""
    squared_weight: float = 0.0

    @classmethod
    def empty(cls, n: int, settings: Settings) -> "Summary":
        """With forgetting, blocks are short and old directions are meant to go, so the sketch is the better choice."""
        whole = n <= WHOLE_COLUMNS and settings.half_life == np.inf
        scatter = WholeScatter(np.zeros((n, n))) if whole else SketchedScatter(np.zeros((0, n)))
        return cls(
            settings, np.zeros(n), scatter, np.zeros(n), np.zeros(n, bool), np.outer([np.inf, -np.inf], np.ones(n))
        )

    @cached_property
    def axes(self) -> Array:
        return self.scatter.axes(self.settings.rank, self._gains(self.squares))

    def _gains(self, squares: Array) -> Array:
        return inverse(np.sqrt(squares)).clip(max=LARGEST) if self.settings.standardize else np.ones(len(squares))

    @property
    def degrees_of_freedom(self) -> float:
        """What divides the scatter to give an unbiased covariance."""
        return (self.weight and self.weight - self.squared_weight / self.weight) or 1.0

    @cached_property
    def left_out(self) -> Array:
        """The variance of each column that the axes leave out."""
        left_out = self.squares - np.einsum("ij,ij->j", self.axes, self.axes)
        return np.maximum(left_out, LEAST_NOISE * self.squares) / (self.weight or 1)

    @property
    def noise(self) -> Array:
        """As `left_out`, for a new row. Axes fit their own rows too well, by about what the weakest of them hold."""
        rank, n_varied = self.settings.rank, int(np.count_nonzero(self.squares))
        count = max(
            len(self.axes), min(axis_count(rank), n_varied, int(self.weight) // 4)
        )  # exact data leave some at 0
        weakest = self.axes[max(count * 3 // 4, min(rank, count - 1)) :]
        noise = self.left_out + np.square(weakest).sum(0) / (self.weight or 1)
        # A column that has been nearly still must not be trusted far above the rest once it moves.
        units = self.squares if self.settings.standardize else np.sign(self.squares)
        return noise + _SHARED_NOISE * np.mean(noise * inverse(units)) * units

    @cached_property
    def _whitened(self) -> tuple[Array, Array, Array]:
        """The model as `fill_rows` takes it."""
        gains, root, count = inverse(np.sqrt(self.noise)), np.sqrt(self.weight or 1), len(self.axes)
        logs = -np.log(gains, out=np.zeros(len(gains)), where=gains > 0)
        loadings = aligned_zeros((len(gains), padded_width(count + 1, float)), float)
        loadings[:, :count] = (self.axes * (gains / root)).T
        low, high = np.where(self.extremes[0] <= self.extremes[1], self.extremes, self.mean)
        bounds = low - _OVERSHOOT * (high - low), high + _OVERSHOOT * (high - low)
        columns = np.array([self.mean, gains, logs, _WILD / root * np.sqrt(self.squares), *bounds])
        return columns, loadings, (loadings.T @ loadings)[:count]

    def fill(self, rows: Array, rng: np.random.Generator | None = None) -> Filling:
        """Put the posterior mean in each gap or, with `rng`, a draw of the part that lies along the axes."""
        model, shape = self._whitened, (len(rows), len(self.axes))
        draws = rng.standard_normal(shape) if rng else np.zeros(shape)
        filled, misfits = np.empty(rows.shape), np.empty((len(rows), 3))
        map_blocks(
            lambda part: fill_rows(rows[part].astype(float, "C"), *model, draws[part], filled[part], misfits[part]),
            slices(len(rows), max(8, 32768 // rows.shape[1])),
        )
        cells, quadratic, rest = misfits.sum(0)
        return Filling(filled, quadratic / max(cells, 1), (quadratic + rest) / max(cells, 1))

    def survey(self, block: Array) -> BlockSums:
        weights = (0.5 ** (1 / self.settings.half_life)) ** np.arange(len(block) - 1.0, -1, -1)
        ends = np.outer([np.inf, -np.inf], np.ones(block.shape[1])).astype(np.float32)
        return BlockSums(weights, survey_columns(block, weights, ends), ends)

    def absorb(self, block: Array, gaps: Array, survey: BlockSums, seed: int) -> "Summary":
        """The summary with these float32 rows added, of which row i has `gaps[i]` NaN. `self` is not changed."""
        if not (some := gaps < block.shape[1]).any():
            return self
        (weights, sums, ends), kept = survey, 0.5 ** (len(block) / self.settings.half_life)
        extremes = np.array([np.minimum(self.extremes[0], ends[0]), np.maximum(self.extremes[1], ends[1])])
        past = replace(self if kept == 1 else self._faded(kept), extremes=extremes)
        if not gaps.any() and (self.known.all() or not self.weight):
            return past._with_rows(block, weights, sums, np.ones_like(self.known), 0.0)
        return past._with_gaps(block[some], weights[some], np.random.default_rng(seed))

    def _faded(self, share: float) -> "Summary":
        scatter, squares, weight = self.scatter.faded(share), self.squares * share, self.weight * share
        return replace(
            self, scatter=scatter, squares=squares, weight=weight, squared_weight=self.squared_weight * share**2
        )

    def _with_gaps(self, block: Array, weights: Array, rng: np.random.Generator) -> "Summary":
        missing = np.isnan(block)
        known, unseen_weight, gappy = self.known | ~missing.all(0), weights @ missing, missing.any(1)
        past = model = self
        if not self.weight:
            model = self._independent_columns(block, weights)
        elif (new := known & ~self.known).any():
            recent = replace(self.empty(len(known), self.settings), extremes=self.extremes)
            past = model = self._extended(new, recent._with_gaps(block, weights, rng))
        rows, holed, deviance = block.copy(), block[gappy], np.inf
        for round_ in range(_MAX_ROUNDS):
            filling = model.fill(holed, rng)
            rows[gappy] = filling.rows
            sums = survey_columns(rows, weights, self.extremes.astype(np.float32))
            model = past._with_rows(rows, weights, sums, known, unseen_weight * model.left_out)
            foreseen = not round_ and filling.misfit < 1.5 and 4 * weights.sum() < past.weight
            if foreseen or filling.deviance > deviance - _LEAST_GAIN:
                break
            deviance = filling.deviance
        return model

    def _extended(self, new: Array, recent: "Summary") -> "Summary":
        """With columns that earlier rows lacked, inferred from how they follow the others in `recent`."""
        root = np.sqrt(self.weight)
        stand_ins = np.vstack([self.mean, recent.mean + self.axes / root])
        filled = recent.fill(np.where(self.known, stand_ins, np.nan)).rows
        axes = np.where(new, (filled[1:] - recent.mean) * root, self.axes)
        # The columns' own variance is at least what the recent rows show.
        squares = np.maximum(
            np.square(axes).sum(0) + self.weight * recent.left_out, recent.squares / recent.weight * root**2
        )
        mean, squares = np.where(new, filled[0], self.mean), np.where(new, squares, self.squares)
        return replace(
            self, mean=mean, scatter=self.scatter.exchanged(self.axes, axes), squares=squares, known=self.known | new
        )

    def _with_rows(self, rows: Array, weights: Array, sums: Array, known: Array, unseen: Array | float) -> "Summary":
        """`sums` are those of `survey_columns`, and `unseen` the squares that the rows' gaps hide."""
        added = weights.sum()
        weight, move = self.weight + added, sums[0] / added - self.mean
        # About this point, the rows' own scatter includes what the moving of the mean adds.
        centre = self.mean + (1 - np.sqrt(self.weight / weight)) * move
        squares = self.squares + unseen + (sums[1] - centre * (2 * sums[0] - added * centre)).clip(0)
        scatter = self.scatter.added(Centred(rows, centre, np.sqrt(weights), self._gains(squares)), self.settings.rank)
        mean = self.mean + added / weight * move
        squared_weight = self.squared_weight + weights @ weights
        return Summary(self.settings, mean, scatter, squares, known, self.extremes, weight, squared_weight)

    def _independent_columns(self, block: Array, weights: Array) -> "Summary":
        seen = ~np.isnan(block)
        shares = weights[:, None] * seen * inverse(weights @ seen)
        values = np.where(seen, block, 0.0)
        mean = (shares * values).sum(0)
        return replace(self, mean=mean, squares=(shares * (values - mean) ** 2).sum(0), weight=1.0)
