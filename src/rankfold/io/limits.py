"""Guards against files that claim, or unpack to, more than memory could hold."""

from rankfold.base.arrays import check_memory
from rankfold.errors import InputError

# Real tables pack 3 to 30 times, and nearly empty ones a few hundred; deflate cannot do better than 1,032.
MAX_PACKING = 500
FREELY_UNPACKED = 1 << 24
MAX_CELLS = 500_000_000
BYTES_PER_CELL = 64  # a table's text and numbers, and its filled copy


def check_cells(name: str, n_rows: int, n_columns: int) -> None:
    what, way_out = f"{name}, a table of {n_rows:,} × {n_columns:,},", "If it is mostly gaps, use `rankfold fit`."
    if n_rows * n_columns > MAX_CELLS:
        raise InputError(f"{what} is over the limit of {MAX_CELLS:,} cells. Split it. {way_out}")
    check_memory(BYTES_PER_CELL * n_rows * n_columns, what, f"Split it. {way_out}")


def check_packing(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREELY_UNPACKED, MAX_PACKING * packed):
        raise InputError(
            f"{name} unpacks to over {MAX_PACKING} times its size, which no real table does. "
            "If you trust it, save it as uncompressed text."
        )
