"""What writes are usually made of, and `where`."""

from dataclasses import replace
from typing import Any

from tracelang.compiler.frontend.base.columns import follow, numbers_of
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.groups import grouping
from tracelang.compiler.frontend.base.shapes import masked, unknown_dimension
from tracelang.compiler.frontend.base.values import Column, Table, as_seed, is_number
from tracelang.compiler.frontend.builtins.operators import apply_binary
from tracelang.compiler.frontend.builtins.pointwise import norm
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions.tensors import as_numbers, as_tensor, binary
from tracelang.compiler.sweeps.swept import describe_point
from tracelang.errors import counted, listing, name_point, refusal, warning
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import FILTERED, MISSING_VALUE, Missing
from tracelang.ir.shapes import present_rows, retyped, row_count_mismatch, shared_positions
from tracelang.ir.types import RAGGED_DIMS, TensorType, merge_missing, row_dim
from tracelang.ops.eligibility import FilterState, RowStatus
from tracelang.ops.groups import Shuffle
from tracelang.ops.sources import Noise


@builtin("Mechanisms")
def lerp(ctx: Context, a: Any, b: Any, t: Any) -> Any:
    """(1 - t) * a + t * b."""
    rest = apply_binary(ctx, "-", 1, t)
    return apply_binary(ctx, "+", apply_binary(ctx, "*", a, rest), apply_binary(ctx, "*", b, t))


@builtin("Mechanisms")
def clamp(ctx: Context, x: Any, lo: Any = None, hi: Any = None) -> Any:
    """`x`, kept within one bound or both."""
    if lo is None and hi is None:
        raise refusal("bad_call", "`clamp` has no bound.", "Give `lo=`, `hi=` or both.")
    if is_number(lo) and is_number(hi) and lo > hi:
        raise refusal("bad_value", f"`lo` is {lo}, above `hi`, which is {hi}.", "Swap them.")
    for name, pick, bound in (("max", max, lo), ("min", min, hi)):
        if bound is not None:
            x = pick(x, bound) if is_number(x) and is_number(bound) else binary(ctx, name, x, bound)
    return x


@builtin("Mechanisms")
def gaussian(ctx: Context, x: Any, *, seed: Any, scale: Any = 1) -> Tensor:
    """`x` plus normal noise. A row's noise depends only on the seed and the row's index."""
    value = as_numbers(ctx, x, "What `gaussian` takes")
    noise = ctx.memo(("noise", value.type, as_seed(seed)), lambda: _noise(ctx, value.type, seed))
    return binary(ctx, "+", value, binary(ctx, "*", noise, scale))


def _noise(ctx: Context, like: TensorType, seed: int) -> Tensor:
    indices = like.rows.indices if like.rows is not None else (0,)
    dims = [dim for dim in like.dims if dim.name != "row"]
    # Each row draws just its own cells, so that a longer row beside it cannot shift its noise.
    shapes = tuple(
        tuple(len(like.anchor(d.name).positions.of_row(row)) if d.name in RAGGED_DIMS else len(d) for d in dims)
        for row in range(len(indices))
    )
    result = TensorType(like.dims, like.rows, like.tokens, like.keys, like.missing)
    return ctx.op(Noise(like.names, like.shape, seed, indices, shapes), result=result)


@builtin("Mechanisms")
def renormalize(ctx: Context, x: Any, like: Any) -> Tensor:
    """`x`, scaled to the length of `like`."""
    return binary(ctx, "*", x, binary(ctx, "/", norm(ctx, like), norm(ctx, x)))


