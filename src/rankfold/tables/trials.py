"""Starting the trial of a row model: which kinds suit a table, and what a sweep costs."""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.factors import FactorTrial
from rankfold.tables.gaussian import GaussianTrial
from rankfold.tables.holdout import HeldOut
from rankfold.tables.order import RowOrder

# The work of a Gaussian sweep, in multiply-adds: what is cheap for each cell, and what is bearable in all.
CHEAP, BEARABLE = 2000, 5e9
_NARROW = 200  # columns, up to which their covariance is learned however few the rows

RowTrial = GaussianTrial | FactorTrial


def start_trial(kind: type, holdout: HeldOut, order: RowOrder, seed: int) -> RowTrial:
    if kind is GaussianTrial:
        return GaussianTrial(holdout.given, order, holdout.judge)
    return FactorTrial(holdout.given, holdout.error, (holdout.rows, holdout.cols), seed)


def row_models(missing: Array) -> list[type]:
    """A free covariance is the more accurate where there are rows to learn it from; near the border, both are tried."""
    (n, p), work = missing.shape, sweep_work(missing, 0)
    if p > max(n, _NARROW) or work > max(CHEAP * missing.size, BEARABLE):
        return [FactorTrial]
    borderline = p >= 50 and (work > CHEAP * missing.size or n < 3 * p or missing.mean() > 0.5)
    return [GaussianTrial, FactorTrial] if borderline else [GaussianTrial]


def sweep_work(missing: Array, lags: int) -> float:
    size, gaps = (lags + 1) * missing.shape[1], missing.sum(1, dtype=float)
    return size**3 + len(missing) * size**2 + (2 * lags + 1) ** 2 * float(np.sum(gaps**3))
