"""The activations that a run keeps: for later runs to start from, or for its own next tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracelang.ir.program import CacheSpec
from tracelang.ops.storage import NewStorage, Storage
from tracelang.ops.values import CPU, integers, ranges, uploaded
from tracelang.runtime.core.schedule import Lane, prefix_numbers

RowKey = int | tuple[int, int]  # a row of a base run, or a forward and a row in a batch that generates


class ActivationCache:
    """Streams, keys and values, after any writes: each row's tokens, end to end. `sizes` counts those tokens."""

    def __init__(self, sizes: dict[RowKey, int], cache_spec: CacheSpec):
        self.cache_spec, self.size = cache_spec, sum(sizes.values())
        self.offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
        self.tensors: dict[tuple[str, int], Tensor] = {}

    def offset(self, lane: Lane) -> int:
        return self.offsets[lane.row if lane.row in self.offsets else (lane.forward.out, lane.row)]

    def indices(self, lanes: Sequence[Lane]) -> Tensor:
        """Gives the index in this cache of each token that the lanes compute, on the CPU."""
        firsts = integers([self.offset(lane) + lane.start for lane in lanes])
        return ranges(firsts, integers([lane.stop - lane.start for lane in lanes]))

    def as_index(self, indices: Tensor, device: torch.device) -> Tensor:
        """Moves an index to where `put` and `take` need it, once for all the layers."""
        return uploaded(indices, device)

    def put(self, name: tuple[str, int], indices: Tensor, flat: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = flat.new_zeros(self.size, *flat.shape[1:])
        self.tensors[name][indices.to(flat.device)] = flat

    def take(self, name: tuple[str, int], indices: Tensor) -> Tensor:
        return self.tensors[name].index_select(0, indices.to(self.tensors[name].device))


class StoredActivationCache(ActivationCache):
    """A cache on disk, in fp32, which holds narrower dtypes exactly. `tensors` only notes each dtype and device."""

    def __init__(self, sizes: dict[RowKey, int], cache_spec: CacheSpec, new_storage: NewStorage):
        ActivationCache.__init__(self, sizes, cache_spec)
        self.new_storage = new_storage
        self.storages: dict[tuple[str, int], Storage] = {}

    def as_index(self, indices: Tensor, device: torch.device) -> Tensor:
        return indices

    def put(self, name: tuple[str, int], indices: Tensor, flat: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = flat.new_empty(0)
            self.storages[name] = self.new_storage((self.size, *flat.shape[1:]), 0, "float32")
        gaps = ((indices.diff() != 1).nonzero()[:, 0] + 1).tolist()
        for stretch, part in zip(indices.tensor_split(gaps), flat.to(CPU, torch.float32).tensor_split(gaps)):
            self.storages[name].put(int(stretch[0]), part)

    def take(self, name: tuple[str, int], indices: Tensor) -> Tensor:
        like = self.tensors[name]
        return torch.as_tensor(self.storages[name].take(indices), dtype=like.dtype, device=like.device)


class SharedTokens(NamedTuple):
    """Where lanes begin alike, the model computes each distinct prefix once. Both tensors are on the CPU."""

    numbers: Tensor  # for each flat token, the number of its prefix
    tokens: Tensor  # for each prefix, the first flat token that has it


def sharing(lanes: Sequence[Lane]) -> SharedTokens | None:
    numbers = prefix_numbers(lanes)
    if numbers is None:
        return None
    firsts = {number: token for token, number in reversed(list(enumerate(numbers)))}
    return SharedTokens(integers(numbers), integers([firsts[number] for number in range(len(firsts))]))


class Sink:
    """Copies a run of a batch's flat tokens into one cache, as the batch passes each layer."""

    def __init__(
        self,
        cache: ActivationCache,
        lanes: Sequence[Lane],
        first: int,
        shared: SharedTokens | None,
        device: torch.device,
    ):
        self.cache, indices = cache, cache.indices(lanes)
        tokens = torch.arange(first, first + len(indices), device=CPU)
        tokens = tokens if shared is None else shared.numbers[tokens]
        # If the batch has everything that a base run keeps, one gather makes each tensor of the store.
        self.fills_store = type(cache) is ActivationCache and len(indices) == cache.size
        self.tokens = uploaded(tokens[indices.argsort()] if self.fills_store else tokens, device)
        self.indices, self.first, self.is_shared = cache.as_index(indices, device), first, shared is not None

    def offer(self, kind: str, index: int, flat: Tensor) -> None:
        """Stores this stream, or these keys or values, if the cache wants them. `flat` lacks lanes that join later."""
        if index not in (self.cache.cache_spec.boundaries if kind == "stream" else self.cache.cache_spec.layers):
            return
        if self.fills_store:
            self.cache.tensors[kind, index] = flat[self.tokens.to(flat.device)]
        else:
            part = flat[self.tokens.to(flat.device)] if self.is_shared else flat[self.first :][: len(self.indices)]
            self.cache.put((kind, index), self.indices[: len(part)], part)
