"""Faster kernels for the same functions. They are used only on a model that Tracelang loaded itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tracelang.models.families import FAMILIES

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation")  # torch does in one pass what these do in several
_RMS_NORMS = {family.norm_class for family in FAMILIES.values()}
_FEW_ROWS = 2  # with so few rows, a product is bound by reading the weights, which the BLAS does fastest
_MANY_ELEMENTS = 1 << 19  # enough to pay for the code that oneDNN generates for each shape


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies a linear layer on the CPU, with oneDNN wherever that is faster than torch's BLAS.

    The BLAS is Intel's. On other CPUs oneDNN is twice as fast; on Intel's, it wins only with contiguous weights.
    """
    if _is_intel() and (not weight.is_contiguous() or x.numel() <= _FEW_ROWS * x.shape[-1]):
        return torch.nn.functional.linear(x, weight, bias)
    return _onednn_product(x, weight, bias)


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def _onednn_gelu(x: Tensor) -> Tensor:
    """Applies oneDNN's tanh GELU. torch offers it only after a convolution, so this convolves with ones first."""
    width = x.shape[-1]
    image, ones = x.reshape(1, -1, 1, width).permute(0, 3, 1, 2), x.new_ones(width, 1, 1, 1)
    convolve = torch.ops.mkldnn._convolution_pointwise
    found: Tensor = convolve(image, ones, None, [0, 0], [1, 1], [1, 1], width, "gelu", [], "tanh")
    return found.permute(0, 2, 3, 1).reshape(x.shape)


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.is_cpu and x.numel() >= _MANY_ELEMENTS and not x.requires_grad and _onednn_agrees():
        return _onednn_gelu(x)
    return torch.nn.functional.gelu(x, approximate="tanh")


@cache
def _is_intel() -> bool:
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return "Intel" in str(capabilities.get("cpu_name"))


@cache
def _onednn_agrees() -> bool:
    """Checks the oneDNN calls against the plain ones, since they are private to torch and may change."""
    numbers = 3 * torch.arange(24.0, device="cpu").sin()
    x, weight, bias = numbers[:8].reshape(1, 2, 4), numbers[8:20].reshape(3, 4), numbers[20:23]
    plain = torch.nn.functional.linear(x, weight, bias)
    try:
        pairs = [(_onednn_product(x, own, bias), plain) for own in (weight, weight.T.contiguous().T)]
        pairs.append((_onednn_gelu(x), torch.nn.functional.gelu(x, approximate="tanh")))
    except (AttributeError, RuntimeError):
        return False
    return all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs)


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
