"""Bytes in and out: files, standard input and output (`-`), gzip, and which format a file is in."""

import gzip
import io
import math
import os
import select
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from itertools import chain, repeat, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from rankfold.base.arrays import check_memory
from rankfold.base.atomic import PathLike, replacing
from rankfold.errors import InputError
from rankfold.io.limits import check_packing

FIRST_BYTES, BLOCK_BYTES = 1 << 18, 1 << 21
ENCODING_BYTES = 20 << 20  # by which a file that is not read whole shows its encoding


class Format(Enum):
    TEXT = "text"
    EXCEL = "Excel"
    PARQUET = "Parquet"
    NUMPY = "NumPy"
    MATRIX_MARKET = "Matrix Market"


_SIGNATURES = {
    b"PK\x03\x04": Format.EXCEL,
    b"PAR1\x15": Format.PARQUET,
    b"\x93NUMPY": Format.NUMPY,
    b"%%MatrixMarket": Format.MATRIX_MARKET,
}
_SUFFIXES = {".xlsx": Format.EXCEL, ".parquet": Format.PARQUET, ".npy": Format.NUMPY, ".mtx": Format.MATRIX_MARKET}


def is_standard(path: PathLike) -> bool:
    return str(path) == "-"


def is_pipe(path: Path) -> bool:
    """Standard input, a named pipe or a device: it can be read only once."""
    return is_standard(path) or (path.exists() and not path.is_file() and not path.is_dir())


def suffixes(path: Path) -> str:
    """`.csv.gz` for `lab.v2.csv.gz`."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :])


def suffix_of(path: PathLike) -> str:
    """The suffix that names the format: `.csv` for `TABLE.CSV.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def format_named(path: PathLike) -> Format:
    return _SUFFIXES.get(suffix_of(path), Format.TEXT)


def holds_only_numbers(path: PathLike) -> bool:
    return format_named(path) in (Format.NUMPY, Format.MATRIX_MARKET)


class Source:
    """An input, read once from start to end. Its format is told by its first bytes, whatever its name."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.name = "standard input" if is_standard(path) else str(path)
        self.packed = False
        if self.path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        blocks = self._read()
        if not (first := next(blocks, b"")):
            raise InputError(f"{self.name} is empty. Check that it was saved or exported in full.")
        self.format = next((kind for mark, kind in _SIGNATURES.items() if first.startswith(mark)), Format.TEXT)
        self.blocks: Iterator[bytes] = chain([first], blocks)
        if self.is_plain_file and self.format != Format.TEXT:  # a library may read it instead, and then it must be shut
            blocks.close()
            self.blocks = self._read()

    @property
    def is_plain_file(self) -> bool:
        """Whether a library can open it by its path."""
        return not self.packed and not is_standard(self.path) and self.path.is_file()

    def whole(self) -> bytes:
        return b"".join(self._take(math.inf))

    def first_lines(self, size: float) -> bytes:
        """At least `size` bytes, or what a pipe holds now, cut after a line. They stay in `blocks`."""
        taken = self._take(size)
        start, self.blocks = b"".join(taken), chain(taken, self.blocks)
        end = (max(start.rfind(b"\n"), start.rfind(b"\r")) + 1) & ~1  # even, for UTF-16
        return start if len(start) < size or not end else start[:end]

    def _take(self, size: float) -> list[bytes]:
        taken, count = [], 0
        for block in self.blocks:
            taken.append(block)
            if (count := count + len(block)) >= size:
                break
            check_memory(2 * count, f"Reading {self.name}", "Split it into smaller files.")
        return taken

    def _read(self) -> Generator[bytes, None, None]:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if is_standard(self.path) else stack.enter_context(_opened(self.path))
            if os.name == "posix" and not file.seekable():
                file = io.BufferedReader(_Wakeful(file.raw))
            self.packed = file.peek(2).startswith(b"\x1f\x8b")
            # read1 hands over what a pipe holds now, where read would wait for a full block.
            yield from self._unpack(file) if self.packed else _blocks(file.read1)

    def _unpack(self, file: BinaryIO) -> Iterator[bytes]:
        counted, size = _Counted(file), 0
        try:
            with gzip.open(counted) as unpacked:  # type: ignore[call-overload]
                for block in _blocks(unpacked.read):
                    size += len(block)
                    check_packing(self.name, counted.size, size)
                    yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is a damaged gzip file ({error}). Copy or download it again.") from None


def _blocks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return takewhile(bool, map(read, chain([FIRST_BYTES], repeat(BLOCK_BYTES))))


def _opened(path: Path) -> BinaryIO:
    """Opening a named pipe waits for a writer. Linux lets `_Wakeful` do that waiting instead."""
    extra = os.O_NONBLOCK if sys.platform == "linux" and path.is_fifo() else 0
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | extra))


class _Wakeful(io.RawIOBase):
    """Waits in short turns: a read of a quiet pipe sleeps through a signal that came just before it, or to a thread."""

    def __init__(self, pipe: io.FileIO) -> None:
        self._pipe = pipe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not select.select([self._pipe], [], [], 0.2)[0] or (size := self._pipe.readinto(buffer)) is None:
            pass
        return size


class _Counted:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0

    def read(self, size: int = -1) -> bytes:
        data = self.file.read(size)
        self.size += len(data)
        return data


@contextmanager
def damage_reported(name: str, kind: Format) -> Iterator[None]:
    """Around a library's reader, which may raise anything at a damaged file."""
    from polars.exceptions import PanicException

    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, PanicException) as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{name} cannot be read as a {kind.value} file ({cause}). Save or export it again.") from error


@contextmanager
def writing(path: PathLike, together: ExitStack | None = None) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, gzipped if its name ends in `.gz`; or standard output for `-`.

    With `together`, it is written out and closed here, but takes its place only when that stack ends well.
    """
    if is_standard(path):
        # Under PYTHONUNBUFFERED, sys.stdout.buffer may write part of what it is given, and raise nothing.
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            yield output
        return
    with ExitStack() as alone, (together or alone).enter_context(replacing(path)).open("wb") as file:
        if Path(path).suffix.lower() != ".gz":
            yield file
            return
        with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
            yield packed  # type: ignore[misc]
