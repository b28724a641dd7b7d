"""Problems with a known answer, for experiments, tests and benchmarks."""

import numpy as np
import scipy.sparse

from rankfold.base.arrays import Array
from rankfold.data.problem import degrees_of_freedom


def low_rank(shape: tuple[int, int], rank: int, kappa: float, rng: np.random.Generator, *, psd: bool = False) -> Array:
    """Random singular vectors, and singular values falling geometrically from 1 to 1/kappa."""
    left, right = (np.linalg.qr(rng.standard_normal((length, rank)))[0] for length in shape)
    return (left * np.geomspace(1, 1 / kappa, rank)) @ (left if psd else right).T


def sample_entries(matrix: Array, rank: int, oversampling: float, rng: np.random.Generator) -> scipy.sparse.coo_array:
    """`oversampling` times the degrees of freedom at random, topped up so that each row and column exceeds `rank`."""
    seen = np.zeros(matrix.shape, bool)
    count = min(int(oversampling * degrees_of_freedom(matrix.shape, rank)), matrix.size)
    seen.flat[rng.choice(matrix.size, count, replace=False)] = True
    for lines in (seen, seen.T):
        for short in np.flatnonzero(lines.sum(1) <= rank):
            lines[short, rng.permutation(np.flatnonzero(~lines[short]))[: rank + 1 - lines[short].sum()]] = True
    return scipy.sparse.coo_array((matrix[seen], np.nonzero(seen)), shape=matrix.shape)


def ratings(users: int, items: int, draws: int, rng: np.random.Generator, rank: int = 20) -> scipy.sparse.coo_array:
    """Ratings in shuffled order, with log-normal activity, biases, a decaying spectrum and noise of deviation 0.75."""
    activity = rng.lognormal(0, 1, users), rng.lognormal(0, 1.5, items)
    who, what = (rng.choice(len(weight), draws, p=weight / weight.sum()) for weight in activity)
    rows, cols = (part.astype(np.int32) for part in np.divmod(rng.permutation(np.unique(who * items + what)), items))
    values = rng.normal(3.5, 0.75, len(rows)) + rng.normal(0, 0.4, users)[rows] + rng.normal(0, 0.4, items)[cols]
    spectrum = 1 / np.arange(1, rank + 1)
    for variance in 0.3 * spectrum / spectrum.sum():
        values += rng.normal(0, np.sqrt(variance), users)[rows] * rng.standard_normal(items)[cols]
    return scipy.sparse.coo_array((values.astype(np.float32), (rows, cols)), shape=(users, items))


def relative_error(estimate: Array, truth: Array) -> float:
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))
