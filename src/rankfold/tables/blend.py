"""Filling a series: a blend of what the row says, what a window of rows says, and the column's own neighbours.

No one source wins. A window is best where there are rows enough to learn it; carrying the row model's residual across
a gap, as an AR(1) process, corrects its slow errors in outages; and a straight line is best on very smooth series.
The weights are regressed on hidden cells, for each depth into a gap, and for each column as far as its cells tell.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.tables.cycles import Cycles
from rankfold.tables.gaussian import GaussianModel
from rankfold.tables.holdout import HeldOut
from rankfold.tables.interpolation import NearestObserved
from rankfold.tables.order import RowOrder
from rankfold.tables.predictor import Prediction, RowModel, with_fills

_DEPTHS = (0.75, 2.0, 8.0)  # the edges of the classes of `NearestObserved.distance`
_N_DEPTHS, _N_FOLDS = len(_DEPTHS) + 1, 4
_DEFAULT_GAPS, _POOLED_GAPS = 10, 30  # the evidence, in gaps, that defaults and pooled weights count for


class Sources(NamedTuple):
    """For each missing cell."""

    default: Prediction
    shifts: Array
    """A column for each way of moving from the default."""
    depth: Array
    cols: Array
    evidence: Array
    """The cells of one outage err together, and so count for less than one each."""

    def at(self, cells: Array) -> "Sources":
        return Sources(Prediction(*(side[cells] for side in self.default)), *(part[cells] for part in self[1:]))


@dataclass(frozen=True)
class Blend:
    rows: RowModel
    window: GaussianModel | None
    persistence: Array
    """Each column's correlation between the row model's residuals one step apart."""
    roughness: Array
    """Each column's mean squared change in one step."""
    weights: Array
    """By depth, column and shift."""
    widths: Array
    """By depth, the factor on the default's variance."""
    cycles: Cycles | None = None
    """What `predict` takes from the scores first, and adds to its means."""

    @classmethod
    def untrained(cls, rows: RowModel, scores: Array, fills: Array, order: RowOrder) -> "Blend":
        """`fills` are those that `rows` gives `scores`."""
        seen, residuals = ~np.isnan(scores), rows.residuals(with_fills(scores, fills))
        waits = np.where(np.diff(order.series) == 0, np.diff(order.clock), 0)[:, None]
        pairs = seen[1:] & seen[:-1] & (waits > 0.5) & (waits < 1.5)
        earlier, later = residuals[:-1] * pairs, residuals[1:] * pairs
        persistence = 2 * (earlier * later).sum(0) / ((earlier**2 + later**2).sum(0) + 1e-300)
        persistence *= pairs.sum(0) / (pairs.sum(0) + 1)
        roughness = (np.where(pairs, np.diff(scores, axis=0), 0) ** 2).sum(0) + 2 * (1 - persistence)
        shape = _N_DEPTHS, scores.shape[1], 4
        return cls(rows, None, persistence.clip(0), roughness / (pairs.sum(0) + 1), np.zeros(shape), np.ones(_N_DEPTHS))

    def trained(self, sources: Sources, holdout: HeldOut) -> tuple["Blend", Prediction]:
        """With weights learned on the hidden cells; and those cells' prediction by weights that never saw them."""
        hidden, folds = sources.at(holdout.cells), holdout.gaps % _N_FOLDS
        misses = holdout.truth - hidden.default.mean
        sums = _regression_sums(hidden, misses, folds, len(self.persistence))
        whole = [part.sum(0) for part in sums]
        crossed = np.stack(
            [
                _weights(*(total - part[fold] for total, part in zip(whole, sums, strict=True)))
                for fold in range(_N_FOLDS)
            ]
        )
        moves = np.einsum("ij,ij->i", hidden.shifts, crossed[folds, hidden.depth, hidden.cols])
        sizes = hidden.evidence * np.abs(misses - moves) / np.sqrt(hidden.default.variance)
        usual = (sizes.sum() + 1e-12) / (hidden.evidence.sum() + 1e-12)
        totals, evidence = (np.bincount(hidden.depth, part, _N_DEPTHS) for part in (sizes, hidden.evidence))
        widths = ((totals / usual + _DEFAULT_GAPS) / (evidence + _DEFAULT_GAPS)) ** 2
        prediction = Prediction(hidden.default.mean + moves, hidden.default.variance * widths[hidden.depth])
        return replace(self, weights=_weights(*whole), widths=widths), prediction

    def predict(self, scores: Array, order: RowOrder | None) -> Prediction:
        assert order is not None
        if self.cycles:
            profile = self.cycles.profile(order)
            mean, variance = replace(self, cycles=None).predict(scores - profile, order)
            return Prediction(mean + profile[np.isnan(scores)], variance)
        by_window = self.window.predict(scores, order) if self.window else None
        sources = self.sources(scores, order, self.rows.predict(scores, order), by_window)
        moves = np.einsum("ij,ij->i", sources.shifts, self.weights[sources.depth, sources.cols])
        return Prediction(sources.default.mean + moves, sources.default.variance * self.widths[sources.depth])

    def scatter(self, scores: Array, order: RowOrder | None, rng: np.random.Generator) -> Array:
        profile = self.cycles.profile(order) if self.cycles and order else 0.0
        return (self.window or self.rows).scatter(scores - profile, order, rng)

    def sources(self, scores: Array, order: RowOrder, by_row: Prediction, by_window: Prediction | None) -> Sources:
        near = NearestObserved.of(np.isnan(scores), order)
        rate = np.log(self.persistence.clip(1e-9, 1 - 1e-9))[near.cols]
        past, future = np.exp(rate * near.since), np.exp(rate * near.until)
        both = (1 - (past * future) ** 2).clip(1e-300)
        residuals = self.rows.residuals(with_fills(scores, by_row.mean))
        carry = near.combine(residuals, past * (1 - future**2) / both, future * (1 - past**2) / both)
        carried = by_row.variance * ((1 - past**2) * (1 - future**2) / both).clip(1e-6)
        distance = near.distance
        line = (near.interpolate(scores) - by_row.mean - carry) * (distance < 1e9)
        share = carried / (carried + self.roughness[near.cols] * distance)  # the line's, were the two independent
        simple = Prediction(by_row.mean + carry + share * line, carried * (1 - share).clip(1e-6))
        default = by_window or simple
        shifts = np.column_stack([carry, line, share * line, simple.mean - default.mean])
        return Sources(default, shifts, np.digitize(distance, _DEPTHS), near.cols, 1 / (4 * distance - 1).clip(1, 32))


