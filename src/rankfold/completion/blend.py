"""Weighing fits to an array's unfoldings by their misses on hidden cells."""

import math
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.array_fit import Axes, Unfolding, shares_of
from rankfold.core.fit import Fit
from rankfold.core.holdout import HELPS, wins

_LEAST_SHARE = 0.03  # of the average, below which an unfolding is not worth its time
_LOG_WEIGHT_VARIANCE = 0.5  # a priori; among few hidden cells it keeps the average from resting on a lucky unfolding


class WeighedFits(NamedTuple):
    fits: dict[Axes, Fit]
    """The one with the most say is first."""
    weights: Array
    misses: Array
    deviations: Array
    """Both of the average, at each hidden cell."""


class HiddenCells:
    """Those of `array` that `core.holdout.hide_like_gaps` numbered in `groups`."""

    def __init__(self, array: Array, groups: Array) -> None:
        self._shape, self._cells = array.shape, np.nonzero(groups)
        self._truth, self._groups = array[self._cells], groups[self._cells]
        self._n_gaps = len(np.unique(self._groups))
        self.can_judge = self._n_gaps > 1

    def prefer(self, trial: WeighedFits, incumbent: WeighedFits, share: float = HELPS) -> bool:
        """With nothing to judge by, the more thorough fit is trusted."""
        return not self.can_judge or wins(np.abs(trial.misses), share * np.abs(incumbent.misses), self._groups)

    def weigh(self, fits: dict[Axes, Fit]) -> WeighedFits:
        """Those with next to no share are left out."""
        if not self._n_gaps:
            return WeighedFits(dict(list(fits.items())[:1]), np.ones(1), np.empty(0), np.empty(0))
        cells = {columns: Unfolding(self._shape, columns).cells(self._cells) for columns in fits}
        misses = np.array([fit.predict(*cells[columns]) - self._truth for columns, fit in fits.items()])
        deviations = np.array([fit.posterior.deviation(*cells[columns]) for columns, fit in fits.items()])
        shares = shares_of(self._weights(misses, deviations), deviations).mean(1)
        kept = np.argsort(-shares)[: np.sum(shares > _LEAST_SHARE)]
        misses, deviations, items = misses[kept], deviations[kept], list(fits.items())
        shares = shares_of(weights := self._weights(misses, deviations), deviations)
        averages = (shares * misses).sum(0), (shares * deviations).sum(0)
        return WeighedFits(dict(items[at] for at in kept), weights, *averages)

    def _weights(self, misses: Array, deviations: Array) -> Array:
        """The most probable ones, if the average's misses are Gaussian."""
        if len(misses) == 1:
            return np.ones(1)
        from scipy.optimize import minimize  # slow to import

        scaled, even = misses / (np.abs(misses).max() or 1), shares_of(np.ones(len(misses)), deviations)

        def objective(logs: Array) -> tuple[float, Array]:
            shares = np.exp(logs)[:, None] * even
            shares /= shares.sum(0)
            averaged = np.einsum("uc,uc->c", shares, scaled)
            squares = averaged @ averaged + np.finfo(float).tiny
            slopes, prior = (shares * (scaled - averaged)) @ averaged / squares, logs / _LOG_WEIGHT_VARIANCE
            return float(self._n_gaps * math.log(squares) + logs @ prior) / 2, self._n_gaps * slopes + prior

        return np.exp(
            minimize(objective, np.zeros(len(misses)), jac=True, bounds=[(-20, 20)] * len(misses), tol=1e-6).x
        )
