import re

import pytest


def test_the_demo_beats_its_baselines_and_draws(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cli("demo")
    errors = {name: float(error) for name, error in re.findall(r"^  (\D+?) +([\d.]+)$", run.out, re.MULTILINE)}
    assert run.status == 0
    assert errors["rankfold"] < 0.85 * min(errors["column means"], errors["adjacent pixels"])
    assert (tmp_path / "rankfold-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "message"), [("demo.txt", "'.png'"), ("nowhere/demo.png", "no folder")])
def test_the_demo_refuses_a_picture_that_it_cannot_write(cli, tmp_path, name, message):
    run = cli("demo", "-o", tmp_path / name)
    assert run.status == 1
    assert message in run.err
    assert not list(tmp_path.iterdir())
