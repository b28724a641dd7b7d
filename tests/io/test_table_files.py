"""Tables: every way of saving one reads the same, and writing changes only the chosen cells."""

import gzip
import zipfile
from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.io
import xlsxwriter
from numpy.testing import assert_array_equal

from rankfold.errors import InputError
from rankfold.io import streams
from rankfold.io.frames import write_frame
from rankfold.io.options import ReadOptions
from rankfold.io.tables import read_table

VALUES = np.array([[1234.5, 2], [np.nan, -3.25], [0.5, 4], [7, 8.5]])
# Each form is a text with @ for its gap, the gap's spelling, and the spelling of its fill.
CLEAN = "name,a,b\nZoë,1234.5,2\nx,@,-3.25\ny,0.5,4\nz,7,8.5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": (CLEAN, "", "12.8"),
    "semicolons and decimal commas": (GERMAN, "", "12,8"),
    "tabs and decimal commas": (GERMAN.replace(";", "\t"), "NA", "12,8"),
    "pipes": (CLEAN.replace(",", "|"), "null", "12.8"),
    "double colons": (CLEAN.replace(",", "::"), "?", "12.8"),
    "single spaces": (CLEAN.replace(",", " "), "", "12.8"),
    "aligned": (
        "name      a     b\nZoë  1234.5     2\nx@ -3.25 \ny       0.5     4\nz         7   8.5\n",
        "       NaN",
        "      12.8",
    ),
    "windows": (CLEAN.replace("\n", "\r\n"), "#N/A", "12.8"),
    "old mac": (CLEAN.replace("\n", "\r"), "-", "12.8"),
    "no last line end": (CLEAN[:-1], "n/a", "12.8"),
    "no header": (CLEAN.partition("\n")[2], "", "12.8"),
    "title": ("Survey, spring 2024\n\n" + CLEAN, "", "12.8"),
    "padded title": ("Survey;;\nRows;4;\n;;\n" + GERMAN, "", "12,8"),
    "comments": ("# made by hand\n# 4 rows\n" + CLEAN, "", "12.8"),
    "separator line": ("sep=;\n" + GERMAN, "", "12,8"),
    "groups and units": (",size,size\n" + CLEAN.replace("b\n", "b\n,mm,kg\n"), "", "12.8"),
    "dashes for units": (CLEAN.replace("b\n", "b\n,-,-\n"), "", "12.8"),
    "empty rows": (CLEAN.replace("y,", "\n,,\n  \ny,") + ",,\n\n", "", "12.8"),
    "totals and source": (CLEAN + "Total,1242,11.25\n\nSource: the lab\n", "", "12.8"),
    "trailing separators": (CLEAN.replace("\n", ",,\n"), "", "12.8"),
    "padding": (CLEAN.replace(",", ", "), "", "12.8"),
    "quoted text": (CLEAN.replace("x,", '"x, ""the""\nsecond",').replace("y,", '5" y,'), "", "12.8"),
    "all quoted": ('"name","a","b"\n"Zoë","1234.5","2"\n"x",@,"-3.25"\n"y","0.5","4"\n"z","7","8.5"\n', '""', '"12.8"'),
    "quoted decimal commas": ('name,a,b\nZoë,"1234,5",2\nx,@,"-3,25"\ny,"0,5",4\nz,7,"8,5"\n', "", '"12,8"'),
    "thousands commas": (CLEAN.replace("1234.5", '"1,234.5"'), "", "12.8"),
    "thousands points": (GERMAN.replace("1234,5", "1.234,5"), "", "12,8"),
    "typography": (GERMAN.replace("1234", "1\u00a0234").replace("-", "−"), "", "12,8"),
    "header as R writes it": (CLEAN.replace("name,", ""), "NA", "12.8"),
    "years as names": (CLEAN.replace("a,b", "2001,2002"), "..", "12.8"),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def filled(table, path):
    table.write(path, np.full(table.values.shape, 12.75))
    return path


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_the_same_and_only_its_gap_changes(form, saved, tmp_path):
    text, gap, new = FORMS[form]
    table = read_table(saved(text.replace("@", gap)))
    assert_array_equal(table.values, VALUES)
    assert filled(table, tmp_path / "out.csv").read_bytes().decode() == text.replace("@", new)


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("cp1252", ""), ("utf-16-le", "\ufeff")],
)
def test_the_encoding_is_found_and_kept(encoding, mark, saved, tmp_path):
    text = mark + CLEAN.replace("x,", "€5,")
    table = read_table(saved(gzip.compress(text.replace("@", "").encode(encoding)), "table.csv.gz"))
    assert (table.grid.names[0], table.label(0).to_list()[:2]) == ("name", ["Zoë", "€5"])
    written = gzip.decompress(filled(table, tmp_path / "out.csv.gz").read_bytes())
    assert written == text.replace("@", "12.8").encode(encoding)


