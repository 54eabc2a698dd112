"""JSON text to plain values, with the span of every key and value."""

import json
import math
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from tracelang.errors import Span, TracelangError, refusal
from tracelang.grammar import limits

FieldPath = tuple[str | int, ...]

_STRAY_TEXT = (
    (r"//|/\*|#", "JSON has no comments.", "Remove it, or put it in `header.description`."),
    (r"```\w*", "This is a Markdown code fence.", "Keep only the JSON between the fences."),
    (r"['“”„‘’]", "JSON strings take straight double quotes.", 'Write `"…"`.'),
    (r'"', "This string is never closed.", 'End it with `"` on the same line; write a line break as `\\n`.'),
    (r"(True|False|None)\b", "This is Python's spelling.", "Write `true`, `false` or `null`."),
    (r"-?(NaN|Infinity)\b", "JSON numbers are finite.", "Write a number."),
    (r"[-+.0-9]+", "This is not a JSON number.", "Write it as in `7`, `-0.5` or `1e-3`."),
    (r"\w+", "This word has no quotes.", 'Keys and strings are written `"…"`.'),
    (r"(?s).", "This character has no meaning in JSON.", "Remove it, or put it in a string."),
)
_TERMINAL_WORDS = {"COMMA": "`,`", "COLON": "`:`", "RBRACE": "`}`", "RSQB": "`]`", "STRING": "a key in quotes"}


@dataclass
class ParsedJson:
    value: Any = None
    spans: dict[FieldPath, Span] = field(default_factory=dict)
    key_spans: dict[FieldPath, Span] = field(default_factory=dict)
    duplicates: list[TracelangError] = field(default_factory=list)

    def span(self, path: FieldPath, *, of_key: bool = False) -> Span:
        """Of the value, or of the nearest one that holds it. A value of several lines is shown by its key."""
        while path not in self.spans:
            path, of_key = path[:-1], True
        own = self.spans[path]
        return self.key_spans.get(path, own) if of_key or own.line != own.end_line else own


def dotted(path: FieldPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


@cache
def _lark() -> Lark:
    return Lark(Path(__file__).with_name("json.lark").read_text(encoding="utf-8"), parser="lalr", lexer="basic")


def parse_json(text: str, file: str) -> ParsedJson:
    if not text.strip():
        raise refusal("syntax_error", "The text is empty.", "Write a JSON object in it.", Span(file, 1, 1, 1, 2))
    try:
        tree = _lark().parse(text)
    except UnexpectedCharacters as error:
        raise _stray(error, text, file) from None
    except UnexpectedToken as error:
        raise _unexpected(error, text, file) from None
    parsed = ParsedJson()
    parsed.value = _value(tree, (), parsed, file)
    return parsed


def _span(first: Token, last: Token, file: str) -> Span:
    return Span(file, first.line or 1, first.column or 1, last.end_line or 1, last.end_column or 2)


def _value(node: Any, path: FieldPath, parsed: ParsedJson, file: str) -> Any:
    if isinstance(node, Token):
        parsed.spans[path] = _span(node, node, file)
        return _scalar(node, parsed.spans[path])
    parsed.spans[path] = _span(node.children[0], node.children[-1], file)
    limits.NESTING.check(len(path), parsed.spans[path])
    parts = node.children[1:-1:2]
    if node.data == "array":
        return [_value(item, (*path, at), parsed, file) for at, item in enumerate(parts)]
    members: dict[str, Any] = {}
    for token, value in (pair.children for pair in parts):
        span = _span(token, token, file)
        key = _scalar(token, span)
        if key in members:
            message = f"`{key}` is already given, on line {parsed.key_spans[(*path, key)].line}."
            parsed.duplicates.append(refusal("duplicate_name", message, "Remove one, or rename it.", span))
        else:
            parsed.key_spans[(*path, key)] = span
            members[key] = _value(value, (*path, key), parsed, file)
    return members


def _scalar(token: Token, span: Span) -> Any:
    if token.type == "NUMBER" and not math.isfinite(float(token)):
        raise refusal("bad_value", "This number is too large.", "Use a smaller one.", span)
    try:
        value = json.loads(token)
        str(value).encode()  # half of a surrogate pair is not text
    except ValueError:
        remedy = "Write a backslash as `\\\\`, and a tab as `\\t`."
        raise refusal("syntax_error", "This string has a bad escape or a control character.", remedy, span) from None
    if isinstance(value, int):
        limits.INTEGER_BITS.check(value.bit_length(), span)
    return value


def _stray(error: UnexpectedCharacters, text: str, file: str) -> TracelangError:
    width, message, remedy = next(
        (len(found[0]), message, remedy)
        for pattern, message, remedy in _STRAY_TEXT
        if (found := re.compile(pattern).match(text, error.pos_in_stream or 0))
    )
    span = Span(file, error.line, error.column, error.line, error.column + width)
    return refusal("syntax_error", message, remedy, span)


def _unexpected(error: UnexpectedToken, text: str, file: str) -> TracelangError:
    token, expected = error.token, set(error.accepts or error.expected)
    before = text[: token.start_pos or 0].rstrip()
    if token in ("]", "}") and before.endswith(","):
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n") - 1
        span = Span(file, line, column, line, column + 1)
        return refusal("syntax_error", f"JSON allows no comma before `{token}`.", "Remove it.", span)
    words = (
        ["a value"] if "NUMBER" in expected else [word for name, word in _TERMINAL_WORDS.items() if name in expected]
    )
    if token.type == "$END":
        message, remedy = "The text ends too early.", f"Put {' or '.join(words)} after this."
    else:
        message = f"Did not expect `{token}`."
        remedy = f"Put {' or '.join(words)} before it." if words else "Remove what follows the outermost value."
    return refusal("syntax_error", message, remedy, _span(token, token, file))
