"""Where each lane of a batch is among its flat tokens, and what a base run keeps for later ones."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelang.compiler.program import Keep
from tracelang.runtime.core.schedule import Lane, shared_cells
from tracelang.runtime.core.shelves import NewShelf, Shelf
from tracelang.runtime.core.values import CPU, integers

_BUNDLE_TOKENS = 32


class Kept:
    """Streams, keys and values, after any writes: each row's tokens, end to end.

    `sizes` is by row for a base run, and by forward and row for the cache of a batch that generates.
    """

    def __init__(self, sizes: dict[Any, int], keep: Keep):
        self.keep, self.size = keep, sum(sizes.values())
        self.offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
        self.tensors: dict[tuple[str, int], Tensor] = {}

    def offset(self, lane: Lane) -> int:
        return self.offsets[lane.row if lane.row in self.offsets else (lane.forward.out, lane.row)]

    def cells(self, lanes: Sequence[Lane]) -> Tensor:
        firsts = map(self.offset, lanes)
        return integers([first + token for lane, first in zip(lanes, firsts) for token in range(lane.start, lane.stop)])

    def put(self, name: tuple[str, int], cells: Tensor, flat: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = flat.new_zeros(self.size, *flat.shape[1:])
        self.tensors[name][cells.to(flat.device)] = flat

    def take(self, name: tuple[str, int], cells: Tensor) -> Tensor:
        return self.tensors[name].index_select(0, cells.to(self.tensors[name].device))


class ShelvedKept(Kept):
    """On shelves, in fp32, which holds every narrower dtype exactly. Each of `tensors` is an empty one of its kind."""

    def __init__(self, sizes: dict[Any, int], keep: Keep, new_shelf: NewShelf):
        Kept.__init__(self, sizes, keep)
        self.new_shelf = new_shelf
        self.shelves: dict[tuple[str, int], Shelf] = {}

    def put(self, name: tuple[str, int], cells: Tensor, flat: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = flat.new_empty(0)
            self.shelves[name] = self.new_shelf((self.size, *flat.shape[1:]), 0, "float32")
        gaps = ((cells.diff() != 1).nonzero()[:, 0] + 1).tolist()
        for stretch, part in zip(cells.tensor_split(gaps), flat.to(CPU, torch.float32).tensor_split(gaps)):
            self.shelves[name].put(int(stretch[0]), part)

    def take(self, name: tuple[str, int], cells: Tensor) -> Tensor:
        like = self.tensors[name]
        return torch.as_tensor(self.shelves[name].take(cells.to(CPU)), dtype=like.dtype, device=like.device)


class Shared(NamedTuple):
    """Where lanes begin alike, the model computes each distinct cell once."""

    cells: Tensor  # for each flat token, its distinct cell
    tokens: Tensor  # for each distinct cell, the first flat token that is it


def sharing(lanes: Sequence[Lane]) -> Shared | None:
    cells = shared_cells(lanes)
    if cells is None:
        return None
    firsts = {cell: token for token, cell in reversed(list(enumerate(cells)))}
    return Shared(integers(cells), integers([firsts[cell] for cell in range(len(firsts))]))


class Sink:
    """The stretch of a batch's flat tokens that one forward keeps."""

    def __init__(self, kept: Kept, lanes: Sequence[Lane], first: int, shared: Shared | None):
        self.kept = kept
        self.cells = kept.cells(lanes)
        stretch = slice(first, first + len(self.cells))
        self.stretch = stretch if shared is None else shared.cells[stretch]

    def offer(self, kind: str, index: int, flat: Tensor) -> None:
        if index in (self.kept.keep.boundaries if kind == "stream" else self.kept.keep.layers):
            self.kept.put((kind, index), self.cells, flat[self.stretch])


