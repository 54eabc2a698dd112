"""Lets an editor watch a document being evaluated."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tracelang.compiler.sweeps.swept import Axis
from tracelang.grammar import syntax as s

if TYPE_CHECKING:
    from tracelang.compiler.frontend.base.context import Context


class Observer:
    """Does nothing until its methods are overridden. To stop the evaluation, one may raise anything but a refusal."""

    def started(self, ctx: Context) -> None:
        """Is called once the model has been opened."""

    def evaluated(self, node: s.Expression, value: object) -> None:
        """Is called with each expression's value, and with each value that a name is bound to."""

    def placed(self, position: s.Expression, value: object) -> None:
        """Is called with the value of each `… @ position`."""

    def picking(self, argument: s.Argument, axis: Axis, label: object) -> None:
        """Is called before an index such as `[layer=6]` chooses an item of a sweep."""

    def spreading(self, axes: Sequence[Axis]) -> None:
        """Is called before something is computed at each point of these axes."""

    def items_to_keep(self, axis: Axis, parents: Sequence[Axis]) -> Sequence[int] | None:
        """Returns the indices of a sample of a sweep's items, or None for all. Its list depends on `parents`."""
        return None

    def json_points(self, sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Yields the points of a JSON document that are to be compiled, each as an index into every sweep."""
        return itertools.product(*map(range, sizes))

    def finished(self, scope: Mapping[str, object]) -> None:
        """Is called at the end, with the values of the document's top-level names."""
