"""Runs that go on past the prompt, by generating or with a forced answer, and the positions that only they decide."""

from dataclasses import replace
from functools import cache
from typing import Any

from tracelang.compiler.frontend.base.columns import as_column, as_text, convert, missing_rows
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.spelling import gets_space, spelled
from tracelang.compiler.frontend.base.values import Column, Position, as_seed, at_least, is_number, wrong_type
from tracelang.compiler.frontend.interventions import positions
from tracelang.compiler.frontend.interventions.boundaries import warn_of_boundary, warn_of_closed_turn
from tracelang.compiler.frontend.interventions.prompts import check_fits, repeated
from tracelang.errors import name_rows, refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import Generation, Ragged
from tracelang.ir.shapes import common_rows
from tracelang.ir.types import Dim, Ending, Pending, Prompts, TensorType, TokenPositions, merge_missing, row_dim
from tracelang.ops.index import PickTokens
from tracelang.ops.text import Locate


def with_answer(ctx: Context, prompts: Prompts, given: Any) -> Prompts:
    column = as_column(ctx, given, "`answer`")
    return ctx.memo(("answered", prompts, column), lambda: _answered(ctx, prompts, column))


def _answered(ctx: Context, prompts: Prompts, column: Column) -> Prompts:
    rows = common_rows(prompts.rows, column.table.rows)
    prompts = prompts if rows is None or rows is prompts.rows else repeated(ctx, prompts, rows)
    encode = cache(ctx.tokenizer.encode_continuation)
    read = convert(column, tuple if column.kind == "ids" else as_text, "answers", "Give each row some text.")
    found = tuple(
        (encode(spelled(cell, not gets_space(column, ending)) or "") or None) if isinstance(cell, str) else cell
        for cell, ending in zip(read * (len(prompts.rows) // len(read)), prompts.endings)
    )
    missing = merge_missing(prompts.missing, missing_rows(column.table, found))
    left_out = dict(missing)
    answers = Ragged(() if row in left_out or answer is None else answer for row, answer in enumerate(found))
    ids = Ragged(prompt + answer if answer else () for prompt, answer in zip(prompts.ids, answers))
    check_fits(ctx, ids, column.name)
    last = TokenPositions(Ragged((len(row) - 1,) for row in prompts.ids), prompts)
    warn_of_boundary(ctx, column, last, Ending(spaced=False not in prompts.spacings))
    first = next((answer for answer in answers if answer), ())
    ctx.notes.answers.setdefault(column.name, "|".join(map(ctx.tokenizer.piece, first)))
    return replace(prompts, ids=ids, missing=missing, answers=answers)


def generation_of(ctx: Context, count: Any, temperature: Any, top_p: Any, seed: Any) -> Generation:
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if value is not None and not is_number(value):
            raise wrong_type(f"`{name}`", "a number", value)
    if (temperature or 0) < 0 or (top_p is not None and not 0 < top_p <= 1):
        raise refusal("bad_value", "`temperature` is 0 or more, and `top_p` above 0 and at most 1.", "Use such values.")
    heat = float(top_p is not None) if temperature is None else float(temperature)
    if seed is not None and temperature is None and top_p is None:
        raise refusal("bad_call", "`seed` is given, and greedy text has no use for it.", "Add `temperature=1`.")
    sampling = (heat, float(top_p or 1), as_seed(seed)) if heat else (0.0, 1.0, 0)
    return Generation(at_least(count, 1, "`generate`"), ctx.tokenizer.stop_ids, *sampling, rows=())


def generating(ctx: Context, prompts: Prompts, generation: Generation) -> Prompts:
    def make() -> Prompts:
        extra, switch = generation.tokens - 1, ctx.model.causal_up_to
        check_fits(ctx, prompts.ids, prompts.column.name, extra)
        crossing = [row for row, ids in enumerate(prompts.ids) if ids and len(ids) <= switch < len(ids) + extra]
        if crossing or not switch:
            cause = f"its rotary embedding changes past {switch} tokens" if switch else "its attention is not causal"
            where = f" on {name_rows(crossing)}" if crossing else ""
            message = f"Generating{where} would change this model's earlier tokens: {cause}."
            raise refusal("unsupported", message, "Generate fewer tokens, or use another model.", rows=crossing)
        warn_of_closed_turn(ctx, prompts)
        return replace(
            prompts, generation=generation._replace(rows=prompts.rows.indices if generation.temperature else ())
        )

    return ctx.memo(("generating", prompts, generation), make)


def pick_later(ctx: Context, value: Tensor, anchor: TokenPositions, pending: Pending, position: Position) -> Tensor:
    """The value at a position inside its own tokens, found once generation has ended."""
    own, prompts, single = value.type, _prompts_of(anchor), positions.is_single(position)
    width = 1 if single else _most_tokens(position, anchor.positions.width)
    placeholder = Ragged(tuple(range(width)) if tokens else () for tokens in anchor.positions)
    narrowed = TokenPositions(placeholder, prompts, pending=Pending(position, pending.tokens, settled=False))
    kept = () if single else (Dim("token", range(width)),)
    dims = tuple(each for dim in own.dims for each in (kept if dim.name == "token" else (dim,)))
    places = _locate(ctx, narrowed, pending, position, pending.position, kept)
    return ctx.op(
        PickTokens("token"),
        value,
        places,
        result=replace(own, dims=dims, tokens=narrowed, filters=own.filters | {"cells"}),
    )


def final_positions(ctx: Context, anchor: TokenPositions, pending: Pending) -> Tensor:
    """For saves: where a value's tokens turned out to be."""
    most = _prompts_of(anchor).longest
    return _locate(ctx, anchor, pending, pending.position, None, (Dim("token", range(most)),))


def _prompts_of(anchor: TokenPositions) -> Prompts:
    if anchor.prompts is None:
        raise LookupError("a pending position has no prompts")
    return anchor.prompts


def _most_tokens(position: Position, within: int) -> int:
    if position.form == "items":
        return len(position.args[1])
    if position.form == "slice":
        return max(1, *(len(position.args[1].of(range(count))) for count in range(within + 1)))
    return within


def _locate(
    ctx: Context,
    anchor: TokenPositions,
    pending: Pending,
    position: Position,
    within: Position | None,
    tokens: tuple[Dim, ...],
) -> Tensor:
    prompts = _prompts_of(anchor)
    plans = positions.plans(ctx, position, prompts)
    among = None if within is None else positions.plans(ctx, within, prompts)
    result = TensorType((row_dim(prompts.rows), *tokens), prompts.rows, anchor, kind="integer")
    stops = prompts.generation.stops if prompts.generation else ()
    return ctx.op(
        Locate(plans, among, tuple(map(len, prompts.ids)), stops, len(tokens[0]) if tokens else None),
        pending.tokens,
        result=result,
    )
