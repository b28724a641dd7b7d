"""`rankfold separate` on a table."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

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
from rankfold.robust.cleaning import Cleaner, Suspects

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
    with using_threads(), progress("Fitting") as advance:
        rng, cells = np.random.default_rng(seed), as_cells(table.values)
        cleaner, fit = Cleaner.learn(table.values, cells, rng, auto_limits(callback=advance), rank, threshold)
        delivered(fit)
        found = cleaner.suspects(table.values, cells)
    cleaned = np.full(cells.shape, np.nan)
    cleaned[found.rows, found.cols] = found.expected
    cleaned = table.rounded(cleaned)
    found = found._replace(expected=cleaned[found.rows, found.cols])
    with ExitStack() as files:  # both appear, or neither does
        if listing:
            with writing(listing, files) as file:
                dump_frame(_worst_first(table, found), listing, file, table.dialect)
        with writing(output, files) as file:
            table.dump(output, file, cleaned, ~np.isnan(cleaned))
    say(*table.describe(), *_summary(table, fit, found), wrote(output, listing))


def _worst_first(table: Table, found: Suspects) -> pl.DataFrame:
    order = np.argsort(-np.abs(found.deviations), kind="stable")
    rows, cols, values, expected, deviations = (part[order] for part in found)
    labels = table.result(np.zeros(len(table.rows)), ["row"])[:, :-1]
    columns = {
        "row": pl.Series(rows + 1),
        "column": pl.Series(table.names, dtype=pl.String).gather(cols),
        "value": pl.Series(values),
        "expected": pl.Series(expected),
        "deviations": pl.Series(deviations.round(1)),
    }
    series = [*columns.values(), *(label.gather(rows) for label in labels)]
    return pl.DataFrame(dict(zip(distinct([*columns, *labels.columns]), series, strict=True)))


def _summary(table: Table, fit: Fit, found: Suspects) -> list[str]:
    def named(chosen: np.ndarray) -> str:
        return listed([table.names[at] for at in np.flatnonzero(chosen)])

    count, counts = len(found.rows), np.count_nonzero(~np.isnan(table.values), axis=0)
    lines = [f"Rank {fit.rank}; stopped after {fit.n_iter} sweeps: {fit.stop_reason.replace('_', ' ')}."]
    if count:
        worst = int(np.argmax(np.abs(found.deviations)))
        row, col = found.rows[worst], found.cols[worst]
        lines += [
            f"Replaced {counted(count, 'suspect cell')} ({count / counts.sum():.2%}).",
            f"Worst: {table.place(row, col)} is {table.values[row, col]:.6g}; expected {found.expected[worst]:.6g}.",
        ]
    else:
        lines.append("No cell is suspect.")
    if (many := np.bincount(found.cols, minlength=len(counts)) > np.maximum(_MANY * counts, 5)).any():
        lines.append(f"Over {_MANY:.0%} suspect: {named(many)}. If such values are usual there, --ignore the column.")
    if gaps := table.values.size - int(counts.sum()):
        lines.append(f"Gaps left as they are: {gaps:,}. `rankfold fill` fills them.")
    return lines
