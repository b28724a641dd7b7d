"""ScaledSGD takes as many epochs at κ = 10,000 as at κ = 1, where plain SGD stalls.

Every entry of a 30 × 30 matrix of rank 3, shuffled each epoch, with η = 0.3 from a standard normal start. The
eigenvalues are (2, 2, 2) or (10, 0.1, 0.001). Counts are medians of 5 trials, or of 51 at full size; SGD has one.
"""

from functools import partial

import numpy as np

from rankfold.base.arrays import Array
from rankfold.completion.call import complete
from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most, between
from rankfold.experiments.trials import Trial, median_steps, steps_to
from rankfold.planted import relative_error

_N, _STEP, _EPOCHS, _GOAL = 30, 0.3, 100, 1e-8


def run(options: Options) -> Outcome:
    figure, row = panels("κ = 1", "κ = 10,000", x="epoch", y="relative error")
    scaled, plain, rows = [], [], []
    for axes, eigenvalues in zip(row, ((2, 2, 2), (10, 0.1, 0.001)), strict=True):
        rng = np.random.default_rng(0)
        factor = np.linalg.qr(rng.standard_normal((_N, 3)))[0] * np.sqrt(eigenvalues)
        trial = Trial((factor, factor), partial(complete, factor @ factor.T, psd=True, step=_STEP))
        starts = rng.standard_normal((51 if options.full else 5, _N, 3))
        runs = [trial.errors("scaled_sgd", _EPOCHS, _GOAL, init=start) for start in starts]
        scaled.append(median_steps(runs, _GOAL))
        plain.append(_plain_sgd(factor @ factor.T, starts[0], rng))
        curve(axes, runs[0], "ScaledSGD")
        curve(axes, plain[-1], "SGD")
        rows.append((str(eigenvalues), scaled[-1], steps_to(plain[-1], _GOAL), float(plain[-1][-1])))
    claims = [
        between("ScaledSGD's epochs at κ = 1", scaled[0], 27, 51),
        between("Those at κ = 10,000 over those at κ = 1", scaled[1] / scaled[0], 0.7, 1.3),
        at_most("SGD's epochs at κ = 1", steps_to(plain[0], _GOAL), 50),
        at_least(f"SGD's error at κ = 10,000 after {_EPOCHS} epochs", plain[1][-1], 1e-5),
    ]
    headings = "Eigenvalues", f"ScaledSGD's epochs to {_GOAL:g}", "SGD's epochs", "SGD's last error"
    return Outcome(figure, headings, rows, claims)


def _plain_sgd(matrix: Array, start: Array, rng: np.random.Generator) -> Array:
    """Its error after each epoch. The start is scaled down, as this step is safe only for short rows."""
    factor, errors = start / np.sqrt(_N), [np.inf]
    while len(errors) <= _EPOCHS and errors[-1] > _GOAL:
        for i, j in zip(*np.divmod(rng.permutation(matrix.size), _N), strict=True):
            factor[[i, j]] -= _STEP * (factor[i] @ factor[j] - matrix[i, j]) * factor[[j, i]]
        errors.append(relative_error(factor @ factor.T, matrix))
    return np.array(errors[1:])
