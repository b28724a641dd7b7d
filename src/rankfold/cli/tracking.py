"""The work of `rankfold track`, apart from its flags so that `--help` need not import it.

The saved state always matches the output: both hold the same rows, however the run ended.
"""

import copy
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import polars as pl

from rankfold.base.archive import read_archive, write_archive
from rankfold.base.arrays import Array
from rankfold.base.phrases import listed
from rankfold.cli.console import check_outputs, progress, say
from rankfold.errors import InputError
from rankfold.io.frames import distinct, write_frame
from rankfold.io.pieces import Piece, TableStream
from rankfold.io.scored_rows import ScoredRows
from rankfold.io.streams import Format, format_named, holds_only_numbers, is_pipe, is_standard, writing
from rankfold.kernels.threads import using_threads
from rankfold.schema.kinds import Kind
from rankfold.schema.table import names_a_percentage
from rankfold.streaming.tracker import ARCHIVE_KIND, Oversized, Tracker

_SAVE_SECONDS = 60


class TrackOutputs(NamedTuple):
    rows: Path
    state: Path | None
    components: Path | None
    live: bool
    """Whether rows appear as they are written. Otherwise their file takes its name when the run ends."""


def plan_outputs(source: Path, rows: Path, state: Path | None, components: Path | None) -> TrackOutputs:
    check_outputs((rows, (state, ARCHIVE_KIND), components), source)
    if state and is_standard(state):
        raise InputError("--state is read as well as written, so it cannot be -. Name a file.")
    if format_named(rows) != Format.TEXT:
        raise InputError(f"Cannot write {rows} row by row. Name a text file: .csv, .tsv or .csv.gz.")
    return TrackOutputs(
        rows, state, components, is_standard(rows) or (is_pipe(source) and rows.suffix.lower() != ".gz")
    )


