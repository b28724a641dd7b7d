"""What users can rely on, on both devices."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.gpu import Foreign

import rankfold as rf
from rankfold import planted
from rankfold.data.cells import host
from rankfold.data.devices import using_device
from rankfold.data.entries import backend, least_squares
from rankfold.data.operators import Bilinear, Quadratic, Stack
from rankfold.kernels.gpu.runtime import INTERPRETED, download, upload
from rankfold.planted import relative_error


@pytest.fixture
def no_cpu_passes(monkeypatch):
    """Call it, and any pass over the data on the CPU fails."""

    def forbid():
        for owner in (backend.LocalBackend, least_squares.EntryProblem, host.HostCells, Stack, Bilinear):
            for name in {"improve", "gradient", "refit", "measure"} & set(vars(owner)):
                monkeypatch.setattr(owner, name, None)
        monkeypatch.setattr("rankfold.ratings.ranking.Ranker.best", None)
        monkeypatch.setattr("rankfold.core.fit.queried_dots", None)

    return forbid


@pytest.fixture
def only(device, no_cpu_passes):
    if device == "cuda":
        no_cpu_passes()


def noisy(shape=(40, 30), share=0.6):
    rng = np.random.default_rng(0)
    truth = 3 + rng.standard_normal((shape[0], 2)) @ rng.standard_normal((2, shape[1]))
    return truth, np.where(rng.random(shape) < share, truth + 0.2 * rng.standard_normal(shape), np.nan)


@pytest.mark.usefixtures("only")
def test_exact_entries_are_recovered_to_float64_precision():
    rng = np.random.default_rng(0)
    truth = planted.low_rank((24, 18), 2, 10, rng)
    fit = rf.complete(planted.sample_entries(truth, 2, 4, rng))
    assert (fit.rank, fit.stop_reason) == (2, "converged")
    assert relative_error(fit.to_dense(), truth) < 1e-10


def test_noisy_entries_get_the_answer_of_the_cpu(no_cpu_passes, tmp_path):
    truth, observed = noisy()
    expected = rf.complete(observed)
    predictions = expected.predict(*np.indices(truth.shape))
    no_cpu_passes()
    rf.complete(observed, device="cuda").save(tmp_path / "fit.npz")
    fit = rf.load(tmp_path / "fit.npz")
    assert fit.converged
    assert fit.noise == pytest.approx(expected.noise, rel=0.02)
    assert relative_error(fit.to_dense(), truth) == pytest.approx(relative_error(predictions, truth), rel=0.05)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_a_problem_that_fills_the_gpu_repeats_exactly_and_matches_the_cpu():
    ratings, cut = planted.ratings(50_000, 3_000, 5_000_000, np.random.default_rng(0)), 200_000
    train = type(ratings)((ratings.data[cut:], (ratings.row[cut:], ratings.col[cut:])), shape=ratings.shape)
    fits = [rf.complete(train, device=device) for device in ("cpu", "cuda", "cuda")]
    errors = [np.std(fit.predict(ratings.row[:cut], ratings.col[:cut]) - ratings.data[:cut]) for fit in fits]
    assert errors[1] == pytest.approx(errors[0], abs=0.001)
    assert_array_equal(fits[1].left, fits[2].left)


@pytest.mark.usefixtures("only")
def test_a_run_repeats_exactly_and_follows_the_units():
    def brief(matrix):
        return rf.complete(matrix, max_rank=3, callback=lambda progress: progress.n_iter == 2).to_dense()

    observed = noisy((12, 9))[1]
    first = brief(observed)
    assert_array_equal(brief(observed), first)
    assert_allclose(brief(observed * 1e-30), first * 1e-30, rtol=1e-4)


@pytest.mark.parametrize("matrix", [[[2.5]], [[0.0, 0.0]], [[7, np.nan], [np.nan, np.nan], [7, 7]]])
@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")
@pytest.mark.usefixtures("only")
def test_constant_data(matrix):
    assert_allclose(rf.complete(matrix).to_dense(), np.nanmax(matrix))


def test_counts_with_weights_get_the_answer_of_the_cpu(gpu):
    rng = np.random.default_rng(0)
    rate, exposure = np.exp(1 + np.outer(rng.normal(size=14), rng.normal(size=11)) / 2), rng.integers(20, 99, (14, 11))
    X = np.where(rng.random(rate.shape) < 0.8, rng.poisson(rate * exposure) / exposure, np.nan)
    with using_device("cpu"):
        expected = rf.complete(X, weights=exposure, loss="poisson").to_dense()
    fit = rf.complete(upload(X), weights=Foreign(upload(exposure)), loss="poisson")
    assert relative_error(fit.predict(*np.indices(rate.shape)), expected) < 0.02
    assert relative_error(expected, rate) < 0.06


def test_a_fit_goes_on_from_a_checkpoint(tmp_path):
    def until(sweeps, **settings):
        return rf.complete(observed, device="cuda", callback=lambda progress: progress.n_iter == sweeps, **settings)

    observed = noisy((12, 9))[1]
    until(1, checkpoint=tmp_path / "state.npz")
    assert_allclose(until(2, checkpoint=tmp_path / "state.npz").to_dense(), until(2).to_dense(), rtol=1e-5)


@pytest.mark.parametrize("method", ["scaled_gd", "scaled_gd_lambda", "prec_gd", "gd"])
def test_published_methods_take_the_steps_of_the_cpu(method, no_cpu_passes):
    settings = {"method": method, "rank": 2, "callback": lambda progress: progress.n_iter == 3}
    settings |= {"damping": 1.0, "init_scale": 0.1} if method == "scaled_gd_lambda" else {}
    observed = noisy((12, 9))[1]
    expected = rf.complete(observed, **settings).to_dense()
    no_cpu_passes()
    assert relative_error(rf.complete(observed, device="cuda", **settings).to_dense(), expected) < 1e-10


def fit_of(left, right):
    return rf.Fit(left=left, right=right, method="auto", stop_reason=rf.StopReason.CONVERGED, history=np.empty(0))


@pytest.mark.parametrize(("width", "unit"), [(0, 0), (3, 0), (20, 1j)])
@pytest.mark.usefixtures("only")
def test_predictions(width, unit):
    rng = np.random.default_rng(0)
    fit = fit_of(*(rng.random((n, width)) + unit * rng.random((n, width)) for n in (6, 5)))
    assert_allclose(fit.predict(np.arange(6, dtype=np.uint8)[::-1, None], range(5)), fit.to_dense()[::-1])
    assert_allclose(fit.predict(5, 4), fit.to_dense()[5, 4])
    assert fit.predict([], []).shape == (0,)
    for rows, message in (
        ([6, 0], "between 0 and 5; got 6"),
        ([-1], "got -1"),
        ([0.5], "integer"),
        ([0] * 3, "pair up"),
    ):
        with pytest.raises(rf.InputError, match=message):
            fit.predict(rows, [0, 1])


def test_predictions_at_tensors_stay_on_the_gpu(gpu):
    fit = fit_of(np.arange(6.0).reshape(3, 2), np.ones((4, 2)))
    predicted = fit.predict(upload([[2, 0], [1, 3]], np.int32)[:, 0], [0, 3])
    assert (predicted.device, predicted.dtype) == (gpu, torch.float64)
    assert_array_equal(download(predicted), [9, 5])
    assert b"torch" not in pickle.dumps(fit)


@pytest.mark.usefixtures("only")
def test_gross_errors_are_found():
    truth, observed = noisy((32, 16), share=0.95)
    errors = 9.0 * (np.random.default_rng(1).random(truth.shape) < 0.04) * (observed == observed)
    fit = rf.robust_pca(observed + errors)
    assert_allclose(fit.outliers.toarray(), errors, atol=1.5)
    assert relative_error(fit.to_dense(), truth) < 0.06


def random(shape, kind, rng):
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if kind is complex else 0)


@pytest.mark.parametrize(
    ("form", "of_matrix", "of_operator", "settings"),
    [
        ("stack", float, float, {}),
        ("stack", float, float, {"method": "scaled_gd", "rank": 1}),
        ("stack", float, float, {"loss": "absolute"}),
        ("stack", complex, float, {}),
        ("stack", complex, complex, {}),
        ("stack", float, complex, {"real": True}),
        ("float32", float, float, {}),
        ("bilinear", complex, complex, {}),
        ("bilinear", complex, float, {}),
        ("quadratic", float, float, {}),
    ],
)
def test_measurements_are_inverted(form, of_matrix, of_operator, settings, device, no_cpu_passes):
    rng = np.random.default_rng(0)
    left, right = random((8, 1), of_matrix, rng), random((6, 1), of_matrix, rng)
    a, b, stack = (random(shape, of_operator, rng) for shape in ((120, 8), (120, 6), (120, 8, 6)))
    truth = left @ (left if form == "quadratic" else right).conj().T
    operator = {"bilinear": Bilinear(a, b), "quadratic": Quadratic(a), "float32": Stack(stack.real.astype("f"))}.get(
        form
    )
    y = (operator or Stack(stack))(truth)
    if device == "cuda":
        no_cpu_passes()
    assert relative_error(rf.sense(operator or stack, y, **settings).to_dense(), truth) < 1e-8


@pytest.mark.usefixtures("gpu")
def test_measurements_in_tensors():
    rng = np.random.default_rng(0)
    truth, stack = planted.low_rank((8, 6), 1, 1, rng), rng.standard_normal((80, 48))
    A, y = upload(stack), upload(stack @ truth.ravel())
    assert relative_error(rf.sense(A, y, (8, 6)).to_dense(), truth) < 1e-8
    with pytest.raises(rf.InputError, match="A must be a stack"):
        rf.sense(A, y, (8, 7))
    A[3, 7] = np.nan
    with pytest.raises(rf.InputError, match=r"A\[3, 1, 1\] is nan"):
        rf.sense(A, y, (8, 6))


def ratings_table():
    observed = noisy((14, 10))[1]
    observed[0] = 3  # a user who has rated everything
    return np.column_stack([*np.nonzero(observed == observed), observed[observed == observed]])


def test_a_recommender_serves_as_on_the_cpu(no_cpu_passes, monkeypatch):
    def answers(model):
        with pytest.warns(UserWarning, match="unseen"):
            predictions = model.predict([[1, 2], [99, 3]])
        lists = model.recommend(n=3), model.recommend([5, 99, 2], n=20), model.recommend(n=2, include_rated=True)
        return predictions, *(column for table in lists for column in table), *model.recommend_new({1: 4}, n=20)

    monkeypatch.setattr("rankfold.ratings.gpu_ranking._SCORES_PER_BLOCK", 20)
    model = rf.Recommender(rank_by="rating").fit(ratings_table())
    expected = answers(model)
    no_cpu_passes()
    for found, reference in zip(answers(model.set_params(device="cuda")), expected, strict=True):
        assert_allclose(np.array(found, float), np.array(reference, float))
    assert b"torch" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore::rankfold.errors.ConvergenceWarning")
def test_the_estimators_fit_on_the_gpu(no_cpu_passes):
    observed = noisy((16, 8))[1]
    expected = rf.RobustPCA(max_iter=1).fit(observed)
    no_cpu_passes()
    found = rf.RobustPCA(max_iter=1, device="cuda").fit(observed)
    assert_allclose(found.noise_, expected.noise_, rtol=0.25)  # its medians are interpolated
    assert b"torch" not in pickle.dumps(found)
    assert rf.Recommender(max_iter=2, device="cuda").fit(ratings_table()).fit_.n_iter == 2


def test_the_commands_use_the_gpu(cli, no_cpu_passes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("ratings.csv", ratings_table(), "%d,%d,%.2f", header="user,item,rating", comments="")
    np.savetxt("table.csv", noisy((16, 8), share=1)[1], "%.3f", ",")
    np.save("A.npy", stack := np.random.default_rng(0).standard_normal((40, 4, 3)))
    np.save("y.npy", stack.sum((1, 2)))
    assert cli("fit", "ratings.csv", "-o", "cpu.npz").status == 0
    uses = [("predict", "cpu.npz", "ratings.csv"), ("recommend", "cpu.npz", "-n", 2)]
    expected = [cli(*use).out.splitlines() for use in uses]
    no_cpu_passes()
    for use, lines in zip(uses, expected, strict=True):
        found = cli(*use, "--device", "cuda").out.splitlines()
        assert [line.split(",")[:2] for line in found] == [line.split(",")[:2] for line in lines] != []
    assert cli("fit", "ratings.csv", "-o", "gpu.npz", "--max-iter", 2, "--device", "cuda").status == 0
    assert rf.load("gpu.npz").shape == (14, 10)
    assert cli("sense", "A.npy", "y.npy", "-o", "M.npy", "--device", "cuda").status == 0
    assert_allclose(np.load("M.npy"), 1)
    assert cli("separate", "table.csv", "--rank", 1, "--device", "cuda").status == 0
