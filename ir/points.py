"""Gives the regions, ops and instructions of a symbolic sweep at one of its points."""

from tracelang.ir.operation import Operation
from tracelang.ir.program import Capture, Compute, Forward, Patch, Region, Sweep, SweptIndex

_SLOTS_A_POINT = 1 << 32


def region_at(region: Region, point: int) -> Region:
    site, tokens, missing, heads, units, *rest = region
    if type(heads) is not SweptIndex and type(units) is not SweptIndex:
        return region
    return Region._make((site, tokens, missing, _index_at(heads, point), _index_at(units, point), *rest))


def op_at(op: Operation, point: int) -> Operation:
    if SweptIndex not in map(type, op.values):
        return op
    return type(op)(*(_index_at(field, point) for field in op.values))


def _index_at(field: object, point: int) -> object:
    return (field[point],) if type(field) is SweptIndex else field


def slot_at(sweep: Sweep, slot: int, point: int) -> int:
    """Each point has slots of its own for the values that vary, and shares the others."""
    return slot + (point + 1) * _SLOTS_A_POINT if slot in sweep.varying else slot


def instructions_at(sweep: Sweep, point: int) -> list[Compute | Forward]:
    def slot(old: int) -> int:
        return slot_at(sweep, old, point)

    def captures(old: tuple[Capture, ...]) -> tuple[Capture, ...]:
        return tuple([Capture(slot(each.out), region_at(each.region, point)) for each in old])

    def compute(old: Compute) -> Compute:
        return Compute(slot(old.out), op_at(old.op, point), tuple(map(slot, old.args)), old.size, old.span)

    def patch(old: Patch) -> Patch:
        region, steps = region_at(old.region, point), tuple(map(compute, old.steps))
        return Patch(region, old.first_token, slot(old.value), captures(old.it), captures(old.this), steps, old.span)

    def forward(old: Forward) -> Forward:
        return old._replace(
            out=slot(old.out),
            patches=tuple(map(patch, old.patches)),
            captures=captures(old.captures),
            included=None if old.included is None else slot(old.included),
            base=None if old.base is None else slot(old.base),
            args=tuple(map(slot, old.args)),
        )

    return [compute(each) if isinstance(each, Compute) else forward(each) for each in sweep.instructions]
