"""Ratings and pairs: ids stay as typed, and columns are found wherever they are."""

import gzip
from datetime import date, time

import numpy as np
import polars as pl
import pytest

from rankfold.errors import InputError
from rankfold.io import streams
from rankfold.io.formats.text import TextReader
from rankfold.io.frames import write_frame
from rankfold.io.options import ReadOptions
from rankfold.io.ratings import RatingsReader, read_ratings
from rankfold.schema.ids import Numbering
from rankfold.schema.logs import read_whole

ROWS = [("007", "NA", 4.5), ("7", "1e3", 3.0), ("Zoë", "NA", 1.0), ("007", "17", 2.5)]
FRAME = pl.DataFrame(ROWS, ["user", "item", "rating"], orient="row")


def rows_of(path, options=None, **flags):
    found = read_ratings(path, options, **flags)
    assert found.users.is_sorted()
    assert found.users.is_unique().all()
    return list(zip(found.users.gather(found.rows), found.items.gather(found.cols), found.values.tolist(), strict=True))


def read_pairs(path):
    return pl.concat(RatingsReader(path, pairs=True).batches())


def text(header, line, rows=ROWS):
    return header + "".join(line.format(u=u, i=i, v=v, c=str(v).replace(".", ",")) for u, i, v in rows)


FORMS = [
    ("", "{u},{i},{v}\n"),
    ("", "{u}\t{i}\t{v}\t881250949\r\n"),
    ("", "{u}::{i}::{v}::978300760\n"),
    ("", "{u} {i} {v}\n"),
    ("", "{u:>8} {i:>8}  {v}\n"),
    ("", "{u};{i};{c}\n"),
    ("userId,movieId,rating,timestamp\n", "{u}, {i}, {v}, 1\n"),
    ("Export\n\nRATING;Product ID;Customer\n", "{c};{i};{u}\n"),
    (",title,item_id,user_name,user_id,stars\n", '0,"A, B",{i},x,{u},{v}\n'),
    ("who,what,when_date,liking\n", '"{u}","{i}","2024-01-01","{v}"\n'),
]


@pytest.mark.parametrize(("header", "line"), FORMS)
def test_each_form_gives_the_same_ratings(header, line, tmp_path):
    (path := tmp_path / "r.txt").write_bytes(gzip.compress(text(header, line).encode()))
    assert rows_of(path) == ROWS


@pytest.mark.parametrize(("header", "line"), FORMS)
def test_the_quick_path_reads_what_the_careful_one_does(header, line, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [(str(u), str(i), v / 2) for u, i, v in rng.integers(1, 11, (900, 3)).tolist()]
    rows[500:500] = [*ROWS, ("+7", "1", 0.1)]
    (path := tmp_path / "r.txt").write_text(text(header, line, rows[:700]) + "\n" + text("", line, rows[700:]), "utf-8")
    monkeypatch.setattr(streams, "FIRST_BYTES", 600)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 2000)
    quick, parse = [], TextReader._parse_plain
    monkeypatch.setattr(TextReader, "_parse_plain", lambda *given: quick.append(parse(*given)) or quick[-1])
    assert rows_of(path) == rows
    assert any(frame is not None for frame in quick) or ">8" in line or "A, B" in line


