"""How an editor looks on while a document is evaluated. The methods do nothing until it overrides them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tracelang.compiler.sweeps.swept import Axis
from tracelang.grammar import syntax as s


class Observer:
    """To stop the evaluation, a method may raise anything but a refusal."""

    def started(self, ctx: Any) -> None:
        """The model is open, and this is the `Context`."""

    def evaluated(self, node: s.Expression, value: Any) -> None:
        """An expression has this value, or a name is bound to it."""

    def placed(self, position: s.Expression, value: Any) -> None:
        """`… @ position` has this value."""

    def picking(self, argument: s.Argument, axis: Axis, label: Any) -> None:
        """An index such as `[layer=6]` is about to choose an item of a sweep."""

    def spreading(self, axes: Sequence[Axis]) -> None:
        """Something is about to be computed at each point of these axes."""

    def items_to_keep(self, axis: Axis, parents: Sequence[Axis]) -> Sequence[int] | None:
        """The indices of a sample of a sweep's items, or None for all. Its list depends on `parents`."""
        return None

    def json_points(self, sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """The points of a JSON document to compile, as an index into each sweep."""
        return itertools.product(*map(range, sizes))

    def finished(self, scope: Mapping[str, Any]) -> None:
        """The document's top-level names have these values."""
