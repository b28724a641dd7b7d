"""Each format is read as its writer meant it, or refused with the cause."""

import gc
import gzip
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal
from support.everyday import readings, star_log, with_gaps

from rankfold.errors import InputError
from rankfold.io import streams
from rankfold.io.frames import write_frame
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader
from rankfold.io.tables import read_table


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **options):
    return pl.concat(RatingsReader(path, ReadOptions(**options)).batches())


def parts(*names):
    """A rating in each file, whose value is the file's place in `names`."""
    for at, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame({"user": f"u{at}", "item": "x", "rating": float(at)}).write_parquet(name)


def test_parts_come_in_natural_order_whatever_their_suffix():
    parts("t/000001_0", "t/day=9/a.parquet.gzip", "t/day=10/a.pq", *(f"t/part.{k}.parquet" for k in (2, 9, 10)), "last")
    Path("t/z.parquet.gz").write_bytes(gzip.compress(Path("last").read_bytes()))
    parts("t/_temporary/0.parquet", "t/.0.parquet", "t/_metadata")
    assert read("t")["value"].to_list() == list(range(7))


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_links_are_followed_and_no_file_counts_twice():
    parts("t/a.parquet", "elsewhere/b.parquet")
    for link, target in {"t/more": "../elsewhere", "t/loop": ".", "t/0-latest": "a.parquet"}.items():
        Path(link).symlink_to(target)
    assert read("t")["value"].to_list() == [0, 1]
    Path("t/lost").symlink_to("../unmounted")
    with pytest.raises(InputError, match=r"No such file.*lost"):
        read("t")


def test_a_file_that_is_not_read_is_named_once(cli):
    Path("t").mkdir()
    with_gaps(readings(40, 3)).to_parquet("t/a.parquet")
    Path("t/more.csv").write_text("a,b,c\n1,2,3\n")
    assert cli("fill", "t").err.count("not read: more.csv") == 1
    Path("t/more.csv").rename("t/more.parquet")
    assert "more.parquet cannot be read" in cli("fill", "t").err


def test_partition_values_are_decoded():
    items = ["100%", "AC/DC", "Amélie", "Toy Story", "a+b=c"]
    pd.DataFrame({"user": "u", "item": items, "rating": 1.0}).to_parquet("t", partition_cols=["item"])
    assert sorted(read("t")["item"]) == items
    pd.DataFrame({"site": ["n", None], "x": [1.5, 2.5]}).to_parquet("u", partition_cols=["site"])
    assert set(read_table("u").grid.frame["site"]) == {"n", None}


@pytest.mark.parametrize("folder", ["lake", "lake/t", "lake/t/data", "lake/t/data/day=1"])
@pytest.mark.parametrize(
    ("log", "name"),
    [("_delta_log/0.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/0.commit", "Hudi")],
)
def test_a_table_that_keeps_deleted_rows_is_refused_by_name(folder, log, name):
    parts("lake/t/data/day=1/0.parquet", f"lake/t/{log}")
    with pytest.raises(InputError, match=name):
        read(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="finds open files in /proc")
@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.npy", "t.mtx", "t.csv"])
def test_a_file_is_shut_before_it_is_replaced_as_windows_demands(name, cli, monkeypatch):
    write_frame(pl.from_pandas(with_gaps(readings(60, 4))), name)
    replace, still_open = Path.replace, []

    def watched(scratch, target):
        descriptors = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
        still_open.append(target in descriptors or str(target) in Path("/proc/self/maps").read_text())
        return replace(scratch, target)

    monkeypatch.setattr(Path, "replace", watched)
    gc.disable()
    try:
        assert cli("fill", name, "--in-place").status == 0
    finally:
        gc.enable()
    assert still_open == [False]


def log_of(items, encoding):
    Path("t.csv").write_bytes("".join(f"{k},{item},3\n" for k, item in enumerate(items)).encode(encoding))
    return "t.csv"


@pytest.mark.parametrize(
    ("encoding", "items"),
    [
        ("gbk", ["男", "女"]),
        ("gbk", ["iPhone手机", "USB"]),
        ("cp1251", ["Sony", "Мир", "да"]),
        ("euc_kr", ["녹차"]),
        ("cp1253", ["καφές"]),
        ("shift_jis", ["緑茶", "コーヒー"]),
        ("shift_jis", ["山田", "田中", "スズキ"]),
        ("big5", ["台北", "台南"]),
        ("cp1250", ["Kraków", "Wrocław", "Gdańsk"]),
        ("cp1250", ["Dvořák", "Novák"]),
        ("cp1250", ["Pécs", "Győr"]),
        ("cp1250", ["Kovačić", "Horvat"]),
        ("cp1254", ["çay", "yoğurt", "şeker"]),
    ],
)
def test_another_script_is_not_taken_for_windows_1252(encoding, items):
    with pytest.raises(InputError, match="--encoding"):
        read(log_of(items, encoding))
    assert read("t.csv", encoding=encoding)["item"].to_list() == items


def test_an_ordinal_sign_may_stand_before_a_capital():
    items = ["Temperatura (ºC)", "70 ºF", "2ºB", "1ªA"]
    assert read(log_of(items, "cp1252"))["item"].to_list() == items


