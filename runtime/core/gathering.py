"""Puts together what each window of rows gives."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tracelang.compiler.program import ABSENT, ELIGIBLE, Compute, Missing, PerRow
from tracelang.runtime.core.groups import group_of_each_row, rows_first, shuffled, spread
from tracelang.runtime.core.linear import eligible_vectors, principal_directions
from tracelang.runtime.core.reductions import Summary, concluded, counted, filled_missing_rows, pooled, summarized
from tracelang.runtime.core.values import (
    CPU,
    Deferred,
    Value,
    eligible,
    integers,
    select,
    stretched,
    transformed,
)


class Shelf(Protocol):
    """Room for one tensor, which arrives in parts along one axis."""

    def put(self, first: int, part: Tensor) -> None: ...

    def whole(self) -> Any:
        """A tensor, or an array that is mapped from a file."""

    def take(self, places: Tensor) -> Any:
        """A copy of these places along the axis."""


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

    def take(self, places: Tensor) -> Any:
        return self.data.index_select(self.axis, places)


class Gatherer(Protocol):
    def add(self, value: Value, count: int) -> None:
        """The next `count` rows."""

    def value(self) -> Value | Deferred: ...


def gatherer_for(across_rows: Compute, rows: int, new_shelf: NewShelf) -> Gatherer:
    makers: dict[str, Callable[[], Gatherer]] = {
        "reduce": lambda: Pooled(*across_rows.options),
        "reduce_groups": lambda: _PooledByGroup(*across_rows.options),
        "pca": lambda: _Principal(*across_rows.options),
        "shuffle": lambda: _Shuffled(Joined(rows, new_shelf), *across_rows.options),
    }
    return makers[across_rows.op]()


class Joined:
    """The windows' rows, end to end. Room is taken once: small tensors kept from each window would pin the heap."""

    def __init__(self, rows: int, new_shelf: NewShelf):
        self.rows, self.new_shelf, self.filled = rows, new_shelf, 0
        self.beside: dict[str, Tensor] = {}  # the state, and any extras

    def add(self, value: Value, count: int) -> None:
        self.dims, self.device, axis = value.dims, value.data.device, value.dims.index("row")

        def for_all_rows(part: Tensor) -> tuple[int, ...]:
            return *part.shape[:axis], self.rows, *part.shape[axis + 1 :]

        if not self.filled:
            self.shelf = self.new_shelf(for_all_rows(value.data), axis)
        self.shelf.put(self.filled, stretched(value.data.to(CPU), axis, count))
        for name, part in {"state": value.state, **value.extras}.items():
            whole = self.beside[name] if self.filled else part.new_zeros(for_all_rows(part))
            # It may broadcast along a dimension in one window, and not in the next.
            self.beside[name] = whole = whole.expand(list(map(max, whole.shape, for_all_rows(part)))).contiguous()
            whole.narrow(axis, self.filled, count).copy_(part)
        self.filled += count

    def shelved(self) -> Value:
        """With its data still on the shelf."""
        extras = dict(self.beside)
        return Value(self.dims, self.shelf.whole(), extras.pop("state"), extras)

    def take(self, rows: Tensor) -> Value:
        axis, data = self.dims.index("row"), torch.as_tensor(self.shelf.take(rows), device=self.device)
        extras = {name: each.index_select(axis, rows.to(each.device)) for name, each in self.beside.items()}
        return Value(self.dims, data, extras.pop("state"), extras)

    def value(self) -> Deferred:
        return Deferred(self.rows, self.take)


class _Shuffled:
    def __init__(self, joined: Joined, seed: int, groups: PerRow, ungrouped: Missing):
        self.joined, self.options = joined, (seed, groups, ungrouped)

    def add(self, value: Value, count: int) -> None:
        self.joined.add(rows_first(value), count)

    def value(self) -> Deferred:
        return shuffled(self.joined.take, self.joined.beside["state"], *self.options)


class Pooled:
    """A reduction over rows, and perhaps other dimensions. It holds no more than one row's worth."""

    def __init__(self, kind: str, names: tuple[str, ...]):
        self.kind, self.names = kind, names
        self.summary: Any = None

    def add(self, value: Value, count: int) -> None:
        value = _every_row(value, count)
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


class _PooledByGroup:
    def __init__(self, kind: str, names: tuple[str, ...], groups: PerRow, ungrouped: Missing):
        self.groups, self.ungrouped, self.filled = groups, ungrouped, 0
        self.group_of = group_of_each_row(groups)
        self.pools = [Pooled(kind, names) for _ in range(max(len(groups), 1))]

    def add(self, value: Value, count: int) -> None:
        value = _every_row(value, count)
        members: dict[int, list[int]] = {}
        for place in range(count):
            if self.filled + place in self.group_of:
                members.setdefault(self.group_of[self.filled + place], []).append(place)
        for group, places in members.items():
            self.pools[group].add(select(value, "row", integers(places)), len(places))
        self.filled += count

    def value(self) -> Deferred:
        return spread([pool.value() for pool in self.pools], self.groups, self.ungrouped, self.filled)


class _Principal:
    """`pca`. The triangle of a QR factorization has the Gram matrix of all the rows, and no more rows than columns."""

    def __init__(self, k: int):
        self.k, self.count = k, 0
        self.mean: Any = 0.0
        self.deviations: list[Tensor] = []

    def add(self, value: Value, count: int) -> None:
        samples, self.device = eligible_vectors(_every_row(value, count)), value.data.device
        if not len(samples):
            self.deviations.append(samples)
            return
        mean, share = samples.mean(0), len(samples) / (self.count + len(samples))
        self.deviations += [samples - mean, (mean - self.mean)[None] * (self.count * share) ** 0.5]
        self.mean, self.count = self.mean + (mean - self.mean) * share, self.count + len(samples)
        if sum(map(len, self.deviations)) > 2 * len(mean):
            self.deviations = [torch.linalg.qr(torch.cat(self.deviations), mode="r").R]

    def value(self) -> Value:
        return principal_directions(torch.cat(self.deviations), self.mean, self.count, self.k, self.device)


def _every_row(value: Value, count: int) -> Value:
    value = rows_first(value)
    return transformed(value, value.dims, lambda tensor: stretched(tensor, 0, count))


def _merged(kind: str, a: Summary, b: Summary) -> Summary:
    n = a.n + b.n
    if kind in ("min", "max"):
        return Summary(n, (torch.minimum if kind == "min" else torch.maximum)(a.total, b.total), None)
    if a.squares is None or b.squares is None:
        return Summary(n, a.total + b.total, None)
    # Each part's squares are about its own mean, which loses nothing to cancellation.
    apart = a.total / a.n.clamp(min=1) - b.total / b.n.clamp(min=1)
    return Summary(n, a.total + b.total, a.squares + b.squares + apart.square() * (a.n * (b.n / n.clamp(min=1))))
