"""Matrix sensing: ScaledGD's rate does not depend on the condition number.

A 30 × 30 matrix of rank 3 from 720 Gaussian measurements, with the spectral start and η = 0.5.
At full size it is 200 × 200, of rank 10, from 10,000 measurements, which take 3.2 GB.
"""

from functools import partial

from rankfold.experiments.conditioning import FULL_KAPPAS, race
from rankfold.experiments.outcome import Options, Outcome
from rankfold.experiments.trials import sensing_trial


def run(options: Options) -> Outcome:
    if options.full:
        return race(partial(sensing_trial, 200, 10, 10_000), FULL_KAPPAS)
    return race(partial(sensing_trial, 30, 3, 720), (1, 5, 10, 20, 50))
