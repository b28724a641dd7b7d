"""Alecton's angular phase at a constant step, watched from a random start."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from rankfold.base.arrays import Array
from rankfold.data.samplers import Sampler
from rankfold.data.samples import Samples
from rankfold.experiments.trials import sign_factors
from rankfold.methods.alecton.call import rho
from rankfold.methods.alecton.solver import Angular


def planted(n: int, rank: int = 1) -> tuple[Array, Array]:
    """A matrix with eigenvalues falling from 1 to 1/2, and a basis of their eigenvectors."""
    factor = sign_factors(n, rank, 2, np.random.default_rng(0), psd=True)[0]
    return factor @ factor.T, factor


def spans(source: Sampler | Samples, rank: int, step: float, stride: int, seed: int = 0) -> Iterator[Array]:
    """The estimated span after every `stride` samples, without end."""
    rng = np.random.default_rng(seed)
    phase = Angular(source.stream(rng) if isinstance(source, Sampler) else source, rank, step, rng)
    while True:
        phase.advance(stride)
        yield phase.span()


def misses(sampler: Sampler, target: Array, step: float, stride: int, count: int, seed: int = 0) -> Iterator[float]:
    """1 − ρ after each of `count` strides."""
    return (1 - rho(target, span) for span in islice(spans(sampler, target.shape[1], step, stride, seed), count))


def samples_to(
    goal: float, sampler: Sampler, target: Array, step: float, stride: int, count: int, trials: int
) -> Array:
    """For each trial, the samples after which 1 − ρ was first below `goal`; infinite if it never was."""
    runs = (enumerate(misses(sampler, target, step, stride, count, seed), 1) for seed in range(trials))
    return np.array([next((strides * stride for strides, miss in run if miss < goal), np.inf) for run in runs])
