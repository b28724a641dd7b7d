"""Small files that claim to be enormous are refused, in little memory."""

import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from rankfold.io.limits import FREELY_UNPACKED

MATRIX = b"%%MatrixMarket matrix "
# Reads each file both ways, and ends itself if its resident memory ever passes the cap.
READER = """
import os, sys, threading, time
from pathlib import Path
from rankfold.errors import InputError
from rankfold.io.ratings import read_ratings
from rankfold.io.tables import read_table

def watch():
    while int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") < 600e6:
        time.sleep(0.005)
    os._exit(9)

threading.Thread(target=watch, daemon=True).start()
for path in sys.argv[1:]:
    for read in (read_table, read_ratings):
        try:
            read(path)
            print(path, "was read", flush=True)
        except InputError as error:
            print(error, flush=True)
"""


def workbook(cells):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        for cell in cells:
            sheet.write(*cell)
    return file.getvalue()


def claims():
    """A name, the content, and the refusals as a table and as ratings."""
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(npy := io.BytesIO(), header)
    yield "shape.npy", npy.getvalue(), ["claims the shape"] * 2
    np.save(npy := io.BytesIO(), np.array([[{}]]), allow_pickle=True)
    yield "pickle.npy", npy.getvalue(), ["not numbers"] * 2
    yield "entries.mtx", MATRIX + b"coordinate real general\n9 9 9000000000\n1 1 1\n", ["claims"] * 2
    yield "dense.mtx", MATRIX + b"array real general\n900000 900000\n1\n", ["claims"] * 2
    yield "sparse.mtx", MATRIX + b"coordinate real general\n900000 900000 1\n1 1 1\n", ["over the limit", "was read"]
    yield "rows.gz", gzip.compress(b"1,1,1\n" * 10**6) * 1000, ["unpacks to over"] * 2
    yield "line.gz", gzip.compress(bytes(10**7)) * 1000, ["unpacks to over"] * 2
    yield "blank.gz", gzip.compress(b"1,2,3\n4,5,6\n") + gzip.compress(b"\n" * 10**7) * 1000, ["unpacks to over"] * 2
    yield "fields.csv", b"," * 3_000_000 + b"\n1,2,3\n", ["over 2,000,000 fields"] * 2
    wide = (b"user,item,rating" + b"," * 2000 + b"\n") + (b"1,2,3" + b"," * 2000 + b"\n") * 64
    yield "padding.csv", wide + b"1,2,3\n" * 30_000, ["unpacks to over"] * 2
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/workbook.xml", bytes(FREELY_UNPACKED + 9))
    yield "zip.xlsx", bomb.getvalue(), ["unpacks to over"] * 2
    yield "corners.xlsx", workbook([("A1", 1), ("XFD1048576", 1)]), ["stray cells"] * 2
    yield "shared.xlsx", workbook((row, 0, "x" * 32_000) for row in range(20_000)), ["unpacks to over"] * 2
    nothing = pl.select(pl.repeat(None, 2 * 10**7, dtype=pl.Boolean).alias(name) for name in ("user", "item", "value"))
    nothing.write_parquet(parquet := io.BytesIO(), row_group_size=10**7)
    yield "rows.parquet", parquet.getvalue(), ["unpacks to over"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
def test_enormous_claims_and_bombs_are_refused_under_a_memory_cap(tmp_path):
    expected = []
    for name, content, refusals in claims():
        (tmp_path / name).write_bytes(content)
        expected += [(name, refusal) for refusal in refusals]
    names = [name for name, _ in expected[::2]]
    run = subprocess.run([sys.executable, "-c", READER, *names], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for (name, refusal), line in zip(expected, run.stdout.splitlines(), strict=True):
        assert line.startswith(name)
        assert refusal in line
