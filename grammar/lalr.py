"""Loads Lark's LALR parser for tl.lark, and feeds it the lexer's tokens.

Lark is imported on first use, so that commands which read no `.tl` do not wait for it.
"""

from __future__ import annotations

import hashlib
import io
import os
import stat
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tracelang import limits
from tracelang.grammar.scanner import Tokens

if TYPE_CHECKING:
    from lark import Lark, ParseTree

GRAMMAR_FILE = Path(__file__).with_name("tl.lark")
RULES_PER_LEVEL = 3  # one level of nesting is up to three rules deep: `call`, `arguments` and `argument`
MAX_TREE_DEPTH = RULES_PER_LEVEL * limits.NESTING.most

_MAX_STACK_SIZE = 10 * MAX_TREE_DEPTH  # no rule keeps ten symbols on the parser's stack
_TOKENS_BETWEEN_CHECKS = 10_000


class UnexpectedToken(Exception):
    """The token at index `at` does not fit the grammar. `expected` holds the kinds of token that would."""

    def __init__(self, at: int, expected: set[str]):
        self.at, self.expected = at, expected


class TooDeep(Exception):
    """The text is nested past the limit by the token at index `at`."""

    def __init__(self, at: int):
        self.at = at


def parse_tree(tokens: Tokens, start: str) -> ParseTree:
    """Parses the tokens as the rule `start`. In the tree, each token's `start_pos` is its index."""
    import lark

    parser, names = lark_parser().parse_interactive("", start), literal_terminals()
    try:
        for at, (kind, text) in enumerate(zip([*tokens.kinds, "$END"], [*tokens.texts, ""])):
            if at % _TOKENS_BETWEEN_CHECKS == 0:
                limits.check_memory()
                if _is_too_deep(parser.parser_state.value_stack):
                    raise TooDeep(at - 1)
            tree: ParseTree = parser.feed_token(lark.Token(names.get(kind, kind), text, at))
    except lark.UnexpectedToken:
        kinds = {name: kind for kind, name in names.items()}
        raise UnexpectedToken(at, {kinds.get(name, name) for name in parser.accepts()}) from None
    return tree


def _is_too_deep(stack: list[object]) -> bool:
    """Tells early that a long text is nested too deeply. The exact check is the builder's, on the finished tree."""
    return len(stack) > _MAX_STACK_SIZE or any(_suffix_count(each) > MAX_TREE_DEPTH for each in stack)


def _suffix_count(node: object) -> int:
    """Counts the suffixes in `a.b(c)[d]`. Each makes the tree deeper, but not the parser's stack."""
    import lark

    count = 0
    while isinstance(node, lark.Tree) and node.data in ("attribute", "call", "index"):
        node, count = node.children[0], count + 1
    return count


@cache
def literal_terminals() -> dict[str, str]:
    """Maps the text of each keyword and symbol to Lark's name for it."""
    return {each.pattern.value: each.name for each in lark_parser().terminals if each.pattern.type == "str"}


def pattern_terminals() -> dict[str, str]:
    """Returns the regular expression of each other terminal, by name."""
    return {each.name: each.pattern.value for each in lark_parser().terminals if each.pattern.type == "re"}


@cache
def lark_parser() -> Lark:
    """Loads the analysed grammar from the user's cache, or else analyses it and tries to store it there.

    The file is a checksum followed by a pickle. Lark's own `cache` option has no checksum, so it could load a damaged
    file as a different grammar.
    """
    import lark

    grammar = GRAMMAR_FILE.read_bytes()
    sources = grammar + Path(__file__).read_bytes() + f"{lark.__version__} {sys.version}".encode()
    folder, key = _private_cache_folder(), hashlib.sha256(sources).digest()
    path = folder / f"grammar-{key.hex()[:16]}.pickle" if folder else None
    with suppress(OSError):
        stored = io.BytesIO(path.read_bytes() if path else b"")
        if stored.read(len(key)) == hashlib.sha256(key + stored.getvalue()[len(key) :]).digest():
            return lark.Lark.load(stored)
    starts = ["document", "lone_expression"]
    parser = lark.Lark(grammar.decode(), parser="lalr", lexer="basic", start=starts, keep_all_tokens=True)
    if path:
        pickled = io.BytesIO()
        parser.save(pickled)
        with suppress(OSError):
            path.write_bytes(hashlib.sha256(key + pickled.getvalue()).digest() + pickled.getvalue())
    return parser


def _private_cache_folder() -> Path | None:
    """Returns the user's cache folder, unless someone else could write to it: loading a pickle can run code."""
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("tracelang", appauthor=False)
        if not folder.is_absolute():  # the user has no home folder
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):
        return None
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        return None
    return folder