@pytest.mark.parametrize("odd", ["007", "00", "+7", "-0", "7.0", "7e0", "7x", "1_0", "٧", str(2**32)])
def test_an_odd_id_among_plain_numbers_stays_as_typed(odd, tmp_path, monkeypatch):
    rows = [(str(k % 50), str(k % 13), 1.0) for k in range(900)]
    rows[400], rows[700] = (odd, "1", 1.0), ("1", odd, 1.0)
    (path := tmp_path / "r.csv").write_text(text("", "{u},{i},{v}\n", rows), "utf-8")
    monkeypatch.setattr(streams, "FIRST_BYTES", 1000)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1000)
    assert rows_of(path) == rows


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("1,2,3\n1,2,3,4,5\n", "line 402 has 3 fields"),
        ("1,2,3,4,5\n", "line 402 has 5 fields"),
        ("1,2,good,4\n", "line 402, column 'rating' holds 'good'"),
        ("1,2,inf,4\n", "line 402, column 'rating' is infinite"),
        (" ,2,3,4\n", "line 402, column 'user' has no user id"),
        ('"1,2,3,4\n', "line 402 opens a quote"),
        ("1,2,-999,4\n", "--missing=-999"),
        ("1,2,-1,4\n" * 3, "--missing=-1 "),
    ],
)
def test_a_bad_line_deep_in_a_file_is_named(bad, message, tmp_path, monkeypatch):
    good = "".join(f"{k},{k % 7},{k % 5 + 1},9\n" for k in range(400))
    (path := tmp_path / "r.csv").write_text("user,item,rating,time\n" + good + bad + good)
    monkeypatch.setattr(streams, "FIRST_BYTES", 1000)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1000)
    with pytest.raises(InputError, match=message):
        read_ratings(path)
    if "--missing" in message:
        assert read_ratings(path, ReadOptions(missing=("-999", "-1"))).n_blank == bad.count("\n")


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_other_formats(suffix, tmp_path):
    write_frame(FRAME.select("rating", "item", "user"), path := tmp_path / f"r{suffix}")
    assert rows_of(path) == ROWS


def test_a_parquet_folder_with_typed_ids_and_partitions(tmp_path):
    for user, items in {"007": [17.0, 3.0], "8": [17.0]}.items():
        (tmp_path / f"user={user}").mkdir()
        pl.DataFrame({"item": items, "rating": 4}).write_parquet(tmp_path / f"user={user}" / "part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert rows_of(tmp_path) == [("007", "17", 4), ("007", "3", 4), ("8", "17", 4)]


def test_matrix_market_ids_are_its_positions(tmp_path):
    (path := tmp_path / "r.mtx").write_text("%%MatrixMarket matrix coordinate real general\n3 90 2\n3 90 0\n1 2 4.5\n")
    assert rows_of(path) == [("3", "90", 0), ("1", "2", 4.5)]


def test_columns_that_cannot_be_told_are_named_by_flag(tmp_path):
    (path := tmp_path / "r.csv").write_text(text("a,b,c,d\n", "1,{v},{i},{u}\n"), "utf-8")
    with pytest.raises(InputError, match="--user COLUMN --item COLUMN --value COLUMN"):
        read_ratings(path)
    assert rows_of(path, user="D", item="3", value="b") == ROWS


@pytest.mark.parametrize(
    "content", ["ann,tea\nbob,rum\n", "Item,User\ntea,ann\nrum,bob\n", "ann\ttea\t5\t99\nbob\trum\t\t98\n"]
)
def test_pairs_with_no_number_to_tell_the_header_by(content, tmp_path):
    (path := tmp_path / "p.csv").write_text(content)
    assert read_pairs(path).rows() == [("ann", "tea"), ("bob", "rum")]


def test_ids_that_start_like_a_header_are_data(tmp_path):
    (path := tmp_path / "p.csv").write_text("user1,item1\nuser2,item2\n")
    assert len(read_pairs(path)) == 2


def test_a_matrix_is_not_taken_for_ratings(tmp_path):
    np.savetxt(path := tmp_path / "m.txt", np.random.default_rng(0).normal(size=(20, 8)))
    with pytest.raises(InputError, match="use `rankfold fill`"):
        read_ratings(path)


def test_numbers_and_texts_in_one_stream_are_numbered_alike():
    parts = [[5, 17, 5], ["17", "05"], ["9", "10"], [2**40, 5], [-1], ["x"], ["16777216"]]
    numbering = Numbering("user", as_text=True)
    codes = np.concatenate([numbering.add(pl.Series(part)) for part in parts])
    (ids, table), texts = numbering.finish(), [str(value) for part in parts for value in part]
    assert (ids.labels[table[codes]].tolist(), len(ids)) == (texts, len(set(texts)))


def test_values_are_float32_only_where_that_is_exact(tmp_path):
    for value, dtype in [(4.5, np.float32), (0.1, np.float64)]:
        (path := tmp_path / "r.csv").write_text(f"1,2,3\n4,5,{value}\n")
        assert read_ratings(path).values.dtype == dtype


def test_a_code_among_float32_ratings_can_be_named(tmp_path):
    values = np.float32([1, 2.5, 4, 5, -99.9] * 6)
    pl.DataFrame({"user": range(30), "item": 1, "rating": values}).write_parquet(path := tmp_path / "log.parquet")
    assert read_ratings(path, ReadOptions(missing=("-99.9",))).n_blank == 6
    assert read_ratings(path, ReadOptions(keep=("-99.9",))).values.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("average_rating,rating,quantity", 2),
        ("avg_rating,stars,num_ratings", 2),
        ("imdb_rating,my_rating,votes", 2),
        ("count,mean_rating,note", 2),
        ("rating,user_rating,quantity", None),
        ("imdb_rating,score,quantity", None),
    ],
)
def test_the_value_is_the_users_own_rating_or_is_asked_for(header, value, tmp_path):
    (path := tmp_path / "r.csv").write_text(f"user,item,{header}\nann,tea,1,2,3\n")
    if value:
        assert rows_of(path) == [("ann", "tea", value)]
    else:
        with pytest.raises(InputError, match="--value COLUMN"):
            rows_of(path)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    "times",
    [
        {"release_date": ["1999-01-01"] * 2, "timestamp": [1_700_000_000, 1_600_000_000]},
        {"watch_time": [30, 90], "rated_at": ["2024-03-01", "2024-01-01"]},
        {"created_at": ["2024-01-01", "2024-02-01"], "updated_at": ["2024-04-01", "2024-03-01"]},
        {"time": ["2:00 PM", "9:00 AM"], "date": ["31/01/2024"] * 2},
        {"review_date": [date(2024, 1, 31)] * 2, "review_time": [time(14), time(9)]},
        {"date": ["2024-03-01", "2024-01-01"], "time": [5.25, 90.5]},
    ],
    ids=",".join,
)
def test_of_several_times_the_ratings_own_decides(times, suffix, tmp_path):
    write_frame(pl.DataFrame({"user": "ann", "item": "tea", "rating": [5, 1]} | times), path := tmp_path / f"r{suffix}")
    entries = read_whole(RatingsReader(path)).entries
    assert entries.values[entries.times.argsort()].tolist() == [1, 5]


