"""Multiplicative noise raises the level at which Alecton settles by 1 + τ², and biases nothing.

`rankfold.alecton` with η = 1e-4 on 200,000 entries of a 50 × 50 matrix of rank 1 and eigenvalue 1. Each is multiplied
by 1 + τξ, for a standard normal ξ; at τ = 3, over a third of them change sign. The level should be η n s²/(2Δ), with
s² = 1 + τ². Figures are means of 15 trials, or of 200 at full size.
"""

import numpy as np

from rankfold.data.samplers import Entrywise, Noisy
from rankfold.experiments.angular import planted
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most
from rankfold.methods.alecton.call import alecton, rho

_SIZE, _STEP = 50, 1e-4


def run(options: Options) -> Outcome:
    (matrix, vector), deviations, results = planted(_SIZE), np.array([0, 0.5, 1, 2, 3]), []
    for deviation in deviations:
        sampler, seeds = Noisy(Entrywise(matrix), multiplicative=deviation), range(200 if options.full else 15)
        fits = [alecton(sampler, n_samples=200_000, step_size=_STEP, random_state=seed) for seed in seeds]
        results.append(np.mean([(1 - rho(vector, fit), fit.svd()[1][0] / rho(vector, fit)) for fit in fits], 0))
    (levels, values), predicted = np.transpose(results), _STEP * _SIZE * (1 + deviations**2) / 2

    figure, (axes,) = panels("Where Alecton settles", x="τ", y="1 − ρ")
    axes.plot(deviations, levels, "o", label="measured")
    axes.plot(deviations, predicted, color="C0", linewidth=1, label="η n (1 + τ²)/(2Δ)")
    claims = [
        at_most("The level is η n (1 + τ²)/(2Δ): the largest departure", np.abs(levels / predicted - 1).max(), 0.2),
        at_most("The eigenvalue over ρ stays 1: the largest departure", np.abs(values - 1).max(), 0.02),
    ]
    rows = list(zip(deviations, levels, predicted, values, strict=True))
    return Outcome(figure, ("τ", "1 − ρ", "Predicted", "Eigenvalue over ρ"), rows, claims)
