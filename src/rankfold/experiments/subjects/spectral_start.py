"""Surplus columns from a spectral start: only PrecGD stays linear, and only while they are few.

The problem of `overstated-rank` at κ = 10, with 5 and 20 columns, for 1000 steps. The tiny start has size 1e-24.
"""

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import NAMES, psd_trial, steps_to

_GOAL = 1e-9
_RUNS = [("gd", "spectral"), *((m, init) for init in ("spectral", "tiny") for m in ("scaled_gd_lambda", "prec_gd"))]


def run(options: Options) -> Outcome:
    trial, finals, rows = psd_trial(options.full), {}, []
    figure, row = panels("5 columns", "20 columns", x="step", y="relative error")
    for rank, axes in zip((5, 20), row, strict=True):
        for method, start in _RUNS:
            settings = {"init": "spectral"} if start == "spectral" else {"init_scale": 1e-24}
            damping = 0.1 if method == "scaled_gd_lambda" else None
            errors = trial.errors(method, 1000, _GOAL, rank=rank, step=0.3, damping=damping, **settings)
            curve(axes, errors, f"{NAMES[method]}, {start}", linestyle="--" if start == "tiny" else "-")
            finals[rank, method, start] = errors[-1]
            rows.append((rank, NAMES[method], start, steps_to(errors, _GOAL), errors[-1]))
    claims = [
        at_least("5 columns, spectral: GD is sublinear, error", finals[5, "gd", "spectral"], 1e-5),
        at_least("So is ScaledGD(λ): error", finals[5, "scaled_gd_lambda", "spectral"], 1e-5),
        at_most("PrecGD converges: error", finals[5, "prec_gd", "spectral"], _GOAL),
        at_least("20 columns, spectral: PrecGD no longer does, error", finals[20, "prec_gd", "spectral"], 1e-5),
        at_most("20 columns, tiny start: ScaledGD(λ) converges, error", finals[20, "scaled_gd_lambda", "tiny"], _GOAL),
        at_most("So does PrecGD: error", finals[20, "prec_gd", "tiny"], _GOAL),
    ]
    return Outcome(figure, ("Columns", "Method", "Start", f"Steps to {_GOAL:g}", "Final error"), rows, claims)
