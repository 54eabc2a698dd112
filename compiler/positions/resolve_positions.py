"""Resolves a position against prompts, which gives each row's token indices or the reason that it has none.

The pass is required, and runs as each read or write is made. A position decides a value's length and its missing rows,
so a value has no type until its position has been resolved.

There are two steps. A position becomes a *plan* for each row, which holds whatever needs the prompt's text. Then
`ir.locating.find` runs the plan. Where generation decides the position, the interpreter runs the plan instead.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from tracelang import limits
from tracelang.compiler.positions.filled import slots_of
from tracelang.compiler.positions.position import EVERY_TOKEN, PROMPT, Position, SliceValue
from tracelang.errors import refusal
from tracelang.ir.locating import Found, Plan, Row, choose, find, matches_of, overlapping
from tracelang.ir.program import ALIGNMENT_MISSING, NO_KEY, OUT_OF_RANGE, HashedTuple, Missing, PerRow, Ragged
from tracelang.ir.shapes import row_count_mismatch
from tracelang.ir.types import Prompts, Selection, TokenPositions, merge_missing

# The forms that may differ between rows of equal length.
_BY_ROW = ("var", "text", "cells", "segment", "content", "from")


@dataclass
class Resolution:
    """The state of this pass for one document: how it looks things up, and what it has already worked out."""

    variable: Callable[[Prompts, str], Sequence[str | None]]  # gives each row's value for `var(name)`
    reply_starts: Callable[[Prompts], Sequence[int]]  # gives the character at which each chat's reply is introduced
    as_written: dict[Selection, str] = field(default_factory=dict)  # the first position that gave each selection
    selections: dict[tuple[Position, Prompts], Selection] = field(default_factory=dict)
    plans: dict[tuple[Position, Prompts], tuple[Plan, ...]] = field(default_factory=dict)
    rows_alike: dict[Prompts, list[int]] = field(default_factory=dict)
    filled: dict[tuple[Prompts, str], list[list[tuple[int, int]]] | None] = field(default_factory=dict)


def resolve_positions(state: Resolution, position: Position, prompts: Prompts) -> Selection:
    """Returns the tokens that a position names in each row of the prompts.

    Before:

        run(["the cat saw Ann", "Ann ran"]).ln_final @ text("Ann")

    After, the read holds the indices for each row:

        %0 = run [[261,301,315,276],[263,312]]
        %1 = read ln_final @ [[3],[0]] (%0) : [row 2, token 1, feature 32]

    A row in which the position names nothing is not refused. The selection lists it as missing, with the reason.
    """
    selection = state.selections.get((position, prompts))
    if selection is None:
        if position.mentions("query"):
            remedy = "Use it in a place's own `key=`, as in `attention_probs[5, key=query - 1]`."
            raise refusal("bad_position", "`query` has no meaning here.", remedy)
        selection = selection_of(_find_in_rows(state, position, prompts), position.is_single())
        state.selections[position, prompts] = selection
        state.as_written.setdefault(selection, str(position))
    return selection


def _find_in_rows(state: Resolution, position: Position, prompts: Prompts) -> Iterable[Found]:
    plans = plan_rows(state, position, prompts)

    def in_row(row: int) -> Found:
        limits.check_memory()
        return find(plans[row], _row(state, prompts, row))

    if position.mentions(*_BY_ROW):
        return map(in_row, range(len(plans)))
    if prompts not in state.rows_alike:
        state.rows_alike[prompts] = _first_alike(prompts)
    found = {row: in_row(row) for row in set(state.rows_alike[prompts])}
    return map(found.__getitem__, state.rows_alike[prompts])


def _first_alike(prompts: Prompts) -> list[int]:
    """Maps each row to the first row with the same lengths. Only a search of the text can tell such rows apart."""
    first: dict[tuple[int | None, int, int, int], int] = {}
    missing = dict(prompts.missing)
    return [
        first.setdefault((missing.get(row), len(prompts.offsets[row]), len(ids), len(answer)), row)
        for row, (ids, answer) in enumerate(zip(prompts.ids, prompts.answers or itertools.repeat(())))
    ]


def _row(state: Resolution, prompts: Prompts, row: int, query: int = 0) -> Row:
    """Describes a row to `find`. A row that generates is taken to generate as many tokens as it may."""
    new = prompts.answers[row] if prompts.answers else (0,) * (prompts.generation.tokens if prompts.generation else 0)
    return Row(len(prompts.offsets[row]), prompts.length(row), new, prompts.model.tokenizer.decode, query=query)


def selection_of(found: Iterable[Found], single: bool) -> Selection:
    rows = list(found)
    tokens = Ragged([() if isinstance(each, int) else each for each in rows])
    if int not in set(map(type, rows)):
        return Selection(tokens, (), single)
    return Selection(tokens, HashedTuple([(row, own) for row, own in enumerate(rows) if isinstance(own, int)]), single)


def without_rows(selection: Selection, excluded: Missing) -> Selection:
    return _without_rows(selection, excluded) if excluded and excluded != selection.missing else selection


@lru_cache(maxsize=1024)
def _without_rows(selection: Selection, excluded: Missing) -> Selection:
    missing = dict(merge_missing(excluded, selection.missing))
    return selection_of((missing.get(row) or own for row, own in enumerate(selection.tokens)), selection.single)


# Plans


def plan_rows(state: Resolution, position: Position, prompts: Prompts) -> tuple[Plan, ...]:
    """Returns the position's plan for each row."""
    if (position, prompts) not in state.plans:
        missing, rows = dict(prompts.missing), range(len(prompts.rows))
        shared = None
        if len(missing) < len(rows) and not position.mentions(*_BY_ROW):
            shared = _plan(state, position, prompts, 0)
        else:
            limits.check_memory(150 * position.size * len(rows))
        state.plans[position, prompts] = tuple(
            [
                ("found", missing[row]) if row in missing else shared or _plan(state, position, prompts, row)
                for row in rows
            ]
        )
    return state.plans[position, prompts]


