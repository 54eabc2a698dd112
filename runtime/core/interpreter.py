"""Runs a program on an engine."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracelang.compiler.program import Program
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.forwards import Forwards, is_out_of_memory
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.operations import compute_together
from tracelang.runtime.core.schedule import Budget, schedule
from tracelang.runtime.core.values import CPU, Refused, Value, arrange, refuse, transformed


class Outcome(NamedTuple):
    """A refusal is returned, not raised: from a remote server, an exception would come back as bare text."""

    results: list[Value]
    work: dict[str, int]
    refusal: dict[str, Any] | None


def execute(program: Program, engine: Engine, budget: Budget, progress: Callable[[int], None]) -> Outcome:
    try:
        with torch.no_grad():
            return _execute(program, engine, budget, progress)
    except Refused as refused:
        return Outcome([], {}, refused.args[0])
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = 'Lower `--batch-size`, use `dtype="bf16"`, or read fewer rows, tokens or layers at once.'
        return Outcome([], {}, refuse("out_of_memory", f"{engine.device} ran out of memory.", remedy).args[0])


def _execute(program: Program, engine: Engine, budget: Budget, progress: Callable[[int], None]) -> Outcome:
    forwards, frame = Forwards(engine, program.model, budget, progress), Frame()
    wanted = {output.slot: output.dims for output in program.outputs}
    results: dict[int, Value] = {}
    for step in schedule(program.instructions, program.fuse):
        compute_together(engine, step.computes, frame)
        forwards.run(step.forwards, frame)
        for slot in step.frees:
            value = frame.values.pop(slot)
            if slot in wanted:  # copied, since a view would keep its whole fused batch alive
                results[slot] = transformed(arrange(value, wanted[slot]), wanted[slot], lambda t: t.to(CPU, copy=True))
    work = forwards.work | {"naive_block_tokens": program.naive_block_tokens}
    return Outcome([results[output.slot] for output in program.outputs], work, None)
