"""The work of `rankfold fill`, apart from its flags so that `--help` need not import it."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.atomic import replacing
from rankfold.base.phrases import counted
from rankfold.cli import fill_summary
from rankfold.cli.console import PAGE, check_outputs, progress, say, wrote
from rankfold.cli.fill_blocks import LargeTable
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.io.appending import Appending
from rankfold.io.frames import dump_frame
from rankfold.io.grids import Grid
from rankfold.io.streams import holds_only_numbers, is_pipe, is_standard, suffixes, writing
from rankfold.io.tables import Table
from rankfold.schema.arrangement import ArrangedTable
from rankfold.schema.kinds import Kind
from rankfold.schema.limits import evident_bounds
from rankfold.schema.settings import DataSettings

if TYPE_CHECKING:
    from rankfold.tables.imputation import Imputation

Dump = Callable[[BinaryIO], object]


class FillOutputs(NamedTuple):
    table: Path
    intervals: Path | None
    mask: Path | None
    probabilities: Path | None
    report: Path | None
    save: Path | None
    draws: list[Path]

    @property
    def need_a_model(self) -> bool:
        return bool(self.probabilities or self.report or self.save or self.draws)


def plan_outputs(
    source: Path, model: Path | None, output: Path | None, in_place: bool, n_draws: int, **others: Path | None
) -> FillOutputs:
    """Before any work: where everything goes, with nothing written over an input or over another output."""
    if in_place and (output or not source.is_file()):
        raise InputError("--in-place replaces a file, and takes no -o. Give one or the other.")
    table = source if in_place else output or _beside(source)
    if n_draws and is_pipe(table):
        raise InputError("--draws writes a file for each draw, named after the output. Give -o a file.")
    outputs = FillOutputs(table, **others, draws=[_tagged(table, f"draw{at + 1}") for at in range(n_draws)])
    if outputs.save and is_standard(outputs.save):
        raise InputError("--save cannot be -. Name a file.")
    planned = [*outputs[:4], (outputs.report, PAGE), (outputs.save, "imputer"), *outputs.draws]
    check_outputs(planned[in_place:], source, *[model] if model else [])
    return outputs


def _beside(source: Path) -> Path:
    if source.is_dir():
        return source.resolve().with_name(f"{source.resolve().stem}.filled.parquet")
    if is_standard(source) or not source.is_file():
        return Path("-")
    return _tagged(source, "filled")


def _tagged(path: Path, tag: str) -> Path:
    ending = suffixes(path)
    return path.with_name(f"{path.name.removesuffix(ending)}.{tag}{ending}")


class FittedTable(NamedTuple):
    table: Table
    imputation: "Imputation"
    arranged: ArrangedTable
    order: Array | None = None
    """With a saved model: the place among its columns of each of the table's."""
    sample: Table | None = None
    """If the table is one block of a file: the rows that stand for all of it."""
    context: tuple[ArrangedTable, slice] | None = None
    """Its rows with those around them, and which are its own."""
    mended: dict[int, tuple[Array, Array]] | None = None
    """By column, the places and values of the fills that other blocks overrule."""

    @classmethod
    def fitted(cls, table: Table, settings: DataSettings, time_series: bool | None, **options: Any) -> "FittedTable":
        from rankfold.tables.imputation import Imputation

        with progress("Fitting") as advance:
            use: bool | Literal["auto"] = "auto" if time_series is None else time_series
            found = Imputation.fit(
                table.cells, table.schema, table.given, settings, time_series=use, callback=advance, **options
            )
        schema = found[0].arrangement.schema
        return cls(table if np.array_equal(schema.measured, table.columns) else replace(table, schema=schema), *found)

    @classmethod
    def saved(cls, table: Table, imputation: "Imputation") -> "FittedTable":
        order = np.argsort(imputation.arrangement.schema.located(table.cells))
        return cls(table, imputation, imputation.arrangement.read(table.cells, table.given.moved_to(order)), order)

    @property
    def uses_row_order(self) -> bool:
        return self.imputation.model.validation.uses_row_order

    def over(self, block: Grid) -> "FittedTable":
        table = self.table.over(block)
        given = table.given if self.order is None else table.given.moved_to(self.order)
        return self._replace(
            table=table, arranged=self.imputation.arrangement.read(table.cells, given), sample=self.table
        )

    def among(self, wider: "FittedTable") -> "FittedTable":
        start = int(wider.table.places.searchsorted(self.table.grid.places[0]))
        return self._replace(context=(wider.arranged, slice(start, start + len(self.table.rows))))

    def fill(self) -> Array:
        arranged, own = self.context or (self.arranged, slice(None))
        filled, places = self.finished(self.imputation.fill(arranged)[own]), self.table.places
        for at, (rows, values) in (self.mended or {}).items():
            here = slice(*rows.searchsorted(self.table.grid.places[[0, -1]] + [0, 1]))
            filled[places.searchsorted(rows[here]), at] = values[here]
        return filled

    def interval(self, level: float, filled: Array) -> list[Array]:
        arranged, own = self.context or (self.arranged, slice(None))
        low, high = (self.finished(end[own]) for end in self.imputation.interval(arranged, level))
        for at in self.mended or ():
            low[:, at], high[:, at] = np.minimum(low[:, at], filled[:, at]), np.maximum(high[:, at], filled[:, at])
        return [low, high]

    def probabilities(self) -> dict[int, Array]:
        arranged, own = self.context or (self.arranged, slice(None))
        return {self.place_of(col): part[own] for col, part in self.imputation.probabilities(arranged).items()}

    def finished(self, estimate: Array) -> Array:
        """The table with the estimate in its gaps: rounded, but never past a bound or a limit, nor to zero."""
        table, estimate = self.table, estimate if self.order is None else estimate[:, self.order]
        rounded, (low, high) = (usual := self.sample or table).rounded(estimate), table.schema.bounds
        if not np.isnan([low, high]).all():
            rounded = rounded.clip(np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf))
        if (censored := table.given.censored) is not None:
            cells, side = (censored.rows, censored.cols), np.where(censored.above, -1, 1)
            rounded[cells] = np.where(side * rounded[cells] > side * censored.limits, estimate[cells], rounded[cells])
        rows, cols = np.nonzero((rounded == 0) & (estimate > 0) & (usual.ends[0] > 0))
        rounded[rows, cols] = [float(f"{value:.2g}") for value in estimate[rows, cols]]
        np.copyto(rounded, table.values, where=~np.isnan(table.values))
        return rounded

    def place_of(self, col: int) -> int:
        """Among the table's measured columns, of one of the model's."""
        return col if self.order is None else int(np.argmax(self.order == col))


