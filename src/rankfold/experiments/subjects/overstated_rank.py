"""An overstated rank: from a tiny random start, damped ScaledGD hardly feels the condition number.

A 40 × 40 PSD matrix of rank 3 from 600 symmetric Gaussian measurements (at full size, 100 × 100 from 3000: from 1500,
ScaledGD(λ) does not get there at κ = 50), fitted with five columns. The start has size 1e-30, η = 0.3, and λ is the
smallest singular value. At κ = 50, ScaledGD(λ) stalls on about one problem in ten, so its counts are medians of five;
PrecGD's are of three, and GD, being slow, runs once.
"""

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.experiments.trials import NAMES, median_steps, sensing_trial

_GOAL = 1e-9
_METHODS = {"scaled_gd_lambda": (5, 1500), "prec_gd": (3, 1500), "gd": (1, 30_000)}  # problems, and steps for each


def run(options: Options) -> Outcome:
    figure, row = panels(*(NAMES[method] for method in _METHODS), x="step", y="relative error")
    n, count = (100, 3000) if options.full else (40, 600)
    kappas, steps = (1, 5, 10, 20, 50), []
    for (method, (n_seeds, budget)), axes in zip(_METHODS.items(), row, strict=True):
        counts = []
        for kappa in kappas:
            settings = {
                "step": 0.3,
                "init_scale": 1e-30,
                "damping": 1 / kappa if method == "scaled_gd_lambda" else None,
            }
            trials = (sensing_trial(n, 3, count, kappa, seed, psd=True) for seed in range(n_seeds))
            runs = [trial.errors(method, budget, _GOAL, rank=5, **settings) for trial in trials]
            curve(axes, runs[0], f"κ = {kappa}")
            counts.append(median_steps(runs, _GOAL))
        steps.append(counts)
    damped, prec_gd, plain = steps
    claims = [
        at_most("ScaledGD(λ)'s steps do not grow with κ: most over those at κ = 1", max(damped) / damped[0], 1.3),
        at_most("Nor do PrecGD's: most over fewest", max(prec_gd) / min(prec_gd), 1.5),
        at_least("GD's do: over ScaledGD(λ)'s at κ = 50", plain[-1] / damped[-1], 15),
    ]
    headings = "κ", *(f"{NAMES[method]} steps to {_GOAL:g}" for method in _METHODS)
    return Outcome(figure, headings, list(zip(kappas, *steps, strict=True)), claims)
