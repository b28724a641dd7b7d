import gzip
import io
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest

import rankfold as rf
from rankfold.io import pieces, streams
from rankfold.io.options import ReadOptions
from rankfold.io.tables import read_table
from rankfold.schema.settings import DataSettings
from rankfold.schema.table import find_schema
from rankfold.streaming.table import OPENING_ROWS


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(streams, "FIRST_BYTES", 500)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(pieces, "_PIECE_CELLS", 700)
    monkeypatch.chdir(tmp_path)


NAMES = list("abcdef")
_random = np.random.default_rng(0)
CLEAN = _random.standard_normal((300, 2)) @ _random.standard_normal((2, 6)) + 5
VALUES = (CLEAN + 0.02 * _random.standard_normal(CLEAN.shape)).round(3)
VALUES[_random.random(VALUES.shape) < 0.1] = np.nan
VALUES[250, 2] += 3
TABLE = pd.DataFrame(VALUES, columns=NAMES).assign(note="a, b")
TABLE.insert(0, "id", [f"{row:04}" for row in range(300)])


@pytest.fixture(scope="module")
def expected():
    return rf.StreamingPCA(standardize=True).follow(VALUES)


def lines():
    return TABLE.to_csv(index=False).splitlines(keepends=True)


def read(path, **settings):
    return pd.read_csv(path, dtype={"id": str}, **settings)


@pytest.mark.parametrize(
    ("name", "save", "settings"),
    [
        ("in.csv", lambda path: TABLE.to_csv(path, index=False), {}),
        ("in.csv.gz", lambda path: TABLE.to_csv(path, index=False), {}),
        ("in.tsv", lambda path: TABLE.to_csv(path, index=False, sep="\t"), {}),
        ("in.csv", lambda path: TABLE.to_csv(path, index=False, sep=";", decimal=","), {"sep": ";", "decimal": ","}),
        ("in.csv", lambda path: TABLE.to_csv(path, index=False, encoding="utf-16"), {"encoding": "utf-16"}),
        ("in.parquet", TABLE.to_parquet, {}),
        ("in.xlsx", lambda path: TABLE.to_excel(path, index=False, engine="xlsxwriter"), {}),
    ],
)
def test_each_format_gives_the_estimator_s_answer(cli, expected, name, save, settings):
    save(name)
    run = cli("track", name, "-o", "out.csv")
    out = read("out.csv", **settings)
    assert run.status == 0
    assert list(out) == [*TABLE, "score"]
    assert out[["id", "note"]].equals(TABLE[["id", "note"]])
    assert out[NAMES].to_numpy() == pytest.approx(expected[1], rel=1e-8)
    assert out["score"].to_numpy() == pytest.approx(expected[0], rel=1e-3)
    assert f"Gaps filled: {np.isnan(VALUES).sum()}." in run.err


def test_fills_are_close_and_the_anomaly_is_named(cli, tmp_path):
    (tmp_path / "in.csv").write_text("".join(lines()))
    run = cli("track", "in.csv", "--components", "axes.csv")
    errors = (read(io.StringIO(run.out))[NAMES].to_numpy() - CLEAN)[100:250][np.isnan(VALUES[100:250])]
    assert np.median(np.abs(errors)) < 0.02
    assert "at line 252." in run.err
    axes = read("axes.csv", index_col="column")
    assert axes["mean"].to_numpy() == pytest.approx(CLEAN.mean(0), abs=0.02)
    assert rf.rho((CLEAN - 5).T, axes.filter(like="component").mul(axes["scale"], axis=0)) > 0.999


def test_observed_cells_stay_as_typed(cli, tmp_path):
    (tmp_path / "in.csv").write_bytes(b'x,y,z,\r\n1.50,3,"7",\r\n2.50,5,9e0,\r\n4.50,NA,13,\r\n3.50,7,11,\r\n')
    cli("track", "in.csv", "-o", "out.csv")
    rows = [line.split(b",") for line in (tmp_path / "out.csv").read_bytes().split(b"\r\n")]
    assert [row[:3] for row in rows[:3]] == [[b"x", b"y", b"z"], [b"1.50", b"3", b'"7"'], [b"2.50", b"5", b"9e0"]]
    assert 5 < float(rows[3][1]) < 10


