import re

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread


def test_the_demo_beats_its_baselines_and_draws(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cli("demo")
    errors = {name: float(error) for name, error in re.findall(r"^  (\D+?) +([\d.]+)$", run.out, re.MULTILINE)}
    assert run.status == 0
    assert errors["rankfold"] < 0.85 * min(errors["column means"], errors["adjacent pixels"])
    pixels = imread(tmp_path / "rankfold-demo.png")[..., :3]
    is_hidden = abs(pixels - to_rgb("#f0a860")).max(2) < 0.01
    assert not is_hidden[len(pixels) // 3 :].any()  # the first of five rows of digits shows the gaps
    assert 0.2 < is_hidden[is_hidden.any(1)][:, is_hidden.any(0)].mean() < 0.4


@pytest.mark.parametrize(("name", "message"), [("demo.txt", "'.png'"), ("nowhere/demo.png", "no folder")])
def test_the_demo_refuses_a_picture_that_it_cannot_write(cli, tmp_path, name, message):
    run = cli("demo", "-o", tmp_path / name)
    assert run.status == 1
    assert message in run.err
    assert not list(tmp_path.iterdir())
