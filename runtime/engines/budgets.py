"""Sizes the work that is given to a device at once, from its memory and the model's shape."""

from collections import Counter

import torch

from tracelang.ir.program import ModelSpec
from tracelang.runtime.core.schedule import Budget

_MOST_TOKENS = 32768  # a larger call is no faster
_BYTES_FOR_EACH_SCALE = 256 << 20  # eight times a CPU's budget for values, which leaves room for temporaries


def total_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    total: int = torch.get_device_module(device).get_device_properties(device).total_memory
    return total


def device_names(model: torch.nn.Module) -> list[str]:
    """Names the kinds of device that hold the weights, such as "cpu" or "NVIDIA H100 80GB HBM3"."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    return sorted({torch.cuda.get_device_name(each) if each.type == "cuda" else each.type for each in devices})


def budget_for(model: torch.nn.Module, spec: ModelSpec, batch_size: int | None) -> Budget:
    """Sizes the budget by total memory, not free memory, so that batches and their rounding are the same each run."""
    weights = Counter[torch.device]()
    for parameter in model.parameters():
        weights[parameter.device] += parameter.nbytes
    spare = [total_memory(device) - taken for device, taken in weights.items() if device.type not in ("cpu", "meta")]
    return budget_within(min(spare), spec, batch_size) if spare else Budget(rows=batch_size)


def budget_within(spare: int, spec: ModelSpec, batch_size: int | None) -> Budget:
    """Sizes the budget for the `spare` bytes that the weights leave. A batch that still does not fit is halved."""
    size = 4 if spec.dtype == "fp32" else 2
    in_a_block = size * (4 * spec.d_mlp + 16 * spec.d_model)
    for_backward = size * spec.layers * (3 * spec.d_mlp + 8 * spec.d_model)
    cached = size * spec.layers * 2 * spec.d_keys
    return Budget(
        tokens=max(1, min(_MOST_TOKENS, spare // 4 // in_a_block)),
        rows=batch_size,
        backward_tokens=max(1, spare // 2 // for_backward),
        fit_tokens=max(1, spare // 2 // for_backward),
        cached_tokens=max(1, spare // 3 // cached),
        scale=max(1, spare // _BYTES_FOR_EACH_SCALE),
    )
