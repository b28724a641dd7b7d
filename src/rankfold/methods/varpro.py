"""Damped variable projection: the least-squares optimum at a given rank, as structure from motion wants it.

Given the factor U of the shorter side (m × k), each line j of the longer side has a best factor vⱼ, with residuals rⱼ
and a projector Pⱼ onto the span of U's rows at its entries. With those eliminated, Levenberg–Marquardt steps move U:

    (H + λI) vec(ΔU) = vec(Σ rⱼ vⱼᵀ),    H = Σ (I − Pⱼ) ⊗ vⱼ vⱼᵀ,    U ← orth(U + ΔU).

This is Ruhe and Wedin's second algorithm with damping. A step costs (mk)³/3 and k² for each pair of entries in a line.
It leaves far fewer local minima than alternating steps do. Having no prior, it predicts noisy gaps no better than they.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from rankfold.base.arrays import Array
from rankfold.core.factors import balanced, with_typical_rows
from rankfold.core.loop import Estimate, Step, StopReason
from rankfold.data.entries.triplets import Triplets
from rankfold.data.problem import degrees_of_freedom, occupied_shape
from rankfold.errors import InputError, check_rank_fits
from rankfold.kernels.cpu.projection import reduced_hessian, regress_lines
from rankfold.kernels.threads import map_blocks, slices

MOST_UNKNOWNS = 8000  # H then takes half a gigabyte
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-4, 1e-14, 1e8  # of H's mean diagonal
_LONGEST = 8  # multiple of a step that is tried, and likewise the shortest
_SETTLED = 1e-9  # the relative fall of the squared residual in a step
_ROUNDING = 1e-14  # of the data's norm
_RIDGE = 1e-20  # gives a line with fewer entries than the rank its shortest solution
_BLOCK_ENTRIES = 8000


def check_rank(rank: int, shape: tuple[int, int]) -> None:
    check_rank_fits(rank, shape)
    if rank * min(shape) > MOST_UNKNOWNS:
        raise InputError(
            f"method='varpro' solves for the shorter side's whole factor at once, and has a limit of {MOST_UNKNOWNS:,} "
            f"unknowns: with {min(shape):,} lines the rank can be at most {MOST_UNKNOWNS // min(shape)}, not {rank}. "
            "Lower the rank, or use method='auto'."
        )


class _Projected(NamedTuple):
    """The longer side's factor for one of the shorter side."""

    short: Array
    long: Array
    basis: Array
    downhill: Array
    squares: float


