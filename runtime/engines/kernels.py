"""Faster kernels for the same functions. They are used only on a model that Tracelang loaded itself."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tracelang.models.families import FAMILIES

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation")  # each makes a new tensor at every step of its formula
_RMS_NORMS = {family.norm_class for family in FAMILIES.values()}
_FEW_ROWS = 2  # with so few rows, a product is bound by reading the weights, which the BLAS does fastest
_MANY_OUTPUTS = 1 << 15  # as many as a vocabulary has
_MANY_ELEMENTS = 1 << 14  # enough to pay for several calls in place of one
_GELU_COEFFICIENTS = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)  # of x and x³ in 2u


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies a linear layer on the CPU, with oneDNN wherever that is faster than torch's BLAS."""
    if _onednn_is_faster(x, weight):
        return _onednn_product(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def _onednn_is_faster(x: Tensor, weight: Tensor) -> bool:
    """Decides by the kind of CPU and not by timing, so that a machine rounds in the same way at every run.

    The BLAS is Intel's. On Intel's CPUs, oneDNN wins only with contiguous weights. On others it is twice as fast,
    unless their widest instructions are AVX2. There it wins only for the head, and can be twice as slow elsewhere.
    """
    cpu = _capabilities()
    if "Intel" in str(cpu.get("cpu_name")):
        return weight.is_contiguous() and x.numel() > _FEW_ROWS * x.shape[-1]
    if cpu.get("avx2") and not cpu.get("avx512_f"):
        return weight.is_contiguous() and len(weight) >= _MANY_OUTPUTS
    return True


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def _tanh_gelu(x: Tensor) -> Tensor:
    """On a CPU, torch's tanh is much slower than its sigmoid, and (1 + tanh(u)) / 2 equals sigmoid(2u)."""
    if not x.is_cpu or x.requires_grad or x.numel() < _MANY_ELEMENTS:
        return torch.nn.functional.gelu(x, approximate="tanh")
    linear, cubic = _GELU_COEFFICIENTS
    return torch.addcmul(x.new_full((), linear), x, x, value=cubic).mul_(x).sigmoid_().mul_(x)


@cache
def _capabilities() -> Mapping[str, object]:
    found: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return found


@cache
def _onednn_agrees() -> bool:
    """Checks the oneDNN call against the plain one, since it is private to torch and may change."""
    numbers = 3 * torch.arange(24.0, device="cpu").sin()
    x, weight, bias = numbers[:8].reshape(1, 2, 4), numbers[8:20].reshape(3, 4), numbers[20:23]
    plain = torch.nn.functional.linear(x, weight, bias)
    try:
        found = [_onednn_product(x, own, bias) for own in (weight, weight.T.contiguous().T)]
    except (AttributeError, RuntimeError):
        return False
    return all(torch.allclose(each, plain, atol=1e-5) for each in found)


class _FrozenLinear(torch.autograd.Function):
    """A linear layer whose weights are constants, so that only its input gets a gradient."""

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
    multiply: Callable[..., Tensor] = _FrozenLinear.apply if x.requires_grad else product
    return multiply(x.contiguous(), weight, bias)


def _half_precision_rms_norm(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """Normalizes in fp32 and rounds before applying the gain, as the model's own norm does."""
    return weight * torch.rms_norm(x, weight.shape, None, epsilon)


def _kernel_for(module: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    name = type(module).__name__
    if dtype != torch.float32:  # a kernel that rounds less would no longer give the model's own numbers
        return partial(_half_precision_rms_norm, module.weight, module.variance_epsilon) if name in _RMS_NORMS else None
    if name in _TANH_GELUS:
        return _tanh_gelu
    if name in _RMS_NORMS:
        return partial(
            torch.rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon
        )
    if type(module) is not torch.nn.Linear and name != "Conv1D":
        return None
    weight = module.weight if name == "Linear" else module.weight.T
    fits = weight.device.type == "cpu" and weight.dtype == torch.float32 and _onednn_agrees()
    return partial(_linear, weight, module.bias) if fits else None


@contextmanager
def faster_kernels(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as restore:
        dtype = model.dtype
        for module in model.modules():
            kernel = None if "forward" in vars(module) else _kernel_for(module, dtype)
            if kernel is not None:
                module.forward = kernel
                restore.callback(delattr, module, "forward")
        yield
