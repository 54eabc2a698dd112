"""Runs forwards: packs their rows into batches, and takes each batch through the blocks that it needs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tracelang.compiler.program import FROM_TOKENS, Capture, Forward, ModelSpec, Site
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.generation import choose, has_ended, new_cache
from tracelang.runtime.core.lanes import Kept, PackedLanes, ShelvedKept, Sink
from tracelang.runtime.core.regions import Buffer, Geometry
from tracelang.runtime.core.schedule import Budget, Lane, block_tokens, pack, rows_of
from tracelang.runtime.core.shelves import InMemory, NewShelf
from tracelang.runtime.core.taps import BatchTaps, Buffers, fill_generated
from tracelang.runtime.core.values import integers

_MOST_IN_MEMORY = 1 << 25  # numbers that one base run keeps


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    said = "out of memory" in text or "can't allocate memory" in text
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and said)


class Forwards:
    def __init__(
        self, engine: Engine, model: ModelSpec, budget: Budget, progress: Callable[[int], object], new_shelf: NewShelf
    ):
        self.engine, self.model, self.budget, self.progress = engine, model, budget, progress
        self.new_shelf = new_shelf
        self.geometry = Geometry(engine.device)
        self.work = {"model_calls": 0, "block_tokens": 0}

    def buffers(self, captures: Sequence[Capture], forward: Forward, frame: Frame) -> Buffers:
        rows = rows_of(forward, frame.rows)
        return {capture.out: Buffer(capture.region, self.geometry.state(capture.region, rows)) for capture in captures}

    def run(self, forwards: Sequence[Forward], frame: Frame) -> None:
        buffers: Buffers = {}
        for forward in forwards:
            frame.values[forward.out] = self._kept(forward, frame)
            buffers |= self.buffers(forward.captures, forward, frame)
        for batch in pack(forwards, frame.rows, self.budget, self.model.layers):
            self._batch_or_halves(batch, frame, buffers)
        frame.values.update({slot: buffer.value() for slot, buffer in buffers.items()})

    def _kept(self, forward: Forward, frame: Frame) -> Kept | None:
        if not forward.keep or not forward.rectangle:
            return None
        sizes = {row: forward.rectangle.stops[row] for row in rows_of(forward, frame.rows)}
        # A large table goes through in windows, except for a fit, which draws its batches from all the rows.
        is_large = frame.rows is None and len(sizes) > 1 and forward.cells > _MOST_IN_MEMORY
        if is_large and self.new_shelf is not InMemory:
            return ShelvedKept(sizes, forward.keep, self.new_shelf)
        return Kept(sizes, forward.keep)

    def _batch_or_halves(self, lanes: list[Lane], frame: Frame, buffers: Buffers) -> None:
        try:
            if lanes[0].forward.generation:
                self._generate(lanes, frame, buffers)
            else:
                self._call(BatchTaps(self.engine, self.geometry, frame, lanes, buffers, {}), None)
            return
        except (MemoryError, RuntimeError) as error:
            if len(lanes) == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        self._batch_or_halves(lanes[: len(lanes) // 2], frame, buffers)
        self._batch_or_halves(lanes[len(lanes) // 2 :], frame, buffers)

    def _generate(self, lanes: list[Lane], frame: Frame, buffers: Buffers) -> None:
        """With a cache, each step computes one token a row. Without, it runs the whole sequence again."""
        leader = lanes[0].forward
        base = None if leader.base is None else frame.get(leader.base)
        cache = new_cache(lanes, base, self.model.layers) if leader.rectangle else None
        this: dict[tuple[int, int, int], Buffer] = {}
        ended: list[Lane] = []
        while lanes:
            taps = BatchTaps(self.engine, self.geometry, frame, lanes, buffers, this)
            self._call(taps, cache)
            grown = [
                lane._replace(ids=(*lane.ids, token)) for lane, token in zip(lanes, choose(taps.next_logits(), lanes))
            ]
            ended += filter(has_ended, grown)
            lanes = [
                lane._replace(start=lane.stop if cache else 0, stop=lane.stop + 1, first=FROM_TOKENS)
                for lane in grown
                if not has_ended(lane)
            ]
        fill_generated(self.geometry, ended, buffers)

    def _call(self, taps: BatchTaps, cache: Kept | None) -> None:
        lanes = taps.lanes
        if lanes[0].forward.rectangle is None:
            self.engine.whole(integers([lane.ids for lane in lanes], self.engine.device), taps)
        else:
            self._rectangles(taps, cache)
        taps.check_fired()
        if lanes[0].forward.probes:
            taps.frame.probed.append(taps)
        done = block_tokens(lanes)
        self.work["model_calls"] += 1
        self.work["block_tokens"] += done
        self.progress(done)

    def _rectangles(self, taps: BatchTaps, cache: Kept | None) -> None:
        """Each lane joins the batch at its own boundary. All leave at the same one."""
        engine, lanes, frame = self.engine, taps.lanes, taps.frame
        leader, last, shared = lanes[0].forward, lanes[0].last, taps.shared
        base = None if leader.base is None else frame.get(leader.base)
        sinks = [
            Sink(frame.get(piece.forward.out), piece.lanes, piece.first, shared)
            for piece in taps.pieces
            if piece.forward.keep
        ]
        joining: dict[int, list[Lane]] = {}
        for lane in lanes:
            joining.setdefault(lane.first, []).append(lane)
        ids = integers([token for lane in lanes for token in lane.ids[lane.start : lane.stop]])
        positions = integers([token for lane in lanes for token in range(lane.start, lane.stop)])
        if shared is not None:
            ids, positions = ids[shared.tokens], positions[shared.tokens]
        embedded, passed = engine.embed(ids.to(engine.device), positions.to(engine.device), taps)
        active = joining.get(FROM_TOKENS, [])
        stream: Tensor = embedded[: sum(lane.stop - lane.start for lane in active)]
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
                packed = packed or PackedLanes(
                    active,
                    cache or base,
                    [Sink(cache, active, 0, shared)] if cache else sinks,
                    self.model.windows,
                    engine.device,
                    shared,
                )
                at_end = boundary == last - 1 and not any(last in sink.kept.keep.boundaries for sink in sinks)
                needed = taps.needed_after_mlp(boundary, len(stream)) if at_end else None
                stream = engine.block(boundary, stream, passed, packed, taps, needed)
        if last == self.model.layers:
            engine.finish(stream, taps)
