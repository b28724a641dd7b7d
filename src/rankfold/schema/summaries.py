"""Rows that sum up the others, and so are no observations.

A label only says which statistic to look for. The row is a summary if its values are that statistic of the rows above
it, or of those since the last summary, or of those below it. So a firm may be called Total, and a grade Average.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import polars as pl

from rankfold.base.arrays import Array

# Distances from a statistic, as shares of an ordinary row's distance from it.
_EQUAL = 0.03  # what rounding leaves
_NEAR = 1 / 3  # what weights, and cells that were blanked later, leave
_ROWS_TO_SHOW_SPREAD = 10


class _ColumnMoments:
    def __init__(self) -> None:
        self.count = self.sum = self.squares = np.zeros(1)
        self.low = self.high = np.full(1, np.nan)

    @classmethod
    def of(cls, values: Array) -> "_ColumnMoments":
        found, is_given = cls(), np.isfinite(values)
        given = np.where(is_given, values, 0)
        found.count, found.sum, found.squares = is_given.sum(0), given.sum(0), np.einsum("ij,ij->j", given, given)
        found.low, found.high = (end.reduce(values, initial=np.nan) for end in (np.fmin, np.fmax))
        return found

    def add(self, more: "_ColumnMoments") -> None:
        self.count, self.sum, self.squares = self.count + more.count, self.sum + more.sum, self.squares + more.squares
        self.low, self.high = np.fmin(self.low, more.low), np.fmax(self.high, more.high)

    @property
    def mean(self) -> Array:
        return self.sum / self.count

    @property
    def deviation(self) -> Array:
        return np.sqrt(np.maximum(self.squares - self.sum * self.mean, 0) / np.maximum(self.count - 1, 1))

    def are_summed_by(self, row: Array) -> bool:
        """As AutoSum leaves a row: with no label to go by, every cell must be its column's sum."""
        if self.count.max() < 5:
            return False
        given, largest = np.isfinite(row), np.fmax(-self.low, self.high)
        return np.allclose(self.sum[given], row[given], rtol=1e-3, atol=0) and bool((abs(row) > 2 * largest).any())


_STATISTICS: dict[str, Callable[[_ColumnMoments], Array]] = {
    r"(?:grand |sub[ -]?)?(?:totals?|totale|sum|summe|gesamt)": lambda moments: moments.sum,
    r"(?:grand )?(?:average|mean)|avg\.?|mittelwert": lambda moments: moments.mean,
    r"st(?:d|andard)?\.? ?dev(?:\.|iation)?|s\.?d\.?|std": lambda moments: moments.deviation,
    r"min|minimum": lambda moments: moments.low,
    r"max|maximum": lambda moments: moments.high,
    r"n|count": lambda moments: moments.count,
}
_UNCHECKED = r"median|sem?|%? ?(?:cv|rsd) ?%?|variance|range"  # these go with the summaries beside them
_NEVER_ALONE = r"min|max|n"  # common names, and among few levels an ordinary row often has those values
_LIMITS = r"(?-i:L[Oo][DQ])|detection limit"  # no statistic, and no one's name


def _labelled(labels: pl.Series, *words: str) -> Array:
    return labels.str.contains(rf"(?i)^(?:{'|'.join(words)})(?: \(.*\))?:?$").fill_null(False).to_numpy()


