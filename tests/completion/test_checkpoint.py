import signal
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import rankfold as rf
from rankfold import planted

KILLED = """
import os, signal, sys
import scipy.sparse
import rankfold as rf

def die(progress):
    if progress.n_iter == 6:
        os.kill(os.getpid(), signal.SIGKILL)

rf.complete(scipy.sparse.load_npz(sys.argv[1]), checkpoint=sys.argv[2], callback=die)
"""


@pytest.fixture(scope="module")
def noisy():
    return planted.ratings(400, 150, 20_000, np.random.default_rng(0), rank=3)


def exact():
    rng = np.random.default_rng(1)
    return planted.sample_entries(planted.low_rank((120, 90), 3, 20, rng), 3, 6, rng)


def wide_rank():
    """More directions than the solver starts with, so that the width changes."""
    rng = np.random.default_rng(2)
    matrix = rng.standard_normal((200, 36)) @ rng.standard_normal((36, 150)) + rng.standard_normal((200, 150))
    return np.where(rng.random(matrix.shape) < 0.8, matrix, np.nan)


def stop_at(sweep):
    return lambda progress: progress.n_iter >= sweep


def assert_same(fit, unbroken):
    np.testing.assert_array_equal(fit.left, unbroken.left)
    np.testing.assert_array_equal(fit.right, unbroken.right)
    np.testing.assert_array_equal(fit.history[["residual", "width"]], unbroken.history[["residual", "width"]])
    assert (fit.stop_reason, fit.noise) == (unbroken.stop_reason, unbroken.noise)
    assert (np.diff(fit.history["seconds"]) > 0).all()


@pytest.mark.parametrize("kind", ["noisy", "exact", "wide rank"])
def test_a_fit_stopped_again_and_again_ends_bit_for_bit_as_an_unbroken_one(kind, noisy, tmp_path):
    X = {"noisy": lambda: noisy, "exact": exact, "wide rank": wide_rank}[kind]()
    unbroken, path = rf.complete(X), tmp_path / "state.npz"
    for sweep in np.unique(np.geomspace(1, unbroken.n_iter - 1, 8).astype(int)):
        assert rf.complete(X, checkpoint=path, callback=stop_at(sweep)).n_iter == sweep
    seen = []
    assert_same(rf.complete(X, checkpoint=path, callback=lambda progress: seen.append(progress.n_iter)), unbroken)
    assert 1 < seen[0] <= seen[-1] == unbroken.n_iter
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_process_resumes(noisy, tmp_path, caplog):
    unbroken, path = rf.complete(noisy), tmp_path / "state.npz"
    scipy.sparse.save_npz(tmp_path / "X.npz", noisy)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "X.npz", path]).returncode == -signal.SIGKILL
    assert_same(rf.complete(noisy, checkpoint=path), unbroken)
    assert "Resuming" in caplog.text


def test_ctrl_c_saves_the_last_sweep(noisy, tmp_path):
    def interrupt(progress):
        if progress.n_iter == 4:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(rf.Interrupted):
        rf.complete(noisy, checkpoint=tmp_path / "state.npz", callback=interrupt)
    assert rf.complete(noisy, checkpoint=tmp_path / "state.npz", callback=lambda _: True).n_iter == 5


def test_max_iter_counts_the_sweeps_before_the_break_and_can_be_raised(noisy, tmp_path):
    path = tmp_path / "state.npz"
    with pytest.warns(rf.ConvergenceWarning):
        first, again, longer = (rf.complete(noisy, checkpoint=path, max_iter=limit) for limit in (3, 3, 5))
    assert_same(again, first)
    assert longer.n_iter == 5


def test_other_data_or_settings_are_refused_and_the_file_is_left_alone(noisy, tmp_path):
    path = tmp_path / "state.npz"
    rf.complete(noisy, checkpoint=path, callback=stop_at(2))
    saved = path.read_bytes()
    nudged, swapped = noisy.copy(), noisy.copy()
    nudged.data[7] = np.nextafter(nudged.data[7], np.float32(9))
    swapped.data[:2] = swapped.data[1::-1].copy()
    larger = scipy.sparse.coo_array((noisy.data, noisy.coords), shape=(401, 150))
    for other in (nudged, swapped, larger):
        with pytest.raises(rf.InputError, match="made from other data"):
            rf.complete(other, checkpoint=path)
    with pytest.raises(rf.InputError, match="max_rank=None, not 5"):
        rf.complete(noisy, checkpoint=path, max_rank=5)
    with pytest.raises(rf.InputError, match="random_state=0, not 1"):
        rf.complete(noisy, checkpoint=path, random_state=1)
    assert path.read_bytes() == saved
    assert rf.complete(noisy.tocsc(), checkpoint=path, callback=lambda _: True).n_iter == 3


def test_a_file_that_is_no_sound_checkpoint_is_refused(noisy, tmp_path):
    path = tmp_path / "state.npz"
    rf.complete(noisy, checkpoint=path, callback=stop_at(2)).save(tmp_path / "fit.npz")
    with np.load(path) as saved:
        np.savez(tmp_path / "short.npz", **{**saved, "row_factor": saved["row_factor"][:-1]})
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:999])
    for name, cause in [("fit.npz", "saved fit"), ("short.npz", "wrong shape"), ("cut.npz", "damaged"), ("", "not a")]:
        with pytest.raises(rf.InputError, match=cause):
            rf.complete(noisy, checkpoint=tmp_path / name)
    with pytest.raises(rf.InputError, match="no checkpoint"):
        rf.complete(noisy, checkpoint=path, method="scaled_gd", rank=2)
