"""Makes a batch's reads and writes as the engine reaches each site."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tracelang.compiler.program import ELIGIBLE, NO_LAYER, REASONS, Capture, Forward, Patch, Site
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.lanes import sharing
from tracelang.runtime.core.operations import compute
from tracelang.runtime.core.regions import Buffer, Geometry, Hits, describe_lanes, masked_fill_of, operand_cells
from tracelang.runtime.core.schedule import Lane, rows_of
from tracelang.runtime.core.values import Value, integers, refuse, stretched

Buffers = dict[int, Buffer]
_TOKEN_IDS = {"input_ids": 0, "next_token": 1}  # no engine has these sites; each is the id this many tokens on


class Piece:
    """One forward's adjacent lanes in a batch, from the flat token `first`."""

    def __init__(self, lanes: Sequence[Lane], first: int):
        self.lanes, self.first = lanes, first
        self.forward: Forward = lanes[0].forward
        self.key = describe_lanes(lanes)


class _Visit:
    """What happens at one site, in order."""

    def __init__(self) -> None:
        self.before: list[tuple[Piece, int, Capture]] = []  # `this`, for a write at this very site
        self.writes: list[tuple[Piece, int]] = []
        self.probes: list[tuple[Piece, Capture]] = []
        self.after: list[tuple[Piece, int, Capture]] = []  # `this`, for a write at a later site
        self.reads: list[tuple[Piece, Capture]] = []
        self.fired = 0
        self.zeros: tuple[Tensor, Tensor | None] | None = None  # what was added for the probes, and the visible keys