@pytest.mark.parametrize(("name", "save"), [("in.npy", np.save), ("in.txt", np.savetxt)])
def test_bare_arrays_and_scores_only(cli, expected, name, save):
    save(name, np.nan_to_num(VALUES, nan=-999))
    assert "--missing=-999" in cli("track", name).err
    out = np.loadtxt(io.StringIO(cli("track", name, "--missing=-999").out.replace(",", " ")))
    assert out == pytest.approx(np.c_[expected[1], expected[0]], rel=1e-3)
    scores = read(io.StringIO(cli("track", name, "--missing=-999", "--scores-only").out), sep=None, engine="python")
    assert scores.to_numpy() == pytest.approx(np.c_[1:301, expected[0]], rel=1e-3)


@pytest.mark.parametrize("line", [45, 200])
@pytest.mark.parametrize("bad", ["x,1,2\n", "x,1,2,oops,4,5,6,y\n", "x,1,2,inf,4,5,6,y\n"])
def test_a_malformed_line_is_named_and_the_run_can_go_on(cli, tmp_path, expected, line, bad):
    text = [row.replace('"a, b"', "y") for row in lines()]
    (tmp_path / "in.csv").write_text("".join([*text[: line - 1], bad, *text[line:]]))
    run = cli("track", "in.csv", "-o", "first.csv", "--state", "state.npz")
    assert run.status == 1
    assert f"Error: in.csv, line {line}" in run.err
    assert f"--from-line {line} " in run.err
    assert len(read("first.csv")) == rf.StreamingPCA.load("state.npz").n_samples_seen_ == line - 2
    (tmp_path / "in.csv").write_text("".join(text))
    assert cli("track", "in.csv", "-o", "rest.csv", "--state", "state.npz", "--from-line", line).status == 0
    assert pd.concat(map(read, ["first.csv", "rest.csv"]))["score"].to_numpy() == pytest.approx(expected[0], rel=1e-3)


def test_a_row_of_totals_is_not_data(cli, tmp_path):
    (tmp_path / "in.csv").write_text("".join(lines()) + "Total,1500,1500,1500,1500,1500,1500,\n")
    run = cli("track", "in.csv")
    assert len(read(io.StringIO(run.out))) == 300
    assert "totals or notes passed over: 1." in run.err


def test_a_grade_called_average_is_data(cli):
    grades = ["Poor", "Good"] * 50 + ["Poor", "Good", "Poor", "Average", "Fair"] * 40
    TABLE.assign(id=grades).to_csv("in.csv", index=False)
    assert len(read(io.StringIO(cli("track", "in.csv").out))) == 300


def percent(column, sign="%"):
    return column.map(lambda value: f"{value}{sign}", na_action="ignore")


def with_formulas(path):
    with pd.ExcelWriter(path, engine="xlsxwriter") as book:
        TABLE.assign(twice=0).to_excel(book, index=False)
        for row, value in enumerate(np.nan_to_num(VALUES[:, 0]), 1):
            book.sheets["Sheet1"].write_formula(row, 8, f"=2*B{row + 1}", None, 2 * value)


def ending(text):
    return lambda path: path.write_text("".join(lines()) + text)


def total(values):
    return "Total," + ",".join(f"{total:.2f}" for total in np.nansum(values, 0)) + ",\n"


