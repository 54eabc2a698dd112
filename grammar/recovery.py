"""Parses past syntax errors, so that a document reports several at once and its other statements are checked."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from typing import NamedTuple

from tracelang.errors import TracelangError
from tracelang.grammar import syntax as s
from tracelang.grammar.lexer import code_of, keywords, lex
from tracelang.grammar.parser import parse_document, parse_statements
from tracelang.grammar.scanner import MAX_SYNTAX_ERRORS, Tokens
from tracelang.grammar.tokens import logical_lines

_CHUNK_SIZE = 20_000  # in characters or tokens. A chunk with an error is parsed twice, so chunks are kept small


class Recovered(NamedTuple):
    """A document and its syntax errors. Each statement with an error appears in the document as an `Unparsed`."""

    document: s.Document
    errors: list[TracelangError]


def recover_document(text: str, file: str) -> Recovered:
    if len(text) <= _CHUNK_SIZE:
        with suppress(TracelangError):
            return Recovered(parse_document(text, file), [])
    statements: list[s.Statement] = []
    errors = []
    code = code_of(lex(text + "\n"))
    for _, lines in groupby(logical_lines(code), lambda line: (line.start // _CHUNK_SIZE, line.stop // _CHUNK_SIZE)):
        for parsed, error in _parse_lines(code, list(lines), file):
            statements += parsed
            errors += [error] if error else []
            if len(errors) == MAX_SYNTAX_ERRORS:
                return Recovered(tuple(statements), errors)
    return Recovered(tuple(statements), errors)


def _parse_lines(code: Tokens, lines: list[range], file: str) -> Iterator[tuple[s.Document, TracelangError | None]]:
    """Parses the lines together, or one at a time if that fails."""
    try:
        yield parse_statements(code.between(lines[0].start, lines[-1].stop + 1), file), None
    except TracelangError as error:
        if error.span is None:  # the memory ran out, which is no one statement's fault
            raise
        if len(lines) == 1:
            yield (_unparsed(code.between(lines[0].start, lines[0].stop), file),), error
        else:
            yield from (each for line in lines for each in _parse_lines(code, [line], file))


def _unparsed(tokens: Tokens, file: str) -> s.Unparsed:
    binds = tuple(
        s.Name(tokens.span(file, at, at), tokens.texts[at]) for at in _targets(tokens) if _is_name(tokens, at)
    )
    words = frozenset(text for text, kind in zip(tokens.texts, tokens.kinds) if kind == "NAME" or kind in keywords())
    return s.Unparsed(tokens.span(file, 0, len(tokens.texts) - 1), binds, words)


def _is_name(tokens: Tokens, at: int) -> bool:
    return tokens.kinds[at] == "NAME" or (tokens.kinds[at] in keywords() and tokens.texts[at + 1 : at + 2] == ["="])


def _targets(tokens: Tokens) -> Iterable[int]:
    """Finds the names that a broken statement was meant to bind, as far as its first tokens show."""
    texts, indices = tokens.texts, range(len(tokens.texts))
    if texts[0] == "def":
        return indices[1:2]
    if texts[0] == "from":
        return indices[3:]
    start = int(texts[0] == "sweep")
    pattern = list(takewhile(lambda at: texts[at] in "()," or _is_name(tokens, at), indices[start:]))
    return pattern if texts[start + len(pattern) :][:1] == ["in" if start else "="] else []
