"""What the commands for logs share. Heavy imports wait until a command runs, to keep `--help` quick."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rankfold.base.phrases import counted, listed
from rankfold.errors import InputError, check_choice
from rankfold.io.options import ReadOptions

if TYPE_CHECKING:
    import polars as pl

    from rankfold.io.dialect import Dialect
    from rankfold.ratings.log import Log
    from rankfold.schema.features import Features

_READING = "separator", "decimal", "encoding", "header", "skip", "sheet", "missing"

LogFile = Annotated[
    Path, Argument(metavar="LOG", help="Rows of user, item and any value: text, xlsx, Parquet, Matrix Market, or -.")
]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file from `rankfold fit`.")]
Output = Annotated[
    Path,
    Option("--output", "-o", metavar="OUT", help="A .csv, .tsv, .parquet or .xlsx file, or - for standard output."),
]
UserColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of users, by name or number from 1.")]
ItemColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of items.")]
ValueColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of ratings or amounts.")]
TimeColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of times.")]
WeightColumn = Annotated[str | None, Option(metavar="COLUMN", help="A column of weights, one for each row.")]
DayFirst = Annotated[bool | None, Option("--day-first/--month-first", help="How to read 01/02/2024.")]
Feedback = Annotated[str | None, Option(metavar="KIND", help="clicks, amounts or ratings; by default the values show.")]
ItemFeatures = Annotated[Path | None, Option(metavar="TABLE", help="A row for each item, with its id first.")]
UserFeatures = Annotated[Path | None, Option(metavar="TABLE", help="A row for each user, with their id first.")]
FeatureReading = Annotated[
    list[str] | None,
    Option(metavar="FLAG=VALUE", help="How to read that table, as in sheet=Films or header=no. Repeatable."),
]
RankBy = Annotated[
    str | None, Option(metavar="WHAT", help="The chance of meeting and liking an item, or its predicted rating.")
]
Caution = Annotated[
    float | None, Option(min=0, metavar="X", help="Posterior deviations of an item to take off its rating in lists.")
]
Top = Annotated[int, Option("--top", "-n", min=1, metavar="N", help="The length of each list.")]
Rank = Annotated[int | None, Option(min=1, metavar="N", help="By default it is learned.")]
MaxRank = Annotated[int | None, Option(min=1, metavar="N", help="A limit on the learned rank.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="Of the random start and the held-out pairs.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="Threads to use; by default, every core.")]


def features(**tables: tuple[Path | None, list[str] | None]) -> dict[str, "Features"]:
    """Each side's file and how to read it, which need not be as the log is read."""
    from rankfold.io.ratings import read_features

    found: dict[str, Features] = {}
    for side, (path, told) in tables.items():
        flag = f"--{side}-reading"
        if told and not path:
            raise InputError(f"{flag} says how to read --{side}-features. Name that table too.")
        try:
            found |= {side: read_features(path, side, _read_options(flag, told or []))} if path else {}
        except InputError as error:
            message = str(error).replace("--no-header", "--header no")
            raise InputError(re.sub(rf"--({'|'.join(_READING)})\b", rf"{flag} \1", message)) from None
    return found


def _read_options(flag: str, told: list[str]) -> ReadOptions:
    options: dict[str, Any] = {"missing": ()}
    for name, _, value in (setting.partition("=") for setting in told):
        check_choice(flag, name, _READING)
        if name == "header":
            check_choice(f"{flag} header", value, ("yes", "no"))
        if not value or (name == "skip" and not re.fullmatch("[0-9]{1,6}", value)):
            raise InputError(f"{flag} takes a flag and its value, as in skip=2; got {name}={value}.")
        typed = {"header": value == "yes", "missing": (*options["missing"], value)}
        options[name] = int(value) if name == "skip" else typed.get(name, value)
    return ReadOptions(**options)


def read_line(log: "Log") -> str:
    assert log.summary
    values = log.summary.values
    span = f", from {values.levels[0]:g} to {values.levels[-1]:g}," * (log.feedback != "clicks")
    return (
        f"Read {values.total:,} {log.feedback}{span} by {counted(log.n_users, 'user')} of "
        f"{counted(len(log.items), 'item')} ({log.summary.description})."
    )


def notes(log: "Log") -> list[str]:
    """Things to know about how a log was read. None names a user."""
    summary, are_ratings = log.summary, log.feedback == "ratings"
    assert summary
    latest = f"the latest by {summary.time_name}" if summary.time_name else "the last in the file"
    found = {
        f"The values were taken for {log.feedback}. If they are ratings, add --feedback ratings.": summary.is_guess,
        f"Columns that are not used: {listed(summary.unused)}.": summary.unused,
        f"Rows with no {'rating' if are_ratings else 'value'}, left out: {summary.n_blank:,}.": summary.n_blank,
        f"Rows with a value of 0 or less, left out: {summary.n_void:,}.": summary.n_void,
        summary.wild_note(): summary.wild.total,
        f"Where a user rated an item twice, {latest} counts.": log.repeats and are_ratings,
        f"Ratings replaced by a later one for the same user and item: {log.repeats:,}.": log.repeats and are_ratings,
        f"Rows that repeat a user and an item, and add up: {log.repeats:,}.": log.repeats and not are_ratings,
    }
    described = [f"Features of {counted(len(table.ids), side)} are used." for side, table in log.features.items()]
    return [note for note, applies in found.items() if applies] + described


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
