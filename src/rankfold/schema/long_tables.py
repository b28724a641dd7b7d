"""Tables with a row for each measurement (id, time, variable, value), seen with a column for each variable."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Kind
from rankfold.schema.table import Schema

_VARIABLE_NAME = re.compile(
    r"(?i)(.*[ _.-])?(variable|parameter|param|measure|measurement|metric|indicator|analyte|test|quantity)([ _.]?name)?"
)
_KEYS = (Kind.ID, Kind.TIME, Kind.GROUP, Kind.COUNTER, Kind.TEXT)
_LEAST_ROWS = 10  # for each variable, on average
_MOST_NUMBERS = 8  # columns of them
_UNLIKE_SPREADS, _UNLIKE_LEVELS = 3, 0.7  # as a ratio, and as the share of the ranks' variance
_DISTINCT = 0.95  # the share of rows with a cell of their own; some are sent twice
_SPARSEST = 30  # cells of the wide table for each row of the long one


class Pivot(NamedTuple):
    """How a long table is made wide. Columns are given by name."""

    keys: tuple[str, ...]
    """What the rows of one occasion have in common."""
    variable: str
    value: str
    variables: tuple[str, ...]

    def places(self, table: Container) -> tuple[Array, Array]:
        """Each row's row in the wide table, and its variable's number: -1 for one that is unknown."""
        cells = _cells(table, [table.position_of(name) for name in (self.variable, *self.keys)])
        codes = cells["0"].replace_strict(self.variables, range(len(self.variables)), default=-1)
        # A variable that is given twice on one occasion gets a further row.
        occasions = cells.with_columns(pl.int_range(pl.len()).over(cells.columns).alias("0")).with_row_index()
        firsts = occasions.select(pl.col("index").min().over(cells.columns)).to_series()
        return firsts.rank("dense").to_numpy().astype(int) - 1, codes.to_numpy()


def find_pivot(table: Container, schema: Schema, values: Array) -> tuple[Pivot, list[int]] | None:
    """If one column of numbers holds unlike things, which another column names; and the columns that go with it.

    Those, such as a unit or a flag, differ between the rows of one occasion.
    """
    numeric = [at for at in schema.measured.tolist() if not schema.columns[at].is_class] if table.has_labels else []
    if not 0 < len(numeric) <= _MOST_NUMBERS:
        return None
    measured, n_rows = dict(zip(schema.measured.tolist(), values.T, strict=True)), len(values)
    words = [at for at in measured if at not in numeric and not np.isnan(measured[at]).any()]
    if not (words := words + [at for at, kind in schema.left.items() if kind is Kind.ID]):
        return None
    value = max(numeric, key=lambda at: (np.isnan(measured[at]).any(), len(np.unique(measured[at][:4096]))))
    unlike = {at: _unlikeness(table, at, measured[value]) for at in words}
    if not unlike[variable := max(unlike, key=unlike.__getitem__)]:
        return None

    def count(*columns: int) -> int:
        return _cells(table, list(columns)).n_unique() if columns else 1

    labels = [at for at, kind in schema.left.items() if kind in _KEYS]
    complete = [at for at in measured if at != value and not np.isnan(measured[at]).any()]
    keys, n_variables, n_cells = list[int](), count(variable), count(variable)
    for at in (*labels, *complete):
        # A row's own number is no key, nor is what the keys so far already tell.
        is_needed = n_cells < _DISTINCT * n_rows and at != variable and (more := count(variable, *keys, at)) > n_cells
        if is_needed and 1.5 * count(*keys, at) <= n_rows:
            keys, n_cells = [*keys, at], more
    if n_cells < _DISTINCT * n_rows and not _VARIABLE_NAME.fullmatch(table.titles[variable]):
        return None
    names = tuple(table.titles[at] for at in keys)
    variables = tuple(_cells(table, [variable])["0"].unique(maintain_order=True))
    pivot = Pivot(names, table.titles[variable], table.titles[value], variables)
    rows = pivot.places(table)[0]
    if not _LEAST_ROWS <= rows.max() + 1 <= _SPARSEST * n_rows / n_variables:
        return None
    varying = [at for at in measured if at not in (value, variable) and _varies(measured[at], rows)]
    if any(at in numeric and count(variable, at) > 2 * n_variables for at in varying):  # a second measurement
        return None
    if n_cells < _DISTINCT * n_rows and any(np.isnan(measured[at]).any() for at in varying):
        return None
    return pivot, [variable, *varying]


def _cells(table: Container, columns: list[int]) -> pl.DataFrame:
    return pl.DataFrame({str(place): table.cells(at).cast(pl.String) for place, at in enumerate(columns)})


def _unlikeness(table: Container, at: int, values: Array) -> float:
    """Positive if the levels of a column are named as variables are, or have values of unlike size."""
    rows = _cells(table, [at]).with_columns(value=values).drop_nans().with_columns(rank=pl.col("value").rank())
    levels = rows.group_by("0").agg(pl.len(), pl.col("value").std(), pl.col("rank").var(ddof=0))
    if not 1 < len(levels) <= len(values) / _LEAST_ROWS or rows["value"].n_unique() < 2:
        return 0
    explained = 1 - np.average(levels["rank"], weights=levels["len"]) / rows["rank"].to_numpy().var()
    spreads = levels.filter(pl.col("len") >= _LEAST_ROWS)["value"].to_numpy()
    is_named = bool(_VARIABLE_NAME.fullmatch(table.titles[at]))
    is_unlike = explained > _UNLIKE_LEVELS or (len(spreads) > 1 and spreads.max() > _UNLIKE_SPREADS * spreads.min())
    return is_named + explained if is_named or (is_unlike and table.stored.get(at) is not Kind.WHOLE) else 0


def _varies(column: Array, rows: Array) -> bool:
    np.fmax.at(highest := np.full(rows.max() + 1, np.nan), rows, column)
    return bool((column < highest[rows]).any())
