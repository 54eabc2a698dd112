"""Where each component is in each architecture. Paths are attribute paths of transformers' own modules."""

from typing import NamedTuple


class Family(NamedTuple):
    title: str
    # From the model
    trunk: str
    # From the trunk
    embedding: str
    blocks: str
    final_norm: str
    # From a block. `None` means that the family has no such module.
    attention_norm: str | None
    attention_projection: str
    mlp_norm: str | None
    mlp: str  # the module whose input is the MLP's input
    activation: str
    down_projection: str
    attention_post_norm: str | None = None
    mlp_post_norm: str | None = None
    norm: str = "rms"  # "layer", "rms", or "rms_plus_one", whose gain is 1 + weight
    parallel: bool = False  # attention and the MLP both read the block's input
    fp32_scores: bool = False
    project_out: str | None = None  # from the trunk: a linear map between the final norm and the head


_LLAMA = Family(
    title="Llama",
    trunk="model",
    embedding="embed_tokens",
    blocks="layers",
    final_norm="norm",
    attention_norm="input_layernorm",
    attention_projection="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp="mlp",
    activation="mlp.act_fn",
    down_projection="mlp.down_proj",
)
_GEMMA = _LLAMA._replace(
    title="Gemma 2",
    mlp_norm="pre_feedforward_layernorm",
    attention_post_norm="post_attention_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
    norm="rms_plus_one",
)
_GPT2 = Family(
    title="GPT-2",
    trunk="transformer",
    embedding="wte",
    blocks="h",
    final_norm="ln_f",
    attention_norm="ln_1",
    attention_projection="attn.c_proj",
    mlp_norm="ln_2",
    mlp="mlp",
    activation="mlp.act",
    down_projection="mlp.c_proj",
    norm="layer",
)
_NEOX = _LLAMA._replace(
    title="GPT-NeoX",
    trunk="gpt_neox",
    embedding="embed_in",
    final_norm="final_layer_norm",
    attention_projection="attention.dense",
    activation="mlp.act",
    down_projection="mlp.dense_4h_to_h",
    norm="layer",
    parallel=True,
)
_OPT = Family(
    title="OPT",
    trunk="model.decoder",
    embedding="embed_tokens",
    blocks="layers",
    final_norm="final_layer_norm",
    attention_norm="self_attn_layer_norm",
    attention_projection="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp="fc1",
    activation="activation_fn",
    down_projection="fc2",
    norm="layer",
    project_out="project_out",
)

# An architecture that only nnterp knows. It finds the modules, under these names, once the model is loaded.
UNDECLARED = Family(
    title="an undeclared family",
    trunk="model",
    embedding="embed_tokens",
    blocks="layers",
    final_norm="ln_final",
    attention_norm=None,
    attention_projection="self_attn",
    mlp_norm=None,
    mlp="mlp",
    activation="mlp",
    down_projection="mlp",
)
# Its components, apart from those outside the blocks.
UNDECLARED_COMPONENTS = ("block_input", "attention_output", "mlp_input", "mlp_output", "block_output")

# Keyed by the config's `model_type`. A key with a colon is a variant that `VARIANTS` selects.
FAMILIES = {
    "gpt2": _GPT2,
    "gpt2:upcast": _GPT2._replace(fp32_scores=True),
    "gpt_neox": _NEOX,
    "gpt_neox:sequential": _NEOX._replace(parallel=False),
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(title="Mistral"),
    "ministral": _LLAMA._replace(title="Mistral"),  # transformers' name for one whose config has `layer_types`
    "qwen2": _LLAMA._replace(title="Qwen2"),
    "qwen3": _LLAMA._replace(title="Qwen3"),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA._replace(title="Gemma 3"),
    "gemma3": _GEMMA._replace(title="Gemma 3", trunk="model.language_model"),
    "phi3": _LLAMA._replace(title="Phi-3", activation="mlp.activation_fn"),
    "olmo2": _GEMMA._replace(title="OLMo 2", attention_norm=None, mlp_norm=None, norm="rms"),
    "opt": _OPT,
    "opt:post_norm": _OPT._replace(attention_norm=None, mlp_norm=None),
    "gptj": _GPT2._replace(
        title="GPT-J",
        attention_projection="attn.out_proj",
        mlp_norm=None,
        down_projection="mlp.fc_out",
        parallel=True,
        fp32_scores=True,
    ),
    ":undeclared": UNDECLARED,
}

# model_type: (config field, the value that selects the variant, the variant)
VARIANTS = {
    "gpt2": ("reorder_and_upcast_attn", True, "gpt2:upcast"),
    "gpt_neox": ("use_parallel_residual", False, "gpt_neox:sequential"),
    "opt": ("do_layer_norm_before", False, "opt:post_norm"),
}
