"""Runs operations, several like ones in a call where it can."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracelang.compiler.program import ELIGIBLE, Compute
from tracelang.runtime.core import groups, linear, metrics, pointwise, reductions, text
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.values import Value, arrange, stacked, stretched

# These work by dimension names alone, so one more dimension passes through them.
_FUSIBLE: dict[str, Callable[..., Value]] = {
    "unary": pointwise.unary,
    "binary": pointwise.binary,
    "mask": pointwise.mask,
    "passes": pointwise.passes,
    "reduce": reductions.reduce,
    "norm": metrics.norm,
    "dot": metrics.dot,
    "softmax": metrics.softmax,
    "final_norm": metrics.final_norm,
    "frozen_norm": metrics.frozen_norm,
    "head": metrics.head,
    "head_column": metrics.head_column,
    "metric": metrics.metric,
}
_OPERATIONS: dict[str, Callable[..., Value]] = _FUSIBLE | {
    "constant": pointwise.constant,
    "stored": pointwise.stored,
    "held": pointwise.held,
    "same": lambda _, args: args[0],
    "noise": pointwise.noise,
    "row_status": pointwise.row_status,
    "require_rows": pointwise.require_rows,
    "stack": pointwise.stack,
    "pick": pointwise.pick,
    "pick_tokens": pointwise.pick_tokens,
    "reduce_groups": groups.reduce_groups,
    "argmax": reductions.argmax,
    "top": reductions.top,
    "shuffle": groups.shuffle,
    "unembedding": metrics.unembedding,
    "head_metric": metrics.head_metric,
    "parameter": linear.parameter,
    "part": linear.part,
    "matmul": linear.matmul,
    "row_norms": linear.row_norms,
    "reshape": linear.reshape,
    "join_heads": linear.join_heads,
    "split_heads": linear.split_heads,
    "scatter": linear.scatter,
    "cayley": linear.cayley,
    "gate": linear.gate,
    "keep_top": linear.keep_top,
    "pca": linear.pca,
    "text": text.text,
    "text_test": text.text_test,
    "locate": text.locate,
    "same_lengths": text.same_lengths,
}
_OPTIONS_BY_ROW = {"noise": (3, 4), "locate": (0, 1, 2)}  # a frame cuts these as it does operands
_POINT = "fused points"
_MOST_COPIED = 1 << 16  # stacking larger operands costs more than the calls that it saves


def compute(engine: Engine, instruction: Compute, frame: Frame) -> None:
    args = [frame.get(slot) for slot in instruction.args]
    if instruction.op in _OPTIONS_BY_ROW and frame.rows is not None:
        instruction = _for_rows(instruction, frame.rows)
    frame.values[instruction.out] = _apply(engine, instruction, args)


def _for_rows(instruction: Compute, rows: list[int]) -> Compute:
    options = list(instruction.options)
    for at in _OPTIONS_BY_ROW[instruction.op]:
        options[at] = options[at] and [options[at][row] for row in rows]
    return instruction._replace(options=tuple(options))


def _apply(engine: Engine, instruction: Compute, args: list[Any]) -> Value:
    if torch.is_grad_enabled() and any(isinstance(each, Value) and each.data.requires_grad for each in args):
        args = [_harmless(each) for each in args]
    return _OPERATIONS[instruction.op](engine, args, *instruction.options)


def _harmless(value: Value) -> Value:
    """Ineligible cells hold anything. A NaN made from them would be skipped going forward, but not going back."""
    return (
        value._replace(data=torch.where(value.state == ELIGIBLE, value.data, 1.0)) if bool(value.state.any()) else value
    )


def compute_together(engine: Engine, instructions: Sequence[Compute], frame: Frame) -> None:
    """The instructions do not depend on one another."""
    alike: dict[Any, list[tuple[Compute, list[Value]]]] = {}
    for instruction in instructions:
        args = [frame.get(slot) for slot in instruction.args] if instruction.op in _FUSIBLE else []
        if not args or any(each.data.numel() > _MOST_COPIED for each in args):
            compute(engine, instruction, frame)
            continue
        shapes = tuple((each.dims, each.data.shape, tuple(each.extras)) for each in args)
        alike.setdefault((instruction.op, instruction.options, shapes), []).append((instruction, args))
    for members in alike.values():
        if len(members) == 1:
            compute(engine, members[0][0], frame)
        else:
            _fused(engine, members, frame)


def _fused(engine: Engine, members: list[tuple[Compute, list[Value]]], frame: Frame) -> None:
    first = members[0][0]
    args = [
        members[0][1][at]
        if all(each.args[at] == slot for each, _ in members)
        else stacked([own[at] for _, own in members], _POINT)
        for at, slot in enumerate(first.args)
    ]
    result = _apply(engine, first, args)
    dims = tuple(name for name in result.dims if name != _POINT)
    result = arrange(result, (_POINT, *dims))
    parts = [stretched(each, 0, len(members)).unbind() for each in (result.data, result.state, *result.extras.values())]
    for (instruction, _), data, state, *extras in zip(members, *parts):
        frame.values[instruction.out] = Value(dims, data, state, dict(zip(result.extras, extras)))