class BatchTaps:
    """`this` holds what writes read of their own run, by forward, patch and slot. It may outlive the batch."""

    def __init__(
        self,
        engine: Engine,
        geometry: Geometry,
        frame: Frame,
        lanes: list[Lane],
        buffers: Buffers,
        this: dict[tuple[int, int, int], Buffer],
    ):
        self.engine, self.geometry, self.frame, self.lanes, self.buffers, self.this = (
            engine,
            geometry,
            frame,
            lanes,
            buffers,
            this,
        )
        self.visits: dict[Site, _Visit] = {}
        self.shared = sharing(lanes)
        self.pieces: list[Piece] = []
        first = 0
        for _, group in itertools.groupby(lanes, key=lambda lane: lane.forward.out):
            self.pieces.append(Piece(list(group), first))
            self._plan(self.pieces[-1])
            first += sum(lane.stop - lane.start for lane in self.pieces[-1].lanes)
        self.choosing: Site | None = None
        self.last_tokens: Tensor | None = None
        if lanes[0].forward.generation:
            needs_head = lanes[0].forward.rectangle is None or any(
                site.component in ("lm_head", "logits") for site in self.visits
            )
            self.choosing = Site("logits" if needs_head else "ln_final", NO_LAYER)
            self._at(self.choosing)

    def _plan(self, piece: Piece) -> None:
        for at, patch in enumerate(piece.forward.patches):
            self._at(patch.region.site).writes.append((piece, at))
            for capture in patch.this:
                visit = self._at(capture.region.site)
                (visit.before if capture.region.site == patch.region.site else visit.after).append((piece, at, capture))
        for capture in piece.forward.probes:
            self._at(capture.region.site).probes.append((piece, capture))
        for capture in piece.forward.captures:
            if capture.region.site.component not in _TOKEN_IDS:
                self._at(capture.region.site).reads.append((piece, capture))

    def _at(self, site: Site) -> _Visit:
        if site not in self.visits:
            self.visits[site] = _Visit()
        return self.visits[site]

    def wants(self, site: Site) -> bool:
        return site in self.visits

    def visit(self, site: Site, activation: Tensor, visible: Tensor | None = None) -> Tensor:
        visit = self.visits.get(site)
        if visit is None:
            return activation
        visit.fired += 1
        cells = activation if activation.dim() == 3 else activation[:, None]
        if self.shared is not None:  # only reads are made of such a batch
            cells, visible = cells[self.shared.cells], None if visible is None else visible[self.shared.cells]
        seen = None
        if visible is not None:  # one spare column stands for every key that is not there
            cells = torch.nn.functional.pad(cells, (0, 1), value=masked_fill_of(site))
            seen = torch.nn.functional.pad(visible, (0, 1))[:, None].expand(cells.shape)
        elif visit.writes:
            cells = cells.clone()
        for piece, at, capture in visit.before:
            self._note_this(piece, at, capture, cells, seen)
        for piece, at in visit.writes:
            self._write(piece, at, cells, seen)
        if visit.probes:
            visit.zeros = (torch.zeros_like(cells, requires_grad=True), seen)
            cells = cells + visit.zeros[0]
        for piece, at, capture in visit.after:
            self._note_this(piece, at, capture, cells, seen)
        for piece, capture in visit.reads:
            hits = self.geometry.hits(capture.region, piece.key)
            self._fill(self.buffers[capture.out], hits.place, hits.nth, piece, hits, cells, seen)
        if site == self.choosing:
            self.last_tokens = cells[self._lane_ends().to(cells.device), 0]
        if not visit.writes and not visit.probes:
            return activation
        return cells.reshape(activation.shape) if seen is None else cells[..., :-1]

    def _lane_ends(self) -> Tensor:
        return integers([lane.stop - lane.start for lane in self.lanes], self.engine.device).cumsum(0) - 1

    def needed_after_mlp(self, layer: int, count: int) -> Tensor | None:
        """Which of the first `count` tokens anything looks at after the batch's last MLP. None for all of them."""
        inside = (Site(name, layer) for name in ("mlp_activation", "mlp_neuron_output"))
        if any(map(self.wants, inside)) or self.lanes[0].forward.probes:
            return None
        found = [self._lane_ends() if self.choosing else integers([], self.engine.device)]
        for site, visit in self.visits.items():
            after_every_block = site.layer == NO_LAYER and site.component != "embeddings"
            if (
                after_every_block
                or site.layer > layer
                or site in (Site("mlp_output", layer), Site("block_output", layer))
            ):
                looks = [*visit.reads, *((piece, capture) for piece, _, capture in (*visit.before, *visit.after))]
                looks += [(piece, each) for piece, at in visit.writes for each in piece.forward.patches[at].it]
                found += [self.geometry.hits(capture.region, piece.key).flat + piece.first for piece, capture in looks]
        flat = torch.cat(found)
        needed: Tensor = (flat if self.shared is None else self.shared.cells.to(flat.device)[flat]).unique()
        needed = needed[needed < count]
        return needed if 0 < len(needed) < count else None

    def check_fired(self) -> None:
        for site, visit in self.visits.items():
            if visit.fired != 1:
                name = site.component + (f"[{site.layer}]" if site.layer >= 0 else "")
                message = f"`{name}` fired {visit.fired} times in one forward pass."
                raise refuse("site_misfired", message, "Use the model as transformers defines it, with no wrapper.")

    def next_logits(self) -> Tensor:
        if self.choosing is None or self.last_tokens is None:
            raise LookupError("this batch does not generate")
        return self.last_tokens if self.choosing.component == "logits" else self.engine.head(self.last_tokens, "logits")

    def collect_gradients(self, buffers: Buffers) -> None:
        for visit in self.visits.values():
            if visit.zeros is not None:
                zeros, seen = visit.zeros
                gradient = torch.zeros_like(zeros) if zeros.grad is None else zeros.grad
                gradient = gradient if seen is None else gradient.masked_fill(~seen, 0.0)
                for piece, capture in visit.probes:
                    hits = self.geometry.hits(capture.region, piece.key)
                    rows = integers(self.frame.places, self.engine.device)[hits.place]
                    self._fill(buffers[capture.out], rows, hits.nth, piece, hits, gradient, seen)

    def _fill(
        self, buffer: Buffer, rows: Tensor, nth: Tensor, piece: Piece, hits: Hits, cells: Tensor, seen: Tensor | None
    ) -> None:
        index = self.geometry.index(buffer.region, hits, piece.first, cells)
        buffer.fill(rows, nth, cells[index], None if seen is None else seen[index])

    def _note_this(self, piece: Piece, at: int, capture: Capture, cells: Tensor, seen: Tensor | None) -> None:
        """Under generation a later step may need it, so it is then held for all of the frame's rows."""
        key, region, generating = (piece.forward.out, at, capture.out), capture.region, piece.forward.generation
        if key not in self.this:
            rows = rows_of(piece.forward, self.frame.rows) if generating else [lane.row for lane in piece.lanes]
            self.this[key] = Buffer(region, self.geometry.state(region, rows))
        hits = self.geometry.hits(region, piece.key)
        self._fill(self.this[key], hits.place if generating else hits.lane, hits.nth, piece, hits, cells, seen)

    def _operand(
        self, piece: Piece, at: int, hits: Hits, cells: Tensor, seen: Tensor | None
    ) -> tuple[Value, Tensor, Tensor]:
        """A write's value, and the row and the token of it that each hit takes."""
        forward, patch = piece.forward, piece.forward.patches[at]
        if not patch.it and not patch.this:
            return self.frame.get(patch.value), hits.place, hits.nth
        own = self.geometry.hits(patch.region, piece.key)
        this = {each.out: self.this[forward.out, at, each.out].value() for each in patch.this}
        outer, state = Frame(self.frame), self.geometry.state(patch.region, [lane.row for lane in piece.lanes])
        nth, one_token = own.nth, None
        if forward.generation and all(lane.stop == lane.start + 1 for lane in piece.lanes):
            # A step of generation computes its own token, not the whole row again.
            one_token = torch.zeros(len(state), dtype=torch.long, device=nth.device).index_copy(0, own.lane, nth)
            state, nth = state.take_along_dim(one_token[:, None, None, None], 1), torch.zeros_like(nth)
        inner = Frame(outer, [lane.place for lane in piece.lanes], one_token)
        (outer if forward.generation else inner).values.update(this)
        for capture in patch.it:
            buffer = Buffer(capture.region, state)
            self._fill(buffer, own.lane, nth, piece, own, cells, seen)
            inner.values[capture.out] = buffer.value()
        for step in patch.steps:
            compute(self.engine, step, inner)
        return inner.get(patch.value), hits.lane, hits.nth if one_token is None else torch.zeros_like(hits.nth)

    def _write(self, piece: Piece, at: int, cells: Tensor, seen: Tensor | None) -> None:
        patch = piece.forward.patches[at]
        hits = self.geometry.hits(patch.region, piece.key, patch.floor)
        if not len(hits.flat):
            return
        data, state = (
            each.to(cells.device) for each in operand_cells(patch.region, *self._operand(piece, at, hits, cells, seen))
        )
        index = self.geometry.index(patch.region, hits, piece.first, cells)
        data = data.to(cells.dtype)
        if seen is not None or bool(state.any()):
            writable = torch.ones_like(state, dtype=torch.bool) if seen is None else seen[index]  # masked keys stay so
            self._check_eligible(piece, patch, hits, torch.where(writable, state, ELIGIBLE))
            data = torch.where(writable & (state == ELIGIBLE), data, cells[index])
        cells[index] = data

    def _check_eligible(self, piece: Piece, patch: Patch, hits: Hits, state: Tensor) -> None:
        worst = stretched(state.flatten(1).amax(1), 0, len(hits.flat)).to(hits.place.device)
        if piece.forward.included is not None:
            included = self.frame.get(piece.forward.included).state
            worst = worst.masked_fill(included[hits.place if len(included) > 1 else 0] != ELIGIBLE, ELIGIBLE)
        if bool(worst.any()):
            rows = sorted({piece.lanes[lane].row for lane in hits.lane[worst != ELIGIBLE].tolist()})
            reasons = {REASONS[each] if each < len(REASONS) else "out_of_range" for each in worst.tolist()} - {""}
            message = (
                f"This write's value is ineligible ({', '.join(sorted(reasons))}) on rows {rows}, and perhaps others."
            )
            remedy = "Run on `where(rows, …)` with the same condition, or weight by the condition instead of filtering."
            raise refuse("unresolved_write", message, remedy, patch.span, rows=rows)


def fill_generated(geometry: Geometry, ended: Sequence[Lane], buffers: Buffers) -> None:
    """Gives the reads of token ids their values, and ends every read where its row did."""
    for _, group in itertools.groupby(
        sorted(ended, key=lambda lane: lane.forward.out), key=lambda lane: lane.forward.out
    ):
        lanes = [lane._replace(start=0) for lane in group]
        for capture in lanes[0].forward.captures:
            buffer, ahead = buffers[capture.out], _TOKEN_IDS.get(capture.region.site.component)
            if ahead is not None:
                hits = geometry.hits(capture.region, describe_lanes(lanes))
                ids = integers(
                    [token for lane in lanes for token in lane.ids[ahead : lane.stop + ahead]], geometry.device
                )
                buffer.fill(hits.place, hits.nth, ids[hits.flat, None, None], None)
            buffer.end_rows([lane.place for lane in lanes], geometry.past_the_end(capture.region, lanes))
