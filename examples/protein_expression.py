"""Fill unmeasured protein levels from the other proteins of the same sample."""

import argparse

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from sklearn.impute import KNNImputer

import rankfold as rf


def simulated(rng, samples=600, proteins=60, pathways=8):
    logs = rng.standard_normal((samples, pathways)) @ rng.normal(0, 0.2, (pathways, proteins))
    return np.exp(logs + rng.normal(0, 1, proteins) + rng.normal(0, 0.1, logs.shape))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", help="Data_Cortex_Nuclear.csv (Higuera, Gardiner and Cios), with ; and decimal commas"
    )
    parser.add_argument("-o", "--output", default="protein_expression.png")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if options.data:
        truth = pl.read_csv(options.data, separator=";", decimal_comma=True).select(pl.col(pl.Float64)).to_numpy()
    else:
        truth = simulated(rng)
    hidden = (rng.random(truth.shape) < 0.2) & ~np.isnan(truth)
    given = np.where(hidden, np.nan, truth)

    imputer = rf.LowRankImputer()
    filled = imputer.fit_transform(given)

    centre, spread = np.nanmean(given, 0), np.nanstd(given, 0)
    actual = ((truth - centre) / spread)[hidden]
    fills = {
        "5 nearest samples": KNNImputer().fit_transform((given - centre) / spread)[hidden],
        "rankfold": ((filled - centre) / spread)[hidden],
    }
    print(f"Column means: RMS error of {np.sqrt(np.mean(actual**2)):.3f} column deviations")
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    for axes, (name, fill) in zip(figure.subplots(1, 2), fills.items(), strict=True):
        error = np.sqrt(np.mean((fill - actual) ** 2))
        print(f"{name}: RMS error of {error:.3f} column deviations")
        axes.hexbin(actual, fill, gridsize=60, extent=(-4, 5, -4, 5), bins="log", cmap="Blues", linewidths=0)
        axes.axline((0, 0), slope=1, color="k", lw=0.6)
        axes.set(title=f"{name}: error {error:.3f}", xlabel="measured, in deviations", ylabel="filled", aspect=1)
    print(f"Rank {imputer.rank_}; {len(imputer.validation_.log_columns)} of {truth.shape[1]} proteins on a log scale")
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
