"""Chooses the rectangle of cells that each run computes, and the run that it takes the rest from.

A write at (layer, token) changes only cells at or after both, and a read needs only cells at or before both.
A run's *base* is a run on the same prompts whose writes are the first few of its own: outside the rectangle
that the others span, the two have the same cells. Under generation, the rectangle is that of the prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from tracelang.compiler.passes.reach import NOWHERE, ends, firsts, written_tokens
from tracelang.ir.nodes import Fit, Gradient, Graph, Node, Read, Run, Write, dependants, live_reads, of_kind, walk
from tracelang.ir.program import CacheSpec, Extent, Region
from tracelang.models.components import FROM_TOKENS, boundaries
from tracelang.models.facts import ModelFacts

# A fit holds its base for all the rows at once, and does without one that would keep more numbers than this.
_MOST_KEPT = 1 << 30


@dataclass(frozen=True, eq=False)
class RunPlan:
    extent: Extent
    base: Run | None = None
    demands: list[Extent] = field(default_factory=list)  # of the runs whose base this is

    @cached_property
    def block_tokens(self) -> int:
        return block_tokens(self.extent)

    @cached_property
    def keep(self) -> CacheSpec | None:
        return _keep(self.demands) if self.demands else None


def block_tokens(extent: Extent) -> int:
    return (extent.last - max(extent.first, 0)) * (sum(extent.stops) - sum(extent.starts))


def kept_size(extent: Extent, keep: CacheSpec, model: ModelFacts) -> int:
    per_token = len(keep.boundaries) * model.d_model + len(keep.layers) * 2 * model.kv_heads * model.d_head
    return sum(extent.stops) * per_token


def writes_within(run: Run, extent: Extent, layers: int) -> list[Write]:
    return [
        write
        for write in run.writes
        for entry, leave in [boundaries(write.region.site, layers)]
        if entry >= extent.first and leave <= extent.last
    ]


def repeats(nodes: Sequence[Node]) -> dict[Node, int]:
    """How often each node that changes in a fit is computed, at most."""
    counts: dict[Node, int] = {}
    for fit in of_kind(nodes, Fit):
        for node in dependants(walk(fit.goals), fit.weights):
            counts[node] = counts.get(node, 0) + fit.training.epochs
    return counts


def plan_cones(graph: Graph, nodes: Sequence[Node], model: ModelFacts) -> dict[Run, RunPlan]:
    """A cone for each causal run, and for each base that had to be added."""
    layers, repeated = model.layers, repeats(nodes)
    wanted: dict[Run, list[Region]] = {}
    reads: Sequence[Read | Gradient] = of_kind(nodes, Read, Gradient)
    for read in reads:
        run = read.run
        if run.causal and (model.declared or not run.generation):
            wanted.setdefault(run, []).append(read.region)
    # Most runs of a sweep differ only in heads, units or values. One of them stands for all those with its outline.
    outlines: dict[tuple[object, ...], Run] = {}
    like = {run: outlines.setdefault(_outline(run, region), run) for run, region in wanted.items()}
    alone = {run: RunPlan(_whole_prefix(run, wanted[run], [], layers)) for run in outlines.values()}
    cones = {run: alone[like[run]] for run in wanted}

    @cache
    def offer(run: Run, shared: int) -> Extent:
        extent = _after(run, shared, wanted[run], layers)
        # The attention of a family that is not declared cannot be handed a base's keys.
        return extent if model.declared else extent._replace(starts=(0,) * len(run.ids))

    bases: set[Run] = set()
    for count, members in _sharing_writes([run for run in wanted if run.traced is None], repeated):
        base = graph.add(replace(members[0].with_writes(members[0].writes[:count]), generation=None))
        offers = {run: RunPlan(offer(run, count), base) for run in {like[run] for run in members if run not in bases}}
        gains = {
            run: gain * repeated.get(run, 1)
            for run in members
            if run not in bases and (gain := cones[run].block_tokens - offers[like[run]].block_tokens) > 0
        }
        if not gains:
            continue
        demands = [each for run in set(map(like.__getitem__, gains)) for each in _demands(run, offers[run].extent)]
        grown = _whole_prefix(base, wanted.get(base, []), demands, layers)
        price = block_tokens(grown) - (cones[base].block_tokens if base in cones else 0)
        kept = kept_size(grown, _keep(demands), model)
        fits = (kept if any(run in repeated for run in gains) else kept // len(base.ids)) <= _MOST_KEPT
        if sum(gains.values()) > price and fits:
            bases.add(base)
            cones[base] = RunPlan(grown)
            cones.update({run: offers[like[run]] for run in gains})
    return _with_bases_grown(cones, wanted, layers)


def _outline(run: Run, reads: list[Region]) -> tuple[object, ...]:
    """All that a run's rectangles depend on."""
    outline: list[object] = [run.ids, run.generation is None]
    for region in reads:
        outline += region.site, region.tokens
    for write in run.writes:
        outline.append((write.region.site, written_tokens(write), *live_reads(write)))
    return tuple(outline)


