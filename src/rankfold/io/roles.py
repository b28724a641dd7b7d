"""Which columns of a ratings file or frame hold the user, the item, the value and the time."""

import re
from collections.abc import Collection, Sequence

from rankfold.errors import InputError
from rankfold.io.columns import find_column
from rankfold.phrases import listed

_SPARE_COLUMNS = 2  # such as a time, in a file with no header; one with more may well be a matrix
_ID = "(?:id|ids|idx|index|name|key|no|number|code)?"
# For each role, the names that say it outright, and then those that merely suggest it.
_NAMES = {
    "user": (f"(?:user|u){_ID}", f"(?:customer|cust|client|member|reviewer|rater|visitor|account|person|row){_ID}|i"),
    "item": (
        f"item{_ID}|iid",
        f"(?:movie|film|product|book|song|track|artist|game|anime|joke|business|article|col|column){_ID}|asin|isbn|sku|j",
        "title",
    ),
    "value": (".*ratings?", "value|val|score|stars?|overall|vote|grade|rate", "count|plays|weight|quantity|amount"),
}
_TIME = re.compile(".*(?:time|timestamp|date|edat|edon)|ts|when")


def names_a_role(cell: str) -> bool:
    """Whether a cell shows its row to be a header. One or two letters, such as `i`, may as well be an id."""
    return len(cell) > 2 and any(re.fullmatch(name, _plain(cell)) for names in _NAMES.values() for name in names)


def time_column(width: int, header: Sequence[str] | None, taken: Collection[int]) -> int | None:
    free = (at for at in range(width) if at not in taken)
    return next((at for at in free if not header or _TIME.fullmatch(_plain(header[at]))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.partition(":")[0].lower())


def assign_columns(
    source: str, names: list[str], header: Sequence[str] | None, flags: dict[str, str | None]
) -> dict[str, int]:
    """The position of each role's column: by flag, then by name, then by order where only one order is possible."""
    found = {role: find_column(source, names, flag, f"--{role}") for role, flag in flags.items() if flag is not None}
    if len(set(found.values())) < len(found):
        raise InputError("--user, --item and --value must name different columns.")
    plain = [_plain(name) for name in header or []]
    for role, patterns in _NAMES.items():
        for pattern in patterns:
            matches = [at for at, name in enumerate(plain) if re.fullmatch(pattern, name) and at not in found.values()]
            matches = [at for at in matches if plain[at].endswith("id")] or matches
            if role not in found and len(matches) == 1:
                found[role] = matches[0]
    unnamed = [role for role in flags if role not in found]
    free = [at for at in range(len(names)) if at not in found.values()]
    if header:  # pandas' row numbers and times are never ids or ratings
        free = [at for at in free if plain[at] not in ("", "unnamed") and not _TIME.fullmatch(plain[at])]
    spare = int("value" not in flags | found) if header else _SPARE_COLUMNS + ("value" not in flags)
    if unnamed and not 0 <= len(free) - len(unnamed) <= spare:
        raise InputError(
            f"Cannot tell which column of {source} holds the {' and the '.join(unnamed)}: it has {listed(names, 12)}. "
            f"Each row needs {', '.join(flags)}; name them with {' '.join(f'--{role} COLUMN' for role in unnamed)}."
            + " For a table with a column for each item, use `rankfold fill`."
            * (len(free) > 4)
        )
    found |= zip(unnamed, free, strict=False)
    return {role: found[role] for role in flags}
