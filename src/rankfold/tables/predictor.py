"""What every model of a table offers. Models see standard scores, and list the missing cells in reading order."""

from typing import NamedTuple, Protocol

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.order import RowOrder


class Prediction(NamedTuple):
    """About each missing cell."""

    mean: Array
    variance: Array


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
