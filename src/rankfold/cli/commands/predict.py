"""`rankfold predict`: a rating for each (user, item) pair of a file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rankfold.cli import file_flags as flags
from rankfold.cli.console import Device, check_output, reading, say
from rankfold.cli.ratings_files import ItemColumn, Model, Output, Threads, UserColumn, write_blocks
from rankfold.errors import check_level
from rankfold.io.options import ReadOptions

_BLOCK = 1 << 18


@flags.with_read_options(without=("missing", "keep"))
def command(
    options: ReadOptions,
    model: Model,
    pairs: Annotated[Path, Argument(metavar="PAIRS", help="Rows of user and item; other columns are ignored.")],
    output: Output = Path("-"),
    interval: Annotated[
        float | None, Option(metavar="LEVEL", help="Add the columns low and high: 0.9 for a 90% interval.")
    ] = None,
    user: UserColumn = None,
    item: ItemColumn = None,
    threads: Threads = None,
    device: Device = "cpu",
) -> None:
    """Predict the rating, or else the score, of each pair of user and item."""
    check_output(output, model, pairs)
    if interval is not None:
        check_level(interval)

    import numpy as np
    import polars as pl

    from rankfold.data.devices import using_device
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.cpu.queries import block_length
    from rankfold.kernels.threads import slices, using_threads
    from rankfold.ratings.model import RatingsModel
    from rankfold.schema.ids import UNKNOWN, Numbering

    fitted = RatingsModel.load(model, ratings=False)
    reader = RatingsReader(pairs, options, user=user, item=item, pairs=True, fitted=fitted.settings)
    # The pairs are held as numbers, and checked to the end before any output.
    sides = {side: (Numbering(side, as_text=True), bytearray()) for side in ("user", "item")}
    with reading():
        for batch in reader.raw_batches():
            for side, (numbering, codes) in sides.items():
                codes += numbering.add(batch[side]).data
    ids, tables = zip(*(numbering.finish() for numbering, _ in sides.values()), strict=True)
    who, what = (
        table[np.frombuffer(codes, np.int32)] for table, (_, codes) in zip(tables, sides.values(), strict=True)
    )
    fitted.check_any_known(*ids)
    user_codes, item_codes = fitted.users.codes_of(ids[0]), fitted.items.codes_of(ids[1])
    users, items = (pl.Series(side.labels.tolist(), dtype=pl.String) for side in ids)
    del sides

    def answers(block: slice) -> pl.DataFrame:
        rows, cols = user_codes[who[block]], item_codes[what[block]]
        columns = {"user": users[who[block]], "item": items[what[block]], "prediction": fitted.predict(rows, cols)}
        if interval is not None:
            columns["low"], columns["high"] = fitted.interval(rows, cols, interval)
        return pl.DataFrame(columns | {"known_user": rows != UNKNOWN, "known_item": cols != UNKNOWN})

    length = block_length(len(who), fitted.fit.left.shape[1], _BLOCK) if device == "cpu" else _BLOCK
    with using_threads(threads, numpy_only=True), using_device(device):
        write_blocks(map(answers, slices(len(who), length)), output, reader.dialect)
    say(f"Predicted {len(who):,} pairs ({reader.describe()}).")
    for role, texts, known, asked in (("user", users, user_codes, who), ("item", items, item_codes, what)):
        if (unseen := (known == UNKNOWN)[asked]).any():
            say(
                f"Pairs with an unseen {role}, such as {texts[int(asked[unseen.argmax()])]!r}: "
                f"{unseen.sum():,}. They are predicted as for an average {role}, and marked in known_{role}."
            )
