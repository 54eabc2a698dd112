"""Renders diagnostics for a terminal: the message, the source line with the span underlined, and the remedy."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from tracelang.errors import Diagnostic, Span, name_point

_WIDEST_LINE = 160
_MOST_CALLS = 5
# Control characters except the line feed, line separators, overrides of the writing direction, and lone surrogates.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def render_all(diagnostics: Iterable[Diagnostic], texts: dict[str, str]) -> str:
    return "\n\n".join(render(each, texts) for each in diagnostics)


def render(diagnostic: Diagnostic, texts: dict[str, str]) -> str:
    lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    if diagnostic.span is not None:
        lines += _excerpt(diagnostic.span, texts, "-->")
    for call in diagnostic.calls[:_MOST_CALLS]:
        lines += _excerpt(call, texts, "called from")
    if diagnostic.fields.get("point"):
        lines.append("  at " + name_point(diagnostic.fields["point"]))
    return harmless("\n".join([*lines, f"  remedy: {diagnostic.remedy}"]))


def harmless(text: str) -> str:
    """Escapes control characters, so that a document's or a table's text cannot move the cursor or reorder a line."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _excerpt(span: Span, texts: dict[str, str], arrow: str) -> list[str]:
    heading = f"  {arrow} {span.file}:{span.line}:{span.column}"
    lines = _lines(texts.get(span.file, ""))
    if span.file not in texts or span.line > len(lines):
        return [heading]
    line, start = lines[span.line - 1].replace("\t", " "), span.column - 1
    end = span.end_column - 1 if span.end_line == span.line else len(line)
    left = max(0, start - _WIDEST_LINE // 2) if len(line) > _WIDEST_LINE else 0
    right = left + _WIDEST_LINE
    underline = " " * _width(line[left:start]) + "^" * max(1, _width(line[start : min(end, right)]))
    number = str(span.line)
    return [heading, f"  {number} | {line[left:right]}", f"  {' ' * len(number)} | {underline}"]


@lru_cache(maxsize=4)  # one large file may have a thousand errors
def _lines(text: str) -> list[str]:
    return text.split("\n")


def _width(text: str) -> int:
    """Counts the terminal columns that a text takes."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in harmless(text)
    )
