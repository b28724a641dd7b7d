"""Daily and weekly cycles, as harmonics of the clock, so that they are found at any time step."""

from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.order import RowOrder

_WEEK = 7 * 86_400
_DAILY, _WEEKLY = 7 * np.arange(1, 9), np.flatnonzero(np.arange(28) % 7)  # in turns a week
_FOLDS, _SWEEPS = 4, 5
_LEAST_SHARE = 0.02  # of some column's variance


class Cycles(NamedTuple):
    turns: Array
    """Of each harmonic, in a week."""
    amplitudes: Array
    """Each harmonic's cosine and sine × columns."""

    def profile(self, order: RowOrder) -> Array:
        """Rows × columns; zero if the rows have no dates."""
        if order.seconds is None:
            return np.zeros((len(order.rows), self.amplitudes.shape[1]))
        return _waves(order.seconds, self.turns) @ self.amplitudes


def find_cycles(scores: Array, order: RowOrder) -> Cycles | None:
    """The daily one first, since the weekly one could as well trace the hole that a lost day leaves in it."""
    if order.seconds is None or not order.step:
        return None
    seconds, found = order.seconds, []
    for period, turns in ((_WEEK / 7, _DAILY), (_WEEK, _WEEKLY)):
        turns = turns[2 * turns * order.step < _WEEK]
        if len(turns) and np.ptp(seconds) + order.step >= _FOLDS * period and len(scores) >= 4 * _FOLDS * len(turns):
            found.append(Cycles(turns, _agreed_amplitudes(scores, seconds, turns)))
            scores = scores - found[-1].profile(order)
    if not found:
        return None
    cycles = Cycles(*map(np.concatenate, zip(*found, strict=True)))
    return cycles if (cycles.amplitudes**2).sum(0).max() / 2 > _LEAST_SHARE else None


def _agreed_amplitudes(scores: Array, seconds: Array, turns: Array) -> Array:
    """Each harmonic is fitted apart in a few stretches of time, and shrunk by how little they agree."""
    folds = np.array_split(np.argsort(seconds, kind="stable"), _FOLDS)
    fits = np.stack([_regressed(scores[rows], _waves(seconds[rows], turns)) for rows in folds])
    fits = fits.reshape(_FOLDS, len(turns), 2, -1)
    mean, noise = fits.mean(0), fits.var(0, ddof=1).sum(1, keepdims=True) / _FOLDS
    return (mean * (1 - 2 * noise / ((mean**2).sum(1, keepdims=True) + 1e-300)).clip(0)).reshape(2 * len(turns), -1)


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
    return np.stack([np.cos(phases), np.sin(phases)], 2).reshape(len(moments), -1)[which]
