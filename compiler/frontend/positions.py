"""Positions, and the tokens that they name in each row."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any

from tracelang.compiler.frontend.columns import as_text, convert, follow, keys_of, row_count_mismatch
from tracelang.compiler.frontend.context import Context
from tracelang.compiler.frontend.values import (
    Column,
    Cut,
    Position,
    Reading,
    is_list,
    not_constant,
    require,
    wrong_type,
)
from tracelang.compiler.ir.nodes import Tensor
from tracelang.compiler.ir.types import Prompts, Ragged, Selection
from tracelang.compiler.program import ALIGNMENT_AMBIGUOUS, ALIGNMENT_MISSING, OUT_OF_RANGE
from tracelang.errors import refusal, suggest

EVERY_TOKEN = Position("all")
PROMPT = Position("prompt")
QUERY = Position("query")

Found = tuple[int, ...] | int  # some tokens, or the reason that there are none

# Scripts that put no space between words, where a whole word cannot be told.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "IDEOGRAPHIC")


def as_position(value: Any, what: str = "A position") -> Position:
    if isinstance(value, Position):
        return value
    if is_cut(value):
        return cut(PROMPT, value)
    if isinstance(value, Reading | Tensor):
        raise not_constant(what)
    remedy = f'Write `var("{value}")` for a variable, or `text("{value}")`.' if isinstance(value, str) else None
    raise wrong_type(what, "an integer, a list of them, or a position such as `var(…)`", value, remedy)


def is_cut(value: Any) -> bool:
    return type(value) is int or isinstance(value, Cut) or is_list(value)


def cut(position: Position, index: Any) -> Position:
    if is_list(index):
        index = tuple(require(item, int, "Each item of a list of positions") for item in index)
        if not index or len(set(index)) < len(index):
            fault = "names a token twice" if index else "is empty"
            raise refusal("bad_value", f"This list of positions {fault}.", "Name each token once.")
        return Position("items", (position, index))
    if isinstance(index, Cut):
        return Position("slice", (position, index))
    return Position("item", (position, require(index, int, "The index of a position")))


def inside(outer: Position, inner: Any) -> Position:
    """A second `@`: integers count within the first, and any other position is intersected with it."""
    return cut(outer, inner) if is_cut(inner) else Position("inside", (as_position(inner), outer))


def is_single(position: Position) -> bool:
    if position.form in ("shift", "inside"):
        return any(isinstance(part, Position) and is_single(part) for part in position.args)
    return position.form in ("item", "query")


def mentions(position: Position, form: str) -> bool:
    return position.form == form or any(isinstance(p, Position) and mentions(p, form) for p in position.args)


def describe(position: Position) -> str:
    parts: list[Any] = [describe(part) if isinstance(part, Position) else part for part in position.args]
    match position.form, parts:
        case (("item" | "items" | "slice"), [source, index]):
            if isinstance(index, Cut):
                bounds = index if index.step is not None else index[:2]
                return f"{source}[{':'.join('' if bound is None else str(bound) for bound in bounds)}]"
            shown = json.dumps(index)
            return shown if source == "prompt" else f"{source}[{shown}]"
        case "shift", [source, by]:
            return f"({source} {'-' if by < 0 else '+'} {abs(by)})"
        case "union", [first, second]:
            return f"({first} | {second})"
        case "inside", [inner, outer]:
            return f"{outer} @ {inner}"
        case (("var" | "text" | "segment"), [name, nth, *_]):
            return f"{position.form}({json.dumps(name, ensure_ascii=False)}{'' if nth is None else f', nth={nth}'})"
        case (("before" | "after"), [source]):
            return f"{position.form}({source})"
    return position.form


def resolve(ctx: Context, position: Position, prompts: Prompts) -> Selection:
    def compute() -> Selection:
        if mentions(position, "query"):
            remedy = "Use it inside `key=`, as in `attention_probs[5, key=query - 1]`."
            raise refusal("bad_position", "`query` has no meaning here.", remedy)
        missing = dict(prompts.missing)
        found = (missing.get(row) or find(ctx, position, prompts, row) for row in range(len(prompts.rows)))
        selection = selection_of(found, is_single(position))
        ctx.notes.positions.setdefault(selection, describe(position))
        return selection

    return ctx.once(("resolve", position, prompts), compute)


def selection_of(found: Iterable[Found], single: bool) -> Selection:
    rows = list(found)
    missing = tuple((row, each) for row, each in enumerate(rows) if isinstance(each, int))
    return Selection(Ragged(() if isinstance(each, int) else each for each in rows), missing, single)


def cut_tokens(tokens: tuple[int, ...], index: int | Cut | tuple[int, ...]) -> Found:
    if isinstance(index, Cut):
        return tuple(index.of(tokens)) or OUT_OF_RANGE
    indices = (index,) if isinstance(index, int) else index
    if not all(-len(tokens) <= each < len(tokens) for each in indices):
        return OUT_OF_RANGE
    picked = tuple(tokens[each] for each in indices)
    return picked if len(set(picked)) == len(picked) else ALIGNMENT_AMBIGUOUS


def find(ctx: Context, position: Position, prompts: Prompts, row: int, query: int = 0) -> Found:
    length = len(prompts.ids[row])
    parts: list[Any] = [find(ctx, p, prompts, row, query) if isinstance(p, Position) else p for p in position.args]
    for part, given in zip(parts, position.args):
        if isinstance(given, Position) and isinstance(part, int):
            return part
    tokens: Iterable[int]
    match position.form, parts:
        case (("all" | "prompt"), _):
            tokens = range(length)
        case "query", _:
            tokens = (query,)
        case (("item" | "items" | "slice"), [source, index]):
            return cut_tokens(source, index)
        case "shift", [source, by]:
            tokens = [token + by for token in source] if min(source) + by >= 0 and max(source) + by < length else ()
        case "union", [first, second]:
            tokens = sorted({*first, *second})
        case "inside", [inner, outer]:
            tokens = filter(set(outer).__contains__, inner)
        case "before", [source]:
            tokens = range(min(source))
        case "after", [source]:
            tokens = range(max(source) + 1, length)
        case "segment", [role, nth]:
            return _segment(prompts, row, role, nth)
        case form, [name, nth, within, on]:
            return _search(ctx, form == "var", name, nth, within, _same_length(prompts, on, row), row)
        case _:
            raise NotImplementedError(position.form)
    return tuple(tokens) or OUT_OF_RANGE


def _same_length(prompts: Prompts, other: Prompts | None, row: int) -> Prompts | None:
    if other is None:
        return prompts
    if len(other.rows) != len(prompts.rows):
        raise row_count_mismatch(len(prompts.rows), len(other.rows))
    return other if len(other.offsets[row]) == len(prompts.offsets[row]) else None


def _search(
    ctx: Context, is_variable: bool, name: str, nth: int | None, within: Any, prompts: Prompts | None, row: int
) -> Found:
    if prompts is None:
        return ALIGNMENT_MISSING
    needle: str | None = name
    if is_variable:
        column = prompts.column
        needle = ctx.once(("variable", column, name), lambda: _variable(column, name))[row]
    if not needle:
        return ALIGNMENT_MISSING
    matches = [_overlapping(prompts, row, *span) for span in occurrences(prompts.texts[row], needle)]
    return choose([tokens for tokens in matches if tokens and (within is None or set(tokens) <= set(within))], nth)


def _segment(prompts: Prompts, row: int, role: str, nth: int | None) -> Found:
    if not prompts.is_chat:
        message = f'`segment("{role}")` is a chat turn, and these prompts are plain text.'
        raise refusal("bad_position", message, "Run `chat(column)`, or use `var` or `text`.")
    turns = [_overlapping(prompts, row, start, end) for who, start, end in prompts.turns[row] or () if who == role]
    return choose(turns, nth) or ALIGNMENT_MISSING


def choose(matches: list[tuple[int, ...]], nth: int | None) -> Found:
    if not matches:
        return ALIGNMENT_MISSING
    if nth is None:
        return matches[0] if len(matches) == 1 else ALIGNMENT_AMBIGUOUS
    return matches[nth] if -len(matches) <= nth < len(matches) else OUT_OF_RANGE


def _overlapping(prompts: Prompts, row: int, start: int, end: int) -> tuple[int, ...]:
    hit = [token for token, (a, b) in enumerate(prompts.offsets[row]) if max(a, start) < min(b, end)]
    return tuple(range(hit[0], hit[-1] + 1)) if hit else ()  # a token of spaces may have been given no offsets


def occurrences(text: str, needle: str) -> list[tuple[int, int]]:
    """Where the needle is in the text, other than as part of a longer word."""
    spans = set()
    for form in {needle, unicodedata.normalize("NFC", needle), unicodedata.normalize("NFD", needle)}:
        start = text.find(form)
        while start >= 0:
            end = start + len(form)
            if not _joined(text, start) and not _joined(text, end):
                spans.add((start, end))
            start = text.find(form, start + 1)
    return sorted(spans)


def _joined(text: str, edge: int) -> bool:
    return 0 < edge < len(text) and all(
        unicodedata.category(character)[0] in "LNM" and not unicodedata.name(character, "").startswith(_UNSPACED)
        for character in text[edge - 1 : edge + 1]
    )


def _variable(column: Column, name: str) -> tuple[str | None, ...]:
    """One source serves the whole table: falling back row by row would mix up clean and corrupt values."""
    path, records = column.path, column.table.records
    fields = [at for at, step in enumerate(path) if isinstance(step, str)]
    siblings = [(*path[:at], f"{path[at]}_variables", *path[at + 1 :]) for at in reversed(fields)]
    flat = [(f"{path[fields[-1]]}_{name}",)] if fields else []
    for source in (*((*sibling, name) for sibling in siblings), *flat, (name,)):
        cells = follow(records, source)
        if cells is not None:
            found = Column(column.table, source, cells)
            return convert(found, lambda cell: as_text(cell).strip(), "text", "Give one word or phrase a row.")
    known = keys_of(records) + [key for sibling in siblings for key in keys_of(follow(records, sibling) or ())]
    remedy = suggest(name, known, f'Add a column `{name}` to the table, or look for a literal with `text("…")`.')
    raise refusal("bad_position", f"The rows of `{column.name}` have no variable `{name}`.", remedy, known=known)
