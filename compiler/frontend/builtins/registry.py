"""The tables of built-ins, and the checks on arguments that several of them share.

A built-in is a Python function. Its parameters after `ctx` are the ones that a document passes, and its docstring is
shown in the reference and in editors. A document can pass any value, so a built-in checks its arguments before it
calls ops.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Builtin, is_list, require

F = TypeVar("F", bound=Callable[..., object])


class Constant(NamedTuple):
    meaning: str
    value: Callable[[Context], object]


BUILTINS: dict[str, Builtin] = {}
CONSTANTS: dict[str, Constant] = {}


def builtin(
    group: str, sweeps: Literal["point", "list", "whole"] = "point", name: str | None = None
) -> Callable[[F], F]:
    """Registers a function under a heading of the reference. A trailing underscore is left out of its name.

    `sweeps` says what the function is given under a sweep: the values at one "point", a "list" whose items may still
    be swept, or the "whole" swept values.
    """

    def register(function: F) -> F:
        public = name or function.__name__.rstrip("_")
        BUILTINS[public] = Builtin(public, function, group, sweeps)
        return function

    return register


def items_of(value: object) -> tuple[object, ...]:
    """Returns the items of a list. Any other value has none."""
    return value if isinstance(value, tuple) and is_list(value) else ()


def dimension_names(dims: object) -> tuple[str, ...]:
    return tuple(require(name, str, "Each of `dims`") for name in require(dims, tuple, "`dims`"))