@pytest.mark.parametrize(
    "item",
    ["é", "São João ação", "Jyväskylä ää Hyvää Töölö", "Þórður", "Größe", "€€€", "9\xa0€", "µg/m³", "«\xa0été\xa0»"],
)
def test_western_text_is_windows_1252(item):
    assert read(log_of(["plain", item], "cp1252"))["item"].to_list() == ["plain", item]


@pytest.mark.parametrize("item", ["rock’n’roll", "µg·m-3", "“A” and “B”", "a–b–c", "°C", "“Œuvre”", "“so…”"])
def test_western_symbols_are_no_double_bytes(item):
    assert read(log_of(["plain", item], "cp1252"))["item"].to_list() == ["plain", item]


def test_one_stray_byte_does_not_garble_utf_8():
    Path("t.csv").write_bytes("1,Amélie,3\n2,Léon,4\n".encode() + b"3,caf\xe9,5\n")
    with pytest.raises(InputError, match="line 1 would read 'AmÃ©lie'"):
        read("t.csv")


def test_a_merged_cell_holds_for_all_its_rows_and_nothing_is_hidden_under_it(cli):
    values = readings(12, 2).to_numpy()
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("B1:E1", "A title")
        sheet.write_row("B2", ["site", "dose", "a", "b"])
        sheet.merge_range("B9:E9", "Second week")
        for row, cells in zip([*range(2, 8), *range(9, 15)], values, strict=True):
            sheet.write_row(row, 3, cells)
        for cells, value in {"B3:B8": "north", "B10:B15": "south", "C3:C5": 10, "C6:C8": 55.5, "C10:C13": 20}.items():
            sheet.merge_range(cells, value)
        sheet.merge_range("C14:C15", "", book.add_format())
    table = read_table("t.xlsx")
    assert table.label(0).to_list() == ["north"] * 6 + ["south"] * 6
    assert_array_equal(table.values, np.c_[np.repeat([10, 55.5, 20, np.nan], [3, 3, 4, 2]), values])
    assert cli("fill", "t.xlsx", "-o", "out.xlsx").status == 0
    stored = pl.read_excel("out.xlsx", has_header=False, infer_schema_length=0).to_series(1)
    assert (stored.is_not_null().arg_true() + 1).to_list() == [2, 3, 6, 10, 14]


def matrix(kind, *entries):
    sizes = f"{len(entries)} 1" + f" {len(entries)}" * ("coordinate" in kind)
    Path("t.mtx").write_text("\n".join([f"%%MatrixMarket matrix {kind} general", "% Dated", sizes, *entries]))
    return "t.mtx"


def test_fortran_exponents():
    assert read(matrix("coordinate real", "1 1 1.5D+02", " 2  1 -2.5d-1 "))["value"].to_list() == [150, -0.25]
    assert read(matrix("array real", "1.D1", ".5E1"))["value"].to_list() == [10, 5]


@pytest.mark.parametrize(
    ("field", "value"), [("real", "1,5"), ("real", "1.5+102"), ("real", "1.5 2"), ("real", "0x10"), ("integer", "1.5")]
)
def test_a_matrix_market_value_is_not_cut_short(field, value):
    with pytest.raises(InputError, match="line 5 holds"):
        read(matrix(f"coordinate {field}", "1 1 7", f"2 1 {value}"))


LIVE = ["=1+1", '=HYPERLINK("http://example.org","x")', "+A1", "-2+3", "@SUM(A1)", "+cmd|' /C calc'!A0", "-=x"]
INERT = ["-1", "+447700900123", "-1.5e3", "@ann", "@ann.b@example.org", "a=b", "-", "=", "'tis"]


@pytest.mark.parametrize("ids", [LIVE + INERT, ["=1+1", "-1"]])
def test_a_formula_is_written_as_text_and_read_back_as_it_was(ids, monkeypatch):
    monkeypatch.setattr(streams, "FIRST_BYTES", 2000)
    monkeypatch.setattr("rankfold.io.ratings.ENCODING_BYTES", 2000)
    with pytest.warns(UserWarning, match="formula"):
        write_frame(pl.DataFrame({"user": "u", "item": ids * 300, "rating": 1, "=x": 0}), "t.csv")
    written = pl.read_csv("t.csv", infer_schema=False)
    assert written.columns[-1] == "'=x"
    assert written["item"].to_list() == ["'" * (item in LIVE) + item for item in ids] * 300
    assert read("t.csv")["item"].to_list() == ids * 300


def test_a_list_says_that_it_marked_a_formula_and_can_be_excluded(cli):
    star_log(40, 20).replace({"f1": "=1+1"}).to_csv("log.csv", index=False)
    cli("fit", "log.csv", "-o", "m.npz")
    assert cli("recommend", "m.npz", "-n", 20, "-o", "top.csv").err.count("formula") == 1
    assert "'=1+1" in Path("top.csv").read_text()
    rest = cli("recommend", "m.npz", "-n", 20, "--exclude", "top.csv")
    assert (rest.status, "1+1" in rest.out) == (0, False)
