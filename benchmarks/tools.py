"""The peers, each behind the same few calls. Each loads the checkpoint `key`, unless it is given a `model`.

A site is (kind, layer). An edit maps a site's activation, as (row, token, feature), to a new one. Rows are padded on
the right, which a causal model ignores, except for generation.
"""

from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
import transformers

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def module_of(model, kind, layer):
    """The module, and whether the site is its input."""
    if "gpt2" in model.config.model_type:
        block = model.transformer.h[layer]
        return (block.attn.c_proj, True) if kind == "z" else (block, kind == "resid_pre")
    block = model.model.layers[layer]
    return (block.self_attn.o_proj if kind in ("z", "attn_out") else block), kind in ("z", "resid_pre")


def at_last(tensor, last):
    return tensor[torch.arange(len(tensor), device=tensor.device), last]


def rotated(weight):
    """The first columns of the Cayley transform. By Woodbury's identity, the system to solve is small."""
    first = torch.eye(*weight.shape, device=DEVICE)
    weight = weight * (1 - first)
    left, right = torch.cat([weight, first], 1), torch.cat([first, -weight], 1)
    system = torch.eye(left.shape[1], device=DEVICE) - right.T @ left
    return first + 2 * left @ torch.linalg.solve(system, right.T @ first)


class Tool:
    """A peer defines `read`, `last_logits` and `generate`."""

    batches_points = False
    sorts_rows = False

    def editor(self, tokens, last, layers):
        """Gives a function for the last logits of some `rows` of these tokens, with a site in these layers edited."""
        return lambda rows, site, edit: self.last_logits(tokens[rows], last[rows], [(site, edit)])


class PlainLoop(Tool):
    def __init__(self, key, model=None):
        self.model = model or transformers.AutoModelForCausalLM.from_pretrained(key, dtype=torch.float32)
        self.model.to(DEVICE).requires_grad_(False)

    def hooked(self, edits):
        hooks = ExitStack()
        for site, edit in edits:
            module, is_input = module_of(self.model, *site)
            if is_input:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, a, edit=edit: (edit(a[0]), *a[1:])))
            else:
                hooks.enter_context(module.register_forward_hook(lambda _, a, out, edit=edit: edit(out)))
        return hooks

    def read(self, tokens, sites):
        seen = {}
        with self.hooked([(site, lambda x, site=site: seen.setdefault(site, x)) for site in sites]):
            self.model.base_model(tokens, use_cache=False)
        return seen

    def last_logits(self, tokens, last, edits):
        with self.hooked(edits):
            return at_last(self.model(tokens, use_cache=False).logits, last)

    def generate(self, tokens, mask, site, edit, count):
        with self.hooked([(site, edit)]):
            return self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)


class AllRead(Exception):
    """Ends a forward pass once every site has been read."""


class TunedLoop(PlainLoop):
    """Starts at the written layer, from a stream that it computed once, and stops at the last layer that is read.

    It also unembeds only the last token, takes a layer's points in one batch, and puts rows of like length together.
    """

    batches_points = True
    sorts_rows = True

    @contextmanager
    def starting_at(self, layer):
        trunk = self.model.base_model
        name = "h" if hasattr(trunk, "h") else "layers"
        blocks = getattr(trunk, name)
        setattr(trunk, name, blocks[layer:])
        try:
            yield
        finally:
            setattr(trunk, name, blocks)

    def read(self, tokens, sites):
        seen = {}

        def keep(x, site):
            seen[site] = x
            if len(seen) == len(sites):
                raise AllRead
            return x

        with self.hooked([(site, partial(keep, site=site)) for site in sites]), suppress(AllRead):
            self.model.base_model(tokens, use_cache=False)
        return seen

    def editor(self, tokens, last, layers):
        streams = self.read(tokens, [("resid_pre", layer) for layer in layers])

        def resumed(rows, site, edit):
            start = ("resid_pre", site[1])
            with self.hooked([(start, lambda _: streams[start][rows]), (site, edit)]), self.starting_at(site[1]):
                return self.last_logits(tokens[rows], last[rows], [])

        return resumed

    def last_logits(self, tokens, last, edits):
        with self.hooked(edits):
            return self.model.lm_head(at_last(self.model.base_model(tokens, use_cache=False).last_hidden_state, last))


class TransformerLens(Tool):
    def __init__(self, key, model=None):
        from transformer_lens.model_bridge import TransformerBridge

        dtype = model.dtype if model else torch.float32
        self.model = TransformerBridge.boot_transformers(key, device=DEVICE, dtype=dtype, hf_model=model)
        self.model.eval().requires_grad_(False)

    def name(self, site):
        kind, layer = site
        hooks = {"z": "attn.hook_z", "attn_out": "attn.hook_out", "resid_pre": "hook_in", "resid_post": "hook_out"}
        return f"blocks.{layer}.{hooks[kind]}"

    def hooks(self, edits):
        return [
            (self.name(site), lambda x, hook, edit=edit: edit(x.flatten(2)).reshape(x.shape)) for site, edit in edits
        ]

    def read(self, tokens, sites):
        seen = {}
        keep = self.hooks([(site, lambda x, site=site: seen.setdefault(site, x)) for site in sites])
        self.model.run_with_hooks(tokens, fwd_hooks=keep, stop_at_layer=max(layer for _, layer in sites) + 1)
        return seen

    def last_logits(self, tokens, last, edits):
        return at_last(self.model.run_with_hooks(tokens, fwd_hooks=self.hooks(edits)), last)

    def generate(self, tokens, mask, site, edit, count):
        with self.model.hooks(fwd_hooks=self.hooks([(site, edit)])):
            return self.model.generate(
                tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, verbose=False
            )


class NNsight(Tool):
    def __init__(self, key, model=None):
        import nnsight

        options = {"tokenizer": transformers.AutoTokenizer.from_pretrained(key)} if model else {"dtype": torch.float32}
        self.model = nnsight.TransformersModel(
            model or key, task="text-generation", device=DEVICE, dispatch=True, **options
        )
        self.model.requires_grad_(False)

    def read(self, tokens, sites):
        seen = {}
        with self.model.trace(input_ids=tokens) as tracer:
            for site in sites:
                module, is_input = module_of(self.model, *site)
                seen[site] = module.input if is_input else module.output
            tracer.stop()
        return seen

    def last_logits(self, tokens, last, edits):
        with self.model.trace(input_ids=tokens):
            for site, edit in edits:
                module, is_input = module_of(self.model, *site)
                if is_input:
                    module.input = edit(module.input)
                else:
                    module.output = edit(module.output)
            logits = at_last(self.model.output.logits, last).save()
        return logits

    def generate(self, tokens, mask, site, edit, count):
        module, _ = module_of(self.model, *site)
        with self.model.generate(
            input_ids=tokens, attention_mask=mask, max_new_tokens=count, do_sample=False
        ) as tracer:
            for _ in tracer.iter[:count]:
                module.output = edit(module.output)
            result = tracer.result.save()
        return result


TOOLS = {"transformer_lens": TransformerLens, "nnsight": NNsight, "plain_loop": PlainLoop, "tuned_loop": TunedLoop}
