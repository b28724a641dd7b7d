"""`fit_table`, and the model that it returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.core.loop import Callback, Limits, StopReason, iterate
from rankfold.errors import InputError, check_count, check_level
from rankfold.kernels.threads import slices, using_threads
from rankfold.schema.limits import Fences
from rankfold.tables.calibration import Calibration
from rankfold.tables.columns import Bounds, ColumnStatistics, Scale, as_table
from rankfold.tables.holdout import sample_columns, sample_rows
from rankfold.tables.order import RowOrder, row_order
from rankfold.tables.predictor import Predictor
from rankfold.tables.search import Search
from rankfold.tables.validation import Validation, checked, described, unchecked

MAX_ITER = 1000
_CHUNK_CELLS = 2**20

Seed = int | np.random.Generator | None


class Learned(NamedTuple):
    """About the columns that vary."""

    scale: Scale
    predictor: Predictor
    calibration: Calibration


class _Gaps(NamedTuple):
    """Some rows in standard scores, and for each of their gaps: its column, mean and calibrated deviation."""

    scores: Array
    order: RowOrder | None
    cols: Array
    mean: Array
    deviation: Array


@dataclass(frozen=True, kw_only=True)
class TableModel:
    """Fills any table with the columns that it was fitted on. Observed cells always come back as they were."""

    validation: Validation
    columns: ColumnStatistics
    fences: Fences
    limits: tuple[Array, Array]
    learned: Learned | None
    step: float | None
    n_threads: int | None

    def fill(self, values: ArrayLike, *, times: ArrayLike | None = None, groups: ArrayLike | None = None) -> Array:
        """A float64 copy with no NaN."""
        return self._completed(values, times, groups, [_expected], [self._fallback])[0]

    def interval(
        self, values: ArrayLike, *, level: float = 0.9, times: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """(low, high), each shaped like the table. At an observed cell both are its value.

        In a column that had fewer than two values they are its bounds, which may be infinite.
        """
        check_level(level)

        def end(sign: int) -> _Rule:
            def rule(learned: Learned, gaps: _Gaps) -> Array:
                half_width = sign * learned.calibration.half_width(level) * gaps.deviation
                ends = learned.scale.values(gaps.mean + half_width, gaps.cols)
                # On a log scale the mean may lie outside an interval around the median.
                return sign * np.maximum(sign * ends, sign * _expected(learned, gaps))

            return rule

        fallbacks = [np.where(self.columns.counts < 2, limit, self._fallback) for limit in self.limits]
        low, high = self._completed(values, times, groups, [end(-1), end(1)], fallbacks)
        return low, high

    def sample(
        self,
        values: ArrayLike,
        n_imputations: int = 5,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        random_state: Seed = 0,
    ) -> list[Array]:
        """Copies with the gaps drawn jointly at random, uncertainty about the model included."""
        check_count("n_imputations", n_imputations)
        seeds = np.random.default_rng(random_state).integers(2**63, size=n_imputations)

        def draw(seed: int) -> _Rule:
            def rule(learned: Learned, gaps: _Gaps) -> Array:
                errors = learned.predictor.scatter(gaps.scores, gaps.order, np.random.default_rng(seed))
                return learned.scale.values(gaps.mean + errors * gaps.deviation, gaps.cols)

            return rule

        rules = [draw(seed) for seed in seeds]  # in one piece, so that all the rows of a copy share a drawn model
        return self._completed(values, times, groups, rules, [self._fallback] * n_imputations, in_chunks=False)

    @property
    def _fallback(self) -> Array:
        return np.where(self.columns.counts > 0, self.columns.least, 0).clip(*self.limits)

    def _completed(
        self,
        values: ArrayLike,
        times: ArrayLike | None,
        groups: ArrayLike | None,
        rules: list["_Rule"],
        fallbacks: list[Array],
        in_chunks: bool = True,
    ) -> list[Array]:
        """A copy of the table for each rule, which gives the gaps of varying columns; the others get its fallback."""
        table, varying = as_table(values, len(self.columns.counts)), self.columns.varying
        copies, modelled = [table.copy() for _ in rules], np.flatnonzero(varying)
        if not varying.all():
            for copy, fallback in zip(copies, fallbacks, strict=True):
                np.copyto(copy, fallback, where=np.isnan(table) & ~varying)
        if not (learned := self.learned):
            return copies
        with using_threads(self.n_threads):
            for rows, order in self._pieces(table, times, groups, in_chunks):
                part = self.fences.tamed(table.take(rows, 0), lone=True)
                scores = learned.scale.scores(_columns(part, modelled))
                places, cols = np.divmod(np.flatnonzero(np.isnan(scores)), len(modelled))
                mean, variance = learned.predictor.predict(scores, order)
                gaps = _Gaps(scores, order, cols, mean, np.sqrt(variance) * learned.calibration.widths[cols])
                cols = modelled[cols]
                cells, limits = rows[places] * table.shape[1] + cols, [limit[cols] for limit in self.limits]
                empty = np.isnan(copies[0].take(cells))  # a wild value is predicted with the gaps, but stays
                for copy, rule in zip(copies, rules, strict=True):
                    copy.reshape(-1)[cells[empty]] = rule(learned, gaps).clip(*limits)[empty]
        return copies

    def _pieces(
        self, table: Array, times: ArrayLike | None, groups: ArrayLike | None, in_chunks: bool
    ) -> Iterator[tuple[Array, RowOrder | None]]:
        if self.validation.uses_row_order:
            order = row_order(len(table), times, groups, self.step)
            yield order.rows, order
        elif len(rows := np.flatnonzero(np.isnan(table).any(1))):
            for chunk in slices(len(rows), 1 + _CHUNK_CELLS // table.shape[1] if in_chunks else len(rows)):
                yield rows[chunk], None


_Rule = Callable[[Learned, _Gaps], Array]


def _expected(learned: Learned, gaps: _Gaps) -> Array:
    return learned.scale.values(gaps.mean, gaps.cols, gaps.deviation**2)


def _columns(table: Array, cols: Array) -> Array:
    return table if len(cols) == table.shape[1] else table.take(cols, 1)


def fit_table(
    values: ArrayLike,
    *,
    time_series: bool | Literal["auto"] = False,
    times: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    bounds: Bounds | None = None,
    log_scale: bool = True,
    max_iter: int | None = None,
    callback: Callback | None = None,
    random_state: Seed = 0,
    n_threads: int | None = None,
) -> TableModel:
    """Learn how the columns of `values`, a 2-D array of measurements with NaN for its gaps, predict one another.

    `time_series=True` also uses the rows before and after, and "auto" does so if that validates better. `times`
    (numbers or datetime64, none missing) gives the rows' order and spacing, and `groups` (any labels) keeps series
    apart; pass the same to the model's methods. `bounds` is (low, high), each None, a number or one per column, with
    NaN for "as the data show". `callback` is called after every sweep; their number is not known in advance.
    """
    if time_series not in (True, False, "auto"):
        raise InputError(f"time_series must be True, False or 'auto'; got {time_series!r}.")
    budget = Limits(max_iter=MAX_ITER if max_iter is None else max_iter, callback=callback)
    given = as_table(values)
    fences = Fences.of(given)
    table = fences.tamed(given)
    columns = ColumnStatistics.of(table)
    if not columns.counts.any():
        raise InputError("The table has no observed value, so there is nothing to fill it from.")
    limits, order = columns.limits(table, bounds), row_order(len(table), times, groups)
    modelled = np.flatnonzero(columns.varying)
    missing = np.isnan(table).take(modelled, 1)
    wild = np.empty((0, 2), int) if table is given else np.argwhere(np.isnan(table) != np.isnan(given))
    validation, learned = unchecked(columns, np.flatnonzero(missing.all(1)), wild), None
    with using_threads(n_threads):
        if len(modelled):
            order = order.subset(sample_rows(missing.take(order.rows, 0)))
            sample, rng = _columns(table.take(order.rows, 0), modelled), np.random.default_rng(random_state)
            scale = Scale.of(sample, columns.least[modelled], columns.most[modelled])

            def searched(part: Array, scale: Scale, cols: Array) -> tuple[Search, Learned, Validation]:
                search = Search(part, scale, order, time_series=time_series, log_scale=log_scale, rng=rng)
                reason, history = iterate(search, budget)
                if reason is StopReason.INTERRUPTED:
                    raise KeyboardInterrupt
                outcome = search.outcome(to_widen=part is not sample)
                known = replace(validation, stop_reason=reason, history=history)
                found = checked(known, outcome, order, cols, limits, len(table))
                return search, Learned(outcome.scale, outcome.predictor, outcome.calibration), found

            if time_series in (False, "auto") and (some := sample_columns(missing, rng)) is not None:
                search, tried, found = searched(sample.take(some, 1), scale.of_columns(some), modelled[some])
                if not found.uses_row_order:  # else each column needs weights of its own
                    chosen, rows = search.widened(sample, scale)
                    learned = Learned(chosen, rows, tried.calibration.widened(len(modelled)))
                    validation = described(found, scale, chosen, rows, modelled, len(table))
            if not learned:
                _, learned, validation = searched(sample, scale, modelled)
    return TableModel(
        validation=validation,
        columns=columns,
        fences=fences,
        limits=limits,
        learned=learned,
        step=order.step,
        n_threads=n_threads,
    )
