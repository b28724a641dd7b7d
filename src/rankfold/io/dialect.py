"""How a text file is written, and its bytes as whole lines."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from rankfold.errors import InputError
from rankfold.io.options import SEPARATOR_NAMES
from rankfold.io.streams import Source

MAX_LINE = 1 << 26
_BOM = "\ufeff"


@dataclass
class Dialect:
    """How a file is written. The encoding and the decimal mark stay None until some line shows them."""

    separator: str = ","
    decimal: str | None = None
    encoding: str | None = None
    newline: str = "\n"
    has_bom: bool = False
    ends_with_newline: bool = True

    def encode(self, text: str, *, first: bool = True) -> bytes:
        """`text` as the file would hold it; `first` if it opens the file."""
        return (_BOM * (self.has_bom and first) + text).encode(self.encoding or "utf-8")

    def __str__(self) -> str:
        parts = [f"{SEPARATOR_NAMES.get(self.separator, repr(self.separator))}-separated"]
        parts += ["decimal comma"] * (self.decimal == ",")
        return ", ".join(parts + ([self.encoding] if self.encoding not in (None, "utf-8") else []))


def read_lines(source: Source, dialect: Dialect) -> Iterator[str]:
    """Stretches that end with a line feed, which also stands in for an old Mac's carriage return.

    The dialect's encoding and line end are filled in as they show.
    """
    rest, started, name = "", False, source.name
    for text in chain(_decoded(name, source.blocks, dialect), [None]):
        rest += text or ""
        if not started and (text is None or "\n" in rest or "\r" in rest[:-1]):
            started, dialect.has_bom, rest = True, rest.startswith(_BOM), rest.removeprefix(_BOM)
            line, feed, _ = rest.partition("\n")
            dialect.newline = "\r" if "\r" in line[:-1] or ("\r" in line and not feed) else "\n"
            if line.endswith("\r") and feed:
                dialect.newline = "\r\n"
        if dialect.newline == "\r":
            rest = rest.replace("\r\n", "\n").replace("\r", "\n")
        if end := rest.rfind("\n") + 1:
            yield rest[:end]
            rest = rest[end:]
        if len(rest) > MAX_LINE:
            raise InputError(f"{name} has a line of over {MAX_LINE:,} characters. Is it a table?")
    if rest:
        dialect.ends_with_newline = False
        yield rest + "\n"


def _decoded(name: str, blocks: Iterator[bytes], dialect: Dialect) -> Iterator[str]:
    decoder = None
    for block in chain(blocks, [b""]):
        if not dialect.encoding and block.isascii():  # the same in every encoding that has no mark
            yield block.decode()
            continue
        if decoder is None:
            if not (found := dialect.encoding or _find_encoding(block)):
                raise not_text_error(name, dialect)
            found = codecs.lookup(found).name
            if found == "utf-16":  # with its byte order spelled out, the mark is kept, and written back
                found += "-be" if block.startswith(codecs.BOM_UTF16_BE) else "-le"
            dialect.encoding = found.removesuffix("-sig")
            decoder = codecs.getincrementaldecoder(dialect.encoding)()
        try:
            yield decoder.decode(block, final=not block)
        except UnicodeError:
            raise not_text_error(name, dialect) from None


def _find_encoding(block: bytes) -> str | None:
    from charset_normalizer import from_bytes

    end = len(block)
    while end > 1 << 12 and (end % 2 or not block[end - 2 : end].isascii()):  # a block may end in mid-character
        end -= 1
    # The first that decodes wins: scored on how much it reads like prose, a table's UTF-8 can lose to cp1252.
    matches = from_bytes(block[:end], steps=1, chunk_size=1, threshold=99, cp_isolation=["utf_8", "utf_16", "cp1252"])
    return match.encoding if (match := matches.best()) else None


def not_text_error(name: str, dialect: Dialect) -> InputError:
    return InputError(
        f"{name} is not text in {dialect.encoding or 'UTF-8, UTF-16 or Windows-1252'}, nor an xlsx, "
        "Parquet, .npy or Matrix Market file. Save it as one of those, or name its encoding with --encoding."
    )
