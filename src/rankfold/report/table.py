"""The page for a filled table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted, listed
from rankfold.core.holdout import HELPS
from rankfold.report.charts import Chart, Curve, Heatmap, bin_edges, chart, grid
from rankfold.report.page import Shortfall, Verdict, block_shortfall, cautions, render, shortfall, stray_blocks
from rankfold.schema.kinds import Censored, Column
from rankfold.tables.model import TableModel
from rankfold.tables.validation import Validation

_MOST_COLUMNS = 200
_SAMPLES, _WINDOW = 4, 120
_FEW_VALUES = 10
_JUDGED = 10  # hidden cells, below which a column's own errors decide nothing


class ColumnErrors(NamedTuple):
    name: str
    missing: float
    held_out: int
    errors: tuple[float, ...]
    """Of the model, the mean and interpolation, in the column's units."""
    remark: str


def table_page(
    model: TableModel,
    values: ArrayLike,
    *,
    title: str,
    names: Sequence[str],
    row_names: Sequence[Any] | Array | None = None,
    times: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    censored: Censored | None = None,
    columns: Sequence[Column] = (),
    remarks: Sequence[str] = (),
) -> str:
    """The HTML for `model`, given the `values` (NaN in the gaps), and whatever else it was fitted on.

    `title` is the file's name and `names` has one per column. Rows are counted from 1 unless `row_names` names them.
    `remarks` are shown among the cautions.
    """
    table, checked = np.asarray(values, float), model.validation
    missing, n_held_out = np.isnan(table), int(checked.held_out.sum())
    is_class = np.isfinite(checked.wrong.by_column)
    is_class[[at for at, column in enumerate(columns) if column.is_class]] = True
    numbers = [errors for at, errors in enumerate(_columns(checked, missing.mean(0), names)) if not is_class[at]]
    warnings = [*cautions(checked.stop_reason, checked.coverage, n_held_out), *remarks]
    if unhelped := sum(bool(column.remark) and column.missing > 0 for column in numbers):
        warnings.append(f"In {counted(unhelped, 'column')} with gaps a simple rule did as well; the table marks them.")
    n_numbers = len(numbers)
    if n_numbers > _MOST_COLUMNS:
        numbers = sorted(numbers, key=lambda column: -column.missing)[:_MOST_COLUMNS]
    return render(
        "table.html",
        title=title,
        verdict=_verdict(checked),
        cautions=warnings,
        checked=checked,
        shape=table.shape,
        n_missing=int(missing.sum()),
        n_held_out=n_held_out,
        names=names,
        gaps=_gaps(missing),
        columns=numbers,
        n_numbers=n_numbers,
        categories=[
            _category(checked, columns[at], at, missing) for at in np.flatnonzero(is_class)[:_MOST_COLUMNS] if columns
        ],
        limits=_limits(model, table, names, times, groups, censored) if censored else [],
        coverage=checked.coverage,
        samples=_samples(model, table, names, times, groups, censored, is_class),
        shortfalls=_shortfalls(checked, missing, names, range(1, len(table) + 1) if row_names is None else row_names),
        stop_reason=checked.stop_reason,
        spectrum=checked.spectrum,
        rank=checked.rank,
        history=checked.history,
    )


def _category(checked: Validation, column: Column, at: int, missing: Array) -> ColumnErrors:
    wrong = checked.wrong.by_column[at], checked.wrong_mode.by_column[at]
    levels = listed(list(map(column.spelled, column.levels[:7])), 6)
    return ColumnErrors(column.name, missing[:, at].mean(), checked.held_out[at], wrong, levels)


def _limits(
    model: TableModel,
    table: Array,
    names: Sequence[str],
    times: ArrayLike | None,
    groups: ArrayLike | None,
    censored: Censored,
) -> list[tuple[str, int, str, float]]:
    """For each column with censored cells: its name, their number, their limits, and their median fill."""
    fills = model.fill(table, times=times, groups=groups, censored=censored)[censored.rows, censored.cols]
    found = []
    for at in np.unique(censored.cols)[:_MOST_COLUMNS]:
        own = censored.cols == at
        limits = np.unique(np.c_[censored.above, censored.limits][own], axis=0)[:5]
        spelled = [f"{'above' if above else 'below'} {limit:g}" for above, limit in limits]
        found.append((names[at], int(own.sum()), listed(spelled, 4), float(np.median(fills[own]))))
    return found


def _verdict(checked: Validation) -> Verdict:
    error, mean, lines = checked.model.overall, checked.column_mean.overall, checked.interpolation.overall
    wrong, commonest = checked.wrong.overall, checked.wrong_mode.overall
    if not np.isfinite(error) and np.isfinite(wrong):
        reason = (
            f"Of the levels hidden from the fit, {wrong:.0%} were wrong, against {commonest:.0%} for the commonest."
        )
        if wrong < HELPS * commonest:
            return Verdict("good", "The fills beat the simple rules.", reason)
        return Verdict("poor", "Low rank does not help this table.", reason)
    if not np.isfinite(error):
        cause = (
            "has no known cell like its gaps"
            if len(checked.unchecked_columns)
            else "has too few values to hold any out"
        )
        return Verdict("poor", "The fills could not be checked.", f"The table {cause}.")
    if error >= HELPS * mean:
        reason = "Its columns do not predict one another: the fills are no better than each column's mean."
        return Verdict("poor", "Low rank does not help this table.", reason)
    if error >= HELPS * lines:
        reason = "The fills beat each column's mean, but a straight line between neighbouring rows does as well."
        return Verdict("mixed", "Low rank adds nothing to interpolation here.", reason)
    reason = f"On values hidden from the fit, the error is {1 - error / mean:.0%} below that of each column's mean"
    reason += f", and {1 - error / lines:.0%} below that of interpolation." if lines < mean else "."
    if count := len(checked.unchecked_columns):
        reason += f" That leaves out {counted(count, 'column')} whose gaps are unlike any known cell."
        return Verdict("mixed", "Some fills could not be checked.", reason)
    if error > 0.9 * mean:
        return Verdict("mixed", "Low rank helps this table only a little.", reason)
    return Verdict("good", "The fills beat the simple rules.", reason)


