"""The flags of `fit` that say where the ratings are held and where its state is kept (docs/scale.md)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rankfold.cli.console import check_output, say
from rankfold.errors import InputError

if TYPE_CHECKING:
    from rankfold.completion.checkpoint import Checkpoint
    from rankfold.io.options import ReadOptions
    from rankfold.ratings.log import Log

Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Stay within this, such as 2GB, by keeping the ratings on disk if need be.")
]
Scratch = Annotated[
    Path | None, Option(metavar="FOLDER", help="For ratings that are kept on disk; by default, the model's folder.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Fit on the Dask cluster of this scheduler.")]
Workers = Annotated[int | None, Option(min=1, metavar="N", help="Fit on a Dask cluster started on this machine.")]
CheckpointFile = Annotated[
    Path | None, Option(metavar="FILE", help="Keep the state here, so that the same command resumes a killed fit.")
]
Lists = Annotated[
    int | None,
    Option(
        min=1, metavar="N", help="Make -o a folder, where a cluster's workers write users' vectors and N best items."
    ),
]
IN_FOLDER = "Every user is in users/ and lists/. model.npz serves new users and similar items, and knows few users."
RATINGS_STAY = (
    "The ratings stay on the cluster, so give their file to `recommend --exclude` to leave rated items out of lists. "
    "--store-ratings would save them beside the model."
)


@dataclass(frozen=True)
class Placement:
    memory: str | None
    scratch: Path
    scheduler: str | None
    workers: int | None
    in_memory_for: str | None
    """A flag that was given, and that needs the ratings in memory."""

    def __post_init__(self) -> None:
        flags = {"--memory": self.memory, "--scheduler": self.scheduler, "--workers": self.workers}
        given = [flag for flag, value in flags.items() if value is not None]
        if len(given := [self.in_memory_for, *given] if self.in_memory_for else given) > 1:
            raise InputError(
                f"{given[0]} and {given[1]} cannot be combined: the ratings are either in memory (as --add-to, "
                "features and a GPU need), on disk or on one cluster. Give one of them."
            )

    @property
    def on_cluster(self) -> bool:
        return self.scheduler is not None or self.workers is not None

    def check_lists(self, folder: Path, needing_users: dict[str, object]) -> None:
        if not self.on_cluster:
            raise InputError("--lists is for a cluster. Give --scheduler or --workers, or fit and then `recommend`.")
        if flag := next((flag for flag, given in needing_users.items() if given), None):
            raise InputError(f"{flag} needs every user here, and --lists leaves them on the workers. Give one of them.")
        from rankfold.ratings.scale.folder import check_folder

        check_folder(folder)

    def read(
        self, resources: ExitStack, path: Path, options: "ReadOptions", sampled: bool, **columns: Any
    ) -> "Log | None":
        """The ratings in shards, or None if they belong in memory. A cluster stays until `resources` is closed."""
        if self.in_memory_for:
            return None
        if self.on_cluster:
            from rankfold.ratings.scale import cluster, connection

            start = (
                connection.local_cluster(self.workers) if self.workers else connection.connected(str(self.scheduler))
            )
            client = resources.enter_context(connection.kept_awake(resources.enter_context(start)))
            return cluster.read_files(client, path, options, sampled=sampled, **columns)

        from rankfold.ratings.scale import budget

        memory = budget.default_memory() if self.memory is None else budget.parse_size(self.memory)
        if self.memory:
            budget.check_floor(memory)
        n_ratings = budget.estimate_ratings(path)
        if (self.memory is None) if n_ratings is None else budget.fits_in_memory(n_ratings, memory):
            return None

        from rankfold.ratings.scale.out_of_core import Workshop, read_out_of_core

        say(f"The ratings are kept on disk, to stay within {budget.readable(memory)}.")
        return read_out_of_core(path, options, Workshop.within(memory, self.scratch), **columns)


def check_checkpoint(path: Path | None, *others: Path | None) -> None:
    if path is not None:
        check_output((path, "checkpoint"))
        if {path.resolve(), _second(path).resolve()} & {other.resolve() for other in others if other}:
            raise InputError(
                f"The checkpoint {path} is removed at the end, so it needs a file of its own. Name another."
            )


def _second(path: Path) -> Path:
    return path.parent / f"{path.name}.final"


@contextmanager
def checkpoints(path: Path | None) -> Iterator[tuple["Checkpoint | None", "Checkpoint | None"]]:
    """One for the first solve and one for the second. Both are removed if the block ends well."""
    if path is None:
        yield None, None
        return
    from rankfold.completion.checkpoint import Checkpoint

    second = _second(path)
    if not path.exists():  # deleting the file that the user named starts afresh
        second.unlink(missing_ok=True)
    yield Checkpoint(path, keep=True), Checkpoint(second, keep=True)
    for file in (second, path):
        file.unlink(missing_ok=True)
