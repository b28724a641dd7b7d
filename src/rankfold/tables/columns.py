"""Each column's units: the map to and from the standard scores that the models see, and the bounds on its fills."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankfold.arrays import Array
from rankfold.errors import InputError
from rankfold.problems.triplets import as_dense

Bounds = tuple[ArrayLike | None, ArrayLike | None]

_PILE_CELLS, _PILE_SHARE = 5, 0.02  # so many cells at a column's extreme show that the scale ends there
_SKEWED, _VERY_SKEWED = 1.0, 2.0
_LOG_HEADROOM = 1.0  # how far above the largest logarithm seen a fill may go


@dataclass(frozen=True)
class Columns:
    """What was observed of every column."""

    counts: Array
    least: Array
    most: Array

    @classmethod
    def of(cls, values: Array) -> "Columns":
        return cls(len(values) - np.isnan(values).sum(0), np.fmin.reduce(values), np.fmax.reduce(values))

    @property
    def varying(self) -> Array:
        return self.most > self.least

    def limits(self, values: Array, bounds: Bounds | None) -> tuple[Array, Array]:
        """The given bounds, and where there are none, a sign that never changes or a pile of values at one end."""
        pile = np.maximum(_PILE_CELLS, _PILE_SHARE * self.counts)
        evident = []
        for sign, extreme in ((-1, self.least), (1, self.most)):
            piled = self.varying & ((values == extreme).sum(0) >= pile)
            evident.append(np.where(piled, extreme, np.where(sign * extreme <= 0, 0.0, sign * np.inf)))
        try:
            low, high = (np.broadcast_to(np.asarray(end, float), len(pile)) for end in bounds or (None, None))
        except (TypeError, ValueError):
            raise InputError(
                f"bounds must be (low, high), each None, a number, or {len(pile)}, one per column; got {bounds}."
            ) from None
        if (low > high).any():
            raise InputError(f"bounds must be (low, high); for column {np.argmax(low > high)} low is the greater.")
        low = np.where(np.isnan(low), np.fmin(evident[0], high), low)
        return low, np.where(np.isnan(high), np.fmax(evident[1], low), high)


@dataclass(frozen=True)
class Scale:
    """Standard scores of columns that vary, taken after a logarithm in the `logged` ones."""

    least: Array
    most: Array
    logged: Array
    centre: Array
    spread: Array

    @classmethod
    def of(cls, values: Array, least: Array, most: Array, logged: Array | None = None) -> "Scale":
        """From `values`, which may be a sample of the columns that range from `least` to `most`."""
        logged = np.zeros(len(least), bool) if logged is None else logged
        low, high = _log(np.stack([least, most]), logged, least)
        middle, size = low / 2 + high / 2, high / 2 - low / 2  # so that squares neither overflow nor vanish
        scores = (_log(values, logged, least) - middle) / size
        missing = np.isnan(scores)
        counts = len(scores) - missing.sum(0)
        centre = np.where(missing, 0, scores).sum(0) / counts
        scores = np.where(missing, 0, scores - centre)
        spread = np.sqrt(np.einsum("ij,ij->j", scores, scores) / counts)
        return cls(least, most, logged, middle + centre * size, np.where(spread > 1e-9, spread, 1) * size)

    def scores(self, values: Array) -> Array:
        scores = np.subtract(_log(values, self.logged, self.least), self.centre, order="C")
        scores /= self.spread
        return scores

    def values(self, scores: Array, cols: Array, variance: Array | None = None) -> Array:
        """Back to the units of the columns `cols`. With a variance, the mean of the distribution, not its median."""
        values = self.centre[cols] + self.spread[cols] * scores
        if self.logged.any():
            logged = np.flatnonzero(self.logged[cols])
            cols = cols[logged]
            lift = 0 if variance is None else variance[logged] * self.spread[cols] ** 2 / 2
            values[logged] = np.exp(np.minimum(values[logged] + lift, np.log(self.most[cols]) + _LOG_HEADROOM))
        return values

    def with_logs(self, values: Array) -> "Scale | None":
        """The scale worth a trial, if some positive column has a long right tail."""
        positive = np.flatnonzero(self.least > 0)
        scores = np.nan_to_num((values[:, positive] - self.centre[positive]) / self.spread[positive])
        skew = np.zeros(len(self.least))
        skew[positive] = np.einsum("ij,ij,ij->j", scores, scores, scores) / (~np.isnan(values[:, positive])).sum(0)
        skew[self.most / 2 < self.least] = 0  # over so short a range a logarithm is nearly straight
        return Scale.of(values, self.least, self.most, skew > _SKEWED) if (skew > _VERY_SKEWED).any() else None


def as_table(values: ArrayLike, n_cols: int | None = None) -> Array:
    table = as_dense(values, "values").astype(np.float64, copy=False)
    if n_cols not in (None, table.shape[1]):
        raise InputError(f"The table has {table.shape[1]} columns, and the model was fitted on {n_cols}.")
    refuse_infinity(table, range(table.shape[1]))
    return table


def refuse_infinity(values: Array, names: Sequence[Any]) -> None:
    if (infinite := np.isinf(values)).any():
        row, col = np.unravel_index(infinite.argmax(), values.shape)
        raise InputError(
            f"Row {row}, column {names[col]!r} holds infinity. Correct it, or make it NaN to have it filled."
        )


def _log(values: Array, logged: Array, least: Array) -> Array:
    if not logged.any():
        return values
    values = values.copy()
    values[:, logged] = np.log(np.maximum(values[:, logged], least[logged] / 2))  # new rows may hold a zero
    return values
