"""`rankfold fit`, `predict` and `recommend`."""

import errno
import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rankfold as rf
from rankfold import planted
from rankfold.cli.app import main


def read(source, **dialect):
    return pd.read_csv(source, dtype={"user": str, "item": str}, keep_default_na=False, **dialect)


def errors(summary):
    """Of the model, item means and the overall mean."""
    return map(float, re.search(r": ([\d.]+), against ([\d.]+) for item means and ([\d.]+)", summary).groups())


@pytest.fixture(scope="module")
def log():
    ratings = planted.ratings(200, 60, 7000, np.random.default_rng(0), rank=2)
    users = np.array(["NA", "007", "7", "@ann", "Zoë", *(f"u{k}" for k in range(5, 200))])
    values = (2 * ratings.data).round().clip(1, 10).astype(float) / 2
    return pd.DataFrame({"user": users[ratings.row], "item": ratings.col.astype(str), "rating": values})


@pytest.fixture(scope="module")
def model(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ratings")
    log.to_csv(folder / "log.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["fit", str(folder / "log.csv"), "-o", str(folder / "model.npz")])
    return folder / "model.npz"


def test_fit_says_what_it_read_and_how_well_it_does(cli, log, model, tmp_path):
    messy = pd.concat(
        [log.head(3).assign(rating=0.5), log.head(2).assign(rating=np.nan), log.sample(frac=1, random_state=0)]
    )
    messy[["rating", "item", "user"]].to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False)
    run = cli("fit", tmp_path / "log.csv", "-o", tmp_path / "model.npz")
    assert (run.status, run.out) == (0, "")
    fit = rf.load(tmp_path / "model.npz")
    for fact in (
        f"Read {len(log) + 3:,} ratings",
        "left out: 2.",
        "same user and item: 3.",
        f"Fitted {len(log):,} ratings at rank {fit.rank}",
        fit.stop_reason.advice,
    ):
        assert fact in run.err
    ours, item_means, mean = errors(run.err)
    assert 0.65 < ours < item_means < mean  # below the noise, held-out ratings would have leaked into the fit
    assert fit.counts[0].sum() == len(log)
    np.testing.assert_array_equal(fit.left, rf.load(model).left)


def test_fit_says_when_low_rank_does_not_help(cli, log, tmp_path):
    log.assign(rating=np.random.default_rng(0).integers(1, 6, len(log))).to_csv(tmp_path / "noise.csv", index=False)
    assert "does not help" in cli("fit", tmp_path / "noise.csv", "-o", tmp_path / "model.npz").err


def test_added_ratings_first_test_the_model_and_then_join_it(cli, log, model, tmp_path):
    log[:-500].to_csv(tmp_path / "old.csv", index=False)
    pd.concat([log[-520:], log[:1].assign(user="newcomer")]).to_parquet(tmp_path / "new.parquet")
    cli("fit", tmp_path / "old.csv", "-o", tmp_path / "old.npz")
    run = cli("fit", tmp_path / "new.parquet", "--add-to", tmp_path / "old.npz", "-o", tmp_path / "new.npz")
    assert "on 501 new ratings" in run.err
    assert "same user and item: 20." in run.err
    assert f"Fitted {len(log) + 1:,} ratings" in run.err
    new = pd.concat([log[-500:], log[:1].assign(user="newcomer")])
    misses = rf.Recommender.load(tmp_path / "old.npz").predict(new, return_known=True)[0] - new.rating
    assert next(errors(run.err)) == pytest.approx(np.sqrt(np.mean(misses**2)), abs=1e-3)


def test_predict_keeps_order_and_flags_the_unseen(cli, model, tmp_path):
    pairs = [("7", "3"), ("007", "3"), ("NA", "nothing"), ("07", "5"), ("7", "3")]
    (tmp_path / "pairs.csv").write_text("".join(f"{user};{item}\n" for user, item in pairs))
    run = cli("predict", model, tmp_path / "pairs.csv", "--interval", 0.8)
    table, loaded = read(io.StringIO(run.out), sep=";"), rf.Recommender.load(model)
    assert list(zip(table.user, table["item"], strict=True)) == pairs
    expected, known = loaded.predict(pairs, return_known=True)
    np.testing.assert_allclose(table.prediction, expected)
    assert table[["known_user", "known_item"]].to_numpy().tolist() == known.tolist()
    assert known.sum(0).tolist() == [4, 4]
    assert ((table.low < table.prediction) & (table.prediction < table.high)).all()
    assert "unseen user, such as '07': 1." in run.err


def test_a_model_with_integer_ids_serves_text(cli, log, tmp_path):
    fitted = rf.Recommender().fit(log.astype({"item": int}))
    fitted.save(tmp_path / "model.npz")
    log[:20].to_csv(tmp_path / "pairs.csv", index=False)
    table = read(io.StringIO(cli("predict", tmp_path / "model.npz", tmp_path / "pairs.csv").out))
    np.testing.assert_allclose(table.prediction, fitted.predict(log[:20]))


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_recommend_lists_unrated_items_for_everyone(cli, log, model, tmp_path, suffix):
    out = tmp_path / f"top{suffix}"
    assert cli("recommend", model, "-n", 3, "-o", out).status == 0
    table = (
        read(out) if suffix == ".csv" else (pl.read_parquet if suffix == ".parquet" else pl.read_excel)(out).to_pandas()
    )
    expected = rf.Recommender.load(model).recommend(n=3)
    assert table.user.tolist() == expected.user.tolist()
    assert table["item"].tolist() == expected.item.tolist()
    assert table.merge(log, on=["user", "item"]).empty


def test_long_predictions_are_written_in_blocks(cli, model, monkeypatch):
    whole = cli("predict", model, model.with_name("log.csv")).out
    monkeypatch.setattr("rankfold.cli.commands.predict._BLOCK", 700)
    assert cli("predict", model, model.with_name("log.csv")).out == whole


def test_long_output_is_written_in_blocks_under_one_header(cli, model, monkeypatch):
    whole = read(io.StringIO(cli("recommend", model).out))
    monkeypatch.setattr("rankfold.ratings.lists._LISTED_PER_BLOCK", 70)
    pd.testing.assert_frame_equal(read(io.StringIO(cli("recommend", model).out)), whole, atol=1e-5)


def test_recommend_for_some_users_a_new_user_and_an_item(cli, model):
    loaded = rf.Recommender.load(model)
    for arguments, expected, note in [
        (["--user", "007", "--user", "x"], loaded.recommend(["007", "x"]), "'x'"),
        (["--rated", "3=5", "--rated", "a=b=1"], loaded.recommend_new({3: 5}), "'a=b'"),
        (["--similar-to", "3"], loaded.similar_items(3), ""),
    ]:
        run = cli("recommend", model, *arguments)
        assert read(io.StringIO(run.out))["item"].tolist() == expected.item.tolist()
        assert note in run.err


def test_more_pairs_can_be_left_out_of_lists(cli, model, tmp_path):
    lists = read(io.StringIO(cli("recommend", model, "-n", 3).out))
    lists[lists["rank"] == 1][["user", "item"]].to_csv(pairs := tmp_path / "pairs.csv", index=False)
    rest = read(io.StringIO(cli("recommend", model, "-n", 2, "--exclude", pairs).out))
    assert rest["item"].tolist() == lists[lists["rank"] > 1]["item"].tolist()
    assert "cannot be combined" in cli("recommend", model, "--exclude", pairs, "--include-rated").err
    pairs.write_text("user,item\nnobody,nothing\n")
    assert "knows no pair" in cli("recommend", model, "--exclude", pairs).err


def test_a_file_of_exclusions_is_read_as_it_was_for_the_fit(cli, tmp_path):
    rng, file, bare = np.random.default_rng(0), tmp_path / "log.csv", tmp_path / "bare.npz"
    users, items = np.nonzero(rng.random((40, 30)) < 0.5)
    log = pd.DataFrame({"what": items, "who": users, "rating": rng.integers(1, 6, len(users))})
    log.to_csv(file, header=False, index=False)
    cli("fit", file, "-o", tmp_path / "full.npz", "--user", 2, "--item", 1)
    cli("fit", file, "-o", bare, "--user", 2, "--item", 1, "--no-store-ratings")
    assert "items before the users" in cli("recommend", bare, "--exclude", file).err
    flags = "--exclude", file, "--user-column", 2, "--item-column", 1
    run = cli("recommend", bare, *flags)
    assert run.out == cli("recommend", tmp_path / "full.npz").out
    assert "Warning" not in run.err

    log[1:].assign(a=0, b=0).to_csv(file, index=False, sep="~")
    assert "--user-column COLUMN" in cli("recommend", bare, "--exclude", file, "--separator", "~").err
    summary = cli("recommend", bare, *flags, "--separator", "~").err
    assert "lacks some of what 1 user rated" in summary
    assert "what they have rated" not in summary
    assert "Warning" not in cli("recommend", bare, *flags, "--separator", "~", "--user", 1).err


def test_a_model_can_leave_the_ratings_out(cli, model, tmp_path):
    cli("fit", model.with_name("log.csv"), "-o", tmp_path / "bare.npz", "--no-store-ratings")
    assert "--include-rated" in cli("recommend", tmp_path / "bare.npz").err
    flags = "--include-rated", "--rank-by", "rating"
    assert cli("recommend", tmp_path / "bare.npz", *flags).out == cli("recommend", model, *flags).out
    assert len(read(io.StringIO(cli("recommend", tmp_path / "bare.npz", "--include-rated").out))) == 1980


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "bad.csv", "-o", "out"], "line 3"),
        (["fit", "bad.csv", "-o", "out", "--missing", "good"], "line 5"),
        (["fit", "absent.csv", "-o", "out"], "No such file"),
        (["fit", "bad.csv", "-o", "bad.csv"], "also an input"),
        (["fit", "bad.csv", "-o", "out", "--report", "bad.csv"], "also an input"),
        (["fit", "bad.csv", "-o", "out", "--report", "out"], "same name"),
        (["fit", "bad.csv", "-o", "out", "--report", "."], "it is a folder"),
        (["predict", "MODEL", "bad.csv", "-o", "out"], "knows none of these users"),
        (["predict", "bad.csv", "MODEL", "-o", "out"], "not saved by rankfold"),
        (["predict", "MODEL", "bad.csv", "--interval", "90"], "between 0 and 1"),
        (["recommend", "MODEL", "-o", "MODEL"], "also an input"),
        (["recommend", "MODEL", "--rated", "3"], "an item and a number"),
        (["recommend", "MODEL", "--rated", "3=inf"], "infinite"),
        (["recommend", "MODEL", "--user", "7", "--similar-to", "3"], "Give one"),
    ],
)
def test_mistakes_get_one_message_and_write_nothing(cli, model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.csv").write_text("user,item,rating\na,x,1\nb,y,good\nc,z,2\nd,z,inf\n")
    run = cli(*(model if argument == "MODEL" else argument for argument in arguments))
    assert (run.status, run.out) == (1, "")
    assert message in run.err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]


