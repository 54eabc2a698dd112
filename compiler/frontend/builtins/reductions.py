"""Reductions over dimensions and sweep axes, and the selections `where`, `top` and `stack`."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from tracelang.compiler.frontend.base import shapes
from tracelang.compiler.frontend.base.columns import follow, numbers_of
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.groups import grouping
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import (
    Column,
    Picked,
    Table,
    at_least,
    is_list,
    is_number,
    require,
    wrong_type,
)
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions import indexing
from tracelang.compiler.frontend.interventions.generation import final_positions
from tracelang.compiler.frontend.interventions.places import ragged_constant
from tracelang.compiler.frontend.interventions.tensors import as_numbers, as_tensor, binary
from tracelang.compiler.sweeps.swept import (
    NO_POINT,
    Axis,
    Labelled,
    Swept,
    describe_point,
    first_failure,
    hoist_sweeps,
    points,
)
from tracelang.errors import counted, listing, name_point, refusal, warning
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import FILTERED, MISSING_VALUE, Missing, Ragged
from tracelang.ir.shapes import retyped, row_count_mismatch, without
from tracelang.ir.types import BUILTIN_DIMS, RAGGED_DIMS, Dim, TensorType, merge_missing, row_dim
from tracelang.ops.eligibility import FilterState, RowStatus
from tracelang.ops.groups import ReduceGroups
from tracelang.ops.ranking import Argmax, Top
from tracelang.ops.reduce import Reduce

_POINTS = "sweep points"  # the dimension that holds the reduced axes; no document can spell it
_ON_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "mean": statistics.fmean,
    "sum": sum,
    "std": statistics.stdev,
    "stderr": lambda xs: statistics.stdev(xs) / len(xs) ** 0.5,
    "min": min,
    "max": max,
    "argmax": lambda xs: xs.index(max(xs)),
}


class _Over(NamedTuple):
    axes: tuple[Axis, ...]
    names: Any  # the dimensions: a list of strings, perhaps swept
    listed: bool


def _over(over: Any) -> _Over:
    items = over if is_list(over) else (over,)
    axes = {item.variable_of for item in items if isinstance(item, Swept) and item.variable_of}
    names = tuple(item for item in items if not (isinstance(item, Swept) and item.variable_of))
    return _Over(tuple(sorted(axes, key=lambda axis: axis.order)), names, is_list(over))


def _dimensions(value: Tensor, over: _Over, names: tuple[Any, ...], axes: list[str]) -> tuple[str, ...]:
    for name in names:
        if not isinstance(name, str):
            raise wrong_type("`over`", "a dimension's name in quotes, or a sweep variable", name)
        if name not in value.type.names and not (over.listed and name in BUILTIN_DIMS):
            raise shapes.unknown_dimension(name, value.type, axes)
    return tuple(name for name in value.type.names if name in names or name == _POINTS)


def _grouped(value: Any, axes: tuple[Axis, ...]) -> Any:
    """At each point of the other axes, the value's cells by their place on these."""
    for axis in axes:
        if not isinstance(value, Swept) or axis not in value.axes:
            message = f"This value does not depend on the sweep `{axis.name}`."
            remedy = f'Reduce a value that does. For a dimension, use quotes: `over="{axis.name}"`.'
            raise refusal("unknown_dimension", message, remedy)
    others, groups = indexing.along(value, axes)
    cells = [first_failure(group.values()) or group or NO_POINT for group in groups]
    if not others and not isinstance(cells[0], dict):
        raise cells[0].error or refusal("bad_value", "This sweep has no points.", "Give it some.")
    return Swept(others, cells) if others else cells[0]


def _stacked(ctx: Context, cells: dict[tuple[int, ...], Any], axes: tuple[Axis, ...]) -> Tensor:
    items = (axes[0].shown.items[point[0]] for point in cells)
    labels = tuple(item[0] if len(item) == 1 else f"({', '.join(map(str, item))})" for item in items)
    return shapes.stack(
        ctx, [as_numbers(ctx, cell, "What is reduced") for cell in cells.values()], Dim(_POINTS, labels)
    )


