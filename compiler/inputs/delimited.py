"""CSV and TSV as spreadsheets save them: any usual delimiter, empty rows, a title above the header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

_DELIMITERS = (",", "\t", ";", "|")
_COLUMN_NAME = re.compile(r"\s*[\w.\[\]-]*\s*")
_TITLE_LINES = 10
Line = tuple[int, list[str]]


def read_delimited(text: str, usual: str) -> list[dict[str, Any]]:
    """Raises ValueError, naming the line, where a row does not have the header's columns."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    declared = re.match(r"sep=(.)(?=[\r\n])", text)
    if declared:
        return _records(_lines(text[declared.end() :], declared[1]))
    # The header decides, so that a row with a stray delimiter is a fault and not a reason to try another.
    candidates = [usual, *(delimiter for delimiter in _DELIMITERS if delimiter in text)]
    return _records(_lines(text, max(candidates, key=lambda delimiter: _header_width(text, delimiter))))


def _header_width(text: str, delimiter: str) -> int:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    lines = _below_title(list(itertools.islice(_filled(reader), _TITLE_LINES)))
    return len(lines[0][1]) if lines else 0


def _filled(reader: Any) -> Iterator[Line]:
    return ((reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells))


def _lines(text: str, delimiter: str) -> list[Line]:
    # In a TSV file a quote is often just a character, so it quotes only if the whole file allows that.
    styles: tuple[Any, ...] = (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,)
    for quoting in styles:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True)
        try:
            lines = list(_filled(reader))
        except csv.Error:
            continue
        return _below_title(lines)
    raise ValueError(f'line {reader.line_num} has a quote that is not closed, or not doubled ("")')


def _below_title(lines: list[Line]) -> list[Line]:
    for at, (_, cells) in enumerate(lines[:_TITLE_LINES]):
        filled = [cell for cell in cells if cell.strip()]
        if len(filled) > 1:
            return lines[at:] if all(_COLUMN_NAME.fullmatch(cell) for cell in cells) else lines
        if len(cells) == 1 and cells[0].isidentifier() and cells[0].islower():
            break  # the header of a table with one column
    return lines


def _records(lines: list[Line]) -> list[dict[str, Any]]:
    if not lines:
        return []
    header = [name.strip() for name in lines[0][1]]
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(f"the header has `{name}` twice")
    named = len(header) - next(at for at, name in enumerate(reversed(header)) if name)
    records = []
    for number, cells in lines[1:]:
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            advice = "put quotes around text that holds the delimiter, and leave no cell out"
            raise ValueError(f"line {number} has {len(cells)} cells and the header has {named}; {advice}")
        if named > 1 and cells == lines[0][1]:
            raise ValueError(f"line {number} repeats the header")
        records.append({name: cell for name, cell in zip(header, cells) if name})
    return records
