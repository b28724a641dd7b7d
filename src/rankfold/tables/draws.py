"""Multiple imputations, each from its own draw of the model, so that Rubin's rules hold.

Rows that stand alone are drawn by data augmentation (Tanner and Wong, 1987): the gaps given the model, then the model
given the completed table, and so on. The chain forgets the fit's damping, and lets a column's parameters stray as far
as its own gaps allow. Series, factor models and cells with limits get Gaussian errors around their forecasts.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from rankfold.base.arrays import Array
from rankfold.tables.gaussian import GaussianModel, bartlett
from rankfold.tables.learned import EncodedRows, Learned
from rankfold.tables.levels import Levels, level_shares
from rankfold.tables.mixture import ComponentMoments, MixedRows, Mixture
from rankfold.tables.predictor import Forecast, Prediction, with_fills
from rankfold.tables.skewed import LogNormal, skewed_columns

_BURN_IN, _STEPS, _MIXTURE_STEPS = 8, 5, 2
_MOST_ROWS = 20_000  # that a chain learns from
_TURNS = 4  # in which the columns of levels are drawn, each given those before
_TOLERATED = 1.2  # the factor by which calibration may widen an error before a chain's draws are widened too

_Draw = tuple[Array, list[Array]]  # scores without gaps; and for each column of levels, every row's code


def imputations(learned: Learned, rows: EncodedRows, rng: np.random.Generator) -> Iterator[Array]:
    """Without end, a value for each gap."""
    own = learned.forecast(rows)
    forecast, gaps = learned.hedged(rows, own), np.isnan(rows.scores)
    if rows.order or rows.limits or not isinstance(learned.rows, GaussianModel):
        draws = _around_the_forecast(learned, rows, forecast, rng)
    else:
        widening = np.maximum(np.sqrt(forecast.variance / own.variance) / _TOLERATED, 1)
        draws = (
            (
                own.mean + (scores[gaps] - own.mean) * widening,
                [code[gaps[:, levels.start]] for code, levels in zip(codes, learned.levels, strict=True)],
            )
            for scores, codes in _augmented(learned, learned.rows, rows, rng)
        )
    for cells, codes in draws:
        yield learned.decoded(learned.scale.values(cells, own.cols), own.cols, learned.levels, codes)


def _around_the_forecast(
    learned: Learned, rows: EncodedRows, forecast: Forecast, rng: np.random.Generator
) -> Iterator[_Draw]:
    """Levels follow the error along their first axis, which ties them to their neighbours: a Gaussian copula."""
    probabilities = learned.probabilities(forecast, learned.levels)
    while True:
        errors, codes = learned.linear.scatter(rows.scores, rows.order, rng), []
        for levels, part in zip(learned.levels, probabilities, strict=True):
            along = np.argsort(levels.points[:, 0])
            codes.append(along[levels.quantile(part[:, along], ndtr(errors[forecast.cols == levels.start, None]))])
        cells = forecast.mean + errors * np.sqrt(forecast.variance)
        if limits := rows.limits:  # reflected at a sharp limit
            low, high = (np.where(limits.softness > 0, cells, end) for end in limits[:2])
            cells = (2 * cells.clip(low, high) - cells).clip(low, high)
        yield cells, codes


def _augmented(learned: Learned, model: GaussianModel, rows: EncodedRows, rng: np.random.Generator) -> Iterator[_Draw]:
    """Each copy comes from the linear model or from a mixture, by the weight that the stack gives it."""
    codes = [levels.codes(rows.values[:, levels.col]) for levels in learned.levels]
    kept = slice(None, None, 1 + len(rows.scores) // _MOST_ROWS)
    whole, part = (rows.scores, codes), (np.ascontiguousarray(rows.scores[kept]), [code[kept] for code in codes])
    start = _Parameters(model, learned.levels, skewed_columns(part[0], learned.scale, learned.encoding.is_amount))
    ensemble, gaussians = learned.ensemble, _gaussian_chain(start, part, rng)
    weights = np.ones(1)
    if ensemble:
        weights = np.vstack([ensemble.number_weights, np.ones(ensemble.number_weights.shape[1])])
        weights = weights[np.r_[np.flatnonzero(np.isnan(rows.scores).any(0)), -1]].sum(0)
    while True:
        if ensemble and (source := rng.choice(len(weights), p=weights / weights.sum())):
            mixtures = ensemble.mixtures[source - 1]
            drawn = fitted = mixtures[rng.integers(len(mixtures))]
            for _ in range(_MIXTURE_STEPS):
                drawn = _next_mixture(fitted, *_from_mixture(drawn, learned.levels, part, rng), learned.levels, rng)
            filled, codes = _from_mixture(drawn, learned.levels, whole, rng)[0]
            yield _with_skewed(next(gaussians), rows.scores, filled, rng) if start.skewed else filled, codes
        else:
            yield _from_gaussian(next(gaussians), whole, rng)


class _Parameters(NamedTuple):
    model: GaussianModel
    levels: list[Levels]
    skewed: list[LogNormal]


def _gaussian_chain(start: _Parameters, given: _Draw, rng: np.random.Generator) -> Iterator[_Parameters]:
    fitted, current, n, steps = start.model, start._replace(skewed=[]), len(given[0]), _BURN_IN
    prior = np.array([max(fitted.count - n, 0) + len(fitted.mean) + 2])
    while True:
        for _ in range(steps):
            filled, codes = _from_gaussian(current, given, rng)
            seen = ComponentMoments.of(filled, np.empty((n, 0)), np.zeros(n, int), 1)
            means, covariances = _drawn_parameters(prior, fitted.mean[None], fitted.covariance[None], seen, rng)
            levels = [
                replace(old, shares=(prior * old.shares + n * level_shares(code, len(old.values))) / (prior + n))
                for old, code in zip(start.levels, codes, strict=True)
            ]
            skewed = [column.refitted(filled, rng) for column in start.skewed]
            current = _Parameters(GaussianModel(means[0], covariances[0], fitted.count), levels, skewed)
        steps = _STEPS
        yield current


def _from_gaussian(parameters: _Parameters, given: _Draw, rng: np.random.Generator) -> _Draw:
    model, levels, _ = parameters
    scores, codes = _with_levels(lambda scores: model.predict(scores, None), levels, given, rng)
    return _with_skewed(parameters, scores, with_fills(scores, model.draw(scores, None, rng)), rng), codes


def _with_skewed(parameters: _Parameters, scores: Array, filled: Array, rng: np.random.Generator) -> Array:
    """`filled`, in which the gaps of the skewed columns are drawn again."""
    model = parameters.model
    for column in parameters.skewed:
        rows = filled[gaps := np.isnan(scores[:, column.col])]
        guesses = (rows - model.residuals(rows))[:, column.col]
        filled[gaps, column.col] = column.draw(rows, guesses, model.noise[column.col], rng)
    return filled


def _with_levels(
    predict: Callable[[Array], Prediction], levels: list[Levels], given: _Draw, rng: np.random.Generator
) -> _Draw:
    """With a drawn level in each gap of a column of levels."""
    scores, codes = given[0].copy(), [code.copy() for code in given[1]]
    gappy = [at for at, column in enumerate(levels) if np.isnan(scores[:, column.start]).any()]
    for turn in range(min(_TURNS, len(gappy))):
        means, variances = (with_fills(scores, side) for side in predict(scores))
        for at in gappy[turn::_TURNS]:
            column, rows = levels[at], np.flatnonzero(np.isnan(scores[:, levels[at].start]))
            probabilities = column.posterior(means[rows, column.axes], variances[rows, column.axes])
            codes[at][rows] = column.quantile(probabilities, rng.random((len(rows), 1)))
            scores[rows, column.axes] = column.points[codes[at][rows]]
    return scores, codes


def _from_mixture(model: Mixture, levels: list[Levels], given: _Draw, rng: np.random.Generator) -> tuple[_Draw, Array]:
    """And the component that each row was drawn from."""
    rows = _mixed(model, levels, given)
    labels = (model.views(rows)[0].cumsum(1)[:, :-1] < rng.random((len(rows.scores), 1))).sum(1)

    def predict(scores: Array) -> Prediction:
        rows = _mixed(model, levels, (scores, given[1]))
        return Prediction(
            *(side[np.arange(len(side)), labels[rows.rows]].astype(float) for side in model.views(rows)[1:])
        )

    scores, codes = _with_levels(predict, levels, given, rng)
    # A whole row's random offset, less what its observed part would predict, has the gaps' conditional covariance.
    offsets, roots = rng.standard_normal(scores.shape), np.linalg.cholesky(model.covariances)
    for label, root in enumerate(roots):
        offsets[labels == label] = offsets[labels == label] @ root.T
    return (with_fills(scores, predict(scores - offsets).mean + offsets[np.isnan(scores)]), codes), labels


def _next_mixture(
    fitted: Mixture, drawn: _Draw, labels: Array, levels: list[Levels], rng: np.random.Generator
) -> Mixture:
    seen = ComponentMoments.of(drawn[0], _mixed(fitted, levels, drawn).indicators, labels, len(fitted.counts))
    prior = fitted.counts * max(1 - len(labels) / fitted.counts.sum(), 0) + fitted.means.shape[1] + 2
    means, covariances = _drawn_parameters(prior, fitted.means, fitted.covariances, seen, rng)
    variances = covariances.diagonal(0, 1, 2)  # a component's levels must not shrink to one point
    floors = np.maximum(fitted.covariances.diagonal(0, 1, 2).min(0) / 2 - variances, 1e-4 * variances)
    counts = rng.gamma(seen.counts + prior * fitted.counts / (prior + fitted.counts) + 0.1).clip(1e-9)
    return Mixture(
        counts, means, covariances + floors[..., None] * np.eye(means.shape[1]), fitted.shares, fitted.classes
    )


def _mixed(model: Mixture, levels: list[Levels], given: _Draw) -> MixedRows:
    codes = {column.col: code for column, code in zip(levels, given[1], strict=True)}
    return MixedRows.of(given[0], [codes[column.col] for column in model.classes], model.classes)


def _drawn_parameters(
    prior: Array, means: Array, covariances: Array, seen: ComponentMoments, rng: np.random.Generator
) -> tuple[Array, Array]:
    """From each component's normal-inverse-Wishart posterior, in which the fitted ones count for `prior` rows."""
    counts, shifts, p = prior + seen.counts, seen.means - means, means.shape[1]
    scatters = prior[:, None, None] * covariances + seen.scatters
    scatters += (prior * seen.counts / counts)[:, None, None] * shifts[:, :, None] * shifts[:, None]
    roots = np.linalg.cholesky(scatters) @ np.linalg.inv(bartlett(counts + p + 1, p, rng)).mT
    noise = (roots @ rng.standard_normal((*means.shape, 1)))[..., 0] / np.sqrt(counts)[:, None]
    return means + shifts * (seen.counts / counts)[:, None] + noise, roots @ roots.mT
