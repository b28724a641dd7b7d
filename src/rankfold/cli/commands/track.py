"""`rankfold track`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rankfold.cli import file_flags as flags
from rankfold.io.options import ReadOptions


@flags.with_read_options()
def command(
    options: ReadOptions,
    table: Annotated[Path, Argument(help="CSV or other text, Parquet, .npy or xlsx; - for standard input.")] = Path(
        "-"
    ),
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="OUT", help="Text: each row, filled, and its score. - is standard output."),
    ] = Path("-"),
    scores_only: Annotated[bool, Option("--scores-only", help="Write only each row's line, labels and score.")] = False,
    rank: Annotated[
        int | None, Option(min=1, metavar="K", help="Components. Default: a third of the columns, at most 10.")
    ] = None,
    half_life: Annotated[
        float | None, Option(min=1, metavar="ROWS", help="Forget: a row counts half after this many more.")
    ] = None,
    standardize: Annotated[
        bool | None, Option("--standardize/--no-standardize", help="Give each column equal weight, as by default.")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="FILE", help="Go on from this file if it exists, adding to OUT; save to it.")
    ] = None,
    components: Annotated[
        Path | None, Option(metavar="FILE", help="Write each column's final mean, scale and components.")
    ] = None,
    from_line: Annotated[int, Option(min=1, metavar="N", help="Pass over the rows before this line.")] = 1,
    use: flags.Use = None,
    ignore: flags.Ignore = None,
) -> None:
    """Score and fill each row of a file or pipe from the rows before it, in constant memory.

    A usual row scores about 1; an anomaly or a change scores higher.
    """
    from rankfold.cli import tracking
    from rankfold.cli.track_outputs import claimed
    from rankfold.io.pieces import TableStream
    from rankfold.schema.settings import DataSettings
    from rankfold.streaming.table import OPENING_ROWS

    settings = DataSettings(missing=options.missing, keep=options.keep, use=use, ignore=ignore)
    with claimed(table, output, state, components) as outputs:
        stream = TableStream(table, options, OPENING_ROWS)
        run = tracking.Run(stream, settings, state, rank=rank, half_life=half_life, standardize=standardize)
        run.follow(outputs, from_line=from_line, scores_only=scores_only)
