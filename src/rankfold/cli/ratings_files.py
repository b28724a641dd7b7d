"""What `fit`, `predict` and `recommend` share. Heavy imports wait until a command runs, to keep `--help` quick."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    import polars as pl

    from rankfold.io.dialect import Dialect

Model = Annotated[Path, Argument(metavar="MODEL", help="A file from `rankfold fit`.")]
Output = Annotated[
    Path,
    Option("--output", "-o", metavar="OUT", help="A .csv, .tsv, .parquet or .xlsx file, or - for standard output."),
]
UserColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of users, by name or number from 1.")]
ItemColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of items.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="Threads to use; by default, every core.")]


def write_blocks(blocks: Iterable["pl.DataFrame"], output: Path, dialect: "Dialect | None" = None) -> int:
    """Write the blocks as one table, and return its length. Text goes out as it comes, so memory stays small."""
    import polars as pl

    from rankfold.io.frames import dialect_for, frame_bytes, write_frame
    from rankfold.io.streams import Format, format_named, writing

    if format_named(output) != Format.TEXT:
        write_frame(whole := pl.concat(blocks), output, dialect)
        return len(whole)
    length = 0
    with writing(output) as file:
        for number, block in enumerate(blocks):
            file.write(frame_bytes(block, dialect_for(output, dialect), first=number == 0))
            length += len(block)
    return length


def frame_of(columns: Mapping[str, Any]) -> "pl.DataFrame":
    """Arrays as a frame; those of objects hold ids as text."""
    import polars as pl

    return pl.DataFrame(
        pl.Series(name, values.tolist(), pl.String) if values.dtype == object else pl.Series(name, values)
        for name, values in columns.items()
    )
