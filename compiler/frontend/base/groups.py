"""`by=column`: rows with equal cells form a group."""

import json
from typing import Any

from tracelang.compiler.frontend.base.columns import as_column, convert, missing_rows
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Column
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import Missing, Ragged
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Rows


def grouping(ctx: Context, by: Any, rows: Rows) -> tuple[Ragged, Missing, Tensor | None]:
    """Each group's rows, the rows that have no group, and the column's own filter."""
    if by is None:
        return Ragged([tuple(range(len(rows)))]), (), None
    column = as_column(ctx, by, "`by`")
    if len(column.cells) != len(rows):
        raise row_count_mismatch(len(rows), len(column.cells))
    return *ctx.memo(("groups", column), lambda: _groups(column)), column.table.included


def _groups(column: Column) -> tuple[Ragged, Missing]:
    def key(cell: Any) -> Any:
        return json.dumps(cell, sort_keys=True, default=str) if isinstance(cell, list | dict) else cell

    keys = convert(column, key, "group labels", "Give each row one word or number.")
    groups: dict[Any, list[int]] = {}
    for row, each in enumerate(keys):
        if each is not None:
            groups.setdefault(each, []).append(row)
    return Ragged(map(tuple, groups.values())), missing_rows(column.table, keys)
