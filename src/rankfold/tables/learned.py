"""All that was learned of the columns that vary, and the way from their rows to forecasts and back to their units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.schema.kinds import Censored
from rankfold.tables.calibration import Calibration
from rankfold.tables.censoring import CellLimits, Floors, plugged
from rankfold.tables.columns import Scale
from rankfold.tables.drift import Drift
from rankfold.tables.encoding import Encoding
from rankfold.tables.ensemble import Ensemble
from rankfold.tables.levels import Levels
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Forecast, Prediction, Predictor, RowModel


class EncodedRows(NamedTuple):
    values: Array
    scores: Array
    order: RowOrder | None
    """None unless it is used."""
    limits: CellLimits | None


@dataclass(frozen=True, kw_only=True)
class Learned:
    encoding: Encoding
    scale: Scale
    levels: list[Levels]
    """The encoding's, in standard scores."""
    rows: RowModel
    linear: Predictor
    """`rows`, or its blend with the rows around."""
    ensemble: Ensemble | None = None
    floors: Floors
    censor: RowModel
    """The model of the cells that have limits."""
    calibration: Calibration
    drift: Drift

    @property
    def classes(self) -> list[Levels]:
        return [levels for levels in self.levels if levels.is_class]

    def read(
        self, values: Array, order: RowOrder | None, censored: Censored | None, exempt: Array | None
    ) -> EncodedRows:
        scores = self.scale.scores(self.encoding.coordinates(values))
        exempt = None if exempt is None else exempt.take(self.encoding.owner, 1)
        limits = CellLimits.of(np.isnan(scores), exempt, self.encoding.located(censored), self.floors, self.scale)
        return EncodedRows(values, scores, order, limits)

    def forecast(self, rows: EncodedRows) -> Forecast:
        """Of all the gaps, with the models' own variances."""
        scores, within = (
            plugged(self.censor, rows.scores, rows.limits, self.floors) if rows.limits else (rows.scores, None)
        )
        found = Forecast.of(_gap_columns(scores), self.linear.predict(scores, rows.order), classes := self.classes)
        if self.ensemble and len(found.cols):
            found = self.ensemble.forecast(scores, [c.codes(rows.values[:, c.col]) for c in classes], self.rows, found)
        if not (rows.limits and within):
            return found
        free = ~rows.limits.limited
        within.mean[free], within.variance[free] = found.mean, found.variance
        return Forecast(_gap_columns(rows.scores), *within, found.probabilities)

    def calibrated(self, forecast: Forecast) -> Forecast:
        return forecast._replace(variance=forecast.variance * self.calibration.widths[forecast.cols] ** 2)

    def hedged(self, rows: EncodedRows, forecast: Forecast) -> Forecast:
        """Calibrated, and widened for drift. Fills do without that, since on a log scale it would raise them."""
        least = self.drift.least_deviation(rows.scores, forecast.cols, rows.order)
        return forecast._replace(variance=np.maximum(self.calibrated(forecast).variance, least**2))

    def probabilities(self, forecast: Forecast, wanted: list[Levels]) -> list[Array]:
        """For each of these columns, its gaps × its levels."""
        known = {levels.col: part for levels, part in zip(self.classes, forecast.probabilities, strict=True)}
        others = [levels for levels in wanted if levels.col not in known]
        found = Forecast.of(forecast.cols, Prediction(forecast.mean, forecast.variance), others).probabilities
        known.update((levels.col, part) for levels, part in zip(others, found, strict=True))
        return [known[levels.col] for levels in wanted]

    def decoded(self, values: Array, cols: Array, levels: list[Levels], codes: list[Array]) -> Array:
        """One value for each gap: from cells in the coordinates' units, or in these `levels` from their `codes`."""
        for column, chosen in zip(levels, codes, strict=True):
            values[cols == column.start] = column.values[chosen]
        return self.encoding.decoded(values, cols)

    def fills(self, forecast: Forecast) -> Array:
        classes, values = self.classes, self.scale.values(forecast.mean, forecast.cols, forecast.variance)
        codes = [levels.best(part) for levels, part in zip(classes, forecast.probabilities, strict=True)]
        return self.decoded(values, forecast.cols, classes, codes)

    def interval(self, forecast: Forecast, level: float) -> tuple[Array, Array]:
        """An unordered category has its fill at both ends, and an angle's interval runs clockwise from low to high."""
        (cols, mean, variance, probabilities), classes, fills = forecast, self.classes, self.fills(forecast)
        half_width, firsts = self.calibration.half_width(level) * np.sqrt(variance), self.encoding.firsts(cols)
        periods = self.encoding.periods[self.encoding.owner[cols[firsts]]]
        angles = np.flatnonzero(periods)
        pairs = firsts[angles, None] + np.arange(2)
        points, spreads = (
            self.scale.centre[cols[pairs]] + self.scale.spread[cols[pairs]] * mean[pairs],
            self.scale.spread[cols[pairs]],
        )
        across = np.hypot(*(points[:, ::-1] * spreads * half_width[pairs]).T) / (points**2).sum(1).clip(1e-12)
        turns = np.minimum(across / (2 * np.pi), 0.499)

        def end(sign: int) -> Array:
            pairs = zip(classes, probabilities, strict=True)
            codes = [c.quantile(part, (1 + sign * level) / 2) if c.ordered else c.best(part) for c, part in pairs]
            ends = self.decoded(self.scale.values(mean + sign * half_width, cols), cols, classes, codes)
            ends[angles] = fills[angles] + sign * turns * periods[angles]
            return sign * np.maximum(sign * ends, sign * fills)  # on a log scale the mean may lie beyond a quantile

        return end(-1), end(1)


def _gap_columns(scores: Array) -> Array:
    return np.flatnonzero(np.isnan(scores)) % scores.shape[1]
