"""Finding the columns that a flag names."""

import re
import unicodedata
from collections.abc import Sequence

from rankfold.base.phrases import listed
from rankfold.errors import InputError


def find_column(source: str, names: Sequence[str], wanted: str, flag: str) -> int:
    """The position of the column that a flag gives by name, in any case, or by its number from 1."""
    for spelling in (str, lambda name: unicodedata.normalize("NFC", name).casefold()):
        matches = [at for at, name in enumerate(names) if spelling(name) == spelling(wanted.strip())]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{source} has {len(matches)} columns named {wanted!r}. Give {flag} a column's number.")
    if re.fullmatch("[0-9]{1,9}", wanted) and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    raise InputError(
        f"{source} has no column {wanted!r}. Give {flag} a number from 1 to {len(names)}, "
        f"or one of: {listed(names, 20)}."
    )


def find_columns(source: str, names: Sequence[str], wanted: Sequence[str], flag: str) -> list[int]:
    """As `find_column`, for a flag that may be repeated or hold a list with commas."""
    known = {name.casefold() for name in names} if wanted else set()
    parts = (part for text in wanted for part in ([text] if text.casefold() in known else text.split(",")))
    return [find_column(source, names, part, flag) for part in parts]
