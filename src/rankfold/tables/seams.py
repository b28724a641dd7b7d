"""Running totals and subjects' constants in a table that is filled in blocks, which must agree from block to block.

Between a series' first and last value in a block they agree already, so only the rows outside those are kept.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.schema.timeline import Timeline
from rankfold.tables.order import row_order
from rankfold.tables.valid import ValidValues


class Seams:
    """Of one column of the model. The blocks of a running total must follow one another in time, either way."""

    def __init__(self, valid: ValidValues, col: int) -> None:
        self._valid = replace(valid, totals=valid.totals[[col]], per_subject=valid.per_subject[[col]])
        self._parts, self._direction, self._by_subject = list[pl.DataFrame](), 0, False

    def add(self, places: Array, timeline: Timeline, given: Array, filled: Array) -> None:
        """A block's rows: their places in the file, and the column before and after it was filled."""
        self._by_subject, times = timeline.groups is not None, places if timeline.times is None else timeline.times
        series = 0 if timeline.groups is None else pl.Series(timeline.groups).hash()
        rows = pl.DataFrame({"place": places, "time": times, "given": given, "filled": filled})
        rows, seen = rows.with_columns(series=series, block=len(self._parts)), pl.col("given").is_not_nan()
        self._direction += rows.select(pl.col("time").diff().over("series").sign().sum()).item()
        is_outer = (seen.cum_sum() == seen) | (seen.cum_sum(reverse=True) == seen)
        self._parts.append(rows.sort("time", maintain_order=True).filter(is_outer.over("series")))

    def mended(self) -> tuple[Array, Array]:
        """The rising places of the fills that must change, and their values."""
        rows = pl.concat(self._parts).sort("block", descending=self._direction < 0, maintain_order=True)
        order, before = row_order(len(rows), None, rows["series"].to_numpy()), rows["filled"].to_numpy()
        given = rows["given"].to_numpy()[:, None]
        known = self._valid.carried(given, order) if self._by_subject else given
        self._valid.reconcile(
            filled := np.where(np.isnan(known), before[:, None], known), known, order, self._by_subject
        )
        changed = rows.with_columns(new=filled[:, 0]).filter(abs(filled[:, 0] - before) > 0).sort("place")
        return changed["place"].to_numpy(), changed["new"].to_numpy()
