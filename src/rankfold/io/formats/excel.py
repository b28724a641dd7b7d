"""xlsx workbooks: reading a sheet, changing some of its cells, and writing a new one."""

import io
import posixpath
import re
import zipfile
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any, BinaryIO

import fastexcel
import numpy as np
import polars as pl
import xlsxwriter
from lxml import etree
from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from rankfold.base.arrays import Array, check_memory
from rankfold.errors import InputError
from rankfold.io.dialect import Dialect
from rankfold.io.layout import NameTest
from rankfold.io.limits import check_cells, check_packing
from rankfold.io.options import ReadOptions
from rankfold.io.rows import Records, RowReader
from rankfold.io.streams import Format, Source, damage_reported

MAX_ROWS, MAX_COLUMNS, MAX_TEXT = 1_048_576, 16_384, 32_767
_BYTES_PER_XML_BYTE = 30  # of a parsed tree
_FEW_CELLS = 1 << 22


class SheetReader(RowReader):
    """The sheet that `--sheet` names, or the first that holds a table, read as the text of its CSV export."""

    unit = "row"

    def __init__(self, source: Source, options: ReadOptions, is_name: NameTest | None = None) -> None:
        self.name, self.data, self.dialect = source.name, source.whole(), Dialect(decimal=options.decimal)
        with damage_reported(source.name, Format.EXCEL), zipfile.ZipFile(io.BytesIO(self.data)) as book:
            size = sum(member.file_size for member in book.infolist())
            check_packing(source.name, len(self.data), size)
            check_memory(_BYTES_PER_XML_BYTE * size, f"Opening {source.name}", "Save it as CSV.")
            self.members = _find_sheets(source.name, book, options.sheet)
            workbook = fastexcel.read_excel(self.data)
            for sheet in [*self.members, next(iter(self.members))]:  # back to the first, if none has a table
                self.sheet = sheet
                xml = book.read(self.members[sheet])
                _check_extent(source.name, xml)
                check_packing(source.name, len(self.data), _shared_text_size(book, xml))
                texts, floats = (
                    workbook.load_sheet(self.sheet, header_row=None, skip_rows=0, dtypes=kind)
                    for kind in ("string", "float")
                )
                numbers = floats.to_polars()
                if len(self.members) == 1 or (numbers.width > 1 and sum(numbers.count().row(0)) > 3):
                    break
            if numbers.is_empty():
                raise InputError(f"{self.name} has nothing in its sheet {self.sheet!r}. Name another with --sheet.")
            self.first_column = texts.selected_columns[0].absolute_index
            self.n_formulas = {at - self.first_column: count for at, count in _count_formulas(xml).items()}
            records = _as_records(texts.to_polars(), numbers)
            merged = _merged_ranges(xml, self.first_column, numbers.shape)
        super().__init__(source.name, iter([records]), options, is_name)
        self._is_covered = np.zeros(numbers.shape, bool)
        if merged := [(rows, columns) for rows, columns in merged if rows.start + 1 >= self.first_line]:
            self.records = iter([self._spread(records, merged, numbers)])

    def _spread(self, records: Records, merged: list[tuple[slice, slice]], numbers: pl.DataFrame) -> Records:
        """A merged number holds for all its cells, and text for all its rows. Alone across a row, text is a heading."""
        cells, shape = records.fields.explode(), numbers.shape
        is_given = (cells != "").to_numpy().reshape(shape)
        is_number = numbers.select(pl.all().is_not_null()).to_numpy()
        origins, is_empty = np.arange(len(cells)).reshape(shape), records.is_empty.copy()
        is_heading = np.zeros(len(is_empty), bool)
        for rows, columns in merged:
            corner = rows.start, columns.start
            self._is_covered[rows, columns], self._is_covered[corner] = True, False
            if is_number[corner] or columns.stop - columns.start == 1 or is_given[rows].sum() > 1:
                origins[rows, columns if is_number[corner] else columns.start] = origins[corner]
                is_empty[rows] &= ~is_given[corner]
            else:
                is_heading[rows] = True
        fields = cells.gather(origins.ravel()).reshape(shape).arr.to_list()
        return records._replace(fields=fields, is_empty=is_empty).take(~is_heading)

    def describe_format(self) -> str:
        return f"Excel sheet {self.sheet!r}" + f" of {len(self.members)}, which --sheet changes" * (
            len(self.members) > 1
        )

    def write_changed(self, file: BinaryIO, lines: Array, columns: Array, values: Array) -> None:
        """Copy the workbook with these cells set to numbers or words, given in reading order.

        The sheet's XML is edited where it stands. Loading and saving with a library would drop charts, and the
        stored results of formulas.
        """
        shown = ~self._is_covered[lines - 1, columns]  # a value under a merged cell would be hidden, and yet be summed
        lines, columns, values = lines[shown], columns[shown], values[shown]
        with damage_reported(self.name, Format.EXCEL), zipfile.ZipFile(io.BytesIO(self.data)) as book:
            parts = {name: book.read(name) for name in book.namelist()}
            sheet = _parse(parts[self.members[self.sheet]])
            _set_cells(self.name, sheet.find("{*}sheetData"), lines, columns + self.first_column, values)
            parts[self.members[self.sheet]] = _serialise(sheet)
            _ask_for_recalculation(parts)
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as copy:
            for name, content in parts.items():
                copy.writestr(name, content)


