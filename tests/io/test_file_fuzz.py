"""Whatever a file holds, a reader returns a sound result or raises InputError. Seeded, so a failure repeats."""

import contextlib
import gzip
import io
import os
import random
import zipfile

import numpy as np
import polars as pl
import pytest
from support.files import timeline_of

from rankfold.errors import InputError
from rankfold.io.frames import write_frame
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
    with contextlib.suppress(InputError):
        ratings = read_ratings(path)
        assert np.isfinite(ratings.values).all()
        assert len(ratings.values) == len(ratings.rows) == len(ratings.cols) > 0
    with contextlib.suppress(InputError):
        table = read_table(path)
        assert not np.isinf(table.values).any()
        table.write(path.with_name(f"out{path.suffix}"), np.ones(table.values.shape))
        timeline_of(table)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 4, 999])] = rng.choice(
            [rng.randbytes(1), rng.choice(PIECES).encode(), b""]
        )
    return bytes(data)


def test_jumbled_text(tmp_path):
    rng = random.Random(0)
    for _ in range(3 * ROUNDS):
        (path := tmp_path / "t.csv").write_bytes("".join(rng.choices(PIECES, k=rng.randint(1, 30))).encode())
        read_every_way(path)


def test_tables_of_odd_cells(tmp_path):
    rng = random.Random(0)
    for _ in range(3 * ROUNDS):
        separator, kinds = rng.choice(",;\t "), [rng.choices(PIECES[14:], k=2) for _ in range(rng.randint(1, 4))]
        rows = [rng.choices(PIECES[14:], k=len(kinds))] + [
            map(rng.choice, kinds) for _ in range(rng.choice([1, 3, 12]))
        ]
        (path := tmp_path / "t.csv").write_bytes("\n".join(map(separator.join, rows)).encode())
        read_every_way(path)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".xlsx", ".parquet", ".npy", ".mtx"])
def test_damaged_files(suffix, tmp_path):
    write_frame(FRAME, path := tmp_path / f"t{suffix}")
    rng, sound = random.Random(0), path.read_bytes()
    assert read_table(path).values.shape == (5, 3)
    for _ in range(ROUNDS):
        inside = suffix == ".csv.gz" and rng.random() < 0.5
        path.write_bytes(gzip.compress(damaged(gzip.decompress(sound), rng)) if inside else damaged(sound, rng))
        read_every_way(path)


def test_damage_inside_a_workbook(tmp_path):
    write_frame(FRAME, path := tmp_path / "t.xlsx")
    rng, sound = random.Random(0), zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    for _ in range(ROUNDS):
        chosen = rng.choice(["xl/workbook.xml", "xl/styles.xml", *["xl/worksheets/sheet1.xml"] * 4])
        with zipfile.ZipFile(path, "w") as book:
            for name in sound.namelist():
                book.writestr(name, damaged(sound.read(name), rng) if name == chosen else sound.read(name))
        read_every_way(path)


def test_the_fill_command_on_odd_tables(cli, tmp_path):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        cells = [["", "0", "1", "7", "-2.5", *rng.choices(PIECES[19:], k=rng.choice([0, 0, 1]))] for _ in range(3)]
        rows = [map(rng.choice, cells) for _ in range(rng.choice([1, 2, 5, 40]))]
        (path := tmp_path / "t.csv").write_text("\n".join(map(";".join, [rng.choices(PIECES[19:], k=3), *rows])))
        flags = rng.choice([[], ["--time", "1"], ["--by", "2"], ["--time-series"], ["--intervals", tmp_path / "i.csv"]])
        run = cli("fill", path, "-o", "-", *flags)
        assert (run.status, bool(run.out), run.err.startswith("Error: ")) in [(0, True, False), (1, False, True)]
