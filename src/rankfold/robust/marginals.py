"""What each column's own values show, before any fit: its rounding, a point mass, and its quantiles."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array, DeviceArray, on_host
from rankfold.kernels.threads import slices

Values: TypeAlias = DeviceArray | scipy.sparse.csr_array

_SHARES = np.array([0.02, 0.1, 0.5, 0.9, 0.98])
_SAMPLED_ROWS, _BLOCK_COLUMNS = 2048, 1024
_SURVEY_LEVELS = 11
_FEWEST_OTHERS = 3  # beside a point mass; with fewer, the column is a constant with slips


class Marginals(NamedTuple):
    """A member for each column."""

    quantiles: Array
    """As rows: those at 2%, 10%, 50%, 90% and 98% of the values beside a point mass."""
    mass: Array
    """The value of a quarter of the cells, such as no rain or a detection limit, or NaN. On a scale, three quarters."""
    step: Array
    """To which a coarse column is rounded, or 0."""
    resolution: Array
    """The step, or how far the nearer values lie from the point mass. Any closer fit would only match the ties."""
    n_values: Array
    """Beside the point mass."""

    @classmethod
    def of(cls, values: Values, n_observed: Array) -> "Marginals":
        n_columns = values.shape[1]
        quantiles, (step, resolution) = np.zeros((len(_SHARES), n_columns)), np.zeros((2, n_columns))
        found = cls(quantiles, np.full(n_columns, np.nan), step, resolution, n_observed.copy())
        has_ties = np.ones(n_columns, bool)
        # For a column without ties a sample serves, sorted on its own device.
        for block in () if scipy.sparse.issparse(values) else slices(n_columns, _BLOCK_COLUMNS):
            ordered = np.sort(values[:: 1 + len(values) // _SAMPLED_ROWS, block].T)
            counts = on_host((ordered == ordered).sum(1))
            has_ties[block] = on_host((ordered[:, 1:] > ordered[:, :-1]).sum(1)) <= 0.8 * counts
            for count in np.unique(counts):
                alike, places = np.flatnonzero(counts == count), np.rint(max(count - 1, 0) * _SHARES).astype(int)
                found.quantiles[:, block][:, alike] = on_host(ordered[alike[:, None], places]).T
        for at, _, column in observed_columns(values, has_ties):
            levels, counts = np.unique(column, return_counts=True)
            if len(repeated := levels[counts > 1]) > 1 and 2 * len(levels) <= len(column):
                found.step[at] = np.quantile(np.diff(repeated), 0.5, method="lower")  # a gross error makes a wide one
            share = 0.25 if len(levels) > _SURVEY_LEVELS else 0.75
            if share * len(column) <= counts.max(initial=-1) <= len(column) - _FEWEST_OTHERS:
                found.mass[at] = mass = levels[counts.argmax()]
                column = column[column != mass]
                found.n_values[at] = len(column)
                found.resolution[at] = np.quantile(np.abs(column - mass), 0.25)
            found.quantiles[:, at] = np.quantile(column, _SHARES, method="nearest") if len(column) else np.nan
        return found._replace(resolution=np.maximum(found.resolution, found.step))

    def is_common(self, values: Array, cols: Array) -> Array:
        """Which values are their column's point mass, or among the usual levels of a short scale."""
        low, high = self.quantiles[0, cols], self.quantiles[-1, cols]
        is_level = (low <= values) & (values <= high) & (high - low < _SURVEY_LEVELS * self.step[cols])
        return is_level | (values == self.mass[cols])

    def is_intermittent(self, n_observed: Array) -> Array:
        """Whether a column is an amount that mostly rests at one end, like rain. It has no noise, only a tail."""
        low, high = self.quantiles[[1, 3]]
        is_at_end = (self.mass < low) | (high < self.mass)
        return is_at_end & (2 * self.n_values < n_observed) & (high - low > 2 * self.step)

    @property
    def centre(self) -> Array:
        """The point mass, or else the median."""
        return np.nan_to_num(np.where(np.isnan(self.mass), self.quantiles[2], self.mass))

    @property
    def distances(self) -> Array:
        """Of the quantiles from the median. Rounding may hide half a step."""
        return np.maximum(np.abs(self.quantiles - self.quantiles[2]), self.step / 2)


def observed_columns(values: Values, chosen: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each column of this mask: its position, the rows in which it has a value, and those values."""
    stored = scipy.sparse.csc_array(values) if scipy.sparse.issparse(values) and chosen.any() else None
    for at in np.flatnonzero(chosen).tolist():
        if stored is None:
            rows, column = np.arange(len(values)), on_host(values[:, at])
        else:
            rows, column = (part[stored.indptr[at] : stored.indptr[at + 1]] for part in (stored.indices, stored.data))
        yield at, rows[column == column], column[column == column].astype(float)


def values_at(values: Values, rows: Array, cols: Array) -> Array:
    # SciPy answers an empty index with a sparse array.
    return on_host(values[rows, cols]).astype(float) if len(rows) else np.zeros(0)