class PackedLanes:
    """Lanes of any lengths, each attending to its base's keys before its own.

    Masks come from each token's own position, so a sliding window cannot be shifted by padding.
    """

    def __init__(
        self,
        lanes: Sequence[Lane],
        base: Kept | None,
        sinks: list[Sink],
        windows: Sequence[int | None],
        device: torch.device,
        shared: Shared | None,
    ):
        self.base, self.sinks, self.windows = base, sinks, windows
        starts, stops = integers([lane.start for lane in lanes]), integers([lane.stop for lane in lanes])
        lengths = stops - starts
        firsts = lengths.cumsum(0) - lengths
        self.even = bool((lengths == lengths[0]).all())
        steps = torch.arange(int(lengths.max()), device=CPU)
        keys = torch.arange(int(stops.max()), device=CPU)
        # Padding repeats a token of the same lane, so that nothing, not even a NaN, can cross between lanes.
        own = torch.minimum(steps, lengths[:, None] - 1)
        sources = firsts[:, None] + torch.minimum(keys - starts[:, None], lengths[:, None] - 1)
        self.prefix: Tensor | None = None
        self.cached = base is not None and any(sink.kept is base for sink in sinks)
        if base is not None and self.cached:  # each new key is stored before it is read, so one gather will do
            sources = integers([base.offset(lane) for lane in lanes])[:, None] + torch.minimum(keys, stops[:, None] - 1)
        elif base is not None and bool(starts.any()):
            before = keys < starts[:, None]
            cells = integers([base.offset(lane) for lane in lanes])[:, None] + keys
            self.prefix, places = cells[before].unique(return_inverse=True)
            sources[before] = int(lengths.sum()) + places
        self.shape = (len(lanes), len(steps))
        queries, real = firsts[:, None] + own, (steps < lengths[:, None]).flatten().nonzero()[:, 0]
        if shared is not None:
            queries, real, self.even = shared.cells[queries], real[shared.tokens], False
        self.queries, self.real = queries.to(device), real.to(device)
        self.sources = sources.to(device)
        self.distance = ((starts[:, None] + own)[:, :, None] - keys).to(device)
        self.masks: dict[int | None, Tensor] = {}
        self.device, self.to_bundle = device, lanes
        self.bundles: Bundles | None = None

    def bundled(self) -> "Bundles | None":
        """Made on first use, where that would at least halve the number of sequences."""
        lanes, self.to_bundle = self.to_bundle, ()
        if lanes and self.base is not None and self.prefix is not None:
            bundles = _bundles(lanes)
            if 2 * len(bundles) <= len(lanes):
                self.bundles = Bundles(self, lanes, bundles, self.base, self.device)
        return self.bundles

    def padded(self, flat: Tensor) -> Tensor:
        return flat.reshape(*self.shape, *flat.shape[1:]) if self.even else _gather(flat, self.queries)

    def flat(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.even else _gather(padded.flatten(0, 1), self.real)

    def keys_and_values(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._sequences("keys", layer, key), self._sequences("values", layer, value)

    def _sequences(self, kind: str, layer: int, own: Tensor) -> Tensor:
        for sink in self.sinks:
            sink.offer(kind, layer, own)
        if self.base is not None and self.cached:
            return _gather(self.base.tensors[kind, layer], self.sources)
        if self.base is None or self.prefix is None:
            return self.padded(own)
        return _gather(torch.cat([own, self.base.take((kind, layer), self.prefix)]), self.sources)

    def visible(self, layer: int, mask: Tensor | None, device: torch.device) -> Tensor:
        window = self.windows[layer]
        if window not in self.masks:
            causal = self.distance >= 0
            self.masks[window] = causal if window is None else causal & (self.distance < window)
        return self.masks[window].to(device)


def _bundles(lanes: Sequence[Lane]) -> list[list[int]]:
    """Short lanes of one row, by their places in the batch."""
    bundles: list[list[int]] = []
    newest: dict[int, tuple[list[int], int]] = {}
    for at, lane in enumerate(lanes):
        bundle, tokens = newest.get(lane.row, ([], _BUNDLE_TOKENS))
        if tokens + lane.stop - lane.start > _BUNDLE_TOKENS:
            bundle, tokens = [], 0
            bundles.append(bundle)
        bundle.append(at)
        newest[lane.row] = (bundle, tokens + lane.stop - lane.start)
    return bundles


class Bundles(PackedLanes):
    """The same lanes, with several of a row in one sequence, so that the row's prefix is copied once for them all.

    Only the mask keeps those lanes apart, which a NaN would cross, and a key's place is not its position.
    """

    def __init__(
        self, apart: PackedLanes, lanes: Sequence[Lane], bundles: list[list[int]], base: Kept, device: torch.device
    ):
        self.base, self.sinks, self.windows = base, apart.sinks, apart.windows
        self.even, self.cached, self.masks = False, False, {}
        starts, lengths = integers([(lane.start, lane.stop - lane.start) for lane in lanes]).T
        firsts, total = lengths.cumsum(0) - lengths, int(lengths.sum())
        ends = (firsts + lengths).tolist()
        rows = [[token for at in own for token in range(ends[at - 1] if at else 0, ends[at])] for own in bundles]
        width = max(map(len, rows))
        queries = integers([row + row[:1] * (width - len(row)) for row in rows])
        real = torch.arange(width, device=CPU) < integers(list(map(len, rows)))[:, None]
        lane = torch.repeat_interleave(lengths)[queries]
        start = starts[lane]
        position, keys = start + queries - firsts[lane], torch.arange(int(starts.max()), device=CPU)
        offsets = integers([base.offset(lanes[own[0]]) for own in bundles])[:, None]
        self.prefix, places = (offsets + torch.minimum(keys, (start.amax(1, True) - 1).clamp(min=0))).unique(
            return_inverse=True
        )
        to_prefix = torch.where(keys < start[:, :, None], position[:, :, None] - keys, -1)
        together = (lane[:, :, None] == lane[:, None]) & real[:, None]
        to_own = torch.where(together, position[:, :, None] - position[:, None], -1)
        self.queries, self.sources = queries.to(device), torch.cat([total + places, queries], 1).to(device)
        self.real = real.flatten().nonzero()[:, 0][queries[real].argsort()].to(device)
        self.distance = torch.cat([to_prefix, to_own], 2).to(device)


def _gather(flat: Tensor, index: Tensor) -> Tensor:
    return flat.index_select(0, index.flatten().to(flat.device)).reshape(*index.shape, *flat.shape[1:])
