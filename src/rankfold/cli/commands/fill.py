"""`rankfold fill`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rankfold.cli import file_flags as flags
from rankfold.cli.console import reading
from rankfold.io.options import ReadOptions


@flags.with_read_options()
def command(
    options: ReadOptions,
    table: Annotated[Path, Argument(help="CSV or other text, xlsx, Parquet, .npy or .mtx; - for standard input.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT", help="Default: NAME.filled.EXT; - for standard output.")
    ] = None,
    in_place: Annotated[bool, Option("--in-place", help="Replace TABLE itself.")] = False,
    report: Annotated[Path | None, Option(metavar="PAGE", help="Write an HTML page: can the fills be trusted?")] = None,
    intervals: Annotated[Path | None, Option(metavar="FILE", help="Write each fill's low and high end.")] = None,
    level: Annotated[float, Option(metavar="SHARE", help="The share of true values inside their intervals.")] = 0.9,
    mask: Annotated[Path | None, Option(metavar="FILE", help="Write 1 for each filled cell, and 0 elsewhere.")] = None,
    probabilities: Annotated[
        Path | None, Option(metavar="FILE", help="Write each level's probability, for the categories with gaps.")
    ] = None,
    draws: Annotated[
        int, Option(min=0, max=1000, metavar="N", help="Also write N copies with the gaps drawn at random, to pool.")
    ] = 0,
    save: Annotated[Path | None, Option(metavar="MODEL", help="Write the model, to fill later files with.")] = None,
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="Fill with a saved model.")] = None,
    kinds: Annotated[
        list[str] | None,
        Option(
            "--kinds",
            "--kind",
            metavar="COLUMN=KIND",
            help="amount, whole, binary, ordinal, category, angle, total, id, time, text, or low<mid<high. Repeatable.",
        ),
    ] = None,
    keep_absent: Annotated[
        bool, Option("--keep-absent", help="Leave a column's gaps in groups in which it was never observed.")
    ] = False,
    bounds: Annotated[
        list[str] | None, Option(metavar="[COLUMN=]LOW:HIGH", help="Limits on the fills, such as RH=0:100. Repeatable.")
    ] = None,
    time_series: Annotated[
        bool | None, Option("--time-series/--no-time-series", help="Use row order. Default: if that validates better.")
    ] = None,
    time_column: Annotated[
        list[str] | None, Option("--time-column", "--time", metavar="COLUMN", help="Gives the rows' order and spacing.")
    ] = None,
    group_column: Annotated[
        list[str] | None, Option("--group-column", "--by", metavar="COLUMN", help="Keeps series apart. Repeatable.")
    ] = None,
    day_first: Annotated[bool | None, Option("--day-first/--month-first", help="How to read 01/02/2024.")] = None,
    use: flags.Use = None,
    ignore: flags.Ignore = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Stay within this, such as 2GB, by filling in blocks if need be.")
    ] = None,
    max_iter: Annotated[int | None, Option(min=1, metavar="N", help="The most sweeps over the data.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Chooses the held-out cells and the draws.")] = 0,
) -> None:
    """Fill the gaps in a table, and change nothing else."""
    from rankfold.cli import filling
    from rankfold.cli.fill_blocks import open_table
    from rankfold.errors import InputError, check_level
    from rankfold.io.streams import suffix_of
    from rankfold.io.tables import select_measurements
    from rankfold.schema.settings import DataSettings

    check_level(level)
    others = {"intervals": intervals, "mask": mask, "probabilities": probabilities, "report": report, "save": save}
    outputs = filling.plan_outputs(table, model, output, in_place, draws, **others)
    told: dict[str, Any] = {"use": use, "ignore": ignore, "kinds": kinds, "bounds": bounds, "day_first": day_first}
    told |= {"time_column": time_column, "group_column": group_column, "keep_absent": keep_absent or None}
    if model:
        from rankfold.tables.imputation import Imputation

        for name, value in (told | {"time_series": time_series, "max_iter": max_iter}).items():
            if value is not None:
                raise InputError(f"--{name.replace('_', '-')} is for a new fit, and --model makes none. Leave one out.")
        saved = Imputation.load(model)
    with reading():
        grid, large = open_table(table, options, memory, outputs)
        known = {"schema": saved.arrangement.schema} if model else told | {"mixed": True}
        read = select_measurements(grid, options, suffix_of(table), **known)
    is_table = model or outputs.need_a_model or any(value is not None for value in (time_series, *told.values()))
    if len(grid.shape) > 2 and not is_table:
        filling.fill_array(read, grid.shape, outputs, level=level, max_iter=max_iter, random_state=seed)
        return
    found = (
        filling.FittedTable.saved(read, saved)
        if model
        else filling.learn(
            read, DataSettings(**told), outputs, time_series, bool(large), max_iter=max_iter, random_state=seed
        )
    )
    filling.write(read, found, large, outputs, level=level, seed=seed)
