"""An output that takes a table a block of rows at a time."""

import io
from typing import TYPE_CHECKING, Any, BinaryIO

import polars as pl

from rankfold.errors import InputError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetWriter


class Appending(io.BufferedIOBase):
    """Given in place of a file, it has each `dump` go on from the last. There will be `n_rows` rows in all."""

    def __init__(self, name: str, file: BinaryIO, n_rows: int, group_bytes: float) -> None:
        """Parquet keeps a record of each column in each row group, so rows wait until they make `group_bytes`."""
        self.n_rows, self.is_started = n_rows, False
        self._name, self._file, self._group_bytes = name, file, group_bytes
        self._writer: ParquetWriter | None = None
        self._waiting: list[Any] = []

    def write(self, data: Any) -> int:
        self.is_started = True
        return self._file.write(data)

    def add_frame(self, frame: pl.DataFrame, metadata: dict[str, str] | None) -> None:
        from pyarrow.parquet import ParquetWriter

        table = frame.to_arrow()
        if not self._writer:
            schema = table.schema.with_metadata(
                {key: text for key, text in (metadata or {}).items() if key == "pandas"}
            )
            # A dictionary of measurements is only slow to build.
            repeating = [name for name, dtype in frame.schema.items() if not dtype.is_float()]
            self._writer = ParquetWriter(self._file, schema, compression="zstd", use_dictionary=repeating)
        try:
            self._waiting.append(table.cast(self._writer.schema))
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                f"Cannot write {self._name} in blocks, since a column's later values do not fit the type of its first "
                f"({error}). Write a .csv file, or raise --memory."
            ) from None
        if sum(part.nbytes for part in self._waiting) >= self._group_bytes:
            self.finish_group()

    def finish_group(self) -> None:
        if self._writer and self._waiting:
            from pyarrow import concat_tables

            self._writer.write_table(concat_tables(self._waiting))
            self._waiting.clear()

    def close(self) -> None:
        if self._writer and self._writer.is_open:
            with self._writer:
                self.finish_group()
