"""Imports nnsight and nnterp, without the changes that they make to a process, and fits them to each other.

nnterp 1.3 was written for nnsight 0.7, and NDIF takes only 0.8 clients.
"""

import logging
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, TypeVar

import torch
from torch.nn import Module

if TYPE_CHECKING:
    from nnsight import Envoy

T = TypeVar("T")


def import_nnsight() -> types.ModuleType:
    """Imports nnsight, and undoes its changes to the process. If the caller imported it first, they are kept."""
    if "nnsight" in sys.modules:
        return sys.modules["nnsight"]
    backward = torch.Tensor.backward
    import nnsight

    torch.Tensor.backward = backward  # type: ignore[method-assign]
    if nnsight.CONFIG.APP.PYMOUNT and hasattr(object, "save"):  # `.save` on every object breaks anyio
        nnsight._c.unmount("save")
    nnsight.CONFIG.APP.DEBUG = bool(os.environ.get("NNSIGHT_DEBUG"))  # a `-v` in sys.argv was not meant for it
    return sys.modules["nnsight"]


@cache
def _standardized_class() -> Callable[..., "Envoy"]:
    nnsight = import_nnsight()
    needs_bridge = metadata.version("nnterp").startswith("1.3.") and not hasattr(nnsight.intervention, "tracing")
    if needs_bridge:  # nnterp imports one type hint from a module that nnsight no longer has
        for name in ("nnsight.intervention.tracing", "nnsight.intervention.tracing.globals"):
            vars(sys.modules.setdefault(name, types.ModuleType(name)))["Object"] = nnsight.Object
    import nnterp

    class Standardized(nnterp.StandardizedTransformer):  # type: ignore[misc]
        if needs_bridge:
            _model = property(lambda self: self._module)

        def _wrap(self, module: Module, *args: object, **options: object) -> Module:
            """Keeps the model bare. nnsight would build a pipeline, which loads a tokenizer and may move the model."""
            return module

    return Standardized


@contextmanager
def standardized(model: Module) -> Iterator["Envoy"]:
    """Wraps a loaded model in nnterp's standard names, and afterwards removes what nnsight put into its modules."""
    wrap, logger = _standardized_class(), logging.getLogger("nnterp")
    with ExitStack() as restore:
        restore.callback(_put_back, model._modules, "generator", model._modules.get("generator"))
        for module in model.modules():
            for name in ("forward", "__nnsight__"):
                restore.callback(_put_back, vars(module), name, vars(module).get(name))
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            root = wrap(model, check_renaming=False)  # the engines check the numbers instead
        yield root


def _put_back(holder: MutableMapping[str, T], name: str, value: T | None) -> None:
    if value is None:
        holder.pop(name, None)
    else:
        holder[name] = value
