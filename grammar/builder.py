"""The parse tree to the syntax tree."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tracelang import limits
from tracelang.errors import Span, refusal
from tracelang.grammar import syntax as s
from tracelang.grammar.scanner import Tokens
from tracelang.grammar.tables import Tree

_ARITHMETIC = ("+", "-", "*", "/", "//", "%")
_RULES_IN_A_LEVEL = 3  # a call's argument is three rules below the call
_DEEPEST = _RULES_IN_A_LEVEL * limits.NESTING.most


def build(tree: Tree, tokens: Tokens, file: str) -> Any:
    return _Builder(tokens, file).visit(tree, 0) if tokens.texts else ()


def _is(tree: Any, rule: str) -> bool:
    return type(tree) is tuple and tree[0] == rule


class _Builder:
    def __init__(self, tokens: Tokens, file: str):
        self.tokens, self.file = tokens, file
        self.texts, self.kinds = tokens.texts, tokens.kinds
        self.literals: dict[str, Any] = {}

    def span(self, tree: Tree) -> Span:
        first, last = (tree, tree) if isinstance(tree, int) else tree[1:3]
        return self.tokens.span(self.file, min(first, last), last)  # a rule may have matched nothing

    def visit(self, tree: Any, depth: int) -> Any:
        if depth > _DEEPEST and (type(tree) is tuple or self.kinds[tree] in ("NAME", "NUMBER", "STRING")):
            limits.NESTING.check(depth // _RULES_IN_A_LEVEL, self.span(tree))
        if type(tree) is int:
            kind, text = self.kinds[tree], self.texts[tree]
            if kind == "NAME":
                return s.Name(self.tokens.span(self.file, tree, tree), text)
            if kind != "NUMBER" and kind != "STRING":
                return text
            span = self.tokens.span(self.file, tree, tree)
            if text not in self.literals:
                self.literals[text] = _number(text, span) if kind == "NUMBER" else _string(text, span)
            return s.Literal(span, self.literals[text])
        rule = tree[0]
        if rule == "binary":
            return self.chain(tree, depth)
        if rule == "unary_op":
            operand = self.visit(tree[4], depth + 1)
            return s.Unary(self.tokens.span(self.file, tree[1], tree[2]), self.texts[tree[3]], operand)
        if rule == "argument" and len(tree) == 4 and (type(tree[3]) is int or tree[3][0] != "group"):
            value = self.visit(tree[3], depth + 1)
            return s.Argument(value.span, None, value)  # which saves making the same span again
        if rule == "comparator":
            return "not in" if len(tree) > 3 else self.texts[tree[1]]
        parts = [self.tokens.span(self.file, tree[1], tree[2])]
        for child in tree[3:]:
            parts.append(self.visit(child, depth + 1))
        return _NODES[rule](*parts)

    def chain(self, tree: Any, depth: int) -> s.Chain:
        span, rest = self.span(tree), []
        while type(tree) is tuple and tree[0] == "binary":
            _, _, _, tree, operator, right = tree
            if type(right) is int and self.texts[right].isdigit():
                self.refuse_position_arithmetic(tree, self.texts[operator], right)
            rest.append((self.texts[operator], self.visit(right, depth + 1)))
        return s.Chain(span, self.visit(tree, depth + 1), tuple(reversed(rest)))

    def refuse_position_arithmetic(self, left: Any, operator: str, right: int) -> None:
        while _is(left, "binary") and self.texts[left[-2]] in _ARITHMETIC:
            left = left[-1]
        if operator not in _ARITHMETIC or not _is(left, "binary") or self.texts[left[-2]] != "@":
            return
        position = left[-1]
        digits = position[-1] if _is(position, "unary_op") else position
        if operator not in "+-" and type(digits) is int and self.kinds[digits] == "NUMBER":
            return  # nobody writes `@ -1 * 2` for the position -2
        number, start, end = self.texts[right], self.span(position), self.span(right)
        raise refusal(
            "position_arithmetic",
            f"`{operator} {number}` here would change the activation, not the position.",
            f"To move the position, write `x @ (p {operator} {number})`. "
            f"To change the activation, write `(x @ p) {operator} {number}`.",
            start._replace(end_line=end.end_line, end_column=end.end_column),
        )


def _argument(span: Span, first: Any, value: Any = None) -> s.Argument:
    return s.Argument(span, None, first) if value is None else s.Argument(span, first.name, value)


def _slice(span: Span, *parts: Any) -> s.Slice:
    bounds: list[s.Expression | None] = [None]
    for part in parts:
        if type(part) is str:  # a colon
            bounds.append(None)
        else:
            bounds[-1] = part
    return s.Slice(span, tuple(bounds))


def _if_block(span: Span, condition: s.Expression, then: s.Block, otherwise: s.Block | s.If = ()) -> s.If:
    return s.If(span, condition, then, (otherwise,) if isinstance(otherwise, s.If) else otherwise)


def _function(span: Span, name: s.Name, parameters: tuple[s.Parameter, ...], body: Any) -> s.Function:
    *bindings, result = body if isinstance(body, tuple) else [body]
    return s.Function(span, name, parameters, tuple(bindings), result)


def _save(span: Span, *parts: Any) -> s.Save:
    paths = tuple(part for part in parts if isinstance(part, s.Literal))
    start = next(at for at, part in enumerate(parts) if part is paths[0])
    return s.Save(span, parts[:start], paths, _ordered(parts[start + len(paths) :]))


# For each rule of tl.lark, what its span and its children make.
_NODES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("document", "block", "body", "arguments", "parameters"), lambda _, *parts: parts),
    **dict.fromkeys(("tuple", "bare_tuple"), lambda span, *items: s.ListOf(span, items)),
    **dict.fromkeys(("argument", "option", "saved"), _argument),
    "lone_expression": lambda _, inner: inner,
    "group": lambda span, inner: replace(inner, span=span) if isinstance(inner, s.Chain) else inner,
    "true": lambda span: s.Literal(span, True),
    "false": lambda span: s.Literal(span, False),
    "comparison": lambda span, first, *rest: s.Comparison(span, first, tuple(zip(rest[::2], rest[1::2]))),
    "conditional": s.Conditional,
    "attribute": s.Attribute,
    "slice": _slice,
    "call": lambda span, function, arguments, block=None: s.Call(span, function, _ordered(arguments), block),
    "index": lambda span, target, *arguments: s.Index(span, target, _ordered(arguments)),
    "for_clause": lambda span, target, items: s.Clause(span, _pattern(target), items),
    "if_clause": lambda span, condition: s.Clause(span, None, condition),
    "comprehension": lambda span, item, *clauses: s.Comprehension(span, item, clauses),
    "binding": lambda span, target, value: s.Binding(span, _pattern(target), value),
    "write": s.Write,
    "for_block": lambda span, target, items, body: s.For(span, _pattern(target), items, body),
    "if_block": _if_block,
    "parameter": lambda span, name, default=None: s.Parameter(span, name, default),
    "function": _function,
    "model": lambda span, key, *options: s.Model(span, key.value, _ordered(options)),
    "sweep": lambda span, target, items: s.Sweep(span, _pattern(target), items),
    "import_": lambda span, source, *names: s.Import(span, source, names),
    "save": _save,
    "expect": s.Expect,
}


def _ordered(arguments: tuple[s.Argument, ...]) -> tuple[s.Argument, ...]:
    named: set[str] = set()
    for argument in arguments:
        if argument.name in named:
            raise refusal("bad_call", f"`{argument.name}=` is given twice.", "Remove one.", argument.span)
        if argument.name is not None:
            named.add(argument.name)
        elif named:
            message = "An argument without a name follows one with a name."
            raise refusal("syntax_error", message, "Move it forward, or name it.", argument.span)
    return arguments


def _pattern(target: s.Expression) -> s.Pattern:
    if isinstance(target, s.Name):
        return target
    if isinstance(target, s.ListOf):
        return s.Unpack(target.span, tuple(_pattern(item) for item in target.items))
    remedy = "Put a name before `=`. To write to a place inside `run(…) { }`, use `<-`."
    raise refusal("syntax_error", "Only names can be bound.", remedy, target.span)


def _string(text: str, span: Span) -> str:
    try:
        value: str = json.loads(text, strict=False)
        value.encode()
    except ValueError:
        remedy = "Use JSON's escapes: `\\n`, `\\t`, `\\\"`, `\\u00e9`, and `\\\\` for a backslash."
        raise refusal("syntax_error", "This string has an escape that is not valid.", remedy, span) from None
    return value


def _number(text: str, span: Span) -> int | float:
    if not text.replace("_", "").isdigit():
        if math.isinf(float(text)):
            raise refusal("bad_value", "This number is too large.", "Use one below 1e308.", span)
        return float(text)
    # int() itself rejects thousands of digits, and any forty of them are already past the limit.
    value = int(text.replace("_", "").lstrip("0")[:40] or "0")
    limits.INTEGER_BITS.check(value.bit_length(), span)
    return value