def learn(
    table: Table,
    settings: DataSettings,
    outputs: FillOutputs,
    time_series: bool | None,
    is_sample: bool,
    **options: Any,
) -> FittedTable | None:
    """None if there is no gap, and no output that needs a model."""

    def fitted(table: Table, time_series: bool | None) -> FittedTable:
        return FittedTable.fitted(table, settings, time_series, places=table.places if is_sample else None, **options)

    # A row of bare separators is a missed reading in a series of nothing but numbers, and otherwise just spacing.
    is_bare = set(table.left.values()) <= {Kind.EMPTY} and not table.schema.worded and time_series is not False
    has_spacers = is_bare and len(table.grid.is_spacer) > len(table.rows)
    if not (is_sample or has_spacers or np.isnan(table.values).any() or outputs.need_a_model):
        return None
    filling = fitted(table, time_series)
    return fitted(table.with_spacers(), True) if has_spacers and filling.uses_row_order else filling


def write(
    table: Table,
    filling: FittedTable | None,
    large: LargeTable | None,
    outputs: FillOutputs,
    *,
    level: float,
    seed: int,
) -> None:
    """If the table is `large`, the one given is its sample."""
    table, tally = filling.table if filling else table, fill_summary.FillCounts()
    n_rows = large.rows_like(table) if large else len(table.rows)
    parts: Iterable[FittedTable | None] = large.parts(filling) if large and filling else [filling]
    # Every file is written out before the first takes its place, and only then is anything said of them.
    with warnings.catch_warnings(record=True) as said, ExitStack() as files, ExitStack() as unfinished:

        @cache
        def appending(path: Path, large: LargeTable) -> Any:
            file = unfinished.enter_context(writing(path, files))
            return unfinished.enter_context(Appending(str(path), file, n_rows, large.group_bytes))

        if filling and outputs.save:
            filling.imputation.save(files.enter_context(replacing(outputs.save)))
        for path, dump in _model_dumps(filling, outputs, seed, n_rows) if filling else ():
            with writing(path, files) as file:
                dump(file)
        with progress("Filling", n_rows) if large else nullcontext(lambda by: None) as advance:
            for part in parts:
                own, filled = (part.table, part.fill()) if part else (table, table.values)
                ends = part.interval(level, filled) if part and outputs.intervals else [filled] * 2
                chances = part.probabilities() if part and outputs.probabilities else {}
                for path, dump in _dumps(own, table, outputs, filled, ends, chances):
                    with nullcontext(appending(path, large)) if large else writing(path, files) as file:
                        dump(file)
                tally.add(own, part, filled)
                advance(by=len(own.rows))

    lines = ["There is no gap to fill. If a code marks them, name it with --missing."]
    if filling and tally.has_gaps:
        lines = tally.lines(filling, is_sample=bool(large))
    draws = [f"Draws: {outputs.draws[0]} to {outputs.draws[-1]}."] if outputs.draws else []
    say(*table.describe(n_rows), *lines, *tally.gaps_left(), *draws, wrote(*outputs[:-1]))
    for warning in said:
        warnings.warn(warning.message, stacklevel=1)
    if filling and filling.order is None and not (reason := filling.imputation.model.validation.stop_reason).converged:
        warnings.warn(reason.advice.replace("max_iter", "--max-iter"), ConvergenceWarning, stacklevel=1)