SPELLINGS = {
    "percent.csv": TABLE.assign(b=percent(TABLE["b"])).to_csv,
    "late percent.csv": TABLE.assign(b=percent(TABLE["b"][100:])).to_csv,
    "spaced percent.csv": lambda path: TABLE.assign(b=percent(TABLE["b"], " %").str.replace(".", ",")).to_csv(
        path, sep=";", decimal=","
    ),
    "late accent.csv": lambda path: TABLE.assign(note=["x"] * 299 + ["é"]).to_csv(path, encoding="cp1252"),
    "category.csv": lambda path: TABLE.assign(id=["Total", "North", "South"] * 100).to_csv(path, index=False),
    "source.csv": ending("\nSource: our own survey\n"),
    "padded source.csv": ending(",,,,,,,\nSource: our own survey,,,,,,,\n"),
    "sums.csv": ending("," + ",".join(f"{total:.2f}" for total in np.nansum(VALUES, 0)) + ",\n"),
    "statistics.csv": ending("Mean,5,5,5,5,5,5,\nSD,1,1,1,1,1,1,\n\nNote: none were weighted\n"),
    "firm.csv": lambda path: TABLE.assign(id=TABLE["id"].mask(TABLE.index == 99, "Total")).to_csv(path, index=False),
    "subtotal.csv": lambda path: path.write_text("".join([*lines()[:100], total(VALUES[:99]), *lines()[100:]])),
    "total above.csv": lambda path: path.write_text("".join([lines()[0], total(VALUES), *lines()[1:]])),
    "spacer.xlsx": lambda path: TABLE.reindex([*range(20), -1, *range(20, 300)]).to_excel(path, index=False),
    "padded.xlsx": TABLE.assign(key2=[f"{row * 37 % 311:04}" for row in range(300)]).to_excel,
    "formulas.xlsx": with_formulas,
    "counting.npy": lambda path: np.save(path, np.c_[1:301, VALUES]),
}


