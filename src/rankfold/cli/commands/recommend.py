"""`rankfold recommend`: top-N lists for known users or a new one, and similar items."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rankfold.base.phrases import counted
from rankfold.cli import file_flags as flags
from rankfold.cli.console import Device, check_output, progress, say
from rankfold.cli.ratings_files import Caution, Model, Output, RankBy, Threads, Top, frame_of, write_blocks
from rankfold.errors import InputError
from rankfold.io.options import ReadOptions
from rankfold.ratings.file_names import history_path

if TYPE_CHECKING:
    import polars as pl

    from rankfold.ratings.lists import Lister, Recommendations


@flags.with_read_options(without=("missing", "keep"))
def command(
    options: ReadOptions,
    model: Model,
    output: Output = Path("-"),
    top: Top = 10,
    user: Annotated[
        list[str] | None, Option(metavar="ID", help="A user to list for. Repeatable; by default, every user.")
    ] = None,
    rated: Annotated[
        list[str] | None,
        Option(metavar="ITEM[=VALUE]", help="List for a new user with this rating or click. Repeatable."),
    ] = None,
    similar_to: Annotated[str | None, Option(metavar="ITEM", help="List the items most like this one.")] = None,
    include_rated: Annotated[bool, Option("--include-rated", help="Also list what a user has rated.")] = False,
    exclude: Annotated[
        Path | None, Option(metavar="PAIRS", help="Leave out these pairs of user and item, such as the ratings file's.")
    ] = None,
    user_column: Annotated[str | None, Option(metavar="COLUMN", help="The users' column in PAIRS.")] = None,
    item_column: Annotated[str | None, Option(metavar="COLUMN", help="The items' column in PAIRS.")] = None,
    candidates: Annotated[Path | None, Option(metavar="ITEMS", help="List only the items in this file.")] = None,
    blocked: Annotated[Path | None, Option(metavar="ITEMS", help="List none of the items in this file.")] = None,
    explain: Annotated[
        int | None, Option(min=1, max=100, metavar="N", help="Add the user's own N items that add most to each score.")
    ] = None,
    rank_by: RankBy = None,
    caution: Caution = None,
    threads: Threads = None,
    device: Device = "cpu",
) -> None:
    """List the best items that each user has not met."""
    check_output(output, model, history_path(model), *filter(None, [exclude, candidates, blocked]))
    if sum(given is not None for given in (user, rated, similar_to)) > 1:
        raise InputError("--user, --rated and --similar-to ask for different lists. Give one of them.")
    if exclude and (rated or similar_to is not None or include_rated):
        raise InputError(
            "--exclude cannot be combined with --rated, --similar-to or --include-rated. Give one of them."
        )
    if (similar_to is not None and (candidates or blocked)) or (explain and (rated or similar_to is not None)):
        raise InputError("--candidates and --blocked are for users' lists, and --explain for those of known users.")

    from rankfold.data.devices import using_device
    from rankfold.io.ratings import RatingsReader, read_items
    from rankfold.kernels.threads import using_threads
    from rankfold.ratings.exclusions import excluded_pairs
    from rankfold.ratings.lists import Lister
    from rankfold.ratings.model import RatingsModel
    from rankfold.schema.ids import UNKNOWN, Ids

    fitted = RatingsModel.load(model, ratings=not (rated or similar_to))
    lister, asked, excluded = Lister(fitted, caution, rank_by), Ids.of_text(user) if user else None, None
    known = fitted.items, fitted.settings.usual.get("item")
    allowed = lister.allowed(*(path and read_items(path, options, *known) for path in (candidates, blocked)))
    with using_threads(threads), using_device(device):
        if similar_to is not None:
            return _write_list(lister.similar_items(similar_to, top)._asdict(), output)
        if rated:
            shortlist = lister.recommend_new(dict(_rating(one, fitted.has_ratings) for one in rated), top, allowed)
            _write_list(dict(zip(shortlist._fields[:-1], shortlist, strict=False)), output)
            if unknown := shortlist.unknown_items:
                say(f"The model does not know these items, so they had no effect: {', '.join(map(repr, unknown))}.")
            return None
        if exclude:
            try:
                columns: dict[str, Any] = {"user": user_column, "item": item_column}
                pairs = RatingsReader(exclude, options, pairs=True, fitted=fitted.settings, **columns)
            except InputError as error:  # in this command, --user names a person
                raise InputError(re.sub(r"--(user|item)\b", r"--\1-column", str(error))) from None
            excluded = excluded_pairs(fitted, pairs, asked)
        blocks = lister.recommend(asked, top, include_rated=include_rated, excluded=excluded, allowed=allowed)
        length = write_blocks(_frames(lister, blocks, n_users := len(asked or fitted.users), explain), output)
    own = f"what they have {'rated' if fitted.has_ratings else 'met'}"
    left_out = [own] * (fitted.ratings is not None and not include_rated) + [f"the pairs in {exclude}"] * bool(exclude)
    scope = f", leaving out {' and '.join(left_out)}" if left_out else ""
    say(f"Listed {length:,} items for {counted(n_users, 'user')}, by {lister.rank_by}{scope}.")
    if asked and (unseen := asked.labels[fitted.users.codes_of(asked) == UNKNOWN].tolist()):
        say(f"Unseen, and given an average user's list (see known_user): {', '.join(map(repr, unseen))}.")
    return None


def _rating(given: str, needs_value: bool) -> tuple[str, float]:
    item, sign, value = given.rpartition("=")
    try:
        return item, float(value if sign else "")
    except ValueError:
        if not needs_value:
            return given, 1.0
        raise InputError(f"--rated takes an item and a number, as in --rated Alien=4.5; got {given!r}.") from None


def _write_list(columns: dict[str, Any], output: Path) -> None:
    write_blocks([frame_of(columns).with_row_index("rank", 1)], output)


def _frames(
    lister: "Lister", blocks: Iterator["Recommendations"], n_users: int, n_reasons: int | None
) -> Iterator["pl.DataFrame"]:
    import polars as pl

    model = lister.model
    items = frame_of({"item": model.items.labels})["item"] if n_reasons else pl.Series()
    with progress("Ranking", n_users) as advance:
        for block in blocks:
            frame = frame_of(block._asdict())
            if n_reasons:
                from rankfold.ratings.serving import reasons

                pairs = model.users.find(block.user, "user"), model.items.find(block.item, "item")
                for at, found in enumerate(reasons(lister, *pairs, n_reasons)[0].T, 1):
                    frame = frame.with_columns(items.gather(pl.Series(found).replace(-1, None)).alias(f"because_{at}"))
            yield frame
            advance(by=int((block.rank == 1).sum()))
