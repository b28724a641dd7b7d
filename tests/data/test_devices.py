"""What holds without the gpu extra. The rest is in tests/gpu."""

import subprocess
import sys

import numpy as np
import pytest

import rankfold as rf


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setattr("rankfold.data.devices.find_spec", lambda name: None)


def test_the_cpu_never_imports_the_extra():
    script = (
        "import sys, rankfold as rf, rankfold.cli.app\n"
        "rf.robust_pca, rf.sense, rf.Recommender, rf.RobustPCA\n"
        "rf.complete([[1, 1], [1, 1]], device='cpu').predict([0], [1])\n"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda device: rf.complete(np.eye(3), device=device),
        lambda device: rf.robust_pca(np.eye(3), device=device),
        lambda device: rf.sense(np.ones((4, 2, 2)), np.ones(4), device=device),
        lambda device: rf.Recommender(device=device).fit([[1, 1, 3.0], [2, 1, 4.0]]),
        lambda device: rf.RobustPCA(device=device).fit(np.eye(3)),
    ],
)
@pytest.mark.usefixtures("no_extra")
def test_no_call_falls_back_to_the_cpu(call):
    with pytest.raises(rf.InputError, match=r"lacks torch and triton.*rankfold\[gpu\]"):
        call("cuda")
    with pytest.raises(rf.InputError, match="device must be"):
        call("tpu")


@pytest.mark.usefixtures("no_extra")
def test_a_command_names_the_missing_extra_and_writes_nothing(cli, tmp_path):
    (ratings := tmp_path / "ratings.csv").write_text("user,item,rating\n1,1,3\n2,1,4\n")
    run = cli("fit", ratings, "-o", tmp_path / "model.npz", "--device", "cuda")
    assert run.status == 1
    assert "rankfold[gpu]" in run.err
    assert list(tmp_path.iterdir()) == [ratings]
