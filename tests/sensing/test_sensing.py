import warnings
from types import SimpleNamespace

import numpy as np
import pylops
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator
from scipy.spatial import KDTree, procrustes

import rankfold as rf
from rankfold.data.operators.base import random_array
from rankfold.experiments.trials import psd_trial
from rankfold.planted import low_rank, relative_error

ops, COMPLEX = rf.operators, np.dtype(complex)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def planted(rng):
    M, A = low_rank((16, 12), 2, 30, rng), rng.standard_normal((300, 16, 12))
    return A, np.tensordot(A, M), M


def assert_recovered(fit, M, rank):
    assert (fit.rank, fit.stop_reason) == (rank, "converged")
    assert relative_error(fit.to_dense(), M) < 1e-9


@pytest.mark.parametrize("psd", [False, True])
@pytest.mark.parametrize("kappa", [1, 100, 1e5])
def test_recovers_told_neither_rank_nor_scale(kappa, psd, rng):
    M, A = 1e3 * low_rank((20, 20), 3, kappa, rng, psd=psd), 7 * rng.standard_normal((400, 20, 20))
    assert_recovered(rf.sense(A, np.tensordot(A, M), psd=psd), M, 3)


@pytest.mark.parametrize(
    "form",
    [
        lambda A: A.tolist(),
        np.asfortranarray,
        lambda A: A.astype(">f8"),
        lambda A: A.reshape(300, -1),
        lambda A: scipy.sparse.csr_array(A.reshape(300, -1)),
        lambda A: LinearOperator((300, 192), A.reshape(300, -1).dot, lambda y: y @ A.reshape(300, -1), dtype=float),
        lambda A: SimpleNamespace(matvec=A.reshape(300, -1).dot, rmatvec=lambda y: y @ A.reshape(300, -1)),
        lambda A: pylops.MatrixMult(A.reshape(300, -1)),
    ],
)
def test_every_form_of_an_operator_serves(form, planted):
    A, y, M = planted
    assert_recovered(rf.sense(form(A), y, M.shape), M, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_stack_of_narrow_numbers_loses_nothing(dtype, planted):
    A, M = np.rint(3 * planted[0]).astype(dtype), planted[2]
    assert_recovered(rf.sense(A, np.tensordot(A, M)), M, 2)


def test_a_composed_pylops_operator(rng):
    M = low_rank((20, 18), 2, 10, rng)
    A = pylops.Restriction(M.size, rng.permutation(M.size)[:200], dtype=complex) @ pylops.signalprocessing.FFT2D(
        M.shape
    )
    assert_recovered(rf.sense(A, A.matvec(M.ravel()), M.shape, real=True), M, 2)


@pytest.mark.parametrize("method", ["auto", "scaled_gd"])
@pytest.mark.parametrize("name", ["stack", "real stack", "bilinear", "fourier"])
def test_complex_matrices(name, method, rng):
    M = random_array((24, 2), COMPLEX, rng) @ random_array((2, 20), COMPLEX, rng)
    A = {
        "stack": lambda: ops.Stack(random_array((450, 24, 20), COMPLEX, rng)),
        "real stack": lambda: ops.Gaussian(M.shape, 450),
        "bilinear": lambda: ops.Bilinear(*(random_array((900, length), COMPLEX, rng) for length in M.shape)),
        "fourier": lambda: ops.Fourier(M.shape, *np.divmod(rng.permutation(M.size)[:380], 20)),
    }[name]()
    assert_recovered(rf.sense(A, A(M), method=method), M, 2)


def test_phase_retrieval(rng):
    x, a = random_array((20,), COMPLEX, rng), random_array((160, 20), COMPLEX, rng)
    assert_recovered(rf.sense(ops.Quadratic(a), np.abs(a.conj() @ x) ** 2), np.outer(x, x.conj()), 1)


@pytest.mark.parametrize(("part", "rank"), [(np.asarray, 3), (np.real, 6)])
def test_tones_off_the_grid_from_a_third_of_their_samples(part, rank, rng):
    x = part(np.exp(np.outer(np.arange(301), [0.37j - 0.002, 1.1j, 2.5j])) @ [1, 0.5, 0.05])
    A = ops.Hankel(301, rng.permutation(301)[:100])
    fit = rf.sense(A, x[A.positions])
    assert fit.rank == rank
    np.testing.assert_allclose(A.signal(fit.left, fit.right), x, atol=1e-8)


def test_positions_from_local_distances_are_not_folded(rng):
    points = rng.random((200, 2))
    A = ops.Distances(200, *KDTree(points).query_pairs(0.25, output_type="ndarray").T)
    fit = rf.sense(A, A.measure(points, points))
    assert (fit.rank, fit.stop_reason) == (2, "converged")
    assert procrustes(points, fit.left)[2] < 1e-16


def horseshoe(seed, neighbours, noise):
    rng = np.random.default_rng(seed)
    angle, radius = rng.uniform(0.15, 1.85, 300) * np.pi, np.sqrt(rng.uniform(0.5, 1, 300))
    points = np.c_[radius * np.cos(angle), radius * np.sin(angle)]
    nearest = KDTree(points).query(points, neighbours + 1)[1]
    A = ops.Distances(300, *np.unique(np.sort([(row[0], other) for row in nearest for other in row[1:]]), axis=0).T)
    return points - points.mean(0), A, A.measure(points, points) * rng.normal(1, noise, A.n_measurements) ** 2


@pytest.mark.parametrize(("seed", "noise"), [(4, 0), (16, 0), (1, 0.05), (7, 0.02)])
def test_a_thin_bent_shape_fits_as_well_as_from_its_true_positions(seed, noise):
    points, A, y = horseshoe(seed, 20, noise)
    fit, best = rf.sense(A, y, rank=2), rf.sense(A, y, rank=2, init=(points, points))
    assert procrustes(best.left, fit.left)[2] < 1e-4


def test_a_map_that_no_other_guess_leads_to_is_reported(rng):
    class Misled(ops.Distances):
        def guess(self, values, max_rank, rng):
            return (rng.standard_normal((100, 2)),) * 2

    points = rng.random((100, 2)) * [10, 1]
    A = Misled(100, *KDTree(points).query_pairs(1.2, output_type="ndarray").T)
    with pytest.warns(rf.ConvergenceWarning, match="equally well"):
        rf.sense(A, A.measure(points, points) * rng.normal(1, 0.05, A.n_measurements), rank=2)


def test_a_subclass_needs_only_two_methods(rng):
    class Sketches(ops.Operator):
        def measure(self, left, right):
            return np.r_[(left @ (right.T @ S)).ravel(), (right @ (left.T @ S)).ravel()]

        def back_project(self, values):
            columns, rows = values.reshape(2, 30, 8)
            return columns @ S.T + S @ rows.T

    S, M = rng.standard_normal((30, 8)), low_rank((30, 30), 2, 3, rng)
    A = Sketches(M.shape, 480)
    assert_recovered(rf.sense(A, A(M)), M, 2)


@pytest.mark.parametrize("method", ["auto", "scaled_gd_lambda", "gd"])
@pytest.mark.parametrize(("of_A", "of_M"), [(1e-40, 1), (1e30, 1e-50), (1, 1e60)])
def test_rescaling_changes_only_the_scale(of_A, of_M, method, rng):
    M, A = low_rank((10, 8), 2, 2, rng), rng.standard_normal((250, 10, 8))
    y = np.tensordot(A, M) + rng.normal(0, 0.01, 250)
    plain, scaled = rf.sense(A, y, method=method), rf.sense(of_A * A, of_A * of_M * y, method=method)
    assert relative_error(scaled.to_dense() / of_M, plain.to_dense()) < 1e-5
    assert scaled.noise / of_M == pytest.approx(plain.noise, rel=1e-4)


def test_permuting_and_transposing_change_only_what_they_should(planted, rng):
    A, y, _ = planted
    y, order = y + rng.normal(0, 1e-3, 300), rng.permutation(300)
    assert relative_error(rf.sense(A[order].mT, y[order]).to_dense().T, rf.sense(A, y).to_dense()) < 1e-6


def test_threads_change_nothing(rng):
    A = ops.Gaussian((40, 40), 1400)
    y = A(low_rank((40, 40), 2, 10, rng)) + rng.normal(0, 1e-4, 1400)
    np.testing.assert_array_equal(*(rf.sense(A, y, n_threads=count).to_dense() for count in (1, 3)))


@pytest.mark.parametrize("sigma", [1e-5, 1e-3])
@pytest.mark.parametrize(("method", "rank"), [("auto", None), ("auto", 20), ("scaled_gd_lambda", 20)])
def test_with_noise_the_error_follows_the_true_rank(method, rank, sigma):
    (factor, _), recover = psd_trial(False, noise=sigma)
    fit = recover(method=method, rank=rank)
    assert (fit.rank, fit.stop_reason) == (3, "noise_floor")
    assert np.linalg.norm(fit.to_dense() - factor @ factor.T) < 1.5 * sigma * np.sqrt(factor.size)
    assert fit.noise == pytest.approx(sigma, rel=0.15)


@pytest.mark.parametrize("method", ["auto", "scaled_gd"])
def test_the_absolute_loss_withstands_gross_errors(method, planted, rng):
    A, y, M = planted
    y = y + (rng.random(300) < 0.15) * rng.uniform(-30, 30, 300)
    assert_recovered(rf.sense(A, y, loss="absolute", method=method), M, 2)


def picking(seen, dtype=float):
    return scipy.sparse.eye_array(seen.size, dtype=dtype, format="csr")[np.flatnonzero(seen)]


@pytest.mark.parametrize("share", [0, 0.05])
@pytest.mark.parametrize("kind", ["distances", "mask"])
def test_the_absolute_loss_is_exact_on_uneven_measurements(kind, share, rng):
    points = rng.random((100, 2))
    M = (points - points.mean(0)) @ (points - points.mean(0)).T
    pairs = KDTree(points).query_pairs(0.4 if share else 0.25, output_type="ndarray").T
    A = ops.Distances(100, *pairs) if kind == "distances" else picking(rng.random(M.shape) < 0.4)
    y = A @ M.ravel()
    y *= np.where(rng.random(len(y)) < share, rng.uniform(0.1, 9, len(y)), 1)
    assert_recovered(rf.sense(A, y, M.shape, loss="absolute"), M, 2)


@pytest.mark.parametrize("seed", range(3))
def test_the_absolute_loss_stays_exact_when_three_in_ten_are_gross(seed):
    rng = np.random.default_rng(seed)
    M, A = low_rank((30, 30), 2, 3, rng), rng.standard_normal((560, 30, 30))
    y = np.tensordot(A, M) + (rng.random(560) < 0.3) * rng.uniform(-30, 30, 560)
    assert_recovered(rf.sense(A, y, loss="absolute"), M, 2)


def test_phase_retrieval_from_three_measurements_an_unknown(rng):
    for _ in range(4):
        x, a = random_array((40,), COMPLEX, rng), random_array((120, 40), COMPLEX, rng)
        assert_recovered(rf.sense(ops.Quadratic(a), np.abs(a.conj() @ x) ** 2), np.outer(x, x.conj()), 1)


def test_rows_that_are_barely_measured_are_damped(rng):
    """Against the posterior mean of one who knows the row space, the spectrum and the noise."""
    right = np.linalg.qr(rng.standard_normal((30, 3)))[0] * [8, 2, 1]
    M = rng.standard_normal((400, 3)) @ right.T
    seen = rng.random(M.shape).argsort(1) < rng.choice([3, 4, 20], (400, 1))
    noisy = M + rng.normal(0, 0.1, M.shape)
    best = [
        right @ np.linalg.solve(right[at].T @ right[at] + 0.01 * np.eye(3), right[at].T @ row[at])
        for row, at in zip(noisy, seen, strict=True)
    ]
    fit = rf.sense(picking(seen), noisy[seen], M.shape)
    assert relative_error(fit.to_dense(), M) < 1.15 * relative_error(np.array(best), M)


def test_with_few_measurements_to_spare_hidden_ones_tell_a_good_fit_from_a_bad(rng):
    M, A = low_rank((20, 20), 3, 2, rng), rng.standard_normal((165, 20, 20))
    y, noise = np.tensordot(A, M), np.linalg.norm(M) * rng.standard_normal(165)
    fit = rf.sense(A, y + 0.01 * noise)
    assert fit.converged
    assert relative_error(fit.to_dense(), M) < 0.03
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        assert relative_error(rf.sense(A, y + 0.4 * noise).to_dense(), M) > 0.3


@pytest.mark.parametrize("is_faint", [True, False])
def test_rows_with_too_few_measurements_are_excused_only_if_they_are_faint(is_faint, rng):
    """As at the edge of a scan's spectrum."""
    edge = np.arange(400)[:, None] >= 200
    M = np.where(edge & is_faint, 0.03, 1) * rng.standard_normal((400, 3)) @ rng.standard_normal((3, 30))
    seen = rng.random(M.shape).argsort(1) < np.where(edge, 1, 15)
    with warnings.catch_warnings(action="ignore", category=rf.ConvergenceWarning):
        fit = rf.sense(picking(seen), (M + rng.normal(0, 0.02, M.shape))[seen], M.shape)
    assert fit.converged == is_faint == (relative_error(fit.to_dense(), M) < 0.1)


def test_a_row_unseen_is_reported_under_noise_too(planted, rng):
    A, _, M = planted
    A[:, 5] = 0
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        rf.sense(A, np.tensordot(A, M) + rng.normal(0, 1e-3, 300))


def too_few(rng):
    M, A = low_rank((16, 12), 3, 2, rng), rng.standard_normal((400, 16, 12))
    blind = A.copy()
    blind[:, 5] = 0
    for stack in (A[:60], A[:60].repeat(6, 0), blind):
        yield stack, np.tensordot(stack, M)
    halves = np.concatenate([np.triu_indices(10, 1), np.add(np.triu_indices(10, 1), 10)], 1)
    distances = ops.Distances(20, *halves)
    yield distances, distances.measure(*[rng.random((20, 2))] * 2)


@pytest.mark.parametrize("case", range(4), ids=["few", "repeated", "a row unseen", "unconnected"])
def test_measurements_that_cannot_settle_the_matrix_are_reported(case, rng):
    with pytest.warns(rf.ConvergenceWarning, match="too little data"):
        assert rf.sense(*list(too_few(rng))[case]).stop_reason == "underdetermined"


@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.parametrize("method", ["auto", "scaled_gd"])
def test_zero_measurements_give_the_zero_matrix(method, loss, planted):
    fit = rf.sense(planted[0], np.zeros(300), method=method, loss=loss)
    assert fit.converged
    assert not fit.to_dense().any()


def test_a_run_that_was_cut_short_says_so_and_can_go_on(planted):
    A, y, M = planted
    with pytest.warns(rf.ConvergenceWarning, match="max_iter"):
        early = rf.sense(A, y, max_iter=1)
    assert early.n_iter == 1
    assert_recovered(rf.sense(A, y, init=early), M, 2)


@pytest.mark.parametrize(
    "adjoint",
    [lambda A, y: 2 * np.tensordot(y, A, 1).ravel(), lambda A, y: np.tensordot(y, A, 1).ravel("F")],
    ids=["scale", "order"],
)
def test_a_wrong_adjoint_is_refused(adjoint, planted):
    A, y, M = planted
    wrong = LinearOperator((300, 192), A.reshape(300, -1).dot, lambda values: adjoint(A, values), dtype=float)
    with pytest.raises(rf.InputError, match="adjoint of A is wrong"):
        rf.sense(wrong, y, M.shape)


def test_an_adjoint_without_its_conjugate_is_refused(rng):
    rows = random_array((50, 16), COMPLEX, rng)
    with pytest.raises(rf.InputError, match="adjoint of A is wrong"):
        rf.sense(LinearOperator(rows.shape, rows.dot, rows.T.dot, dtype=complex), np.ones(50), (4, 4))


def with_value(array, at, value):
    array = array.copy()
    array[at] = value
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A, y: rf.sense(A, y[1:]), "300 measurements, but y has 299"),
        (lambda A, y: rf.sense(A, with_value(y, 7, np.nan)), r"y\[7\] is nan"),
        (lambda A, y: rf.sense(with_value(A, (3, 2, 1), np.inf), y), r"A\[3, 2, 1\] is inf"),
        (lambda A, y: rf.sense(0 * A, y), "Check it"),
        (lambda A, y: rf.sense(A, y, (12, 16)), r"but shape is \(12, 16\)"),
        (lambda A, y: rf.sense(A.reshape(300, -1), y), "pass the matrix's shape"),
        (lambda A, y: rf.sense(LinearOperator((300, 192), A.reshape(300, -1).dot), y, (16, 12)), "no adjoint"),
        (lambda A, y: rf.sense(A, y, psd=True), "square"),
        (lambda A, y: rf.sense(A, y, step=0.1), "has no step"),
        (lambda A, y: rf.sense(A, y, loss="huber"), "'absolute'"),
        (lambda A, y: rf.sense(A, y, loss="absolute", method="prec_gd"), "must be one of"),
        (lambda A, y: rf.sense(A, y, init="random"), "named method"),
    ],
)
def test_bad_input_is_refused(call, message, planted):
    with pytest.raises(rf.InputError, match=message):
        call(*planted[:2])


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (6, 1), (4, 4)])
def test_thin_and_full_rank_matrices(shape, rng):
    M, A = rng.standard_normal(shape), rng.standard_normal((4 * np.prod(shape), *shape))
    assert_recovered(rf.sense(A, np.tensordot(A, M)), M, min(shape))


def test_pure_noise_is_not_passed_off_as_a_matrix(rng):
    with pytest.warns(rf.ConvergenceWarning):
        assert not rf.sense(rng.standard_normal((400, 10, 10)), rng.standard_normal(400)).converged
