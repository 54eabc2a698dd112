"""Every token of a `.tl` text, comments included, even where the text does not parse."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tracelang.errors import Span
from tracelang.grammar.lexer import CLOSERS
from tracelang.grammar.parser import terminals

STATEMENT_WORDS = ("model", "sweep", "def", "from", "save", "expect")


class Token(NamedTuple):
    """`kind` is "name", "keyword", "number", "string", "symbol", "comment", "newline" or "stray"."""

    kind: str
    text: str
    line: int
    column: int

    @property
    def ends_value(self) -> bool:
        return self.kind in ("name", "number", "string") or self.text in (*CLOSERS.values(), "true", "false")

    def span(self, file: str) -> Span:
        return Span(file, self.line, self.column, self.line, self.column + len(self.text))


@cache
def keywords() -> frozenset[str]:
    return frozenset(each.value for each in terminals().values() if each.type == "str" and each.value.isalpha())


@cache
def _pattern() -> re.Pattern[str]:
    known = terminals()
    symbols = [each.value for each in known.values() if each.type == "str" and not each.value.isalpha()]
    kinds = {
        "newline": r"\n",
        "comment": r"#[^\n]*",
        "name": known["NAME"].value,
        "number": known["NUMBER"].value,
        "string": known["STRING"].value + r'|"[^\n]*',  # one that is still being typed runs to the line's end
        "symbol": "|".join(map(re.escape, sorted([*symbols, ";"], key=len, reverse=True))),
        "stray": r"\S",
    }
    return re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items()))


def scan(text: str) -> list[Token]:
    tokens: list[Token] = []
    line, start = 1, 0
    for found in _pattern().finditer(text):
        tokens.append(Token(str(found.lastgroup), found[0], line, found.start() - start + 1))
        if found[0] == "\n":
            line, start = line + 1, found.end()
    code = [at for at, token in enumerate(tokens) if token.kind not in ("newline", "comment")]
    texts = ["", *(tokens[at].text for at in code), ""]
    for at, before, word, after in zip(code, texts, texts[1:], texts[2:]):
        if word in keywords() and before != "." and after != "=":  # as in lexer.py, a column may be called `to`
            tokens[at] = tokens[at]._replace(kind="keyword")
    return tokens


def nest(opened: list[int], tokens: list[Token], at: int) -> None:
    """Keeps `opened` as the brackets that are open after a token. A closer also ends those left open inside it."""
    text = tokens[at].text
    if text in CLOSERS:
        opened.append(at)
    elif text in CLOSERS.values():
        matching = (depth for depth in reversed(range(len(opened))) if CLOSERS[tokens[opened[depth]].text] == text)
        del opened[next(matching, len(opened)) :]


def logical_lines(tokens: list[Token]) -> Iterator[list[Token]]:
    """The tokens of each top-level line with those that continue it, less comments."""
    code = [token for token in tokens if token.kind != "comment"]
    code = [token for token, after in zip(code, [*code[1:], None]) if not (after and token.text == after.text == "\n")]
    ends = _bracket_ends(code)
    start = 0
    while start < len(code):
        if code[start].kind == "newline":
            start += 1
            continue
        at, unclosed = start, False
        while at < len(code) and not _ends_line(code, at, code[start], unclosed):
            unclosed = unclosed or (code[at].text in CLOSERS and at not in ends)
            at = ends.get(at, at) + 1
        yield code[start:at]
        start = at


def _bracket_ends(tokens: list[Token]) -> dict[int, int]:
    opened: list[int] = []
    ends = {}
    for at, token in enumerate(tokens):
        before = opened.copy() if token.text in CLOSERS.values() else []
        nest(opened, tokens, at)
        ends.update(dict.fromkeys(before[len(opened) :], at))
    return ends


def _ends_line(tokens: list[Token], at: int, first: Token, unclosed: bool) -> bool:
    if tokens[at].kind != "newline":
        return False
    following = tokens[at + 1 : at + 3]
    if not following or not unclosed:
        return not following or following[0].text != "else"
    # After a bracket that is never closed, only the indentation tells where the next statement starts.
    return following[0].column <= first.column and (
        following[0].text in (*STATEMENT_WORDS, "(") or following[-1].text in ("=", ",")
    )
