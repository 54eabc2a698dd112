"""Constants, arithmetic and picking. An operation takes the engine, its operands, and its options."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracelang.ir.program import ABSENT, ELIGIBLE, FILTERED, MASKED, NON_FINITE, OUT_OF_RANGE, REASONS
from tracelang.ops.engine import Engine
from tracelang.ops.values import (
    CPU,
    Value,
    align,
    arrange,
    counts_of,
    eligible,
    integers,
    merged_state,
    refuse,
    select,
    squeezed,
    stacked,
    transformed,
    uploaded,
    whole,
)

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "+": torch.positive,
    "-": torch.neg,
    "abs": torch.abs,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "not": lambda x: truth(x == 0, x.isnan()),
}
_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "//": torch.floor_divide,
    "%": torch.remainder,
    "**": torch.pow,
    "max": torch.maximum,
    "min": torch.minimum,
}
_TESTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "==": torch.eq,
    "!=": torch.ne,
    "<": torch.lt,
    "<=": torch.le,
    ">": torch.gt,
    ">=": torch.ge,
    "and": torch.logical_and,
    "or": torch.logical_or,
}


def truth(holds: Tensor, unknown: Tensor) -> Tensor:
    """1 or 0, but NaN where a NaN was tested: `not (x < 0)` must not pass for lack of a number."""
    return holds.float().masked_fill(unknown, math.nan)


def constant(engine: Engine, _: list[Value], dims: tuple[str, ...], shape: Any, values: Any, states: Any) -> Value:
    def on_device(numbers: Any, dtype: torch.dtype) -> Tensor:
        return uploaded(torch.tensor(numbers, dtype=dtype, device=CPU), engine.device).reshape(shape)

    value = eligible(dims, on_device(values, torch.float32))
    return value._replace(state=on_device(states, torch.int8)) if states else value


def stored(
    engine: Engine, _: list[Value], dims: tuple[str, ...], dtype: str, shape: Any, data: bytes, states: Any
) -> Value:
    value = eligible(dims, _from_bytes(data, dtype, shape).float().to(engine.device))
    return value._replace(state=_from_bytes(states, "int8", shape).to(engine.device)) if states else value


def held(engine: Engine, _: list[Value], dims: tuple[str, ...], arrays: Any) -> Value:
    """A value that an earlier program computed."""
    found = {name: _from_bytes(content, dtype, shape).to(engine.device) for name, dtype, shape, content in arrays}
    return Value(dims, found.pop("data"), found.pop("state"), found)


def _from_bytes(content: bytes, dtype: str, shape: Any) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).reshape(shape)


def seeded(*parts: Any) -> torch.Generator:
    """On the CPU, so that every device draws the same numbers."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return torch.Generator(CPU).manual_seed(int.from_bytes(digest[:8], "little"))


def noise(
    engine: Engine, _: list[Value], dims: tuple[str, ...], shape: Any, seed: int, rows: Any, shapes: Any
) -> Value:
    others = tuple(name for name in dims if name != "row")
    data = torch.zeros([len(rows), *(size for name, size in zip(dims, shape) if name != "row")], device=CPU)
    for at, (row, own) in enumerate(zip(rows, shapes)):
        data[at][tuple(map(slice, own))] = torch.randn(own, generator=seeded("noise", seed, row), device=CPU)
    value = eligible(("row", *others), data.to(engine.device))
    return value if "row" in dims else squeezed(value, "row")


def _cellwise(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """A cell that gets no gradient passes none back, even where the slope is infinite, as after a later `where`."""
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


def unary(_: Engine, args: list[Value], name: str) -> Value:
    return Value(args[0].dims, _cellwise(_UNARY[name], args[0].data), args[0].state, counts_of(args))


def binary(_: Engine, args: list[Value], name: str) -> Value:
    left, right = both = align(args)
    if name in _TESTS:
        data = truth(_TESTS[name](left.data, right.data), left.data.isnan() | right.data.isnan())
    else:
        data = _cellwise(_ARITHMETIC[name], left.data, right.data)
    return Value(left.dims, data, merged_state(both), counts_of(both))


def mask(_: Engine, args: list[Value]) -> Value:
    value, status = both = align(args)
    data = torch.broadcast_tensors(value.data, status.data)[0]
    return Value(value.dims, data, merged_state(both), value.extras)


def passes(_: Engine, args: list[Value]) -> Value:
    dims, data, state, _extras = args[0]
    own = torch.where(data.isnan(), NON_FINITE, torch.where(data == 0, FILTERED, ELIGIBLE)).to(torch.int8)
    return Value(dims, data.detach(), torch.where(state == ELIGIBLE, own, state), {})


def row_status(_: Engine, args: list[Value], has_holes: bool) -> Value:
    """A row is ineligible if any of its cells is, other than keys that are masked or, with holes, not there."""
    value = arrange(args[0], ("row", *(name for name in args[0].dims if name != "row")))
    excused = (value.state == ABSENT) | (value.state == MASKED) | ((value.state == OUT_OF_RANGE) & has_holes)
    state = value.state.masked_fill(excused, ELIGIBLE)
    worst = state.reshape(len(state), -1).amax(1)
    return Value(("row",), torch.zeros(len(value.data), device=worst.device), worst, {})


def require_rows(_: Engine, args: list[Value], excused: tuple[int, ...], span: Any) -> Value:
    """Refuses if the first operand lacks a row that the second, if any, includes. Gives the second."""
    status = args[0]
    included = args[1] if len(args) > 1 else eligible(("row",), status.data)
    lacking = torch.where(included.state == ELIGIBLE, status.state, ELIGIBLE).expand(len(included.data)).tolist()
    rows = [row for row, state in enumerate(lacking) if state and row not in set(excused)]
    if rows:
        reasons = ", ".join(sorted({REASONS[lacking[row]] for row in rows}))
        remedy = 'Pass `unresolved="skip"` to `run`, or run on `where(rows, …)` with the same condition.'
        raise refuse(
            "unresolved_write", f"This write has no value on rows {rows} ({reasons}).", remedy, span, rows=rows
        )
    return included


def stack(_: Engine, args: list[Value], name: str) -> Value:
    return stacked(args, name)


def pick(_: Engine, args: list[Value], name: str, indices: tuple[int, ...], single: bool) -> Value:
    value = select(args[0], name, integers(indices))
    return squeezed(value, name) if single else value


def pick_tokens(_: Engine, args: list[Value], name: str) -> Value:
    """The second operand holds, for each row, places along the first one's ragged dimension."""
    source, places = args
    single = name not in places.dims
    renamed = places._replace(dims=tuple("picked" if each == name else each for each in places.dims))
    others = tuple(each for each in source.dims if each != name)
    source, index = arrange(source, (*others, name)), arrange(renamed, (*others, "picked"))
    size, where = source.data.shape[-1], index.data.long()
    value = transformed(source, source.dims, lambda t: t.expand(*t.shape[:-1], size).take_along_dim(where, -1))
    # A missing row's one cell holds its reason, and the others must stay absent.
    state = torch.where(index.state == ELIGIBLE, value.state, index.state)
    value = whole(value.dims, value.data, state, value.extras)
    return squeezed(value, name) if single else value
