"""Each column's units: the map to and from the standard scores that the models see, and the bounds on its fills."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rankfold.arrays import Array
from rankfold.errors import InputError

Bounds = tuple[ArrayLike | None, ArrayLike | None]

_PILE_CELLS, _PILE_SHARE = 5, 0.02  # so many cells at a column's extreme show that the scale ends there
_SKEWED = 2.0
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
                f"bounds must be (low, high), each None, a number, or one for each of {len(pile)} columns; got {bounds}."
            ) from None
        if (low > high).any():
            raise InputError(f"bounds must be (low, high); for column {np.argmax(low > high)} low is the greater.")
        low = np.where(np.isnan(low), np.fmin(evident[0], high), low)
        return low, np.where(np.isnan(high), np.fmax(evident[1], low), high)


@dataclass(frozen=True)
class Scale:
    """Standard scores of columns that vary, taken after a logarithm in the `logged` ones."""

    centre: Array
    spread: Array
    logged: Array
    least: Array
    most: Array

    @classmethod
    def of(cls, values: Array, logged: Array | None = None) -> "Scale":
        logged = np.zeros(values.shape[1], bool) if logged is None else logged
        least, most = np.fmin.reduce(values), np.fmax.reduce(values)
        values = _log(values, logged, least)
        size = np.fmax.reduce(np.abs(values))  # so that squares neither overflow nor vanish
        seen = ~np.isnan(values)
        scores, counts = np.where(seen, values / size, 0), seen.sum(0)
        centre = scores.sum(0) / counts
        scores = (scores - centre) * seen
        spread = np.sqrt(np.einsum("ij,ij->j", scores, scores) / counts)
        return cls(centre * size, np.where(spread > 0, spread, 1) * size, logged, least, most)

    def scores(self, values: Array) -> Array:
        return (_log(values, self.logged, self.least) - self.centre) / self.spread

    def values(self, scores: Array, cols: Array, variance: Array | None = None) -> Array:
        """Back to the units of the columns `cols`. With a variance, the mean of the distribution, not its median."""
        values = self.centre[cols] + self.spread[cols] * scores
        if (logged := self.logged[cols]).any():
            cols = cols[logged]
            lift = 0 if variance is None else variance[logged] * self.spread[cols] ** 2 / 2
            values[logged] = np.exp(np.minimum(values[logged] + lift, np.log(self.most[cols]) + _LOG_HEADROOM))
        return values


def skewed(scale: Scale, scores: Array) -> Array:
    """The positive columns with a long right tail, for which a log scale is worth a trial."""
    return (scale.least > 0) & (np.nanmean(scores * scores * scores, 0) > _SKEWED)


def _log(values: Array, logged: Array, least: Array) -> Array:
    if not logged.any():
        return values
    values = values.copy()
    values[:, logged] = np.log(np.maximum(values[:, logged], least[logged] / 2))  # new rows may hold a zero
    return values
