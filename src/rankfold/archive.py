"""The container of every model and checkpoint: a versioned `.npz` with no pickle (docs/formats.md)."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankfold.arrays import Array
from rankfold.atomic import PathLike, replacing
from rankfold.errors import InputError

FORMAT_VERSION = 1
_DAMAGE = (KeyError, ValueError, TypeError, IndexError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Streamed(NamedTuple):
    """A flat array that is written a block at a time, and is never whole in memory."""

    dtype: np.dtype[Any]
    length: int
    blocks: Iterable[Array]


def write_archive(path: PathLike, kind: str, arrays: Mapping[str, ArrayLike | Streamed]) -> None:
    """What `np.savez` writes."""
    with replacing(path) as scratch, scratch.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in {"kind": kind, "format_version": FORMAT_VERSION, **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, Streamed):
                    header = {"descr": array.dtype.str, "fortran_order": False, "shape": (array.length,)}
                    np.lib.format.write_array_header_1_0(member, header)
                    for block in array.blocks:
                        member.write(np.ascontiguousarray(block, array.dtype).data)
                else:
                    np.lib.format.write_array(member, np.asanyarray(array), allow_pickle=False)


@contextmanager
def read_archive(path: PathLike, *kinds: str) -> Iterator[dict[str, Array]]:
    """Yield the arrays of a file of one of these kinds. Missing or misshapen ones, met in the block, are reported."""
    try:
        arrays = _read_arrays(Path(path))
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


def _read_arrays(path: Path) -> dict[str, Array]:
    """Read every member, having checked that the sizes it claims are no more than the file really holds."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("it unpacks to more than its own size, and rankfold does not compress")
        for member in archive.infolist():
            if member.header_offset < 0 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("its list of members is wrong")
            with archive.open(member) as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                if math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
                    raise ValueError(f"{member.filename} claims more values than it holds")
                file.seek(0)
                arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays
