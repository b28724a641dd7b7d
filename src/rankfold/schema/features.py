"""What is known of users or of items apart from the log: a table with the id in its first column."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.schema.codes import are_gaps, find_codes, is_code
from rankfold.schema.ids import Ids, distinct

if TYPE_CHECKING:
    from rankfold.schema.containers import Container

_MOST_LEVELS = 1024  # the commonest are used
_TAGS = "|"  # parts a cell such as Action|Comedy


@dataclass(frozen=True, eq=False)
class Features:
    """`cells` has a row for each id. A column holds numbers, or ones for a level `NAME=LEVEL`; gaps are absent."""

    ids: Ids
    names: Ids
    cells: "scipy.sparse.csr_array"

    @classmethod
    def of(cls, table: "Container", raw_ids: object, side: str) -> "Features":
        ids, rows = distinct(raw_ids, side)
        if len(ids) < len(rows):
            repeated = ids.labels[np.bincount(rows).argmax()]
            raise InputError(
                f"The {side} features have several rows for {str(repeated)!r}. They need the {side} in their first "
                f"column, and one row for each; join several tags in one cell, as in a{_TAGS}b."
            )
        names, parts = list[str](), list[tuple[Array, Array, Array]]()
        for at in range(1, len(table.names)):
            levels, places, cols, values = _entries(table, at)
            parts.append((rows[places], len(names) + cols, values))
            names += levels
        if not names:
            raise InputError(f"The {side} features have no values beside the ids in their first column.")
        (columns, codes), (rows, cols, values) = (
            distinct(names, "feature"),
            map(np.concatenate, zip(*parts, strict=True)),
        )
        return cls(ids, columns, scipy.sparse.csr_array((values, (rows, codes[cols])), (len(ids), len(columns))))

    def followed_by(self, later: "Features") -> "Features":
        """An id in both takes its later row."""
        (ids, rows), (names, cols) = self.ids.joined(later.ids), self.names.joined(later.names)
        old, new = self.cells.tocoo(), later.cells.tocoo()
        kept = ~np.isin(old.row, rows)
        coords = np.r_[old.row[kept], rows[new.row]], np.r_[old.col[kept], cols[new.col]]
        cells = scipy.sparse.csr_array((np.r_[old.data[kept], new.data], coords), (len(ids), len(names)))
        return Features(ids, names, cells)

    def within(self, ids: Ids) -> "Features":
        """Less the rows of other ids, and the levels that only they had."""
        cells = self.cells[kept := np.flatnonzero(ids.codes_of(self.ids) >= 0)]
        used = np.unique(cells.indices)
        return Features(Ids(self.ids.labels[kept]), Ids(self.names.labels[used]), cells[:, used])

    def design(self, ids: Ids) -> "scipy.sparse.csr_array | None":
        """float32 regressors, with a row for each of `ids`. A gap is 0, and a level needs two ids to be of use.

        Numbers become normal scores of their ranks, so that neither their units nor a wild one matters.
        """
        by_column = self.cells.tocsc()
        sizes = np.diff(by_column.indptr)
        by_column = by_column[:, np.sort(np.argsort(-sizes, kind="stable")[: min(_MOST_LEVELS, (sizes > 1).sum())])]
        for values in np.split(by_column.data, by_column.indptr[1:-1]):
            if not np.isin(values, (0, 1)).all():
                _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
                values[:] = scipy.special.ndtri((counts.cumsum() - counts / 2) / len(values))[places]
        by_column.eliminate_zeros()
        found, shape = by_column.tocoo(), (len(ids), by_column.shape[1])
        coords = ids.codes_of(self.ids)[found.row], found.col
        return scipy.sparse.csr_array((found.data.astype(np.float32), coords), shape) if found.nnz else None

    def to_arrays(self, prefix: str) -> dict[str, Array]:
        found = self.cells.tocoo()
        parts = self.ids.to_array(), self.names.to_array(), found.row, found.col, found.data
        return {prefix + name: part for name, part in zip(_MEMBERS, parts, strict=True)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], prefix: str) -> "Features":
        ids, names, rows, cols, values = (arrays[prefix + name] for name in _MEMBERS)
        ids_, names_ = Ids.from_array(ids), Ids.from_array(names)
        if values.dtype != float or not np.isfinite(values).all():
            raise ValueError("a feature is no number")
        return cls(ids_, names_, scipy.sparse.csr_array((values, (rows, cols)), (len(ids_), len(names_))))


_MEMBERS = "ids", "names", "rows", "cols", "values"


def _entries(table: "Container", at: int) -> tuple[list[str], Array, Array, Array]:
    """The names that a column gives, and the row, the place among those names and the value of each entry."""
    title, (values, is_text) = table.titles[at], (part[:, 0] for part in table.parsed(np.array([at])))
    if is_text.any() and (cells := table.cells(at)).dtype.is_temporal():
        values = cells.to_physical().cast(float).to_numpy()
    elif is_text.sum() > np.isfinite(values).sum():
        tags = cells.str.split(_TAGS).to_frame("tag").with_row_index().explode("tag")
        tags = tags.with_columns(tags["tag"].str.strip_chars().fill_null("")).unique(maintain_order=True)
        tags = tags.filter(~are_gaps(tags["tag"]))
        levels, cols = distinct(tags["tag"].to_list(), "level")
        return [f"{title}={level}" for level in levels.labels], tags["index"].to_numpy(), cols, np.ones(len(cols))
    rows = np.flatnonzero(np.isfinite(values) & ~is_code(values, list(find_codes(values[:, None]))))
    return [title] * bool(len(rows)), rows, np.zeros(len(rows), np.int32), values[rows].astype(float)
