"""Absent cells as faint zeros, for data such as clicks. They cost a step k × k numbers, and nothing per cell.

A row z of total n, with entries y of weights W at the rows F of the other factor G, minimises

    (y − F z)ᵀ W (y − F z) + faint ‖G z‖² + (ridge + n · ridge_per_weight) ‖z‖²

so the faint zeros lie under the entries too. GᵀG is among the other side's moments. In the basis that makes
faint · GᵀG + ridge · I the identity, this is the objective of every backend's half-sweep.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from rankfold.base.arrays import Array
from rankfold.data.entries.backend import Backend, HalfSweep, Moments


class FaintZeros(NamedTuple):
    faint: float
    """The weight of every cell's zero."""
    ridge: float
    """Above zero."""
    ridge_per_weight: float = 0.0


class StoredFactor(NamedTuple):
    """A factor is the backend's stored one, less its first column of ones, times `basis`."""

    basis: Array
    moments: Moments


def step_with_absent_cells(
    entries: Backend, side: int, factors: list[StoredFactor], penalty: FaintZeros, relaxation: float = 1.0
) -> StoredFactor:
    """A half-sweep of `side`, on entries in `RAW` units. Returns what takes the place of `factors[side]`."""
    own, other = factors[side].basis, factors[1 - side].basis
    plain, weighted = factors[1 - side].moments[:2]
    energy, axes = np.linalg.eigh(other.T @ plain[1:, 1:] @ other)
    sizes = np.sqrt(penalty.faint * energy.clip(0) + penalty.ridge)
    to_other, spread = other @ (axes / sizes), np.r_[0, penalty.ridge_per_weight / sizes**2]
    gram = np.einsum("ij,ij->j", to_other, weighted[1:, 1:] @ to_other) / weighted[0, 0]
    terms = np.array([np.r_[0, gram] + spread, spread, np.arange(len(spread)) > 0])
    rebase = block_diag(1, own @ (axes * sizes))
    plan = HalfSweep(rebase, block_diag(0, to_other), np.diag(spread), terms, 1.0, relaxation)
    return StoredFactor((axes / sizes).T, entries.improve(side, plan))
