"""Robust PCA of a table of measurements, as `RobustPCA` and `rankfold separate` both do it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array, on_host
from rankfold.core.fit import Fit
from rankfold.core.loop import Limits
from rankfold.data.cells.protocol import Cells
from rankfold.errors import InputError
from rankfold.kernels.cpu.products import paired_dots
from rankfold.robust.call import split
from rankfold.robust.line_model import MEDIAN_SIZE, Folded, RobustRowModel
from rankfold.robust.marginals import Marginals, Values, observed_columns, values_at
from rankfold.robust.reweighted import Search
from rankfold.schema.limits import evident_bounds

_LEAST_ROWS = 5
_LONGEST_TAIL = 1.5  # in deviations of the column's values


class Suspects(NamedTuple):
    """Cells in row order."""

    rows: Array
    cols: Array
    values: Array
    expected: Array
    deviations: Array
    """Value minus fit, in deviations of the column's noise."""


@dataclass(frozen=True)
class Cleaner:
    """A `RobustRowModel`, with what the table shows of each column."""

    model: RobustRowModel
    marginals: Marginals
    bounds: tuple[Array, Array]

    @classmethod
    def learn(
        cls, values: Values, cells: Cells, rng: np.random.Generator, limits: Limits, rank: int | None, threshold: float
    ) -> tuple["Cleaner", Fit]:
        """Call it inside `using_threads`, and pass the fit through `delivered`."""
        if cells.shape[0] < _LEAST_ROWS or cells.shape[1] < 2:
            raise InputError(
                f"Telling errors from data takes at least {_LEAST_ROWS} rows and 2 columns of measurements, and the "
                f"table has {cells.shape[0]:,} sample(s) of {cells.shape[1]:,} feature(s). Was it misread?"
            )
        marginals = Marginals.of(values)
        fit, model, rows = split(cells, rng, limits, Search(rank=rank, steps=marginals.resolution))
        noise = model.noise.copy()
        for at, lines, column in observed_columns(values, ~np.isnan(marginals.mass)):
            residuals = (column - fit.left[lines] @ fit.right[at])[column != marginals.mass[at]]
            noise[at] = max(noise[at], np.median(np.abs(residuals)) / MEDIAN_SIZE / model.unit[at])
        # What moves in a video looks like a long tail too, so only a table's limits may follow one this far.
        limit = np.maximum(model.limit * noise / model.noise, model.tail.clip(max=_LONGEST_TAIL))
        unbounded = np.full(len(limit), np.inf)
        cleaner = cls(replace(model, limit=threshold * limit), marginals, (-unbounded, unbounded))
        return replace(cleaner, bounds=_bounds(values, marginals, cleaner.suspects(values, cells, rows))), fit

    def suspects(self, values: Values, cells: Cells, rows: Folded | None = None) -> Suspects:
        model, rows = self.model, rows or self.model.fold_in(cells)
        found = model.outliers(cells, rows).tocoo()
        given, (low, high) = values_at(values, found.row, found.col), self.bounds
        is_whole = (self.marginals.step == 1) & (self.marginals.quantiles[1] % 1 == 0)
        expected = paired_dots(on_host(rows.left), model.loadings, found.row, found.col)
        expected = np.where(is_whole[found.col], expected.round(), expected)
        deviations = found.data / (model.noise * model.unit)[found.col]
        parts = found.row, found.col, given, expected.clip(low[found.col], high[found.col]), deviations
        return Suspects(*(part[given != self.marginals.mass[found.col]] for part in parts))


def _bounds(values: Values, marginals: Marginals, errors: Suspects) -> tuple[Array, Array]:
    """The evident ones, apart from the errors. Without ties a column shows none but its sign."""
    wrongly_negative = np.bincount(errors.cols, errors.values < 0, values.shape[1])
    low = np.where(on_host((values < 0).sum(0)) > wrongly_negative, -np.inf, 0)
    high = np.full(len(low), np.inf)
    for at, rows, column in observed_columns(values, marginals.resolution > 0):
        column[np.isin(rows, errors.rows[errors.cols == at])] = np.nan
        (low[at],), (high[at],) = evident_bounds(column[:, None])
    return low, high