def _demands(run: Run, extent: Extent) -> list[Extent]:
    """A generated token attends to the prompt at every layer, also those before the rectangle."""
    return [extent, *([extent._replace(first=FROM_TOKENS, starts=extent.stops)] if run.generation else [])]


def _with_bases_grown(cones: dict[Run, RunPlan], wanted: dict[Run, list[Region]], layers: int) -> dict[Run, RunPlan]:
    """A base is computed from the tokens, as far as the runs on it need. One that lost them all goes."""
    demands: dict[Run, list[Extent]] = {}
    for cone, run in {cone: run for run, cone in cones.items()}.items():  # runs with one outline share a cone
        if cone.base is not None:
            demands.setdefault(cone.base, []).extend(_demands(run, cone.extent))
    planned = {run: cones[run] for run in wanted}
    for base, own in demands.items():
        planned[base] = RunPlan(_whole_prefix(base, wanted.get(base, []), own, layers), None, own)
    return planned


def _sharing_writes(runs: list[Run], repeated: dict[Node, int]) -> list[tuple[int, list[Run]]]:
    """For each list of leading writes, shortest first: its length, and the runs that go on from it."""
    groups: dict[tuple[object, ...], tuple[int, int, list[Run]]] = {}
    for run in runs:
        key: tuple[object, ...] = (run.ids,)
        for count, write in enumerate(run.writes):
            identity, _, members = groups.setdefault(key, (len(groups), count, []))
            members.append(run)
            if run.generation or write in repeated:  # a base neither generates nor changes in a fit
                break
            key = (identity, write, run.inputs[-1] if run.filtered else None)
    exact = {(run.ids, run.writes) for run in runs}
    shared = [
        (count, members)
        for _, count, members in groups.values()
        if len(members) > 1 or members[0] in repeated or (members[0].ids, members[0].writes[:count]) in exact
    ]
    return sorted(shared, key=lambda group: group[0])


def _keep(demands: list[Extent]) -> CacheSpec:
    spans = {(max(each.first, 0), each.last) for each in demands if any(each.starts)}
    layers = {layer for first, last in spans for layer in range(first, last)}
    return CacheSpec(tuple(sorted({each.first for each in demands} - {FROM_TOKENS})), tuple(sorted(layers)))


def _whole_prefix(run: Run, reads: list[Region], demands: list[Extent], layers: int) -> Extent:
    """From the first token and the embedding, as far as anything needs."""
    lasts = [boundaries(region.site, layers)[1] for region in reads]
    lasts += [each.last if any(each.starts) else max(each.first, 0) for each in demands]
    needed = {ends(region.tokens) for region in reads} | {each.stops for each in demands}
    zeros = (0,) * len(run.ids)
    return _closed(run, Extent(FROM_TOKENS, max(lasts), zeros, tuple(map(max, zeros, *needed))), layers)


def _after(run: Run, shared: int, reads: list[Region], layers: int) -> Extent:
    """Given the cells of a run that has only the first `shared` writes."""
    own = run.writes[shared:]
    sites = [boundaries(region.site, layers) for region in reads]
    first = min(boundaries(own[0].region.site, layers)[0], *(entry for entry, _ in sites))
    tokens = {region.tokens for region in reads}
    starts = map(min, *{firsts(each) for each in (*tokens, *map(written_tokens, own))}, (NOWHERE,) * len(run.ids))
    stops = map(max, *map(ends, tokens), (0,) * len(run.ids))
    return _closed(run, Extent(first, max(leave for _, leave in sites), tuple(starts), tuple(stops)), layers)


def _closed(run: Run, extent: Extent, layers: int) -> Extent:
    """Grown to hold whatever its writes read through `it` and `this`, which may be at any token."""
    first, last, starts, stops = extent
    needed = [stop > 0 for stop in stops]
    last = layers if run.generation else last
    for write in reversed(run.writes):
        entry, leave = boundaries(write.region.site, layers)
        for region in live_reads(write) if entry >= first and leave <= last else ():
            first = min(first, boundaries(region.site, layers)[0])
            starts = tuple(map(min, starts, firsts(region.tokens)))
            stops = tuple(map(max, stops, ends(region.tokens)))
    if run.generation:
        stops = tuple(map(len, run.ids))
        starts = tuple(min(start, stop - 1) for start, stop in zip(starts, stops))
    if not all(needed):
        starts, stops = (tuple(each * keep for each, keep in zip(bounds, needed)) for bounds in (starts, stops))
    return Extent(first, last, starts, stops)
