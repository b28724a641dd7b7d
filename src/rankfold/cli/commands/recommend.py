"""`rankfold recommend`: top-N lists for known users or a new one, and similar items."""

import re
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
from rankfold.ratings.file_names import history_path

if TYPE_CHECKING:
    import polars as pl

    from rankfold.ratings.model import RatingsModel
    from rankfold.schema.ids import Ids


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
        float | None,
        Option(
            min=0, metavar="X", help="Posterior deviations of an item to take off its score; the model's by default."
        ),
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
) -> None:
    """List the best items that each user has not rated."""
    check_output(output, model, history_path(model), *filter(None, [exclude]))
    if sum(given is not None for given in (user, rated, similar_to)) > 1:
        raise InputError("--user, --rated and --similar-to ask for different lists. Give one of them.")
    if exclude and (rated or similar_to is not None or include_rated):
        raise InputError(
            "--exclude cannot be combined with --rated, --similar-to or --include-rated. Give one of them."
        )
    new_ratings = dict(map(_rating, rated or ()))

    from rankfold.data.devices import using_device
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.model import RatingsModel
    from rankfold.schema.ids import Ids

    fitted, asked = (
        RatingsModel.load(model, ratings=not (new_ratings or similar_to)),
        Ids.of_text(user) if user else None,
    )
    caution = fitted.caution if caution is None else caution
    with using_threads(threads), using_device(device):
        if similar_to is not None:
            _write_list(fitted.similar_items(similar_to, top)._asdict(), output)
        elif new_ratings:
            shortlist = fitted.recommend_new(new_ratings, top, caution=caution)._asdict()
            unknown = shortlist.pop("unknown_items")
            _write_list(shortlist, output)
            if unknown:
                say(f"The model does not know these items, so they had no effect: {', '.join(map(repr, unknown))}.")
        else:
            left_out = ["what they have rated"] * (fitted.ratings is not None and not include_rated)
            if exclude:
                from rankfold.io.ratings import RatingsReader
                from rankfold.ratings.exclusions import excluding

                try:
                    pairs = RatingsReader(
                        exclude, options, user=user_column, item=item_column, pairs=True, fitted=fitted.settings
                    )
                except InputError as error:  # in this command, --user names a person
                    raise InputError(re.sub(r"--(user|item)\b", r"--\1-column", str(error))) from None
                fitted = excluding(fitted, pairs, asked)
                left_out.append(f"the pairs in {exclude}")
            _write_lists(fitted, asked, top, caution, include_rated, output, " and ".join(left_out))


def _rating(given: str) -> tuple[str, float]:
    item, sign, value = given.rpartition("=")
    try:
        return item, float(value if sign else "")
    except ValueError:
        raise InputError(f"--rated takes an item and a number, as in --rated Alien=4.5; got {given!r}.") from None


def _write_list(columns: dict[str, Any], output: Path) -> None:
    write_blocks([frame_of(columns).with_row_index("rank", 1)], output)


def _write_lists(
    model: "RatingsModel",
    asked: "Ids | None",
    n: int,
    caution: float,
    include_rated: bool,
    output: Path,
    left_out: str,
) -> None:
    from rankfold.schema.ids import UNKNOWN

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
