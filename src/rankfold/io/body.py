"""A table's body: its rows of data, less the totals among them and the notes that close it."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.io.fields import trimmed
from rankfold.io.rows import Records, RowReader, Rows
from rankfold.schema.summaries import Summaries

_MOST_CLOSING_LINES = 16


class Body:
    """Ask once, for `whole` or for `batches`. `n_passed` counts the lines of totals and notes."""

    def __init__(self, reader: RowReader) -> None:
        self._reader, self._summaries, self._has_rows = reader, Summaries(), False
        self.n_passed = 0

    def whole(self, records: Records) -> tuple[Array, Rows]:
        """Which of all the file's records are rows, and those rows. Lines of bare separators between them count."""
        is_in_table = self._reader.is_in_table(records)
        is_row, rows = self._judged(records, is_filled := is_in_table & ~records.is_empty, is_last=True)
        if not is_row.any():
            name, found = self._reader.name, self._reader.describe()
            raise InputError(f"{name} has no rows of data ({found}). Check that it was saved in full.")
        if self._summaries.ends_with_sums:
            is_row[np.flatnonzero(is_row)[-1]], rows = False, None
        self.n_passed = int(is_filled.sum() - is_row.sum())
        is_inner = np.logical_or.accumulate(is_row) & np.logical_or.accumulate(is_row[::-1])[::-1]
        is_spacer = is_inner & records.is_empty & (records.fields.list.len() >= self._reader.layout.width).to_numpy()
        is_row |= is_spacer
        return is_row, self._reader.rows(records.take(is_row)) if rows is None or is_spacer.any() else rows

    def batches(self, n_opening: int) -> Iterator[Rows]:
        """In constant memory. Lines that may close the table wait, until a later row or the end settles it.

        The first batch waits for `n_opening` lines. The rows before a ragged line come before its error does.
        """
        reader, waiting, sums = self._reader, list[Records](), list[Rows]()
        for block in chain(reader.records, [None]):
            records = Records.joined(waiting + ([block.take(reader.is_in_table(block))] if block else []))
            filled, is_ragged = np.flatnonzero(~records.is_empty), reader.ragged(records) & ~records.is_empty
            end = self._closing(records, filled)[0]
            if is_broken := is_ragged[filled[:end]].any():
                end = int(is_ragged[filled].argmax())
            elif not block:
                end = len(filled)
            elif not self._has_rows and end < n_opening:
                end = 0
            is_settled = np.arange(len(records.lines)) < (filled[end - 1] + 1 if end else 0)
            is_row, rows = self._judged(records, is_settled & ~records.is_empty, is_last=not block)
            self.n_passed += end - int(is_row.sum())
            if is_row.any():  # so a row of sums that waited was data after all
                yield from sums
                sums = []
                if self._summaries.ends_with_sums and not is_broken:
                    is_sums = np.arange(len(is_row)) == np.flatnonzero(is_row)[-1]
                    sums, is_row, rows = [reader.rows(records.take(is_sums))], is_row & ~is_sums, None
            if is_row.any():
                yield rows or reader.rows(records.take(is_row))
            if is_broken:
                raise reader.ragged_error(records, int(filled[end]))
            waiting = [records.take(~is_settled & ~(records.is_empty & np.append(records.is_empty[1:], False)))]
        self.n_passed += len(sums)

    def _judged(self, records: Records, chosen: Array, *, is_last: bool) -> tuple[Array, Rows | None]:
        """Which of the chosen records are data; and if no summary was among them, their rows, already parsed."""
        is_row, filled = chosen.copy(), np.flatnonzero(chosen)
        end, notes = self._closing(records, filled) if is_last else (len(filled), [])
        is_row[notes] = False
        if not is_row.any():
            return is_row, None
        at, rows = np.flatnonzero(is_row), self._reader.rows(records.take(is_row))
        values = self._reader.preview(rows).values
        is_summary = self._summaries.find(records.first_words(at), values, is_last=is_last)
        is_summary[end:] |= np.isnan(values[end:]).all(1)
        is_row[at[is_summary]], self._has_rows = False, True
        return is_row, None if is_summary.any() else rows

    def _closing(self, records: Records, filled: Array) -> tuple[int, list[int]]:
        """How many of the `filled` records come before the last that may be totals or notes; and which are notes."""
        last = filled[max(len(filled) - _MOST_CLOSING_LINES, not self._has_rows) :]
        end, notes, is_labelled = len(filled), [], self._summaries.may_be(records.first_words(last))
        for at, has_label in zip(last[::-1].tolist(), is_labelled[::-1], strict=True):
            if len(records.fields[at]) < self._reader.layout.least if has_label else self._is_footer(records, at):
                notes.append(at)
            elif not has_label:
                break
            end -= 1
        return end, notes

    def _is_footer(self, records: Records, at: int) -> bool:
        """A line of words such as a source."""
        if not (len(records.fields[at]) == 1 < self._reader.layout.least or (at and records.is_empty[at - 1])):
            return False
        cells = trimmed(records.fields[at], records.quoted)
        return bool((cells != "").sum() == 1 and cells.head(1).str.contains(r"\p{L}{2}.*[ :]")[0])
