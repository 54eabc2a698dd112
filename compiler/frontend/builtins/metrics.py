"""Metrics. Where one takes logits, a run may be given, and means its logits at the last token of the prompt."""

from collections.abc import Callable
from dataclasses import replace

from tracelang.compiler.frontend.base.columns import as_column, as_text, convert, every_row, missing_rows, per_row
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Column, Place, Reading, RunValue, at_least, is_list, require
from tracelang.compiler.frontend.builtins.registry import builtin, items_of
from tracelang.compiler.frontend.interventions import answers, places, positions, reading
from tracelang.compiler.frontend.interventions.tensors import as_tensor, binary, unary, with_features
from tracelang.compiler.positions.position import ANSWER, PROMPT
from tracelang.errors import refusal
from tracelang.ir.model import Model
from tracelang.ir.nodes import Tensor
from tracelang.ir.program import ABSENT, ELIGIBLE, OUT_OF_RANGE, Ragged
from tracelang.ir.shapes import featureless, retyped
from tracelang.ir.types import Dim, TensorType, TokenPositions, row_dim
from tracelang.models.components import NEXT_TOKEN
from tracelang.ops.metrics import Metric
from tracelang.ops.pointwise import Binary
from tracelang.ops.reduce import Reduce
from tracelang.ops.text import TextTest

UNITS = {
    "match": "fraction",
    "logit_diff": "logit",
    "cross_entropy": "nat",
    "token_logit": "logit",
    "token_prob": "probability",
    "rank": "rank",
    "prob_mass": "probability",
    "entropy": "nat",
    "kl": "nat",
    "js": "nat",
    "top_tokens": "probability",
    "next_token_loss": "nat",
    "answer_logprob": "nat",
    "answer_match": "fraction",
    "contains": "fraction",
    "starts_with": "fraction",
}
_LAST_LOGITS = Place("logits", position=positions.subscript(PROMPT, -1))


def _logits(ctx: Context, given: object) -> Tensor:
    logits = Reading(given, _LAST_LOGITS) if isinstance(given, RunValue) else given
    return with_features(ctx, logits, "A metric's logits")


def _against(ctx: Context, name: str, given: object, target: object, metric: str | None = None) -> Tensor:
    logits = _logits(ctx, given)
    ids = answers.target_ids(ctx, target, logits, f"The answer in `{metric or name}`")
    if "feature" in ids.type.names:
        raise refusal("shape_mismatch", 'The answers have a dimension "feature".', "Give one token id for each row.")
    return ctx.op(Metric(name, 0), logits, ids, metric=metric)


@builtin("Metrics")
def match(ctx: Context, l: object, expected: object) -> Tensor:
    """1 where the most likely token is the expected one, else 0. A cell of a table may list several that count.

    In every metric, `l` is logits, or a run, which means its logits at the last token of the prompt.
    """
    if isinstance(expected, Column) and ctx.memo(("has sets", expected), _has_sets, expected):
        logits = _logits(ctx, l)
        return ctx.op(Metric("match", 0), logits, _token_sets(ctx, logits, expected, "The answers of `match`", False))
    return _against(ctx, "match", l, expected)


def _has_sets(column: Column) -> bool:
    """Tells whether a cell lists several answers. The ids that a tokenizer made of one text are a single answer."""
    is_spelled = column.kind == "ids" and column.model is not None and not column.are_firsts
    return not is_spelled and any(
        isinstance(cell, list) and (column.kind != "ids" or len(cell) > 1) for cell in column.cells
    )


@builtin("Metrics")
def logit_diff(ctx: Context, l: object, a: object, b: object) -> Tensor:
    """The logit of token `a` minus the logit of token `b`."""
    logits = _logits(ctx, l)
    first = _against(ctx, "token_logit", logits, a, metric="logit_diff")
    second = _against(ctx, "token_logit", logits, b, metric="logit_diff")
    return binary(ctx, "-", first, second, "logit_diff")


@builtin("Metrics")
def cross_entropy(ctx: Context, l: object, target: object) -> Tensor:
    """The negative log-probability of the target token."""
    return _against(ctx, "cross_entropy", l, target)


@builtin("Metrics")
def token_logit(ctx: Context, l: object, token: object) -> Tensor:
    """A token's logit."""
    return _against(ctx, "token_logit", l, token)


