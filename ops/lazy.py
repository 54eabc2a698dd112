"""Two modules that the ops import only when they first use them.

Checking a document calls an op's type rule, and must not import torch. An NDIF server calls its kernel, and is not sent
the compiler's types.
"""

import importlib
from typing import TYPE_CHECKING


class _LazyModule:
    def __init__(self, name: str):
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        vars(self)[attribute] = getattr(importlib.import_module(self._name), attribute)
        return vars(self)[attribute]


if TYPE_CHECKING:
    import torch

    from tracelang.ir import shapes
else:
    torch, shapes = _LazyModule("torch"), _LazyModule("tracelang.ir.shapes")

__all__ = ["shapes", "torch"]
