"""Robust PCA: ScaledGD's rate does not depend on the condition number.

A 150 × 150 matrix of rank 3, with up to 2% of each row and column corrupt, from the spectral start with η = 0.5.
At full size it is 1000 × 1000, of rank 10, with 10% corrupt. The start does depend on κ: setting the errors to
zero disturbs it by about 0.03 σ₁ here, so that at κ = 50 it misses the weakest direction: a quarter of the problems
fail, and the rest take up to three times the steps. So κ stops at 20, as the authors' does. See `robust-limit`.
"""

from functools import partial

from rankfold.experiments.conditioning import FULL_KAPPAS, race
from rankfold.experiments.corruption import corrupted
from rankfold.experiments.outcome import Options, Outcome
from rankfold.experiments.trials import Trial
from rankfold.robust.call import robust_pca


def run(options: Options) -> Outcome:
    if options.full:
        return race(partial(_trial, 1000, 10, 0.1), FULL_KAPPAS)
    return race(partial(_trial, 150, 3, 0.02), FULL_KAPPAS)


def _trial(n: int, rank: int, share: float, kappa: float, seed: int) -> Trial:
    truth, data = corrupted(n, rank, share, kappa, seed)
    return Trial(truth, partial(robust_pca, data, outlier_share=share))
