"""Matrix completion: ScaledGD's rate does not depend on the condition number.

A 150 × 150 matrix of rank 3 from half of its entries, with the spectral start and η = 0.5.
At full size it is 1000 × 1000, of rank 10, from a fifth of them.
"""

from functools import partial

from rankfold.experiments.conditioning import FULL_KAPPAS, race
from rankfold.experiments.outcome import Options, Outcome
from rankfold.experiments.trials import completion_trial


def run(options: Options) -> Outcome:
    if options.full:
        return race(partial(completion_trial, 1000, 10, 0.2), FULL_KAPPAS)
    return race(partial(completion_trial, 150, 3, 0.5), (1, 5, 10, 20, 50))
