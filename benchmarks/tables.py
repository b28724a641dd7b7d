"""Race LowRankImputer against other imputers, and time its other calls on small and large tables.

Peers: `pip install pandas miceforest`. miceforest is slow: it runs only with --full, and below 100,000 cells.
"""

import warnings
from itertools import count

import numpy as np
import pandas as pd
from harness import options, table, timed
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import rankfold as rf


def soft_impute(given):
    """Mazumder, Hastie and Tibshirani's method, with fancyimpute's default threshold and stopping rule."""
    missing, filled = np.isnan(given), np.nan_to_num(given)
    threshold = np.linalg.norm(filled, 2) / 50
    for _ in range(100):
        left, values, right = np.linalg.svd(filled, full_matrices=False)
        before, filled[missing] = filled[missing], ((left * (values - threshold).clip(0)) @ right)[missing]
        if np.linalg.norm(filled[missing] - before) < 1e-3 * np.linalg.norm(before):
            break
    return filled


def mice_forest(given):
    """Two rounds, and predictions in place of its default random matches, which would raise its error."""
    from miceforest import ImputationKernel

    kernel = ImputationKernel(pd.DataFrame(given).add_prefix("c"), mean_match_candidates=0, random_state=0)
    kernel.mice(2)
    return kernel.complete_data().to_numpy()


PEERS = {
    "IterativeImputer": lambda given: IterativeImputer(random_state=0).fit_transform(given),
    "KNNImputer": lambda given: KNNImputer().fit_transform(given),
    "SoftImpute": soft_impute,
    "interpolation": lambda given: pd.DataFrame(given).interpolate(limit_direction="both").to_numpy(),
    "miceforest": mice_forest,
}


def planted(n, p, rng):
    noise = rng.lognormal(-1, 0.7, p) * rng.standard_normal((n, p))
    return rng.standard_normal((n, 5)) @ rng.standard_normal((5, p)) + noise


def cases(folder, rng):
    """Each has a name, the whole table, the length of its gaps, and whether its rows are in time order."""
    yield "wine", datasets.load_wine().data, 1, False
    yield "breast cancer", datasets.load_breast_cancer().data, 1, False
    digits = datasets.load_digits().data
    yield "digits", digits[:, np.count_nonzero(digits, axis=0) > 40], 1, False
    yield "heavy tails", planted(1000, 20, rng) + 0.3 * rng.standard_t(2.5, (1000, 20)), 1, False
    yield "few rows", planted(30, 20, rng), 1, False
    yield "curved", np.sin(rng.uniform(0, 6, (2000, 1)) * np.arange(1, 9)) + rng.normal(0, 0.05, (2000, 8)), 1, False
    yield "random walks", rng.standard_normal((2000, 10)).cumsum(0), 1, True
    if folder:
        dialect = {"sep": ";", "decimal": ","}
        yield (
            "mice",
            pd.read_csv(folder / "biology/Data_Cortex_Nuclear.csv", **dialect).iloc[:, 1:78].to_numpy(),
            1,
            False,
        )
        yield "temperature", np.loadtxt(folder / "sensors/temp_normal.txt.gz"), 1, False
        air = pd.read_csv(folder / "sensors/AirQualityUCI.csv", **dialect).iloc[:9357, 2:15].replace(-200, np.nan)
        yield "air quality", air.to_numpy(), 24, True


