"""Matches a call's arguments to a function's parameters."""

import inspect
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from tracelang.compiler.frontend.base.values import Builtin, Closure
from tracelang.errors import TracelangError, counted, refusal, suggest


class Signature(NamedTuple):
    text: str
    positional: tuple[str, ...]
    names: tuple[str, ...]
    required: tuple[str, ...]
    any_positional: bool = False
    any_named: bool = False


def signature_of(function: Builtin | Closure) -> Signature:
    if isinstance(function, Builtin):
        return _builtin_signature(function)
    names = tuple(parameter.name.name for parameter in function.definition.parameters)
    shown = ", ".join(f"{name}=…" if name in function.defaults else name for name in names)
    return Signature(f"{function.name}({shown})", names, names, tuple(n for n in names if n not in function.defaults))


@cache
def _builtin_signature(function: Builtin) -> Signature:
    parameters = list(inspect.signature(function.function).parameters.values())[1:]  # the first is the context
    kinds = {parameter.kind for parameter in parameters}
    plain = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return Signature(
        f"{function.name}({', '.join(map(_shown, parameters))})",
        tuple(each.name for each in plain if each.kind == each.POSITIONAL_OR_KEYWORD),
        tuple(each.name for each in plain),
        tuple(each.name for each in plain if each.default is each.empty),
        inspect.Parameter.VAR_POSITIONAL in kinds,
        inspect.Parameter.VAR_KEYWORD in kinds,
    )


def _shown(parameter: inspect.Parameter) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "…" if parameter.kind == parameter.VAR_POSITIONAL else "name=…"
    default = parameter.default
    if default is parameter.empty:
        return parameter.name + "=" * (parameter.kind == parameter.KEYWORD_ONLY)
    written = f'"{default}"' if isinstance(default, str) else "" if default is None else str(default).lower()
    return f"{parameter.name}={written}"


def check_call(signature: Signature, positional: Sequence[object], named: dict[str, object]) -> dict[str, object]:
    """Refuses a call that does not fit the signature. Returns the arguments by name."""
    if len(positional) > len(signature.positional) and not signature.any_positional:
        most = counted(len(signature.positional), "argument")
        raise _bad_call(signature, f"takes at most {most} without a name, and is given {len(positional)}.")
    bound = dict(zip(signature.positional, positional))
    for key in named:
        if key in bound:
            raise _bad_call(signature, f"is given `{key}` twice.")
        if key not in signature.names and not signature.any_named:
            raise _bad_call(
                signature, f"has no argument `{key}`.", suggest(key, signature.names, f"Call it as `{signature.text}`.")
            )
    for key in signature.required:
        if key not in bound and key not in named:
            raise _bad_call(
                signature, f"needs `{key}`.", "Anything random takes a seed: add `seed=0`." if key == "seed" else None
            )
    return bound | named


@lru_cache(maxsize=1024)
def check_builtin_call(function: Builtin, positional_count: int, *names: str) -> None:
    check_call(signature_of(function), [None] * positional_count, dict.fromkeys(names))


def _bad_call(signature: Signature, fault: str, remedy: str | None = None) -> TracelangError:
    name = signature.text.partition("(")[0]
    return refusal("bad_call", f"`{name}` {fault}", remedy or f"Call it as `{signature.text}`.")
