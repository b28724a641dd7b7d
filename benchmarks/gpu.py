"""The GPU against its targets: a Netflix-sized fit, its sweep, robust PCA of a video and, with --full, 10⁹ entries."""

import os
import sys
import warnings

import numpy as np
import scipy.sparse
import torch
from harness import options, table, timed

import rankfold as rf
from rankfold import planted
from rankfold.data.devices import using_device
from rankfold.data.entries.backend import HalfSweep
from rankfold.data.entries.gpu.backend import GpuBackend
from rankfold.data.entries.gpu.triplets import as_gpu_triplets
from rankfold.kernels.gpu.narrow import narrow_sums
from rankfold.kernels.gpu.runtime import INTERPRETED, gpu, upload
from rankfold.kernels.gpu.tukey import Task

NETFLIX = 480_000, 17_770, 117_000_000  # users, items and draws, of which about 100M are distinct cells
WIDTH = 64
VIDEO = 2000, 640 * 480


def on_the_clock(work, repeats=5):
    """The best time after a first run, which compiles; and the result."""

    def finished():
        result = work()
        if not INTERPRETED:
            torch.cuda.synchronize()
        return result

    finished()
    return timed(finished, repeats)


def held_out(ratings):
    """Training ratings, and the rows, columns and values of a hundredth of them."""
    cut, parts = ratings.nnz // 100 + 1, (*ratings.coords, ratings.data)
    rows, cols, values = (part[cut:] for part in parts)
    return scipy.sparse.coo_array((values, (rows, cols)), shape=ratings.shape), [part[:cut] for part in parts]


def whole_fit(train, test, **settings):
    row = table("Whole fit, from host arrays", "Seconds", "Sweeps", "Widest", "Stop", "Test RMSE")
    found = {}
    for device, name in (("cuda", "GPU"), ("cpu", f"CPU, {os.cpu_count()} cores")):
        seconds, fit = on_the_clock(lambda device=device: rf.complete(train, device=device, **settings), repeats=2)
        error = float(np.sqrt(np.mean((fit.predict(*test[:2], device=device) - test[2]) ** 2)))
        row(name, seconds, fit.n_iter, fit.history["width"].max() + 1, fit.stop_reason, f"{error:.5f}")
        found[device] = seconds, error
    return [
        ("Whole fit, seconds", "under 1", found["cuda"][0]),
        ("Test RMSE, distance from the CPU's", "under 0.001", abs(found["cuda"][1] - found["cpu"][1])),
        ("Whole fit, speed over the CPU's", "20", found["cpu"][0] / found["cuda"][0]),
    ]


class ComposedEntries:
    """`GpuBackend.improve` from torch.sparse: two sampled products and one sparse product, by cuSPARSE."""

    def __init__(self, ratings, units, factors):
        self.factors, self.sides = [upload(factor, np.float32) for factor in factors], []
        for lines in (ratings.tocsr(), ratings.T.tocsr()):
            values = upload((lines.data - units.centre) / units.scale, np.float32)
            matrix = torch.sparse_csr_tensor(
                upload(lines.indptr), upload(lines.indices), values, lines.shape, device=gpu()
            )
            self.sides.append((matrix, upload(np.diff(lines.indptr), np.float32)[:, None]))

    def improve(self, side, plan):
        (matrix, counts), (rebase, to_other, covariance, terms) = (
            self.sides[side],
            (upload(x, np.float32) for x in plan[:4]),
        )
        own, other = self.factors[side] @ rebase, self.factors[1 - side] @ to_other
        residual = torch.sparse.sampled_addmm(matrix, own, other.T, alpha=-1)
        gradient = residual @ other
        descent = gradient - counts * (own @ covariance) - plan.noise * own
        d = terms[2] * descent / (terms[0] * counts + plan.noise)
        change = torch.sparse.sampled_addmm(matrix, d, other.T, beta=0)
        change.values().square_()
        curvature = change @ other.new_ones(len(other))
        step = (
            plan.relaxation
            * (descent * d).sum(1)
            / (((terms[1] * counts + plan.noise) * d * d).sum(1) + curvature + 1e-30)
        )
        own = self.factors[side] = own + step[:, None] * d
        squares = residual.values().square().sum() - (step * (2 * (gradient * d).sum(1) - step * curvature)).sum()
        return (own.T @ own).cpu(), (own.T @ (counts * own)).cpu(), float(squares)


