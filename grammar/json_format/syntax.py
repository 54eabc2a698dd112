"""The tokens of JSON, exactly as RFC 8259 has it, and a text's syntax errors, each of them once."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from tracelang.errors import TracelangError, refusal
from tracelang.grammar.scanner import MOST_SYNTAX_ERRORS, Tokens, cut

_QUOTES = "'“”„‘’"
_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_SCALAR = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?(?![0-9.])|(?:true|false|null)\b"
_COMMENT = r"//.*|#.*|/\*(?s:.*?)(?:\*/|\Z)"


class _Stray(NamedTuple):
    underlined: str
    rest: str  # of the same mistake
    message: str
    remedy: str


_STRAYS = (
    _Stray(r"//|/\*|#", "", "JSON has no comments.", "Remove it, or put it in `header.description`."),
    _Stray(r"```\w*", "", "This is a Markdown code fence.", "Keep only the JSON between the fences."),
    _Stray(
        f"[{_QUOTES}]", f'[^"{_QUOTES}\n]*["{_QUOTES}]?', "JSON strings take straight double quotes.", 'Write `"…"`.'
    ),
    _Stray('"', ".*", "This string is never closed.", 'End it with `"` on the same line; write a line break as `\\n`.'),
    _Stray(r"(?:True|False|None)\b", "", "This is Python's spelling.", "Write `true`, `false` or `null`."),
    _Stray(r"-?(?:NaN|Infinity)\b", "", "JSON numbers are finite.", "Write a number."),
    _Stray(r"[-+.0-9]+", "", "This is not a JSON number.", "Write it as in `7`, `-0.5` or `1e-3`."),
    _Stray(r"\w+", "", "This word has no quotes.", 'Keys and strings are written `"…"`.'),
    _Stray(r"[^ \t\r\n]", "", "This character has no meaning in JSON.", "Remove it, or put it in a string."),
)
_PATTERNS = (r"[]\[{}:,]", _STRING, _SCALAR, _COMMENT, *(each.underlined + each.rest for each in _STRAYS))
_TOKEN = re.compile(f"({'|'.join(_PATTERNS)})")
_KINDS = re.compile(f"(?P<string>{_STRING})|(?P<scalar>{_SCALAR})|(?P<comment>{_COMMENT})")

_CLOSERS = {"[": "]", "{": "}"}
_VALUES = ("string", "scalar", "[", "{")
# For each place in a text: the kinds of token that may come next, and how a remedy names them.
_WANTED = {
    "value": ({*_VALUES}, "a value"),
    "[": ({*_VALUES, "]"}, "a value"),
    "{": ({"string", "}"}, "`}` or a key in quotes"),
    "key": ({"string"}, "a key in quotes"),
    "colon": ({":"}, "`:`"),
    "]": ({",", "]"}, "`,` or `]`"),
    "}": ({",", "}"}, "`,` or `}`"),
    "end": ({"end"}, ""),
}
_TOKENS_TO_SETTLE, _TOKENS_ACROSS_LINES = 4, 2  # that must fit after a mistake, before another counts
_MOST_MISFITS = 10_000


class _Misfit(NamedTuple):
    at: int
    place: str
    bracket: int  # the innermost one that is open, or -1


def lex_json(text: str) -> Tokens:
    """A token's kind is "string", "scalar", "comment", "stray", or else its text."""
    return cut(text, _TOKEN, _kind)


def _kind(text: str) -> str:
    found = _KINDS.fullmatch(text)
    return str(found.lastgroup) if found else text if text in "[]{}:," else "stray"


def syntax_errors(tokens: Tokens, file: str) -> list[TracelangError]:
    errors = [_worded(tokens, each, file) for each in islice(_mistakes(tokens), MOST_SYNTAX_ERRORS)]
    in_doubt = {error.span.line for error in errors if error.span}  # a lost quote turns the strings inside out
    errors += islice(_bad_strings(tokens, in_doubt, file), MOST_SYNTAX_ERRORS)
    return sorted(errors, key=lambda error: error.span or ())[:MOST_SYNTAX_ERRORS]


