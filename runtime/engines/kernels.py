"""Faster kernels for the same functions, lent to a model that we loaded ourselves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation")  # each spells out, in several passes, what torch does in one


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The BLAS that torch calls is Intel's. On other CPUs oneDNN is twice as fast; on theirs, only on rows in order."""
    if not weight.is_contiguous() and _is_intel():
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


@cache
def _is_intel() -> bool:
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "Intel" in str(capabilities.get("cpu_name"))


@cache
def _onednn_agrees() -> bool:
    """The call is private to torch, so it is tried once against the plain one."""
    numbers = torch.arange(24.0, device="cpu").sin()
    x, weight, bias = numbers[:8].reshape(1, 2, 4), numbers[8:20].reshape(3, 4), numbers[20:23]
    try:
        found = [product(x, own, bias) for own in (weight, weight.T.contiguous().T)]
    except (AttributeError, RuntimeError):
        return False
    return all(torch.allclose(each, torch.nn.functional.linear(x, weight, bias), atol=1e-5) for each in found)


class _FrozenLinear(torch.autograd.Function):
    """The weights are constants, so only the input gets a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient.contiguous(), ctx.weight.T, None), None, None


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], len(weight))
    flat = x.reshape(-1, x.shape[-1]).contiguous()
    result: Tensor = _FrozenLinear.apply(flat, weight, bias) if x.requires_grad else product(flat, weight, bias)  # type: ignore[no-untyped-call]
    return result.reshape(*x.shape[:-1], -1)


def _kernel_for(module: Any) -> Any:
    name = type(module).__name__
    if name in _TANH_GELUS:
        return partial(torch.nn.functional.gelu, approximate="tanh")
    if type(module) is not torch.nn.Linear and name != "Conv1D":
        return None
    weight = module.weight if name == "Linear" else module.weight.T
    fits = weight.device.type == "cpu" and weight.dtype == torch.float32 and _onednn_agrees()
    return partial(_linear, weight, module.bias) if fits else None


@contextmanager
def faster_kernels(model: Any) -> Iterator[None]:
    with ExitStack() as restore:
        # In half precision, a kernel that rounds less would no longer give the model's own numbers.
        for module in model.modules() if model.dtype == torch.float32 else ():
            kernel = None if "forward" in vars(module) else _kernel_for(module)
            if kernel is not None:
                module.forward = kernel
                restore.callback(delattr, module, "forward")
        yield