def fill_array(table: Table, shape: tuple[int, ...], outputs: FillOutputs, *, level: float, **options: Any) -> None:
    """With three or more axes, each of which may have structure that rows and columns would lose."""
    from rankfold.completion.call import complete

    columns = tuple(replace(column, kind=Kind.AMOUNT) for column in table.schema.columns)  # empty ones too
    table = replace(table, schema=replace(table.schema, columns=columns))
    gaps, copies = np.isnan(table.values), [table.values.copy() for _ in range(3 if outputs.intervals else 1)]
    with progress("Fitting") as advance:
        fit = complete(table.values.reshape(shape), callback=advance, **options)
    copies[0][gaps] = fit.to_dense().reshape(gaps.shape)[gaps]
    low, high = evident_bounds(table.values.reshape(-1, 1))
    if outputs.intervals:
        copies[1][gaps], copies[2][gaps] = fit.interval(*np.nonzero(gaps.reshape(shape)), level=level)
    filled, *ends = (copy.clip(low, high).round() if table.cells.stored else copy.clip(low, high) for copy in copies)
    with ExitStack() as files:
        for path, dump in _dumps(table, table, outputs, filled, ends, {}):
            with writing(path, files) as file:
                dump(file)
    say(
        f"Read an array of {' × '.join(map(str, shape))} ({table.grid.describe()}).",
        f"Filled {counted(gaps.sum(), 'gap')} ({gaps.mean():.1%} of the cells) from all its axes.",
        f"Rank {fit.rank}; stopped after {fit.n_iter} sweeps: {fit.stop_reason.replace('_', ' ')}.",
        wrote(*outputs[:-1]),
    )


def _dumps(
    table: Table, sample: Table, outputs: FillOutputs, filled: Array, ends: list[Array], chances: dict[int, Array]
) -> Iterator[tuple[Path, Dump]]:
    """The table, and what is written beside its rows. Which columns have gaps is told by the `sample`, or the whole."""
    worded = table.schema.worded
    if outputs.probabilities:
        shown = [at for at in sorted(chances) if np.isnan(sample.values[:, at]).any()]
        yield outputs.probabilities, _probabilities(table, outputs.probabilities, shown, chances)
    if outputs.mask:
        shown = [at for at in range(len(table.names)) if at not in worded or np.isnan(sample.values[:, at]).any()]
        mask = (np.isnan(table.values) & ~np.isnan(filled))[:, shown].astype(np.int8)
        yield outputs.mask, _beside_labels(table, outputs.mask, shown, mask, [table.names[at] for at in shown])
    if outputs.intervals:
        shown = [at for at in range(len(table.names)) if at not in worded]
        pairs = np.stack([end[:, shown] for end in ends], axis=2)
        names = [f"{table.names[at]}_{end}" for at in shown for end in ("low", "high")]
        yield outputs.intervals, _beside_labels(table, outputs.intervals, shown, pairs, names)
    yield outputs.table, partial(table.dump, outputs.table, values=filled)


def _model_dumps(filling: FittedTable, outputs: FillOutputs, seed: int, n_rows: int) -> Iterator[tuple[Path, Dump]]:
    if outputs.report:
        yield outputs.report, _report(filling, n_rows)
    if outputs.draws:
        draws = filling.imputation.sample(filling.arranged, len(outputs.draws), seed)
        for path, draw in zip(outputs.draws, draws, strict=True):
            yield path, partial(filling.table.dump, path, values=filling.finished(draw))


def _probabilities(table: Table, path: Path, shown: list[int], found: dict[int, Array]) -> Dump:
    if not shown:
        raise InputError("--probabilities needs a binary, ordinal or category column with gaps. Name one with --kind.")
    columns = {at: table.schema.columns[table.columns[at]] for at in shown}
    names = [f"{table.names[at]}={column.spelled(level)}" for at, column in columns.items() for level in column.levels]
    return _beside_labels(table, path, shown, np.hstack([found[at] for at in shown]).round(4), names)


def _report(filling: FittedTable, n_rows: int) -> Dump:
    from rankfold.report.table import table_page
    from rankfold.tables.imputation import context

    table, imputation, arranged, *_ = filling
    columns, remarks = imputation.arrangement.columns, imputation.remarks("--keep-absent")
    if len(table.rows) < n_rows:
        remarks.append(f"This page describes a sample of {len(table.rows):,} of the table's {n_rows:,} rows.")
    if filling.order is not None:
        remarks.append("The errors and the coverage are those on the table that the saved model was fitted to.")
    page = table_page(
        imputation.model,
        arranged.values,
        title=Path(table.grid.name).name,
        names=[column.name for column in columns],
        columns=columns,
        remarks=remarks,
        **context(arranged),
    )
    return lambda file: file.write(page.encode(errors="replace"))


def _beside_labels(table: Table, path: Path, shown: list[int], values: Array, names: list[str]) -> Dump:
    """The columns of words that are not `shown` serve as labels."""
    if not names:
        raise InputError(f"{table.grid.name} has no column of numbers to write to {path}. Leave that output out.")
    labels = {int(table.columns[at]): Kind.TEXT for at in table.schema.worded if at not in shown}
    frame = replace(table, schema=table.schema.with_kinds(labels)).result(values, names)
    return partial(
        dump_frame, frame[:, -len(names) :] if holds_only_numbers(path) else frame, path, dialect=table.dialect
    )
