import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import rankfold as rf
from rankfold.data.samplers import Entries, Entrywise, Noisy, Outer, Rectangular, Subspace, Trace
from rankfold.data.samples import SampleLayout, from_batches
from rankfold.kernels.cpu.lanes import aligned_zeros
from rankfold.methods.alecton.solver import Angular
from rankfold.planted import low_rank, relative_error


def rng(seed=0):
    return np.random.default_rng(seed)


A = low_rank((40, 40), 3, 2, rng(), psd=True)
TOP = np.linalg.eigh(A)[1][:, -3:]
M = low_rank((50, 20), 3, 2, rng())


def as_matrices(batch, layout):
    """Each sample as the dense symmetric-side matrix that it stands for."""
    if isinstance(batch, Entries):
        samples = np.zeros((len(batch.values), *layout.shape))
        samples[np.arange(len(samples)), batch.rows, batch.cols] = layout.cells * batch.values
    else:
        samples = np.einsum("s,si,sj->sij", batch.values, batch.left, batch.right)
    if layout.symmetric:
        return samples
    dilated = np.zeros((len(samples), layout.size, layout.size))
    dilated[:, : layout.offset, layout.offset :] = samples
    return dilated + dilated.transpose(0, 2, 1)


def small_samplers():
    square, oblong = low_rank((5, 5), 2, 2, rng(), psd=True), low_rank((4, 3), 2, 2, rng())
    basis = np.linalg.qr(rng().standard_normal((5, 2)))[0]
    yield Entrywise(square), square
    yield Rectangular(oblong), np.block([[np.zeros((4, 4)), oblong], [oblong.T, np.zeros((3, 3))]])
    yield Trace(square), square
    yield Subspace(basis @ [[1, 2], [0, 3]], share=0.4), basis @ basis.T
    yield Subspace(basis @ basis.T), basis @ basis.T


@pytest.mark.parametrize("noise", [{}, {"additive": 0.3}, {"multiplicative": 1.0}], ids=str)
@pytest.mark.parametrize(("sampler", "mean"), list(small_samplers()), ids=lambda value: type(value).__name__)
def test_samplers_are_unbiased_and_within_their_variance_bound(sampler, mean, noise):
    sampler, count = Noisy(sampler, **noise) if noise else sampler, 60_000
    samples = as_matrices(sampler.draw(count, rng(1)), sampler.layout)
    assert (np.abs(samples.mean(0) - mean) <= 4.5 * samples.std(0) / np.sqrt(count)).all()
    assert relative_error(samples.mean(0), mean) < 0.1
    for v in [*np.eye(len(mean)), *np.linalg.eigh(mean)[1].T]:
        assert np.mean((samples @ v) ** 2, 0).max() <= 1.1 * sampler.variance_bound


def test_noise_has_the_size_asked_for_and_is_normal():
    values = Noisy(Entrywise(np.full((3, 3), 2.0)), additive=3, multiplicative=2).draw(20_000, rng()).values
    assert scipy.stats.kstest(values, "norm", (2, 5)).pvalue > 0.01


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("width", [16, 32])
def test_kernels_match_dense_products(symmetric, outer, width):
    layout, random = SampleLayout((7, 7 if symmetric else 4), symmetric), rng()
    sides = [
        random.standard_normal((30, length), np.float32) if outer else random.integers(0, length, 30)
        for length in layout.shape
    ]
    batch = (Outer if outer else Entries)(*sides, random.standard_normal(30))
    samples, start = as_matrices(batch, layout), random.standard_normal((layout.size, width), np.float32)
    stepped, summed, expected = start.copy(), aligned_zeros(start.shape, np.float32), start.astype(float)
    batch.add_products(stepped, stepped, 0.01, layout)
    batch.add_products(summed, start, 0.01, layout)
    for sample in samples:
        expected += 0.01 * sample @ expected
    assert relative_error(stepped, expected) < 1e-5
    assert relative_error(summed, 0.01 * samples.sum(0) @ start) < 1e-5
    energies = np.sum(samples**2) / layout.size, np.sum((samples @ start) ** 2) / width
    assert batch.energy(start, layout) == pytest.approx(energies, rel=1e-4)


def test_a_given_step_is_the_published_iteration():
    sampler = Entrywise(A)
    batch = sampler.draw(3000, rng(1))
    phase = Angular(from_batches([batch], sampler.layout), 3, 1e-3, rng())
    factor = phase.span()
    phase.advance(3000)
    for i, j, value in zip(*batch, strict=True):
        factor[i] += 1e-3 * A.size * value * factor[j]
    assert rf.rho(factor, phase.span()) > 1 - 1e-8


