"""`rankfold.load`: a saved fit, of whichever kind."""

from rankfold.base.archive import read_archive
from rankfold.base.atomic import PathLike
from rankfold.core.array_fit import ArrayFit
from rankfold.core.fit import Fit


def load(path: PathLike) -> Fit | ArrayFit:
    """Read the fit in a file written by `Fit.save`, `ArrayFit.save`, `Recommender.save` or `rankfold fit`."""
    with read_archive(path, "fit", "recommender") as arrays:
        return (ArrayFit if "miss_quantiles" in arrays else Fit).from_arrays(arrays)
