"""The work of `rankfold track`, apart from its flags so that `--help` need not import it.

The saved state always matches the output: both hold the same rows, however the run ended.
"""

import copy
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import IO

import numpy as np
import polars as pl

from rankfold.base.arrays import Array
from rankfold.base.phrases import listed
from rankfold.cli.console import progress, say
from rankfold.cli.track_outputs import TrackOutputs
from rankfold.errors import InputError
from rankfold.io.frames import distinct, write_frame
from rankfold.io.pieces import Piece, TableStream
from rankfold.io.scored_rows import ScoredRows
from rankfold.io.streams import holds_only_numbers
from rankfold.kernels.threads import using_threads
from rankfold.schema.kinds import Kind
from rankfold.schema.settings import DataSettings
from rankfold.streaming.table import TrackedTable
from rankfold.streaming.tracker import Oversized
from rankfold.streaming.wild import WildCells

_SAVE_SECONDS = 60
_MOST_NOTES = 10


class Run:
    def __init__(
        self,
        stream: TableStream,
        settings: DataSettings,
        state: Path | None,
        *,
        rank: int | None,
        half_life: float | None,
        standardize: bool | None,
    ) -> None:
        self.stream, self.names, opening, is_named = stream, distinct(stream.names), stream.opening, stream.has_header
        if state and state.exists():
            self.tracked = TrackedTable.load(state)
            if changed := self.tracked.tracker.differences(rank=rank, half_life=half_life, standardize=standardize):
                flag, was = changed[0].replace("_", "-"), getattr(self.tracked.tracker.settings, changed[0])
                raise InputError(f"{state} was begun with --{flag} {was}. Leave the flag out, or name a new --state.")
        else:
            self.tracked = TrackedTable.begin(
                opening,
                settings,
                is_named=is_named,
                rank=rank,
                half_life=half_life,
                standardize=standardize is not False,
            )
        self.columns = self.tracked.positions(opening, is_named)
        self.tracked.add_codes(opening, self.columns, settings)
        self.n_rows = self.n_filled = self.last_line = self.top_line = 0
        self.top_score, self.n_notes = 0.0, 0
        self._lines = np.zeros(0, int)
        """Of the latest rows: those among which wild cells are yet to be named."""

    def follow(self, outputs: TrackOutputs, *, from_line: int, scores_only: bool) -> None:
        stream, pieces = self.stream, self.stream.measured(self.tracked.schema.values, self.columns, from_line)
        if not (first := next(pieces, None)):  # before the output is opened, which may empty an older one
            raise InputError(f"{stream.name} has no row from {stream.unit} {from_line:,} on. Lower --from-line.")
        writer = ScoredRows(stream, self.columns, outputs.rows, scores_only=scores_only)
        say(*self._plan())
        stopped: BaseException | None = None
        try:
            with outputs.opened(writer) as file, _on_stop(signal.default_int_handler):
                try:
                    self._write_all(chain([first], pieces), writer, file, outputs.state if outputs.live else None)
                except (InputError, KeyboardInterrupt) as reason:
                    if not self.n_rows:
                        raise
                    stopped = reason
        except OSError:
            if outputs.live and self.n_rows:
                self._save(outputs.state)
            raise
        self._save(outputs.state)
        if outputs.components:
            self._write_components(outputs.components)
        self.n_notes = 0
        self._name_wild(self.tracked.tracker.all_wild())
        say(*self._summary())
        if stopped:
            kept = f", and {outputs.state} holds them. Go on with --from-line {self.last_line + 1} and the same -o"
            say(f"The rows up to {stream.unit} {self.last_line} are written{kept if outputs.state else ''}.")
            raise stopped

    def _write_all(
        self, pieces: Iterator[tuple[Piece, Array]], writer: ScoredRows, file: IO[bytes], checkpoint: Path | None
    ) -> None:
        saved = -math.inf  # the first rows are saved at once, so that even a killed run is gone on from
        with progress("Rows") as advance, using_threads():
            for piece, values in pieces:
                tracked = copy.copy(self.tracked)  # which takes over once its rows are written
                tracked.tracker = copy.copy(tracked.tracker)
                try:
                    scores, filled = tracked.follow(values, self.stream.cells(piece))
                except Oversized as cell:
                    place = self.stream.place(piece.lines[cell.row], self.columns[cell.column])
                    raise InputError(f"{place} {cell.complaint}") from None
                with _uninterrupted():
                    writer.write(file, piece, values, filled, scores)
                    self.tracked = tracked
                    self._count(piece.lines, scores, int(np.isnan(values).sum() - np.isnan(filled).sum()))
                advance(by=len(values))
                self._name_wild(tracked.tracker.wild)
                self._lines = self._lines[max(len(self._lines) - tracked.tracker.waiting, 0) :]
                if time.monotonic() > saved + _SAVE_SECONDS:
                    self._save(checkpoint)
                    saved = time.monotonic()

    def _count(self, lines: Array, scores: Array, n_filled: int) -> None:
        self.n_rows, self.n_filled, self.last_line = self.n_rows + len(lines), self.n_filled + n_filled, int(lines[-1])
        self._lines = np.append(self._lines, lines)
        if scores[top := np.nan_to_num(scores).argmax()] > self.top_score:
            self.top_score, self.top_line = float(scores[top]), int(lines[top])

    def _name_wild(self, cells: WildCells) -> None:
        first = self.tracked.tracker.n_rows - len(self._lines)
        if len((cells := cells.since(first)).rows) and self.n_notes < _MOST_NOTES:
            self.n_notes += 1
            say(cells.described(lambda row, at: self.stream.place(self._lines[row - first], self.columns[at]), "--"))

    def _save(self, path: Path | None) -> None:
        if path:
            self.tracked.save(path)

    def _write_components(self, path: Path) -> None:
        found = self.tracked.tracker.subspace()
        columns = {} if holds_only_numbers(path) else {"column": [self.names[at] for at in self.columns]}
        axes = {f"component_{number}": axis for number, axis in enumerate(found.components, 1)}
        write_frame(
            pl.DataFrame(columns | {"mean": found.mean, "scale": found.scale} | axes), path, self.stream.dialect
        )

    def _plan(self) -> list[str]:
        tracker, kinds = self.tracked.tracker, {column.name: column.kind for column in self.tracked.schema.columns}
        others = (self.stream.names[at] for at in np.setdiff1d(np.arange(len(self.names)), self.columns))
        left = [f"{name} ({kinds.get(name, 'not in the state')})" for name in others if kinds.get(name) != Kind.EMPTY]
        after = f", after {tracker.n_rows:,} earlier rows" * bool(tracker.n_rows)
        lines = [f"Tracking {tracker.n_columns:,} columns at rank {tracker.settings.rank}{after}."]
        return lines + [f"Left as they are: {listed(left)}."] * bool(left)

    def _summary(self) -> list[str]:
        found = self.tracked.tracker.subspace()
        lines = [
            f"Rows: {self.n_rows:,}. Gaps filled: {self.n_filled:,}. "
            f"The components hold {found.variance_shares.sum():.1%} of the variance."
        ]
        lines += [f"Highest score: {self.top_score:.4g}, at {self.stream.unit} {self.top_line:,}."] * bool(
            self.top_line
        )
        lines += [f"Lines of totals or notes passed over: {self.stream.n_totals:,}."] * bool(self.stream.n_totals)
        if empty := [self.names[at] for at in self.columns[np.isnan(found.mean)]]:
            lines.append(f"Left empty, having had no value: {listed(empty)}.")
        return lines


@contextmanager
def _on_stop(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """For Ctrl-C, and for the SIGTERM with which a service is stopped."""
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """The first request to stop waits for the end of the block. A second acts at once, as a write may be stuck."""
    asked = False

    def note(*_: object) -> None:
        nonlocal asked
        if asked:
            raise KeyboardInterrupt
        asked = True

    with _on_stop(note):
        yield
    if asked:
        raise KeyboardInterrupt
