"""The components that other libraries' hooks are: TransformerLens's names, and the paths of transformers' modules."""

import re

from tracelang.compiler.inputs.checkpoints.model_facts import ModelFacts
from tracelang.compiler.inputs.sae_training import EVERY_LAYER
from tracelang.models.components import NO_LAYER, Site
from tracelang.models.families import FAMILIES, Family

# A sublayer's output before a norm that follows it. The stream gets the norm's, so this is no component.
BEFORE_NORM = "before its norm"

_LENS = {
    "hook_resid_pre": "block_input",
    "hook_resid_mid": "block_mid",
    "hook_resid_post": "block_output",
    "hook_attn_out": "attention_output",
    "hook_mlp_out": "mlp_output",
    "attn.hook_v": "attention_value",
    "attn.hook_z": "attention_z",
    "mlp.hook_post": "mlp_neuron_output",
    # TransformerBridge names the input and the output of each module.
    "hook_in": "block_input",
    "hook_out": "block_output",
    "ln1.hook_in": "block_input",
    "ln1_post.hook_out": "attention_output",
    "ln2_post.hook_out": "mlp_output",
    "attn.v.hook_out": "attention_value",
    "attn.o.hook_in": "attention_z",
    "mlp.out.hook_in": "mlp_neuron_output",
}
# Folding a norm's gain into the next weights changes these.
_LENS_NORMED = {"ln1.hook_out": "attention_input_norm", "ln2.hook_out": "mlp_input_norm", "mlp.hook_in": "mlp_input"}
_TRUNK = re.compile(r"((model|transformer|gpt_neox|decoder|language_model)\.)*")
_UNGATED = ("gpt2", "gpt_neox", "opt", "gptj")
_ADDS_POSITIONS = ("gpt2", "opt")


def sites_of(hook: str, model: ModelFacts, folded_norms: bool) -> list[Site]:
    """Every site that holds the hook's values, the one that it names first. There may be none."""
    lens = re.fullmatch(rf"blocks\.(\d+|{re.escape(EVERY_LAYER)})\.(.*hook_.*)", hook)
    module = re.fullmatch(r"(?!.*vision)(?:.*\.)?(?:layers|h|blocks)\.(\d+)(?:\.(.+))?", hook)
    if lens:
        component = _lens_hooks(model, folded_norms).get(lens[2])
        layers = range(model.layers) if lens[1] == EVERY_LAYER else [int(lens[1])]
        named = [Site(component, layer) for layer in layers] if component else []
    elif module:
        component = _block_modules(model).get(module[2] or "")
        named = [Site(component, int(module[1]))] if component else []
    else:
        site = _outside_blocks(model, folded_norms).get(_TRUNK.sub("", hook, count=1))
        named = [site] if site else []
    return [each for site in named for each in (site, *_same_values(site, model))]


def _own_outputs(family: Family) -> tuple[str, str]:
    """What the attention module gives, and what the MLP does."""
    return (
        BEFORE_NORM if family.attention_post_norm else "attention_output",
        BEFORE_NORM if family.mlp_post_norm else "mlp_output",
    )


def _lens_hooks(model: ModelFacts, folded_norms: bool) -> dict[str, str]:
    family = FAMILIES[model.family]
    attention, mlp = _own_outputs(family)
    hooks = _LENS | ({} if folded_norms else _LENS_NORMED)
    hooks |= {"attn.hook_out": attention, "attn.o.hook_out": attention, "mlp.hook_out": mlp, "mlp.out.hook_out": mlp}
    hooks["ln2.hook_in"] = hooks["hook_mlp_in"] = "block_input" if family.parallel else "block_mid"
    if model.family == "olmo2":  # some versions of TransformerLens have these before the norms
        hooks |= {"hook_attn_out": attention, "hook_mlp_out": mlp}
    return hooks


def _block_modules(model: ModelFacts) -> dict[str, str]:
    """By its path in a block, the component that a module's output is."""
    family = FAMILIES[model.family]
    attention, mlp = _own_outputs(family)
    if not model.declared:
        names = ("self_attn", "self_attention", "attention", "attn")
        return {"": "block_output", "mlp": mlp, "block_sparse_moe": mlp} | dict.fromkeys(names, attention)
    module = family.attention_projection.partition(".")[0]
    outputs = {
        "": "block_output",
        family.attention_norm: "attention_input_norm",
        f"{module}.v_proj": "attention_value",
        module: attention,
        family.attention_projection: attention,
        family.attention_post_norm: "attention_output",
        family.mlp_norm: "mlp_input_norm",
        family.activation: "mlp_activation",
        "mlp": mlp,
        family.down_projection: mlp,
        family.mlp_post_norm: "mlp_output",
    }
    return {path: component for path, component in outputs.items() if path is not None}


def _outside_blocks(model: ModelFacts, folded_norms: bool) -> dict[str, Site]:
    embeddings, final, first = Site("embeddings", NO_LAYER), Site("ln_final", NO_LAYER), Site("block_input", 0)
    sites = {"hook_embed": embeddings, "embed.hook_out": embeddings, "drop": first, "emb_dropout": first}
    sites |= {} if folded_norms else {"ln_final.hook_out": final}
    for family in [FAMILIES[model.family]] if model.declared else FAMILIES.values():
        sites |= {family.embedding: embeddings, family.final_norm: final}
    return sites if model.declared else sites | {"word_embeddings": embeddings}


def _same_values(site: Site, model: ModelFacts) -> list[Site]:
    family, kind, layer = FAMILIES[model.family], model.family.partition(":")[0], site.layer
    groups = [
        [Site("block_output", layer), Site("block_input", layer + 1)],
        [Site("block_input", layer), Site("block_output", layer - 1)] if layer else [],
        [Site("attention_z", layer), Site("attention_premix", layer)],
    ]
    if family.mlp_norm or family.parallel:
        groups += [
            [Site("mlp_input_norm" if family.mlp_norm else "attention_input_norm", layer), Site("mlp_input", layer)]
        ]
    if kind in _UNGATED:
        groups += [[Site("mlp_activation", layer), Site("mlp_neuron_output", layer)]]
    if model.declared and kind not in _ADDS_POSITIONS:
        groups += [[Site("embeddings", NO_LAYER), Site("block_input", 0)]]
    return [other for group in groups if site in group for other in group if other != site]
