"""Operations that pool cells. All skip the ineligible ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tracelang.ir.program import ABSENT, ELIGIBLE
from tracelang.ops.engine import Engine
from tracelang.ops.pointwise import truth
from tracelang.ops.values import RAGGED, Value, align, arrange


def pooled(value: Value, names: tuple[str, ...]) -> tuple[tuple[str, ...], Tensor, Tensor]:
    """The other dimensions, and the data and the states with these flattened into a last one."""
    kept = tuple(name for name in value.dims if name not in names)
    _, data, state, _ = arrange(value, (*kept, *names))
    state = state.expand([*state.shape[: len(kept)], *data.shape[len(kept) :]])
    return kept, data.reshape(*data.shape[: len(kept)], -1), state.reshape(*state.shape[: len(kept)], -1)


def counted(dims: tuple[str, ...], data: Tensor, n: Tensor, present: Tensor, reason: Tensor) -> Value:
    state = reason.masked_fill(present == 0, ABSENT).masked_fill(n > 0, ELIGIBLE)
    return Value(dims, data, state, {"n": n, "excluded": present - n})


def _counted(dims: tuple[str, ...], data: Tensor, state: Tensor) -> Value:
    reason = state.masked_fill(state == ABSENT, ELIGIBLE).amax(-1)
    return counted(dims, data, (state == ELIGIBLE).sum(-1), (state != ABSENT).sum(-1), reason)


def filled_missing_rows(value: Value, names: tuple[str, ...], everywhere: bool = False) -> Value:
    """A missing row has one cell. Pooled token by token, it must count as excluded wherever another row has one."""
    state = value.state
    for name in RAGGED:
        if "row" in names and name in value.dims and name not in names:
            first = state.narrow(value.dims.index(name), 0, 1)
            elsewhere = (state != ABSENT).any(value.dims.index("row"), keepdim=True) | everywhere
            state = torch.where((state == ABSENT) & (first != ELIGIBLE) & elsewhere, first, state)
    return value._replace(state=state)


class Summary(NamedTuple):
    n: Tensor
    total: Tensor  # or the least, or the most
    squares: Tensor | None  # about the mean


def summarized(kind: str, data: Tensor, counts: Tensor) -> Summary:
    n = counts.sum(-1)
    if kind in ("min", "max"):
        filled = torch.where(counts, data, math.inf if kind == "min" else -math.inf)
        return Summary(n, filled.amin(-1) if kind == "min" else filled.amax(-1), None)
    total = torch.where(counts, data, 0.0).sum(-1)
    if kind not in ("std", "stderr"):
        return Summary(n, total, None)
    return Summary(n, total, torch.where(counts, data - (total / n.clamp(min=1))[..., None], 0.0).square().sum(-1))


def concluded(kind: str, summary: Summary) -> Tensor:
    n, total, squares = summary
    if squares is not None:
        return (squares / (n - 1) / (n if kind == "stderr" else 1)).sqrt()
    return total / n.clamp(min=1) if kind == "mean" else total


def reduce(_: Engine, args: list[Value], kind: str, names: tuple[str, ...]) -> Value:
    dims, data, state = pooled(filled_missing_rows(args[0], names), names)
    return _counted(dims, concluded(kind, summarized(kind, data, state == ELIGIBLE)), state)


def ranked(data: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Scores that put the eligible cells first along the last dimension, and where a NaN spoils them."""
    scores = torch.where(counts, data.clamp(min=torch.finfo(data.dtype).min), -math.inf)
    return scores, (data.isnan() & counts).any(-1, keepdim=True)


def descending(scores: Tensor) -> Tensor:
    """Ties go to the earliest."""
    return scores.argsort(dim=-1, descending=True, stable=True)


def argmax(_: Engine, args: list[Value], name: str) -> Value:
    value, labels = align(args, (name,))
    dims, data, state = pooled(value, (name,))
    scores, spoiled = ranked(data, state == ELIGIBLE)
    best = labels.data.take_along_dim(scores.argmax(-1, keepdim=True), -1)
    return _counted(dims, best.masked_fill(spoiled, math.nan)[..., 0], state)


def top(_: Engine, args: list[Value], k: int, names: tuple[str, ...]) -> Value:
    dims, data, state = pooled(args[0], names)
    scores, spoiled = ranked(data, state == ELIGIBLE)
    marks = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, descending(scores)[..., :k], True)
    value = arrange(args[0], (*dims, *names))
    return Value(value.dims, truth(marks, spoiled).reshape(value.data.shape), value.state, {})
