"""Raw ids and their codes. Ids compare as text: 17, 17.0 and "17" are one id, and "017" is another."""

import json
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError
from rankfold.kernels.threads import map_blocks, slices

UNKNOWN = -1
_FEW = 256  # below this, finding the distinct ids first costs more than it saves
_BLOCK = 1 << 19  # ids that a thread numbers on its own
_TABLE_SIZE = 1 << 24
_PLAIN = frozenset({str, int, np.str_, np.int32, np.int64})


class Ids:
    """Distinct ids; the code of each is its position. `labels` holds integers if they all were, and text otherwise."""

    def __init__(self, labels: Array) -> None:
        self.labels = labels

    @classmethod
    def of_text(cls, texts: Iterable[str]) -> "Ids":
        return cls(np.fromiter(texts, object))

    def __len__(self) -> int:
        return len(self.labels)

    def as_text(self) -> "Ids":
        return self if self.labels.dtype == object else Ids.of_text(map(str, self.labels.tolist()))

    def examples(self) -> str:
        return ", ".join(repr(str(label)[:40]) for label in self.labels[:3])

    @cached_property
    def _codes(self) -> dict[str, int]:
        return dict(zip(map(str, self.labels.tolist()), range(len(self)), strict=True))

    def code(self, raw: Any) -> int:
        """A shortcut for one id: `UNKNOWN` also if it is not plain text or an integer, which is left to `find`."""
        return self._codes.get(str(raw), UNKNOWN) if type(raw) in _PLAIN else UNKNOWN

    def find(self, raw: Any, name: str) -> Array:
        """The code of each raw id, or `UNKNOWN`."""
        if isinstance(raw, list | tuple | dict) and len(raw) <= _FEW and _PLAIN.issuperset(map(type, raw)):
            return self._codes_of_labels(raw)
        asked, positions = distinct(raw, name)
        return self.codes_of(asked)[positions]

    def codes_of(self, other: "Ids") -> Array:
        return self._codes_of_labels(other.labels.tolist())

    def _codes_of_labels(self, labels: Collection[Any]) -> Array:
        return np.fromiter(map(self._codes.get, map(str, labels), repeat(UNKNOWN)), np.int32, len(labels))

    def joined(self, other: "Ids") -> tuple["Ids", Array]:
        """These ids followed by those of `other` that are new, and the codes of `other` among them."""
        if not (len(self) and len(other)):
            return self if len(self) else other, np.arange(len(other), dtype=np.int32)
        codes = self.codes_of(other)
        new = codes == UNKNOWN
        if not new.any():
            return self, codes
        codes[new] = len(self) + np.arange(new.sum())
        labels = np.concatenate([self.labels, other.labels[new]])
        return (Ids.of_text(map(str, labels)) if labels.dtype == object else Ids(labels)), codes

    def ordered(self) -> tuple["Ids", Array]:
        """These ids by length and then as text, which puts whole numbers in order; and the new code of each."""
        if self.labels.dtype == object or self.labels.min(initial=0) < 0:
            texts = list(map(str, self.labels.tolist()))
            order = np.array(sorted(range(len(texts)), key=texts.__getitem__), np.intp)
            order = order[np.argsort(np.fromiter(map(len, texts), np.int32)[order], kind="stable")]
        else:
            order = np.argsort(self.labels)
        codes = np.empty(len(self), np.int32)
        codes[order] = np.arange(len(self))
        return Ids(self.labels[order]), codes

    def to_array(self) -> Array:
        """Integers as they are, and text as the bytes of a JSON list: NumPy would pad each id to the longest."""
        if self.labels.dtype != object:
            return self.labels
        return np.frombuffer(json.dumps(self.labels.tolist(), separators=(",", ":")).encode(), np.uint8)

    @classmethod
    def from_array(cls, stored: Array) -> "Ids":
        is_text = stored.dtype != np.int64 or stored.ndim != 1
        labels = json.loads(stored.tobytes()) if is_text else stored.tolist()
        if is_text and (not isinstance(labels, list) or set(map(type, labels)) - {str}):
            raise ValueError("its ids are neither integers nor text")
        if len(set(labels)) < len(labels):
            raise ValueError("an id is repeated")
        if is_text:
            "".join(labels).encode()  # JSON can spell half a character, which no output could hold
        return cls.of_text(labels) if is_text else cls(stored)


