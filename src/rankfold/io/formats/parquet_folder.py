"""Which files of a folder make up its table, in what order, and what the names of their subfolders say."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from rankfold.base.atomic import PathLike
from rankfold.base.phrases import listed
from rankfold.errors import InputError
from rankfold.io.streams import Format, Source, suffix_of

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# These keep replaced and deleted rows in their files, and only their own log says which count.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", "metadata/*.metadata.json*": "Iceberg", ".hoodie": "Hudi"}


def parquet_files(folder: PathLike) -> list[Path]:
    """Known by their contents, through links too, each once, and in natural order: part 2 before part 10."""
    folder = Path(folder)
    for inner in (place := folder.resolve(), *place.parents):  # a partition of a table, or Iceberg's own `data`
        if "=" not in inner.name and inner.name != "data":
            break
        _refuse_table_format(inner.parent)
    found: dict[Path, Path] = {}
    for path in _walk(folder, ()):
        if (real := path.resolve()) not in found or real == place / path.relative_to(folder):
            found[real] = path
    is_parquet = {path: _is_parquet(path) for path in found.values()}
    if not (files := [path for path, is_part in is_parquet.items() if is_part]):
        raise InputError(f"{folder} is a folder with no .parquet file in it. Name a file.")
    if others := [str(path.relative_to(folder)) for path, is_part in is_parquet.items() if not is_part]:
        warnings.warn(f"These files in {folder} are not Parquet, and were not read: {listed(others)}.", stacklevel=1)
    return sorted(files, key=lambda path: [_natural_key(name) for name in path.relative_to(folder).parts])


def partition_values(path: Path, folder: PathLike) -> dict[str, str | None]:
    """From the `name=value` subfolders that a file is in, which their writers percent-encode."""
    pairs = (part.split("=", 1) for part in path.relative_to(folder).parts[:-1] if "=" in part)
    return {unquote(name): None if value == _NO_VALUE else unquote(value) for name, value in pairs}


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Without the markers and scratch files that Spark and Dask leave, whose names start with . or _."""
    if (place := folder.resolve()) in above:
        return
    _refuse_table_format(folder)
    for path in sorted(folder.iterdir()):
        if path.name[0] != "." and (path.name[0] != "_" or "=" in path.name):
            yield from _walk(path, (*above, place)) if path.is_dir() else [path]


def _is_parquet(path: Path) -> bool:
    """One that is only named so counts too, to be reported as damaged. A broken link is an error."""
    has_bytes = path.stat().st_size > 0
    return suffix_of(path) in (".parquet", ".pq") or (has_bytes and Source(path).format == Format.PARQUET)


def _refuse_table_format(folder: Path) -> None:
    for marker, name in _TABLE_FORMATS.items():
        if any(folder.glob(marker)):
            raise InputError(
                f"{folder} is a table in the {name} format, whose files also hold rows that were deleted or replaced. "
                f"Export its current rows to plain Parquet with a tool that reads {name}, and name that."
            )


def _natural_key(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", unquote(name)))]
