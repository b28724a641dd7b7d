"""Each example of the gallery runs with no download, prints its numbers and draws its picture."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_example(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "-o", str(tmp_path / "picture.png")])
    runpy.run_path(str(example), run_name="__main__")
    assert len(re.findall(r"\d\.\d", capsys.readouterr().out)) >= 2
    assert imread(tmp_path / "picture.png").std() > 0.05
