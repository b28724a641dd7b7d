import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks

import rankfold as rf
from rankfold.kernels.cpu.inference import fill_rows
from rankfold.kernels.cpu.rows import survey_columns, take_rows
from rankfold.kernels.threads import slices, using_threads
from rankfold.streaming import centred
from rankfold.streaming.estimator import StreamingPCA

NARROW_AND_WIDE = pytest.mark.parametrize("width", [40, 300])


def rng(seed=0):
    return np.random.default_rng(seed)


def stream(length, width, rank=3, noise=0.05, seed=0):
    """Noisy rows, the same without noise, and their subspace."""
    random = rng(seed)
    basis = np.linalg.qr(random.standard_normal((width, rank)))[0]
    clean = random.standard_normal((length, rank)) * np.geomspace(1, 0.4, rank) @ basis.T * np.sqrt(width) + 7
    return clean + noise * random.standard_normal(clean.shape), clean, basis


def holed(rows, share, seed=1):
    return np.where(rng(seed).random(rows.shape) < share, np.nan, rows)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def share_of_best(model, rows):
    centred = rows - rows.mean(0)
    best = np.square(np.linalg.svd(centred, compute_uv=False)[: model.n_components_]).sum()
    return np.square(centred @ model.components_.T).sum() / best


@parametrize_with_checks([StreamingPCA(), StreamingPCA(1, half_life=20, standardize=True)])
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


def test_taking_rows_matches_numpy():
    rows, origin, out, gaps = (
        holed(rng().normal(5, 1, (6, 19)), 0.2),
        rng(1).random(19),
        np.empty((6, 19), "f4"),
        np.empty(6, int),
    )
    assert take_rows(rows, origin, 0.5, out, gaps) == -1
    assert np.array_equal(out, ((rows - origin) / 2).astype("f4"), equal_nan=True)
    assert np.array_equal(gaps, np.isnan(rows).sum(1))


