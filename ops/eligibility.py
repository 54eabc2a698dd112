"""The ops that say which elements count, and the checks that can be made only as the program runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tracelang.ir.operation import Operation
from tracelang.ir.program import (
    ABSENT,
    ELIGIBLE,
    FILTERED,
    MASKED,
    NON_FINITE,
    OUT_OF_RANGE,
    REASONS,
    SourceSpan,
)
from tracelang.ops.lazy import shapes, torch
from tracelang.ops.values import (
    Value,
    align,
    arrange,
    eligible,
    merged_state,
    refuse,
)

if TYPE_CHECKING:
    from tracelang.ir.types import TensorType
    from tracelang.ops.engine import OpEngine


class Mask(Operation):
    """The first operand, made ineligible wherever the second is."""

    mixes = ()
    has_gradient = True
    needs_model, whole_table, stackable = False, False, True

    def type(self, x: TensorType, status: TensorType) -> TensorType:
        return shapes.masked(x, status)

    def run(self, engine: OpEngine, x: Value, status: Value) -> Value:
        x, status = both = align([x, status])
        return Value(x.dims, torch.broadcast_tensors(x.data, status.data)[0], merged_state(both), x.extras)


class FilterState(Operation):
    """A condition as eligibility: an element is filtered out where the condition is false."""

    mixes = ()
    has_gradient = False
    needs_model, whole_table, stackable = False, False, True

    def type(self, condition: TensorType) -> TensorType:
        return shapes.retyped(condition)

    def run(self, engine: OpEngine, condition: Value) -> Value:
        dims, data, state, _ = condition
        own = torch.where(data.isnan(), NON_FINITE, torch.where(data == 0, FILTERED, ELIGIBLE)).to(torch.int8)
        return Value(dims, data.detach(), torch.where(state == ELIGIBLE, own, state), {})


class RowStatus(Operation):
    """A state for each row, which is ineligible if any of the row's elements is. `over` is all the other dimensions.

    A masked key does not count. With `has_holes`, nor does a key that its query does not have.
    """

    over: tuple[str, ...]
    has_holes: bool

    has_gradient = False
    needs_model = whole_table = False

    @property
    def mixes(self) -> tuple[str, ...]:
        return self.over

    def type(self, x: TensorType) -> TensorType:
        return shapes.only_rows(x)

    def run(self, engine: OpEngine, x: Value) -> Value:
        x = arrange(x, ("row", *self.over))
        excused = (x.state == ABSENT) | (x.state == MASKED) | ((x.state == OUT_OF_RANGE) & self.has_holes)
        worst = x.state.masked_fill(excused, ELIGIBLE).reshape(len(x.state), -1).amax(1)
        return Value(("row",), torch.zeros(len(x.data), device=worst.device), worst, {})


class RequireRows(Operation):
    """Refuses a write whose status lacks a row that the run includes. Its result is the rows that are included."""

    excused: tuple[int, ...]
    span: SourceSpan

    mixes = ()
    has_gradient = False
    needs_model = False
    not_in_digest = ("span",)

    def type(self, status: TensorType, included: TensorType | None = None) -> TensorType:
        return included or shapes.only_rows(status)

    def run(self, engine: OpEngine, status: Value, included: Value | None = None) -> Value:
        included = included or eligible(("row",), status.data.detach())
        lacking = torch.where(included.state == ELIGIBLE, status.state, ELIGIBLE).expand(len(included.data)).tolist()
        rows = sorted({row for row, state in enumerate(lacking) if state}.difference(self.excused))
        if rows:
            reasons = ", ".join(sorted({REASONS[lacking[row]] for row in rows}))
            message = f"This write has no value on rows {rows} ({reasons})."
            remedy = 'Pass `unresolved="skip"` to `run`, or run on `where(rows, …)` with the same condition.'
            raise refuse("unresolved_write", message, remedy, self.span, rows=rows)
        return included


class SameLengths(Operation):
    """Refuses unless each row has as many tokens in every operand. Its result is the first operand."""

    span: SourceSpan | None

    mixes = ()
    has_gradient = True
    needs_model = False
    not_in_digest = ("span",)

    def type(self, first: TensorType, *others: TensorType) -> TensorType:
        return first

    def run(self, engine: OpEngine, *operands: Value) -> Value:
        counts = []
        for value in align(operands, ("row", "token")):
            state = value.state.expand(*value.state.shape[:-1], value.data.shape[-1])
            state = state.reshape(-1, *state.shape[-2:])
            counts.append((state != ABSENT).any(0).sum(-1) * (state == ELIGIBLE).any(0).any(-1))
        table = torch.stack(torch.broadcast_tensors(*counts))
        rows = ((table != table.amax(0)).any(0) & (table > 0).all(0)).nonzero()[:, 0].tolist()
        if rows:
            message = f"Tokens pair in order, and after generation their counts differ on rows {rows}."
            remedy = 'Take one token, such as `generated[0]`, or reduce `over="token"`.'
            raise refuse("shape_mismatch", message, remedy, self.span, rows=rows)
        return operands[0]