def _axis_names(value: Any) -> list[str]:
    return [name for axis in value.axes for name in axis.shown.variables] if isinstance(value, Swept) else []


def _declare(kind: str, meaning: str) -> None:
    def reduction(ctx: Context, x: Any, *more: Any, over: Any = None, by: Any = None) -> Any:
        if more and (kind not in ("min", "max") or any(isinstance(each, str) for each in more)):
            raise refusal("bad_call", f"`{kind}` takes one value.", f'Name the dimension: `{kind}(x, over="token")`.')
        value, wanted = hoist_sweeps((x, *more) if more else x), _over("row" if over is None else over)
        known_axes = _axis_names(value)
        if kind == "argmax" and len(wanted.axes) > 1:
            raise _one_dimension()

        def at_point(ctx: Context, given: Any, names: tuple[Any, ...], by: Any) -> Any:
            if is_list(given) and over is None and by is None:
                return _of_list(ctx, kind, given)
            tensor = (
                _stacked(ctx, given, wanted.axes) if wanted.axes else as_numbers(ctx, given, f"What `{kind}` takes")
            )
            return _reduce(ctx, kind, tensor, _dimensions(tensor, wanted, names, known_axes), by)

        return ctx.map_points(
            ctx.span, at_point, _grouped(value, wanted.axes) if wanted.axes else value, wanted.names, by
        )

    reduction.__doc__ = meaning
    builtin("Reductions", "whole", kind)(reduction)


_declare("mean", 'The mean over `over`, which is "row" by default. With `by`, each row gets the mean of its group.')
_declare("sum", "The sum.")
_declare("std", "The standard deviation, dividing by n - 1.")
_declare("stderr", "The standard error of the mean.")
_declare("min", "The least. Like the other reductions, it also takes a list; and it takes several values.")
_declare("max", "The greatest.")
_declare("argmax", "The label, position or sweep item of the greatest. Ties go to the earliest.")


def _one_dimension() -> Exception:
    return refusal(
        "bad_call", "`argmax` takes one dimension or axis, and no `by`.", "For several, use `top(x, 1, over=[…])`."
    )


def _of_list(ctx: Context, kind: str, items: tuple[Any, ...]) -> Any:
    if len(items) < {"sum": 0, "std": 2, "stderr": 2}.get(kind, 1):
        raise refusal("bad_value", f"This list is too short for `{kind}`.", "Give it more items.")
    if all(map(is_number, items)):
        return _ON_CONSTANTS[kind](items)
    values = [as_numbers(ctx, item, f"An item of `{kind}`") for item in items]
    # Like `+`, and unlike a reduction over a dimension, this needs every item to be eligible.
    if kind in ("sum", "mean", "min", "max"):
        total = reduce(lambda a, b: binary(ctx, "+" if kind in ("sum", "mean") else kind, a, b), values)
        return binary(ctx, "/", total, len(values)) if kind == "mean" else total
    result = _reduce(ctx, kind, shapes.stack(ctx, values, Dim(_POINTS, _labels_of(items))), (_POINTS,), None)
    return reduce(partial(shapes.masked, ctx), values, result)


def _reduce(ctx: Context, kind: str, value: Tensor, names: tuple[str, ...], by: Any) -> Tensor:
    own = value.type
    if kind == "argmax":
        if len(names) != 1 or by is not None:
            raise _one_dimension()
        return _argmax(ctx, value, names[0])
    if by is None and not names and kind in ("mean", "sum", "min", "max"):
        return value
    if by is None:
        return ctx.op(Reduce(kind, names), value)
    if own.rows is None or "row" not in names:
        raise refusal("bad_call", "`by` groups rows, and rows are not reduced here.", 'Put "row" in `over`.')
    groups, ungrouped, included = grouping(ctx, by, own.rows)
    value = shapes.masked(ctx, value, included)
    return ctx.op(ReduceGroups(kind, names, groups, ungrouped), value)


