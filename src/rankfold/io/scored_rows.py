"""The pieces of a table as text again, each row with its gaps filled and a score at its end."""

import csv
import io
from typing import IO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike
from rankfold.io.formulas import marked_fields, unmarked
from rankfold.io.frames import dialect_for, distinct, frame_bytes
from rankfold.io.pieces import Piece, TableStream

_FILL_DIGITS, _SCORE_DIGITS = 9, 4


class ScoredRows:
    """Writes every column of a stream, or with `scores_only` its line numbers and all but the measured `columns`."""

    def __init__(self, stream: TableStream, columns: Array, path: PathLike, *, scores_only: bool) -> None:
        self.stream, self.columns, self.scores_only = stream, columns, scores_only
        *self.names, self.line_name, self.score_name = distinct([*stream.names, stream.unit, "score"])
        self.labels = np.setdiff1d(np.arange(len(self.names)), columns).tolist()
        self.dialect, self.started = dialect_for(path, stream.dialect), False
        same_separator = stream.dialect and stream.dialect.separator == self.dialect.separator != self.dialect.decimal
        self.as_typed = bool(same_separator) and not scores_only

    def continues(self, start: bytes) -> bool:
        """Whether a file that starts so has the columns that would be written. If it has, no header is."""
        text = io.StringIO(start.decode(self.dialect.encoding, "replace").removeprefix("\ufeff"), newline="")
        first, labels = next(csv.reader(text, delimiter=self.dialect.separator)), [self.names[at] for at in self.labels]
        names = [*([self.line_name, *labels] if self.scores_only else self.names), self.score_name]
        first, names = (unmarked(pl.Series(part, dtype=pl.String)).to_list() for part in (first, names))
        self.started = first == names if self.stream.has_header else len(first) == len(names)
        return self.started

    def write(self, file: IO[bytes], piece: Piece, values: Array, filled: Array, scores: Array) -> None:
        changed = np.isnan(values) & ~np.isnan(filled)
        fills = pl.Series(filled[changed]).round_sig_figs(_FILL_DIGITS)
        last = pl.Series(self.score_name, scores, nan_to_null=True).round_sig_figs(_SCORE_DIGITS)
        header = not self.started and (self.stream.has_header or self.scores_only)
        if self.as_typed:
            names = pl.DataFrame(schema=[*self.names, self.score_name] if header else None)
            start = frame_bytes(names, self.dialect, first=True) if header else b""
            text = self._typed(piece, changed, fills, last)
            file.write(start + self.dialect.encode(text, first=not (self.started or header)))
        else:
            filled[changed] = fills.to_numpy()
            frame = self._frame(piece, filled, last)
            file.write(frame_bytes(frame, self.dialect, first=not self.started, header=header))
        file.flush()
        self.started = True

    def _typed(self, piece: Piece, changed: Array, fills: pl.Series, scores: pl.Series) -> str:
        """Only the gaps are spelled anew, which keeps the rest as typed and is several times quicker."""
        assert piece.fields is not None
        count, width, dialect = len(scores), len(self.names), self.dialect
        rows, columns = np.nonzero(changed)
        places, texts = self.columns[columns], self._spelled(fills)
        if signs := self.stream.percent_signs:
            texts += pl.Series(places).replace_strict(signs, default="", return_dtype=pl.String)
        fields = piece.fields.clone().scatter(rows * width + places, texts)
        labels = (width * np.arange(count)[:, None] + np.array(self.labels, int)).ravel()
        if len(labels):
            fields = fields.scatter(labels, marked_fields(fields.gather(labels)))
        lines = fields.reshape((count, -1)).arr.join(dialect.separator) + dialect.separator + self._spelled(scores)
        return lines.str.join(dialect.newline).item() + dialect.newline

    def _spelled(self, numbers: pl.Series) -> pl.Series:
        texts = numbers.cast(pl.String).fill_null("")
        return texts.str.replace(".", ",", literal=True) if self.dialect.decimal == "," else texts

    def _frame(self, piece: Piece, filled: Array, scores: pl.Series) -> pl.DataFrame:
        if self.scores_only:
            frame, places = pl.DataFrame({self.line_name: piece.lines}), np.array([-1])
        else:
            order = np.argsort(self.columns)
            places = self.columns[order]
            frame = pl.from_numpy(filled[:, order], [self.names[at] for at in places], orient="row")
            frame = frame.fill_nan(None) if np.isnan(filled).any() else frame
        for earlier, at in enumerate(self.labels):
            frame.insert_column(earlier + int(np.searchsorted(places, at)), piece.column(at).alias(self.names[at]))
        return frame.insert_column(frame.width, scores)
