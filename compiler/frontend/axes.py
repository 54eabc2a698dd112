"""The `sweep` statement: makes an axis, and the values of its variables."""

from typing import Any

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Builtin, Closure, Column, Place, Position, Table, is_list, require
from tracelang.compiler.frontend.interventions import places, positions
from tracelang.compiler.sweeps.swept import (
    NO_POINT,
    Axis,
    Failed,
    Labelled,
    Swept,
    axes_of,
    cells_of,
    each_point,
    nested_items,
)
from tracelang.errors import refusal
from tracelang.grammar import syntax as s
from tracelang.ir.manifest import SweepAxis
from tracelang.ir.program import Label


def sweep_variables(ctx: Context, statement: s.Sweep, items: Any, order: int) -> dict[str, Swept]:
    ctx.span = statement.items.span
    names = tuple(name.name for name in s.names_in(statement.pattern))
    lists = [require(each, tuple, "What is swept") for each in cells_of(items)]
    if not any(lists):
        raise refusal("bad_value", "This sweep has no items.", "Give it at least one.")
    nested_items(items)  # labels walk every item
    tables = [_items(statement, each) for each in lists]
    # Where the list depends on another axis, this one holds every item that any point has.
    values = {labels: parts for table in reversed(tables) for labels, parts in table.items()}
    labels = tuple(dict.fromkeys(key for table in tables for key in table))
    ticks = items.labels if isinstance(items, Labelled) and items.ticks else None
    axis = Axis(order, SweepAxis(names, labels, ticks), tuple(values[key] for key in labels))
    kept = ctx.observer.items_to_keep(axis, axes_of(items))
    if kept is not None:
        labels, ticks = tuple(labels[at] for at in kept), ticks and tuple(ticks[at] for at in kept)
        axis = Axis(order, SweepAxis(names, labels, ticks), tuple(axis.values[at] for at in kept))
    by_list = {id(each): table for each, table in zip(lists, tables)}
    variables = {}
    for at, name in enumerate(names):
        if isinstance(items, Swept):
            chosen = each_point(
                lambda own, key, at=at: (
                    own if type(own) is Failed else by_list[id(own)].get(key, (NO_POINT,) * len(names))[at]
                ),
                items,
                Swept((axis,), labels),
            )
        else:
            chosen = _selecting(axis, [parts[at] for parts in axis.values])
        variables[name] = Swept(chosen.axes, chosen.cells, variable_of=axis)
    for written in s.names_in(statement.pattern):
        ctx.observer.evaluated(written, variables[written.name])
    return variables


def _selecting(axis: Axis, options: list[Any]) -> Any:
    if not any(
        isinstance(option, Swept) or (is_list(option) and any(isinstance(each, Swept | tuple) for each in option))
        for option in options
    ):
        return Swept((axis,), options)
    return each_point(lambda at, *cells: cells[at], Swept((axis,), range(len(axis))), *options)


def _items(statement: s.Sweep, items: tuple[Any, ...]) -> dict[tuple[Label, ...], tuple[Any, ...]]:
    """Each item's parts, by their labels."""
    parts = [_unpack(statement.pattern, item) for item in items]
    if isinstance(items, Labelled) and not items.ticks and isinstance(statement.pattern, s.Name):
        labels: list[tuple[Label, ...]] = [(label,) for label in items.labels]
    else:
        written = statement.items.items if isinstance(statement.items, s.ListOf) else [None] * len(items)
        labels = [tuple(_label(part, at, written[at]) for part in own) for at, own in enumerate(parts)]
        if len(set(labels)) < len(labels):
            labels = [tuple(_scalar(part, at) for part in own) for at, own in enumerate(parts)]
    if len(set(labels)) < len(labels):
        raise refusal(
            "bad_value", "This sweep has an item twice, so its points could not be told apart.", "List each once."
        )
    return dict(zip(labels, parts))


def _unpack(pattern: s.Pattern, item: Any) -> tuple[Any, ...]:
    if isinstance(pattern, s.Name):
        return (item,)
    if len(require(item, tuple, "Each item of this sweep")) != len(pattern.parts):
        message = f"The pattern has {len(pattern.parts)} names, and an item has {len(item)} parts."
        raise refusal("bad_value", message, "Give each item one part for each name.")
    return tuple(value for part, own in zip(pattern.parts, item) for value in _unpack(part, own))


def _scalar(value: Any, otherwise: int) -> Label:
    return value if isinstance(value, str | int | float) else otherwise


def _label(value: Any, at: int, written: s.Expression | None) -> Label:
    if isinstance(value, str | int | float):
        return value
    if isinstance(written, s.Name):
        return written.name
    if isinstance(value, Position):
        return positions.describe(value)
    if isinstance(value, Place):
        return places.describe(value)
    if isinstance(value, Column | Table | Closure | Builtin):
        return value.name
    if is_list(value) and not any(isinstance(item, Swept) for item in value):
        return f"[{', '.join(str(_label(item, at, None)) for item in value)}]"
    components = {cell.component if isinstance(cell, Place) else None for cell in cells_of(value)}
    return (components.pop() if len(components) == 1 else None) or at
