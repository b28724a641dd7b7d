"""Each example of the gallery runs with no download, does as well as the gallery says, and draws its picture."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
# The words before our figure and the range that it must be in; then the words before the rival's, and its value.
RESULTS = {
    "clicks": ("rankfold: NDCG@10", (0.24, 0.3), "popularity: NDCG@10", 0.060),
    "graph_communities": ("Alecton:.*groups", (0.88, 1), "SpectralClustering:.*groups", 0.928),
    "hyperspectral": ("rankfold: RMS error of", (0.002, 0.012), "median filter: RMS error of", 0.130),
    "positions_from_distances": ("rankfold: position error", (0.2, 0.8), "MDS-MAP: position error", 28.5),
    "protein_expression": ("rankfold: RMS error of", (0.15, 0.27), "nearest samples: RMS error of", 0.643),
    "radar_imaging": ("rankfold: relative error", (1, 3), "Compressed sensing: relative error", 9.3),
    "recommendation": ("rankfold", (0.8, 0.865), "user and item means", 0.915),
    "sensor_outages": ("rankfold: RMS error of", (0.12, 0.25), "Interpolation: RMS error of", 0.857),
    "spectral_signals": ("rank 6 that it found:", (0.5, 1.5), "at its best:", 16.9),
    "subspace_tracking": ("StreamingPCA: RMS error", (0.1, 0.245), "steps: RMS error", 0.259),
    "video_background": ("rankfold: mean error of", (0.5, 2), "Median over time: mean error of", 14.85),
}


def thumbnail(path):
    with Image.open(path) as picture:
        return np.ravel(picture.convert("RGB").resize((48, 24), Image.Resampling.BOX))


@pytest.mark.parametrize("name", sorted(example.stem for example in ROOT.glob("examples/*.py")))
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "-o", str(tmp_path / "picture.png")])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    printed, (ours, (low, high), rival, expected) = capsys.readouterr().out, RESULTS[name]
    found, baseline = (float(re.search(rf"{words} (\d+\.\d+)", printed)[1]) for words in (ours, rival))
    assert low <= found <= high
    assert baseline == pytest.approx(expected, rel=0.05)
    # The pictures of two different examples correlate by 0.5 at most.
    assert np.corrcoef(thumbnail(tmp_path / "picture.png"), thumbnail(ROOT / f"docs/images/{name}.png"))[0, 1] > 0.8
