"""Makes a sweep's axis and its variables, and picks or groups a value's points along an axis."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from tracelang.compiler.sweeps.swept import (
    MAY_VARY,
    NO_POINT,
    Axis,
    Failed,
    Swept,
    axes_and_values,
    each_point,
    points,
    values_of,
)
from tracelang.errors import listing, refusal, suggest
from tracelang.ir.manifest import SweepAxis
from tracelang.ir.program import Label

T = TypeVar("T")

# A sweep's items. Each key holds a label for each variable, and each value holds what the variables are bound to.
Items = dict[tuple[Label, ...], tuple[object, ...]]


def make_axis(
    order: int, names: tuple[str, ...], items: Swept[Items] | Items, ticks: tuple[str, ...] | None = None
) -> Axis:
    """Makes an axis. If the items depend on an earlier sweep, the axis has every item that any point has."""
    merged: Items = {}
    for own in values_of(items):
        for labels, values in own.items():
            merged.setdefault(labels, values)
    return Axis(order, SweepAxis(names, tuple(merged), ticks), tuple(merged.values()))


def with_only(axis: Axis, kept: Sequence[int]) -> Axis:
    """Returns a shorter axis, with only the items at these indices."""
    names, labels, ticks = axis.shown
    shown = SweepAxis(names, tuple(labels[at] for at in kept), ticks and tuple(ticks[at] for at in kept))
    return Axis(axis.order, shown, tuple(axis.values[at] for at in kept))


def variables_of(axis: Axis, items: Swept[Items] | Items) -> dict[str, Swept[object]]:
    """Returns the value of each of the axis's variables. `items` are those that the axis was made from."""
    return {name: replace(_variable(axis, items, at), variable_of=axis) for at, name in enumerate(axis.shown.variables)}


def _variable(axis: Axis, items: Swept[Items] | Items, at: int) -> Swept[object]:
    def look_up(own: Items | Failed, labels: tuple[Label, ...]) -> object:
        return own if isinstance(own, Failed) else own[labels][at] if labels in own else NO_POINT

    if isinstance(items, Swept):
        return each_point(look_up, items, Swept((axis,), axis.shown.items))
    options = [values[at] for values in axis.values]
    if not any(map(_may_vary, options)):
        return Swept((axis,), options)
    return each_point(lambda item, *own: own[item], Swept((axis,), range(len(axis))), *options)


def _may_vary(item: object) -> bool:
    if type(item) in MAY_VARY and isinstance(item, tuple):
        return any(isinstance(each, Swept | tuple) for each in item)
    return isinstance(item, Swept)


def find_item(axis: Axis, wanted: Iterable[tuple[str, Label]]) -> int:
    """Returns the index of the one item at which these variables have these values or labels."""
    matches: set[int] | None = None
    for name, label in wanted:
        items = _items_by_label(axis, axis.shown.variables.index(name))
        if label not in items:
            remedy = suggest(str(label), map(str, items)) if isinstance(label, str) else f"It takes: {listing(items)}."
            raise refusal("unknown_dimension", f"The sweep `{name}` never takes {label!r}.", remedy)
        matches = set(items[label]) if matches is None else matches.intersection(items[label])
    if matches is None or len(matches) != 1:
        message = f"This matches {len(matches or ())} items of the sweep `{axis.name}`."
        raise refusal("unknown_dimension", message, "Give values of its variables that match exactly one.")
    return matches.pop()


@lru_cache(maxsize=64)
def _items_by_label(axis: Axis, variable: int) -> dict[Label, list[int]]:
    found: dict[Label, list[int]] = {}
    for item, (labels, values) in enumerate(zip(axis.shown.items, axis.values)):
        value = values[variable]
        for label in dict.fromkeys([labels[variable], *([value] if isinstance(value, str | int | float) else [])]):
            found.setdefault(label, []).append(item)
    return found


def group_along(
    value: Swept[T] | T, axes: tuple[Axis, ...]
) -> tuple[tuple[Axis, ...], list[dict[tuple[int, ...], T | Failed]]]:
    """Groups the points that differ only along `axes`.

    Returns the other axes, and a group for each of their points. A group maps indices along `axes` to values.
    """
    all_axes, values = axes_and_values(value)
    others = tuple(axis for axis in all_axes if axis not in axes)
    inner, outer = ([all_axes.index(axis) for axis in group] for group in (axes, others))
    groups: dict[tuple[int, ...], dict[tuple[int, ...], T | Failed]] = {point: {} for point in points(others)}
    for point, own in zip(points(all_axes), values):
        if own is not NO_POINT:
            groups[tuple(point[at] for at in outer)][tuple(point[at] for at in inner)] = own
    return others, list(groups.values())
