"""Positions, and the tokens that they name in each row."""

import itertools
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tracelang import limits
from tracelang.compiler.frontend.base.columns import FieldPath, as_text, convert, follow, keys_of
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import (
    Column,
    Position,
    Reading,
    SliceValue,
    is_list,
    not_constant,
    require,
    wrong_type,
)
from tracelang.errors import TracelangError, refusal, suggest
from tracelang.ir.locating import Found, Plan, Row, choose, find, matches_of, overlapping
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import ALIGNMENT_MISSING, HashedTuple, Ragged
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Prompts, Selection

EVERY_TOKEN = Position("all")
PROMPT = Position("prompt")
QUERY = Position("query")

GENERATED = Position("generated")
ANSWER = Position("answer")
EOS = Position("eos")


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
    return type(value) is int or isinstance(value, SliceValue) or is_list(value)


def cut(position: Position, index: Any) -> Position:
    if is_list(index):
        limits.count_visits(4 * len(index))
        index = tuple(require(item, int, "Each item of a list of positions") for item in index)
        if not index or len(set(index)) < len(index):
            fault = "names a token twice" if index else "is empty"
            raise refusal("bad_value", f"This list of positions {fault}.", "Name each token once.")
        return Position("items", (position, index))
    if isinstance(index, SliceValue):
        return Position("slice", (position, index))
    return _item(position, require(index, int, "The index of a position"))


@lru_cache(maxsize=4096)
def _item(position: Position, index: int) -> Position:
    """One object for all the points of a sweep, so that it is hashed once."""
    return Position("item", (position, index))


def inside(outer: Position, inner: Any) -> Position:
    """A second `@`: integers count within the first, and any other position is intersected with it."""
    return cut(outer, inner) if is_cut(inner) else Position("inside", (as_position(inner), outer))


def is_single(position: Position) -> bool:
    if position.form in ("shift", "inside"):
        return any(isinstance(part, Position) and is_single(part) for part in position.args)
    return position.form in ("item", "query", "eos")


def mentions(position: Position, form: str) -> bool:
    return position.form == form or any(isinstance(p, Position) and mentions(p, form) for p in position.args)


def describe(position: Position) -> str:
    parts: list[Any] = [describe(part) if isinstance(part, Position) else part for part in position.args]
    match position.form, parts:
        case (("item" | "items" | "slice"), [source, index]):
            if isinstance(index, SliceValue):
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
    return 'segment("eos")' if position.form == "eos" else position.form


def resolve(ctx: Context, position: Position, prompts: Prompts) -> Selection:
    def compute() -> Selection:
        if mentions(position, "query"):
            remedy = "Use it in a place's own `key=`, as in `attention_probs[5, key=query - 1]`."
            raise refusal("bad_position", "`query` has no meaning here.", remedy)
        selection = _select(ctx, position, prompts)
        ctx.notes.positions.setdefault(selection, describe(position))
        return selection

    return ctx.memo(("resolve", position, prompts), compute)


def _select(ctx: Context, position: Position, prompts: Prompts) -> Selection:
    own = plans(ctx, position, prompts)

    def in_row(row: int) -> Found:
        limits.check_memory()
        return find(own[row], row_of(ctx, prompts, row))

    if _looks_at_text(position):
        return selection_of(map(in_row, range(len(own))), is_single(position))
    alike = ctx.memo(("alike", prompts), lambda: _first_alike(prompts))
    found = {row: in_row(row) for row in set(alike)}
    return selection_of(map(found.__getitem__, alike), is_single(position))


def _looks_at_text(position: Position) -> bool:
    return any(mentions(position, form) for form in ("var", "text", "segment"))


def _first_alike(prompts: Prompts) -> list[int]:
    """For each row, the first that a position cannot tell from it without looking at the text."""
    first: dict[Any, int] = {}
    missing = dict(prompts.missing)
    return [
        first.setdefault((missing.get(row), len(prompts.offsets[row]), len(ids), len(answer)), row)
        for row, (ids, answer) in enumerate(zip(prompts.ids, prompts.answers or itertools.repeat(())))
    ]


def selection_of(found: Iterable[Found], single: bool) -> Selection:
    rows: list[Any] = list(found)
    if int not in set(map(type, rows)):
        return Selection(Ragged(rows), (), single)
    missing = HashedTuple([(row, each) for row, each in enumerate(rows) if isinstance(each, int)])
    return Selection(Ragged([() if isinstance(each, int) else each for each in rows]), missing, single)


def passes_prompt(position: Position) -> bool:
    """Whether, under generation, it can name tokens after the prompt."""
    return any(mentions(position, form) for form in ("all", "generated", "eos"))


def known_before_generation(position: Position) -> bool:
    """Whether its tokens are known before generating, apart from those that a row stops short of."""
    if not passes_prompt(position) or position.form in ("all", "generated"):
        return True
    if position.form == "union":
        return all(
            known_before_generation(part) and not (passes_prompt(part) and is_single(part)) for part in position.args
        )
    if position.form not in ("item", "slice"):
        return False
    source, index = position.args
    bounds = index if isinstance(index, SliceValue) else (index,)
    return known_before_generation(source) and all(bound is None or bound >= 0 for bound in bounds)


def within_generated(position: Position) -> bool:
    if position.form in ("item", "items", "slice", "var", "text"):
        source = position.args[2 if position.form in ("var", "text") else 0]
        return source is not None and within_generated(source)
    return position.form in ("generated", "eos")


