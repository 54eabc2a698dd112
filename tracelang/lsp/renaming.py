"""References and renaming in `.tl`, across the files of a project."""

from dataclasses import replace

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from tracelang.compiler.inputs.documents import documents_under, stdlib_modules
from tracelang.grammar.tokens import scan
from tracelang.lsp.analysis import Analysis, Sightings, analyse
from tracelang.lsp.project import Project, real
from tracelang.lsp.symbols import Occurrence, Outline, Symbol, occurrence_at, occurrences, outline_of
from tracelang.lsp.text import Cursor, Text


def cannot(reason: str) -> JsonRpcException:
    return JsonRpcException(reason, types.LSPErrorCodes.RequestFailed.value)


def _everywhere(project: Project, analysis: Analysis, symbol: Symbol) -> dict[Text, list[Occurrence]]:
    home = symbol.outline.text
    name = home.at(symbol.span)
    on_disk = (path for root in project.roots or [analysis.text.path.parent] for path in documents_under(root))
    found = {}
    for path in dict.fromkeys(map(real, [analysis.text.path, home.path, *list(project.buffers), *on_disk])):
        text = analysis.text if path == real(analysis.text.path) else project.text(path)
        if text is None or text.is_json or name not in text.content:
            continue

        def uses(seen: Sightings, text: Text = text) -> list[Occurrence]:
            named = occurrences(project, outline_of(text), name, seen)
            return [each for each in named if each.symbol.identity == symbol.identity]

        own = uses(analysis.seen if text is analysis.text else Sightings(""))
        if text is not analysis.text and not all(each.is_certain for each in own):
            own = uses(analyse(project, text, None, bool).seen)
        if own:
            found[text] = own
    return found


def references(project: Project, analysis: Analysis, cursor: Cursor, with_binding: bool) -> list[types.Location]:
    here = occurrence_at(project, analysis.text, cursor, analysis.seen)
    return [
        text.location(each.span)
        for text, own in (_everywhere(project, analysis, here.symbol) if here else {}).items()
        for each in own
        if with_binding or each.span != each.symbol.span
    ]


def renamable(project: Project, analysis: Analysis, cursor: Cursor) -> Occurrence:
    here = occurrence_at(project, analysis.text, cursor, analysis.seen)
    if here is None:
        raise cannot("Only a name that a document or a library binds can be renamed.")
    if here.symbol.identity[0] in map(real, stdlib_modules().values()):
        raise cannot("This name belongs to the standard library.")
    return here


def rename(project: Project, analysis: Analysis, cursor: Cursor, new: str) -> types.WorkspaceEdit:
    """All of the uses or none: it is refused where any is in doubt, or another name would change its meaning."""
    here = renamable(project, analysis, cursor)
    old = analysis.text.at(here.span)
    if [(token.kind, token.text) for token in scan(new)] != [("name", new)] or new in ("it", "this", "_"):
        raise cannot(f"`{new}` cannot be a name.")
    changes = {}
    for text, own in _everywhere(project, analysis, here.symbol).items():
        outline, spans = outline_of(text), [each.span for each in own]
        if outline.errors:
            raise cannot(f"Mend the syntax error in {text.path.name} first: that statement may use `{old}`.")
        for doubtful in (each.span for each in own if not each.is_certain):
            where = f"line {doubtful.line} of {text.path.name}"
            raise cannot(f"Cannot tell what `{old}` means on {where}, as the check does not reach it.")
        if _structure(Outline(replace(text, content=text.replaced(spans, new)))) != _structure(outline):
            raise cannot(f"`{new}` already means something else in {text.path.name}.")
        changes[text.uri] = [types.TextEdit(text.range(span), new) for span in spans]
    return types.WorkspaceEdit(changes)


def _structure(outline: Outline) -> tuple[int, list[int | None]]:
    """For each name in the text's order, which of them binds it."""
    order = {mention.name.span: at for at, mention in enumerate(outline.mentions)}
    return outline.problems, [order.get(each.bindings[0]) if each.bindings else None for each in outline.mentions]
