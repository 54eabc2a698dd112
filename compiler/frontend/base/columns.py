"""Tables and columns: finds fields and variables, groups rows, and turns cells into text and numbers."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tracelang import limits
from tracelang.compiler.frontend.base.values import Column, Table, is_list, wrong_type
from tracelang.compiler.inputs.tables.reader import Record
from tracelang.compiler.inputs.tables.sheets import NotText
from tracelang.compiler.sweeps.swept import Labelled
from tracelang.errors import TracelangError, name_rows, refusal, suggest
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import ELIGIBLE, MISSING_VALUE, Label, Missing, Ragged
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Rows, TensorType, merge_missing, row_dim
from tracelang.ops.eligibility import Mask

if TYPE_CHECKING:
    from tracelang.compiler.frontend.base.context import Context

FieldPath = tuple[str | int, ...]

_FIELD_PATH = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[-?[0-9]{1,9}\])*")


def is_empty(cell: object) -> bool:
    return cell is None or cell == "" or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: object) -> str:
    """Returns a cell as text, with a number as its digits. Raises ValueError for a list, an object or a boolean."""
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


def plain_records(table: Table) -> tuple[Record, ...]:
    """Gives a table's rows as JSON would hold them, each with every column. NaN becomes null."""
    try:
        records = json.loads(
            json.dumps(table.records), parse_constant=lambda word: None if word == "NaN" else int(word)
        )
    except (TypeError, ValueError):
        message = f"`{table.name}` has a cell that is not text, a finite number, a list or an object."
        raise refusal("bad_save", message, "Choose the other columns, with `table(name=…)`.") from None
    blank = dict.fromkeys(keys_of(records))
    return tuple(blank | record for record in records)


def _identifier(cell: object) -> str:
    return as_text(cell) if isinstance(cell, float) else str(cell)


def keys_of(cells: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell))


def find_key(cells: Iterable[object], name: str) -> str | None:
    """Returns the key with this name, or else the only key that differs from it just in case and spacing."""
    keys = keys_of(cells)
    near = [name] if name in keys else [key for key in keys if key.strip().casefold() == name.casefold()]
    near = near or [key for key in keys if folded(key) == folded(name)]
    return near[0] if len(near) == 1 else None


def folded(text: str) -> str:
    """Normalizes case, spacing and Unicode forms, so that `Example ID` matches `example_id`."""
    return "_".join(unicodedata.normalize("NFKC", text).casefold().split())


def follow(cells: tuple[object, ...], path: FieldPath) -> tuple[object, ...] | None:
    """Returns the cells at a path inside these cells, or None if no row has that path."""
    for step in path:
        if isinstance(step, int):
            lists = [
                cell if isinstance(cell, list | tuple) and -len(cell) <= step < len(cell) else () for cell in cells
            ]
            if not any(lists):
                return None
            cells = tuple(items[step] if items else None for items in lists)
        else:
            key = find_key(cells, step)
            if key is None:
                return None
            cells = tuple(cell.get(key) if isinstance(cell, dict) else None for cell in cells)
    return cells


def path_steps(path: str) -> list[str | int]:
    """Splits a path such as `a.b[0]`. Any other text is one name."""
    if not _FIELD_PATH.fullmatch(path):
        return [path]
    return [name or int(index) for index, name in re.findall(r"\[(.+?)\]|([^.\[]+)", path)]


def field_of(ctx: Context, parent: Table | Column, step: str | int) -> Column:
    def find() -> Column:
        table, path, cells = (
            (parent, (), parent.records) if isinstance(parent, Table) else (parent.table, parent.path, parent.cells)
        )
        found = follow(cells, (step,))
        if found is not None:
            given = table.given.get(str(step)) if parent is table else None
            if given is not None:
                return replace(given, table=table, path=(step,), cells=found, parts=())
            return Column(table, (*path, step), found, exact=isinstance(parent, Column) and parent.exact)
        owner = f"The table `{table.name}`" if parent is table else f"The column `{parent.name}`"
        if isinstance(step, int):
            remedy = "An integer picks from a list inside each cell. For fewer rows, use `take(rows, n)`."
            raise refusal("unknown_column", f"{owner} has no item {step} in any row.", remedy)
        known = keys_of(cells)
        raise refusal("unknown_column", f"{owner} has no field `{step}`.", suggest(step, known), known=known)

    return ctx.memo(("field", parent, step), find)


