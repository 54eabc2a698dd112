"""Moves a region's cells between a site's flat activation and a value with named dimensions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelang.compiler.program import ABSENT, ELIGIBLE, MASKED, NO_KEY, OUT_OF_RANGE, Region, Site
from tracelang.runtime.core.schedule import Lane
from tracelang.runtime.core.values import CPU, Value, arrange, integers, resized, size_of, squeezed


class Hits(NamedTuple):
    """The tokens of a region that a stretch of lanes computes. Each tensor has one item for each."""

    lane: Tensor
    place: Tensor  # its row in the frame
    nth: Tensor  # its place along the region's "token"
    flat: Tensor  # counted from the stretch's first token
    keys: Tensor | None  # (hit, key)


class Geometry:
    """Index tensors, made once for all the points that use the same positions."""

    def __init__(self, device: torch.device):
        self.device = device
        self.tables: dict[Any, Any] = {}
        self.recent: dict[Any, Hits] = {}

    def _table(self, region: Region) -> tuple[Tensor, Tensor | None, Tensor]:
        """Positions by (row, token), keys by (row, token, key), and states by (row, token, 1, key)."""
        key = (id(region.tokens), id(region.keys), region.missing, region.widths[1] if region.keys else 0)
        if key not in self.tables:
            positions = _padded(region.tokens, max(1, *map(len, region.tokens)))
            state = torch.where(positions < 0, ABSENT, ELIGIBLE)[:, :, None]
            keys = None if region.keys is None else _keys(region.keys, positions.shape[1], region.widths[1])
            if keys is not None:
                state = torch.where(
                    (keys < 0) & (state == ELIGIBLE), torch.where(keys == NO_KEY, ABSENT, NO_KEY - keys), state
                )
            for row, reason in region.missing:
                state[row, 0, 0] = reason
            self.tables[key] = (positions, keys, state[:, :, None].to(self.device, torch.int8))
        return self.tables[key]  # type: ignore[no-any-return]

    def state(self, region: Region, rows: Sequence[int]) -> Tensor:
        state = self._table(region)[2]
        return state if isinstance(rows, range) else state[integers(rows, self.device)]

    def hits(self, region: Region, lanes: tuple[tuple[int, int, int, int], ...], floor: Any = None) -> Hits:
        """`lanes` holds each one's row, place, start and stop."""
        key = (id(region.tokens), id(region.keys), lanes, floor and tuple(floor[lane[0]] for lane in lanes))
        if key not in self.recent:
            if len(self.recent) > 512:
                self.recent.clear()
            table, keys, _ = self._table(region)
            rows, places, starts, stops = integers(lanes).T
            lows = starts if floor is None else torch.maximum(starts, integers(key[3]))
            positions = table[rows]
            lane, nth = ((positions >= lows[:, None]) & (positions < stops[:, None])).nonzero().T
            flat = ((stops - starts).cumsum(0) - stops)[lane] + positions[lane, nth]
            found = (each.to(self.device) for each in (lane, places[lane], nth, flat))
            self.recent[key] = Hits(*found, None if keys is None else keys[rows[lane], nth].to(self.device))  # type: ignore[call-arg]
        return self.recent[key]

    def past_the_end(self, region: Region, lanes: Sequence[Lane]) -> Tensor:
        """By (lane, token, 1, key): the cells that would have come after the lane's last token."""
        positions, keys, _ = self._table(region)
        rows, stops = integers([lane.row for lane in lanes]), integers([lane.stop for lane in lanes])[:, None, None]
        past = positions[rows][:, :, None] >= stops
        if keys is not None and "key" in region.dims:
            past = past | (keys[rows] >= stops)
        return past[:, :, None].to(self.device)

    def indices(self, chosen: tuple[int, ...]) -> Tensor:
        if chosen not in self.tables:
            self.tables[chosen] = integers(chosen, self.device)
        return self.tables[chosen]  # type: ignore[no-any-return]

    def index(self, region: Region, hits: Hits, first: int, activation: Tensor) -> tuple[Tensor, ...]:
        """Into an activation of (token, head, feature or key), giving the same three dimensions."""
        flat = hits.flat + first
        heads = region.heads
        index: tuple[Tensor, ...]
        if hits.keys is None and region.units is None:
            index = (flat,) if heads is None else (flat[:, None], self.indices(heads))
        else:
            last = activation.shape[2] - 1  # a pattern's spare column, for keys that are not there
            columns = (
                self.indices(region.units or ())
                if hits.keys is None
                else hits.keys.masked_fill((hits.keys < 0) | (hits.keys > last), last)[:, None]
            )
            index = (flat[:, None, None], self.indices(heads or tuple(range(activation.shape[1])))[:, None], columns)
        return tuple(each.to(activation.device) for each in index)


