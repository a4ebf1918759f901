"""Excel and OpenDocument workbooks.

Calamine reads the cells. The archive is scanned first for two things that it does not report: a
stray cell, since it allocates 32 bytes for each position in the rectangle around a sheet's cells;
and formulas that were never calculated.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import python_calamine as calamine

from rawa_accel._utils.messages import format_names
from rawa_accel._utils.streams import InputFile
from rawa_accel.io._cells import format_cell
from rawa_accel.io._formats.rows import Row, build_untyped_table
from rawa_accel.io._options import ReadRequest, TableError, build_error
from rawa_accel.io._table import Table

_MAX_SPARSE_CELLS = 10**7
_XLSX_CELL = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^>/]*+>(?!</)')
_XLSX_FORMULA = re.compile(
    rb' r="([A-Z]{1,3})\d+"([^>/]*+)><f\b[^>]*?(?:/>|>[^<]*+</f>)(?:<v\s*/>|<v>([^<]*+)</v>)?</c>'
)
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_XLSB_ROW, _XLSB_VALUES = 0, range(2, 12)
# Calamine reports corruption itself. An .xls file is no zip archive, and its sheets are small.
_ARCHIVE_ERRORS = (
    *(BadZipFile, EOFError, ElementTree.ParseError, KeyError, RuntimeError),
    *(struct.error, zlib.error),
)
_UNCALCULATED = "has formulas that were never calculated (open the workbook and save it again)"
_Extent = tuple[int, int, int]
"""The last row and column in which some cells lie, counted from 1, and their count."""


def open_spreadsheet(file: InputFile, request: ReadRequest) -> Table:
    check_extent(file.path, request.options.sheet)
    try:
        # Given a path, Calamine would go by its suffix.
        with file.path.open("rb") as stream, calamine.load_workbook(stream) as book:
            sheet = _select_sheet(book, request.options.sheet)
    except calamine.CalamineError as error:
        raise TableError(f"It is not a readable workbook ({error}).") from error
    table = build_untyped_table(_read_rows(sheet, request.options.skip_rows), request)
    uncalculated = _find_uncalculated_columns(file.path, sheet.name)
    for column in table.columns:
        column.error = _UNCALCULATED if column.position in uncalculated else ""
    return table


def check_extent(path: Path, name: str | None) -> None:
    """Refuse a workbook if the sheet `name`, or else any visible one, is huge and mostly empty."""
    with suppress(*_ARCHIVE_ERRORS), ZipFile(path) as archive:
        for sheet, extents in _scan_sheets(archive, name):
            row = column = cell_count = 0
            for bottom, right, count in extents:
                row, column, cell_count = max(row, bottom), max(column, right), cell_count + count
            if row * column > max(_MAX_SPARSE_CELLS, 4 * cell_count):
                raise TableError(
                    f"The sheet {sheet!r} reaches row {row:,} and column {column:,}, but only "
                    f"{cell_count:,} cells are filled. The limit for a mostly empty sheet is "
                    f"{_MAX_SPARSE_CELLS:,} cells. Delete the stray cells outside the table."
                )


def _select_sheet(book: calamine.CalamineWorkbook, name: str | None) -> calamine.CalamineSheet:
    if name is not None:
        if name not in book.sheet_names:
            raise TableError(f"It has no sheet {name!r}, only {format_names(book.sheet_names)}.")
        return book.get_sheet_by_name(name, load_merged_cells=False)
    visible = [
        book.get_sheet_by_name(each.name, load_merged_cells=False)
        for each in book.sheets_metadata
        if each.visible == calamine.SheetVisibleEnum.Visible
        and each.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    filled = [sheet for sheet in visible if sheet.height]
    sheets = [sheet for sheet in filled if sheet.width > 1] or filled  # Remarks have one column.
    if not sheets:
        raise TableError("It is empty.")
    if len(sheets) > 1:
        names = format_names([sheet.name for sheet in sheets])
        raise build_error("It has data on the sheets {0}. Name one with {sheet}.", names)
    return sheets[0]


def _read_rows(sheet: calamine.CalamineSheet, skip_rows: int) -> Iterator[Row]:
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]
    for number, values in islice(enumerate(sheet.iter_rows(), 1), skip_rows, None):
        if any(cells := list(map(format_cell, values))):
            yield Row(number, margin + cells)


def _find_uncalculated_columns(path: Path, name: str) -> set[int]:
    """Return the positions of an .xlsx sheet's columns with a formula that has no stored result.

    openpyxl stores none. XlsxWriter stores 0, and asks for a recalculation when the file opens.
    """
    results: dict[bytes, set[bytes]] = {}
    with suppress(*_ARCHIVE_ERRORS), ZipFile(path) as archive:
        is_stale = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
        for _, member in _list_xlsx_sheets(archive, name):
            for piece in _read_xlsx_rows(archive.open(member)):
                for letters, kind, value in _XLSX_FORMULA.findall(piece) if b"<f" in piece else ():
                    # A text formula may well result in "".
                    result = value if value in (b"", b"0") and b'"str"' not in kind else b"other"
                    results.setdefault(letters, set()).add(result)
    stale = (key for key, each in results.items() if b"" in each or (is_stale and each == {b"0"}))
    return set(map(_parse_column_letters, stale))


def _scan_sheets(archive: ZipFile, name: str | None) -> Iterator[tuple[str, Iterator[_Extent]]]:
    members = archive.namelist()
    if "content.xml" in members:  # All of its sheets are loaded, whichever one is read.
        with archive.open("content.xml") as file:
            events = ElementTree.iterparse(file, ["start", "end"])
            for _, element in events:
                if element.tag == f"{_ODS}table":
                    yield element.get(f"{_ODS}name", ""), _scan_ods(events)
    elif "xl/workbook.bin" in members:
        for member in filter(re.compile(r"xl/worksheets/[^/]+\.bin").fullmatch, members):
            with archive.open(member) as file:
                yield Path(member).stem, _scan_xlsb(file)
    else:
        for sheet, member in _list_xlsx_sheets(archive, name):
            yield sheet, _scan_xlsx(archive.open(member))


def _list_xlsx_sheets(archive: ZipFile, name: str | None) -> Iterator[tuple[str, str]]:
    """Yield the name and the archive member of the sheet `name`, or else of each visible one."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        fields = {key.rpartition("}")[2]: value for key, value in sheet.items()}
        if fields["name"] == name or (name is None and fields.get("state", "visible") == "visible"):
            yield fields["name"], "xl/" + targets[fields["id"]].lstrip("/").removeprefix("xl/")