def _misfits(kinds: list[str]) -> Iterator[_Misfit]:
    """Each token that cannot stand where it does. It is then taken for what it looks like."""
    opened, place, after_value = [-1], "value", "end"
    for at, kind in enumerate([*kinds, "end"]):
        if kind not in _WANTED[place][0]:
            yield _Misfit(at, place, opened[-1])
            if kind in ("string", "scalar", "stray") and kinds[at + 1 : at + 2] == [":"]:
                place = "key"
        if kind == ",":
            place = "key" if after_value == "}" else "value"
        elif kind in _CLOSERS:
            opened.append(at)
            place, after_value = kind, _CLOSERS[kind]
        elif kind == "]" or kind == "}":
            del opened[max(len(opened) - 1, 1) :]
            place = after_value = _CLOSERS[kinds[opened[-1]]] if len(opened) > 1 else "end"
        elif kind == ":":
            place = "value"
        elif kind != "comment":
            place = "colon" if place == "key" or place == "{" else after_value


def _mistakes(tokens: Tokens) -> Iterator[_Misfit]:
    """The first misfit, and those after it that no earlier one can have caused."""
    kinds, lines = [*tokens.kinds, "end"], [*tokens.lines, tokens.lines[-1]]
    misfits = _misfits(tokens.kinds)
    first = next(misfits, None)
    if first is None:
        return
    ends = bracket_ends(tokens.kinds)
    # After a lost quote, what was in strings is outside them. A line break in a string does that to two lines.
    loose = zip(tokens.texts, kinds, lines)
    inside_out = {line for text, kind, line in loose if kind in ("stray", "comment") and text.count('"') % 2}
    doubted: set[int] = set()  # the open brackets of misfits so far: one may be of the wrong kind, or have no partner
    last = None
    for misfit in chain([first], islice(misfits, _MOST_MISFITS)):
        at, kind, before = misfit.at, kinds[misfit.at], kinds[misfit.at - 1]
        is_harmless = kind == "comment" or (before == "," and kind in ("]", "}"))
        is_local = misfit.bracket >= 0 and _is_wrong_anywhere(before, kind)
        if last is None:
            yield misfit
        elif is_harmless or at - last > (_TOKENS_TO_SETTLE if lines[at] == lines[last] else _TOKENS_ACROSS_LINES):
            is_in_doubt = misfit.bracket in doubted if ends else bool(doubted)
            is_same_string = lines[at] - lines[last] <= 1 and {lines[at], lines[last]} <= inside_out
            is_same_insertion = lines[at] == lines[last] and ends.get(last) == at - 1
            if (is_local or not is_in_doubt) and not (is_same_string or is_same_insertion):
                yield misfit
        if not is_harmless and not (is_local and ends):
            doubted.add(misfit.bracket)
        last = at


def _is_wrong_anywhere(before: str, kind: str) -> bool:
    if before in ("string", "scalar", "]", "}") and kind in _VALUES:
        return True
    return kind in ("stray", "comment") or (before in (",", ":") and kind in (",", ":", "]", "}"))


def bracket_ends(kinds: list[str]) -> dict[int, int]:
    """The closer of each opening bracket. Empty unless all of them are paired."""
    opened, ends = [], {}
    for at, kind in enumerate(kinds):
        if kind in _CLOSERS:
            opened.append(at)
        elif kind == "]" or kind == "}":
            if not opened or _CLOSERS[kinds[opened[-1]]] != kind:
                return {}
            ends[opened.pop()] = at
    return {} if opened else ends


def _worded(tokens: Tokens, misfit: _Misfit, file: str) -> TracelangError:
    at, wanted = misfit.at, _WANTED[misfit.place][1]
    if at == len(tokens.texts):
        span = tokens.span(file, at - 1, at - 1)
        return refusal("syntax_error", "The text ends too early.", f"Put {wanted} after this.", span)
    text, span = tokens.texts[at], tokens.span(file, at, at)
    if tokens.kinds[at] in ("stray", "comment"):
        stray, found = next((each, found) for each in _STRAYS if (found := re.match(each.underlined, text)))
        return refusal("syntax_error", stray.message, stray.remedy, span._replace(end_column=span.column + found.end()))
    if text in ("]", "}") and at and tokens.texts[at - 1] == ",":
        span = tokens.span(file, at - 1, at - 1)
        return refusal("syntax_error", f"JSON allows no comma before `{text}`.", "Remove it.", span)
    remedy = f"Put {wanted} before it." if wanted else "Remove what follows the outermost value."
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
