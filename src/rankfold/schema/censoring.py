"""Results that an instrument could only bound: `<0.6`, `>200`, `ND` and `<LOD`."""

import numpy as np
import polars as pl

from rankfold.base.arrays import Array

_BOUND = r"^(?P<side>[<>≤≥])=?\s*(?P<limit>-?[0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?)\s?%?$"
_UNDETECTED = r"(?i)^(?:n\.?d\.?|no[nt][ -]?detect(?:ed)?|bl?o?[dq]l?|bl?loq|(?:<|below)\s*[a-z.]{2,5})$"


def are_censored(cells: pl.Series) -> Array:
    return cells.cast(pl.String).str.strip_chars().str.contains(f"{_BOUND}|{_UNDETECTED}").fill_null(False).to_numpy()


def read_limits(cells: pl.Series, numbers: Array) -> tuple[Array, Array]:
    """Of censored cells: each one's limit, NaN if it states none, and whether its value lies above.

    `numbers` are the rest of their column.
    """
    parts = cells.str.strip_chars().str.extract_groups(_BOUND).struct.unnest()
    limits = parts["limit"].str.replace(",", ".").cast(pl.Float64).to_numpy(writable=True)
    above = parts["side"].is_in([">", "≥"]).fill_null(False).to_numpy()
    # The mark in `>2,000` may group thousands. A limit lies near its end of the column.
    either = np.flatnonzero(parts["limit"].str.contains(r"^[1-9][0-9]{0,2}[.,][0-9]{3}$").fill_null(False))
    ends = np.where(above[either], np.fmax.reduce(numbers), np.fmin.reduce(numbers))
    limits[either] *= np.where(ends > 1000**0.5 * limits[either], 1000, 1)
    return limits, above
