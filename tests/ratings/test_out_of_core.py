import errno
import gzip
import io
import pickle
import re
import shutil
import sys
from collections import namedtuple

import numpy as np
import polars as pl
import pytest
from support.scale import assert_same_model, members, messy_log, timed_log, write_folder, write_ragged_folder

import rankfold as rf
from rankfold.data.entries.backend import HalfSweep, LocalBackend
from rankfold.data.entries.grouped import COLS, ROWS
from rankfold.data.entries.triplets import as_triplets
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader
from rankfold.kernels.threads import using_threads
from rankfold.ratings.faint_sweeps import FaintSweeps
from rankfold.ratings.log import Log
from rankfold.ratings.scale import budget, out_of_core
from rankfold.ratings.scale.out_of_core import Workshop, read_out_of_core

SHAPES = {"more users": (400, 120), "more items": (120, 400)}
LIMIT = ("--memory", "200kB")


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    """Shrinks the sizes, so that 10,000 ratings overflow LIMIT and make several pieces, shards and blocks."""
    monkeypatch.setattr(budget, "PROGRAM_BYTES", 1)
    monkeypatch.setattr(budget, "BYTES_PER_ID", 1)
    monkeypatch.setattr(budget, "_BYTES_PER_NUMBER", 0.01)
    monkeypatch.setattr(out_of_core, "_FEWEST_ENTRIES", 2000)
    monkeypatch.setattr("rankfold.io.ratings._BATCH_ROWS", 1500)
    monkeypatch.setattr("rankfold.data.entries.sharded._BLOCK_ENTRIES", 3000)


@pytest.fixture(params=SHAPES)
def folder(request, tmp_path):
    return write_folder(messy_log(*SHAPES[request.param]), tmp_path / "log")


def both_logs(path):
    return read_out_of_core(path, ReadOptions(), Workshop(path.parent, np.inf, 2000, 2)), Log.read(RatingsReader(path))


def test_shards_hold_exactly_the_log(folder):
    log, whole = both_logs(folder)
    matrix, expected = log.ratings, whole.ratings
    assert len(matrix.cuts) > 4
    assert matrix.shape[matrix.long] == max(matrix.shape)
    assert (log.repeats, log.users.labels.tolist()) == (200, whole.users.labels.tolist())
    np.testing.assert_array_equal(matrix.tocsr().toarray(), expected.toarray())
    np.testing.assert_array_equal(matrix[31:97].toarray(), expected[31:97].toarray())
    np.testing.assert_allclose(matrix.survey.units, (expected.data.mean(), expected.data.std()), rtol=1e-6)
    np.testing.assert_allclose(matrix.survey.col_sums, expected.sum(0), rtol=1e-6)
    places = np.unique(np.r_[0, np.random.default_rng(0).integers(expected.nnz, size=900), expected.nnz - 1])
    np.testing.assert_array_equal(matrix.entries_at(places), (expected.indices[places], expected.data[places]))
    with whole.hiding(places) as rest:
        np.testing.assert_array_equal(matrix.without(places).tocsr().toarray(), rest.ratings.toarray())


