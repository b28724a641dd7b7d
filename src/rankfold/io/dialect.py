"""How a text file is written, and its bytes as whole lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from charset_normalizer import from_bytes

from rankfold.errors import InputError
from rankfold.io.options import SEPARATOR_NAMES
from rankfold.io.streams import Source

MAX_LINE = 1 << 26
_BOM = "\ufeff"
# Windows-1252 decodes almost any bytes, and detectors mistake tables. But another code page's words then fit no Western
# alphabet, as in Dvoøák, £ódŸ or êîôå. Turkish reads like Icelandic without its acutes.
_ALPHABETS = (
    *("[àâçéêëîïôœùûüÿ]|è(?![aeiou])", "[åäöüßéšž]", "[åæøé]", "[àçéìíïòóùúü]|è(?![aeiou])"),
    *("[áéíóúü]|ñ(?=[aeiouáéíóú])", "[àáâãçéêíóôú]|õe"),
)
_WORD = re.compile(r"(?:[A-Za-z]|(?![ºª][A-Z]\b)[^\x00-\x7f\s’‘“”„«»–—…•·´°²µ×±€®™])+")  # ºC and 2ºB are no words
_SPELLINGS = "|".join(f"(?:[a-z]|{accented})*" for accented in _ALPHABETS) + "|(?=.*[áéíóú])[a-záéíóúýþæöð]*"
_WESTERN = re.compile(rf"(?i)(?=.*[a-z])(?!.*[^a-z]{{3}})[¿¡£]?(?:{_SPELLINGS})[³ºª£]?|(.)\1*")


@dataclass
class Dialect:
    """How a file is written. The decimal mark stays None until some line shows it."""

    separator: str = ","
    decimal: str | None = None
    encoding: str = "utf-8"
    newline: str = "\n"
    has_bom: bool = False
    ends_with_newline: bool = True

    def encode(self, text: str, *, first: bool = True) -> bytes:
        """`text` as the file would hold it; `first` if it opens the file."""
        encoder = codecs.getincrementalencoder(self.encoding)()
        opening = encoder.encode(_BOM * self.has_bom)  # UTF-16 adds its own mark here
        return opening * first + encoder.encode(text, final=True)

    def __str__(self) -> str:
        parts = [f"{SEPARATOR_NAMES.get(self.separator, repr(self.separator)).removesuffix('s')}-separated"]
        return ", ".join(
            parts + ["decimal comma"] * (self.decimal == ",") + [self.encoding] * (self.encoding != "utf-8")
        )


def find_encoding(name: str, sample: bytes) -> str:
    # The first that decodes wins: scored on how much it reads like prose, a table's UTF-8 can lose to cp1252.
    match = from_bytes(sample, steps=1, chunk_size=1, threshold=99, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise not_text_error(name)
    if match.encoding == "cp1252":
        _check_western(name, sample)
    return codecs.lookup(match.encoding).name


def _check_western(name: str, sample: bytes) -> None:
    accents = np.flatnonzero(np.frombuffer(sample, np.uint8) > 0x7F)[:10_000]
    near = np.unique((accents[:, None] + np.arange(-12, 13)).clip(0, len(sample) - 1))
    text = np.frombuffer(sample, np.uint8)[near].tobytes().decode("cp1252")
    words = [word for word in dict.fromkeys(_WORD.findall(text)) if not word.isascii()]
    if 10 * len(odd := [word for word in words if not _WESTERN.fullmatch(word)]) > len(words):
        line = sample.count(b"\n", 0, sample.find(odd[0].encode("cp1252"))) + 1
        raise InputError(
            f"{name} is not UTF-8, and in Windows-1252 its line {line} would read {odd[0][:20]!r}. Name its encoding, "
            "as in --encoding cp1250, cp1251, cp1254, gbk, shift_jis or cp1252; or save it as UTF-8."
        )


def read_lines(source: Source, dialect: Dialect) -> Iterator[str]:
    """Stretches that end with a line feed, which also stands in for an old Mac's carriage return.

    The dialect's byte-order mark and line end are filled in as they show.
    """
    rest, started = "", False
    try:
        for text in codecs.iterdecode(source.blocks, dialect.encoding):
            rest += text
            if not started and (first := re.search(r"\r?\n|\r(?=.)", rest)):
                started, dialect.newline = True, first[0]
                dialect.has_bom, rest = rest.startswith(_BOM), rest.removeprefix(_BOM)
            if dialect.newline == "\r":
                rest = rest.replace("\r\n", "\n").replace("\r", "\n")
            if end := rest.rfind("\n") + 1:
                yield rest[:end]
                rest = rest[end:]
            if len(rest) > MAX_LINE:
                raise InputError(f"{source.name} has a line of over {MAX_LINE:,} characters. Is it a table?")
    except UnicodeError:
        raise not_text_error(source.name, dialect.encoding) from None
    if rest:
        dialect.ends_with_newline = False
        yield rest.removeprefix(_BOM) + "\n"


def not_text_error(name: str, encoding: str = "UTF-8, UTF-16 or Windows-1252") -> InputError:
    return InputError(
        f"{name} is not text in {encoding}, nor an xlsx, Parquet, .npy or Matrix Market file. "
        "Save it as one of those, or name its encoding, as in --encoding cp1252."
    )