class Numbering:
    """Codes ids as they stream past, from files or from any library's columns, in four bytes each.

    Until `finish`, codes are provisional. A small whole number k has 2k, since a table of them is seven times quicker
    than polars' `Categorical`. That, or the column's own library, gives every other id an odd code.
    """

    def __init__(self, name: str, *, as_text: bool = False) -> None:
        """Unless `as_text`, ids that are all integers stay integers."""
        self._name, self._as_text, self._used = name, as_text, np.zeros(0, bool)
        self._factorised: list[Ids] = []
        self._categorical: Any = None  # polars forgets the categories once no series uses them

    def add(self, raw: Any, used: Array | slice = slice(None)) -> Array:
        """The int32 provisional codes of the `used` ones of a list, an array or a series."""
        is_polars = type(raw).__module__.startswith("polars.") and not raw.has_nulls()
        if (numbers := _small_numbers(raw, is_polars, is_long=self._as_text)) is not None:
            codes = 2 * numbers[used].astype(np.int32, copy=False)
        elif is_polars and (self._as_text or str(raw.dtype).startswith(("String", "Categorical", "Enum"))):
            codes = 2 * self._hashed(raw)[used] + 1
        else:
            ids, positions = _factorised(raw, self._name)
            codes = 2 * (positions[used].astype(np.int32, copy=False) + sum(map(len, self._factorised))) + 1
            self._factorised.append(ids)
        if (needed := int(codes.max(initial=-1)) + 1) > len(self._used):
            self._used = np.pad(self._used, (0, needed))
        self._used[codes] = True
        return codes

    def finish(self, *, ordered: bool = False) -> tuple[Ids, Array]:
        """The distinct ids, and a table of the final code of each provisional one."""
        table, (numbers, others) = (
            np.zeros(len(self._used), np.int32),
            (np.flatnonzero(self._used[k::2]) for k in (0, 1)),
        )
        ids, table[2 * numbers] = Ids(numbers), np.arange(len(numbers))
        if self._categorical is not None:
            import polars as pl

            texts = pl.Series(others, dtype=pl.UInt32).cat.to(self._categorical.dtype).cast(pl.String)
            ids, table[2 * others + 1] = ids.joined(Ids.of_text(texts.to_list()))
        start = 0
        for part in self._factorised:
            own = others[(start <= others) & (others < start + len(part))]
            ids, table[2 * own + 1] = ids.joined(Ids(part.labels[own - start]))
            start += len(part)
        if ordered:
            ids, codes = ids.ordered()
            table = codes[table] if len(ids) else table
        return ids.as_text() if self._as_text else ids, table

    def _hashed(self, texts: Any) -> Array:
        import polars as pl

        kind = pl.Categorical(pl.Categories.random()) if self._categorical is None else self._categorical.dtype
        self._categorical = texts.cast(pl.String).cast(kind)
        return self._categorical.to_physical().to_numpy().view(np.int32)


def distinct(raw: Any, name: str) -> tuple[Ids, Array]:
    """The distinct ids in a list, an array or a pandas or polars series, and the code of each element."""
    codes = (numbering := Numbering(name)).add(raw)
    ids, table = numbering.finish()
    return ids, table.take(codes)


def _small_numbers(raw: Any, is_polars: bool, is_long: bool) -> Array | None:
    """None unless a table of them would be short."""
    if not (raw.dtype.is_integer() if is_polars else getattr(getattr(raw, "dtype", None), "kind", "O") in "iuf"):
        return None
    values = np.asarray(raw)
    if values.ndim != 1 or not values.size or values.dtype.kind == "O":
        return None
    is_short = 0 <= values.min() <= values.max() < min(np.inf if is_long else 64 * len(values), _TABLE_SIZE)
    return values if is_short and (values.dtype.kind != "f" or _are_whole(values).all()) else None


def _factorised(raw: Any, name: str) -> tuple[Ids, Array]:
    if hasattr(raw, "dtype") and len(raw) > _FEW and (grouped := _grouped_by_pandas(raw)):
        return Ids(grouped[0]), grouped[1]
    values = np.asarray(raw) if hasattr(raw, "dtype") else np.fromiter(raw, object)
    if values.ndim != 1:
        raise InputError(f"The {name} ids must form a flat list; got shape {values.shape}.")
    if values.dtype.kind == "f" and _are_whole(values).all():
        values = values.astype(np.int64)
    if values.dtype.kind in "iu" and values.size and values.max() <= np.iinfo(np.int64).max:
        labels, positions = np.unique(values.astype(np.int64, copy=False), return_inverse=True)
        return Ids(labels), positions
    elements = values.tolist() if values.dtype.kind in "OUST" else list(values)
    try:
        seen = dict.fromkeys(elements, 0)
    except TypeError as error:
        raise InputError(f"The {name} ids must be text or whole numbers ({error}).") from None
    codes: dict[str, int] = {}
    for element in seen:
        if (text := _text(element)) is None:
            position = next(at for at, other in enumerate(elements) if other is element)
            raise InputError(
                f"The {name} id at position {position} is {element!r}: missing, or a float that may have lost digits. "
                "Give ids as text or integers, and drop rows that have none."
            )
        seen[element] = codes.setdefault(text, len(codes))
    positions = np.fromiter(map(seen.__getitem__, elements), np.int32, len(elements))
    if all((type(element) is int or isinstance(element, np.integer)) and abs(int(element)) < 2**63 for element in seen):
        return Ids(np.array(list(seen), np.int64)), positions
    return Ids.of_text(codes), positions


def _grouped_by_pandas(raw: Any) -> tuple[Array, Array] | None:
    """For text with no gap: its distinct values and codes, with no Python object made per row."""
    if str(raw.dtype).startswith(("str", "large_string")) and getattr(raw.dtype, "storage", None) == "pyarrow":
        import pyarrow as pa

        text = getattr(raw, "array", raw).__arrow_array__()
        parts = map_blocks(lambda part: text[part].dictionary_encode().combine_chunks(), slices(len(text), _BLOCK))
        coded = pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
        return None if text.null_count else (np.asarray(coded.dictionary), np.asarray(coded.indices))
    if not (hasattr(raw, "factorize") and str(raw.dtype).startswith(("str", "large_string", "category"))):
        return None
    codes, found = raw.factorize()
    texts = np.asarray(found, object)
    is_text = str(raw.dtype) != "category" or set(map(type, texts)) == {str}
    return (texts, codes) if is_text and codes.min() >= 0 else None


def _are_whole(floats: Any) -> Any:
    """Whole, and small enough that neighbouring integers have floats of their own."""
    return (floats == np.floor(floats)) & (np.abs(floats) < 2.0 ** (np.finfo(floats.dtype).nmant + 1))


def _text(element: Any) -> str | None:
    if isinstance(element, str):
        return str(element)
    if isinstance(element, bytes):
        return element.decode(errors="backslashreplace")
    if isinstance(element, float | np.floating):
        number = np.asarray(element)
        if _are_whole(number):
            return str(int(number))
        return str(element) if np.isfinite(number) and number % 1 else None
    return None if element is None or str(element) in ("<NA>", "NaT") else str(element)
