"""What a user may say about a file. Whatever is left unsaid is found from the file itself."""

from dataclasses import dataclass

from rankfold.errors import InputError, check_choice

SPACES = "spaces"  # the separator of aligned columns: any run of blanks
SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "pipe", " ": "space", SPACES: SPACES}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each field is the command-line flag of the same name.

    `skip` counts the lines above the header. `missing` adds spellings or numbers that mean a gap, and `keep` names
    numbers that look like such a code but are data.
    """

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip: int | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal is not None:
            check_choice("--decimal", self.decimal, (".", ","))
        if self.separator is not None:
            by_name = {name: mark for mark, name in SEPARATOR_NAMES.items()} | {r"\t": "\t"}
            object.__setattr__(self, "separator", by_name.get(self.separator, self.separator))
            if not self.separator or set(self.separator) & set('"\r\n'):
                raise InputError(f"--separator cannot be {self.separator!r}. Give a mark such as ';', tab or spaces.")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, ValueError):
                raise InputError(f"--encoding {self.encoding} is not known. Try utf-8, utf-16 or cp1252.") from None