@pytest.mark.parametrize("width", [7, 16, 90])
def test_a_half_sweep_in_shards_is_the_half_sweep_in_memory(folder, width):
    log, whole = both_logs(folder)
    split, local = log.ratings.backend(), LocalBackend.from_triplets(as_triplets(whole.ratings))
    rng = np.random.default_rng(0)
    for side in (ROWS, COLS):
        factor = rng.standard_normal((local.shape[side], width)) / np.sqrt(width)
        split.assign(side, factor), local.assign(side, factor)
    for side in (ROWS, COLS, COLS, ROWS, ROWS, COLS):
        own, other = np.eye(width) + 0.2 * rng.standard_normal((2, width, width)) / np.sqrt(width)
        terms = np.array([rng.random(width), np.full(width, 0.01), np.arange(width) > 1])
        plan = HalfSweep(own, other, 0.01 * np.eye(width), terms, 0.5, 1.3)
        for found, expected in zip(split.improve(side, plan)[:3], local.improve(side, plan)[:3], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
        np.testing.assert_allclose(split.export(side, np.eye(width)), local.export(side, np.eye(width)), atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES.values())
def test_shards_keep_the_weights_of_rows(shape, tmp_path):
    log = messy_log(*shape)
    weights = 1e40 * np.random.default_rng(0).lognormal(0, 1, len(log)) * (np.arange(len(log)) % 50 > 0)
    path = write_folder(log.with_columns(trust=weights), tmp_path / "log")
    split = read_out_of_core(path, ReadOptions(), Workshop(tmp_path, np.inf, 2000, 2), weight="trust")
    whole = Log.read(RatingsReader(path, weight="trust"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(split.weights)), whole.weights)
    (weights := whole.ratings.copy()).data = whole.weights
    fit, expected = rf.complete(split.ratings), rf.complete(whole.ratings, weights=weights)
    np.testing.assert_allclose(fit.to_dense(), expected.to_dense(), atol=2e-3)
    np.testing.assert_allclose((fit.noise, fit.weight), (expected.noise, expected.weight), rtol=1e-4)


def test_threads_change_nothing(folder):
    fits = []
    for n_threads in (1, 3):
        with using_threads(n_threads):
            fits.append(rf.complete(both_logs(folder)[0].ratings))
    np.testing.assert_array_equal(fits[0].left, fits[1].left)


def test_the_command_writes_the_same_model_and_report_and_leaves_nothing_else(folder, cli, tmp_path):
    runs = {
        name: cli("fit", folder, "-o", tmp_path / f"{name}.npz", "--report", tmp_path / f"{name}.html", *flags)
        for name, flags in {"memory": (), "disk": LIMIT}.items()
    }
    assert "kept on disk" in runs["disk"].err
    assert "kept on disk" not in runs["memory"].err
    assert runs["disk"].err.splitlines()[1:-1] == runs["memory"].err.splitlines()[:-1]
    assert_same_model(tmp_path / "disk.npz", tmp_path / "memory.npz")
    pages = [
        re.sub(r"[\d.e+-]+|<svg.*?</svg>", "", (tmp_path / f"{name}.html").read_text(), flags=re.S) for name in runs
    ]
    assert len(pages[0]) == pytest.approx(len(pages[1]), rel=0.01)
    assert sorted(path.stem for path in tmp_path.iterdir()) == [
        "disk",
        "disk",
        "disk.history",
        "log",
        "memory",
        "memory",
        "memory.history",
    ]


def test_the_disk_is_chosen_unasked_when_memory_is_short(folder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "machine_memory", lambda: 200_000)
    assert "kept on disk" in cli("fit", folder, "-o", tmp_path / "model.npz").err


@pytest.mark.parametrize(
    "form", ["text", "gzip", "pipe", "late decimals", "constant", "one heavy user", "wild", "clicks", "amounts"]
)
def test_other_inputs_give_the_same_model(form, cli, tmp_path, monkeypatch):
    log = messy_log(400, 120)
    if form == "late decimals":  # only the last piece needs float64
        log = pl.concat(
            [log.cast({"rating": pl.Float64}), pl.DataFrame([("u1", 3, 3.1)], log.columns, orient="row")],
            how="vertical_relaxed",
        )
    if form == "wild":
        log = log.with_columns(log["rating"].scatter([5, 4000], [45, 350]))
    if form == "clicks":
        log = log.drop("rating")
    if form == "amounts":
        log = log.with_columns(rating=np.random.default_rng(0).geometric(0.3, len(log)) - 1)
    if form == "constant":
        log = log.with_columns(rating=0.1)
    if form == "one heavy user":  # more rows than several shards' worth, nearly all of them repeats
        log = pl.concat([log, log.with_columns(user=pl.lit("me"))])
    text = log.write_csv().encode()
    (source := tmp_path / "log.csv").write_bytes(gzip.compress(text) if form == "gzip" else text)
    assert budget.estimate_ratings(source) == pytest.approx(len(log), rel=0.1)
    cli("fit", source, "-o", tmp_path / "memory.npz")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(source.open("rb")))
    assert "kept on disk" in cli("fit", "-" if form == "pipe" else source, "-o", tmp_path / "disk.npz", *LIMIT).err
    sys.stdin.close()
    assert_same_model(tmp_path / "disk.npz", tmp_path / "memory.npz")


