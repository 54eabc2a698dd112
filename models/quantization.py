"""What a config's `quantization_config` means for the weights that an engine reads directly, and for gradients."""

import re
from typing import NamedTuple

from tracelang.errors import TracelangError, refusal
from tracelang.models.families import Config

# transformers loads these as ordinary weights if the config says `dequantize`.
_CAN_DEQUANTIZE = ("fp8", "compressed-tensors", "mxfp4", "metal")
# transformers can train through these. Other methods' kernels may silently drop part of a gradient.
_DIFFERENTIABLE = ("aqlm", "awq", "bitsandbytes", "eetq", "fp8", "gptq", "hqq", "quanto", "sinq")
# These never quantize the head by default, whatever modules the config lists as exempt.
_SPARE_THE_HEAD = ("awq", "gptq")
# These leave the head unquantized only if the config has no such list.
_SPARE_THE_HEAD_BY_DEFAULT = (
    *("bitnet", "bitsandbytes", "eetq", "fbgemm_fp8", "fp8", "higgs", "metal", "mxfp4", "mxfp8", "nvfp4"),
    *("quanto", "spqr", "torchao", "vptq"),
)
_LISTS_OF_SPARED = (
    *("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "exclude", "skip_modules"),
    "linear_weights_not_to_quantize",
)
_HEAD = re.compile(r"(lm_head|embed_out)(\.weight|\.\*|\$)?$")


class Quantization(NamedTuple):
    method: str
    # Whether the `weight` of these layers may be something other than the matrix that they apply.
    projections: bool
    head: bool

    @property
    def differentiable(self) -> bool:
        return self.method in _DIFFERENTIABLE

    @property
    def on_every_device(self) -> bool:
        """False for FP8, which transformers loads as ordinary weights on some devices. Only the engine can tell."""
        return self.method != "fp8"

    def refuse(self, need: str, instead: str = "") -> TracelangError:
        """Builds a refusal. `need` says what was asked for, and what that needs of the model."""
        way_out = "Use a checkpoint that is not quantized"
        if self.method in _CAN_DEQUANTIZE:
            way_out += ', or add `"dequantize": true` to the `quantization_config` in a copy of its config.json'
        message = f"{need}, and this model is quantized ({self.method})."
        return refusal("unsupported", message, f"{way_out}. {instead}".strip(), quantization=self.method)


def quantization_of(*configs: Config, projects_out: bool = False) -> Quantization | None:
    """Reads the first `quantization_config` found. With `projects_out`, the head includes an ordinary linear layer."""
    settings = next((own for config in configs if isinstance(own := config.get("quantization_config"), dict)), None)
    if not settings:
        return None
    is_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    named = settings.get("quant_method") or "an unnamed method"
    method = "bitsandbytes" if is_bitsandbytes else str(getattr(named, "value", named))
    if settings.get("dequantize") and method in _CAN_DEQUANTIZE:
        return None
    found = Quantization(method, projections=True, head=projects_out or not _spares_the_head(method, settings))
    return found._replace(projections=found.on_every_device)


def _spares_the_head(method: str, settings: Config) -> bool:
    """Tells whether the config shows that the head is not quantized."""
    if settings.get("lm_head") or settings.get("include_input_output_embeddings"):
        return False
    lists = [own for name in _LISTS_OF_SPARED if isinstance(own := settings.get(name), list)]
    is_listed = any(_HEAD.search(str(entry)) for own in lists for entry in own)
    return is_listed or method in _SPARE_THE_HEAD or (not lists and method in _SPARE_THE_HEAD_BY_DEFAULT)
