"""The hooks engine: a plain transformers model, with PyTorch hooks that live for one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from tracelang.compiler.families import FAMILIES
from tracelang.compiler.program import NO_LAYER, ModelSpec, Site
from tracelang.runtime.core.attention import EqualRows, attend
from tracelang.runtime.core.engine import Taps
from tracelang.runtime.engines.kernels import faster_kernels
from tracelang.runtime.engines.modules import Modules

_IMPLEMENTATION = "tracelang"


class _Call(NamedTuple):
    """Reaches the attention function as a keyword argument, which the blocks pass along."""

    engine: "HooksEngine"
    lanes: Any
    taps: Taps


class _Embedded(Exception):
    """Stops the trunk once it has shown what it passes to each block."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    tracelang: _Call,
    scaling: float,
    **options: Any,
) -> tuple[Tensor, None]:
    engine, lanes, taps = tracelang
    softcap, layer = options.get("softcap"), module.layer_idx
    z = attend(lanes, taps, layer, (query, key, value), mask, scaling, softcap, engine.eager, engine.family.fp32_scores)
    return z.reshape(query.shape[0], query.shape[2], *z.shape[1:]), None


@contextmanager
def hooks_engine(model: Any, spec: ModelSpec, decode: Callable[[Sequence[int]], str]) -> Iterator["HooksEngine"]:
    """Borrows a model, and hands it back as it was, whatever happens."""
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    # Without a mask function of the same name, transformers would drop the mask.
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.masking_utils.eager_mask)
    config = model.config.get_text_config()
    with ExitStack() as restore:
        restore.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
        config._attn_implementation = _IMPLEMENTATION
        model.eval().requires_grad_(False)
        yield HooksEngine(model, spec, decode)


