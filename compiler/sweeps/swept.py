"""Values that vary over sweep axes, and the operations that rearrange them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tracelang import limits
from tracelang.errors import TracelangError
from tracelang.ir.manifest import SweepAxis
from tracelang.ir.program import Label

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Axis:
    """The items of one `sweep` statement."""

    order: int  # counts the document's sweeps from the top
    shown: SweepAxis  # the names and labels that saved files use
    values: tuple[tuple[object, ...], ...]  # for each item, what each variable is bound to
    stands_for: Axis | None = None  # a symbolic axis has one item, which stands for all the items of this one

    def __len__(self) -> int:
        return len(self.shown.items)

    @property
    def name(self) -> str:
        return ", ".join(self.shown.variables)


class NeedsPoints(Exception):
    """Is raised when the points of these axes' sweeps could differ in more than a head or a unit."""

    def __init__(self, *axes: Axis):
        self.orders = frozenset(axis.order for axis in axes)


@dataclass(frozen=True)
class Failed:
    """Stands at a point that has no value, and holds the refusal that was raised there."""

    error: TracelangError | None


NO_POINT = Failed(None)  # the point does not exist, as where a dependent sweep leaves it out


@dataclass(frozen=True, eq=False)
class Swept(Generic[T_co]):
    """A value for each point of some axes, in row-major order."""

    axes: tuple[Axis, ...]
    values: Sequence[T_co | Failed]
    variable_of: Axis | None = None  # set for a sweep variable, so that `over=` can find its axis


Condition = bool | Swept[bool]


class Labelled(tuple[Any, ...]):
    """A list whose items have labels. They are names, or if `ticks` is true, the tokens that `indices` found."""

    labels: tuple[str, ...]
    ticks: bool


MAY_VARY = frozenset({Swept, tuple, Labelled})  # the types that are swept, or may hold something that is


def labelled(items: Iterable[object], labels: Iterable[str], ticks: bool = False) -> Labelled:
    result = Labelled(items)
    result.labels, result.ticks = tuple(labels), ticks
    return result


def axes_of(*values: object) -> tuple[Axis, ...]:
    """Joins the values' axes. At most one can be symbolic, and not beside the axis that it stands for."""
    axes = sorted({axis for v in values if isinstance(v, Swept) for axis in v.axes}, key=lambda a: a.order)
    symbolic = [axis.stands_for for axis in axes if axis.stands_for]
    if len(symbolic) > 1 or (symbolic and symbolic[0] in axes):
        raise NeedsPoints(min(symbolic, key=len))
    return tuple(axes)


def points(axes: Sequence[Axis]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(len(axis)) for axis in axes))


def point_count(axes: Sequence[Axis]) -> int:
    count = math.prod(map(len, axes))
    limits.SWEEP_POINTS.check(count)
    return count


def describe_point(axes: Sequence[Axis], index: int) -> dict[str, Label]:
    """Returns each sweep variable's label at the point with this index."""
    labels: dict[str, Label] = {}
    for axis in reversed(axes):
        index, item = divmod(index, len(axis))
        labels = dict(zip(axis.shown.variables, axis.shown.items[item])) | labels
    return labels


