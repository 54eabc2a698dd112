"""Reads CSV and TSV as spreadsheets save them and people type them, with any usual delimiter."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from tracelang import limits
from tracelang.compiler.inputs.tables.grid import TITLE_LINES, Line, below_title, filled_width, records_of

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = (",", "\t", ";", "|")
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")
_BREAK = re.compile(r"\r\n?|\n")
_ADVICE = "put quotes around text that holds the delimiter, and leave no cell out"


def read_delimited(text: str, usual: str) -> list[dict[str, object]]:
    """Reads the rows. Raises ValueError, naming the line, if the text is not one table."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = max(text.count("\n"), text.count("\r"))
    limits.check_memory(400 * lines + 90 * max(map(text.count, _DELIMITERS)))
    declared = re.match(r'sep=([^"\r\n])(?=[\r\n])', text)
    if declared:
        text, delimiter = text[declared.end() :], declared[1]
    else:
        # The header decides, so that a row with a stray delimiter is a fault and not a reason to try another.
        candidates = dict.fromkeys([usual, *(each for each in _DELIMITERS if each in text)])
        delimiter = max(candidates, key=lambda each: len(_header(text, each)))
    if lines > limits.TABLE_ROWS.most:  # count the rows before keeping them in memory
        rows = itertools.islice(filter(None, _reader(text, delimiter)), limits.TABLE_ROWS.most + 2)
        limits.TABLE_ROWS.check(sum(1 for _ in rows) - 1)
    return records_of(_lines(_without_padding(text, delimiter), delimiter), _ADVICE)


def _reader(text: str, delimiter: str, quoting: Literal[0, 3] = csv.QUOTE_MINIMAL, strict: bool = False) -> "Reader":
    return csv.reader(map(re.Match.group, _LINE.finditer(text)), delimiter=delimiter, quoting=quoting, strict=strict)


def _filled(reader: "Reader") -> Iterator[Line[str]]:
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def _header(text: str, delimiter: str) -> list[str]:
    lines = below_title(list(itertools.islice(_filled(_reader(text, delimiter)), TITLE_LINES)))
    return lines[0][1] if lines else []


def _without_padding(text: str, delimiter: str) -> str:
    """Removes the space after each delimiter, if every line and the header are written like `a, b, c`.

    The spaces stay if they come only before single words, since those may be answers with their leading space.
    """
    header = _header(text, delimiter)
    if len(header) < 2 or header[0].startswith(" ") or not all(name.startswith(" ") for name in header[1:]):
        return text
    own = re.escape(delimiter)
    field = re.compile(rf'(?:({own})( ?)|(?<![^\r\n]))("(?:[^"]++|"")*+"|[^{own}\r\n]*+)')
    later = [(found[2], found[3]) for found in field.finditer(text) if found[1] and found[3]]
    is_padded = all(space or cell.startswith('"') for space, cell in later)
    if is_padded and any(space and (cell.startswith('"') or " " in cell.strip()) for space, cell in later):
        return field.sub(r"\1\3", text)
    return text


def _lines(text: str, delimiter: str) -> list[Line[str]]:
    # In a TSV file a quote is often just a character, so it quotes only if the whole file allows that.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,):
        reader = _reader(text, delimiter, quoting=quoting, strict=True)
        try:
            lines = below_title(list(_filled(reader)))
        except csv.Error:
            continue
        if delimiter == "\t" and lines and '"' in text:
            _check_no_merged_rows(text, lines)
        return lines
    raise ValueError(f'line {reader.line_num} has a quote that is not closed, or not doubled ("")')


def _check_no_merged_rows(text: str, lines: list[Line[str]]) -> None:
    """Refuses if two quotes that were meant as text may have joined the rows between them into one cell."""
    breaks = ((last, sum(len(_BREAK.findall(cell)) for cell in cells)) for last, cells in lines)
    spans = [(last - count, last) for last, count in breaks if count]
    named = filled_width(lines[0][1])
    # A line that starts with a tab is more likely indented text than a row.
    could_be_row = [line[0].count("\t") + 1 >= named and line[0][0] != "\t" for line in _LINE.finditer(text) if spans]
    for first, last in spans:
        if sum(could_be_row[first - 1 : last]) > 1:
            raise ValueError(
                f"lines {first} to {last} could be rows of their own, or one row with a quoted cell. If the quotes are "
                'text, double them ("") and put their cells in quotes; if not, save it as comma-separated CSV or JSON'
            )
