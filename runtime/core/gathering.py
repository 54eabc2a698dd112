"""Puts together what each window of rows gives."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tracelang.compiler.program import ABSENT, ELIGIBLE
from tracelang.runtime.core.reductions import Summary, concluded, counted, filled_missing_rows, pooled, summarized
from tracelang.runtime.core.values import Value, arrange, eligible, stretched, transformed


class Shelf(Protocol):
    """Room for one tensor, which arrives in parts along one axis."""

    def put(self, first: int, part: Tensor) -> None: ...

    def whole(self) -> Any:
        """A tensor, or an array that is mapped from a file."""


NewShelf = Callable[[tuple[int, ...], int], Shelf]  # from the shape and that axis


class InMemory:
    def __init__(self, shape: tuple[int, ...], axis: int):
        self.shape, self.axis = shape, axis
        self.data: Any = None

    def put(self, first: int, part: Tensor) -> None:
        if self.data is None:
            self.data = part.new_empty(self.shape)
        self.data.narrow(self.axis, first, part.shape[self.axis]).copy_(part)

    def whole(self) -> Any:
        return self.data


class Joined:
    """The windows' rows, end to end."""

    def __init__(self, rows: int, new_shelf: NewShelf):
        self.rows, self.new_shelf, self.filled = rows, new_shelf, 0
        self.parts: list[Value] = []  # without their data

    def add(self, value: Value, count: int) -> None:
        axis = value.dims.index("row")
        value = transformed(value, value.dims, lambda tensor: stretched(tensor, axis, count))
        if not self.parts:
            self.shelf = self.new_shelf((*value.data.shape[:axis], self.rows, *value.data.shape[axis + 1 :]), axis)
        self.shelf.put(self.filled, value.data)
        self.filled += count
        self.parts.append(transformed(value._replace(data=value.state), value.dims, torch.clone))

    def value(self) -> Value:
        dims, _, _, extras = self.parts[0]
        axis = dims.index("row")

        def join(tensors: list[Tensor]) -> Tensor:
            shape = [-1 if at == axis else max(sizes) for at, sizes in enumerate(zip(*(t.shape for t in tensors)))]
            return torch.cat([tensor.expand(shape) for tensor in tensors], axis)

        joined = {name: join([part.extras[name] for part in self.parts]) for name in extras}
        return Value(dims, self.shelf.whole(), join([part.state for part in self.parts]), joined)


class Pooled:
    """A reduction over rows, and perhaps other dimensions. It holds no more than one row's worth."""

    def __init__(self, kind: str, names: tuple[str, ...]):
        self.kind, self.names = kind, names
        self.summary: Any = None

    def add(self, value: Value, count: int) -> None:
        value = arrange(value, ("row", *(name for name in value.dims if name != "row")))
        value = transformed(value, value.dims, lambda tensor: stretched(tensor, 0, count))
        self.kept, data, state = pooled(value, self.names)
        summary = summarized(self.kind, data, state == ELIGIBLE)
        # Whether any row has a cell is known only at the end, so missing rows are counted at every cell until then.
        filled = filled_missing_rows(value, self.names, everywhere=True).state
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
        others = tuple(name for name in self.names if name != "row")

        def over_others(tally: Tensor) -> Tensor:
            cells = eligible(self.dims, tally.new_zeros(()).expand(self.shape))
            return pooled(cells._replace(state=tally * self.exists), others)[2]

        present, reason = over_others(self.present).sum(-1), over_others(self.reason).amax(-1)
        return counted(self.kept, concluded(self.kind, self.summary), self.summary.n, present, reason)


def _merged(kind: str, a: Summary, b: Summary) -> Summary:
    n = a.n + b.n
    if kind in ("min", "max"):
        return Summary(n, (torch.minimum if kind == "min" else torch.maximum)(a.total, b.total), None)
    if a.squares is None or b.squares is None:
        return Summary(n, a.total + b.total, None)
    # Each part's squares are about its own mean, which loses nothing to cancellation.
    apart = a.total / a.n.clamp(min=1) - b.total / b.n.clamp(min=1)
    return Summary(n, a.total + b.total, a.squares + b.squares + apart.square() * (a.n * (b.n / n.clamp(min=1))))