def test_the_radial_phase_is_the_mean_of_fresh_samples():
    sampler = Entrywise(A)
    batch = sampler.draw(50_000, rng(1))
    phase = Angular(from_batches([batch], sampler.layout), 3, None, rng())
    phase.advance(1000)
    phase.radial(49_000)
    span, (rows, cols, values) = phase.span(), (part[1000:] for part in batch)
    mean = A.size * (span[rows].T * values) @ span[cols] / 49_000
    assert phase.core == pytest.approx((mean + mean.T) / 2, abs=1e-5)


@pytest.mark.parametrize("one_at_a_time", [False, True])
@pytest.mark.parametrize(
    ("sampler", "truth", "count"),
    [
        (Entrywise(A), A, 600_000),
        (Noisy(Entrywise(A), additive=A.std(), multiplicative=0.5), A, 1_500_000),
        (Rectangular(M), M, 600_000),
        (Trace(A), A, 300_000),
        (Subspace(TOP, share=0.3), TOP @ TOP.T, 100_000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_default_step_finds_the_matrix(sampler, truth, count, one_at_a_time):
    fit = rf.alecton(sampler, rank=3, n_samples=count, one_at_a_time=one_at_a_time)
    assert (fit.rank, fit.shape, fit.stop_reason) == (3, truth.shape, rf.StopReason.SAMPLES_USED)
    assert rf.rho(truth, fit) > 0.99
    assert relative_error(fit.to_dense(), truth) < 0.12


@pytest.mark.parametrize("sampler", [Entrywise, Trace])
@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
def test_results_follow_the_units(sampler, scale):
    plain, scaled = (rf.alecton(sampler(A * unit), rank=3, n_samples=30_000) for unit in (1, scale))
    assert relative_error(scaled.to_dense() / scale, plain.to_dense()) < 1e-4


def test_it_finds_the_largest_eigenvalue_not_the_largest_in_size():
    fit = rf.alecton(Entrywise((TOP * [1, -3, 0]) @ TOP.T), n_samples=500_000)
    assert rf.rho(TOP[:, 0], fit) > 0.99


def test_a_rank_set_too_high_does_no_harm():
    right, generous = (rf.alecton(Entrywise(A), rank=rank, n_samples=500_000).to_dense() for rank in (3, 20))
    assert relative_error(generous, A) < 2 * relative_error(right, A)


@pytest.mark.parametrize("n", [1, 2])
def test_tiny_matrices(n):
    matrix = np.diag([3.0, 1.0][:n])
    assert rf.alecton(Entrywise(matrix), rank=n, n_samples=50_000).to_dense() == pytest.approx(matrix, abs=0.15)


@pytest.mark.parametrize("n_samples", [None, 400_000, 10**9])
@pytest.mark.parametrize(("matrix", "psd"), [(A, True), (A, False), (M, False)])
def test_own_entries(matrix, psd, n_samples):
    def batches(random):
        for size in random.integers(0, 20_000, 50):
            rows, cols = (random.integers(0, length, size) for length in matrix.shape)
            yield rows, cols, matrix[rows, cols]

    fit = rf.alecton(batches(rng(1)), rank=3, shape=matrix.shape, psd=psd, n_samples=n_samples)
    assert relative_error(fit.to_dense(), matrix) < 0.08


def test_own_vectors_give_their_covariance():
    rows = 1e30 * rng().standard_normal((20_000, 40)) @ A
    fit = rf.alecton([Outer(rows, rows, np.ones(len(rows)))], rank=3, shape=A.shape, psd=True)
    assert relative_error(fit.to_dense() / 1e60, A @ A) < 0.05


def test_memory_follows_the_factor_not_the_matrix():
    n, random = 20_000, rng()
    vector = random.standard_normal(n)
    positions = (random.integers(0, n, (2, 50_000)) for _ in range(40))
    tracemalloc.start()
    fit = rf.alecton(((i, j, vector[i] * vector[j]) for i, j in positions), shape=(n, n), psd=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rf.rho(vector, fit) > 0.9
    assert peak < 1000 * n


def test_intervals_cover_new_samples():
    sampler = Noisy(Rectangular(M), additive=M.std())
    rows, cols, values = sampler.draw(5000, rng(1))
    low, high = rf.alecton(sampler, rank=3).interval(rows, cols, level=0.9)
    assert 0.87 < np.mean((low <= values) & (values <= high)) < 0.95


def test_a_call_repeats_exactly_and_a_callback_can_stop_it():
    first, second = (rf.alecton(Entrywise(A), rank=2).left for _ in range(2))
    assert np.array_equal(first, second)
    fit = rf.alecton(Entrywise(A), rank=3, n_samples=10**12, callback=lambda progress: progress.n_iter == 60)
    assert fit.stop_reason is rf.StopReason.CALLBACK
    assert relative_error(fit.to_dense(), A) < 0.2


@pytest.mark.parametrize(
    ("matrix", "settings", "reason"),
    [
        (A, {"n_samples": 200}, "underdetermined"),
        (A, {"step_size": 1e-8}, "underdetermined"),
        (A, {"step_size": 0.03, "n_samples": 5000}, "underdetermined"),
        (A, {"step_size": 1e6}, "diverged"),
        (0 * A, {}, "underdetermined"),
    ],
)
def test_a_run_that_did_not_lock_on_warns(matrix, settings, reason):
    with pytest.warns(rf.ConvergenceWarning):
        assert rf.alecton(Entrywise(matrix), rank=3, **settings).stop_reason == reason


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([0, 5], [0, 0], [1, 1]), "rows must lie between 0 and 4; got 5"),
        (([0], [-1], [1]), "cols must lie between 0 and 4; got -1"),
        (([0.5], [1], [1]), "rows must be 1 integers"),
        (([0, 1], [1], [1, 1]), "cols must be 2 integers"),
        (([0, 1], [1, 1], [1, np.nan]), "sample 1 has the value nan"),
        (([0], [1], ["a"]), "real numbers"),
        (np.ones((3, 3)), r"must be \(rows, cols, values\)"),
        (Outer(np.ones((1, 4)), np.ones((1, 5)), [1]), r"left must be real, of shape \(1, 5\)"),
        (Outer(np.ones((1, 5)), np.full((1, 5), np.inf), [1]), "row 0 of its right"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    with pytest.raises(rf.InputError, match=f"Batch 1 .*{message}"):
        rf.alecton([([0], [0], [1.0]), batch], shape=(5, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Entrywise(M), "symmetric"),
        (lambda: Trace(np.triu(A)), "symmetric"),
        (lambda: Rectangular([[1, np.nan]]), r"\[0, 1\] is nan"),
        (lambda: Rectangular(scipy.sparse.csr_array(A)), "complete"),
        (lambda: Subspace(TOP, share=2), "at most 1"),
        (lambda: Subspace(0 * TOP), "zero"),
        (lambda: Noisy(A), "wraps a sampler"),
        (lambda: rf.alecton(A), "Entrywise"),
        (lambda: rf.alecton(Entrywise(A), rank=41), "at most 40"),
        (lambda: rf.alecton(Entrywise(A), shape=A.shape), "leave them out"),
        (lambda: rf.alecton([]), "need shape"),
        (lambda: rf.alecton([], shape=(3, 3)), "no samples"),
        (lambda: rf.alecton([], shape=(3, 4), psd=True), "square"),
        (lambda: rf.alecton([], shape=(3, 3), one_at_a_time=True), "needs n_samples"),
        (lambda: rf.alecton([], shape=(10**13, 3)), "GB"),
        (lambda: rf.rho(TOP, M), "as many rows"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(rf.InputError, match=message):
        call()


def test_rho_is_the_squared_cosine_of_the_widest_angle():
    plane, tilted = np.eye(3)[:, :2], np.array([[2, 1], [0, np.cos(0.3)], [0, np.sin(0.3)]])
    assert rf.rho(plane, tilted) == pytest.approx(np.cos(0.3) ** 2)
    assert rf.rho(plane[:, 0], tilted) == pytest.approx(1)
    assert rf.rho(plane, tilted[:, 0]) == 0


def test_the_theorem_s_step_and_horizon():
    setting = {"n": 100, "rank": 1, "gap": 1, "variance": 1, "epsilon": 0.1}
    assert rf.alecton_step_size(**setting, chi=0.5) == pytest.approx(8.04e-6, rel=0.01)
    assert rf.alecton_horizon(**setting, chi=0.5) == pytest.approx(1.43e7, rel=0.01)
    assert rf.alecton_horizon(**setting, chi=0.1) == pytest.approx(2.31e9, rel=0.01)
    with pytest.raises(rf.InputError, match="chi"):
        rf.alecton_horizon(**setting, chi=1)
