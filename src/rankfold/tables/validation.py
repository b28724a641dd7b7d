"""How far a table's fills can be trusted, measured on observed cells that were hidden from a trial fit."""

from dataclasses import dataclass, replace

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.holdout import LEVELS
from rankfold.core.loop import HISTORY, StopReason
from rankfold.tables.calibration import crossed_coverage
from rankfold.tables.columns import ColumnStatistics, Scale
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import RowModel
from rankfold.tables.search import SearchResult

_FAINTEST = 1e-3  # in standard deviations, the weakest direction that counts towards the rank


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
    """The singular values of the standardised table, as the model has them, largest first."""
    stop_reason: StopReason
    history: Array
    """A record per sweep, as in `Fit.history`; the residual is the least held-out error so far."""
    log_columns: Array
    """The columns modelled on a log scale."""
    empty_columns: Array
    """The columns with no value, which are filled with 0, or the nearest bound."""
    constant_columns: Array
    """The columns with one distinct value, which are filled with it."""
    wild_cells: Array
    """The (row, column) of each value so far from the rest of its column that it was not learned from. It is kept."""
    empty_rows: Array
    """The rows with no value to go by: filled from their neighbours if `uses_row_order`, else with column means."""


def unchecked(columns: ColumnStatistics, empty_rows: Array, wild_cells: Array) -> Validation:
    """What is known before any fit, which is all for a table in which no column varies."""
    p, none = len(columns.counts), np.empty(0, int)
    no_errors = Errors.of(np.empty(0), none, p)
    return Validation(
        model=no_errors,
        column_mean=no_errors,
        interpolation=no_errors,
        held_out=np.zeros(p, int),
        deviations=np.zeros(p),
        coverage=dict.fromkeys(LEVELS, np.nan),
        uses_row_order=False,
        rank=0,
        spectrum=np.empty(0),
        stop_reason=StopReason.CONVERGED,
        history=np.empty(0, HISTORY),
        log_columns=none,
        empty_columns=np.flatnonzero(columns.counts == 0),
        constant_columns=np.flatnonzero(columns.least == columns.most),
        wild_cells=wild_cells,
        empty_rows=empty_rows,
    )


def checked(
    known: Validation, outcome: SearchResult, order: RowOrder, modelled: Array, limits: tuple[Array, Array], n_rows: int
) -> Validation:
    """`known`, with the findings of a search on the columns `modelled`."""
    (plain, holdout), (mean, variance), p = outcome.plain, outcome.prediction, len(known.held_out)
    cols = modelled[holdout.cols]
    fills = outcome.scale.values(mean, holdout.cols, variance * outcome.calibration.widths[holdout.cols] ** 2)
    fills = (fills.clip(limits[0][cols], limits[1][cols]) - plain.centre[holdout.cols]) / plain.spread[holdout.cols]
    model = Errors.of(fills - holdout.truth, cols, p)
    lines = NearestObserved.of(np.isnan(holdout.given), order, (holdout.rows, holdout.cols)).interpolate(holdout.given)
    errors = (outcome.holdout.truth - mean) / np.sqrt(variance)
    rows, n_learned = outcome.rows, len(holdout.given)
    noise = rows.noise * max(1, outcome.row_error / np.sqrt(np.mean(rows.noise**2)))  # a model flatters its own rows
    strengths = rows.deviations(noise.clip(_FAINTEST))
    return replace(
        described(known, plain, outcome.scale, rows, modelled, n_rows),
        model=model,
        column_mean=Errors.of(holdout.truth, cols, p),
        interpolation=Errors.of(lines - holdout.truth, cols, p),
        held_out=np.bincount(cols, minlength=p),
        coverage=crossed_coverage(errors, holdout.cols, holdout.gaps, len(modelled)),
        uses_row_order=outcome.predictor is not outcome.rows,
        rank=int(np.sum(strengths > 1 + np.sqrt(len(modelled) / n_learned))),
    )


def described(
    known: Validation, plain: Scale, chosen: Scale, rows: RowModel, modelled: Array, n_rows: int
) -> Validation:
    """`known`, with what the scales and the row model say of the columns `modelled`."""
    deviations = np.zeros(len(known.held_out))
    deviations[modelled] = plain.spread
    spectrum = rows.deviations(np.ones(len(modelled)))[:n_rows] * np.sqrt(n_rows)
    return replace(known, deviations=deviations, spectrum=spectrum, log_columns=modelled[chosen.logged])
