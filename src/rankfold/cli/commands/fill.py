"""`rankfold fill`."""

from pathlib import Path
from typing import Annotated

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
    max_iter: Annotated[int | None, Option(min=1, metavar="N", help="The most sweeps over the data.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Chooses the cells that are held out.")] = 0,
) -> None:
    """Fill the gaps in a table, and change nothing else."""
    from rankfold.cli import filling
    from rankfold.errors import check_level
    from rankfold.io.tables import read_table
    from rankfold.schema.settings import DataSettings
    from rankfold.schema.timeline import find_timeline

    check_level(level)
    outputs = filling.plan_outputs(table, output, in_place, intervals=intervals, mask=mask, report=report)
    with reading():
        keys = {"time_column": time_column, "group_column": group_column}
        read = read_table(table, options, use=use, ignore=ignore, bounds=bounds, **keys)
        settings = DataSettings(day_first=day_first, time_column=time_column, group_column=group_column)
        timeline = find_timeline(read.cells, read.schema, read.values, settings, wanted=time_series is not False)
    filling.fill(read, timeline, outputs, time_series=time_series, level=level, max_iter=max_iter, seed=seed)
