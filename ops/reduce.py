"""Reductions over dimensions. They skip the ineligible elements, and count them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tracelang.ir.operation import Operation
from tracelang.ir.program import (
    ABSENT,
    ELIGIBLE,
)
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.storage import NewStorage, StreamedOp
from tracelang.ops.values import (
    RAGGED,
    Value,
    arrange,
    eligible,
    every_row,
)

if TYPE_CHECKING:
    from torch import Tensor

    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine


class Reduce(Operation):
    """The "sum", "mean", "min", "max", "std" or "stderr" along `over`."""

    kind: str
    over: tuple[str, ...]

    has_gradient = True
    needs_model, whole_table, stackable = False, False, True
    title = "This reduction"

    @property
    def mixes(self) -> tuple[str, ...]:
        return self.over

    def type(self, x: TensorType) -> TensorType:
        return shapes.reduced(x, self.kind, self.over)

    def run(self, engine: OpEngine, x: Value) -> Value:
        dims, data, state = flattened(filled_missing_rows(x, self.over), self.over)
        return counted(dims, _concluded(self.kind, _summarized(self.kind, data, state == ELIGIBLE)), state)

    def streamed(self, rows: int, new_storage: NewStorage) -> StreamedOp:
        return StreamedReduce(self.kind, self.over)


def flattened(value: Value, over: tuple[str, ...]) -> tuple[tuple[str, ...], Tensor, Tensor]:
    """Gives the other dimensions, then the data and the states, with `over` flattened into one last dimension."""
    kept = tuple(name for name in value.dims if name not in over)
    _, data, state, _ = arrange(value, (*kept, *over))
    state = state.expand([*state.shape[: len(kept)], *data.shape[len(kept) :]])
    return kept, data.reshape(*data.shape[: len(kept)], -1), state.reshape(*state.shape[: len(kept)], -1)


def with_counts(dims: tuple[str, ...], data: Tensor, n: Tensor, present: Tensor, reason: Tensor) -> Value:
    state = reason.masked_fill(present == 0, ABSENT).masked_fill(n > 0, ELIGIBLE)
    return Value(dims, data, state, {"n": n, "excluded": present - n})


def counted(dims: tuple[str, ...], data: Tensor, state: Tensor) -> Value:
    reason = state.masked_fill(state == ABSENT, ELIGIBLE).amax(-1)
    return with_counts(dims, data, (state == ELIGIBLE).sum(-1), (state != ABSENT).sum(-1), reason)


def filled_missing_rows(value: Value, over: tuple[str, ...], everywhere: bool = False) -> Value:
    """Extends each missing row, which has one element, so that it counts as excluded at every token of the others."""
    state = value.state
    for name in RAGGED:
        if "row" in over and name in value.dims and name not in over:
            first = state.narrow(value.dims.index(name), 0, 1)
            elsewhere = (state != ABSENT).any(value.dims.index("row"), keepdim=True) | everywhere
            state = torch.where((state == ABSENT) & (first != ELIGIBLE) & elsewhere, first, state)
    return value._replace(state=state)


class _Summary(NamedTuple):
    n: Tensor
    total: Tensor  # or the least, or the most
    squares: Tensor | None  # about the mean


def _summarized(kind: str, data: Tensor, counts: Tensor) -> _Summary:
    n = counts.sum(-1)
    if kind in ("min", "max"):
        filled = torch.where(counts, data, math.inf if kind == "min" else -math.inf)
        return _Summary(n, filled.amin(-1) if kind == "min" else filled.amax(-1), None)
    total = torch.where(counts, data, 0.0).sum(-1)
    if kind not in ("std", "stderr"):
        return _Summary(n, total, None)
    return _Summary(n, total, torch.where(counts, data - (total / n.clamp(min=1))[..., None], 0.0).square().sum(-1))


def _concluded(kind: str, summary: _Summary) -> Tensor:
    n, total, squares = summary
    if squares is not None:
        return (squares / (n - 1) / (n if kind == "stderr" else 1)).sqrt()
    return total / n.clamp(min=1) if kind == "mean" else total


def _merged(kind: str, a: _Summary, b: _Summary) -> _Summary:
    n = a.n + b.n
    if kind in ("min", "max"):
        return _Summary(n, (torch.minimum if kind == "min" else torch.maximum)(a.total, b.total), None)
    if a.squares is None or b.squares is None:
        return _Summary(n, a.total + b.total, None)
    # Each part's squares are about its own mean, which loses nothing to cancellation.
    apart = a.total / a.n.clamp(min=1) - b.total / b.n.clamp(min=1)
    return _Summary(n, a.total + b.total, a.squares + b.squares + apart.square() * (a.n * (b.n / n.clamp(min=1))))


class StreamedReduce:
    """A reduction over rows, a window at a time. It holds no more numbers than one row has."""

    def __init__(self, kind: str, over: tuple[str, ...]):
        self.kind, self.over = kind, over
        self.summary: _Summary | None = None

    def add(self, value: Value, count: int) -> None:
        value = every_row(value, count)
        self.kept, data, state = flattened(value, self.over)
        summary = _summarized(self.kind, data, state == ELIGIBLE)
        # Which elements exist is known only at the end, so until then, a missing row counts at all of them.
        filled = filled_missing_rows(value, self.over, everywhere=True).state
        reason = filled.masked_fill(filled == ABSENT, ELIGIBLE).amax(0)
        exists, present = (value.state != ABSENT).any(0), (filled != ABSENT).sum(0)
        if self.summary is None:
            self.dims, self.shape = value.dims[1:], value.data.shape[1:]
            self.summary, self.exists, self.present, self.reason = summary, exists, present, reason
        else:
            self.summary = _merged(self.kind, self.summary, summary)
            self.exists, self.present = self.exists | exists, self.present + present
            self.reason = torch.maximum(self.reason, reason)

    def value(self) -> Value:
        assert self.summary is not None
        others = tuple(name for name in self.over if name != "row")

        def over_others(tally: Tensor) -> Tensor:
            elements = eligible(self.dims, tally.new_zeros(()).expand(self.shape))
            return flattened(elements._replace(state=tally * self.exists), others)[2]

        present, reason = over_others(self.present).sum(-1), over_others(self.reason).amax(-1)
        return with_counts(self.kept, _concluded(self.kind, self.summary), self.summary.n, present, reason)