def _plan(state: Resolution, position: Position, prompts: Prompts, row: int) -> Plan:
    form = position.form
    match form, position.args:
        case (
            ("var" | "text" | "cells"),
            (str() | tuple() as name, int() | None as nth, Position() | None as within, on),
        ):
            source = on(prompts.model) if callable(on) else prompts
            if len(source.rows) != len(prompts.rows):
                raise row_count_mismatch(len(prompts.rows), len(source.rows))
            filled = _filled(state, source, name) if form == "var" and isinstance(name, str) else None
            if filled is None:
                needle = _needle(state, form, name, source, row)
            else:
                needle = next((source.texts[row][start:end] for start, end in filled[row]), None)
            if not needle or len(source.offsets[row]) != len(prompts.offsets[row]):
                return "found", ALIGNMENT_MISSING
            scope = _plan(state, within or PROMPT, prompts, row)
            if within is not None and (within.passes_prompt() or within.mentions("answer")):
                return "search", (needle, nth), scope
            if filled is not None:
                matches = tuple(filter(None, (overlapping(source.offsets[row], *span) for span in filled[row])))
                return "match", (matches, nth), scope
            return "match", (matches_of(source.texts[row], source.offsets[row], needle), nth), scope
        case "from", (tuple() as firsts,):
            return "slice", (firsts[row], None), ("all", None)
        case "content", _:
            prefix = prompts.model.tokenizer.added_prefix
            return "slice", (len(prefix) * (prompts.ids[row][: len(prefix)] == prefix), None), ("prompt", None)
        case "segment", (str() as role, int() | None as nth):
            return "found", _segment(state, prompts, row, role, nth)
        case (("generated" | "eos" | "answer"), _):
            if (prompts.answers if form == "answer" else prompts.generation) is None:
                option = "answer=column" if form == "answer" else "generate=20"
                raise refusal("bad_position", f"This run has no `{position}`.", f"Add `{option}` to `run`.")
            return "eos" if form == "eos" else "new", None
    inner = [_plan(state, part, prompts, row) for part in position.parts()]
    own = next((part for part in position.args if not isinstance(part, Position)), None)
    if form == "shift":
        within_prompt = prompts.generation is not None and not (position.passes_prompt() or position.mentions("query"))
        return form, (own, within_prompt), *inner
    return form, tuple(own) if isinstance(own, SliceValue) else own, *inner


def _filled(state: Resolution, prompts: Prompts, name: str) -> list[list[tuple[int, int]]] | None:
    """Gives the characters at which `fill` put this name's value in each row, or None if it did so in no row."""
    if (prompts, name) not in state.filled:
        spans = [[(start, end) for own, start, end in row if own == name] for row in slots_of(prompts)]
        state.filled[prompts, name] = spans if any(spans) else None
    return state.filled[prompts, name]


