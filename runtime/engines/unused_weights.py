"""Tells which of the tensors that transformers did not load show that it built another model than the one stored.

A tensor inside the language model does: a layer past the config's last, a quantized weight's scale, a bias or a norm
that the config leaves out. A tensor beside it, such as a value head or a vision tower, plays no part in its logits.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import safetensors
import torch
import transformers

# What older code stored and newer code computes, and what only a serving engine's own kernels read.
_LEFTOVER = re.compile(
    r"(^|\.)((attn|attention)\.(bias|causal_mask|embed_positions)|masked_bias|position_ids|_extra_state"
    r"|(original_)?inv_freq|(cos|sin)_cached|(q|k|v|kv|prob|input|output|activation)_scale)$"
)
# Parts that lie within the language model's own modules, and that no text passes through on its way to the logits.
_BESIDE = re.compile(
    r"(^|[._])(vision|visual|image|audio|speech|mm|multi_modal|resampler|mtp|crossattention|cross_attn)[._]"
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def needed_but_unused(model: transformers.PreTrainedModel, unexpected: Iterable[str], folder: Path) -> list[str]:
    """A checkpoint's names start at the whole model, or at its trunk."""
    parts = {name for root in (model, model.base_model) for name, _ in root.named_children()}
    inside = [name for name in unexpected if name.partition(".")[0] in parts or ".lora_" in name]
    suspects = [name for name in inside if not (_LEFTOVER.search(name) or _BESIDE.search(name) or _drafts(model, name))]
    return sorted(set(suspects) - _redundant(model, folder, suspects))


def _drafts(model: transformers.PreTrainedModel, name: str) -> bool:
    """Layers for multi-token prediction are stored after the model's own."""
    config, layer = model.config, _LAYER.search(name)
    extra = getattr(config, "num_nextn_predict_layers", None) or 0
    return layer is not None and 0 <= int(layer[1]) - getattr(config, "num_hidden_layers", 0) < extra


def _redundant(model: transformers.PreTrainedModel, folder: Path, names: list[str]) -> set[str]:
    """Some exporters write a bias of zeros for a layer that has none, or a tied head under a name of their own."""
    head = getattr(model.get_output_embeddings(), "weight", None)

    def is_redundant(file: safetensors.safe_open, name: str) -> bool:
        if name.endswith(".bias"):
            return not file.get_tensor(name).any()
        if head is None or head.is_meta or list(head.shape) != file.get_slice(name).get_shape():
            return False
        return torch.equal(file.get_tensor(name).to(head), head)

    found: dict[str, bool] = {}
    for path in folder.glob("model*.safetensors") if names else ():
        with safetensors.safe_open(path, "pt") as file:
            for name in set(names).intersection(file.keys()):
                found[name] = found.get(name, True) and is_redundant(file, name)
    return {name for name in found if found[name]}