def test_an_accent_far_into_a_file_settles_its_encoding(saved, monkeypatch):
    monkeypatch.setattr(streams, "FIRST_BYTES", 100)
    table = read_table(saved(("name,a\n" + "x,1.5\n" * 99 + "Zoë,2\n").encode("cp1252")))
    assert table.label(0)[-1] == "Zoë"


def test_big_endian_utf_16(saved):
    text = "\ufeff" + CLEAN.replace("@", "")
    assert_array_equal(read_table(saved(text.encode("utf-16-be"))).values, VALUES)


@pytest.mark.parametrize("form", ["semicolons and decimal commas", "thousands points", "aligned", "title"])
def test_cutting_the_work_into_blocks_changes_nothing(form, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("rankfold.io.numbers._BLOCK_CELLS", 2)
    monkeypatch.setattr("rankfold.io.grids._CHUNK_CELLS", 5)
    test_each_form_reads_the_same_and_only_its_gap_changes(form, saved, tmp_path)


@pytest.mark.parametrize("size", [7, 64, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_blocks_may_end_anywhere(size, encoding, saved, tmp_path, monkeypatch):
    labels = [f'say ""hi""\nto {k},\nplease' if k % 9 == 0 else f"row {k}" for k in range(150)] + ["ë" * 3]
    text = "name,a,b\r\n" + "".join(f'"{label}",{k * k % 17}.5,{k % 5}\r\n' for k, label in enumerate(labels))
    whole = read_table(path := saved(text.encode(encoding)))
    monkeypatch.setattr(streams, "FIRST_BYTES", 1500)
    monkeypatch.setattr(streams, "BLOCK_BYTES", size)
    table = read_table(path, ReadOptions(encoding=encoding if size < 1000 else None))
    assert table.label(0).to_list() == [label.replace('""', '"') for label in labels]
    assert_array_equal(table.values, whole.values)
    assert filled(table, tmp_path / "out.csv").read_bytes() == path.read_bytes()


def test_a_code_is_found_in_a_float32_column(tmp_path):
    values = np.random.default_rng(0).uniform(1, 5, (60, 2)).astype(np.float32)
    values[[3, 9], 0] = -99.9
    pl.DataFrame(values, ["a", "b"]).write_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r"--missing=-99\.9 "):
        read_table(path)
    for code in ("-99.9", "a=-99.9"):
        assert np.isnan(read_table(path, ReadOptions(missing=(code,))).values).sum() == 2
    assert_array_equal(read_table(path, ReadOptions(keep=("-99.9",))).values, values)


def test_flags_override_what_is_found(saved):
    path = saved("Отчёт\n10#20\n1.234#ND\n2.500#3\n".encode("cp1251"))
    options = ReadOptions(separator="#", decimal=",", encoding="cp1251", skip=1, header=True, missing=("nd",))
    table = read_table(path, options)
    assert table.names == ["10", "20"]
    assert_array_equal(table.values, [[1234, np.nan], [2500, 3]])


def test_a_cell_that_reads_either_way_follows_the_rest_of_the_file(saved):
    assert_array_equal(read_table(saved("a;b\n1,234;0,5\n2,345;1\n")).values[:, 0], [1.234, 2.345])
    assert_array_equal(read_table(saved("a;b\n1,234;0.5\n2,345;1\n")).values[:, 0], [1234, 2345])
    assert_array_equal(read_table(saved("a;b\n1.234;0,5\n987;1\n")).values[:, 0], [1234, 987])


@pytest.mark.parametrize("names", [range(4), [400.5, 402, 403.5, 405, 407, 409]])
def test_numbers_in_order_above_numbers_that_are_not_are_names(names, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, len(names))), columns=names)
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert_array_equal(read_table(tmp_path / "t.csv").values, frame)