def _read_xlsx_rows(file: IO[bytes]) -> Iterator[bytes]:
    """Yield overlapping pieces of a sheet's XML, for patterns, which are faster than a parser."""
    with file:
        overlap = b""
        while piece := file.read(2**20):
            yield overlap + piece
            overlap = piece[-1000:]


def _scan_xlsx(file: IO[bytes]) -> Iterator[_Extent]:
    for cells in filter(None, map(_XLSX_CELL.findall, _read_xlsx_rows(file))):
        columns = map(_parse_column_letters, {letters for letters, _ in cells})
        yield max(map(int, {row for _, row in cells})), max(columns), len(cells)


def _parse_column_letters(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)


def _scan_ods(events: Iterator[tuple[str, ElementTree.Element]]) -> Iterator[_Extent]:
    """Scan an .ods sheet. A run of equal rows or cells is stored once, with its length."""
    row = 0
    for event, element in events:
        if element.tag == f"{_ODS}table":
            return
        if event == "end" and element.tag == f"{_ODS}table-row":
            height, column = int(element.get(f"{_ODS}number-rows-repeated", 1)), 0
            row += height
            for cell in element:
                width = int(cell.get(f"{_ODS}number-columns-repeated", 1))
                column += width
                if any(key.endswith("}value-type") for key in cell.attrib):
                    yield row, column, height * width
            element.clear()


def _scan_xlsb(file: IO[bytes]) -> Iterator[_Extent]:
    """Scan an .xlsb sheet. A record is a type, a length, and a row or column counted from 0."""

    def read_varint() -> int:
        value = shift = 0
        while (byte := file.read(1)) and shift < 28:
            value, shift = value | (byte[0] & 127) << shift, shift + 7
            if byte[0] < 128:
                return value
        return -1

    row = 0
    while (record_type := read_varint()) >= 0:
        record = file.read(read_varint())
        if record_type == _XLSB_ROW:
            row = struct.unpack_from("<I", record)[0] + 1
        elif record_type in _XLSB_VALUES:
            yield row, struct.unpack_from("<I", record)[0] + 1, 1
