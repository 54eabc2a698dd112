"""Reads the rows of a JSON or JSON Lines table."""

import json
import re
from collections import Counter
from typing import Any

from tracelang import limits

_SPACE = re.compile(r"\s*")


def read_json_rows(text: str) -> list[dict[str, object]]:
    """Reads an array of objects, or one object after another. Raises ValueError for anything else."""
    limits.check_memory(300 * text.count("{") + 60 * text.count("[") + 20 * text.count(",") + 60 * text.count('":'))
    values = _values(text)
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(f"row {index} is not an object")
    level, depth = records, 0
    while level:
        depth += 1
        limits.CELL_NESTING.check(depth)
        inside = (each.values() if type(each) is dict else each for each in level)
        level = [child for children in inside for child in children if type(child) in (dict, list)]
    return records


def _values(text: str) -> list[Any]:
    """Reads every JSON value in the text, so that an array and JSON Lines both open under either extension."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_constant=_constant)
    values: list[object] = []
    at = 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno}: {_fault(error)}") from None
        except RecursionError:
            limits.CELL_NESTING.check(len(text))
            raise
        values.append(value)
        limits.TABLE_ROWS.check(len(values))
    return values


def _fault(error: json.JSONDecodeError) -> str:
    here, before = error.doc[error.pos : error.pos + 5], error.doc[: error.pos].rstrip()
    if (here[:1] in ("]", "}") and before.endswith(",")) or "trailing comma" in error.msg:
        return "JSON allows no trailing comma"
    if here.startswith(",") and before.endswith("}"):
        return "JSON Lines has no commas between its rows, and an array needs `[` and `]`"
    if here.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    if here.startswith(("'", "“", "”", "„", "‘", "’")):
        return 'JSON strings take straight double quotes (")'
    if here.startswith(("True", "False", "None")):
        return "JSON spells these `true`, `false` and `null`"
    if here.startswith("\ufeff"):
        return "there is a byte-order mark in the middle, as when files are joined"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # NaN is how pandas writes an empty cell


def _without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"a row has the key `{Counter(key for key, _ in pairs).most_common(1)[0][0]}` twice")
    return record