def _padded(rows: Sequence[Sequence[int]], width: int) -> Tensor:
    return integers([[*row, *[NO_KEY] * (width - len(row))] for row in rows]).reshape(len(rows), width)


def _keys(rows: Sequence[Sequence[Sequence[int]]], tokens: int, width: int) -> Tensor:
    table = torch.full((len(rows), tokens, width), NO_KEY, device=CPU)
    for at, row in enumerate(rows):
        if row:
            table[at, : len(row) if len(row) > 1 else tokens] = _padded(row[:tokens], width)
    return table


def describe_lanes(lanes: Sequence[Lane]) -> tuple[tuple[int, int, int, int], ...]:
    return tuple((lane.row, lane.place, lane.start, lane.stop) for lane in lanes)


def full_dims(region: Region) -> tuple[str, ...]:
    return (
        "row",
        "token",
        "kv_head" if "kv_head" in region.dims else "head",
        "feature" if region.keys is None else "key",
    )


def masked_fill_of(site: Site) -> float:
    return -math.inf if site.component == "attention_scores" else 0.0


class Buffer:
    """A region's value, filled in as batches pass its site."""

    def __init__(self, region: Region, state: Tensor):
        self.region, self.state = region, state
        self.data: Tensor | None = None

    def fill(self, rows: Tensor, nth: Tensor, cells: Tensor, seen: Tensor | None) -> None:
        if self.data is None:
            self.data = torch.zeros(*self.state.shape[:2], *cells.shape[1:], device=self.state.device)
            self.state = self.state if seen is None else self.state.clone()
        self.data[rows, nth] = cells.to(self.data.device, torch.float32)
        if seen is not None and self.region.site.component == "attention_scores":
            state = self.state[rows, nth]
            self.state[rows, nth] = state.masked_fill(~seen[:, :1].to(state.device) & (state == ELIGIBLE), MASKED)

    def end_rows(self, places: list[int], past: Tensor) -> None:
        rows = integers(places, self.state.device)
        state = self.state[rows].masked_fill(past, ABSENT)
        state[:, 0, 0, 0] = state[:, 0, 0, 0].masked_fill((state == ABSENT).flatten(1).all(1), OUT_OF_RANGE)
        self.state = self.state.index_copy(0, rows, state)

    def value(self) -> Value:
        data = self.data
        if data is None:  # no row has these cells
            data = torch.zeros(*self.state.shape[:2], *self.region.widths, device=self.state.device)
        value = Value(full_dims(self.region), data, self.state, {})
        for name in value.dims:
            if name not in self.region.dims:
                value = squeezed(value, name)
        return value


def operand_cells(region: Region, operand: Value, rows: Tensor, nth: Tensor) -> tuple[Tensor, Tensor]:
    """The data and the states of a write's value at its hits, as (hit, head, feature or key)."""
    operand = resized(operand, "key", region.widths[1])
    if "token" in operand.dims and size_of(operand, "token") <= int(nth.max()):  # it stopped generating sooner
        operand = resized(operand, "token", int(nth.max()) + 1)
    _, data, state, _ = arrange(operand, full_dims(region))

    def at_hits(tensor: Tensor) -> Tensor:
        if tensor.shape[0] == 1:
            return tensor[0] if tensor.shape[1] == 1 else tensor[0, nth]
        return tensor[rows, nth if tensor.shape[1] > 1 else 0]

    return at_hits(data), at_hits(state)
