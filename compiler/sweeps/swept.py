"""Values that vary over sweep axes.

An expression is evaluated once, for all points together. Where points disagree about a branch, both sides
are evaluated, and a refusal is held as a `Failed` cell until some point really selects it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tracelang import limits
from tracelang.errors import TracelangError
from tracelang.ir.manifest import SweepAxis


@dataclass(frozen=True, eq=False)
class Axis:
    order: int
    shown: SweepAxis
    values: tuple[tuple[Any, ...], ...]  # what each variable is bound to, at each item

    def __len__(self) -> int:
        return len(self.shown.items)

    @property
    def name(self) -> str:
        return ", ".join(self.shown.variables)


@dataclass(frozen=True, eq=False)
class Swept:
    """A value for each point, in row-major order. A sweep variable also names its axis, for `over=`."""

    axes: tuple[Axis, ...]
    cells: Sequence[Any]
    variable_of: Axis | None = None


@dataclass(frozen=True)
class Failed:
    """A point with no value. Without an error, the point does not exist: a dependent axis leaves it out."""

    error: TracelangError | None


NO_POINT = Failed(None)


class Labelled(tuple[Any, ...]):
    """A list whose items have labels: names, or with `ticks`, the tokens that `indices` found."""

    labels: tuple[str, ...]
    ticks: bool


_LISTS = frozenset({tuple, Labelled})
_HOLDERS = _LISTS | {Swept}


def labelled(items: Iterable[Any], labels: Iterable[str], ticks: bool = False) -> Labelled:
    result = Labelled(items)
    result.labels, result.ticks = tuple(labels), ticks
    return result


def axes_of(*values: Any) -> tuple[Axis, ...]:
    return tuple(sorted({axis for v in values if isinstance(v, Swept) for axis in v.axes}, key=lambda a: a.order))


def points(axes: Sequence[Axis]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(len(axis)) for axis in axes))


def point_count(axes: Sequence[Axis]) -> int:
    count = math.prod(map(len, axes))
    limits.SWEEP_POINTS.check(count)
    return count


def spread(value: Any, axes: tuple[Axis, ...]) -> Iterable[Any]:
    """The value at each point of `axes`, which include its own."""
    count = point_count(axes)
    limits.count_visits(count // 2)
    if not isinstance(value, Swept):
        return itertools.repeat(value, count)
    if value.axes == axes:
        return value.cells
    cells, inside = value.cells, 1  # `inside` is how many points the axes after this one have
    for axis in reversed(axes):
        if axis not in value.axes:
            cells = _repeated(cells, inside, len(axis))
        inside *= len(axis)
    return cells


def _repeated(cells: Sequence[Any], block: int, times: int) -> list[Any]:
    """Each block of cells, several times over."""
    result: list[Any] = []
    for start in range(0, len(cells), block):
        result += list(cells[start : start + block]) * times
    return result


def cells_of(value: Any) -> Sequence[Any]:
    """The values at the points that have one."""
    if not isinstance(value, Swept):
        return (value,)
    return [cell for cell in value.cells if type(cell) is not Failed]


def axes_and_cells(value: Any) -> tuple[tuple[Axis, ...], Sequence[Any]]:
    """A cell for every point, failed ones too. A plain value has no axes, and one cell."""
    return (value.axes, value.cells) if isinstance(value, Swept) else ((), (value,))


def first_failure(cells: Iterable[Any]) -> Failed | None:
    for cell in cells:
        if type(cell) is Failed:
            return cell
    return None


def hoist_sweeps(value: Any) -> Any:
    """Turns a list with swept items into a swept list, so that each point's value is whole."""
    if type(value) not in _LISTS or _is_flat(value):
        return value
    limits.count_visits(8 * nested_items(value))
    return _settled(value)


def _is_flat(items: Sequence[Any]) -> bool:
    limits.count_visits(len(items))
    return _HOLDERS.isdisjoint(map(type, items))


def nested_items(value: Any) -> int:
    """How many items a list holds at any depth. `[a, a]` doubles that at no cost, until something walks it."""
    return _nested_items(value, {})


def _nested_items(value: Any, counted: dict[int, int]) -> int:
    if type(value) not in _HOLDERS:
        return 0
    if id(value) not in counted:
        items = value.cells if type(value) is Swept else value
        inner = [0] if _is_flat(items) else [_nested_items(item, counted) for item in items]
        counted[id(value)] = max(inner) if type(value) is Swept else len(value) + sum(inner)
        limits.NESTED_ITEMS.check(counted[id(value)])
    return counted[id(value)]


def _settled(value: Any) -> Any:
    if type(value) not in _LISTS or _HOLDERS.isdisjoint(map(type, value)):
        return value
    items = [_settled(item) for item in value]
    axes = axes_of(*items)
    if not axes:
        return value

    def rebuild(cells: tuple[Any, ...]) -> Any:
        return labelled(cells, value.labels, value.ticks) if isinstance(value, Labelled) else cells

    limits.check_memory(point_count(axes) * 8 * len(items))
    return Swept(axes, [first_failure(row) or rebuild(row) for row in zip(*(spread(i, axes) for i in items))])


def each_point(function: Callable[..., Any], *values: Any) -> Any:
    """Applies a function that cannot fail at each point. It sees `Failed` cells as they are."""
    settled = [hoist_sweeps(value) for value in values]
    axes = axes_of(*settled)
    if not axes:
        return function(*settled)
    return Swept(axes, list(map(function, *(spread(value, axes) for value in settled))))


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    if not isinstance(condition, Swept):
        return then if condition else otherwise
    return each_point(lambda c, a, b: c if type(c) is Failed else a if c else b, condition, then, otherwise)


def gather(parts: list[tuple[Any, Any]]) -> Any:
    """The list of the values whose conditions hold, from (condition, value) pairs."""
    if not any(isinstance(condition, Swept) for condition, _ in parts):
        return tuple(value for condition, value in parts if condition)

    def chosen(*flat: Any) -> Any:
        values = tuple(value for condition, value in zip(flat[::2], flat[1::2]) if condition is True)
        return first_failure(flat[::2]) or first_failure(values) or values

    return each_point(chosen, *itertools.chain.from_iterable(parts))


def describe_point(axes: Sequence[Axis], index: int) -> dict[str, Any]:
    at: dict[str, Any] = {}
    for axis in reversed(axes):
        index, item = divmod(index, len(axis))
        at = dict(zip(axis.shown.variables, axis.shown.items[item])) | at
    return at