def write_sheet(frame: pl.DataFrame, file: BinaryIO, *, header: bool) -> None:
    """A new workbook, in which text is never taken for a formula or a link."""
    longest = max((column.str.len_chars().max() or 0 for column in frame if column.dtype == pl.String), default=0)
    if frame.height + header > MAX_ROWS or frame.width > MAX_COLUMNS or longest > MAX_TEXT:  # type: ignore[operator]
        raise InputError(
            f"A table of {frame.height:,} × {frame.width:,} does not fit a worksheet, which holds {MAX_ROWS:,} × "
            f"{MAX_COLUMNS:,} cells of {MAX_TEXT:,} characters. Write a .csv or .parquet file."
        )
    settings = {"in_memory": True, "default_date_format": "yyyy-mm-dd hh:mm:ss", "remove_timezone": True}
    with xlsxwriter.Workbook(buffer := io.BytesIO(), settings | {"nan_inf_to_errors": True}) as book:
        sheet = book.add_worksheet()
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        # A worksheet's numbers have 15 digits, so longer ids go in as text.
        sheet.add_write_handler(int, lambda s, r, c, n, *_: s.write_string(r, c, str(n)) if abs(n) >= 1e15 else None)
        if header:
            sheet.write_row(0, 0, frame.columns)
        for at, row in enumerate(frame.iter_rows(), header):
            sheet.write_row(at, 0, row)
    file.write(buffer.getbuffer())


def _parse(xml: bytes) -> Any:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, no_network=True))


def _serialise(tree: Any) -> bytes:
    return etree.tostring(tree, xml_declaration=True, encoding="UTF-8", standalone=True)


