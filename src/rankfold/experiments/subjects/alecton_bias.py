"""Alecton is not completion: resampling a fixed set of entries finds the eigenvector of the zero-filled matrix.

A 100 × 100 matrix of rank 1, of which a symmetric 20% is seen; 2 million samples of those entries, with η = 1e-5.
At full size it is 400 × 400, with 5% seen, η = 2.5e-6 and 8 million samples.
"""

from itertools import count, islice

import numpy as np

from rankfold.completion.call import complete
from rankfold.data.samples import SampleLayout, from_batches
from rankfold.experiments.angular import planted, spans
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most, between
from rankfold.methods.alecton.call import rho

_STRIDES = 100


def run(options: Options) -> Outcome:
    n = 400 if options.full else 100
    (matrix, vector), rng, stride = planted(n), np.random.default_rng(0), 200 * n
    seen = np.triu(rng.random((n, n)) < 20 / n)
    rows, cols = np.nonzero(seen := seen | seen.T)
    targets = {"the true matrix": vector, "the zero-filled matrix": np.linalg.eigh(matrix * seen)[1][:, -1]}
    picks = (rng.integers(0, len(rows), stride) for _ in count())
    samples = from_batches(
        ((rows[at], cols[at], matrix[rows[at], cols[at]]) for at in picks), SampleLayout((n, n), True)
    )
    found = list(islice(spans(samples, 1, 1e-3 / n, stride), _STRIDES))
    figure, (axes,) = panels("Alecton on a fixed set of entries", x="samples", y="1 − ρ")
    ends = {}
    for name, target in targets.items():
        trace = [1 - rho(target, span) for span in found]
        axes.plot(stride * np.arange(1, _STRIDES + 1), trace, label=f"against {name}")
        ends[name] = trace[-1]
    completed = 1 - rho(vector, complete(np.where(seen, matrix, np.nan), rank=1))
    claims = [
        at_most("It reaches the zero-filled matrix's eigenvector: 1 − ρ", ends["the zero-filled matrix"], 0.001),
        between("And stays away from the true one", ends["the true matrix"], 0.02, 0.08),
        at_most("Which rankfold.complete finds from the same entries", completed, 1e-10),
    ]
    table = [*(("Alecton", name, miss) for name, miss in ends.items()), ("complete", "the true matrix", completed)]
    return Outcome(figure, ("Method", "Against the eigenvector of", "1 − ρ"), table, claims)