def as_column(ctx: Context, value: object, what: str) -> Column:
    """Turns a value into a column. A list gives a row for each item, and one string or number serves every row."""
    if isinstance(value, Column):
        return value
    single = isinstance(value, str | int | float)
    items = (value,) if single else value
    if not is_list(items) or not items:
        remedy = "Name one of its columns, as in `rows.prompt`." if isinstance(value, Table) else None
        raise wrong_type(what, "a column, a string or a list of strings", value, remedy)
    cells = tuple(plain_cell(item, what) for item in items)
    size = _printed_size(cells)
    limits.count_visits(len(cells) + size // 8)

    def make() -> Column:
        records: tuple[Record, ...] = ({},) * len(cells)
        return Column(Table("list", records, Rows.numbered(cells, broadcasts=single), records), (), cells)

    return ctx.memo(("list", repr(cells), single), make)


def every_row(ctx: Context, items: tuple[object, ...], what: str) -> Column:
    """Makes a column in which every row has this whole list. A plain list would give each row one item."""
    limits.count_visits(len(items))
    whole = as_column(ctx, (items,), what)
    return ctx.memo(("every row", whole), lambda: replace(as_column(ctx, "", what), cells=whole.cells))


def _printed_size(cell: object) -> int:
    """Estimates the length of a cell's `repr`, which is large if a list holds one long string many times."""
    if isinstance(cell, list | tuple | dict):
        return sum(map(_printed_size, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 8


def plain_cell(item: object, what: str) -> object:
    if is_list(item):
        limits.check_memory()
        parts = [plain_cell(part, what) for part in item]
        return dict(zip(item.labels, parts)) if isinstance(item, Labelled) and item.labels and not item.ticks else parts
    if not isinstance(item, str | int | float):
        raise wrong_type(f"An item of {what[0].lower()}{what[1:]}", "a string, a number or a list", item)
    return item


def convert(column: Column, function: Callable[..., object], wanted: str, remedy: str) -> tuple[Any, ...]:
    """Applies a function to each cell, and refuses the rows that it rejects. Empty and excluded rows give None."""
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


def missing_rows(table: Table, cells: Iterable[object]) -> Missing:
    return merge_missing(table.missing, tuple((row, MISSING_VALUE) for row, c in enumerate(cells) if c is None))


def per_row(
    ctx: Context,
    table: Table,
    values: tuple[float | None, ...],
    kind: str = "number",
    categories: tuple[Label, ...] = (),
) -> Tensor:
    """Makes a constant with a value for each row. A value of None makes its row ineligible."""
    missing = missing_rows(table, values)
    result = TensorType((row_dim(table.rows),), table.rows, missing=missing, kind=kind, categories=categories)
    states = dict(missing)
    constant = ctx.constant(result, [v or 0.0 for v in values], [states.get(r, ELIGIBLE) for r in range(len(values))])
    if table.included is None:
        return constant
    return ctx.op(Mask(), constant, table.included, result=replace(result, filters=table.included.type.filters))


def grouping(ctx: Context, by: object, rows: Rows) -> tuple[Ragged, Missing, Tensor | None]:
    """Groups rows by equal cells of `by`. Returns each group's rows, the rows in no group, and the column's filter."""
    if by is None:
        return Ragged([tuple(range(len(rows)))]), (), None
    column = as_column(ctx, by, "`by`")
    if len(column.cells) != len(rows):
        raise row_count_mismatch(len(rows), len(column.cells))
    return *ctx.memo(("groups", column), lambda: _groups(column)), column.table.included


def _groups(column: Column) -> tuple[Ragged, Missing]:
    def key(cell: object) -> Hashable:
        return json.dumps(cell, sort_keys=True, default=str) if isinstance(cell, list | dict) else cell

    keys = convert(column, key, "group labels", "Give each row one word or number.")
    groups: dict[Hashable, list[int]] = {}
    for row, each in enumerate(keys):
        if each is not None:
            groups.setdefault(each, []).append(row)
    return Ragged(map(tuple, groups.values())), missing_rows(column.table, keys)


def variable_values(column: Column, name: str) -> tuple[str | None, ...]:
    """Returns each row's value of `var(name)` for a column of prompts.

    All rows take it from the same field. Falling back row by row could mix clean and corrupt values.
    """
    fields = column.parts or (column,)
    own = [found for each in fields if (found := _first_of(each, _own_paths(each.path, name)))]
    if len({found.cells for found in own}) > 1:
        message = f"These prompts join several fields, and more than one has a `{name}` of its own."
        raise refusal("bad_position", message, f'Name its column instead, as in `var("{own[0].name}")`.')
    source = next(filter(None, (*own, *(_first_of(each, [(name,)]) for each in (column, *fields)))), None)
    if source is not None:
        return convert(source, lambda cell: as_text(cell).strip(), "text", "Give one word or phrase a row.")
    records = column.table.records
    nested = [key for path in _own_paths(column.path, name)[:-1] for key in keys_of(follow(records, path[:-1]) or ())]
    known = keys_of(records) + nested
    remedy = suggest(name, known, f'Add a column `{name}` to the table, or look for a literal with `text("…")`.')
    raise refusal("bad_position", f"The rows of `{column.name}` have no variable `{name}`.", remedy, known=known)


def _own_paths(path: FieldPath, name: str) -> list[FieldPath]:
    """Lists where a variable that belongs to one field may be: `clean_variables.who`, then `clean_who`."""
    fields = [at for at, step in enumerate(path) if isinstance(step, str)]
    siblings = [(*path[:at], f"{path[at]}_variables", *path[at + 1 :], name) for at in reversed(fields)]
    return [*siblings, *((f"{path[at]}_{name}",) for at in fields[-1:])]


def _first_of(column: Column, paths: list[FieldPath]) -> Column | None:
    found = ((path, follow(column.table.records, path)) for path in paths)
    return next((Column(column.table, path, cells) for path, cells in found if cells is not None), None)
