"""Does a default call succeed, or say that it did not? Planted problems of many kinds, and a phase diagram."""

import argparse
import warnings
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import table

import rankfold as rf
from rankfold import planted
from rankfold.data.problem import degrees_of_freedom

SHAPES = [(60, 60), (300, 300), (200, 500), (1200, 60), (60, 1200)]
PATTERNS = ["uniform", "power-law", "blocks", "bands"]
OUTCOMES = {
    "recovered": "tab:blue",
    "recovered, yet warned": "tab:cyan",
    "missed, and warned": "tab:orange",
    "missed, within its intervals": "tab:gray",
    "missed in silence": "tab:red",
}
CLICK_OUTCOMES = "better than popularity", "within a tenth of it", "worse"
LISTED = 10


class Case(NamedTuple):
    seed: int
    shape: tuple[int, int]
    rank: int
    kappa: float
    noise: float
    heavy_tails: bool
    pattern: str
    oversampling: float


def draw_case(seed):
    rng = np.random.default_rng([seed, 0])
    shape, rank = SHAPES[rng.integers(len(SHAPES))], int(rng.choice([1, 2, 5, 10]))
    most = min(12, 0.7 * shape[0] * shape[1] / degrees_of_freedom(shape, rank))
    kappa, noise = float(rng.choice([1, 10, 1e3])), float(rng.choice([0, 0, 1e-3, 0.1, 0.5]))
    return Case(seed, shape, rank, kappa, noise, rng.random() < 0.3, PATTERNS[seed % 4], most ** rng.uniform(0, 1))


def n_entries(case):
    return int(case.oversampling * degrees_of_freedom(case.shape, case.rank))


