"""Sound files in any dialect are read exactly. Of any other, a reader gives a sound result or raises InputError.

Seeded, so a failure repeats.
"""

import gzip
import io
import os
import random
import zipfile

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from rankfold.errors import InputError
from rankfold.io.frames import write_frame
from rankfold.io.options import ReadOptions
from rankfold.io.pieces import TableStream
from rankfold.io.ratings import read_ratings
from rankfold.io.tables import read_table

ROUNDS = int(os.environ.get("RANKFOLD_FUZZ_ROUNDS", "15"))
FRAME = pl.DataFrame({"user": [3.0, 1, 4, 1, 5], "item": [9.0, 2, 6, 5, 3], "value": [0.5, 8, None, 7, 9]})
PIECES = [
    *',;\t |"\n\r#.-\0é\ufeff',
    *("::", '""', "\r\n", "NA", "1", "2.5", "3,5", "1,234", "-1e308", "1e308", "1e-320", "inf", "9" * 30),
    *("id", "date", "year", "month", "user", "Total", "01/02/2024", "2024-13-45", "25:61", "sep=;"),
]


def read_every_way(path):
    """The table's values, or None if it is refused. What is read must be written back with only its gaps changed."""
    try:
        ratings = read_ratings(path)
    except InputError:
        pass
    else:
        assert np.isfinite(ratings.values).all()
        assert len(ratings.values) == len(ratings.rows) == len(ratings.cols) > 0
    try:
        table = read_table(path)
        table.write(path.with_name(f"out{path.suffix}"), np.ones(table.values.shape))
    except InputError:
        return None
    assert not np.isinf(table.values).any()
    if path.suffix == ".csv" and not np.isnan(table.values).any():
        assert path.with_name("out.csv").read_bytes().replace(b"\r", b"\n").split() == path.read_bytes().split()
    return table.values


def random_table(rng):
    """Values with gaps, and their lines of text in a random dialect, the header first."""
    numbers = np.random.default_rng(rng.randrange(1000))
    values = numbers.normal(0, 10 ** rng.randint(1, 4), (rng.randint(8, 70), rng.randint(2, 6))).round(2)
    values[1:][numbers.random(values[1:].shape) < 0.15] = np.nan
    separator, gap, quote = rng.choice([",", ";", "\t", "|", "::"]), rng.choice(["", "NA", "-"]), rng.choice(["", '"'])
    decimal = rng.choice(".,") if separator != "," or quote else "."
    rows = [["name", *(f"x{at}" for at in range(values.shape[1]))]] + [
        [f"Zoë{at}", *(gap if np.isnan(value) else f"{value:.2f}".replace(".", decimal) for value in row)]
        for at, row in enumerate(values)
    ]
    return values, [separator.join(quote + cell + quote for cell in row) for row in rows]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 4, 999])] = rng.choice(
            [rng.randbytes(1), rng.choice(PIECES).encode(), b""]
        )
    return bytes(data)


def test_sound_tables_are_read_exactly_whole_or_streamed(tmp_path):
    rng, path = random.Random(0), tmp_path / "t.csv"
    for _ in range(2 * ROUNDS):
        values, lines = random_table(rng)
        lines = rng.choice([[], ["Survey of the lake", ""]]) + lines + rng.choice([[], [""], ["", "Source: us"]])
        text = rng.choice(["\n", "\r\n", "\r"]).join(lines)
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert_array_equal((table := read_table(path)).values, values)
        streamed = [
            part for _, part in TableStream(path, ReadOptions(), 48).measured(table.schema.values, table.columns)
        ]
        assert_array_equal(np.vstack(streamed), values)
        table.write(path, np.ones(values.shape))
        assert_array_equal(read_table(path).values, np.nan_to_num(values, nan=1))


