"""`rankfold separate` on a table."""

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
from rankfold.robust.call import auto_limits, split
from rankfold.robust.reweighted import Search
from rankfold.robust.cleaning import Cleaner, Suspects, find_piles

_LEAST_ROWS = 5
_COARSE_LEVELS = 24
_FEWEST_TO_CHECK = 30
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
    if len(table.rows) < _LEAST_ROWS or len(table.columns) < 2:
        raise InputError(
            f"{table.grid.name} has {len(table.rows):,} × {len(table.columns):,} measurements. Telling errors from "
            f"data takes at least {_LEAST_ROWS} rows and 2 columns. If it was misread, name its --separator."
        )
    values, unchecked = _without_piles(table)
    with using_threads(), progress("Fitting") as advance:
        rng, cells = np.random.default_rng(seed), as_cells(values)
        result = split(as_cells(_dithered(values, rng)), rng, auto_limits(callback=advance), Search(rank=rank))
        fit = delivered(result.fit)
        cleaner = Cleaner.learn(values, cells, result, threshold)
        found = cleaner.suspects(cells, result.rows)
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
    say(*table.describe(), *_summary(table, fit, cleaner, found), *unchecked, wrote(output, listing))


def _without_piles(table: Table) -> tuple[Array, list[str]]:
    """The values to check, and a line on the others. A few values alone would take a direction of the fit."""
    piles = find_piles(table.values).ends
    if not len(piled := np.flatnonzero(~np.isnan(piles))):
        return table.values, []
    values = np.where(table.values == piles, np.nan, table.values)
    is_thin = ~np.isnan(piles) & (np.count_nonzero(~np.isnan(values), axis=0) < _FEWEST_TO_CHECK)
    if np.sum(~is_thin) < 2:
        raise InputError(
            f"Most values in {table.grid.name} rest at one end of their scale, such as {piles[piled[0]]:g} in "
            f"{table.names[piled[0]]}. Telling errors from data takes 2 columns with {_FEWEST_TO_CHECK} others."
        )
    values[:, is_thin] = np.nan
    named = [f"{piles[at]:g} in {table.names[at]}" + " (and its few other values)" * int(is_thin[at]) for at in piled]
    return values, [f"Not checked, being the end of their scale: {listed(named)}."]


def _dithered(values: Array, rng: np.random.Generator) -> Array:
    """With each value of a coarse column, such as answers from 1 to 5 or small counts, spread over its step.

    Most cells of such a column can be fitted exactly, so its noise would pass for none, and all the rest for errors.
    """
    head = np.sort(values[:256], axis=0)
    steps = np.diff(head, axis=0)
    n_levels, n_values = (steps > 0).sum(0) + 1, np.isfinite(head).sum(0)
    coarse = np.flatnonzero((n_levels > 1) & (n_levels <= np.minimum(_COARSE_LEVELS, n_values / 2)))
    if not len(coarse):
        return values
    # The median step, since a gross error makes a wide one.
    widths = [np.quantile(steps[steps[:, at] > 0, at], 0.5, method="lower") for at in coarse]
    spread = values.copy()
    spread[:, coarse] += rng.uniform(-0.5, 0.5, (len(values), len(coarse))) * widths
    return spread


def _worst_first(table: Table, found: Suspects) -> pl.DataFrame:
    order = np.argsort(-np.abs(found.deviations), kind="stable")
    rows, cols, expected, deviations = (part[order] for part in found)
    labels = table.result(np.zeros(len(table.rows)), ["row"])[:, :-1]
    columns = {
        "row": pl.Series(rows + 1),
        "column": pl.Series(table.names, dtype=pl.String).gather(cols),
        "value": pl.Series(table.values[rows, cols]),
        "expected": pl.Series(expected),
        "deviations": pl.Series(deviations.round(1)),
    }
    series = [*columns.values(), *(label.gather(rows) for label in labels)]
    return pl.DataFrame(dict(zip(distinct([*columns, *labels.columns]), series, strict=True)))


def _summary(table: Table, fit: Fit, cleaner: Cleaner, found: Suspects) -> list[str]:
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
    if cleaner.is_flag.any():
        lines.append(f"Not checked, having only two values: {named(cleaner.is_flag)}.")
    if (many := np.bincount(found.cols, minlength=len(counts)) > np.maximum(_MANY * counts, 5)).any():
        lines.append(f"Over {_MANY:.0%} suspect: {named(many)}. If such values are usual there, --ignore the column.")
    if gaps := table.values.size - int(counts.sum()):
        lines.append(f"Gaps left as they are: {gaps:,}. `rankfold fill` fills them.")
    return lines
