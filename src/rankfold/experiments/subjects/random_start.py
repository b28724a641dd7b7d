"""A small random start at the correct rank: ScaledGD(λ) converges exactly, whatever the size of the start.

The problem of `overstated-rank` at κ = 10, with λ the smallest singular value. With two surplus columns, the same
starts end at a floor.
"""

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import psd_trial, steps_to

_GOAL = 1e-13


def run(options: Options) -> Outcome:
    trial, sizes, rows = psd_trial(options.full), (1e-2, 1e-4, 1e-6), []
    figure, row = panels("3 columns: the rank", "5 columns", x="step", y="relative error")
    row[1].sharey(row[0])
    finals: dict[int, list[float]] = {3: [], 5: []}
    for rank, axes in zip(finals, row, strict=True):
        for size in sizes:
            errors = trial.errors("scaled_gd_lambda", 800, _GOAL, rank=rank, damping=0.1, init_scale=size)
            curve(axes, errors, f"start {size:g}")
            finals[rank].append(errors[-1])
            rows.append((rank, size, steps_to(errors, _GOAL), errors[-1]))
    claims = [
        at_most("At the correct rank every start converges exactly: worst error", max(finals[3]), _GOAL),
        at_least("With surplus columns none does: best error", min(finals[5]), 1e-9),
    ]
    return Outcome(figure, ("Columns", "Start", f"Steps to {_GOAL:g}", "Final error"), rows, claims)