class Run:
    def __init__(self, stream: TableStream, left: dict[int, str], settings: dict[str, Any], state: Path | None) -> None:
        self.stream, self.names = stream, distinct(stream.names)
        self.columns = np.setdiff1d(np.arange(len(self.names)), np.array(list(left), int))
        if state and state.exists():
            self._resume(state, settings)
        elif len(self.columns) < 2:
            raise InputError(
                f"{stream.name} has {len(self.columns)} of the two or more columns of measurements that are needed. "
                "If it was misread, name its --separator or --decimal, or a column to --use."
            )
        else:
            self.tracker = Tracker(
                len(self.columns), **settings | {"standardize": settings["standardize"] is not False}
            )
        others = np.setdiff1d(np.arange(len(self.names)), self.columns).tolist()
        self.labels = {at: left.get(at, "not in the state") for at in others if left.get(at) != Kind.EMPTY}
        self.n_rows = self.n_filled = self.last_line = self.top_line = 0
        self.top_score = 0.0
        self._named_percentages = np.flatnonzero(list(map(names_a_percentage, self.names)))
        self._highest = self.tracker.subspace().highest if self.tracker.n_rows else np.full(len(self.columns), np.nan)

    def _resume(self, state: Path, settings: dict[str, Any]) -> None:
        """The state names its columns, so that a later file is read as the first was."""
        stream = self.stream
        with read_archive(state, ARCHIVE_KIND) as arrays:
            self.tracker = tracker = Tracker.from_arrays(arrays)
            if "names" in arrays and stream.has_header:
                places = {name: at for at, name in enumerate(self.names)}
                if lacking := [name for name in arrays["names"].tolist() if name not in places]:
                    raise InputError(
                        f"{stream.name} has no column {lacking[0]!r}, which {state} tracks. Add it, even empty."
                    )
                self.columns = np.array([places[name] for name in arrays["names"].tolist()])
            elif "columns" in arrays and arrays["columns"].shape == (len(self.names),):
                self.columns = np.argsort(arrays["columns"])[-tracker.n_columns :]
        if len(self.columns) != tracker.n_columns:
            raise InputError(
                f"{state} tracks {tracker.n_columns} columns, and {stream.name} has {len(self.columns)} of "
                "measurements. Choose them with --use and --ignore, or name a new --state."
            )
        if changed := tracker.differences(**settings):
            flag, was = changed[0].replace("_", "-"), getattr(tracker.settings, changed[0])
            raise InputError(f"{state} was begun with --{flag} {was}. Leave the flag out, or name a new --state.")

    def follow(self, outputs: TrackOutputs, *, from_line: int, scores_only: bool) -> None:
        stream, pieces = self.stream, self.stream.measured(self.columns, from_line)
        if not (first := next(pieces, None)):  # before the output is opened, which may empty an older one
            raise InputError(f"{stream.name} has no row from {stream.unit} {from_line:,} on. Lower --from-line.")
        writer = ScoredRows(stream, self.columns, self.labels, outputs.rows, scores_only=scores_only)
        say(*self._plan())
        stopped: BaseException | None = None
        try:
            with _opened(outputs) as file, _on_stop(signal.default_int_handler):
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
        say(*self._summary())
        if stopped:
            kept = f", and {outputs.state} holds them. Go on with --from-line {self.last_line + 1} and another -o"
            say(f"The rows up to {stream.unit} {self.last_line} are written{kept if outputs.state else ''}.")
            raise stopped

    def _write_all(
        self, pieces: Iterator[tuple[Piece, Array]], writer: ScoredRows, file: BinaryIO, checkpoint: Path | None
    ) -> None:
        saved = time.monotonic()
        with progress("Rows") as advance, using_threads():
            for piece, values in pieces:
                tracker = copy.copy(self.tracker)  # which takes over once its rows are written
                try:
                    scores, filled = tracker.follow(values)
                except Oversized as cell:
                    place = self.stream.place(piece.lines[cell.row], self.columns[cell.column])
                    raise InputError(f"{place} {cell.complaint}") from None
                self._cap_percentages(values, filled)
                with _uninterrupted():
                    writer.write(file, piece, values, filled, scores)
                    self.tracker = tracker
                    self._count(piece.lines, scores, int(np.isnan(values).sum() - np.isnan(filled).sum()))
                advance(by=len(values))
                if time.monotonic() > saved + _SAVE_SECONDS:
                    self._save(checkpoint)
                    saved = time.monotonic()

    def _cap_percentages(self, values: Array, filled: Array) -> None:
        """Their fills stay within 100 for as long as their values have."""
        said = np.isin(self.columns, [*self._named_percentages, *self.stream.percent_signs])
        highest = np.fmax.accumulate(np.vstack([self._highest[said], values[:, said]]))[1:]
        capped = np.isnan(values[:, said]) & (highest < 100.001)  # a state knows its extremes to float32
        filled[:, said], self._highest[said] = np.minimum(filled[:, said], np.where(capped, 100, np.inf)), highest[-1]

    def _count(self, lines: Array, scores: Array, n_filled: int) -> None:
        self.n_rows, self.n_filled, self.last_line = self.n_rows + len(lines), self.n_filled + n_filled, int(lines[-1])
        if scores[top := np.nan_to_num(scores).argmax()] > self.top_score:
            self.top_score, self.top_line = float(scores[top]), int(lines[top])

    def _save(self, path: Path | None) -> None:
        if path:
            places = np.full(len(self.names), -1)
            places[self.columns] = np.arange(len(self.columns))
            names = {"names": [self.names[at] for at in self.columns]} if self.stream.has_header else {}
            write_archive(path, ARCHIVE_KIND, self.tracker.to_arrays() | names | {"columns": places})

    def _write_components(self, path: Path) -> None:
        found = self.tracker.subspace()
        columns = {} if holds_only_numbers(path) else {"column": [self.names[at] for at in self.columns]}
        axes = {f"component_{number}": axis for number, axis in enumerate(found.components, 1)}
        write_frame(
            pl.DataFrame(columns | {"mean": found.mean, "scale": found.scale} | axes), path, self.stream.dialect
        )

    def _plan(self) -> list[str]:
        tracker, left = self.tracker, [f"{self.names[at]} ({why})" for at, why in self.labels.items()]
        after = f", after {tracker.n_rows:,} earlier rows" * bool(tracker.n_rows)
        lines = [f"Tracking {tracker.n_columns:,} columns at rank {tracker.settings.rank}{after}."]
        return lines + [f"Left as they are: {listed(left)}."] * bool(left)

    def _summary(self) -> list[str]:
        found = self.tracker.subspace()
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
def _opened(outputs: TrackOutputs) -> Iterator[BinaryIO]:
    direct = outputs.live and not is_standard(outputs.rows)
    with outputs.rows.open("wb") if direct else writing(outputs.rows) as file:
        yield file


@contextmanager
def _on_stop(handler: Callable[..., Any]) -> Iterator[None]:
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
