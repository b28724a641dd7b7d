"""Hidden cells at no cost in data: what a fit would miss an entry by, had it not seen that entry.

Given the other factor, a row's factor is a ridge regression on its entries, so leaving one out divides its residual
by 1 − leverage. That is exact for a sample of lines on the side whose lines are the shorter. The longer lines, each of
which rests less on any entry, are allowed for by their typical leverage.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.core.holdout import HELPS, wins
from rankfold.core.loop import Estimate
from rankfold.core.posterior import Posterior
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import occupied_shape
from rankfold.kernels.cpu.projection import regress_lines

_LINES = 256


class LeftOut:
    """Judges fits to these entries, all on the same cells."""

    def __init__(self, entries: Triplets, counts: tuple[Array, Array]) -> None:
        self._counts, self._side = counts, int(np.argmax(occupied_shape(counts)))
        own, other = (entries.rows, entries.cols)[:: 1 - 2 * self._side]
        chosen = np.zeros(entries.shape[self._side], bool)
        chosen[np.random.default_rng(0).permutation(np.flatnonzero(counts[self._side]))[:_LINES]] = True
        cells = np.flatnonzero(chosen[own])
        cells = cells[np.argsort(own[cells], kind="stable")]
        self._lines, self._others, self._values = own[cells], other[cells], entries.values[cells]
        self._starts = np.r_[0, np.cumsum(counts[self._side][chosen])]

    def prefers(self, trial: Estimate | Fit, incumbent: Estimate | Fit, share: float = HELPS) -> bool:
        """Whether the trial's misses are clearly below this share of the incumbent's."""
        return wins(self.misses(trial), share * self.misses(incumbent), self._lines)

    def shrinks(self, trial: Estimate, incumbent: Estimate, share: float) -> bool:
        """Whether the typical miss, a geometric mean that lines with too few entries cannot sway, falls to `share`."""
        theirs, ours = (np.log(self.misses(fit).clip(np.finfo(float).tiny)) for fit in (trial, incumbent))
        return bool(np.mean(theirs - ours) < np.log(share))

    def misses(self, fit: Estimate | Fit) -> Array:
        """Their sizes, in the data's units."""
        posterior = Posterior(fit.left, fit.right, fit.noise, self._counts, fit.priors)
        own, other = (posterior.rows, posterior.cols)[:: 1 - 2 * self._side]
        targets, width = (self._values - own.baseline[self._others]) / own.unit, fit.left.shape[1]
        factor, basis = np.empty((len(self._starts) - 1, width)), np.empty((len(targets), width))
        residuals = np.empty_like(targets)
        regress_lines(self._starts, self._others, targets, own.loadings, own.noise_variance, factor, basis, residuals)
        spare = (1 - np.einsum("ij,ij->i", basis, basis)).clip(np.finfo(float).eps)
        inflation = 1 + (other.variances @ other.energy)[self._others] / other.noise_variance
        return np.abs(residuals) / spare * inflation * own.unit
