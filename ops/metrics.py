"""Operations along "feature": norms, the model's head, and metrics."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracelang.ir.program import ELIGIBLE
from tracelang.ops.engine import Engine
from tracelang.ops.pointwise import truth
from tracelang.ops.values import Value, counts_of, integers, merged_state, vectors

_TOKENS_AT_ONCE = 256  # for logits that are too many to hold
_SCORED_AT_ONCE = 16  # on a CPU, where a metric's own copies of them then stay in the cache


def _vector(operands: list[Value], data: Tensor) -> Value:
    return Value(operands[0].dims, data, merged_state(operands), counts_of(operands))


def _scalar(operands: list[Value], data: Tensor) -> Value:
    counts = {name: each[..., 0] for name, each in counts_of(operands).items()}
    return Value(operands[0].dims[:-1], data, merged_state(operands)[..., 0], counts)


def norm(_: Engine, args: list[Value]) -> Value:
    operands = vectors(args)
    return _scalar(operands, torch.linalg.vector_norm(operands[0].data, dim=-1))


def dot(_: Engine, args: list[Value]) -> Value:
    operands = vectors(args)
    return _scalar(operands, torch.einsum("...f,...f->...", operands[0].data, operands[1].data))


def softmax(_: Engine, args: list[Value], logarithm: bool) -> Value:
    operands = vectors(args)
    return _vector(operands, operands[0].data.log_softmax(-1) if logarithm else operands[0].data.softmax(-1))


def final_norm(engine: Engine, args: list[Value]) -> Value:
    operands = vectors(args)
    return _vector(operands, engine.final_norm(operands[0].data))


def frozen_norm(engine: Engine, args: list[Value]) -> Value:
    operands = vectors(args)
    return _vector(operands, engine.frozen_norm(operands[0].data, operands[1].data))


def head(engine: Engine, args: list[Value], part: str, columns: tuple[int, ...] | None) -> Value:
    operands = vectors(args)
    return _vector(operands, engine.head(operands[0].data, part, None if columns is None else integers(columns)))


def _token_ids(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indices that are safe to use, and where they stand in for something that is no token."""
    invalid = ~((ids >= 0) & (ids < count))
    return ids.masked_fill(invalid, 0).long(), invalid


def head_column(engine: Engine, args: list[Value], part: str) -> Value:
    operands = vectors(args)
    tokens, invalid = _token_ids(operands[1].data[..., 0], engine.vocabulary)
    return _scalar(operands, engine.head_column(operands[0].data, tokens, part).masked_fill(invalid, math.nan))


def unembedding(engine: Engine, args: list[Value]) -> Value:
    operands = vectors(args)
    tokens, invalid = _token_ids(operands[0].data[..., 0], engine.vocabulary)
    return _vector(operands, engine.unembedding(tokens).masked_fill(invalid[..., None], math.nan))


def _at(scores: Tensor, ids: Tensor) -> Tensor:
    tokens, invalid = _token_ids(ids, scores.shape[-1])
    return scores.take_along_dim(tokens, -1).masked_fill(invalid, math.nan)


def _match(logits: Tensor, ids: Tensor) -> Tensor:
    return truth(logits.argmax(-1, keepdim=True) == ids, logits.isnan().any(-1, keepdim=True) | ids.isnan())


def _rank(logits: Tensor, ids: Tensor) -> Tensor:
    own, earlier = _at(logits, ids), torch.arange(logits.shape[-1], device=logits.device) < ids
    ahead = ((logits > own) | ((logits == own) & earlier)).sum(-1, keepdim=True).float()
    return ahead.masked_fill(logits.isnan().any(-1, keepdim=True) | own.isnan(), math.nan)


def _expectation(log_p: Tensor, of: Tensor) -> Tensor:
    """A token with no probability adds nothing, even if `of` is infinite there."""
    return (log_p.exp() * of.masked_fill(log_p == -math.inf, 0.0)).sum(-1, keepdim=True)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    log_p = p.log_softmax(-1)
    return _expectation(log_p, log_p - q.log_softmax(-1))


def _js(p: Tensor, q: Tensor) -> Tensor:
    log_p, log_q = p.log_softmax(-1), q.log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (_expectation(log_p, log_p - log_m) + _expectation(log_q, log_q - log_m)) / 2


def _entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -_expectation(log_p, log_p)


def _top_tokens(logits: Tensor, k: int) -> Tensor:
    """The probabilities, then the token ids."""
    tokens = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return torch.cat([logits.softmax(-1).take_along_dim(tokens, -1), tokens.float()], -1)


# Each keeps the last dimension.
_METRICS: dict[str, Callable[..., Tensor]] = {
    "match": _match,
    "rank": _rank,
    "token_logit": _at,
    "token_prob": lambda logits, ids: _at(logits.softmax(-1), ids),
    "cross_entropy": lambda logits, ids: -_at(logits.log_softmax(-1), ids),
    "prob_mass": lambda logits, ids: _at(logits.softmax(-1), ids).masked_fill(ids < 0, 0.0).sum(-1, keepdim=True),
    "entropy": _entropy,
    "kl": _kl,
    "js": _js,
    "top_tokens": _top_tokens,
}


def _scores(operands: list[Value], name: str, data: Tensor) -> Value:
    if name != "top_tokens":
        return _scalar(operands, data[..., 0])
    probabilities, tokens = data.chunk(2, -1)
    value = _vector(operands, probabilities)
    return Value((*value.dims[:-1], "rank"), probabilities, value.state, value.extras | {"token": tokens.long()})


def metric(_: Engine, args: list[Value], name: str, options: tuple[Any, ...]) -> Value:
    operands = vectors(args)
    return _scores(operands, name, _METRICS[name](*(each.data for each in operands), *options))


def head_metric(engine: Engine, args: list[Value], name: str, options: tuple[Any, ...], parts: Any) -> Value:
    """A metric of logits that are made a few eligible tokens at a time. `parts` says which hidden are hidden."""
    operands = vectors(args)
    shape = [max(sizes) for sizes in zip(*(each.data.shape[:-1] for each in operands))] or [1]
    hidden = [each.data.expand(*shape, -1) for each in operands]
    wanted = (merged_state(operands)[..., 0] == ELIGIBLE).expand(shape).nonzero()
    result = hidden[0].new_zeros(*shape, 2 * options[0] if name == "top_tokens" else 1)
    for cells in wanted.split(_TOKENS_AT_ONCE):
        index = tuple(cells.T)
        given = [engine.head(each[index], part) if part else each[index] for each, part in zip(hidden, parts)]
        few = zip(*(each.split(_SCORED_AT_ONCE if each.is_cpu else _TOKENS_AT_ONCE) for each in given))
        result[index] = torch.cat([_METRICS[name](*own, *options) for own in few])
        del given, few  # before the next logits are made
    return _scores(operands, name, result if len(operands[0].dims) > 1 else result[0])