@builtin("Metrics")
def token_prob(ctx: Context, l: object, token: object) -> Tensor:
    """A token's probability."""
    return _against(ctx, "token_prob", l, token)


@builtin("Metrics")
def rank(ctx: Context, l: object, token: object) -> Tensor:
    """The number of tokens that are ranked above this one, so the most likely token has rank 0."""
    return _against(ctx, "rank", l, token)


@builtin("Metrics")
def prob_mass(ctx: Context, l: object, tokens: object) -> Tensor:
    """The total probability of a set of tokens. An empty set gives 0.

    `tokens` is one list that serves every row, or a column of lists.
    """
    logits = _logits(ctx, l)
    return ctx.op(Metric("prob_mass", 0), logits, _token_sets(ctx, logits, tokens, "The tokens of `prob_mass`", True))


def _token_sets(ctx: Context, logits: Tensor, tokens: object, what: str, may_be_empty: bool) -> Tensor:
    is_one_set = is_list(tokens) and not any(map(is_list, items_of(tokens)))
    column = every_row(ctx, tuple(items_of(tokens)), what) if is_one_set else as_column(ctx, tokens, what)
    if isinstance(tokens, Column) and not tokens.path and not any(isinstance(cell, list) for cell in tokens.cells):
        # `exact(["a", "b"])` has made a column of the list, but it still means one set for every row.
        column = ctx.memo(("one set", tokens), lambda: replace(every_row(ctx, tokens.cells, what), exact=tokens.exact))
    model = answers.model_of_logits(ctx, logits)
    answers.check_width(model, column, logits.type)
    arguments = model, column, logits.type.tokens, logits.type.spacings, may_be_empty
    return ctx.memo(("token sets", *arguments), _sets, ctx, *arguments)


def _sets(
    ctx: Context,
    model: Model,
    column: Column,
    read_at: TokenPositions | None,
    spacings: frozenset[bool],
    may_be_empty: bool,
) -> Tensor:
    """Makes a constant of each row's token ids along "feature", padded with -1."""
    table, rows = answers.token_sets(ctx, model, column, read_at, spacings, several=True)
    rows = rows if may_be_empty else tuple(row or None for row in rows)
    size, missing = Ragged(tuple(row or ()) for row in rows).width, missing_rows(table, rows)
    result = TensorType((row_dim(table.rows), Dim("feature", range(size))), table.rows, missing=missing, kind="integer")
    values = [token for row in rows for token in (*(row or ()), *[-1] * size)[:size]]
    states = [dict(missing).get(row, ELIGIBLE) for row in range(len(rows)) for _ in range(size)] if missing else []
    return masked(ctx, ctx.constant(result, values, states), table.included)


@builtin("Metrics")
def entropy(ctx: Context, l: object) -> Tensor:
    """The entropy of the next token's distribution."""
    return ctx.op(Metric("entropy", 0), _logits(ctx, l))


def _divergence(ctx: Context, name: str, p: object, q: object, among: object = None) -> Tensor:
    first, second = _logits(ctx, p), _logits(ctx, q)
    ctx.op(Binary("-"), first, second)  # for its checks, which refuse two vocabularies
    sets = () if among is None else (_token_sets(ctx, first, among, "`among`", False),)
    return ctx.op(Metric(name, 0), first, second, *sets)


@builtin("Metrics")
def kl(ctx: Context, p: object, q: object) -> Tensor:
    """The Kullback-Leibler divergence: the sum of p * log(p / q). Give `p` and `q` as logits or as runs."""
    return _divergence(ctx, "kl", p, q)


@builtin("Metrics")
def js(ctx: Context, p: object, q: object, *, among: object = None) -> Tensor:
    """The Jensen-Shannon divergence between two distributions. Give `p` and `q` as logits or as runs.

    `among` is a set of tokens, as `prob_mass` takes, over which both are first normalized again.
    """
    return _divergence(ctx, "js", p, q, among)


