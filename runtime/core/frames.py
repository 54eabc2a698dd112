"""The slots of a program, for all rows or for some."""

from typing import Any

from torch import Tensor

from tracelang.ops.values import (
    Deferred,
    Value,
    arrange,
    integers,
    resized,
    select,
    size_of,
    stretched,
    transformed,
    uploaded,
)


class Frame:
    """A frame inside another sees the outer values cut to its own rows, which are at `places` in the outer.

    With `tokens`, which is on the CPU, it sees only that one token of each row.
    """

    def __init__(self, outer: "Frame | None" = None, places: list[int] | None = None, tokens: Tensor | None = None):
        self.values: dict[int, Any] = {}
        self.probed: list[Any] = []  # the batches whose gradients are yet to be collected
        self.outer, self.places, self.tokens = outer, places, tokens
        above = outer.rows if outer is not None else None
        self.rows: list[int] | None = (
            above if places is None else places if above is None else [above[at] for at in places]
        )

    def get(self, slot: int) -> Any:
        value = self.find(slot)
        return value.whole() if isinstance(value, Deferred) else value

    def find(self, slot: int) -> Any:
        """Like `get`, but a deferred value stays deferred."""
        if slot in self.values or self.outer is None:
            return self.values[slot]
        value = self.outer.find(slot)
        if self.places is None or not isinstance(value, Value | Deferred):
            return value
        if isinstance(value, Deferred):
            value = value.take(integers(self.places))
        elif "row" in value.dims and size_of(value, "row") > 1:
            value = select(value, "row", integers(self.places))
        if self.tokens is not None and "token" in value.dims:
            value = _one_token(value, self.tokens)
        self.values[slot] = value
        return value


def _one_token(value: Value, tokens: Tensor) -> Value:
    size = max(size_of(value, "token"), int(tokens.max()) + 1)
    dims = ("row", "token", *(name for name in value.dims if name not in ("row", "token")))
    index = uploaded(tokens, value.data.device).reshape(-1, *(1,) * (len(dims) - 1))
    value = arrange(resized(value, "token", size), dims)
    return transformed(value, dims, lambda tensor: stretched(tensor, 1, size).take_along_dim(index, 1))
