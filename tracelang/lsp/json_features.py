"""Hover, navigation and renaming in JSON documents."""

import json
from dataclasses import replace

from lsprotocol import types

from tracelang.ir.nodes import Read, Run
from tracelang.ir.types import Selection
from tracelang.lsp.analysis import Analysis, analyse
from tracelang.lsp.describing import dimensions, hit_lines
from tracelang.lsp.documentation import predefined
from tracelang.lsp.json_completion import schemas_at
from tracelang.lsp.json_outline import Field, declaration_of, field_at, fields_of, uses_of
from tracelang.lsp.project import Project
from tracelang.lsp.renaming import cannot
from tracelang.lsp.text import Cursor, Text, code_block, encloses, markdown
from tracelang.models.components import COMPONENTS


def hover(_: Project, analysis: Analysis, cursor: Cursor) -> types.Hover | None:
    text = analysis.text
    field = field_at(text, cursor)
    if field is None:
        return None
    component = predefined(field.word) if field.ends_with("component") and field.word in COMPONENTS else None
    meanings = [each["description"] for each in schemas_at(text, field.path) if "description" in each]
    parts = [component.meaning if component else "", *meanings[:1], code_block(*_measured(analysis, field))]
    return types.Hover(markdown(*parts), text.range(field.span)) if any(parts) else None


def _measured(analysis: Analysis, field: Field) -> list[str]:
    """On a read or a write, or its `pos`: the dimensions, and the tokens, at the first point."""
    compiled, fields = analysis.compilation.compiled, fields_of(analysis.text)
    owner = declaration_of(analysis.text, field)
    if "pos" in field.path:
        owner = next((each for each in fields if each.path == field.path[: field.path.index("pos")]), None)
    if compiled is None or owner is None or owner.declares not in ("reads", "writes"):
        return []
    last = [each for each in fields if each.path[: len(owner.path)] == owner.path][-1].span
    extent = owner.span._replace(end_line=last.end_line + 1, end_column=1)
    after = [each.span for each in fields if each.span > last][:1]
    extent = extent._replace(end_line=after[0].line, end_column=after[0].column) if after else extent
    for node in compiled.nodes:
        run = node.run if isinstance(node, Read) else node
        for each in (node,) if isinstance(node, Read) else node.writes if isinstance(node, Run) else ():
            prompts = compiled.ctx.notes.run_prompts.get(run)
            if each.span and prompts and encloses(extent, each.span):
                hits = hit_lines(compiled.ctx, prompts, Selection.of(each.region))
                return [dimensions(each.type), *hits] if isinstance(each, Read) else hits
    return []


def _declaration_at(text: Text, cursor: Cursor) -> Field | None:
    field = field_at(text, cursor)
    return declaration_of(text, field) if field else None


def definition(text: Text, cursor: Cursor) -> types.Location | None:
    declaration = _declaration_at(text, cursor)
    return text.location(declaration.inner) if declaration else None


def references(_: Project, analysis: Analysis, cursor: Cursor, with_binding: bool) -> list[types.Location]:
    text, declaration = analysis.text, _declaration_at(analysis.text, cursor)
    uses = uses_of(text, declaration) if declaration else []
    return [text.location(each.inner) for each in uses if with_binding or each != declaration]


def renamable(text: Text, cursor: Cursor) -> tuple[Field, Field]:
    field, declaration = field_at(text, cursor), _declaration_at(text, cursor)
    if field is None or declaration is None:
        raise cannot("Only a name that the document declares can be renamed.")
    return field, declaration


def rename(project: Project, analysis: Analysis, cursor: Cursor, new: str) -> types.WorkspaceEdit:
    """The compiler has the last word, since some names have a meaning of their own, as `base` and `original` do."""
    text, written = analysis.text, json.dumps(new, ensure_ascii=False)[1:-1]
    spans = [each.inner for each in uses_of(text, renamable(text, cursor)[1])]
    if analysis.compilation.compiled is None:
        raise cannot("Mend the document's errors first, so that the result can be checked.")
    for error in analyse(project, replace(text, content=text.replaced(spans, written)), None, bool).compilation.errors:
        raise cannot(f"That would break the document. {error.message}")
    return types.WorkspaceEdit({text.uri: [types.TextEdit(text.range(span), written) for span in spans]})


def document_symbols(text: Text) -> list[types.DocumentSymbol]:
    return [
        types.DocumentSymbol(
            each.word, types.SymbolKind.Variable, text.range(each.span), text.range(each.inner), each.declares
        )
        for each in fields_of(text)
        if each.declares and each.word.strip()
    ]
