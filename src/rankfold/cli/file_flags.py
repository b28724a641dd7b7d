"""The flags that override what is found from a file, shared by every command that reads one."""

from collections.abc import Callable, Collection
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

from typer import Option

from rankfold.io.options import ReadOptions

Command = Callable[..., None]

Use = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A measurement that was taken for an id or a time. Repeatable.")
]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="A column to leave out. Repeatable.")]

# One for each field of ReadOptions.
_READING = {
    "missing": Annotated[
        list[str] | None,
        Option(
            metavar="VALUE", help="A number or word that marks a gap: -200, or Q1,Q2=9 for some columns. Repeatable."
        ),
    ],
    "keep": Annotated[
        list[str] | None, Option(metavar="VALUE", help="A number that looks like such a mark, but is data. Repeatable.")
    ],
    "separator": Annotated[
        str | None, Option(metavar="MARK", help="Between fields: a mark such as ';', or tab, or spaces.")
    ],
    "decimal": Annotated[str | None, Option(metavar="MARK", help="The decimal mark, '.' or ','.")],
    "encoding": Annotated[str | None, Option(metavar="NAME", help="If not UTF-8, UTF-16 or Windows-1252.")],
    "header": Annotated[bool | None, Option("--header/--no-header", help="Whether a row names the columns.")],
    "skip": Annotated[int | None, Option(min=0, max=10**6, metavar="N", help="Lines above the header.")],
    "sheet": Annotated[str | None, Option(metavar="NAME", help="The worksheet of an xlsx file.")],
}


def with_read_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command the flags for reading, which reach it as one `ReadOptions` in its first parameter."""
    hints = {name: hint for name, hint in _READING.items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def flagged(**values: Any) -> None:
            given = {name: values.pop(name) for name in hints}
            for name in ("missing", "keep"):
                given[name] = tuple(given.get(name) or ())
            command(ReadOptions(**given), **values)

        _, *own = signature(command).parameters.values()
        added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint) for name, hint in hints.items()]
        flagged.__signature__ = signature(command).replace(parameters=own + added)  # type: ignore[attr-defined]
        flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return flagged

    return decorate
