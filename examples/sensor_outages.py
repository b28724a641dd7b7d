"""Fill day-long outages in hourly sensor readings, from the other sensors and the hours around."""

import argparse

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from scipy.signal import lfilter

import rankfold as rf


def simulated(rng, hours=4000, sensors=10):
    drifts = lfilter([0.3], [1, -0.95], rng.standard_normal((hours, 3 + sensors)), axis=0)
    causes = np.c_[drifts[:, :3], np.sin(np.arange(hours) * np.pi / 12)]
    readings = 10 + causes @ rng.standard_normal((4, sensors)) + 0.3 * drifts[:, 3:]
    return readings, [f"sensor {number + 1}" for number in range(sensors)]


def air_quality(path):
    frame = pl.read_csv(
        path, separator=";", decimal_comma=True, null_values=["-200", "-200,0"], infer_schema_length=None
    )
    frame = frame.drop_nulls("Date")[:, 2:15]
    return frame.to_numpy(), frame.columns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="AirQualityUCI.csv (De Vito et al., UCI repository)")
    parser.add_argument("-o", "--output", default="sensor_outages.png")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    truth, names = air_quality(options.data) if options.data else simulated(rng)
    hours = np.arange(len(truth))
    hidden = (rng.random((len(truth) // 24 + 1, len(names))) < 0.2)[hours // 24] & ~np.isnan(truth)
    given = np.where(hidden, np.nan, truth)

    imputer = rf.LowRankImputer(time_series=True).fit(given)
    filled, (low, high) = imputer.transform(given), imputer.interval(given, level=0.9)

    lines = np.transpose([np.interp(hours, hours[~np.isnan(x)], x[~np.isnan(x)]) for x in given.T])
    for name, fill in (("Interpolation", lines), ("rankfold", filled)):
        error = np.sqrt(np.mean(((fill - truth) / np.nanstd(given, 0))[hidden] ** 2))
        print(f"{name}: RMS error of {error:.3f} column deviations")
    print(f"The 90% intervals hold {np.mean(((low <= truth) & (truth <= high))[hidden]):.1%} of the hidden readings")

    figure, shown = Figure(figsize=(9, 4.6), layout="constrained"), slice(240)
    for axes, col in zip(figure.subplots(3, sharex=True), np.argsort(-hidden[shown].sum(0)), strict=False):
        gap = np.where(hidden[shown, col], 1, np.nan)
        axes.fill_between(hours[shown], gap * low[shown, col], gap * high[shown, col], alpha=0.3, label="90% interval")
        axes.plot(truth[shown, col], "k", lw=0.8, label="measured")
        axes.plot(gap * lines[shown, col], "C1--", label="interpolation")
        axes.plot(gap * filled[shown, col], "C0", label="rankfold")
        axes.set_ylabel(names[col])
    axes.set_xlabel("hour")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
