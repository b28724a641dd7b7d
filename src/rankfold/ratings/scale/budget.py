"""How much memory and disk a fit takes, and how much there is. The figures per rating and per id are measured peaks."""

import re
import shutil
import zlib
from pathlib import Path

from rankfold.base.arrays import machine_memory
from rankfold.errors import InputError
from rankfold.io.streams import Format, Source, is_standard

PROGRAM_BYTES = 400e6  # Python, the libraries and the reader's buffers
BYTES_IN_MEMORY = 64  # per rating: half for the log and both groupings, half for factors of a size not yet known
BYTES_PER_ID = 1000  # the copies of the values' factor, of rank 20 or so, and the id itself
BYTES_ON_DISK = 32  # per rating

_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARE = 0.75  # of the machine's memory, by default
_IDS_PER_ITEM = 3  # with its neighbours
_BYTES_PER_NUMBER = 24  # of an implicit-feedback factor: its copies, and the regressors made from it
_LANES = 16  # with a column of ones, factors are whole vectors wide
_SAMPLE_BYTES = 1 << 20
_BYTES_PER_ROW = 16  # of a worksheet or an array file, which is read whole in any case


def parse_size(text: str) -> float:
    """Bytes, from "2GB", "1.5 GiB" or "500M"."""
    if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?)b?", text.strip().lower())) or not float(found[1]):
        raise InputError(f"--memory needs a size with its unit, such as 2GB or 500MB; got {text!r}.")
    return float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1)


def default_memory() -> float:
    """Most of the machine's memory, or of its container's."""
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.is_file())
    return _SHARE * min([machine_memory(), *(int(limit) for limit in limits if limit.isdigit())])


def estimate_ratings(path: Path) -> int | None:
    """The rows in a file or folder, from Parquet's footers or from the first lines of text. A pipe does not tell."""
    from rankfold.ratings.scale.files import parquet_parts  # `fill` needs this module, but not the readers of ratings

    if (parts := parquet_parts(path)) is not None:
        return sum(part.length for part in parts)
    if is_standard(path) or not path.is_file():
        return None
    source = Source(path)
    if source.format not in (Format.TEXT, Format.MATRIX_MARKET):
        return path.stat().st_size // _BYTES_PER_ROW
    with path.open("rb") as file:
        text = head = file.read(_SAMPLE_BYTES)
    used = len(head)
    if source.packed:
        text = (unpacker := zlib.decompressobj(wbits=31)).decompress(head[: _SAMPLE_BYTES // 64], _SAMPLE_BYTES)
        used = min(used, _SAMPLE_BYTES // 64) - len(unpacker.unconsumed_tail) - len(unpacker.unused_data)
    return max(text.count(b"\n"), text.count(b"\r")) * path.stat().st_size // used


def fits_in_memory(n_ratings: int, memory: float) -> bool:
    return PROGRAM_BYTES + BYTES_IN_MEMORY * n_ratings <= memory


def check_floor(memory: float, n_users: int = 0, n_items: int = 0) -> None:
    """Refuse a limit that the program and the factors would break by themselves."""
    if (needed := _needed(n_users, n_items, _LANES - 1)) > memory:
        what = f"the factors of {n_users:,} users and {n_items:,} items need" if n_users else "rankfold itself needs"
        raise InputError(
            f"The memory limit is {readable(memory)}, and {what} about {readable(needed)}. Raise it with --memory."
        )


def widest_factors(memory: float, n_users: int, n_items: int) -> int:
    """For the implicit-feedback model. `check_floor` has made sure of the narrowest."""
    room = (memory - _needed(n_users, n_items, 0)) / (_BYTES_PER_NUMBER * (n_users + n_items))
    return int(min(room, n_items + _LANES) + 1) // _LANES * _LANES - 1


def _needed(n_users: int, n_items: int, width: int) -> float:
    own = BYTES_PER_ID * (n_users + _IDS_PER_ITEM * n_items)
    return PROGRAM_BYTES + own + _BYTES_PER_NUMBER * width * (n_users + n_items)


def check_disk(folder: Path, n_ratings: int, extra_bytes: int = 0) -> None:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder} for scratch files. Create it, or name another with --scratch.")
    if (needed := (BYTES_ON_DISK + extra_bytes) * n_ratings) > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"Fitting about {n_ratings:,} ratings out of core needs {readable(needed)} of scratch space, and {folder} "
            f"has {readable(free)} free. Make room, or name a folder on another disk with --scratch."
        )


def readable(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.3g} MB"
