"""The table of components: the kinds of activation that a document can name. `families.py` says where each one is."""

from functools import cache
from typing import Literal, NamedTuple

NO_LAYER = -1
FROM_TOKENS = -1  # the boundary before the embedding; boundary n is the stream that enters block n


class Site(NamedTuple):
    """A component at one layer, or at `NO_LAYER` if it is outside the blocks."""

    component: str
    layer: int


class Component(NamedTuple):
    name: str
    stage: Literal["before", "block", "after"]  # where it is, relative to the blocks
    # "stream" is the residual stream, and an "addition" is added to it. "attention" is inside the attention function,
    # "head" has a score for each token of the vocabulary, and "inner" is any other activation.
    role: Literal["ids", "stream", "addition", "attention", "head", "inner"]
    heads: Literal["head", "kv_head"] | None  # the name of its head dimension
    width: str | None  # the field of `ModelFacts` that gives its width, or "key" for an attention pattern
    meaning: str
    mixes_tokens: bool = False  # it is the first component of a block that depends on other tokens
    boundary: int | None = None  # for the stream between blocks: 0 before its own block, and 1 after it


# The rows are in the order that a model computes them. The optimizer and the engines rely on that order.
# fmt: off
COMPONENTS = {component.name: component for component in (
    Component("input_ids", "before", "ids", None, None, "The token ids. Read-only."),
    Component("embeddings", "before", "addition", None, "d_embed",
              "The token embedding's output, before positions are added."),
    Component("block_input", "block", "stream", None, "d_model",
              "The residual stream as a block receives it.", boundary=0),
    Component("attention_input_norm", "block", "inner", None, "d_model", "The output of the norm before attention."),
    Component("attention_query", "block", "attention", "head", "d_head",
              "Queries, after any norm and rotary embedding."),
    Component("attention_key", "block", "attention", "kv_head", "d_head", "Keys, after any norm and rotary embedding."),
    Component("attention_value", "block", "attention", "kv_head", "d_head", "Values."),
    Component("attention_scores", "block", "attention", "head", "key",
              "Scaled and masked scores, before the softmax.", mixes_tokens=True),
    Component("attention_probs", "block", "attention", "head", "key", "The attention pattern."),
    Component("attention_z", "block", "attention", "head", "d_head", "Each head's weighted sum of values."),
    Component("attention_premix", "block", "inner", "head", "d_head", "The out-projection's input."),
    Component("attention_result", "block", "inner", "head", "d_model",
              "Each head's addition to the stream, without the bias."),
    Component("attention_output", "block", "addition", None, "d_model", "What attention adds to the stream."),
    Component("block_mid", "block", "stream", None, "d_model", "The stream between attention and the MLP."),
    Component("mlp_input_norm", "block", "inner", None, "d_model", "The output of the norm before the MLP."),
    Component("mlp_input", "block", "inner", None, "d_model", "What the MLP reads."),
    Component("mlp_activation", "block", "inner", None, "d_mlp", "The nonlinearity's output."),
    Component("mlp_neuron_output", "block", "inner", None, "d_mlp", "The down-projection's input."),
    Component("mlp_output", "block", "addition", None, "d_model", "What the MLP adds to the stream."),
    Component("block_output", "block", "stream", None, "d_model",
              "The residual stream as a block leaves it.", boundary=1),
    Component("ln_final", "after", "inner", None, "d_model", "The final norm's output."),
    Component("lm_head", "after", "head", None, "vocab", "The head's output, before any soft cap."),
    Component("logits", "after", "head", None, "vocab", "The logits, after any soft cap."),
)}
# fmt: on

# `r.tokens` reads this component, which a document cannot name.
NEXT_TOKEN = "next_token"
SITES = COMPONENTS | {NEXT_TOKEN: Component(NEXT_TOKEN, "after", "ids", None, None, "The id of the following token.")}

_INDEX = {name: index for index, name in enumerate(SITES)}
(_MIXING,) = (name for name, component in SITES.items() if component.mixes_tokens)
_AFTER_EVERY_LAYER = 1 << 30

# The components that lie between a block's input and its output, and those between its MLP's input and output.
INSIDE_BLOCK = tuple(name for name, own in SITES.items() if own.stage == "block" and own.boundary is None)
INSIDE_MLP = tuple(SITES)[_INDEX["mlp_input"] + 1 : _INDEX["mlp_output"]]


@cache
def order(site: Site) -> tuple[int, int]:
    """Returns a key that sorts sites as the model computes them."""
    after = SITES[site.component].stage == "after"
    return (_AFTER_EVERY_LAYER if after else site.layer), _INDEX[site.component]


@cache
def boundaries(site: Site, layers: int) -> tuple[int, int]:
    """Returns the boundaries at which the shortest forward pass that reaches this site starts and ends."""
    component = SITES[site.component]
    if component.stage == "before":
        return FROM_TOKENS, 0
    if component.stage == "after":
        return layers, layers
    if component.boundary is not None:
        return site.layer + component.boundary, site.layer + component.boundary
    return site.layer, site.layer + 1


@cache
def attention_between(earlier: Site, later: Site, layers: int) -> bool:
    """Tells whether a change at `earlier` can have reached another token by `later`."""
    if SITES[earlier.component].stage == "after":
        return False
    # A change to the scores or the pattern affects only its own query, so it first spreads in the next layer.
    past_attention = _INDEX[earlier.component] >= _INDEX[_MIXING]
    layer = max(earlier.layer + past_attention, 0)
    return layer < layers and order(later) >= order(Site(_MIXING, layer))


def describe(site: Site) -> str:
    return site.component if site.layer == NO_LAYER else f"{site.component}[{site.layer}]"
