"""Alecton is Riemannian SGD without its normalisation, and needs no care over the start, as plain SGD does.

All three take the same start and the same 10,000 entries of a 12 × 12 matrix with eigenvalues 1 and 0.5, with
η = 0.002. Plain SGD is Y ← Y + η (Ã − YYᵀ) Y, and Riemannian SGD is Y ← (I + ηÃ) Y (I + ηYᵀY)⁻¹. The start's columns
are orthogonal, with norms from 0.01 to 100. Figures are medians of 3 trials, or of 15 at full size.
"""

from collections.abc import Callable

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.samplers import Entrywise
from rankfold.data.samples import Entries, from_batches
from rankfold.experiments.angular import planted
from rankfold.experiments.figures import panels
from rankfold.experiments.outcome import Options, Outcome, at_least, at_most
from rankfold.methods.alecton.call import rho
from rankfold.methods.alecton.solver import Angular

_SIZE, _STEP, _SAMPLES = 12, 2e-3, 10_000
_NORMS = np.array([0.01, 1, 10, 30, 50, 100])


def run(options: Options) -> Outcome:
    (matrix, target), misses, apart = planted(_SIZE, 2), [], 0.0
    for seed in range(15 if options.full else 3):
        rng, sampler = np.random.default_rng(seed), Entrywise(matrix)
        entries = sampler.draw(_SAMPLES, rng)
        phase = Angular(from_batches([entries], sampler.layout), 2, _STEP, rng)
        starts = _NORMS[:, None, None] * phase.span()
        phase.advance(_SAMPLES)
        riemannian, plain = (_descend(starts, entries, shrink) for shrink in (_riemannian, _plain))
        apart = max(apart, *(_miss(phase.span(), factor) for factor in riemannian))
        ends = [phase.span()] * len(_NORMS), riemannian, plain
        misses.append([[_miss(target, factor) for factor in factors] for factors in ends])
    medians, names = np.median(misses, 0), ("Alecton", "Riemannian SGD", "Plain SGD")

    figure, (axes,) = panels("After the same samples", x="norm of the start's columns", y="1 − ρ", log_x=True)
    for name, median, style in zip(names, medians, ("-", "o", "s:"), strict=True):
        axes.plot(_NORMS, median, style, label=name)
    is_large = 2 / _STEP < _NORMS**2
    claims = [
        at_most("Riemannian SGD has Alecton's span from every start: the largest 1 − ρ between them", apart, 1e-6),
        at_most("Both converge: the largest 1 − ρ", medians[:2].max(), 0.1),
        at_most(
            "From a start of norm 1, so does plain SGD: its 1 − ρ over Alecton's", medians[2, 1] / medians[0, 1], 2
        ),
        at_least("It blows up from every norm above √(2/η): the least 1 − ρ", medians[2, is_large].min(), 1),
    ]
    return Outcome(
        figure, ("Start", *(f"{name}: 1 − ρ" for name in names)), list(zip(_NORMS, *medians, strict=True)), claims
    )


def _descend(factors: Array, entries: Entries, shrink: Callable[[Array, Array], Array]) -> Array:
    """From every start at once."""
    with np.errstate(all="ignore"):
        for row, col, value in zip(*entries, strict=True):
            grown = factors.copy()
            grown[:, row] += _STEP * _SIZE**2 * value * factors[:, col]
            factors = shrink(grown, factors)
    return factors


def _plain(grown: Array, factors: Array) -> Array:
    return grown - _STEP * factors @ (factors.mT @ factors)


def _riemannian(grown: Array, factors: Array) -> Array:
    return grown @ np.linalg.inv(np.eye(2) + _STEP * factors.mT @ factors)


def _miss(target: Array, factor: Array) -> float:
    return 1 - rho(target, factor) if np.isfinite(factor).all() else 1.0
