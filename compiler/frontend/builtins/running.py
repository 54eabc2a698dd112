"""`run`, and the built-ins that this version refuses by name."""

from typing import Any

from tracelang.compiler.frontend.builtins.registry import CONSTANTS, Constant, builtin
from tracelang.compiler.frontend.context import Context
from tracelang.compiler.frontend.runs import start_run
from tracelang.compiler.frontend.values import RunValue
from tracelang.errors import refusal


def _refuse(name: str) -> Any:
    raise refusal("unsupported", f"`{name}` is not in this version.", "Do without it.")


@builtin("Runs")
def run(ctx: Context, prompts: Any, *, unresolved: Any = None, **options: Any) -> RunValue:
    """The model on some prompts, or another run again. A block of writes may follow."""
    for name in options:
        _refuse(f"{name}=")
    return start_run(ctx, prompts, unresolved)


for _name in [
    "generated",
    "answer",
    "grad",
    "subspace",
    "gate",
    "pca",
    "span",
    "affine",
    "sae",
    "linear",
    "load",
    "param",
    "encode",
    "decode",
    "fit",
    "history",
    "answer_logprob",
    "answer_match",
    "contains",
    "starts_with",
]:
    CONSTANTS[_name] = Constant("Not in this version.", lambda _, name=_name: _refuse(name))  # type: ignore[misc]
