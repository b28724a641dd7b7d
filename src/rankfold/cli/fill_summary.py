"""What `rankfold fill` says of its work."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted, listed
from rankfold.core.holdout import HELPS
from rankfold.io.tables import Table
from rankfold.schema.kinds import Kind

if TYPE_CHECKING:
    from rankfold.cli.filling import FittedTable
    from rankfold.tables.imputation import Imputation
    from rankfold.tables.validation import Validation


class FillCounts:
    """What was done, added up over the blocks of a table."""

    def __init__(self) -> None:
        self.has_gaps = False
        self._n_cells = self._n_filled = self._n_wild = self._n_empty_rows = 0
        self._kept, self._limited, self._gappy = Counter[str](), Counter[int](), set[int]()
        self._left, self._wild = dict[str, None](), list[str]()

    def add(self, table: Table, filling: "FittedTable | None", filled: Array) -> None:
        gaps, kept = np.isnan(table.values), np.isnan(filled).sum(0)
        self._left |= dict.fromkeys(table.schema.gaps_left(table.cells))
        self._n_cells, self._n_filled = self._n_cells + gaps.size, self._n_filled + np.count_nonzero(gaps) - kept.sum()
        if not filling:
            return
        self.has_gaps |= bool(gaps.any())
        self._kept.update({table.names[at]: int(kept[at]) for at in np.flatnonzero(kept)})
        imputation, arranged = filling.imputation, filling.arranged
        self._gappy.update(np.flatnonzero((missing := np.isnan(arranged.values)).any(0)).tolist())
        self._limited.update([] if arranged.censored is None else arranged.censored.cols.tolist())
        self._n_empty_rows += int((missing | ~imputation.model.columns.varying).all(1).sum())
        is_learned = filling.order is None and not filling.sample
        wild = imputation.model.validation.wild_cells if is_learned else imputation.wild_cells(arranged)
        cells = [(row, filling.place_of(col)) for row, col in map(arranged.cell, wild[: 5 - len(self._wild)])]
        self._wild += [f"{table.values[cell]:g} ({table.place(*cell)})" for cell in cells]
        self._n_wild += len(wild)

    def gaps_left(self) -> list[str]:
        line = f"Gaps are left in {listed(list(self._left))}. To fill such a column, name its --kind."
        return [line] * bool(self._left)

    def lines(self, filling: "FittedTable", *, is_sample: bool) -> list[str]:
        imputation, found = filling.imputation, filling.imputation.model.validation
        columns, lines = imputation.arrangement.columns, self._decisions(imputation)
        around = f" and the neighbouring rows, in {filling.arranged.timeline}" * found.uses_row_order
        share = self._n_filled / self._n_cells
        lines.append(
            f"Filled {counted(self._n_filled, 'gap')} ({share:.1%} of the cells) from the other columns{around}."
        )
        if self._limited:
            names = listed([columns[at].name for at in sorted(self._limited)])
            fate = "kept" if imputation.arrangement.schema.limits == "kept" else "filled within them"
            lines.append(f"Used as limits, and {fate}: {counted(self._limited.total(), 'cell')} of {names}.")
        lines += imputation.remarks("--keep-absent")
        if filling.order is None:
            lines += [f"Learned from a sample of {len(filling.table.rows):,} rows."] * is_sample + self._fit(imputation)
        if self._wild:
            lines.append(f"Kept, but too far out to learn from: {listed(self._wild, 4)}; {self._n_wild:,} in all.")
        if self._kept:
            lines.append(f"Cells left as they are: {self._kept.total():,}, in {listed(list(self._kept))}.")
        return lines

    def _decisions(self, imputation: "Imputation") -> list[str]:
        """The columns that were taken for anything but amounts."""
        columns, marked, lines = imputation.arrangement.columns, imputation.arrangement.marked, []
        if pivot := imputation.arrangement.pivot:
            occasions = f", on each {' and '.join(pivot.keys)}" * bool(pivot.keys)
            lines.append(
                f"A long table: {pivot.value} is filled for each {pivot.variable} on its own scale{occasions}."
            )
        groups = {str(kind): [c.name for c in marked.values() if c.kind is kind and not c.keeps_mean] for kind in Kind}
        gappy = [columns[at] for at in marked if at in self._gappy]
        groups |= {str(kind): [c.name for c in gappy if c.kind is kind] for kind in (Kind.ANGLE, Kind.TOTAL)}
        groups["constant within subjects"] = [column.name for column in gappy if column.per_subject]
        kinds = [f"{listed(names, 5)} ({kind})" for kind, names in groups.items() if names and kind != Kind.AMOUNT]
        return lines + [f"Taken as: {'; '.join(kinds)}."] * bool(kinds)

    def _fit(self, imputation: "Imputation") -> list[str]:
        found, columns = imputation.model.validation, imputation.arrangement.columns
        stop = f"stopped after {len(found.history)} sweeps: {found.stop_reason.replace('_', ' ')}"
        lines = [f"Rank {found.rank}; {stop}.", *_accuracy(found)]
        if unchecked := [columns[at].name for at in found.unchecked_columns]:
            lines.append(f"No error is stated, since no known cell is like their gaps, for: {listed(unchecked)}.")
        if constant := [columns[at].name for at in found.constant_columns if at in self._gappy]:
            lines.append(f"Filled with their only value: {listed(constant)}.")
        if self._n_empty_rows:
            fallback = "the rows around" if found.uses_row_order else "column means"
            lines.append(f"Rows with no value to go by, filled from {fallback}: {self._n_empty_rows:,}.")
        return lines


def _accuracy(found: "Validation") -> list[str]:
    ours, mean, line = (errors.overall for errors in (found.model, found.column_mean, found.interpolation))
    lines = []
    if np.isfinite(ours):
        lines.append(
            f"Error on {int(found.held_out.sum()):,} held-out cells, in column standard deviations: {ours:.3g} "
            f"(column means {mean:.3g}, interpolation {line:.3g})."
        )
    if ours >= HELPS * min(mean, line):
        rival = "column means do" if mean < line else "interpolation does"
        lines.append(f"Low rank does not help here: {rival} as well.")
    if np.isfinite(wrong := found.wrong.overall):
        lines.append(
            f"Held-out levels that were wrong: {wrong:.1%} (the commonest level {found.wrong_mode.overall:.1%})."
        )
    if not lines and not len(found.unchecked_columns):
        return ["The table is too small to hold cells out, so the fills are unchecked."]
    return lines
