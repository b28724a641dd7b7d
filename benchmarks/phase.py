"""Does the default `complete` succeed, or say that it did not? Planted problems of many kinds, and a phase diagram."""

import argparse
import warnings
from collections import Counter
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


def observed_cells(case, rng):
    """A mask with the case's number of entries, drawn with the weights of its pattern."""
    (n1, n2), count = case.shape, int(case.oversampling * degrees_of_freedom(case.shape, case.rank))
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
    keys = rng.exponential(size=case.shape) / weights
    return keys <= np.partition(keys, count - 1, axis=None)[count - 1]


def pose(case):
    """The matrix, a noisy copy of all of it, and the cells that are seen."""
    rng = np.random.default_rng([case.seed, 1])
    truth = planted.low_rank(case.shape, case.rank, case.kappa, rng)
    errors = rng.standard_t(3, case.shape) / np.sqrt(3) if case.heavy_tails else rng.standard_normal(case.shape)
    return truth, truth + case.noise * truth.std() * errors, observed_cells(case, rng)


def judge(case, told_rank=False):
    """The outcome, the fit, its error on the missing cells, and the share of those that its 90% intervals cover."""
    truth, noisy, seen = pose(case)
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        fit = rf.complete(np.where(seen, noisy, np.nan), rank=case.rank if told_rank else None)
    missing = np.nonzero(~seen)
    error = planted.relative_error(fit.predict(*missing), truth[missing])
    low, high = fit.interval(*missing)
    covered = np.mean((low - 1e-8 * truth.std() <= noisy[missing]) & (noisy[missing] <= high + 1e-8 * truth.std()))
    # Least squares at the true rank, on uniform samples, has an error of about noise/√(oversampling − 1).
    if error <= np.clip(2 * case.noise / np.sqrt(max(case.oversampling - 1, 1e-9)), 1e-8, 0.5):
        outcome = "recovered" if fit.converged else "recovered, yet warned"
    elif not fit.converged:
        outcome = "missed, and warned"
    else:
        outcome = "missed, within its intervals" if covered >= 0.75 else "missed in silence"
    return outcome, fit, error, covered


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
    parser.add_argument("--told-rank", action="store_true", help="pass the true rank as rank=")
    parser.add_argument("-o", "--output", help="where to draw the phase diagram")
    options = parser.parse_args()
    cases = [draw_case(options.first_seed + number) for number in range(options.count)]
    outcomes = [judge(case, options.told_rank)[0] for case in cases]
    tally = Counter((case.pattern, outcome) for case, outcome in zip(cases, outcomes, strict=True))
    row = table("gaps", *OUTCOMES)
    for pattern in PATTERNS:
        row(pattern, *(tally[pattern, outcome] for outcome in OUTCOMES))
    for case, outcome in zip(cases, outcomes, strict=True):
        if outcome == "missed in silence":
            print("Missed in silence:", case)
    if options.output:
        draw_diagram(cases, outcomes, options.output)


if __name__ == "__main__":
    main()
