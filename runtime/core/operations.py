"""Runs operations, several like ones in a call where it can."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracelang.ir.program import ELIGIBLE, Compute
from tracelang.ops import groups, linear, metrics, pointwise, reductions, text
from tracelang.ops.engine import Engine
from tracelang.ops.values import POINT, Value, arrange, refuse, stacked, stretched
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.halving import is_out_of_memory

# These work by dimension names alone, so one more dimension passes through them.
FUSIBLE: dict[str, Callable[..., Value]] = {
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
_OPERATIONS: dict[str, Callable[..., Value]] = FUSIBLE | {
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
_MOST_STACKED = 32  # operands of the largest size that is worth stacking, or as many more small ones
_CHEAP_TO_COPY = 1 << 20  # numbers, on an accelerator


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
    is_worth_asking = value.data.is_cpu or value.data.numel() > _CHEAP_TO_COPY  # asking waits for the device
    if is_worth_asking and not bool(value.state.any()):
        return value
    return value._replace(data=torch.where(value.state == ELIGIBLE, value.data, 1.0))


def compute_together(engine: Engine, instructions: Sequence[Compute], frame: Frame, most_copied: int) -> None:
    """The instructions do not depend on one another. Operands of up to `most_copied` numbers are stacked."""
    alike: dict[Any, list[tuple[Compute, list[Value]]]] = {}
    for instruction in instructions:
        args = [frame.get(slot) for slot in instruction.args] if instruction.op in FUSIBLE else []
        if not args or any(each.data.numel() > most_copied for each in args):
            _compute_alone(engine, instruction, frame)
            continue
        shapes = tuple((each.dims, each.data.shape, tuple(each.extras)) for each in args)
        alike.setdefault((instruction.op, instruction.options, shapes), []).append((instruction, args))
    for members in alike.values():
        count = _MOST_STACKED * most_copied // max(1, *(each.data.numel() for each in members[0][1]))
        for some in (members[at : at + count] for at in range(0, len(members), count)):
            if len(some) == 1:
                _compute_alone(engine, some[0][0], frame)
            else:
                _fused(engine, some, frame)


def _compute_alone(engine: Engine, instruction: Compute, frame: Frame) -> None:
    """A smaller batch of the model cannot shrink this value, unless a backward pass is taking it batch by batch."""
    try:
        compute(engine, instruction, frame)
    except (MemoryError, RuntimeError) as error:
        if instruction.span is None or torch.is_grad_enabled() or not is_out_of_memory(error):
            raise
        size = f"{instruction.size:,} numbers ({4 * instruction.size / 1e9:,.1f} GB)"
        remedy = "Reduce or pick from its operands first, or take one of its dimensions as a sweep."
        message = f"{engine.device} ran out of memory for this value, which has {size}."
        raise refuse("out_of_memory", message, remedy, instruction.span, numbers=instruction.size) from error


def _fused(engine: Engine, members: list[tuple[Compute, list[Value]]], frame: Frame) -> None:
    first = members[0][0]
    args = [
        members[0][1][at]
        if all(each.args[at] == slot for each, _ in members)
        else stacked([own[at] for _, own in members], POINT)
        for at, slot in enumerate(first.args)
    ]
    result = _apply(engine, first, args)
    dims = tuple(name for name in result.dims if name != POINT)
    result = arrange(result, (POINT, *dims))
    parts = [stretched(each, 0, len(members)).unbind() for each in (result.data, result.state, *result.extras.values())]
    for (instruction, _), data, state, *extras in zip(members, *parts):
        frame.values[instruction.out] = Value(dims, data, state, dict(zip(result.extras, extras)))
