"""Which columns of a ratings file or frame hold the user, the item, the value and the time."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rankfold.base.arrays import Array
from rankfold.base.phrases import listed
from rankfold.errors import InputError, check_choice
from rankfold.schema.codes import as_codes, column_codes
from rankfold.schema.columns import find_column
from rankfold.schema.dates import are_unix_times
from rankfold.schema.log_values import AMOUNTS, CLICKS, FEEDBACK, RATINGS

_SPARE_COLUMNS = 2  # such as a time, in a file with no header; one with more may well be a matrix
_ROWS_TO_SHOW_ORDER = 20
_KEY = "(?:id|ids|idx|index|key|no|number|code)?"
_ID = f"(?:{_KEY}|name)"
_ROW, _COLUMN = f"row{_ID}|i", f"col(?:umn)?{_ID}|j"
_AMOUNT = "(?:play|view|click|listen|purchase)?counts?|plays|views|clicks|purchases|weight|quantity|qty|amount"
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
        _AMOUNT,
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


Column = str | int | None


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    """What a user may say about a log. All but the last two are flags, and settings of `Recommender`, of the same name.

    A column is given by its name, by its number from 1 as text, or by its position from 0.
    """

    user: Column = None
    item: Column = None
    value: Column = None
    time: Column = None
    weight: Column = None
    feedback: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    usual: Mapping[str, str] = field(default_factory=dict)
    """The names that the roles' columns had when the model was fitted."""
    usual_feedback: str | None = None

    def __post_init__(self) -> None:
        if self.feedback is not None:
            check_choice("feedback", self.feedback, FEEDBACK)
        if self.feedback and self.usual_feedback and self.feedback != self.usual_feedback:
            raise InputError(
                f"The model was fitted on {self.usual_feedback}, so {self.feedback} cannot be added to it."
            )

    def after(self, fitted: "LogSettings") -> "LogSettings":
        missing, keep = fitted.missing + self.missing, fitted.keep + self.keep
        return replace(self, missing=missing, keep=keep, usual=fitted.usual, usual_feedback=fitted.usual_feedback)


def as_told(codes: Any) -> tuple[str, ...]:
    """A setting's number, word, list of them or dict of them by column, as the flag spells it."""
    if isinstance(codes, Mapping):
        return tuple(f"{name}={code}" for name, own in codes.items() for code in as_told(own))
    return () if codes is None else tuple(map(str, np.ravel(np.array(codes, object))))


@dataclass(frozen=True)
class Roles:
    source: str
    names: list[str]
    columns: dict[str, int]
    """The position of each role's column. `clock` adds a time of day to `time`."""
    settings: LogSettings
    has_header: bool
    is_file: bool

    def name(self, role: str) -> str:
        return self.names[self.columns[role]]

    def place(self, role: str) -> str:
        return f"{self.source}, column {self.name(role)!r}" if role in self.columns else "y"

    def describe(self) -> str:
        return ", ".join(f"{role} = {self.name(role)}" for role in self.columns if role not in ("time", "clock"))

    @property
    def named_feedback(self) -> str | None:
        """What the name of the values' column suggests."""
        name = _plain(self.name("value")) if "value" in self.columns else ""
        return AMOUNTS if re.fullmatch(_AMOUNT, name) else RATINGS if re.fullmatch(".*ratings?|stars?", name) else None

    def remembered(self) -> LogSettings:
        """What holds for the later logs and queries of a model that was fitted on this one."""
        names = {role: self.name(role) for role in self.columns if self.has_header}
        words = tuple(told for told in self.settings.missing if "=" not in told)
        missing = tuple(dict.fromkeys([*words, *map(str, self.missing)]))
        return LogSettings(
            missing=missing, keep=tuple(dict.fromkeys(self.settings.keep)), usual={**self.settings.usual, **names}
        )

    @property
    def missing(self) -> Array:
        """The numbers that mean no rating."""
        own = column_codes(self.source, self.names, self.settings.missing) if "value" in self.columns else []
        return np.r_[as_codes(self.settings.missing), [code for at, code in own if at == self.columns["value"]]]

    def check_order(self, batch: Any) -> None:
        """With no header, refuse first columns that are plainly not user, item and value."""
        is_told = any(getattr(self.settings, role) is not None for role in ("user", "item", "value"))
        if self.has_header or is_told or "value" not in self.columns or len(batch["user"]) < _ROWS_TO_SHOW_ORDER:
            return
        first = [str(cell).removesuffix(".0") for cell in batch["user"][:_ROWS_TO_SHOW_ORDER]]
        if len(self.names) > 3 and all(map(str.isdecimal, first)) and (np.diff(list(map(int, first))) == 1).all():
            found = "first column counts the rows"
        elif are_unix_times(np.asarray(batch["value"][:_ROWS_TO_SHOW_ORDER])):
            found = "third column holds times"
        else:
            return
        told = "--user, --item and --value by number" if self.is_file else "user=, item= and value= by position"
        clicks = f" If it has no values, add {spelled_clicks(self.is_file)}." * (len(self.names) == 3)
        raise InputError(f"{self.source} has no header, and its {found}. Name its {told}.{clicks}")


