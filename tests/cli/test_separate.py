import sys
from fractions import Fraction

import av
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from rankfold.io.video import Clip
from rankfold.kernels.cpu.frames import KEY
from rankfold.robust.background import segments


@pytest.fixture
def lab(tmp_path):
    """A table with decimal commas, two typing errors and a gap."""
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 2, (80, 2)) @ rng.uniform(1, 5, (2, 12)) + rng.normal(0, 0.02, (80, 12))
    cells = [[f"{value:.2f}".replace(".", ",") for value in row] for row in values]
    cells[9][3], cells[40][0], cells[50][1] = "487", "-3", ""
    lines = [["sample", *"ABCDEFGHIJKL"], *([f"s{number:03}", *row] for number, row in enumerate(cells))]
    (tmp_path / "lab.csv").write_bytes("".join(";".join(line) + "\r\n" for line in lines).encode())
    return tmp_path / "lab.csv", values


def test_table(cli, lab):
    path, values = lab
    run = cli("separate", path)
    assert run.status == 0
    assert "Replaced 2 suspect cells" in run.err
    suspects = pl.read_csv(path.with_name("lab.suspects.csv"), separator=";", decimal_comma=True)
    assert suspects.select("row", "column", "value", "sample").rows() == [(10, "D", 487, "s009"), (41, "A", -3, "s040")]
    assert suspects["expected"].to_list() == pytest.approx([values[9, 3], values[40, 0]], abs=0.1)
    wanted = path.read_bytes()
    for old, new in zip(("487", "-3"), suspects["expected"], strict=True):
        wanted = wanted.replace(f";{old};".encode(), f";{new};".replace(".", ",").encode())
    assert path.with_name("lab.cleaned.csv").read_bytes() == wanted


def test_a_clean_table_comes_back_as_it_was(cli, lab, tmp_path):
    cli("separate", lab[0], "-o", tmp_path / "once.csv")
    run = cli("separate", tmp_path / "once.csv", "-o", "-", "--outliers", tmp_path / "list.parquet")
    assert "No cell is suspect" in run.err
    assert run.out == (tmp_path / "once.csv").read_bytes().decode()
    assert pl.read_parquet(tmp_path / "list.parquet").height == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_no_table_appears_if_its_list_cannot_be_written(cli, lab):
    run = cli("separate", lab[0], "--outliers", "/dev/full")
    assert run.status == 1
    assert "No space" in run.err
    assert list(lab[0].parent.iterdir()) == [lab[0]]


def test_threshold(cli, lab):
    assert "Replaced 1 suspect cell " in cli("separate", lab[0], "--threshold", 500).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "lab.csv"], "also an input"),
        (["-o", "a.csv", "--outliers", "a.csv"], "same name"),
        (["--outliers", "no/list.csv"], "no folder"),
        (["--outliers", "list.npy"], "list of suspects"),
        (["-o", "text.npy"], "only numbers"),
        (["--threshold", "0"], "--threshold must be"),
        ([f"--ignore={name}" for name in "BCDEFGHIJKL"], "2 columns"),
        (["--grey"], "taken for a table"),
        (["--video"], "not a video"),
    ],
)
def test_refusals_write_nothing(cli, lab, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cli("separate", "lab.csv", *flags)
    assert (run.status, message in run.err) == (1, True), run.err
    assert list(tmp_path.iterdir()) == [lab[0]]


def scene(n_frames=60, shape=(48, 64), channels=3):
    """A background in changing light, the frames with a slow dark square in them, and where it is."""
    t, y, x = np.indices((n_frames, *shape), sparse=True)
    still = 140 + 50 * np.sin(x[..., None] / 5 + np.arange(channels)) * np.cos(y[..., None] / 7)
    light = 1 + 0.2 * np.sin(t / 6) * x / shape[1]
    background = (still * light[..., None]).round().astype(np.uint8)
    square = (np.abs(x - shape[1] * t / n_frames) < 6) & (np.abs(y - 24) < 6)
    return background, np.where(square[..., None], np.uint8(10), background), square


def write_video(path, frames, rate=Fraction(30000, 1001), rotation=0):
    with av.open(path, "w") as file:
        stream = file.add_stream("png" if path.suffix == ".mov" else "ffv1", rate)
        codec, grey = stream.codec_context, frames.shape[3] == 1
        deep = frames.itemsize == 2
        layout = ("gray16le" if grey else "rgb48le") if deep else "gray" if grey else "rgb24"
        codec.height, codec.width, codec.pix_fmt = (
            *frames.shape[1:3],
            layout if grey or deep else "rgb24" if codec.name == "png" else "bgr0",
        )
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame.squeeze(), layout)))
        file.mux(stream.encode())
    return path


def layers_of(frames, **settings):
    behind = iter(frames)
    return [layers for segment in segments(frames, **settings) for layers in segment.layers(behind)]


@pytest.mark.parametrize("length", [2048, 200])
def test_a_slow_object_is_foreground_in_every_segment(length):
    background, frames, square = scene(403)
    layers = layers_of(frames, length=length)
    assert_array_equal([one.frame for one in layers], frames)
    assert np.abs(np.array([one.background for one in layers], int) - background).mean() < 0.5
    moving = (np.array([one.foreground for one in layers]) != KEY).any(3)
    assert (moving != square).mean() < (1e-4 if length > 403 else 5e-3)


