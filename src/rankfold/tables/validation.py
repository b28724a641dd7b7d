"""How far a table's fills can be trusted, measured on observed cells that were hidden from a trial fit."""

from dataclasses import dataclass

import numpy as np

from rankfold.arrays import Array
from rankfold.solvers.loop import StopReason


@dataclass(frozen=True)
class Errors:
    """Root-mean-square errors on the hidden cells, in column standard deviations; NaN where none was hidden."""

    overall: float
    by_column: Array

    @classmethod
    def of(cls, misses: Array, cols: Array, n_cols: int) -> "Errors":
        squares, counts = np.bincount(cols, misses**2, n_cols), np.bincount(cols, minlength=n_cols)
        overall = float(np.sqrt(squares.sum() / len(cols))) if len(cols) else np.nan
        return cls(overall, np.sqrt(squares / np.where(counts, counts, np.nan)))


@dataclass(frozen=True, kw_only=True)
class Validation:
    """Rows and columns are positions in the table as it was given."""

    model: Errors
    column_mean: Errors
    interpolation: Errors
    """Linear, along the rows' order (or `times`, within `groups`), whether or not the model uses that order."""
    held_out: Array
    """The cells hidden in each column."""
    deviations: Array
    """Each column's standard deviation, which turns its errors back into its units."""
    coverage: dict[float, float]
    """For the levels 0.5, 0.8, 0.9 and 0.95: the share of hidden cells inside intervals calibrated without them."""
    uses_row_order: bool
    rank: int
    """The directions in the standardised table that stand above its noise."""
    spectrum: Array
    """The singular values of the filled, standardised table, largest first."""
    stop_reason: StopReason
    history: Array
    """A record per sweep, as in `Fit.history`."""
    log_columns: Array
    """The columns modelled on a log scale."""
    empty_columns: Array
    """The columns with no value, which are filled with 0, or the nearest bound."""
    constant_columns: Array
    """The columns with one distinct value, which are filled with it."""
    empty_rows: Array
    """The rows with no value to go by: filled from their neighbours if `uses_row_order`, else with column means."""