class Summaries:
    """Judges the rows of one table, in one batch or in many. A batch should not end amid rows that `may_be`."""

    def __init__(self) -> None:
        self._all, self._section, self._is_first = _ColumnMoments(), _ColumnMoments(), True
        self._misses = Counter[str]()  # of each label, less the times that it was a summary's
        self.ends_with_sums = False
        """Whether the last row that is no labelled summary holds the sums of the others."""

    def may_be(self, labels: pl.Series) -> Array:
        """By the labels alone. One that has proved to name a kind of observation no longer counts."""
        found = _labelled(labels, *_STATISTICS, _UNCHECKED, _LIMITS)
        return found & ~labels.is_in(self._categories()).fill_null(False).to_numpy() if found.any() else found

    def find(self, labels: pl.Series, values: Array, *, is_last: bool = False) -> Array:
        """Which of these further rows are labelled summaries."""
        found = np.zeros(len(values), bool)
        with np.errstate(all="ignore"):
            if self._is_first and (candidates := self.may_be(labels)).any():
                for label, count in Counter(labels.filter(candidates)).items():
                    self._misses[label] = count * (4 * count > len(labels) > _ROWS_TO_SHOW_SPREAD)
                below = Summaries()
                below._misses = self._misses.copy()
                found = below._scan(labels.reverse(), values[::-1], found, learns_misses=False)[::-1]
            elif self._is_first and is_last and not _may_end_with_sums(values):
                return found
            self._is_first = False
            return self._scan(labels, values, found)

    def _categories(self) -> list[str]:
        return [label for label, count in self._misses.items() if count > 1]

    def _scan(self, labels: pl.Series, values: Array, known: Array, *, learns_misses: bool = True) -> Array:
        """`learns_misses` counts a labelled row that is no summary as data. Read upwards, it may yet be a subtotal."""
        found, start, at = known.copy(), 0, np.flatnonzero(self.may_be(labels))
        names = dict(zip(at.tolist(), labels.gather(at), strict=True))
        for adjacent in np.split(at, np.flatnonzero(np.diff(at) > 1) + 1):
            # A subtotal and a total may share a label, but more rows in a row are a group of a sorted table.
            repeats = Counter(names[row] for row in adjacent.tolist())
            self._misses.update({label: count for label, count in repeats.items() if count > 2})
            if run := [row for row in adjacent.tolist() if self._misses[names[row]] < 2]:
                self._take(values[start : run[0]])
                found[run] |= self._judge(labels.gather(run), values[run])
                for row in run:
                    self._misses[names[row]] += -1 if found[row] else 1
                if learns_misses and not found[run].all():
                    self._add(values[run][~found[run]])
                    self.ends_with_sums = False
                self._section, start = _ColumnMoments(), run[-1] + 1
        self._take(values[start:])
        return found & self.may_be(labels) if found.any() else found  # a label may have proved a category since

    def _take(self, values: Array) -> None:
        if len(values):
            self._add(values[:-1])
            self.ends_with_sums = self._all.are_summed_by(values[-1])
            self._add(values[len(values) - (not self.ends_with_sums) :])

    def _add(self, values: Array) -> None:
        self._all.add(more := _ColumnMoments.of(values))
        self._section.add(more)

    def _judge(self, labels: pl.Series, values: Array) -> Array:
        """Adjacent labelled rows vouch for each other: one that is sure, or two statistics that are nearly right."""
        sure, near = np.zeros((2, len(values)), bool)
        for words, statistic in _STATISTICS.items():
            for row in np.flatnonzero(_labelled(labels, words)):
                sure[row], near[row] = self._compare(values[row], statistic)
        if (sure & ~_labelled(labels, _NEVER_ALONE)).any() or labels.filter(near).n_unique() > 1:
            return sure | near | _labelled(labels, _UNCHECKED, _LIMITS)
        return _labelled(labels, _LIMITS)

    def _compare(self, row: Array, statistic: Callable[[_ColumnMoments], Array]) -> tuple[bool, bool]:
        """Whether the row is the statistic beyond chance, and whether half its cells are near it."""
        mean, deviation, is_sure, is_near = self._all.mean, self._all.deviation, False, False
        n_given = max(1, np.sum(np.isfinite(row) & (self._all.squares > 0)))
        for scope in (self._all, self._section):
            value = statistic(scope)
            distance = abs(row - value) / np.hypot(deviation, value - mean)
            equal, near = distance < _EQUAL, distance < _NEAR
            # A total may cover rows that the table leaves out, or that a stream has yet to bring.
            near |= (value is self._all.sum) & (self._all.low >= 0) & (row > value)
            # An ordinary cell may happen to be the mean, but hardly a value so remote as a sum.
            remote = (abs(value - mean) > 3 * deviation) & (scope.count >= _ROWS_TO_SHOW_SPREAD)
            is_sure |= 2 * np.sum(equal | (remote & near)) > n_given or (remote & equal).any()
            is_near |= 2 * near.sum() >= n_given
        return is_sure, is_near


def _may_end_with_sums(values: Array) -> bool:
    """One column rules out most tables cheaply."""
    first = values[:, np.flatnonzero(np.isfinite(values[-1]))[:1]]
    return np.allclose(np.nansum(first[:-1], 0), first[-1], rtol=1e-3, atol=0)


def summary_rows(labels: pl.Series, values: Array) -> Array:
    """Which rows of a whole table are summaries, by each row's first words and its numbers."""
    found = (summaries := Summaries()).find(labels, values, is_last=True)
    found[np.flatnonzero(~found)[-1:]] = summaries.ends_with_sums
    return found


def typed_summaries(labels: pl.Series | None, values: Array) -> Array | None:
    """Which rows of a frame or Parquet file are summaries, if some are. A text file's reader has left those out."""
    if labels is None or not Summaries().may_be(labels).any():
        return None
    return found if (found := summary_rows(labels, values.astype(float))).any() else None


def without_summaries(labels: pl.Series | None, values: Array) -> Array:
    """With gaps in place of such rows."""
    return values if (found := typed_summaries(labels, values)) is None else np.where(found[:, None], np.nan, values)
