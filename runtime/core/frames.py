"""Holds the values of a program's slots, for all rows or for some."""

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
    """The values of the slots. An inner frame sees the outer frame's values cut to `outer_rows`.

    With `tokens`, which is on the CPU, it sees only that one token of each row.
    """

    def __init__(self, outer: "Frame | None" = None, outer_rows: list[int] | None = None, tokens: Tensor | None = None):
        self.values: dict[int, Any] = {}
        self.probed: list[Any] = []  # the site handlers whose gradients are yet to be collected
        self.outer, self.outer_rows, self.tokens = outer, outer_rows, tokens
        above = outer.rows if outer is not None else None
        self.rows: list[int] | None = (
            above if outer_rows is None else outer_rows if above is None else [above[at] for at in outer_rows]
        )

    def get(self, slot: int) -> Any:
        value = self.find(slot)
        return value.whole() if isinstance(value, Deferred) else value

    def find(self, slot: int) -> Any:
        """Like `get`, but a deferred value stays deferred."""
        if slot in self.values or self.outer is None:
            return self.values[slot]
        value = self.outer.find(slot)
        if self.outer_rows is None or not isinstance(value, Value | Deferred):
            return value
        if isinstance(value, Deferred):
            value = value.take(integers(self.outer_rows))
        elif "row" in value.dims and size_of(value, "row") > 1:
            value = select(value, "row", integers(self.outer_rows))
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
