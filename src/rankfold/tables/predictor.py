"""What every model of a table offers. Models see standard scores, and list the missing cells in reading order."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.levels import Levels
from rankfold.tables.order import RowOrder


class Prediction(NamedTuple):
    """About each missing cell."""

    mean: Array
    variance: Array


class Forecast(NamedTuple):
    """About some missing cells, among which a column's coordinates stay together."""

    cols: Array
    mean: Array
    variance: Array
    probabilities: list[Array]
    """For each class, its gaps × its levels."""

    @classmethod
    def of(cls, cols: Array, prediction: Prediction, classes: Sequence[Levels]) -> "Forecast":
        mean, variance = prediction
        cells = (levels.cells(cols) for levels in classes)
        return cls(
            cols, mean, variance, [c.posterior(mean[at], variance[at]) for c, at in zip(classes, cells, strict=True)]
        )

    @classmethod
    def joined(cls, parts: Sequence["Forecast"]) -> "Forecast":
        cols, means, variances, probabilities = zip(*parts, strict=True)
        by_class = [np.concatenate(views) for views in zip(*probabilities, strict=True)]
        return cls(np.concatenate(cols), np.concatenate(means), np.concatenate(variances), by_class)

    def at(self, chosen: Array, classes: Sequence[Levels]) -> "Forecast":
        """The cells that a mask chooses."""
        pairs = zip(self.probabilities, classes, strict=True)
        probabilities = [part[chosen[self.cols == levels.start]] for part, levels in pairs]
        return Forecast(self.cols[chosen], self.mean[chosen], self.variance[chosen], probabilities)


class Predictor(Protocol):
    """Models of single rows need no `order`."""

    def predict(self, scores: Array, order: RowOrder | None) -> Prediction: ...

    def scatter(self, scores: Array, order: RowOrder | None, rng: np.random.Generator) -> Array:
        """A joint draw of the errors of the predictions, each in units of its standard deviation."""


class RowModel(Predictor, Protocol):
    @property
    def noise(self) -> Array:
        """Each column's standard deviation, given all the others."""

    def residuals(self, filled: Array) -> Array:
        """What the other cells of its row leave unexplained of each cell."""

    def deviations(self, units: Array) -> Array:
        """The spread of rows along each principal axis, largest first, with each column in these units."""


def with_fills(scores: Array, fills: Array) -> Array:
    filled = scores.copy()
    filled.reshape(-1)[np.flatnonzero(np.isnan(scores))] = fills
    return filled
