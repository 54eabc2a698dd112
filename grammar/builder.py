"""Lark's parse tree to the syntax tree."""

import json
import math
from dataclasses import replace
from typing import Any

from lark import Token, Tree

from tracelang.errors import Span, refusal
from tracelang.grammar import limits
from tracelang.grammar import syntax as s

_ARITHMETIC = ("+", "-", "*", "/", "//", "%")


def build(tree: Tree[Token], file: str, lines_above: int) -> Any:
    return _Builder(file, lines_above).visit(tree, 0)


def _is(node: Any, rule: str) -> bool:
    return isinstance(node, Tree) and node.data == rule


class _Builder:
    def __init__(self, file: str, lines_above: int):
        self.file, self.lines_above = file, lines_above

    def span(self, tree: Tree[Token]) -> Span:
        meta, above = tree.meta, self.lines_above
        if meta.empty:
            return Span(self.file, above + 1, 1, above + 1, 1)
        return Span(self.file, above + meta.line, meta.column, above + meta.end_line, meta.end_column)

    def visit(self, tree: Any, depth: int) -> Any:
        if isinstance(tree, Token):
            return str(tree)
        span = self.span(tree)
        limits.NESTING.check(depth // 3, span)  # a call's argument is three rules below the call
        if tree.data == "binary":
            return self.chain(tree, depth)
        return _node(tree.data, span, [self.visit(child, depth + 1) for child in tree.children])

    def chain(self, tree: Any, depth: int) -> s.Chain:
        span, rest = self.span(tree), []
        while _is(tree, "binary"):
            self.refuse_position_arithmetic(tree)
            tree, operator, right = tree.children
            rest.append((str(operator), self.visit(right, depth + 1)))
        return s.Chain(span, self.visit(tree, depth + 1), tuple(reversed(rest)))

    def refuse_position_arithmetic(self, tree: Any) -> None:
        left, operator, right = tree.children
        if operator not in _ARITHMETIC or not _is(right, "number") or not right.children[0].isdigit():
            return
        while _is(left, "binary") and left.children[1] in _ARITHMETIC:
            left = left.children[2]
        if not (_is(left, "binary") and left.children[1] == "@"):
            return
        position = left.children[2]
        digits = position.children[1] if _is(position, "unary_op") else position
        if operator not in "+-" and _is(digits, "number"):
            return  # nobody writes `@ -1 * 2` for the position -2
        number, start, end = right.children[0], self.span(position), self.span(right)
        raise refusal(
            "position_arithmetic",
            f"`{operator} {number}` here would change the activation, not the position.",
            f"To move the position, write `x @ (p {operator} {number})`. "
            f"To change the activation, write `(x @ p) {operator} {number}`.",
            start._replace(end_line=end.end_line, end_column=end.end_column),
        )


def _node(rule: str, span: Span, parts: list[Any]) -> Any:
    match rule, parts:
        case (("document" | "block" | "arguments" | "parameters"), _):
            return tuple(parts)
        case "group", [inner]:
            return replace(inner, span=span) if isinstance(inner, s.Chain) else inner
        case "lone_expression", [inner]:
            return inner
        case "name", [text]:
            return s.Name(span, text)
        case "string", [text]:
            return s.Literal(span, _string(text, span))
        case "number", [text]:
            return s.Literal(span, _number(text, span))
        case (("true" | "false"), _):
            return s.Literal(span, rule == "true")
        case (("tuple" | "bare_tuple"), _):
            return s.ListOf(span, tuple(parts))
        case "unary_op", [operator, operand]:
            return s.Unary(span, operator, operand)
        case "comparator", _:
            return " ".join(parts)
        case "comparison", [first, *rest]:
            return s.Comparison(span, first, tuple(zip(rest[::2], rest[1::2])))
        case "conditional", _:
            return s.Conditional(span, *parts)
        case "attribute", _:
            return s.Attribute(span, *parts)
        case "bound", _:
            return parts[0] if parts else None
        case "slice", _:
            return s.Slice(span, tuple(parts))
        case (("argument" | "option" | "saved"), [*name, value]):
            return s.Argument(span, name[0].name if name else None, value)
        case "call", [function, arguments, *block]:
            return s.Call(span, function, _ordered(arguments), block[0] if block else None)
        case "index", [target, *arguments]:
            return s.Index(span, target, _ordered(arguments))
        case "for_clause", [target, items]:
            return s.Clause(span, _pattern(target), items)
        case "if_clause", [condition]:
            return s.Clause(span, None, condition)
        case "comprehension", [item, *clauses]:
            return s.Comprehension(span, item, tuple(clauses))
    return _statement(rule, span, parts)


def _statement(rule: str, span: Span, parts: list[Any]) -> Any:
    match rule, parts:
        case "binding", [target, value]:
            return s.Binding(span, _pattern(target), value)
        case "write", _:
            return s.Write(span, *parts)
        case "for_block", [target, items, body]:
            return s.For(span, _pattern(target), items, body)
        case "if_block", [condition, then, *rest]:
            otherwise = rest[0] if rest and isinstance(rest[0], tuple) else tuple(rest)
            return s.If(span, condition, then, otherwise)
        case "parameter", [name, *default]:
            return s.Parameter(span, name, default[0] if default else None)
        case "body", _:
            return parts
        case "function", [name, parameters, body]:
            *bindings, result = body if isinstance(body, list) else [body]
            return s.Function(span, name, parameters, tuple(bindings), result)
        case "model", [key, *options]:
            return s.Model(span, key.value, _ordered(options))
        case "sweep", [target, items]:
            return s.Sweep(span, _pattern(target), items)
        case "import_", [source, *names]:
            return s.Import(span, source, tuple(names))
        case "save", _:
            paths = tuple(part for part in parts if isinstance(part, s.Literal))
            start = next(at for at, part in enumerate(parts) if part is paths[0])
            return s.Save(span, tuple(parts[:start]), paths, _ordered(parts[start + len(paths) :]))
        case "expect", [condition]:
            return s.Expect(span, condition)
    raise NotImplementedError(rule)


def _ordered(arguments: Any) -> tuple[s.Argument, ...]:
    named: set[str] = set()
    for argument in arguments:
        if argument.name in named:
            raise refusal("bad_call", f"`{argument.name}=` is given twice.", "Remove one.", argument.span)
        if argument.name is not None:
            named.add(argument.name)
        elif named:
            message = "An argument without a name follows one with a name."
            raise refusal("syntax_error", message, "Move it forward, or name it.", argument.span)
    return tuple(arguments)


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
