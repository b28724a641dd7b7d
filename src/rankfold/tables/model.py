"""`fit_table`, and the model that it returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.core.loop import Callback, Limits, StopReason, iterate
from rankfold.data.entries.triplets import as_dense
from rankfold.errors import InputError, check_count, check_level
from rankfold.kernels.threads import slices, using_threads
from rankfold.schema.kinds import Censored, Column, Kind
from rankfold.schema.limits import Fences
from rankfold.tables.blocks import ordered_chunks
from rankfold.tables.censoring import censored_within
from rankfold.tables.columns import Bounds, ColumnStatistics, TableScan, refuse_infinity
from rankfold.tables.holdout import sample_columns
from rankfold.tables.learned import EncodedRows, Learned
from rankfold.tables.order import RowOrder, row_order
from rankfold.tables.predictor import Forecast
from rankfold.tables.sampling import sample_rows
from rankfold.tables.search import Sample, SearchResult, TableSearch
from rankfold.tables.valid import ValidValues, nearest_level
from rankfold.tables.validation import Validation, checked, described, unchecked

MAX_ITER = 1000
_CHUNK_CELLS = 2**20

Seed = int | np.random.Generator | None


class _Filling(NamedTuple):
    """A table to fill. Subjects have been given their own values already."""

    table: Array
    order: RowOrder | None
    by_subject: bool
    censored: Censored | None


@dataclass(frozen=True, kw_only=True)
class TableModel:
    """Fills any table with the columns that it was fitted on. Observed cells always come back as they were.

    Its methods take `times`, `groups` and `censored` as `fit_table` does, and ignore those that they do not need.
    """

    validation: Validation
    columns: ColumnStatistics
    fences: Fences
    valid: ValidValues
    learned: Learned | None
    step: float | None
    n_threads: int | None

    def fill(
        self,
        values: ArrayLike,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        censored: Censored | None = None,
    ) -> Array:
        """A copy with no NaN: float32 if `values` are, and otherwise float64."""
        request = self._request(values, times, groups, censored)
        return self._completed(
            request, lambda learned, rows: [learned.fills(learned.calibrated(learned.forecast(rows)))], [self._fallback]
        )[0]

    def interval(
        self,
        values: ArrayLike,
        *,
        level: float = 0.9,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        censored: Censored | None = None,
    ) -> tuple[Array, Array]:
        """(low, high), each shaped like the table. At an observed cell both are its value.

        In a column that had fewer than two values they are its bounds, which may be infinite.
        """
        check_level(level)
        fallbacks = [
            np.where(self.columns.counts < 2, end, self._fallback) for end in (self.valid.low, self.valid.high)
        ]
        request = self._request(values, times, groups, censored)
        low, high = self._completed(
            request, lambda learned, rows: learned.interval(_forecast(learned, rows), level), fallbacks
        )
        return low, high

    def sample(
        self,
        values: ArrayLike,
        n_imputations: int = 5,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        censored: Censored | None = None,
        random_state: Seed = 0,
    ) -> list[Array]:
        """Copies with the gaps drawn jointly at random, uncertainty about the model included."""
        from rankfold.tables.draws import imputations  # it loads more of SciPy

        check_count("n_imputations", n_imputations)
        rng, request = np.random.default_rng(random_state), self._request(values, times, groups, censored)

        def draws(learned: Learned, rows: EncodedRows) -> Iterator[Array]:
            return islice(imputations(learned, rows, rng), n_imputations)

        return self._completed(request, draws, [self._fallback] * n_imputations, drawn=True)

    def probabilities(
        self,
        values: ArrayLike,
        *,
        times: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        censored: Censored | None = None,
    ) -> dict[int, Array]:
        """For each column with levels, rows × levels. A cell that holds a level has it for certain."""
        request, modelled = self._request(values, times, groups, censored), np.flatnonzero(self.columns.varying)
        known = np.where(np.isnan(request.table) & ~self.columns.varying, self._fallback, request.table)
        found = {
            int(col): 1.0 * (nearest_level(levels, known[:, col, None]) == levels)
            for col, levels in zip(self.valid.levelled, self.valid.levels, strict=True)
        }
        if learned := self.learned:
            with using_threads(self.n_threads):
                for places, is_own, rows in self._pieces(learned, request, False):
                    parts = learned.probabilities(_forecast(learned, rows), learned.levels)
                    for levels, part in zip(learned.levels, parts, strict=True):
                        gaps, col = np.isnan(rows.scores[:, levels.start]), int(modelled[levels.col])
                        empty = np.isnan(known[places[gaps], col]) & is_own[gaps]
                        found[col][places[gaps][empty]] = part[empty]
        return found

    @property
    def _fallback(self) -> Array:
        return np.where(self.columns.counts > 0, self.columns.least, 0).clip(self.valid.low, self.valid.high)

    def _request(
        self, values: ArrayLike, times: ArrayLike | None, groups: ArrayLike | None, censored: Censored | None
    ) -> _Filling:
        table, by_subject = as_dense(values, "values"), groups is not None and self.valid.per_subject.any()
        if table.shape[1] != (n_cols := len(self.columns.counts)):
            raise InputError(f"The table has {table.shape[1]} columns, and the model was fitted on {n_cols}.")
        refuse_infinity(table, int)
        if not (self.validation.uses_row_order or by_subject or self.valid.totals.any()):
            return _Filling(table, None, False, censored)
        order = row_order(len(table), times, groups, self.step)
        return _Filling(self.valid.carried(table, order) if by_subject else table, order, bool(by_subject), censored)

    def _completed(
        self,
        request: _Filling,
        rule: Callable[[Learned, EncodedRows], Iterable[Array]],
        fallbacks: list[Array],
        drawn: bool = False,
    ) -> list[Array]:
        """A copy of the table for each fallback. `rule` gives as many values for each gap of the columns that vary."""
        (table, order, by_subject, censored), varying = request, self.columns.varying
        copies, modelled = [table.copy() for _ in fallbacks], np.flatnonzero(varying)
        if not varying.all():
            for copy, fallback in zip(copies, fallbacks, strict=True):
                np.copyto(copy, fallback, where=np.isnan(table) & ~varying)
        if learned := self.learned:
            with using_threads(self.n_threads):
                for places, is_own, rows in self._pieces(learned, request, drawn):
                    gaps = np.isnan(_columns(rows.scores, learned.encoding.starts))
                    at, cols = np.divmod(np.flatnonzero(gaps), len(modelled))
                    cols = modelled[cols]
                    cells = places[at] * table.shape[1] + cols
                    # A wild value is predicted with the gaps, but stays.
                    empty = np.isnan(copies[0].take(cells)) & is_own[at]
                    for copy, found in zip(copies, rule(learned, rows), strict=True):
                        copy.reshape(-1)[cells[empty]] = self.valid.snapped(found, cols, drawn=drawn)[empty]
        for copy in copies:
            if censored is not None:
                self.valid.confine(copy, censored, varying, drawn)
            if order:
                self.valid.reconcile(copy, table, order, by_subject)
        return copies

    def _pieces(self, learned: Learned, request: _Filling, whole: bool) -> Iterator[tuple[Array, Array, EncodedRows]]:
        """The places of rows with gaps, which of them are more than others' neighbours, and the rows.

        Draws need them `whole`, so that all of a copy shares a drawn model.
        """
        table, modelled = request.table, np.flatnonzero(self.columns.varying)
        gappy, width = np.flatnonzero(np.isnan(table).any(1)), sum(len(levels.values) for levels in learned.classes)
        length = len(table) if whole else 1 + _CHUNK_CELLS // (table.shape[1] + width)
        chunks: Iterable[tuple[Array, Array, RowOrder | None]]
        if request.order and self.validation.uses_row_order:
            chunks = ((part.rows, is_own, part) for part, is_own in ordered_chunks(table, request.order, length))
        else:
            rows = np.arange(len(table)) if whole else gappy
            chunks = ((rows[part], rows[part] >= 0, None) for part in slices(len(rows), length))
        for places, is_own, order in chunks if len(gappy) else ():
            given = table[places].astype(float, copy=False)
            tame = self.fences.tamed(given, lone=True)
            wild = None if tame is given else _columns(~np.isnan(given), modelled)
            censored = censored_within(request.censored, places, modelled, table.shape)
            yield places, is_own, learned.read(_columns(tame, modelled), order, censored, wild)


def _forecast(learned: Learned, rows: EncodedRows) -> Forecast:
    return learned.hedged(rows, learned.forecast(rows))


def _columns(table: Array, cols: Array) -> Array:
    return table if len(cols) == table.shape[1] else table.take(cols, 1)


def fit_table(
    values: ArrayLike,
    *,
    columns: Sequence[Column] | None = None,
    censored: Censored | None = None,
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
    """Learn how the columns of `values`, a 2-D array of numbers and codes with NaN for its gaps, predict one another.

    `columns` says what each is; without it all are amounts. `censored` lists the gaps that lie beyond a known limit.
    `time_series=True` also uses the rows before and after, and "auto" does so if that validates better. `times`
    (numbers or datetime64, none missing) gives the rows' order and spacing, and `groups` (any labels) keeps series or
    subjects apart; pass the same to the model's methods. `bounds` is (low, high), each None, a number or one per
    column, with NaN for "as the data show". `callback` is called after every sweep, whose number is not known ahead.
    """
    if time_series not in (True, False, "auto"):
        raise InputError(f"time_series must be True, False or 'auto'; got {time_series!r}.")
    budget = Limits(max_iter=MAX_ITER if max_iter is None else max_iter, callback=callback)
    table = as_dense(values, "values")
    if columns is not None and len(columns) != table.shape[1]:
        raise InputError(f"columns describes {len(columns)} columns, and the table has {table.shape[1]}.")
    if columns and {(column.kind, column.per_subject) for column in columns} == {(Kind.AMOUNT, False)}:
        columns = None  # a very wide table is spared several passes over them
    fences, order = _fences(table, columns), row_order(len(table), times, groups)
    scan = TableScan.of(table, order.rows, fences)
    seen, modelled = scan.columns, np.flatnonzero(scan.columns.varying)
    if not seen.counts.any():
        raise InputError("The table has no observed value, so there is nothing to fill it from.")
    kept = sample_rows(table, order.rows, scan.stretches[:, seen.counts > 0], columns)
    subjects, order = None if groups is None else order.series[kept], order.subset(kept)
    part = fences.tamed(table[order.rows]).astype(float, copy=False)
    limited = np.empty(0, int) if censored is None else np.unique(censored.cols)
    valid = ValidValues.of(columns, *seen.limits(part, bounds, limited))
    validation, learned = unchecked(scan), None
    if subjects is not None and valid.per_subject.any():
        part = valid.carried(part, RowOrder(np.arange(len(part)), order.clock, subjects))
    with using_threads(n_threads):
        if len(modelled):
            sample = Sample(
                _columns(part, modelled),
                columns and [columns[col] for col in modelled.tolist()],
                seen.least[modelled],
                seen.most[modelled],
                order,
                subjects,
                censored_within(censored, order.rows, modelled, table.shape),
            )
            rng = np.random.default_rng(random_state)

            def searched(sample: Sample, cols: Array, to_widen: bool) -> tuple[TableSearch, SearchResult, Validation]:
                search = TableSearch(sample, time_series=time_series, log_scale=log_scale, rng=rng)
                reason, history = iterate(search, budget)
                if reason is StopReason.INTERRUPTED:
                    raise KeyboardInterrupt
                outcome = search.outcome(to_widen=to_widen)
                known = replace(validation, stop_reason=reason, history=history)
                return search, outcome, checked(known, outcome, sample, cols, valid, len(table))

            if time_series is not True and (some := _some_columns(sample, rng)) is not None:
                search, outcome, found = searched(sample.of_columns(some), modelled[some], True)
                if not (found.uses_row_order or len(found.floor_columns)):  # else each column needs its own
                    learned, plain = search.widened(outcome.learned, sample)
                    validation = described(found, plain, learned, modelled, len(table))
            if not learned:
                _, (learned, *_), validation = searched(sample, modelled, False)
    if len(validation.floor_columns):
        valid = ValidValues.of(columns, *seen.limits(part, bounds, np.union1d(limited, validation.floor_columns)))
    return TableModel(
        validation=validation,
        columns=seen,
        fences=fences,
        valid=valid,
        learned=learned,
        step=order.step,
        n_threads=n_threads,
    )


def _fences(table: Array, columns: Sequence[Column] | None) -> Fences:
    """A level is never wild, however far its code lies from the others."""
    fences, coded = Fences.of(table), [col for col, column in enumerate(columns or ()) if column.levels]
    fences.low[coded] = fences.high[coded] = np.nan
    return fences


def _some_columns(sample: Sample, rng: np.random.Generator) -> Array | None:
    """Of a very wide table of plain numbers, those to search on."""
    if (some := sample_columns(np.isnan(sample.table), rng)) is None or sample.censored:
        return None
    special = (c.kind in (Kind.CATEGORY, Kind.ANGLE) or (c.levels and not c.keeps_mean) for c in sample.columns or ())
    return None if any(special) else some
