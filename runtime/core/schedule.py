"""Decides what runs together. It needs no torch, so `explain` counts the very calls that `run` makes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracelang.compiler.program import Compute, Forward, Instruction, Program

CPU_TOKENS = 1024
_WINDOW_CELLS = 1 << 23
_WINDOW_INSTRUCTIONS = 8192


class Budget(NamedTuple):
    """The most in one model call."""

    tokens: int = CPU_TOKENS
    rows: int | None = None


class Step(NamedTuple):
    """Instructions of one kind that do not depend on one another, and the slots that are dead after them."""

    computes: list[Compute]
    forwards: list[Forward]
    frees: list[int]


class Lane(NamedTuple):
    """One row of one forward. `place` is that row in the current frame."""

    forward: Forward
    row: int
    place: int
    start: int
    stop: int


def schedule(instructions: Sequence[Instruction], fuse: bool) -> list[Step]:
    groups = (
        [g for window in _windows(instructions) for g in _waves(window)] if fuse else [[each] for each in instructions]
    )
    steps = [
        Step(
            [each for each in group if isinstance(each, Compute)],
            [each for each in group if isinstance(each, Forward)],
            [],
        )
        for group in groups
    ]
    last_use = {
        slot: at for at, group in enumerate(groups) for each in group for slot in (*outputs_of(each), *each.args)
    }
    for slot, at in last_use.items():
        steps[at].frees.append(slot)
    return steps


def outputs_of(instruction: Instruction) -> list[int]:
    captures = instruction.captures if isinstance(instruction, Forward) else ()
    return [instruction.out, *(capture.out for capture in captures)]


def _windows(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    """Stretches whose results fit in memory together, however long the sweep is."""
    window: list[Instruction] = []
    cells = 0
    for instruction in instructions:
        if window and (cells + instruction.cells > _WINDOW_CELLS or len(window) == _WINDOW_INSTRUCTIONS):
            yield window
            window, cells = [], 0
        window.append(instruction)
        cells += instruction.cells
    yield window


def _waves(window: list[Instruction]) -> list[list[Instruction]]:
    """Forwards wait for each other as little as they can, so that many share a model call."""
    ready: dict[int, tuple[int, int]] = {}
    groups: dict[tuple[int, int], list[Instruction]] = {}
    for instruction in window:
        wave, depth = max((ready.get(slot, (0, 0)) for slot in instruction.args), default=(0, 0))
        when = (wave + 1, 0) if isinstance(instruction, Forward) else (wave, depth + 1)
        groups.setdefault(when, []).append(instruction)
        ready.update(dict.fromkeys(outputs_of(instruction), when))
    return [groups[when] for when in sorted(groups)]


def rows_of(forward: Forward, rows: list[int] | None) -> Sequence[int]:
    """A forward of one row serves every row of a frame."""
    return range(len(forward.ids)) if rows is None or len(forward.ids) == 1 else rows


def pack(forwards: Sequence[Forward], rows: list[int] | None, budget: Budget) -> Iterator[list[Lane]]:
    """Batches. Within one, a forward's lanes are adjacent, and those that start at an earlier layer come first."""
    groups: dict[tuple[object, ...], list[Lane]] = {}
    for forward in sorted(forwards, key=lambda each: each.rectangle.first if each.rectangle else 0):
        rectangle = forward.rectangle
        lanes = [
            Lane(
                forward,
                row,
                place,
                *((rectangle.starts[row], rectangle.stops[row]) if rectangle else (0, len(forward.ids[row]))),
            )
            for place, row in enumerate(rows_of(forward, rows))
        ]
        for lane in sorted(lanes, key=lambda each: (each.stop - each.start, each.stop)):
            # A whole forward takes rows of one length, so it needs no padding, and no mask of ours.
            key = (forward.base, rectangle.last) if rectangle else ("whole", forward.out, lane.stop)
            if lane.stop > lane.start:
                groups.setdefault(key, []).append(lane)
    for lanes in groups.values():
        yield from _batches(lanes, budget)


def _batches(lanes: list[Lane], budget: Budget) -> Iterator[list[Lane]]:
    batch: list[Lane] = []
    tokens = queries = keys = 0
    for lane in lanes:
        length = lane.stop - lane.start
        tokens, queries, keys = tokens + length, max(queries, length), max(keys, lane.stop)
        # Attention pads each lane to the longest, so its own sizes are bounded too.
        padded = (len(batch) + 1) * max(queries / 4, keys / 32, queries * keys / 1024)
        if batch and (max(tokens, padded) > budget.tokens or len(batch) == budget.rows):
            yield batch
            batch, tokens, queries, keys = [], length, length, lane.stop
        batch.append(lane)
    yield batch


def block_tokens(batch: Sequence[Lane], layers: int) -> int:
    total = 0
    for lane in batch:
        rectangle = lane.forward.rectangle
        total += (lane.stop - lane.start) * (rectangle.last - max(rectangle.first, 0) if rectangle else layers)
    return total


def planned_work(program: Program, budget: Budget) -> dict[str, int]:
    work = {"model_calls": 0, "block_tokens": 0, "naive_block_tokens": program.naive_block_tokens}
    for step in schedule(program.instructions, program.fuse):
        for batch in pack(step.forwards, None, budget):
            work["model_calls"] += 1
            work["block_tokens"] += block_tokens(batch, program.model.layers)
    return work
