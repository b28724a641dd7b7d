"""The one judge: a choice between fits is made on observed cells that were hidden from them.

Hidden cells must be as hard to predict as the real gaps. A later fit is a trial, and replaces the earlier one only if
it `wins`. Commands and reports, of tables and of ratings, state errors by the same standards.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rankfold.base.arrays import Array

if TYPE_CHECKING:  # it loads SciPy, which a command that only states errors can do without
    from rankfold.data.entries.triplets import Triplets

HELPS = 0.98  # an error above this share of a simple rule's is no gain worth the name
LEVELS = (0.5, 0.8, 0.9, 0.95)  # of the intervals whose coverage is measured
_SHARE, _ENOUGH = 0.1, 20_000  # of the observed cells are hidden, but no more than this many
_MOST_FAVOURED = 3  # times the average, so that no slice loses most of what it has
_SPARSE = 0.05  # with a smaller share observed, a gap has no shape to speak of


def wins(trial: Array, incumbent: Array, groups: Array | None = None) -> bool:
    """Whether a trial's losses, on the same hidden cells, are lower than the incumbent's by over a standard error.

    Cells with the same number in `groups` err alike, as in one outage, and count as one observation.
    """
    gains = np.asarray(incumbent, float) - trial
    if groups is not None:
        gains = np.bincount(np.unique(groups, return_inverse=True)[1], gains)
    if len(gains) < 2 or not (unit := np.abs(gains).max()) < np.inf or not unit:
        return bool(np.isfinite(trial).all() and not np.isfinite(incumbent).all())
    return bool(np.mean(gains / unit) > np.std(gains / unit, ddof=1) / math.sqrt(len(gains)))


class Holdout(NamedTuple):
    """A matrix's entries, parted into those to fit and those to judge by. No row or column is left without any."""

    given: "Triplets"
    hidden: "Triplets"
    is_hidden: Array
    """For each of the original entries, so that weights can be parted alike."""
    groups: Array
    """Of the hidden entries, for `wins`."""

    @classmethod
    def of(cls, entries: "Triplets", rng: np.random.Generator) -> "Holdout":
        rows, cols, values, shape = entries
        if len(values) < _SPARSE * math.prod(shape):
            groups = np.arange(1, len(values) + 1) * (rng.random(len(values)) < _hidden_share(len(values)))
            groups *= _leaves_some((rows, cols), groups > 0)
        else:
            missing = np.ones(shape, bool)
            missing[rows, cols] = False
            groups = hide_like_gaps(missing, rng, evenly=True)[rows, cols]
        hidden = groups > 0
        return cls(entries.take(~hidden), entries.take(hidden), hidden, groups[hidden])


def hide_like_gaps(missing: Array, rng: np.random.Generator, *, evenly: bool = False, samples: int = 200) -> Array:
    """For an array with any number of axes: 0 where a cell is left alone, and elsewhere the number of its made gap.

    The made gaps are copies of the boxes of missing cells around `samples` of the real ones. They are put in the slices
    that the real ones favour, or `evenly` where every line must be judged.
    """
    shape, gaps = np.array(missing.shape), np.flatnonzero(missing)
    wanted = _hidden_share(missing.size - len(gaps)) * missing.size
    sampled = np.column_stack(np.unravel_index(rng.choice(gaps, samples if gaps.size else 0), missing.shape))
    others = [(*range(axis), *range(axis + 1, missing.ndim)) for axis in range(missing.ndim)]
    boxes = np.array([_box_around(cell, missing, others) for cell in sampled.tolist()], int).reshape(-1, missing.ndim)
    # Nothing predicts a slice that is missing whole, so its copies would tell no two fits apart.
    boxes = boxes[np.sum(boxes < shape, 1) > 1]
    kinds, counts = np.unique(boxes if len(boxes) else [np.ones_like(shape)], axis=0, return_counts=True)
    chances = [_chances(missing.mean(axes) * (not evenly)) for axes in others]
    groups, made = np.zeros(missing.shape, np.int32), 0
    for box, volume in zip(kinds, wanted * counts / counts.sum(), strict=True):
        while box.prod() > max(wanted / 4, 1):  # several copies must fit; an axis that is spanned is cut last
            box[np.argmax(np.where((box == shape) & (box > 1), 1.5, box))] //= 2
        copies = int(volume / box.prod() + rng.random())
        corners = np.array([rng.choice(len(along), copies, p=along) for along in chances]) - box[:, None] // 2
        cells = (corners[..., None] + np.indices(box).reshape(len(box), 1, -1)) % shape[:, None, None]
        groups[tuple(cells)] = made + 1 + np.arange(copies)[:, None]
        made += copies
    groups[missing] = 0
    unseen = missing | (groups > 0)
    for axes in others:
        groups *= ~unseen.all(axes, keepdims=True)
    return groups


def _hidden_share(n_observed: int) -> float:
    return min(_SHARE, _ENOUGH / max(n_observed, 1))


def _chances(missing_shares: Array) -> Array:
    """Of each slice, by its odds of a gap: hidden cells are then spread as the gaps are."""
    if not (odds := missing_shares / np.where(missing_shares < 1, 1 - missing_shares, np.inf)).any():
        odds = np.ones(len(odds))
    odds = odds.clip(max=_MOST_FAVOURED * odds.mean())
    return odds / odds.sum()


def _leaves_some(positions: tuple[Array, Array], hidden: Array) -> Array:
    rows, cols = (np.bincount(lines, ~hidden)[lines] > 0 for lines in positions)
    return rows & cols


def _box_around(cell: list[int], missing: Array, others: list[tuple[int, ...]]) -> list[int]:
    """The extents of a box of missing cells, stretched each time along the axis of which it then spans the most."""
    box, axes = [slice(at, at + 1) for at in cell], list(range(missing.ndim))

    def stretched(axis: int) -> tuple[float, int, slice]:
        line = missing[(*box[:axis], slice(None), *box[axis + 1 :])].all(others[axis]).tobytes() + b"\0"
        low, high = line.rfind(0, 0, cell[axis]) + 1, line.find(0, cell[axis])
        return (high - low) / (len(line) - 1), axis, slice(low, high)

    while axes:
        _, axis, box[axis] = max(map(stretched, axes))
        axes.remove(axis)
    return [side.stop - side.start for side in box]
