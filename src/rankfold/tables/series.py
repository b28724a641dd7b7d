"""The trial of row order: the clock's cycles, a window of rows, and their blend with the row model."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.holdout import wins
from rankfold.tables.blend import Blend
from rankfold.tables.cycles import Cycles, find_cycles
from rankfold.tables.gaussian import GaussianTrial
from rankfold.tables.holdout import HeldOut
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Prediction
from rankfold.tables.trials import BEARABLE, CHEAP, RowTrial, sweep_work

_WINDOW_CELLS, _MOST_LAGS = 52, 32
_WINDOWS_PER_CELL, _WINDOWS_PER_CELL_IF_LONG = 4, 20


class SeriesTrial:
    def __init__(self, holdout: HeldOut, rows: RowTrial, order: RowOrder) -> None:
        self._plain, self._holdout, self._rows, self._order = holdout, holdout, rows, order
        self._cycles: Cycles | None = None
        self._trained: tuple[Blend, Prediction] | None = None
        self.window: GaussianTrial | None = None

    @property
    def model(self) -> Blend:
        window = self.window.model if self.window else None
        return replace(self._blend()[0], rows=self._rows.model, window=window, cycles=self._cycles)

    @property
    def hidden(self) -> Prediction:
        """Of the hidden cells, by a blend that had not seen them."""
        mean, variance = self._blend()[1]
        return Prediction(mean + (self._plain.truth - self._holdout.truth), variance)

    def sweeps(self, start: Callable[[HeldOut], RowTrial]) -> Iterator[None]:
        """`start` gives a new trial of the row model."""
        lags = _lags(np.isnan(self._holdout.given), self._order)
        if not lags and self._order.seconds is None:
            return
        blend, fills = self._simple(self._holdout, self._rows)
        if cycles := find_cycles(self._plain.given, self._order):
            plain, profile = self._plain, cycles.profile(self._order)
            holdout = plain._replace(given=plain.given - profile, truth=plain.truth - profile[plain.rows, plain.cols])
            yield from (rows := start(holdout)).sweeps()
            rival = self._simple(holdout, rows)
            # The cycles have proved themselves across stretches of time, and matter most in gaps too long to copy.
            if not wins(
                (fills[plain.cells] - plain.truth) ** 2, (rival[1][plain.cells] - holdout.truth) ** 2, plain.gaps
            ):
                self._cycles, self._holdout, self._rows, (blend, fills) = cycles, holdout, rows, rival
        if lags:
            given, judge = self._holdout.given, self._holdout.judge
            damping = 0.1 * min(judge(fills) ** 2, blend.roughness.mean() / 2) + 1e-8
            self.window = GaussianTrial(given, self._order, judge, lags=lags, fills=fills, damping=damping)
            yield from self.window.sweeps()

    def refit(self, scores: Array) -> Iterator[None]:
        """All but the row trial that it was given."""
        self._blend()
        if self._cycles:
            scores = scores - self._cycles.profile(self._order)
            yield from self._rows.refit(scores)
        if self.window:
            yield from self.window.refit(scores)

    def _simple(self, holdout: HeldOut, rows: RowTrial) -> tuple[Blend, Array]:
        """A blend with no window and no training, and its fills."""
        by_row = rows.prediction
        blend = Blend.untrained(rows.model, holdout.given, by_row.mean, self._order)
        return blend, blend.sources(holdout.given, self._order, by_row, None).default.mean

    def _blend(self) -> tuple[Blend, Prediction]:
        if not self._trained:
            given, by_row = self._holdout.given, self._rows.prediction
            blend = Blend.untrained(self._rows.model, given, by_row.mean, self._order)
            sources = blend.sources(given, self._order, by_row, self.window.prediction if self.window else None)
            self._trained = blend.trained(sources, self._holdout)
        return self._trained


def is_serial(scores: Array) -> bool:
    """Whether some column resembles itself a row later by more than chance."""
    known = np.nan_to_num(scores)
    products = known[1:] * known[:-1]
    return bool((np.abs(products.sum(0)) > 2.5 * np.sqrt(np.einsum("ij,ij->j", products, products))).any())


def _lags(missing: Array, order: RowOrder) -> int:
    """The longest window that the series have rows enough for, and that is affordable; narrow tables get long ones."""
    p = missing.shape[1]
    on_grid = order.grid.spread(missing, True)
    for lags in range(min(max(2, _WINDOW_CELLS // p - 1), _MOST_LAGS), 0, -1):
        windows = np.count_nonzero(order.grid.run[order.grid.slots] >= lags)
        per_cell = _WINDOWS_PER_CELL if lags <= 2 else _WINDOWS_PER_CELL_IF_LONG
        enough = windows >= max(per_cell * (lags + 1) * p, len(missing) / 3)
        if enough and sweep_work(on_grid, lags) <= max(2 * CHEAP * missing.size, BEARABLE / 5):
            return lags
    return 0
