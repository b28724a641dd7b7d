"""Rows that sum up the others, or state limits, and so are no observations."""

import numpy as np
import polars as pl

from rankfold.base.arrays import Array

_END = r"(?: \(.*\))?:?$"
_SURE = (
    r"(?i)^(?:(?:grand |sub[ -]?)?(?:totals?|totale|sum|summe|gesamt|average|mean)|avg\.?|median|mittelwert"
    r"|st(?:d|andard)?\.? ?dev(?:\.|iation)?|lo[dq]|detection limit)" + _END
)
# These may also name a person, a state or a site.
_DOUBTFUL = r"(?i)^(?:min|max|minimum|maximum|n|count|s\.?d\.?|std|sem?|%? ?(?:cv|rsd) ?%?|variance|range)" + _END


def labelled_summaries(labels: pl.Series, after_one: bool = False) -> Array:
    """By each row's first words. A label such as `Max` or `SD` counts only in a run that has one such as `Mean`.

    `after_one` says that the row before these was a summary.
    """
    sure, doubtful = (labels.str.contains(pattern).fill_null(False).to_numpy() for pattern in (_SURE, _DOUBTFUL))
    if not doubtful.any():
        return sure
    sure, doubtful = np.r_[after_one, sure], np.r_[False, doubtful]
    either = sure | doubtful
    run = np.cumsum(~either)
    lone_first = doubtful & ~np.roll(either, 1) & np.roll(sure, -1)  # the last person of a list may be called Max
    return (either & np.isin(run, run[sure]) & ~lone_first)[1:]


def is_a_category(is_summary: Array, labels: pl.Series) -> bool:
    """Whether a label such as `Total` names a kind of observation.

    It does if many rows have it, or two in a row. `Average` also does among words that come and go, as grades do.
    """
    if 4 * is_summary.sum() > len(is_summary):
        return True
    if is_summary.sum() < 2:
        return False
    label = pl.col("label")
    rows = pl.DataFrame({"label": labels, "is_summary": is_summary, "stretch": is_summary.cumsum()})
    runs = rows.filter(label != label.shift(fill_value=""), label.str.contains(r"^\p{L}"))
    is_grade = (labels.filter(is_summary).str.to_lowercase() == "average").all()
    twice = rows.select((pl.col("is_summary") & (label == label.shift())).any()).item()
    return bool(twice or (is_grade and runs.n_unique(["stretch", "label"]) < len(runs)))


class RunningSums:
    """Of the columns of rows that come in batches."""

    def __init__(self) -> None:
        self._count, self._totals, self._largest = 0, np.zeros(1), np.zeros(1)

    def end(self, values: Array) -> bool:
        """Take in more rows. Whether the last has nothing but the sums of those above, as AutoSum leaves them."""
        self._add(values[:-1])
        last, given = values[-1], np.isfinite(values[-1])
        with np.errstate(all="ignore"):
            matches = self._count >= 5 and np.allclose(self._totals[given], last[given], rtol=1e-3, atol=0)
            found = matches and (abs(last) / 2 > self._largest)[given].any()
        self._add(values[-1:])
        return bool(found)

    def _add(self, values: Array) -> None:
        with np.errstate(all="ignore"):
            self._count, self._totals = self._count + len(values), self._totals + np.nansum(values, 0)
        self._largest = np.fmax(self._largest, np.fmax.reduce(abs(values), initial=0))


def ends_with_sums(values: Array) -> bool:
    """`RunningSums.end` of a whole table. One column rules out most tables cheaply."""
    given = np.flatnonzero(np.isfinite(values[-1]))
    return all(RunningSums().end(values[:, columns]) for columns in (given[:1], given))