@pytest.mark.parametrize("kind", ["folder", "text", "pipe"])
@pytest.mark.parametrize("form", ["typed", "Unix", "serial", "ISO with gaps", "day first", "month first"])
def test_the_latest_of_repeated_ratings_counts(form, kind, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rankfold.io.streams.FIRST_BYTES", 50_000)
    monkeypatch.setattr("rankfold.io.streams.BLOCK_BYTES", 50_000)
    log, source = timed_log(form), tmp_path / "log"
    log.write_csv(text := tmp_path / "log.csv")
    source = write_folder(log, source) if kind == "folder" else text
    with io.TextIOWrapper(text.open("rb")) as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        for name, flags in {"memory.npz": [source], "disk.npz": ["-" if kind == "pipe" else source, *LIMIT]}.items():
            assert "the latest by rated_at" in cli("fit", *flags, "-o", tmp_path / name, "--max-iter", 2).err
    assert set(members(tmp_path / "disk.npz")["ratings_data"]) == {4, 5}
    assert_same_model(tmp_path / "disk.npz", tmp_path / "memory.npz")


@pytest.mark.parametrize(
    ("dates", "told", "counts"),
    [
        (["01/03/2024", "01/02/2024"], [], 1),
        (["01/03/2024", "02/02/2024"], [], None),
        (["01/03/2024", "02/02/2024"], ["--day-first"], 1),
        (["01/03/2024", "02/02/2024"], ["--month-first"], 2),
    ],
)
def test_dates_that_give_two_orders_must_be_explained(dates, told, counts, cli, tmp_path):
    pairs = messy_log(400, 120).select("user", "item").unique(maintain_order=True)
    log = pl.concat(pairs.with_columns(rating=at, date=pl.lit(date)) for at, date in enumerate(dates, 1))
    folder = write_folder(log, tmp_path / "log", len(pairs))  # neither file shows the ambiguity by itself
    for flags in ((), LIMIT):
        said = cli("fit", folder, "-o", tmp_path / "model.npz", *flags, *told).err
        assert ("latest by date" if counts else "--day-first or --month-first") in said
        assert set(members(tmp_path / "model.npz").get("ratings_data", [None])) == {counts}


def test_ratings_are_added_to_a_model_from_disk_unless_their_order_is_unknown(cli, tmp_path):
    cli("fit", write_folder(timed_log("Unix"), tmp_path / "log"), "-o", tmp_path / "model.npz", *LIMIT, "--max-iter", 1)
    pair = timed_log("Unix").row(0)[:2]

    def added(date):
        model = rf.Recommender.load(tmp_path / "model.npz", callback=lambda _: True)
        with pytest.warns(UserWarning, match="repeat"):
            return 3 in model.partial_fit([(*pair, 3, date)]).model_.ratings.data

    assert (added("2019-01-01"), added("2030-01-01")) == (False, True)
    with pytest.raises(rf.InputError, match="Cannot tell which rating"):
        rf.Recommender.load(tmp_path / "model.npz").partial_fit([(*pair, 3, "2021-01-01")])


def test_files_of_a_folder_are_read_with_the_columns_of_the_whole(tmp_path):
    log, whole = both_logs(write_ragged_folder(messy_log(400, 120), tmp_path / "log"))
    assert (
        log.ratings.shape
        == whole.ratings.shape
        == both_logs(write_folder(messy_log(400, 120), tmp_path / "even"))[1].ratings.shape
    )
    np.testing.assert_array_equal(log.ratings.tocsr().toarray(), whole.ratings.toarray())


@pytest.mark.parametrize(("offset", "dtype"), [(0.1, np.float32), (1000.1, np.float64)])
def test_a_long_log_is_narrowed_as_in_memory(offset, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("rankfold.schema.log_values._LONG_LOG", 5000)
    ratings = messy_log(400, 120).with_columns(pl.col("rating").cast(pl.Float64) + offset)
    log, whole = both_logs(write_folder(ratings, tmp_path / "log"))
    assert log.ratings.dtype == whole.ratings.dtype == dtype
    np.testing.assert_array_equal(log.ratings.tocsr().data, whole.ratings.data)


def test_a_code_for_missing_is_refused_with_its_true_count(cli, tmp_path):
    log = messy_log(400, 120).unique(["user", "item"], maintain_order=True)
    log = log.with_columns(rating=pl.when(pl.int_range(pl.len()) % 1000 == 5).then(-999).otherwise("rating"))
    folder = write_folder(log, tmp_path / "log")
    disk, memory = (cli("fit", folder, "-o", tmp_path / "model.npz", *flags) for flags in (LIMIT, ()))
    assert disk.err.splitlines()[1:] == memory.err.splitlines()
    assert "--missing=-999" in disk.err
    assert cli("fit", folder, "-o", tmp_path / "model.npz", *LIMIT, "--missing=-999").status == 0


@pytest.mark.parametrize("flags", [(), LIMIT])
@pytest.mark.parametrize("dying_at", [4, -2])
def test_the_command_resumes_in_either_of_its_two_fits(flags, dying_at, cli, tmp_path, monkeypatch, caplog):
    from rankfold.completion.learned_damping import LearnedDamping

    folder, sweeps, step = write_folder(messy_log(400, 120), tmp_path / "log"), [], LearnedDamping.step

    def counted(solver):
        if len(sweeps) == last:
            raise MemoryError
        sweeps.append(solver)
        return step(solver)

    def fit(name):
        sweeps.clear()
        return cli("fit", folder, "-o", tmp_path / name, "--checkpoint", tmp_path / "state", *flags)

    monkeypatch.setattr(LearnedDamping, "step", counted)
    monkeypatch.setattr("rankfold.completion.checkpoint._WORK_PER_SAVE", 0)
    last = None
    unbroken, n_sweeps = fit("unbroken.npz"), len(sweeps)
    last = done = dying_at % n_sweeps
    assert fit("model.npz").status == 1
    last = None
    assert fit("model.npz").err == unbroken.err.replace("unbroken.", "model.")
    assert len(sweeps) == n_sweeps - done
    assert_same_model(tmp_path / "model.npz", tmp_path / "unbroken.npz")
    assert {path.name.split(".")[0] for path in tmp_path.iterdir()} == {"log", "model", "unbroken"}


@pytest.mark.parametrize("dying_at", [5, 8])
def test_a_fit_of_clicks_resumes_from_its_last_trial(dying_at, tmp_path, monkeypatch):
    clicks, sweeps, sweep = messy_log(400, 120).drop("rating"), [], FaintSweeps.sweep

    def die(progress):
        if progress.n_iter == dying_at:
            raise MemoryError

    monkeypatch.setattr(FaintSweeps, "sweep", lambda *given: sweeps.append(1) or sweep(*given))
    unbroken, n_sweeps = rf.Recommender().fit(clicks).fit_, len(sweeps)
    with pytest.raises(MemoryError):
        rf.Recommender(checkpoint=tmp_path / "state", callback=die).fit(clicks)
    with pytest.raises(rf.InputError, match="other data"):
        rf.Recommender(checkpoint=tmp_path / "state").fit(clicks[100:])
    sweeps.clear()
    resumed = rf.Recommender(checkpoint=tmp_path / "state").fit(clicks).fit_
    assert len(sweeps) == n_sweeps - {5: 4, 8: 6}[dying_at]
    np.testing.assert_allclose(resumed.to_dense(), unbroken.to_dense(), atol=1e-4)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_moves_between_memory_and_disk(folder, tmp_path):
    log, whole = both_logs(folder)
    rf.complete(whole.ratings, checkpoint=tmp_path / "state", callback=lambda progress: progress.n_iter == 4)
    resumed, unbroken = rf.complete(log.ratings, checkpoint=tmp_path / "state"), rf.complete(whole.ratings)
    np.testing.assert_array_equal(resumed.history["residual"][:4], unbroken.history["residual"][:4])
    np.testing.assert_allclose(resumed.to_dense(), unbroken.to_dense(), atol=1e-3)


def test_too_little_disk_is_reported_first_and_a_disk_that_fills_leaves_nothing(cli, tmp_path, monkeypatch):
    folder = write_folder(messy_log(400, 120), tmp_path / "log")

    class Full(io.FileIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryFile", lambda **_: Full(folder / "part-00.parquet"))
        assert f"Scratch space in {tmp_path}: No space" in cli("fit", folder, "-o", tmp_path / "m.npz", *LIMIT).err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert "of scratch space" in cli("fit", folder, "-o", tmp_path / "m.npz", *LIMIT).err
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--memory", "2"), "such as 2GB"),
        (("--memory", "0GB"), "such as 2GB"),
        (("--memory", "0.3kB"), "the factors of"),
        ((*LIMIT, "--scratch", "nowhere"), "no folder nowhere"),
        ((*LIMIT, "--workers", "2"), "cannot be combined"),
        ((*LIMIT, "--add-to", "old.npz"), "cannot be combined"),
        (("--checkpoint", "m.npz"), "a file of its own"),
        (("--checkpoint", "nowhere/state"), "no folder"),
    ],
)
def test_bad_flags_are_explained(flags, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cli("fit", write_folder(messy_log(400, 120), tmp_path / "log"), "-o", "m.npz", *flags)
    assert run.status == 1
    assert message in run.err


def test_lists_are_fitted_no_wider_than_the_limit_allows(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_BYTES_PER_NUMBER", 10)
    cli("fit", write_folder(messy_log(400, 120).drop("rating"), tmp_path / "log"), "-o", tmp_path / "m.npz", *LIMIT)
    assert rf.load(tmp_path / "m.npz").left.shape[1] == 31  # 200 kB has room for 38 numbers for each of some 520 ids


def test_sizes_are_read_with_their_units():
    assert [budget.parse_size(text) for text in ("2GB", "1.5 gib", "500M", ".5tb")] == [2e9, 1.5 * 2**30, 5e8, 5e11]
