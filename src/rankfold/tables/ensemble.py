"""What is added to the linear model where hidden cells show a gain: mixtures, and a forest for each class.

Their forecasts and the linear one are stacked, with weights that are regressed on the hidden cells: for all columns
together, and then for each as far as its own cells tell.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rankfold.base.arrays import Array
from rankfold.core.holdout import wins
from rankfold.kernels.cpu.mixture import LANES
from rankfold.kernels.threads import map_blocks, slices
from rankfold.tables.forest import Forest
from rankfold.tables.holdout import HeldOut
from rankfold.tables.levels import Levels, is_sparse
from rankfold.tables.mixture import ComponentMoments, MixedRows, Mixture, random_partition
from rankfold.tables.predictor import Forecast, RowModel, with_fills


class Recipe(NamedTuple):
    """For the mixtures that are averaged into one source of the stack."""

    components: tuple[int, ...]
    least_rows: int
    """For each component."""
    pooling: float
    sweeps: int


_RECIPES = (Recipe((6, 16), 40, 1.5, 2), Recipe((32, 64), 12, 0.3, 4))  # smooth, and detailed
_FEWEST_ROWS, _MOST_ROWS, _MOST_COORDINATES = 100, 10_000, 128
_LEAST_VARIANCE, _NOISE_SHARE, _LEVEL_VARIANCE = 1e-3, 0.1, 0.1  # the floors under a component's variances
_SPREAD = 0.3  # the prior standard deviation of a weight: around equal ones, and then around the pooled ones
_PROBED_CELLS, _PROBED_ROWS, _NEIGHBOURS, _PROBED_CORRELATION = 400, 1536, 6, 0.15
_TRIAL_TREES, _TREES = 16, 32  # of the forest that earns a weight, and of the one that is kept
_BLOCK_ROWS = 4096
_BANK_ENTRIES = 7500  # coordinates squared × banks of components: what stays in a core's second-level cache


@dataclass(frozen=True)
class Ensemble:
    classes: list[Levels]
    counted: list[int]
    """Which of the classes have few enough levels for mixtures and forests."""
    mixtures: list[list[Mixture]]
    forests: list[Forest]
    number_weights: Array
    """Coordinates × sources: the linear model, then each recipe's mixtures."""
    class_weights: Array
    """Counted classes × sources: the same, then the forest."""

    def mixed_rows(self, scores: Array, codes: Sequence[Array]) -> MixedRows:
        return MixedRows.of(scores, [codes[at] for at in self.counted], [self.classes[at] for at in self.counted])

    def forecast(self, scores: Array, codes: Sequence[Array], rows: RowModel, linear: Forecast) -> Forecast:
        return self.stacked(linear, self.sources(scores, codes, rows))

    def sources(self, scores: Array, codes: Sequence[Array], rows: RowModel) -> "StackSources":
        def by_recipe(mixtures: list[Mixture], block: slice) -> Forecast:
            part = self.mixed_rows(scores[block], [code[block] for code in codes])
            return _average([mixture.forecast(part) for mixture in mixtures], 1 / len(mixtures))

        def by_forest(forest: Forest, levels: Levels) -> Array:
            return forest.probabilities(_forest_inputs(scores[np.isnan(scores[:, levels.start])], levels, rows))

        blocks = slices(len(scores), _BLOCK_ROWS)
        tasks = [partial(by_recipe, mixtures, block) for mixtures in self.mixtures for block in blocks]
        parts = map_blocks(lambda task: task(), tasks)
        mixed = [Forecast.joined(parts[at : at + len(blocks)]) for at in range(0, len(parts), len(blocks))]
        return StackSources(
            mixed, [by_forest(f, self.classes[at]) for f, at in zip(self.forests, self.counted, strict=True)]
        )

    def stacked(self, linear: Forecast, sources: "StackSources") -> Forecast:
        numbers = [source._replace(probabilities=[]) for source in (linear, *sources.mixed)]
        probabilities = list(linear.probabilities)
        for at, weights, views in zip(self.counted, self.class_weights, self.views(linear, sources), strict=True):
            probabilities[at] = views @ weights
        return _average(numbers, self.number_weights[linear.cols].T)._replace(probabilities=probabilities)

    def views(self, linear: Forecast, sources: "StackSources") -> Iterator[Array]:
        """For each counted class, the probabilities as gaps × levels × sources."""
        for place, (at, votes) in enumerate(zip(self.counted, sources.votes, strict=True)):
            yield np.stack([linear.probabilities[at], *(m.probabilities[place] for m in sources.mixed), votes], -1)


