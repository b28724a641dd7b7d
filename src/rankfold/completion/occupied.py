"""Leaving empty rows and columns out of a solve, in which each would cost as much as dozens of entries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.core.loop import Estimate, Limits, Progress
from rankfold.core.starts import given_start
from rankfold.data.entries.backend import ROW_COST
from rankfold.data.entries.grouped import line_counts
from rankfold.data.entries.observed import HostEntries
from rankfold.data.entries.protocol import ObservedEntries
from rankfold.data.entries.triplets import Triplets

Solve = Callable[[ObservedEntries, Limits, Any], Fit]


def solve_occupied(solve: Solve, entries: ObservedEntries, limits: Limits, init: Any) -> Fit:
    """`solve(entries, limits, init)`, on the lines with entries alone if the others would take most of the time."""
    if not isinstance(entries, HostEntries) or entries.n_entries > ROW_COST * sum(entries.shape):
        return solve(entries, limits, init)
    rows, cols, values, shape = entries.triplets()
    seen = line_counts(rows, shape[0]) > 0, line_counts(cols, shape[1]) > 0
    occupied = int(seen[0].sum()), int(seen[1].sum())
    if ROW_COST * (sum(shape) - 2 * sum(occupied)) < len(values):
        return solve(entries, limits, init)
    rows, cols = (np.cumsum(mask, dtype=np.int32)[lines] - 1 for mask, lines in zip(seen, (rows, cols), strict=True))

    def spread(pair: Any, fills: Any) -> Any:
        return pair and tuple(map(_spread, pair, seen, fills))

    def whole(part: Fit | Estimate) -> dict[str, Any]:
        factors = part.left, part.right
        typical = [prior.mean for prior in part.priors] if part.priors else [factor.mean(0) for factor in factors]
        left, right = spread(factors, typical)
        return {"left": left, "right": right, "totals": spread(part.totals, (0, 0))}

    def watch(progress: Progress) -> bool | None:
        assert limits.callback
        return limits.callback(
            replace(progress, estimate=lambda: (part := progress.estimate())._replace(**whole(part)))
        )

    if init is not None:
        left, right = given_start(shape, np.dtype(float), init, copy=False)
        init = Estimate(left[seen[0]], right[seen[1]], getattr(init, "noise", np.inf))
    part = HostEntries(Triplets(rows, cols, values, occupied), entries.weights)
    fit = solve(part, replace(limits, callback=limits.callback and watch), init)
    return replace(fit, **whole(fit), counts=spread(fit.counts, (0, 0)), scales=spread(fit.scales, (1, 1)))


def _spread(part: Array, seen: Array, fill: Array | float) -> Array:
    whole = np.full((len(seen), *part.shape[1:]), fill, part.dtype)
    whole[seen] = part
    return whole
