"""Robust PCA with nothing to tune: reweighted ScaledGD, whose thresholds and rank are learned.

A sweep refits every row and then every column, one pass over the data each, at O(k) a cell. A line's step is the
scaled gradient of Tukey's loss with an exact line search, damped by a prior learned from the other lines. Each
threshold follows the median residual of its row and column, so on exact data it closes in on zero with the error.

The rank starts at 0. The same passes multiply the thresholded residual by a few probe vectors, which is subspace
iteration at almost no cost, and a direction joins the fit when it stands clear of the noise. Gross errors have no
weight in that residual, so they cannot earn a direction. Units, level and spreads are those of `line_model`.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from rankfold.arrays import Array
from rankfold.problems.passes import Cells, Regression
from rankfold.solvers.line_model import (
    FINAL_WINDOW,
    MEDIAN_SIZE,
    SEARCH_WINDOW,
    Folded,
    RowModel,
    choose_frame,
    row_noise,
)
from rankfold.solvers.loop import Estimate, Prior, Step, StopReason

_FLOAT32_REACH = 1e-5  # noise below this share of a column's values needs float64
_ROUNDING = 12**-0.5  # the deviation of rounding to whole numbers
_NORMAL_SHOULDER = 0.0027  # the share of normal noise between 3 and 6 deviations
_FALSE_ALARMS = 0.01  # expected in the whole of a matrix with normal noise
_NOISE_MARGIN = 1.15  # over the largest singular value of pure noise
_PROBE_SWEEPS = 6  # before probes that have found nothing are believed
_MOST_PROBES = 16


@dataclass
class _Side:
    """The rows, or the columns."""

    counts: Array
    unit: Array
    spread: Array
    factor: Array

    def __post_init__(self) -> None:
        self.seen = self.counts > 0
        self.n_lines = int(self.seen.sum())
        self.balance = 1 / np.sqrt(self.counts.clip(1))  # keeps busy lines from dominating the probes
        self.probes = np.zeros((len(self.counts), 0))
        self.freedom = 0.0  # the parameters that a typical line spends, net of its prior

    def prior(self) -> Prior:
        trust = self.counts / self.spread.clip(1) ** 2
        trust /= trust.sum()
        mean = trust @ self.factor
        centred = self.factor - mean
        return Prior(mean, (centred.T * trust) @ centred)


class Reweighted:
    """A `Solver` on `Cells`. It goes up to `rank` if the data allow, or else chooses a rank of at most `max_rank`."""

    def __init__(
        self,
        cells: Cells,
        rng: np.random.Generator,
        *,
        rank: int | None = None,
        max_rank: int | None = None,
        start: Estimate | None = None,
    ) -> None:
        self.cells, self.rng, self.rank_given = cells, rng, rank is not None
        self.n_observed = int(cells.counts[0].sum())
        deviation, magnitude = cells.columns()
        magnitude = np.where(magnitude > 0, magnitude, np.median(magnitude[magnitude > 0]) if magnitude.any() else 1)
        varies = deviation > 1e-9 * magnitude
        unit = np.where(varies, deviation, magnitude) / MEDIAN_SIZE
        self.typical = varies if varies.any() else cells.counts[1] > 0  # constant columns say nothing of the noise
        self.magnitude = magnitude / MEDIAN_SIZE / unit
        precision = max(float(np.finfo(cells.dtype).eps) if cells.dtype.kind == "f" else 0, 1e-14)
        self.resolution = precision * self.magnitude
        self.floor = np.maximum(self.resolution, _ROUNDING / unit if cells.dtype == np.uint8 else 0)

        left, right = (np.zeros((length, 0)) for length in cells.shape) if start is None else start[:2]
        self.rows = _Side(cells.counts[0], np.ones(len(left)), np.ones(len(left)), left)
        self.cols = _Side(cells.counts[1], unit, np.ones(len(right)), right / unit[:, None])
        self.ceiling = min(rank or max_rank or len(left), self.rows.n_lines, self.cols.n_lines)
        self.lag = np.zeros(len(left))
        self._set_noise(start.noise / unit if start and start.noise else self.magnitude)
        self.finishing = False
        self.energy = self.shoulder = self.movement = 0.0
        self._begin_stage(self.cols.probes)

    @property
    def rank(self) -> int:
        return self.rows.factor.shape[1]

    @property
    def noise(self) -> Array:
        """Of each column, in units."""
        return self.level * self.cols.spread

    def step(self) -> Step:
        gain = self._refit(0) + self._refit(1)
        before, self.movement = self.movement, gain / (self.energy or 1)
        relative = (self.noise / self.magnitude)[self.cols.seen]
        residual = float(np.sqrt(np.mean(relative**2) * np.mean(self.rows.spread[self.rows.seen] ** 2)))
        self.trail.append(np.array([np.log(residual), np.log(relative).mean()]))
        if not self.finishing:
            self._steer()
        elif len(self.trail) > 2 and (self.movement < 1e-3 or self.movement > 0.9 * before):
            # Shrinking one factor and regrowing the other gains a little for ever, so steady movement also ends it.
            return Step(residual, self.rank, StopReason.NOISE_FLOOR)
        return Step(residual, self.rank)

    def estimate(self) -> Estimate:
        noise = float(np.median((self.noise * self.cols.unit)[self.typical]))
        return Estimate(self.rows.factor, self.cols.factor * self.cols.unit[:, None], noise)

    def underdetermined(self) -> bool:
        """Whether the fit has about as many parameters as there are cells, so that errors cannot show."""
        return self._spent() > 0.9 * self.n_observed

    def row_model(self, exact: bool) -> tuple[RowModel, Folded]:
        """The model of a row, and the fitted rows. An `exact` fit leaves its own error, which has long tails."""
        limit = np.maximum((100 if exact else self._normal_limit()) * self.noise, 100 * self.resolution)
        cols, per_row = self.cols, self.n_observed / self.rows.n_lines
        limit[~cols.seen] = np.inf
        model = RowModel(cols.factor, cols.unit, self.noise, limit, self.rows.prior(), cols.counts, per_row)
        return model, Folded(self.rows.factor, self.rows.spread)

    def _refit(self, axis: int) -> float:
        """Refit the lines of one axis and measure their noise. Returns the gain, in squared deviations."""
        own, other = (self.cols, self.rows) if axis else (self.rows, self.cols)
        per_line = self.n_observed / own.n_lines
        frame = choose_frame(own.prior(), other.factor / other.spread[:, None], other.counts, per_line, self.level)
        other.factor = other.factor @ frame.to_other
        basis, scale = other.factor / other.spread[:, None], self.level * own.spread
        probes = np.linalg.qr(other.probes)[0] * other.balance[:, None]
        regression = Regression(
            line_gain=1 / own.unit,
            place_gain=1 / (other.unit * other.spread),
            basis=np.hstack([basis, probes]),
            mean=frame.mean,
            ridge=frame.ridge,
            windows=(FINAL_WINDOW if self.finishing else SEARCH_WINDOW) * scale,
            dtype=np.float64 if np.min(self.noise / self.magnitude) < _FLOAT32_REACH else np.float32,
        )
        refit = self.cells.refit(axis, own.factor @ frame.to_own, regression)
        own.factor, own.probes = refit.factor, refit.probed * (own.balance / scale)[:, None]
        own.freedom = float(np.sum(per_line / (per_line + frame.ridge)))
        self.energy, self.shoulder = float(refit.energy @ scale**-2), refit.shoulder.sum() / self.n_observed
        if axis == 0:
            self.leverage = basis**2 @ (1 / (per_line + frame.ridge))
        if not self.finishing or len(self.trail) < 3:  # then the noise is held, so that the loss stands still
            if axis == 0:
                self.lag = row_noise(refit.median, own.counts)
                self._set_row_spread()
            else:
                self._set_noise(self._column_noise(refit.median))
        return float(refit.gain @ scale**-2)

    def _column_noise(self, medians: Array) -> Array:
        """The error of predicting a cell from the rest of its row, which a column cannot lower by capturing the fit."""
        measured = medians / MEDIAN_SIZE / (1 - self.leverage.clip(max=0.8))
        # The fewer cells a column has, the less it is believed to be quieter than the others.
        least = np.maximum(0.2, 1 - (self.cols.counts - self.cols.freedom).clip(0) / 100)
        return np.maximum(measured, least * np.median(measured[self.typical]))

    def _set_noise(self, noise: Array) -> None:
        noise = np.maximum(noise, self.floor)
        self.level = float(np.median(noise[self.typical]))
        self.cols.spread = np.where(self.cols.seen, noise / self.level, 1)
        self._set_row_spread()

    def _set_row_spread(self) -> None:
        """A row that is behind the others keeps a window as wide as its own residuals, or it would be locked out."""
        self.level = max(self.level, float(np.median(self.lag[self.rows.seen])))
        self.rows.spread = (self.lag / self.level).clip(1)

    def _begin_stage(self, probes: Array) -> None:
        room = self.ceiling - self.rank
        count = min(max(3, self.rank), _MOST_PROBES, room + 1, min(self.rows.n_lines, self.cols.n_lines) - self.rank)
        count = 0 if self.finishing or room <= 0 else count
        fresh = self.rng.standard_normal((len(probes), max(count - probes.shape[1], 0)))
        self.cols.probes = np.hstack([probes[:, :count], fresh])
        self.trail: list[Array] = []

    def _steer(self) -> None:
        """Once progress at this rank slows, add what the probes have found; once it ends, go on to the finish."""
        age = len(self.trail)
        slowed = age > 1 and self.movement < 0.3 and np.abs(self.trail[-2] - self.trail[-1]).max() < 0.3
        settled = age > 3 and (self.trail[-4] - self.trail[-1]).max() < 0.03
        searching = self.cols.probes.size > 0 and np.mean(self.noise < 1.01 * self.floor) < 0.9
        if searching and (slowed or settled) and self._grow(settled):
            return
        if settled and (age >= _PROBE_SWEEPS or not searching):
            # Real noise has long tails. The limit that Student's t with this shoulder passes once in 10,000 cells is
            # taken for noise too, up to half a column's own deviation.
            tail = 3.9 * np.exp(58 * (self.shoulder - _NORMAL_SHOULDER)) * self.noise
            self.floor = np.maximum(self.floor, tail.clip(max=0.5) / self._normal_limit())
            self._set_noise(self.noise)
            self.finishing = True
            self._begin_stage(self.cols.probes)

    def _grow(self, settled: bool) -> bool:
        rows, cols = self.rows, self.cols
        right, sizes, mix = np.linalg.svd(cols.probes, full_matrices=False)
        left = np.linalg.qr(rows.probes)[0] @ mix.T
        free = max(self.n_observed - self._spent(), 1)
        share = sizes**2 * free / (self.energy or np.inf)  # of the thresholded residual's energy
        lengths = np.sqrt(rows.n_lines - rows.freedom) + np.sqrt(cols.n_lines - cols.freedom)
        chance = (_NOISE_MARGIN * lengths) ** 2 / self.n_observed
        # In a tiny matrix nothing could beat chance, hence the caps.
        if self.rank_given:
            useful = share > min(chance, 0.2)
        else:
            # Weak directions wait until the errors are out, for what is left of those looks like one. A direction must
            # also outweigh the noise's long tails, and count for more the fewer cells it covers.
            cover = 1 / np.prod([side.n_lines * np.sum(v**4, 0) for side, v in ((rows, left), (cols, right))], 0)
            needed = max(min(chance, 0.8), 2 * (self.shoulder - _NORMAL_SHOULDER) if self.rank else 0)
            useful = (share > needed) & (share * cover.clip(max=0.1) > 1e-3)
            useful &= (settled or share[0] > 0.2) and self._spent() < self.n_observed / 2
        useful &= sizes > 0.6 * sizes[0]  # weaker ones may be mere echoes of the threshold
        useful &= np.cumsum(useful) <= self.ceiling - self.rank
        if not useful.any():
            return False
        for side, vectors in ((rows, left * sizes * self.level), (cols, right)):
            weight = side.spread * side.balance * np.sqrt(self.n_observed)
            side.factor = np.hstack([side.factor, vectors[:, useful] * weight[:, None]])
        self._begin_stage(right[:, ~useful])
        return True

    def _spent(self) -> float:
        """The parameters of the fit, net of the priors."""
        rows, cols = self.rows, self.cols
        return rows.freedom * rows.n_lines + cols.freedom * cols.n_lines - rows.freedom * cols.freedom

    def _normal_limit(self) -> Array:
        """Per column, the deviations that normal noise stays within, given that a median of its cells measured them."""
        return -stdtrit(8 + 0.4 * (self.cols.counts - self.cols.freedom).clip(0), _FALSE_ALARMS / 2 / self.n_observed)
