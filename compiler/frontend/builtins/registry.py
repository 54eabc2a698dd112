"""Declares built-ins. A function's signature is the built-in's, and its docstring is the documentation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Builtin

F = TypeVar("F", bound=Callable[..., Any])


class Constant(NamedTuple):
    meaning: str
    value: Callable[[Context], Any]


BUILTINS: dict[str, Builtin] = {}
CONSTANTS: dict[str, Constant] = {}


def builtin(group: str, lifting: str = "point", name: str | None = None) -> Callable[[F], F]:
    """A trailing underscore, which keeps a name clear of Python's own, is not part of it."""

    def declare(function: F) -> F:
        own = name or function.__name__.rstrip("_")
        BUILTINS[own] = Builtin(own, function, group, lifting)
        return function

    return declare
