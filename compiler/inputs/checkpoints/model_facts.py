"""What the compiler knows about a model, from its config alone."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracelang.compiler.inputs.checkpoints.ask_transformers import describe
from tracelang.compiler.inputs.checkpoints.files import Checkpoint
from tracelang.compiler.inputs.checkpoints.quantization import Quantization, quantization_of
from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.errors import refusal
from tracelang.models.components import SITES
from tracelang.models.families import FAMILIES, UNDECLARED, UNDECLARED_COMPONENTS, VARIANTS

# A family's code decides which fields count: Phi-3 and Llama ignore `layer_types`, even if the config has it.
_WINDOW_ON_EVERY_LAYER = ("mistral", "phi3")
_WINDOW_BY_LAYER_TYPE = ("ministral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text")
_SHAPE = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
_NO_CONTEXT_LIMIT = 1 << 20  # for a model whose positions are only biases in attention


@dataclass(frozen=True)
class ModelFacts:
    family: str
    layers: int
    heads: int
    kv_heads: int
    d_model: int
    d_embed: int
    d_head: int
    d_mlp: int
    vocab: int
    context: int
    windows: tuple[int | None, ...]
    caps_scores: bool
    has_final_norm: bool
    # In a row no longer than this, a token's cells depend only on the tokens up to it.
    causal_up_to: int
    quantization: Quantization | None = None

    @property
    def declared(self) -> bool:
        """If not, its attention is its own, and a run cannot start after its first token."""
        return FAMILIES[self.family] is not UNDECLARED

    def why_missing(self, component: str) -> tuple[str, str] | None:
        """Why this model has no such component, and what to use in its place."""
        family = FAMILIES[self.family]
        if not self.declared and SITES[component].stage == "block" and component not in UNDECLARED_COMPONENTS:
            instead = "block_input" if component == "block_mid" else f"{component.partition('_')[0]}_output"
            return "its family is not declared, and nnterp does not name that place", instead
        if component == "block_mid" and family.parallel:
            return "its attention and MLP run in parallel", "block_input"
        if component == "attention_input_norm" and family.attention_norm is None:
            return "it has no norm before attention", "block_input"
        if component == "mlp_input_norm" and family.mlp_norm is None:
            return "its MLP has no norm of its own before it", "mlp_input"
        if component == "ln_final" and not self.has_final_norm:
            return "it has no final norm", "block_output[-1]"
        if component == "attention_result" and self.quantization and self.quantization.projections:
            return f"its out-projections are quantized ({self.quantization.method})", "attention_z"
        return None


def read_model(checkpoint: Checkpoint, engine: str = "hooks") -> tuple[ModelFacts, Tokenizer]:
    model_type, stored = _stored_config(checkpoint, engine)
    answer = describe(checkpoint)
    if model_type == "mistral":  # transformers may load it as another class
        model_type = answer["config"]["model_type"]
    config = answer["config"] if model_type in FAMILIES else _undeclared_config(checkpoint, answer["config"])
    return facts_of(model_type if model_type in FAMILIES else ":undeclared", config, stored), Tokenizer(answer)


def _undeclared_config(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    if config.get("is_encoder_decoder") or not all(isinstance(config.get(name), int) for name in _SHAPE):
        message = f"The config of `{checkpoint.key}` is not that of a decoder-only transformer."
        raise refusal("unsupported_model", message, "Use a language model that nnterp supports.")
    context = config.get("max_position_embeddings") or config.get("max_seq_len") or _NO_CONTEXT_LIMIT
    return config | {"max_position_embeddings": context}


def _stored_config(checkpoint: Checkpoint, engine: str) -> tuple[str, dict[str, object]]:
    """Its `model_type`, and all of it."""
    try:
        stored = json.loads((checkpoint.folder / "config.json").read_bytes())
        model_type = stored["model_type"]
    except (OSError, ValueError, KeyError, TypeError):
        message = f"`{checkpoint.key}` has no readable config.json with a `model_type`."
        raise refusal("bad_checkpoint", message, "Name a checkpoint that transformers saved.") from None
    if not isinstance(model_type, str) or (model_type not in FAMILIES and engine != "nnterp"):
        titles = list(dict.fromkeys(family.title for family in FAMILIES.values() if family is not UNDECLARED))
        message = f"`{checkpoint.key}` is a `{model_type}` model, and Tracelang does not know its components."
        remedy = f"Try `--engine nnterp`, or use one of: {', '.join(titles)}."
        raise refusal("unsupported_model", message, remedy, known=titles)
    return model_type, stored


def facts_of(model_type: str, config: dict[str, Any], whole: Mapping[str, object]) -> ModelFacts:
    """`config` is that of the language model, and `whole` that of the checkpoint, which may have a vision tower too."""
    field, selecting, variant = VARIANTS.get(model_type, ("model_type", None, ""))
    d_model, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    context, causal_up_to = _lengths(config)
    d_embed = config.get("word_embed_proj_dim") or d_model
    return ModelFacts(
        family=variant if config.get(field) == selecting else model_type,
        layers=layers,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        d_model=d_model,
        d_embed=d_embed,
        d_head=config.get("head_dim") or d_model // heads,
        d_mlp=config.get("intermediate_size") or config.get("n_inner") or config.get("ffn_dim") or 4 * d_model,
        vocab=config["vocab_size"],
        context=context,
        windows=tuple(_window(model_type, config, layer) for layer in range(layers)),
        caps_scores=model_type in ("gemma2", ":undeclared") and config.get("attn_logit_softcapping") is not None,
        has_final_norm=config.get("do_layer_norm_before", True) and not config.get("_remove_final_layer_norm"),
        causal_up_to=causal_up_to,
        quantization=quantization_of(whole, config, projects_out=d_embed != d_model),
    )


def _window(model_type: str, config: dict[str, Any], layer: int) -> int | None:
    by_type = model_type in _WINDOW_BY_LAYER_TYPE and config["layer_types"][layer] == "sliding_attention"
    return config.get("sliding_window") if by_type or model_type in _WINDOW_ON_EVERY_LAYER else None


def _lengths(config: dict[str, Any]) -> tuple[int, int]:
    """The context, and the length past which the rotary embedding switches on a batch's longest row."""
    context = causal_up_to = declared = config["max_position_embeddings"]
    rope = config.get("rope_parameters") or {}
    for scheme in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if scheme.get("rope_type") == "longrope":
            causal_up_to = min(causal_up_to, scheme["original_max_position_embeddings"])
        elif scheme.get("rope_type") == "dynamic":
            context = int(declared * scheme["factor"])
        elif scheme.get("rope_type") == "yarn":
            context = max(declared, int(scheme["original_max_position_embeddings"] * (scheme["factor"] or 1)))
            causal_up_to = context
    is_bidirectional = config.get("use_bidirectional_attention") or not config.get("is_causal", True)
    return context, 0 if is_bidirectional else causal_up_to