def test_integer_ids_in_parquet_are_their_text_and_results_follow_the_units(cli, log, model, tmp_path):
    log.astype({"item": int}).assign(rating=20 * log.rating).to_parquet(tmp_path / "log.parquet")
    cli("fit", tmp_path / "log.parquet", "-o", tmp_path / "scaled.npz")
    given, scaled = (
        read(io.StringIO(cli("predict", *files).out))
        for files in [(model, tmp_path / "log.parquet"), (tmp_path / "scaled.npz", model.with_name("log.csv"))]
    )
    assert scaled[["user", "item"]].equals(log[["user", "item"]])
    assert given[["user", "item"]].equals(log[["user", "item"]])
    np.testing.assert_allclose(scaled.prediction / 20, given.prediction, atol=1e-3)
    assert 10 <= scaled.prediction.min() < scaled.prediction.max() <= 100


@pytest.mark.parametrize("value", [0, 3])
@pytest.mark.parametrize("count", [1, 200])
def test_one_rating_or_one_value_works(cli, log, tmp_path, value, count):
    log[:count].assign(rating=value).to_csv(tmp_path / "log.csv", index=False)
    assert (
        cli(
            "fit",
            tmp_path / "log.csv",
            "-o",
            tmp_path / "m.npz",
            "--report",
            tmp_path / "page.html",
            "--feedback",
            "ratings",
        ).status
        == 0
    )
    table = read(io.StringIO(cli("predict", tmp_path / "m.npz", tmp_path / "log.csv", "--interval", 0.9).out))
    np.testing.assert_allclose(table[["prediction", "low", "high"]], value)
    assert cli("recommend", tmp_path / "m.npz").status == 0


