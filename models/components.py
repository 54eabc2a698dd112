"""The components of a model that a document can name, in forward order."""

from functools import cache
from typing import NamedTuple

NO_LAYER = -1
FROM_TOKENS = -1  # the boundary before the embedding


class Site(NamedTuple):
    component: str
    layer: int


class Component(NamedTuple):
    name: str
    stage: str  # "before" the blocks, in a "block", or "after" them
    heads: str | None  # the name of its head dimension
    width: str | None  # the model fact that is its width, or "key" for an attention pattern
    meaning: str


# fmt: off
COMPONENTS = {component.name: component for component in (
    Component("input_ids", "before", None, None, "The token ids. Read-only."),
    Component("embeddings", "before", None, "d_embed", "The token embedding's output, before positions are added."),
    Component("block_input", "block", None, "d_model", "The residual stream as a block receives it."),
    Component("attention_input_norm", "block", None, "d_model", "The output of the norm before attention."),
    Component("attention_query", "block", "head", "d_head", "Queries, after any norm and rotary embedding."),
    Component("attention_key", "block", "kv_head", "d_head", "Keys, after any norm and rotary embedding."),
    Component("attention_value", "block", "kv_head", "d_head", "Values."),
    Component("attention_scores", "block", "head", "key", "Scaled and masked scores, before the softmax."),
    Component("attention_probs", "block", "head", "key", "The attention pattern."),
    Component("attention_z", "block", "head", "d_head", "Each head's weighted sum of values."),
    Component("attention_premix", "block", "head", "d_head", "The out-projection's input."),
    Component("attention_result", "block", "head", "d_model", "Each head's addition to the stream, without the bias."),
    Component("attention_output", "block", None, "d_model", "What attention adds to the stream."),
    Component("block_mid", "block", None, "d_model", "The stream between attention and the MLP."),
    Component("mlp_input_norm", "block", None, "d_model", "The output of the norm before the MLP."),
    Component("mlp_input", "block", None, "d_model", "What the MLP reads."),
    Component("mlp_activation", "block", None, "d_mlp", "The nonlinearity's output."),
    Component("mlp_neuron_output", "block", None, "d_mlp", "The down-projection's input."),
    Component("mlp_output", "block", None, "d_model", "What the MLP adds to the stream."),
    Component("block_output", "block", None, "d_model", "The residual stream as a block leaves it."),
    Component("ln_final", "after", None, "d_model", "The final norm's output."),
    Component("lm_head", "after", None, "vocab", "The head's output, before any soft cap."),
    Component("logits", "after", None, "vocab", "The logits, after any soft cap."),
)}
# fmt: on

# What `r.tokens` reads. A document cannot name it.
NEXT_TOKEN = "next_token"
SITES = COMPONENTS | {NEXT_TOKEN: Component(NEXT_TOKEN, "after", None, None, "The id of the following token.")}

_INDEX = {name: index for index, name in enumerate(SITES)}
_AFTER_EVERY_LAYER = 1 << 30


@cache
def order(site: Site) -> tuple[int, int]:
    """Sorts sites as the model computes them."""
    after = SITES[site.component].stage == "after"
    return (_AFTER_EVERY_LAYER if after else site.layer), _INDEX[site.component]


@cache
def boundaries(site: Site, layers: int) -> tuple[int, int]:
    """The latest boundary at which a forward can start and still pass this site, and the earliest to stop at."""
    stage = SITES[site.component].stage
    if stage == "before":
        return FROM_TOKENS, 0
    if stage == "after":
        return layers, layers
    return site.layer + (site.component == "block_output"), site.layer + (site.component != "block_input")


@cache
def attention_between(earlier: Site, later: Site, layers: int) -> bool:
    """Whether a change at `earlier` can have moved to another token by `later`."""
    if SITES[earlier.component].stage == "after":
        return False
    past_attention = _INDEX[earlier.component] > _INDEX["attention_value"]
    layer = max(earlier.layer + past_attention, 0)
    return layer < layers and order(later) >= order(Site("attention_scores", layer))


def describe(site: Site) -> str:
    return site.component if site.layer == NO_LAYER else f"{site.component}[{site.layer}]"
