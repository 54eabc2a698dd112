"""Expands a computation on swept values into one computation for each point.

The pass is required, and runs as each expression is evaluated. A sweep can choose a branch, a function or a place, so
there is no one graph until it has been expanded.

Where points disagree about a branch, both sides are evaluated at all points. A refusal there is held as a `Failed`
value, and is raised only if a point that takes the branch has it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tracelang import limits
from tracelang.compiler.sweeps.swept import (
    MAY_VARY,
    NO_POINT,
    Axis,
    Condition,
    Failed,
    Swept,
    axes_of,
    describe_point,
    first_failure,
    hoist_sweeps,
    spread,
)
from tracelang.errors import TracelangError

T = TypeVar("T")

CurrentPoint = tuple[tuple[Axis, ...], int]  # some axes, and an index into their points

_LONG_LIST = 10_000


@dataclass(kw_only=True)
class Expansion:
    """The state of this pass for one document. The front end's context extends it."""

    point: CurrentPoint = ((), 0)
    branches: int = 0  # how many of the enclosing branches are taken by only some points
    flat_lists: dict[int, tuple[object, ...]] = field(default_factory=dict)  # long lists with no swept item, by id

    def spreading(self, axes: Sequence[Axis]) -> None:
        """Is called before something is computed at each point of these axes."""

    def locate(self, problem: TracelangError) -> None:
        """Is called with each point's refusal, to give it a place in the document."""


def expand_sweeps(state: Expansion, function: Callable[..., T], values: Sequence[object]) -> Swept[T] | T:
    """Calls `function(state, *values)` at each point of the axes that the values depend on, and of no others.

    Before, with `sweep layer in [0, 1]`:

        run("the cat").mlp_output[layer] @ -1

    After, there is a read for each point. The run does not depend on `layer`, so it is made once:

        %0 = run [261,301]
        %1 = read mlp_output[0] @ [1] (%0) : [row 1, feature 32]
        %2 = read mlp_output[1] @ [1] (%0) : [row 1, feature 32]

    A refusal names the point that raised it. A point at which an argument has failed fails too, with no call.
    """
    axes: tuple[Axis, ...] = ()
    if not MAY_VARY.isdisjoint(map(type, values)):
        values = [_hoisted(state, value) for value in values]
        axes = axes_of(*values)
    if not axes:
        state.point = ((), 0)
        return function(state, *values)
    state.spreading(axes)
    results: list[T | Failed] = []
    has_failures = any(Failed in map(type, value.values) for value in values if type(value) is Swept)
    for at, arguments in enumerate(zip(*(spread(value, axes) for value in values))):
        state.point = (axes, at)
        try:
            limits.check_memory()
            results.append((first_failure(arguments) if has_failures else None) or function(state, *arguments))
        except TracelangError as error:
            state.locate(error)
            error.fields.setdefault("point", describe_point(axes, at))
            if not state.branches or error.fields["code"] == "limit_exceeded":
                raise
            results.append(Failed(error))
    return Swept(axes, results)


def _hoisted(state: Expansion, value: object) -> object:
    """Does what `hoist_sweeps` does, but searches a long list for swept items only once."""
    if type(value) is not tuple or len(value) < _LONG_LIST:
        return hoist_sweeps(value)
    if id(value) not in state.flat_lists and not MAY_VARY.isdisjoint(map(type, value)):
        return hoist_sweeps(value)
    state.flat_lists[id(value)] = value
    limits.count_visits(len(value))
    return value


def evaluate_branch(state: Expansion, condition: Condition, evaluate: Callable[[], T]) -> T | Failed:
    """Evaluates a branch if any point takes it. If only some do, refusals at single points are held as `Failed`."""
    if isinstance(condition, bool):
        return evaluate() if condition else NO_POINT
    taken = set(condition.values)
    if True not in taken:
        return NO_POINT
    if False not in taken:
        return evaluate()
    state.branches += 1
    try:
        return evaluate()
    except TracelangError as error:
        if state.branches == 1 or error.fields["code"] == "limit_exceeded":
            raise
        return Failed(error)  # an enclosing branch may rule these points out
    finally:
        state.branches -= 1


def raise_held_refusal(state: Expansion, value: T) -> T:
    """Raises the first refusal that a value holds, unless an enclosing branch may still rule its point out."""
    if isinstance(value, Swept) and not state.branches:
        for own in value.values:
            if type(own) is Failed and own.error is not None:
                raise own.error
    return value
