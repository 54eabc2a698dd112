"""Tables and columns: finding a field, and turning cells into text and numbers."""

import math
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tracelang import limits
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Column, Table, is_list, wrong_type
from tracelang.compiler.inputs.tables.reader import Record
from tracelang.compiler.inputs.tables.sheets import NotText
from tracelang.errors import TracelangError, name_rows, refusal, suggest
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import ELIGIBLE, MISSING_VALUE, Missing
from tracelang.ir.types import Rows, TensorType, merge_missing, row_dim
from tracelang.ops.eligibility import Mask

FieldPath = tuple[str | int, ...]


def is_empty(cell: Any) -> bool:
    return cell is None or cell == "" or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any) -> str:
    """A number means its digits. Raises ValueError for a list, an object or a truth value."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool | list | tuple | dict | bytes | NotText):
        raise ValueError(cell)
    # A column with an empty cell comes back from pandas with 7.0 for 7.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def as_number(cell: Any) -> float:
    if isinstance(cell, str) and cell.strip().lower() in ("true", "false"):
        return float(cell.strip().lower() == "true")
    return float(cell)


def make_table(name: str, records: Iterable[Record], whole: tuple[Record, ...] | None = None) -> Table:
    records = tuple(records)
    rows = Rows.numbered(
        [pair for pair in record.items() if pair[0] not in ("split", "example_id")] for record in records
    )
    key = find_key(records, "example_id")
    if key is not None:
        cells = [record.get(key) for record in records]
        ids = (str(row) if is_empty(cell) else _identifier(cell) for row, cell in enumerate(cells))
        rows = replace(rows, example_ids=tuple(ids))
    return Table(name, records, rows, whole or records)


def _identifier(cell: Any) -> str:
    return as_text(cell) if isinstance(cell, float) else str(cell)


def keys_of(cells: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell))


def find_key(cells: Iterable[Any], name: str) -> str | None:
    """The key itself, or the only one that differs from it just in case and spaces, as `Example ID` does."""
    keys = keys_of(cells)
    near = [name] if name in keys else [key for key in keys if key.strip().casefold() == name.casefold()]
    near = near or [key for key in keys if folded(key) == folded(name)]
    return near[0] if len(near) == 1 else None


def folded(text: str) -> str:
    """Without the differences that come from typing a name again."""
    return "_".join(unicodedata.normalize("NFKC", text).casefold().split())


def follow(cells: tuple[Any, ...], path: FieldPath) -> tuple[Any, ...] | None:
    """The cells at a path, or None if no row has it."""
    for step in path:
        if isinstance(step, int):
            has = [isinstance(cell, list | tuple) and -len(cell) <= step < len(cell) for cell in cells]
            if not any(has):
                return None
            cells = tuple(cell[step] if found else None for cell, found in zip(cells, has))
        else:
            key = find_key(cells, step)
            if key is None:
                return None
            cells = tuple(cell.get(key) if isinstance(cell, dict) else None for cell in cells)
    return cells


def field_of(ctx: Context, parent: Table | Column, step: str | int) -> Column:
    def find() -> Column:
        table, path, cells = (
            (parent, (), parent.records) if isinstance(parent, Table) else (parent.table, parent.path, parent.cells)
        )
        found = follow(cells, (step,))
        if found is not None:
            given = table.given.get(str(step)) if parent is table else None
            if given is not None:
                return Column(table, (step,), found, given.kind, given.exact, given.classes)
            return Column(table, (*path, step), found, exact=isinstance(parent, Column) and parent.exact)
        owner = f"The table `{table.name}`" if parent is table else f"The column `{parent.name}`"
        if isinstance(step, int):
            remedy = "An integer picks from a list inside each cell. For fewer rows, use `take(rows, n)`."
            raise refusal("unknown_column", f"{owner} has no item {step} in any row.", remedy)
        known = keys_of(cells)
        raise refusal("unknown_column", f"{owner} has no field `{step}`.", suggest(step, known), known=known)

    return ctx.memo(("field", parent, step), find)


def as_column(ctx: Context, value: Any, what: str) -> Column:
    """A column, a list, or one string or number, which then serves every row."""
    if isinstance(value, Column):
        return value
    single = isinstance(value, str | int | float)
    if not single and not (is_list(value) and value):
        remedy = "Name one of its columns, as in `rows.prompt`." if isinstance(value, Table) else None
        raise wrong_type(what, "a column, a string or a list of strings", value, remedy)
    cells = tuple(plain_cell(item, what) for item in ((value,) if single else value))
    size = _size_in_print(cells)
    limits.count_visits(len(cells) + size // 8)

    def make() -> Column:
        records: tuple[Record, ...] = ({},) * len(cells)
        return Column(Table("list", records, Rows.numbered(cells, broadcasts=single), records), (), cells)

    return ctx.memo(("list", repr(cells), single), make)


def _size_in_print(cell: Any) -> int:
    """A list may hold one long string many times over."""
    if isinstance(cell, list | tuple | dict):
        return sum(map(_size_in_print, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 8


def plain_cell(item: Any, what: str) -> Any:
    if is_list(item):
        limits.check_memory()
        labels = getattr(item, "labels", None)
        parts = [plain_cell(part, what) for part in item]
        return dict(zip(labels, parts)) if labels and not item.ticks else parts
    if not isinstance(item, str | int | float):
        raise wrong_type(f"An item of {what[0].lower()}{what[1:]}", "a string, a number or a list", item)
    return item


def convert(column: Column, function: Callable[[Any], Any], wanted: str, remedy: str) -> tuple[Any, ...]:
    """Each cell through a function. Empty and filtered ones become None, and those that it rejects are named."""
    converted, bad = [], []
    left_out = dict(column.table.missing)
    for row, cell in enumerate(column.cells):
        limits.check_memory()
        try:
            converted.append(None if row in left_out or is_empty(cell) else function(cell))
        except TracelangError:
            raise
        except (ValueError, TypeError, OverflowError):
            bad.append(row)
    if bad:
        example = repr(column.cells[bad[0]])[:60]
        message = f"`{column.name}` must hold {wanted}, and on {name_rows(bad)} does not: {example}."
        if isinstance(column.cells[bad[0]], NotText):
            remedy = "In the spreadsheet, give those cells the format Text, type them again, and save."
        raise refusal("bad_cell", message, remedy, rows=bad)
    return tuple(converted)


def numbers_of(column: Column) -> tuple[float | None, ...]:
    remedy = "Write plain numbers, such as 1234.5, with no unit or separator."
    return convert(column, as_number, "numbers", remedy)


def missing_rows(table: Table, cells: Iterable[Any]) -> Missing:
    return merge_missing(table.missing, tuple((row, MISSING_VALUE) for row, c in enumerate(cells) if c is None))


def per_row(
    ctx: Context, table: Table, values: tuple[float | None, ...], kind: str = "number", categories: tuple[Any, ...] = ()
) -> Tensor:
    """A constant with a value for each row; None makes the row ineligible."""
    missing = missing_rows(table, values)
    result = TensorType((row_dim(table.rows),), table.rows, missing=missing, kind=kind, categories=categories)
    states = dict(missing)
    constant = ctx.constant(result, [v or 0.0 for v in values], [states.get(r, ELIGIBLE) for r in range(len(values))])
    if table.included is None:
        return constant
    return ctx.op(Mask(), constant, table.included, result=replace(result, filters=table.included.type.filters))
