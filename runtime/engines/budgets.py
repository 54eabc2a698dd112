"""Sizes the work that is given to a device at once, from its memory and the model's shape."""

from collections import Counter

import torch

from tracelang.ir.program import ModelSpec
from tracelang.runtime.core.schedule import Budget

_MOST_TOKENS = 32768  # a larger call is no faster
_BYTES_FOR_EACH_SCALE = 256 << 20  # eight times the values that a CPU holds, which leaves room for their temporaries


def total_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    total: int = torch.get_device_module(device).get_device_properties(device).total_memory
    return total


def device_names(model: torch.nn.Module) -> list[str]:
    """The kinds of device that hold the weights, such as "cpu" or "NVIDIA H100 80GB HBM3"."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    return sorted({torch.cuda.get_device_name(each) if each.type == "cuda" else each.type for each in devices})


def budget_for(model: torch.nn.Module, spec: ModelSpec, batch_size: int | None) -> Budget:
    """It counts from a device's total memory, never from what is free, so that rounding is the same each time."""
    weights = Counter[torch.device]()
    for parameter in model.parameters():
        weights[parameter.device] += parameter.nbytes
    spare = [total_memory(device) - taken for device, taken in weights.items() if device.type not in ("cpu", "meta")]
    return budget_within(min(spare), spec, batch_size) if spare else Budget(rows=batch_size)


def budget_within(spare: int, spec: ModelSpec, batch_size: int | None) -> Budget:
    """`spare` is the bytes that the weights leave. The costs are estimates: a batch that does not fit is halved."""
    size = 4 if spec.dtype == "fp32" else 2
    in_a_block = size * (4 * spec.d_mlp + 16 * spec.d_model)
    for_backward = size * spec.layers * (3 * spec.d_mlp + 8 * spec.d_model)
    cached = size * spec.layers * 2 * spec.d_keys
    return Budget(
        tokens=max(1, min(_MOST_TOKENS, spare // 4 // in_a_block)),
        rows=batch_size,
        backward_tokens=max(1, spare // 2 // for_backward),
        cached_tokens=max(1, spare // 3 // cached),
        scale=max(1, spare // _BYTES_FOR_EACH_SCALE),
    )
