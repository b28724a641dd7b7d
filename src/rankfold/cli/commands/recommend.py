"""`rankfold recommend`: top-N lists for known users or a new one, and similar items."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rankfold.base.phrases import counted
from rankfold.cli import file_flags as flags
from rankfold.cli.console import Device, check_output, progress, say
from rankfold.cli.ratings_files import Model, Output, Threads, frame_of, write_blocks
from rankfold.errors import InputError
from rankfold.io.options import ReadOptions

if TYPE_CHECKING:
    import polars as pl

    from rankfold.ratings.model import RatingsModel


@flags.with_read_options(without=("missing", "keep"))
def command(
    options: ReadOptions,
    model: Model,
    output: Output = Path("-"),
    top: Annotated[int, Option("--top", "-n", min=1, metavar="N", help="The length of each list.")] = 10,
    user: Annotated[
        list[str] | None, Option(metavar="ID", help="A user to list for. Repeatable; by default, every user.")
    ] = None,
    rated: Annotated[
        list[str] | None, Option(metavar="ITEM=VALUE", help="List for a new user who gave this rating. Repeatable.")
    ] = None,
    similar_to: Annotated[str | None, Option(metavar="ITEM", help="List the items most like this one.")] = None,
    include_rated: Annotated[bool, Option("--include-rated", help="Also list what a user has rated.")] = False,
    exclude: Annotated[
        Path | None, Option(metavar="PAIRS", help="Leave out these pairs of user and item, such as the ratings file's.")
    ] = None,
    user_column: Annotated[str | None, Option(metavar="COLUMN", help="The users' column in PAIRS.")] = None,
    item_column: Annotated[str | None, Option(metavar="COLUMN", help="The items' column in PAIRS.")] = None,
    caution: Annotated[
        float, Option(min=0, metavar="X", help="Standard deviations of doubt about an item to take off its score.")
    ] = 1.0,
    threads: Threads = None,
    device: Device = "cpu",
) -> None:
    """List the best items that each user has not rated."""
    check_output(output, model, *filter(None, [exclude]))
    if sum(asked is not None for asked in (user, rated, similar_to)) > 1:
        raise InputError("--user, --rated and --similar-to ask for different lists. Give one of them.")
    if exclude and (rated or similar_to is not None or include_rated):
        raise InputError(
            "--exclude cannot be combined with --rated, --similar-to or --include-rated. Give one of them."
        )
    new_ratings = dict(map(_rating, rated or ()))

    from rankfold.data.devices import using_device
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.model import RatingsModel

    fitted = RatingsModel.load(model)
    with using_threads(threads), using_device(device):
        if similar_to is not None:
            _write_list(fitted.similar_items(similar_to, top)._asdict(), output)
        elif new_ratings:
            _check_scale(new_ratings, *fitted.bounds)
            shortlist = fitted.recommend_new(new_ratings, top, caution=caution)._asdict()
            unknown = shortlist.pop("unknown_items")
            _write_list(shortlist, output)
            if unknown:
                say(f"The model does not know these items, so they had no effect: {', '.join(map(repr, unknown))}.")
        else:
            left_out = ["what they have rated"] * (fitted.ratings is not None and not include_rated)
            notes: list[str] = []
            if exclude:
                from rankfold.cli.exclusions import excluding

                fitted, notes = excluding(fitted, exclude, options, user_column, item_column, user)
                left_out.append(f"the pairs in {exclude}")
            _write_lists(fitted, user, top, caution, include_rated, output, " and ".join(left_out))
            for note in notes:
                say(note)


def _rating(given: str) -> tuple[str, float]:
    item, sign, value = given.rpartition("=")
    try:
        return item, float(value if sign else "")
    except ValueError:
        raise InputError(f"--rated takes an item and a number, as in --rated Alien=4.5; got {given!r}.") from None


def _check_scale(ratings: dict[str, float], low: float, high: float) -> None:
    for item, value in ratings.items():
        if not (low <= value <= high or math.isinf(value)):  # the model has its own words for infinity
            raise InputError(f"--rated gives {item!r} {value:g}, off the model's scale of {low:g} to {high:g}.")


def _write_list(columns: dict[str, Any], output: Path) -> None:
    write_blocks([frame_of(columns).with_row_index("rank", 1)], output)


def _write_lists(
    model: "RatingsModel",
    users: list[str] | None,
    n: int,
    caution: float,
    include_rated: bool,
    output: Path,
    left_out: str,
) -> None:
    from rankfold.ratings.ids import UNKNOWN, Ids

    asked = Ids.of_text(users) if users else None
    blocks, n_users = model.recommend(asked, n, caution=caution, include_rated=include_rated), len(asked or model.users)

    def frames() -> Iterator["pl.DataFrame"]:
        with progress("Ranking", n_users) as advance:
            for block in blocks:
                yield frame_of(block._asdict())
                advance(by=int((block.rank == 1).sum()))

    length = write_blocks(frames(), output)
    scope = f", leaving out {left_out}" if left_out else ""
    say(f"Listed {length:,} items for {counted(n_users, 'user')}{scope}.")
    if asked and (unseen := asked.labels[model.users.codes_of(asked) == UNKNOWN].tolist()):
        say(f"Unseen, and given an average user's list (see known_user): {', '.join(map(repr, unseen))}.")
