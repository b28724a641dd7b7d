"""An array with three or more axes, completed by choosing and averaging its unfoldings (docs/completion.md).

An array of low rank, in any of the usual senses, has unfoldings of low rank, but they differ several times over in how
well they predict. With some cells hidden, each is fitted briefly and weighed. The whole default method is then a trial,
for one unfolding after another while it wins. At last those that count are given the hidden cells too.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.array_fit import ArrayFit, Axes, Unfolding, real_shape, shares_of
from rankfold.core.fit import Fit
from rankfold.core.holdout import HELPS, hide_like_gaps, wins
from rankfold.core.likelihoods import LIKELIHOODS
from rankfold.core.loop import HISTORY, StopReason, continued
from rankfold.data.entries.triplets import no_entries_error
from rankfold.errors import InputError

_BRIEF_SWEEPS, _LAST_SWEEPS = 25, 40
_MOST_UNFOLDINGS = 15  # all those of five axes
_LEAST_SHARE = 0.03  # of the average, below which an unfolding is not worth its time
_LOG_WEIGHT_VARIANCE = 0.5  # a priori; among few hidden cells it keeps the average from resting on a lucky unfolding
_QUANTILES = 201


class _Blend(NamedTuple):
    weights: dict[Axes, float]
    """The unfolding with the most say is first."""
    shares: dict[Axes, float]
    misses: Array
    deviations: Array


def complete_array(
    X: Any, weights: Any, loss: str, init: Any, rng: np.random.Generator, solve: Callable[..., Fit]
) -> ArrayFit:
    """`solve(X, weights, init, sweeps)` completes a matrix: by the default method, or for at most `sweeps`."""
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
    groups = hide_like_gaps(missing, rng)
    if dtype.kind == "c":
        array = np.where(missing[..., None], np.nan, np.stack([array.real, array.imag], -1))
        groups, weights = np.stack([groups] * 2, -1), None if weights is None else np.stack([weights] * 2, -1)
    if init is not None and not (isinstance(init, ArrayFit) and real_shape(init.shape, init.dtype) == array.shape):
        raise InputError(f"For an array, init must be an ArrayFit of the same shape and type, {shape}.")
    judge, given = _Judge(array, groups), np.where(groups > 0, np.nan, array)
    runs = _Runs(weights, solve)
    starts = init.unfoldings if init else {}
    fits = {}
    for columns in _candidates(array.shape, len(shape)):
        fits[columns] = runs.fit(given, columns, starts.get(columns), _BRIEF_SWEEPS)
        if runs.stopped:
            break
    blend, thorough = judge.blend(fits), set()
    while not runs.stopped and (columns := next((key for key in blend.weights if key not in thorough), ())):
        rivals = {key: fits[key] for key in blend.weights} | {columns: runs.fit(given, columns, starts.get(columns))}
        if not judge.prefers(trial := judge.blend(rivals), blend):
            break
        fits, blend = rivals, trial
        thorough.add(columns)
    kept = {columns: fits[columns] for columns in blend.weights}
    for columns, fit in kept.items():
        if not runs.stopped:
            kept[columns] = runs.fit(array, columns, fit, None if columns in thorough else _LAST_SWEEPS)
    first = next(iter(kept.values()))
    # An exact fit's misses are rounding, and a likelihood's intervals are not those of a deviation.
    calibrated = blend.misses.size and first.stop_reason is not StopReason.CONVERGED and not first.likelihood
    ratios = np.abs(blend.misses) / blend.deviations.clip(np.finfo(float).tiny)
    return ArrayFit(
        shape=shape,
        dtype=dtype,
        unfoldings=kept,
        weights=np.array(list(blend.weights.values())),
        stop_reason=runs.stopped or _stop_reason([kept[columns] for columns in kept if columns in thorough]),
        history=runs.history,
        noise=first.noise * math.sqrt(2 if dtype.kind == "c" else 1),
        miss_quantiles=np.quantile(ratios, np.linspace(0, 1, _QUANTILES)) if calibrated else np.empty(0),
    )


class _Runs:
    """Fits to unfoldings, with their one history."""

    def __init__(self, weights: Array | None, solve: Callable[..., Fit]) -> None:
        self._weights, self._solve, self.history = weights, solve, np.empty(0, HISTORY)
        self.stopped: StopReason | None = None
        """Set once the user has asked to stop."""

    def fit(self, array: Array, columns: Axes, start: Fit | None, sweeps: int | None = None) -> Fit:
        unfolded = Unfolding(array.shape, columns).of
        fit = self._solve(unfolded(array), None if self._weights is None else unfolded(self._weights), start, sweeps)
        self.history = continued(self.history, fit.history)
        if fit.stop_reason in (StopReason.INTERRUPTED, StopReason.CALLBACK):
            self.stopped = fit.stop_reason
        return fit


class _Judge:
    """Weighs fits to unfoldings by their squared misses on the hidden cells."""

    def __init__(self, array: Array, groups: Array) -> None:
        self._shape, self._cells = array.shape, np.nonzero(groups)
        self._truth, self._groups = array[self._cells], groups[self._cells]
        self._n_gaps = len(np.unique(self._groups))

    def prefers(self, trial: _Blend, incumbent: _Blend) -> bool:
        """With nothing to judge by, the whole method is trusted over a part of it."""
        return self._n_gaps < 2 or wins(np.abs(trial.misses), HELPS * np.abs(incumbent.misses), self._groups)

    def blend(self, fits: dict[Axes, Fit]) -> _Blend:
        answers = {}
        for columns, fit in fits.items():
            at = Unfolding(self._shape, columns).cells(self._cells)
            answers[columns] = fit.predict(*at) - self._truth, fit.posterior.deviation(*at)
        if not self._truth.size:
            return _Blend({next(iter(fits)): 1.0}, {}, np.empty(0), np.empty(0))
        useful = _weighed(answers, self._n_gaps).shares
        return _weighed(
            {columns: answers[columns] for columns in useful if useful[columns] > _LEAST_SHARE}, self._n_gaps
        )


def _weighed(answers: dict[Axes, tuple[Array, Array]], n_gaps: int) -> _Blend:
    """The most probable weights, given these misses and deviations in so many independent gaps."""
    from scipy.optimize import minimize  # slow to import

    misses, deviations = np.array(list(answers.values())).swapaxes(0, 1)
    scaled, even = misses / (np.abs(misses).max() or 1), shares_of(np.ones(len(answers)), deviations)

    def objective(logs: Array) -> tuple[float, Array]:
        shares = np.exp(logs)[:, None] * even
        shares /= shares.sum(0)
        averaged = np.einsum("uc,uc->c", shares, scaled)
        squares = averaged @ averaged + np.finfo(float).tiny
        slopes = (shares * (scaled - averaged)) @ averaged / squares
        prior = logs / _LOG_WEIGHT_VARIANCE
        return float(n_gaps * math.log(squares) + logs @ prior) / 2, n_gaps * slopes + prior

    logs = minimize(objective, np.zeros(len(answers)), jac=True, bounds=[(-20, 20)] * len(answers), tol=1e-6).x
    shares, keys = shares_of(np.exp(logs), deviations), list(answers)
    order = np.argsort(-shares.mean(1))
    weights, mean_shares = ({keys[at]: float(part[at]) for at in order} for part in (np.exp(logs), shares.mean(1)))
    return _Blend(weights, mean_shares, (shares * misses).sum(0), (shares * deviations).sum(0))


def _candidates(shape: tuple[int, ...], n_axes: int) -> list[Axes]:
    """The columns of each distinct unfolding, the squarest first. An axis past `n_axes` goes with the columns."""
    axes = [axis for axis in range(n_axes) if shape[axis] > 1]
    splits = (chosen for size in range(1, len(axes)) for chosen in combinations(axes[1:], size))
    unfoldings = sorted((Unfolding(shape[:n_axes], chosen) for chosen in splits), key=lambda one: -min(one.shape))
    shorter = [one.sides[one.shape[1] <= one.shape[0]] for one in unfoldings[:_MOST_UNFOLDINGS]] or [(0,)]
    return [(*columns, *range(n_axes, len(shape))) for columns in shorter]


def _stop_reason(thorough: list[Fit]) -> StopReason:
    """One unfolding may leave open what another settles. Brief fits that a full one could not beat have settled."""
    reasons = [fit.stop_reason for fit in thorough] or [StopReason.NOISE_FLOOR]
    if StopReason.MAX_ITER in reasons:
        return StopReason.MAX_ITER
    return next((reason for reason in reasons if reason.converged), reasons[0])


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
