"""Every answer of every kind of model is a value that its column could hold, also once the model has been saved."""

import numpy as np
import pytest
from support.tables import hide, planted_series, planted_table, rms

from rankfold.base.archive import read_archive, write_archive
from rankfold.schema.kinds import Column, Kind
from rankfold.tables.model import fit_table
from rankfold.tables.storage import from_arrays, to_arrays

COLUMNS = [
    Column("count", Kind.WHOLE),
    Column("grade", Kind.ORDINAL, (3.0, 6.0, 7.0)),
    Column("land", Kind.CATEGORY, (0.0, 1.0, 2.0, 3.0)),
    Column("wind", Kind.ANGLE, period=360.0),
    Column("meter", Kind.TOTAL),
    Column("height", per_subject=True),
    Column("level"),
]


def every_kind(n, extra=0):
    signal, groups = planted_series(n, 5 + extra) / 1.5, np.arange(n) // 20
    grade, land = np.array([3, 6, 7])[np.digitize(signal[:, 1], [-0.2, 0.2])], np.argsort(signal[:, :4])[:, 0]
    meter, height = np.exp(signal[:, 0]).cumsum(), np.random.default_rng(0).normal(170, 9, n)[groups]
    truth = np.c_[np.rint(4 * np.abs(signal[:, 0])), grade, land, 40 * signal[:, 3] % 360, meter, height, signal[:, 4:]]
    return truth, COLUMNS + [Column("more")] * extra, groups


@pytest.mark.parametrize(("n", "extra", "time_series"), [(400, 0, False), (400, 0, True), (60, 220, False)])
def test_every_kind_gets_valid_values_from_a_saved_model(n, extra, time_series, tmp_path):
    truth, columns, groups = every_kind(n, extra)
    given = hide(truth)
    order = {"groups": groups, "times": np.datetime64("2024-01-01T00") + np.arange(n)}
    fitted = fit_table(given, columns=columns, time_series=time_series, **order)
    write_archive(tmp_path / "model.npz", "table", to_arrays(fitted))
    with read_archive(tmp_path / "model.npz", "table") as arrays:
        model = from_arrays(arrays)
    filled, seen = model.fill(given, **order), ~np.isnan(given)
    np.testing.assert_array_equal(filled, fitted.fill(given, **order))
    for result in (filled, *model.interval(given, **order), *model.sample(given, 3, **order)):
        np.testing.assert_array_equal(result[seen], given[seen])
        count, grade, land, wind, meter, height = result.T[:6]
        assert ((count >= 0) & (count % 1 == 0) & (wind >= 0) & (wind <= 360)).all()
        assert (set(grade), set(land) <= {0, 1, 2, 3}) == ({3, 6, 7}, True)
        assert (np.diff(meter.reshape(-1, 20)) >= 0).all()
        np.testing.assert_array_equal(height, truth[:, 5])
    chances = model.probabilities(given, **order)
    np.testing.assert_allclose([part.sum(1) for part in chances.values()], 1, atol=1e-6)
    np.testing.assert_array_equal(chances[2].argmax(1), filled[:, 2])


def test_a_bearing_is_filled_round_the_circle_and_its_interval_holds():
    signal = planted_table(600, 4, rank=1, noise=0.05)
    truth = np.c_[40 * signal[:, 0] / signal[:, 0].std() % 360, signal[:, 1:]]
    given, gaps = hide(truth), np.isnan(hide(truth)[:, 0])
    model = fit_table(given, columns=[COLUMNS[3], *[Column("more")] * 3])
    low, high = (end[gaps, 0] for end in model.interval(given))
    assert rms((model.fill(given)[gaps, 0] - truth[gaps, 0] + 180) % 360 - 180) < 20
    assert np.mean((truth[gaps, 0] - low) % 360 <= (high - low) % 360) == pytest.approx(0.9, abs=0.08)
    assert np.median((high - low) % 360) < 90


def test_tiny_tables_of_every_kind_are_filled():
    rng = np.random.default_rng(0)
    for seed in range(40):
        truth, columns, groups = every_kind(int(rng.choice([2, 3, 6, 25, 120])))
        kept = np.flatnonzero((rng.random(7) < 0.5) | (np.arange(7) == seed % 7))
        given, order = hide(truth[:, kept], rng.choice([0.1, 0.7]), seed=seed), {"groups": groups}
        given[0] = truth[0, kept]
        model = fit_table(given, columns=[columns[at] for at in kept], time_series=bool(seed % 2), **order)
        for result in (model.fill(given, **order), *model.sample(given, 2, **order), model.fill(given[:1])):
            assert np.isfinite(result).all()