def test_numpy_text_with_a_commented_header(tmp_path):
    np.savetxt(tmp_path / "t.txt", VALUES, header="a b")
    table = read_table(tmp_path / "t.txt")
    assert table.names == ["a", "b"]
    assert_array_equal(table.values, VALUES)


def test_labels_are_not_measurements(tmp_path):
    rng, n = np.random.default_rng(0), 30
    labels = {
        "": np.arange(n),
        "PatientID": rng.integers(0, 9999, n),
        "code": [f"{k:03}" for k in rng.integers(0, 200, n)],
        "visit": np.tile(np.arange(15), 2),
        "shuffled": rng.permutation(n) + 500,
        "seen": 20240101 + rng.integers(0, 28, n),
        "logged": 1_700_000_000 + np.cumsum(rng.integers(1, 99, n)),
        "Time (s)": np.cumsum(rng.random(n)),
        "site": rng.choice(["a", "b"], n),
    }
    measured = {name: rng.normal(size=n) for name in ("T", "NO", "humid", "UV index")} | {"count": rng.poisson(4, n)}
    pd.DataFrame(labels | measured).to_csv(path := tmp_path / "t.csv", index=False)
    assert read_table(path).names == list(measured)
    assert read_table(path, use=["VISIT"], ignore=["T,11"]).names == ["visit", "humid", "UV index", "count"]


def column_with(code, count, low=0.0, high=50.0):
    values = np.random.default_rng(0).uniform(low, high, 200).round(1)
    values[10 : 10 + count] = code
    return "a,b\n" + "".join(f"{value},{k % 7}\n" for k, value in enumerate(values))


@pytest.mark.parametrize(
    ("code", "count", "low", "high"),
    [(-200, 9, 0, 1500), (-9999, 1, -30, 30), (999, 1, 0, 100), (-99.9, 2, 0, 400), (-1, 9, 18, 90), (1e20, 1, 0, 1)],
)
def test_a_code_for_missing_stops_the_reading_until_a_flag_settles_it(code, count, low, high, saved):
    path, text = saved(column_with(code, count, low, high)), str(code)
    with pytest.raises(InputError) as refusal:
        read_table(path)
    assert all(part in str(refusal.value) for part in ("line 12, column 'a'", f"--missing={text}", f"--keep={text}"))
    assert np.isnan(read_table(path, ReadOptions(missing=(text,))).values).sum() == count
    assert np.sum(read_table(path, ReadOptions(keep=(text,))).values == code) == count


