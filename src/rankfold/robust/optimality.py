"""The optimality test that ends a robust fit, and the step that it gives where it fails.

Tukey's loss has local minima, since a rejected cell has no say. Under the absolute loss it keeps its sign, and at the
right split those signs have no pattern: this is the dual certificate of Candès, Li, Ma and Wright (2011). A pattern
along the present factors shows a line that has shut out a group of its cells. One across them is a missing direction,
such as a rare kind of row. Either is followed by robust regression, on the lines concerned alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import bdtrc, chdtri

from rankfold.base.arrays import Array, on_host
from rankfold.core.factors import matrix_root
from rankfold.data.cells.protocol import Cells
from rankfold.robust.line_model import EXCUSED_SPREAD, FINAL_CUTOFF, SEARCH_CUTOFF, orthonormal, quantile, turned

_CHANCE, _SHORT = 1e-3, 50  # that a sound line of up to so many cells is examined; less for a longer one
_BLOCK_CELLS = 1 << 17
_STEPS = 8  # of power iteration, and of each half of a regression
_MARGIN = 1.2  # over the largest singular value that chance gives
_NOISY, _WRONG = 2.0, 2 * EXCUSED_SPREAD  # a line's spread
_LEAST_SHARE = 0.2  # of the large residuals of noisy or crowded lines, that a direction must explain
_PAYS = 0.25  # the share of a batch of lines that must move for the next to be tried
_MOST_SLACK = 10.0
_EXCEPTIONS = 0.05  # of the rows
_COVERED, _LEAST_PART, _EVEN = 0.85, 3, 0.7  # of a divided row's cells; the spare cells of a part; two parts' ratio
_FINEST = 1e-3  # of those residuals
_WIDEST, _FAR = 1e3, 1e30  # in units


class Moves(NamedTuple):
    """Lines whose loss another factor lowers."""

    lines: Array
    changes: Array
    noise: Array
    """At which each was judged."""
    n_cells: float
    """How far the loss falls, in rejected cells."""
    n_ambiguous: int
    """Lines with a direction in which one rejected cell weighs as much as all the accepted ones."""


class Direction(NamedTuple):
    left: Array
    right: Array
    n_cells: int
    """That it explains."""


@dataclass(frozen=True)
class Residuals:
    """A fit on the host, in the units of `line_model`. Each pair is for the rows and for the columns."""

    cells: Cells
    factors: tuple[Array, Array]
    units: tuple[Array, Array]
    spreads: tuple[Array, Array]
    level: float

    def better_lines(self, axis: int, rejected: scipy.sparse.csr_array) -> Moves:
        """Regress afresh the lines whose signs follow the other factor, worst first, for as long as that pays."""
        basis = self.factors[1 - axis] / self.spreads[1 - axis][:, None]
        # No place may outweigh a typical one, or a single error there would pass for a pattern.
        sizes = np.linalg.norm(turned(basis, matrix_root(self.factors[axis].T @ self.factors[axis])), axis=1)
        even = orthonormal(basis * _bounded(sizes)[:, None])
        found, n_cells, n_ambiguous = [(np.zeros(0, int), basis[:0], np.zeros(0))], 0.0, 0
        is_long = len(self.factors[axis]) > len(basis)
        for lines in _batches(self._suspects(axis, rejected, even), len(basis)):
            noise = self.level * self.spreads[axis][lines, None].clip(max=np.inf if axis else EXCUSED_SPREAD)
            before = self._of(axis, lines) / self.spreads[1 - axis]
            typical = _typical(before, np.abs(before) > FINAL_CUTOFF * noise).clip(max=_WIDEST)
            # The other factor adapts to a line of the short side, so a new fit to one may also win at a looser scale.
            loose = noise * np.sqrt(typical / FINAL_CUTOFF / noise).clip(1, 1 if is_long else _MOST_SLACK)
            change = _regress(before, basis, 1.0, typical, loose)
            after = before - change @ basis.T
            loss = _loss(after / loose)
            gain = np.maximum(_loss(before / loose) - loss, _loss(before / noise) - _loss(after / noise))
            # A fit can always trade a few cells for others, and a line that stays mostly rejected has found nothing.
            better = (gain > 1.5 + np.sqrt(loss) / 2) & (loss < 0.6 * self.cells.counts[axis][lines])
            if is_long:  # such a line, as a busy pixel, may gain a little by taking a run of its errors for the truth
                better &= gain > loss / 2
            n_ambiguous += _n_ambiguous(np.where(better[:, None], after, before) / loose, even)
            found.append((lines[better], change[better], loose[better, 0]))
            n_cells += gain[better].sum()
            if better.mean() < _PAYS:
                break
        lines, changes, noise = map(np.concatenate, zip(*found, strict=True))
        return Moves(lines, changes, noise, n_cells, n_ambiguous)

    def has_divided_row(self, rejected: scipy.sparse.csr_array, exact: bool) -> bool:
        """Whether some row's cells follow two factors in about even parts, so that either part could be the errors."""
        basis, counts = self.factors[1] / self.spreads[1][:, None], self.cells.counts[0]
        rows = np.flatnonzero(self._crowded(0, rejected) | (self.spreads[0] > (np.inf if exact else _NOISY)))
        is_usual = len(rows) > max(_EXCEPTIONS * len(counts), 3)  # as of a video's pixels, whose errors are no accident
        if is_usual or not len(rows := rows[counts[rows] > 4 * basis.shape[1]][: _batch_size(basis.size, 4)]):
            return False
        residual = self._of(0, rows) / self.spreads[1]
        coarse = np.nanmean(np.abs(residual), 1, keepdims=True).clip(self.level, _WIDEST)
        near = SEARCH_CUTOFF * (fine := np.maximum(self.level, _FINEST * coarse))
        # Between two factors the residuals are large where their difference is, with a sign for each.
        bounded, even = np.nan_to_num(residual / coarse).clip(-2, 2), orthonormal(basis)
        agreement = bounded * (np.linalg.eigh(_grams(bounded**2, even))[1][..., -1] @ even.T)
        parts = [(np.abs(residual) < near) | (agreement * agreement.sum(1, keepdims=True) < 0)]
        for _ in range(3):  # each fit is to the cells that the last one left
            change = _regress(np.where(parts[-1], np.nan, residual), basis, 1.0, coarse, fine)
            parts.append(np.abs(residual - change @ basis.T) < near)
        *_, one, two = parts
        spare = np.array([np.sum(one & ~two, 1), np.sum(two & ~one, 1)]) - basis.shape[1]
        is_even = (spare.min(0) > _LEAST_PART) & (spare.min(0) > _EVEN * spare.max(0))
        return bool(np.any(is_even & (np.sum(one | two, 1) > _COVERED * counts[rows])))

    def missing_direction(self, rejected: scipy.sparse.csr_array, rng: np.random.Generator) -> Direction | None:
        """A further column for each factor, if the lines that fit worst have a pattern in common."""
        found = []
        for axis, spread in enumerate(self.spreads):
            # Sound columns differ in their noise, and unless they are the long side, the probes see any few of a kind.
            noisy = spread > (_NOISY if axis == 0 else _WRONG if len(spread) > self.cells.shape[0] else np.inf)
            lines = rng.permutation(np.flatnonzero(self._crowded(axis, rejected) | noisy))
            if len(lines := np.sort(lines[: _batch_size(self.cells.shape[1 - axis], 16)])) > 3:
                # Errors are a minority of a line, so any pattern counts in lines that are wrong throughout.
                least = _LEAST_SHARE * (np.median(spread[lines]) < _WRONG)
                found.append(self._pattern(axis, lines, least, rng))
        return max(filter(None, found), key=lambda direction: direction.n_cells, default=None)

    def _crowded(self, axis: int, rejected: scipy.sparse.csr_array) -> Array:
        """Which lines have more rejected cells than chance allows."""
        counts, n_rejected = self.cells.counts[axis].clip(1), _per_line(rejected, axis)
        usual = max(quantile(n_rejected / counts, 0.25), _CHANCE)
        crowded = n_rejected > counts * usual + 3 * np.sqrt(counts * usual)  # spares most lines the exact test
        crowded[crowded] = bdtrc(n_rejected[crowded] - 1, counts[crowded], usual) < _CHANCE / len(counts)
        return crowded

    def _suspects(self, axis: int, rejected: scipy.sparse.csr_array, basis: Array) -> Array:
        signs = scipy.sparse.csr_array((np.sign(rejected.data), rejected.indices, rejected.indptr), rejected.shape)
        sums = np.asfortranarray((signs.T if axis else signs) @ np.c_[basis, np.ones(len(basis))])
        # Errors that all lean one way are no pattern.
        gradient = sums.T[:-1] - sums.T[-1] * basis.mean(0)[:, None]
        chi_square = np.square(gradient).sum(0) * len(basis) / _per_line(rejected, axis).clip(1)
        bar = chdtri(basis.shape[1], _CHANCE * min(_SHORT / len(basis), 1))
        chi_square[(self.spreads[0] > EXCUSED_SPREAD) if axis == 0 else []] += bar
        lines = np.flatnonzero(chi_square >= bar)
        return lines[np.argsort(-chi_square[lines], kind="stable")]

    def _pattern(self, axis: int, lines: Array, least: float, rng: np.random.Generator) -> Direction | None:
        """The leading direction of these lines' large residuals, if it beats chance and explains this share of them."""
        residual = self._of(axis, lines)
        is_large, seen = np.abs(residual) > SEARCH_CUTOFF * self.level * self.spreads[1 - axis], residual == residual
        typical = _typical(residual, is_large).clip(max=_FAR)
        residual /= typical
        scores = np.where(is_large, residual, 0).clip(-1, 1)
        scores = (scores - scores.sum(1, keepdims=True) / seen.sum(1, keepdims=True)) * seen
        other = rng.standard_normal(scores.shape[1])
        for _ in range(_STEPS):
            own = scores @ other
            other = scores.T @ (own := own / (np.linalg.norm(own) or 1))
        if np.linalg.norm(other) <= _MARGIN * sum(np.linalg.norm(scores, axis=along).max() for along in (0, 1)):
            return None
        own /= np.abs(own).max()
        if np.sum(own**2 @ is_large) < least * is_large.sum():
            return None
        own = np.where(np.abs(own) > 1 / 3, own, 0)[:, None]  # its faint part is chance
        for _ in range(2):
            other = _regress(residual.T, own, 1.0, 1.0, _FINEST)
            own = _regress(residual, other, _bounded(np.abs(other[:, 0])), 1.0, _FINEST)
        before, after = np.abs(residual), np.abs(residual - own @ other.T)
        n_cells = np.sum(is_large & (after < before / 2)) - np.sum(~is_large & (after > 0.5))
        if n_cells < max(least * is_large.sum(), 2 * len(lines)):
            return None
        factor = np.zeros(self.cells.shape[axis])
        factor[lines] = (own * typical)[:, 0]
        return Direction(other[:, 0], factor, n_cells) if axis else Direction(factor, other[:, 0], n_cells)

    def _of(self, axis: int, lines: Array) -> Array:
        """The residuals of these lines, one to a row, with NaN in the gaps."""
        values = on_host(self.cells.take(axis, lines).dense())
        with np.errstate(over="ignore"):
            values = (values.T if axis else values) / self.units[axis][lines, None] / self.units[1 - axis]
        return values.clip(-_FAR, _FAR) - self.factors[axis][lines] @ self.factors[1 - axis].T


