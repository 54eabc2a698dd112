"""Splits JSON into tokens as RFC 8259 defines them, and reports each syntax error once."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from tracelang.errors import TracelangError, refusal
from tracelang.grammar.scanner import MAX_SYNTAX_ERRORS, Tokens, tokenize

_QUOTES = "'“”„‘’"
_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_SCALAR = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?(?![0-9.])|(?:true|false|null)\b"
_COMMENT = r"//.*|#.*|/\*(?s:.*?)(?:\*/|\Z)"


class _NotJson(NamedTuple):
    """A kind of text that is not JSON, and what to say about it."""

    underlined: str  # the pattern of the part to underline
    rest: str  # the pattern of the rest of the same mistake
    message: str
    remedy: str


_NOT_JSON = (
    _NotJson(r"//|/\*|#", "", "JSON has no comments.", "Remove it, or put it in `header.description`."),
    _NotJson(r"```\w*", "", "This is a Markdown code fence.", "Keep only the JSON between the fences."),
    _NotJson(
        f"[{_QUOTES}]", f'[^"{_QUOTES}\n]*["{_QUOTES}]?', "JSON strings take straight double quotes.", 'Write `"…"`.'
    ),
    _NotJson(
        '"', ".*", "This string is never closed.", 'End it with `"` on the same line; write a line break as `\\n`.'
    ),
    _NotJson(r"(?:True|False|None)\b", "", "This is Python's spelling.", "Write `true`, `false` or `null`."),
    _NotJson(r"-?(?:NaN|Infinity)\b", "", "JSON numbers are finite.", "Write a number."),
    _NotJson(r"[-+.0-9]+", "", "This is not a JSON number.", "Write it as in `7`, `-0.5` or `1e-3`."),
    _NotJson(r"\w+", "", "This word has no quotes.", 'Keys and strings are written `"…"`.'),
    _NotJson(r"[^ \t\r\n]", "", "This character has no meaning in JSON.", "Remove it, or put it in a string."),
)
_PATTERNS = (r"[]\[{}:,]", _STRING, _SCALAR, _COMMENT, *(each.underlined + each.rest for each in _NOT_JSON))
_TOKEN = re.compile(f"({'|'.join(_PATTERNS)})")
_KINDS = re.compile(f"(?P<string>{_STRING})|(?P<scalar>{_SCALAR})|(?P<comment>{_COMMENT})")

_CLOSERS = {"[": "]", "{": "}"}
_VALUES = ("string", "scalar", "[", "{")
# For each state of the parser: the kinds of token that may come next, and how a remedy names them.
_EXPECTED = {
    "value": ({*_VALUES}, "a value"),
    "[": ({*_VALUES, "]"}, "a value"),
    "{": ({"string", "}"}, "`}` or a key in quotes"),
    "key": ({"string"}, "a key in quotes"),
    "colon": ({":"}, "`:`"),
    "]": ({",", "]"}, "`,` or `]`"),
    "}": ({",", "}"}, "`,` or `}`"),
    "end": ({"end"}, ""),
}
# After a mistake, this many tokens must fit before another mistake is reported: on the same line, and on a later one.
_TOKENS_TO_RECOVER, _TOKENS_ACROSS_LINES = 4, 2
_MAX_UNEXPECTED = 10_000


class _Unexpected(NamedTuple):
    at: int
    state: str
    bracket: int  # the index of the innermost open bracket, or -1


def lex_json(text: str) -> Tokens:
    """Splits a text into tokens. A kind is "string", "scalar", "comment", "stray", or the token's text."""
    return tokenize(text, _TOKEN, _kind)


def _kind(text: str) -> str:
    found = _KINDS.fullmatch(text)
    return str(found.lastgroup) if found else text if text in "[]{}:," else "stray"


def syntax_errors(tokens: Tokens, file: str) -> list[TracelangError]:
    errors = [_error(tokens, each, file) for each in islice(_mistakes(tokens), MAX_SYNTAX_ERRORS)]
    # A missing quote shifts the strings on its line, so those are not checked.
    lines_with_errors = {error.span.line for error in errors if error.span}
    errors += islice(_bad_strings(tokens, lines_with_errors, file), MAX_SYNTAX_ERRORS)
    return sorted(errors, key=lambda error: error.span or ())[:MAX_SYNTAX_ERRORS]


