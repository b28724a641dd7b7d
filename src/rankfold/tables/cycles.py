"""Daily and weekly cycles, as harmonics of the clock, so that they are found at any time step."""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.order import RowOrder

_WEEK = 7 * 86_400
_DAILY, _WEEKLY = 7 * np.arange(1, 9), np.flatnonzero(np.arange(28) % 7)  # in turns a week
_FOLDS, _SWEEPS = 4, 3
_LEAST_SHARE = 0.02  # of some column's variance


class Cycles(NamedTuple):
    turns: Array
    """Of each harmonic, in a week."""
    amplitudes: Array
    """The cosines' and then the sines' × columns."""

    def profile(self, order: RowOrder) -> Array:
        """Rows × columns; zero if the rows have no dates."""
        if order.seconds is None:
            return np.zeros((len(order.rows), self.amplitudes.shape[1]))
        return _waves(order.seconds, self.turns) @ self.amplitudes


def find_cycles(scores: Array, order: RowOrder) -> Cycles | None:
    """Each harmonic is fitted apart in a few stretches of time, and shrunk by how little they agree."""
    if order.seconds is None or not order.step:
        return None
    turns, span = np.r_[_DAILY, _WEEKLY], np.ptp(order.seconds) + order.step
    turns = turns[(span >= _FOLDS * np.where(turns % 7, _WEEK, _WEEK / 7)) & (2 * turns * order.step < _WEEK)]
    if not len(turns) or len(scores) < 4 * _FOLDS * len(turns):
        return None
    folds = np.array_split(np.argsort(order.seconds, kind="stable"), _FOLDS)
    fits = np.stack([_regressed(scores[rows], _waves(order.seconds[rows], turns)) for rows in folds])
    fits = fits.reshape(_FOLDS, 2, len(turns), -1)
    mean, noise = fits.mean(0), fits.var(0, ddof=1).sum(0) / _FOLDS
    amplitudes = (mean * (1 - 2 * noise / ((mean**2).sum(0) + 1e-300)).clip(0)).reshape(2 * len(turns), -1)
    return Cycles(turns, amplitudes) if (amplitudes**2).sum(0).max() / 2 > _LEAST_SHARE else None


def _regressed(scores: Array, waves: Array) -> Array:
    """Least squares on the observed cells, by sweeps that share one Gram matrix among the columns."""
    waves = np.c_[waves, np.ones(len(waves))]
    solver = np.linalg.solve(waves.T @ waves + 1e-3 * len(waves) * np.eye(waves.shape[1]), waves.T)
    amplitudes = np.zeros((waves.shape[1], scores.shape[1]))
    for _ in range(_SWEEPS):
        amplitudes += solver @ np.nan_to_num(scores - waves @ amplitudes)
    return amplitudes[:-1]


def _waves(seconds: Array, turns: Array) -> Array:
    moments, which = np.unique(seconds % _WEEK, return_inverse=True)  # far fewer than the rows
    phases = moments[:, None] * (2 * np.pi / _WEEK * turns)
    return np.hstack([np.cos(phases), np.sin(phases)])[which]
