"""Tracelang: a language and compiler for causal experiments on language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for type checkers and editors. At run time, `__getattr__` imports each on first use
    from .api.replies import ExpectationFailed, Validation
    from .api.results import Results
    from .api.values import Value
    from .api.verbs import explain, run, validate
    from .driver.explain import Explanation

__version__ = "0.1.0"
__all__ = [
    "ExpectationFailed",
    "Explanation",
    "Results",
    "Validation",
    "Value",
    "__version__",
    "explain",
    "load_ipython_extension",
    "run",
    "unload_ipython_extension",
    "validate",
]

_HOMES = {
    "ExpectationFailed": "api.replies",
    "Explanation": "driver.explain",
    "Validation": "api.replies",
    "Results": "api.results",
    "Value": "api.values",
    "explain": "api.verbs",
    "run": "api.verbs",
    "validate": "api.verbs",
}


def __getattr__(name: str) -> Any:
    if name == "errors":
        return importlib.import_module(f"{__name__}.errors")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "errors"]


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext tracelang` calls."""
    importlib.import_module(f"{__name__}.api.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """What `%unload_ext tracelang` calls. It lets go of the model that `%%tl` kept."""
    importlib.import_module(f"{__name__}.api.notebook").unload(shell)
