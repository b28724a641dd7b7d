"""`rankfold export`: a model's embeddings, for a vector index."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from rankfold.cli.console import check_outputs, say, wrote
from rankfold.cli.ratings_files import Model, RankBy, frame_of
from rankfold.errors import InputError


def command(
    model: Model,
    items: Annotated[Path | None, Option(metavar="OUT", help="A table of each item and its vector.")] = None,
    users: Annotated[Path | None, Option(metavar="OUT", help="A table of each user and their vector.")] = None,
    rank_by: RankBy = None,
) -> None:
    """Write the vectors whose inner products are the low-rank score."""
    if not (items or users):
        raise InputError("Name a file for the vectors with --items, --users or both.")
    check_outputs([items, users], model)

    from rankfold.io.frames import dump_frame
    from rankfold.io.streams import writing
    from rankfold.ratings.lists import Lister
    from rankfold.ratings.model import RatingsModel
    from rankfold.ratings.serving import embeddings

    found = embeddings(Lister(RatingsModel.load(model, ratings=False), rank_by=rank_by))
    with ExitStack() as files:  # both appear, or neither
        for side, path, (ids, vectors) in (("user", users, found[:2]), ("item", items, found[2:])):
            if path:
                frame = frame_of({side: ids} | {f"v{at}": column for at, column in enumerate(vectors.T, 1)})
                dump_frame(frame, path, files.enter_context(writing(path)))
    say(f"Each vector has {found.item_vectors.shape[1]} numbers. {wrote(items, users)}")