def find_roles(
    source: str,
    labels: Sequence[Any],
    header: Sequence[str] | None,
    settings: LogSettings,
    *,
    pairs: bool = False,
    has_value: bool = True,
    is_file: bool = True,
) -> Roles:
    """By setting, then by name, then by order where only one order is possible. `pairs` have only user and item."""
    names, found = list(map(str, labels)), {}
    wanted = ["user", "item"] + ["value"] * (has_value and not pairs)
    spelled = {role: f"--{role}" if is_file else f"{role}=" for role in [*wanted, *["time", "weight"] * (not pairs)]}
    for role, setting in spelled.items():
        if isinstance(told := getattr(settings, role), str):
            found[role] = find_column(source, names, told, setting)
        elif told is not None:
            if told not in labels and told not in range(len(labels)):
                raise InputError(f"{source} has no column {told!r}. Give {setting} a name, or a position from 0.")
            found[role] = labels.index(told) if told in labels else told
    if len(set(found.values())) < len(found):
        raise InputError(f"{', '.join(map(spelled.__getitem__, found))} must name different columns.")
    usual = {role: names.index(name) for role, name in settings.usual.items() if header and name in names}
    found |= {role: at for role, at in usual.items() if role in spelled.keys() - found and at not in found.values()}
    feedback = settings.feedback or (RATINGS if settings.usual_feedback == RATINGS else None)
    if unnamed := _assign(wanted, found, len(names), header, feedback):
        raise InputError(
            f"Cannot tell which column of {source} holds the {' and the '.join(unnamed)}: it has {listed(names, 12)}. "
            f"It needs columns named {', '.join(wanted)}, or only those, in order; or name them with "
            f"{' '.join(spelled[role] + ' ' * is_file + 'COLUMN' for role in unnamed)}."
            + f" If it has no values, add {spelled_clicks(is_file)}." * (unnamed == ["value"] and not feedback)
            + f" For a table with a column for each item, use {'`rankfold fill`' if is_file else 'rankfold.complete'}."
            * (len(names) - len(found) > 4)
        )
    columns = {role: found[role] for role in [*wanted, "weight"] if role in found}
    if not pairs and (time := found.get("time", _time_column(len(names), header, found.values()))) is not None:
        columns["time"] = time
        if (clock := _clock_column(header, time)) is not None and clock not in columns.values():
            columns["clock"] = clock
    return Roles(source, names, columns, settings, header is not None, is_file)


def spelled_clicks(is_file: bool) -> str:
    return "--feedback clicks" if is_file else "feedback='clicks'"


def names_a_role(cell: str) -> bool:
    """Whether a cell shows its row to be a header. One or two letters, such as `i`, may as well be an id."""
    return len(cell) > 2 and any(re.fullmatch(name, _plain(cell)) for names in _NAMES.values() for name in names)


def _time_column(width: int, header: Sequence[str] | None, taken: Collection[int]) -> int | None:
    free = [at for at in range(width) if at not in taken]
    if header:
        free = [at for name in _RATING_TIMES for at in free if re.fullmatch(name, _plain(header[at]))]
    return next(iter(free), None)


def _clock_column(header: Sequence[str] | None, date: int) -> int | None:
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


def _assign(
    wanted: list[str], found: dict[str, int], width: int, header: Sequence[str] | None, feedback: str | None
) -> list[str]:
    """Add the other roles to `found`. Returns those that cannot be told. Clicks need no value."""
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
    unnamed = [role for role in wanted if role not in found]
    free = [at for at in range(width) if at not in found.values()]
    if header:  # pandas' row numbers and times are never ids or ratings
        free = [at for at in free if plain[at] not in ("", "unnamed", "indexlevel0") and not _TIME.fullmatch(plain[at])]
    if unnamed == ["value"] and header:  # nor is a further id, such as a session's
        free = [at for at in free if not re.search("[_ ](?i:id)$|[a-z]I[dD]$", header[at])]
    if "value" in unnamed and (feedback == CLICKS or (feedback != RATINGS and len(free) == len(unnamed) - 1)):
        wanted, unnamed = wanted[:2], unnamed[:-1]
    spare = int("value" not in [*wanted, *found]) if header else _SPARE_COLUMNS + ("value" not in wanted)
    if header and free and re.fullmatch(f"(?:row)?{_KEY}", plain[free[0]]):  # it may number the lines
        spare = 0
    if unnamed and not 0 <= len(free) - len(unnamed) <= spare:
        return unnamed
    found |= zip(unnamed, free, strict=False)
    return []
