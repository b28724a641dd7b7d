"""Few samples: the rate is free of κ, but the data needed are not, unless the rank is grown.

Completion of a 100 × 100 matrix of rank 3 (at full size 1000 × 1000, of rank 5) with Gaussian singular vectors and a
geometric spectrum, from 2, 3 and 5 times its degrees of freedom (2, 5 and 25 at full size, where ScaledGD still
diverges with 10). A trial is solved at error 1e-8; there are ten of each.
"""

from functools import partial

import numpy as np
import scipy.sparse

from rankfold.completion.call import complete
from rankfold.core.factors import balanced
from rankfold.core.fit import Fit, solve
from rankfold.core.loop import Callback, Limits
from rankfold.core.starts import leading_triplets, spectral_start
from rankfold.data.entries.least_squares import EntryProblem
from rankfold.data.entries.triplets import as_triplets
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import Trial
from rankfold.methods.rank_growth import RankGrowth
from rankfold.methods.scaled_cg import ScaledCG
from rankfold.planted import low_rank, sample_entries

_GOAL, _TRIALS = 1e-8, 10
_KAPPAS = 10, 1e4
_METHODS = {
    "ScaledGD": ("scaled_gd", 1500),
    "Scaled CG": ("scaled_cg", 500),
    "Scaled CG, rank grown": ("rank_growth", 3000),
    "The default method": ("auto", 5000),
}


def run(options: Options) -> Outcome:
    n, rank, oversamplings = (1000, 5, (2, 5, 25)) if options.full else (100, 3, (2, 3, 5))
    solved = {name: np.zeros((len(_KAPPAS), len(oversamplings)), int) for name in _METHODS}
    for i, j, seed in np.ndindex(len(_KAPPAS), len(oversamplings), _TRIALS):
        rng = np.random.default_rng([i, j, seed])
        matrix = low_rank((n, n), rank, _KAPPAS[i], rng)
        seen = sample_entries(matrix, rank, oversamplings[j], rng)
        trial = Trial(balanced(*leading_triplets(matrix, rank, rng)), partial(_complete, seen))
        for name, (method, steps) in _METHODS.items():
            solved[name][i, j] += trial.errors(method, steps, _GOAL)[-1] <= _GOAL

    titles = (f"κ = {kappa:,g}" for kappa in _KAPPAS)
    figure, row = panels(*titles, x="samples per degree of freedom", y=f"trials solved, of {_TRIALS}", log_y=False)
    for i, axes in enumerate(row):
        for at, (name, counts) in enumerate(solved.items()):
            axes.bar(np.arange(len(oversamplings)) + 0.2 * at - 0.3, counts[i], 0.2, label=name)
        axes.set(xticks=range(len(oversamplings)), xticklabels=oversamplings, ylim=(0, 14.5), yticks=range(0, 11, 2))
    plain, conjugate, grown, default = solved.values()
    claims = [
        at_least(f"ScaledGD solves most at κ = 10 with {oversamplings[-1]} samples a degree", plain[0, -1], 7),
        at_most("It fails with 2 samples a degree: solved of 20", plain[:, 0].sum(), 2),
        at_most("And mostly at κ = 10,000: solved of 30", plain[1].sum(), 6),
        at_most("Conjugate directions alone do not cure that: solved of 30", conjugate[1].sum(), 10),
        at_least("Growing the rank does: solved of 60", grown.sum(), 57),
        at_least("So does the default method: solved of 60", default.sum(), 57),
    ]
    rows = [
        (_KAPPAS[i], oversamplings[j], *(counts[i, j] for counts in solved.values()))
        for i, j in np.ndindex(plain.shape)
    ]
    return Outcome(figure, ("κ", "Samples per degree of freedom", *_METHODS), rows, claims)


def _complete(
    seen: scipy.sparse.coo_array, *, method: str, rank: int, max_iter: int, tol: float, callback: Callback
) -> Fit:
    """`complete`, and also the two stages of its default that have no name there."""
    if method in ("scaled_gd", "auto"):
        return complete(seen, method=method, rank=rank, max_iter=max_iter, tol=1e-14, callback=callback)
    problem, rng = EntryProblem(as_triplets(seen)), np.random.default_rng(0)
    limits = Limits(max_iter=max_iter, tol=tol, callback=callback)
    if method == "scaled_cg":
        return solve(ScaledCG(problem, spectral_start(problem, rank, rng)), limits, method)
    return solve(RankGrowth(problem, max_rank=rank, rng=rng, patience=rank), limits, method)
