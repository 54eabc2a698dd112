"""Room for what grows with a table's rows. It is filled a part at a time, and need not be in memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tracelang.ops.values import CPU, Deferred, Value

_CELLS_AT_ONCE = 1 << 22


class Storage(Protocol):
    """Room for one tensor, which arrives in parts along one axis."""

    def put(self, first: int, part: Tensor) -> None: ...

    def whole(self) -> Any:
        """A tensor, or an array that is mapped from a file."""

    def take(self, places: Tensor) -> Any:
        """A copy of these places along the axis."""


NewStorage = Callable[[tuple[int, ...], int, str], Storage]  # from the shape, that axis and the dtype's name


class InMemory:
    def __init__(self, shape: tuple[int, ...], axis: int, dtype: str):
        self.data, self.axis = torch.empty(shape, dtype=getattr(torch, dtype), device=CPU), axis

    def put(self, first: int, part: Tensor) -> None:
        self.data.narrow(self.axis, first, part.shape[self.axis]).copy_(part)

    def whole(self) -> Any:
        return self.data

    def take(self, places: Tensor) -> Any:
        return self.data.index_select(self.axis, places)


def few_at_a_time(rows: int, cells_in_a_row: int) -> Sequence[Tensor]:
    return torch.split(torch.arange(rows, device=CPU), max(1, _CELLS_AT_ONCE // max(1, cells_in_a_row)))


class JoinedTensor:
    """Rows, end to end. Room is taken once: small tensors kept from each window would pin the heap."""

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
    """The windows' rows of one value."""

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

    def shelved(self) -> Value:
        """With its tensors still on their shelves."""
        return self._of({name: each.storage.whole() for name, each in self.tensors.items()})

    def take(self, rows: Tensor) -> Value:
        return self._of({name: each.take(rows) for name, each in self.tensors.items()})

    def value(self) -> Deferred:
        return Deferred(self.rows, self.take)