@builtin("Mechanisms")
def shuffle(ctx: Context, x: Any, *, seed: Any, by: Any = None) -> Tensor:
    """The eligible rows, permuted within each group so that none stays. A group of one becomes ineligible."""
    value = as_tensor(ctx, x, "What `shuffle` takes")
    own = value.type
    if own.rows is None:
        raise unknown_dimension("row", own)
    groups, ungrouped, included = grouping(ctx, by, own.rows)
    present = set(present_rows(own))
    members = [[row for row in group if row in present] for group in groups]
    for name in set(RAGGED_DIMS) & set(own.names):
        for group in members:
            shared_positions(name, own.anchor(name), group)
    alone = tuple((group[0], FILTERED) for group in members if len(group) == 1)
    value = masked(ctx, value, included)
    result = replace(value.type, missing=merge_missing(own.missing, ungrouped, alone))
    return ctx.op(Shuffle(as_seed(seed), groups, ungrouped), value, result=result)


@builtin("Selection")
def where(ctx: Context, x: Any, condition: Any) -> Any:
    """`x`, ineligible where the condition is false. On a table or a column, runs and fits leave those rows out."""
    if isinstance(x, Table):
        kept = ctx.memo(("where", x, condition), lambda: _filter_table(ctx, x, condition))
        _warn_if_none_kept(ctx, condition, len(kept.rows), x.missing, kept.missing)
        return kept
    if isinstance(x, Column) and x.kind not in ("number", "bool"):
        table = where(ctx, x.table, condition)
        return ctx.memo(("where", x, condition), lambda: replace(x, table=table))
    value = as_tensor(ctx, x, "What `where` takes")
    result = masked(ctx, value, _status(ctx, condition))
    if result.type.rows is not None:
        _warn_if_none_kept(ctx, condition, len(result.type.rows), value.type.missing, result.type.missing)
    return result


def _warn_if_none_kept(ctx: Context, condition: object, count: int, before: Missing, after: Missing) -> None:
    """Not at a sweep point inside a branch that only some points take, since this one may not take it."""
    axes, at = ctx.point
    if not isinstance(condition, Column) or len(before) == count or len(after) < count or (ctx.branches and axes):
        return
    rows = f"the {counted(count - len(before), 'row')}{' still left' * bool(before)}"
    point = f", at {name_point(describe_point(axes, at))}" if axes else ""
    cells = ctx.memo(("cells shown", condition), _distinct_cells, condition)
    remedy = "Check its spelling, case and spaces." + (f" `{condition.name}` holds: {cells}." if cells else "")
    ctx.warn(warning("no_rows_match", f"This condition keeps none of {rows}{point}.", remedy))


def _distinct_cells(condition: Column) -> str:
    """Of the field that a comparison was made on."""
    cells = follow(condition.table.records, condition.path) if condition.path else None
    return listing(dict.fromkeys(repr(cell)[:40] for cell in cells or ()))


def _known_false(condition: Column) -> Missing:
    failed = ((row, MISSING_VALUE if n is None else FILTERED) for row, n in enumerate(numbers_of(condition)) if not n)
    return merge_missing(condition.table.missing, tuple(failed))


def _status(ctx: Context, condition: Any) -> Tensor:
    test = as_numbers(ctx, condition, "The condition of `where`")
    if isinstance(condition, Column):
        return ctx.op(FilterState(), test, result=replace(test.type, missing=_known_false(condition)))
    return ctx.op(FilterState(), test, result=replace(retyped(test.type), filters=test.type.filters | {test}))


def _filter_table(ctx: Context, table: Table, condition: Any) -> Table:
    status = _status(ctx, condition)
    rows = status.type.rows
    if status.type.names != ("row",) or rows is None or status.type.live:
        message = "To filter a table, the condition must have one value for each row, from a finished run."
        raise refusal("shape_mismatch", message, "Reduce its other dimensions, or compare a column.")
    if len(rows) != len(table.rows):
        raise row_count_mismatch(len(table.rows), len(rows))
    table = replace(table, missing=merge_missing(table.missing, status.type.missing))
    if not status.type.filters:
        return table
    bare = TensorType((row_dim(table.rows),), table.rows, missing=status.type.missing, filters=status.type.filters)
    return replace(table, included=masked(ctx, ctx.op(RowStatus((), False), status, result=bare), table.included))