def _typical(residual: Array, chosen: Array) -> Array:
    """The median size of the chosen cells of each row, as a column."""
    sizes = np.sort(np.where(chosen, np.abs(residual), np.inf))
    return sizes[np.arange(len(sizes)), chosen.sum(1) // 2, None]


def _bounded(sizes: Array) -> Array:
    """Weights under which no size exceeds the median of those that are not negligible."""
    return 1 / np.maximum(sizes / max(quantile(sizes[sizes >= 1e-6 * sizes.max()]), 1e-300), 1)


def _per_line(rejected: scipy.sparse.csr_array, axis: int) -> Array:
    return np.bincount(rejected.indices, minlength=rejected.shape[1]) if axis else np.diff(rejected.indptr)


def _batch_size(n_places: int, least: int) -> int:
    return max(_BLOCK_CELLS // n_places, least)


def _batches(lines: Array, n_places: int) -> Iterator[Array]:
    """Few at first, since most often none of them moves."""
    size = max(_batch_size(n_places, 1) // 16, 1)
    while len(lines):
        yield np.sort(lines[:size])
        lines, size = lines[size:], min(2 * size, _batch_size(n_places, 1))


def _regress(values: Array, basis: Array, weight: Array | float, coarse: Array | float, fine: Array | float) -> Array:
    """Coefficients for each row of `values`, by reweighted least squares.

    The loss is the absolute one, which has a single minimum, smoothed from `coarse` down to `fine`. It then bends into
    Cauchy's, which sheds the errors' bias.
    """
    seen, values = (values == values) * weight, np.nan_to_num(values)
    found, identity = np.zeros((len(values), basis.shape[1])), np.eye(basis.shape[1])
    for step in range(2 * _STEPS):
        residual = values - found @ basis.T
        squares = residual**2 + (fine * np.maximum(coarse / fine, 1) ** max(1 - step / _STEPS, 0)) ** 2
        weights = seen / (np.sqrt(squares) if step < _STEPS else squares)
        grams = _grams(weights, basis)
        grams += (1e-13 * grams + np.finfo(float).tiny) * identity
        found += np.linalg.solve(grams, ((weights * residual) @ basis)[..., None])[..., 0]
    return found


def _grams(weights: Array, basis: Array) -> Array:
    return (weights[:, None] * basis.T) @ basis


def _loss(deviations: Array) -> Array:
    """Tukey's, for each row. A rejected cell counts 1."""
    root = 1 - np.minimum(np.abs(deviations) / FINAL_CUTOFF, 1) ** 2
    return np.nansum(1 - root**2 * root, axis=1)


def _n_ambiguous(deviations: Array, basis: Array) -> int:
    accepted, rejected = np.abs(deviations) < FINAL_CUTOFF, np.abs(deviations) > 2 * FINAL_CUTOFF
    sound = accepted.sum(1) > np.maximum(rejected.sum(1), 4 * basis.shape[1])  # the rest are listed as wrong throughout
    inverses = np.linalg.inv(_grams(accepted[sound], basis) + 1e-9 * np.eye(basis.shape[1]))
    return int((rejected[sound] & (np.sum(inverses @ basis.T * basis.T, axis=1) > 0.9)).any(1).sum())
