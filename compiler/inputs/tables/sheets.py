"""Reads the table in an Excel workbook."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tracelang import limits
from tracelang.compiler.inputs.tables.grid import TITLE_LINES, Line, below_title, is_filled, records_of
from tracelang.errors import TracelangError, listing

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

_PLAIN_FORMATS = ("general", "@", "0")
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_FORMULA = object()


class NotText:
    """A cell whose text the spreadsheet did not keep. It is refused where it is used, so other columns still serve."""

    def __init__(self, description: str):
        self.description = description

    def __repr__(self) -> str:
        return self.description


class FormattedNumber(NotText):
    """A number such as 50% or 007. Its value is sound, but its digits are not what the sheet shows."""

    def __init__(self, value: float, number_format: str):
        super().__init__(f"the number {value} in the format {number_format}")
        self.value = value

    def __float__(self) -> float:
        return float(self.value)


def read_sheet(content: bytes) -> list[dict[str, object]]:
    """Reads the rows. Raises ValueError unless the workbook holds exactly one table."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            sheets = _sheets(content)
    except (TracelangError, MemoryError):
        raise
    except Exception:  # openpyxl passes on whatever its zip and XML readers raise
        raise ValueError("it is not a whole .xlsx workbook, or it has a password") from None
    tables = {name: lines for name, lines in sheets.items() if len(lines) > 1}
    # Beside a table, a sheet with one column is notes.
    wide = {name: lines for name, lines in tables.items() if _has_columns(lines)} or tables
    if len(wide) > 1:
        raise ValueError(f"the sheets {listing(f'`{name}`' for name in wide)} each hold a table; hide all but one")
    return records_of(below_title(next(iter(wide.values()), [])), "give each column a name")


def _has_columns(lines: list[Line[object]]) -> bool:
    return any(sum(map(is_filled, cells)) > 1 for _, cells in lines[:TITLE_LINES])


def _sheets(content: bytes) -> dict[str, list[Line[object]]]:
    import openpyxl

    limits.check_memory(4 * sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()))
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, keep_links=False)
    sheets = {sheet.title: dict(_rows(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    computed = [name for name, rows in sheets.items() if any(_FORMULA in cells for cells in rows.values())]
    if computed:  # openpyxl gives formulas or their results, never both
        results = openpyxl.load_workbook(io.BytesIO(content), read_only=True, keep_links=False, data_only=True)
        for name in computed:
            _fill_in_results(sheets[name], results[name])
    return {name: _without_empty_lines(rows) for name, rows in sheets.items()}


def _cells(sheet: "Worksheet") -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
    sheet.reset_dimensions()  # some programs state too small a size, and rows would be lost
    for number, row in enumerate(sheet.iter_rows(), 1):
        limits.TABLE_ROWS.check(number)
        if row:
            limits.check_memory(300 + 100 * len(row))
            yield number, row


def _rows(sheet: "Worksheet") -> Iterator[Line[object]]:
    return ((number, [_value(cell) for cell in row]) for number, row in _cells(sheet))


def _fill_in_results(rows: dict[int, list[object]], sheet: "Worksheet") -> None:
    for number, row in _cells(sheet):
        for at, cell in enumerate(row):
            if rows[number][at] is _FORMULA:
                is_lost = cell.value is None and cell.data_type != "str"
                rows[number][at] = NotText("a formula with no saved result") if is_lost else _value(cell)


def _value(cell: "ReadOnlyCell") -> object:
    value = cell.value
    if value is None:
        return ""
    match cell.data_type:
        case "f":
            return _FORMULA
        case "e":
            return NotText(f"the spreadsheet error {value}")
        case "d":
            return NotText(f"the date or time {value}")
        case "n" if cell.number_format.lower() not in _PLAIN_FORMATS or (cell.number_format == "0" and value % 1):
            return FormattedNumber(value, cell.number_format)
    return _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value) if isinstance(value, str) else value


def _without_empty_lines(rows: dict[int, list[object]]) -> list[Line[object]]:
    """Keeps only the rows and columns that have something in them."""
    lines = [(number, cells) for number, cells in rows.items() if any(map(is_filled, cells))]
    used = sorted({at for _, cells in lines for at, cell in enumerate(cells) if cell != ""})
    limits.check_memory(8 * len(lines) * len(used))
    return [(number, [cells[at] if at < len(cells) else "" for at in used]) for number, cells in lines]
