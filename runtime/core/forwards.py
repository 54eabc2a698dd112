"""Runs forwards: packs their rows into batches, and takes each batch through the blocks that it needs."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tracelang.compiler.program import FROM_TOKENS, Forward, ModelSpec, Site
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.lanes import Kept, PackedLanes, Sink
from tracelang.runtime.core.regions import Buffer, Geometry
from tracelang.runtime.core.schedule import Budget, Lane, block_tokens, pack, rows_of
from tracelang.runtime.core.taps import BatchTaps, Piece
from tracelang.runtime.core.values import integers


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and ("out of memory" in text or "can't allocate memory" in text)
    )


class Forwards:
    def __init__(self, engine: Engine, model: ModelSpec, budget: Budget, progress: Callable[[int], None]):
        self.engine, self.model, self.budget, self.progress = engine, model, budget, progress
        self.geometry = Geometry(engine.device)
        self.work = {"model_calls": 0, "block_tokens": 0}

    def run(self, forwards: Sequence[Forward], frame: Frame) -> None:
        buffers: dict[int, Buffer] = {}
        for forward in forwards:
            rows = rows_of(forward, frame.rows)
            frame.values[forward.out] = Kept(forward, rows) if forward.keep else None
            for capture in forward.captures:
                buffers[capture.out] = Buffer(capture.region, self.geometry.state(capture.region, rows))
        for batch in pack(forwards, frame.rows, self.budget):
            self._batch_or_halves(batch, frame, buffers)
        frame.values.update({slot: buffer.value() for slot, buffer in buffers.items()})

    def _batch_or_halves(self, lanes: list[Lane], frame: Frame, buffers: dict[int, Buffer]) -> None:
        try:
            self._batch(lanes, frame, buffers)
            return
        except (MemoryError, RuntimeError) as error:
            if len(lanes) == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        self._batch_or_halves(lanes[: len(lanes) // 2], frame, buffers)
        self._batch_or_halves(lanes[len(lanes) // 2 :], frame, buffers)

    def _batch(self, lanes: list[Lane], frame: Frame, buffers: dict[int, Buffer]) -> None:
        pieces, first = [], 0
        for _, group in itertools.groupby(lanes, key=lambda lane: lane.forward.out):
            pieces.append(Piece(list(group), first, buffers))
            first += sum(lane.stop - lane.start for lane in pieces[-1].lanes)
        taps = BatchTaps(self.engine, self.geometry, frame, pieces)
        if lanes[0].forward.rectangle is None:
            self.engine.whole(integers([lane.forward.ids[lane.row] for lane in lanes], self.engine.device), taps)
        else:
            self._rectangles(lanes, pieces, frame, taps)
        taps.check_fired()
        done = block_tokens(lanes, self.model.layers)
        self.work["model_calls"] += 1
        self.work["block_tokens"] += done
        self.progress(done)

    def _rectangles(self, lanes: list[Lane], pieces: list[Piece], frame: Frame, taps: BatchTaps) -> None:
        """Each lane joins the batch at its own boundary. All leave at the same one."""
        engine, leader = self.engine, lanes[0].forward
        base = None if leader.base is None else frame.get(leader.base)
        sinks = [Sink(frame.get(piece.forward.out), piece.lanes, piece.first) for piece in pieces if piece.forward.keep]
        joining: dict[int, list[Lane]] = {}
        for lane in lanes:
            joining.setdefault(lane.forward.rectangle.first if lane.forward.rectangle else 0, []).append(lane)
        ids = integers(
            [token for lane in lanes for token in lane.forward.ids[lane.row][lane.start : lane.stop]], engine.device
        )
        positions = integers([token for lane in lanes for token in range(lane.start, lane.stop)], engine.device)
        embedded, passed = engine.embed(ids, positions, taps)
        active = joining.get(FROM_TOKENS, [])
        stream: Tensor = embedded[: sum(lane.stop - lane.start for lane in active)]
        last = leader.rectangle.last if leader.rectangle else 0
        packed = None
        for boundary in range(max(min(joining), 0), last + 1):
            if boundary in joining and base is not None:
                resumed = base.take(("stream", boundary), base.cells(joining[boundary]))
                stream = torch.cat([stream.to(resumed.device), resumed]) if active else resumed
                active, packed = active + joining[boundary], None
            for sink in sinks:
                sink.offer("stream", boundary, stream)
            if boundary > 0:
                stream = taps.visit(Site("block_output", boundary - 1), stream)
            stream = taps.visit(Site("block_input", boundary), stream)
            if boundary < last:
                packed = packed or PackedLanes(active, base, sinks, self.model.windows, engine.device)
                stream = engine.block(boundary, stream, passed, packed, taps)
        if last == self.model.layers:
            engine.finish(stream, taps)
