"""The built-ins of the language. Importing a module declares its own."""

from tracelang.compiler.frontend.builtins import (  # noqa: F401
    data,
    featurizing,
    files,
    fitting,
    head,
    lists,
    mechanisms,
    metrics,
    pointwise,
    reductions,
    running,
)
from tracelang.compiler.frontend.builtins.registry import BUILTINS, CONSTANTS

__all__ = ["BUILTINS", "CONSTANTS"]