def _regression_sums(hidden: Sources, misses: Array, folds: Array, p: int) -> tuple[Array, Array, Array]:
    """XᵀX, Xᵀy and the evidence, by fold, depth and column."""
    shape, width = (_N_FOLDS, _N_DEPTHS, p), hidden.shifts.shape[1]
    group = np.ravel_multi_index((folds, hidden.depth, hidden.cols), shape)

    def total(values: Array) -> Array:
        return np.bincount(group, values, np.prod(shape)).reshape(shape).astype(float)

    weighted = hidden.shifts.T * hidden.evidence
    gram = np.stack([total(left * right) for left in weighted for right in hidden.shifts.T], -1)
    return (
        gram.reshape(*shape, width, width),
        np.stack([total(x * misses) for x in weighted], -1),
        total(hidden.evidence),
    )


def _weights(gram: Array, rhs: Array, evidence: Array) -> Array:
    """Ridge regressions: of all columns together towards no shift, then of each column towards that."""

    def usual(gram: Array, evidence: Array) -> Array:
        per_gap, eye = gram / evidence.clip(1e-3)[..., None, None], np.eye(gram.shape[-1])
        return per_gap * (1 + 0.2 * eye) + eye * (1e-9 * np.abs(per_gap).max((-2, -1), keepdims=True) + 1e-100)

    all_gram, rhs = gram.sum(1, keepdims=True), rhs[..., None]
    typical = usual(all_gram, evidence.sum(1, keepdims=True))
    pooled = np.linalg.solve(all_gram + _DEFAULT_GAPS * typical, rhs.sum(1, keepdims=True))
    prior = _POOLED_GAPS * (typical + usual(gram, evidence)) / 2
    return (pooled + np.linalg.solve(gram + prior, rhs - gram @ pooled))[..., 0]
