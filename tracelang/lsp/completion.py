"""Completion and signature help in `.tl`. They go by tokens, since a statement that is being typed does not parse."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from lsprotocol import types
from lsprotocol.types import CompletionItemKind as Kind

from tracelang.compiler.frontend.base.columns import keys_of
from tracelang.compiler.frontend.base.values import Column, Featurizer, Place, Reading, RunValue, Table, This
from tracelang.compiler.frontend.builtins import BUILTINS, CONSTANTS
from tracelang.compiler.frontend.document import PREDEFINED
from tracelang.compiler.frontend.evaluator import AlreadyReported, Evaluator
from tracelang.compiler.frontend.interventions import places
from tracelang.compiler.frontend.model_statement import CHOICES
from tracelang.compiler.frontend.outputs import SAVE_OPTIONS
from tracelang.compiler.inputs.documents import stdlib_modules
from tracelang.compiler.sweeps.swept import Labelled, Swept, cells_of
from tracelang.errors import Span, TracelangError
from tracelang.grammar import syntax as s
from tracelang.grammar.lexer import keywords
from tracelang.grammar.parser import parse_expression
from tracelang.ir.nodes import Tensor
from tracelang.ir.types import BUILTIN_DIMS
from tracelang.lsp.analysis import Analysis
from tracelang.lsp.documentation import Entry, declared, predefined
from tracelang.lsp.project import Project
from tracelang.lsp.symbols import Outline, Symbol, origin, outline_of
from tracelang.lsp.text import Cursor, Text, end_of, markdown
from tracelang.lsp.typing_place import Typing
from tracelang.models.components import COMPONENTS

Items = Iterator[types.CompletionItem]


def complete(project: Project, analysis: Analysis, cursor: Cursor) -> list[types.CompletionItem]:
    typing = Typing(analysis.text, cursor)
    by_label: dict[str, types.CompletionItem] = {}
    for item in _items(project, analysis, typing):  # the nearest first, as that is what a name would mean
        item.sort_text = f"{len(by_label):04}"
        by_label.setdefault(item.label, item)
    return list(by_label.values())


def item(label: str, kind: Kind, entry: Entry | None = None) -> types.CompletionItem:
    if entry is None:
        return types.CompletionItem(label, kind=kind)
    kind = kind if entry.parameters is None else Kind.Function
    return types.CompletionItem(label, kind=kind, detail=entry.heading, documentation=markdown(entry.meaning))


def _plain(labels: Iterable[str], kind: Kind, suffix: str = "") -> Items:
    return (item(label + suffix, kind) for label in labels)


def _items(project: Project, analysis: Analysis, typing: Typing) -> Items:
    words = [token.text for token in typing.before]
    if typing.word.kind == "string":
        yield from _in_string(analysis, typing, words)
    elif typing.word.kind not in ("name", "keyword"):
        return
    elif words[:1] == ["from"]:
        yield from _importable(project, analysis.text, words)
    elif words[:1] == ["model"]:
        yield from _plain(["true", "false"], Kind.Keyword) if words[-1] == "=" else _plain(CHOICES, Kind.Property, "=")
    elif words[-1:] == ["."]:
        yield from _fields(analysis, _value_before(analysis, typing, len(words) - 1))
    elif words[:1] == ["save"] and "to" in words and typing.before[-1].ends_value:
        yield from _plain(SAVE_OPTIONS, Kind.Property, "=")
    else:
        if typing.opened and words[-1] in ("(", "[", ","):
            given = typing.arguments(typing.opened[-1])
            yield from _plain(
                (name for name in _keywords(project, analysis, typing) if name not in given), Kind.Property, "="
            )
        yield from _names(project, analysis.text, typing)


def _names(project: Project, text: Text, typing: Typing) -> Items:
    outline = outline_of(text)
    yield from _plain(typing.local_names(), Kind.Variable)
    for name, span in outline.top_level.items():
        if end_of(outline.statements[span].span) < typing.start:
            yield item(name, Kind.Variable, declared(origin(project, Symbol(outline, span))))
    for names, kind in ((COMPONENTS, Kind.Field), (BUILTINS, Kind.Function), (CONSTANTS, Kind.Constant)):
        yield from (item(name, kind, predefined(name)) for name in names)
    yield from _plain(sorted(keywords()), Kind.Keyword)
    above = [
        each
        for each in outline.document
        if isinstance(each, s.Model | s.Import) and each.span.end_line < typing.first_line
    ]
    line = above[-1].span.end_line if above else typing.first_line - 1
    at = types.Position(line, 0)
    for module, path in stdlib_modules().items():
        library = project.text(path)
        for each in _exports(project, outline_of(library)) if library else ():
            each.label_details = types.CompletionItemLabelDetails(description=module)
            each.additional_text_edits = [types.TextEdit(types.Range(at, at), f"from {module} import {each.label}\n")]
            if each.label not in outline.top_level:
                yield each


def _exports(project: Project, library: Outline) -> Items:
    public = ((name, span) for name, span in library.top_level.items() if not name.startswith("_"))
    return (item(name, Kind.Variable, declared(origin(project, Symbol(library, span)))) for name, span in public)


def _importable(project: Project, text: Text, words: list[str]) -> Items:
    if len(words) < 3:
        yield from _plain(["import"], Kind.Keyword) if words[1:] else _plain(stdlib_modules(), Kind.Module)
    elif library := project.text(stdlib_modules().get(words[1], text.path.parent / words[1].strip('"'))):
        yield from (each for each in _exports(project, outline_of(library)) if each.label not in words[3:])


def _value_before(analysis: Analysis, typing: Typing, end: int) -> Any:
    """The value of the name, call or index that ends before a token, or None."""
    ctx, known = analysis.seen.ctx, analysis.seen.by_name
    try:
        node = parse_expression(typing.operand_before(end), "")
        fields = {id(each.name) for each in s.descendants(node) if isinstance(each, s.Attribute)}
        names = {each.name for each in s.descendants(node) if isinstance(each, s.Name) and id(each) not in fields}
        return Evaluator(ctx).value(node, ChainMap(known)) if ctx and names <= {*known, *PREDEFINED} else None
    except (TracelangError, AlreadyReported):
        return None


def _columns(value: Any) -> list[str]:
    cells = (cell for cell in cells_of(value)[:1] if isinstance(cell, Table | Column))
    return [key for cell in cells for key in keys_of(cell.records if isinstance(cell, Table) else cell.cells)]


def _fields(analysis: Analysis, value: Any) -> Items:
    first = next(iter(cells_of(value)), None)
    yield from _plain(filter(str.isidentifier, _columns(value)), Kind.Field)
    if isinstance(first, Labelled) and not first.ticks:
        yield from _plain(first.labels, Kind.Field)
    if isinstance(first, Featurizer) and any(part.kind == "gate" for part in first.parts()):
        yield item("mask", Kind.Field)
    if first is None or isinstance(first, RunValue | This):
        known, ctx = analysis.seen.by_name.items(), analysis.seen.ctx
        bound = (
            name for name, own in known if name not in COMPONENTS and any(isinstance(c, Place) for c in cells_of(own))
        )
        yield from _plain(bound, Kind.Variable)
        present = (name for name in COMPONENTS if ctx is None or not ctx.model.why_missing(name))
        yield from (item(name, Kind.Field, predefined(name)) for name in present)
        yield from _plain(
            ("text", "tokens") if isinstance(first, RunValue) and first.prompts.generation else (), Kind.Field
        )


def _keywords(project: Project, analysis: Analysis, typing: Typing) -> list[str]:
    if typing.before[typing.opened[-1]].text == "(":
        called = _called(project, analysis.text, typing, typing.opened[-1])
        if called is None:
            return []
        by_position = (called.parameters or ())[
            : sum(keyword is None for keyword in typing.arguments(typing.opened[-1])[:-1])
        ]
        taken = {each.partition("=")[0].strip() for each in takewhile(lambda each: each != "…", by_position)}
        return [name for name in called.keywords if name not in taken]
    value = _value_before(analysis, typing, typing.opened[-1])
    names = [name for axis in value.axes for name in axis.shown.variables] if isinstance(value, Swept) else []
    first = next(iter(cells_of(value)), None)
    first = first.place if isinstance(first, Reading) else first
    if isinstance(first, Place) and analysis.seen.ctx:
        return [*places.slice_names(analysis.seen.ctx, first), *names]
    return [*(first.type.names if isinstance(first, Tensor) else ()), *names]


def _in_string(analysis: Analysis, typing: Typing, words: list[str]) -> Items:
    labels: Iterable[Any] = ()
    if words[:1] == ["model"] and words[-1] == "=":
        labels = (choice for choice in CHOICES.get(words[-2]) or () if isinstance(choice, str))
    elif words[-2:] == ["var", "("]:
        labels = (name for value in analysis.seen.by_name.values() for name in _columns(value))
    elif typing.keyword() == "over":
        tensors = (
            cell for value in analysis.seen.by_name.values() for cell in cells_of(value)[:1] if isinstance(cell, Tensor)
        )
        labels = [*BUILTIN_DIMS, "layer", *(name for tensor in tensors for name in tensor.type.names)]
    elif words[-1:] == ["["]:
        labels = _columns(_value_before(analysis, typing, len(words) - 1))
    start = typing.word
    typed = analysis.text.range(Span("", start.line, start.column + 1, *typing.cursor))
    for each in _plain(labels, Kind.Value):
        each.text_edit = types.TextEdit(typed, each.label.replace("\\", "\\\\").replace('"', '\\"'))
        yield each


def _called(project: Project, text: Text, typing: Typing, bracket: int) -> Entry | None:
    outline, name = outline_of(text), typing.callee(bracket)
    bindings = [
        mention.name.span
        for mention in outline.mentions
        if mention.name.name == name and mention.bindings == (mention.name.span,)
        if mention.name.span == outline.top_level.get(name) or mention.name.span.line >= typing.first_line
        if mention.name.span.line < typing.cursor[0]
    ]
    entry = declared(origin(project, Symbol(outline, bindings[-1]))) if bindings else predefined(name or "")
    return entry if entry and entry.parameters is not None else None


def signature_help(project: Project, text: Text, cursor: Cursor) -> types.SignatureHelp | None:
    typing = Typing(text, cursor)
    for bracket in reversed(typing.opened):
        if typing.before[bracket].text == "{":
            break
        if called := _called(project, text, typing, bracket):
            shown = called.parameters or ()
            *earlier, keyword = typing.arguments(bracket)
            position = len(earlier)
            names = [each.partition("=")[0].strip() for each in shown]
            any_count = names.index("…") if "…" in names else position
            active = (
                min(position, any_count)
                if keyword is None
                else names.index(keyword)
                if keyword in names
                else len(names)
            )
            parameters, start = [], called.heading.index("(") + 1
            for each in shown:  # by offsets, since one parameter's text may be part of another's
                ends = (text.codec.client_num_units(called.heading[:at]) for at in (start, start + len(each)))
                parameters.append(types.ParameterInformation((next(ends), next(ends))))
                start += len(each) + len(", ")
            signature = types.SignatureInformation(called.heading, markdown(called.meaning), parameters)
            return types.SignatureHelp([signature], 0, active)
    return None
