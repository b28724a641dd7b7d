"""Robust PCA of a table of measurements: which cells are suspect, and what to put in their place."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, on_host
from rankfold.data.cells.protocol import Cells
from rankfold.kernels.cpu.products import paired_dots
from rankfold.kernels.threads import slices
from rankfold.robust.call import Split
from rankfold.robust.line_model import Folded, RobustRowModel

_LEAST_REPEATS = 3  # of a flag's rarer value
_BLOCK_CELLS = 1 << 22
_FEWEST_OTHERS, _SLIPS = 3, 0.01  # beside a pile: with fewer, or a smaller share, the column is a constant with slips
_SURVEY_LEVELS = 11
_GLANCE = 48  # rows, in which a pile all but surely repeats
_PILE_REACH = 10  # times the upper quartile of the other values' distances from it
_LONGEST_TAIL = 1.5  # in deviations of the column's values


class Suspects(NamedTuple):
    """Cells in row order."""

    rows: Array
    cols: Array
    expected: Array
    deviations: Array
    """Value minus fit, in deviations of the column's noise."""


class Piles(NamedTuple):
    """For each column, or NaN if it has no pile."""

    ends: Array
    reach: Array
    """How far from the pile a real reading may lie."""


@dataclass(frozen=True)
class Cleaner:
    """A `RobustRowModel`, with what the table shows of each column's kind."""

    model: RobustRowModel
    is_flag: Array
    """Columns of two values, such as 0 and 1. They inform the fit, but the rarer value is no error."""
    lowest: Array
    """0 for a column with no negative value outside its outliers, and otherwise −∞."""

    @classmethod
    def learn(
        cls, values: Array | scipy.sparse.sparray, cells: Cells, result: Split, threshold: float = 1
    ) -> "Cleaner":
        is_flag = _flags(values)
        # What moves in a video looks like a long tail too, so only a table's limits may follow one this far.
        limit = np.maximum(result.model.limit, result.model.tail.clip(max=_LONGEST_TAIL))
        limit = np.fmax(limit, find_piles(values).reach / result.model.unit)
        model = replace(result.model, limit=np.where(is_flag, np.inf, threshold * limit))
        excused = model.outliers(cells, result.rows).tocoo()
        wrongly_negative = np.bincount(excused.col, _at(values, *excused.coords) < 0, cells.shape[1])
        return cls(model, is_flag, np.where(_negatives(values) > wrongly_negative, -np.inf, 0))

    def suspects(self, cells: Cells, rows: Folded) -> Suspects:
        model, found = self.model, self.model.outliers(cells, rows).tocoo()
        expected = paired_dots(on_host(rows.left), model.loadings, found.row, found.col)
        deviations = found.data / (model.noise * model.unit)[found.col]
        return Suspects(found.row, found.col, np.maximum(expected, self.lowest[found.col]), deviations)


def find_piles(values: Array | scipy.sparse.csr_array) -> Piles:
    """The end of each column's scale if a quarter of its values rest there, as at no rain or a detection limit.

    Those can be fitted exactly, and every real reading would pass for an error. A coarse column needs three quarters.
    """
    found = np.full((2, values.shape[1]), np.nan)
    if scipy.sparse.issparse(values):
        doubtful = np.flatnonzero(_repeats_an_end(values))
        for at, column in zip(doubtful, _columns(values[:, doubtful]), strict=False):
            found[:, [at]] = _piles(column[:, None])
        return Piles(*found)
    rows = np.random.default_rng(0).permutation(len(values))[:_GLANCE]
    glance = np.sort(values[rows].T)
    doubtful = np.flatnonzero(on_host((glance[:, 1:] > glance[:, :-1]).sum(1)) < len(rows) - 1)
    for block in slices(len(doubtful), max(_BLOCK_CELLS // len(values), 1)):
        found[:, doubtful[block]] = _piles(on_host(values[:, doubtful[block]]))
    return Piles(*found)


def _repeats_an_end(values: scipy.sparse.csr_array) -> Array:
    """For each column, whether its least or its greatest value is stored more than once."""
    repeats = np.zeros(values.shape[1], bool)
    for extreme in (np.fmin, np.fmax):
        extreme.at(ends := np.full(len(repeats), np.nan), values.indices, values.data)
        repeats |= np.bincount(values.indices[values.data == ends[values.indices]], minlength=len(repeats)) > 1
    return repeats


def _piles(columns: Array) -> Array:
    found, ordered = np.full((2, columns.shape[1]), np.nan), np.sort(columns, axis=0)
    counts, n_levels = (ordered == ordered).sum(0), (ordered[1:] > ordered[:-1]).sum(0) + 1
    for from_top, ends in ((True, np.fmax.reduce(ordered)), (False, ordered[0])):
        others = counts - (ordered == ends).sum(0)
        is_pile = (others <= 0.75 * counts) & (others >= np.maximum(_FEWEST_OTHERS, _SLIPS * counts))
        at = np.flatnonzero(is_pile & (n_levels > np.where(others > 0.25 * counts, _SURVEY_LEVELS, 2)))
        quartile = ordered[(others // 4 if from_top else counts - 1 - others // 4)[at], at].astype(float)
        found[:, at] = ends[at], _PILE_REACH * np.abs(quartile - ends[at])
    return found


def _columns(values: scipy.sparse.sparray) -> list[Array]:
    by_column = scipy.sparse.csc_array(values)
    return np.split(by_column.data, by_column.indptr[1:-1])


def _at(values: Array | scipy.sparse.sparray, rows: Array, cols: Array) -> Array:
    return on_host(values[rows, cols]) if len(rows) else np.zeros(0)  # SciPy answers an empty index with a sparse array


def _negatives(values: Array | scipy.sparse.sparray) -> Array:
    """In each column."""
    if scipy.sparse.issparse(values):
        return (values < 0).sum(0)
    blocks = slices(len(values), max(_BLOCK_CELLS // values.shape[1], 1))
    return on_host(sum((values[block] < 0).sum(0) for block in blocks))


def _flags(values: Array | scipy.sparse.sparray) -> Array:
    if scipy.sparse.issparse(values):
        return np.array([len(column) > 0 and _are_flags(column[:, None])[0] for column in _columns(values)])
    # Nearly every other column shows a third value in its first few rows.
    head = np.sort(on_host(values[:16]), axis=0)
    is_flag = (head[1:] > head[:-1]).sum(0) < 2
    doubtful = np.flatnonzero(is_flag)
    for block in slices(len(doubtful), max(_BLOCK_CELLS // len(values), 1)):
        is_flag[doubtful[block]] = on_host(_are_flags(values[:, doubtful[block]]))
    return is_flag


def _are_flags(columns: Array) -> Array:
    seen = columns == columns
    low, high = (sign * np.where(seen, sign * columns, -np.inf).max(0) for sign in (-1.0, 1.0))
    n_low, n_high = (columns == low).sum(0), (columns == high).sum(0)
    return (n_low + n_high == seen.sum(0)) & (np.minimum(n_low, n_high) >= _LEAST_REPEATS)
