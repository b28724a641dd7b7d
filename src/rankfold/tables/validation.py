"""How far a table's fills can be trusted, measured on observed cells that were hidden from a trial fit."""

from dataclasses import dataclass, replace

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.holdout import LEVELS
from rankfold.core.loop import HISTORY, StopReason
from rankfold.tables.blend import Blend
from rankfold.tables.calibration import crossed_coverage
from rankfold.tables.columns import Scale, TableScan
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.learned import Learned
from rankfold.tables.search import Sample, SearchResult
from rankfold.tables.valid import ValidValues

_FAINTEST = 1e-3  # in standard deviations, the weakest direction that counts towards the rank


@dataclass(frozen=True)
class Errors:
    """On the hidden cells; NaN where there were none, or none like the column's own gaps."""

    overall: float
    """With each column counted as often as it has gaps; in a table with no gaps, as often as it had hidden cells."""
    by_column: Array

    @classmethod
    def of(cls, by_column: Array, weights: Array, power: int = 2) -> "Errors":
        counted = np.isfinite(by_column) & (weights > 0)
        overall = np.average(by_column[counted] ** power, weights=weights[counted]) if counted.any() else np.nan
        return cls(float(overall ** (1 / power)), by_column)


@dataclass(frozen=True, kw_only=True)
class Validation:
    """Rows and columns are positions in the table as it was given."""

    model: Errors
    """Root-mean-square, in column standard deviations, for the columns of numbers and ordered scales."""
    column_mean: Errors
    interpolation: Errors
    """Linear, along the rows' order (or `times`, within `groups`), whether or not the model uses that order."""
    wrong: Errors
    """The share of wrong fills, for the columns that are filled with one of a few levels."""
    wrong_mode: Errors
    """The same, if each were filled with its commonest level."""
    held_out: Array
    """The cells hidden in each column."""
    deviations: Array
    """Each column's standard deviation, which turns its errors back into its units."""
    coverage: dict[float, float]
    """For the levels 0.5, 0.8, 0.9 and 0.95: the share of hidden cells inside intervals calibrated without them."""
    uses_row_order: bool
    uses_cycles: bool
    """Whether daily or weekly cycles are used."""
    uses_mixtures: bool
    rank: int
    """The directions in the standardised table that stand above its noise."""
    spectrum: Array
    """The singular values of the standardised table, as the model has them, largest first."""
    stop_reason: StopReason
    history: Array
    """A record per sweep, as in `Fit.history`; the residual is the least held-out error so far."""
    log_columns: Array
    """The columns modelled on a log scale."""
    floor_columns: Array
    """The columns whose gaps are taken to lie under an instrument's floor, and are filled so."""
    unchecked_columns: Array
    """The columns whose gaps are unlike any cell that could be hidden: under a floor, or far from all their values."""
    empty_columns: Array
    """The columns with no value, which are filled with 0, or the nearest bound."""
    constant_columns: Array
    """The columns with one distinct value, which are filled with it."""
    wild_cells: Array
    """The (row, column) of each value so far from the rest of its column that it was not learned from. It is kept."""
    empty_rows: Array
    """The rows with no value to go by: filled from their neighbours if `uses_row_order`, else with column means."""


def unchecked(scan: TableScan) -> Validation:
    """What is known before any fit, which is all for a table in which no column varies."""
    columns = scan.columns
    p, none = len(columns.counts), np.empty(0, int)
    no_errors = Errors(np.nan, np.full(p, np.nan))
    return Validation(
        model=no_errors,
        column_mean=no_errors,
        interpolation=no_errors,
        wrong=no_errors,
        wrong_mode=no_errors,
        held_out=np.zeros(p, int),
        deviations=np.zeros(p),
        coverage=dict.fromkeys(LEVELS, np.nan),
        uses_row_order=False,
        uses_cycles=False,
        uses_mixtures=False,
        rank=0,
        spectrum=np.empty(0),
        stop_reason=StopReason.CONVERGED,
        history=np.empty(0, HISTORY),
        log_columns=none,
        floor_columns=none,
        unchecked_columns=none,
        empty_columns=np.flatnonzero(columns.counts == 0),
        constant_columns=np.flatnonzero(columns.least == columns.most),
        wild_cells=scan.wild_cells,
        empty_rows=scan.empty_rows,
    )


