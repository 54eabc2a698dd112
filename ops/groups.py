"""The ops that give each row something from its group: the group's reduction, or another member's value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from tracelang.ir.operation import Operation
from tracelang.ir.program import (
    ABSENT,
    ELIGIBLE,
    FILTERED,
    Missing,
    PerRow,
    Ragged,
)
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.reduce import Reduce, StreamedReduce
from tracelang.ops.storage import Joined, NewStorage, StreamedOp
from tracelang.ops.values import (
    CPU,
    Deferred,
    Value,
    every_row,
    integers,
    rows_first,
    seeded,
    select,
    stacked,
    stretched,
)

if TYPE_CHECKING:
    from torch import Tensor

    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine


Take: TypeAlias = "Callable[[Tensor], Value]"  # gives some rows of a value whose first dimension is "row"


class ReduceGroups(Operation):
    """A `Reduce` within each group of rows. Every row gets its own group's result."""

    kind: str
    over: tuple[str, ...]
    groups: Ragged
    ungrouped: Missing

    has_gradient = True
    needs_model = False
    title = "This reduction"

    @property
    def mixes(self) -> tuple[str, ...]:
        return self.over

    def type(self, x: TensorType) -> TensorType:
        within_rows = shapes.reduced(x, self.kind, tuple(name for name in self.over if name != "row"))
        return shapes.by_group(within_rows, self.groups, self.ungrouped)

    def run(self, engine: OpEngine, x: Value) -> Value:
        x, reduction = rows_first(x), Reduce(self.kind, self.over)
        results = [reduction.run(engine, select(x, "row", integers(group))) for group in _at_least_one(self.groups)]
        return _spread(results, self.groups, self.ungrouped, len(x.data)).whole()

    def streamed(self, rows: int, new_storage: NewStorage) -> StreamedOp:
        return _StreamedReduceGroups(self.kind, self.over, self.groups, self.ungrouped)


class Shuffle(Operation):
    """Gives each eligible row the value of another row of its group."""

    seed: int
    groups: Ragged
    ungrouped: Missing

    mixes = ("row",)
    has_gradient = True
    needs_model = False
    title = "`shuffle`"

    def type(self, x: TensorType) -> TensorType:
        return x

    def run(self, engine: OpEngine, x: Value) -> Value:
        x = rows_first(x)
        return _shuffled(lambda rows: select(x, "row", rows), _usable_rows(x), *self.values).whole()

    def streamed(self, rows: int, new_storage: NewStorage) -> StreamedOp:
        return _StreamedShuffle(Joined(rows, new_storage), self.seed, self.groups, self.ungrouped)


def _drawn(take: Take, sources: list[int], missing: Missing) -> Deferred:
    """Makes a value whose row i is row `sources[i]` of the one that `take` gives, unless row i is missing."""
    chosen, reasons = integers(sources), torch.zeros(len(sources), dtype=torch.int8, device=CPU)
    reasons[integers([row for row, _ in missing])] = integers([state for _, state in missing]).to(torch.int8)

    def draw(rows: Tensor) -> Value:
        value = take(chosen[rows])
        if not missing:
            return value
        own = reasons[rows].to(value.state.device).reshape(-1, *(1,) * (len(value.dims) - 1))
        return value._replace(state=torch.where((own != ELIGIBLE) & (value.state != ABSENT), own, value.state))

    return Deferred(len(sources), draw)


def _at_least_one(groups: PerRow) -> PerRow:
    """With no group at all, the first row stands in, to give the result its shape."""
    return groups or ((0,),)


def _group_of_each_row(groups: PerRow) -> dict[int, int]:
    return {row: at for at, group in enumerate(_at_least_one(groups)) for row in group}


def _spread(results: Sequence[Value], groups: PerRow, ungrouped: Missing, rows: int) -> Deferred:
    """Puts each group's result at each of its rows."""
    joined, group_of = stacked(results, "row"), _group_of_each_row(groups)

    def take(chosen: Tensor) -> Value:
        if len(joined.data) == 1:
            return joined._replace(data=stretched(joined.data, 0, len(chosen)))
        return select(joined, "row", chosen)

    return _drawn(take, [group_of.get(row, 0) for row in range(rows)], ungrouped)


def _usable_rows(value: Value) -> list[bool]:
    return (value.state == ELIGIBLE).reshape(len(value.state), -1).any(1).tolist()


def _shuffled(take: Take, usable: list[bool], seed: int, groups: PerRow, ungrouped: Missing) -> Deferred:
    sources = list(range(len(usable)))
    alone: list[tuple[int, int]] = []
    for group in groups:
        members = [row for row in group if usable[row]]
        if len(members) == 1:
            alone.append((members[0], FILTERED))
        elif members:
            for row, at in zip(members, _derangement(len(members), seeded("shuffle", seed, members[0]))):
                sources[row] = members[at]
    return _drawn(take, sources, (*alone, *ungrouped))


def _derangement(count: int, generator: torch.Generator) -> list[int]:
    """Draws a permutation that moves every item, by rejection: about one in three does."""
    while True:
        order = torch.randperm(count, generator=generator, device=CPU).tolist()
        if all(at != source for at, source in enumerate(order)):
            return order


class _StreamedReduceGroups:
    def __init__(self, kind: str, over: tuple[str, ...], groups: PerRow, ungrouped: Missing):
        self.groups, self.ungrouped, self.filled = groups, ungrouped, 0
        self.group_of = _group_of_each_row(groups)
        self.reductions = [StreamedReduce(kind, over) for _ in _at_least_one(groups)]

    def add(self, value: Value, count: int) -> None:
        value = every_row(value, count)
        members: dict[int, list[int]] = {}
        for place in range(count):
            if self.filled + place in self.group_of:
                members.setdefault(self.group_of[self.filled + place], []).append(place)
        for group, places in members.items():
            self.reductions[group].add(select(value, "row", integers(places)), len(places))
        self.filled += count

    def value(self) -> Deferred:
        return _spread([each.value() for each in self.reductions], self.groups, self.ungrouped, self.filled)


class _StreamedShuffle:
    def __init__(self, joined: Joined, seed: int, groups: PerRow, ungrouped: Missing):
        self.joined, self.options = joined, (seed, groups, ungrouped)
        self.usable: list[bool] = []

    def add(self, value: Value, count: int) -> None:
        value = every_row(value, count)
        self.joined.add(value, count)
        self.usable += _usable_rows(value)

    def value(self) -> Deferred:
        return _shuffled(self.joined.take, self.usable, *self.options)
