"""`run`, and the built-ins that give positions, which choose tokens in each of a run's rows."""

from dataclasses import replace
from typing import Any

from tracelang.compiler.frontend.base.columns import as_column
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Position, RunValue, require
from tracelang.compiler.frontend.builtins.registry import CONSTANTS, Constant, builtin
from tracelang.compiler.frontend.interventions import generation
from tracelang.compiler.frontend.interventions.positions import ANSWER, EOS, GENERATED, PROMPT, QUERY, as_position
from tracelang.compiler.frontend.interventions.prompts import as_prompts
from tracelang.compiler.frontend.interventions.runs import plain_run
from tracelang.compiler.sweeps.swept import labelled
from tracelang.errors import name_rows, refusal, suggest

CONSTANTS.update(
    prompt=Constant("The position of the prompt's tokens.", lambda _: PROMPT),
    generated=Constant("The positions whose logits give the generated tokens.", lambda _: GENERATED),
    answer=Constant("The positions whose logits give the tokens of `answer=`.", lambda _: ANSWER),
    query=Constant("Inside `key=`, the attending position.", lambda _: QUERY),
)

_SEGMENTS = ("system", "user", "assistant", "eos")


@builtin("Runs")
def run(
    ctx: Context,
    prompts: Any,
    *,
    generate: Any = None,
    temperature: Any = None,
    top_p: Any = None,
    seed: Any = None,
    answer: Any = None,
    unresolved: Any = None,
) -> RunValue:
    """The model on some prompts, or another run again. A block of writes may follow."""
    if unresolved not in (None, "skip", "refuse"):
        raise refusal("bad_value", '`unresolved` is "skip" or "refuse".', "Use one of the two.")
    if generate is None and any(each is not None for each in (temperature, top_p, seed)):
        raise refusal("bad_call", "`temperature`, `top_p` and `seed` are options of generation.", "Add `generate=`.")
    started = prompts if isinstance(prompts, RunValue) else plain_run(ctx, as_prompts(ctx, prompts, "What `run` takes"))
    if generate is not None or answer is not None:
        own = started.prompts
        if (generate is not None or own.generation) and (answer is not None or own.answers is not None):
            remedy = (
                "Make two runs: one to generate, and one to score the answer. To generate after a given start, "
                "join it to the prompts with `+`, or pass it to `chat` as `prefill`."
            )
            raise refusal("bad_call", "A run takes `generate=` or `answer=`, not both.", remedy)
        if own.generation or own.answers is not None or started.writes:
            message = "A run takes one `generate=` or one `answer=`, before any writes."
            raise refusal("bad_call", message, "Give it to the innermost `run`, with the prompts.")
        if answer is None:
            longer = plain_run(
                ctx, generation.generating(ctx, own, generation.generation_of(ctx, generate, temperature, top_p, seed))
            )
        else:
            longer = plain_run(ctx, generation.with_answer(ctx, own, answer))
            filtering = as_column(ctx, answer, "`answer`").table.included
            if filtering is not None and filtering is not longer.included:
                longer = replace(longer, included=masked(ctx, filtering, longer.included))
        started = replace(longer, skips=started.skips)
    return started if unresolved is None else replace(started, skips=unresolved == "skip")


def _nth(nth: Any) -> int | None:
    return None if nth is None else require(nth, int, "`nth`")


def _search(ctx: Context, form: str, needle: Any, nth: Any, within: Any, on: Any) -> Position:
    if not require(needle, str, f"What `{form}` takes"):
        raise refusal("bad_value", f"`{form}` is given an empty string.", "Give it something to look for.")
    scope = None if within is None else as_position(within, "`within`")
    return Position(form, (needle, _nth(nth), scope, None if on is None else as_prompts(ctx, on, "`on`")))


@builtin("Positions")
def var(ctx: Context, name: Any, *, nth: Any = None, within: Any = None, on: Any = None) -> Position:
    """The tokens that overlap this row's value of a variable. `on` finds it in another column of equal length."""
    return _search(ctx, "var", name, nth, within, on)


@builtin("Positions")
def text(ctx: Context, literal: Any, *, nth: Any = None, within: Any = None, on: Any = None) -> Position:
    """The tokens that overlap a literal."""
    return _search(ctx, "text", literal, nth, within, on)


@builtin("Positions")
def segment(ctx: Context, role: Any, *, nth: Any = None) -> Position:
    """The content of a chat turn: "system", "user" or "assistant". "eos" is where generation stopped."""
    if require(role, str, "A segment's role") == "eos":
        return EOS
    if role not in _SEGMENTS:
        raise refusal("bad_value", f'There is no segment "{role}".', suggest(role, _SEGMENTS))
    return Position("segment", (role, _nth(nth)))


@builtin("Positions")
def before(ctx: Context, p: Any) -> Position:
    """The prompt's tokens before a position."""
    return Position("before", (as_position(p),))


@builtin("Positions")
def after(ctx: Context, p: Any) -> Position:
    """The prompt's tokens after a position."""
    return Position("after", (as_position(p),))


@builtin("Positions")
def indices(ctx: Context, column: Any) -> tuple[int, ...]:
    """The list `0..n` for prompts that all have n tokens, labelled with the first row's tokens."""
    rows = {row: ids for row, ids in enumerate(as_prompts(ctx, column, "What `indices` takes").ids) if ids}
    first_row, first = next(iter(rows.items()), (0, ()))
    bad = [row for row, ids in rows.items() if len(ids) != len(first)]
    if bad:
        message = (
            f"`indices` needs prompts of one length. Row {first_row} has {len(first)} tokens, unlike {name_rows(bad)}."
        )
        remedy = "Sweep positions that every row has, such as `named(subject=var(…), last=-1)` or `-5..0`."
        raise refusal("bad_position", message, remedy, rows=bad)
    return labelled(range(len(first)), map(ctx.tokenizer.piece, first), ticks=True)