def pattern_weights(case, rng):
    (n1, n2), count = case.shape, n_entries(case)
    weights = np.ones(case.shape)
    if case.pattern == "power-law":
        weights = np.outer(np.arange(1, n1 + 1) ** -0.7, np.arange(1, n2 + 1) ** -0.7)
    elif case.pattern == "blocks":
        weights = np.where(rng.random((6, 6)) < 0.5, 1, 1e-12)[np.ix_(np.arange(n1) * 6 // n1, np.arange(n2) * 6 // n2)]
    elif case.pattern == "bands":
        distance = np.abs(np.arange(n1)[:, None] / n1 - np.arange(n2) / n2)
        weights = np.where(
            distance <= np.quantile(distance, max(count / distance.size, rng.uniform(0.1, 0.6))), 1, 1e-12
        )
    return weights


def observed_cells(case, rng):
    """A mask with the case's number of entries, drawn with the weights of its pattern."""
    weights, count = pattern_weights(case, rng), n_entries(case)
    keys = rng.exponential(size=case.shape) / weights
    return keys <= np.partition(keys, count - 1, axis=None)[count - 1]


class Problem(NamedTuple):
    values: np.ndarray
    """Of every cell."""
    seen: np.ndarray
    means: np.ndarray
    held: np.ndarray
    """What the intervals are to hold."""
    good_error: float
    """In the means, relative to their size."""
    settings: dict


def noisy_entries(case, rng, weighted=False):
    truth = planted.low_rank(case.shape, case.rank, case.kappa, rng)
    errors = rng.standard_t(3, case.shape) / np.sqrt(3) if case.heavy_tails else rng.standard_normal(case.shape)
    seen, settings = observed_cells(case, rng), {}
    if weighted:  # by cell, by row or by column, over two to six orders of magnitude
        sizes = [case.shape, (case.shape[0], 1), (1, case.shape[1])][rng.integers(3)]
        weights = rng.lognormal(0, rng.choice([1, 3]), sizes) * np.ones(case.shape)
        errors, settings = errors / np.sqrt(weights * np.mean(1 / weights)), {"weights": weights}
    values = truth + case.noise * truth.std() * errors
    # Least squares at the true rank, on uniform samples, has an error of about noise/√(oversampling − 1).
    good = np.clip(2 * case.noise / np.sqrt(max(case.oversampling - 1, 1e-9)), 1e-8, 0.5)
    return Problem(values, seen, truth, values, good, settings)


def natural_parameters(case, rng, levels, sizes):
    """Logits or logs, and a mask with up to six times the case's entries, since each of these says little."""
    truth = planted.low_rank(case.shape, case.rank, case.kappa, rng)
    most = 0.7 * truth.size / degrees_of_freedom(case.shape, case.rank)
    seen = observed_cells(case._replace(oversampling=min(6 * case.oversampling, most)), rng)
    return rng.choice(levels) + rng.choice(sizes) * truth / truth.std(), seen


def answers(case, rng):
    logits, seen = natural_parameters(case, rng, [0, 0, -2.5], [1, 2, 4])
    chances = 1 / (1 + np.exp(-logits))
    return Problem(1.0 * (rng.random(case.shape) < chances), seen, chances, chances, 0.5, {"loss": "logistic"})


def counts(case, rng):
    logs, seen = natural_parameters(case, rng, [-1, 1, 5], [0.5, 1])
    values = rng.poisson(np.exp(logs) * (rng.gamma(2, 0.5, case.shape) if case.heavy_tails else 1))
    return Problem(values, seen, np.exp(logs), values, 0.5, {"loss": "poisson"})


KINDS = {
    "plain": noisy_entries,
    "weights": partial(noisy_entries, weighted=True),
    "logistic": answers,
    "poisson": counts,
}


def judge(case, kind="plain", told_rank=False):
    """The outcome, the fit, its error on the missing cells, and the share of those that its 90% intervals cover."""
    values, seen, means, held, good_error, settings = KINDS[kind](case, np.random.default_rng([case.seed, 1]))
    rank = case.rank + ("loss" in settings) if told_rank else None
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        fit = rf.complete(np.where(seen, values, np.nan), rank=rank, **settings)
    missing, rounding = np.nonzero(~seen), 1e-8 * means.std()
    # Counts are compared by their logs, and a loss's error with that of the best constant.
    ours, theirs = (np.log(part) if kind == "poisson" else part for part in (fit.predict(*missing), means[missing]))
    level = theirs.mean() * ("loss" in settings)
    error = planted.relative_error(ours - level, theirs - level)
    low, high = fit.interval(*missing, weights=settings["weights"][missing] if "weights" in settings else None)
    covered = np.mean((low - rounding <= held[missing]) & (held[missing] <= high + rounding))
    if error <= good_error:
        outcome = "recovered" if fit.converged else "recovered, yet warned"
    elif not fit.converged:
        outcome = "missed, and warned"
    else:
        outcome = "missed, within its intervals" if covered >= 0.75 else "missed in silence"
    return outcome, fit, error, covered


def judge_clicks(case):
    """The outcome, and the true chance of a listed item: in our lists, in those by popularity and in the best."""
    rng = np.random.default_rng([case.seed, 1])
    taste = planted.low_rank(case.shape, case.rank, case.kappa, rng)
    chances = pattern_weights(case, rng).clip(1e-3) * np.exp((rng.choice([0, 1, 2]) * taste / taste.std()).clip(max=5))
    chances *= rng.lognormal(0, 1.5 if case.heavy_tails else 0.5, case.shape[1])
    chances = -np.expm1(-chances / chances.mean() * min(case.oversampling * 3 / min(case.shape), 0.2))
    met = rng.random(case.shape) < chances
    users = np.flatnonzero(met.any(1) & ((~met & met.any(0)).sum(1) >= LISTED))
    lists = rf.Recommender().fit(np.argwhere(met)).recommend(users, n=LISTED)
    ours = chances[lists.user, lists.item].mean()

    def listed_by(scores):
        top = np.argsort(np.where(met | ~met.any(0), np.inf, -scores)[users], 1)[:, :LISTED]
        return chances[users[:, None], top].mean()

    popular, best = listed_by(met.sum(0)), listed_by(chances)
    return CLICK_OUTCOMES[int(ours < 1.1 * popular) + int(ours < 0.9 * popular)], ours, popular, best


def draw_diagram(cases, outcomes, path):
    from matplotlib.figure import Figure

    figure = Figure((11, 5.6), layout="constrained")
    axes = figure.subplots(2, len(PATTERNS), sharex=True, sharey=True)
    jitter = np.random.default_rng(0).uniform(0.85, 1.18, len(cases))
    for case, outcome, spread in zip(cases, outcomes, jitter, strict=True):
        panel = axes[int(case.noise > 0), PATTERNS.index(case.pattern)]
        panel.scatter(case.oversampling, case.rank * spread, 16, OUTCOMES[outcome])
    for (noisy, column), panel in np.ndenumerate(axes):
        panel.set(xscale="log", yscale="log", title=f"{PATTERNS[column]}, {'noisy' if noisy else 'exact'}")
        panel.set_xticks([1, 2, 4, 8], ["1", "2", "4", "8"])
        panel.set_yticks([1, 2, 5, 10], ["1", "2", "5", "10"])
        panel.minorticks_off()
    figure.supxlabel("samples per degree of freedom")
    figure.supylabel("rank")
    handles = [axes[0, 0].scatter([], [], 16, colour, label=name) for name, colour in OUTCOMES.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(OUTCOMES), frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--kind", choices=[*KINDS, "clicks"], default="plain")
    parser.add_argument("--told-rank", action="store_true", help="pass the true rank as rank=")
    parser.add_argument("-o", "--output", help="where to draw the phase diagram")
    options = parser.parse_args()
    cases = [draw_case(options.first_seed + number) for number in range(options.count)]
    is_clicks = options.kind == "clicks"
    results = [judge_clicks(case) if is_clicks else judge(case, options.kind, options.told_rank) for case in cases]
    outcomes, headings = [result[0] for result in results], CLICK_OUTCOMES if is_clicks else list(OUTCOMES)
    tally = Counter((case.pattern, outcome) for case, outcome in zip(cases, outcomes, strict=True))
    row = table("gaps", *headings)
    for pattern in PATTERNS:
        row(pattern, *(tally[pattern, outcome] for outcome in headings))
    for case, (outcome, *details) in zip(cases, results, strict=True):
        if outcome == headings[-1]:
            print(f"{outcome.capitalize()}:", case, *details)
    if options.output and not is_clicks:
        draw_diagram(cases, outcomes, options.output)


if __name__ == "__main__":
    main()