def _argmax(ctx: Context, value: Tensor, name: str) -> Tensor:
    own, result = value.type, retyped(without(value.type, (name,)), "integer")
    dim = own.dim(name)
    if name == "token" and (pending := own.anchor(name).pending) is not None:
        labels = final_positions(ctx, own.anchor(name), pending)
    elif name in RAGGED_DIMS:
        row = () if own.rows is None else (own.dim("row"),)
        rows = Ragged(own.anchor(name).positions.of_row(r) for r in range(len(own.rows or (0,))))
        labels = ragged_constant(ctx, TensorType((*row, dim), own.rows, own.tokens, own.keys), rows)
    else:
        shown = own.rows.indices if name == "row" and own.rows is not None else dim.labels
        numbers = [label for label in shown if isinstance(label, int | float) and abs(label) < 1 << 24]
        if len(numbers) < len(shown):
            result, numbers = replace(result, kind="label", categories=tuple(shown)), list(range(len(shown)))
        elif any(isinstance(label, float) for label in numbers):  # saves show the item, not its rounding to fp32
            result = replace(result, kind="number", categories=tuple(shown))
        labels = ctx.memo(
            ("labels", dim, own.rows),
            lambda: ctx.constant(TensorType((dim,), own.rows if name == "row" else None), numbers),
        )
    return ctx.op(Argmax(name), value, labels, result=result)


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


@builtin("Selection", "whole")
def top(ctx: Context, x: Any, k: Any, *, over: Any = "row") -> Any:
    """1 at the `k` largest cells and 0 elsewhere. Ties go to the earliest.

    Cells that are equal only in theory, such as the tokens that two prompts begin with, may differ by rounding. Which
    of them is marked, here or by `argmax`, can then change with the machine, the batch size or `--no-optimize`.
    """
    value, wanted, span = hoist_sweeps(x), _over(over), ctx.span
    known_axes = _axis_names(value)

    def mark(ctx: Context, given: Any, names: tuple[Any, ...], k: Any) -> Any:
        tensor = _stacked(ctx, given, wanted.axes) if wanted.axes else as_numbers(ctx, given, "What `top` takes")
        dims = _dimensions(tensor, wanted, names, known_axes)
        marked = ctx.op(Top(at_least(k, 0, "`k`"), dims), tensor)
        return (marked, {point: at for at, point in enumerate(given)}) if wanted.axes else marked

    marks = ctx.map_points(span, mark, _grouped(value, wanted.axes) if wanted.axes else value, wanted.names, k)
    if not wanted.axes:
        return marks

    def unstack(ctx: Context, marked: tuple[Tensor, dict[Any, int]], point: tuple[int, ...]) -> Any:
        at = marked[1].get(point)
        return NO_POINT if at is None else indexing.take(ctx, marked[0], _POINTS, Picked((at,), True))

    return ctx.map_points(span, unstack, marks, Swept(wanted.axes, list(points(wanted.axes))))


def _labels_of(items: tuple[Any, ...]) -> range | tuple[str, ...]:
    return items.labels if isinstance(items, Labelled) and not items.ticks else range(len(items))


@builtin("Selection")
def stack(ctx: Context, items: Any, name: Any, *, labels: Any = None) -> Tensor:
    """A list of values as a new dimension."""
    if not require(items, tuple, "What `stack` takes"):
        raise refusal("bad_value", "There is nothing to stack.", "Give a list with at least one item.")
    if not require(name, str, "The dimension's name").isidentifier() or name in ("row", *RAGGED_DIMS):
        raise refusal(
            "bad_value", f'"{name}" cannot name a new dimension.', 'Use a word other than "row", "token" and "key".'
        )
    shown = _labels_of(items) if labels is None else tuple(require(labels, tuple, "`labels`"))
    if (
        not all(isinstance(label, str | int | float) for label in shown)
        or len(set(shown)) != len(items)
        or len(shown) != len(items)
    ):
        raise refusal(
            "bad_value", f"{len(items)} items need as many different labels.", "Give a string or a number for each."
        )
    return shapes.stack(ctx, [as_tensor(ctx, item, "An item of `stack`") for item in items], Dim(name, shown))
