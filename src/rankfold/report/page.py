"""What both pages share: their parts, the verdict, and rendering."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from rankfold.base.arrays import Array
from rankfold.base.phrases import counted
from rankfold.core.loop import StopReason
from rankfold.data.entries.sharded import ShardedMatrix, row_blocks
from rankfold.report import charts
from rankfold.report.charts import Curve, chart

_NAMED = 12
_MOST_SINGULAR_VALUES = 80
_COVERAGE_SLACK = 0.03


class Verdict(NamedTuple):
    tone: str
    """One of "good", "mixed" and "poor"."""
    headline: str
    reason: str


class Shortfall(NamedTuple):
    """Rows, columns or blocks with too little data, and what that means for them."""

    total: int
    what: str
    examples: list[str]


def shortfall(positions: Array, what: str, name: Callable[[int], object]) -> Shortfall:
    return Shortfall(len(positions), what, [str(name(int(at))) for at in positions[:_NAMED]])


def stray_blocks(observed: scipy.sparse.csr_array | ShardedMatrix) -> tuple[Array, Array]:
    """The block of each row and of each column, where blocks share no observed cell.

    They are numbered from 0 by falling number of cells, and a row or column with no cell gets -1.
    """
    n_rows, n_cols = observed.shape
    labels, first_cols, sizes = np.arange(n_cols), np.zeros(n_rows, np.intp), np.diff(observed.indptr)
    for rows in row_blocks(observed):  # a few rows at a time join up the columns' blocks
        part, filled = observed[rows], sizes[rows] > 0
        first_cols[rows][filled] = part.indices[part.indptr[:-1][filled]]
        offsets = np.pad(part.indptr, (n_cols, 0))  # columns are the first nodes, and need no edges of their own
        links = scipy.sparse.csr_array((np.ones(part.nnz), labels[part.indices], offsets), (len(offsets) - 1,) * 2)
        labels = connected_components(links, directed=False)[1][labels]
    cells = np.bincount(labels[first_cols], sizes, n_cols)
    numbers = np.where(cells > 0, np.argsort(np.argsort(-cells, kind="stable")), -1)[labels]
    return np.where(sizes > 0, numbers[first_cols], -1), numbers


def block_shortfall(
    row_blocks: Array, col_blocks: Array, nouns: tuple[str, str], col_name: Callable[[int], object]
) -> Shortfall:
    def describe(block: int) -> str:
        cols = np.flatnonzero(col_blocks == block)
        names = ", ".join(str(col_name(int(col))) for col in cols[:3]) + ", …" * (len(cols) > 3)
        return f"{counted(np.sum(row_blocks == block), nouns[0])} × {counted(len(cols), nouns[1])} ({names})"

    what = f"Blocks cut off from the largest one. Nothing links their {nouns[0]}s to the other {nouns[1]}s, so"
    return shortfall(np.arange(1, col_blocks.max(initial=0) + 1), f"{what} values across blocks are guesses.", describe)


def cautions(stop_reason: StopReason, coverage: Mapping[float, float], n_held_out: int) -> list[str]:
    """What should temper any verdict."""
    found = [] if stop_reason.converged else [f"The fit did not settle. {stop_reason.advice}"]
    if 0 < n_held_out < 100:
        found.append(f"Only {counted(n_held_out, 'value')} could be held out, so these errors are rough.")
    chance = 2 * math.sqrt(0.9 * 0.1 / max(n_held_out, 1))
    if coverage.get(0.9, math.nan) < 0.9 - _COVERAGE_SLACK - chance:
        found.append(f"The intervals are too narrow: the 90% ones held {coverage[0.9]:.0%} of the held-out values.")
    return found


def render(template: str, *, spectrum: Array, rank: int, history: Array, **parts: Any) -> str:
    """The page, with the charts of the spectrum and of convergence that both kinds have."""
    shown, residuals = spectrum[:_MOST_SINGULAR_VALUES], history["residual"]
    places, sweeps = np.arange(1, len(shown) + 1), np.arange(1, len(history) + 1)
    singular = [Curve("dots model", places[:rank], shown[:rank]), Curve("dots plain", places[rank:], shown[rank:])]
    progress = [Curve("line model", sweeps, residuals), Curve("dots model", sweeps[-1:], residuals[-1:])]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, percent=_percent, count="{:,}".format, counted=counted)
    return environment.get_template(template).render(
        spectrum=chart("direction", singular, log=_spans_decades(shown[:rank]), from_zero=True),
        convergence=chart("sweep", progress, log=_spans_decades(residuals)),
        rank=rank,
        sweeps=len(history),
        charts=charts,
        **parts,
    )


def _spans_decades(values: Sequence[float] | Array) -> bool:
    return len(values) > 0 and max(values) > 30 * min(values)


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "–"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.3g}"


def _percent(share: float) -> str:
    if not math.isfinite(share):
        return "–"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"
