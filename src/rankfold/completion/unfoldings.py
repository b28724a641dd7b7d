"""An array with three or more axes, completed by a separable model or by its unfoldings (docs/arrays.md).

With some cells hidden, the separable model is fitted first, and it stands if it clearly beats a glance at an unfolding.
Otherwise each unfolding is fitted briefly and weighed, since they differ several times over in how well they predict.
The whole default method is then tried on one after another while it wins, and the separable fit joins the average.
At last those that count are given the hidden cells too.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.completion.blend import HiddenCells
from rankfold.completion.identifiability import has_too_few_entries
from rankfold.completion.separable import Separable, suits
from rankfold.core.array_fit import ArrayFit, Axes, Unfolding, real_shape
from rankfold.core.fit import Fit, solve
from rankfold.core.holdout import hide_like_gaps
from rankfold.core.likelihoods import LIKELIHOODS
from rankfold.core.loop import HISTORY, Limits, StopReason, continued
from rankfold.core.starts import leading_triplets
from rankfold.data.entries.triplets import no_entries_error
from rankfold.errors import InputError

_GLANCE_SWEEPS, _BRIEF_SWEEPS, _FURTHER_SWEEPS = 8, 25, 12
_CLEARLY = 0.9  # of a glance's misses
_MOST_UNFOLDINGS = 15  # all those of five axes
_EXACT = 1e-6  # a relative residual
_QUANTILES, _SAMPLED_GAPS = 201, 64


def complete_array(
    X: Any,
    weights: Any,
    loss: str,
    init: Any,
    rng: np.random.Generator,
    solve: Callable[..., Fit],
    limits: Limits | None,
) -> ArrayFit:
    """`solve(X, weights, init, sweeps)` completes a matrix: by the default method, or for at most `sweeps`.

    `limits` are for the separable model, or None if the user limits the rank, which only unfoldings have.
    """
    array = _as_array(X, "X", "fiubc")
    shape, dtype = array.shape, array.dtype
    if weights is not None:
        weights = _checked_weights(weights, array)
        array = np.where(weights > 0, array, np.nan)
    if (missing := np.isnan(array)).all():
        raise no_entries_error("X")
    if (kind := LIKELIHOODS.get(loss)) and len(
        outside := np.argwhere((array < kind.limits[0]) | (array > kind.limits[1]))
    ):
        cell = f"X{outside[0].tolist()} is {array[tuple(outside[0])]:g}"
        raise InputError(f"{cell}, but loss={loss!r} takes {kind.takes}. Recode it, or make it NaN.")
    groups = hide_like_gaps(missing, rng, samples=_SAMPLED_GAPS)
    if dtype.kind == "c":
        array = np.where(missing[..., None], np.nan, np.stack([array.real, array.imag], -1))
        groups, weights = np.stack([groups] * 2, -1), None if weights is None else np.stack([weights] * 2, -1)
    if init is not None and not (isinstance(init, ArrayFit) and real_shape(init.shape, init.dtype) == array.shape):
        raise InputError(f"For an array, init must be an ArrayFit of the same shape and type, {shape}.")
    search = _UnfoldingSearch(array, weights, groups, solve)
    with suppress(_Stopped):
        search.run(_candidates(array.shape, len(shape)), init.unfoldings if init else {}, None if kind else limits)
    best, first = search.best, next(iter(search.best.fits.values()))
    # An exact fit's misses are rounding, and a likelihood's intervals are not those of a deviation.
    calibrated = best.misses.size and first.stop_reason is not StopReason.CONVERGED and not first.likelihood
    ratios = np.abs(best.misses) / best.deviations.clip(np.finfo(float).tiny)
    return ArrayFit(
        shape=shape,
        dtype=dtype,
        unfoldings=best.fits,
        weights=best.weights,
        stop_reason=search.stop_reason,
        history=search.history,
        noise=first.noise * math.sqrt(2 if dtype.kind == "c" else 1),
        miss_quantiles=np.quantile(ratios, np.linspace(0, 1, _QUANTILES)) if calibrated else np.empty(0),
    )


class _Stopped(Exception):
    """By the user's callback, or by Ctrl-C."""


