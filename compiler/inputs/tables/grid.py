"""Finds the table in a grid of cells, from a CSV file or a sheet: below any title, and above any totals."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import SupportsFloat, TypeVar

TITLE_LINES = 10
Cell = TypeVar("Cell")
Line = tuple[int, list[Cell]]  # a line's number in the file, and its cells; an empty cell is ""

_COLUMN_NAME = re.compile(r"[\w.\[\]-]*")
_TOTAL = re.compile(r"\s*(grand |sub-?)?(totals?|sum|average|mean):?\s*", re.IGNORECASE)


def is_filled(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def below_title(lines: list[Line[Cell]]) -> list[Line[Cell]]:
    """Drops any title above the header. `lines` holds only the lines that are not empty."""
    top = [(number, [str(cell) for cell in cells]) for number, cells in lines[:TITLE_LINES]]
    # Some programs on Windows put an empty line after every row, and then a gap sets nothing apart.
    has_gaps = len(top) > 2 and all(below[0] > above[0] + 1 for above, below in pairwise(top))
    for at in range(1, len(top)):
        if not has_gaps and _is_set_apart(top[:at], top[at]):
            return lines[at:]
    for at, (_, cells) in enumerate(top):
        if sum(map(is_filled, cells)) > 1:
            return lines[at:] if all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells) else lines
        if _is_lone_header(cells):
            return lines[at:] if len(cells) > 1 else lines
    return lines


def _is_lone_header(cells: list[str]) -> bool:
    """Tells whether this is the header of a table with one column, perhaps after pandas' unnamed index."""
    return cells[:-1] in ([], [""]) and cells[-1].isidentifier() and cells[-1].islower()


def _is_set_apart(above: list[Line[str]], line: Line[str]) -> bool:
    """Whether the lines above are plainly a title, so that this one is the header whatever its names look like."""
    number, cells = line
    first, last = above[0][1], above[-1][1]
    names = [cell.strip() for cell in cells if is_filled(cell)]
    after_gap = number > above[-1][0] + 1 + sum(cell.count("\n") for cell in cells)
    if len(above) == 1 and len(first) == 1 and _is_lone_header(cells):
        return after_gap and " " in first[0].strip()
    if _is_lone_header(first) or any(filled_width(own) >= filled_width(cells) for _, own in above):
        return False
    is_padded = len(last) == len(cells) and all(sum(map(is_filled, own)) == 1 for _, own in above)
    is_phrase = " " in "".join(first).strip()
    is_title = is_padded or last[0].startswith("#") or (after_gap and is_phrase)
    return is_title and len(names) > 1 and all(re.fullmatch(r"[^\W\d][\w .()\[\]-]*", name) for name in names)


def filled_width(cells: Sequence[object]) -> int:
    """Counts the cells, up to the last that is filled."""
    return next((at for at in range(len(cells), 0, -1) if is_filled(cells[at - 1])), 0)


def records_of(lines: list[Line[Cell]], advice: str) -> list[dict[str, object]]:
    """Turns lines into records. Raises ValueError at a line that does not fit the header, or may not be data."""
    if not lines:
        return []
    (header_line, written), body = lines[0], lines[1:]
    header, named = [str(name).strip() for name in written], filled_width(written)
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise ValueError(f"the header has `{name}` twice")
    for number, cells in body:
        if len(cells) < named or filled_width(cells) > named:
            if len(cells) == len(header):
                advice = _group_advice(header_line)
            raise ValueError(f"line {number} has {len(cells)} cells and the header has {named}; {advice}")
        if named > 1 and cells == written:
            raise ValueError(f"line {number} repeats the header")
    # Only the index that pandas writes, which comes first, has cells and no name.
    unnamed = [at for at in range(1, named) if not header[at] and any(header[:at])]
    if body and any(is_filled(body[0][1][at]) for at in unnamed):
        cause = f"line {body[0][0]} has a cell in a column that line {header_line} does not name"
        raise ValueError(f"{cause}; {_group_advice(header_line)}")
    body = _without_totals(body, named)
    _check_no_units(body, named)
    return [{name: cell for name, cell in zip(header, cells) if name} for _, cells in body]


def _group_advice(header_line: int) -> str:
    return f"name every column on line {header_line}, or remove that line if it only groups the columns"


def _number(cell: object) -> float | None:
    if not isinstance(cell, str | SupportsFloat):
        return None
    try:
        return float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (ValueError, OverflowError):
        return None


def _is_labelled_total(cells: Sequence[object]) -> bool:
    label = next(filter(is_filled, cells))
    if not isinstance(label, str) or not _TOTAL.fullmatch(label):
        return False
    return sum(is_filled(cell) and _number(cell) is None for cell in cells) == 1


def _without_totals(body: list[Line[Cell]], width: int) -> list[Line[Cell]]:
    """Drops a last row of totals: one with such a label, whose numbers add up, and that lacks the other rows' text.

    "Total" could also be data, so a row with only one of the last two signs is refused.
    """
    suspects = {number: cells for number, cells in body if _is_labelled_total(cells)}
    rows = [cells for number, cells in body if number not in suspects]
    if not suspects or not rows:
        return body
    texts = [at for at in range(width) if all(is_filled(row[at]) and _number(row[at]) is None for row in rows)]
    for number, cells in suspects.items():
        numbers = {at: value for at in range(width) if (value := _number(cells[at])) is not None}
        lacks_text, is_last = not all(is_filled(cells[at]) for at in texts), number == body[-1][0]
        adds_up = (
            is_last
            and bool(numbers)
            and all(math.isclose(value, sum(_number(row[at]) or 0 for row in rows)) for at, value in numbers.items())
        )
        if lacks_text and adds_up:
            return body[:-1]
        if (lacks_text and (is_last or numbers)) or (adds_up and len(rows) > 1):
            advice = "remove it, or if it is an example, save the table as JSON"
            raise ValueError(f"line {number} looks like a row of totals; {advice}")
    return body


def _check_no_units(body: list[Line[Cell]], width: int) -> None:
    """Refuses a row of units: words above the columns of numbers, with nothing above the other columns."""
    if len(body) < 2:
        return
    (number, cells), rows = body[0], body[1:]
    filled = [at for at in range(width) if is_filled(cells[at])]
    if len(filled) < width and all(
        _number(cells[at]) is None and all(_number(row[at]) is not None for _, row in rows) for at in filled
    ):
        raise ValueError(f"line {number} looks like a row of units, with words above the numbers; remove it")
