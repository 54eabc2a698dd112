"""Keeps a sweep over heads or units symbolic, so that what depends on it is evaluated once for all its points.

In `attention_z[9, head=h]`, the index becomes a `SweptIndex`, and the place varies over a *symbolic axis*: an axis of
one item, which stands for all of `h`'s. This is sound as long as only the model looks at the index, so that the points
differ in nothing else. Whatever could tell them apart raises `NeedsPoints`, and the document is then evaluated again
with that sweep expanded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

from tracelang import limits
from tracelang.compiler.sweeps.axes import with_only
from tracelang.compiler.sweeps.swept import Axis, Failed, NeedsPoints, Swept, axes_of, point_count
from tracelang.errors import Span
from tracelang.ir.nodes import EachPoint, Graph, Op, Tensor
from tracelang.ir.program import EACH_POINT, SweptIndex
from tracelang.ir.types import Dim
from tracelang.ops.index import Select

T = TypeVar("T")
U = TypeVar("U")


@dataclass
class SymbolicSweeps:
    """The symbolic axes of one evaluation of a document."""

    allowed: bool = False
    expanded: frozenset[int] = frozenset()  # the `order` of each sweep whose points an earlier evaluation needed
    axes: dict[Axis, Axis] = field(default_factory=dict)  # the symbolic axis that stands for each

    def index(self, value: object, target: object) -> object:
        """Makes a head or a unit symbolic, if it differs at each item of a sweep that `target` does not depend on."""
        if not self.allowed or type(value) is not Swept or len(value.axes) != 1 or value.axes[0].order in self.expanded:
            return value
        (axis,), indices = value.axes, cast(Sequence[int], value.values)
        if axis in axes_of(target) or set(map(type, indices)) != {int} or not 1 < len(indices) == len(set(indices)):
            return value
        if axis not in self.axes:
            self.axes[axis] = replace(with_only(axis, [0]), stands_for=axis)
        return Swept((self.axes[axis],), [SweptIndex(indices)])

    def expand_all(self) -> None:
        if self.axes:
            raise NeedsPoints(*self.axes)


def symbolic_axis(axes: Sequence[Axis]) -> Axis | None:
    return next((axis for axis in axes if axis.stands_for), None)


def require_points(axes: Sequence[Axis]) -> None:
    """Makes sure that none of these axes is symbolic."""
    if axis := symbolic_axis(axes):
        raise NeedsPoints(axis)


def each_point_of(graph: Graph, value: Tensor, axis: Axis, span: Span | None) -> EachPoint:
    """Stacks a value over the points of its symbolic axis."""
    dim = Dim(EACH_POINT, range(len(axis.stands_for or axis)))
    return graph.add(EachPoint((value,), span, replace(value.type, dims=(dim, *value.type.dims))))


def with_points(value: Swept[T], axis: Axis, points_of: Callable[[T], Sequence[U]]) -> Swept[U]:
    """Puts the real axis in place of the symbolic `axis`. `points_of` gives a value at each of the real one's items."""
    real, at = axis.stands_for or axis, value.axes.index(axis)
    axes = (*value.axes[:at], real, *value.axes[at + 1 :])
    limits.check_memory(100 * point_count(axes))
    rows: list[Sequence[U | Failed]] = [
        [own] * len(real) if isinstance(own, Failed) else points_of(own) for own in value.values
    ]
    later = point_count(axes[at + 1 :])
    blocks = (zip(*rows[start : start + later]) for start in range(0, len(rows), later))
    return Swept(axes, [own for block in blocks for item in block for own in item])


def with_selected_points(graph: Graph, value: Swept[object], axis: Axis, span: Span | None) -> Swept[Tensor]:
    """Gives each point of a measured value a node of its own, so that it can be picked, or reduced with the others."""

    def points_of(own: object) -> list[Tensor]:
        # A condition keeps its comparisons, for `expect` to show. `it` and `this` exist only inside their own run.
        if not isinstance(own, Tensor) or own.type.live or own.type.kind == "bool":
            raise NeedsPoints(axis)
        stacked = each_point_of(graph, own, axis, span)
        return [graph.add(Op((stacked,), span, own.type, Select(EACH_POINT, (at,)))) for at in range(stacked.count)]

    return with_points(value, axis, points_of)
