"""How far a Parquet file unpacks. Its footer says so, in Thrift's compact form, but polars does not pass it on."""

import io
from typing import BinaryIO

_ROW_GROUPS, _TOTAL_BYTE_SIZE = 4, 2  # fields of FileMetaData and of RowGroup
_TRUE, _FALSE, _BYTE, _INT16, _INT32, _INT64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


def unpacked_size(file: BinaryIO) -> int:
    """In bytes, of a file that polars has already accepted."""
    file.seek(-8, io.SEEK_END)
    length = int.from_bytes(file.read(4), "little")
    file.seek(-8 - length, io.SEEK_END)
    groups = _Thrift(file.read(length)).struct()[_ROW_GROUPS]
    assert isinstance(groups, list)
    return sum(max(0, group[_TOTAL_BYTE_SIZE]) for group in groups)


class _Thrift:
    """Reads whole numbers, lists and structs, and steps over the rest."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def struct(self) -> dict[int, object]:
        fields, number = {}, 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._signed()
            fields[number] = None if head & 15 in (_TRUE, _FALSE) else self._value(head & 15)
        return fields

    def _value(self, kind: int) -> object:
        if kind in (_INT16, _INT32, _INT64):
            return self._signed()
        if kind == _STRUCT:
            return self.struct()
        if kind in (_LIST, _SET):
            head = self._byte()
            return [self._value(head & 15) for _ in range(head >> 4 if head >> 4 < 15 else self._unsigned())]
        if kind not in (_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY) or self.at >= len(self.data):
            raise ValueError("its footer is damaged")
        length = self._unsigned() if kind == _BINARY else 8 if kind == _DOUBLE else 1
        self.at += length
        return None

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                break
        return value

    def _signed(self) -> int:
        value = self._unsigned()
        return (value >> 1) ^ -(value & 1)
