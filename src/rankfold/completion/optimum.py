"""`method="varpro"`: variable projection, from where the default solver gets to."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankfold.completion import identifiability
from rankfold.completion.default import DefaultMethod
from rankfold.completion.incremental_start import incremental_start
from rankfold.core.fit import Fit, Interrupted, solve
from rankfold.core.loop import Limits, StopReason
from rankfold.core.starts import given_start
from rankfold.data.entries.observed import as_entries
from rankfold.data.entries.protocol import ResidentEntries
from rankfold.data.entries.triplets import Triplets
from rankfold.methods.named import NAMED_MAX_ITER
from rankfold.methods.varpro import VariableProjection, check_rank

_START_SWEEPS, _PATCH_SWEEPS, _REFIT_SWEEPS = 30, 10, 3  # enough to find the basin


def least_squares_optimum(default: DefaultMethod, entries: ResidentEntries, limits: Limits, init: Any) -> Fit:
    """Without a rank, that of `init` or of the default's answer. `limits` and the history are of its own steps."""

    def finished(fit: Fit) -> Fit:
        if fit.stop_reason is StopReason.INTERRUPTED:
            raise Interrupted(fit)
        return fit

    def run(start: Fit | None, part: Triplets | None = None, _: int = 0) -> Fit:
        sweeps = _START_SWEEPS if part is None else _REFIT_SWEEPS if start else _PATCH_SWEEPS
        observed = entries if part is None else as_entries(part)
        return finished(default.first_look(observed, Limits(max_iter=sweeps), start))

    check_rank(default.rank or 1, entries.shape)
    triplets, clustered = entries.triplets(), identifiability.is_clustered(entries)
    if init is None and default.rank is None:
        init = finished(default.fit(entries, Limits(max_iter=NAMED_MAX_ITER, tol=limits.tol)))
    elif init is None:
        init = (incremental_start(triplets, run, default.rng) if clustered else None) or run(None)
    start = given_start(entries.shape, np.dtype(float), init)
    check_rank(rank := default.rank or max(start[0].shape[1], 1), entries.shape)
    solver = VariableProjection(triplets, start, rank, default.rng)
    fit = solve(solver, limits, "varpro", solver.counts)
    # With no prior, nothing holds a line or a part that the entries leave free.
    if fit.converged and (
        identifiability.has_too_few_entries(fit) or (clustered and identifiability.is_loosely_linked(fit, triplets))
    ):
        return replace(fit, stop_reason=StopReason.UNDERDETERMINED)
    return fit
