"""The trial fits that choose a table's model and its use of row order, as one run of the shared loop."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.schema.kinds import Censored, Column
from rankfold.tables.calibration import Calibration
from rankfold.tables.censoring import NO_FLOORS, CellLimits, censored_fits, plugged
from rankfold.tables.columns import Scale
from rankfold.tables.drift import Drift, find_blockings, measure_drift
from rankfold.tables.encoding import Encoding
from rankfold.tables.ensemble import EnsembleTrial
from rankfold.tables.factors import FactorTrial
from rankfold.tables.floors import find_floors
from rankfold.tables.gaussian import GaussianModel, GaussianTrial
from rankfold.tables.holdout import HeldOut, find_twins, hold_out
from rankfold.tables.learned import Learned
from rankfold.tables.levels import Levels
from rankfold.tables.logarithms import better_scale
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Forecast, Prediction, RowModel, with_fills
from rankfold.tables.series import SeriesTrial, is_serial
from rankfold.tables.shared_floor import find_shared_floor
from rankfold.tables.trials import RowTrial, row_models, start_trial

_FEW_ROWS = 100
_ORDER_GAIN, _LEAST_JUDGED = 0.97, 20  # what "auto" asks before it uses row order


class Sample(NamedTuple):
    """The rows to learn from, in the columns that vary."""

    table: Array
    columns: Sequence[Column] | None
    least: Array
    most: Array
    order: RowOrder
    subjects: Array | None = None
    censored: Censored | None = None

    def of_columns(self, cols: Array) -> "Sample":
        """Taken as plain numbers."""
        return Sample(self.table.take(cols, 1), None, self.least[cols], self.most[cols], self.order)

    def encoded(self, visible: Array) -> tuple[Encoding, Array, Scale]:
        """With the coordinates, and their plain scale."""
        encoding, values = Encoding.of(self.table, visible, self.columns)
        owner = encoding.owner
        single = np.bincount(owner)[owner] == 1
        return (
            encoding,
            values,
            Scale.of(values, np.where(single, self.least[owner], -1), np.where(single, self.most[owner], 1)),
        )


class Scaled(NamedTuple):
    """The table on its scale, and the best trial of a row model on that."""

    scale: Scale
    holdout: HeldOut
    trial: RowTrial


class SearchResult(NamedTuple):
    learned: Learned
    holdout: HeldOut
    hidden: Forecast
    """Of the hidden cells, from models that had not seen them. It is not calibrated."""
    row_error: float
    plain: tuple[Scale, HeldOut]
    """In the table's own standard scores, in which errors are reported."""


