"""The measurements that ScaledGD(λ) needs follow the true rank, not the number of columns.

A 24 × 24 PSD matrix (60 × 60 at full size) of rank r with κ = 2, from symmetric Gaussian measurements. It is fitted
with r + 1 columns, and with as many as the matrix has. The start has size 1e-12, η = 0.3, and λ is the smallest
singular value. Each figure is the fewest measurements, in steps of n, that give an error of 0.01 within 400 steps:
found by bisection, and the median of three problems.
"""

from bisect import bisect
from statistics import median

from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import sensing_trial

_GOAL, _RANKS = 1e-2, (1, 2, 4)


def run(options: Options) -> Outcome:
    n = 60 if options.full else 24
    narrow, wide = (
        [median(_fewest(n, rank, width or rank + 1, seed) for seed in range(3)) for rank in _RANKS] for width in (0, n)
    )
    figure, (axes,) = panels("ScaledGD(λ)", x="true rank", y="measurements needed", log_y=False)
    axes.plot(_RANKS, narrow, "o-", label="r + 1 columns")
    axes.plot(_RANKS, wide, "s-", label=f"{n} columns")
    axes.axhline(unknowns := n * (n + 1) / 2, color="0.4", linestyle=":", label=f"unknowns with {n} columns")
    most = max(many / few for many, few in zip(wide, narrow, strict=True))
    claims = [
        at_most(f"The columns hardly matter: the most with {n}, over that with r + 1", most, 1.5),
        at_least("The true rank does: measurements at rank 4 over rank 1", wide[-1] / wide[0], 2),
        at_most(f"At rank 1, they are fewer than the unknowns of {n} columns: their share", wide[0] / unknowns, 0.6),
    ]
    return Outcome(
        figure, ("Rank", "With r + 1 columns", f"With {n}"), list(zip(_RANKS, narrow, wide, strict=True)), claims
    )


def _fewest(n: int, rank: int, width: int, seed: int) -> int:
    def is_enough(count: int) -> bool:
        trial, damping = sensing_trial(n, rank, count, 2, seed, psd=True), 0.5 if rank > 1 else 1
        errors = trial.errors("scaled_gd_lambda", 400, _GOAL, rank=width, step=0.3, init_scale=1e-12, damping=damping)
        return bool(errors[-1] <= _GOAL)

    return n * (1 + bisect(range(n, 32 * n, n), False, key=is_enough))
