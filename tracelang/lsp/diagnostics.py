"""Converts the compiler's diagnostics to the protocol's, and offers quick fixes for those that suggest a spelling."""

import difflib
import re
from pathlib import Path

from lsprotocol import types

from tracelang.errors import Diagnostic, Span, name_point
from tracelang.grammar import syntax as s
from tracelang.lsp.analysis import Analysis
from tracelang.lsp.project import Project, real
from tracelang.lsp.symbols import imported_path, outline_of
from tracelang.lsp.text import Text, end_of, start_of

_SOURCE = "tracelang"
_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}
_SUGGESTION = re.compile(r"Did you mean `([^`]+)`\?|^Write `(true|false)`\.")


def published(project: Project, analysis: Analysis) -> list[types.Diagnostic]:
    text = analysis.text
    found = [_converted(project, text, each) for each in analysis.diagnostics]
    if analysis.sample_notice:
        span = next(iter(text.matches(r'^\s*sweep\b|"sweep"', text.whole)), _first_line(text))
        message = f"{analysis.sample_notice}\n`tracelang validate` checks them all."
        found.append(types.Diagnostic(text.range(span), message, types.DiagnosticSeverity.Information, source=_SOURCE))
    return found


def _converted(project: Project, text: Text, diagnostic: Diagnostic) -> types.Diagnostic:
    underlined = _underlined(project, text, diagnostic)
    point = name_point(diagnostic.fields.get("point", {}))
    trail = [(diagnostic.span, "found here"), *((call, "called from here") for call in diagnostic.calls)]
    related = [
        types.DiagnosticRelatedInformation(other.location(span), words)
        for span, words in trail
        if span and span != underlined and (other := project.text_named(span.file))
    ]
    return types.Diagnostic(
        text.range(underlined),
        f"{diagnostic.message}{f' (at {point})' if point else ''}\n{diagnostic.remedy}",
        _SEVERITIES[diagnostic.severity],
        code=diagnostic.code,
        source=_SOURCE,
        tags=[types.DiagnosticTag.Unnecessary] if diagnostic.code == "unused_binding" else None,
        related_information=related or None,
    )


def _underlined(project: Project, text: Text, diagnostic: Diagnostic) -> Span:
    """Chooses what to underline. A problem in a library is shown at the call that led there, or else at the import."""
    own = [span for span in (diagnostic.span, *diagnostic.calls) if span and span.file == str(text.path)]
    if own or diagnostic.span is None:
        return own[0] if own else _first_line(text)
    library = project.text_named(diagnostic.span.file)
    imports = [each for each in outline_of(text).document if isinstance(each, s.Import)]
    direct = [
        each for each in imports if library and real(imported_path(each, text.path) or Path()) == real(library.path)
    ]
    return next(
        (each.span for each in direct or imports if direct or isinstance(each.source, s.Literal)), _first_line(text)
    )


def _first_line(text: Text) -> Span:
    return Span(str(text.path), 1, 1, 1, len(text.line(1)) + 1)


def quick_fixes(project: Project, analysis: Analysis, within: types.Range) -> list[types.CodeAction]:
    text, actions = analysis.text, []
    for diagnostic in analysis.diagnostics:
        underlined, suggestion = _underlined(project, text, diagnostic), _SUGGESTION.search(diagnostic.remedy)
        if (
            not suggestion
            or end_of(underlined) < text.cursor(within.start)
            or start_of(underlined) > text.cursor(within.end)
        ):
            continue
        meant = suggestion[1] or suggestion[2]
        if misspelt := _misspelt(text, underlined, diagnostic.message, meant):
            actions.append(
                types.CodeAction(
                    f"Change `{text.at(misspelt)}` to `{meant}`",
                    types.CodeActionKind.QuickFix,
                    diagnostics=[_converted(project, text, diagnostic)],
                    is_preferred=True,
                    edit=types.WorkspaceEdit({text.uri: [types.TextEdit(text.range(misspelt), meant)]}),
                )
            )
    return actions


def _misspelt(text: Text, underlined: Span, message: str, meant: str) -> Span | None:
    """Finds the misspelt word that a message quotes. A string may be typed far from where it is underlined."""
    quoted = {word.casefold(): word for _, word in re.findall(r"""([`"'])(.+?)\1""", message) if word != meant}
    for folded in difflib.get_close_matches(meant.casefold(), quoted, n=1):
        word = re.escape(quoted[folded])
        in_quotes = rf'(?<=["#]){word}(?=["#])'
        anywhere = [(rf"(?<!\w){word}(?!\w)", underlined), (rf"\b{word}(?==)", underlined), (in_quotes, underlined)]
        for pattern, within in [*anywhere, (in_quotes, text.whole)]:
            found = text.matches(pattern, within)
            if len(found) == 1 and (pattern == in_quotes or meant.isidentifier()):
                return found[0]
    return None