@pytest.mark.parametrize("block_bytes", [40, 5000])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_file_gives_the_measurements_that_fill_finds(name, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    SPELLINGS[name](tmp_path / name)
    table, stream = read_table(name), pieces.TableStream(name, ReadOptions(), OPENING_ROWS)
    schema = find_schema(stream.opening, DataSettings(), stream=True)
    assert schema.left == table.left
    assert table.values.shape == (300 - name.startswith("inner"), 6 + name.endswith("npy"))
    found = [values for _, values in stream.measured(schema.values, schema.measured)]
    np.testing.assert_array_equal(np.vstack(found), table.values)


def test_percentages_are_filled_as_written_and_stay_within_100(cli, tmp_path):
    rows = [f"{k}.5,{2 * k + 1}%,{3 * k}.1" for k in np.random.default_rng(0).permutation(100) % 50]
    (tmp_path / "in.csv").write_text("\n".join(["x,passed,z", *rows, "20.5,,60.1", "60.5,,180.1", "9.5,0.19,27.1\n"]))
    run = cli("track", "in.csv")
    middle, top = (line.split(",")[1] for line in run.out.splitlines()[-2:])
    assert (float(middle.removesuffix("%")), middle[-1], top) == (pytest.approx(41, abs=0.1), "%", "100.0%")
    assert "line 104, column 'passed' holds '0.19', which is not a percentage" in run.err


def test_a_note_or_sums_amid_the_rows_are_not_taken_for_the_end(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1)
    sums = "," + ",".join(f"{total:.2f}" for total in np.nansum(VALUES[:99], 0)) + ",\n"
    (tmp_path / "in.csv").write_text("".join([*lines()[:100], sums, lines()[100], "Error: no signal\n", lines()[101]]))
    run = cli("track", "in.csv")
    assert "line 103 has 1 field" in run.err
    assert len(run.out.splitlines()) == 102


def test_a_column_with_a_word_for_most_gaps_is_not_dropped_as_text(cli):
    TABLE.assign(b=TABLE["b"].astype(object).where(TABLE.index % 3 == 0, "ND")).to_csv("in.csv", index=False)
    assert "--missing='ND'" in cli("track", "in.csv").err


@pytest.mark.skipif(sys.platform != "linux", reason="needs its named pipes")
@pytest.mark.parametrize(
    "sent", [None, b"", gzip.compress(b"a,b\n" + b"1,2\n" * 99)[:-12]], ids=["no writer", "nothing", "gzip"]
)
def test_a_quiet_pipe_does_not_hide_a_signal_that_another_thread_received(sent, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    os.mkfifo("pipe")
    stopped, gave_up = threading.Event(), threading.Event()

    def signal_this_thread():
        pipe = None if sent is None else os.open("pipe", os.O_WRONLY)
        if sent:
            os.write(pipe, sent)
        stopped.wait(0.3)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if not stopped.wait(60):
            gave_up.set()
            pipe = pipe or os.open("pipe", os.O_WRONLY)
        if pipe:
            os.close(pipe)

    (other := threading.Thread(target=signal_this_thread)).start()
    with pytest.raises(KeyboardInterrupt):
        streams.Source("pipe")
    stopped.set()
    other.join()
    assert not gave_up.is_set()


def test_an_oversized_cell_is_named(cli):
    TABLE.assign(b=np.where(np.arange(300) == 200, 1e200, VALUES[:, 1])).to_csv("in.csv", index=False)
    assert "line 202, column 'b' is 1e+200" in cli("track", "in.csv").err


def test_a_state_finds_its_columns_by_name_and_keeps_its_settings(cli, expected):
    rf.StreamingPCA(standardize=True).fit(TABLE[NAMES][:297]).save("state.npz")
    TABLE.iloc[297:, ::-1].assign(extra=1.5).to_csv("in.csv", index=False)
    assert "begun with --rank 2" in cli("track", "in.csv", "--state", "state.npz", "--rank", 3).err
    out = read(io.StringIO(cli("track", "in.csv", "--state", "state.npz").out))
    assert out["score"].to_numpy() == pytest.approx(expected[0][297:], rel=1e-3)
    TABLE.drop(columns="c").to_csv("in.csv", index=False)
    assert "no column 'c'" in cli("track", "in.csv", "--state", "state.npz").err


def test_without_a_header_a_state_finds_its_columns_by_place(cli, expected):
    rows = np.c_[1:301, VALUES]  # three rows are too few to show that the first column counts
    for part in (rows[:297], rows[297:]):
        np.savetxt("in.txt", part)
        out = cli("track", "in.txt", "--state", "state.npz").out
    assert np.loadtxt(io.StringIO(out))[:, -1] == pytest.approx(expected[0][297:], rel=1e-3)


def test_a_column_may_start_late_or_never(cli):
    TABLE.assign(a=TABLE["a"].where(TABLE.index >= 100), g=np.nan).to_csv("in.csv", index=False)
    run = cli("track", "in.csv")
    assert read(io.StringIO(run.out))["a"][200:].notna().all()
    assert "having had no value: g." in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "in.csv"], "also an input"),
        (["--state", "in.csv"], "also an input"),
        (["-o", "x.csv", "--components", "x.csv"], "of their own"),
        (["--components", "."], "it is a folder"),
        (["-o", "x.parquet"], "text file"),
        (["--state", "other.csv"], "not saved by rankfold"),
        (["--rank", 7], "only 6 columns"),
        (["--ignore", "a,b,c,d,e"], "two or more"),
        (["--from-line", 999, "-o", "other.csv"], "no row from line 999"),
    ],
)
def test_bad_requests_change_nothing(cli, tmp_path, arguments, message):
    for name in ("in.csv", "other.csv"):
        (tmp_path / name).write_text("".join(lines()))
    run = cli("track", "in.csv", *arguments)
    assert (run.status, run.out) == (1, "")
    assert message in run.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["".join(lines())] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_live_pipe_is_answered_row_by_row_and_a_signal_keeps_the_state(expected):
    command = [sys.executable, "-m", "rankfold", "track", "--state", "state.npz"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        process.stdin.write("".join(lines()[:70]))
        answers = [process.stdout.readline() for _ in range(70)]
        for line in lines()[70:80]:
            process.stdin.write(line)
            answers.append(process.stdout.readline())
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) != 0
    assert read(io.StringIO("".join(answers)))["score"].to_numpy() == pytest.approx(expected[0][:79], rel=1e-3)
    assert rf.StreamingPCA.load("state.npz").n_samples_seen_ == 79


def test_a_restart_adds_to_an_output_whose_header_was_marked_as_text(cli):
    TABLE.rename(columns={"a": "-log10(p)"}).to_csv("t.csv", index=False)
    for _ in range(2):
        assert cli("track", "t.csv", "--state", "s.npz", "-o", "out.csv").status == 0
    assert pd.read_csv("out.csv", dtype=str)["id"].tolist() == 2 * TABLE["id"].tolist()
