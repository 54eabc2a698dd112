"""Turns a document's values into positions, and refuses those that are of the wrong kind."""

from tracelang import limits
from tracelang.compiler.frontend.base.values import Reading, is_list, not_constant, require, wrong_type
from tracelang.compiler.positions.position import PROMPT, Position, SliceValue, item_of
from tracelang.errors import refusal
from tracelang.ir.nodes import Tensor


def as_position(value: object, what: str = "A position") -> Position:
    if isinstance(value, Position):
        return value
    if is_index(value):
        return subscript(PROMPT, value)
    if isinstance(value, Reading | Tensor):
        raise not_constant(what)
    remedy = f'Write `var("{value}")` for a variable, or `text("{value}")`.' if isinstance(value, str) else None
    raise wrong_type(what, "an integer, a list of them, or a position such as `var(…)`", value, remedy)


def is_index(value: object) -> bool:
    return type(value) is int or isinstance(value, SliceValue) or is_list(value)


def subscript(position: Position, index: object) -> Position:
    """Returns `position[index]`, where the index is an integer, a list of them or a slice."""
    if is_list(index):
        limits.count_visits(4 * len(index))
        items = tuple(require(item, int, "Each item of a list of positions") for item in index)
        if not items or len(set(items)) < len(items):
            fault = "names a token twice" if items else "is empty"
            raise refusal("bad_value", f"This list of positions {fault}.", "Name each token once.")
        return Position("items", (position, items))
    if isinstance(index, SliceValue):
        return Position("slice", (position, index))
    return item_of(position, require(index, int, "The index of a position"))


def inside(outer: Position, inner: object) -> Position:
    """Applies a second `@`. Integers count within the first position, and any other position is intersected with it."""
    return subscript(outer, inner) if is_index(inner) else Position("inside", (as_position(inner), outer))
