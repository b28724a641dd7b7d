import numpy as np
import pytest
from sklearn.decomposition import PCA
from support.everyday import gap_mask, readings

import rankfold as rf

TRUTH = readings(2400, 9).to_numpy()
GAPS = gap_mask(TRUTH.shape, 0.05)


def followed(cells, value, **settings):
    """The error of the late fills, the score of a late anomaly, and the model."""
    rows = np.where(GAPS, np.nan, TRUTH)
    rows[cells], rows[2300, 0] = value, TRUTH[2300, 0] + 5
    model = rf.StreamingPCA(standardize=True, **settings)
    with pytest.warns(UserWarning, match="not learned from"):
        scores, filled = model.follow(rows)
    assert np.array_equal(filled[cells], rows[cells])
    return np.sqrt(np.mean((filled - TRUTH)[2200:][GAPS[2200:]] ** 2)), scores[2300], model


@pytest.mark.parametrize("half_life", [None, 100])
@pytest.mark.parametrize(
    ("cells", "value"),
    [
        (np.s_[500, 0], 20_123.0),
        (np.s_[0, 0], 3.21e11),
        (np.s_[2100, 3], -180.5),
        (np.s_[[300, 700, 701, 1500], 0], [2e3, 3e5, 210.3, -4e4]),
        (np.s_[900], 1000 * TRUTH[900]),
        (np.s_[200, 0], -9999),
        (np.s_[1000:2150, 0], -9999),
        (np.s_[100:2100:3, 0], -200),
        (np.s_[:2070, 1], -9999),
        (np.s_[1000:1400, 0], 999.9),
        (np.s_[100:2100:3, 0], -888.8),
    ],
    ids=["spike", "first", "late", "several", "row", "code", "outage", "odd code", "off at first", "fraction", "odd"],
)
def test_wild_values_are_kept_and_named_and_spoil_nothing(cells, value, half_life):
    error, score, model = followed(cells, value, half_life=half_life)
    assert error < 0.25
    assert score > 5
    planted, named = np.zeros((2, *TRUTH.shape), bool)
    planted[cells], named[model.wild_cells_[:2]] = True, True
    assert np.array_equal(np.argwhere(named), np.argwhere(planted)[-1000:])


@pytest.mark.parametrize(("half_life", "row"), [(16, 0), (30, 3), (60, 20), (16, 40)])
@pytest.mark.parametrize("spike", [12_345.6, 61.5])
def test_a_spike_in_a_short_first_block_is_not_learned(half_life, row, spike):
    rows = np.where(GAPS, np.nan, TRUTH)[:150]
    rows[row, 2] = spike
    model = rf.StreamingPCA(standardize=True, half_life=half_life)
    with pytest.warns(UserWarning, match=f"row {row}, column 2 holds {spike}"):
        filled = model.follow(rows)[1]
    assert np.sqrt(np.mean((filled - TRUTH[:150])[50:][GAPS[50:150]] ** 2)) < 0.3


@pytest.mark.filterwarnings("ignore:Kept")
def test_a_spike_is_left_out_however_the_rows_are_batched():
    rows = TRUTH[:2100].copy()
    rows[[0, 2047], [1, 2]] = 5432.1
    with pytest.warns(UserWarning, match="row 0, column 1 holds 5432.1; row 2047, column 2"):
        whole = rf.StreamingPCA(2).fit(rows)
    parts = rf.StreamingPCA(2)
    for part in np.split(rows, [1, 2, 3, 90, 2047]):
        parts.partial_fit(part).transform(part)
    assert np.array_equal(parts.components_, whole.components_)
    assert whole.explained_variance_ == pytest.approx(PCA(2).fit(TRUTH[:2100]).explained_variance_, rel=0.01)


@pytest.mark.filterwarnings("ignore:Kept")
@pytest.mark.parametrize("half_life", [None, 10, 100])
@pytest.mark.parametrize("start", [1000, 2030])
def test_a_lasting_change_of_level_is_followed(start, half_life):
    rows = TRUTH + 500 * (np.arange(2400) >= start)[:, None] * (np.arange(9) == 0)
    weights = 0.5 ** (np.arange(2400)[::-1] / (half_life or np.inf))
    model = rf.StreamingPCA(3, half_life=half_life).fit(np.where(GAPS & (np.arange(9) > 0), np.nan, rows))
    assert model.mean_[0] == pytest.approx(weights @ rows[:, 0] / weights.sum(), rel=0.01)
    assert len(model.wild_cells_.rows) < 5


@pytest.mark.filterwarnings("error")
def test_long_tails_and_kept_values_are_learned():
    rng = np.random.default_rng(0)
    rain = (rng.random((5000, 3)) < 0.05) * rng.lognormal(0, 1.6, (5000, 3))
    rows = np.c_[rain, rng.lognormal(0, 1.5, (5000, 3)), rng.poisson(0.01, 5000), rng.integers(-1, 5, 5000)]
    assert rf.StreamingPCA(3).fit(rows).mean_ == pytest.approx(rows.mean(0))
    rows[3000, 3] = -9999
    for keep in (-9999, "all"):
        assert rf.StreamingPCA(3, keep=keep).fit(rows).mean_ == pytest.approx(rows.mean(0))
