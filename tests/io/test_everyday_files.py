"""Lab sheets, surveys, sensor logs and ratings exports, with what people leave in them."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from numpy.testing import assert_allclose, assert_array_equal
from support.files import timeline_of

from rankfold.errors import InputError
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader, read_ratings
from rankfold.io.tables import read_table
from rankfold.schema.logs import read_whole

LAB = (np.random.default_rng(0).lognormal(0, 0.3, (30, 1)) * [40, 12, 3]).round(2)
HEADER, SAMPLES = "Sample,Ca,Mg,K", [f"W-{k},{a},{b},{c}" for k, (a, b, c) in enumerate(LAB)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*lines, name="t.csv"):
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def answers(n=150):
    rng = np.random.default_rng(1)
    whole = (3 + rng.normal(size=(n, 1)) * rng.uniform(0.5, 1.2, 8) + 0.6 * rng.normal(size=(n, 8))).round().clip(1, 5)
    return pd.DataFrame(whole.astype(int), columns=[f"Q{k}" for k in range(1, 9)])


@pytest.mark.parametrize(
    "lines",
    [
        [*SAMPLES, ",,,", "Mean,41,12,3", "SD,9,,1", "Min,20,6,1.5", "n,30,30,30"],
        [*SAMPLES, "Min,20,6,1.5", "Max,59,,4.4", "Median,41,12,3"],
        ["LOD,0.01,,0.1", *SAMPLES],
        [*SAMPLES[:15], "Subtotal,600,,45", *SAMPLES[15:]],
        [*SAMPLES[:15], HEADER, *SAMPLES[15:]],
        [*SAMPLES, f",{LAB[:, 0].sum():.2f},{LAB[:, 1].sum():.2f},"],
    ],
)
def test_summary_rows_are_neither_learned_from_nor_filled(lines, cli):
    assert_array_equal(read_table(saved(HEADER, *lines)).values, LAB)
    assert cli("fill", "t.csv", "-o", "-").out == Path("t.csv").read_text()


@pytest.mark.parametrize(
    ("ending", "n_rows"),
    [(["SD,41,12,3"], 31), (["Max,9,4,1", "Total,900,400,90"], 31), (["Total,9,4,1", "men,4,2,1"] * 20, 70)],
)
def test_rows_that_only_sound_like_summaries_are_data(ending, n_rows):
    assert len(read_table(saved(HEADER, *SAMPLES, *ending)).values) == n_rows


def test_ids_with_gaps_are_not_invented():
    frame = pd.DataFrame({"Lab No": 24000 + 3 * np.arange(30), "Barcode": LAB[:, 0] // 1e-9, "line": np.arange(30)})
    frame.loc[[4, 9]] = np.nan
    frame.assign(NO=LAB[:, 0].round(), patient=np.arange(30) % 2, sample=LAB[:, 1]).to_csv("t.csv", index=False)
    assert read_table("t.csv").names == ["NO", "patient", "sample"]


def test_a_detection_limit_is_not_offered_as_a_gap():
    with pytest.raises(InputError, match=r"line 32, column 'K' holds '<0.5', a limit"):
        read_table(saved(HEADER, *SAMPLES, "W-x,9,3,<0.5"))


def test_percentages_are_filled_as_written_and_stay_within_100(cli):
    rows = [f"s{k},{k}.5,{2 * k + 1}%,{2 * k + 1}" for k in np.random.default_rng(0).permutation(50)]
    run = cli("fill", saved("school,hours spent,passed,read (%)", *rows, "mid,20.5,,41", "top,70.5,,"), "-o", "-")
    *kept, mid, top = run.out.splitlines()[1:]
    assert (kept, top) == (rows, "top,70.5,100%,100")
    assert float(re.fullmatch(r"mid,20.5,(.*)%,41", mid)[1]) == pytest.approx(41, abs=1)


def test_percentages_are_data_unless_they_stand_above_plain_numbers():
    assert read_table(saved("a;1,5 %;3 %", "b;2,5 %;9 %", "c;0,5 %;7 %")).values[0].tolist() == [1.5, 3]
    assert read_table(saved("Sample,5%,50%,95%", *SAMPLES)).names == ["5%", "50%", "95%"]


@pytest.mark.parametrize("codes", [(9,), (8, 9), (98, 99), (-8, -9)])
def test_survey_codes_are_not_taken_for_answers(codes):
    frame = answers()
    frame.iloc[:12, 2] = codes * (12 // len(codes))
    frame.to_csv("t.csv", index=False)
    for known in range(len(codes)):  # each is named in its turn
        with pytest.raises(InputError, match=f"--missing={codes[::-1][known]} "):
            read_table("t.csv", ReadOptions(missing=tuple(map(str, codes[::-1][:known]))))


def test_a_code_is_a_gap_only_in_the_columns_that_use_it(cli):
    frame = answers().assign(schooling=np.random.default_rng(0).integers(5, 18, 150))
    frame.iloc[:6, [0, 2]] = 9
    frame.to_csv("t.csv", index=False)
    for command in ("fill", "track"):
        assert "--missing=1,3=9 " in cli(command, "t.csv", "-o", "-").err
        filled = pd.read_csv(io.StringIO(cli(command, "t.csv", "-o", "-", "--missing", "Q1,3=9").out))
        assert_array_equal(filled["schooling"], frame["schooling"])
        assert filled[["Q1", "Q3"]].max().max() < 7


def test_separate_leaves_valid_answers_and_finds_a_slip(cli):
    frame = answers()
    frame.iloc[7, 3] = 44
    frame.to_csv("t.csv", index=False)
    assert cli("separate", "t.csv").status == 0
    assert pd.read_csv("t.suspects.csv")[["row", "column"]].to_numpy().tolist() == [[8, "Q4"]]


def workbook(formula, stored, rows=range(30)):
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 1, ["Ca", "Mg", "both"])
        for at, (a, b, _) in enumerate(LAB):
            sheet.write_row(at + 1, 1, [a if at != 3 else None, b, a + b])
            if at in rows:
                sheet.write_formula(at + 1, 3, formula.format(at + 2), None, stored(a * (at != 3) + b))
    return "t.xlsx"


def test_a_column_of_formulas_follows_the_others():
    assert read_table(workbook("=B{0}+C{0}", float)).names == ["Ca", "Mg"]
    assert read_table("t.xlsx", use=["both"]).names == ["Ca", "Mg", "both"]
    assert read_table(workbook("=Raw!B{0}", float)).names == ["Ca", "Mg", "both"]


def test_a_formula_that_was_never_calculated_is_not_replaced(cli):
    run = cli("fill", workbook("=B{0}+C{0}", lambda _: "", rows=[5]))
    assert "cell D7 holds a formula" in run.err
    assert not Path("t.filled.xlsx").exists()


def log(steps, sites, jitter=0):
    step, site = (part.ravel() for part in np.meshgrid(steps, range(len(sites)), indexing="ij"))
    seconds = 600 * step + np.random.default_rng(0).integers(jitter + 1, size=len(step))
    when = (pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds, "s")).astype(str)
    return pd.DataFrame({"stamp": when, "site": np.array(sites)[site], "x": np.sin(step / 9 + 2 * site)}), seconds


@pytest.mark.parametrize(
    ("steps", "sites", "jitter"),
    [
        (np.random.default_rng(0).permutation(np.r_[:100, :20]), ["N"], 0),
        (np.r_[:100, :20], ["N", "S", "E"], 0),
        (np.arange(100), ["N", "S", "E"], 300),
        (np.arange(100), [101, 205, 330], 0),
    ],
)
def test_times_and_sites_are_found_in_untidy_logs(steps, sites, jitter):
    frame, seconds = log(steps, sites, jitter)
    frame.to_csv("t.csv", index=False)
    found = timeline_of(read_table("t.csv"))
    assert_allclose(found.times - found.times[0], seconds - seconds[0])
    assert found.group_names == ["site"] * (len(sites) > 1)


def test_a_status_does_not_split_a_series_and_a_blank_time_does_not_hide_it():
    rng = np.random.default_rng(0)
    frame, seconds = log(rng.permutation(100), ["N"])
    frame.loc[0, "stamp"] = ""
    frame.assign(status=rng.choice(["ok", "warm"], 100)).to_csv("t.csv", index=False)
    found = timeline_of(read_table("t.csv"))
    assert found.groups is None
    assert_allclose(np.diff(found.times[1:]), np.diff(seconds[1:]))


def test_titles_that_end_in_a_number_do_not_make_spaces_the_separator():
    pairs = RatingsReader(saved("user,item", "ann,Alien 3", "bob,Apollo 13", "cy,Rocky 2"), pairs=True)
    assert pl.concat(pairs.batches())["item"].to_list() == ["Alien 3", "Apollo 13", "Rocky 2"]


@pytest.mark.parametrize(
    ("header", "new", "old"),
    [
        (["user,item,rating,rated_at"], "2024-06-01 10:00", "2020-01-01 09:00"),
        (["user,item,rating,date"], "01/13/2024", "12/01/2020"),
        ([], 1700000000, 900000000),
    ],
)
def test_the_newest_rating_counts_whatever_the_order_of_the_rows(header, new, old, cli):
    lines = [f"u{u},i{i},{value},{time}" for value, time in ((5, new), (1, old)) for u in range(6) for i in range(6)]
    assert "the latest by" in cli("fit", saved(*header, *lines), "-o", "m.npz").err
    run = cli("predict", "m.npz", saved("user,item", "u1,i2", name="p.csv"))
    assert pd.read_csv(io.StringIO(run.out))["prediction"].item() == pytest.approx(5)


def test_a_duration_does_not_order_ratings():
    found = read_whole(RatingsReader(saved("user,item,rating,watch time", "a,x,1,900", "a,x,5,30")))
    assert (found.entries.values.tolist(), len(found.entries.times), found.summary.time_name) == ([1, 5], 0, None)


def test_a_code_may_name_the_column_of_ratings():
    path = saved("user,item,stars", "a,x,0", "a,y,5")
    assert read_ratings(path, ReadOptions(missing=("stars=0",))).values.tolist() == [5]


def test_a_new_users_rating_must_be_on_the_scale(cli):
    answers(30).melt(ignore_index=False).to_csv("t.csv", header=False)
    cli("fit", "t.csv", "-o", "m.npz")
    assert "off the model's scale of 1 to 5" in cli("recommend", "m.npz", "--rated", "Q1=50").err


def test_parquet_that_unpacks_to_long_strings_is_refused():
    frame = pl.DataFrame({"user": [f"{k}{'x' * 2**20}" for k in range(24)], "item": 1, "rating": 1.0})
    pq.write_table(frame.to_arrow(), "t.parquet", compression="zstd", write_statistics=False)
    for read in (read_table, read_ratings):
        with pytest.raises(InputError, match="unpacks to over"):
            read("t.parquet")


@pytest.mark.parametrize(
    ("labels", "n_rows"),
    [
        (["Poor", "Good", "Poor", "Average", "Fair"] * 6, 30),
        (["Dissolved"] * 12 + ["Total"] * 6 + ["Suspended"] * 12, 30),
        ([*"aaaaaaaaa", "Average", *"bbbbbbbbb", "Average", *"cccccccccc"], 30),
        ([*"ababababa", "Total", *"ababababa", "Total", *"ababababab"], 30),
    ],
)
def test_a_grade_called_average_is_data_however_rare(labels, n_rows, cli):
    saved(HEADER, *(f"{label},{a},{b},{c}" for label, (a, b, c) in zip(labels, LAB, strict=True)))
    cli("fill", "t.csv", "-o", "t.parquet")
    assert len(pl.read_parquet("t.parquet")) == n_rows


@pytest.mark.parametrize(("source", "target"), [("t.csv", "o.parquet"), ("t.parquet", "o.csv")])
def test_long_whole_numbers_keep_their_digits_in_another_format(source, target, cli):
    orders = 2**60 + np.random.default_rng(0).integers(10**6, size=30)
    frame = pl.DataFrame({"order": orders, "atoms": (LAB[:, 0] * 100).astype(int) * 10**15, "Mg": LAB[:, 1]})
    frame.write_csv("t.csv")
    frame.write_parquet("t.parquet")
    assert read_table(source).names == ["atoms", "Mg"]
    cli("fill", source, "-o", target)
    written = (pl.read_csv if target == "o.csv" else pl.read_parquet)(target)
    assert written["order"].cast(pl.Int64).to_list() == orders.tolist()


@pytest.mark.parametrize("name", ["o.json", "o.xls", "o.csv.bz2"])
def test_text_is_not_written_under_the_suffix_of_another_format(name, cli):
    assert "rankfold writes no" in cli("fill", saved(HEADER, *SAMPLES), "-o", name).err
    assert not Path(name).exists()


def test_text_that_an_instrument_named_xls_keeps_its_name(cli):
    Path(saved(HEADER, *SAMPLES)).rename("t.xls")
    cli("fill", "t.xls")
    assert Path("t.filled.xls").read_text() == Path("t.xls").read_text()
