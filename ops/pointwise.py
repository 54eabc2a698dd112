"""Arithmetic, comparisons and functions, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tracelang.ir.operation import Operation
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.values import (
    Value,
    align,
    counts_of,
    merged_state,
    truth,
)

if TYPE_CHECKING:
    from torch import Tensor

    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine


# Each operator, and torch's name for it. A function such as `exp` goes by the same name in both.
_SIGNS = {"+": "positive", "-": "neg"}
_ARITHMETIC = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "%": "remainder",
    "**": "pow",
    "max": "maximum",
    "min": "minimum",
}
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_TESTS = COMPARISONS | {"and": "logical_and", "or": "logical_or"}


class Identity(Operation):
    """The operand itself. It gives a value another type, or another slot."""

    mixes = ()
    has_gradient = True
    needs_model, whole_table, stackable = False, False, True

    def type(self, x: TensorType) -> TensorType:
        return x

    def run(self, engine: OpEngine, x: Value) -> Value:
        return x


class StopGradient(Operation):
    """The operand itself, as a constant that no gradient passes through."""

    mixes = ()
    has_gradient = False
    needs_model, whole_table, stackable = False, False, True

    def type(self, x: TensorType) -> TensorType:
        return x

    def run(self, engine: OpEngine, x: Value) -> Value:
        return x._replace(data=x.data.detach())


class Unary(Operation):
    """A sign, `not`, or a function of one number."""

    function: str

    mixes = ()
    needs_model, whole_table, stackable = False, False, True

    @property
    def has_gradient(self) -> bool:
        return self.function != "not"

    def type(self, x: TensorType) -> TensorType:
        return shapes.retyped(x, "bool" if self.function == "not" else "number")

    def run(self, engine: OpEngine, x: Value) -> Value:
        if self.function == "not":
            data = truth(x.data == 0, x.data.isnan())
        else:
            data = _elementwise(getattr(torch, _SIGNS.get(self.function, self.function)), x.data)
        return Value(x.dims, data, x.state, counts_of([x]))


class Binary(Operation):
    """An operator on two values, which broadcast by the names of their dimensions."""

    operator: str

    mixes = ()
    needs_model, whole_table, stackable = False, False, True

    @property
    def has_gradient(self) -> bool:
        return self.operator in _ARITHMETIC

    def type(self, left: TensorType, right: TensorType) -> TensorType:
        return shapes.retyped(shapes.broadcast(left, right), "bool" if self.operator in _TESTS else "number")

    def run(self, engine: OpEngine, left: Value, right: Value) -> Value:
        left, right = both = align([left, right])
        if self.operator in _TESTS:
            holds = getattr(torch, _TESTS[self.operator])(left.data, right.data)
            data = truth(holds, left.data.isnan() | right.data.isnan())
        elif self.operator == "//":  # torch would fail in the backward pass
            data = torch.floor_divide(left.data.detach(), right.data.detach())
        else:
            data = _elementwise(getattr(torch, _ARITHMETIC[self.operator]), left.data, right.data)
        return Value(left.dims, data, merged_state(both), counts_of(both))


def _elementwise(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Applies a function so that an element which gets no gradient passes none back, even where its slope is infinite.

    Otherwise an element that a later `where` leaves out would turn the gradient into NaN.
    """
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in operands):
        return function(*operands)
    spread = [each.view_as(each) for each in torch.broadcast_tensors(*operands)]
    result = function(*spread).clone()
    unused: list[Tensor] = []
    if result.requires_grad:
        result.register_hook(lambda gradient: unused.append(gradient == 0))
        for each in spread:
            if each.requires_grad:
                each.register_hook(lambda gradient: gradient.masked_fill(unused[-1], 0.0))
    return result
