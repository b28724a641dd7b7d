"""The trial fits that choose a table's model, its scale and its use of row order, as one run of the shared loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.tables.blend import Blend
from rankfold.tables.calibration import Calibration
from rankfold.tables.columns import Scale
from rankfold.tables.factors import FactorTrial
from rankfold.tables.gaussian import GaussianTrial
from rankfold.tables.holdout import HeldOut, hold_out
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Prediction, Predictor, RowModel, with_fills

# The work of a Gaussian sweep, in multiply-adds: what is cheap for each cell, and what is bearable in all.
_CHEAP, _BEARABLE = 2000, 5e9
_NARROW = 200  # columns, up to which their covariance is learned however few the rows
_FEW_ROWS = 100
_WINDOW_CELLS, _MOST_LAGS = 52, 32
_WINDOWS_PER_CELL, _WINDOWS_PER_CELL_IF_LONG = 4, 20
_ORDER_GAIN, _LEAST_JUDGED = 0.97, 20  # what "auto" asks before it uses row order


class Scaled(NamedTuple):
    """The table on one scale, and the best trial of a row model on that."""

    scale: Scale
    holdout: HeldOut
    trial: GaussianTrial | FactorTrial


class SearchResult(NamedTuple):
    scale: Scale
    holdout: HeldOut
    predictor: Predictor
    rows: RowModel
    row_error: float
    prediction: Prediction
    """About the hidden cells, from a model that had not seen them."""
    calibration: Calibration
    plain: tuple[Scale, HeldOut]
    """In the table's own standard scores, in which errors are reported."""


class Search:
    """A `Solver`, whose residual is the held-out error. `outcome` is usable after any sweep."""

    def __init__(
        self,
        values: Array,
        scale: Scale,
        order: RowOrder,
        *,
        time_series: bool | Literal["auto"],
        log_scale: bool,
        rng: np.random.Generator,
    ) -> None:
        self._values, self._order, self._time_series, self._log_scale = values, order, time_series, log_scale
        self._hidden, self._seed = hold_out(np.isnan(values), rng), int(rng.integers(2**31))
        self._plain = scale, holdout = scale, HeldOut.of(scale.scores(values), self._hidden)
        self._visible = values
        if len(values) < _FEW_ROWS:  # a hidden cell would show in its column's mean and spread
            self._visible = np.where(self._hidden, np.nan, values)
            blind = Scale.of(self._visible, scale.least, scale.most)
            scale = replace(blind, spread=np.maximum(blind.spread, scale.spread / 4))
            holdout = HeldOut.of(scale.scores(values), self._hidden)
        self._kinds = _row_models(np.isnan(holdout.given))
        self._best = Scaled(scale, holdout, self._start(self._kinds[0], holdout))
        self._window: GaussianTrial | None = None
        self._choice: tuple[Blend | None, Prediction] | None = None
        self._sweeps = self._stages()

    def step(self) -> Step:
        stop_reason = next(self._sweeps)
        error = min(trial.error for trial in (self._best.trial, self._window) if trial)
        return Step(error, min(self._values.shape), stop_reason)

    def estimate(self) -> Estimate:
        """The standardised table, as the row model fills it."""
        filled = with_fills(
            self._best.holdout.given, self._best.trial.model.predict(self._best.holdout.given, None).mean
        )
        n, p = filled.shape
        return Estimate(filled, np.eye(p)) if p <= n else Estimate(np.eye(n), filled.T)

    def outcome(self, *, to_widen: bool) -> SearchResult:
        """If the model is to be `widened`, it is that way of fitting a column which is judged."""
        (scale, holdout, trial), (blend, prediction) = self._best, self._choice or self._choose()
        rows = trial.model
        if to_widen and isinstance(trial, FactorTrial) and not blend:
            rows = trial.widened(holdout.given)
            prediction = _at(rows.predict(holdout.given, None), holdout)
        predictor = replace(blend, rows=rows, window=self._window.model if self._window else None) if blend else rows
        # Refitting narrows a model's variances by more than its errors, so it is the final ones that are calibrated.
        prediction = Prediction(prediction.mean, predictor.predict(holdout.given, self._order).variance[holdout.cells])
        errors = (holdout.truth - prediction.mean) / np.sqrt(prediction.variance)
        calibration = Calibration.of(errors, holdout.cols, holdout.gaps, len(scale.spread))
        return SearchResult(scale, holdout, predictor, rows, trial.error, prediction, calibration, self._plain)

    def widened(self, values: Array, plain: Scale) -> tuple[Scale, RowModel]:
        """For a table of which the search had some columns, and its plain scale: the chosen scale and row model."""
        assert isinstance(self._best.trial, FactorTrial)
        scale = (self._best.scale.logged.any() and plain.with_logs(values)) or plain
        return scale, self._best.trial.widened(scale.scores(values))

    def _stages(self) -> Iterator[StopReason | None]:
        yield from self._best.trial.sweeps()
        for kind in self._kinds[1:]:
            rival = self._start(kind, self._best.holdout)
            yield from rival.sweeps()
            if rival.error < self._best.trial.error:
                self._best = self._best._replace(trial=rival)
        if self._log_scale and len(self._best.holdout.truth) and (scale := self._best.scale.with_logs(self._visible)):
            yield from self._try_logs(scale)
        if self._time_series == "auto" and not _is_serial(self._best.holdout.given):
            self._time_series = False
        if self._time_series:
            yield from self._try_window()
        self._choice = self._choose()
        scores = self._best.scale.scores(self._values)
        if self._window and self._choice[0]:
            yield from self._window.refit(scores)
        yield from self._best.trial.refit(scores)
        yield StopReason.NOISE_FLOOR

    def _start(self, kind: type, holdout: HeldOut) -> GaussianTrial | FactorTrial:
        if kind is GaussianTrial:
            return GaussianTrial(holdout.given, self._order, holdout.judge)
        return FactorTrial(holdout.given, holdout.error, (holdout.rows, holdout.cols), self._seed)

    def _try_logs(self, scale: Scale) -> Iterator[None]:
        plain, holdout = self._best, HeldOut.of(scale.scores(self._values), self._hidden)
        trial: GaussianTrial | FactorTrial
        if isinstance(plain.trial, GaussianTrial):
            fills = np.where(scale.logged[np.nonzero(np.isnan(holdout.given))[1]], 0, plain.trial.prediction.mean)
            trial = GaussianTrial(
                holdout.given, self._order, holdout.judge, fills=fills, damping=0.1 * plain.trial.error**2
            )
        else:
            trial = self._start(FactorTrial, holdout)
        yield from trial.sweeps()
        logged = Scaled(scale, holdout, trial)
        misses = [self._misses(rival) / plain.scale.spread[holdout.cols] for rival in (plain, logged)]
        # Squared errors in a long tail rest on a few cells, so absolute errors have a say too.
        before, after = (np.abs(miss).sum() * (miss @ miss) for miss in misses)
        if after < before:
            self._best = logged

    def _misses(self, scaled: Scaled) -> Array:
        """On the hidden cells, in the table's units."""
        holdout, (mean, variance) = scaled.holdout, _at(scaled.trial.prediction, scaled.holdout)
        variance = variance * np.mean((mean - holdout.truth) ** 2) / variance.mean()
        fills = scaled.scale.values(mean, holdout.cols, variance).clip(
            np.where(scaled.scale.least >= 0, 0, -np.inf)[holdout.cols]
        )
        return fills - self._values[holdout.rows, holdout.cols]

    def _try_window(self) -> Iterator[None]:
        holdout, trial = self._best.holdout, self._best.trial
        if lags := _lags(np.isnan(holdout.given), self._order):
            by_row = trial.prediction
            blend = Blend.untrained(trial.model, holdout.given, by_row.mean, self._order)
            fills = blend.sources(holdout.given, self._order, by_row, None).default.mean
            damping = 0.1 * min(holdout.judge(fills) ** 2, blend.roughness.mean() / 2) + 1e-8
            self._window = GaussianTrial(
                holdout.given, self._order, holdout.judge, lags=lags, fills=fills, damping=damping
            )
            yield from self._window.sweeps()

    def _choose(self) -> tuple[Blend | None, Prediction]:
        """The blend, if row order is to be used; and the prediction about the hidden cells."""
        _, holdout, trial = self._best
        by_row = trial.prediction
        alone = None, _at(by_row, holdout)
        if not self._time_series:
            return alone
        blend = Blend.untrained(trial.model, holdout.given, by_row.mean, self._order)
        sources = blend.sources(holdout.given, self._order, by_row, self._window.prediction if self._window else None)
        blend, prediction = blend.trained(sources, holdout)
        helps = len(holdout.truth) >= _LEAST_JUDGED and holdout.error(prediction.mean) < _ORDER_GAIN * holdout.judge(
            by_row.mean
        )
        return (blend, prediction) if helps or self._time_series != "auto" else alone


