"""`fit_table`, and the model that it returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rankfold.arrays import Array
from rankfold.errors import InputError, check_count, check_level
from rankfold.kernels.threads import using_threads
from rankfold.solvers.loop import Callback, Limits, iterate
from rankfold.tables.columns import Bounds, Columns, Scale
from rankfold.tables.gaussian import Gaussian, GaussianSolver
from rankfold.tables.holdout import hold_out
from rankfold.tables.interpolation import Neighbours
from rankfold.tables.order import row_order
from rankfold.tables.validation import Errors, Validation


@dataclass(frozen=True, kw_only=True)
class TableModel:
    """Fills any table with the columns that it was fitted on. Observed cells always come back as they were."""

    validation: Validation
    columns: Columns
    limits: tuple[Array, Array]
    scale: Scale
    predictor: Gaussian
    reach: Array

    def fill(self, values: ArrayLike, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Array:
        """A float64 copy with no NaN."""
        return self._shifted(values, times, groups, [0.0])[0]

    def interval(
        self, values: ArrayLike, *, level: float = 0.9, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """(low, high), each shaped like the table. At an observed cell both are its value."""
        check_level(level)
        reach = float(np.quantile(self.reach, level))
        low, high = self._shifted(values, times, groups, [-reach, reach])
        return low, high

    def _shifted(
        self, values: ArrayLike, times: ArrayLike | None, groups: ArrayLike | None, shifts: list[float]
    ) -> list[Array]:
        table, varying = np.asarray(values, float), self.columns.varying
        order = row_order(len(table), times, groups)
        scores = order.spread(self.scale.scores(table[:, varying]))
        missing = np.isnan(scores)
        with using_threads():
            mean, variance = self.predictor.predict(scores, order.run)
        results = []
        for shift in shifts:
            scores[missing] = self.scale.values(mean + shift * np.sqrt(variance), np.nonzero(missing)[1])
            fills = np.tile(np.nan_to_num(self.columns.least), (len(table), 1))
            fills[:, varying] = scores[order.slots]
            results.append(np.where(np.isnan(table), fills.clip(*self.limits), table))
        return results


def fit_table(
    values: ArrayLike,
    *,
    time_series: bool | Literal["auto"] = False,
    times: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
    callback: Callback | None = None,
    random_state: int | np.random.Generator | None = 0,
    n_threads: int | None = None,
) -> TableModel:
    """Learn how the columns of `values`, a 2-D array of measurements with NaN for its gaps, predict one another.

    `time_series=True` also uses the rows before and after, and "auto" does so if that validates better. `times` (numbers
    or datetime64, none missing) gives the rows' order and spacing, and `groups` (any labels) keeps series apart; pass
    the same to `fill` and `interval`. `bounds` is (low, high), each None, a number or one per column, with NaN for
    "as the data show". `callback` is called after every sweep; their number is not known in advance.
    """
    check_count("max_iter", max_iter)
    table = np.asarray(values, float)
    columns, p = Columns.of(table), table.shape[1]
    if not columns.counts.any():
        raise InputError("The table has no observed value, so there is nothing to fill it from.")
    varying = np.flatnonzero(columns.varying)
    order, scale = row_order(len(table), times, groups), Scale.of(table[:, varying])
    scores = order.spread(scale.scores(table[:, varying]))
    hidden = hold_out(np.isnan(scores), np.random.default_rng(random_state))
    given, truth, cols = np.where(hidden, np.nan, scores), scores[hidden], varying[np.nonzero(hidden)[1]]
    judged = hidden[np.isnan(given)]
    trials = []
    with using_threads(n_threads):
        for lags in (0, 2) if time_series == "auto" else (2 * bool(time_series),):
            solver = GaussianSolver(given, order.run, lags, lambda x: Errors.of(x[judged] - truth, cols, p).overall)
            trials.append((solver, *iterate(solver, Limits(max_iter=max_iter or 100, callback=callback))))
        solver, reason, history = min(trials, key=lambda trial: trial[0].error)
        mean, variance = solver.best.predict(given, order.run)
    misses = mean[judged] - truth
    reach = np.abs(misses) / np.sqrt(variance[judged])
    spectrum = np.linalg.svd(solver.estimate().left, compute_uv=False)
    deviations = np.zeros(p)
    deviations[varying] = scale.spread
    lines = Neighbours.of(np.isnan(given), order).interpolate(given)
    validation = Validation(
        model=Errors.of(misses, cols, p),
        column_mean=Errors.of(truth, cols, p),
        interpolation=Errors.of(lines[judged] - truth, cols, p),
        held_out=np.bincount(cols, minlength=p),
        deviations=deviations,
        coverage={q: float(np.mean(reach[::2] <= np.quantile(reach[1::2], q))) for q in (0.5, 0.8, 0.9, 0.95)},
        uses_row_order=solver.best.lags > 0,
        rank=int(np.sum(spectrum > solver.error * (np.sqrt(len(table)) + np.sqrt(p)))),
        spectrum=spectrum,
        stop_reason=reason,
        history=history,
        log_columns=varying[scale.logged],
        empty_columns=np.flatnonzero(columns.counts == 0),
        constant_columns=np.flatnonzero(columns.least == columns.most),
        empty_rows=np.flatnonzero(np.isnan(table[:, varying]).all(1)),
    )
    limits = columns.limits(table, bounds)
    return TableModel(
        validation=validation, columns=columns, limits=limits, scale=scale, predictor=solver.best, reach=reach
    )
