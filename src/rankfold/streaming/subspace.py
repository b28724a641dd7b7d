"""The principal components of a stream at one moment, in the data's units."""

import math
from functools import cached_property

import numpy as np

from rankfold.base.arrays import Array
from rankfold.streaming.scatter import inverse
from rankfold.streaming.summary import LEAST_NOISE, Summary


class PrincipalSubspace:
    """Of rows that were summarised as (row − origin)/unit. Each row given to a method is treated alone."""

    def __init__(self, summary: Summary, origin: Array, unit: float) -> None:
        self.summary, self.origin, self.unit = summary, np.nan_to_num(origin), unit
        self.mean = np.where(summary.known, origin + unit * summary.mean, np.nan)
        rank, _, standardize = summary.settings
        spreads, ones = np.sqrt(summary.squares / summary.degrees_of_freedom), np.ones(len(origin))
        self.scale: Array
        self.gains: Array
        self.scale, self.gains, self.size = (
            (unit * spreads, inverse(spreads), 1.0) if standardize else (ones, ones, unit)
        )
        self.axes = summary.axes[:rank] * (self.gains / math.sqrt(summary.degrees_of_freedom))
        self.energies = np.zeros(rank)
        self.energies[: len(self.axes)] = np.einsum("ij,ij->i", self.axes, self.axes)
        self.column_energies = (spreads * self.gains) ** 2

    @cached_property
    def components(self) -> Array:
        """Orthonormal rows. Where the data have too few directions, the last are arbitrary, with no variance."""
        rows = self.axes / np.sqrt(self.energies[: len(self.axes), None])
        if self.energies[-1] <= 1e-6 * self.energies[0]:
            padding = np.zeros((len(self.energies) - len(rows), rows.shape[1]))
            rows = np.linalg.qr(np.vstack([rows, padding]).T)[0].T
        return rows * np.sign(rows[np.arange(len(rows)), np.abs(rows).argmax(1)])[:, None]

    @property
    def variances(self) -> Array:
        return self.energies * self.size * self.size

    @property
    def variance_shares(self) -> Array:
        return self.energies / (self.column_energies.sum() or 1)

    @property
    def highest(self) -> Array:
        """Each column's greatest value."""
        return self.origin + self.unit * self.summary.extremes[1]

    def project(self, rows: Array) -> Array:
        """The coordinates of each row along the components."""
        return self._deviations(rows) * self.gains @ self.components.T * self.size

    def rebuild(self, coordinates: Array) -> Array:
        return coordinates @ self.components * self.scale + self.mean

    def assess(self, rows: Array) -> tuple[Array, Array]:
        """Each row's score, and the row with its gaps filled, except in a column that has never had a value.

        The score is the distance from the subspace over the observed cells, in units of the distance usual for them.
        """
        deviations, seen = self._deviations(rows), ~np.isnan(rows)
        scaled, counted = deviations * self.gains, seen & self.summary.known
        residuals = (scaled - scaled @ self.components.T @ self.components) * counted
        usual = counted @ self._usual_misfits
        ratios = np.divide(np.square(residuals).sum(1), usual, out=np.full(len(rows), np.nan), where=usual > 0)
        return np.sqrt(ratios), np.where(seen, rows, np.maximum(self.mean + self.unit * deviations, self._floors))

    @cached_property
    def _floors(self) -> Array:
        """A column that has had no negative value gets none. Its extremes are known to float32."""
        low, high = np.where(self.summary.known, self.summary.extremes, 0)
        return np.where(self.origin / self.unit + low >= -1e-5 * (high - low), 0, -np.inf)

    @cached_property
    def _usual_misfits(self) -> Array:
        left_out = self.column_energies - np.einsum("ij,ij->j", self.axes, self.axes)
        return left_out.clip(0) + LEAST_NOISE * self.column_energies.mean()

    def _deviations(self, rows: Array) -> Array:
        shifted = np.where(self.summary.known, (rows - self.origin) / self.unit, 0.0)
        if (gappy := np.isnan(shifted).any(1)).any():
            shifted[gappy] = self.summary.fill(shifted[gappy]).rows
        return shifted - self.summary.mean