def sweep(ratings, width):
    rng, ours, identity = np.random.default_rng(0), GpuBackend(as_gpu_triplets(ratings)), np.eye(width)
    factors = [rng.normal(0, 0.1, (length, width)) for length in ratings.shape]
    for side, factor in enumerate(factors):
        ours.assign(side, factor)
    composed = ComposedEntries(ratings, ours.units, factors)
    plan = HalfSweep(identity, identity, 1e-3 * identity, np.outer([0.01, 1e-3, 1], np.ones(width)), 0.5, 1.0)
    np.testing.assert_allclose(*([x.improve(side, plan)[2] for side in (0, 1)] for x in (ours, composed)), rtol=1e-3)

    # The least traffic: each side reads the entries once, and both factors, and writes its own.
    least = 16 * ratings.nnz + 3 * 4 * width * sum(ratings.shape)
    gathered = 4 * 4 * width * ratings.nnz  # four passes, each fetching a row for every entry, mostly from the cache
    source = torch.rand(min(64 * ratings.nnz, 1 << 29), device=gpu())
    target = torch.empty_like(source)
    row, times = table(f"Sweep at width {width}", "Milliseconds", "GB/s of least traffic", "GB/s of gathers"), []
    for name, entries in (("rankfold", ours), ("torch.sparse", composed)):
        times.append(on_the_clock(lambda entries=entries: [entries.improve(side, plan) for side in (0, 1)])[0])
        row(name, 1e3 * times[-1], least / times[-1] / 1e9, gathered / times[-1] / 1e9 if entries is ours else "")
    copying = on_the_clock(lambda: target.copy_(source))[0]
    row(f"The card, copying {source.nbytes / 1e9:.1f} GB", 1e3 * copying, 2 * source.nbytes / copying / 1e9, "")
    return [("Sweep, speed over torch.sparse", "2", times[1] / times[0])]


def video(n_frames, n_pixels, **settings):
    """A background of rank 3 with noise, and a twentieth of the cells replaced."""

    def uniform(*shape):
        return torch.rand(shape, device=gpu(), generator=generator)

    generator = torch.Generator(gpu()).manual_seed(0)
    frames = 60 * uniform(n_frames, 3) @ uniform(3, n_pixels) + 4 * uniform(n_frames, n_pixels)
    frames = frames.where(uniform(n_frames, n_pixels) > 0.05, 255 * uniform(n_frames, n_pixels))

    def one_pass(matrix):
        n_lines, n_places = matrix.shape
        task = Task(uniform(n_lines), uniform(n_places), uniform(3, n_places), torch.float32)
        factor, wanted = uniform(3, n_lines), uniform(n_lines) >= 0
        return 1e3 * on_the_clock(lambda: narrow_sums(matrix, task, factor, wanted))[0]

    passes, results = ("Pass by frames, ms", "By pixels, ms"), []
    row = table("Robust PCA", "Read, ms", *passes, "Step, ms", "Steps", "Whole fit, s", "Rank")
    for name, matrix in (("float32", frames), ("uint8", frames.to(torch.uint8))):
        reading = on_the_clock(matrix.flatten().view(torch.int32).max)[0]
        seconds, fit = on_the_clock(lambda matrix=matrix: rf.robust_pca(matrix, **settings), repeats=1)
        step = float(np.median(np.diff(fit.history["seconds"], prepend=0)))
        row(name, 1e3 * reading, one_pass(matrix), one_pass(matrix.T), 1e3 * step, fit.n_iter, seconds, fit.rank)
        results.append((f"Robust step over one read, {name}", "under 2", step / reading))
    return results


def billion(ratings):
    """The same items, rated by copies of the users."""
    many = scipy.sparse.vstack([ratings] * -(-(10**9) // ratings.nnz), "coo")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds, fit = timed(lambda: rf.complete(many), repeats=1)
    peak = torch.cuda.max_memory_reserved() / 1e9
    table("Entries", "Seconds", "Sweeps", "Stop", "Peak GB")(
        f"{many.nnz:,}", seconds, fit.n_iter, fit.stop_reason, peak
    )
    return [("A billion entries, peak GB", "under 80", peak)]


def main():
    chosen = options(__doc__)
    if INTERPRETED or not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and TRITON_INTERPRET unset.")
    warnings.filterwarnings("ignore", "Sparse ")
    train, test = held_out(planted.ratings(*NETFLIX, np.random.default_rng(0)))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; {train.nnz:,} ratings")
    with using_device("cuda"):
        results = whole_fit(train, test) + sweep(train, WIDTH) + video(*VIDEO) + (billion(train) if chosen.full else [])
    row = table("Measure", "Target", "Found")
    for result in results:
        row(*result)


if __name__ == "__main__":
    main()
