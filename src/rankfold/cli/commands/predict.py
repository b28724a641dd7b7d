"""`rankfold predict`: a rating for each (user, item) pair of a file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rankfold.cli import file_flags as flags
from rankfold.cli.console import check_output, say
from rankfold.cli.ratings_files import ItemColumn, Model, Output, Threads, UserColumn
from rankfold.errors import check_level


def command(
    model: Model,
    pairs: Annotated[Path, Argument(metavar="PAIRS", help="Rows of user and item; other columns are ignored.")],
    output: Output = Path("-"),
    interval: Annotated[
        float | None, Option(metavar="LEVEL", help="Add the columns low and high: 0.9 for a 90% interval.")
    ] = None,
    user: UserColumn = None,
    item: ItemColumn = None,
    threads: Threads = None,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.Encoding = None,
    header: flags.Header = None,
    skip: flags.Skip = None,
    sheet: flags.Sheet = None,
) -> None:
    """Predict the rating of each pair of user and item."""
    check_output(output, model, pairs)
    if interval is not None:
        check_level(interval)
    options = flags.read_options(separator, decimal, encoding, header, skip, sheet)

    import numpy as np
    import polars as pl

    from rankfold.io.frames import write_frame
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.ids import UNKNOWN, Ids
    from rankfold.ratings.model import RatingsModel

    def codes(asked: pl.Series, ids: Ids) -> np.ndarray:
        known = pl.Series(ids.labels.tolist()).cast(pl.String)
        return asked.replace_strict(known, np.arange(len(ids), dtype=np.int32), default=UNKNOWN).to_numpy()

    fitted = RatingsModel.load(model)
    reader = RatingsReader(pairs, options, user=user, item=item, pairs=True)
    table = pl.concat(reader.batches())
    rows, cols = codes(table["user"], fitted.users), codes(table["item"], fitted.items)
    fitted.check_any_known(rows, cols)
    with using_threads(threads):
        table = table.with_columns(prediction=fitted.predict(rows, cols))
        if interval is not None:
            low, high = fitted.interval(rows, cols, interval)
            table = table.with_columns(low=low, high=high)
    write_frame(table.with_columns(known_user=rows != UNKNOWN, known_item=cols != UNKNOWN), output, reader.dialect)
    say(f"Predicted {len(table):,} pairs ({reader.describe()}).")
    for role, unseen in (("user", rows == UNKNOWN), ("item", cols == UNKNOWN)):
        if unseen.any():
            say(
                f"Pairs with an unseen {role}, such as {table[role][int(unseen.argmax())]!r}: {unseen.sum():,}. "
                f"They are predicted as for an average {role}, and marked in known_{role}."
            )
