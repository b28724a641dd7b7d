"""ScaledGD against GD as the condition number grows: one experiment, which several problems repeat."""

from collections.abc import Callable, Sequence

from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Outcome, at_least, at_most
from rankfold.experiments.trials import GOAL, Trial, median_steps, steps_to

FULL_KAPPAS = (1, 5, 10, 20)
_SEEDS = 3


def race(trial: Callable[[float, int], Trial], kappas: Sequence[float]) -> Outcome:
    """`trial(kappa, seed)` poses a problem. ScaledGD's count is a median over seeds; GD, being slow, runs once."""
    figure, (scaled_axes, plain_axes) = panels("ScaledGD", "GD", x="step", y="relative error")
    scaled, plain = [], []
    for kappa in kappas:
        runs = [trial(kappa, seed).errors("scaled_gd", 1000) for seed in range(_SEEDS)]
        baseline = trial(kappa, 0).errors("gd", 20_000)
        curve(scaled_axes, runs[0], f"κ = {kappa:g}")
        curve(plain_axes, baseline, f"κ = {kappa:g}")
        scaled.append(median_steps(runs))
        plain.append(steps_to(baseline))
    worst = kappas[-1]
    claims = [
        at_most("ScaledGD's steps do not depend on κ: most over fewest", max(scaled) / min(scaled), 1.5),
        at_most("At κ = 1 the two are alike: GD's steps over ScaledGD's", plain[0] / scaled[0], 2),
        at_least(f"GD's steps grow with κ: over ScaledGD's at κ = {worst:g}", plain[-1] / scaled[-1], 0.3 * worst),
    ]
    headings = "κ", f"ScaledGD steps to {GOAL:g}", f"GD steps to {GOAL:g}"
    return Outcome(figure, headings, list(zip(kappas, scaled, plain, strict=True)), claims)
