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
    """Predict the rating of each pair of user and item."""
    check_output(output, model, pairs)
    if interval is not None:
        check_level(interval)

    import polars as pl

    from rankfold.data.devices import using_device
    from rankfold.io.numbering import Numbering
    from rankfold.io.ratings import RatingsReader
    from rankfold.kernels.cpu.queries import block_length
    from rankfold.kernels.threads import slices, using_threads
    from rankfold.ratings.ids import UNKNOWN, Ids
    from rankfold.ratings.model import RatingsModel

    fitted = RatingsModel.load(model, ratings=False)
    reader = RatingsReader(pairs, options, user=user, item=item, pairs=True)
    # The pairs are held as numbers, and checked to the end before any output.
    numberings = Numbering(), Numbering()
    with reading():
        for batch in reader.raw_batches():
            for numbering, role in zip(numberings, ("user", "item"), strict=True):
                numbering.add(batch[role])
    (users, who), (items, what) = (numbering.finish() for numbering in numberings)
    user_codes = fitted.users.codes_of(Ids.of_text(users.to_list()))
    item_codes = fitted.items.codes_of(Ids.of_text(items.to_list()))
    fitted.check_any_known(user_codes, item_codes)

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
    for role, ids, codes, asked in (("user", users, user_codes, who), ("item", items, item_codes, what)):
        if (unseen := (codes == UNKNOWN)[asked]).any():
            say(
                f"Pairs with an unseen {role}, such as {ids[int(asked[unseen.argmax()])]!r}: "
                f"{unseen.sum():,}. They are predicted as for an average {role}, and marked in known_{role}."
            )
