"""Time to a relative error of 1e-8 on dense Gaussian sensing, against Pymanopt's CG and ScaledGD in NumPy.

The rivals are told the rank and the operator's scale, and run for exactly the steps that they need. rankfold is told
neither, and its time includes finding the rank and checking that the measurements determine the answer.
"""

from functools import partial

import numpy as np
from harness import options, table, timed
from rivals import numpy_scaled_gd, pymanopt_cg, stack_pair, steps_to

import rankfold as rf
from rankfold.planted import low_rank, relative_error

ERROR = 1e-8


def race(n, rank, m, kappa):
    rng = np.random.default_rng(0)
    M, A = low_rank((n, n), rank, kappa, rng), rng.normal(0, m**-0.5, (m, n, n))
    y = np.tensordot(A, M, 2)
    problem, theirs = (*stack_pair(A), y, rank), []
    ours, fit = timed(partial(rf.sense, A, y, tol=ERROR / 4))
    assert relative_error(fit.to_dense(), M) <= ERROR
    for rival in (pymanopt_cg, numpy_scaled_gd):
        steps = steps_to(ERROR, M, rival, *problem, most=600)
        theirs.append(timed(partial(rival, *problem, steps), 2)[0] if steps else np.inf)
    return ours, *theirs, min(theirs) / ours


if __name__ == "__main__":
    sizes = [(30, 3, 900), (60, 4, 2400)] + [(100, 5, 5000)] * options(__doc__).full
    row = table("n", "Rank", "m", "κ", "rankfold, s", "Pymanopt CG, s", "NumPy ScaledGD, s", "Lead over the faster")
    for size in sizes:
        for kappa in (1, 100):
            row(*size, kappa, *race(*size, kappa))
