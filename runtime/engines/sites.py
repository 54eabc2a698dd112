"""What every engine shares: where a forward pass must stop for each site, and how a block is run alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelang.models.components import NO_LAYER, Site
from tracelang.models.families import Family
from tracelang.ops.engine import Layout, SiteHandler
from tracelang.ops.values import integers, refuse
from tracelang.runtime.core.attention import EqualRows, Scoring, attend
from tracelang.runtime.engines.modules import Modules

Decode = Callable[[Sequence[int]], str]


class Hook(NamedTuple):
    """At a module's "input" or "output", `edit` maps that tensor to the one to go on with.

    At "attention", it is called in place of the module's attention function.
    """

    module: Any
    side: str
    edit: Callable[..., Any]


class Finished(Exception):
    """Ends a forward pass that has given all that is wanted of it."""


@contextmanager
def borrowed(model: Any, attention: str | None) -> Iterator[None]:
    """Ready for inference, and handed back as it was, whatever happens."""
    config = model.config.get_text_config()
    with ExitStack() as restore:
        restore.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
        # cuDNN's attention plans anew for each shape, and ours change at almost every layer.
        restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        config._attn_implementation = attention or config._attn_implementation
        model.eval().requires_grad_(False)
        yield


class SiteEngine(Modules):
    """An engine, but for the way that it stops a forward pass."""

    def __init__(self, model: Any, family: Family, eager: bool, decode: Decode):
        super().__init__(model, family)
        self.decode, self.eager = decode, eager
        self.texts: list[str] = []
        self.heads: int = model.config.get_text_config().num_attention_heads
        self.attended = 0

    def call(self, module: Any, args: Sequence[Any], options: dict[str, Any], stops: list[Hook]) -> Any:
        """The module's output. The stops are in forward order."""
        raise NotImplementedError

    def faster_kernels(self) -> AbstractContextManager[None]:
        return nullcontext()

    def whole(self, ids: Tensor, handler: SiteHandler) -> None:
        self.reset_rotary()
        rows = EqualRows(*ids.shape)
        stops = visiting(self.embedding, "output", handler, Site("embeddings", NO_LAYER))
        for layer, block in enumerate(self.blocks):
            stops += visiting(block, "input", handler, Site("block_input", layer))
            stops += self.block_stops(layer, rows, handler, None, 0)
            stops += visiting(block, "output", handler, Site("block_output", layer))
        stops += visiting(self.norm, "output", handler, Site("ln_final", NO_LAYER))
        stops += visiting(self.lm_head, "output", handler, Site("lm_head", NO_LAYER))
        output = self.attending(self.model, (), {"input_ids": ids, "use_cache": False}, stops)
        handler.visit(Site("logits", NO_LAYER), output.logits.flatten(0, 1))

    def attending(self, module: Any, args: Sequence[Any], options: dict[str, Any], stops: list[Hook]) -> Any:
        """Attention that went its own way would mix the rows of a batch, and say nothing."""
        self.attended = 0
        output = self.call(module, args, options, stops)
        if self.attended != sum(stop.side == "attention" for stop in stops):
            message = "A block did not call transformers' attention function exactly once."
            raise refuse("site_misfired", message, "Use the model as a current transformers defines it.")
        return output

    def reset_rotary(self) -> None:
        """Dynamic scaling remembers the longest row that it has seen, until it is shown a short one."""
        if "dynamic" in str(getattr(getattr(self.trunk, "rotary_emb", None), "rope_type", "")):
            start = torch.zeros(1, dtype=torch.long, device=self.device)
            self.shown_to_blocks(start, start, [])

    def embed(self, ids: Tensor, positions: Tensor, handler: SiteHandler) -> tuple[Tensor, Any]:
        stops = visiting(self.embedding, "output", handler, Site("embeddings", NO_LAYER))
        shown = self.shown_to_blocks(ids, positions, stops)
        return shown[0][0][0][0], shown

    def shown_to_blocks(self, ids: Tensor, positions: Tensor, stops: list[Hook]) -> list[Any]:
        """The trunk's own code embeds the tokens, and works out what each block needs to know of their positions."""
        # A 4-D mask is passed through as it is, which spares building one. Our attention has its own.
        unused_mask = torch.zeros(1, 1, 1, 1, dtype=self.dtype, device=self.device)
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": unused_mask}
        return self.block_arguments(lambda: self.call(self.trunk, (), inputs | {"use_cache": False}, stops))

    def block_arguments(self, call_trunk: Callable[[], object]) -> list[Any]:
        """While the trunk is called, stand-ins note each block's arguments, and compute nothing."""
        shown: list[Any] = []

        class StandIn(torch.nn.Module):
            def forward(_, *args: Any, **options: Any) -> Any:
                shown.append((args, options))
                if len(shown) == len(self.blocks):
                    raise Finished
                return args[0]

        blocks = getattr(self.trunk, self.family.blocks)
        try:
            setattr(self.trunk, self.family.blocks, torch.nn.ModuleList([StandIn()] * len(self.blocks)))
            with suppress(Finished):
                call_trunk()
        finally:
            setattr(self.trunk, self.family.blocks, blocks)
        found = shown.copy()
        shown.clear()  # the class above is a reference cycle, which would hold these tensors until a collection
        return found

    def block(
        self, layer: int, stream: Tensor, embedded: Any, lanes: Layout, handler: SiteHandler, needed: Tensor | None
    ) -> Tensor:
        args, options = embedded[layer]
        stops = self.block_stops(layer, lanes, handler, needed, len(stream))
        options = {name: _first_tokens(each, len(stream)) for name, each in options.items()}
        args = (stream[None], *_first_tokens(args[1:], len(stream)))
        return first(self.attending(self.blocks[layer], args, options, stops))[0]

    def finish(self, stream: Tensor, handler: SiteHandler) -> None:
        sites = [Site(name, NO_LAYER) for name in ("ln_final", "lm_head", "logits")]
        if any(map(handler.wants, sites)):
            normed = handler.visit(sites[0], self._through(self.norm, stream))
            if any(map(handler.wants, sites[1:])):
                handler.visit(sites[2], self.capped(handler.visit(sites[1], self.uncapped_logits(normed))))

    def block_stops(
        self, layer: int, lanes: Layout, handler: SiteHandler, needed: Tensor | None, count: int
    ) -> list[Hook]:
        family = self.family

        def at(path: str | None, side: str, component: str, heads: int | None = None) -> list[Hook]:
            if path is None or not handler.wants(Site(component, layer)):
                return []
            return visiting(self.in_block(layer, path), side, handler, Site(component, layer), heads)

        before_mlp, after_mlp = self.stream_stops(layer, handler)
        narrowing = [] if needed is None else self._narrowing(layer, needed, count)
        return [
            *at(family.attention_norm, "output", "attention_input_norm"),
            self._attention(layer, lanes, handler),
            *at(family.attention_projection, "input", "attention_premix", self.heads),
            *(self._results(layer, handler) if handler.wants(Site("attention_result", layer)) else []),
            *at(family.attention_post_norm or family.attention_projection, "output", "attention_output"),
            *before_mlp,
            *at(family.mlp_norm, "output", "mlp_input_norm"),
            *at(family.mlp, "input", "mlp_input"),
            *narrowing[:1],
            *at(family.activation, "output", "mlp_activation"),
            *at(family.down_projection, "input", "mlp_neuron_output"),
            *narrowing[1:],
            *at(family.mlp_post_norm or family.down_projection, "output", "mlp_output"),
            *after_mlp,
        ]

    def stream_stops(self, layer: int, handler: SiteHandler) -> tuple[list[Hook], list[Hook]]:
        """What `block_mid` needs before the MLP, and after it."""
        module = self.in_block(layer, self.family.mlp_norm or self.family.mlp)
        return [_in_place(stop) for stop in visiting(module, "input", handler, Site("block_mid", layer))], []

    def _attention(self, layer: int, lanes: Layout, handler: SiteHandler) -> Hook:
        def edit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> tuple[Tensor, None]:
            self.attended += 1
            scoring = Scoring(options["scaling"], options.get("softcap"), self.eager, self.family.fp32_scores)
            z = attend(lanes, handler, layer, (query, key, value), mask, scoring)
            return z.reshape(query.shape[0], query.shape[2], *z.shape[1:]), None

        return Hook(self.in_block(layer, self.family.attention_projection.partition(".")[0]), "attention", edit)

    def _narrowing(self, layer: int, needed: Tensor, count: int) -> list[Hook]:
        """The MLP treats each token alone. It sees just these, and adds nothing to the others."""

        def narrow(given: Tensor) -> Tensor:
            return given.index_select(-2, needed.to(given.device))

        def widen(output: Tensor) -> Tensor:
            zeros = output.new_zeros(*output.shape[:-2], count, output.shape[-1])
            return zeros.index_copy(-2, needed.to(output.device), output)

        return [
            Hook(self.in_block(layer, self.family.mlp), "input", narrow),
            Hook(self.in_block(layer, self.family.down_projection), "output", widen),
        ]

    def _results(self, layer: int, handler: SiteHandler) -> list[Hook]:
        """The model never forms each head's result, so we form those that are wanted.

        A write adds its difference to the sum of the heads.
        """
        site, seen = Site("attention_result", layer), list[Tensor]()

        def note(tensor: Tensor) -> Tensor:
            seen.append(tensor)
            return tensor

        def visit(output: Tensor) -> Tensor:
            tokens, heads = handler.narrow(site)
            tokens, chosen = tokens.to(output.device), slice(None) if heads is None else integers(heads, output.device)
            results = self.head_results(layer, _flat(seen[0], self.heads)[tokens], _flat(seen[1])[tokens], chosen)
            written = handler.visit(site, results)
            if written is results:
                return output
            changed = (_flat(output)[tokens] + (written - results).sum(1)).to(output.dtype)
            return _flat(output).index_copy(0, tokens, changed).reshape(output.shape)

        projection = self.in_block(layer, self.family.attention_projection)
        last = self.in_block(layer, self.family.attention_post_norm or self.family.attention_projection)
        return [Hook(projection, "input", note), Hook(projection, "output", note), Hook(last, "output", visit)]


