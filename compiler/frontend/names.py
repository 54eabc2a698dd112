"""Checks names before evaluation, so that a mistake in an untaken branch or an uncalled function is found."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tracelang.errors import Diagnostic, Span, refusal, suggest, warning
from tracelang.grammar import syntax as s

_PYTHON_WORDS = {"True": "Write `true`.", "False": "Write `false`.", "None": "Leave the argument out."}
_NO_SORTING = (
    'Nothing sorts values here. `top(x, k, over="…")` marks the k largest, and `argmax` names the largest. '
    "For their order, save them as a table and sort that."
)
# Remedies for other languages' functions. The nearest built-in name would mislead, as `sqrt` would for `sort`.
_FOREIGN_FUNCTIONS = dict.fromkeys(("sort", "sorted", "argsort", "topk", "top_k"), _NO_SORTING) | {
    "argmin": "Write `argmax(-x)`.",
    "avg": "Write `mean(x)`.",
    "average": "Write `mean(x)`.",
    "median": "There is no median here. Save the values as a table, and take it there.",
    "count": "Write `sum(condition)`, or `len(items)`.",
    "filter": "Write `where(x, condition)`, or for a list, `[item for item in items if condition]`.",
    "map": "Write `[f(item) for item in items]`.",
    "pow": "Write `x ** y`.",
    "log2": "Write `log(x) / log(2)`.",
    "log10": "Write `log(x) / log(10)`.",
    "print": 'Write `save x to "x.json"`.',
}
# Each suggestion compares a name with all those that are bound. Past this many comparisons, no more are offered.
_MOST_COMPARED = 100_000


@dataclass
class _Scope:
    parent: _Scope | None
    bound: dict[str, Span] = field(default_factory=dict)
    unused: dict[str, Span] = field(default_factory=dict)

    def chain(self) -> Iterable[_Scope]:
        scope: _Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


class Mention(NamedTuple):
    """One occurrence of a name, with the spans of the bindings that it could mean, nearest first."""

    name: s.Name
    bindings: tuple[Span, ...]
    after_dot_of: s.Expression | None = None


class NameChecker:
    def __init__(self, builtins: Collection[str]):
        self.builtins = builtins
        self.errors: list[Diagnostic] = []
        self.mentions: list[Mention] = []
        self.in_doubt: set[str] = set()  # a statement that does not parse may have bound these
        self._scopes: list[_Scope] = []
        self._top = self._inside(None)
        self._defining: list[str] = []
        self._compared = 0

    def check(self, statement: s.Statement) -> bool:
        """Checks a statement, and tells whether it has no errors. Its names are bound either way."""
        before = len(self.errors)
        self._visit(statement, self._top)
        return len(self.errors) == before

    def unused(self) -> list[Diagnostic]:
        remedy = "Use it, remove it, or start its name with `_`."
        return [
            warning("unused_binding", f"`{name}` is never used.", remedy, span).diagnostic
            for scope in self._scopes
            for name, span in scope.unused.items()
        ]

    def _inside(self, parent: _Scope | None, *given: str) -> _Scope:
        self._scopes.append(_Scope(parent, dict.fromkeys(given, Span("", 1, 1, 1, 1))))
        return self._scopes[-1]

    def _bind(self, names: Iterable[s.Name], scope: _Scope, must_use: bool = True) -> None:
        for name in names:
            if name.name in scope.bound and name.name != "_":
                message = f"`{name.name}` is already bound, on line {scope.bound[name.name].line}."
                remedy = "A name is bound once: give this one another."
                self.errors.append(refusal("duplicate_name", message, remedy, name.span).diagnostic)
            scope.bound[name.name] = name.span
            self.mentions.append(Mention(name, (name.span,)))
            if must_use and not name.name.startswith("_"):
                scope.unused[name.name] = name.span

    def _use(self, name: s.Name, scope: _Scope, called: bool = False) -> None:
        owner = next((each for each in scope.chain() if name.name in each.bound), None)
        self.mentions.append(Mention(name, (owner.bound[name.name],) if owner else ()))
        if owner is not None:
            owner.unused.pop(name.name, None)
            return
        if name.name in self.builtins or name.name in self.in_doubt:
            return
        if name.name in ("it", "this"):
            where = "on the right of `<-`" if name.name == "it" else "in the block after `run(…)`"
            error = refusal(
                "write_order", f"`{name.name}` exists only {where}.", "To use it in a function, pass it in."
            )
        elif name.name in self._defining:
            error = refusal("recursion", f"`{name.name}` calls itself.", "There is no recursion: use a `for`.")
        else:
            remedy = (_FOREIGN_FUNCTIONS if called else _PYTHON_WORDS).get(name.name) or self._nearest(name.name, scope)
            error = refusal("unknown_name", f"`{name.name}` is not bound here.", remedy, name=name.name)
        error.span = name.span
        self.errors.append(error.diagnostic)

    def _nearest(self, name: str, scope: _Scope) -> str:
        otherwise = "Bind it above this line."
        if self._compared > _MOST_COMPARED:
            return otherwise
        known = [*self.builtins, *(each for outer in scope.chain() for each in outer.bound)]
        self._compared += len(known)
        return suggest(name, known, otherwise)

    def _visit(self, node: object, scope: _Scope) -> None:
        match node:
            case s.Name():
                self._use(node, scope)
            case s.Literal() | str() | None:  # early, since a huge document is mostly these
                pass
            case tuple() | list():
                for child in node:
                    self._visit(child, scope)
            case s.Argument(value=value) | s.Unary(operand=value):
                self._visit(value, scope)
            case s.Attribute(target=target, name=name):
                self._visit(target, scope)
                owners = [outer for outer in scope.chain() if name.name in outer.bound]
                self.mentions.append(Mention(name, tuple(owner.bound[name.name] for owner in owners), target))
                for owner in owners:  # `r.site` may be a use of the place `site`
                    owner.unused.pop(name.name, None)
            case s.Binding(pattern=pattern, value=value) | s.Sweep(pattern=pattern, items=value):
                self._visit(value, scope)
                self._bind(s.names_in(pattern), scope, must_use=isinstance(pattern, s.Name))
            case s.Import(names=names):
                self._bind(names, scope)
            case s.Unparsed(names=names, words=words):
                self.in_doubt |= {word for word in words if word not in self.builtins}
                self._bind({name.name: name for name in names if name.name not in scope.bound}.values(), scope, False)
            case s.Function():
                self._visit([parameter.default for parameter in node.parameters], scope)
                inner = self._inside(scope)
                self._bind((parameter.name for parameter in node.parameters), inner, must_use=False)
                self._defining.append(node.name.name)
                self._visit([*node.body, node.result], inner)
                self._defining.pop()
                self._bind([node.name], scope)
            case s.Comprehension(item=item, clauses=clauses):
                for clause in clauses:
                    self._visit(clause.value, scope)
                    scope = self._inside(scope)
                    self._bind(s.names_in(clause.pattern) if clause.pattern else (), scope, must_use=False)
                self._visit(item, scope)
            case s.Call(function=function, arguments=arguments, block=block):
                if isinstance(function, s.Name):
                    self._use(function, scope, called=True)
                else:
                    self._visit(function, scope)
                self._visit(arguments, scope)
                self._visit(block, self._inside(scope, "this") if block else scope)
            case s.Write(place=place, value=value):
                self._visit(place, scope)
                self._visit(value, self._inside(scope, "it"))
            case s.For(pattern=pattern, items=items, body=body):
                self._visit(items, scope)
                inner = self._inside(scope)
                self._bind(s.names_in(pattern), inner, must_use=False)
                self._visit(body, inner)
            case s.If(condition=condition, then=then, otherwise=otherwise):
                self._visit(condition, scope)
                self._visit(then, self._inside(scope))
                self._visit(otherwise, self._inside(scope))
            case s.Model():
                pass
            case s.Syntax():
                self._visit(node.contents(), scope)
