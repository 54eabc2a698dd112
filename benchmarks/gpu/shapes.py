"""The benchmark's models and rows. All are random, so nothing is downloaded."""

import json
import random
from typing import NamedTuple

import tokenizers
import torch
import transformers
from tools import DEVICE

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
LENGTH, DIFFERING_TOKEN = 15, 10  # as in the prompts for indirect object identification


class Shape(NamedTuple):
    model_type: str
    config: dict
    dtype: str


def _llama(layers, width, heads, kv_heads, neurons, vocabulary):
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return dict(zip(names, (layers, width, heads, kv_heads, neurons)), vocab_size=vocabulary)


SHAPES = {
    "gpt2": Shape("gpt2", {}, "bf16"),
    "llama_8b": Shape("llama", _llama(32, 4096, 32, 8, 14336, 128256), "bf16"),
    # Rounding in bf16 could hide a wrong result, so the tools are held to agree on these, in fp32.
    "small_gpt2": Shape("gpt2", {"n_layer": 12, "n_embd": 32, "n_head": 2, "vocab_size": 512}, "fp32"),
    "small_llama": Shape("llama", _llama(12, 32, 4, 2, 64, 512), "fp32"),
}


def pairs(count):
    """The prompts of a pair differ in one token. Different pairs share nothing."""
    generator, rows = random.Random(0), []
    for row in range(count):
        first, other, answer, wrong, *rest = row, *generator.sample(range(256, 512), LENGTH + 2)
        clean = [first, *rest]
        corrupt = [other if at == DIFFERING_TOKEN else token for at, token in enumerate(clean)]
        rows.append({"clean": clean, "corrupt": corrupt, "answer": answer, "wrong": wrong})
    return rows


def build(shape, folder):
    """Returns the model. Its config, a tokenizer and the tables go to the folder; its weights do not."""
    config = transformers.AutoConfig.for_model(shape.model_type, **shape.config, bos_token_id=None, eos_token_id=None)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[shape.dtype])
    generator = torch.Generator(DEVICE).manual_seed(0)
    for _, weight in sorted(model.requires_grad_(False).named_parameters()):
        if weight.dim() > 1:  # drawn here, so that every version of transformers gets the same ones
            weight.normal_(std=config.hidden_size**-0.5, generator=generator)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{at}": at for at in range(512)}, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0").save_pretrained(folder / "model")
    for count in (8, 32, 256):
        (folder / f"{count}_pairs.json").write_text(json.dumps(pairs(count)))
    return model.eval()