class _UnfoldingSearch:
    """`best` is an answer after any fit."""

    def __init__(self, array: Array, weights: Array | None, groups: Array, solve: Callable[..., Fit]) -> None:
        self._array, self._weights, self._groups, self._solve = array, weights, groups, solve
        self._hidden, self._given = HiddenCells(array, groups), np.where(groups > 0, np.nan, array)
        self.history, self.stop_reason = np.empty(0, HISTORY), StopReason.NOISE_FLOOR

    def run(self, candidates: list[Axes], starts: dict[Axes, Fit], limits: Limits | None) -> None:
        """`limits` are the separable model's, or None if it is not to be tried."""
        shape, seen = self._array.shape, ~np.isnan(self._given)
        wide = Unfolding(shape, Unfolding(shape, candidates[0]).sides[0])  # no candidate, so the separable fit's own

        def fit_separable() -> Fit:
            assert limits
            return self._noted(solve(solver, limits, "auto", (wide.of(seen).sum(1), wide.of(seen).sum(0))))

        separable, whole, stands = {}, {}, False
        if limits and self._hidden.can_judge and suits(seen):
            solver = Separable(self._array, self._weights, self._groups > 0, wide)
            self.best = self._hidden.weigh(separable := {wide.columns: fit_separable()})
            if separable[wide.columns].stop_reason is StopReason.NOISE_FLOOR:
                columns = _strongest_rival(candidates, seen, solver.residuals())
                glance = self._fit(self._given, columns, None, _GLANCE_SWEEPS)
                stands = self._hidden.prefer(self.best, self._hidden.weigh({columns: glance}), _CLEARLY)
        if not stands:
            whole = self._search(candidates, starts)
            self.best = self._hidden.weigh(self.best.fits | separable)
        for columns, fit in (fits := self.best.fits).items():
            if columns in separable and not self._is_stopped:
                solver.reveal()
                fits[columns] = fit_separable()
            elif fit is whole.get(columns):
                fits[columns] = whole[columns] = self._fit(self._array, columns, fit)
            else:
                fits[columns] = self._fit(self._array, columns, fit, _FURTHER_SWEEPS)
        if whole and not self._is_stopped:
            leader = next((columns for columns in fits if columns in whole), next(iter(whole)))
            self.stop_reason = _stop_reason(whole[leader], alone=list(fits) == [leader])

    def _search(self, candidates: list[Axes], starts: dict[Axes, Fit]) -> dict[Axes, Fit]:
        """Set `best` to an average of unfoldings; return the fits by the whole default method, win or lose."""
        fits: dict[Axes, Fit] = {}
        for columns in candidates:
            fits[columns] = self._fit(self._given, columns, starts.get(columns), _BRIEF_SWEEPS)
            if self._is_stopped:
                break
        self.best, whole = self._hidden.weigh(fits), {}
        for columns in list(self.best.fits):
            if columns in self.best.fits:
                whole[columns] = self._fit(self._given, columns, starts.get(columns))
                trial = self._hidden.weigh(self.best.fits | {columns: whole[columns]})
                if not self._hidden.prefer(trial, self.best):
                    break
                self.best = trial
        return whole

    @property
    def _is_stopped(self) -> bool:
        return self.stop_reason in (StopReason.INTERRUPTED, StopReason.CALLBACK)

    def _fit(self, array: Array, columns: Axes, start: Fit | None, sweeps: int | None = None) -> Fit:
        if self._is_stopped:
            raise _Stopped
        unfolded, weights = Unfolding(array.shape, columns).of, self._weights
        return self._noted(self._solve(unfolded(array), None if weights is None else unfolded(weights), start, sweeps))

    def _noted(self, fit: Fit) -> Fit:
        self.history = continued(self.history, fit.history)
        if fit.stop_reason in (StopReason.INTERRUPTED, StopReason.CALLBACK):
            self.stop_reason = fit.stop_reason
        return fit


def _candidates(shape: tuple[int, ...], n_axes: int) -> list[Axes]:
    """The columns of each distinct unfolding, the squarest first. An axis past `n_axes` goes with the columns."""
    axes = [axis for axis in range(n_axes) if shape[axis] > 1]
    splits = (chosen for size in range(1, len(axes)) for chosen in combinations(axes[1:], size))
    unfoldings = sorted((Unfolding(shape[:n_axes], chosen) for chosen in splits), key=lambda one: -min(one.shape))
    shorter = [one.sides[one.shape[1] <= one.shape[0]] for one in unfoldings[:_MOST_UNFOLDINGS]] or [(0,)]
    return [(*columns, *range(n_axes, len(shape))) for columns in shorter]


def _strongest_rival(candidates: list[Axes], seen: Array, residuals: Array) -> Axes:
    """Among those that can fill whole missing fibres, the one in which the residuals look the least like noise."""

    def promise(columns: Axes) -> tuple[float, float]:
        unfolding = Unfolding(seen.shape, columns)
        empty = sum(np.mean(~unfolding.of(seen).any(side)) for side in (0, 1))
        largest = leading_triplets(unfolding.of(residuals), 1, np.random.default_rng(0), rough=True)[1][0]
        return -round(float(empty), 2), largest / np.sqrt(unfolding.shape).sum()

    return max(candidates, key=promise)


def _stop_reason(leader: Fit, *, alone: bool) -> StopReason:
    """From the whole default method on the leading unfolding, even if it lost: only it checks the pattern of gaps."""
    is_exact = leader.history["residual"][-1] < _EXACT
    filled_by_others = is_exact and not alone and has_too_few_entries(leader)
    return (
        StopReason.NOISE_FLOOR if filled_by_others or leader.stop_reason is StopReason.STALLED else leader.stop_reason
    )


def _as_array(given: Any, name: str, kinds: str) -> Array:
    """Floating point, with NaN in its gaps."""
    array = np.asarray(given)
    if array.dtype.kind not in kinds or not array.size:
        raise InputError(f"{name} must hold numbers, with NaN in its gaps; got {array.dtype} of shape {array.shape}.")
    array = array.astype(np.result_type(array, np.float32) if array.dtype.kind in "fc" else float, copy=False)
    array = np.where(np.ma.getmaskarray(given), np.nan, array) if np.ma.isMaskedArray(given) else array
    if len(infinite := np.argwhere(np.isinf(array))):
        raise InputError(f"{name}{infinite[0].tolist()} is infinite. Correct it, or make X NaN there to leave it out.")
    return array


def _checked_weights(given: Any, array: Array) -> Array:
    if (weights := _as_array(given, "weights", "fiub")).shape != array.shape:
        raise InputError(f"weights must have the shape of X, {array.shape}; got {weights.shape}.")
    if len(bad := np.argwhere(~(weights >= 0) & ~np.isnan(array))):
        raise InputError(
            f"weights{bad[0].tolist()} is {weights[tuple(bad[0])]:g}, and X has an entry there. "
            "Give it a finite weight of 0 or more; 0 leaves the entry out."
        )
    return weights
