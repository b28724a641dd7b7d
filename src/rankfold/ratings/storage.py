"""The members that a model file adds to a fit's, and the checks without which a damaged file could mislead a query."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import scipy

from rankfold.base.archive import Streamed
from rankfold.base.arrays import Array
from rankfold.core.fit import Fit
from rankfold.ratings.log import LARGEST_RATING, compressed

if TYPE_CHECKING:
    from rankfold.data.entries.sharded import ShardedMatrix

_CSR_PARTS = ("data", "indices", "indptr")
RATINGS_MEMBERS = tuple(f"ratings_{part}" for part in _CSR_PARTS)
_LARGEST_FACTOR = 1e60  # room above the root of the largest rating; a product's square is still finite


def ratings_to_arrays(ratings: "scipy.sparse.csr_array | ShardedMatrix | None") -> dict[str, Array | Streamed]:
    if ratings is not None and not isinstance(ratings, scipy.sparse.csr_array):
        from rankfold.data.entries.sharded import row_blocks

        index, blocks = np.dtype(scipy.sparse.get_index_dtype(maxval=ratings.nnz)), row_blocks(ratings)
        return {
            "ratings_data": Streamed(ratings.dtype, ratings.nnz, (ratings[rows].data for rows in blocks)),
            "ratings_indices": Streamed(index, ratings.nnz, (ratings[rows].indices for rows in blocks)),
            "ratings_indptr": ratings.indptr.astype(index),
        }
    return {} if ratings is None else {f"ratings_{part}": getattr(ratings, part) for part in _CSR_PARTS}


def ratings_from_arrays(arrays: Mapping[str, Array], shape: tuple[int, int]) -> "scipy.sparse.csr_array | None":
    """SciPy's own check passes some offsets that would send a kernel out of bounds."""
    if not any(name.startswith("ratings_") for name in arrays):
        return None
    values, index, offsets = (arrays[name] for name in RATINGS_MEMBERS)
    _check("ratings_data", values, "f", -LARGEST_RATING, LARGEST_RATING)
    _check("ratings_indices", index, "i", 0, shape[1] - 1)
    _check("ratings_indptr", offsets, "i", 0, len(values))
    _check("ratings_indptr", np.diff(offsets), "i", 0, len(values))
    ratings = compressed(values, index, offsets, shape)
    if ratings.nnz != len(values) or not ratings.has_canonical_format:
        raise ValueError("its ratings are out of order")
    return ratings


def bounds_from_array(bounds: Array) -> tuple[float, float]:
    low, high = map(float, bounds.astype(float, casting="equiv").reshape(2))
    if not (low <= high and low < np.inf and high > -np.inf):
        raise ValueError("its bounds are out of order")
    return low, high


def check_fit(fit: Fit) -> None:
    if not 0 < min(fit.shape) >= fit.left.shape[1]:
        raise ValueError("its factors are empty, or wider than they are long")
    for factor in (fit.left, fit.right, *(prior.mean for prior in fit.priors or ())):
        _check("a factor", factor.ravel(), "f", -_LARGEST_FACTOR, _LARGEST_FACTOR)
    for _, covariance in fit.priors or ():
        _check("a prior", covariance.ravel(), "f", -(_LARGEST_FACTOR**2), _LARGEST_FACTOR**2)
        sizes = np.sqrt(np.diag(covariance).clip(0))
        if (np.abs(covariance) > 1.01 * np.outer(sizes, sizes)).any():
            raise ValueError("a prior is no covariance")
    for counts, most in zip(fit.counts or (), fit.shape[::-1], strict=False):
        _check("a count", counts, "i", 0, most)
    _check("noise", np.array([fit.noise]), "f", 0, _LARGEST_FACTOR**2)


def _check(name: str, values: Array, kind: str, low: float, high: float) -> None:
    if values.ndim != 1 or values.dtype not in (f"{kind}4", f"{kind}8"):
        raise ValueError(f"{name} has the wrong shape or type")
    if values.size and not (low <= values.min().item() and values.max().item() <= high):
        raise ValueError(f"{name} is out of range")
