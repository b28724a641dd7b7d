"""`rankfold separate` on a table."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted, listed
from rankfold.cli.console import progress, say, wrote
from rankfold.cli.separation_outputs import plan_outputs
from rankfold.core.fit import Fit, delivered
from rankfold.data.cells.reading import as_cells
from rankfold.errors import InputError
from rankfold.io.frames import distinct, dump_frame
from rankfold.io.streams import holds_only_numbers, is_pipe, suffixes, writing
from rankfold.io.tables import Table
from rankfold.kernels.threads import using_threads
from rankfold.robust.call import auto_limits
from rankfold.robust.cleaning import Cleaner, Reason
from rankfold.schema.summaries import without_summaries

_MANY = 0.1  # of a column's cells


def table_outputs(source: Path, output: Path | None, outliers: Path | None) -> tuple[Path, Path | None]:
    """The cleaned table and the list. A pipe has no name to put the list under, so there it is written on request."""
    piped = is_pipe(source)
    if piped and output and output.is_dir():
        raise InputError(f"{output} is a folder, and a pipe has no name to use in it. Give -o a file.")
    first = output or (Path("-") if piped else None), "cleaned" + (".parquet" if source.is_dir() else suffixes(source))
    if outliers is None and first[0] and is_pipe(first[0]):
        return plan_outputs(source, first)[0], None
    cleaned, suspects = plan_outputs(source, first, (outliers, "suspects.csv"))
    if holds_only_numbers(suspects):
        raise InputError(f"Cannot write the list of suspects to {suspects}. Name a .csv, .xlsx or .parquet file.")
    return cleaned, suspects


def separate_table(
    table: Table, output: Path, listing: Path | None, *, rank: int | None, threshold: float, seed: int
) -> None:
    values = without_summaries(table.cells.row_labels, table.values)
    with using_threads(), progress("Fitting") as advance:
        rng, cells = np.random.default_rng(seed), as_cells(values)
        cleaner, fit = Cleaner.learn(values, cells, rng, auto_limits(callback=advance), rank, threshold)
        delivered(fit)
        found = cleaner.suspects(values, cells)
    order = np.lexsort((-np.abs(found["deviations"]), found["reason"] != Reason.ERROR))
    found, cleaned = found[order], np.full(cells.shape, np.nan)
    cleaned[found["row"], found["column"]] = found["expected"]
    cleaned = table.rounded(cleaned)
    found["expected"], kept = cleaned[found["row"], found["column"]], found[found["reason"] != Reason.ERROR]
    cleaned[kept["row"], kept["column"]] = np.nan
    with ExitStack() as files:  # both appear, or neither does
        if listing:
            with writing(listing, files) as file:
                dump_frame(_listing(table, found), listing, file, table.dialect)
        with writing(output, files) as file:
            table.dump(output, file, cleaned, ~np.isnan(cleaned))
    say(*table.describe(), *_summary(table, fit, found), wrote(output, listing))


def _listing(table: Table, found: Array) -> pl.DataFrame:
    labels = table.result(np.zeros(len(table.rows)), ["row"])[:, :-1]
    own = pl.DataFrame({name: found[name] for name in found.dtype.names or ()}).with_columns(
        pl.col("row") + 1,
        pl.col("deviations").round(1),
        column=pl.Series(table.names, dtype=pl.String).gather(found["column"]),
    )
    series = [*own, *(label.gather(found["row"]) for label in labels)]
    return pl.DataFrame(dict(zip(distinct([*own.columns, *labels.columns]), series, strict=True)))


def _summary(table: Table, fit: Fit, found: Array) -> list[str]:
    errors, counts = found[found["reason"] == Reason.ERROR], np.count_nonzero(~np.isnan(table.values), axis=0)
    lines = [f"Rank {fit.left.shape[1]}; stopped after {fit.n_iter} sweeps: {fit.stop_reason.replace('_', ' ')}."]
    if len(errors):
        row, col, value, expected, *_ = errors[0]
        lines += [
            f"Replaced {counted(len(errors), 'suspect cell')} ({len(errors) / counts.sum():.2%}).",
            f"Worst: {table.place(row, col)} is {value:.6g}; expected {expected:.6g}.",
        ]
    else:
        lines.append("No cell is suspect.")
    if kept := Counter(found["reason"][len(errors) :].tolist()):
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in kept.most_common())
        lines.append(f"Kept and listed {counted(kept.total(), 'unusual cell')}, by reason: {reasons}.")
    if (many := np.bincount(errors["column"], minlength=len(counts)) > np.maximum(_MANY * counts, 5)).any():
        names = listed([table.names[at] for at in np.flatnonzero(many)])
        lines.append(f"Over {_MANY:.0%} suspect: {names}. If such values are usual there, --ignore the column.")
    if gaps := table.values.size - int(counts.sum()):
        lines.append(f"Gaps left as they are: {gaps:,}. `rankfold fill` fills them.")
    return lines
