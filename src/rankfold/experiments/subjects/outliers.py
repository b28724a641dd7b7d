"""Outliers among the measurements: ScaledSM recovers the matrix at a rate free of the condition number.

A 30 × 30 matrix of rank 3 from 720 Gaussian measurements (at full size 100 × 100, of rank 5, from 4000). A fifth of
them get errors of up to ten times the largest. Polyak's step is given the loss at the truth. ScaledSM's counts are
medians of three trials. Where geometric steps die out far from the answer, rankfold starts their schedule again; that
shows as a shelf in a curve.
"""

from functools import partial

import numpy as np

from rankfold.data.operators import Gaussian
from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import GOAL, Trial, median_steps, sign_factors
from rankfold.sensing.call import sense

_BUDGET = 3000
_TITLES = "ScaledSM, geometric steps", "ScaledSM, Polyak steps", "Subgradient method, Polyak steps"


def run(options: Options) -> Outcome:
    figure, row = panels(*_TITLES, x="step", y="relative error")
    kappas, rows = (1, 10, 50), []
    for kappa in kappas:
        size = (100, 5, 4000) if options.full else (30, 3, 720)
        trials = [_trial(*size, kappa, seed) for seed in range(3)]
        groups = [
            [trial.errors("scaled_gd", _BUDGET) for trial, _ in trials],
            [trial.errors("scaled_gd", _BUDGET, optimal_loss=loss) for trial, loss in trials],
            [trial.errors("gd", _BUDGET, optimal_loss=loss) for trial, loss in trials[:1]],
        ]
        for axes, runs in zip(row, groups, strict=True):
            curve(axes, runs[0], f"κ = {kappa}")
        rows.append((kappa, *map(median_steps, groups)))
    _, geometric, polyak, plain = zip(*rows, strict=True)
    claims = [
        at_most("Geometric steps do not depend on κ: most over fewest", max(geometric) / min(geometric), 1.3),
        at_most("Nor do Polyak's: most over fewest", max(polyak) / min(polyak), 1.5),
        at_least("Unscaled they do: over ScaledSM's at κ = 50", min(plain[-1], _BUDGET) / polyak[-1], 5),
    ]
    return Outcome(figure, ("κ", *(f"{title} to {GOAL:g}" for title in _TITLES)), rows, claims)


def _trial(n: int, rank: int, count: int, kappa: float, seed: int) -> tuple[Trial, float]:
    rng = np.random.default_rng(seed)
    truth, operator = sign_factors(n, rank, kappa, rng), Gaussian((n, n), count, random_state=rng)
    clean = operator.measure(*truth)
    errors = (rng.permutation(count) < count // 5) * rng.uniform(-10, 10, count) * np.abs(clean).max()
    return Trial(truth, partial(sense, operator, clean + errors, loss="absolute")), float(np.abs(errors).sum())