@pytest.mark.parametrize(
    ("header", "found"),
    [
        ("row_id,customer,movie,note", ("b", "c")),
        ("col,row,note,remark", ("b", "a")),
        ("user,artist_id,track,note", ("a", "c")),
        ("reviewerName,reviewerID,book_id,isbn", ("b", "c")),
        ("__index_level_0__,reader,work,date", ("b", "c")),
        ("row_id,reader,movie,date", None),
        ("user_name,customer_id,item,note", None),
        ("user,item_name,product_id,note", None),
        ("user,artist_id,title,note", None),
    ],
)
def test_a_row_number_or_a_name_does_not_pass_for_an_id(header, found, tmp_path):
    (path := tmp_path / "r.csv").write_text(f"{header},rating\na,b,c,d,4\n")
    if found:
        assert rows_of(path) == [(*found, 4)]
    else:
        with pytest.raises(InputError, match="Cannot tell which column"):
            rows_of(path)


def test_pairs_that_start_with_a_row_number_are_asked_about(tmp_path):
    (path := tmp_path / "p.csv").write_text("id,reader,work\n1,7,9\n")
    with pytest.raises(InputError, match="Cannot tell which column"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [("{k},{u},{i},4", "234", "counts the rows"), ("{u},{i},17000000{k:02},4", "124", "holds times")],
)
def test_without_a_header_row_numbers_and_times_are_not_fitted(line, flags, message, tmp_path):
    (path := tmp_path / "r.csv").write_text("\n".join(line.format(k=k, u=k // 5, i=k % 5) for k in range(30)))
    with pytest.raises(InputError, match=message):
        rows_of(path)
    assert rows_of(path, **dict(zip(("user", "item", "value"), flags, strict=True)))[7] == ("1", "2", 4)