def _at(prediction: Prediction, holdout: HeldOut) -> Prediction:
    return Prediction(prediction.mean[holdout.cells], prediction.variance[holdout.cells])


def _work(missing: Array, lags: int) -> float:
    """Of one Gaussian sweep."""
    size, gaps = (lags + 1) * missing.shape[1], missing.sum(1, dtype=float)
    return size**3 + len(missing) * size**2 + (2 * lags + 1) ** 2 * float(np.sum(gaps**3))


def _row_models(missing: Array) -> list[type]:
    """A free covariance is the more accurate where there are rows to learn it from; near the border, both are tried."""
    (n, p), work = missing.shape, _work(missing, 0)
    if p > max(n, _NARROW) or work > max(_CHEAP * missing.size, _BEARABLE):
        return [FactorTrial]
    borderline = p >= 50 and (work > _CHEAP * missing.size or n < 3 * p or missing.mean() > 0.5)
    return [GaussianTrial, FactorTrial] if borderline else [GaussianTrial]


def _lags(missing: Array, order: RowOrder) -> int:
    """The longest window that the series have rows enough for, and that is affordable; narrow tables get long ones."""
    p = missing.shape[1]
    on_grid = order.grid.spread(missing, True)
    for lags in range(min(max(2, _WINDOW_CELLS // p - 1), _MOST_LAGS), 0, -1):
        windows = np.count_nonzero(order.grid.run[order.grid.slots] >= lags)
        per_cell = _WINDOWS_PER_CELL if lags <= 2 else _WINDOWS_PER_CELL_IF_LONG
        enough = windows >= max(per_cell * (lags + 1) * p, len(missing) / 3)
        if enough and _work(on_grid, lags) <= max(2 * _CHEAP * missing.size, _BEARABLE / 5):
            return lags
    return 0


def _is_serial(scores: Array) -> bool:
    """Whether some column resembles itself a row later by more than chance."""
    known = np.nan_to_num(scores)
    products = known[1:] * known[:-1]
    return bool((np.abs(products.sum(0)) > 2.5 * np.sqrt(np.einsum("ij,ij->j", products, products))).any())
