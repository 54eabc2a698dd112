"""Operations that give each row something of its group: a reduction of it, or another member's value."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tracelang.ir.program import ABSENT, ELIGIBLE, FILTERED, Missing, PerRow
from tracelang.ops.engine import Engine
from tracelang.ops.pointwise import seeded
from tracelang.ops.reductions import reduce
from tracelang.ops.values import (
    CPU,
    Deferred,
    Value,
    arrange,
    integers,
    made_whole,
    select,
    stacked,
    stretched,
)

Take = Callable[[Tensor], Value]  # some rows of a value whose first dimension is "row"


def rows_first(value: Value) -> Value:
    value = arrange(value, ("row", *(name for name in value.dims if name != "row")))
    return value._replace(state=stretched(value.state, 0, len(value.data)))


def _drawn(take: Take, sources: list[int], missing: Missing) -> Deferred:
    """Each row is the one at its place in `sources`, unless it is missing."""
    chosen, reasons = integers(sources), torch.zeros(len(sources), dtype=torch.int8, device=CPU)
    reasons[integers([row for row, _ in missing])] = integers([state for _, state in missing]).to(torch.int8)

    def draw(rows: Tensor) -> Value:
        value = take(chosen[rows])
        if not missing:
            return value
        own = reasons[rows].to(value.state.device).reshape(-1, *(1,) * (len(value.dims) - 1))
        return value._replace(state=torch.where((own != ELIGIBLE) & (value.state != ABSENT), own, value.state))

    return Deferred(len(sources), draw)


def at_least_one(groups: PerRow) -> PerRow:
    """With no group at all, the first row stands in, to give the result its shape."""
    return groups or ((0,),)


def group_of_each_row(groups: PerRow) -> dict[int, int]:
    return {row: at for at, group in enumerate(at_least_one(groups)) for row in group}


def spread(results: Sequence[Value], groups: PerRow, ungrouped: Missing, rows: int) -> Deferred:
    """Each group's result, at each of its rows."""
    joined, group_of = stacked(results, "row"), group_of_each_row(groups)

    def take(chosen: Tensor) -> Value:
        if len(joined.data) == 1:
            return joined._replace(data=stretched(joined.data, 0, len(chosen)))
        return select(joined, "row", chosen)

    return _drawn(take, [group_of.get(row, 0) for row in range(rows)], ungrouped)


def reduce_groups(
    engine: Engine, args: list[Value], kind: str, names: tuple[str, ...], groups: PerRow, ungrouped: Missing
) -> Value:
    value = rows_first(args[0])
    results = [reduce(engine, [select(value, "row", integers(group))], kind, names) for group in at_least_one(groups)]
    return made_whole(spread(results, groups, ungrouped, len(value.data)))  # type: ignore[no-any-return]


def usable_rows(value: Value) -> list[bool]:
    return (value.state == ELIGIBLE).reshape(len(value.state), -1).any(1).tolist()


def shuffled(take: Take, usable: list[bool], seed: int, groups: PerRow, ungrouped: Missing) -> Deferred:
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


def shuffle(_: Engine, args: list[Value], seed: int, groups: PerRow, ungrouped: Missing) -> Value:
    value = rows_first(args[0])
    drawn = shuffled(lambda rows: select(value, "row", rows), usable_rows(value), seed, groups, ungrouped)
    return made_whole(drawn)  # type: ignore[no-any-return]


def _derangement(count: int, generator: torch.Generator) -> list[int]:
    """Drawn evenly, by rejection: about one permutation in three leaves nothing in place."""
    while True:
        order = torch.randperm(count, generator=generator, device=CPU).tolist()
        if all(at != source for at, source in enumerate(order)):
            return order