def only_known_later(position: Position) -> TracelangError:
    message = f"`{describe(position)}` is known only once generation has ended, and a write cannot wait for that."
    return refusal(
        "bad_position", message, "Use a prompt position, `generated[k]` with k of 0 or more, or a whole frame."
    )


def plans(ctx: Context, position: Position, prompts: Prompts) -> tuple[Plan, ...]:
    """For each row, the position with whatever the prompt alone decides already found."""

    def compute() -> tuple[Plan, ...]:
        missing, rows = dict(prompts.missing), range(len(prompts.rows))
        if len(missing) < len(rows) and not _looks_at_text(position):
            shared = _plan(ctx, position, prompts, 0)
            return tuple([("found", missing[row]) if row in missing else shared for row in rows])
        limits.check_memory(150 * position.size * len(rows))
        return tuple(("found", missing[row]) if row in missing else _plan(ctx, position, prompts, row) for row in rows)

    return ctx.memo(("plans", position, prompts), compute)


def row_of(ctx: Context, prompts: Prompts, row: int, query: int = 0) -> Row:
    """Under generation, as if the row used all its tokens."""
    new = prompts.answers[row] if prompts.answers else (0,) * (prompts.generation.tokens if prompts.generation else 0)
    return Row(len(prompts.offsets[row]), prompts.length(row), new, ctx.tokenizer.decode, query=query)


def _plan(ctx: Context, position: Position, prompts: Prompts, row: int) -> Plan:
    form, args = position.form, position.args
    if form in ("generated", "eos", "answer"):
        if (prompts.answers if form == "answer" else prompts.generation) is None:
            option = "answer=column" if form == "answer" else "generate=20"
            raise refusal("bad_position", f"This run has no `{describe(position)}`.", f"Add `{option}` to `run`.")
        return "eos" if form == "eos" else "new", None
    if form == "segment":
        return "found", _segment(prompts, row, *args)
    if form in ("var", "text"):
        return _search(ctx, position, prompts, row)
    inner = [_plan(ctx, part, prompts, row) for part in args if isinstance(part, Position)]
    own = next(
        (tuple(part) if isinstance(part, SliceValue) else part for part in args if not isinstance(part, Position)), None
    )
    if form == "shift":
        own = (own, prompts.generation is not None and not passes_prompt(position) and not mentions(position, "query"))
    return form, own, *inner


def _search(ctx: Context, position: Position, prompts: Prompts, row: int) -> Plan:
    name, nth, within, on = position.args
    source = on or prompts
    if len(source.rows) != len(prompts.rows):
        raise row_count_mismatch(len(prompts.rows), len(source.rows))
    column, needle = source.column, name
    if position.form == "var":
        needle = ctx.memo(("variable", column, name), lambda: _variable(column, name))[row]
    if not needle or len(source.offsets[row]) != len(prompts.offsets[row]):
        return "found", ALIGNMENT_MISSING
    scope = _plan(ctx, within or PROMPT, prompts, row)
    if within is not None and (passes_prompt(within) or mentions(within, "answer")):
        return "search", (needle, nth), scope
    return "match", (matches_of(source.texts[row], source.offsets[row], needle), nth), scope


def _segment(prompts: Prompts, row: int, role: str, nth: int | None) -> Found:
    if not prompts.is_chat:
        message = f'`segment("{role}")` is a chat turn, and these prompts are plain text.'
        raise refusal("bad_position", message, "Run `chat(column)`, or use `var` or `text`.")
    turns = [
        overlapping(prompts.offsets[row], start, end) for who, start, end in prompts.turns[row] or () if who == role
    ]
    return choose(turns, nth) or ALIGNMENT_MISSING


def _variable(column: Column, name: str) -> tuple[str | None, ...]:
    """One source serves the whole table: falling back row by row would mix up clean and corrupt values."""
    fields = column.parts or (column,)
    own = [found for each in fields if (found := _first_of(each, _own_paths(each.path, name)))]
    if len({found.cells for found in own}) > 1:
        message = f"These prompts join several fields, and more than one has a `{name}` of its own."
        raise refusal("bad_position", message, f'Name its column instead, as in `var("{own[0].name}")`.')
    source = next(filter(None, (*own, *(_first_of(each, [(name,)]) for each in (column, *fields)))), None)
    if source is not None:
        return convert(source, lambda cell: as_text(cell).strip(), "text", "Give one word or phrase a row.")
    records = column.table.records
    nested = [key for path in _own_paths(column.path, name)[:-1] for key in keys_of(follow(records, path[:-1]) or ())]
    known = keys_of(records) + nested
    remedy = suggest(name, known, f'Add a column `{name}` to the table, or look for a literal with `text("…")`.')
    raise refusal("bad_position", f"The rows of `{column.name}` have no variable `{name}`.", remedy, known=known)


def _own_paths(path: FieldPath, name: str) -> list[FieldPath]:
    fields = [at for at, step in enumerate(path) if isinstance(step, str)]
    siblings = [(*path[:at], f"{path[at]}_variables", *path[at + 1 :], name) for at in reversed(fields)]
    return [*siblings, *((f"{path[at]}_{name}",) for at in fields[-1:])]


def _first_of(column: Column, paths: list[FieldPath]) -> Column | None:
    found = ((path, follow(column.table.records, path)) for path in paths)
    return next((Column(column.table, path, cells) for path, cells in found if cells is not None), None)
