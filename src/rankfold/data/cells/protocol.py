"""The passes that robust PCA makes over its data. A device implements `Cells`, and the solver does not change.

A *line* is a row (axis 0) or a column (axis 1), and its *places* are the lines of the other axis.
`tests/data/test_robust_passes.py` states each pass in plain NumPy.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, DeviceArray

COLUMN_SAMPLES = 64  # evenly spaced values, for a column's median and spread
Pair = tuple[DeviceArray, DeviceArray]  # for the rows, and for the columns


class Regression(NamedTuple):
    """The problem that every line of one axis solves, on values multiplied by their line's and their place's gain."""

    line_gain: DeviceArray
    place_gain: DeviceArray
    basis: DeviceArray
    """(places, rank + probes). The Gram matrix per observed cell of its first `rank` columns is the identity."""
    mean: Array
    ridge: Array
    """The penalty is Σ ridge (factor − mean)², over `rank` columns."""
    cutoffs: DeviceArray
    """Per line, Tukey's cutoff: the residual at which a cell's weight w reaches zero."""
    dtype: type[np.floating]


class Refit(NamedTuple):
    """Per line, with the residuals r and weights w that its new factor gives."""

    factor: DeviceArray
    probed: DeviceArray
    """Σ w r × each probe"""
    median: DeviceArray
    """Of |r| inside the cutoff, or the lower quartile of all |r| if that is more."""
    energy: DeviceArray
    """Σ (w r)²"""
    gain: DeviceArray
    """How far the line's weighted sum of squares fell."""
    tail_mass: DeviceArray
    """The cells from one to two cutoffs out, less half of those from two to four. Evenly spread errors cancel."""
    inliers: DeviceArray
    """The cells inside the cutoff."""


class ColumnMedians(NamedTuple):
    """What a sample of each column's values shows. All are medians, and 0 for a column with no value."""

    deviation: Array
    """Of the distance from the column's median."""
    magnitude: Array
    """Of the absolute values that are not zero."""


class Cells(Protocol):
    """The observed cells of a matrix, on some device."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    counts: tuple[Array, Array]
    """The observed cells of each row and of each column."""

    def columns(self) -> ColumnMedians: ...

    def on_device(self, array: Array) -> DeviceArray:
        """This array, on the device of the cells."""

    def dense(self) -> DeviceArray:
        """The matrix in floats, with NaN in its gaps. It may be the data themselves."""

    def take(self, axis: int, lines: Array) -> "Cells":
        """A matrix of these lines alone. They are in order, and few or at most a quarter of all."""

    def refit(self, axis: int, factor: DeviceArray, regression: Regression) -> Refit:
        """The residuals, weights, gradient and step of every line."""

    def outliers(self, factors: Pair, limits: Pair) -> scipy.sparse.csr_array:
        """Data minus fit, wherever it exceeds the product of its row's and its column's limit."""
