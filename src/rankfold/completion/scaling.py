"""Entries as row scale × column scale × (low rank + noise).

Dividing the entries by their scales leaves the default solver's own problem, and multiplying the factors by them keeps
the rank. Unlike weights, scales also make the prior suit columns in any units.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.core.loop import Estimate, Prior
from rankfold.data.entries.grouped import COLS, ROWS
from rankfold.data.entries.triplets import Triplets
from rankfold.kernels.cpu.queries import queried_dots

_PRIOR_ENTRIES = 2  # the weight of the common level in a line's own
_RESOLUTION = 1e-5  # the least scale, as a share of a line's mean, that float32 leaves room for
_UNCAPPED = 0.99  # of scaled amounts. The rest would each take a direction, and only their excess's mean is learned


class Scaling(NamedTuple):
    """The solver sees (entry − the centre of its line on `side`)/(its row's scale × its column's)."""

    side: int
    scales: tuple[Array, Array]
    centres: Array
    is_capped: bool = False

    @classmethod
    def identity(cls, shape: tuple[int, int], side: int) -> "Scaling":
        return cls(side, (np.ones(shape[ROWS]), np.ones(shape[COLS])), np.zeros(shape[side]))

    @classmethod
    def standard(cls, entries: Triplets, side: int) -> "Scaling":
        """Each line of one side by its mean and standard deviation."""
        lines, length = lines_of(entries, side), entries.shape[side]
        counts, overall = np.bincount(lines, minlength=length), entries.values.mean(dtype=float)
        means = np.where(counts > 0, np.bincount(lines, entries.values, length) / counts.clip(1), overall)
        centred = cls.identity(entries.shape, side)._replace(centres=means)
        return centred.times(line_levels(lines, entries.values - means[lines], length), means)

    @classmethod
    def equilibrating(cls, entries: Triplets) -> "Scaling":
        """Every row and column by its root mean square. Centring may add to the rank, so it is for high levels."""
        short = shorter_first(entries)[0]
        lines, values, sizes = lines_of(entries, short), entries.values, [np.ones(length) for length in entries.shape]
        centres = line_medians(entries, short)
        if np.median(np.abs(values - centres[lines])) < np.median(np.abs(values)) / 4:
            values = values - centres[lines]
        else:
            centres[:] = 0
        for side in (ROWS, COLS) * 2:
            others = sizes[1 - side][lines_of(entries, 1 - side)]
            sizes[side] = line_levels(lines_of(entries, side), values / others, entries.shape[side])
        return cls(short, (sizes[ROWS], sizes[COLS]), centres)

    @classmethod
    def by_size(cls, entries: Triplets) -> "Scaling":
        """For amounts, whose noise grows with their size: a row's effect on the mean times a column's."""
        shares = entries.values / (mean := entries.values.mean(dtype=float))
        effects = [np.ones(length) for length in entries.shape]
        for side in (COLS, ROWS) * 3:
            others = effects[1 - side][lines_of(entries, 1 - side)]
            # The weights take the variance to grow as size^1.5, between that of counts and that of prices.
            effects[side] = credible_means(lines_of(entries, side), shares / others, others**0.5, entries.shape[side])
        return cls(COLS, (effects[ROWS], mean * effects[COLS]), np.zeros(entries.shape[COLS]), is_capped=True)

    def times(self, factors: Array, means: Array) -> "Scaling":
        """With its side's scales multiplied, for lines with these means."""
        scales = list(self.scales)
        scales[self.side] = np.maximum(scales[self.side] * factors, _RESOLUTION * np.abs(means))
        return self._replace(scales=(scales[ROWS], scales[COLS]))

    def relative_to(self, other: "Scaling") -> Array:
        return self.scales[self.side] / other.scales[self.side]

    def uncentred(self) -> "Scaling":
        return self._replace(centres=np.zeros_like(self.centres))

    def at(self, entries: Triplets) -> Array:
        return self.scales[ROWS][entries.rows] * self.scales[COLS][entries.cols]

    def applied(self, entries: Triplets) -> Triplets:
        values = (entries.values - self.centres[lines_of(entries, self.side)]) / self.at(entries)
        if self.is_capped:
            capped = values.clip(max=np.quantile(values, _UNCAPPED))
            values = capped + np.mean(values - capped)
        return entries._replace(values=values)

    def misses(self, fit: Fit, hidden: Triplets) -> Array:
        """Of a fit to scaled entries, in the data's units."""
        predictions = queried_dots(fit.left, fit.right, hidden.rows, hidden.cols) * self.at(hidden)
        return np.abs(predictions + self.centres[lines_of(hidden, self.side)] - hidden.values)

    def carried(self, fit: Fit, to: "Scaling") -> Estimate:
        """A fit to entries in this scaling, as a start in another of the same side."""
        factors, gain = [], 1.0
        for side, factor in enumerate((fit.left, fit.right)):
            shift = self.centres - to.centres if side == self.side else np.ones(len(factor))
            factors.append(np.c_[factor * self.scales[side][:, None], shift] / to.scales[side][:, None])
            gain *= np.exp(np.mean(np.log(self.scales[side] / to.scales[side])))
        return Estimate(factors[ROWS], factors[COLS], fit.noise * gain)

    def undone(self, fit: Fit) -> Fit:
        """From a fit to entries that were not centred. Its scales average 1, which suits a line not yet seen."""
        rows, cols = (scales / scales.mean() for scales in self.scales)
        root = math.sqrt(unit := self.scales[ROWS].mean() * self.scales[COLS].mean())
        left, right = fit.left * root * rows[:, None], fit.right * root * cols[:, None]
        for factor, counts in zip((left, right), fit.counts or (), strict=False):
            factor[counts == 0] = factor[counts > 0].mean(0)  # it has no scale to go by
        priors = [Prior(root * mean, unit * covariance) for mean, covariance in fit.priors or ()]
        fit = replace(fit, left=left, right=right, noise=unit * fit.noise, scales=(rows, cols))
        return replace(fit, priors=(priors[ROWS], priors[COLS])) if priors else fit


