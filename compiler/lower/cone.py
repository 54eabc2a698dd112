"""Chooses the rectangle of cells that each run computes, and the run that it takes the rest from.

A write at (layer, token) changes only cells at or after both, and a read needs only cells at or before both.
A run's *base* is a run on the same prompts whose writes are the first few of its own: outside the rectangle
that the others span, the two have the same cells.
"""

from dataclasses import dataclass, field

from tracelang.compiler.components import boundaries
from tracelang.compiler.inputs.model_facts import ModelFacts
from tracelang.compiler.ir.nodes import Cells, Graph, Read, Run, Write, live_reads
from tracelang.compiler.passes.reach import NOWHERE, ends, firsts, written_tokens
from tracelang.compiler.program import FROM_TOKENS, Keep, Rectangle

# A base that would keep more numbers than this is not used.
_MOST_KEPT = 1 << 30


@dataclass
class Cone:
    rectangle: Rectangle
    base: Run | None = None
    dependants: list[Rectangle] = field(default_factory=list)

    @property
    def keep(self) -> Keep | None:
        return _keep(self.dependants) if self.dependants else None


def block_tokens(rectangle: Rectangle) -> int:
    return (rectangle.last - max(rectangle.first, 0)) * (sum(rectangle.stops) - sum(rectangle.starts))


def kept_cells(rectangle: Rectangle, keep: Keep, model: ModelFacts) -> int:
    per_token = len(keep.boundaries) * model.d_model + len(keep.layers) * 2 * model.kv_heads * model.d_head
    return sum(rectangle.stops) * per_token


def writes_within(run: Run, rectangle: Rectangle, layers: int) -> list[Write]:
    spans = ((write, *boundaries(write.cells.site, layers)) for write in run.writes)
    return [write for write, entry, leave in spans if entry >= rectangle.first and leave <= rectangle.last]


def plan_cones(graph: Graph, reads: dict[Run, list[Read]], model: ModelFacts) -> dict[Run, Cone]:
    """A cone for each causal run, and for each base that had to be added."""
    layers = model.layers
    wanted = {run: [read.cells for read in own] for run, own in reads.items() if run.causal}
    cones = {run: Cone(_whole_prefix(run, cells, [], layers)) for run, cells in wanted.items()}
    bases: set[Run] = set()
    for count, members in _sharing_writes(list(wanted)):
        base = graph.add(members[0].with_writes(members[0].writes[:count]))
        offers = {run: _after(run, count, wanted[run], layers) for run in members if run not in bases}
        gains = {run: block_tokens(cones[run].rectangle) - block_tokens(offer) for run, offer in offers.items()}
        taken = [offers[run] for run, gain in gains.items() if gain > 0]
        if not taken:
            continue
        grown = _whole_prefix(base, wanted.get(base, []), taken, layers)
        price = block_tokens(grown) - (block_tokens(cones[base].rectangle) if base in cones else 0)
        if (
            sum(gain for gain in gains.values() if gain > 0) > price
            and kept_cells(grown, _keep(taken), model) <= _MOST_KEPT
        ):
            bases.add(base)
            cones[base] = Cone(grown)
            cones.update({run: Cone(offers[run], base) for run, gain in gains.items() if gain > 0})
    return _with_bases_grown(cones, wanted, layers)


def _with_bases_grown(cones: dict[Run, Cone], wanted: dict[Run, list[Cells]], layers: int) -> dict[Run, Cone]:
    """A base is computed from the tokens, as far as its dependants need. One that lost them all goes."""
    dependants: dict[Run, list[Rectangle]] = {}
    for cone in cones.values():
        if cone.base is not None:
            dependants.setdefault(cone.base, []).append(cone.rectangle)
    planned = {run: cones[run] for run in wanted}
    for base, own in dependants.items():
        planned[base] = Cone(_whole_prefix(base, wanted.get(base, []), own, layers), None, own)
    return planned


def _sharing_writes(runs: list[Run]) -> list[tuple[int, list[Run]]]:
    """For each list of leading writes, shortest first: its length, and the runs that go on from it."""
    groups: dict[tuple[object, ...], tuple[int, int, list[Run]]] = {}
    for run in runs:
        key: tuple[object, ...] = (run.ids,)
        for count, write in enumerate(run.writes):
            identity, _, members = groups.setdefault(key, (len(groups), count, []))
            members.append(run)
            key = (identity, write, run.inputs[-1] if run.filtered else None)
    exact = {(run.ids, run.writes) for run in runs}
    shared = [
        (n, members)
        for _, n, members in groups.values()
        if len(members) > 1 or (members[0].ids, members[0].writes[:n]) in exact
    ]
    return sorted(shared, key=lambda group: group[0])


def _keep(dependants: list[Rectangle]) -> Keep:
    spans = {(max(each.first, 0), each.last) for each in dependants if any(each.starts)}
    layers = {layer for first, last in spans for layer in range(first, last)}
    return Keep(tuple(sorted({each.first for each in dependants} - {FROM_TOKENS})), tuple(sorted(layers)))


def _whole_prefix(run: Run, reads: list[Cells], dependants: list[Rectangle], layers: int) -> Rectangle:
    """From the first token and the embedding, as far as anything needs."""
    lasts = [boundaries(cells.site, layers)[1] for cells in reads]
    lasts += [each.last if any(each.starts) else max(each.first, 0) for each in dependants]
    needed = {ends(cells.selection.tokens) for cells in reads} | {each.stops for each in dependants}
    zeros = (0,) * len(run.ids)
    return _closed(run, Rectangle(FROM_TOKENS, max(lasts), zeros, tuple(map(max, zeros, *needed))), layers)


def _after(run: Run, shared: int, reads: list[Cells], layers: int) -> Rectangle:
    """Given the cells of a run that has only the first `shared` writes."""
    own = run.writes[shared:]
    sites = [boundaries(cells.site, layers) for cells in reads]
    first = min(boundaries(own[0].cells.site, layers)[0], *(entry for entry, _ in sites))
    tokens = {cells.selection.tokens for cells in reads}
    starts = map(min, *{firsts(each) for each in (*tokens, *map(written_tokens, own))}, (NOWHERE,) * len(run.ids))
    stops = map(max, *map(ends, tokens), (0,) * len(run.ids))
    return _closed(run, Rectangle(first, max(leave for _, leave in sites), tuple(starts), tuple(stops)), layers)


def _closed(run: Run, rectangle: Rectangle, layers: int) -> Rectangle:
    """Grown to hold whatever its writes read through `it` and `this`, which may be at any token."""
    first, last, starts, stops = rectangle
    needed = [stop > 0 for stop in stops]
    for write in reversed(run.writes):
        entry, leave = boundaries(write.cells.site, layers)
        for cells in live_reads(write) if entry >= first and leave <= last else ():
            first = min(first, boundaries(cells.site, layers)[0])
            starts = tuple(map(min, starts, firsts(cells.selection.tokens)))
            stops = tuple(map(max, stops, ends(cells.selection.tokens)))
    if not all(needed):
        starts, stops = (tuple(each * keep for each, keep in zip(bounds, needed)) for bounds in (starts, stops))
    return Rectangle(first, last, starts, stops)