class VariableProjection:
    """A `Solver`. Only the span of the start's factor on the shorter side matters; random columns make up the rank."""

    def __init__(self, entries: Triplets, start: tuple[Array, Array], rank: int, rng: np.random.Generator) -> None:
        rows, cols, values, shape = entries
        self.counts = np.bincount(rows, minlength=shape[0]), np.bincount(cols, minlength=shape[1])
        self._order = 1 if shape[0] >= shape[1] else -1  # turns (rows, columns) into (longer, shorter), and back
        self._unit = float(np.abs(values).max()) or 1.0
        scaled = values.astype(float) / self._unit
        self._lines = lines = scipy.sparse.csr_array((scaled, (rows, cols)[:: self._order]), shape[:: self._order])
        # Lines with the same gaps, as tracks that begin and end together have, share their projector.
        numbers: dict[bytes, int] = {}
        patterns = np.split(lines.indices, lines.indptr[1:-1])
        self._pattern = np.array([numbers.setdefault(pattern.tobytes(), len(numbers)) for pattern in patterns])
        numbered = scipy.sparse.csr_array((np.arange(lines.nnz), lines.indices, lines.indptr), lines.shape)
        self._places = numbered[firsts := np.unique(self._pattern, return_index=True)[1]].tocsc()
        self._ends = lines.indptr[firsts + 1]
        self._norm, self._damping = float(np.linalg.norm(scaled)) or 1.0, _FIRST_DAMPING
        self._n_blocks = 1 + lines.nnz // _BLOCK_ENTRIES
        short = np.hstack([start[:: self._order][1], rng.standard_normal((min(shape), rank))])[:, :rank]
        self._room = np.zeros(short.shape * 2)
        self._point = self._projected(short * (self.counts[:: self._order][1] > 0)[:, None])

    def step(self) -> Step:
        before = self._point
        while self._point is before and self._damping < _MOST_DAMPING:
            move = _damped_solution(self._hessian(), before.downhill.ravel(), self._damping)
            if move is not None and move @ before.downhill.ravel() <= _SETTLED * before.squares:
                break
            length = 0.0 if move is None else self._search(move.reshape(before.short.shape))
            self._damping = max(self._damping * (0.1 if length >= 1 else 3 if length else 10), _LEAST_DAMPING)
        residual, reason = self._point.squares**0.5 / self._norm, None
        if self._point.squares >= (1 - _SETTLED) * before.squares:
            reason = StopReason.CONVERGED if residual < _ROUNDING else StopReason.NOISE_FLOOR
        return Step(residual, before.short.shape[1], reason)

    def _search(self, move: Array) -> float:
        """Go to the best of the multiples of `move` that doubling or halving finds; return that multiple, or 0.

        A projection costs far less than a step, and a line whose entries barely fix its factor makes H a poor guide.
        """
        start, best, length = self._point.short, 0.0, 1.0
        while 1 / _LONGEST <= length <= _LONGEST:
            if (trial := self._projected(start + length * move)).squares < self._point.squares:
                self._point, best = trial, length
            if best and (best != length or best < 1):
                break
            length *= 2 if best else 0.5
        return best

    def estimate(self) -> Estimate:
        short, long, *_, squares = self._point
        u, s, vh = np.linalg.svd(long, full_matrices=False)
        left, right = balanced(u, self._unit * s, vh @ short.T)[:: self._order]
        left, right = with_typical_rows((left, right), self.counts)
        spare = self._lines.nnz - degrees_of_freedom(occupied_shape(self.counts), len(s))
        return Estimate(left, right, self._unit * (squares / max(spare, 1)) ** 0.5)

    def _projected(self, short: Array) -> _Projected:
        short, lines = np.ascontiguousarray(np.linalg.qr(short)[0]), self._lines
        long, basis = np.empty((lines.shape[0], short.shape[1])), np.empty((lines.nnz, short.shape[1]))
        residuals = np.empty(lines.nnz)

        def regress(block: slice) -> None:
            starts = lines.indptr[block.start : block.stop + 1].astype(np.int64)
            regress_lines(starts, lines.indices, lines.data, short, _RIDGE, long[block], basis, residuals)

        map_blocks(regress, slices(len(long), -(-len(long) // self._n_blocks)))
        downhill = scipy.sparse.csc_array((residuals, lines.indices, lines.indptr), lines.shape[::-1]) @ long
        return _Projected(short, long, basis, downhill, float(residuals @ residuals))

    def _hessian(self) -> Array:
        """Its upper half."""
        (short, long, basis, *_), places, lines = self._point, self._places, self._lines
        pairs = zip(*np.tril_indices(long.shape[1]), strict=True)
        outers = np.column_stack([np.bincount(self._pattern, long[:, a] * long[:, b]) for a, b in pairs])
        layout, out = (places.indptr, places.data, places.indices, self._ends, lines.indices), self._room
        dealt = [np.arange(first, len(short), self._n_blocks) for first in range(min(self._n_blocks, len(short)))]
        map_blocks(lambda rows: reduced_hessian(rows, *layout, basis, outers, out), dealt)
        return out.reshape(short.size, short.size)


def _damped_solution(hessian: Array, downhill: Array, damping: float) -> Array | None:
    """None if rounding has left the matrix short of positive definite. It is overwritten, since it is large."""
    hessian.flat[:: len(hessian) + 1] += damping * hessian.diagonal().mean()
    try:
        factored = cho_factor(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    except LinAlgError:
        return None
    return cho_solve(factored, downhill, check_finite=False)
