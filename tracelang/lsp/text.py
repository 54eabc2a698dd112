"""A document's text, and conversion between the compiler's spans and the protocol's ranges.

A span counts characters from 1, and a range counts code units from 0.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from tracelang.compiler.inputs.documents import is_json_document
from tracelang.errors import Span

Cursor = tuple[int, int]  # a line and a column, as in a span


def start_of(span: Span) -> Cursor:
    return span.line, span.column


def end_of(span: Span) -> Cursor:
    return span.end_line, span.end_column


def touches(span: Span, cursor: Cursor) -> bool:
    return start_of(span) <= cursor <= end_of(span)


def encloses(outer: Span, inner: Span) -> bool:
    return outer.file == inner.file and start_of(outer) <= start_of(inner) and end_of(inner) <= end_of(outer)


def markdown(*paragraphs: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, "\n\n".join(filter(None, paragraphs)))


def code_block(*lines: str, language: str = "text") -> str:
    return "\n".join([f"```{language}", *lines, "```"]) if lines else ""


@dataclass(frozen=True)
class Text:
    path: Path
    uri: str
    content: str
    codec: PositionCodec

    @cached_property
    def lines(self) -> list[str]:
        return self.content.split("\n")  # not `splitlines`, which also ends a line at a form feed or U+2028

    @property
    def is_json(self) -> bool:
        return is_json_document(self.path, self.content)

    def line(self, number: int) -> str:
        return self.lines[number - 1] if number <= len(self.lines) else ""

    def cursor(self, position: types.Position) -> Cursor:
        line, units, column = self.line(position.line + 1), 0, 0
        while column < len(line) and units < position.character:
            units, column = units + self.codec.client_num_units(line[column]), column + 1
        return position.line + 1, column + 1

    def position(self, cursor: Cursor) -> types.Position:
        return types.Position(cursor[0] - 1, self.codec.client_num_units(self.line(cursor[0])[: cursor[1] - 1]))

    def range(self, span: Span) -> types.Range:
        return types.Range(self.position(start_of(span)), self.position(end_of(span)))

    def location(self, span: Span) -> types.Location:
        return types.Location(self.uri, self.range(span))

    @property
    def whole(self) -> Span:
        return Span(str(self.path), 1, 1, len(self.lines), len(self.lines[-1]) + 1)

    def offset(self, cursor: Cursor) -> int:
        return sum(len(line) + 1 for line in self.lines[: cursor[0] - 1]) + cursor[1] - 1

    def at(self, span: Span) -> str:
        return self.content[self.offset(start_of(span)) : self.offset(end_of(span))]

    def matches(self, pattern: str, within: Span) -> list[Span]:
        found = (
            Span(within.file, number, match.start() + 1, number, match.end() + 1)
            for number in range(within.line, within.end_line + 1)
            for match in re.finditer(pattern, self.line(number))
        )
        return [span for span in found if encloses(within, span)]

    def comment_above(self, line: int) -> str:
        first = line
        while first > 1 and self.line(first - 1).lstrip().startswith("#"):
            first -= 1
        return " ".join(each.strip().lstrip("#").strip() for each in self.lines[first - 1 : line - 1])

    def replaced(self, spans: list[Span], new: str) -> str:
        content = self.content
        for span in sorted(spans, reverse=True):
            content = content[: self.offset(start_of(span))] + new + content[self.offset(end_of(span)) :]
        return content