def checked(
    known: Validation, outcome: SearchResult, sample: Sample, modelled: Array, valid: ValidValues, n_rows: int
) -> Validation:
    """`known`, with the findings of a search on `sample`, which has the columns `modelled`."""
    (learned, holdout, hidden, row_error, (plain, seen)), p = outcome, len(known.held_out)
    encoding, drift, owners = learned.encoding, learned.drift, modelled[learned.encoding.owner]
    firsts, cols = encoding.firsts(hidden.cols), owners[hidden.cols]
    forecast = learned.calibrated(hidden)
    fills, truth = (
        valid.snapped(learned.fills(forecast), cols[firsts]),
        sample.table[seen.rows, encoding.owner[seen.cols]],
    )
    misses = hidden.mean - holdout.truth  # which stand for an angle's two coordinates
    straight = valid.periods[cols[firsts]] == 0
    misses[firsts[straight]] = ((fills - truth[firsts]) / plain.spread[hidden.cols[firsts]])[straight]

    held_out, gaps, modes = np.bincount(cols[firsts], minlength=p), np.zeros(p), np.full(p, np.nan)
    gaps[modelled] = np.isnan(sample.table).sum(0)
    is_measured, weights = np.ones(p, bool), gaps if gaps.any() else held_out
    for levels in learned.classes:
        modes[modelled[levels.col]] = levels.values[levels.shares.argmax()]
        is_measured[modelled[levels.col]] = levels.ordered and len(levels.values) > 2
    floors = owners[learned.floors.cols]
    is_measured[unchecked_columns := np.union1d(floors, owners[drift.extrapolated])] = False

    def means(losses: Array, cols: Array, counted: Array) -> Array:
        counts = np.bincount(cols, minlength=p)
        return np.bincount(cols, losses, p) / np.where(counted & (counts > 0), counts, np.nan)

    def errors(misses: Array, least: Array | float = 0.0) -> Errors:
        return Errors.of(np.maximum(np.sqrt(means(misses**2, cols, is_measured)), least), weights)

    def wrong(guesses: Array) -> Errors:
        return Errors.of(means(~np.isclose(guesses, truth[firsts], atol=0), cols[firsts], ~np.isnan(modes)), weights, 1)

    in_blocks = np.zeros(p)
    in_blocks[owners] = drift.deviations
    lines = NearestObserved.of(np.isnan(seen.given), sample.order, (seen.rows, seen.cols)).interpolate(seen.given)
    scaled, numbers = (holdout.truth - hidden.mean) / np.sqrt(hidden.variance), encoding.is_number[hidden.cols]
    noise = learned.rows.noise
    noise = noise * max(1, row_error / np.sqrt(np.mean(noise**2)))  # a model flatters its own rows
    return replace(
        described(known, plain, learned, modelled, n_rows),
        model=errors(misses, in_blocks),
        column_mean=errors(seen.truth),
        interpolation=errors(lines - seen.truth, 1.0 * (in_blocks > 0)),  # no line is known to beat the mean there
        wrong=wrong(fills),
        wrong_mode=wrong(modes[cols[firsts]]),
        held_out=held_out,
        coverage=crossed_coverage(scaled[numbers], hidden.cols[numbers], holdout.gaps[numbers], len(owners)),
        uses_row_order=isinstance(learned.linear, Blend),
        uses_cycles=isinstance(learned.linear, Blend) and learned.linear.cycles is not None,
        uses_mixtures=learned.ensemble is not None,
        floor_columns=floors,
        unchecked_columns=unchecked_columns,
        rank=int(np.sum(learned.rows.deviations(noise.clip(_FAINTEST)) > 1 + np.sqrt(len(owners) / len(seen.given)))),
    )


def described(known: Validation, plain: Scale, learned: Learned, modelled: Array, n_rows: int) -> Validation:
    """`known`, with what the scales and the row model say of the columns `modelled`."""
    encoding, deviations = learned.encoding, np.zeros(len(known.held_out))
    spreads = plain.spread[encoding.starts]
    deviations[modelled] = np.where(encoding.periods > 0, spreads * encoding.periods / (2 * np.pi), spreads)
    spectrum = learned.rows.deviations(np.ones(len(encoding.owner)))[:n_rows] * np.sqrt(n_rows)
    log_columns = modelled[encoding.owner[learned.scale.logged]]
    return replace(known, deviations=deviations, spectrum=spectrum, log_columns=log_columns)