@pytest.mark.parametrize("length", [1, 6, 301])
def test_a_centred_block_behaves_as_if_it_were_formed(length, monkeypatch):
    monkeypatch.setattr(centred, "slices", lambda size, _: slices(size, 128))
    block, weights = rng().normal(2, 1, (length, 290)).astype("f4"), rng(1).random(length)
    centre, gains = rng(2).uniform(1, 3, (2, 290))
    for cells in (holed(block, 0.3), block):
        sums = survey_columns(cells, weights, ends := np.full((2, 290), 2.5, "f4"))
        assert np.array_equal(ends, [np.nanmin(cells, 0, initial=2.5), np.nanmax(cells, 0, initial=2.5)])
    assert sums == pytest.approx(np.array([weights @ block, weights @ block.astype(float) ** 2]))

    rows, z = centred.Centred(block, centre, weights, gains), weights[:, None] * (block - centre) * gains
    directions, mixing = rng(3).standard_normal((5, 290), "f4"), rng(4).standard_normal((length, 3))
    dealt = (np.arange(length) % 4 == np.arange(4)[:, None]) * mixing[:, 0]
    for found, expected in [
        (rows.formed(), z),
        (rows.gram(np.float32), (z / gains).T @ (z / gains)),
        (rows.mixtures(mixing[:, 0], 4), dealt @ z),
        (rows.scores(directions)[0], z @ directions.T),
        (rows.scores(directions)[1], directions @ z.T @ z @ directions.T),
        (rows.combining(mixing)(slice(7, 200)), mixing.T @ z[:, 7:200]),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("share", [0.2, 0.7])
@pytest.mark.parametrize("rank", [3, 8, 18])
def test_the_filling_kernel_matches_the_gaussian_formulas(rank, share):
    loadings, draws, (mean, sizes) = (
        np.zeros((40, 24)),
        rng(1).standard_normal((5, rank)),
        rng(4).uniform(1, 3, (2, 40)),
    )
    loadings[:, :rank] = used = rng().standard_normal((40, rank))
    white = holed(rng(2).standard_normal((5, rank)) @ used.T + rng(3).standard_normal((5, 40)), share)
    columns, out, misfits = (
        np.array([mean, 1 / sizes, np.log(sizes), *np.outer([1e9, -1e9, 1e9], sizes)]),
        np.empty((5, 40)),
        np.empty((5, 3)),
    )
    fill_rows(mean + sizes * white, columns, loadings, used.T @ loadings, draws, out, misfits)
    for row, draw, found, misfit in zip(white, draws, out, misfits, strict=True):
        seen = ~np.isnan(row)
        known, values = used[seen], row[seen]
        precision, covariance = known.T @ known + np.eye(rank), known @ known.T + np.eye(len(known))
        latent = np.linalg.solve(precision, known.T @ values) + np.linalg.solve(np.linalg.cholesky(precision).T, draw)
        assert found == pytest.approx(mean + sizes * np.where(seen, row, used @ latent))
        determinant = np.linalg.slogdet(covariance * sizes[seen] * sizes[seen, None])[1]
        assert misfit == pytest.approx([seen.sum(), values @ np.linalg.solve(covariance, values), determinant])


@NARROW_AND_WIDE
def test_it_matches_pca(width):
    rows = stream(2500, width)[0]
    ours, exact = StreamingPCA(3).fit(rows), PCA(3, svd_solver="full").fit(rows)
    for name in ("components_", "mean_", "explained_variance_", "explained_variance_ratio_"):
        assert getattr(ours, name) == pytest.approx(getattr(exact, name), rel=1e-5, abs=1e-5)
    assert ours.transform(rows) == pytest.approx(exact.transform(rows), abs=1e-3)
    assert ours.inverse_transform(np.eye(3)) == pytest.approx(exact.inverse_transform(np.eye(3)), abs=1e-4)
    assert ours.n_samples_seen_ == 2500


@NARROW_AND_WIDE
def test_weak_components_survive_a_huge_mean_and_a_huge_first_one(width):
    basis, sizes = np.linalg.qr(rng().standard_normal((width, 3)))[0], np.array([1e4, 1e2, 1])
    rows = rng(1).standard_normal((3000, 3)) * sizes @ basis.T + 1e10
    exact = PCA(3, svd_solver="full").fit(rows)
    assert StreamingPCA(3).fit(rows).explained_variance_ == pytest.approx(exact.explained_variance_, rel=1e-3)


@pytest.mark.parametrize(("width", "half_life"), [(6, None), (6, 1e6), (300, None)])
def test_a_column_of_totals_adds_no_component(width, half_life):
    for seed in range(4):
        rows = rng(seed).standard_normal((3000, width)) * np.r_[6e4, 2e4, 0, 12, 2, np.full(width - 5, 0.1)] + 1e5
        rows[:, 2] = rows[:, 0] + rows[:, 1]
        cosines = (
            StreamingPCA(4, half_life=half_life).fit(rows).components_
            @ PCA(4, svd_solver="full").fit(rows).components_.T
        )
        assert np.abs(cosines.diagonal()).min() > 0.999


@given(
    cuts=st.lists(st.integers(1, 2099), max_size=6, unique=True),
    width=st.sampled_from([8, 260]),
    half_life=st.sampled_from([None, 300]),
    missing=st.sampled_from([0, 0.002]),
)
def test_batches_looks_and_saves_change_nothing(tmp_path_factory, cuts, width, half_life, missing):
    rows, path = holed(stream(2100, width)[0], missing), tmp_path_factory.mktemp("state") / "state.npz"
    whole, pieces = StreamingPCA(2, half_life=half_life).fit(rows), StreamingPCA(2, half_life=half_life)
    for part in np.split(rows, sorted(cuts)):
        pieces.partial_fit(part).transform(part[:1])
        pieces.save(path)
        pieces = StreamingPCA.load(path)
    assert np.array_equal(pieces.components_, whole.components_)
    assert np.array_equal(pieces.mean_, whole.mean_)


def test_following_is_causal_and_resumes():
    rows = holed(stream(2200, 12)[0], 0.2)
    scores, filled = StreamingPCA(3).follow(rows)
    model, parts = StreamingPCA(3), []
    for part in np.split(rows, [40, 41, 700, 1024, 2048, 2050]):
        parts.append(model.follow(part))
        model = pickle.loads(pickle.dumps(model))
    assert np.concatenate([part[0] for part in parts]) == pytest.approx(scores, rel=1e-9)
    assert np.concatenate([part[1] for part in parts]) == pytest.approx(filled, rel=1e-9)
    assert np.array_equal(model.components_, StreamingPCA(3).fit(rows).components_)


def test_the_thread_count_changes_nothing():
    rows, results = holed(stream(1200, 600)[0], 0.001), []
    for count in (1, 3):
        with using_threads(count):
            results.append(StreamingPCA(3).fit(rows).transform(rows))
    assert np.array_equal(*results)


def test_one_row_at_a_time_from_the_first():
    rows, model = stream(12, 6)[0], StreamingPCA(4)
    for count, row in enumerate(rows, 1):
        model.partial_fit(row[None])
        assert model.components_ @ model.components_.T == pytest.approx(np.eye(4), abs=1e-9)
        assert model.mean_ == pytest.approx(rows[:count].mean(0))
    assert model.explained_variance_ == pytest.approx(PCA(4).fit(rows).explained_variance_, rel=1e-4)


@pytest.mark.parametrize(("width", "rank", "n_early"), [(100, 5, 40), (300, 5, 40), (300, 10, 40), (300, 20, 80)])
def test_sorted_rows_do_not_bias_it(width, rank, n_early):
    """The directions that matter come last, each block of them weaker than those that have built up before."""
    axes, normal = np.linalg.qr(rng().standard_normal((width, n_early + rank)))[0].T, rng(1).standard_normal
    rows = np.vstack([normal((6000, n_early)) @ axes[:n_early], 1.3 * normal((6000, rank)) @ axes[n_early:]])
    assert share_of_best(StreamingPCA(rank).fit(rows), rows) > 0.995


def test_a_wild_first_row_does_not_spoil_the_weak_components():
    rows = stream(2500, 300)[0]
    rows[0] += 1000 * rng(1).standard_normal(300)
    exact = PCA(4, svd_solver="full").fit(rows)
    assert StreamingPCA(4, keep="all").fit(rows).explained_variance_ == pytest.approx(
        exact.explained_variance_, rel=1e-3
    )


def test_real_data_in_its_natural_order(data):
    cube = np.load(data / "hyperspectral/indian_pines_80x80.npz")["cube"].reshape(-1, 200)
    frames = np.load(data / "video/escalator.npz")["frames"][:, ::2, ::2].reshape(198, -1)
    for rows in (cube, frames):
        assert share_of_best(StreamingPCA(10).fit(rows), rows) > 0.995


@NARROW_AND_WIDE
@pytest.mark.parametrize("standardize", [False, True])
def test_half_the_cells_missing(width, standardize):
    rows, clean, _ = stream(2000, width)
    given = holed(rows, 0.5)
    model, full = (StreamingPCA(3, standardize=standardize).fit(seen) for seen in (given, rows))
    filled, gaps = model.fill(given), np.isnan(given)
    assert rf.rho(full.components_.T, model.components_.T) > 0.999
    assert model.explained_variance_ == pytest.approx(full.explained_variance_, rel=0.02)
    assert np.array_equal(filled[~gaps], rows[~gaps])
    assert rms((filled - clean)[gaps]) < 0.05
    assert model.fill(given[5:6]) == pytest.approx(filled[5:6], rel=1e-9)


def test_rows_with_no_noise_at_all_are_filled_exactly():
    rows = np.outer(rng().permutation(64), [1, 2, 3])
    assert StreamingPCA(1).fit(rows).fill([[10, np.nan, 30]])[0, 1] == pytest.approx(20, abs=0.01)


def test_scarce_cells_give_no_wild_fill():
    rows = stream(200, 100, rank=5)[0]
    filled = StreamingPCA(5).follow(holed(rows, 0.85))[1]
    assert np.nanmax(np.abs(filled - 7)) < 2 * np.abs(rows - 7).max()


@pytest.mark.filterwarnings("ignore:Kept")
@pytest.mark.parametrize("half_life", [None, 16])
@pytest.mark.parametrize("standardize", [False, True])
def test_columns_that_wake_one_after_another_give_no_wild_fill(half_life, standardize):
    """A front passes a line of sensors, each rising from next to nothing."""
    times = np.arange(400)[:, None] - np.linspace(40, 200, 60)
    rows = (1 + 0.3 * np.sin(times / 15)) / (1 + np.exp(-times / 6))
    filled = StreamingPCA(5, half_life=half_life, standardize=standardize).follow(holed(rows, 0.5))[1]
    assert 0 <= np.nanmin(filled) <= np.nanmax(filled) < 2
    assert rms((filled - rows)[300:]) < rms(rows[300:] - rows[300:].mean(0)) / 2


def test_a_spike_does_not_spread_to_the_gaps_in_its_row():
    rows, clean, _ = stream(1000, 20)
    row = np.r_[1e6, rows[0, 1:-1], np.nan][None]
    assert StreamingPCA(3).fit(rows).fill(row)[0, -1] == pytest.approx(clean[0, -1], abs=0.1)


@NARROW_AND_WIDE
def test_a_column_that_starts_late(width):
    rows, clean, _ = stream(5120, width)
    rows[:4096, 0] = np.nan
    model = StreamingPCA(3).fit(rows)
    assert rms(model.fill(rows[:500])[:, 0] - clean[:500, 0]) < 0.05


def test_empty_and_constant_rows_and_columns():
    rows = stream(2300, 8)[0]
    rows[:, 0], rows[:, 1], rows[::7] = np.nan, 4.2, np.nan
    model = StreamingPCA(3)
    scores, filled = model.follow(rows)
    assert np.array_equal(np.isnan(scores), np.isnan(rows).all(1))
    assert np.isnan(filled[:, 0]).all()
    assert (filled[:, 1] == 4.2).all()
    assert model.mean_[1:] == pytest.approx(np.nanmean(rows[:, 1:], 0))
    assert model.transform(rows[:1]) == pytest.approx(0)
    assert StreamingPCA(2).fit(np.zeros((5, 3))).explained_variance_ratio_ == pytest.approx(0)


def test_forgetting_is_exponential_weighting():
    rows = stream(333, 6)[0]
    weights = 0.5 ** (np.arange(333)[::-1] / 40)
    model = StreamingPCA(3, half_life=40).fit(rows)
    assert model.mean_ == pytest.approx(np.average(rows, 0, weights))
    assert model.explained_variance_ == pytest.approx(
        np.linalg.eigvalsh(np.cov(rows.T, aweights=weights))[:2:-1], rel=1e-5
    )


def test_a_jump_is_flagged_and_followed():
    (before, _, _), (after, _, basis) = stream(500, 60), stream(300, 60, seed=5)
    model = StreamingPCA(3, half_life=25)
    scores = model.follow(holed(np.vstack([before, after]), 0.5))[0]
    assert scores[100:500].max() < 2.5
    assert np.median(scores[500:504]) > 10
    assert scores[-50:].max() < 2.5
    assert rf.rho(basis, model.components_.T) > 0.995


def test_usual_rows_score_about_one_and_an_odd_one_stands_out():
    rows = stream(1000, 40)[0]
    model = StreamingPCA(3).fit(rows)
    rows[3] += 0.5 * rng(1).standard_normal(40)
    scores = model.residual_scores(rows)
    assert np.median(scores) == pytest.approx(1, abs=0.05)
    assert scores[3] > 7


@NARROW_AND_WIDE
@pytest.mark.parametrize("unit", [2.0**-400, 2.0**400])
def test_results_follow_the_units(width, unit):
    rows = holed(stream(200, width)[0], 0.1)
    plain, scaled = (StreamingPCA(3).fit_transform(rows * size) for size in (1, unit))
    assert np.array_equal(scaled / unit, plain)


@NARROW_AND_WIDE
def test_standardized_results_follow_each_column_s_units(width):
    rows, units = holed(stream(1200, width)[0], 0.02), 10.0 ** rng().uniform(-6, 6, width)
    plain, scaled = (StreamingPCA(3, standardize=True).fit(rows * size) for size in (1, units))
    assert scaled.residual_scores(rows * units) == pytest.approx(plain.residual_scores(rows), abs=0.02)
    assert rms((scaled.fill(rows * units) / units - plain.fill(rows))[np.isnan(rows)]) < 0.01  # a fifth of the noise


def test_sparse_rows_are_zero_where_absent_and_are_not_made_dense_at_once():
    small = scipy.sparse.random_array((300, 20), density=0.2, rng=0, format="csr")
    small.data[::9] = np.nan
    assert np.array_equal(StreamingPCA(2).fit_transform(small), StreamingPCA(2).fit_transform(small.toarray()))
    large = scipy.sparse.random_array((30_000, 1000), density=0.002, rng=0, format="csr")
    tracemalloc.start()
    StreamingPCA(2).fit_transform(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 30_000 * 1000 / 4


def test_masks_and_frames(tmp_path):
    rows = holed(stream(50, 4)[0], 0.1)
    masked = np.ma.masked_array(np.nan_to_num(rows, nan=1e9), np.isnan(rows))
    assert np.array_equal(StreamingPCA(2).fit(masked).components_, StreamingPCA(2).fit(rows).components_)
    frame = pd.DataFrame(rows, columns=list("abcd"))
    StreamingPCA(2).fit(frame).save(tmp_path / "state.npz")
    with pytest.raises(ValueError, match="same order"):
        StreamingPCA.load(tmp_path / "state.npz").partial_fit(frame[list("bacd")])


@pytest.mark.parametrize(("value", "message"), [(np.inf, "is infinite"), (1e200, "is 1e.200, over")])
def test_a_refused_batch_leaves_the_model_as_it_was(value, message):
    rows = stream(3000, 5)[0]
    model, spoilt = StreamingPCA(2).fit(rows[:100]), rows[100:].copy()
    spoilt[2500, 3] = value
    with pytest.raises(rf.InputError, match=rf"X\[2500, 3\] {message}"):
        model.partial_fit(spoilt)
    assert np.array_equal(model.partial_fit(rows[100:]).components_, StreamingPCA(2).fit(rows).components_)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: StreamingPCA(6).fit(rows), "only 5 columns"),
        (lambda rows: StreamingPCA(0).fit(rows), "at least 1"),
        (lambda rows: StreamingPCA(half_life=0.99).fit(rows), "number of rows"),
        (lambda rows: StreamingPCA(2).fit(rows).set_params(n_components=3).partial_fit(rows), "have changed"),
        (lambda rows: StreamingPCA(2, half_life=9).fit(rows).set_params(half_life=None).partial_fit(rows), "changed"),
        (lambda rows: StreamingPCA(2).fit(rows).transform(rows * np.inf), r"X\[0, 0\] is infinite"),
        (lambda rows: StreamingPCA(2).fit(rows).inverse_transform(rows), "a column per component"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(rf.InputError, match=message):
        call(stream(20, 5)[0])
