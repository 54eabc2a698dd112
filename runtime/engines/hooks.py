"""The hooks engine: a plain transformers model, with PyTorch hooks that live for one call."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor

from tracelang.ir.program import ModelSpec
from tracelang.models.families import FAMILIES
from tracelang.ops.engine import Layout, SiteHandler
from tracelang.runtime.core.decoding import Decoding
from tracelang.runtime.engines.kernels import faster_kernels
from tracelang.runtime.engines.replay import Arguments, Replay, can_replay
from tracelang.runtime.engines.sites import Decode, Hook, SiteEngine, borrowed, edited_output

_IMPLEMENTATION = "tracelang"


def _attention(module: Any, *args: Any, tracelang: dict[Any, Any], **options: Any) -> Any:
    """`tracelang` comes as a keyword argument, which the blocks pass along."""
    return tracelang[module](*args, **options)


def our_attention() -> str:
    """The name under which transformers knows it."""
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    # Without a mask function of the same name, transformers would drop the mask.
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.masking_utils.eager_mask)
    return _IMPLEMENTATION


def kernels_for(model: Any) -> AbstractContextManager[None]:
    return faster_kernels(model) if getattr(model, "loaded_by_tracelang", False) else nullcontext()


@contextmanager
def hooks_engine(model: Any, spec: ModelSpec, decode: Decode) -> Iterator["HooksEngine"]:
    """Borrows a model, and hands it back as it was, whatever happens."""
    with borrowed(model, our_attention()):
        yield HooksEngine(model, FAMILIES[spec.family], spec.eager, decode)


class HooksEngine(SiteEngine):
    aside = False

    def _through(self, module: Any, hidden: Tensor) -> Tensor:
        """A write's value may need the head in the middle of a pass, whose hooks must let that call by."""
        self.aside = True
        try:
            return super()._through(module, hidden)
        finally:
            self.aside = False

    def faster_kernels(self) -> AbstractContextManager[None]:
        return kernels_for(self.model)

    @cached_property
    def replays(self) -> bool:
        return can_replay(self.model)

    def block(
        self, layer: int, stream: Tensor, embedded: Any, lanes: Layout, handler: SiteHandler, needed: Tensor | None
    ) -> Tensor:
        def run(stream: Tensor, arguments: Arguments) -> Tensor:
            return SiteEngine.block(self, layer, stream, arguments, lanes, handler, needed)

        if not isinstance(lanes, Decoding) or not self.replays:
            return run(stream, embedded)
        if not isinstance(lanes.recording, Replay):
            lanes.recording = Replay(stream, embedded)
        return (
            run(stream, embedded) if handler.wants_inside(layer) else lanes.recording.run(layer, stream, embedded, run)
        )

    def call(self, module: Any, args: Sequence[Any], options: dict[str, Any], stops: list[Hook]) -> Any:
        """Hooks on one module fire in the order that they are added."""
        attentions = {stop.module: stop.edit for stop in stops if stop.side == "attention"}
        with ExitStack() as hooks:
            for stop in stops:
                if stop.side != "attention":
                    hooks.enter_context(self._hook(stop))
            return module(*args, **options, **({"tracelang": attentions} if attentions else {}))

    def _hook(self, stop: Hook) -> Any:
        def before(_: Any, args: tuple[Any, ...]) -> Any:
            return (stop.edit(args[0]), *args[1:])

        def after(_: Any, args: Any, output: Any) -> Any:
            return output if self.aside else edited_output(stop, output)

        module = stop.module
        return module.register_forward_pre_hook(before) if stop.side == "input" else module.register_forward_hook(after)
