"""Storage for values that grow with a table's rows. It is filled a part at a time, and need not be in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tracelang.ops.lazy import torch
from tracelang.ops.values import CPU, Deferred, Value

if TYPE_CHECKING:
    from torch import Tensor

_ELEMENTS_AT_ONCE = 1 << 22


class StreamedOp(Protocol):
    """An op that mixes rows, and is given its operand a window at a time."""

    def add(self, value: Value, count: int) -> None:
        """Takes the next `count` rows."""

    def value(self) -> Value | Deferred: ...


class Storage(Protocol):
    """Room for one tensor, which arrives in parts along one axis."""

    def put(self, first: int, part: Tensor) -> None: ...

    def whole(self) -> Any:
        """Gives a tensor, or an array that is mapped from a file."""

    def take(self, indices: Tensor) -> Any:
        """Copies the parts at these indices along the axis."""


NewStorage = Callable[[tuple[int, ...], int, str], Storage]  # from the shape, that axis and the dtype's name


class InMemory:
    def __init__(self, shape: tuple[int, ...], axis: int, dtype: str):
        self.data, self.axis = torch.empty(shape, dtype=getattr(torch, dtype), device=CPU), axis

    def put(self, first: int, part: Tensor) -> None:
        self.data.narrow(self.axis, first, part.shape[self.axis]).copy_(part)

    def whole(self) -> Any:
        return self.data

    def take(self, indices: Tensor) -> Any:
        return self.data.index_select(self.axis, indices)


def few_at_a_time(rows: int, row_size: int) -> Sequence[Tensor]:
    return torch.split(torch.arange(rows, device=CPU), max(1, _ELEMENTS_AT_ONCE // max(1, row_size)))


class JoinedTensor:
    """One tensor, put together from its windows. It is allocated once, as many small ones would fragment the heap."""

    def __init__(self, rows: int, axis: int, new_storage: NewStorage):
        self.rows, self.axis, self.new_storage = rows, axis, new_storage
        self.filled = 0
        self.shape: tuple[int, ...] = ()
        self.storage: Any = None

    def add(self, part: Tensor, count: int) -> None:
        shape = (*part.shape[: self.axis], self.rows, *part.shape[self.axis + 1 :])
        shape, self.device = tuple(map(max, shape, self.shape or shape)), part.device
        if shape != self.shape:  # a state may broadcast along a dimension in one window, and not in the next
            old, self.shape = self.storage, shape
            self.storage = self.new_storage(shape, self.axis, str(part.dtype).removeprefix("torch."))
            for rows in few_at_a_time(self.filled, math.prod(shape) // self.rows) if self.filled else ():
                self._put(int(rows[0]), torch.as_tensor(old.take(rows), device=CPU), len(rows))
        self._put(self.filled, part.to(CPU), count)
        self.filled += count

    def _put(self, first: int, part: Tensor, count: int) -> None:
        self.storage.put(first, part.expand(*self.shape[: self.axis], count, *self.shape[self.axis + 1 :]))

    def take(self, rows: Tensor) -> Tensor:
        return torch.as_tensor(self.storage.take(rows), device=self.device)


class Joined:
    """One value, put together from its windows."""

    def __init__(self, rows: int, new_storage: NewStorage):
        self.rows, self.new_storage = rows, new_storage
        self.tensors: dict[str, JoinedTensor] = {}

    def add(self, value: Value, count: int) -> None:
        self.dims = value.dims
        for name, part in {"data": value.data, "state": value.state, **value.extras}.items():
            if name not in self.tensors:
                self.tensors[name] = JoinedTensor(self.rows, value.dims.index("row"), self.new_storage)
            self.tensors[name].add(part, count)

    def _of(self, tensors: dict[str, Any]) -> Value:
        return Value(self.dims, tensors.pop("data"), tensors.pop("state"), tensors)

    def stored(self) -> Value:
        """Gives the value with its tensors still in their storage."""
        return self._of({name: each.storage.whole() for name, each in self.tensors.items()})

    def take(self, rows: Tensor) -> Value:
        return self._of({name: each.take(rows) for name, each in self.tensors.items()})

    def value(self) -> Deferred:
        return Deferred(self.rows, self.take)
