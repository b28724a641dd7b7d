"""Columns of a text table that are written like `12%`, read as 12."""

import re

import numpy as np

from rankfold.base.arrays import Array
from rankfold.io.numbers import PERCENTAGE, Numbers, parse_numbers
from rankfold.io.rows import RowReader, Rows


class Percentages:
    """A column has percentages or plain numbers, never both: beside `50%`, a bare 0.5 could mean either."""

    def __init__(self, reader: RowReader) -> None:
        self._reader, self._has_numbers = reader, np.zeros(reader.layout.width, bool)
        self.signs: dict[int, str] = {}
        """What follows each number, for the columns that have shown it so far."""

    def parse(self, rows: Rows, columns: Array | None = None) -> Numbers:
        """`RowReader.parse`, with percentages."""
        found, dialect = self._reader.parse(rows, columns), self._reader.dialect
        columns, is_plain = np.arange(rows.width) if columns is None else columns, ~np.isnan(found.values)
        self._has_numbers[columns] |= is_plain.any(0)
        opening = found.is_text.any(0) & ~self._has_numbers[columns]
        for place in np.flatnonzero(opening | np.isin(columns, list(self.signs))).tolist():
            if (at := int(columns[place])) not in self.signs:
                start = int(found.is_text[:, place].argmax()) * rows.width + at
                if not re.match(PERCENTAGE, first := rows._replace(fields=rows.fields.slice(start, 1)).cells()[0]):
                    continue
                self.signs[at] = first[len(first[:-1].rstrip()) :]
            cells = rows.cells([at]).str.replace(r"([0-9])\s?%$", "$1")
            bare = parse_numbers(cells, 1, self._reader.options, decimal=dialect.decimal)
            bare.values[is_plain[:, place]], bare.is_text[is_plain[:, place]] = np.nan, True
            dialect.decimal = bare.decimal
            for whole, part in zip(found[:-1], bare[:-1], strict=True):
                whole[..., place] = part[..., 0]
        return found
