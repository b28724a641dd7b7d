"""Rows that sum up the others, or state limits, and so are no observations."""

import numpy as np
import polars as pl

from rankfold.arrays import Array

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


def ends_with_sums(values: Array) -> bool:
    """Whether the last row has nothing but the sums of its columns, as a spreadsheet's AutoSum leaves them."""
    given = np.flatnonzero(np.isfinite(values[-1]))
    if len(values) < 6 or not len(given):
        return False
    for columns in (given[:1], given):  # one column rules out most tables cheaply
        above, last = values[:-1, columns], values[-1, columns]
        with np.errstate(all="ignore"):
            if not np.allclose(np.nansum(above, 0), last, rtol=1e-3, atol=0):
                return False
    return bool((abs(last) > 2 * np.fmax.reduce(abs(above))).any())
