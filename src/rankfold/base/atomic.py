"""Output that is written whole or not at all, and that has no reader whom the input did not have."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rankfold.errors import InputError

PathLike = str | os.PathLike[str]

_guarded: list[set[tuple[int, int]]] = []  # the modes and groups of the inputs, for each open `private_as_inputs`


@contextmanager
def private_as_inputs() -> Iterator[None]:
    """Within the block, whoever may not read a file given to `note_input` may not read what is written either."""
    _guarded.append(set())
    try:
        yield
    finally:
        _guarded.pop()


def note_input(status: os.stat_result) -> None:
    """The mode of a pipe or a terminal says nothing about the data that passes through it."""
    if _guarded and (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        _guarded[-1].add((status.st_mode, status.st_gid))


def open_private(path: PathLike, mode: str) -> IO[Any]:
    """Open a file that is written in place, with the access that `replacing` would give it."""
    if not (file := Path(path)).exists():
        file.touch()
    _restrict(file)
    return file.open(mode)


def _restrict(path: Path) -> None:
    status, denied = path.stat(), 0
    for mode, group in _guarded[-1] if _guarded else ():
        if not mode & stat.S_IROTH:
            denied |= stat.S_IRWXO | (0 if mode & stat.S_IRGRP and group == status.st_gid else stat.S_IRWXG)
    if status.st_mode & denied and stat.S_ISREG(status.st_mode):
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(status.st_mode & ~denied)


def check_writable(path: PathLike) -> None:
    if Path(path).is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if not Path(path).resolve().parent.is_dir():
        folder = Path(path).parent
        raise InputError(f"Cannot write {path}: there is no folder {folder}. Create it, or name another file.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, with the same suffixes, that takes the place of `path` if the block ends well."""
    check_writable(path)
    if Path(path).exists() and not Path(path).is_file():  # a pipe or device must not be renamed over
        yield Path(path)
        return
    target = Path(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        scratch.touch()
        if target.exists():  # a private file stays private
            shutil.copymode(target, scratch)
        _restrict(scratch)
        yield scratch
        scratch.replace(target)
    except OSError as error:
        if error.filename == str(scratch):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)
