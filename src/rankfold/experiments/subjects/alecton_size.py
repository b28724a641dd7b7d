"""Alecton's samples grow as n log n, while the matrix grows as n².

Entries of an n × n matrix of rank 1, with η = 0.05/n, for n from 50 to 1,600; medians of 41 trials.
At full size n goes on to 12,800. Without noise ρ/(1 − ρ) would grow by e^(2η) a sample, from a median of 0.455/n, and
reach 9 after 10 n ln(19.8 n) samples.
"""

import numpy as np

from rankfold.data.samplers import Entrywise
from rankfold.experiments.angular import misses, planted, samples_to
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most, between

_STRIDES = 100


def run(options: Options) -> Outcome:
    sizes = 50 * 2 ** np.arange(9 if options.full else 6)
    figure, (curves, law) = panels("One trial at each size", "Samples to ρ = 0.9", x="samples", y="1 − ρ", log_x=True)
    medians = []
    for n in sizes.tolist():
        matrix, vector = planted(n)
        setting = Entrywise(matrix), vector, 0.05 / n, 4 * n, _STRIDES
        curves.plot(4 * n * np.arange(1, _STRIDES + 1), list(misses(*setting)), label=f"n = {n:,}")
        medians.append(float(np.median(samples_to(0.1, *setting, 41))))
    ratios, noiseless = medians / (sizes * np.log(sizes)), 10 * sizes * np.log(19.8 * sizes)
    law.set(xlabel="n", ylabel="samples")
    law.plot(sizes, medians, "o", label="median of 41")
    law.plot(sizes, noiseless, label="10 n ln(19.8 n)")
    law.plot(sizes, sizes**2.0, ":", color="0.5", label="n², the whole matrix")
    claims = [
        at_most("Samples follow 10 n ln(19.8 n): the largest departure", np.abs(medians / noiseless - 1).max(), 0.15),
        between("Samples over n ln n, on average", ratios.mean(), 12, 22),
        between("The exponent of n is a little above 1", np.polyfit(np.log(sizes), np.log(medians), 1)[0], 1.04, 1.25),
    ]
    rows = list(zip(sizes.tolist(), map(int, medians), ratios.tolist(), strict=True))
    return Outcome(figure, ("n", "Median samples to ρ = 0.9", "Over n ln n"), rows, claims)
