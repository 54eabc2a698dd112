"""What the grammar leaves to the token stream: line ends, the brace after `run(…)`, keywords as names."""

from collections.abc import Iterator
from typing import NamedTuple

from lark import Token
from lark.lark import PostLex

CLOSERS = {"(": ")", "[": "]", "{": "}"}


class UnclosedBracket(Exception):
    def __init__(self, bracket: Token):
        self.bracket = bracket


class _Open(NamedTuple):
    bracket: Token
    calls_run: bool


class Layout(PostLex):
    always_accept = ("_END",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        tokens = _without_line_ends_before_else(stream)
        opened: list[_Open] = []
        previous = ""
        after_run = False
        for token, following in zip(tokens, [*tokens[1:], ""]):
            bracketed = bool(opened) and opened[-1].bracket != "{"
            if token == "\n" and bracketed:
                continue
            if token.isidentifier() and (previous == "." or (bracketed and following == "=")):
                token = token.update(type="NAME")  # so that a column may be called `to` or `model`
            elif token == "{" and after_run:
                token = token.update(type="_RUN_BRACE")  # `for x in f(y) {` opens no run's block
            after_run = False
            if token in CLOSERS:
                opened.append(_Open(token, token == "(" and previous == "run"))
            elif opened and token == CLOSERS[opened[-1].bracket]:
                after_run = opened.pop().calls_run
            previous = token
            yield token
        if opened:
            raise UnclosedBracket(opened[-1].bracket)


def _without_line_ends_before_else(stream: Iterator[Token]) -> list[Token]:
    tokens: list[Token] = []
    for token in stream:
        while token.type == "ELSE" and tokens and tokens[-1] == "\n":
            tokens.pop()
        tokens.append(token)
    return tokens