def first(output: Any) -> Tensor:
    """A module's output is a tensor in some families, and a tuple in others."""
    return output[0] if isinstance(output, tuple) else output  # type: ignore[no-any-return]


def edited_output(stop: Hook, output: Any) -> Any:
    edited = stop.edit(first(output))
    return (edited, *output[1:]) if isinstance(output, tuple) else edited


def visiting(module: Any, side: str, handler: SiteHandler, site: Site, heads: int | None = None) -> list[Hook]:
    """The stop that shows a site to the taps, if they want it."""

    def visit(tensor: Tensor) -> Tensor:
        flat = _flat(tensor, heads)
        visited = handler.visit(site, flat)
        return tensor if visited is flat else visited.reshape(tensor.shape)

    return [Hook(module, side, visit)] if handler.wants(site) else []


def _flat(tensor: Tensor, heads: int | None = None) -> Tensor:
    flat = tensor.reshape(-1, tensor.shape[-1])
    return flat if heads is None else flat.reshape(len(flat), heads, -1)


def _in_place(stop: Hook) -> Hook:
    """The block holds this very tensor as its residual, so only a change in place reaches both paths."""

    def edit(stream: Tensor) -> Tensor:
        visited = stop.edit(stream)
        return stream if visited is stream else stream.copy_(visited)

    return stop._replace(edit=edit)


def _first_tokens(given: Any, count: int) -> Any:
    if isinstance(given, tuple):
        return tuple(_first_tokens(each, count) for each in given)
    return given[:, :count] if isinstance(given, Tensor) else given