@pytest.mark.parametrize(("noise", "changing", "start"), [(2, 0, 0), (0, 0, 40), (2, 1, 0), (2, 1, 66)])
def test_figures_that_wait_for_almost_half_the_clip_leave_no_ghost(noise, changing, start):
    background = scene(120, channels=1)[0]
    background = background if changing else background[[0] * 120]
    frames = (background + np.random.default_rng(0).normal(0, noise, background.shape)).round().astype(np.uint8)
    frames[start : start + 54, 4:44, 8:20] = frames[start : start + 54, 10:30, 40:50] = 30
    found = np.array([one.background for one in layers_of(frames)], int)
    assert np.abs(found - background).max() < 8


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_keep_their_depth(cli, tmp_path, channels):
    rng, square = np.random.default_rng(0), scene(40)[2]
    still = rng.uniform(400, 1200, (48, 64, channels))
    frames = (still + rng.normal(0, 3, (40, *still.shape)) + 100 * square[..., None]).round().astype(np.uint16)
    source = write_video(tmp_path / "dim.mkv", frames)
    assert "16-bit video to" in cli("separate", source, "-o", tmp_path / "behind.mov").err
    assert cli("separate", source).status == 0
    behind, before = (
        np.array(list(Clip(tmp_path / f"dim.{name}.mp4").frames()), int) for name in ("background", "foreground")
    )
    assert np.abs(behind - still).max() < 5
    assert ((np.abs(before - KEY).max(3) > 40) != square).mean() < 0.02


def test_a_cut_to_another_scene_is_background():
    background, frames, _ = scene(100, channels=1)
    background[60:], frames[60:] = 255 - background[60:, ::-1], 255 - frames[60:, ::-1]
    assert np.abs(np.array([one.background for one in layers_of(frames)], int) - background).mean() < 1.5


@pytest.mark.parametrize(("shape", "channels"), [((48, 64), 3), ((47, 63), 3), ((48, 64), 1)])
def test_video(cli, tmp_path, shape, channels):
    background, frames, square = scene(shape=shape, channels=channels)
    run = cli("separate", write_video(tmp_path / "my clip.mov", frames))
    assert (run.status, "Warning" in run.err) == (0, False), run.err
    behind, before = (Clip(tmp_path / f"my clip.{name}.mp4") for name in ("background", "foreground"))
    assert behind.rate == before.rate == Fraction(30000, 1001)
    assert np.abs(np.array(list(behind.frames()), int) - background).mean() < 4  # compression
    moving = np.abs(np.array(list(before.frames()), int) - KEY).max(3) > 80
    assert (moving != square).mean() < 0.01
    assert Image.open(tmp_path / "my clip.sheet.png").width > 1000


def test_a_phone_clip_is_turned_upright(tmp_path):
    frames = scene(5)[1]
    assert_array_equal(next(Clip(write_video(tmp_path / "a.mov", frames, rotation=90)).frames()), np.rot90(frames[0]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"a,b\n1,2\n" * 50, "not a video"),
        (lambda data: data[: len(data) // 2], "damaged"),
    ],
)
def test_damaged_video(cli, tmp_path, damage, message):
    path = write_video(tmp_path / "clip.mov", scene()[1])
    path.write_bytes(damage(path.read_bytes()))
    run = cli("separate", path)
    assert (run.status, message in run.err) == (1, True), run.err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("always")
def test_a_clip_that_ends_early_is_reported(cli, tmp_path):
    path = write_video(tmp_path / "clip.mkv", scene()[1])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in cli("separate", path).err


def test_too_few_frames_leave_nothing(cli, tmp_path):
    path = write_video(tmp_path / "clip.mkv", scene(2)[1])
    assert "at least 5 frames" in cli("separate", path).err
    assert list(tmp_path.iterdir()) == [path]


def test_missing_extra(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for module in ("rankfold.io.video", "rankfold.cli.video_separation"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "pip install 'rankfold[video]'" in cli("separate", tmp_path / "clip.mp4").err


def test_real_clip(cli, data, tmp_path):
    run = cli("separate", data / "video/demo.avi", "-o", tmp_path)
    assert "51 colour frames of 48 × 48, at 15 a second" in run.err
    backgrounds = np.array(list(Clip(tmp_path / "demo.background.mp4").frames()), float)
    frames = np.array(list(Clip(data / "video/demo.avi").frames()), float)
    assert backgrounds.std(0).mean() < frames.std(0).mean() / 2


@pytest.mark.parametrize(("n_rows", "dry"), [(1000, 0.55), (1000, 0.8), (300, 0.96), (100, 0.9)])
def test_readings_above_a_floor_are_not_errors(n_rows, dry, cli, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, 6)) + rng.normal(0, 0.1, (n_rows, 6))
    values[9, 2] += 10
    rain = np.where(rng.random(n_rows) < dry, 0, rng.uniform(0.1, 9, n_rows))
    pl.DataFrame(np.c_[values, rain].round(2), [*"abcdef", "rain"]).write_csv(tmp_path / "t.csv")
    assert "Replaced 1 suspect cell " in cli("separate", tmp_path / "t.csv").err
    assert_array_equal(pl.read_csv(tmp_path / "t.cleaned.csv")["rain"], rain.round(2))
    assert pl.read_csv(tmp_path / "t.suspects.csv").row(0)[:2] == (10, "c")


def test_a_table_of_little_but_zeros_is_left_alone(cli, tmp_path):
    rng = np.random.default_rng(0)
    pl.DataFrame(rng.integers(1, 50, (60, 4)) * (rng.random((60, 4)) < 0.15)).write_csv(tmp_path / "t.csv")
    assert cli("separate", tmp_path / "t.csv").status == 0
    assert (tmp_path / "t.cleaned.csv").read_bytes() == (tmp_path / "t.csv").read_bytes()
