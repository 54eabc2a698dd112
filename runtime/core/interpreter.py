"""Runs a program on an engine."""

from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from tracelang.compiler.program import ELIGIBLE, Block, Differentiate, Program, Train
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.forwards import Forwards, is_out_of_memory
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.operations import compute_together
from tracelang.runtime.core.schedule import Budget, Step, pack, schedule
from tracelang.runtime.core.training import train
from tracelang.runtime.core.values import CPU, Refused, Value, arrange, refuse, transformed


class Progress(Protocol):
    def update(self, block_tokens: int, /) -> object: ...

    def set_postfix_str(self, note: str, refresh: bool, /) -> object: ...


class Outcome(NamedTuple):
    """A refusal is returned, not raised: from a remote server, an exception would come back as bare text."""

    results: list[Value]
    texts: list[str]
    work: dict[str, int]
    refusal: dict[str, Any] | None


def execute(program: Program, engine: Engine, budget: Budget, progress: Progress) -> Outcome:
    try:
        with torch.no_grad(), engine.faster_kernels() if program.fuse else nullcontext():
            return _Interpreter(program, engine, budget, progress).run()
    except Refused as refused:
        return Outcome([], [], {}, refused.args[0])
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = 'Lower `--batch-size`, use `dtype="bf16"`, or read fewer rows, tokens or layers at once.'
        return Outcome([], [], {}, refuse("out_of_memory", f"{engine.device} ran out of memory.", remedy).args[0])


class _Interpreter:
    def __init__(self, program: Program, engine: Engine, budget: Budget, progress: Progress):
        self.program, self.engine, self.budget, self.progress = program, engine, budget, progress
        self.forwards = Forwards(engine, program.model, budget, progress.update)
        self.schedules: dict[int, list[Step]] = {}

    def run(self) -> Outcome:
        program, frame = self.program, Frame()
        wanted = {output.slot: output.dims for output in program.outputs}
        results: dict[int, Value] = {}
        for step in schedule(program.instructions, program.fuse):
            self._step(step, frame)
            for slot in step.frees:
                value = frame.values.pop(slot)
                if slot in wanted:  # copied, since a view would keep its whole fused batch alive
                    results[slot] = transformed(
                        arrange(value, wanted[slot]), wanted[slot], lambda t: t.to(CPU, copy=True)
                    )
        work = self.forwards.work | {"naive_block_tokens": program.naive_block_tokens}
        return Outcome([results[output.slot] for output in program.outputs], self.engine.texts, work, None)

    def _step(self, step: Step, frame: Frame) -> None:
        compute_together(self.engine, step.computes, frame)
        self.forwards.run(step.forwards, frame)
        for each in step.nested:
            if isinstance(each, Train):
                frame.values[each.out] = train(each, frame, self._evaluate, self._report)
            else:
                self._differentiate(each, frame)

    def _report(self, note: str) -> None:
        self.progress.set_postfix_str(note, False)

    def _evaluate(self, block: Block, frame: Frame) -> Value:
        if id(block) not in self.schedules:
            self.schedules[id(block)] = schedule(block.instructions, self.program.fuse)
        for step in self.schedules[id(block)]:
            self._step(step, frame)
        return frame.get(block.result)  # type: ignore[no-any-return]

    def _differentiate(self, backward: Differentiate, outer: Frame) -> None:
        """Rows do not meet in the metric, so the gradient of their sum holds each row's own."""
        forward = backward.forward
        buffers = self.forwards.buffers(forward.probes, forward, outer)
        for batch in pack([forward], None, self.budget, self.program.model.layers):
            frame = Frame(outer, [lane.row for lane in batch])
            with torch.enable_grad():
                metric = self._evaluate(backward.metric, frame)
                total = torch.where(metric.state == ELIGIBLE, metric.data, 0.0).sum()
                if total.requires_grad:
                    total.backward()
            for taps in frame.probed:
                taps.collect_gradients(buffers)
        outer.values.update({backward.out: None, **{slot: buffer.value() for slot, buffer in buffers.items()}})