def test_a_damaged_line_is_refused_or_changes_no_other(tmp_path):
    rng, n_read = random.Random(0), 0
    for _ in range(3 * ROUNDS):
        values, lines = random_table(rng)
        row, piece = rng.randrange(2, len(values) - 1), rng.choice([p for p in PIECES if not set(p) & set('\r\n"')])
        at = rng.randrange(len(line := lines[row + 1]))
        lines[row + 1] = line[:at] + piece + line[at:]
        (path := tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
        if (found := read_every_way(path)) is not None:
            assert_array_equal(np.delete(found, row, 0), np.delete(values, row, 0))
            n_read += 1
    assert ROUNDS / 3 < n_read < 3 * ROUNDS


def test_jumbled_text(tmp_path):
    rng, n_read = random.Random(0), 0
    for _ in range(6 * ROUNDS):
        (path := tmp_path / "t.csv").write_bytes("".join(rng.choices(PIECES, k=rng.randint(1, 30))).encode())
        n_read += read_every_way(path) is not None
    assert 0 < n_read < 3 * ROUNDS


def test_tables_of_odd_cells(tmp_path):
    rng, n_read = random.Random(0), 0
    for _ in range(3 * ROUNDS):
        separator, kinds = rng.choice(",;\t "), [rng.choices(PIECES[14:], k=2) for _ in range(rng.randint(1, 4))]
        rows = [rng.choices(PIECES[14:], k=len(kinds))] + [
            map(rng.choice, kinds) for _ in range(rng.choice([1, 3, 12]))
        ]
        (path := tmp_path / "t.csv").write_bytes("\n".join(map(separator.join, rows)).encode())
        n_read += read_every_way(path) is not None
    assert ROUNDS / 5 < n_read < 3 * ROUNDS


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".xlsx", ".parquet", ".npy", ".mtx"])
def test_damaged_files(suffix, tmp_path):
    write_frame(FRAME, path := tmp_path / f"t{suffix}")
    rng, sound = random.Random(0), path.read_bytes()
    assert_array_equal(read_every_way(path), FRAME.to_numpy())
    for _ in range(ROUNDS):
        inside = suffix == ".csv.gz" and rng.random() < 0.5
        path.write_bytes(gzip.compress(damaged(gzip.decompress(sound), rng)) if inside else damaged(sound, rng))
        found = read_every_way(path)
        if found is not None and suffix in (".xlsx", ".csv.gz") and not inside:  # these carry checksums
            assert_array_equal(found, FRAME.to_numpy())


def test_damage_inside_a_workbook(tmp_path):
    write_frame(FRAME, path := tmp_path / "t.xlsx")
    rng, sound = random.Random(0), zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    for _ in range(ROUNDS):
        chosen = rng.choice(["xl/workbook.xml", "xl/styles.xml", *["xl/worksheets/sheet1.xml"] * 4])
        with zipfile.ZipFile(path, "w") as book:
            for name in sound.namelist():
                book.writestr(name, damaged(sound.read(name), rng) if name == chosen else sound.read(name))
        if (found := read_every_way(path)) is not None and "worksheets" not in chosen:
            assert_array_equal(found, FRAME.to_numpy())


def test_the_fill_command_on_odd_tables(cli, tmp_path):
    rng, n_filled = random.Random(0), 0
    for _ in range(ROUNDS):
        cells = [["", "0", "1", "7", "-2.5", *rng.choices(PIECES[19:], k=rng.choice([0, 0, 1]))] for _ in range(3)]
        rows = [map(rng.choice, cells) for _ in range(rng.choice([1, 2, 5, 40]))]
        (path := tmp_path / "t.csv").write_text("\n".join(map(";".join, [rng.choices(PIECES[19:], k=3), *rows])))
        flags = rng.choice([[], ["--time", "1"], ["--by", "2"], ["--time-series"], ["--intervals", tmp_path / "i.csv"]])
        run = cli("fill", path, "-o", "-", *flags)
        assert (run.status, bool(run.out), run.err.startswith("Error: ")) in [(0, True, False), (1, False, True)]
        if run.status == 0:
            before, after = (text.replace("\n", ";").split(";") for text in (path.read_text(), run.out))
            changed = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
            assert all(old in ("", "NA") for old, _ in changed)
            levels = {cell.strip() for cell in before} - {"", "NA"}
            assert all(new in levels or np.isfinite(float(new.replace(",", "."))) for _, new in changed)
            n_filled += bool(changed)
    assert n_filled >= ROUNDS // 8
