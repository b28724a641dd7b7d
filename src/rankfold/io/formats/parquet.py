"""Parquet files and folders, each file checked for the size that it claims before it is loaded."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import polars as pl

from rankfold.base.atomic import PathLike
from rankfold.io.appending import Appending
from rankfold.io.formats.parquet_folder import parquet_files, partition_values
from rankfold.io.limits import check_packing
from rankfold.io.streams import Format, Source, damage_reported

_PAGE_BYTES = 1 << 20  # the usual limit of a page of values, and of a dictionary


def is_folder(path: PathLike) -> bool:
    return Path(path).is_dir()


def scan_parquet(source: Source | PathLike) -> tuple[pl.LazyFrame, dict[str, str]]:
    """A file with its metadata, or a folder whose `name=value` subfolders become text columns."""
    with damage_reported(source.name if isinstance(source, Source) else str(source), Format.PARQUET):
        metadata = {}
        if isinstance(source, Source):
            file = _contents(source)
            frame, metadata = _scan_file(source.name, file), pl.read_parquet_metadata(file)
        else:
            frame = _joined(_scan_member(path, source) for path in parquet_files(source))
        frame.collect_schema()
    return frame, metadata


def _joined(scans: Iterable[pl.LazyFrame]) -> pl.LazyFrame:
    """Columns are matched by name, and take a type that suits every file."""
    return pl.concat(scans, how="diagonal_relaxed")


def count_rows(scan: pl.LazyFrame) -> int:
    return int(scan.select(pl.len()).collect().item())


def _contents(source: Source) -> Path | bytes:
    return source.path.resolve() if source.is_plain_file else source.whole()


def _scan_file(name: str, file: Path | bytes, *, checked: bool = False) -> pl.LazyFrame:
    if not checked:
        from pyarrow.parquet import read_metadata  # polars does not tell how far a file unpacks

        footer = read_metadata(file if isinstance(file, Path) else io.BytesIO(file))
        groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
        n_cells = max(footer.num_rows, sum(abs(group.num_rows) for group in groups)) * footer.num_columns
        size = file.stat().st_size if isinstance(file, Path) else len(file)
        check_packing(name, size, max(n_cells, sum(abs(group.total_byte_size) for group in groups)))
    return pl.scan_parquet(file, glob=False, hive_partitioning=False)


def _scan_member(path: Path, root: PathLike, *, checked: bool = False) -> pl.LazyFrame:
    with damage_reported(str(path), Format.PARQUET):
        frame, keys = _scan_file(str(path), _contents(Source(path)), checked=checked), partition_values(path, root)
    return frame.with_columns(pl.lit(value, pl.String).alias(name) for name, value in keys.items())


class ParquetPart(NamedTuple):
    """Consecutive rows of one file, which is `root` itself or lies in that folder, with the columns of the whole."""

    root: Path
    file: Path
    first: int
    length: int
    schema: pl.Schema

    def scan(self) -> pl.LazyFrame:
        with damage_reported(str(self.file), Format.PARQUET):
            frame = _scan_member(self.file, self.root, checked=True).slice(self.first, self.length)
            frame = _joined([pl.LazyFrame(schema=self.schema), frame])
            frame.collect_schema()
        return frame


def parquet_parts(path: PathLike) -> list[ParquetPart]:
    """Each file of a Parquet folder, or a lone file, whole. Only the footers are read."""
    lengths, blanks = {}, []
    for file in parquet_files(path) if is_folder(path) else [Path(path)]:
        with damage_reported(str(file), Format.PARQUET):
            lengths[file] = count_rows(scan := _scan_member(file, path))
            blanks.append(scan.clear())
    with damage_reported(str(path), Format.PARQUET):
        schema = _joined(blanks).collect_schema()
    return [ParquetPart(Path(path), file, 0, length, schema) for file, length in lengths.items()]


def sizes(path: PathLike) -> tuple[int, int]:
    """Going by the first row group of the largest file: the bytes of a row, and those that `read_batches` holds."""
    from pyarrow.parquet import read_metadata

    footer = read_metadata(max(parquet_files(path), key=os.path.getsize) if is_folder(path) else path)
    if not footer.num_row_groups:
        return 0, 0
    chunks = [footer.row_group(0).column(at).total_uncompressed_size for at in range(footer.num_columns)]
    return sum(chunks) // max(1, footer.row_group(0).num_rows), sum(2 * min(size, _PAGE_BYTES) for size in chunks)


def read_batches(path: PathLike, length: int) -> Iterator[pl.DataFrame]:
    """Of a plain file or a folder. pyarrow holds a page of each column, where polars would hold several row groups."""
    from pyarrow.parquet import ParquetFile

    for part in parquet_parts(path):
        keys = [pl.lit(value, pl.String).alias(name) for name, value in partition_values(part.file, path).items()]
        with (
            damage_reported(str(part.file), Format.PARQUET),
            ParquetFile(part.file, pre_buffer=False, buffer_size=1 << 14) as file,
        ):
            for batch in file.iter_batches(length, use_threads=False):
                yield _joined(
                    [pl.LazyFrame(schema=part.schema), pl.DataFrame(batch).lazy().with_columns(keys)]
                ).collect()


def as_text(column: pl.Series) -> pl.Series:
    """Ids as a text file would show them: 17 is `17`, also where a gap has made its column floating point."""
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column.bin.encode("hex") if column.dtype == pl.Binary else column.cast(pl.String)


def dump_parquet(frame: pl.DataFrame, file: BinaryIO, metadata: dict[str, str] | None = None) -> None:
    if isinstance(file, Appending):
        file.add_frame(frame, metadata)
        return
    frame.write_parquet(buffer := io.BytesIO(), metadata=metadata)  # polars would disguise a full disk as its own error
    file.write(buffer.getbuffer())