def _unexpected_tokens(kinds: list[str]) -> Iterator[_Unexpected]:
    """Yields each token that cannot stand where it does, and then goes on as if that token had been allowed."""
    opened, state, after_value = [-1], "value", "end"
    for at, kind in enumerate([*kinds, "end"]):
        if kind not in _EXPECTED[state][0]:
            yield _Unexpected(at, state, opened[-1])
            if kind in ("string", "scalar", "stray") and kinds[at + 1 : at + 2] == [":"]:
                state = "key"
        if kind == ",":
            state = "key" if after_value == "}" else "value"
        elif kind in _CLOSERS:
            opened.append(at)
            state, after_value = kind, _CLOSERS[kind]
        elif kind == "]" or kind == "}":
            del opened[max(len(opened) - 1, 1) :]
            state = after_value = _CLOSERS[kinds[opened[-1]]] if len(opened) > 1 else "end"
        elif kind == ":":
            state = "value"
        elif kind != "comment":
            state = "colon" if state == "key" or state == "{" else after_value


def _mistakes(tokens: Tokens) -> Iterator[_Unexpected]:
    """Yields the first unexpected token, and each later one that an earlier mistake cannot have caused."""
    kinds, lines = [*tokens.kinds, "end"], [*tokens.lines, tokens.lines[-1]]
    unexpected = _unexpected_tokens(tokens.kinds)
    first = next(unexpected, None)
    if first is None:
        return
    ends = bracket_ends(tokens.kinds)
    # A missing quote swaps what is inside and outside the strings on its line. A line break in a string affects two.
    every = zip(tokens.texts, kinds, lines)
    misquoted_lines = {line for text, kind, line in every if kind in ("stray", "comment") and text.count('"') % 2}
    suspect_brackets: set[int] = set()  # the brackets around earlier mistakes, which may be wrong or unpaired
    last = None
    for token in chain([first], islice(unexpected, _MAX_UNEXPECTED)):
        at, kind, before = token.at, kinds[token.at], kinds[token.at - 1]
        is_harmless = kind == "comment" or (before == "," and kind in ("]", "}"))
        is_local = token.bracket >= 0 and _is_wrong_anywhere(before, kind)
        if last is None:
            yield token
        elif is_harmless or at - last > (_TOKENS_TO_RECOVER if lines[at] == lines[last] else _TOKENS_ACROSS_LINES):
            is_suspect = token.bracket in suspect_brackets if ends else bool(suspect_brackets)
            is_same_string = lines[at] - lines[last] <= 1 and {lines[at], lines[last]} <= misquoted_lines
            is_same_insertion = lines[at] == lines[last] and ends.get(last) == at - 1
            if (is_local or not is_suspect) and not (is_same_string or is_same_insertion):
                yield token
        if not is_harmless and not (is_local and ends):
            suspect_brackets.add(token.bracket)
        last = at


def _is_wrong_anywhere(before: str, kind: str) -> bool:
    if before in ("string", "scalar", "]", "}") and kind in _VALUES:
        return True
    return kind in ("stray", "comment") or (before in (",", ":") and kind in (",", ":", "]", "}"))


def bracket_ends(kinds: list[str]) -> dict[int, int]:
    """Maps each opening bracket to its closing one. The result is empty unless every bracket is paired."""
    opened, ends = [], {}
    for at, kind in enumerate(kinds):
        if kind in _CLOSERS:
            opened.append(at)
        elif kind == "]" or kind == "}":
            if not opened or _CLOSERS[kinds[opened[-1]]] != kind:
                return {}
            ends[opened.pop()] = at
    return {} if opened else ends


def _error(tokens: Tokens, token: _Unexpected, file: str) -> TracelangError:
    at, expected = token.at, _EXPECTED[token.state][1]
    if at == len(tokens.texts):
        span = tokens.span(file, at - 1, at - 1)
        return refusal("syntax_error", "The text ends too early.", f"Put {expected} after this.", span)
    text, span = tokens.texts[at], tokens.span(file, at, at)
    if tokens.kinds[at] in ("stray", "comment"):
        invalid, found = next((each, found) for each in _NOT_JSON if (found := re.match(each.underlined, text)))
        span = span._replace(end_column=span.column + found.end())
        return refusal("syntax_error", invalid.message, invalid.remedy, span)
    if text in ("]", "}") and at and tokens.texts[at - 1] == ",":
        span = tokens.span(file, at - 1, at - 1)
        return refusal("syntax_error", f"JSON allows no comma before `{text}`.", "Remove it.", span)
    remedy = f"Put {expected} before it." if expected else "Remove what follows the outermost value."
    return refusal("syntax_error", f"Did not expect `{text}`.", remedy, span)


def _bad_strings(tokens: Tokens, skipped_lines: set[int], file: str) -> Iterator[TracelangError]:
    for at in (at for at, kind in enumerate(tokens.kinds) if kind == "string"):
        text = tokens.texts[at]
        if ("\\" in text or not text.isprintable()) and tokens.lines[at] not in skipped_lines:
            try:
                json.loads(text).encode()  # half of a surrogate pair is not text
            except ValueError:
                message = "This string has a bad escape or a control character."
                remedy = "Write a backslash as `\\\\`, and a tab as `\\t`."
                yield refusal("syntax_error", message, remedy, tokens.span(file, at, at))
