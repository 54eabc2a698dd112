"""Operations that pool cells. All skip the ineligible ones."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelang.compiler.program import ABSENT, ELIGIBLE, FILTERED, Missing, PerRow
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.pointwise import seeded, truth
from tracelang.runtime.core.values import CPU, RAGGED, Value, align, arrange, integers, select, stacked, stretched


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


def _by_row(value: Value) -> Value:
    value = arrange(value, ("row", *(name for name in value.dims if name != "row")))
    return value._replace(state=stretched(value.state, 0, len(value.data)))


def _excluding(value: Value, rows: Missing) -> Value:
    """The value's first dimension is "row"."""
    if not rows:
        return value
    reasons = torch.zeros(len(value.data), dtype=torch.int8, device=CPU)
    reasons[integers([row for row, _ in rows])] = integers([state for _, state in rows]).to(torch.int8)
    reasons = reasons.to(value.state.device).reshape(-1, *(1,) * (len(value.dims) - 1))
    return value._replace(state=torch.where((reasons != ELIGIBLE) & (value.state != ABSENT), reasons, value.state))


def reduce_groups(
    engine: Engine, args: list[Value], kind: str, names: tuple[str, ...], groups: PerRow, ungrouped: Missing
) -> Value:
    value = _by_row(args[0])
    groups = groups or ((0,),)
    results = [reduce(engine, [select(value, "row", integers(group))], kind, names) for group in groups]
    group_of = {row: at for at, group in enumerate(groups) for row in group}
    chosen = integers([group_of.get(row, 0) for row in range(len(value.data))])
    joined = stacked(results, "row")
    if len(groups) == 1:
        return _excluding(joined._replace(data=stretched(joined.data, 0, len(chosen))), ungrouped)
    return _excluding(select(joined, "row", chosen), ungrouped)


def _descending(data: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Places along the last dimension, eligible ones first and ties to the earliest; and where a NaN spoils them."""
    lowest = torch.finfo(data.dtype).min
    order = torch.where(counts, data.clamp(min=lowest), -math.inf).argsort(dim=-1, descending=True, stable=True)
    return order, (data.isnan() & counts).any(-1, keepdim=True)


def argmax(_: Engine, args: list[Value], name: str) -> Value:
    value, labels = align(args, (name,))
    dims, data, state = pooled(value, (name,))
    counts = state == ELIGIBLE
    best = torch.where(counts, data.clamp(min=torch.finfo(data.dtype).min), -math.inf).argmax(-1, keepdim=True)
    spoiled = (data.isnan() & counts).any(-1)
    return _counted(dims, labels.data.take_along_dim(best, -1)[..., 0].masked_fill(spoiled, math.nan), state)


def top(_: Engine, args: list[Value], k: int, names: tuple[str, ...]) -> Value:
    dims, data, state = pooled(args[0], names)
    order, spoiled = _descending(data, state == ELIGIBLE)
    marks = torch.zeros_like(order, dtype=torch.bool).scatter(-1, order[..., :k], True)
    value = arrange(args[0], (*dims, *names))
    return Value(value.dims, truth(marks, spoiled).reshape(value.data.shape), value.state, {})


def shuffle(_: Engine, args: list[Value], seed: int, groups: PerRow, ungrouped: Missing) -> Value:
    value = _by_row(args[0])
    usable = (value.state == ELIGIBLE).reshape(len(value.data), -1).any(1).tolist()
    source = list(range(len(usable)))
    alone: list[Any] = []
    for group in groups:
        members = [row for row in group if usable[row]]
        if len(members) == 1:
            alone.append((members[0], FILTERED))
        elif members:
            for row, at in zip(members, _derangement(len(members), seeded("shuffle", seed, members[0]))):
                source[row] = members[at]
    return _excluding(select(value, "row", integers(source)), (*alone, *ungrouped))


def _derangement(count: int, generator: torch.Generator) -> list[int]:
    """Drawn evenly, by rejection: about one permutation in three leaves nothing in place."""
    while True:
        order = torch.randperm(count, generator=generator, device=CPU).tolist()
        if all(at != source for at, source in enumerate(order)):
            return order
