"""An overstated rank: from a tiny random start, damped ScaledGD hardly feels the condition number.

A 40 × 40 PSD matrix of rank 3 from 600 symmetric Gaussian measurements (at full size, 100 × 100 from 3000: from 1500,
ScaledGD(λ) does not get there at κ = 50), fitted with five columns. The start has size 1e-30, η = 0.3, and λ is the
smallest singular value.
"""

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import NAMES, sensing_trial, steps_to

_GOAL = 1e-9
_METHODS = ("scaled_gd_lambda", "prec_gd", "gd")


def run(options: Options) -> Outcome:
    figure, row = panels(*(NAMES[method] for method in _METHODS), x="step", y="relative error")
    n, count = (100, 3000) if options.full else (40, 600)
    kappas, steps = (1, 5, 10, 20, 50), []
    for method, axes in zip(_METHODS, row, strict=True):
        counts = []
        for kappa in kappas:
            damping = 1 / kappa if method == "scaled_gd_lambda" else None
            trial = sensing_trial(n, 3, count, kappa, psd=True)
            errors = trial.errors(method, 30_000, _GOAL, rank=5, step=0.3, init_scale=1e-30, damping=damping)
            curve(axes, errors, f"κ = {kappa}")
            counts.append(steps_to(errors, _GOAL))
        steps.append(counts)
    damped, prec_gd, plain = steps
    claims = [
        at_most("ScaledGD(λ)'s steps do not grow with κ: most over those at κ = 1", max(damped) / damped[0], 1.3),
        at_most("Nor do PrecGD's: most over fewest", max(prec_gd) / min(prec_gd), 1.5),
        at_least("GD's do: over ScaledGD(λ)'s at κ = 50", plain[-1] / damped[-1], 15),
    ]
    headings = "κ", *(f"{NAMES[method]} steps to {_GOAL:g}" for method in _METHODS)
    return Outcome(figure, headings, list(zip(kappas, *steps, strict=True)), claims)