def line_levels(lines: Array, errors: Array, length: int) -> Array:
    """Each line's root mean square, shrunk toward the others' on a log scale, since units may differ by far."""
    unit, counts = np.abs(errors).max() or 1.0, np.bincount(lines, minlength=length)
    squares = np.bincount(lines, (errors / unit) ** 2, length)
    counts *= squares > 0
    logs = np.log(np.where(counts > 0, squares / counts.clip(1), 1)) / 2
    common = counts @ logs / max(counts.sum(), 1)
    return unit * np.exp((counts * logs + _PRIOR_ENTRIES * common) / (counts + _PRIOR_ENTRIES))


def line_medians(entries: Triplets, side: int) -> Array:
    """An empty line has zero."""
    lines = lines_of(entries, side)
    ends = np.cumsum(np.bincount(lines, minlength=entries.shape[side]))
    groups = np.split(entries.values[np.argsort(lines, kind="stable")], ends[:-1])
    return np.array([np.sort(group)[len(group) // 2] if len(group) else 0 for group in groups], float)


def credible_means(lines: Array, values: Array, weights: Array, length: int) -> Array:
    """Each line's weighted mean, shrunk toward the overall one by Bühlmann–Straub credibility.

    The more values vary within lines, as rare spikes do, the more of them it takes to show that a line differs.
    """
    totals, overall = np.bincount(lines, weights, length), np.average(values, weights=weights)
    means = np.bincount(lines, weights * values, length) / np.where(totals > 0, totals, 1)
    n_lines = int(np.count_nonzero(totals))
    within = weights @ (values - means[lines]) ** 2 / max(len(values) - n_lines, 1)
    between = (totals @ (means - overall) ** 2 - n_lines * within) / totals.sum()
    prior_weight = max(within / between, _PRIOR_ENTRIES) if between > 0 else np.inf
    return overall + (means - overall) * totals / (totals + prior_weight)


def shorter_first(entries: Triplets) -> list[int]:
    return sorted((COLS, ROWS), key=entries.shape.__getitem__)


def lines_of(entries: Triplets, side: int) -> Array:
    return entries.cols if side == COLS else entries.rows
