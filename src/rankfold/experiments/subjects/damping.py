"""The damping: λ should be near the smallest singular value, and has the units of the matrix.

The problem of `overstated-rank` at κ = 10, with five columns and a start of size 1e-24. Then the same matrix times 1e4.
"""

from rankfold.base.arrays import Array
from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most, between
from rankfold.experiments.trials import psd_trial, steps_to

_GOAL = 1e-9
_SMALLEST, _SCALE = 0.1, 1e4


def run(options: Options) -> Outcome:
    def errors(damping: float, scale: float = 1) -> Array:
        trial = psd_trial(options.full, scale=scale)
        return trial.errors("scaled_gd_lambda", 4000, _GOAL, rank=5, damping=damping, init_scale=1e-24)

    runs = {f"λ = {ratio:g} σᵣ": errors(ratio * _SMALLEST) for ratio in (0, 0.1, 1, 3, 10)}
    large = {"λ = σᵣ": errors(_SCALE * _SMALLEST, _SCALE), "λ = σᵣ²": errors((_SCALE * _SMALLEST) ** 2, _SCALE)}
    figure, row = panels("ScaledGD(λ)", "The matrix times 10,000", x="step", y="relative error")
    rows = []
    for axes, scale, curves in zip(row, (1, _SCALE), (runs, large), strict=True):
        for label, run in curves.items():
            curve(axes, run, label, marker="x" if len(run) < 10 else None)
            rows.append((scale, label, steps_to(run, _GOAL), run[-1]))
    undamped, light, right, _, heavy = runs.values()
    steps = steps_to(right, _GOAL)
    claims = [
        at_most("λ = σᵣ converges: steps", steps, 700),
        at_least("λ = 0 diverges: error", undamped[-1], 1e3),
        at_least("λ = σᵣ/10 lets the surplus columns grow, and stalls: error", light[-1], 1e-7),
        at_least("λ = 10 σᵣ is slow: steps over those of σᵣ", steps_to(heavy, _GOAL) / steps, 4),
        between("Rescaling changes nothing: ratio of steps", steps_to(large["λ = σᵣ"], _GOAL) / steps, 0.99, 1.01),
        at_least("λ = σᵣ² then fails: error", large["λ = σᵣ²"][-1], 0.5),
    ]
    return Outcome(figure, ("σ₁", "Damping", f"Steps to {_GOAL:g}", "Final error"), rows, claims)
