"""Alecton's radial phase: the error of the eigenvalues falls as one over the root of its samples.

`rankfold.alecton` on entries of a 30 × 30 matrix A with eigenvalues 1, 0.75 and 0.5. It spends the last tenth of its
samples, L, on R = the mean of ŶᵀÃŶ. The error is that of R from ŶᵀAŶ, which leaves out what the angular phase missed.
Its prediction is the variance of one sample's symmetrised ŶᵀÃŶ, over L. Errors are RMS over 12 trials, or 100 at full
size.
"""

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.samplers import Entrywise
from rankfold.experiments.angular import planted
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_most, between
from rankfold.methods.alecton.call import alecton
from rankfold.methods.alecton.solver import RADIAL_SHARE


def run(options: Options) -> Outcome:
    matrix, factor = planted(30, 3)
    counts = 1000 * 4 ** np.arange(6 if options.full else 4)
    trials = np.array(
        [[_errors(matrix, count, seed) for seed in range(100 if options.full else 12)] for count in counts.tolist()]
    )
    radial, whole = np.sqrt(np.mean(trials**2, 1)).T
    predicted = np.sqrt(_variance(matrix, np.linalg.qr(factor)[0]) / counts) / np.linalg.norm(matrix)

    figure, (axes,) = panels("Alecton's estimate", x="radial samples, L", y="relative error", log_x=True)
    axes.plot(counts, radial, "o", label="of R")
    axes.plot(counts, predicted, color="C0", linewidth=1, label="predicted")
    axes.plot(counts, whole, "s-", color="C1", label="of the whole matrix")
    slope = np.polyfit(np.log(counts), np.log(radial), 1)[0]
    claims = [
        between("The error of R falls as 1/√L: the exponent", slope, -0.6, -0.4),
        at_most("It has the predicted size: the largest departure", np.abs(radial / predicted - 1).max(), 0.3),
        at_most(f"The two phases recover the matrix: error at L = {counts[-1]:,}", whole[-1], 0.05),
    ]
    rows = list(zip(counts.tolist(), radial, predicted, whole, strict=True))
    return Outcome(figure, ("L", "Error of R", "Predicted", "Error of the matrix"), rows, claims)


def _errors(matrix: Array, count: int, seed: int) -> Array:
    fit = alecton(Entrywise(matrix), rank=3, n_samples=round(count / RADIAL_SHARE), random_state=seed)
    span, error = fit.svd()[0], (fit.to_dense() - matrix) / np.linalg.norm(matrix)
    return np.array([np.linalg.norm(span.T @ error @ span), np.linalg.norm(error)])


def _variance(matrix: Array, span: Array) -> float:
    products = span @ span.T
    squares = (np.outer(products.diagonal(), products.diagonal()) + products**2) / 2
    return float(matrix.size * np.sum(matrix**2 * squares) - np.sum(matrix**2))
