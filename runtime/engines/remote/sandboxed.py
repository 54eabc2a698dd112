"""The engine in NDIF's sandbox, where the job has one process and the weights another.

There, a model runs only as a trace of its whole forward pass, and every tensor that the trace sees is a copy.
So a block is run by skipping the others, and neither gradients nor weights can be had.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracelang.models.components import Site
from tracelang.models.families import Family
from tracelang.ops.engine import SiteHandler
from tracelang.ops.values import Refused, refuse
from tracelang.runtime.engines.sites import Decode, Hook, first, visiting
from tracelang.runtime.engines.traced import TracedEngine


def outside_the_sandbox(what: str) -> Refused:
    message = f"This server runs your jobs in a sandbox, which cannot give {what}."
    return refuse("unsupported", message, "Ask its operator for a trusted key, or use `--engine hooks`.")


class SandboxedEngine(TracedEngine):
    def __init__(self, root: Any, family: Family, eager: bool, decode: Decode):
        super().__init__(root, family, eager, decode)
        self.tracing = False
        self.one_token: dict[str, Any] = {"input_ids": torch.zeros(1, 1, dtype=torch.long), "use_cache": False}
        embedded = self._called(self.embedding, self.one_token["input_ids"])
        self.dtype, self.device = embedded.dtype, embedded.device

    def _trace(self, inputs: dict[str, Any], body: Callable[[], Any]) -> Any:
        """Every pass runs to its end: after a trace that was stopped, the sandbox is out of step with the next."""
        results: list[Any] = []

        def attempt() -> None:
            self.tracing = True
            try:
                results.append(body())
            except Refused as refused:  # raised again once the pass is over
                results.append(refused)
            finally:
                self.tracing = False

        with self.root.trace(fn="_call", **inputs):
            attempt()
        if isinstance(results[0], Refused):
            raise results.pop()
        return results.pop()

    def call(self, module: Any, args: Sequence[Any], options: dict[str, Any], stops: list[Hook]) -> Any:
        def body() -> Any:
            self.follow(stops)
            return self.root.output

        if module is self.model:
            return self._trace(options, body)
        return self._trace(options, lambda: self._resume(module, args[0], stops))

    def _resume(self, block: Any, stream: Tensor, stops: list[Hook]) -> Any:
        self.open_attention(stops)
        layer = self.blocks.index(block)
        self._skip(self.blocks[:layer], stream)
        self.envoys[block].input = stream
        self.follow(stops)
        output = self.envoys[block].output
        self._skip(self.blocks[layer + 1 :], stream)
        return output

    def _skip(self, blocks: list[Any], stream: Tensor) -> None:
        """Nothing looks at a skipped block's output, except that the trunk goes on with the last one's."""
        for block in blocks:
            self.envoys[block].skip(stream if block is self.blocks[-1] else stream.new_zeros(1, 1, 1))

    def shown_to_blocks(self, ids: Tensor, positions: Tensor, stops: list[Hook]) -> list[Any]:
        """The trunk works out a block's other arguments again each time, so only its inputs are kept."""
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False, "logits_to_keep": 1}

        def body() -> Any:
            self.follow(stops)
            stream = self.envoys[self.blocks[0]].input
            self._skip(self.blocks, stream)
            return stream

        return [((self._trace(inputs, body),), inputs)] * len(self.blocks)

    def stream_stops(self, layer: int, handler: SiteHandler) -> tuple[list[Hook], list[Hook]]:
        """A copy cannot be changed in place, so the skip connection gets the difference after the MLP."""
        module, changes = self.in_block(layer, self.family.mlp_norm or self.family.mlp), []
        stops = visiting(module, "input", handler, Site("block_mid", layer))

        def note(stream: Tensor) -> Any:
            visited = stops[0].edit(stream)
            changes.append(visited - stream)
            return visited

        last = self.in_block(layer, self.family.mlp_post_norm or self.family.down_projection)
        add = Hook(last, "output", lambda output: output + changes[0].reshape(output.shape))
        return ([Hook(module, "input", note)], [add]) if stops else ([], [])

    def _through(self, module: Any, hidden: Tensor) -> Tensor:
        return hidden if module is None else self._called(module, hidden.to(self.dtype))

    def _called(self, module: Any, given: Tensor) -> Tensor:
        """A module can be called only from inside a trace."""

        def body() -> Any:
            output = self.envoys[module](given)
            self.root.skip(torch.zeros(()))
            return output

        return first(self.envoys[module](given) if self.tracing else self._trace(self.one_token, body))

    def head_column(self, normed: Tensor, tokens: Tensor, part: str) -> Tensor:
        logits = self.head(normed, part)
        logits, tokens = logits[(None,) * (tokens.dim() + 1 - logits.dim())], tokens.to(logits.device)
        return logits.take_along_dim(tokens[(None,) * (logits.dim() - 1 - tokens.dim())][..., None], -1)[..., 0]

    def parameter(self, module: Any, name: str) -> Any:
        raise outside_the_sandbox("the weights that `attention_result`, `frozen=` and `unembedding` need")
