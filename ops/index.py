"""The ops that pick elements or rearrange them, and change no number."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tracelang.ir.operation import Operation
from tracelang.ir.program import (
    ELIGIBLE,
    Label,
)
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.values import (
    Value,
    arrange,
    eligible,
    integers,
    select,
    squeezed,
    stacked,
    transformed,
    vectors,
    whole,
)

if TYPE_CHECKING:
    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine


class Stack(Operation):
    """The operands side by side, along a new dimension."""

    dim: str
    labels: range | tuple[Label, ...]

    mixes = ()
    has_gradient = True
    needs_model = whole_table = False
    not_in_digest = ("labels",)

    def type(self, *operands: TensorType) -> TensorType:
        return shapes.stacked(tuple(dict.fromkeys(operands)), self.dim, self.labels)

    def run(self, engine: OpEngine, *operands: Value) -> Value:
        return stacked(operands, self.dim)


class Pick(Operation):
    """The elements at these indices along a dimension. A `single` index removes the dimension."""

    dim: str
    indices: tuple[int, ...]
    single: bool

    has_gradient = True
    needs_model = whole_table = False
    title = "Picking a row"

    @property
    def mixes(self) -> tuple[str, ...]:
        return (self.dim,)

    def type(self, x: TensorType) -> TensorType:
        return shapes.picked(x, self.dim, self.indices, self.single)

    def run(self, engine: OpEngine, x: Value) -> Value:
        value = select(x, self.dim, integers(self.indices))
        return squeezed(value, self.dim) if self.single else value


class Select(Operation):
    """One sweep point's part of a value. Unlike `Pick` it makes no copy, so it keeps the whole value in memory."""

    dim: str
    indices: tuple[int, ...]  # there is one

    has_gradient = True
    needs_model = whole_table = False

    @property
    def mixes(self) -> tuple[str, ...]:
        return (self.dim,)

    def type(self, x: TensorType) -> TensorType:
        return shapes.without(x, (self.dim,))

    def run(self, engine: OpEngine, x: Value) -> Value:
        axis, (index,) = x.dims.index(self.dim), self.indices
        dims = x.dims[:axis] + x.dims[axis + 1 :]
        return transformed(x, dims, lambda tensor: tensor.select(axis, index if tensor.shape[axis] > 1 else 0))


class PickTokens(Operation):
    """Picks along "token" or "key". The second operand holds each row's own indices."""

    dim: str

    has_gradient = True
    needs_model = whole_table = False

    @property
    def mixes(self) -> tuple[str, ...]:
        return (self.dim,)

    def type(self, x: TensorType, indices: TensorType) -> TensorType:
        others = [dim for dim in x.dims if dim.name != self.dim]
        return shapes.with_dims(x, [*others, *(dim for dim in indices.dims if dim.name == self.dim)])

    def run(self, engine: OpEngine, x: Value, indices: Value) -> Value:
        renamed = indices._replace(dims=tuple("picked" if each == self.dim else each for each in indices.dims))
        others = tuple(each for each in x.dims if each != self.dim)
        source, index = arrange(x, (*others, self.dim)), arrange(renamed, (*others, "picked"))
        size, where = source.data.shape[-1], index.data.long()
        value = transformed(source, source.dims, lambda t: t.expand(*t.shape[:-1], size).take_along_dim(where, -1))
        # A missing row has one element, which holds its reason. The others must stay absent.
        state = torch.where(index.state == ELIGIBLE, value.state, index.state)
        value = whole(value.dims, value.data, state, value.extras)
        return value if self.dim in indices.dims else squeezed(value, self.dim)


class Flatten(Operation):
    """A weight as one vector. `over` is all its dimensions."""

    over: tuple[str, ...]

    has_gradient = True
    needs_model = False

    @property
    def mixes(self) -> tuple[str, ...]:
        return self.over

    def type(self, x: TensorType) -> TensorType:
        return shapes.unlabelled(("feature",), (x.size,))

    def run(self, engine: OpEngine, x: Value) -> Value:
        return eligible(("feature",), x.data.flatten())


class JoinHeads(Operation):
    """The features of all the heads, end to end."""

    dim: str

    has_gradient = True
    needs_model = whole_table = False

    @property
    def mixes(self) -> tuple[str, ...]:
        return (self.dim, "feature")

    def type(self, x: TensorType) -> TensorType:
        headless = shapes.with_dims(x, [dim for dim in x.dims if dim.name != self.dim])
        return shapes.with_width(headless, len(x.dim(self.dim)) * len(x.dim("feature")))

    def run(self, engine: OpEngine, x: Value) -> Value:
        others = tuple(each for each in x.dims if each not in (self.dim, "feature"))
        x = arrange(x, (*others, self.dim, "feature"))
        return Value((*others, "feature"), x.data.flatten(-2), x.state.flatten(-2).amax(-1, keepdim=True), {})


class SplitHeads(Operation):
    """The inverse of `JoinHeads`."""

    dim: str
    heads: int

    mixes = ("feature",)
    has_gradient = True
    needs_model = whole_table = False

    def type(self, x: TensorType) -> TensorType:
        narrow = shapes.with_width(x, len(x.dim("feature")) // self.heads)
        return shapes.with_dims(narrow, [*narrow.dims, *shapes.unlabelled((self.dim,), (self.heads,)).dims])

    def run(self, engine: OpEngine, x: Value) -> Value:
        (x,) = vectors(x)
        return Value(
            (*x.dims[:-1], self.dim, "feature"), x.data.unflatten(-1, (self.heads, -1)), x.state[..., None], {}
        )


class Scatter(Operation):
    """A vector of zeros of this width, with the operand's features at these indices."""

    indices: tuple[int, ...]
    width: int

    mixes = ("feature",)
    has_gradient = True
    needs_model = whole_table = False

    def type(self, x: TensorType) -> TensorType:
        return shapes.with_width(x, self.width)

    def run(self, engine: OpEngine, x: Value) -> Value:
        (x,) = vectors(x)
        zeros = x.data.new_zeros(*x.data.shape[:-1], self.width)
        return Value(x.dims, zeros.index_copy(-1, integers(self.indices, engine.device), x.data), x.state, {})
