"""Diagnostics for a terminal: the message, the source line with the span underlined, and the remedy."""

import unicodedata
from collections.abc import Iterable

from tracelang.errors import Diagnostic, Span

_WIDEST_LINE = 160
_MOST_CALLS = 5


def render_all(diagnostics: Iterable[Diagnostic], texts: dict[str, str]) -> str:
    return "\n\n".join(render(each, texts) for each in diagnostics)


def render(diagnostic: Diagnostic, texts: dict[str, str]) -> str:
    lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    if diagnostic.span is not None:
        lines += _excerpt(diagnostic.span, texts, "-->")
    for call in diagnostic.calls[:_MOST_CALLS]:
        lines += _excerpt(call, texts, "called from")
    if diagnostic.fields.get("point"):
        lines.append("  at " + ", ".join(f"{name}={label}" for name, label in diagnostic.fields["point"].items()))
    return harmless("\n".join([*lines, f"  remedy: {diagnostic.remedy}"]))


def harmless(text: str) -> str:
    """Text from documents and tables cannot move the cursor or recolour the terminal."""
    return "".join(c if c == "\n" or unicodedata.category(c) not in ("Cc", "Cs") else ascii(c)[1:-1] for c in text)


def _excerpt(span: Span, texts: dict[str, str], arrow: str) -> list[str]:
    heading = f"  {arrow} {span.file}:{span.line}:{span.column}"
    lines = texts.get(span.file, "").split("\n")
    if span.file not in texts or span.line > len(lines):
        return [heading]
    line, start = lines[span.line - 1].replace("\t", " "), span.column - 1
    end = span.end_column - 1 if span.end_line == span.line else len(line)
    left = max(0, start - _WIDEST_LINE // 2) if len(line) > _WIDEST_LINE else 0
    right = left + _WIDEST_LINE
    underline = " " * _width(line[left:start]) + "^" * max(1, _width(line[start : min(end, right)]))
    number = str(span.line)
    return [heading, f"  {number} | {line[left:right]}", f"  {' ' * len(number)} | {underline}"]


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in harmless(text)
    )