class StackSources(NamedTuple):
    mixed: list[Forecast]
    votes: list[Array]


class EnsembleTrial:
    """Learns from the rows of `holdout`, or from an even sample of them."""

    def __init__(self, holdout: HeldOut, codes: Sequence[Array], classes: list[Levels], owner: Array) -> None:
        """`codes` are those of each class, with the hidden ones among them."""
        self._holdout, self._codes, self._classes, self._owner = holdout, codes, classes, owner
        self._seen = [np.where(np.isnan(holdout.given[:, c.start]), -1, x) for x, c in zip(codes, classes, strict=True)]
        self._counted = [at for at, c in enumerate(classes) if not is_sparse(len(c.values), len(holdout.given))]
        self._kept = slice(None, None, 1 + len(holdout.given) // _MOST_ROWS)
        self._floor = np.empty(0)
        self.model: Ensemble | None = None

    @staticmethod
    def suits(holdout: HeldOut) -> bool:
        n, p = holdout.given.shape
        return n >= _FEWEST_ROWS and 1 < p <= _MOST_COORDINATES and 4 * len(holdout.truth) >= _FEWEST_ROWS

    def is_promising(self, rows: RowModel, fills: Array, linear: Forecast) -> bool:
        """Whether there are classes, or the residuals of the nearest rows tell something of the hidden cells' errors.

        `fills` are those of `rows` for all the gaps. This costs a small part of one linear sweep.
        """
        holdout, n = self._holdout, len(self._holdout.given)
        if self._counted:
            return True
        cells = np.arange(0, len(holdout.truth), 1 + len(holdout.truth) // _PROBED_CELLS)
        each = min(n, max(holdout.given.size // 40, _PROBED_ROWS // 4), _PROBED_ROWS) // _NEIGHBOURS
        others = np.linspace(0, n - 1, each * _NEIGHBOURS).astype(int).reshape(each, -1).T.ravel()
        filled, cols = with_fills(holdout.given, fills), holdout.cols[cells, None]
        queries, points = (filled[some].clip(-9, 9).astype(np.float32) for some in (holdout.rows[cells], others))
        unfit = np.where(np.isnan(holdout.given[others]).T, np.inf, (points**2).sum(1) / 2)  # by column
        nearness = queries @ points.T
        nearness -= np.ascontiguousarray(unfit)[cols[:, 0]]
        nearest = nearness.reshape(len(cells), _NEIGHBOURS, each).argmax(2) + each * np.arange(_NEIGHBOURS)
        hints = rows.residuals(filled[others])[nearest, cols].mean(1) / rows.noise[cols[:, 0]]
        misses = (holdout.truth - linear.mean)[cells] / np.sqrt(linear.variance[cells])
        hints, misses = (np.tanh(side / (2 * np.abs(side).mean() + 1e-300)) for side in (hints, misses))
        least = max(_PROBED_CORRELATION, 2.5 / np.sqrt(len(cells)))
        return bool(hints @ misses > least * np.sqrt((hints @ hints) * (misses @ misses)))

    def run(self, rows: RowModel, fills: Array, linear: Forecast, drifting: Array, seed: int) -> None:
        """Sets `model` if it beats `linear`, the forecast of the hidden cells.

        Coordinates that are `drifting` keep to the linear model, since their gaps lie where no mixture has seen them.
        """
        given, kept, counted = self._holdout.given, self._kept, [self._classes[at] for at in self._counted]
        empty = Ensemble(self._classes, self._counted, [], [], np.empty(0), np.empty(0))
        learning = empty.mixed_rows(given[kept], [code[kept] for code in self._seen])
        filled = with_fills(given, fills)[kept].astype(np.float32)
        self._floor = (_LEAST_VARIANCE + _NOISE_SHARE * rows.noise**2).astype(np.float32)
        for levels in counted:
            self._floor[levels.axes] = _LEVEL_VARIANCE

        def mixture(recipe: Recipe, k: int, rng: np.random.Generator) -> Mixture:
            k = min(k, len(filled) // recipe.least_rows)
            moments = ComponentMoments.of(filled, learning.indicators, random_partition(filled, self._owner, k, rng), k)
            for _ in range(recipe.sweeps):
                moments = moments.mixture(counted, self._floor, recipe.pooling).moments(learning)
            return moments.mixture(counted, self._floor, recipe.pooling)

        def grown(at: int) -> Mixture | Forest:
            rng = np.random.default_rng([seed, at])
            if at < len(plans):
                return mixture(*plans[at], rng)
            at = self._counted[at - len(plans)]
            return _forest(given, self._seen[at], self._classes[at], rows, _TRIAL_TREES, rng)

        plans = _plans(given.shape[1])
        parts = map_blocks(grown, range(len(plans) + len(counted)))
        mixtures = _by_recipe([part for part in parts if isinstance(part, Mixture)])
        forests = [part for part in parts if isinstance(part, Forest)]
        self._stack(replace(empty, mixtures=mixtures, forests=forests), rows, linear, drifting)

    def refit(self, scores: Array, rows: RowModel, seed: int) -> None:
        """With the cells that were hidden: one more sweep of each mixture, and new forests on the refitted `rows`."""
        assert self.model is not None
        learning = self.model.mixed_rows(scores[self._kept], [code[self._kept] for code in self._codes])

        def swept(pair: tuple[Recipe, Mixture]) -> Mixture:
            return pair[1].moments(learning).mixture(pair[1].classes, self._floor, pair[0].pooling)

        def grown(at: int) -> Forest:
            return _forest(scores, self._codes[at], self._classes[at], rows, _TREES, np.random.default_rng([seed, at]))

        pairs = [(recipe, one) for recipe, some in zip(_RECIPES, self.model.mixtures, strict=True) for one in some]
        mixtures, forests = _by_recipe(map_blocks(swept, pairs)), map_blocks(grown, self._counted)
        self.model = replace(self.model, mixtures=mixtures, forests=forests)

    def _stack(self, model: Ensemble, rows: RowModel, linear: Forecast, drifting: Array) -> None:
        holdout, p = self._holdout, len(self._owner)
        judged, place = np.unique(holdout.rows, return_inverse=True)
        part, counted = holdout.given[judged], [self._classes[at] for at in self._counted]
        hidden = np.zeros(part.shape, bool)
        hidden[place, holdout.cols] = True
        chosen, found = hidden[np.isnan(part)], model.sources(part, [code[judged] for code in self._seen], rows)
        votes = [v[hidden[np.isnan(part[:, c.start]), c.start]] for v, c in zip(found.votes, counted, strict=True)]
        self.sources = StackSources([source.at(chosen, counted) for source in found.mixed], votes)

        is_number = np.ones(p, bool)
        for levels in self._classes:
            is_number[levels.axes] = False
        cells = np.flatnonzero(is_number[holdout.cols])
        misses = np.column_stack([source.mean - holdout.truth for source in (linear, *self.sources.mixed)])[cells]
        by_column = [misses[holdout.cols[cells] == col] for col in range(p)]
        class_misses = []
        for at, levels, views in zip(self._counted, counted, model.views(linear, self.sources), strict=True):
            truth = self._codes[at][holdout.rows[holdout.cols == levels.start]]
            class_misses.append(views - (truth[:, None] == np.arange(len(levels.values)))[..., None])
        numbers = _stacking_weights([part[:, None] for part in by_column], misses.shape[1])
        numbers[drifting] = np.eye(misses.shape[1])[0]
        classes = _stacking_weights(class_misses, misses.shape[1] + 1)
        model = replace(model, number_weights=numbers, class_weights=classes)
        stacked = np.einsum("is,is->i", misses, numbers[holdout.cols[cells]])
        if counted or wins(stacked**2, misses[:, 0] ** 2, holdout.gaps[cells]):
            self.model = model


def _plans(p: int) -> list[tuple[Recipe, int]]:
    """Each mixture's recipe and size. A component's cost grows as p², so wide tables get fewer, briefly fitted."""
    if (banks := _BANK_ENTRIES // p**2) > 1:
        return [(recipe, min(k, LANES * banks)) for recipe in _RECIPES for k in recipe.components]
    return [(recipe._replace(sweeps=recipe.sweeps // 2), LANES) for recipe in _RECIPES]


def _by_recipe(mixtures: list[Mixture]) -> list[list[Mixture]]:
    each = len(mixtures) // len(_RECIPES)
    return [mixtures[at : at + each] for at in range(0, len(mixtures), each)]


def _forest(
    scores: Array, codes: Array, levels: Levels, rows: RowModel, n_trees: int, rng: np.random.Generator
) -> Forest:
    known = np.flatnonzero(codes >= 0)
    known = known[:: 1 + len(known) // _MOST_ROWS]
    return Forest.of(_forest_inputs(scores[known], levels, rows), codes[known], len(levels.values), n_trees, rng)


def _forest_inputs(scores: Array, levels: Levels, rows: RowModel) -> Array:
    blind = scores.copy()
    blind[:, levels.axes] = np.nan
    return with_fills(blind, rows.predict(blind, None).mean) if len(blind) else blind


def _average(forecasts: Sequence[Forecast], weights: Array | float) -> Forecast:
    """With the mean and variance of their mixture. Probabilities need the same weight for every cell."""
    means, variances = np.stack([one.mean for one in forecasts]), np.stack([one.variance for one in forecasts])
    mean = (weights * means).sum(0)
    probabilities = [
        weights * np.sum(views, 0) for views in zip(*(one.probabilities for one in forecasts), strict=True)
    ]
    return Forecast(forecasts[0].cols, mean, (weights * (variances + (means - mean) ** 2)).sum(0), probabilities)


def _stacking_weights(misses: Sequence[Array], n_sources: int) -> Array:
    """Columns × sources, from each column's errors as hidden cells × levels × sources."""
    grams = np.array([np.einsum("ils,ilt->st", part, part) for part in misses]).reshape(-1, n_sources, n_sources)
    grams /= grams.diagonal(0, 1, 2).min(1)[:, None, None] + 1e-300  # in units of the best source's variance
    grams *= np.array([len(part) for part in misses])[:, None, None]
    # A column on which the sources differ hugely must not decide for the others.
    usual = (
        grams / np.maximum(1, grams.diagonal(0, 1, 2).max(1) / (2 * grams.diagonal(0, 1, 2).min(1) + 1))[:, None, None]
    )
    pooled = _on_simplex(usual.sum(0)[None], np.full(n_sources, 1 / n_sources))[0]
    return _on_simplex(grams, pooled)


def _on_simplex(grams: Array, prior: Array) -> Array:
    """For each G, weights that sum to one and minimise wᵀ G w + |w − prior|² / _SPREAD². Negative ones drop in turn."""
    free, eye = np.ones(grams.shape[:2], bool), np.eye(len(prior))
    systems = grams * _SPREAD**2 + (1 + 1e-12 * grams.trace(0, 1, 2))[:, None, None] * eye
    while True:
        sides = free[..., None] * np.c_[prior, np.ones(len(prior))]
        towards, along = np.linalg.solve(np.where(free[..., None] & free[:, None], systems, eye), sides).T
        weights = (towards + along * (1 - towards.sum(0)) / along.sum(0)).T
        if not len(negative := np.flatnonzero((weights < 0).any(1))):
            return np.ascontiguousarray(weights)
        free[negative, weights[negative].argmin(1)] = False