def test_an_unfinished_fit_says_so_and_a_high_rank_does_no_harm(cli, model, tmp_path):
    usual, short, high = (
        cli("fit", model.with_name("log.csv"), "-o", tmp_path / "model.npz", *flags).err
        for flags in ([], ["--max-iter", 1], ["--rank", 500])
    )
    assert "Warning" not in usual
    assert re.search("Warning: .* Raise --max-iter", short)
    assert next(errors(high)) < 1.01 * next(errors(usual))


def test_a_failed_save_leaves_the_old_model_and_no_report(cli, model, tmp_path, monkeypatch):
    def fill_the_disk(file, *_, **__):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", fill_the_disk)
    run = cli("fit", model.with_name("log.csv"), "-o", tmp_path / "model.npz", "--report", tmp_path / "page.html")
    assert (run.status, run.err) == (1, "Error: No space left on device.\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_closed_pipe_ends_the_lists_quietly(model):
    command = [sys.executable, "-m", "rankfold", "recommend", model, "-n", "60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert run.stdout.readline().startswith(b"user,rank,item")
        run.stdout.close()
        assert run.stderr.read() == b""


def test_fit_reads_a_pipe_and_never_imports_scikit_learn(model, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "rankfold", "fit", "-", "-o", tmp_path / "model.npz"]
    run = subprocess.run(command, input=model.with_name("log.csv").read_bytes(), capture_output=True, check=True)
    assert b"polars" in run.stderr
    assert b"sklearn" not in run.stderr
    np.testing.assert_array_equal(rf.load(tmp_path / "model.npz").left, rf.load(model).left)


@pytest.mark.parametrize("length", [100, 600_000])
def test_a_prediction_imports_neither_numba_nor_scipys_parts(model, tmp_path, length):
    pairs = read(model.with_name("log.csv")).iloc[:, :2].sample(length, replace=True, random_state=0)
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    arguments = ["predict", model, tmp_path / "pairs.csv", "--interval", "0.9"]
    run = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "rankfold", *arguments], capture_output=True, check=True
    )
    assert b"polars" in run.stderr
    assert not any(name in run.stderr for name in (b"numba", b"scipy.sparse", b"scipy.linalg"))
    expected = rf.Recommender.load(model).predict(pairs)
    np.testing.assert_allclose(read(io.BytesIO(run.stdout)).prediction, expected, rtol=1e-12)


def test_movielens_from_file_to_predictions(cli, data, tmp_path):
    cli("fit", data / "ml-100k/u1.base", "-o", tmp_path / "model.npz")
    cli("predict", tmp_path / "model.npz", data / "ml-100k/u1.test", "-o", tmp_path / "out.csv")
    misses = read(tmp_path / "out.csv").prediction - np.loadtxt(data / "ml-100k/u1.test")[:, 2]
    assert np.sqrt(np.mean(misses**2)) <= 0.912
