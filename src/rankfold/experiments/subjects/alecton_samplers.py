"""Alecton converges from a random start with every sampler, and settles at a level set by the sampler's variance.

Matrices are 100 × 100 (60 × 40 for the rectangular sampler), of rank 1 and eigenvalue 1, with η = 2e-4. The subspace
sampler sees a tenth of each vector of a 3-dimensional subspace, with η = 2e-3. Counts are medians of 21 trials, or of
201 at full size.
"""

import numpy as np

from rankfold.data.samplers import Entrywise, Noisy, Rectangular, Subspace, Trace
from rankfold.experiments.angular import misses, planted, samples_to
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most, between
from rankfold.experiments.trials import sign_factors

_STRIDES = 400


def run(options: Options) -> Outcome:
    (matrix, vector), basis, rng = planted(100), planted(100, 3)[1], np.random.default_rng(0)
    u, v = (sign_factors(length, 1, 1, rng)[0] for length in (60, 40))
    cases = {
        "entrywise": (Entrywise(matrix), vector, 2e-4),
        "noisy entries": (Noisy(Entrywise(matrix), additive=0.01), vector, 2e-4),
        "rectangular": (Rectangular(u @ v.T), np.vstack([u, v]), 2e-4),
        "trace": (Trace(matrix), vector, 2e-4),
        "subspace": (Subspace(basis, share=0.1), basis, 2e-3),
    }
    figure, (axes,) = panels("Alecton at a constant step", x="η × samples", y="1 − ρ")
    times, settled, rows = {}, {}, []
    for name, (sampler, target, step) in cases.items():
        stride = round(0.1 / step)
        counts = samples_to(0.1, sampler, target, step, stride, _STRIDES, 201 if options.full else 21)
        trace = np.fromiter(misses(sampler, target, step, stride, _STRIDES), float)
        axes.plot(0.1 * np.arange(1, 151), trace[:150], label=name)
        times[name], settled[name] = step * counts, float(trace[_STRIDES // 2 :].mean())
        rows.append((name, step, int(np.median(counts)), settled[name]))
    medians = [float(np.median(time)) for time in times.values()]
    claims = [
        at_most("Every trial reaches ρ = 0.9: the slowest η × samples", max(map(np.max, times.values())), 20),
        at_most(
            "The sampler hardly matters to how soon: slowest median over quickest", max(medians) / min(medians), 1.8
        ),
        between("Entries settle at 1 − ρ = η n s²/(2Δ) = 0.01", settled["entrywise"], 0.007, 0.013),
        between(
            "Noise as large as the entries doubles that", settled["noisy entries"] / settled["entrywise"], 1.6, 2.5
        ),
        at_most("Every sampler settles: the largest 1 − ρ", max(settled.values()), 0.05),
    ]
    return Outcome(figure, ("Sampler", "η", "Median samples to ρ = 0.9", "Settled 1 − ρ"), rows, claims)
