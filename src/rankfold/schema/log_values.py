"""What a log's values are, told from their counts, which are the same however the log was cut up to be read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.codes import as_codes, find_codes, refuse_codes
from rankfold.schema.limits import Fences, evident_bounds

FEEDBACK = RATINGS, AMOUNTS, CLICKS = "ratings", "amounts", "clicks"
LARGEST_RATING = 1e100  # variances must stay finite
_LONG_LOG = 2_000_000
_EXACT_ENDS, _MIDDLE_LEVELS, _SAMPLE = 256, 2048, 20_000
_FEWEST_STEPS, _MOST_STEPS = 3, 21  # of a rating scale
_PILE = 0.02  # a share of the ratings that is no accident
# The lowest step of a real scale has at most some three times the ratings of the next, or more if both are rare.
_SPIKE, _RARE_SPIKE = 3, 8
_FEWEST_TO_COMPARE = 10
_RETURNS = 0.05  # the most negative values that amounts have, as returned goods
_TOP_STEP = 0.03  # the least share of ratings at the top of a scale; the 99th percentile of counts has fewer


class ValueCounts(NamedTuple):
    """Rising values, and how often each occurs. Of very many, the middle ones stand for their neighbours too."""

    levels: Array = np.empty(0, np.float32)
    counts: Array = np.empty(0, np.int64)

    @classmethod
    def of(cls, values: Array) -> "ValueCounts":
        return cls(*np.unique(values, return_counts=True)).thinned()

    def joined(self, other: "ValueCounts") -> "ValueCounts":
        levels, places = np.unique(np.r_[self.levels, other.levels], return_inverse=True)
        return ValueCounts(levels, np.bincount(places, np.r_[self.counts, other.counts]).astype(np.int64)).thinned()

    def thinned(self) -> "ValueCounts":
        if (n := len(self.levels)) <= 2 * _EXACT_ENDS + _MIDDLE_LEVELS:
            return self
        middle = np.linspace(_EXACT_ENDS, n - _EXACT_ENDS, _MIDDLE_LEVELS, endpoint=False, dtype=int)
        starts = np.r_[:_EXACT_ENDS, middle, n - _EXACT_ENDS : n]
        return ValueCounts(self.levels[starts], np.add.reduceat(self.counts, starts))

    def where(self, chosen: Array) -> "ValueCounts":
        return ValueCounts(self.levels[chosen], self.counts[chosen])

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def sample(self) -> Array:
        """A column in proportion, in which rare values keep a few copies."""
        copies = np.maximum(self.counts * min(_SAMPLE / self.total, 1), np.minimum(self.counts, 3))
        return self.levels.repeat(copies.round().astype(int))[:, None]

    def bounds(self) -> tuple[float, float]:
        low, high = evident_bounds(self.sample())
        return float(low[0]), float(high[0])

    def liked(self) -> float:
        """Above it a rating is a liking: halfway between the two values that lie on either side of the mean."""
        above = np.searchsorted(self.levels, np.average(self.levels, weights=self.counts))
        return float(np.mean(self.levels[above - 1 : above + 1], dtype=float)) if above else float(self.levels[0]) - 1

    def dtype(self) -> np.dtype[np.floating]:
        """float32 if that loses nothing, or if the log is long and no value moves by a millionth of their deviation."""
        if self.levels.dtype == np.float32 or self.total < _LONG_LOG:
            return self.levels.dtype
        is_narrow = 1e-20 < abs(self.levels).max() < min(16 * self.sample().std(), 1e20)
        return np.dtype(np.float32 if is_narrow else np.float64)


def as_ratings(values: Any, missing: Sequence[str] = ()) -> Array:
    """A flat float32 or float64 array, with NaN where there is no rating or one of the `missing` words."""
    column = np.asarray(values) if hasattr(values, "dtype") else np.array(values, object)
    if column.ndim != 1 or column.dtype.kind not in "fiubOUT":
        raise InputError(
            f"The ratings must be a flat list of real numbers; got {column.dtype} of shape {column.shape}."
        )
    if np.ma.isMaskedArray(values):
        column = np.where(values.mask, np.nan, column)
    if column.dtype.kind in "OUT" and (missing or hasattr(values, "isna")):
        column = np.where(np.isin(column.astype(str), [*missing, "<NA>"]), np.nan, column.astype(object))
    try:
        column = column if column.dtype == np.float32 else column.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        at = next(at for at, value in enumerate(column) if not _is_number(value))
        raise InputError(f"The rating at position {at} is {column[at]!r}. Make it a number, or NaN for none.") from None
    if (infinite := np.isinf(column)).any():
        raise InputError(f"The rating at position {infinite.argmax()} is infinite. Correct it, or drop its row.")
    return column


def _is_number(value: Any) -> bool:
    try:
        return np.ndim(np.float64(value)) == 0
    except (TypeError, ValueError):
        return False


def narrowed(values: Array) -> Array:
    """As float32, where that loses nothing."""
    with np.errstate(over="ignore"):
        return short if np.array_equal(short := values.astype(np.float32, copy=False), values) else values


def feedback_of(found: ValueCounts, named: str | None) -> str:
    """Amounts pile up at their least and thin out above it, while ratings fill a scale. The name breaks a tie."""
    if len(found.levels) == 1:
        return CLICKS
    at = _not_rated(*found)  # a code would pass for the tail, or for the pile
    codes = [*find_codes(found.sample()), *([] if at is None else [found.levels[at]])]
    levels, counts = found.where(~np.isin(found.levels, codes))
    if len(levels) < 2 or counts[levels < 0].sum() > _RETURNS * counts.sum():
        return RATINGS
    if len(levels) == 2 or counts.sum() < 2 * _FEWEST_TO_COMPARE:  # such as no and yes
        return named or (AMOUNTS if levels[0] == 1 and counts[0] > 0.9 * counts.sum() else RATINGS)
    shares = counts.cumsum() / counts.sum()
    low, middle, high = levels[np.searchsorted(shares, [0.01, 0.5, 0.99])].astype(float)
    is_step = counts[levels == high][0] > _TOP_STEP * counts.sum()
    is_mostly_one = low <= 1 and counts[levels <= low].sum() > 0.6 * counts.sum()
    if is_mostly_one or (high - middle >= 2 * (middle - low) and not is_step):
        return AMOUNTS
    return AMOUNTS if named == AMOUNTS and 2 * (high - middle) >= middle - low else RATINGS


def check_ratings(found: ValueCounts, earlier: ValueCounts, told: Sequence[str], place: str, flags: bool) -> None:
    """Refuse codes for "not rated", and ratings on another scale than the `earlier` ones that they are to join."""
    levels, counts = pooled = earlier.joined(found)
    if "all" in told:
        return
    keep = np.r_[as_codes(told), earlier.levels]
    ends = dict(zip(levels[[0, -1]].tolist(), counts[[0, -1]].tolist(), strict=True))
    refuse_codes(pooled.sample(), keep.tolist(), lambda *_: place, ends, flags=flags)
    low, high = tame_range(pooled, ValueCounts(), ())
    levels, counts = pooled.where((low <= levels) & (levels <= high))
    if (at := _not_rated(levels, counts)) is not None and levels[at] not in keep:
        code, spelled = f"{levels[at]:g}", "--" * flags
        raise InputError(
            f'{place} holds {code} in {counts[at]:,} rows, which looks like a code for "not rated": it stands apart '
            f"from the other ratings. Add {spelled}missing={code} to leave them out, or {spelled}keep={code} if it is "
            "a rating."
        )
    if earlier.total >= 5 * _FEWEST_TO_COMPARE:
        low, high = earlier.levels[[0, -1]]
        outside = found.counts[((found.levels < low) | (found.levels > high)) & ~np.isin(found.levels, keep)].sum()
        if outside >= max(_FEWEST_TO_COMPARE, found.total / 5):
            raise InputError(
                f"{place} runs from {found.levels[0]:g} to {found.levels[-1]:g}, and the model's ratings from {low:g} "
                f"to {high:g}. Put the new ones on that scale, or fit all of them afresh."
            )


def tame_range(found: ValueCounts, earlier: ValueCounts, told: Sequence[str]) -> tuple[float, float]:
    """Outside it a value is wild. A scale with few steps ends where `_end_of_scale` says."""
    (levels, counts), kept = (pooled := earlier.joined(found)), np.r_[as_codes(told), earlier.levels]
    if "all" in told:
        return -np.inf, np.inf
    first, last = np.searchsorted(counts.cumsum(), np.array([_PILE, 1 - _PILE]) * pooled.total)
    if _FEWEST_STEPS <= last - first + 1 <= _MOST_STEPS and pooled.total >= 1 / _PILE:
        step, span = np.diff(levels[first : last + 1]).max(), levels[last] - levels[first]
        low = _end_of_scale(levels[first::-1], counts[first::-1], np.inf, span)  # low ratings are often rare
        high = _end_of_scale(levels[last:], counts[last:], step, span)
    else:
        fences = Fences.of(pooled.sample())
        low, high = np.fmin(fences.low[0], levels[first]), np.fmax(fences.high[0], levels[last])
        if np.isnan(fences.low[0]):
            return -np.inf, np.inf
    # Only the ends are counted exactly, and more wild values than that are a group.
    low, high = min(low, levels[:_EXACT_ENDS][-1]), max(high, levels[-_EXACT_ENDS:][0])
    return float(np.fmin.reduce(kept, initial=low)), float(np.fmax.reduce(kept, initial=high))


def _end_of_scale(levels: Array, counts: Array, step: float, span: float) -> float:
    """Going outwards, before a gap wider than the scale so far, or a skipped step with next to nothing beyond it."""
    gaps, beyond = abs(np.diff(levels)), counts[::-1].cumsum()[::-1][1:]
    is_skipped = (gaps > 1.5 * step) & (beyond < _PILE * counts[:-1])
    return levels[np.argmax(np.r_[is_skipped | (gaps > span + gaps.cumsum() - gaps), True])]


def _not_rated(levels: Array, counts: Array) -> int | None:
    """An end of a scale with many ratings, if it is farther from the rest than they span, or a spike at 0.

    Or the one negative step of a scale that goes much further up, such as -1 below 0 to 10; or a top that skips a step.
    """
    if not _FEWEST_STEPS < len(levels) <= _MOST_STEPS + 1:
        return None
    is_pile = counts >= max(_PILE * counts.sum(), _FEWEST_TO_COMPARE)
    ratio = _SPIKE if counts[0] > counts.sum() / 10 else _RARE_SPIKE
    is_spike = levels[0] == 0 and ratio * counts[1] < counts[0] and 2 * counts[1] < counts[2:].max()
    is_lone_negative = levels[0] < 0 <= levels[1] and levels[-1] > -3 * levels[0]
    if is_pile[0] and (is_spike or is_lone_negative or levels[1] - levels[0] > levels[-1] - levels[1]):
        return 0
    *steps, gap = np.diff(levels)
    is_even = len(steps) >= _FEWEST_STEPS and np.allclose(steps, steps[0])
    return -1 if is_pile[-1] and gap > (1.5 * steps[0] if is_even else sum(steps)) else None