def _needle(state: Resolution, form: str, given: str | tuple[object, ...], prompts: Prompts, row: int) -> str | None:
    if isinstance(given, str):
        return state.variable(prompts, given)[row] if form == "var" else given
    if len(given) not in (1, len(prompts.rows)):
        raise row_count_mismatch(len(prompts.rows), len(given))
    return str(given[row % len(given)] or "")


def _segment(state: Resolution, prompts: Prompts, row: int, role: str, nth: int | None) -> Found:
    if not prompts.is_chat:
        message = f'`segment("{role}")` is a chat turn, and these prompts are plain text.'
        raise refusal("bad_position", message, "Run `chat(column)`, or use `var` or `text`.")
    if role == "assistant_prefix":
        tokens = overlapping(prompts.offsets[row], state.reply_starts(prompts)[row], len(prompts.texts[row]))
        return choose([tokens] if tokens else [], nth)
    turns = [
        overlapping(prompts.offsets[row], start, end) for who, start, end in prompts.turns[row] or () if who == role
    ]
    return choose(turns, nth) or ALIGNMENT_MISSING


# Attention keys, and the tokens of a value that has already been read


def resolve_keys(
    state: Resolution, key: Position, queries: Selection, prompts: Prompts
) -> tuple[HashedTuple[PerRow], TokenPositions | None, Missing]:
    """Resolves the position in `key=`.

    Returns the keys by row and query, the positions along the "key" dimension if there is one, and the missing rows.
    """
    single = key.is_single()
    if prompts.generation is not None and not key.known_before_generation():
        message = f"`key={key}` is known only once generation has ended."
        raise refusal("bad_position", message, "Count keys from the start, or from `query`.")
    if not key.mentions("query"):
        chosen = resolve_positions(state, key, prompts)
        along_key = None if single else TokenPositions(chosen.tokens, prompts)
        return HashedTuple((row,) for row in chosen.tokens), along_key, chosen.missing

    # Keys that move with the query keep their indices in the whole row, and the other tokens become holes.
    def keys_of(row: int, query: int) -> tuple[int, ...]:
        found = find(plan_rows(state, key, prompts)[row], _row(state, prompts, row, query))
        if isinstance(found, int):
            return (NO_KEY - found,)
        return found if single else tuple(token if token in found else NO_KEY for token in range(prompts.length(row)))

    count = sum(len(tokens) * (1 if single else prompts.length(row)) for row, tokens in enumerate(queries.tokens))
    limits.check_memory(8 * count + 60 * sum(map(len, queries.tokens)))
    by_row = tuple(tuple(keys_of(row, query) for query in tokens) for row, tokens in enumerate(queries.tokens))
    whole = resolve_positions(state, EVERY_TOKEN, prompts).tokens
    return HashedTuple(by_row), None if single else TokenPositions(whole, prompts), ()


def resolve_among(
    state: Resolution, position: Position, among: TokenPositions, row_count: int, relative: bool
) -> list[Found]:
    """Returns, for each row, those of a value's own tokens that a position names.

    If `relative` is true, the position is an index or a slice that counts the value's tokens, not the prompt's.
    """
    own = [among.positions.of_row(row) for row in range(row_count)]
    if relative:
        return [_apply_index(position, tokens) for tokens in own]
    wanted: Iterable[Found]
    if among.prompts is not None:
        selection = resolve_positions(state, position, among.prompts)
        states, last = dict(selection.missing), len(selection.tokens) - 1
        wanted = (states.get(min(row, last)) or selection.tokens.of_row(row) for row in range(row_count))
    elif position.args[:1] == (PROMPT,) and position.form in ("item", "items", "slice"):
        wanted = (_apply_index(position, tuple(range(max(tokens, default=0) + 1))) for tokens in own)
    else:
        message = "This value no longer belongs to particular prompts, so only integers can pick its tokens."
        raise refusal("bad_position", message, "Select the position before reducing or picking rows.")
    return [
        found if isinstance(found, int) else tuple(token for token in found if token in tokens) or OUT_OF_RANGE
        for found, tokens in zip(wanted, own)
    ]


def _apply_index(position: Position, tokens: tuple[int, ...]) -> Found:
    """Applies the index of `prompt[index]` to these tokens, in place of the prompt's."""
    return find((position.form, position.args[1], ("found", tokens)), Row(0, 0, (), str))
