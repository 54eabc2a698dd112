"""Operators on columns. The compiler computes comparisons itself, so that `where` can excuse rows from its checks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tracelang import limits
from tracelang.compiler.frontend.base.columns import as_column, as_text, convert, is_empty, numbers_of
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Column, is_number
from tracelang.compiler.frontend.interventions import tensors
from tracelang.errors import TracelangError, refusal
from tracelang.ir.shapes import common_rows
from tracelang.ir.types import merge_missing
from tracelang.ops.pointwise import COMPARISONS


def on_columns(ctx: Context, name: str, left: Any, right: Any, apply: Callable[[Any, Any], Any]) -> Any:
    first, second = (as_column(ctx, side, f"Each side of `{name}`") for side in (left, right))
    kinds = {first.kind, second.kind}
    if "ids" in kinds and (name, kinds) != ("+", {"ids"}):
        raise refusal("wrong_type", "Token ids can only be joined to token ids.", "Wrap both sides in `ids(…)`.")
    numeric = bool(kinds & {"number", "bool"}) or is_number(left) or is_number(right)
    read: Callable[[Column], tuple[Any, ...]]
    if name in ("==", "!="):
        read = numbers_of if numeric or _hold_numbers(first, second) else _texts
    elif name in COMPARISONS or name in ("and", "or"):
        read = numbers_of
    elif kinds == {"ids"}:
        read = _ids
    elif name == "+" and not numeric and not _look_like_numbers(first, second):
        read = _texts
    else:
        return tensors.binary(ctx, name, left, right)
    return ctx.memo(("columns", name, first, second), lambda: _join(ctx, name == "+", first, second, read, apply))


def _ids(column: Column) -> tuple[Any, ...]:
    return convert(column, list, "token ids", "Give lists of integers.")


def _texts(column: Column) -> tuple[Any, ...]:
    found = convert(column, as_text, "text", "Pick one field of the cell.")
    return ("",) if found == (None,) and column.table.rows.broadcasts else found


def _hold_numbers(*columns: Column) -> bool:
    return all(is_number(cell) or is_empty(cell) for column in columns for cell in column.cells)


def _look_like_numbers(*columns: Column) -> bool:
    """Joining 9 and 10 to 910 is never what is meant, whether or not a CSV file made text of them."""
    try:
        return all(column.path and any(each is not None for each in numbers_of(column)) for column in columns)
    except TracelangError:
        return False


def _join(
    ctx: Context, joins: bool, first: Column, second: Column, read: Any, apply: Callable[[Any, Any], Any]
) -> Column:
    rows = common_rows(first.table.rows, second.table.rows)
    leader, other = (first, second) if rows is first.table.rows else (second, first)
    sides = [read(column) * (len(leader.cells) // len(column.cells)) for column in (first, second)]
    if joins:
        length = sum(len(cell) for side in sides for cell in side if cell)
        limits.check_memory(60 * len(leader.cells) + length * (16 if first.kind == "ids" else 2))
    cells = tuple(None if a is None or b is None else apply(a, b) for a, b in zip(*sides))
    included = leader.table.included
    if other.table.included not in (None, included):
        included = masked(ctx, other.table.included, included)
    table = replace(leader.table, missing=merge_missing(leader.table.missing, other.table.missing), included=included)
    if not joins:
        return Column(table, leader.path, cells, "bool")
    parts = tuple({part: None for column in (first, second) for part in column.parts or (column,) if part.path})
    return Column(table, leader.path, cells, leader.kind, first.exact or second.exact, parts=parts)