def _columns(checked: Validation, missing: Array, names: Sequence[str]) -> list[ColumnErrors]:
    errors = [
        rule.by_column * checked.deviations for rule in (checked.model, checked.column_mean, checked.interpolation)
    ]
    columns = []
    for name, share, held_out, ours, mean, lines in zip(names, missing, checked.held_out, *errors, strict=True):
        rival = "the mean" if ours >= HELPS * mean else "interpolation" if ours >= lines else ""
        remark = f"{rival} does as well" if rival and held_out >= _JUDGED else ""
        columns.append(ColumnErrors(name, share, held_out, (ours, mean, lines), remark))
    return columns


def _gaps(missing: Array) -> Heatmap:
    """Drawn on its side, so that a long table reads like a timeline."""
    rows, cols = bin_edges(len(missing), 300), bin_edges(missing.shape[1], 80)
    per_row_bin = np.array([part.sum(0) for part in np.split(missing, rows[1:-1])])
    return grid((np.add.reduceat(per_row_bin, cols[:-1], 1) / np.outer(np.diff(rows), np.diff(cols))).T)


def _samples(
    model: TableModel,
    table: Array,
    names: Sequence[str],
    times: ArrayLike | None,
    groups: ArrayLike | None,
    censored: Censored | None,
    is_class: Array,
) -> list[tuple[str, Chart]]:
    """Columns with gaps, from the best filled to the worst, each over a stretch that has both gaps and values."""
    missing = np.isnan(table)
    gappy = np.flatnonzero(missing.any(0) & ~missing.all(0) & ~is_class)
    if not gappy.size:
        return []
    gappy = gappy[np.argsort(model.validation.model.by_column[gappy], kind="stable")]
    filled, (low, high) = (
        model.fill(table, times=times, groups=groups, censored=censored),
        model.interval(table, times=times, groups=groups, censored=censored),
    )
    order = np.arange(len(table)) if times is None else np.argsort(np.asarray(times), kind="stable")
    labels, samples = None if groups is None else np.asarray(groups), []
    for col in gappy[np.linspace(0, len(gappy) - 1, min(_SAMPLES, len(gappy))).round().astype(int)]:
        series, caption = order, names[col]
        if labels is not None:
            label = min(labels[missing[:, col]])
            series, caption = order[labels[order] == label], f"{caption}, {label}"
        size = min(_WINDOW, len(series))
        passed = np.r_[0, missing[series, col].cumsum()]
        distance = np.abs(passed[size:] - passed[:-size] - size / 4) + size * (passed[size:] == passed[:-size])
        ends = missing[series, col]
        distance += size / 4 * (ends[: len(distance)] | ends[size - 1 :])  # a gap reads best between values
        best = np.flatnonzero(distance == distance.min())
        places = best[len(best) // 2] + np.arange(size)
        rows, x = series[places], places + 1
        gap = missing[rows, col]
        traces = [
            Curve("band", x[gap], np.array([low[rows[gap], col], high[rows[gap], col]])),
            Curve("line observed" if model.validation.uses_row_order else "dots observed", x, table[rows, col]),
            Curve("dots model", x[gap], filled[rows[gap], col]),
        ]
        samples.append((caption, chart("row" if times is None and groups is None else "place in the series", traces)))
    return samples


def _shortfalls(
    checked: Validation, missing: Array, names: Sequence[str], row_names: Sequence[Any] | Array
) -> list[Shortfall]:
    in_row, in_column = (missing.shape[axis] - missing.sum(axis) for axis in (1, 0))
    thin_rows = (in_row < min(checked.rank, missing.shape[1] / 2)) & missing.any(1)
    thin_rows[checked.empty_rows] = False
    thin_columns = (in_column > 0) & (in_column < max(checked.rank, _FEW_VALUES)) & missing.any(0)
    fallback = "the rows around them" if checked.uses_row_order else "column means"
    row, column = row_names.__getitem__, names.__getitem__
    return [
        shortfall(checked.empty_columns, "Columns with no value. Their fills are placeholders, not estimates.", column),
        shortfall(
            checked.unchecked_columns, "Columns whose gaps are unlike any known cell. They have no error.", column
        ),
        shortfall(checked.constant_columns, "Columns with one distinct value, which also fills their gaps.", column),
        shortfall(np.flatnonzero(thin_columns), "Columns with too few values to learn from.", column),
        shortfall(np.unique(checked.wild_cells[:, 0]), "Rows with a value too far out to learn from. It is kept.", row),
        shortfall(checked.empty_rows, f"Rows with no value to go by, filled from {fallback}.", row),
        shortfall(np.flatnonzero(thin_rows), f"Rows with fewer values than the rank. They lean on {fallback}.", row),
        block_shortfall(*_blocks(~missing), ("row", "column"), column),
    ]


def _blocks(observed: Array) -> tuple[Array, Array]:
    """Rows that start in the same column are linked, so they are merged first: the graph stays small at any length."""
    starts = np.where(observed.any(1), observed.argmax(1), -1)
    _, kinds, sizes = np.unique(starts, return_inverse=True, return_counts=True)
    merged = np.logical_or.reduceat(observed[np.argsort(kinds, kind="stable")], np.cumsum(sizes) - sizes)
    kind_blocks, col_blocks = stray_blocks(scipy.sparse.csr_array(merged))
    return kind_blocks[kinds], col_blocks
