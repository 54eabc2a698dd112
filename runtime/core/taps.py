"""Makes a batch's reads and writes as the engine reaches each site."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracelang.compiler.program import ELIGIBLE, REASONS, Forward, Patch, Region, Site
from tracelang.runtime.core.engine import Engine
from tracelang.runtime.core.frames import Frame
from tracelang.runtime.core.operations import compute
from tracelang.runtime.core.regions import Buffer, Geometry, Hits, describe_lanes, masked_fill_of, operand_cells
from tracelang.runtime.core.schedule import Lane
from tracelang.runtime.core.values import Value, refuse, stretched


class Piece:
    """One forward's adjacent lanes in a batch, from the flat token `first`."""

    def __init__(self, lanes: Sequence[Lane], first: int, buffers: dict[int, Buffer]):
        self.lanes, self.first, self.buffers = lanes, first, buffers
        self.forward: Forward = lanes[0].forward
        self.key = describe_lanes(lanes)
        self.this: dict[tuple[int, int], Value] = {}  # by patch and slot


class _Visit:
    """What happens at one site, in order."""

    def __init__(self) -> None:
        self.before: list[tuple[Piece, int, Any]] = []  # `this`, for a write at this very site
        self.writes: list[tuple[Piece, int]] = []
        self.after: list[tuple[Piece, int, Any]] = []  # `this`, for a write at a later site
        self.reads: list[tuple[Piece, Any]] = []
        self.fired = 0


class BatchTaps:
    def __init__(self, engine: Engine, geometry: Geometry, frame: Frame, pieces: Sequence[Piece]):
        self.engine, self.geometry, self.frame = engine, geometry, frame
        self.visits: dict[Site, _Visit] = {}
        for piece in pieces:
            for at, patch in enumerate(piece.forward.patches):
                self._at(patch.region.site).writes.append((piece, at))
                for capture in patch.this:
                    visit = self._at(capture.region.site)
                    (visit.before if capture.region.site == patch.region.site else visit.after).append(
                        (piece, at, capture)
                    )
            for capture in piece.forward.captures:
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
        seen = None
        if visible is not None:  # one spare column stands for every key that is not there
            fill = masked_fill_of(site)
            cells = torch.nn.functional.pad(cells, (0, 1), value=fill)
            seen = torch.nn.functional.pad(visible, (0, 1))[:, None].expand(cells.shape)
        elif visit.writes:
            cells = cells.clone()
        for piece, at, capture in visit.before:
            piece.this[at, capture.out] = self._live(piece, capture.region, cells, seen)
        for piece, at in visit.writes:
            self._write(piece, at, cells, seen)
        for piece, at, capture in visit.after:
            piece.this[at, capture.out] = self._live(piece, capture.region, cells, seen)
        for piece, capture in visit.reads:
            hits = self.geometry.hits(capture.region, piece.key)
            self._fill(piece.buffers[capture.out], hits.place, piece, hits, cells, seen)
        if not visit.writes:
            return activation
        return cells.reshape(activation.shape) if seen is None else cells[..., :-1]

    def check_fired(self) -> None:
        for site, visit in self.visits.items():
            if visit.fired != 1:
                name = site.component + (f"[{site.layer}]" if site.layer >= 0 else "")
                message = f"`{name}` fired {visit.fired} times in one forward pass."
                raise refuse("site_misfired", message, "Use the model as transformers defines it, with no wrapper.")

    def _fill(self, buffer: Buffer, rows: Tensor, piece: Piece, hits: Hits, cells: Tensor, seen: Tensor | None) -> None:
        index = self.geometry.index(buffer.region, hits, piece.first, cells)
        buffer.fill(rows, hits.nth, cells[index], None if seen is None else seen[index])

    def _live(self, piece: Piece, region: Region, cells: Tensor, seen: Tensor | None) -> Value:
        buffer = Buffer(region, self.geometry.state(region, [lane.row for lane in piece.lanes]))
        hits = self.geometry.hits(region, piece.key)
        self._fill(buffer, hits.lane, piece, hits, cells, seen)
        return buffer.value()

    def _operand(self, piece: Piece, at: int, hits: Hits, cells: Tensor, seen: Tensor | None) -> tuple[Value, Tensor]:
        """A write's value, and the row of it that each hit takes."""
        patch = piece.forward.patches[at]
        if not patch.it and not patch.this:
            return self.frame.get(patch.value), hits.place
        inner = Frame(self.frame, [lane.place for lane in piece.lanes])
        inner.values.update({each.out: piece.this.pop((at, each.out)) for each in patch.this})
        inner.values.update({each.out: self._live(piece, each.region, cells, seen) for each in patch.it})
        for step in patch.steps:
            compute(self.engine, step, inner)
        return inner.get(patch.value), hits.lane

    def _write(self, piece: Piece, at: int, cells: Tensor, seen: Tensor | None) -> None:
        patch = piece.forward.patches[at]
        hits = self.geometry.hits(patch.region, piece.key, patch.floor)
        if not len(hits.flat):
            return
        operand, rows = self._operand(piece, at, hits, cells, seen)
        data, state = (each.to(cells.device) for each in operand_cells(patch.region, operand, rows, hits))
        index = self.geometry.index(patch.region, hits, piece.first, cells)
        data = data.to(cells.dtype)
        if seen is not None or bool(state.any()):
            writable = (
                torch.ones_like(state, dtype=torch.bool) if seen is None else seen[index]
            )  # masked keys stay masked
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
            reasons = sorted(
                {REASONS[each] if each < len(REASONS) else "out_of_range" for each in worst.tolist()} - {""}
            )
            message = f"This write's value is ineligible ({', '.join(reasons)}) on rows {rows}, and perhaps on others."
            remedy = 'Pass `unresolved="skip"` to `run`, or run on `where(rows, …)` with the same condition.'
            raise refuse("unresolved_write", message, remedy, patch.span, rows=rows)
