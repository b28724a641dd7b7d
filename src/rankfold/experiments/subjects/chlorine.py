"""Chlorine in a water network: a real spectrum is ill-conditioned, more so the higher the rank.

The table named with --chlorine, a row for each time and a column for each junction, is completed from 80% of its cells
at ranks 5 and 10, with η = 0.5, for 1000 steps. Errors are on the whole table.
"""

from functools import partial

import numpy as np

from rankfold.completion.call import complete
from rankfold.core.factors import balanced
from rankfold.errors import InputError
from rankfold.experiments.figures import curve, panels
from rankfold.experiments.outcome import Options, Outcome, Skipped, at_least, at_most
from rankfold.experiments.trials import NAMES, Trial, steps_to
from rankfold.io.tables import read_table

_LEADING = 40  # singular values to which the power law is fitted
_BUDGET = 1000


def run(options: Options) -> Outcome:
    if options.chlorine is None:
        raise Skipped("It needs the chlorine table, which is not ours to ship. Name your copy with --chlorine.")
    table = read_table(options.chlorine).values
    table = table[~np.isnan(table).any(1)]
    if min(table.shape) <= _LEADING:
        raise InputError(
            f"{options.chlorine} has {len(table):,} rows without a gap and {table.shape[1]:,} columns, and more than "
            f"{_LEADING} of each are needed. Name the whole chlorine table."
        )
    u, s, vt = np.linalg.svd(table, full_matrices=False)
    seen = np.where(np.random.default_rng(0).random(table.shape) < 0.8, table, np.nan)
    trial = Trial(balanced(u, s, vt), partial(complete, seen))

    figure, (spectrum, *row) = panels("The spectrum", "Rank 5", "Rank 10", x="step", y="relative error", log_x=True)
    index = np.arange(1, _LEADING + 1)
    logs = np.log(index), np.log(s[:_LEADING])
    power, offset = np.polyfit(*logs, 1)
    spectrum.plot(index, s[:_LEADING], "o", markersize=3, color="0.2", label="singular values")
    spectrum.plot(index, np.exp(offset) * index**power, color="C3", label=f"power {power:.2f}")
    spectrum.set(xlabel="index", ylabel="singular value")
    claims = [at_least("The spectrum follows a power law: R² of its logarithms", np.corrcoef(*logs)[0, 1] ** 2, 0.9)]
    rows = []
    for rank, axes in zip((5, 10), row, strict=True):
        scaled, plain = (trial.errors(method, _BUDGET, rank=rank) for method in ("scaled_gd", "gd"))
        best = float(np.linalg.norm(s[rank:]) / np.linalg.norm(s))
        curve(axes, scaled, NAMES["scaled_gd"])
        curve(axes, plain, NAMES["gd"])
        axes.axhline(best, color="0.4", linestyle=":", label="the best of this rank")
        axes.set(yscale="linear", ylim=(0, None))
        caught_up = steps_to(scaled, plain[-1])
        rows.append((rank, s[0] / s[rank - 1], best, scaled[-1], plain[-1], caught_up))
        claims.append(at_most(f"Rank {rank}: ScaledGD matches GD's {_BUDGET} steps in", caught_up, _BUDGET / 5))
    gaps = [plain_error / scaled_error for *_, scaled_error, plain_error, _ in rows]
    claims.append(at_least("GD ends further behind at rank 10 than at 5: its error over ScaledGD's", gaps[1], gaps[0]))
    headings = "Rank", "κ", "Best error", "ScaledGD's error", "GD's error", "ScaledGD steps to GD's error"
    return Outcome(figure, headings, rows, claims)
