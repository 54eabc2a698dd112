"""Hover in `.tl`: a name's documentation, its value's dimensions, and the tokens that a position hits."""

from typing import Any

from lsprotocol import types

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Builtin, Closure, Position, Reading
from tracelang.compiler.sweeps.swept import cells_of
from tracelang.errors import Span
from tracelang.grammar import syntax as s
from tracelang.grammar.tokens import scan
from tracelang.ir.nodes import Tensor
from tracelang.lsp.analysis import Analysis, Sightings
from tracelang.lsp.describing import describe, tokens_hit
from tracelang.lsp.documentation import declared, predefined
from tracelang.lsp.project import Project
from tracelang.lsp.symbols import occurrence_at, outline_of
from tracelang.lsp.text import Cursor, code_block, encloses, markdown, start_of, touches


def hover(project: Project, analysis: Analysis, cursor: Cursor) -> types.Hover | None:
    text, seen = analysis.text, analysis.seen
    under = [each for each in scan(text.content) if each.kind != "newline" and touches(each.span(""), cursor)]
    if not under or under[-1].kind == "comment":
        return None
    token = under[-1]
    span = token.span(str(text.path))
    around = [node for node in outline_of(text).nodes if encloses(node.span, span)][::-1]  # the innermost first
    entry, value = None, _value(seen, span, around)
    if token.kind == "name":
        found = occurrence_at(project, text, start_of(span), seen)
        entry = declared(found.symbol) if found else predefined(token.text) if _is_free(seen, span, around) else None
    facts = describe(seen.ctx, seen.sampler, value) if seen.ctx and value is not None and token.kind == "name" else []
    hits = _hits(seen.ctx, seen, span, around, value) if seen.ctx else []
    if not (entry or facts or hits):
        return None
    heading = code_block(entry.heading, language="tracelang") if entry else ""
    contents = markdown(heading, entry.meaning if entry else "", code_block(*facts), code_block(*hits))
    return types.Hover(contents, text.range(span))


def _is_free(seen: Sightings, span: Span, around: list[s.Syntax]) -> bool:
    """Whether it can be a built-in or a component, unlike the `answer` in `rows.answer` or in `run(x, answer=y)`."""
    match around:
        case [s.Name(), s.Attribute(name=name) as read, *_] if name.span == span:
            return (
                all(isinstance(cell, Reading) for cell in cells_of(seen.values[read.span]))
                if read.span in seen.values
                else True
            )
    return not around or isinstance(around[0], s.Name | s.Unparsed)


def _value(seen: Sightings, span: Span, around: list[s.Syntax]) -> Any:
    """A field stands for the whole read, a called function for what the call gives, and a keyword for its argument."""
    match around:
        case [s.Name(), s.Attribute(name=name) as read, *_] if name.span == span:
            span = read.span
        case [s.Name(), s.Call(function=function) as call, *_] if function.span == span:
            span = call.span
        case [s.Argument(value=given), *_]:
            span = given.span
    value = seen.values.get(span)
    return None if isinstance(value, Builtin | Closure) else value


def _hits(ctx: Context, seen: Sightings, span: Span, around: list[s.Syntax], value: Any) -> list[str]:
    placed = [seen.positioned[node.span] for node in around if node.span in seen.positioned][:1]
    for chain in (node for node in around[:1] if isinstance(node, s.Chain)):  # on the `@` itself
        following = [operand.span for _, operand in chain.rest if start_of(operand.span) > start_of(span)][:1]
        placed = [seen.positioned[each] for each in following if each in seen.positioned] or placed
    on = [cell.source.prompts for each in placed for cell in cells_of(each) if isinstance(cell, Reading)]
    values = (seen.values[node.span] for node in around if node.span in seen.values)
    enclosing = [each for each in values if any(isinstance(cell, Position) for cell in cells_of(each))]
    own = [] if any(isinstance(cell, Tensor) for cell in cells_of(value)) else [value]
    return next(filter(None, (tokens_hit(ctx, each, on) for each in (*own, *enclosing, *placed))), [])
