"""What there is to say about a name, from the one place where it is declared."""

import inspect
from typing import NamedTuple

from tracelang.compiler.frontend.builtins import BUILTINS, CONSTANTS
from tracelang.compiler.frontend.calls import signature_of
from tracelang.grammar import syntax as s
from tracelang.lsp.symbols import Symbol
from tracelang.models.components import COMPONENTS


class Entry(NamedTuple):
    heading: str
    meaning: str
    parameters: tuple[str, ...] | None = None  # of a function, as the heading writes them
    keywords: tuple[str, ...] = ()


def predefined(name: str) -> Entry | None:
    if name in COMPONENTS:
        own = COMPONENTS[name]
        takes = ["layer"] * (own.stage == "block") + [f"{own.heads}="] * bool(own.heads)
        takes += ["key=" if own.width == "key" else "unit="] * bool(own.width)
        return Entry(name + (f"[{', '.join(takes)}]" if takes else ""), own.meaning)
    if name in CONSTANTS:
        return Entry(name, CONSTANTS[name].meaning)
    if name not in BUILTINS:
        return None
    signature = signature_of(BUILTINS[name])
    parameters = tuple(filter(None, signature.text[len(name) + 1 : -1].split(", ")))
    return Entry(signature.text, inspect.getdoc(BUILTINS[name].function) or "", parameters, signature.names)


def declared(symbol: Symbol) -> Entry:
    """Its documentation is the comment just above it."""
    text, statement = symbol.outline.text, symbol.statement
    name = text.at(symbol.span)
    meaning = text.comment_above(statement.span.line) if statement else ""
    if not isinstance(statement, s.Function):
        return Entry(name, meaning)
    parameters = tuple(" ".join(text.at(each.span).split()) for each in statement.parameters)
    keywords = tuple(each.name.name for each in statement.parameters)
    return Entry(f"{name}({', '.join(parameters)})", meaning, parameters, keywords)
