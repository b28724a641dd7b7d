"""Alecton's step trades speed for accuracy, and a higher rank only waits for its weakest eigenvalue.

Entries of a 100 × 100 matrix: of rank 1 with several steps, then with η = 1e-4 at several ranks, with eigenvalues
falling from 1 to 1/2. Counts are medians of 11 trials, or of 101 at full size.
"""

import numpy as np

from rankfold.data.samplers import Entrywise
from rankfold.experiments.angular import misses, planted, samples_to
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most, between

_STRIDES = 300
_PANELS = [(1, 5e-5), (1, 2e-4), (1, 8e-4)], [(1, 1e-4), (3, 1e-4), (6, 1e-4)]


def run(options: Options) -> Outcome:
    figure, row = panels("Steps, at rank 1", "Ranks, at η = 1e-4", x="samples", y="1 − ρ", log_x=True)
    counts, settled = {}, {}
    for axes, cases in zip(row, _PANELS, strict=True):
        for rank, step in cases:
            (matrix, target), stride = planted(100, rank), round(0.2 / step)
            setting = Entrywise(matrix), target, step, stride, _STRIDES
            trace = np.fromiter(misses(*setting), float)
            axes.plot(stride * np.arange(1, _STRIDES + 1), trace, label=f"rank {rank}, η = {step:g}")
            counts[rank, step] = float(np.median(samples_to(0.1, *setting, 101 if options.full else 11)))
            settled[rank, step] = float(trace[_STRIDES // 2 :].mean())
    claims = [
        between("A step 4 times as long needs a quarter of the samples", counts[1, 5e-5] / counts[1, 2e-4], 2.8, 5.5),
        between("And settles 4 times as far off", settled[1, 2e-4] / settled[1, 5e-5], 3, 5),
        between("With half the eigengap, rank 3 takes about twice as long", counts[3, 1e-4] / counts[1, 1e-4], 1.4, 3),
        at_most("Rank 6 settles too: 1 − ρ", settled[6, 1e-4], 0.08),
    ]
    rows = [(*case, counts[case], settled[case]) for case in counts]
    return Outcome(figure, ("Rank", "η", "Median samples to ρ = 0.9", "Settled 1 − ρ"), rows, claims)
