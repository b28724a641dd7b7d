"""How far a column's values go: where its scale evidently ends, and beyond what a value is wild."""

from dataclasses import dataclass

import numpy as np

from rankfold.base.arrays import Array

_SAMPLED_ROWS = 2048
_MASS_CELLS, _MASS_SHARE = 5, 0.02  # so many values at a column's extreme are a point mass
_SCALE_STEPS, _SCALE_REPEATS = 21, 10  # the most steps of a scale, and the fewest values for each on average
_TAIL, _FEWEST_IN_TAIL = 24, 10  # the values from which a tail's index is estimated
_WILD_CELLS, _WILD_SHARE = 5, 0.02  # more values than both are a group, however far out
# The farthest value of a tail of index γ is exp(8γ) times as far out as the next with a chance of exp(-8).
_SURPRISE, _LEAST_RATIO = 8, 4


def extremes(values: Array) -> Array:
    """Each column's least value, and its greatest; NaN if it has none."""
    fold = min(1024 // max(1, values.shape[1]), len(values)) if values.flags.c_contiguous else 0
    if fold < 4:
        return np.array([end.reduce(values, initial=np.nan) for end in (np.fmin, np.fmax)])
    # NumPy pays for each row, so several are laid end to end.
    body, rest = np.split(values, [len(values) - len(values) % fold])
    parts = (end.reduce(body.reshape(len(body) // fold, -1)).reshape(fold, -1) for end in (np.fmin, np.fmax))
    ends = np.vstack([*parts, rest])
    return np.array([np.fmin.reduce(ends), np.fmax.reduce(ends)])


def evident_bounds(values: Array) -> tuple[Array, Array]:
    """For each column: the ends of a scale with few steps, a point mass at an end, or a sign that never changes."""
    (least, most), counts = extremes(values), len(values) - np.isnan(values).sum(0)
    is_scale = (counts >= 2 * _SCALE_REPEATS) & (_n_distinct(values[:48]) <= _SCALE_STEPS)
    steps = _n_distinct(_sample(values)[:, is_scale])
    is_scale[is_scale] = (steps <= _SCALE_STEPS) & (_SCALE_REPEATS * steps <= counts[is_scale])

    def end(extreme: Array, side: int) -> Array:
        is_mass = (values == extreme).sum(0) >= np.maximum(_MASS_CELLS, _MASS_SHARE * counts)
        exact = extreme.astype(str).astype(float) if extreme.dtype == np.float32 else extreme  # 9.9, not 9.8999996
        return np.where((is_scale | is_mass) & (most > least), exact, np.where(side * extreme <= 0, 0.0, side * np.inf))

    return end(least, -1), end(most, 1)


@dataclass(frozen=True)
class Fences:
    """Beyond these a value is wild: so far past all others that the column's own tail cannot explain it.

    They are NaN for a column with too few values to tell.
    """

    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array) -> "Fences":
        ordered = np.sort(_sample(values).T.astype(float, order="C"))
        counts, cols = (ordered == ordered).sum(1), np.arange(len(ordered))
        median, most = ordered[cols, counts // 2], np.maximum(_WILD_CELLS, _WILD_SHARE * counts).clip(max=counts // 10)
        width = int(most.max(initial=0)) + 1
        with np.errstate(all="ignore"):
            distances = -np.sort(-abs(ordered - median[:, None]))[:, : width + _TAIL]
            # Were the first k wild, the k-th of these would be the farthest that a sound value may lie.
            farthest = distances[:, :width] * np.maximum(
                np.exp(_SURPRISE * tail_indices(distances, width)), _LEAST_RATIO
            )
            is_cut = (distances[:, : width - 1] > farthest[:, 1:]) & (np.arange(width - 1) < most[:, None])
            radius = farthest[cols, (is_cut * np.arange(1, width)).max(1, initial=0)]
            return cls(median - radius, median + radius)

    def wild(self, values: Array) -> Array:
        return (values < self.low) | (values > self.high)

    def tamed(self, values: Array, *, lone: bool = False) -> Array:
        """With NaN for each wild value, or each that is `lone` in its row. The same array if there is none."""
        if not (wild := self.wild(values)).any():
            return values
        return np.where(wild & (wild.sum(1, keepdims=True) == 1) if lone else wild, np.nan, values)


def tail_indices(distances: Array, count: int = 1) -> Array:
    """Hill's estimates for rows of falling distances: from the first on, from the second on, and so on.

    About 0.2 for a normal tail, and 1 for Cauchy's. NaN where too few distances are positive.
    """
    logs = np.log(np.where(distances > 0, distances, np.nan))
    starts, sums = np.arange(count), np.cumsum(np.pad(logs, ((0, 0), (1, 0))), axis=1)
    lasts = np.minimum(starts + _TAIL, (logs == logs).sum(1, keepdims=True) - 1).clip(0)
    sizes = np.where(lasts - starts >= _FEWEST_IN_TAIL, lasts - starts, np.nan)
    return (np.take_along_axis(sums, lasts, 1) - sums[:, :count]) / sizes - np.take_along_axis(logs, lasts, 1)


def _sample(values: Array) -> Array:
    return values[:: 1 + len(values) // _SAMPLED_ROWS]


def _n_distinct(values: Array) -> Array:
    ordered = np.sort(values, axis=0)
    return (ordered[1:] > ordered[:-1]).sum(0) + 1