def hide(truth, run, rng):
    """A fifth of the cells, in runs of this many rows."""
    n, p = truth.shape
    return np.where((rng.random((n // run + 1, p)) < 0.2).repeat(run, 0)[:n], np.nan, truth)


def race(truth, run, in_order, peers, max_iter=None):
    """The error, in column standard deviations, and the seconds of each method. Peers get standardised columns."""
    given = hide(truth, run, np.random.default_rng(1))
    hidden, centre, spread = np.isnan(given) & ~np.isnan(truth), np.nanmean(given, 0), np.nanstd(given, 0)
    seconds, filled = timed(lambda: rf.LowRankImputer(time_series=in_order, max_iter=max_iter).fit_transform(given))
    results = {"rankfold": ((filled - centre) / spread, seconds)}
    for name in peers:
        repeats = 1 if name == "miceforest" or truth.size > 20_000 else 3
        results[name] = timed(lambda name=name: PEERS[name]((given - centre) / spread), repeats)[::-1]
    scores = (truth - centre) / spread
    return {name: (np.sqrt(np.mean((fill - scores)[hidden] ** 2)), time) for name, (fill, time) in results.items()}


def at_equal_error(case, results):
    """For each model that was quicker but less accurate: the sweeps that match it, and its time as a multiple."""
    least, ours = results["rankfold"]
    for peer, (error, seconds) in results.items():
        if seconds < ours and error > least and peer != "interpolation":
            sweeps = next(n for n in count(1) if race(*case, [], n)["rankfold"][0] <= error)
            yield peer, sweeps, seconds / race(*case, [], sweeps)["rankfold"][1]


def after_a_stop(truth, share):
    """The coverage of 90% intervals in each of a dozen columns, if it alone stops after this share of the rows."""
    start = int(share * len(truth))
    for col in np.flatnonzero(np.isnan(truth).mean(0) < 0.5)[:12]:
        given = truth.copy()
        given[start:, col] = np.nan
        low, high = rf.LowRankImputer().fit(given).interval(given)
        yield ((low <= truth) & (truth <= high))[np.isnan(given) & ~np.isnan(truth)].mean()


def time_calls(shape, in_order, rng):
    truth = planted(*shape, rng)
    given, imputer = hide(truth.cumsum(0) if in_order else truth, 1, rng), rf.LowRankImputer(time_series=in_order)
    calls = [
        (lambda: imputer.fit(given), 2 if given.size < 1e6 else 1),
        (lambda: imputer.transform(given), 2),
        (lambda: imputer.interval(given), 2),
        (lambda: imputer.transform(given[:1]), 30),
    ]
    return [f"{1000 * timed(*call)[0]:,.1f}" for call in calls]


def main():
    settings, rng = options(__doc__), np.random.default_rng(0)
    warnings.simplefilter("ignore")
    peers = [name for name in PEERS if settings.full or name != "miceforest"]
    print("Error in column standard deviations (a peer's time as a multiple of ours). Bold: the least error.")
    row, matches = table("Table", "rankfold", *peers), []
    for name, truth, run, in_order in cases(settings.data, rng):
        entered = [peer for peer in peers if peer != "miceforest" or truth.size < 100_000]
        results = race(truth, run, in_order, entered)
        matches += [(name, *match) for match in at_equal_error((truth, run, in_order), results)]
        ours, least = results["rankfold"][1], min(error for error, _ in results.values())
        cells = [
            (f"**{error:.3f}**" if error == least else f"{error:.3f}")
            + (f" ({1000 * seconds:.0f} ms)" if method == "rankfold" else f" ({float(f'{seconds / ours:.2g}'):g}×)")
            for method, (error, seconds) in results.items()
        ]
        cells += ["not run"] * (len(peers) - len(entered))
        row(f"{name}, {truth.shape[0]} × {truth.shape[1]}" + ", in order" * in_order, *cells)

    row = table("Table", "Quicker peer", "Sweeps to match its error", "Its time as a multiple of ours then")
    for match in matches:
        row(*match)

    row = table("90% intervals after a stop at", "a quarter", "half", "four fifths")
    for name, truth, *_ in cases(settings.data, np.random.default_rng(0)):
        if name in ("temperature", "air quality"):
            held = [list(after_a_stop(truth, share)) for share in (0.25, 0.5, 0.8)]
            row(name, *(f"{np.mean(shares):.0%} (least {min(shares):.0%})" for shares in held))

    row = table("Milliseconds for", "fit", "transform", "interval", "transform of one row")
    shapes = [(100, 10), (10_000, 50), (100_000, 50), (50, 10_000), (50, 100_000)]
    for shape, in_order in [*((shape, False) for shape in shapes), *((shape, True) for shape in shapes[:3])]:
        row(f"{shape[0]:,} × {shape[1]:,}" + ", in order" * in_order, *time_calls(shape, in_order, rng))

    given = hide(planted(2000, 50, rng), 1, rng)
    row = table("One row of 50, after a fit on 2,000", "milliseconds")
    for imputer in (rf.LowRankImputer(), IterativeImputer(random_state=0), KNNImputer()):
        imputer.fit(given)
        row(type(imputer).__name__, 1000 * timed(lambda imputer=imputer: imputer.transform(given[:1]), 10)[0])


if __name__ == "__main__":
    main()