class HooksEngine(Modules):
    def __init__(self, model: Any, spec: ModelSpec, decode: Callable[[Sequence[int]], str]):
        super().__init__(model, FAMILIES[spec.family])
        self.decode = decode
        self.texts: list[str] = []
        self.eager = spec.eager
        self.heads: int = model.config.get_text_config().num_attention_heads

    def faster_kernels(self) -> AbstractContextManager[None]:
        return faster_kernels(self.model) if getattr(self.model, "loaded_by_tracelang", False) else nullcontext()

    def whole(self, ids: Tensor, taps: Taps) -> None:
        self._reset_rotary()
        with ExitStack() as hooks:
            _on_output(hooks, self.embedding, taps, Site("embeddings", NO_LAYER))
            for layer, block in enumerate(self.blocks):
                _on_input(hooks, block, taps, Site("block_input", layer))
                self._hook_block(hooks, layer, taps)
                _on_output(hooks, block, taps, Site("block_output", layer))
            _on_output(hooks, self.norm, taps, Site("ln_final", NO_LAYER))
            _on_output(hooks, self.lm_head, taps, Site("lm_head", NO_LAYER))
            logits = self.model(
                input_ids=ids, use_cache=False, tracelang=_Call(self, EqualRows(*ids.shape), taps)
            ).logits
        taps.visit(Site("logits", NO_LAYER), logits.flatten(0, 1))

    def _reset_rotary(self) -> None:
        """Dynamic scaling remembers the longest row that it has seen, until it is shown a short one."""
        if "dynamic" in str(getattr(getattr(self.trunk, "rotary_emb", None), "rope_type", "")):
            start = torch.zeros(1, dtype=torch.long, device=self.device)
            self._shown_to_blocks(start, start)

    def embed(self, ids: Tensor, positions: Tensor, taps: Taps) -> tuple[Tensor, Any]:
        with ExitStack() as hooks:
            _on_output(hooks, self.embedding, taps, Site("embeddings", NO_LAYER))
            shown = self._shown_to_blocks(ids, positions)
        return shown[0][0][0][0], shown

    def _shown_to_blocks(self, ids: Tensor, positions: Tensor) -> list[Any]:
        """The trunk's own code embeds the tokens; stand-ins note each block's arguments, and compute nothing."""
        shown: list[Any] = []

        class StandIn(torch.nn.Module):
            def forward(_, *args: Any, **options: Any) -> Any:
                shown.append((args, options))
                if len(shown) == len(self.blocks):
                    raise _Embedded
                return args[0]

        blocks = getattr(self.trunk, self.family.blocks)
        # A 4-D mask is passed through as it is, which spares building one. Our attention has its own.
        unused_mask = torch.zeros(1, 1, 1, 1, dtype=self.dtype, device=self.device)
        try:
            setattr(self.trunk, self.family.blocks, torch.nn.ModuleList([StandIn()] * len(self.blocks)))
            with suppress(_Embedded):
                self.trunk(
                    input_ids=ids[None], position_ids=positions[None], attention_mask=unused_mask, use_cache=False
                )
        finally:
            setattr(self.trunk, self.family.blocks, blocks)
        found = shown.copy()
        shown.clear()  # the class above is a reference cycle, which would hold these tensors until a collection
        return found

    def block(self, layer: int, stream: Tensor, embedded: Any, lanes: Any, taps: Taps, needed: Tensor | None) -> Tensor:
        args, options = embedded[layer]

        def cut(given: Any) -> Any:
            if isinstance(given, tuple):
                return tuple(map(cut, given))
            return given[:, : len(stream)] if isinstance(given, Tensor) else given

        with ExitStack() as hooks:
            self._hook_block(hooks, layer, taps)
            if needed is not None:
                self._narrow_mlp(hooks, layer, needed, len(stream))
            options = {name: cut(each) for name, each in options.items()}
            output = self.blocks[layer](stream[None], *cut(args[1:]), **options, tracelang=_Call(self, lanes, taps))
        return _first(output)[0]

    def finish(self, stream: Tensor, taps: Taps) -> None:
        sites = [Site(name, NO_LAYER) for name in ("ln_final", "lm_head", "logits")]
        if any(map(taps.wants, sites)):
            normed = taps.visit(sites[0], self._through(self.norm, stream))
            if any(map(taps.wants, sites[1:])):
                taps.visit(sites[2], self.capped(taps.visit(sites[1], self.uncapped_logits(normed))))

    def _hook_block(self, hooks: ExitStack, layer: int, taps: Taps) -> None:
        """Hooks on one module fire in the order that they are added, which here is forward order."""
        family = self.family

        def hook(attach: Any, path: str | None, component: str, **options: Any) -> None:
            if taps.wants(Site(component, layer)) and path is not None:
                attach(hooks, self.in_block(layer, path), taps, Site(component, layer), **options)

        hook(_on_output, family.attention_norm, "attention_input_norm")
        hook(_on_input, family.attention_projection, "attention_premix", heads=self.heads)
        if taps.wants(Site("attention_result", layer)):
            self._hook_results(hooks, layer, taps)
        hook(_on_output, family.attention_post_norm or family.attention_projection, "attention_output")
        hook(_on_skip_connection, family.mlp_norm or family.mlp, "block_mid")
        hook(_on_output, family.mlp_norm, "mlp_input_norm")
        hook(_on_input, family.mlp, "mlp_input")
        hook(_on_output, family.activation, "mlp_activation")
        hook(_on_input, family.down_projection, "mlp_neuron_output")
        hook(_on_output, family.mlp_post_norm or family.down_projection, "mlp_output")

    def _narrow_mlp(self, hooks: ExitStack, layer: int, needed: Tensor, count: int) -> None:
        """The MLP treats each token alone. It sees just these, and adds nothing to the others."""

        def narrow(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return args[0].index_select(-2, needed.to(args[0].device)), *args[1:]

        def widen(_: Any, args: Any, output: Tensor) -> Tensor:
            zeros = output.new_zeros(*output.shape[:-2], count, output.shape[-1])
            return zeros.index_copy(-2, needed.to(output.device), output)

        hooks.enter_context(self.in_block(layer, self.family.mlp).register_forward_pre_hook(narrow))
        hooks.enter_context(
            self.in_block(layer, self.family.down_projection).register_forward_hook(widen, prepend=True)
        )

    def _hook_results(self, hooks: ExitStack, layer: int, taps: Taps) -> None:
        """The model never forms each head's result, so a write adds its difference to their sum."""
        seen: list[Tensor] = []

        def note(_: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
            seen[:] = _flat(args[0], self.heads), _flat(output)

        def visit(_: Any, args: Any, output: Tensor) -> Tensor:
            results = self.head_results(layer, *seen)
            written = taps.visit(Site("attention_result", layer), results)
            if written is results:
                return output
            return (output + (written - results).sum(1).reshape(output.shape)).to(output.dtype)

        projection = self.family.attention_projection
        hooks.enter_context(self.in_block(layer, projection).register_forward_hook(note))
        hooks.enter_context(
            self.in_block(layer, self.family.attention_post_norm or projection).register_forward_hook(visit)
        )


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output  # type: ignore[no-any-return]


def _flat(tensor: Tensor, heads: int | None = None) -> Tensor:
    flat = tensor.reshape(-1, tensor.shape[-1])
    return flat if heads is None else flat.reshape(len(flat), heads, -1)


def _visitor(taps: Taps, site: Site, heads: int | None = None) -> Callable[[Tensor], Tensor]:
    def visit(tensor: Tensor) -> Tensor:
        flat = _flat(tensor, heads)
        visited = taps.visit(site, flat)
        return tensor if visited is flat else visited.reshape(tensor.shape)

    return visit


def _on_output(hooks: ExitStack, module: Any, taps: Taps, site: Site) -> None:
    def hook(_: Any, args: Any, output: Any) -> Any:
        visited = _visitor(taps, site)(_first(output))
        return (visited, *output[1:]) if isinstance(output, tuple) else visited

    if taps.wants(site):
        hooks.enter_context(module.register_forward_hook(hook))


def _on_input(hooks: ExitStack, module: Any, taps: Taps, site: Site, heads: int | None = None) -> None:
    if taps.wants(site):
        visit = _visitor(taps, site, heads)
        hooks.enter_context(module.register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:])))


def _on_skip_connection(hooks: ExitStack, module: Any, taps: Taps, site: Site) -> None:
    """The block holds this very tensor as its residual, so only a change in place reaches both paths."""

    def hook(_: Any, args: tuple[Tensor, ...]) -> None:
        visited = _visitor(taps, site)(args[0])
        if visited is not args[0]:
            args[0].copy_(visited)

    hooks.enter_context(module.register_forward_pre_hook(hook))
