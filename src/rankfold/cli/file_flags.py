"""The flags that override what is found from a file, shared by every command that reads one."""

from typing import Annotated

from typer import Option

from rankfold.io.options import ReadOptions

Separator = Annotated[str | None, Option(metavar="MARK", help="Between fields: a mark such as ';', or tab, or spaces.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help="The decimal mark, '.' or ','.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="If not UTF-8, UTF-16 or Windows-1252.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a row names the columns.")]
Skip = Annotated[int | None, Option(min=0, max=10**6, metavar="N", help="Lines above the header.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The worksheet of an xlsx file.")]
Missing = Annotated[
    list[str] | None,
    Option(metavar="VALUE", help="A number or word that marks a gap: -200, or Q1,Q2=9 for some columns. Repeatable."),
]
Keep = Annotated[
    list[str] | None, Option(metavar="VALUE", help="A number that looks like such a mark, but is data. Repeatable.")
]
Use = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A measurement that was taken for an id or a time. Repeatable.")
]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="A column to leave out. Repeatable.")]


def read_options(
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    skip: Skip = None,
    sheet: Sheet = None,
    missing: Missing = None,
    keep: Keep = None,
) -> ReadOptions:
    return ReadOptions(
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        header=header,
        skip=skip,
        sheet=sheet,
        missing=tuple(missing or ()),
        keep=tuple(keep or ()),
    )
