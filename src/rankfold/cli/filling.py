"""The work of `rankfold fill`, apart from its flags so that `--help` need not import it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.atomic import replacing
from rankfold.base.phrases import counted, listed
from rankfold.cli import fill_summary
from rankfold.cli.console import PAGE, check_outputs, progress, say, wrote
from rankfold.errors import ConvergenceWarning, InputError
from rankfold.io.frames import dump_frame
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

    def finished(self, estimate: Array) -> Array:
        """The table with the estimate in its gaps: rounded, but never past a bound or a limit, nor to zero."""
        table, estimate = self.table, estimate if self.order is None else estimate[:, self.order]
        rounded, (low, high) = table.rounded(estimate), table.schema.bounds
        if not np.isnan([low, high]).all():
            rounded = rounded.clip(np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf))
        if (censored := table.given.censored) is not None:
            cells, side = (censored.rows, censored.cols), np.where(censored.above, -1, 1)
            rounded[cells] = np.where(side * rounded[cells] > side * censored.limits, estimate[cells], rounded[cells])
        rows, cols = np.nonzero((rounded == 0) & (estimate > 0) & (np.fmin.reduce(table.values) > 0))
        rounded[rows, cols] = [float(f"{value:.2g}") for value in estimate[rows, cols]]
        np.copyto(rounded, table.values, where=~np.isnan(table.values))
        return rounded

    def place_of(self, col: int) -> int:
        """Among the table's measured columns, of one of the model's."""
        return col if self.order is None else int(np.argmax(self.order == col))


def learn(
    table: Table, settings: DataSettings, outputs: FillOutputs, time_series: bool | None, **options: Any
) -> FittedTable | None:
    """None if there is no gap, and no output that needs a model."""
    # A row of bare separators is a missed reading in a series of nothing but numbers, and otherwise just spacing.
    is_bare = set(table.left.values()) <= {Kind.EMPTY} and not table.schema.worded and time_series is not False
    has_spacers = is_bare and len(table.grid.is_spacer) > len(table.rows)
    if not (has_spacers or np.isnan(table.values).any() or outputs.need_a_model):
        return None
    filling = FittedTable.fitted(table, settings, time_series, **options)
    if has_spacers and filling.imputation.model.validation.uses_row_order:
        return FittedTable.fitted(table.with_spacers(), settings, True, **options)
    return filling


def write(table: Table, filling: FittedTable | None, outputs: FillOutputs, *, level: float, seed: int) -> None:
    table = filling.table if filling else table
    filled = filling.finished(filling.imputation.fill(filling.arranged)) if filling else table.values
    is_filled = np.isnan(table.values) & ~np.isnan(filled)
    ends = [filled] * 2
    if filling and outputs.intervals:
        ends = list(map(filling.finished, filling.imputation.interval(filling.arranged, level)))
    # Every file is written out before the first takes its place, and only then is anything said of them.
    with warnings.catch_warnings(record=True) as said, ExitStack() as files:
        if filling and outputs.save:
            filling.imputation.save(files.enter_context(replacing(outputs.save)))
        for path, dump in chain(
            _model_dumps(filling, outputs, seed) if filling else (), _dumps(table, outputs, filled, ends)
        ):
            with writing(path, files) as file:
                dump(file)

    lines = ["There is no gap to fill. If a code marks them, name it with --missing."]
    if filling and np.isnan(table.values).any():
        _, imputation, arranged, order = filling
        lines = fill_summary.decisions(imputation, arranged)
        lines += fill_summary.outcome(imputation, arranged, is_filled, was_fitted=order is None)
        wild = imputation.model.validation.wild_cells if order is None else imputation.wild_cells(arranged)
        cells = [(row, filling.place_of(col)) for row, col in map(arranged.cell, wild[:5])]
        if places := [f"{table.values[cell]:g} ({table.place(*cell)})" for cell in cells]:
            lines.append(f"Kept, but too far out to learn from: {listed(places, 4)}; {len(wild):,} in all.")
        if (kept := np.isnan(table.values) & ~is_filled).any():
            names = [table.names[at] for at in np.flatnonzero(kept.any(0))]
            lines.append(f"Cells left as they are: {int(kept.sum()):,}, in {listed(names)}.")
    draws = [f"Draws: {outputs.draws[0]} to {outputs.draws[-1]}."] if outputs.draws else []
    say(*table.describe(), *lines, *fill_summary.gaps_left(table), *draws, wrote(*outputs[:-1]))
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
        for path, dump in _dumps(table, outputs, filled, ends):
            with writing(path, files) as file:
                dump(file)
    say(
        f"Read an array of {' × '.join(map(str, shape))} ({table.grid.describe()}).",
        f"Filled {counted(gaps.sum(), 'gap')} ({gaps.mean():.1%} of the cells) from all its axes.",
        f"Rank {fit.rank}; stopped after {fit.n_iter} sweeps: {fit.stop_reason.replace('_', ' ')}.",
        wrote(*outputs[:-1]),
    )


def _dumps(table: Table, outputs: FillOutputs, filled: Array, ends: list[Array]) -> Iterator[tuple[Path, Dump]]:
    """The table, its mask and its intervals."""
    gaps, worded = np.isnan(table.values), table.schema.worded
    if outputs.mask:
        shown = [at for at in range(len(table.names)) if at not in worded or gaps[:, at].any()]
        mask = (gaps & ~np.isnan(filled))[:, shown].astype(np.int8)
        yield outputs.mask, _beside_labels(table, outputs.mask, shown, mask, [table.names[at] for at in shown])
    if outputs.intervals:
        shown = [at for at in range(len(table.names)) if at not in worded]
        pairs = np.stack([end[:, shown] for end in ends], axis=2)
        names = [f"{table.names[at]}_{end}" for at in shown for end in ("low", "high")]
        yield outputs.intervals, _beside_labels(table, outputs.intervals, shown, pairs, names)
    yield outputs.table, partial(table.dump, outputs.table, values=filled)


def _model_dumps(filling: FittedTable, outputs: FillOutputs, seed: int) -> Iterator[tuple[Path, Dump]]:
    if outputs.probabilities:
        yield outputs.probabilities, _probabilities(filling, outputs.probabilities)
    if outputs.report:
        yield outputs.report, _report(filling)
    if outputs.draws:
        draws = filling.imputation.sample(filling.arranged, len(outputs.draws), seed)
        for path, draw in zip(outputs.draws, draws, strict=True):
            yield path, partial(filling.table.dump, path, values=filling.finished(draw))


def _probabilities(filling: FittedTable, path: Path) -> Dump:
    table, chances = filling.table, filling.imputation.probabilities(filling.arranged)
    found = dict(sorted((filling.place_of(col), part) for col, part in chances.items()))
    if not (shown := [at for at in found if np.isnan(table.values[:, at]).any()]):
        raise InputError("--probabilities needs a binary, ordinal or category column with gaps. Name one with --kind.")
    columns = {at: table.schema.columns[table.columns[at]] for at in shown}
    names = [f"{table.names[at]}={column.spelled(level)}" for at, column in columns.items() for level in column.levels]
    return _beside_labels(table, path, shown, np.hstack([found[at] for at in shown]).round(4), names)


def _report(filling: FittedTable) -> Dump:
    from rankfold.report.table import table_page
    from rankfold.tables.imputation import context

    table, imputation, arranged, _ = filling
    columns = imputation.arrangement.columns
    page = table_page(
        imputation.model,
        arranged.values,
        title=Path(table.grid.name).name,
        names=[column.name for column in columns],
        columns=columns,
        remarks=imputation.remarks("--keep-absent"),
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
