"""Runs a program on an engine."""

from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from tracelang.ir.points import slot_at
from tracelang.ir.program import EACH_POINT, ELIGIBLE, Block, Differentiate, Forward, Program, Sweep, Train, Windows
from tracelang.ops.storage import InMemory, Joined, NewStorage, few_at_a_time
from tracelang.ops.values import (
    CPU,
    Deferred,
    Refused,
    Value,
    arrange,
    concatenated,
    copied_to_cpu,
    integers,
    refuse,
    stacked_together,
    transformed,
)
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.forwards import Forwards
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.halving import Halving, is_out_of_memory
from tracelang.runtime.core.operations import compute_together
from tracelang.runtime.core.regions import Buffers
from tracelang.runtime.core.schedule import (
    Budget,
    Lane,
    Step,
    fits_whole,
    pack,
    rows_of,
    schedule,
    schedule_chunk,
    schedule_stage,
    sweep_chunks,
    windows_of,
)
from tracelang.runtime.core.training import train

_LEAST_STORED = 1 << 14  # numbers


class Progress(Protocol):
    def update(self, block_tokens: int, /) -> object: ...

    def set_postfix_str(self, note: str, refresh: bool, /) -> object: ...


class Outcome(NamedTuple):
    """The results of a program, or its refusal. From a remote server, an exception would come back as bare text."""

    results: list[Value]
    texts: list[str]
    work: dict[str, int]
    refusal: dict[str, Any] | None


def execute(
    program: Program, engine: Engine, budget: Budget, progress: Progress, new_storage: NewStorage = InMemory
) -> Outcome:
    """Runs the program. Large results are put in storage from `new_storage`."""
    try:
        with torch.no_grad(), engine.faster_kernels() if program.fuse else nullcontext():
            return _Interpreter(program, engine, budget, progress, new_storage).run()
    except Refused as refused:
        return Outcome([], [], {}, refused.args[0])
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = 'Lower `--batch-size`, use `dtype="bf16"`, or read fewer rows, tokens or layers at once.'
        return Outcome([], [], {}, refuse("out_of_memory", f"{engine.device} ran out of memory.", remedy).args[0])


