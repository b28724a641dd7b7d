"""The container of every model and checkpoint: a versioned `.npz` with no pickle (docs/formats.md)."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.base.arrays import Array
from rankfold.base.atomic import PathLike, note_input, replacing
from rankfold.errors import InputError

FORMAT_VERSION = 2
_DAMAGE = (LookupError, ValueError, TypeError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, struct.error)
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a member: it ends with the lengths of its name and of an extra field
_MOST_TRAILING = 24  # bytes after a member: its checksum and sizes, if the archive was written to a pipe


class Streamed(NamedTuple):
    """A flat array that is written a block at a time, and is never whole in memory."""

    dtype: np.dtype[Any]
    length: int
    blocks: Iterable[Array]


def write_archive(path: PathLike, kind: str, arrays: Mapping[str, ArrayLike | Streamed]) -> None:
    """What `np.savez` writes, without its copy of every byte."""
    with replacing(path) as scratch, scratch.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in {"kind": kind, "format_version": FORMAT_VERSION, **arrays}.items():
            if isinstance(array, Streamed):
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": (array.length,)}
                blocks: Iterable[Array] = (np.asarray(block, array.dtype) for block in array.blocks)
            else:
                header = np.lib.format.header_data_from_array_1_0(whole := np.asarray(array))
                blocks = [whole.T if header["fortran_order"] else whole]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(_bytes_of(block))


@contextmanager
def read_archive(path: PathLike, *kinds: str, unwanted: tuple[str, ...] = ()) -> Iterator[dict[str, Array]]:
    """Yield the arrays of a file of one of these kinds. Missing or misshapen ones, met in the block, are reported."""
    try:
        arrays = _read_arrays(Path(path), unwanted)
        if (version := int(arrays.pop("format_version"))) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, from a newer rankfold. Upgrade to open it.")
        if (kind := str(arrays.pop("kind"))) not in kinds:
            raise InputError(f"{path} holds a saved {kind}, but a saved {' or '.join(kinds)} is needed here.")
        yield arrays
    except InputError:
        raise
    except _DAMAGE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged or was not saved by rankfold ({cause}). Save it again.") from error


def saved_kind(path: PathLike) -> str | None:
    """What rankfold saved in this file. None for any other file."""
    with suppress(*_DAMAGE), Path(path).open("rb") as file, zipfile.ZipFile(file) as archive:
        member = archive.getinfo("kind.npy")
        return str(_read(file, member, _data_start(file, member))) if member.file_size < 1024 else None
    return None


def _read_arrays(path: Path, unwanted: tuple[str, ...]) -> dict[str, Array]:
    """Read the members, having checked that the sizes they claim are no more than the file really holds."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        note_input(path.stat())
        members = archive.infolist()
        if sum(member.file_size for member in members) > path.stat().st_size or any(m.compress_type for m in members):
            raise ValueError("it unpacks to more than its own size, or is compressed, which rankfold never does")
        # No checksum covers the list of members, so it is held against the members: it must name them all, and rightly.
        starts = [_data_start(file, member) for member in members]
        ends = [0, *(start + member.file_size for start, member in zip(starts, members, strict=True))]
        offsets = [*(member.header_offset for member in members), archive.start_dir]
        if not all(0 <= offset - end <= _MOST_TRAILING for end, offset in zip(ends, offsets, strict=True)):
            raise ValueError("its list of members is wrong")
        named = zip((member.filename.removesuffix(".npy") for member in members), members, starts, strict=True)
        return {name: _read(file, member, start) for name, member, start in named if name not in unwanted}


def _data_start(file: BufferedReader, member: zipfile.ZipInfo) -> int:
    if 0 <= member.header_offset < 2**62:
        file.seek(member.header_offset)
        name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if file.read(name_length) == member.filename.encode():
            return file.tell() + extra_length
    raise ValueError("its list of members is wrong")


def _read(file: BufferedReader, member: zipfile.ZipInfo, start: int) -> Array:
    """Straight into the array. `np.load` would pass every byte through two buffers, and take twice as long."""
    file.seek(start)
    np.lib.format.read_magic(file)
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds a pickle")
    if math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
        raise ValueError(f"{member.filename} claims more values than it holds")
    length = file.tell() - start
    file.seek(start)
    header, array = file.read(length), np.empty(shape[::-1] if by_column else shape, dtype)
    data = _bytes_of(array)
    if length + file.readinto(data) != member.file_size or zlib.crc32(data, zlib.crc32(header)) != member.CRC:
        raise ValueError(f"{member.filename} fails its checksum")
    return array.T if by_column else array


def _bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data
