"""The operations across rows, given a window of rows at a time."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tracelang.ir.program import ABSENT, ELIGIBLE, Compute, Missing, PerRow
from tracelang.ops.groups import at_least_one, group_of_each_row, rows_first, shuffled, spread, usable_rows
from tracelang.ops.linear import eligible_vectors, principal_directions
from tracelang.ops.pointwise import truth
from tracelang.ops.reductions import (
    Summary,
    concluded,
    counted,
    descending,
    filled_missing_rows,
    pooled,
    ranked,
    summarized,
)
from tracelang.ops.storage import Joined, JoinedTensor, NewStorage
from tracelang.ops.values import Deferred, Value, eligible, integers, select, stretched, transformed


class StreamedOp(Protocol):
    def add(self, value: Value, count: int) -> None:
        """The next `count` rows."""

    def value(self) -> Value | Deferred: ...


def gatherer_for(across_rows: Compute, rows: int, new_storage: NewStorage) -> StreamedOp:
    makers: dict[str, Callable[[], StreamedOp]] = {
        "reduce": lambda: Pooled(*across_rows.options),
        "reduce_groups": lambda: _PooledByGroup(*across_rows.options),
        "pca": lambda: _Principal(*across_rows.options),
        "shuffle": lambda: _Shuffled(Joined(rows, new_storage), *across_rows.options),
        "top": lambda: _Top(rows, new_storage, *across_rows.options),
    }
    return makers[across_rows.op]()


class _Shuffled:
    def __init__(self, joined: Joined, seed: int, groups: PerRow, ungrouped: Missing):
        self.joined, self.options = joined, (seed, groups, ungrouped)
        self.usable: list[bool] = []

    def add(self, value: Value, count: int) -> None:
        value = _every_row(value, count)
        self.joined.add(value, count)
        self.usable += usable_rows(value)

    def value(self) -> Deferred:
        return shuffled(self.joined.take, self.usable, *self.options)


class _Top:
    """Keeps the best `k` so far, each with its place among all the cells that it competes with."""

    def __init__(self, rows: int, new_storage: NewStorage, k: int, names: tuple[str, ...]):
        self.rows, self.k, self.names = rows, k, names
        self.states = JoinedTensor(rows, 0, new_storage)
        self.best: Any = None

    def add(self, value: Value, count: int) -> None:
        value = _every_row(value, count)
        self.dims, self.sizes = value.dims, dict(zip(value.dims, value.data.shape))
        self.kept, data, state = pooled(value, self.names)
        scores, spoiled = ranked(data, state == ELIGIBLE)
        rows = torch.arange(count, device=data.device) + self.states.filled
        places = self._places(rows).expand(scores.shape)
        scores, places = self._best_of(scores, places)
        if self.best is not None:
            scores, places = torch.cat([self.best[0], scores], -1), torch.cat([self.best[1], places], -1)
            places, order = places.sort(-1)
            scores, places = self._best_of(scores.gather(-1, order), places)
            spoiled = spoiled | self.best[2]
        self.best = scores, places, spoiled
        self.states.add(value.state, count)

    def _best_of(self, scores: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        order = descending(scores)[..., : self.k]
        return scores.gather(-1, order), places.gather(-1, order)

    def _places(self, rows: Tensor) -> Tensor:
        """Of these rows' cells, were all the rows pooled at once."""
        places = rows.new_zeros(1)
        for name in self.names:
            size = self.rows if name == "row" else self.sizes[name]
            own = rows if name == "row" else torch.arange(size, device=rows.device)
            places = (places[:, None] * size + own).flatten()
        return places

    def value(self) -> Deferred:
        _, best, spoiled = self.best
        chosen = torch.nn.functional.pad(best.sort(-1).values, (0, 1), value=torch.iinfo(best.dtype).max // 2)
        dims = (*self.kept, *self.names)

        def take(rows: Tensor) -> Value:
            places = self._places(rows.to(best.device)).expand(*best.shape[:-1], -1).contiguous()
            marks = truth(chosen.gather(-1, torch.searchsorted(chosen, places)) == places, spoiled)
            shape = [len(rows) if name == "row" else self.sizes[name] for name in dims]
            state = self.states.take(rows).permute([self.dims.index(name) for name in dims])
            return Value(dims, marks.reshape(shape), state, {})

        return Deferred(self.rows, take)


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
        self.pools = [Pooled(kind, names) for _ in at_least_one(groups)]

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
