"""Loads a checkpoint's weights onto the device that `--device-map` names."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from tracelang.errors import TracelangError, listing, refusal
from tracelang.runtime.core.halving import is_out_of_memory
from tracelang.runtime.engines.unused_weights import needed_but_unused

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def resolve_device_map(name: str | None) -> Any:
    """A device, one of accelerate's strategies, or its JSON map from modules to devices."""
    if name is None:
        return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if name in _STRATEGIES:
        return name
    try:
        chosen = json.loads(name) if name.startswith("{") or name.isdigit() else name
        for device in chosen.values() if isinstance(chosen, dict) else [chosen]:
            if device != "disk" or not isinstance(chosen, dict):
                torch.zeros(1, device=device).item()
    except Exception as error:  # each backend says "not here" in its own way
        remedy = (
            f"Name a device that this machine has, such as cpu, cuda:0 or mps, or one of: {', '.join(_STRATEGIES)}."
        )
        raise refusal("bad_device", f"`--device-map {name}` cannot be used here.", remedy) from error
    return chosen


def load_model(folder: Path, key: str, dtype: str, device_map: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=DTYPES[dtype],
            device_map=None if device_map == "cpu" else device_map,  # which spares importing accelerate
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
    if unused := needed_but_unused(model, report["unexpected_keys"], folder):
        message = f"The model that the config of `{key}` describes would ignore its {listing(unused, 3)}."
        remedy = (
            "Use the config.json that was saved with these weights, with its `quantization_config` if they are "
            "quantized. If you do mean to run without these tensors, remove them from the files."
        )
        raise refusal("bad_checkpoint", message, remedy, unused=unused)
    model.loaded_by_tracelang = True  # nobody else holds it, so its kernels are ours to choose
    return model


def _damaged(key: str, cause: str) -> TracelangError:
    remedy = "Download it again, or save the whole language model with `save_pretrained`."
    return refusal("bad_checkpoint", f"Cannot load the weights of `{key}`: {cause}", remedy)
