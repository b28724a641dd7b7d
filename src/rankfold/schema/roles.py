"""Which columns of a ratings file or frame hold the user, the item, the value and the time."""

import re
from collections.abc import Collection, Sequence

from rankfold.base.phrases import listed
from rankfold.errors import InputError
from rankfold.schema.columns import find_column

_SPARE_COLUMNS = 2  # such as a time, in a file with no header; one with more may well be a matrix
_KEY = "(?:id|ids|idx|index|key|no|number|code)?"
_ID = f"(?:{_KEY}|name)"
_ROW, _COLUMN = f"row{_ID}|i", f"col(?:umn)?{_ID}|j"
# For each role, the names that say it outright, and then those that merely suggest it.
_NAMES = {
    "user": (
        f"(?:user|u){_KEY}",
        f"(?:customer|cust|client|member|reviewer|rater|visitor|account|person){_ID}|u(?:ser)?name",
        _ROW,
    ),
    "item": (
        f"item{_KEY}|iid",
        f"(?:movie|film|product|book|song|track|game|anime|joke|business|article){_ID}|asin|isbn|sku|itemname",
        f"title|artist{_ID}|{_COLUMN}",
    ),
    "value": (
        "(?:user|my|customer|review|star)?ratings?",
        "(?!.*(?:avg|average|mean|num|total|pred)|nratings).*ratings?|value|val|score|stars?|overall|vote|grade|rate",
        ".*ratings?",
        "count|plays|weight|quantity|amount",
    ),
}
_TIME = re.compile(".*(?:time|timestamp|date|edat|edon)|ts|when")
# Best first. A joined table may also say when a film came out, or for how long it was watched.
_RATING_TIMES = (
    "(?:unix)?(?:rat(?:ed|ing)|review(?:ed)?)(?:at|on|date|datetime|timestamp)|date(?:rat|review)ed|unixreviewtime",
    "(?:last)?(?:updated|modified)(?:at|on|date)",
    "(?:event|unix)?(?:timestamp|datetime)|ts|when|(?:rating|review|event|unix)time",
    "date|created(?:at|on|date)",
    "time|.*timestamp",
    _TIME.pattern,
)


def names_a_role(cell: str) -> bool:
    """Whether a cell shows its row to be a header. One or two letters, such as `i`, may as well be an id."""
    return len(cell) > 2 and any(re.fullmatch(name, _plain(cell)) for names in _NAMES.values() for name in names)


def time_column(width: int, header: Sequence[str] | None, taken: Collection[int]) -> int | None:
    free = [at for at in range(width) if at not in taken]
    if header:
        free = [at for name in _RATING_TIMES for at in free if re.fullmatch(name, _plain(header[at]))]
    return next(iter(free), None)


def clock_column(header: Sequence[str] | None, date: int) -> int | None:
    """The one that may add a time of day to this column: `time` beside `date`, or `rating_time` and `rating_date`."""
    plain = [_plain(name) for name in header or []]
    wanted = plain[date].replace("date", "time") if plain and "date" in plain[date] else None
    return plain.index(wanted) if wanted in plain else None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.partition(":")[0].lower())


def _ids_first(matches: list[int], plain: Sequence[str]) -> list[int]:
    """`product_id` goes before `product_name` and `sku`. Beside `item_name` it may identify something else."""
    ids = [at for at in matches if plain[at].endswith("id")]
    stems = {plain[at].removesuffix("id") for at in ids}
    rivals = [at for at in matches if plain[at].endswith(("name", "title")) and plain[at][:-4] not in stems]
    return ids + rivals if ids else matches


def assign_columns(
    source: str, names: list[str], header: Sequence[str] | None, flags: dict[str, str | None]
) -> dict[str, int]:
    """The position of each role's column: by flag, then by name, then by order where only one order is possible."""
    found = {role: find_column(source, names, flag, f"--{role}") for role, flag in flags.items() if flag is not None}
    if len(set(found.values())) < len(found):
        raise InputError("--user, --item and --value must name different columns.")
    plain = [_plain(name) for name in header or []]
    is_matrix = any(re.fullmatch(_COLUMN, name) for name in plain)  # elsewhere `row_id` numbers the lines
    for role, patterns in _NAMES.items():
        for pattern in patterns * (role not in found):
            matches = [at for at, name in enumerate(plain) if re.fullmatch(pattern, name) and at not in found.values()]
            matches = _ids_first(matches, plain) if is_matrix or pattern != _ROW else []
            if len(matches) == 1:
                found[role] = matches[0]
            if matches:  # a tie is not settled by a column with a worse name
                break
    unnamed = [role for role in flags if role not in found]
    free = [at for at in range(len(names)) if at not in found.values()]
    if header:  # pandas' row numbers and times are never ids or ratings
        free = [at for at in free if plain[at] not in ("", "unnamed", "indexlevel0") and not _TIME.fullmatch(plain[at])]
    spare = int("value" not in flags | found) if header else _SPARE_COLUMNS + ("value" not in flags)
    if header and free and re.fullmatch(f"(?:row)?{_KEY}", plain[free[0]]):  # it may number the lines
        spare = 0
    if unnamed and not 0 <= len(free) - len(unnamed) <= spare:
        raise InputError(
            f"Cannot tell which column of {source} holds the {' and the '.join(unnamed)}: it has {listed(names, 12)}. "
            f"Each row needs {', '.join(flags)}; name them with {' '.join(f'--{role} COLUMN' for role in unnamed)}."
            + " For a table with a column for each item, use `rankfold fill`."
            * (len(free) > 4)
        )
    found |= zip(unnamed, free, strict=False)
    return {role: found[role] for role in flags}
