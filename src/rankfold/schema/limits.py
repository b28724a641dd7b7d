"""How far a column's values go: where its scale evidently ends, and beyond what a value is wild."""

from dataclasses import dataclass

import numpy as np

from rankfold.base.arrays import Array
from rankfold.kernels.threads import slices

_SAMPLED_ROWS = _CACHED_COLUMNS = 2048
_MASS_CELLS, _MASS_SHARE = 5, 0.02  # so many values at a column's extreme are a point mass
_SCALE_STEPS, _SCALE_REPEATS = 21, 10  # the most steps of a scale, and the fewest values for each on average
_TAIL, _FEWEST_IN_TAIL = 24, 10  # the values from which a tail's index is estimated
_WILD_CELLS, _WILD_SHARE = 5, 0.02  # more values than both are a group, however far out
# The farthest value of a tail of index γ is exp(8γ) times as far out as the next with a chance of exp(-8).
_SURPRISE, _LEAST_RATIO = 8, 3
_DOUBTED_RATIO, _WITNESSES = 1.4, 8  # past a gap so wide, a value is compared with so many cells of its row
_LEAST_VARIANCE, _MOST_UNEXPLAINED = 0.02, 0.2  # as shares of a column's variance
WIDEST_TABLE = 256  # a matrix with more columns holds pixels or spectra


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
    """Beyond these a value is wild: past all others, and farther than the column's tail or its own row can explain.

    They are NaN for a column with too few values to tell.
    """

    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array) -> "Fences":
        with np.errstate(all="ignore"):
            sample = _sample(values)
            parts = (_radii(sample[:, cols].astype(float)) for cols in slices(sample.shape[1], _CACHED_COLUMNS))
            median, radius, doubted = map(np.concatenate, zip(*parts, strict=True))
            if 1 < len(median) <= WIDEST_TABLE and (doubted < radius).any():
                radius = np.minimum(radius, _contradicted(sample - median, doubted))
            return cls(median - radius, median + radius)

    def wild(self, values: Array) -> Array:
        return (values < self.low) | (values > self.high)

    def tamed(self, values: Array, *, lone: bool = False) -> Array:
        """With NaN for each wild value, or each that is `lone` in its row. The same array if there is none."""
        if not (wild := self.wild(values)).any():
            return values
        return np.where(wild & (wild.sum(1, keepdims=True) == 1) if lone else wild, np.nan, values)


def _radii(values: Array, offset: float = 1.5) -> tuple[Array, Array, Array]:
    """Each column's median; how far its tail can reach; and how far it runs before a wide gap, if it has one."""
    ordered = np.sort(values.T.copy())
    counts, cols = (ordered == ordered).sum(1), np.arange(len(ordered))
    median, most = ordered[cols, counts // 2], np.maximum(_WILD_CELLS, _WILD_SHARE * counts).clip(max=counts // 10)
    width, distances = int(most.max(initial=0)) + 1, -np.sort(-abs(ordered - median[:, None]))
    # A short column's tail reaches down to its median, and measured from there any tail would seem a long one.
    shift = offset * distances[cols, (distances > 0).sum(1) // 2]
    distances = distances[:, : width + _TAIL]
    distances = np.where(distances > 0, distances + shift[:, None], np.nan)

    def cut(ratios: Array | float) -> tuple[Array, Array]:
        """Were the first k wild, the k-th of `farthest` would be the farthest that a sound value may lie."""
        farthest = distances[:, :width] * ratios
        is_cut = (distances[:, : width - 1] > farthest[:, 1:]) & (np.arange(width - 1) < most[:, None])
        return farthest[cols, (is_cut * np.arange(1, width)).max(1, initial=0)] - shift, is_cut.any(1)

    radius = cut(np.maximum(np.exp(_SURPRISE * _tail_indices(distances, width)), _LEAST_RATIO))[0]
    doubted, has_gap = cut(_DOUBTED_RATIO)
    return median, radius, np.where(has_gap, doubted, np.inf)


def _contradicted(centred: Array, doubted: Array) -> Array:
    """The distance from which a column's `doubted` values are wild as residuals, given the columns most like it."""
    is_doubted, found = abs(centred) > doubted, np.full(len(doubted), np.inf)
    is_sound = ~np.isnan(centred) & ~is_doubted
    scores = centred - np.sum(centred, 0, where=is_sound) / is_sound.sum(0)
    scores /= np.sqrt(np.sum(scores**2, 0, where=is_sound) / is_sound.sum(0))
    sound = np.where(is_sound := is_sound & np.isfinite(scores), scores, 0)
    squares = (sound**2).T @ is_sound
    correlations = np.nan_to_num(sound.T @ sound / np.sqrt(squares * squares.T))
    for col in np.flatnonzero(is_doubted.any(0)):
        near = np.argsort(np.where(np.arange(len(found)) == col, -2, -abs(correlations[col])))[: _WITNESSES + 1]
        variances, axes = np.linalg.eigh(correlations[np.ix_(near, near)])
        if (axes[0] ** 2 / variances.clip(_LEAST_VARIANCE)).sum() < 1 / _MOST_UNEXPLAINED:
            continue
        covariance = axes * variances.clip(_LEAST_VARIANCE) @ axes.T
        rows = np.flatnonzero(is_doubted[:, col] | (np.arange(len(sound)) % (1 + len(sound) // 256) == 0))
        given = np.isfinite(witnesses := scores[np.ix_(rows, near[1:])])
        systems = np.where(given[:, None] & given[..., None], covariance[1:, 1:], np.eye(len(near) - 1))
        slopes = np.linalg.solve(systems, (given * covariance[0, 1:])[..., None])[..., 0]
        own, expected = scores[rows, col], np.sum(slopes * witnesses, 1, where=given)
        unexplained = covariance[0, 0] - slopes @ covariance[0, 1:]
        residuals = (own - expected) / np.sqrt(unexplained)
        median, radius, _ = _radii(residuals[:, None], offset=3)  # these are nearer to normal
        is_wild = (abs(residuals - median) > radius) & (expected / own < 0.5) & (unexplained < _MOST_UNEXPLAINED)
        distances = abs(centred[rows, col])
        is_wild &= distances > np.fmax.reduce(distances[~is_wild], initial=doubted[col])
        found[col] = distances[is_wild].min(initial=np.inf) * 0.999
    return found


def _tail_indices(distances: Array, count: int) -> Array:
    """Hill's estimates for rows of falling distances: from the first on, from the second on, and so on.

    About 0.1 for a normal tail, and 1 for Cauchy's. NaN where too few distances are known.
    """
    logs = np.log(distances)
    starts, sums = np.arange(count), np.cumsum(np.pad(logs, ((0, 0), (1, 0))), axis=1)
    lasts = np.minimum(starts + _TAIL, (logs == logs).sum(1, keepdims=True) - 1).clip(0)
    sizes = np.where(lasts - starts >= _FEWEST_IN_TAIL, lasts - starts, np.nan)
    return (np.take_along_axis(sums, lasts, 1) - sums[:, :count]) / sizes - np.take_along_axis(logs, lasts, 1)


def _sample(values: Array) -> Array:
    return values[:: 1 + len(values) // _SAMPLED_ROWS]


def _n_distinct(values: Array) -> Array:
    ordered = np.sort(values, axis=0)
    return (ordered[1:] > ordered[:-1]).sum(0) + 1
