"""What `rankfold fill` says of its work."""

from typing import TYPE_CHECKING

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted, listed
from rankfold.core.holdout import HELPS
from rankfold.io.tables import Table
from rankfold.schema.arrangement import ArrangedTable
from rankfold.schema.kinds import Kind

if TYPE_CHECKING:
    from rankfold.tables.imputation import Imputation
    from rankfold.tables.validation import Validation


def gaps_left(table: Table) -> list[str]:
    left = table.schema.gaps_left(table.cells)
    return [f"Gaps are left in {listed(left)}. To fill such a column, name its --kind."] * bool(left)


def decisions(imputation: "Imputation", arranged: ArrangedTable) -> list[str]:
    """The columns that were taken for anything but amounts."""
    columns, lines = imputation.arrangement.columns, []
    if pivot := imputation.arrangement.pivot:
        occasions = f", on each {' and '.join(pivot.keys)}" * bool(pivot.keys)
        lines.append(f"A long table: {pivot.value} is filled for each {pivot.variable} on its own scale{occasions}.")
    groups = {str(kind): [c.name for c in columns if c.kind is kind and not c.keeps_mean] for kind in Kind}
    gappy = [columns[at] for at in np.flatnonzero(np.isnan(arranged.values).any(0)).tolist()]
    groups |= {str(kind): [c.name for c in gappy if c.kind is kind] for kind in (Kind.ANGLE, Kind.TOTAL)}
    groups["constant within subjects"] = [column.name for column in gappy if column.per_subject]
    kinds = [f"{listed(names, 5)} ({kind})" for kind, names in groups.items() if names and kind != Kind.AMOUNT]
    return lines + [f"Taken as: {'; '.join(kinds)}."] * bool(kinds)


def outcome(imputation: "Imputation", arranged: ArrangedTable, is_filled: Array, *, was_fitted: bool) -> list[str]:
    found, columns = imputation.model.validation, imputation.arrangement.columns
    sources = "the other columns" + f" and the neighbouring rows, in {arranged.timeline}" * found.uses_row_order
    lines = [f"Filled {counted(is_filled.sum(), 'gap')} ({is_filled.mean():.1%} of the cells) from {sources}."]
    if (censored := arranged.censored) is not None:
        names = listed([columns[at].name for at in np.unique(censored.cols)])
        fate = "kept" if imputation.arrangement.schema.limits == "kept" else "filled within them"
        lines.append(f"Used as limits, and {fate}: {counted(len(censored.rows), 'cell')} of {names}.")
    lines += imputation.remarks("--keep-absent")
    if not was_fitted:
        return lines
    lines.append(
        f"Rank {found.rank}; stopped after {len(found.history)} sweeps: {found.stop_reason.replace('_', ' ')}."
    )
    lines += _accuracy(found)
    if unchecked := [columns[at].name for at in found.unchecked_columns]:
        lines.append(f"No error is stated, since no known cell is like their gaps, for: {listed(unchecked)}.")
    if constant := [columns[at].name for at in found.constant_columns if np.isnan(arranged.values[:, at]).any()]:
        lines.append(f"Filled with their only value: {listed(constant)}.")
    if count := len(found.empty_rows):
        fallback = "the rows around" if found.uses_row_order else "column means"
        lines.append(f"Rows with no value to go by, filled from {fallback}: {count:,}.")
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
