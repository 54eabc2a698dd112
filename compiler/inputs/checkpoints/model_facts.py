"""Reads a checkpoint's config and tokenizer, and refuses a model that the engine cannot run."""

import json

from tracelang.compiler.inputs.checkpoints.ask_transformers import describe
from tracelang.compiler.inputs.checkpoints.files import Checkpoint
from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.errors import refusal
from tracelang.models.facts import ModelFacts, facts_of
from tracelang.models.families import FAMILIES, TITLES, Config, integer

_SHAPE = ("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size")


def read_model(checkpoint: Checkpoint, engine: str = "hooks") -> tuple[ModelFacts, Tokenizer]:
    model_type, stored = _stored_config(checkpoint, engine)
    answer = describe(checkpoint)
    config = answer["config"]
    if model_type == "mistral":  # transformers may load it as another class
        model_type = config["model_type"]
    is_encoder_decoder = model_type not in FAMILIES and config.get("is_encoder_decoder")
    if is_encoder_decoder or not all(integer(config, name) for name in _SHAPE):
        message = f"The config of `{checkpoint.key}` is not that of a decoder-only transformer."
        raise refusal("unsupported_model", message, "Use a language model that nnterp supports.")
    return facts_of(model_type, config, stored), Tokenizer(answer)


def _stored_config(checkpoint: Checkpoint, engine: str) -> tuple[str, Config]:
    """Returns the `model_type` in config.json, and the whole file."""
    try:
        stored = json.loads((checkpoint.folder / "config.json").read_bytes())
        model_type = stored["model_type"]
    except (OSError, ValueError, KeyError, TypeError):
        message = f"`{checkpoint.key}` has no readable config.json with a `model_type`."
        raise refusal("bad_checkpoint", message, "Name a checkpoint that transformers saved.") from None
    if not isinstance(model_type, str) or (model_type not in FAMILIES and engine != "nnterp"):
        message = f"`{checkpoint.key}` is a `{model_type}` model, and Tracelang does not know its components."
        remedy = f"Try `--engine nnterp`, or use one of: {', '.join(TITLES)}."
        raise refusal("unsupported_model", message, remedy, known=TITLES)
    return model_type, stored