@builtin("Metrics")
def top_tokens(ctx: Context, l: object, k: object) -> Tensor:
    """The probabilities of the `k` most likely tokens, along "rank". A saved table also shows each one's `text`."""
    logits = _logits(ctx, l)
    model = answers.model_of_logits(ctx, logits)
    answers.check_width(model, as_column(ctx, "", "A token"), logits.type)
    k = at_least(k, 1, "`k`")
    if k > model.facts.vocab or "rank" in logits.type.names:
        raise refusal("bad_value", f'`k` is above {model.facts.vocab}, or the logits have a "rank".', "Ask for fewer.")
    return ctx.op(Metric("top_tokens", k), logits)


@builtin("Metrics")
def next_token_loss(ctx: Context, r: object) -> Tensor:
    """At each token of a run, the cross-entropy of the token that follows. A row's last token is ineligible."""
    run = require(r, RunValue, "What `next_token_loss` takes")
    logits = reading.read(ctx, Reading(run, Place("logits")))
    if run.prompts.generation is not None:
        return _against(ctx, "cross_entropy", logits, Reading(run, Place(NEXT_TOKEN)), metric="next_token_loss")
    targets = ctx.memo(
        ("next tokens", logits.type), lambda: _next_tokens(ctx, featureless(logits.type), run.prompts.ids)
    )
    return _against(ctx, "cross_entropy", logits, targets, metric="next_token_loss")


def _next_tokens(ctx: Context, like: TensorType, ids: Ragged) -> Tensor:
    size = len(like.dim("token"))
    values = [token for row in ids for token in (*row[1:], *[0] * size)[:size]]
    states = [s for row in ids for s in (*[ELIGIBLE] * (len(row) - 1), OUT_OF_RANGE, *[ABSENT] * size)[:size]]
    return ctx.constant(replace(like, kind="integer", filters=like.filters | places.SOME_ELEMENTS), values, states)


def _over_answer(
    ctx: Context, name: str, given: object, score: Callable[[Tensor, Tensor], Tensor], reduction: str
) -> Tensor:
    """Scores each token of a run's answer with `score(logits, ids)`, and reduces over those tokens."""
    run = require(given, RunValue, f"What `{name}` takes")
    if run.prompts.answers is None:
        raise refusal("bad_call", f"`{name}` needs a run with an answer.", "Write `run(prompts, answer=column)`.")
    logits = reading.read(ctx, Reading(run, Place("logits", position=ANSWER)))
    like, tokens = retyped(featureless(logits.type), "integer"), run.prompts.answers
    ids = ctx.memo(
        ("answer ids", like), lambda: places.ragged_constant(ctx, replace(like, filters=frozenset()), tokens)
    )
    return ctx.op(Reduce(reduction, ("token",)), score(logits, ids), metric=name)


@builtin("Metrics")
def answer_logprob(ctx: Context, r: object) -> Tensor:
    """The log-probability of a run's whole `answer=`, summed over its tokens."""
    return _over_answer(ctx, "answer_logprob", r, lambda l, ids: unary(ctx, "-", cross_entropy(ctx, l, ids)), "sum")


@builtin("Metrics")
def answer_match(ctx: Context, r: object) -> Tensor:
    """1 where every token of a run's `answer=` is the most likely one, else 0."""
    return _over_answer(ctx, "answer_match", r, lambda l, ids: match(ctx, l, ids), "min")


def _text_test(ctx: Context, name: str, given: object, wanted: object) -> Tensor:
    text, column = as_tensor(ctx, given, f"The text of `{name}`"), as_column(ctx, wanted, f"What `{name}` looks for")
    if text.type.kind != "text":
        raise refusal("wrong_type", f"`{name}` takes generated text.", "Pass `r.text`, of a run with `generate=`.")
    needles = convert(
        column, lambda cell: as_text(cell) if column.exact else as_text(cell).strip() or None, "text", "Give text."
    )
    which = per_row(ctx, column.table, tuple(None if needle is None else row for row, needle in enumerate(needles)))
    return ctx.op(TextTest(name, needles, column.exact), text, which)


@builtin("Metrics")
def contains(ctx: Context, text: object, column: object) -> Tensor:
    """1 where generated text contains the row's string, else 0.

    Spaces around that string are ignored, unless it is `exact`.
    """
    return _text_test(ctx, "contains", text, column)


@builtin("Metrics")
def starts_with(ctx: Context, text: object, column: object) -> Tensor:
    """1 where generated text begins with the row's string, else 0.

    Leading spaces are ignored, unless the string is `exact`.
    """
    return _text_test(ctx, "starts_with", text, column)
