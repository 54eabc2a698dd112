"""Sums of products. They are computed as matrix products, so the products themselves are never held."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tracelang.ir.operation import Operation
from tracelang.ir.program import ABSENT, ELIGIBLE
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.pointwise import Binary
from tracelang.ops.reduce import Reduce, counted, filled_missing_rows, flattened, with_counts
from tracelang.ops.storage import NewStorage, StreamedOp
from tracelang.ops.values import RAGGED, Value, align, eligible, merged_state, renamed, squeezed

if TYPE_CHECKING:
    from torch import Tensor

    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine

_INNER = "inner dimension"


def _summed_products(a: Tensor, b: Tensor, count: int) -> Tensor:
    """Multiplies two tensors that broadcast, and sums over their last `count` axes."""
    axes = list(range(a.dim()))
    return torch.einsum(a, axes, b, axes, axes[: a.dim() - count])


class Contract(Operation):
    """The same as `sum(a * b, over)`, where both operands have all of `over`. The result's dimensions are `kept`."""

    over: tuple[str, ...]
    kept: tuple[str, ...]

    has_gradient = True
    needs_model, whole_table, stackable = False, False, True
    title = "This sum of products"

    @property
    def mixes(self) -> tuple[str, ...]:
        return self.over

    def type(self, a: TensorType, b: TensorType) -> TensorType:
        return shapes.reduced(shapes.broadcast(a, b), "sum", self.over)

    def run(self, engine: OpEngine, a: Value, b: Value) -> Value:
        a, b = both = align([a, b], self.over)
        count = len(self.over)
        skipping = [each for each in both if math.prod(each.state.shape[-count:]) > 1]
        left, right = (_without_skipped(each, skipping) for each in both)
        # Where an element is skipped for only some of the elements that it meets, it is multiplied by zero instead.
        zeroed = [data for data in (left, right) if not all(_fits(each.state, data) for each in skipping)]
        if not all(bool(data.isfinite().all()) for data in zeroed):
            return Reduce("sum", self.over).run(engine, Binary("*").run(engine, a, b))
        state = merged_state(both)
        dims, _, states = flattened(filled_missing_rows(Value(a.dims, state, state, {}), self.over), self.over)
        result = counted(dims, _summed_products(left, right, count), states)
        each_stands_for = math.prod(map(max, a.data.shape[-count:], b.data.shape[-count:])) // states.shape[-1]
        return result._replace(extras={name: tally * each_stands_for for name, tally in result.extras.items()})

    def can_stream(self) -> bool:
        """Where tokens are kept, a missing row is excluded at every other row's tokens, which a window cannot know."""
        return "row" in self.over and not set(RAGGED).intersection(self.kept)

    def in_window(self) -> Operation:
        return self

    def streamed(self, rows: int, new_storage: NewStorage) -> StreamedOp:
        return _Total()


def _without_skipped(operand: Value, skipping: list[Value]) -> Tensor:
    """Sets the elements that a sum skips to zero, as far as that can be done without making the operand larger."""
    data = operand.data
    for each in skipping:
        if _fits(each.state, data):
            data = torch.where(each.state == ELIGIBLE, data, 0.0)
    return data


def _fits(state: Tensor, data: Tensor) -> bool:
    return all(own in (1, size) for own, size in zip(state.shape, data.shape))


class _Total:
    """Adds up the sums of the windows."""

    total: Value | None = None

    def add(self, value: Value, count: int) -> None:
        value = value._replace(data=torch.where(value.state == ELIGIBLE, value.data, 0.0))
        if self.total is not None:
            a, b = align([self.total, value])
            n, excluded = (a.extras[name] + b.extras[name] for name in ("n", "excluded"))
            reason = torch.maximum(*(each.state.masked_fill(each.state == ABSENT, ELIGIBLE) for each in (a, b)))
            value = with_counts(a.dims, a.data + b.data, n, n + excluded, reason)
        self.total = value

    def value(self) -> Value:
        assert self.total is not None
        return self.total


class Product(Operation):
    """The matrix product, which pairs the first operand's "feature" with the second's "input"."""

    mixes = ("input", "feature")
    has_gradient = True
    needs_model, whole_table, stackable = False, False, True

    def type(self, a: TensorType, b: TensorType) -> TensorType:
        return shapes.broadcast(shapes.without(a, ("feature",)), shapes.without(b, ("input",)))

    def run(self, engine: OpEngine, a: Value, b: Value) -> Value:
        return matrix_product(a, b)


def matrix_product(a: Value, b: Value) -> Value:
    """An element of the result is ineligible if any element that goes into it is."""
    last = tuple(name for name, owner in (("input", a), ("feature", b)) if name in owner.dims)
    both = align([renamed(a, {"feature": _INNER}), renamed(b, {"input": _INNER})], (*last, _INNER))
    states = [squeezed(each._replace(state=each.state.amax(-1, keepdim=True), extras={}), _INNER) for each in both]
    return Value(states[0].dims, _summed_products(both[0].data, both[1].data, 1), merged_state(states), {})


class IdentityMatrix(Operation):
    """The matrix with ones on its diagonal, and zeros elsewhere."""

    size: int

    mixes = ()
    has_gradient = False
    needs_model = False

    def type(self) -> TensorType:
        return shapes.matrix(self.size, self.size)

    def run(self, engine: OpEngine) -> Value:
        return eligible(("input", "feature"), torch.eye(self.size, device=engine.device))