class TableSearch:
    """A `Solver`, whose residual is the held-out error. `outcome` ends it, after any sweep."""

    def __init__(
        self, sample: Sample, *, time_series: bool | Literal["auto"], log_scale: bool, rng: np.random.Generator
    ) -> None:
        self._sample, self._order, self._time_series = sample, sample.order, time_series
        self._twins = None if time_series is True else find_twins(sample.table)
        hidden, self._seed = hold_out(np.isnan(sample.table), rng, self._twins), int(rng.integers(2**31))
        visible = np.where(hidden, np.nan, sample.table) if sample.columns else sample.table
        self._encoding, self._values, scale = sample.encoded(visible)
        self._hidden, owner = hidden.take(self._encoding.owner, 1), self._encoding.owner
        self._plain = scale, holdout = scale, self._holding_out(scale.scores(self._values))
        if log_scale:  # the axes of a category rest on the cells that were not hidden, and so on the seed
            scale = better_scale(scale, self._values, self._encoding.is_amount, np.bincount(owner)[owner] == 1)
        if len(hidden) < _FEW_ROWS:  # a hidden cell would show in its column's mean and spread
            blind = scale.standardising(np.where(self._hidden, np.nan, self._values))
            scale = replace(blind, spread=np.maximum(blind.spread, scale.spread / 4))
        if scale is not self._plain[0]:
            holdout = self._holding_out(scale.scores(self._values))
        self._kinds = row_models(np.isnan(holdout.given))
        self._best = Scaled(scale, holdout, start_trial(self._kinds[0], holdout, self._order, self._seed))
        self._floors, self._drift = NO_FLOORS, Drift.none(len(scale.spread))
        self._censor: RowModel | None = None
        self._series: SeriesTrial | None = None
        self._ensemble: EnsembleTrial | None = None
        self._linear: Prediction | None = None
        self._sweeps = self._stages()

    def step(self) -> Step:
        stop_reason = next(self._sweeps)
        error = min(trial.error for trial in (self._best.trial, self._series and self._series.window) if trial)
        return Step(error, min(self._values.shape), stop_reason)

    def estimate(self) -> Estimate:
        """The standardised table, as the row model fills it."""
        given = self._best.holdout.given
        n, p = (filled := with_fills(given, self._best.trial.model.predict(given, None).mean)).shape
        return Estimate(filled, np.eye(p)) if p <= n else Estimate(np.eye(n), filled.T)

    def outcome(self, *, to_widen: bool) -> SearchResult:
        """If the model is to be `widened`, it is that way of fitting a column which is judged."""
        self._sweeps.close()  # it refers back to the search, whose tables would wait for the garbage collector
        (scale, holdout, trial), mean, levels = self._best, self._choose().mean, self._levels()
        rows = trial.model
        if to_widen and isinstance(trial, FactorTrial) and not self._series:
            rows = trial.widened(holdout.given)
            mean = rows.predict(holdout.given, None).mean[holdout.cells]
        linear = self._series.model if self._series else rows
        # Refitting narrows a model's variances by more than its errors, so it is the final ones that are calibrated.
        hidden = self._forecast(Prediction(mean, linear.predict(holdout.given, self._order).variance[holdout.cells]))
        if self._ensemble and (ensemble := self._ensemble.model):
            hidden = ensemble.stacked(hidden, self._ensemble.sources)
        numbers = self._encoding.is_number[holdout.cols]
        errors = (holdout.truth - hidden.mean) / np.sqrt(hidden.variance)
        learned = Learned(
            encoding=self._encoding,
            scale=scale,
            levels=levels,
            rows=rows,
            linear=linear,
            ensemble=self._ensemble.model if self._ensemble else None,
            floors=self._floors,
            censor=self._censor or rows,
            calibration=Calibration.of(
                errors[numbers], holdout.cols[numbers], holdout.gaps[numbers], len(scale.spread)
            ),
            drift=self._drift,
        )
        return SearchResult(learned, holdout, hidden, trial.error, self._plain)

    def widened(self, found: Learned, sample: Sample) -> tuple[Learned, Scale]:
        """For a table of numbers, of which the search had some columns; and its plain scale."""
        assert isinstance(self._best.trial, FactorTrial)
        encoding, values, plain = sample.encoded(sample.table)
        scale = (found.scale.logged.any() and plain.with_logs(values, encoding.is_amount)) or plain
        rows, p = self._best.trial.widened(scale.scores(values)), values.shape[1]
        learned = Learned(
            encoding=encoding,
            scale=scale,
            levels=[levels.standardised(scale.centre, scale.spread) for levels in encoding.levels],
            rows=rows,
            linear=rows,
            floors=NO_FLOORS,
            censor=rows,
            calibration=found.calibration.widened(p),
            drift=Drift.none(p),
        )
        return learned, plain

    def _stages(self) -> Generator[StopReason | None, None, None]:
        yield from self._best.trial.sweeps()
        for kind in self._kinds[1:]:
            rival = start_trial(kind, self._best.holdout, self._order, self._seed)
            yield from rival.sweeps()
            if rival.error < self._best.trial.error:
                self._best = self._best._replace(trial=rival)
        scores = self._best.scale.scores(self._values)
        yield from self._learn_limits(scores)
        if self._time_series == "auto" and not is_serial(self._best.holdout.given):
            self._time_series = False
        if self._time_series:
            self._series = SeriesTrial(self._best.holdout, self._best.trial, self._order)
            yield from self._series.sweeps(self._start)
        linear = self._choose()
        numbers = self._encoding.is_number
        if blockings := find_blockings(np.isnan(scores), self._labellings(), numbers):
            filled = with_fills(scores, self._best.trial.model.predict(scores, None).mean)
            self._drift = yield from measure_drift(
                scores, self._hidden, filled, numbers, blockings, self._start, bool(self._series)
            )
        yield from self._try_ensemble(linear)
        if self._series:
            yield from self._series.refit(scores)
        trial = self._best.trial  # under mixtures it has too little weight to be worth a second fit
        yield from (
            trial.touch_up(scores) if self._ensemble and isinstance(trial, GaussianTrial) else trial.refit(scores)
        )
        if self._ensemble:
            self._ensemble.refit(scores, trial.model, self._seed)
        yield StopReason.NOISE_FLOOR

    def _holding_out(self, scores: Array) -> HeldOut:
        return HeldOut.of(scores, self._hidden, self._twins)

    def _start(self, holdout: HeldOut) -> RowTrial:
        return start_trial(type(self._best.trial), holdout, self._order, self._seed)

    def _levels(self) -> list[Levels]:
        return [
            levels.standardised(self._best.scale.centre, self._best.scale.spread) for levels in self._encoding.levels
        ]

    def _forecast(self, hidden: Prediction) -> Forecast:
        return Forecast.of(self._best.holdout.cols, hidden, [levels for levels in self._levels() if levels.is_class])

    def _labellings(self) -> list[Array]:
        found = [c.codes(self._sample.table[:, c.col]) for c in self._encoding.levels if not c.ordered]
        return found if self._sample.subjects is None else [*found, self._sample.subjects]

    def _learn_limits(self, scores: Array) -> Iterator[None]:
        """Where cells have limits, learn their model, and go on with their expected values put into `scores`."""
        (scale, holdout, trial), missing = self._best, np.isnan(scores)
        censored, gaps = self._encoding.located(self._sample.censored), missing.copy()
        if censored:
            gaps[censored.rows, censored.cols] = False
        fills = trial.prediction.mean[gaps[np.isnan(holdout.given)]]
        floors = find_floors(scores, gaps, fills, trial.model, amounts := self._encoding.is_amount)
        censor: RowModel = trial.model
        if not len(floors.cols) and (shared := find_shared_floor(self._values, gaps, scale, amounts, self._seed)):
            floors, drawn = shared
            yield from (start := self._start(self._holding_out(drawn))).sweeps()
            censor = start.model
        if not (limits := CellLimits.of(missing, None, censored, floors, scale)):
            return
        if isinstance(trial, GaussianTrial) and isinstance(censor, GaussianModel):
            for fit in censored_fits(censor, scores, limits, floors, trial.damping):
                censor = fit
                yield
        self._floors, self._censor = floors, censor
        blind = CellLimits.of(np.isnan(holdout.given), self._hidden, censored, floors, scale)
        assert blind is not None
        np.copyto(scores, plugged(censor, holdout.given, blind, floors)[0], where=missing)
        holdout = self._holding_out(scores)
        self._best = Scaled(scale, holdout, self._start(holdout))
        yield from self._best.trial.sweeps()

    def _choose(self) -> Prediction:
        """Settle whether row order is used, and give the linear prediction of the hidden cells."""
        if not self._linear:
            _, holdout, trial = self._best
            self._linear = by_row = Prediction(*(side[holdout.cells] for side in trial.prediction))
            if self._time_series:
                series = self._series or SeriesTrial(holdout, trial, self._order)
                gains = holdout.error(series.hidden.mean) < _ORDER_GAIN * holdout.error(by_row.mean)
                used = self._time_series != "auto" or (gains and len(holdout.truth) >= _LEAST_JUDGED)
                self._series, self._linear = (series, series.hidden) if used else (None, by_row)
        return self._linear

    def _try_ensemble(self, linear: Prediction) -> Iterator[None]:
        (_, holdout, trial), classes = self._best, [levels for levels in self._levels() if levels.is_class]
        if not EnsembleTrial.suits(holdout):
            return
        codes = [levels.codes(self._sample.table[:, levels.col]) for levels in classes]
        ensemble = EnsembleTrial(holdout, codes, classes, self._encoding.owner)
        arguments = trial.model, trial.prediction.mean, self._forecast(linear)
        if ensemble.is_promising(*arguments):
            ensemble.run(*arguments, self._drift.deviations > 0, self._seed)
            yield
            if ensemble.model:
                self._ensemble = ensemble
