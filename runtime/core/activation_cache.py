"""The activations that a run keeps: for later runs to start from, or for its own next tokens."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelang.ir.program import CacheSpec
from tracelang.ops.storage import NewStorage, Storage
from tracelang.ops.values import CPU, integers, ranges, uploaded
from tracelang.runtime.core.schedule import Lane, shared_cells


class ActivationCache:
    """Streams, keys and values, after any writes: each row's tokens, end to end.

    `sizes` is by row for a base run, and by forward and row for the cache of a batch that generates.
    """

    def __init__(self, sizes: dict[Any, int], keep: CacheSpec):
        self.keep, self.size = keep, sum(sizes.values())
        self.offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
        self.tensors: dict[tuple[str, int], Tensor] = {}

    def offset(self, lane: Lane) -> int:
        return self.offsets[lane.row if lane.row in self.offsets else (lane.forward.out, lane.row)]

    def cells(self, lanes: Sequence[Lane]) -> Tensor:
        """Where the tokens that these lanes compute are kept, on the CPU."""
        firsts = integers([self.offset(lane) + lane.start for lane in lanes])
        return ranges(firsts, integers([lane.stop - lane.start for lane in lanes]))

    def as_index(self, cells: Tensor, device: torch.device) -> Tensor:
        """Moves an index to where `put` and `take` need it, once for all the layers."""
        return uploaded(cells, device)

    def put(self, name: tuple[str, int], cells: Tensor, flat: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = flat.new_zeros(self.size, *flat.shape[1:])
        self.tensors[name][cells.to(flat.device)] = flat

    def take(self, name: tuple[str, int], cells: Tensor) -> Tensor:
        return self.tensors[name].index_select(0, cells.to(self.tensors[name].device))


class StoredActivationCache(ActivationCache):
    """On shelves, in fp32, which holds every narrower dtype exactly. Each of `tensors` is an empty one of its kind."""

    def __init__(self, sizes: dict[Any, int], keep: CacheSpec, new_storage: NewStorage):
        ActivationCache.__init__(self, sizes, keep)
        self.new_storage = new_storage
        self.shelves: dict[tuple[str, int], Storage] = {}

    def as_index(self, cells: Tensor, device: torch.device) -> Tensor:
        return cells

    def put(self, name: tuple[str, int], cells: Tensor, flat: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = flat.new_empty(0)
            self.shelves[name] = self.new_storage((self.size, *flat.shape[1:]), 0, "float32")
        gaps = ((cells.diff() != 1).nonzero()[:, 0] + 1).tolist()
        for stretch, part in zip(cells.tensor_split(gaps), flat.to(CPU, torch.float32).tensor_split(gaps)):
            self.shelves[name].put(int(stretch[0]), part)

    def take(self, name: tuple[str, int], cells: Tensor) -> Tensor:
        like = self.tensors[name]
        return torch.as_tensor(self.shelves[name].take(cells), dtype=like.dtype, device=like.device)


class Shared(NamedTuple):
    """Where lanes begin alike, the model computes each distinct cell once. Both tensors are on the CPU."""

    cells: Tensor  # for each flat token, its distinct cell
    tokens: Tensor  # for each distinct cell, the first flat token that is it


def sharing(lanes: Sequence[Lane]) -> Shared | None:
    cells = shared_cells(lanes)
    if cells is None:
        return None
    firsts = {cell: token for token, cell in reversed(list(enumerate(cells)))}
    return Shared(integers(cells), integers([firsts[cell] for cell in range(len(firsts))]))


class Sink:
    """The stretch of a batch's flat tokens that goes into one store."""

    def __init__(
        self, kept: ActivationCache, lanes: Sequence[Lane], first: int, shared: Shared | None, device: torch.device
    ):
        self.kept, cells = kept, kept.cells(lanes)
        tokens = torch.arange(first, first + len(cells), device=CPU)
        tokens = tokens if shared is None else shared.cells[tokens]
        # If the batch has everything that a base run keeps, one gather makes each tensor of the store.
        self.fills_store = type(kept) is ActivationCache and len(cells) == kept.size
        self.tokens = uploaded(tokens[cells.argsort()] if self.fills_store else tokens, device)
        self.cells, self.first, self.is_shared = kept.as_index(cells, device), first, shared is not None

    def offer(self, kind: str, index: int, flat: Tensor) -> None:
        """`flat` lacks the lanes that join the batch at a later layer."""
        if index not in (self.kept.keep.boundaries if kind == "stream" else self.kept.keep.layers):
            return
        if self.fills_store:
            self.kept.tensors[kind, index] = flat[self.tokens.to(flat.device)]
        else:
            part = flat[self.tokens.to(flat.device)] if self.is_shared else flat[self.first :][: len(self.cells)]
            self.kept.put((kind, index), self.cells[: len(part)], part)
