"""Checking a robust fit that looks locked against fits from other starts. The shortest description of the data wins."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array, on_host
from rankfold.core.factors import thin_svd
from rankfold.core.fit import Fit, Interrupted, solve
from rankfold.core.loop import Estimate, Limits, StopReason, continued
from rankfold.kernels.threads import slices
from rankfold.robust.absolute_start import absolute_start, description_length, mended_columns, mended_lines
from rankfold.robust.line_model import MEDIAN_SIZE
from rankfold.robust.reweighted import Reweighted

_MOST_CELLS, _MOST_EXACT_CELLS = 1 << 18, 1 << 20  # gaps included; data without noise locks far more often
_FEW_CELLS = 1 << 16  # up to which a slight uncertainty is worth the time
_MOST_OPINIONS = 3
_MOST_RANK = 20
_EXACT, _HUGE = 1e-6, 1e6  # in magnitudes
_START_ERRORS = 0.03, 0.3  # likewise
_UNCHECKED, _UNSEEN = 0.97, 30.0  # leverages, of a cell that was fitted and of one that was not
_LOST = 0.7  # a line with this share of its cells rejected is reported as wrong throughout


class _Opinion(NamedTuple):
    solver: Reweighted
    fit: Fit
    errors: Array
    noise: Array
    """Both in magnitudes."""

    def factors(self, units: Array) -> tuple[Array, Array, Array]:
        """The SVD of the fit in these units, without the directions that came to nothing."""
        u, sizes, vt = thin_svd(self.fit.left, self.fit.right / units[:, None])
        return u[:, : self.fit.rank], sizes[: self.fit.rank], vt[: self.fit.rank]

    @property
    def allowed(self) -> Array:
        """Per column, the error beyond which a cell is plainly rejected."""
        return 6 * self.noise + 1e-3

    @property
    def kept_lines(self) -> tuple[Array, Array]:
        rejected, counts = np.abs(self.errors) > self.allowed, self.solver.cells.counts
        return rejected.sum(1) < _LOST * counts[0], rejected.sum(0) < _LOST * counts[1]


def cross_checked(solver: Reweighted, fit: Fit, limits: Limits) -> tuple[Reweighted, Fit]:
    """The best fit found. It is `underdetermined` if it still looks locked, and no other start led to it."""
    cells = solver.cells
    if fit.n_iter >= limits.max_iter:
        return solver, fit
    if not _is_in_doubt(solver, fit):
        return _with_columns_freed(solver, fit, limits)
    magnitude = on_host(MEDIAN_SIZE * solver.magnitude * solver.cols.unit)
    with np.errstate(over="ignore"):
        values = (on_host(cells.dense()) / magnitude).clip(-_HUGE, _HUGE)

    def judged(solver: Reweighted, fit: Fit) -> _Opinion:
        noise = on_host(solver.noise * solver.cols.unit) / magnitude
        return _Opinion(solver, fit, values - fit.left @ fit.right.T / magnitude, noise.clip(_EXACT))

    best, history = judged(solver, fit), fit.history

    def improve(left: Array, right: Array) -> _Opinion:
        """Fit from this start, keep the better as `best`, and return the other."""
        nonlocal best, history
        # A median sees the commonest kind of row alone, so the units are taken from the start.
        sizes = np.sqrt(np.mean(np.square(left @ right.T), 0)).clip(1)
        error = (best.noise / sizes).clip(*_START_ERRORS)
        fresh = solver.restarted(Estimate(left, right * magnitude[:, None]), sizes * magnitude, error)
        other = judged(fresh, _run_after(replace(best.fit, history=history), fresh, limits))
        history = other.fit.history
        if other.fit.converged and (not best.fit.converged or _is_better(other, best)):
            best, other = other, best
        return other

    confirmed = False
    for _ in range(_MOST_OPINIONS):
        if confirmed or len(history) >= limits.max_iter:
            break
        other = improve(*absolute_start(values, best.noise, min(solver.ceiling, _MOST_RANK), solver.rng))
        if not best.fit.converged:
            break
        if 0 < best.fit.rank <= _MOST_RANK and len(history) < limits.max_iter:
            u, sizes, vt = best.factors(magnitude)
            if mended := mended_lines(values, best.noise, u * sizes, vt.T):
                improve(*mended)
        confirmed = not best.solver.looks_locked() or _agree(best, other)
    is_unsettled = best.fit.converged and (not confirmed or _rests_on_one_cell(best))
    reason = StopReason.UNDERDETERMINED if is_unsettled else best.fit.stop_reason
    return best.solver, replace(best.fit, history=history, stop_reason=reason)


def _run_after(fit: Fit, fresh: Reweighted, limits: Limits) -> Fit:
    """Another fit, in the sweeps that `fit` left and with its history in front. Ctrl-C gives up this one."""
    budget = replace(limits, max_iter=limits.max_iter - fit.n_iter, callback=None)
    other = solve(fresh, budget, fit.method, fresh.cells.counts)
    history = continued(fit.history, other.history)
    if other.stop_reason is StopReason.INTERRUPTED:
        raise Interrupted(replace(fit, history=history, stop_reason=StopReason.INTERRUPTED))
    return replace(other, history=history)


def _with_columns_freed(solver: Reweighted, fit: Fit, limits: Limits) -> tuple[Reweighted, Fit]:
    """For an exact fit to a matrix that is too large to start afresh."""
    for _ in range(_MOST_OPINIONS + 1):
        exact = fit.converged and solver.residual < _EXACT and 0 < fit.rank <= _MOST_RANK
        if not (exact and solver.looks_locked()) or not (fresh := _restarted_from_mended_columns(solver, fit)):
            return solver, fit
        if fit.n_iter >= limits.max_iter:
            break
        other = _run_after(fit, fresh, limits)
        if not other.converged or fresh.n_crowded() >= solver.n_crowded():
            fit = replace(fit, history=other.history)
            break
        solver, fit = fresh, other
    return solver, replace(fit, stop_reason=StopReason.UNDERDETERMINED)


def _restarted_from_mended_columns(solver: Reweighted, fit: Fit) -> Reweighted | None:
    """A column that is tiny in the common kind of row has had cutoffs too narrow for the rare kinds."""
    u, s, vt = fit.svd()
    left, right, freed = u * np.sqrt(len(u)), vt.T * (s / np.sqrt(len(u))), False
    magnitude, suspects = on_host(MEDIAN_SIZE * solver.magnitude * solver.cols.unit), solver.suspects(solver.cols)
    for block in slices(len(suspects), max(_MOST_CELLS // len(left), 1)) if suspects.size else ():
        values = on_host(solver.cells.take(1, lines := np.sort(suspects[block])).dense())
        errors = np.abs(values - left @ right[lines].T)
        rejected = np.ma.masked_array(errors, ~(errors > _EXACT * magnitude[lines]))
        units = np.maximum(magnitude[lines], np.ma.median(rejected, 0).filled(0))[:, None]
        with np.errstate(over="ignore"):
            mended, changed = mended_columns((values / units.T).clip(-_HUGE, _HUGE), left, right[lines] / units)
        if not changed.any():
            break
        right[lines], freed = mended * units, True
    sizes = magnitude * np.linalg.norm(right / magnitude[:, None], axis=1).clip(1)
    return solver.restarted(Estimate(left, right), sizes, np.full(len(sizes), _START_ERRORS[0])) if freed else None


def _is_in_doubt(solver: Reweighted, fit: Fit) -> bool:
    n_cells = int(np.prod(solver.cells.shape))
    if fit.stop_reason is StopReason.DIVERGED:  # exact data can, if cutoffs close on rounding while a few lines lag
        return n_cells <= _MOST_EXACT_CELLS and bool(np.isfinite(solver.residual))
    if not fit.converged or n_cells > (_MOST_EXACT_CELLS if solver.residual < _EXACT else _MOST_CELLS):
        return False
    return solver.looks_locked() or (n_cells <= _FEW_CELLS and solver.was_locked(fit.rank))


def _is_better(other: _Opinion, best: _Opinion) -> bool:
    """More rank must also clear most crowded lines, or a slow object in a video would be nibbled away."""
    cleared = other.solver.n_crowded() <= best.solver.n_crowded() / 4
    precision = np.minimum(other.noise, best.noise)
    theirs, ours = (description_length(opinion.errors, opinion.fit.rank, precision) for opinion in (other, best))
    return theirs < ours and (other.fit.rank <= best.fit.rank or cleared)


def _agree(best: _Opinion, other: _Opinion) -> bool:
    """In the lines that neither has given up."""
    kept = (ours & theirs for ours, theirs in zip(best.kept_lines, other.kept_lines, strict=True))
    return not (np.abs(best.errors - other.errors) > best.allowed)[np.ix_(*kept)].any()


def _rests_on_one_cell(best: _Opinion) -> bool:
    """Whether some line has a direction that rejected cells would settle, and that one accepted cell at most does."""
    if not 0 < best.fit.rank <= _MOST_RANK:
        return False
    # Every column gets the same size, since a large one would hold the leverage of any row.
    noise = on_host(best.solver.noise * best.solver.cols.unit)
    u, sizes, vt = best.factors(np.abs(best.fit.to_dense()).max(0) + noise)
    rows, cols = best.kept_lines
    errors = np.abs(best.errors[np.ix_(rows, cols)])
    accepted, rejected = errors <= best.allowed[cols], errors > best.allowed[cols]
    for basis, inside, outside in ((vt.T[cols], accepted, rejected), (u[rows], accepted.T, rejected.T)):
        products = (basis[:, :, None] * basis[:, None]).reshape(len(basis), len(sizes) ** 2)
        grams = (inside @ products).reshape(len(inside), len(sizes), len(sizes)) + 1e-9 * np.eye(len(sizes))
        leverage = np.linalg.inv(grams).reshape(len(inside), len(sizes) ** 2) @ products.T
        unchecked = (inside & (leverage > _UNCHECKED)).any(1, keepdims=True)
        if (outside & (leverage > np.where(unchecked, _UNCHECKED, _UNSEEN))).any():
            return True
    return False
