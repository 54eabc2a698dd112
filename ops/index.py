"""The ops that pick elements or rearrange them, and change no number."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tracelang.ir.operation import Operation
from tracelang.ir.program import (
    ABSENT,
    ALIGNMENT_AMBIGUOUS,
    ELIGIBLE,
    OUT_OF_RANGE,
    Label,
)
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.reduce import filled_missing_rows
from tracelang.ops.values import (
    Value,
    align,
    arrange,
    eligible,
    integers,
    merged_state,
    renamed,
    resized,
    select,
    squeezed,
    stacked,
    transformed,
    vectors,
    whole,
)

if TYPE_CHECKING:
    from torch import Tensor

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
        others = tuple(each for each in x.dims if each != self.dim)
        source, index = (
            arrange(x, (*others, self.dim)),
            arrange(renamed(indices, {self.dim: "picked"}), (*others, "picked")),
        )
        size, where = source.data.shape[-1], index.data.long()
        value = transformed(source, source.dims, lambda t: t.expand(*t.shape[:-1], size).take_along_dim(where, -1))
        # A missing row has one element, which holds its reason. The others must stay absent.
        state = torch.where(index.state == ELIGIBLE, value.state, index.state)
        value = whole(value.dims, value.data, state, value.extras)
        return value if self.dim in indices.dims else squeezed(value, self.dim)


class Gather(Operation):
    """Picks along a dimension by measured indices. The second operand holds some of the dimension's `labels`."""

    dim: str
    labels: range | tuple[int, ...]

    has_gradient = True
    needs_model, whole_table, stackable = False, False, True

    @property
    def mixes(self) -> tuple[str, ...]:
        return (self.dim,)

    def type(self, x: TensorType, indices: TensorType) -> TensorType:
        return shapes.with_some_ineligible(shapes.masked(shapes.without(x, (self.dim,)), indices))

    def run(self, engine: OpEngine, x: Value, indices: Value) -> Value:
        x, indices = align([x, indices], (self.dim,))
        found, state = _found_among(self.labels, indices)
        value = transformed(x, x.dims, lambda t: t if t.shape[-1] == 1 else t.take_along_dim(found, -1))
        data = value.data.expand(torch.broadcast_shapes(value.data.shape, found.shape))
        return squeezed(
            Value(x.dims, data, merged_state([indices._replace(state=state), value]), value.extras), self.dim
        )


class Put(Operation):
    """The first operand, with the third at the labels that the second holds. Those may be several, along "rank"."""

    dim: str
    labels: range | tuple[int, ...]

    has_gradient = True
    needs_model, whole_table, stackable = False, False, True

    @property
    def mixes(self) -> tuple[str, ...]:
        return (self.dim, "rank")

    def type(self, x: TensorType, indices: TensorType, new: TensorType) -> TensorType:
        written = shapes.broadcast(indices, new)
        return shapes.broadcast(x, shapes.without(written, ("rank",)) if "rank" in indices.names else written)

    def run(self, engine: OpEngine, x: Value, indices: Value, new: Value) -> Value:
        if "rank" in indices.dims:
            indices, new = renamed(indices, {"rank": self.dim}), renamed(new, {"rank": self.dim})
        x, indices, new = all_three = align([x, indices, new], (self.dim,))
        found, state = _found_among(self.labels, indices)
        is_repeated = (found.sort(-1).values.diff(dim=-1) == 0).any(-1, keepdim=True)
        state = merged_state([indices._replace(state=state), new]).amax(-1, keepdim=True)
        state = torch.where((state == ELIGIBLE) & is_repeated, ALIGNMENT_AMBIGUOUS, state)
        others = torch.broadcast_shapes(*(each.data.shape[:-1] for each in all_three))
        found = found.expand(*others, -1)
        data = x.data.expand(*others, -1).scatter(-1, found, new.data.expand(found.shape))
        return Value(x.dims, data, merged_state([x, indices._replace(state=state)]), {})


def _found_among(labels: range | tuple[int, ...], indices: Value) -> tuple[Tensor, Tensor]:
    """Gives where each measured index is among the labels, and its state, which is out of range if it is not there."""
    known, order = integers(labels, indices.data.device).sort()
    wanted = indices.data.detach().nan_to_num(float(max(labels) + 1)).long().contiguous()
    if isinstance(labels, range):  # as with a constant index, -1 is the last
        wanted = torch.where(wanted < 0, wanted + len(labels), wanted)
    at = torch.searchsorted(known, wanted).clamp(max=len(known) - 1)
    return order[at], torch.where((indices.state == ELIGIBLE) & (known[at] != wanted), OUT_OF_RANGE, indices.state)


class Rename(Operation):
    """Gives some dimensions new names. `widths` has the full length of those that are ragged."""

    pairs: tuple[tuple[str, str], ...]
    widths: tuple[tuple[str, int], ...]

    has_gradient = True
    needs_model, whole_table, stackable = False, False, True
    title = "Renaming the rows"

    @property
    def mixes(self) -> tuple[str, ...]:
        return tuple(old for old, _ in self.pairs)

    def type(self, x: TensorType) -> TensorType:
        return shapes.renamed(x, self.pairs)

    def run(self, engine: OpEngine, x: Value) -> Value:
        """Only "token" and "key" may have absent elements, so those that are left elsewhere become ineligible."""
        if "row" in self.mixes:
            x = filled_missing_rows(x, ("row",))
        for name, width in self.widths:
            x, axis = resized(x, name, width), x.dims.index(name)
            first, is_absent = x.state.narrow(axis, 0, 1), x.state == ABSENT
            reason = torch.where((first == ELIGIBLE) | (first == ABSENT), OUT_OF_RANGE, first)
            x = x._replace(state=torch.where(is_absent & ~is_absent.all(axis, keepdim=True), reason, x.state))
        return renamed(x, dict(self.pairs))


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
