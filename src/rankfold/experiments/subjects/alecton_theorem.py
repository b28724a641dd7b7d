"""Alecton's theorem: at its step, at most a share χ of runs fail to reach ρ = 1 − ε by its horizon.

Entries of a 10 × 10 matrix of rank 1, with ε = 0.1; 100 runs for each χ, or 2,000 at full size. ρ is looked at 200
times before the horizon, so failures are if anything overcounted.
"""

import numpy as np

from rankfold.data.samplers import Entrywise
from rankfold.experiments.angular import planted, samples_to
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most
from rankfold.methods.alecton.call import alecton_horizon, alecton_step_size

_N, _EPSILON, _LOOKS = 10, 0.1, 200


def run(options: Options) -> Outcome:
    matrix, vector = planted(_N)
    sampler, trials = Entrywise(matrix), 2000 if options.full else 100
    figure, (axes,) = panels("Runs short of ρ = 0.9", x="samples over the horizon", y="share", log_x=True, log_y=False)
    rows, claims, moments = [], [], np.arange(1, _LOOKS + 1) / _LOOKS
    for chi in (0.8, 0.5, 0.25):
        step, horizon = (
            rule(n=_N, rank=1, gap=1, variance=sampler.variance_bound, epsilon=_EPSILON, chi=chi)
            for rule in (alecton_step_size, alecton_horizon)
        )
        counts = samples_to(_EPSILON, sampler, vector, step, int(horizon) // _LOOKS, _LOOKS, trials)
        short = np.mean(counts[:, None] > moments * horizon, 0)
        (line,) = axes.plot(moments, short, label=f"χ = {chi:g}; the cross is its bound")
        axes.plot(1, chi, "x", color=line.get_color())
        rows.append((chi, step, horizon, int(np.median(counts)), float(short[-1])))
        claims.append(at_most(f"The share of runs that fail, for χ = {chi:g}", short[-1], chi))
    return Outcome(figure, ("χ", "η", "Horizon", "Median samples to ρ = 0.9", "Share failed"), rows, claims)
