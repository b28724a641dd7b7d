"""Sweeps over a log of who met what, in which absent cells are faint zeros, on any backend."""

import numpy as np
import scipy.linalg

from rankfold.base.arrays import Array
from rankfold.data.entries.absent import FaintZeros, StoredFactor, step_with_absent_cells
from rankfold.data.entries.grouped import COLS, RAW, ROWS
from rankfold.data.entries.observed import as_entries
from rankfold.ratings.interactions import PAIR_DAMPING, Tuning

Factors = tuple[Array, Array]

_RELAXATION = 1.3  # alternating steps undershoot; but a first step into new directions is taken plain
_FIRST_LENGTH = 0.1  # of an item's random start


class FaintSweeps:
    """The two factors, which start with no columns. `met` is anything that `complete` takes."""

    def __init__(self, met: object, typical: float, rng: np.random.Generator) -> None:
        self.entries = entries = as_entries(met).backend(RAW, Tuning(0, 0, 0, typical).as_entries)
        self._typical, self._rng, self.is_warm = typical, rng, False
        self.lengths = entries.lengths
        self._weight = float(entries.totals[COLS].sum(dtype=float))
        self.load((np.empty((entries.shape[ROWS], 0)), np.empty((entries.shape[COLS], 0))))

    @property
    def rank(self) -> int:
        return self._stored[ROWS].basis.shape[1]

    def tuning(self, zeros: float, damping: float) -> Tuning:
        """`zeros` weigh so many times the pairs. `damping` is a share of the largest singular value of random pairs."""
        faint, totals = zeros * self._weight / np.prod(self.lengths, dtype=float), self._weight / np.array(self.lengths)
        masses = np.array(PAIR_DAMPING) * totals + faint * np.array(self.lengths[::-1])
        return Tuning(float(faint), float(damping * np.sqrt(totals).sum() / np.sqrt(masses.prod())), 0.0, self._typical)

    def load(self, factors: Factors) -> None:
        self._stored = []
        for side, factor in enumerate(factors):
            seen = self.entries.counts[side][:, None] > 0
            stored = np.hstack([seen, factor * seen], dtype=np.float32)
            self._stored.append(StoredFactor(np.eye(factor.shape[1]), self.entries.assign(side, stored)))

    def resize(self, rank: int) -> None:
        """New directions are zero for users, who move first, and random for items, as large as the weakest."""
        basis, moments = self._stored[COLS]
        energy, axes = np.linalg.eigh(basis.T @ moments.plain[1:, 1:] @ basis)
        axes = axes[:, -rank:] if rank < self.rank else np.eye(self.rank, rank)
        size = np.sqrt(max(energy[:1].sum() / self.lengths[COLS], _FIRST_LENGTH**2 / rank))
        fresh = np.r_[0, np.arange(rank) >= self.rank] * size
        self.is_warm = False
        for side, (basis, _) in enumerate(self._stored):
            transform = scipy.linalg.block_diag(1, basis @ axes)
            seed = int(self._rng.integers(1 << 31))
            self._stored[side] = StoredFactor(np.eye(rank), self.entries.mix(side, transform, side * fresh, seed))

    def sweep(self, tuning: Tuning) -> float:
        """Returns the pairs' residual."""
        relaxation = _RELAXATION if self.is_warm else 1.0
        for side in ROWS, COLS:
            ridge = tuning.damping * tuning.faint * self.lengths[1 - side]
            penalty = FaintZeros(tuning.faint, ridge, PAIR_DAMPING[side] * tuning.damping)
            self._stored[side] = step_with_absent_cells(self.entries, side, self._stored, penalty, relaxation)
        self.is_warm = True
        return float(np.sqrt(max(self._stored[COLS].moments.squares, 0) / self._weight))

    def factors(self) -> Factors:
        left, right = (
            self.entries.export(side, np.pad(stored.basis, ((1, 0), (0, 0))).astype(np.float32)).astype(np.float32)
            for side, stored in enumerate(self._stored)
        )
        return left, right