def spread(value: Swept[T] | T, axes: tuple[Axis, ...]) -> Iterable[T | Failed]:
    """Broadcasts a value to every point of `axes`, which must include its own axes."""
    count = point_count(axes)
    limits.count_visits(count // 2)
    if not isinstance(value, Swept):
        return itertools.repeat(value, count)
    values, block = value.values, 1  # `block` is how many points the later axes have
    for axis in reversed(axes):
        if axis not in value.axes:
            values = _repeat_blocks(values, block, len(axis))
        block *= len(axis)
    return values


def _repeat_blocks(values: Sequence[T], block: int, times: int) -> list[T]:
    result: list[T] = []
    for start in range(0, len(values), block):
        result += list(values[start : start + block]) * times
    return result


def values_of(value: Swept[T] | T) -> Sequence[T]:
    """Returns the value at each point that has one."""
    if not isinstance(value, Swept):
        return (value,)
    return [each for each in value.values if not isinstance(each, Failed)]


def axes_and_values(value: Swept[T] | T) -> tuple[tuple[Axis, ...], Sequence[T | Failed]]:
    """Returns the axes and the value at every point, failed or not. A plain value has no axes and one point."""
    return (value.axes, value.values) if isinstance(value, Swept) else ((), (value,))


def first_failure(values: Iterable[object]) -> Failed | None:
    for value in values:
        if type(value) is Failed:
            return value
    return None


def hoist_sweeps(value: object) -> object:
    """Turns a list with swept items into a swept list, which has a plain list at each point."""
    if type(value) not in MAY_VARY or not isinstance(value, tuple) or _is_flat(value):
        return value
    limits.count_visits(8 * count_nested_items(value))
    return _hoisted(value)


def _hoisted(value: object) -> object:
    if type(value) not in MAY_VARY or not isinstance(value, tuple) or MAY_VARY.isdisjoint(map(type, value)):
        return value
    items = [_hoisted(item) for item in value]
    axes = axes_of(*items)
    if not axes:
        return value

    def rebuild(own: tuple[object, ...]) -> tuple[object, ...]:
        return labelled(own, value.labels, value.ticks) if isinstance(value, Labelled) else own

    limits.check_memory(point_count(axes) * 8 * len(items))
    return Swept(axes, [first_failure(own) or rebuild(own) for own in zip(*(spread(item, axes) for item in items))])


def _is_flat(items: Sequence[object]) -> bool:
    limits.count_visits(len(items))
    return MAY_VARY.isdisjoint(map(type, items))


def count_nested_items(value: object) -> int:
    """Counts a list's items at every depth, and refuses too many.

    Call it before walking a list: `[a, a]` doubles the count at no cost, so a small document can make a huge list.
    """
    return _count_nested_items(value, {})


def _count_nested_items(value: object, counts: dict[int, int]) -> int:
    if type(value) not in MAY_VARY or not isinstance(value, (Swept, tuple)):
        return 0
    if id(value) not in counts:
        items = value.values if isinstance(value, Swept) else value
        inner = [0] if _is_flat(items) else [_count_nested_items(item, counts) for item in items]
        counts[id(value)] = max(inner) if isinstance(value, Swept) else len(value) + sum(inner)
        limits.NESTED_ITEMS.check(counts[id(value)])
    return counts[id(value)]


def map_values(function: Callable[[T], U], value: Swept[T] | T) -> Swept[U] | U:
    """Applies a function at each point that has a value. The points that have failed stay so."""
    if not isinstance(value, Swept):
        return function(value)
    limits.count_visits(len(value.values) // 2)
    return Swept(value.axes, [own if isinstance(own, Failed) else function(own) for own in value.values])


def each_point(function: Callable[..., T | Failed], *values: object) -> Swept[T]:
    """Applies a function that never refuses at each point of several values. It is also given the `Failed` ones."""
    hoisted = [hoist_sweeps(value) for value in values]
    axes = axes_of(*hoisted)
    return Swept(axes, list(map(function, *(spread(value, axes) for value in hoisted))))


def negated(condition: Condition) -> Condition:
    return map_values(operator.not_, condition)


def select(condition: Condition, then: Swept[T] | T, otherwise: Swept[T] | T) -> Swept[T] | T:
    """Takes `then` at the points where the condition holds, and `otherwise` at the rest."""
    if not isinstance(condition, Swept):
        return then if condition else otherwise
    return each_point(lambda c, a, b: c if type(c) is Failed else a if c else b, condition, then, otherwise)


def gather(items: list[tuple[Condition, object]]) -> object:
    """Makes a list, at each point, of the items whose conditions hold there."""
    if not any(isinstance(condition, Swept) for condition, _ in items):
        return tuple(value for condition, value in items if condition)

    def chosen(*flat: object) -> object:
        values = tuple(value for condition, value in zip(flat[::2], flat[1::2]) if condition is True)
        return first_failure(flat[::2]) or first_failure(values) or values

    return each_point(chosen, *itertools.chain.from_iterable(items))
