"""Robust PCA with nothing to tune: reweighted ScaledGD, whose thresholds and rank are learned.

A sweep refits every row and then every column, one pass over the data each, at O(k) a cell. A line's step is the
scaled gradient of Tukey's loss with an exact line search, damped by a prior learned from the other lines. Each
threshold follows the median residual of its row and column, so on exact data it closes in on zero with the error.

The rank starts at 0 and grows as `probes` describes. Units, level and spreads are those of `line_model`.
Where the continuation ends, `escape` applies the test of `optimality`, and reopens it if that fails.
Every array with a value for each line is on the device of the cells, and leaves it only between stages.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.special import stdtrit

from rankfold.base.arrays import Array, on_host
from rankfold.core.loop import Estimate, Prior, Step, StopReason
from rankfold.data.cells.protocol import Cells, Regression
from rankfold.data.problem import degrees_of_freedom
from rankfold.robust.line_model import (
    FINAL_CUTOFF,
    MEDIAN_SIZE,
    SEARCH_CUTOFF,
    Folded,
    Frame,
    RobustRowModel,
    choose_frame,
    orthonormal,
    quantile,
    row_noise,
    triangle,
    turned,
)
from rankfold.robust.optimality import Residuals
from rankfold.robust.probes import Side, parameters, probed_directions

_FLOAT32_NOISE = 1e-5  # noise below this share of a column's values needs float64
_ROUNDING = 0.4  # just above the deviation that a median finds in rounding to whole numbers
_NORMAL_TAIL_MASS = 0.0027  # the share of normal noise between 3 and 6 deviations
_SHORT_TAIL = 0.015  # the most that chance and small errors add to that share
_NORMAL_ENERGY = 0.3  # of a cell of normal noise within the search cutoff, in squared deviations
_FALSE_ALARMS = 0.01  # expected in the whole of a matrix with normal noise
_PROBE_SWEEPS = 6  # that probes get to find something
_FEWEST_PROBES, _MOST_PROBES = 5, 16
# How far cutoffs may close ahead of the slowest lines: while those may yet catch up, and before their weights would
# be lost in rounding.
_LEAD, _MOST_LEAD = 10.0, 1e5
_MOST_OFFSET = 100.0  # in units: beyond this a column's mean does not make its residual look smaller
# After a step off a local minimum: the noise that the cutoffs reopen to, in units, and how far they may close a sweep.
_REOPENED, _PACE = 0.03, 0.5
_PROBED_NOISE = 2e-3  # in units: down to here they keep that pace while the rank is sought
_FEW_LINES = 0.003  # so small a share of an axis hardly bears on the other factor
_MOST_FAILURES = 2  # steps after which no fewer cells are rejected
_EXACT_LIMIT, _FINEST = 100.0, 1e-7  # an exact fit's own error has long tails: its limit in deviations, and in units
_FAINT = 0.3  # of the noise
_BLOATED_RANK = 8  # narrow tables rightly spend half their cells on fewer directions
_MOST_CATCH_UP_PASSES = 16
_CATCH_UP_NOISE = 0.01  # in units: as far as a few passes over one side can close its cutoffs


@dataclass(frozen=True, kw_only=True)
class RobustSettings:
    """What a robust fit is told beside the data."""

    rank: int | None = None
    """Reached if the data allow. Otherwise a rank of at most `max_rank` is chosen."""
    max_rank: int | None = None
    steps: Array | None = None
    """To which each column was rounded, or 0. Most cells of a coarse column could otherwise be fitted exactly."""
    scattered: bool = True
    """Whether the errors have no pattern of their own, as what moves in a video has."""


class Reweighted:
    """A `Solver` on `Cells`."""

    def __init__(
        self, cells: Cells, rng: np.random.Generator, settings: RobustSettings, start: Estimate | None = None
    ) -> None:
        self.cells, self.rng, self.settings = cells, rng, settings
        self.n_observed = int(cells.counts[0].sum())
        deviation, magnitude = cells.columns()
        steps = np.maximum(0.0 if settings.steps is None else settings.steps, cells.dtype in (np.uint8, np.uint16))
        magnitude = np.where(magnitude > 0, magnitude, quantile(magnitude[magnitude > 0]) if magnitude.any() else 1)
        varies = deviation > 1e-13 * magnitude
        unit = np.where(varies, deviation, np.where(steps > 0, np.minimum(steps, magnitude), magnitude)) / MEDIAN_SIZE
        typical = varies if varies.any() else cells.counts[1] > 0  # constant columns say nothing of the noise
        of_columns = unit, typical, magnitude / MEDIAN_SIZE / unit, deviation < magnitude / 4, np.zeros(len(unit), bool)
        unit, self.typical, self.magnitude, self.steady, self.offset = map(cells.on_device, of_columns)
        self.typical_magnitude = quantile(self.magnitude[self.typical])
        precision = max(float(np.finfo(cells.dtype).eps) if cells.dtype.kind == "f" else 0, 1e-14)
        self.resolution = precision * self.magnitude
        self.floor = self.least_noise = np.maximum(self.resolution, _ROUNDING * steps / unit)

        left, right = (np.zeros((length, 0)) for length in cells.shape) if start is None else start[:2]
        self.rows = Side(*map(cells.on_device, (cells.counts[0], np.ones(len(left)), np.ones(len(left)), left)))
        self.cols = Side(*map(cells.on_device, (cells.counts[1], unit, np.ones(len(right)), right / unit[:, None])))
        self.cols.slack = 0.0 if varies.any() else 0.1  # were the lines of both sides all alike, none could move
        self.ceiling = min(settings.rank or settings.max_rank or len(left), self.rows.n_lines, self.cols.n_lines)
        self.lag, self.lead, self.waiting = np.zeros(len(left), like=unit), _LEAD, False
        self.pace, self.tail = 0.0, np.zeros(len(right), like=unit)
        self._set_noise(start.noise / unit if start and start.noise else self.magnitude)
        self.finishing = self.ambiguous = self.unresolved = False
        self.promised, self.n_failures = np.inf, 0
        self.rejected: scipy.sparse.csr_array | None = None  # the outliers, while the factors stay as they were tested
        self.energy = self.tail_mass = self.long_tail = self.movement = 0.0
        self._begin_stage(self.cols.probes)

    @property
    def rank(self) -> int:
        return self.rows.factor.shape[1]

    @property
    def noise(self) -> Array:
        """Of each column, in units."""
        return self.level * self.cols.spread

    @property
    def signal(self) -> float:
        """How many times the noise a typical value is."""
        return self.typical_magnitude / self.level

    @property
    def residual(self) -> float:
        relative = (self.noise / self.magnitude.clip(max=_MOST_OFFSET))[self.cols.seen]
        squared = np.mean(relative**2) * np.mean(self.rows.spread[self.rows.seen] ** 2)
        return float(np.minimum(np.sqrt(squared), _MOST_OFFSET))  # far more is usual at the start, and no divergence

    def step(self) -> Step:
        gain = self._refit(0)[0] + self._refit(1)[0]
        before, self.movement = self.movement, gain / (self.energy or 1)
        residual, self.rejected = self.residual, None
        self.trail.append(np.array([np.log(residual), np.log(self.noise[self.cols.seen]).mean()]))
        # Shrinking one factor and regrowing the other gains a little for ever, so steady movement also ends it.
        settled = self.finishing and len(self.trail) > 2 and (self.movement < 3e-3 or self.movement > 0.9 * before)
        if not self.finishing:
            self._steer()
        return Step(residual, self.rank, StopReason.NOISE_FLOOR if settled else None)

    def estimate(self) -> Estimate:
        noise = quantile((self.noise * self.cols.unit)[self.typical])
        return Estimate(on_host(self.rows.factor), on_host(self.cols.factor * self.cols.unit[:, None]), noise)

    def underdetermined(self) -> bool:
        """Whether errors cannot show for all the parameters, or an inexact fit rests on a minority of the cells."""
        cols = self.cols
        outvoted = self.finishing and quantile(cols.inliers[cols.seen] / cols.counts[cols.seen]) < 0.45
        shape = self.rows.n_lines, self.cols.n_lines
        bloated = self.rank > _BLOATED_RANK and degrees_of_freedom(shape, self.rank) > 0.9 * self.n_observed
        return (
            self.ambiguous
            or self.unresolved
            or outvoted
            or bloated
            or parameters(self.rows, self.cols) > 0.9 * self.n_observed
        )

    def row_model(self, exact: bool) -> tuple[RobustRowModel, Folded]:
        """The model of a row, and the fitted rows. An `exact` fit leaves its own error, which has long tails."""
        limit = np.maximum((_EXACT_LIMIT if exact else self._normal_limit()) * self.noise, 100 * self.resolution)
        cols, per_row = self.cols, self.n_observed / self.rows.n_lines
        limit[~cols.seen] = np.inf
        right, unit, noise, limit, tail = map(on_host, (cols.factor, cols.unit, self.noise, limit, self.tail))
        model = RobustRowModel(
            right, unit, noise, limit, self.rows.prior(self.signal), self.cells.counts[1], per_row, tail
        )
        return model, Folded(self.rows.factor, self.rows.spread)

    def catch_up(self, pilot: "Reweighted", axis: int) -> None:
        """Take over from a fit to a sample of this axis's lines, and regress all of them on its other factor."""
        prior = (pilot.cols if axis else pilot.rows).prior(pilot.signal)
        (self.cols if axis else self.rows).factor = np.tile(
            self.cells.on_device(prior.mean), (self.cells.shape[axis], 1)
        )
        if axis:
            self.rows.factor, self.rows.freedom, self.lag = pilot.rows.factor, pilot.rows.freedom, pilot.lag
            self.leverage: Array = np.full(self.cells.shape[1], quantile(pilot.leverage), like=self.lag)
        else:
            units = pilot.cols.unit / self.cols.unit
            self.cols.factor, self.cols.freedom = pilot.cols.factor * units[:, None], pilot.cols.freedom
            noise = np.maximum(pilot.noise * units, _CATCH_UP_NOISE)
        self.cols.probes = self.cols.probes[:, :0]
        n_steps = 2 if axis == 0 and pilot.level > _CATCH_UP_NOISE ** (2 / 3) else 3  # none steeper than the steepest
        for passes in range(_MOST_CATCH_UP_PASSES):
            if axis == 0:  # a pass over the columns closes their cutoffs by itself
                self._set_noise(noise ** min(passes / n_steps, 1))
            gain, turn = self._refit(axis, prior)
            prior = Prior(prior.mean @ turn, turn.T @ prior.covariance @ turn)
            if passes >= n_steps and (axis == 0 or gain < 3e-3 * self.energy or self.level < _CATCH_UP_NOISE):
                break
        if pilot.finishing and pilot.level > _CATCH_UP_NOISE:
            self._finish()
        else:
            self._begin_stage(self.cols.probes[:, :0])

    def _pose(self, axis: int, prior: Prior, cutoffs: Array, probes: Array) -> tuple[Regression, Frame]:
        """The regression of one axis's lines. Both factors are turned to its frame."""
        own, other = (self.cols, self.rows) if axis else (self.rows, self.cols)
        per_line = self.n_observed / own.n_lines
        frame = choose_frame(prior, other.factor / other.spread[:, None], other.counts, per_line, self.level)
        own.factor, other.factor = turned(own.factor, frame.to_own), turned(other.factor, frame.to_other)
        regression = Regression(
            line_gain=1 / own.unit,
            place_gain=1 / (other.unit * other.spread),
            basis=np.vstack([other.factor.T / other.spread, probes.T * other.balance]).T,
            mean=frame.mean,
            ridge=frame.ridge,
            cutoffs=cutoffs,
            dtype=np.float64 if np.min(self.noise / self.magnitude) < _FLOAT32_NOISE else np.float32,
        )
        return regression, frame

    def _refit(self, axis: int, prior: Prior | None = None) -> tuple[float, Array]:
        """Refit the lines of one axis and measure their noise. Returns the gain in squared deviations, and the turn."""
        own, other = (self.cols, self.rows) if axis else (self.rows, self.cols)
        per_line, scale = self.n_observed / own.n_lines, self.level * own.spread
        other.probes = orthonormal(other.probes) if other.probes.size else other.probes
        cutoff = FINAL_CUTOFF if self.finishing else SEARCH_CUTOFF
        regression, frame = self._pose(axis, prior or own.prior(self.signal), cutoff * scale, other.probes)
        refit = self.cells.refit(axis, own.factor, regression)
        own.factor, own.probes = refit.factor, refit.probed * (own.balance / scale)[:, None]
        own.inliers, own.freedom = refit.inliers, float(np.sum(per_line / (per_line + frame.ridge)))
        precision = 1 / scale**2
        self.energy, self.tail_mass = float(refit.energy @ precision), refit.tail_mass.sum() / self.n_observed
        if axis:  # a constant or coarse column may leave no residual, beside which others' noise is like a direction
            live = (2 / _NORMAL_ENERGY * refit.energy * precision).clip(max=own.counts)
            self.n_live = float(np.where(self.typical & (self.noise > self.floor * 1.01), own.counts, live).sum())
        else:
            self.leverage = other.factor**2 @ (1 / (per_line + frame.ridge)) / other.spread**2
        if not self.finishing or len(self.trail) < 3:  # then the noise is fixed, so that the loss stands still
            if axis == 0:
                self.lag = row_noise(refit.median, own.counts)
                self._set_row_spread()
            else:
                # Cutoffs that closed at once could shut out a block of cells before the probes had seen it.
                is_probing = other.probes.size and self.rank and self.level > _PROBED_NOISE
                held = _PACE * self.noise.clip(max=1) if is_probing else self.pace * self.noise
                self._set_noise(np.maximum(self._column_noise(refit.median), held))
        return float(refit.gain @ precision), frame.to_own

    def _column_noise(self, medians: Array) -> Array:
        """The error of predicting a cell from the rest of its row, which a column cannot lower by capturing the fit."""
        leverage = self.leverage + self.cols.freedom / self.cols.counts.clip(1) / 2  # the median allows for the rest
        measured = medians / MEDIAN_SIZE / (1 - leverage.clip(max=0.8))
        # The fewer cells a column has, the less it can be shown to be quieter than the others.
        least = np.maximum(0.2, 1 - (self.cols.counts - self.cols.freedom).clip(0) / 100)
        return np.maximum(measured, least * quantile(measured[self.typical]))

    def _set_noise(self, noise: Array) -> None:
        noise = np.maximum(noise, self.floor)
        slowest = max(quantile(lines, 0.97) for lines in (noise[self.typical], self.lag[self.rows.seen])) / self.lead
        self.waiting, noise = quantile(noise[self.typical]) < slowest, np.maximum(noise, slowest)
        self.level = quantile(noise[self.typical])
        self.cols.spread = np.where(self.cols.seen, noise / self.level, 1)
        self._set_row_spread()

    def _set_row_spread(self) -> None:
        """A row that is behind the others keeps a cutoff as wide as its own residuals, or it would never catch up."""
        self.level = max(self.level, quantile(self.lag[self.rows.seen]))
        self.rows.spread = (self.lag / self.level).clip(1)

    def _begin_stage(self, probes: Array) -> None:
        room = self.ceiling - self.rank
        spare = min(self.rows.n_lines, self.cols.n_lines) - self.rank
        count = min(max(_FEWEST_PROBES, self.rank), _MOST_PROBES, room + 1, spare)
        count = 0 if self.finishing or room <= 0 else count
        fresh = self.rng.standard_normal((len(probes), max(count - probes.shape[1], 0)))
        self.cols.probes = np.hstack([probes[:, :count], fresh])
        self.trail: list[Array] = []

    def _steer(self) -> None:
        """Once progress at this rank slows, add what the probes have found; once it ends, go on to the finish."""
        age = len(self.trail)
        slowed = age > 1 and self.movement < 0.3
        settled = age > 3 and (self.trail[-4] - self.trail[-1]).max() < 0.03
        searching = self.cols.probes.size > 0 and np.mean(self.noise < 1.01 * self.floor) < 0.9
        if not searching and age > 1 and self.movement < 0.01:
            settled |= (self.trail[-2] - self.trail[-1]).max() < 0.03
        closing = not settled and slowed and np.abs(self.trail[-2] - self.trail[-1]).max() >= 0.3
        if searching and (slowed or settled) and self._grow(settled, closing):
            return
        if settled and (age >= _PROBE_SWEEPS or not searching):
            self._finish()

    def _finish(self) -> None:
        waited, self.lead = self.waiting and self.lead < _MOST_LEAD, _MOST_LEAD
        if self._add_offset() or waited:
            self._begin_stage(self.cols.probes)
            return
        # Real noise has long tails. The limit that Student's t with this tail mass passes once in 10,000 cells is
        # taken for noise too, up to half a column's own deviation.
        self.long_tail = self.tail_mass - _NORMAL_TAIL_MASS
        self.tail = 3.9 * np.exp(58 * self.long_tail) * self.noise
        self.floor = np.maximum(self.floor, self.tail.clip(max=0.5) / self._normal_limit())
        self._set_noise(self.noise)
        self.finishing = True
        self._begin_stage(self.cols.probes)

    def _append(self, left: Array, right: Array) -> None:
        for side, new in ((self.rows, left), (self.cols, right)):
            side.factor = np.vstack([side.factor.T, new.T]).T

    def _add_offset(self) -> bool:
        """A lone steady column among centred ones needs a constant direction, which is too narrow for the probes."""
        missed = self.steady & ~self.offset & self.cols.seen & (self.noise > self.magnitude / 2)
        if self.rank >= self.ceiling or not missed.any():
            return False
        self._append(np.ones(self.cells.shape[0]), missed * self.magnitude)
        self.offset |= missed
        return True

    def escape(self, exact: bool) -> bool:
        """Test the fit, and step off a local minimum as `optimality` describes. Returns whether to go on."""
        if self.rank:
            self._prune(max(_FAINT * self.level, exact * min(_EXACT_LIMIT * self.level, 10 * _FINEST)))
        model, folded = self.row_model(exact)
        rejected = self.rejected = model.outliers(self.cells, folded)
        factors, spreads = (
            (on_host(self.rows.factor), model.right),
            (on_host(self.rows.spread), model.noise / self.level),
        )
        level = max(self.level * (_EXACT_LIMIT if exact else 1), _FINEST)
        residuals = Residuals(self.cells, factors, (np.ones(len(factors[0])), model.unit), spreads, level)
        noise, n_cells, has_moved, self.ambiguous = self.noise, 0.0, False, False
        has_gap = self.long_tail < _SHORT_TAIL  # between the noise and the errors
        for axis, own in ((1, self.cols), (0, self.rows)) if self.rank and rejected.nnz else ():
            moves = residuals.better_lines(axis, rejected)
            if len(moves.lines):
                own.factor[moves.lines] = factors[axis][moves.lines] = factors[axis][moves.lines] + moves.changes
                (noise if axis else self.lag)[moves.lines], self.rejected = moves.noise, None
            n_cells, has_moved = n_cells + moves.n_cells, has_moved or len(moves.lines) > _FEW_LINES * own.n_lines
            self.ambiguous |= has_gap and moves.n_ambiguous > _FEW_LINES * own.n_lines
        has_room = self.rank < self.ceiling and not has_moved
        direction = residuals.missing_direction(rejected, self.rng) if has_room else None
        if not (has_moved or direction):
            self.ambiguous |= has_gap and self.rank > 0 and residuals.has_divided_row(rejected, exact)
            return False
        # Under long tails there are always a few more cells to win, and they are lost again.
        self.n_failures += rejected.nnz > self.promised
        if self.n_failures > _MOST_FAILURES * has_gap:
            self.ambiguous = has_gap
            return False
        self.promised = min(self.promised, rejected.nnz - max(n_cells / 2, 1))
        if direction:
            basis, wanted = model.right / model.noise[:, None], direction.right / model.noise
            mix = np.linalg.lstsq(basis, wanted)[0]
            size = np.median(np.abs(direction.left[direction.left != 0]))
            if (
                np.mean((size * (wanted - basis @ mix)) ** 2) < 1
            ):  # the fit has this direction, and these rows missed it
                self.rows.factor = self.rows.factor + self.cells.on_device(np.outer(direction.left, mix))
            else:
                self._append(direction.left, direction.right)
            rows = np.flatnonzero(direction.left)
            self.lag[rows] = 0
            noise = np.maximum(noise, size * np.abs(direction.right) / 10)
        self.finishing, self.rejected, self.floor, self.lead, self.pace = False, None, self.least_noise, _LEAD, _PACE
        self._set_noise(noise.clip(_REOPENED))
        self._begin_stage(self.cols.probes)
        return True

    def _prune(self, noise: float) -> None:
        """Drop the directions that have come to less than the strongest one of this much noise."""
        left, right = (triangle(side.factor / side.spread[:, None]) for side in (self.rows, self.cols))
        u, sizes, vt = np.linalg.svd(left @ right.T)
        kept = sizes > noise * (self.rows.n_lines**0.5 + self.cols.n_lines**0.5)
        if not kept.all():
            self.rows.factor = turned(self.rows.factor, right.T @ vt[kept].T / sizes[kept])
            self.cols.factor = turned(self.cols.factor, left.T @ u[:, kept])

    def _grow(self, settled: bool, closing: bool) -> bool:
        rows, cols = self.rows, self.cols
        spent, found = parameters(rows, cols), probed_directions(rows, cols, self.energy, self.n_live / self.n_observed)
        if self.rank > _BLOATED_RANK:  # the spectrum of a high rank is flat, and what is left of it nearly so
            found = found._replace(chance=0.85 * found.chance)
        if self.settings.rank:
            useful = found.share > min(found.chance, 0.2)
        else:
            # A direction must outweigh the noise's long tails. Weak ones wait until the errors are out, for what is
            # left of those looks like one.
            useful = found.stand_out(2 * (self.tail_mass - _NORMAL_TAIL_MASS) if self.rank else 0)
            useful &= settled or found.share[0] > 0.2
            is_high = self.rank > 2 * _BLOATED_RANK
            if spent >= self.n_live * (0.75 if is_high else 0.5):  # or errors could not show
                self.unresolved |= is_high and bool(useful.any())
                return False
            useful &= np.cumsum(useful) <= max((0.75 * self.n_live - spent) / (rows.n_lines + cols.n_lines), 1)
            if useful.any():  # a costly rank whose last directions barely beat chance has no end to be seen
                is_costly = is_high and spent > self.n_observed / 5
                self.unresolved = is_costly and found.share[0] < 1.5 * found.chance and self.tail_mass < _SHORT_TAIL
        beats_noise = found.share * self.energy > found.chance * _NORMAL_ENERGY * self.n_observed
        if self.waiting:  # a few lines that are wrong throughout then hold most of the energy, yet are only noise
            useful &= beats_noise | (found.cover > 0.05)
        if closing:  # the cutoffs are still too wide to keep errors out, or to put the columns' noise on one scale
            useful &= beats_noise & (found.cover > 0.05) & (found.share.sum() > 0.5)
        useful &= found.sizes > 0.3 * found.sizes[0]  # weaker ones may be mere echoes of the threshold
        useful &= np.cumsum(useful) <= self.ceiling - self.rank
        if not useful.any():
            return False
        self._append(*found.factors(rows, cols, self.level, useful))
        self._begin_stage(found.right[:, ~useful])
        return True

    def _normal_limit(self) -> Array:
        """Per column, the deviations that normal noise stays within, given that a median of its cells measured them."""
        counts, of_column = np.unique(self.cells.counts[1], return_inverse=True)  # each quantile takes a search
        return -stdtrit(8 + 0.4 * (counts - self.cols.freedom).clip(0), _FALSE_ALARMS / 2 / self.n_observed)[of_column]
