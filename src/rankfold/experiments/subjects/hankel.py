"""Hankel completion: ScaledGD's rate does not depend on the condition number.

Three complex exponentials with frequencies on the grid j / n, from 40% of their samples, as a 150 × 150 Hankel matrix.
At full size there are ten, from 20% of the samples, and the matrix is 1000 × 1000.
"""

from functools import partial

import numpy as np

from rankfold.data.operators import Hankel
from rankfold.experiments.conditioning import FULL_KAPPAS, race
from rankfold.experiments.outcome import Options, Outcome
from rankfold.experiments.trials import Trial
from rankfold.sensing.call import sense


def run(options: Options) -> Outcome:
    if options.full:
        return race(partial(_trial, 1000, 10, 0.2), FULL_KAPPAS)
    return race(partial(_trial, 150, 3, 0.4), (1, 10, 50))


def _trial(n: int, rank: int, share: float, kappa: float, seed: int) -> Trial:
    rng = np.random.default_rng(seed)
    waves = np.exp(2j * np.pi * np.outer(np.arange(n), rng.choice(n, rank, replace=False)) / n)
    left = waves * np.sqrt(np.linspace(1, 1 / kappa, rank) / n)
    operator = Hankel(2 * n - 1, np.flatnonzero(rng.random(2 * n - 1) < share))
    return Trial((left, left.conj()), partial(sense, operator, operator.measure(left, left.conj())))
