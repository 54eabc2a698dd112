"""`run`, and the metrics of its answers and generated text."""

from dataclasses import replace
from typing import Any

from tracelang.compiler.frontend.base.columns import as_column, as_text, convert, per_row
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Place, Reading, RunValue, require
from tracelang.compiler.frontend.builtins.metrics import cross_entropy, match
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions import generation, positions, reading
from tracelang.compiler.frontend.interventions.places import ragged_constant
from tracelang.compiler.frontend.interventions.prompts import as_prompts
from tracelang.compiler.frontend.interventions.runs import plain_run
from tracelang.compiler.frontend.interventions.tensors import as_tensor, unary
from tracelang.errors import refusal
from tracelang.ir.nodes import Tensor
from tracelang.ir.shapes import featureless, retyped, without
from tracelang.ops.reduce import Reduce
from tracelang.ops.text import TextTest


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


def _over_answer(ctx: Context, name: str, given: Any, score: Any, reduction: str) -> Tensor:
    source = require(given, RunValue, f"What `{name}` takes")
    if source.prompts.answers is None:
        raise refusal("bad_call", f"`{name}` needs a run with an answer.", "Write `run(prompts, answer=column)`.")
    logits = reading.read(ctx, Reading(source, Place("logits", position=positions.ANSWER)))
    like, answers = retyped(featureless(logits.type), "integer"), source.prompts.answers
    scores: Tensor = score(
        logits,
        ctx.memo(("answer ids", like), lambda: ragged_constant(ctx, replace(like, filters=frozenset()), answers)),
    )
    result = retyped(without(scores.type, ("token",)), scores.type.kind, name)
    return ctx.op(Reduce(reduction, ("token",)), scores, result=result)


@builtin("Metrics")
def answer_logprob(ctx: Context, r: Any) -> Tensor:
    """The log-probability of a run's whole `answer=`, summed over its tokens."""
    return _over_answer(ctx, "answer_logprob", r, lambda l, ids: unary(ctx, "-", cross_entropy(ctx, l, ids)), "sum")


@builtin("Metrics")
def answer_match(ctx: Context, r: Any) -> Tensor:
    """1 where each token of a run's `answer=` is the likeliest, else 0."""
    return _over_answer(ctx, "answer_match", r, lambda l, ids: match(ctx, l, ids), "min")


def _text_test(ctx: Context, name: str, given: Any, wanted: Any) -> Tensor:
    text, column = as_tensor(ctx, given, f"The text of `{name}`"), as_column(ctx, wanted, f"What `{name}` looks for")
    if text.type.kind != "text":
        raise refusal("wrong_type", f"`{name}` takes generated text.", "Pass `r.text`, of a run with `generate=`.")
    needles = convert(
        column, lambda cell: as_text(cell) if column.exact else as_text(cell).strip() or None, "text", "Give text."
    )
    which = per_row(ctx, column.table, tuple(None if needle is None else row for row, needle in enumerate(needles)))
    return ctx.op(TextTest(name, needles, column.exact), text, which)


@builtin("Metrics")
def contains(ctx: Context, text: Any, column: Any) -> Tensor:
    """1 where generated text holds the row's string. Spaces around that string are ignored, unless it is `exact`."""
    return _text_test(ctx, "contains", text, column)


@builtin("Metrics")
def starts_with(ctx: Context, text: Any, column: Any) -> Tensor:
    """1 where generated text begins with the row's string. Leading spaces are ignored, unless it is `exact`."""
    return _text_test(ctx, "starts_with", text, column)
