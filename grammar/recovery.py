"""Parses past syntax errors, so that one document can report several, and its other statements are still checked."""

from itertools import takewhile
from typing import NamedTuple

from tracelang.errors import TracelangError
from tracelang.grammar import syntax as s
from tracelang.grammar.parser import parse_document
from tracelang.grammar.tokens import Token, logical_lines, scan

_MOST_ERRORS = 20  # past that, the text is probably not a document at all


class Recovered(NamedTuple):
    """Each error's statement is in the document as an `Unparsed`."""

    document: s.Document
    errors: list[TracelangError]


def recover_document(text: str, file: str) -> Recovered:
    try:
        return Recovered(parse_document(text, file), [])
    except TracelangError as error:
        of_the_whole = error
    lines = text.split("\n")
    statements: list[s.Statement] = []
    errors = []
    for tokens in logical_lines(scan(text)):
        first, last = tokens[0].line, tokens[-1].line
        try:
            statements += parse_document("\n".join(lines[first - 1 : last]) + "\n", file, first)
        except TracelangError as error:
            errors.append(error)
            statements.append(_unparsed(tokens, file))
            if len(errors) == _MOST_ERRORS:
                break
    return Recovered(tuple(statements), errors or [of_the_whole])


def _unparsed(tokens: list[Token], file: str) -> s.Unparsed:
    end = tokens[-1].span(file)
    span = tokens[0].span(file)._replace(end_line=end.end_line, end_column=end.end_column)
    binds = tuple(s.Name(token.span(file), token.text) for token in _targets(tokens) if token.kind == "name")
    return s.Unparsed(span, binds, frozenset(token.text for token in tokens if token.kind in ("name", "keyword")))


def _targets(tokens: list[Token]) -> list[Token]:
    """Where the names stand that the statement was meant to bind, if its start tells."""
    texts = [token.text for token in tokens]
    if texts[0] == "def":
        return tokens[1:2]
    if texts[0] == "from":
        return tokens[3:]
    start = int(texts[0] == "sweep")
    pattern = list(takewhile(lambda token: token.kind == "name" or token.text in "(),", tokens[start:]))
    return pattern if texts[start + len(pattern) :][:1] == ["in" if start else "="] else []
