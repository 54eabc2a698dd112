"""Loads a checkpoint's weights onto the device that `--device-map` names, and checks them against its config."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import safetensors
import torch
import transformers

from tracelang.errors import TracelangError, listing, refusal
from tracelang.runtime.core.halving import is_out_of_memory
from tracelang.runtime.engines.budgets import total_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# Tensors that older code stored and newer code computes, and scales that only a serving engine reads.
_LEFTOVER = re.compile(
    r"(^|\.)((attn|attention)\.(bias|causal_mask|embed_positions)|masked_bias|position_ids|_extra_state"
    r"|(original_)?inv_freq|(cos|sin)_cached|(q|k|v|kv|prob|input|output|activation)_scale)$"
)
# Parts that lie within the language model's own modules, and that no text passes through on its way to the logits.
_BESIDE = re.compile(
    r"(^|[._])(vision|visual|image|audio|speech|mm|multi_modal|resampler|mtp|crossattention|cross_attn)[._]"
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_FLOATS = {"F64": "fp64", "F32": "fp32", "BF16": "bf16", "F16": "fp16"}  # by safetensors' names
_INTEGER_BYTES = {"I64": 8, "U64": 8, "I32": 4, "U32": 4, "I16": 2, "U16": 2}  # other kinds take one byte at most

DeviceMap = str | int | dict[str, str | int]


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def stored_weights(files: Iterable[Path]) -> Counter[str]:
    """Counts a checkpoint's numbers of each dtype, from the files' headers. `load_model` refuses a damaged file."""
    counts = Counter[str]()
    for path in (each for each in files if each.suffix == ".safetensors"):
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return counts


def half_precision(weights: Counter[str]) -> str | None:
    """Returns "bf16" or "fp16" if that is the commonest dtype of the stored weights."""
    return next((_FLOATS[kind] for kind, _ in weights.most_common(1) if kind in ("BF16", "F16")), None)


def exceeds_one_accelerator(weights: Counter[str], dtype: str) -> bool:
    """Tells whether the loaded weights would be larger than the device's memory. Quantized ones keep their size."""
    sizes = _INTEGER_BYTES | dict.fromkeys(_FLOATS, DTYPES[dtype].itemsize)
    device = accelerator()
    return device is not None and sum(n * sizes.get(kind, 1) for kind, n in weights.items()) > total_memory(device)


def offloaded_to(model: torch.nn.Module) -> list[str]:
    """Names the places other than accelerators that hold a model's weights."""
    # accelerate records its map only if it has several devices. It leaves offloaded weights on the "meta" device.
    places = getattr(model, "hf_device_map", {}).values() or [each.device.type for each in model.parameters()]
    return [name for place, name in {"cpu": "the CPU", "disk": "disk"}.items() if place in places]


def resolve_device_map(name: str | None) -> DeviceMap:
    """Checks `--device-map`: a device, one of accelerate's strategies, or a JSON map from modules to devices."""
    if name is None:
        return str(accelerator() or "cpu")
    if name in STRATEGIES:
        return name
    try:
        chosen: DeviceMap = json.loads(name) if name.startswith("{") or name.isdigit() else name
        for device in chosen.values() if isinstance(chosen, dict) else [chosen]:
            if device != "disk" or not isinstance(chosen, dict):
                torch.zeros(1, device=device).item()
    except Exception as error:  # each backend raises its own kind of error
        remedy = f"Name a device that this machine has, such as cpu, cuda:0 or mps, or one of: {', '.join(STRATEGIES)}."
        raise refusal("bad_device", f"`--device-map {name}` cannot be used here.", remedy) from error
    return chosen


def load_model(folder: Path, key: str, dtype: str, device_map: DeviceMap) -> transformers.PreTrainedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=DTYPES[dtype],
            device_map=None if device_map == "cpu" else device_map,  # None avoids importing accelerate
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
        )
    except Exception as error:  # a damaged checkpoint can fail in any way
        if is_out_of_memory(error):
            remedy = 'Use `dtype="bf16"`, `--device-map auto`, or a smaller model.'
            raise refusal("out_of_memory", f"`{key}` does not fit in memory.", remedy) from error
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if isinstance(error, ImportError):  # as for most kinds of quantization
            remedy = "Install what it needs, or use a checkpoint that is not quantized."
            raise refusal("bad_checkpoint", f"Cannot load the weights of `{key}`: {cause}", remedy) from error
        raise _damaged(key, cause) from error
    if report["missing_keys"]:  # transformers would fill these with random numbers
        raise _damaged(key, f"it lacks {listing(sorted(report['missing_keys']), 3)}.")
    if report["mismatched_keys"]:
        name, stored, described = min(report["mismatched_keys"])
        message = f"In `{key}`, `{name}` has the shape {tuple(stored)}, and the config describes {tuple(described)}."
        raise refusal("bad_checkpoint", message, "Use the config.json that was saved with these weights.")
    if unused := _needed_but_unused(model, report["unexpected_keys"], folder):
        message = f"The model that the config of `{key}` describes would ignore its {listing(unused, 3)}."
        remedy = (
            "Use the config.json that was saved with these weights, with its `quantization_config` if they are "
            "quantized. If you do mean to run without these tensors, remove them from the files."
        )
        raise refusal("bad_checkpoint", message, remedy, unused=unused)
    model.loaded_by_tracelang = True  # nobody else holds it, so we may replace its kernels
    return model


def _damaged(key: str, cause: str) -> TracelangError:
    remedy = "Download it again, or save the whole language model with `save_pretrained`."
    return refusal("bad_checkpoint", f"Cannot load the weights of `{key}`: {cause}", remedy)


def _needed_but_unused(model: transformers.PreTrainedModel, unexpected: Iterable[str], folder: Path) -> list[str]:
    """Returns the tensors that transformers did not load, and that the language model's numbers depend on.

    Examples are a layer past the config's last, a quantized weight's scale, and a bias that the config leaves out.
    A value head or a vision tower does not count. A stored name may start at the whole model or at its trunk.
    """
    parts = {name for root in (model, model.base_model) for name, _ in root.named_children()}
    inside = [name for name in unexpected if name.partition(".")[0] in parts or ".lora_" in name]
    suspects = [
        name for name in inside if not (_LEFTOVER.search(name) or _BESIDE.search(name) or _is_draft_layer(model, name))
    ]
    return sorted(set(suspects) - _redundant(model, folder, suspects))


def _is_draft_layer(model: transformers.PreTrainedModel, name: str) -> bool:
    """Tells whether a tensor is in a layer for multi-token prediction. Those are stored after the model's own."""
    config, layer = model.config, _LAYER.search(name)
    extra = getattr(config, "num_nextn_predict_layers", None) or 0
    return layer is not None and 0 <= int(layer[1]) - getattr(config, "num_hidden_layers", 0) < extra


def _redundant(model: transformers.PreTrainedModel, folder: Path, names: list[str]) -> set[str]:
    """Finds harmless extras: a bias of zeros for a layer that has none, or a tied head under another name."""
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
