"""Turns Lark's parse tree into the syntax tree."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tracelang import limits
from tracelang.errors import Span, refusal
from tracelang.grammar import syntax as s
from tracelang.grammar.lalr import MAX_TREE_DEPTH, RULES_PER_LEVEL
from tracelang.grammar.scanner import Tokens

if TYPE_CHECKING:
    from lark import ParseTree, Token

    Node = Token | ParseTree  # a `Token` is a `str`

_ARITHMETIC = ("+", "-", "*", "/", "//", "%")
_VALUE_TOKENS = ("NAME", "NUMBER", "STRING")
_RULES_WITH_OPERATORS = ("unary_op", "comparator", "slice")  # every other rule drops its keywords and symbols


def build(tree: ParseTree, tokens: Tokens, file: str) -> object:
    return _Builder(tokens, file).visit(tree, 0)


def _children(node: Node, rule: str) -> list[Node]:
    """Returns the node's children if it is a tree of this rule, and otherwise nothing."""
    return node.children if not isinstance(node, str) and node.data == rule else []


def _token_index(node: Node, side: int) -> int:
    """Returns the index of the node's first token if `side` is 0, or of its last if `side` is -1."""
    while not isinstance(node, str):
        node = node.children[side]
    return node.start_pos or 0


class _Builder:
    def __init__(self, tokens: Tokens, file: str):
        self.tokens, self.file = tokens, file

    def span(self, node: Node) -> Span:
        return self.tokens.span(self.file, _token_index(node, 0), _token_index(node, -1))

    def visit(self, node: Node, depth: int) -> object:
        limits.check_memory()
        if not isinstance(node, str) and not node.children:  # an empty document, or no arguments or parameters
            return ()
        if depth > MAX_TREE_DEPTH:
            limits.NESTING.check(depth // RULES_PER_LEVEL, self.span(node))
        if isinstance(node, str):
            text, span = str(node), self.span(node)
            if node.type == "NAME":
                return s.Name(span, text)
            return s.Literal(span, _number(text, span) if node.type == "NUMBER" else _string(text, span))
        if node.data == "binary":
            return self.chain(node, depth)
        parts = []
        for child in node.children:
            if not isinstance(child, str) or child.type in _VALUE_TOKENS:
                parts.append(self.visit(child, depth + 1))
            elif node.data in _RULES_WITH_OPERATORS:
                parts.append(str(child))
        return _NODES[node.data](self.span(node), *parts)

    def chain(self, node: Node, depth: int) -> object:
        """Flattens `a + b - c` with a loop, so that a long sum does not count as deep nesting."""
        span, rest = self.span(node), []
        while children := _children(node, "binary"):
            node, operator, right = children
            if isinstance(right, str) and right.isdigit():
                self.refuse_position_arithmetic(node, str(operator), right)
            rest.append((str(operator), self.visit(right, depth + 1)))
        return _NODES["binary"](span, self.visit(node, depth + 1), tuple(reversed(rest)))

    def refuse_position_arithmetic(self, left: Node, operator: str, number: Token) -> None:
        """Refuses `x @ p + 1`, which looks like `x @ (p + 1)` but would parse as `(x @ p) + 1`."""
        while (children := _children(left, "binary")) and children[1] in _ARITHMETIC:
            left = children[-1]
        if operator not in _ARITHMETIC or not children or children[1] != "@":
            return
        position = children[-1]
        unsigned = (_children(position, "unary_op") or [position])[-1]
        if operator not in "+-" and isinstance(unsigned, str) and unsigned.type == "NUMBER":
            return  # nobody writes `@ -1 * 2` for the position -2
        raise refusal(
            "position_arithmetic",
            f"`{operator} {number}` here would change the activation, not the position.",
            f"To move the position, write `x @ (p {operator} {number})`. "
            f"To change the activation, write `(x @ p) {operator} {number}`.",
            self.tokens.span(self.file, _token_index(position, 0), _token_index(number, -1)),
        )


def _argument(span: Span, first: s.Expression, value: s.Expression | None = None) -> s.Argument:
    if value is not None and isinstance(first, s.Name):
        return s.Argument(span, first.name, value)
    return s.Argument(span, None, first)


def _slice(span: Span, *parts: s.Expression | str) -> s.Slice:
    bounds: list[s.Expression | None] = [None]
    for part in parts:
        if isinstance(part, str):  # a colon
            bounds.append(None)
        else:
            bounds[-1] = part
    return s.Slice(span, tuple(bounds))


def _if_block(span: Span, condition: s.Expression, then: s.Block, otherwise: s.Block | s.If = ()) -> s.If:
    return s.If(span, condition, then, (otherwise,) if isinstance(otherwise, s.If) else otherwise)


def _function(
    span: Span,
    name: s.Name,
    parameters: tuple[s.Parameter, ...],
    body: s.Expression | tuple[tuple[s.Binding | s.Function, ...], s.Expression],
) -> s.Function:
    bindings, result = body if isinstance(body, tuple) else ((), body)
    return s.Function(span, name, parameters, bindings, result)


def _save(span: Span, *parts: s.Argument | s.Literal) -> s.Save:
    """Sorts the parts of `save values to paths options`."""
    paths = tuple(part for part in parts if isinstance(part, s.Literal))
    arguments, count = tuple(part for part in parts if isinstance(part, s.Argument)), parts.index(paths[0])
    return s.Save(span, arguments[:count], paths, _checked_arguments(arguments[count:]))


# For each rule of tl.lark, the function that makes its node from its span and its children.
_NODES: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("document", "block", "arguments", "parameters"), lambda _, *parts: parts),
    **dict.fromkeys(("tuple", "bare_tuple"), lambda span, *items: s.ListOf(span, items)),
    **dict.fromkeys(("argument", "option", "saved"), _argument),
    "lone_expression": lambda _, inner: inner,
    "group": lambda span, inner: replace(inner, span=span) if isinstance(inner, s.Chain) else inner,
    "true": lambda span: s.Literal(span, True),
    "false": lambda span: s.Literal(span, False),
    "comparison": lambda span, first, *rest: s.Comparison(span, first, tuple(zip(rest[::2], rest[1::2]))),
    "comparator": lambda _, *words: " ".join(words),
    "binary": s.Chain,
    "unary_op": s.Unary,
    "conditional": s.Conditional,
    "attribute": s.Attribute,
    "slice": _slice,
    "call": lambda span, function, arguments, block=None: s.Call(span, function, _checked_arguments(arguments), block),
    "index": lambda span, target, *arguments: s.Index(span, target, _checked_arguments(arguments)),
    "for_clause": lambda span, target, items: s.Clause(span, _pattern(target), items),
    "if_clause": lambda span, condition: s.Clause(span, None, condition),
    "comprehension": lambda span, item, *clauses: s.Comprehension(span, item, clauses),
    "binding": lambda span, target, value: s.Binding(span, _pattern(target), value),
    "write": s.Write,
    "for_block": lambda span, target, items, body: s.For(span, _pattern(target), items, body),
    "if_block": _if_block,
    "parameter": lambda span, name, default=None: s.Parameter(span, name, default),
    "function": _function,
    "body": lambda _, *parts: (parts[:-1], parts[-1]),
    "model": lambda span, key, *options: s.Model(span, key.value, _checked_arguments(options)),
    "sweep": lambda span, target, items: s.Sweep(span, _pattern(target), items),
    "import_": lambda span, source, *names: s.Import(span, source, names),
    "save": _save,
    "expect": s.Expect,
}


def _checked_arguments(arguments: tuple[s.Argument, ...]) -> tuple[s.Argument, ...]:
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
    # int() raises on thousands of digits. The first forty are enough to be past the limit.
    value = int(text.replace("_", "").lstrip("0")[:40] or "0")
    limits.INTEGER_BITS.check(value.bit_length(), span)
    return value
