"""What a user may say about a table's data, as an estimator's keywords or as a command's flags."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.errors import InputError, check_choice
from rankfold.schema.codes import Code, as_codes, split_code
from rankfold.schema.containers import Container
from rankfold.schema.kinds import Kind

Codes = Code | Iterable[Code] | None
Names = Iterable[Hashable] | None
_TOLD_KINDS = [str(kind) for kind in Kind if kind.is_measured or kind in (Kind.ID, Kind.TIME, Kind.TEXT)]


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Each field is the keyword, and the flag, of the same name. Whatever is left unsaid is found from the table."""

    missing: Codes | Mapping[Hashable, Codes] = None
    keep: Codes = None
    use: Names = None
    ignore: Names = None
    kinds: Mapping[Hashable, str | Sequence[object]] | Sequence[str] | None = None
    bounds: Any = None
    time_column: Hashable | Names = None
    group_column: Hashable | Names = None
    day_first: bool | None = None
    keep_absent: bool = False

    @classmethod
    def of(cls, estimator: object) -> "DataSettings":
        given: dict[str, Any] = {field.name: getattr(estimator, field.name, field.default) for field in fields(cls)}
        for name in ("use", "ignore"):
            if isinstance(given[name], str):
                if given[name] != "auto":
                    raise InputError(f"{name} must be a list of columns; got {given[name]!r}.")
                given[name] = None
        return cls(**given)

    @property
    def kept(self) -> list[Code]:
        return as_list(self.keep)

    def positions(self, table: Container, setting: str) -> list[int]:
        """Of the columns that a setting names."""
        wanted = getattr(self, setting)
        is_one_name = isinstance(wanted, tuple) and wanted in table.names
        return table.positions([wanted] if is_one_name else as_list(wanted), setting)

    def codes(self, table: Container) -> list[tuple[Code, ...]]:
        """What stands for a gap in each column."""
        if isinstance(self.missing, Mapping):
            pairs = [([name], code) for name, codes in self.missing.items() for code in as_list(codes)]
        else:
            parts = (split_code(code) if isinstance(code, str) else ("", code) for code in as_list(self.missing))
            pairs = [([names] if names else [], code) for names, code in parts]
        found = [tuple(_as_code(code) for names, code in pairs if not names)] * len(table.names)
        for names, code in pairs:
            for at in table.positions(names, "missing"):
                found[at] += (_as_code(code),)
        return found

    def told_kinds(self, table: Container) -> dict[int, Kind | list[str]]:
        """By position: a kind, or the levels of an ordered scale."""
        if table.uses_flags:
            parts = (text.partition("=") for text in as_list(self.kinds))
            pairs: list[Any] = [(name, kind.split("<") if "<" in kind else kind) for name, _, kind in parts]
        elif isinstance(self.kinds, Mapping) or self.kinds is None:
            pairs = list((self.kinds or {}).items())
        else:
            raise InputError(f"kinds must be a dict, such as {{'soil': 'category'}}; got {self.kinds!r}.")
        told = dict[int, Kind | list[str]]()
        for name, kind in pairs:
            if isinstance(kind, str):
                check_choice(f"The kind of {name!r}", kind, _TOLD_KINDS)
            decided = Kind(kind) if isinstance(kind, str) else [str(level).strip() for level in as_list(kind)]
            told |= dict.fromkeys(table.positions([name], "kinds"), decided)
        return told

    def ends(self, table: Container, numeric: Array) -> Array:
        """The low and the high bound of every column, or NaN. Those that name no column go to the `numeric` ones."""
        ends, given = np.full((2, len(table.names)), np.nan), self.bounds
        if table.uses_flags:
            for text in sorted(as_list(given), key=lambda text: "=" in text):  # a column's own come last, and win
                name, _, pair = text.rpartition("=")
                numbers = [as_codes([end.strip() or "nan"]) for end in pair.split(":")]
                if [len(number) for number in numbers] != [1, 1] or numbers[0][0] > numbers[1][0]:
                    raise InputError(
                        f"--bounds cannot be {text!r}. Write LOW:HIGH or COLUMN=LOW:HIGH, such as RH=0:100 or 0:."
                    )
                chosen = table.positions([name], "bounds") if name else numeric
                ends[:, chosen] = np.where(np.isnan(numbers), ends[:, chosen], numbers)
        elif given is not None:
            for name, pair in given.items() if isinstance(given, Mapping) else [(None, given)]:
                chosen = numeric if name is None else table.positions([name], "bounds")
                try:
                    low, high = (np.asarray(end, float) for end in pair)
                    chosen = np.arange(ends.shape[1]) if ends.shape[1] in (low.size, high.size) else chosen
                    ends[0, chosen], ends[1, chosen] = low, high
                except (TypeError, ValueError):
                    raise InputError(
                        f"bounds must be (low, high), each None, a number, or {len(numeric)}, one per column; or a "
                        f"dict of such pairs by column. Got {pair!r}."
                    ) from None
            if (crossed := ends[0] > ends[1]).any():
                name = table.names[crossed.argmax()]
                raise InputError(f"bounds must be (low, high); for column {name!r} low is the greater.")
        return ends


def as_list(given: Any) -> list[Any]:
    """A setting that takes one value or several."""
    return (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )


def _as_code(given: Code) -> Code:
    return float(numbers[0]) if len(numbers := as_codes([given])) else str(given).strip().lower()
