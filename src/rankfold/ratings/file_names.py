"""The kinds and names of a model's files, which a command needs before it imports anything heavy."""

from pathlib import Path

from rankfold.base.atomic import PathLike

MODEL, HISTORY = "recommender", "history"


def history_path(model: PathLike) -> Path:
    """`model.history.npz` for `model.npz`. A link's history is beside its target."""
    path = Path(model).resolve() if Path(model).is_symlink() else Path(model)
    return path.parent / f"{path.stem}.history{path.suffix}"