class _Interpreter:
    def __init__(self, program: Program, engine: Engine, budget: Budget, progress: Progress, new_storage: NewStorage):
        self.program, self.engine, self.budget, self.progress = program, engine, budget, progress
        self.forwards = Forwards(engine, program.model, budget, progress.update, new_storage)
        self.schedules: dict[int, tuple[Block, list[Step]]] = {}
        self.new_storage, self.backward_halving = new_storage, Halving()
        self.wanted = {output.slot: output.dims for output in program.outputs}
        self.results: dict[int, Value] = {}

    def run(self) -> Outcome:
        program, frame = self.program, Frame()
        for step in schedule(program.instructions, program.fuse, self.budget.scale):
            self._step(step, frame)
            self._keep_results({slot: frame.values.pop(slot) for slot in step.frees})
        work = self.forwards.work | {"naive_block_tokens": program.naive_block_tokens}
        return Outcome([self.results[output.slot] for output in program.outputs], self.engine.texts, work, None)

    def _keep_results(self, finished: dict[int, Value | Deferred]) -> None:
        """Takes those of the finished values that are results off the device."""
        small: dict[int, Value] = {}
        for slot in filter(self.wanted.__contains__, finished):
            value = finished[slot]
            if isinstance(value, Value) and value.data.numel() < _LEAST_STORED:
                small[slot] = arrange(value, self.wanted[slot])
            else:
                self.results[slot] = self._stored(slot, value)
        self.results.update(zip(small, copied_to_cpu(list(small.values()))))

    def _as_result(self, slot: int, value: Value) -> Value:
        """Copies a result to the CPU. A view would keep all the points that were stacked with it alive."""
        return transformed(arrange(value, self.wanted[slot]), self.wanted[slot], lambda t: t.to(CPU, copy=True))

    def _stored(self, slot: int, value: Value | Deferred) -> Value:
        if isinstance(value, Deferred):
            joined = Joined(value.rows, self.new_storage)
            for rows in few_at_a_time(value.rows, value.take(integers([0])).data.numel()):
                joined.add(self._as_result(slot, value.take(rows)), len(rows))
            return joined.stored()
        value = self._as_result(slot, value)
        storage = self.new_storage(tuple(value.data.shape), 0, "float32")
        storage.put(0, value.data)
        return value._replace(data=storage.whole())

    def _whole_stage(self, stage: Windows, outer: Frame) -> None:
        frame, saved = Frame(outer), set(stage.saved)
        carried = {*stage.joined, *(each.out for each in stage.streamed)}
        for step in schedule_stage(stage, self.budget):
            self._step(step, frame)
            outer.values.update({slot: frame.values[slot] for slot in step.frees if slot in carried})
            self._keep_results({slot: frame.values[slot] for slot in step.frees if slot in saved})
            for slot in step.frees:
                frame.values.pop(slot, None)
        outer.values[stage.out] = None

    def _windows(self, stage: Windows, outer: Frame) -> None:
        collected = {each.out: each.op.streamed(stage.rows, self.new_storage) for each in stage.streamed}
        bases = [each for each in stage.instructions if isinstance(each, Forward) and each.out in stage.joined]
        caches = {each.out: self.forwards.new_cache(each, outer) for each in bases}
        collected |= {slot: Joined(stage.rows, self.new_storage) for slot in stage.joined if slot not in caches}
        saved = {slot: Joined(stage.rows, self.new_storage) for slot in stage.saved}
        steps = schedule_stage(stage, self.budget)
        for rows in windows_of(stage, self.budget):
            frame = Frame(outer, rows)
            frame.values.update(caches)
            self.forwards.indexer.recent.clear()
            for step in steps:
                self._step(step, frame)
                for slot in step.frees:
                    value = frame.values.pop(slot, None)
                    if slot in saved:
                        saved[slot].add(self._as_result(slot, value), len(rows))
                    elif slot in collected:
                        collected[slot].add(value, len(rows))
        self.results.update({slot: each.stored() for slot, each in saved.items()})
        outer.values.update({stage.out: None, **caches, **{slot: each.value() for slot, each in collected.items()}})

    def _sweeps(self, sweeps: list[Sweep], outer: Frame) -> None:
        parts: dict[int, list[Value]] = {out: [] for sweep in sweeps for out, _ in sweep.results}
        for chunk in sweep_chunks(sweeps, self.budget.scale):
            wanted = [
                (out, [slot_at(sweep, slot, point) for point in points])
                for sweep, points in chunk
                for out, slot in sweep.results
            ]
            frame, kept = Frame(outer), {slot for _, slots in wanted for slot in slots}
            for step in schedule_chunk(chunk, self.budget.scale):
                self._step(step, frame)
                for slot in set(step.frees) - kept:
                    frame.values.pop(slot, None)
            stacks = stacked_together([list(map(frame.get, slots)) for _, slots in wanted], EACH_POINT)
            for (out, _), stack in zip(wanted, stacks):
                parts[out].append(stack)
        outer.values.update({sweep.out: None for sweep in sweeps})
        outer.values.update({out: concatenated(own) for out, own in parts.items()})

    def _step(self, step: Step, frame: Frame) -> None:
        compute_together(self.engine, step.computes, frame, self.budget.most_copied())
        if step.forwards:
            self.forwards.run(step.forwards, frame)
        if step.sweeps:
            self._sweeps(step.sweeps, frame)
        for each in step.nested:
            if isinstance(each, Train):
                self._train(each, frame)
            elif isinstance(each, Windows):
                (self._whole_stage if fits_whole(each, self.budget) else self._windows)(each, frame)
            else:
                self._differentiate(each, frame)

    def _train(self, fit: Train, frame: Frame) -> None:
        try:
            frame.values[fit.out] = train(fit, frame, self._evaluate, self.budget, self._report)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = f"{self.engine.device} ran out of memory in a `fit` that takes {fit.training.pairs} rows at once."
            raise refuse(
                "out_of_memory", message, 'Lower `--batch-size` or `pairs`, or use `dtype="bf16"`.', fit.span
            ) from error

    def _report(self, note: str) -> None:
        self.progress.set_postfix_str(note, False)

    def _evaluate(self, block: Block, frame: Frame) -> Value:
        if id(block) not in self.schedules:  # the block is kept too, so that its id is not reused
            self.schedules[id(block)] = block, schedule(block.instructions, self.program.fuse, self.budget.scale)
        for step in self.schedules[id(block)][1]:
            self._step(step, frame)
        return frame.get(block.result)  # type: ignore[no-any-return]

    def _differentiate(self, backward: Differentiate, outer: Frame) -> None:
        """Rows do not meet in the metric, so the gradient of their sum holds each row's own."""
        forward, buffers = backward.forward, Buffers(self.forwards.indexer)
        buffers.add(forward.probes, rows_of(forward, outer.rows))

        def run_batch(lanes: list[Lane]) -> None:
            frame = Frame(outer, [lane.frame_row for lane in lanes])
            try:
                with torch.enable_grad():
                    metric = self._evaluate(backward.metric, frame)
                    total = torch.where(metric.state == ELIGIBLE, metric.data, 0.0).sum()
                    if total.requires_grad:
                        total.backward()
                for handler in frame.probed:
                    handler.collect_gradients(buffers)
            finally:
                frame.probed.clear()  # each holds the frame, and the cycle would keep the batch's tensors

        for batch in pack([forward], outer.rows, self.budget.for_backward(), self.program.model.layers):
            self.backward_halving.run(batch, run_batch)
        outer.values.update({backward.out: None, **buffers.values()})