def _find_sheets(name: str, book: zipfile.ZipFile, wanted: str | None) -> dict[str, str]:
    """The sheet that is wanted, or else the visible ones, each with the member of the archive that holds it."""
    if "xl/workbook.xml" not in book.namelist():
        raise InputError(f"{name} is a zip archive, but not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")
    targets = {link.get("Id"): link.get("Target") for link in _parse(book.read("xl/_rels/workbook.xml.rels"))}
    sheets, found = list(_parse(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")), {}
    for sheet in sheets:
        target = targets[next(value for key, value in sheet.items() if key.endswith("}id"))]
        shown = sheet.get("state", "visible") == "visible" and "chartsheets/" not in target
        if sheet.get("name").casefold() == wanted.casefold() if wanted else shown:
            found[sheet.get("name")] = posixpath.normpath(posixpath.join("/xl", target))[1:]
    if not found:
        listed = ", ".join(sheet.get("name") for sheet in sheets)
        raise InputError(f"{name} has no sheet {repr(wanted) if wanted else 'in view'}. Give --sheet one of: {listed}.")
    return found


def _as_records(texts: pl.DataFrame, numbers: pl.DataFrame) -> Records:
    cells, exact = (frame.select(pl.concat_list(pl.all())).to_series().explode() for frame in (texts, numbers))
    rounded = (cells.cast(pl.Float64, strict=False) != exact).fill_null(False)  # as text, fastexcel keeps nine decimals
    cells = exact.cast(pl.String).zip_with(rounded, cells).fill_null("")
    is_empty = (cells.str.strip_chars() != "").to_numpy().reshape(texts.shape).sum(1) == 0
    return Records(cells.reshape(texts.shape).arr.to_list(), np.arange(texts.height) + 1, is_empty, False)


def _merged_ranges(xml: bytes, first_column: int, shape: tuple[int, int]) -> list[tuple[slice, slice]]:
    """The rows and columns of each, within the rectangle that was read."""
    ranges, room = [], shape[0] * shape[1]
    for reference in re.findall(rb"""mergeCell\s+ref=["']([A-Z]{1,3}[0-9]+:[A-Z]{1,3}[0-9]+)""", xml):
        corners = np.array([xl_cell_to_rowcol(cell) for cell in reference.decode().split(":")]) - (0, first_column)
        (top, left), (bottom, right) = corners[0].tolist(), np.minimum(corners[1] + 1, shape).tolist()
        if 0 <= top < bottom and 0 <= left < right:
            ranges.append((slice(top, bottom), slice(left, right)))
            if (room := room - (bottom - top) * (right - left)) < 0:
                raise ValueError("its merged cells overlap")
    return ranges


def _check_extent(name: str, xml: bytes) -> None:
    """The reader allocates the whole rectangle, however few cells stand at its corners."""
    # A cell that only has a format closes itself, and does not count.
    cells = pl.Series([xml.decode()]).str.extract_all(r"<(?:\w+:)?c(?:\s[^>]*[^/>]|\s)?>").explode().drop_nulls()
    if cells.is_empty():
        return
    places = cells.str.extract_groups(r"""\sr\s*=\s*["']([A-Za-z]+)([0-9]+)""").struct.unnest()
    if places["1"].has_nulls():
        rows = _by_position(_parse(xml).iterfind("{*}sheetData/{*}row"), _row_of)
        n_rows, n_columns = (
            max(rows) + 1,
            max(max(_by_position(row, _column_of), default=0) for row in rows.values()) + 1,
        )
    else:
        n_rows, n_columns = max(map(int, places["2"].unique())), max(map(_column_of, places["1"].unique())) + 1
    if n_rows * n_columns > max(_FEW_CELLS, 1000 * len(cells)):
        raise InputError(
            f"{name} has {len(cells):,} cells spread over {n_rows:,} rows and {n_columns:,} columns. "
            "Delete the stray cells beyond the table."
        )
    check_cells(name, n_rows, n_columns)


def _shared_text_size(book: zipfile.ZipFile, xml: bytes) -> int:
    """A text is stored once, and the reader copies it into every cell that uses it."""
    texts = b"".join(book.read(name) for name in book.namelist() if name.lower().endswith("sharedstrings.xml"))
    sizes = dict(enumerate(map(len, re.split(rb"<(?:\w+:)?si\b", texts)[1:])))
    uses = Counter(re.findall(rb"""t=["']s["'][^<>]{0,200}>\s*<(?:\w+:)?v>\s*([0-9]+)""", xml))
    return sum(count * sizes.get(int(index), 0) for index, count in uses.items())


def _count_formulas(xml: bytes) -> dict[int, int]:
    """For each column that has formulas, none of which looks at another sheet."""
    if not re.search(rb"[<:]f[ >]", xml):
        return {}
    found = re.findall(rb"""\sr=["']([A-Z]{1,3})[0-9]+["'][^<>]{0,200}>\s*<(?:\w+:)?f[ >]([^<]*)""", xml)
    linked = {letters for letters, formula in found if b"!" in formula}
    return Counter(_column_of(letters.decode()) for letters, _ in found if letters not in linked)


def _row_of(reference: str) -> int:
    return int(reference) - 1


@lru_cache(MAX_COLUMNS)
def _column_of(reference: str) -> int:
    """From 0: `B7` and `B` give 1."""
    if not (found := re.fullmatch("([A-Za-z]{1,3})[0-9]*", reference)):
        raise ValueError(f"it has a cell at {reference[:20]!r}")
    return xl_cell_to_rowcol(f"{found[1].upper()}1")[1]


def _set_cells(name: str, data: Any, lines: Array, columns: Array, values: Array) -> None:
    space, changes = data.tag.removesuffix("sheetData"), defaultdict[int, dict[int, float | str]](dict)
    for line, column, value in zip(lines.tolist(), columns.tolist(), values.tolist(), strict=True):
        changes[line - 1][column] = value
    rows = _children(data, f"{space}row", _row_of, {at: str(at + 1) for at in changes})
    for at, new in changes.items():
        rows[at].attrib.pop("spans", None)
        cells = _children(rows[at], f"{space}c", _column_of, {k: xl_rowcol_to_cell(at, k) for k in new})
        for column, value in new.items():
            cell = cells[column]
            if cell.find(f"{space}f") is not None and not cell.findtext(f"{space}v") and cell.get("t") != "str":
                raise InputError(
                    f"{name}, cell {xl_rowcol_to_cell(at, column)} holds a formula that has never been calculated, "
                    "and a fill would replace it. Open and save the workbook in a spreadsheet program first."
                )
            cell.attrib.pop("t", None)
            cell[:] = [part for part in cell if part.get("ref")]  # a formula that other cells share has to stay
            if isinstance(value, str) and value not in ("true", "false"):
                cell.set("t", "inlineStr")  # which is never taken for a formula
                etree.SubElement(etree.SubElement(cell, f"{space}is"), f"{space}t").text = value
                continue
            if isinstance(value, str):
                cell.set("t", "b")
            etree.SubElement(cell, f"{space}v").text = repr(int(value == "true") if isinstance(value, str) else value)


def _children(parent: Any, tag: str, position_of: Callable[[str], int], needed: dict[int, str]) -> dict[int, Any]:
    """By position, with the `needed` ones added, under the references given, where they are absent."""
    found = _by_position(parent.iterchildren(tag), position_of)
    present = sorted(found)
    for at in sorted(needed.keys() - found.keys()):
        found[at] = etree.SubElement(parent, tag, r=needed[at])
        if (later := bisect(present, at)) < len(present):
            found[present[later]].addprevious(found[at])
    return found


def _by_position(elements: Any, position_of: Callable[[str], int]) -> dict[int, Any]:
    """An element that does not give its position follows the one before."""
    found, at = {}, -1
    for element in elements:
        at = position_of(reference) if (reference := element.get("r")) else at + 1
        found[at] = element
    return found


def _ask_for_recalculation(parts: dict[str, bytes]) -> None:
    """Formulas may depend on the new values, and Excel rejects a calculation chain that lists a replaced one."""
    book = _parse(parts["xl/workbook.xml"])
    for settings in book.iterfind("{*}calcPr"):
        settings.set("fullCalcOnLoad", "1")
    parts["xl/workbook.xml"] = _serialise(book)
    if parts.pop("xl/calcChain.xml", None) is not None:
        for name in ("[Content_Types].xml", "xl/_rels/workbook.xml.rels"):
            index = _parse(parts[name])
            index[:] = [entry for entry in index if not any(v.endswith("calcChain.xml") for v in entry.values())]
            parts[name] = _serialise(index)