@pytest.mark.parametrize(
    ("value", "count", "low", "high"),
    [(0, 40, 30, 35), (99, 5, 0, 98), (-1, 5, -0.9, 9), (100, 30, 40, 99), (731, 1, 0, 9)],
)
def test_zeros_limits_and_lone_outliers_are_data(value, count, low, high, saved):
    assert np.sum(read_table(saved(column_with(value, count, low, high))).values[:, 0] == value) >= count


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "has nothing"),
        ("a,b\n", "no rows of data"),
        ("a,b\n,\nNA,NA\n", "no column of measurements|no rows of data"),
        ("a,b\nx,y\nz,w\n", "no column of measurements"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n9,1,2\n", "line 3 has 2 fields, but the header has 3"),
        ("1,2\n3,4\n5,6\n7,8,9\n", "line 4 has 3 fields"),
        ("a,b\n1,5,2\n3,5,4\n", "line 2 has 3 fields"),
        ('n,a\n"x\ny",1\nz,2\nw,oops\n', "line 5, column 'a' holds 'oops' among numbers"),
        ("a,b\n" + "ND,1\n" * 9 + "".join(f"{k}.5,2\n" for k in range(6)), "holds 'ND' among numbers"),
        ("a,b\n1,2\n3,-inf\n", "line 3, column 'b' holds infinity"),
        ("a,b\n1,2\n3,1e999\n", "line 3, column 'b' holds infinity"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3 opens a quote"),
        ("a\tb\n1,234\t5\n2\t6\n", "line 2, column 'a' holds '1,234'.*--decimal"),
        (bytes(range(256)) * 9, "is not text"),
        (gzip.compress(b"a,b\n1,2\n" * 99)[:-9], "damaged gzip"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_input_is_refused_naming_the_place(content, message, saved):
    with pytest.raises(InputError, match=message):
        read_table(saved(content))


def test_fills_are_rounded_to_their_columns(saved, tmp_path):
    table = read_table(saved("count,grade,fine,full\n1000,1,0.1234,0.1234567890123456\n5000,5,9.5,2\n,,,\n3,3,3,3\n"))
    table.with_spacers().write(tmp_path / "out.csv", np.full((4, 4), 10 / 3))
    assert (tmp_path / "out.csv").read_text().splitlines()[3] == "3,3,3.3333,3.3333333333333335"


def test_a_workbook_keeps_everything_but_its_gaps(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        book.add_worksheet("Read me").write(0, 0, "Cover")
        sheet = book.add_worksheet("Data")
        sheet.write(0, 1, "Title")
        for at, row in enumerate(
            [["name", "a", "b"], ["p", 1 / 3, 1e-12], ["q", None, 2], ["r", 5, "NA"], ["s", 6]], 2
        ):
            sheet.write_row(at, 1, row)
        sheet.write_formula(6, 3, "=C7+1", book.add_format({"bold": True}), 7)
        sheet.write_string(3, 1, "=1+1")
        (chart := book.add_chart({"type": "line"})).add_series({"values": "=Data!$C$4:$C$7"})
        sheet.insert_chart("G2", chart)
    table = read_table(path)
    assert_array_equal(table.values, [[1 / 3, 1e-12], [np.nan, 2], [5, np.nan], [6, 7]])
    again = read_table(out := filled(table, tmp_path / "out.xlsx"))
    assert_array_equal(again.values, np.nan_to_num(table.values, nan=12.75))
    assert again.label(0).to_list() == ["=1+1", "q", "r", "s"]
    with zipfile.ZipFile(path) as before, zipfile.ZipFile(out) as after:
        changed = {name for name in before.namelist() if before.read(name) != after.read(name)}
        assert changed <= {"xl/worksheets/sheet2.xml", "xl/workbook.xml"}
        assert b"<f>C7+1</f><v>7</v>" in after.read("xl/worksheets/sheet2.xml")
    with pytest.raises(InputError, match=r"no sheet 'x'\. Give --sheet one of: Read me, Data"):
        read_table(path, ReadOptions(sheet="x"))


def test_text_stays_text_in_a_new_workbook(tmp_path):
    texts = ["=cmd|'/c calc'!A1", "{=1}", "https://example.org", "007"]
    write_frame(pl.DataFrame({"=name": texts, "long": [2**60 + 1] * 4}), path := tmp_path / "new.xlsx")
    assert pl.read_excel(path).to_dict(as_series=False) == {"=name": texts, "long": [str(2**60 + 1)] * 4}
    with zipfile.ZipFile(path) as book:
        assert not any(tag in book.read("xl/worksheets/sheet1.xml") for tag in (b"<f", b"<hyperlink"))


def test_parquet_keeps_its_types_and_its_index(tmp_path):
    frame = pd.DataFrame(
        {
            "a": np.float32([1.5, np.nan, 2]),
            "big": pd.array([1, None, 9000], "Int64"),
        },
        index=pd.Index(["x", "y", "z"], name="name"),
    ).assign(day=pd.to_datetime(["2024-01-01"] * 3), month=pd.period_range("2024-01", periods=3, freq="M"))
    frame.to_parquet(tmp_path / "t.parquet")
    result = pd.read_parquet(filled(read_table(tmp_path / "t.parquet"), tmp_path / "out.parquet"))
    assert result.index.equals(frame.index)
    assert result[["day", "month"]].equals(frame[["day", "month"]])
    assert read_table(tmp_path / "t.parquet").label(3).dtype == pl.Int64
    assert (result["a"].dtype, result["big"].dtype.kind) == (np.float32, "i")
    assert result.loc[["y", "z"], ["a", "big"]].to_numpy().tolist() == [[12.75, 13], [2, 9000]]


def test_times_in_parquet_keep_their_units(tmp_path):
    frame = pd.DataFrame(
        {"x": [1.5, None], "wait": pd.to_timedelta([1, 2], "s").as_unit("s"), "at": [time(9), time(5)]}
    )
    frame.to_parquet(tmp_path / "t.parquet")
    result = pd.read_parquet(filled(read_table(tmp_path / "t.parquet"), tmp_path / "out.parquet"))
    assert (result[["wait", "at"]] == frame[["wait", "at"]]).all(axis=None)


def test_whole_numbers_in_parquet_widen_only_where_they_are_amounts(tmp_path):
    pd.DataFrame({"grade": pd.array([1, None, 5], "Int8")}).to_parquet(tmp_path / "t.parquet")
    for kinds, expected in ((None, 13), (["grade=amount"], 12.75)):
        table = read_table(tmp_path / "t.parquet", mixed=True, kinds=kinds)
        assert pd.read_parquet(filled(table, tmp_path / "out.parquet"))["grade"].tolist() == [1, expected, 5]


def test_an_array_keeps_its_shape_and_type(tmp_path):
    cube = np.asfortranarray(np.random.default_rng(0).normal(size=(4, 3, 2)).astype(">f4"))
    cube[1, 2, 0] = np.nan
    np.save(tmp_path / "cube.npy", cube)
    result = np.load(filled(read_table(tmp_path / "cube.npy"), tmp_path / "out.npy"))
    assert result.dtype == cube.dtype
    assert_array_equal(result, np.nan_to_num(cube, nan=12.75))


def test_in_matrix_market_an_absent_cell_is_a_gap_and_a_stored_zero_is_not(saved, tmp_path):
    head = "%%MatrixMarket matrix coordinate real symmetric\n"
    table = read_table(saved(head + "2 2 2\n1 1 0\n2 1 0.25\n", "m.mtx"))
    assert_array_equal(scipy.io.mmread(filled(table, tmp_path / "out.mtx")).toarray(), [[0, 0.25], [0.25, 12.75]])
    with pytest.raises(InputError, match="row 1, column 1 is given twice"):
        read_table(saved(head + "2 2 2\n1 1 3\n1 1 4\n", "m.mtx"))


@pytest.mark.parametrize("suffix", [".tsv", ".xlsx", ".parquet", ".csv.gz"])
def test_the_suffix_names_the_format_written(suffix, saved, tmp_path):
    again = read_table(filled(read_table(saved(GERMAN.replace("@", ""))), tmp_path / f"out{suffix}"))
    assert_array_equal(again.values, np.nan_to_num(VALUES, nan=12.8))
    assert again.label(0).to_list() == ["Zoë", "x", "y", "z"]
    assert suffix != ".tsv" or again.dialect.separator == "\t"


def test_labels_are_never_dropped_to_fit_a_format(saved, tmp_path):
    with pytest.raises(InputError, match="'name' would be lost"):
        filled(read_table(saved(CLEAN.replace("@", ""))), tmp_path / "out.npy")
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]
