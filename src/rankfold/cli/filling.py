"""The work of `rankfold fill`, apart from its flags so that `--help` need not import it."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted, listed
from rankfold.cli.console import PAGE, check_outputs, progress, say, wrote
from rankfold.core.holdout import HELPS
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.io.frames import dump_frame
from rankfold.io.streams import holds_only_numbers, is_standard, suffixes, writing
from rankfold.io.tables import Table
from rankfold.schema.kinds import Kind
from rankfold.schema.timeline import Timeline

if TYPE_CHECKING:
    from rankfold.tables.model import TableModel
    from rankfold.tables.validation import Validation


class FillOutputs(NamedTuple):
    table: Path
    intervals: Path | None
    mask: Path | None
    report: Path | None


def plan_outputs(source: Path, output: Path | None, in_place: bool, **others: Path | None) -> FillOutputs:
    """Before any work: where everything goes, with nothing written over the input or over another output."""
    if in_place and (output or not source.is_file()):
        raise InputError("--in-place replaces a file, and takes no -o. Give one or the other.")
    outputs = FillOutputs(source if in_place else output or _beside(source), **others)
    check_outputs([outputs.table, outputs.intervals, outputs.mask, (outputs.report, PAGE)][in_place:], source)
    return outputs


def _beside(source: Path) -> Path:
    if source.is_dir():
        return source.resolve().with_name(f"{source.resolve().stem}.filled.parquet")
    if is_standard(source) or not source.is_file():
        return Path("-")
    ending = suffixes(source)
    return source.with_name(f"{source.name.removesuffix(ending)}.filled{ending}")


def fill(
    table: Table,
    timeline: Timeline,
    outputs: FillOutputs,
    *,
    time_series: bool | None,
    level: float,
    max_iter: int | None,
    seed: int,
) -> None:
    order: dict[str, Any] = {"times": timeline.times, "groups": timeline.groups}
    settings = order | {"bounds": table.schema.bounds, "max_iter": max_iter, "random_state": seed}
    # A row of bare separators is a missed reading in a series of nothing but numbers, and otherwise just spacing.
    spaced = table.with_spacers() if set(table.left.values()) <= {Kind.EMPTY} and time_series is not False else table
    model = None
    if len(spaced.rows) > len(table.rows) or np.isnan(table.values).any() or outputs.report:
        model = _fit(table.values, "auto" if time_series is None else time_series, settings)
        if len(spaced.rows) > len(table.rows) and model.validation.uses_row_order:
            table, model = spaced, _fit(spaced.values, True, settings)
    filled = _finished(table, model.fill(table.values, **order)) if model else table.values
    if not np.isfinite(filled).all():
        raise InputError(f"The fit of {table.grid.name} broke down, and nothing was written. Check its largest values.")

    with ExitStack() as files:  # every file is written out before the first takes its place

        def save(path: Path, dump: Callable[[BinaryIO], object]) -> None:
            with writing(path, files) as file:
                dump(file)

        if outputs.mask:
            save(outputs.mask, _beside_labels(table, outputs.mask, np.isnan(table.values).astype(np.int8), table.names))
        if outputs.intervals:
            ends = model.interval(table.values, level=level, **order) if model else (filled, filled)
            pairs = np.stack([_finished(table, end) for end in ends], axis=2)
            names = [f"{name}_{end}" for name in table.names for end in ("low", "high")]
            save(outputs.intervals, _beside_labels(table, outputs.intervals, pairs, names))
        if outputs.report and model:
            from rankfold.report.table import table_page

            page = table_page(model, table.values, title=Path(table.grid.name).name, names=table.names, **order)
            save(outputs.report, lambda file: file.write(page.encode(errors="replace")))
        save(outputs.table, partial(table.dump, outputs.table, values=filled))

    say(*table.describe(), *_summary(table, model, timeline), wrote(*outputs))
    if model and not model.validation.stop_reason.converged:
        advice = model.validation.stop_reason.advice.replace("max_iter", "--max-iter")
        warnings.warn(advice, ConvergenceWarning, stacklevel=1)


def _fit(values: Array, time_series: bool | Literal["auto"], settings: dict[str, Any]) -> "TableModel":
    from rankfold.tables.model import fit_table

    with progress("Fitting") as advance:
        return fit_table(values, time_series=time_series, callback=advance, **settings)


def _finished(table: Table, estimate: Array) -> Array:
    """The table with the estimate in its gaps: rounded, but never past a bound."""
    rounded, (low, high) = table.rounded(estimate), table.schema.bounds
    if not np.isnan([low, high]).all():
        rounded = np.fmin(np.fmax(rounded, low), high)
    np.copyto(rounded, table.values, where=~np.isnan(table.values))
    return rounded


def _beside_labels(table: Table, path: Path, values: Array, names: list[str]) -> Callable[[BinaryIO], None]:
    frame = table.result(values, names)
    return partial(
        dump_frame, frame[:, -len(names) :] if holds_only_numbers(path) else frame, path, dialect=table.dialect
    )


def _summary(table: Table, model: "TableModel | None", timeline: Timeline) -> list[str]:
    gaps = np.isnan(table.values)
    if model is None or not gaps.any():
        return ["There is no gap to fill. If a code marks them, name it with --missing."]
    found, count = model.validation, int(gaps.sum())
    sources = "the other columns" + f" and the neighbouring rows, in {timeline}" * found.uses_row_order
    lines = [
        f"Filled {counted(count, 'gap')} ({gaps.mean():.1%} of the cells) from {sources}.",
        f"Rank {found.rank}; stopped after {len(found.history)} sweeps: {found.stop_reason.replace('_', ' ')}.",
        *_accuracy(found),
    ]
    if constant := [table.names[at] for at in found.constant_columns if gaps[:, at].any()]:
        lines.append(f"Filled with their only value: {listed(constant)}.")
    if wild := [f"{table.values[row, at]:g} ({table.place(row, at)})" for row, at in found.wild_cells[:5]]:
        lines.append(f"Kept, but too far out to learn from: {listed(wild, 4)}; {len(found.wild_cells):,} in all.")
    if count := len(found.empty_rows):
        fallback = "the rows around" if found.uses_row_order else "column means"
        lines.append(f"Rows with no value to go by, filled from {fallback}: {count:,}.")
    return lines


def _accuracy(found: "Validation") -> list[str]:
    ours, mean, line = (errors.overall for errors in (found.model, found.column_mean, found.interpolation))
    if not np.isfinite(ours):
        return ["The table is too small to hold cells out, so the fills are unchecked."]
    lines = [
        f"Error on {int(found.held_out.sum()):,} held-out cells, in column standard deviations: {ours:.3g} "
        f"(column means {mean:.3g}, interpolation {line:.3g})."
    ]
    if ours >= HELPS * min(mean, line):
        lines.append(
            f"Low rank does not help here: {'column means do' if mean < line else 'interpolation does'} as well."
        )
    return lines
