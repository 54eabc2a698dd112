"""Records a block's kernels as a CUDA graph, and replays them for each generated token.

A step of generation is so little arithmetic that launching its kernels one at a time takes most of its time. Only
blocks with no read or write inside are replayed. What happens between blocks runs as it always does.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

Arguments = list[tuple[tuple[Any, ...], dict[str, Any]]]  # for each block, as `embed` gives them


def can_replay(model: torch.nn.Module) -> bool:
    """A graph holds only one device's kernels. Other people's modules, quantized ones too, may do more than that."""
    if not getattr(model, "loaded_by_tracelang", False) or getattr(model, "hf_quantizer", None):
        return False
    devices = {parameter.device for parameter in model.parameters()}
    return len(devices) == 1 and devices.pop().type == "cuda"


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded. One other is enough, and cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _tensors(given: object) -> Iterator[Tensor]:
    for each in given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else ():
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple | dict):
            yield from _tensors(each)


def _distinct_tensors(arguments: Arguments) -> list[Tensor]:
    """The blocks mostly share them. Each is by (1, token, …)."""
    return list({id(each): each for each in _tensors(arguments)}.values())


class Replay:
    """The graphs for one layout. They read and write only `stream`, `arguments` and the layout's own tensors.

    It is made at the layout's first step, which has a token for every slot. A block is recorded the second time that
    it runs, so that whatever is set up on first use is not part of its graph.
    """

    def __init__(self, stream: Tensor, arguments: Arguments):
        self.stream, self.arguments, self.latest = torch.zeros_like(stream), arguments, arguments
        self.inputs = _distinct_tensors(arguments)
        self.graphs: dict[int, Callable[[], None]] = {}
        self.have_run: set[int] = set()
        self.pool: Any = None

    def run(
        self, layer: int, stream: Tensor, arguments: Arguments, block: Callable[[Tensor, Arguments], Tensor]
    ) -> Tensor:
        if layer not in self.have_run:
            self.have_run.add(layer)
            return block(stream, arguments)
        if arguments is not self.latest:
            self.latest = arguments
            for ours, theirs in zip(self.inputs, _distinct_tensors(arguments), strict=True):
                ours[:, : theirs.shape[1]] = theirs
        if layer not in self.graphs:
            whole, fixed = self.stream, self.arguments
            self.graphs[layer] = self.record(lambda: whole.copy_(block(whole, fixed)))
        own = self.stream[: len(stream)]
        if stream.data_ptr() != own.data_ptr():
            own.copy_(stream)
        self.graphs[layer]()
        return own

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """`torch.cuda.graph` would wait for the device and empty the allocator's cache, once for each block."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.stream.device), torch.cuda.stream(_recording_stream(self.stream.device)):
            self.pool = self.pool or torch.cuda.graph_pool_handle()
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay
