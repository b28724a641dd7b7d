"""The passes that robust PCA makes over its data. A device implements `Cells`, and the solver does not change.

A *line* is a row (axis 0) or a column (axis 1), and its *places* are the lines of the other axis.
`tests/test_robust_passes.py` states each pass in plain NumPy. An array with a value for each line is *held* on the
device of the cells. NumPy's functions work on it there, and `on_host` fetches it.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array

COLUMN_SAMPLES = 64  # evenly spaced values, for a column's median and spread


class Regression(NamedTuple):
    """The problem that every line of one axis solves, on values multiplied by their line's and their place's gain."""

    line_gain: Array
    place_gain: Array
    basis: Array
    """(places, rank + probes). The Gram matrix per observed cell of its first `rank` columns is the identity."""
    mean: Array
    ridge: Array
    """The penalty is Σ ridge (factor − mean)², over `rank` columns."""
    windows: Array
    """Per line, the residual at which a cell's weight w reaches zero."""
    dtype: type[np.floating]


class Refit(NamedTuple):
    """Per line, with the residuals r and weights w that its new factor gives."""

    factor: Array
    probed: Array
    """Σ w r × each probe"""
    median: Array
    """Of |r| inside the window, or the lower quartile of all |r| if that is more."""
    energy: Array
    """Σ (w r)²"""
    gain: Array
    """How far the line's weighted sum of squares fell."""
    shoulder: Array
    """The cells from one to two windows out, less half of those from two to four. Evenly spread errors cancel."""
    inliers: Array
    """The cells inside the window."""


class ColumnMedians(NamedTuple):
    """What a sample of each column's values shows. All are medians, and 0 for a column with no value."""

    deviation: Array
    """Of the distance from the column's median."""
    magnitude: Array
    """Of the absolute values that are not zero."""


class Cells(Protocol):
    """Observed cells held somewhere."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    counts: tuple[Array, Array]
    """The observed cells of each row and of each column."""

    def columns(self) -> ColumnMedians: ...

    def held(self, array: Array) -> Array:
        """This array, on the device of the cells."""

    def dense(self) -> Array:
        """The matrix in floats, held, with NaN in its gaps. It may be the data themselves."""

    def take(self, axis: int, lines: Array) -> "Cells":
        """A matrix of these lines alone. They are in order, and few or at most a quarter of all."""

    def refit(self, axis: int, factor: Array, regression: Regression) -> Refit:
        """The residuals, weights, gradient and step of every line. What it returns is held."""

    def outliers(self, factors: tuple[Array, Array], limits: tuple[Array, Array]) -> scipy.sparse.csr_array:
        """Data minus fit, wherever it exceeds the product of its row's and its column's limit."""
